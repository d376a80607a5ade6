"""Grids with up to six axes, or with more than the hardware's 65535 CTAs on y or z."""

from typing import Annotated

import numpy as np
import pytest
from support.launching import kernel_of, launch

import phobos
import phobos.lang as ph

f32, i32 = np.float32, np.int32

SIX = """@launch(32)
kernel test(O: tensor<i32>[A, B, C, D, E, F]) {
  var code = 0
  for<const> axis in range(6) { code = (code * 4 + ctx.blocks[axis]) * 4 + ctx.block[axis] }
  O[ctx.block.x, ctx.block[1], ctx.block.z, ctx.block[3], ctx.block[4], ctx.block[5] * 2 :+ 2] = code
}"""


def test_six_axes_are_inferred(device):
    grid, out = (2, 1, 3, 2, 1, 2), np.zeros((2, 1, 3, 2, 1, 3), i32)
    launch(SIX, device, out)
    at = np.indices(out.shape)
    at[5] //= 2
    assert np.array_equal(out, sum((grid[axis] * 4 + at[axis]) * 16 ** (5 - axis) for axis in range(6)))


def test_a_kernel_may_read_fewer_or_more_axes_than_its_grid_has(device):
    source = """@launch(32)
    kernel test(O: tensor<i32>[N, 2]) { atomic_add(O[ctx.block.x, AXIS :+ 1], 1) }"""
    for axis, grid, wanted in ("ctx.block.y", (1, 2, 1, 3), [[3, 3]]), ("ctx.block[3]", (1, 2), [[2, 0]]):
        out = np.zeros((1, 2), i32)
        launch(source.replace("AXIS", axis), device, out, grid=grid)
        assert out.tolist() == wanted


def test_a_batch_of_products_on_five_axes(device):
    source = """@launch(128)
    kernel test(A: tensor<f16>[P, M, K], B: tensor<f16>[Q, N, K], C: tensor<f32>[P, Q, M, N]) {
      let (m, n, p, q) = (ctx.block[2] * 64, ctx.block[0] * 64, ctx.block[3], ctx.block[4])
      var total: tile<f32>[64, 64] = 0.0
      for k in range(0, K, 32) { total += dot_t(A[p, m :+ 64, k :+ 32], B[q, n :+ 64, k :+ 32]) }
      C[p, q, m :+ 64, n :+ 64] = total
    }"""
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 2, 72, 64)).astype(np.float16)
    c = kernel_of(source)(a, b, device=device)
    assert np.array_equal(c, np.einsum("pmk,qnk->pqmn", f32(a), f32(b)))


LONG = """@launch(32)
kernel test(O: tensor<i32>[N, 2]) {
  if ctx.block.y * 32768 < 0 { O[ctx.block.y, ctx.block.x] = ctx.blocks.y }
}"""


@pytest.mark.on("cuda")
def test_no_axis_ends_at_65535(device):
    out = np.zeros((70000, 2), i32)
    kernel_of(LONG)[2, 100](out, device=device)
    kernel_of(LONG)[2, 70000](out, device=device)
    assert not out[:65536].any() and (out[65536:] == 70000).all()


@pytest.mark.on("sim")
def test_one_call_site_may_cross_the_limit_of_an_axis(device, monkeypatch):
    """With a lower limit, since the simulator would take minutes for the real one."""
    monkeypatch.setattr("phobos.runtime.arguments.grid.GRID_LIMITS", (2**31 - 1, 3, 3))
    kernel = kernel_of(
        """@launch(32)
        kernel test(O: tensor<i32>[5, 2, 3]) { O[ctx.block.y, ctx.block.z, ctx.block.x] += ctx.blocks.y }"""
    )
    out = np.zeros((5, 2, 3), i32)
    for rows in 3, 5, 2:
        kernel[3, rows, 2](out, device=device)
    assert out.tolist() == [[[total] * 3] * 2 for total in (10, 10, 8, 5, 5)]


def test_only_a_grid_beyond_the_hardware_gets_a_folded_variant():
    kernel, out = kernel_of(LONG), np.zeros((70000, 2), i32)
    plain, folded = (kernel.prepare(out, grid=(2, y), device="sim:sm_80") for y in (65535, 70000))
    assert plain.contract["version"] == 1 and plain.contract["launch_grid"] == [["grid", axis] for axis in range(3)]
    assert folded.contract["version"] == 2 and folded.contract["launch_grid"][1:] == [1, 1]
    assert "st.global" in folded.ptx and "ctaid.y" not in folded.ptx
    with pytest.raises(phobos.LaunchError, match="has 4900000000 CTAs, and the limit is 2147483647"):
        kernel[70000, 70000](out, device="cpu")
    with pytest.raises(phobos.LaunchError, match="one to six integers"):
        kernel[(1,) * 7](out, device="cpu")


def test_the_contract_of_six_axes_passes_them_last():
    contract = kernel_of(SIX).compile("sm_80").contract
    assert contract["version"] == 2 and len(contract["grid"]) == 6
    assert contract["arguments"][-6:] == [{"type": "i32", "value": ["grid", axis]} for axis in range(6)]


@pytest.mark.parametrize(("axis", "message"), [("6", "6"), ("n", "constant")])
def test_an_axis_is_a_constant_below_six(axis, message):
    with pytest.raises(phobos.CompileError, match=message):
        kernel_of(f"kernel test(O: tensor<i32>[1], n: i32) {{ O[0] = ctx.block[{axis}] }}").compile("sm_80")


def test_the_python_spelling():
    @ph.kernel
    def test(Y: Annotated[ph.Tensor, ph.i32, "A B"]) -> None:
        Y[ph.ctx.block[3], ph.ctx.block[0]] = ph.ctx.blocks[3] * 10 + ph.ctx.block.x

    assert test(pins={"A": 2, "B": 3}, device="cpu").tolist() == [[20, 21, 22]] * 2
