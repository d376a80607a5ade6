"""The range analysis: what it proves of ordinary positions, and that it proves nothing of those that wrap."""

import itertools

import numpy as np
import pytest
from support.checking import parsed

from phobos.analysis.bounds import Affine, Bounds
from phobos.check import check_kernel
from phobos.dtypes import I8, I32
from phobos.ir.editing import find
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval, result_of
from phobos.limits import MAX_EXTENT
from phobos.options import Options, TensorClass
from phobos.reference.numbers import function
from phobos.target import MAX_NARROW_EXTENT

ANY = Interval.of(I32)


def analysed(start, bits, loops="", options=None):
    """The analysis of a kernel that stores a slice at `start` inside `loops`, and that start."""
    opened = "".join(f"for {loop} {{ " for loop in loops.split(";") if loop)
    body = f"{opened}X[{start} :+ 8] = 1.0{' }' * opened.count('{')}"
    text = f"@aligned(N = 24) kernel test(X: tensor<f32>[N], U: tensor<u8>[M], n: i32, wide: i64) {{ {body} }}"
    kernel = check_kernel(parsed(text), "test", index_bits=bits)
    return Bounds(kernel, options), find(kernel.func, ops.StoreOp)[0].offsets[0]


@pytest.mark.parametrize(
    ("start", "bits", "loops", "low", "high"),
    [
        ("ctx.block.x * 128 + 5", 64, "", 5, (2**31 - 2) * 128 + 5),
        ("ctx.block.x * 128", 32, "", ANY.low, ANY.high - 127),
        ("ctx.block.y * 128 + 5", 32, "", 5, 65534 * 128 + 5),
        ("ctx.blocks.x - 1 - ctx.block.x", 32, "", 0, 2**31 - 2),
        ("M", 64, "", 0, MAX_EXTENT),
        ("U[0] * 256 + U[1]", 32, "", 0, 65535),
        ("n & 1023", 32, "", 0, 1023),
        ("n % 10", 32, "", -9, 9),
        ("n >> 28", 32, "", -8, 7),
        ("min(max(n, 3), 40)", 32, "", 3, 40),
        ("abs(n)", 32, "", ANY.low, ANY.high),
        ("i32(wide)", 64, "", ANY.low, ANY.high),
        ("k + 32", 32, "k in range(0, M, 64)", 32, 2**31 - 32),
        ("j - i", 32, "i in range(100); j in range(i, 100)", 0, 99),
        ("i * 1640531527 % 100", 32, "i in range(n)", -99, 99),
        ("i * 1640531527 % 100", 64, "i in range(n)", 0, 99),
        ("i * 1640531527 * 1640531527 % 100", 64, "i in range(n)", -99, 99),
    ],
)
def test_ranges(start, bits, loops, low, high):
    bounds, value = analysed(start, bits, loops)
    assert bounds.range(value) == Interval(low, high)


@pytest.mark.parametrize(
    ("start", "bits", "divisor"),
    [
        ("ctx.block.x * 48", 64, 48),
        ("ctx.block.x * 48", 32, 16),
        ("ctx.block.y * 48", 32, 48),
        ("N", 32, 24),
        ("N * M", 32, 8),
        ("(n & 255) * 3 * (U[0] * 5)", 32, 15),
        ("i32(wide * 12)", 64, 4),
        ("ctx.block.x * 48 / 3", 32, 1),
    ],
)
def test_only_a_power_of_two_divides_what_may_wrap(start, bits, divisor):
    bounds, value = analysed(start, bits)
    assert bounds.divisor(value) == divisor


def test_a_value_that_may_wrap_keeps_only_its_modular_form():
    bounds, value = analysed("ctx.block.x * 128 + 5", 32)
    assert bounds.modular(value) == Affine(5, {"ctx.block.x": 128})
    assert bounds.form(value) == Affine.of(value)
    bounds, value = analysed("ctx.block.x * 128 + 5", 64)
    assert bounds.form(value) == Affine(5, {"ctx.block.x": 128})


def test_a_counter_stays_a_whole_step_below_an_aligned_end():
    bounds, value = analysed("k", 32, "k in range(0, N, 8)")
    room = Affine.of("N") - bounds.form(value)
    assert bounds.never_negative(room - 8) and not bounds.never_negative(room - 9)


@pytest.mark.parametrize(("ahead_of_time", "high"), [(False, MAX_NARROW_EXTENT), (True, ANY.high)])
def test_only_the_launcher_keeps_extents_away_from_the_end_of_the_index(ahead_of_time, high):
    bounds, value = analysed("M", 32, options=Options({"U": TensorClass()}, ahead_of_time=ahead_of_time))
    assert bounds.range(value).high == high


@pytest.mark.parametrize("fn", ["add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor", "shl", "shr"])
def test_an_interval_holds_every_result(fn):
    ends = [-128, -77, -8, -1, 0, 1, 3, 7, 64, 127]
    intervals = [Interval(low, high) for low, high in itertools.combinations_with_replacement(ends, 2)]
    for a, b in itertools.product(intervals, intervals):
        x, y = np.arange(a.low, a.high + 1)[:, None], np.arange(b.low, b.high + 1)
        if fn in ("div", "rem"):
            y = np.where(y == 0, 1, y)
        results = function(fn, I8)(x, y & 7 if fn in ("shl", "shr") else y)
        assert Interval(results.min(), results.max()) in result_of(fn, [a, b], 8), (a, b)
