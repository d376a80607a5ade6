"""Vectors of consecutive offsets become slices, and mean what they did."""

import numpy as np
import pytest
from support.arrays import assert_same, guarded
from support.chips import on_one_chip
from support.launching import launch
from support.passes import after, up_to

from phobos.transforms.offsets import slice_by_offsets

MASKED = """@launch(32)
kernel test(X: tensor<f32>[N], Cases: tensor<i32>[C, 2], Y: tensor<f32>[C, 64], Z: tensor<f32>[C, N]) {
  let (at, width) = (Cases[ctx.block.x, 0], Cases[ctx.block.x, 1])
  let cols = arange(64)
  let x = X[pick(where(cols < width, at + cols, -1))]
  Y[ctx.block.x, :] = x
  Z[ctx.block.x, pick(where(at + cols < width, at + cols, -1))] = gather(X, cols + 3)
}"""


@on_one_chip
def test_masked_offsets_keep_their_edges_also_where_they_wrap(device, data):
    starts, widths = [0, 8, -5, 70, 2**31 - 9, -(2**31)], [64, 17, 0, -3, 99, 2**31 - 1, -(2**31)]
    cases = np.array([(at, width) for at in starts for width in widths], np.int32)
    x, y, z = guarded(data.normal(100)), guarded(np.ones((42, 64), np.float32)), guarded(np.ones((42, 100), np.float32))
    wanted = y.copy(), z.copy()
    launch(MASKED, "cpu", x, cases, *wanted)
    launch(MASKED, device, x, cases, y, z)
    assert_same(y, wanted[0])
    assert_same(z, wanted[1])
    after(up_to(slice_by_offsets), MASKED).lacks("tile.pick", "tile.gather")


def product(cols="(n + arange(16)) % N", last="C[:, n :+ 16] = acc"):
    return f"""@launch(32)
    kernel test(A: tensor<f32>[8, K], B: tensor<f32>[K, N], C: tensor<f32>[8, N], D: tensor<f32>[8, W]) {{
      let (n, wrapping) = (ctx.block.x * 16, 3 * K + arange(16))
      var acc: tile<f32>[8, 16] = 0.0
      for k in range(0, K, 8) {{ acc += dot(A[:, k :+ 8], B[k :+ 8, pick({cols})]) }}
      {last}
    }}"""


@pytest.mark.parametrize(
    ("source", "is_sliced"),
    [
        (product(), True),
        (product("min(n + arange(16), N - 1)", "C[:, n :+ 16] = acc - colsum(acc)"), True),
        (product("(n + arange(16)) % W"), False),
        (product("min(n + arange(16), N - 2)"), False),
        (product("(n + 1 + arange(16)) % N"), False),
        (product(last="C[:, n :+ 16] = acc - rowsum(acc)"), False),
        (product(last="C[:, n :+ 16] = acc; D[:, n :+ 16] = acc"), False),
        (product(last="C[:, n :+ 16] = flip<axis 1>(acc)"), False),
        (product("where(wrapping < W, n + arange(16), -1)"), False),
    ],
    ids=range(9),
)
def test_a_wrap_or_a_mask_goes_only_if_no_result_can_tell(source, is_sliced):
    assert (after(up_to(slice_by_offsets), source).count("tile.pick") == 0) == is_sliced


@on_one_chip
def test_a_product_without_its_wrap_is_right_at_a_ragged_edge(device, data):
    a, b, c = data.whole((8, 20)), guarded(data.whole((20, 21))), guarded(np.zeros((8, 21), np.float32))
    launch(product(), device, a, b, c, c.copy())
    assert_same(c, a @ b)
