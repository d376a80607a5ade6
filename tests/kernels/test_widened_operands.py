"""Operands that were only widened are multiplied on tensor cores, and no others are."""

import ml_dtypes
import numpy as np
import pytest
from support.launching import kernel_of, launch

from phobos.dtypes import DTYPES


def source_of(left, right, total, body):
    return f"""
    @launch(128)
    kernel test(P: tensor<{left}>[64, K], Q: tensor<{right}>[64, K], Y: tensor<{total}>[64, 64]) {{
      var s: tile<{total}>[64, 64] = 0
      for j in range(0, K, 64) {{
        let p = P[:, j :+ 64]
        let q = Q[:, j :+ 64]
        {body}
      }}
      Y[:, :] = s
    }}"""


WIDENED = "s += dot_t(f32(p), f32(q))"
EXACT = [
    ("f16", "f16", "f32", WIDENED),
    ("bf16", "bf16", "f32", WIDENED),
    ("f8e4m3", "f8e5m2", "f32", WIDENED),
    ("i8", "u8", "f32", WIDENED),
    ("i8", "i8", "i32", "s += dot_t(i32(p), i32(q))"),
    ("bf16", "i8", "f32", "s += dot_t(p, q)"),
    ("f16", "u8", "f32", "s += dot_t(f32(p), f32(i32(q)))"),
    ("f16", "f16", "f32", "s += dot_t(f32(p), q)"),
    ("f16", "f16", "f32", "var w: tile<f32>[64, 64] = q; s += dot(f32(p), transpose(w)) + 0.0 * rowmax(w)"),
]


def extremes(name, rng):
    """The type's ends, and its smallest number. Those of `bf16` are kept to where `f32` can hold their products."""
    dtype = DTYPES[name]
    if not dtype.is_float:
        ends = np.iinfo(dtype.numpy)
        return rng.choice([ends.min, ends.max, 1, 101], 64).astype(dtype.numpy)
    ends = ml_dtypes.finfo(dtype.numpy)
    largest, smallest = min(float(ends.max), 2.0**60), max(float(ends.smallest_subnormal), 2.0**-60)
    return rng.choice([largest, -largest, smallest, 1 + float(ends.eps)], 64).astype(dtype.numpy)


@pytest.mark.parametrize(("left", "right", "total", "body"), EXACT)
def test_each_product_is_exact(device, left, right, total, body):
    rng, y = np.random.default_rng(0), np.zeros((64, 64), DTYPES[total].numpy)
    p, q = np.zeros((64, 128), DTYPES[left].numpy), np.zeros((64, 128), DTYPES[right].numpy)
    p[:, 70], q[:, 70] = extremes(left, rng), extremes(right, rng)
    launch(source_of(left, right, total, body), device, p, q, y)
    np.testing.assert_array_equal(y, p.astype(float) @ q.astype(float).T)


@pytest.mark.parametrize("case", EXACT)
def test_they_run_on_tensor_cores(case):
    compiled = kernel_of(source_of(*case)).compile(chip="sm_80")
    assert "mma.sync" in compiled.ptx
    assert not [warning for warning in compiled.warnings if "FMA" in warning]


@pytest.mark.parametrize(
    "case",
    [
        ("f16", "bf16", "f32", WIDENED),
        ("f16", "u16", "f32", WIDENED),
        ("f16", "f16", "f32", "s += dot_t(f32(p) * 1.1, f32(q))"),
        ("i8", "u8", "i32", "s += dot_t(i32(p), i32(q))"),
        ("f16", "f16", "f32", "s += dot_t(f32(i32(p)), f32(q))"),
        ("f16", "f16", "i32", "s += dot_t(i32(p), i32(q))"),
    ],
)
def test_operands_that_would_be_rounded_stay_on_the_fma_units(case):
    assert "mma" not in kernel_of(source_of(*case)).compile(chip="sm_80").ptx
