"""Layouts for ops that must take the elements of an axis in order, such as a scan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from phobos.frozen import frozen
from phobos.layout.blocked import candidates
from phobos.layout.registers import LEVELS, Layout, Mode, places


@frozen
class Digit:
    """A mode, with its place value in the number of a register, a lane or a warp."""

    level: str
    mode: Mode
    place: int

    @property
    def steps(self) -> list[int]:
        """The powers of two below its size."""
        return [1 << bit for bit in range((self.mode.size - 1).bit_length())]


def digits_along(layout: Layout, axis: int) -> list[Digit]:
    """The digits of a position on the axis, lowest first."""
    levels = zip(LEVELS, layout.levels, strict=True)
    digits = [Digit(level, *pair) for level, modes in levels for pair in places(modes) if pair[0].axis == axis]
    return sorted(digits, key=lambda digit: digit.mode.stride)


def values_exchanged(layout: Layout, axis: int) -> int:
    """About how many values a thread reads from others, to scan one tile."""
    groups, count = layout.registers, 0
    for digit in digits_along(layout, axis):
        if digit.level == "register":
            groups //= digit.mode.size
        else:
            count += groups * (len(digit.steps) + 2 if digit.level == "lane" else digit.mode.size)
    return count


def in_order(shape: Sequence[int], warps: int, fast_axis: int, run: int, axis: int) -> Layout:
    """As `blocked`, but few threads share `axis`, and each holds neighbours on it. It is not the fast axis.

    `blocked` deals the rows of a [64, 32] tile out in rounds, so that a scan down the columns would cross all threads
    in each round. Here a thread has rows 2 t and 2 t + 1 instead of t and t + 32. Its accesses are as good as before.
    """
    others = [other for other in range(-1, -len(shape) - 1, -1) if other not in (fast_axis, axis)]
    found = (_stacked(layout, axis) for layout in candidates(tuple(shape), warps, [fast_axis, *others, axis], run))
    return min(found, key=lambda layout: (layout.registers, values_exchanged(layout, axis)))


def _stacked(layout: Layout, axis: int) -> Layout:
    """The same modes, reordered so that registers are the lowest digits of the axis, then lanes, and then warps."""
    along = [mode for mode in layout.register + layout.lane + layout.warp if mode.axis == axis]
    moved = {mode: replace(mode, stride=math.prod(low.size for low in along[:i])) for i, mode in enumerate(along)}
    return Layout(*(tuple(moved.get(mode, mode) for mode in modes) for modes in layout.levels))
