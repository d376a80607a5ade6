"""In a persistent kernel, the loads of tensors that it never writes run on through its grid barriers."""

import numpy as np
import pytest
from support.graphs import whole_numbers
from support.launching import kernel_of, launch

LAYERS = """@persistent @launch(64)
kernel test(x: tensor<f32>[1, 256], U: tensor<f32>[Z, N, 256], V: tensor<f32>[Z, 2, 256, 256], h: tensor<f32>[1, 256]) {
  let (me, all) = (ctx.block.x, ctx.blocks.x)
  for z in range(Z) {
    var row = x[:, :]
    for n in range(me * 16, N, all * 16) { h[:, n :+ 16] = transpose(rowsum(U[z, n :+ 16, :] * row)) }
    grid_barrier()
    row = h[:, :]
    for n in range(me * 32, 256, all * 32) {
      x[:, n :+ 32] = transpose(rowsum(V[z, 0, n :+ 32, :] * row) - rowsum(V[z, 1, n :+ 32, :] * row))
    }
    grid_barrier()
  }
}"""


@pytest.mark.sanitized
def test_loops_of_any_length_share_the_pipelines(device):
    """Of the first loop, one CTA has no iteration and one a ragged tile."""
    x, u, v = whole_numbers(1, 256), whole_numbers(2, 40, 256, seed=1), whole_numbers(2, 2, 256, 256, seed=2)
    u[:, :, 8:], h = 0, np.zeros((1, 256), np.float32)
    want = x.copy()
    for z in range(2):
        want = want @ u[z].T @ (v[z, 0] - v[z, 1])[:, :40].T
    steps = launch(LAYERS, device, x, u, v, h, declined=())
    assert np.array_equal(x, want)
    assert "crossing" in steps or device != "sim:sm_90a"


@pytest.mark.sanitized
def test_weights_that_the_kernel_writes_wait_for_the_barrier(device):
    source = """@persistent @launch(64)
    kernel test(W: tensor<f32>[32, 256], Same: tensor<f32>[32, 256], y: tensor<f32>[32, 1]) {
      for n in range(ctx.block.x * 4, 32, ctx.blocks.x * 4) { W[28 - n :+ 4, :] += 1.0 }
      grid_barrier()
      for n in range(ctx.block.x * 4, 32, ctx.blocks.x * 4) { y[n :+ 4, :] = rowsum(Same[n :+ 4, :]) }
    }"""
    w, y = whole_numbers(32, 256), np.zeros((32, 1), np.float32)
    want = (w + 1).sum(1, keepdims=True)
    launch(source, device, w, w, y)
    assert np.array_equal(y, want)


def test_a_grid_of_the_callers_keeps_its_room_and_loads_into_registers_during_the_barrier():
    arrays = [np.zeros(shape, np.float32) for shape in [(1, 256), (2, 40, 256), (2, 2, 256, 256), (1, 256)]]
    plan = kernel_of(LAYERS.replace(" 32", " 4").replace(" 16", " 4")).prepare(*arrays, grid=3, device="sim:sm_90a")
    assert "cp.async.bulk" not in plan.ptx
    assert "starts to load before the grid barrier has ended" in plan.explain()
