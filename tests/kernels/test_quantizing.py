"""Conversions to integers that take in a rounding, though a clamp stands between."""

import numpy as np
from support.launching import check_expressions, kernel_of

EDGES = [
    0.5,
    1.5,
    2.5,
    0.49999997,
    6.5,
    7.5,
    126.5,
    127.5,
    128.5,
    254.5,
    255.5,
    1e-40,
    2.0**31,
    3e38,
    np.inf,
    np.nan,
    0,
]


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(x.astype(float)).clip(limits.min, limits.max).astype(dtype)


def test_they_give_what_the_steps_would_one_by_one(device):
    x = np.resize(np.float32([*EDGES, *np.negative(EDGES), 3.7]), (1, 128))
    cases = {
        "i8(clamp(round(x), -7.0, 7.0))": saturated(np.fmin(np.fmax(np.rint(x), -7), 7), np.int8),
        "i8(min(6.5, round(x)))": saturated(np.fmin(np.rint(x), 6.5), np.int8),
        "i32(max(ceil(x), -3.0))": saturated(np.fmax(np.ceil(x), -3), np.int32),
    }
    check_expressions(device, {"x": x}, cases, threads=32)


def test_a_rounding_takes_no_instruction_of_its_own():
    source = (
        """kernel test(X: tensor<f32>[2048], Y: tensor<i8>[2048]) { Y[:] = i8(clamp(round(X[:]), -127.0, 127.0)) }"""
    )
    ptx = kernel_of(source).compile(chip="sm_80").ptx
    assert "cvt.rni.f32" not in ptx and ptx.count("cvt.pack") * 2 == ptx.count("cvt.rni.s32.f32") > 0
