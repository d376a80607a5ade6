"""Dots whose operands have a batch."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, wide
from support.checking import assert_refused
from support.launching import check_expressions, launch
from support.python import define


def product(a, b):
    return (wide(a) @ wide(b)).astype(np.int32 if a.dtype.kind == "i" else np.float32)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_batches_broadcast(device, data, dtype):
    a, b = data.whole((2, 2, 5, 16), dtype), data.whole((2, 16, 8), dtype)
    cases = {
        "dot(in_a[:, :, :, :], in_b[:, :, :])": product(a, b),
        "dot(a[:, 1 :+ 1, :, :], b)": product(a[:, 1:], b),
        "dot(in_a[:, 1, :, :] * 2.0, b)": product(2 * a[:, 1], b),
        "dot(a, b[1, :, :])": product(a, b[1]),
        "dot(in_a[0, 1, :, :], b)": product(a[0, 1], b),
        "dot(a[1, 1, :, :], b) + f32(a[0, :, :, 0 :+ 8])": product(a[1, 1], b) + a[0, :, :, :8],
        "dot_t(in_a[:, :, 3, :], in_a[1, :, :, :])": product(a[:, :, 3], a[1].mT),
        "dot(in_a[0, :, 2 :+ 1, :], b)": product(a[0, :, 2:3], b),
    }
    check_expressions(device, {"a": a, "b": b}, cases)


@pytest.mark.parametrize("dtype", ["i8", "f32"])
def test_many_tiny_matrices_are_multiplied(device, data, dtype):
    a, b = data.whole((300, 3, 4), dtype), data.whole((300, 2, 4), dtype)
    check_expressions(device, {"a": a, "b": b}, {"dot_t(a, b)": product(a, b.mT)})


ACCUMULATE = """
@launch(128)
kernel test(A: tensor<f16>[B, 64, K], W: tensor<f16>[B, 32, K], C: tensor<f32>[B, 64, 32], S: tensor<f32>[B, 64, 32]) {
  let b = ctx.block.x * 2
  var acc = zeros(f32, 2, 64, 32)
  for k in range(0, K, 32) {
    acc += dot_t(A[b :+ 2, :, k :+ 32], W[b :+ 2, :, k :+ 32])
  }
  if K > 32 { acc = max(acc, 0.0) + f32(iota(0)) }
  C[b :+ 2, :, :] = acc
  S[b :+ 2, :, :] = flip<axis 0>(acc)
}
"""


def test_a_batch_accumulates_in_a_loop(device, data):
    a, w = data.whole((3, 64, 80), "f16"), data.whole((3, 32, 80), "f16")
    c, s = blank((3, 64, 32)), blank((3, 64, 32))
    launch(ACCUMULATE, device, a, w, c, s)
    want = np.maximum(product(a, w.mT), 0) + np.float32([0, 1, 0])[:, None, None]
    assert_same(c, want)
    assert_same(s, np.stack([want[1], want[0], np.ones_like(want[0])]))


def test_python_multiplies_heads_that_a_point_has_left(device, data):
    module = define("""
    @ph.kernel
    def test(Q: Annotated[ph.Tensor, ph.f16, "2 16 3 16"], O: Annotated[ph.Tensor, ph.f32, "2 16 16"]) -> None:
        q = Q[:, :, 1, :]
        scores = q @ Q[:, :, 2, :].mT
        O[:, :, :] = (scores - scores.max(axis=-1, keepdims=True)).clamp(min=-2).half() @ q + scores.mT
    """)
    q, out = data.whole((2, 16, 3, 16), "f16"), blank((2, 16, 16))
    launch(module.test, device, q, out, grid=(1,))
    scores = product(q[:, :, 1], q[:, :, 2].mT)
    assert_same(out, product(np.maximum(scores - scores.max(-1, keepdims=True), -2), q[:, :, 1]) + scores.mT)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let u = dot(zeros(f32, 2, 4, 8), zeros(f32, 3, 8, 4))", "is a batch of [2] and `zeros(f32, 3, 8, 4)` one of"),
        ("let u = dot(zeros(f32, 2, 4, 16), t)", "has 16 columns but `t` has 8 rows"),
    ],
)
def test_wrong_batches_are_refused(body, message):
    assert_refused(body, message)
