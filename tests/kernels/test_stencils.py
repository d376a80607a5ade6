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
@pytest.mark.parametrize(("dtype", "columns"), [("f32", 520), ("bf16", 520), ("u8", 528)])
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
        ("range(hi, lo, -2)", 0, 8, range(2, 9, 2)),
        ("range(lo, hi)", 2**31 - 1, 0, []),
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
