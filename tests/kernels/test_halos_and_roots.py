"""Slices that are loaded as one, roots that flush nothing, and the loops that are unrolled for their scalars."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same
from support.launching import kernel_of, launch
from support.passes import after, up_to

from phobos.transforms.halos import merge_overlapping_loads

TAPS = """@launch(32) kernel test(X: tensor<f32>[T, C], Y: tensor<f32>[T, C], start: i32) {{
  let t = start + ctx.block.x * 4
  {target}[ctx.block.x * 4 :+ 4, 0 :+ {width}] =
    X[t :+ 4, 0 :+ {width}] + 2.0 * X[t - 2 :+ 4, 0 :+ {width}] - X[t + 1 :+ 4, 0 :+ {width}] * X[t :+ 4, 1 :+ {width}]
}}""".replace("=\n    X", "= X")


@pytest.mark.parametrize("start", [0, -7, 2**31 - 3])
def test_a_slice_with_a_halo_is_masked_as_its_parts_are(device, start):
    x, y = np.random.default_rng(0).integers(-9, 9, (10, 60)).astype(np.float32), np.ones((10, 60), np.float32)
    x[3, 5], x[9, 0] = np.inf, np.nan
    steps = launch(TAPS.format(target="Y", width=64), device, x, y, start, grid=(3,), declined=())
    assert device == "cpu" or "halos" in steps

    def at(shift, column=0):
        rows = np.arange(10) + start + shift
        return np.where(
            ((rows >= 0) & (rows < 10))[:, None], np.pad(x, ((0, 0), (0, 1)))[rows % 10, column:][:, :60], 0
        )

    with np.errstate(invalid="ignore"):
        assert_same(y, at(0) + 2 * at(-2) - at(1) * at(0, 1))


@pytest.mark.parametrize(("target", "width", "loads"), [("Y", 64, 2), ("X", 64, 4), ("Y", 32, 4)])
def test_slices_stay_apart_if_they_are_written_or_too_narrow(target, width, loads):
    assert after(up_to(merge_overlapping_loads), TAPS.format(target=target, width=width)).count("tile.load") == loads


BODIES = """@launch(32) kernel test(P: tensor<f32>[N], F: tensor<f32>[N], eps: f32) {{
  let x = P[0 :+ 32]
  var pull: tile<f32>[32] = 0.0
  for j in range(N) {{
    let d = P[j] - x
    pull = max(pull, rsqrt(d * d + {softening}))
  }}
  F[0 :+ 32] = pull
}}"""


@pytest.mark.parametrize("eps", [0.25, 1e-40, 0.0])
def test_a_root_of_a_subnormal_sum_stays_finite(device, eps):
    points, pulls = np.arange(7, dtype=np.float32), np.zeros(7, np.float32)
    steps = launch(BODIES.format(softening="eps"), device, points, pulls, eps, grid=(1,), declined=())
    assert device == "cpu" or "unrolling" in steps
    assert_close(pulls, np.full(7, float(np.float32(eps)) ** -0.5 if eps else np.inf, np.float32), 1e-5)


@pytest.mark.parametrize(
    ("softening", "forms"), [("1e-6", {".ftz"}), ("eps * eps", {".ftz", ""}), ("1e-40", {""}), ("1e-6 + x", {""})]
)
def test_a_root_flushes_only_what_cannot_occur(softening, forms):
    ptx = kernel_of(BODIES.format(softening=softening)).compile("sm_80").ptx
    assert {form for form in (".ftz", "") if f"rsqrt.approx{form}.f32" in ptx} == forms
