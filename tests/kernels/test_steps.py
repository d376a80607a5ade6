"""Slices with a step: of tensors, where they are masked, and of tiles."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.checking import assert_refused
from support.launching import check_expressions, launch
from support.python import define


def taken(x, axis, start, count, step, fill=0):
    """`x[start :+ count : step]` along an axis."""
    positions = start + step * np.arange(count)
    inside = (positions >= 0) & (positions < x.shape[axis])
    found = np.take(x, positions.clip(0, x.shape[axis] - 1), axis)
    return np.where(inside.reshape(-1, *[1] * (x.ndim - 1 - axis)), found, x.dtype.type(fill))


@pytest.mark.parametrize(("width", "dtype"), [(96, "f16"), (77, "f32")])
def test_a_load_is_masked_on_both_sides(device, data, width, dtype):
    x = data.whole((6, width), dtype)
    cuts = [(0, 64, 2), (1, 64, 2), (-1, 64, 2), (-6, 30, 4), (2, 40, 3), (99, 128, -1), (81, 48, -2), (5, 3, 2**30)]
    cases = {f"in_x[:, {start} :+ {count} : {step}]": taken(x, 1, start, count, step) for start, count, step in cuts}
    cases["in_x[7 :+ 5 : -2, 0 :+ 48 : 2]"] = taken(taken(x, 0, 7, 5, -2), 1, 0, 48, 2)
    cases["in_x[::-1, 3:70:5][1::2, ::-3]"] = x[::-1, 3:70:5][1::2, ::-3]
    cases["window(in_x[:, 4:61], -inf)[:, -1 :+ 32 : 2]"] = taken(x[:, 4:61], 1, -1, 32, 2, -np.inf)
    cases["window(in_x[:, 60:3:-2], 9.0)[:, -2 :+ 40]"] = taken(x[:, 60:3:-2], 1, -2, 40, 1, 9)
    cases["in_x[:, 1:40:3][:, pick(arange(16) - 1)]"] = taken(x[:, 1:40:3], 1, -1, 16, 1)
    cases["gather(in_x[2, 1::2], arange(8))"] = x[2, 1:17:2]
    cases["full(in_x[:, 70::-3][1, 4], 1)"] = x[1, 58:59]
    check_expressions(device, {"x": x}, cases)


STORES = """
@launch(64)
kernel test(X: tensor<f32>[4, 64], Y: tensor<f32>[R, N], at: i32) {
  let x = X[:, :]
  Y[0 :+ 4 : 2, at :+ 64 : 2] = x
  Y[1 :+ 4 : 2, at :+ 64 : 2] = x + 1.0
  Y[0 :+ 4 : 2, at + 1 :+ 64 : 2] = x + 2.0
  Y[1 :+ 4 : 2, at + 127 :+ 64 : -2] = x + 3.0
  Y[8 :+ 4, at + 63 :+ 64 : -1] = x
  Y[8 :+ 4, at + 64 :+ 64 : 3] = x
  atomic_add(Y[11 :+ 4 : -3, at :+ 64 : 2], x)
}
"""


@pytest.mark.parametrize(("width", "at"), [(160, 0), (101, -3)])
def test_a_store_is_masked_and_leaves_the_positions_between(device, data, width, at):
    x, y = data.whole((4, 64), "f32"), data.whole((12, width), "f32")
    want = np.zeros((12, 400), np.float32)
    want[:, 8 : 8 + width] = y
    launch(STORES, device, x, y, at, grid=(1,))
    part = want[:, 8 + at :]
    part[0:8:2, 0:128:2], part[1:8:2, 0:128:2], part[0:8:2, 1:128:2], part[1:8:2, 127::-2] = x, x + 1, x + 2, x + 3
    part[8:, 63::-1], part[8:, 64:256:3] = x, x
    part[11::-3, 0:128:2] += x
    assert_same(y, want[:, 8 : 8 + width])


def test_accesses_in_place_keep_their_order(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[2, 128]) {
      (X[:, ::2], X[:, 1::2]) = (X[:, 1::2], X[:, ::2] * 2.0)
      X[:, ::2] += X[:, 1::2]
      X[:, 1::2] -= 3.0 * X[:, ::2]
      X[:, :] += X[:, ::-1]
    }"""
    x = data.whole((2, 128), "f32")
    want = x.copy()
    launch(source, device, x, grid=(1,))
    want[:, ::2], want[:, 1::2] = want[:, 1::2].copy(), want[:, ::2] * 2
    want[:, ::2] += want[:, 1::2]
    want[:, 1::2] -= 3 * want[:, ::2]
    assert_same(x, want + want[:, ::-1])


def test_tiles_take_steps(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[8, 32], Y: tensor<f32>[8, 32], Z: tensor<f32>[5, 7], at: i32) {
      var t = X[:, :] + 1.0
      (t[:, ::2], t[:, 1::2]) = (t[:, 1::2] * t[::-1, ::2], -t[:, 30::-2])
      t[1::2, 3::4] += 1.0
      Y[:, :] = t
      var odd = X[:5, :7]
      odd[::2, ::3] = odd[at :+ 3 : -1, at - 2 :+ 3 : 2]
      odd[1::3, :] = (odd + 1.0)[4::-3, ::-1]
      Z[:, :] = odd
    }"""
    x, y, z = data.whole((8, 32), "f32"), blank((8, 32)), blank((5, 7))
    launch(source, device, x, y, z, 3, grid=(1,))
    t, odd = x + 1, x[:5, :7].copy()
    t[:, ::2], t[:, 1::2] = t[:, 1::2] * t[::-1, ::2], -t[:, 30::-2]
    t[1::2, 3::4] += 1
    odd[::2, ::3] = odd[3:0:-1, 1:7:2].copy()
    odd[1::3] = (odd + 1)[4::-3, ::-1]
    assert_same(y, t)
    assert_same(z, odd)


@pytest.mark.parametrize("length", [0, 7, 601, 2**31 - 1])
def test_a_length_may_be_known_only_at_run_time(device, data, length):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[N], Y: tensor<f32>[N], Z: tensor<f32>[N], n: i32) {
      Y[1 :+ n : 3] = X[N - 1 :+ n : -2]
      Z[::-1] = X[::2]
    }"""
    x, y, z = data.whole(1001, "f32"), np.full(1001, 9, np.float32), blank(1001)
    launch(source, device, x, y, z, length, grid=(1,))
    want, count = np.full(1001, 9, np.float32), min(length, 334)
    want[1::3][:count] = x[::-2][:count]
    assert_same(y, want)
    assert_same(z[::-1], np.concatenate([x[::2], np.zeros(500, np.float32)]))


def test_a_slice_that_is_too_large_to_hold_is_taken_in_pieces(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[N], Y: tensor<f32>[N], S: tensor<f32>[1]) {
      Y[20000 :+ 9001 : -2] = X[0 :+ 9001 : 2] - X[1 :+ 9001 : 2]
      Y[1 :+ 9001 : 2] *= 2.0
      S[:] = sum<axis 0>(X[20000 :+ 9001 : -1])
    }"""
    x, y, total = data.whole(20000, "f32"), data.whole(20000, "f32"), blank(1)
    want = y.copy()
    launch(source, device, x, y, total, grid=(1,))
    want[19998:1998:-2] = x[2:18002:2] - x[3:18002:2]
    want[1:18002:2] *= 2
    assert_same(y, want)
    assert total[0] == x[11000:].sum()


def test_python_gives_an_end_and_a_step(device, data):
    module = define("""
    @ph.kernel
    def test(X: Annotated[ph.Tensor, ph.f16, "N"], Y: Annotated[ph.Tensor, ph.f16, "M"]) -> None:
        s = ph.ctx.block.x * 64
        pooled = ph.max(X[2 * s : 2 * s + 2 * 64 : 2], X[2 * s + 1 : +64 : 2])
        Y[s + 63 : s - 1 : -1] = pooled[::-1]
    """)
    x, y = data.whole(300, "f16"), blank(150, np.float16)
    launch(module.test, device, x, y)
    assert_same(y, x.reshape(-1, 2).max(1))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let u = X[0, 0 :+ 8 : 0]", "a slice's step cannot be 0"),
        ("let u = X[0, 0 :+ 8 : n]", "a slice's step must be a constant"),
        ("let u = X[0, 0 :+ 8 : 0.5]", "a slice's step must be an integer"),
        ("let u = X[0, 0:8:-1]", "with a negative step, the start is the larger bound"),
        ("let u = t[:, 2 :+ 8 : 2]", "position 2 to 16 is outside axis 1 of `t`"),
        ("let u = t[3 :+ 3 : -2, :]", "position -1 to 3 is outside axis 0 of `t`"),
        ("I[0] = elem(I[ctx.thread :+ 4 : 2], 1)", "this stepped slice of `I` can only be loaded"),
    ],
)
def test_a_wrong_step_is_refused(body, message):
    assert_refused(body, message)
