"""The networks sort whatever they are meant for. It is enough to try zeros and ones."""

import numpy as np
import pytest

from phobos.layout.blocked import blocked
from phobos.layout.sorting import bitonic_network, plan_sort, sorting_network


def assert_sorts(pairs, rows):
    for low, high in pairs:
        rows[:, low], rows[:, high] = rows[:, low] & rows[:, high], rows[:, low] | rows[:, high]
    assert (rows[:, :-1] <= rows[:, 1:]).all()


@pytest.mark.parametrize("count", range(1, 15))
def test_a_sorting_network(count):
    assert_sorts(sorting_network(count), np.arange(2**count)[:, None] >> np.arange(count) & 1)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 8, 12, 20, 32])
def test_a_bitonic_network(count):
    rows = [np.roll(np.arange(count) < ones, by) for ones in range(count + 1) for by in range(count)]
    assert_sorts(bitonic_network(count), np.array(rows))


@pytest.mark.parametrize(
    ("shape", "kept", "method", "needs_buffer"),
    [
        ((4, 1024), 1024, "network", False),  # each warp has a line
        ((1, 1024), 1024, "network", True),
        ((1, 4096), 64, "bisection", True),
        ((1, 4096), 2000, "network", True),
        ((16, 64), 8, "network", False),
        ((16, 64), 2, "passes", False),
    ],
)
def test_the_method_follows_how_many_are_kept(shape, kept, method, needs_buffer):
    plan = plan_sort(blocked(shape, warps=4, run=4), -1, shape[-1], kept, element_bits=32)
    assert (plan.method, plan.buffer_bytes > 0) == (method, needs_buffer)
    assert plan.result.is_one_to_one() and plan.result.extent(-1) >= kept
