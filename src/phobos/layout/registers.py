"""Register layouts: maps from (CTA, warp, lane, register) to a tile's coordinates.

Each of the four numbers is split into digits, one for each of its modes, fastest first. A digit
adds `digit * stride` to the coordinate on the mode's axis. Axes count from the last, as -1.

    Layout(register=(Mode(4, COL, 1),), lane=(Mode(8, COL, 4), Mode(4, ROW, 1)), warp=(Mode(2, ROW, 4),))

             cols 0-3   4-7   ...  28-31
    row 0    lane 0     1          7        warp 0
    row 1         8     9          15
    ...
    row 4         0     1          7        warp 1

The modes may reach past the tile. What registers hold out there is padding, and means nothing.
`layout.algebra` composes, inverts and reshapes layouts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from phobos.frozen import frozen

ROW, COL = -2, -1
LEVELS = ("register", "lane", "warp", "cta")
Point = tuple[int, ...]  # one coordinate for each axis


@frozen
class Mode:
    size: int
    axis: int | None = None  # None: threads that differ in this digit hold the same elements
    stride: int = 0

    def __str__(self) -> str:
        return f"{self.size}r" if self.axis is None else f"{self.size}@{self.axis}:{self.stride}"


def _merged(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for mode in modes:
        if mode.size == 1:
            continue
        if merged and merged[-1].axis == mode.axis and merged[-1].size * merged[-1].stride == mode.stride:
            merged[-1] = replace(merged[-1], size=merged[-1].size * mode.size)
        else:
            merged.append(mode)
    return tuple(merged)


def places(modes: Sequence[Mode]) -> list[tuple[Mode, int]]:
    """Each mode with the place value of its digit."""
    return [(mode, math.prod(lower.size for lower in modes[:i])) for i, mode in enumerate(modes)]


def points(modes: Sequence[Mode], rank: int) -> np.ndarray:
    """The coordinates that each number adds, as a [count, rank] array."""
    numbers = np.arange(math.prod(mode.size for mode in modes))
    result = np.zeros((len(numbers), rank), dtype=np.int64)
    for mode, place in places(modes):
        if mode.axis is not None:
            result[:, mode.axis] += numbers // place % mode.size * mode.stride
    return result


@frozen
class Layout:
    """The modes on one axis are the digits of its coordinate: they leave no gap and never overlap."""

    register: tuple[Mode, ...]
    lane: tuple[Mode, ...]
    warp: tuple[Mode, ...]
    cta: tuple[Mode, ...] = ()  # within a cluster

    def __post_init__(self) -> None:
        for level in LEVELS:
            object.__setattr__(self, level, _merged(getattr(self, level)))
        if (lanes := math.prod(mode.size for mode in self.lane)) != 32:
            raise ValueError(f"the sizes of the lane's modes multiply to {lanes}, and not to 32")

    def __str__(self) -> str:
        levels = zip(LEVELS, self.levels, strict=True)
        return " ".join(f"{name}({' '.join(map(str, modes))})" for name, modes in levels if modes)

    @property
    def levels(self) -> tuple[tuple[Mode, ...], ...]:
        return self.register, self.lane, self.warp, self.cta

    @property
    def modes(self) -> tuple[Mode, ...]:
        return self.register + self.thread + self.cta

    def _with_modes(self, change: Callable[[Mode], Mode]) -> Layout:
        return Layout(*(tuple(map(change, modes)) for modes in self.levels))

    @cached_property
    def registers(self) -> int:
        return math.prod(mode.size for mode in self.register)

    @cached_property
    def thread(self) -> tuple[Mode, ...]:
        """The modes of the thread's number in the CTA."""
        return _merged(self.lane + self.warp)

    @property
    def warps(self) -> int:
        return math.prod(mode.size for mode in self.warp)

    @property
    def replicated(self) -> bool:
        return any(mode.axis is None for mode in self.thread)

    def offsets(self, rank: int) -> list[Point]:
        """What each register adds to its thread's coordinates."""
        return [tuple(point) for point in points(self.register, rank).tolist()]

    def registers_at(self, rank: int) -> dict[Point, int]:
        """The register with each offset."""
        return {point: register for register, point in enumerate(self.offsets(rank))}

    def extent(self, axis: int) -> int:
        """The size of an axis with its padding."""
        return math.prod(mode.size for mode in self.modes if mode.axis == axis)

    def is_one_to_one(self) -> bool:
        """Whether the modes on each axis are the digits of its coordinate, as they must be."""
        modes = sorted((mode for mode in self.modes if mode.axis), key=lambda mode: mode.stride)
        reached: dict[int | None, int] = {}
        for mode in modes:
            if mode.stride != reached.get(mode.axis, 1):
                return False
            reached[mode.axis] = mode.stride * mode.size
        return True

    def thread_reach(self, axis: int) -> int:
        """The most that a thread's number adds on an axis."""
        return sum((mode.size - 1) * mode.stride for mode in self.thread if mode.axis == axis)

    def thread_period(self, axis: int) -> int:
        """The length along an axis after which the threads repeat.

        In the picture at the top it is 32 along the columns. Which such stretch an element lies in depends only on its
        register, so a slice at multiples of the period is a subset of each thread's registers.
        """
        return max((mode.size * mode.stride for mode in self.thread if mode.axis == axis), default=1)

    def run(self, axis: int) -> int:
        """How many neighbours along an axis a thread holds: a power of two, and they start at a multiple of it."""
        run = 1
        for mode in sorted((mode for mode in self.register if mode.axis == axis), key=lambda mode: mode.stride):
            if mode.stride == run:
                run *= mode.size
        return run & -run

    def warp_run(self, axis: int) -> int:
        """How many neighbours along an axis a warp touches when each of its lanes takes one run."""
        run = self.run(axis)
        for mode in sorted((mode for mode in self.lane if mode.axis == axis), key=lambda mode: mode.stride):
            if mode.stride == run:
                run *= mode.size
        return run

    def lane_bits(self, axis: int) -> list[int]:
        """The bits of a lane's number that move it along an axis."""
        along = [(mode, place) for mode, place in places(self.lane) if mode.axis == axis]
        return [place << bit for mode, place in along for bit in range(mode.size.bit_length() - 1)]

    def without(self, axes: Collection[int]) -> Layout:
        """The layout of a tile that broadcasts to this one along `axes`, or that is left by reducing them."""
        held = replace(self, register=tuple(mode for mode in self.register if mode.axis not in axes))
        return held._with_modes(lambda mode: Mode(mode.size) if mode.axis in axes else mode)

    def for_operand(self, shape: Sequence[int], operand_shape: Sequence[int]) -> Layout:
        """The layout that an operand needs to broadcast to a tile of `shape` in this layout."""
        rank = len(operand_shape)
        return self.without(
            [axis for axis in range(-len(shape), 0) if -axis > rank or operand_shape[axis] < shape[axis]]
        )

    def along(self, axis: int | None) -> Layout:
        """The layout of a row with one element for each position of `axis`, held wherever that position is."""
        others = {mode.axis for mode in self.modes if mode.axis not in (axis, None)}
        kept = self.without([other for other in others if other is not None])
        return kept._with_modes(lambda mode: replace(mode, axis=mode.axis and COL))

    def permuted(self, order: Sequence[int]) -> Layout:
        """The layout of the tile whose axis d is axis `order[d]` of this one. Every register keeps its element."""
        moves: dict[int | None, int] = {old: new - len(order) for new, old in enumerate(order)}
        return self._with_modes(lambda mode: replace(mode, axis=moves.get(mode.axis)))

    def transposed(self) -> Layout:
        return self.permuted((COL, ROW))

    def flips_within_warps(self, axis: int, size: int) -> bool:
        """Whether an axis can be reversed with no element leaving its warp, and no padding changing its thread."""
        is_unpadded = self.extent(axis) == size and all(mode.axis != axis for mode in self.warp + self.cta)
        return is_unpadded or self.thread_period(axis) == 1

    def renames(self, other: Layout) -> bool:
        """Whether every thread holds the same elements in both layouts, so that a conversion only renames registers."""
        return self.thread == other.thread and self.cta == other.cta
