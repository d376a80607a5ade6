"""The tuner looks only at times, so every variant that it may choose must be right."""

import itertools

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, wide
from support.launching import example, launch

import phobos

KERNELS = {
    "gemm_fp32": "gemm",
    "gemm_fp16tc_fp32acc": "gemm",
    "gemm_fp16": "gemm",
    "matmul_t": "matmul_t",
    "flash_attention_fp32": "flash_attention",
    "flash_attention_fp16": "flash_attention",
    "flash_attention_causal": "causal_attention",
}


def check(stem, device, data, size, pins, declined=()):
    """Runs one variant on a ragged problem of about this size, and gives the optional steps that it took."""
    kernel, dtype = example(stem, KERNELS[stem]), "f32" if "fp32" in stem else "f16"
    if "attention" in stem:
        q, k, v = (data.normal((1, size, pins.get("D", kernel.header.constants["D"])), dtype) for _ in "qkv")
        out = blank(q.shape, dtype)
        steps = launch(kernel, device, q, k, v, out, 0.2, pins=pins, declined=declined)
        weights = np.exp(0.2 * wide(q[0]) @ wide(k[0]).T) * (np.tri(size) if "causal" in stem else 1)
        assert_close(out, weights @ wide(v) / weights.sum(1, keepdims=True), 4e-3, f"without {declined}")
    else:
        a, b, c = (data.whole((size, size), dtype, -1, 1) for _ in "abc")
        scalars, want = ((), wide(a) @ wide(b).T) if stem == "matmul_t" else ((1.0, 2.0), wide(a) @ wide(b) + 2 * c)
        steps = launch(kernel, device, a, b, c, *scalars, pins=pins, declined=declined)
        assert_same(c, want, f"without {declined}")
    return steps


def combinations(stem):
    tuned = example(stem, KERNELS[stem]).header.tuned
    return [dict(zip(tuned, values, strict=True)) for values in itertools.product(*tuned.values())]


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(
    ("stem", "pins"),
    [
        ("gemm_fp16tc_fp32acc", {"TILE_M": 128, "TILE_N": 128, "TILE_K": 64}),
        ("matmul_t", {"TILE_M": 128, "TILE_N": 128, "TILE_K": 64}),
        ("flash_attention_causal", {"BR": 128, "BC": 64, "D": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sanitized
def test_each_optional_step_can_be_left_out(device, data, stem, pins):
    for step in check(stem, device, data, 136, pins):
        assert step not in check(stem, device, data, 136, pins, [step])


@pytest.mark.on("cuda")
@pytest.mark.parametrize(
    ("stem", "pins"),
    [(stem, pins) for stem in KERNELS for pins in combinations(stem)],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value.values())),
)
def test_each_combination_that_fits(device, data, stem, pins):
    try:
        check(stem, device, data, 1000, pins)
    except phobos.DoesNotFit:
        pytest.skip("it does not fit this chip")
