"""Reduces several values across a warp in one butterfly, by transposing them on the way.

A plain butterfly takes a shuffle for each value and each bit of the lane's number, and leaves every result in every
lane. A transposing one pairs the values off at each bit. A lane keeps the one of each pair that its bit names, and
sends the other, so half as many go on:

                  lane 0          lane 1          lane 2          lane 3
    at first      a0 b0 c0 d0     a1 b1 c1 d1     a2 b2 c2 d2     a3 b3 c3 d3
    bit 0         a01   c01       b01   d01       a23   c23       b23   d23
    bit 1         a0123           b0123           c0123           d0123

Warps then have as much less to exchange. In the end, one shuffle for each value brings it back to all lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from phobos.intmath import cdiv
from phobos.layout.registers import Layout


def warps_along(layout: Layout, axis: int) -> int:
    return math.prod(mode.size for mode in layout.warp if mode.axis == axis)


def values_left(count: int, bits: Sequence[int]) -> int:
    """In each lane, after a transposing butterfly over these bits of its number."""
    return cdiv(count, 1 << len(bits))


def place_of(index: int, bits: Sequence[int]) -> tuple[int, int]:
    """Which of the values that are left is the result of this one, and the bits that are set in a lane that has it."""
    return index >> len(bits), sum(bit for step, bit in enumerate(bits) if (index >> step) & 1)


def transposing_pays(layout: Layout, axis: int, counts: Sequence[int]) -> bool:
    """Whether it saves an eighth of the instructions. A thread has so many values of each kind of reduction."""
    bits, warps = layout.lane_bits(axis), warps_along(layout, axis)
    between_warps = 2 * warps if warps > 1 else 0  # a load and an operation for each
    in_vectors = warps + cdiv(warps, 4) if warps > 1 and len(bits) == 5 else between_warps
    plain, transposing = sum(counts) * (2 * len(bits) + in_vectors), sum(counts)
    for count in counts:
        for _ in bits:
            transposing += 2 * count  # a pair takes two selects, a shuffle and the operation
            count = cdiv(count, 2)
        transposing += count * between_warps
    return 8 * transposing <= 7 * plain
