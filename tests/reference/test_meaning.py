"""Corners of the language's meaning, as constants and as values computed while a kernel runs."""

import ml_dtypes
import numpy as np
import pytest
from support.checking import run

from phobos.dtypes import BF16, converted
from phobos.ir.tile.functions import FUNCTIONS
from phobos.reference import numbers


def value_of(expression, x, bits=32):
    """With `x` as a constant, as a scalar and as a tile, which must agree."""
    kind = "f32" if isinstance(x, float) else f"i{bits}"
    source = f"""
    @index_bits({bits})
    kernel test(Y: tensor<f64>[3], given: {kind}) {{
      let x = {x!r}
      Y[0] = {expression}
      let x = given
      Y[1] = {expression}
      var x: tile<{kind}>[1] = given
      Y[2 :+ 1] = {expression}
    }}"""
    run(source, y := np.zeros(3), x)
    assert len(set(map(repr, y))) == 1, y
    return y[0]


@pytest.mark.parametrize(
    ("expression", "x", "want"),
    [
        ("x / 2", -7, -3),
        ("x % 2", -7, -1),
        ("x >> 1", -7, -4),
        ("x + 1", 2**31 - 1, -(2**31)),
        ("x / -1", -(2**31), -(2**31)),
        ("x & 0xFFFFFF00", -1, -256),
        ("popcount(x)", -2, 31),
        ("i8(x)", 200, -56),
        ("where(i8(x) < 200, 1, 0)", 100, 1),
        ("f32(x / 2)", 7, 3),
        ("sqrt(x)", 16, 4),
        ("f16bits(x)", 0x13C00, 1),
        ("bitcast(x, i32)", 1.0, 0x3F800000),
        ("bitcast(x, f32)", 0x40000000, 2),
        ("x % 2.0", -7.5, -1.5),
        ("round(x)", 2.5, 2),
        ("i32(x)", -3e9, -(2**31)),
        ("i8(x * inf - x * inf)", 1.0, 0),
        ("f16(x)", 65519.0, 65504),
        ("f16(x)", 70000.0, np.inf),
        ("bf16(x)", 263.0, 264),
        ("bf16(x)", 2**24 + 2**16 + 1, 2**24 + 2**17),
        ("bf16(f64(x) + 1e-9)", 257.0, 258),
        ("f32(x + 1.0)", 16777216.0, 16777216),
        ("f64(x) * 0.1", 1.0, 0.1),
        ("f64(x) * (1.0 / 3.0)", 1.0, 1 / 3),
        ("f64(x) * -1e300", 1.0, -1e300),
        ("f64(x) * f32(0.1)", 1.0, float(np.float32(0.1))),
    ],
)
def test_folding_agrees_with_running(expression, x, want):
    assert value_of(expression, x) == want


def test_a_power_of_a_negative_number_is_nan_as_on_a_gpu():
    assert np.isnan(value_of("pow(x, 2)", -3.0)) and value_of("pow(x, 2)", 3.0) == 9


def test_a_wide_index_wraps_only_where_asked():
    assert [value_of(text, 2**31 - 1, bits=64) for text in ("x + 1", "i32(x + 1)")] == [2**31, -(2**31)]


def test_every_function_has_a_meaning():
    assert {*numbers.FUNCTIONS, "convert", "bitcast"} == set(FUNCTIONS)


def test_a_wide_number_is_rounded_to_bf16_once():
    just_above_a_tie = np.float64([257 + 2**-30, -257 - 2**-30, 257, np.inf])
    assert converted(just_above_a_tie, BF16).tolist() == np.array([258, -258, 256, np.inf], ml_dtypes.bfloat16).tolist()


def test_an_undefined_tile_shows():
    run("kernel test(Y: tensor<f32>[2]) { var t: tile<f32>[2]; t[0] = 1.0; Y[:] = t }", y := np.zeros(2, np.float32))
    assert y[0] == 1 and np.isnan(y[1])
