"""Slices that are shifted along the contiguous axis, and slices that a loop would load again."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import kernel_of, launch


def shifted(x, *starts):
    """The elements of `x` at these distances along its axes, with zeros outside."""
    framed = np.pad(x.astype(np.float32), 16)
    return framed[tuple(slice(16 + start, 16 + start + size) for start, size in zip(starts, x.shape, strict=True))]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "columns"), [("f32", 520), ("bf16", 520), pytest.param("u8", 528, marks=pytest.mark.thorough)]
)
def test_the_taps_of_a_filter_share_aligned_vectors(device, data, dtype, columns):
    source = f"""@launch(32) kernel test(X: tensor<{dtype}>[M, N], Y: tensor<f32>[M, N]) {{
      let (m, n) = (ctx.block.y, ctx.block.x * 512)
      Y[m, n :+ 512] = f32(X[m, n - 5 :+ 512]) + 2.0 * f32(X[m, n + 2 :+ 512]) + 4.0 * f32(X[m, n :+ 512]) -
                       f32(X[m, n + 1 :+ 512])
    }}"""
    x, y = data.whole((2, columns), dtype), blank((2, columns), np.float32)
    taken = launch(source, device, x, y, declined=())
    assert_same(y, shifted(x, 0, -5) + 2 * shifted(x, 0, 2) + 4 * shifted(x, 0, 0) - shifted(x, 0, 1))
    assert device == "cpu" or "splicing" in taken


MARCH = """@launch(32) kernel test(U: tensor<f32>[Z, N], V: tensor<f32>[Z, N], lo: i32, hi: i32) {{
  for z in {steps} {{
    V[z, 0 :+ 128] = U[z - 2, 0 :+ 128] + 2.0 * U[z, 0 :+ 128] + 4.0 * U[z + 2, 0 :+ 128] + 8.0 * U[z + 1, 0 :+ 128]
  }}
}}"""


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("steps", "lo", "hi", "planes"),
    [
        ("range(lo, hi)", -1, 9, range(9)),
        pytest.param("range(hi, lo, -2)", 0, 8, range(2, 9, 2), marks=pytest.mark.thorough),
        pytest.param("range(lo, hi)", 2**31 - 1, 0, [], marks=pytest.mark.thorough),
    ],
)
def test_planes_roll_through_registers(device, data, steps, lo, hi, planes):
    u, v = data.whole((9, 100), "f32"), np.zeros((9, 100), np.float32)
    taken = launch(MARCH.format(steps=steps), device, u, v, lo, hi, grid=(1,), declined=())
    wanted = shifted(u, -2, 0) + 2 * u + 4 * shifted(u, 2, 0) + 8 * shifted(u, 1, 0)
    assert_same(v, np.where(np.isin(np.arange(9), planes)[:, None], wanted, 0))
    assert device == "cpu" or "halos" in taken


def test_a_tensor_that_the_loop_writes_is_loaded_each_time():
    source = (
        MARCH.format(steps="range(lo, hi)").replace("V[z, 0", "U[z, 0").replace("U[z, 0 :+ 128] +", "U[z, 1 :+ 128] +")
    )
    assert not {"halos", "splicing"} & set(kernel_of(source).compile(chip="sm_80").contract["optional"])


@pytest.mark.sampled
def test_a_wide_stencil_passes_through_shared_memory(device, data):
    taps = [(dy, 0) for dy in range(-4, 5)] + [(0, -3), (0, 2), (1, 5)]
    total = " + ".join(f"{at + 1}.0 * U[z, {dy} :+ 16, {dx} :+ 64]" for at, (dy, dx) in enumerate(taps))
    source = f"""@launch(128) kernel test(U: tensor<f32>[Z, Y, X], V: tensor<f32>[Z, Y, X]) {{
      for z in range(Z) {{ V[z, 0 :+ 16, 0 :+ 64] = {total} }}
    }}"""
    u, v = data.whole((3, 14, 60), "f32"), blank((3, 14, 60), np.float32)
    taken = launch(source, device, u, v, grid=(1,), declined=())
    assert_same(v, sum((at + 1) * shifted(u, 0, dy, dx) for at, (dy, dx) in enumerate(taps)))
    assert device == "cpu" or {"boxes", "splicing"} <= set(taken)
