"""Atomic additions to a tensor of `f32` flush subnormals to zero, and no others do."""

import numpy as np
import pytest

import phobos

TINY = float(np.finfo(np.float32).tiny)
# The old value, what is added, and the result.
FLUSHED = [(0, TINY / 2, 0), (TINY / 2, TINY, TINY), (-1.5 * TINY, TINY, -0.0), (TINY, TINY, 2 * TINY)]


@pytest.mark.parametrize(
    "body",
    [
        "atomic_add(Y[:], X[:])",
        "var ids: tile<i32>[4] = iota(0); atomic_add(Y[pick(ids)], X[:])",
        "for i in range(4) { atomic_add(Y, i, X[i]) }",
        "if ctx.thread < 4 { fetch_add(Y, ctx.thread, X[ctx.thread]) }",
    ],
)
def test_a_tensor_of_f32_flushes(device, body):
    y, x, want = np.array(FLUSHED, np.float32).T.copy()
    phobos.parse(f"kernel k(X: tensor<f32>[4], Y: tensor<f32>[4]) {{ {body} }}").k[1](x, y, device=device)
    assert y.tobytes() == want.tobytes()


def test_a_tile_keeps_subnormals(device):
    source = """kernel k(X: tensor<f32>[4], Y: tensor<f32>[4]) {
      var t = Y[:]
      if ctx.thread < 4 { fetch_add(t, ctx.thread, X[ctx.thread]) }
      barrier()
      Y[:] = t
    }"""
    y, x, _ = np.array(FLUSHED, np.float32).T.copy()
    want = x + y
    phobos.parse(source).k[1](x, y, device=device)
    assert y.tobytes() == want.tobytes()


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("f64", np.float64)])
def test_other_types_keep_subnormals(device, name, dtype):
    x, y = np.full((2, 4), np.finfo(dtype).smallest_subnormal, dtype)
    source = f"kernel k(X: tensor<{name}>[4], Y: tensor<{name}>[4]) {{ atomic_add(Y[:], X[:]) }}"
    phobos.parse(source).k[1](x, y, device=device)
    assert (y == 2 * x).all()
