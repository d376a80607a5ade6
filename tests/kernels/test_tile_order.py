"""Whatever the order of the tiles, each runs once."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.launching import launch

from phobos.codegen import tile_scheduler as generated
from phobos.lower import tile_scheduler as planned

pytestmark = pytest.mark.on("sim", "cuda")

# The last axis of the grid has the longest tiles at its end. Two axes share nothing.
TRIANGLE = """@launch(128)
kernel test(A: tensor<f16>[P, R, L, 16], B: tensor<f16>[P, R, L, 16], C: tensor<f32>[P, R, L, 16]) {
  let (r, p, row) = (ctx.block.x, ctx.block.y, ctx.block.z * 64)
  var acc: tile<f32>[64, 16] = 0.0
  for k in range(0, row + 64, 64) {
    acc += dot_t(A[p, r, k :+ 64, :], B[p, r, k :+ 16, :])
  }
  C[p, r, row :+ 64, :] += acc
}"""


@pytest.mark.parametrize(("planes", "rows", "cols"), [(2, 1, 3), (1, 7, 2), (5, 2, 3)])
def test_groups_of_uneven_tiles_reach_across_planes(device, monkeypatch, planes, rows, cols):
    if device == "sim:sm_75":
        pytest.skip("its CTAs run in the order of the grid")
    monkeypatch.setattr(generated, "ROUND_TILES", 3)
    monkeypatch.setattr(planned, "GROUP_ITERATION_BYTES", 1)
    a, b = (np.random.default_rng(seed).integers(-2, 3, (planes, rows, cols * 64, 16)).astype("f2") for seed in (0, 1))
    blocks, out = (planes, rows, cols, 64, 16), np.zeros(a.shape, np.float32)
    assert "sorting" in launch(TRIANGLE, device, a, b, out, grid=(rows, planes, cols), declined=())
    steps = a.reshape(blocks).astype("f4") @ b.reshape(blocks)[..., :16, :].swapaxes(-1, -2)
    assert_same(out, steps.cumsum(2).reshape(out.shape))
