"""Interval arithmetic, checked by enumeration."""

import itertools
import math
import operator

import pytest

from phobos.dtypes import I32
from phobos.ir.tile.intervals import Interval, result_of

INTERVALS = [Interval(low, high) for low, high in itertools.combinations_with_replacement([-5, -2, 0, 1, 3, 7], 2)]
MEANINGS = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "div": lambda a, b: int(a / b) if b else a,
    "rem": lambda a, b: int(math.fmod(a, b)) if b else 0,
    "shl": lambda a, b: a << b % 32,
    "shr": lambda a, b: a >> b % 32,
}


def members(interval):
    return range(interval.low, interval.high + 1)


@pytest.mark.parametrize("fn", MEANINGS)
def test_every_result_is_inside(fn):
    for a, b in itertools.product(INTERVALS, repeat=2):
        exact = Interval.around([MEANINGS[fn](x, y) for x in members(a) for y in members(b)])
        assert exact in result_of(fn, [a, b], 32), (a, b)
        if fn in ("add", "sub", "mul", "min", "max"):
            assert exact == result_of(fn, [a, b], 32)


def test_results_do_not_wrap():
    assert result_of("neg", [Interval.of(I32)], 32) == Interval(-(2**31) + 1, 2**31)


def test_ends_move_inward_to_multiples():
    assert Interval(-7, 9).multiples_of(4) == Interval(-4, 8)
