"""Composing and inverting layouts, and from those, joining, splitting, reshaping and slicing their axes.

A layout splits each of its numbers (register, lane, warp, CTA) into digits, and adds each digit to a coordinate. A
`Map` does the same to coordinates: it splits each into digits, and adds those to other coordinates. Composing the two
cuts the layout's modes wherever one of the map's digits ends. Here a row of 64 is split into two rows of 32:

    column              1    2    4    8   16   32      place values
    the layout's      | register |       lane      |
    the map's         |        column         | row |
    composed          | register |    lane    | lane|    the lane's mode has become two

Sizes need not be powers of two, so a cut may fall where no digit can end: 3 does not divide a mode of 4. Then the
result is no layout, and the functions here give None.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter

from phobos.layout.registers import COL, Layout, Mode, places

# For each axis, the digits of its coordinate, fastest first. The last one takes all that is left, whatever its size.
Map = Mapping[int, Sequence[Mode]]
Shape = tuple[int, ...]

# The axes of an inverse, whose coordinates say who holds an element.
CTA, WARP, LANE, REGISTER = -4, -3, -2, -1


def compose(layout: Layout, then: Map) -> Layout | None:
    """The layout that gives what `then` makes of the coordinates that `layout` gives."""
    levels = []
    for modes in layout.levels:
        level: list[Mode] = []
        for mode in modes:
            pieces = [mode] if mode.axis is None else _cut(mode, then[mode.axis])
            if pieces is None:
                return None
            level += pieces
        levels.append(tuple(level))
    return Layout(*levels)


def _cut(mode: Mode, digits: Sequence[Mode]) -> list[Mode] | None:
    """The mode in pieces, one for each of the digits that it overlaps."""
    pieces, end = [], mode.stride * mode.size
    for index, (digit, place) in enumerate(places(digits)):
        digit_end = end if index == len(digits) - 1 else place * digit.size
        low, high = max(mode.stride, place), min(end, digit_end)
        if low < high:
            if low % place or high % low or end % high or digit_end % high:
                return None
            pieces.append(Mode(high // low, digit.axis, digit.stride * (low // place)))
    return pieces


def invert(layout: Layout, rank: int) -> Map:
    """From an element's coordinates to its first holder, as (CTA, warp, lane, register).

    What lies past the layout's extent has no holder, and goes to a last digit with no axis.
    """
    found: dict[int, list[tuple[int, Mode]]] = {axis: [] for axis in range(-rank, 0)}
    for level, modes in zip((REGISTER, LANE, WARP, CTA), layout.levels, strict=True):
        for mode, place in places(modes):
            if mode.axis is not None:
                found[mode.axis].append((mode.stride, Mode(mode.size, level, place)))
    return {
        axis: [*(digit for _, digit in sorted(digits, key=itemgetter(0))), Mode(1)] for axis, digits in found.items()
    }


def join(layout: Layout, shape: Shape, axis: int) -> Layout | None:
    """The layout of the tile in which `axis` and the axis before it have become one."""
    *before, outer, inner = shape[: len(shape) + axis + 1]
    return reshape(layout, shape, (*before, outer * inner, *shape[len(shape) + axis + 1 :]))


def split(layout: Layout, shape: Shape, axis: int, inner: int) -> Layout | None:
    """The layout of the tile in which `axis` has become two, the second of size `inner`."""
    *before, size = shape[: len(shape) + axis + 1]
    return reshape(layout, shape, (*before, size // inner, inner, *shape[len(shape) + axis + 1 :]))


@lru_cache(maxsize=1024)
def reshape(layout: Layout, shape: Shape, new_shape: Shape) -> Layout | None:
    """The layout in which every register of every thread keeps its element, when the tile takes a new shape.

    Each group of old axes is joined into one, which is then split into new axes. Only the first of those that are
    joined may have padding, since that of another would land among the elements.
    """
    joining: dict[int, Sequence[Mode]] = {}
    splitting: dict[int, Sequence[Mode]] = {}
    for group, (old_axes, new_axes) in enumerate(_groups(shape, new_shape), start=1):
        first = next((axis for axis in old_axes if layout.extent(axis) > 1), COL)
        if any(layout.extent(axis) > shape[axis] for axis in old_axes if axis > first):
            return None
        for axis in old_axes:
            stride = math.prod(shape[inner] for inner in old_axes if inner > axis)
            joining[axis] = [Mode(shape[axis], -group, stride)]
        long_axes = [axis for axis in new_axes if new_shape[axis] > 1] or new_axes[-1:]
        splitting[-group] = [Mode(new_shape[axis], axis, 1) for axis in reversed(long_axes)]
    joined = compose(layout, joining)
    return joined and compose(joined, splitting)


def slice_steps(whole: Shape, starts: Sequence[int], part: Shape) -> dict[int, int]:
    """For each axis that a slice cuts, the largest step on which its ends and those of the whole tile lie."""
    axes, part = range(-len(whole), 0), (1,) * len(whole) + part
    return {axis: math.gcd(whole[axis], starts[axis], part[axis]) for axis in axes if part[axis] < whole[axis]}


def resize(layout: Layout, shape: Shape, steps: Mapping[int, int]) -> Layout | None:
    """Gives a slice's layout from its tile's, or the tile's from the slice's. `shape` is that of the result.

    A slice is then a subset of each thread's registers. That needs threads which repeat within the `steps`, so that
    only the number of repeats differs. Otherwise there is no such layout.
    """
    for axis, step in steps.items():
        size = shape[axis] if -axis <= len(shape) else 1
        period = layout.thread_period(axis)
        if step % period:
            return None
        is_repeat = [mode.axis == axis and mode.stride >= period for mode in layout.register]
        modes = [mode for mode, repeats in zip(layout.register, is_repeat, strict=True) if not repeats]
        position = is_repeat.index(True) if any(is_repeat) else len(modes)
        modes.insert(position, Mode(size // period, axis, period))
        layout = replace(layout, register=tuple(modes))
    return layout


def refinement(shapes: Sequence[Shape]) -> Shape:
    """A shape from which these come by joining axes: [64, 3, 32] for [64, 96] and [192, 32].

    There is none for [2, 3] and [3, 2]. Where two shapes conflict like that, the earlier one has its way.
    """
    cuts = {1}
    for shape in shapes:
        for axis in range(len(shape)):
            cut = math.prod(shape[axis:])
            if all(cut % other == 0 or other % cut == 0 for other in cuts):
                cuts.add(cut)
    return tuple(outer // inner for outer, inner in pairwise(sorted(cuts, reverse=True))) or (1,)


def _groups(shape: Shape, new_shape: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements: [6, 4, 5] and [24, 5] have two."""

    def elements_before(sizes: Shape, axis: int) -> int:
        return math.prod(sizes[:axis])

    old, new = ({elements_before(sizes, axis) for axis in range(-len(sizes), 0)} for sizes in (shape, new_shape))
    starts = sorted(((old & new) - {math.prod(shape)}) | {1})

    def axes_from(sizes: Shape, start: int) -> list[int]:
        end = next((later for later in starts if later > start), math.inf)
        return [axis for axis in range(-len(sizes), 0) if start <= elements_before(sizes, axis) < end]

    return [(axes_from(shape, start), axes_from(new_shape, start)) for start in starts]
