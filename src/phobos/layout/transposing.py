"""Layouts for a tile that is loaded along one axis, and stored to shared memory along the other.

Tensor cores transpose only 16-bit operands, so any other must lie with its depth contiguous. The layout that suits the
load gives each thread a run along a row, and a warp's store then hits one bank many times over. Here a thread holds a
block, whose rows are its loads and whose columns are its stores:

                 columns 0-3   4-7    8-11   12-15
    rows  0-3       lane 0      1       8      9          Eight lanes store 16 bytes each at once. These take two lines
    rows  4-7            2      3      10     11          that are 4 apart, and four chunks of each, which the swizzle
    rows  8-11           4      5      12     13          sends to eight different groups of banks.
    rows 12-15           6      7      14     15
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from phobos.intmath import cdiv
from phobos.layout.registers import COL, ROW, Layout, Mode
from phobos.target import CACHE_LINE_BYTES

_POWERS = (16, 8, 4, 2, 1)


def in_blocks(shape: tuple[int, ...], warps: int, along: int, longest_run: int) -> Iterator[Layout]:
    """All such layouts of a matrix that need no padding. The load's runs lie `along` this axis."""
    across = ROW + COL - along
    for run, depth, first_lanes, lanes_across in itertools.product(_POWERS, _POWERS, (32, 2, 1), (1, 2, 4, 8)):
        if run > longest_run or first_lanes * lanes_across > 32:
            continue
        lanes_along = 32 // lanes_across
        if shape[along] % (run * lanes_along) or shape[across] % (depth * lanes_across):
            continue
        left_along, left_across = shape[along] // (run * lanes_along), shape[across] // (depth * lanes_across)
        warps_across = math.gcd(warps, left_across)
        warps_along = warps // warps_across
        if left_along % warps_along:
            continue
        lane = (
            Mode(first_lanes, along, run),
            Mode(lanes_across, across, depth),
            Mode(lanes_along // first_lanes, along, run * first_lanes),
        )
        warp = Mode(warps_across, across, depth * lanes_across), Mode(warps_along, along, run * lanes_along)
        repeats = (
            Mode(left_along // warps_along, along, run * lanes_along * warps_along),
            Mode(left_across // warps_across, across, depth * lanes_across * warps_across),
        )
        yield Layout((Mode(run, along, 1), Mode(depth, across, 1), *repeats), lane, warp)


def load_passes(layout: Layout, along: int, vector: int, element_bytes: int) -> int:
    """What a warp's loads of at most `vector` elements cost: a pass to issue each, and one for each cache line."""
    rows = math.prod(mode.size for mode in layout.lane if mode.axis not in (along, None))
    lines = rows * cdiv(layout.warp_run(along) * element_bytes, CACHE_LINE_BYTES)
    return layout.registers // min(vector, layout.run(along)) * (1 + lines)
