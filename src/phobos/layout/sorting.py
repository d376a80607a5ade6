"""How a tile in any layout is sorted along an axis, and when elements can be taken from it by shuffles.

A *line* is the elements that differ only on that axis. A *team* is the threads that hold a line between them.

Each key is sorted together with its position, so no two are equal, and it does not matter which thread starts with
which. The result can then lie as suits the method, whatever the source's layout was. There are three methods:

    network    sorts whole lines. Each thread ends with neighbours, as most comparisons are between those.
    passes     finds the next smallest key, a few times over.
    bisection  finds a bound with few more keys below it than are wanted, and sorts only those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

from phobos.frozen import frozen
from phobos.intmath import cdiv, ceil_power_of_two, round_up
from phobos.layout.registers import Layout, Mode, Point

BUFFER_BYTES = 32 * 1024  # more keys than this cross between warps in several rounds
MOST_PASSES = 4
SHORTEST_BISECTED = 256  # a shorter line is sorted in less time than it takes to count its keys a few times
BARRIER_CYCLES = 16

Pair = tuple[int, int]


def _size(modes: Sequence[Mode], axis: int) -> int:
    return math.prod(mode.size for mode in modes if mode.axis == axis)


@frozen
class Lines:
    """How a layout holds the lines along an axis."""

    layout: Layout
    axis: int

    @property
    def registers(self) -> int:
        """How many registers of each thread one line takes."""
        return _size(self.layout.register, self.axis)

    @property
    def lanes(self) -> int:
        return _size(self.layout.lane, self.axis)

    @property
    def warps(self) -> int:
        return _size(self.layout.warp, self.axis)

    @property
    def per_thread(self) -> int:
        return self.layout.registers // self.registers

    @property
    def teams(self) -> int:
        """How many teams the CTA has. Replicas count as teams of their own."""
        return 32 * self.layout.warps // (self.lanes * self.warps)

    def grouped(self, rank: int) -> dict[Point, list[tuple[int, int]]]:
        """For each line of a thread, by its offset: its registers, with the offset of each on the axis."""
        found: dict[Point, list[tuple[int, int]]] = {}
        for register, point in enumerate(self.layout.offsets(rank)):
            line = tuple(0 if axis == self.axis else point[axis] for axis in range(-rank, 0))
            found.setdefault(line, []).append((register, point[self.axis]))
        return found

    def in_runs(self) -> Layout:
        """The same teams, with neighbours in each thread, and neighbouring runs in neighbouring lanes."""
        lane = self._renumbered(self.layout.lane, self.registers)
        warp = self._renumbered(self.layout.warp, self.registers * self.lanes)
        return Layout((Mode(self.registers, self.axis, 1), *self.layout.without([self.axis]).register), lane, warp)

    def in_each_warp(self, length: int) -> Layout:
        """The same teams with shorter lines, dealt out to the lanes in turn. Each warp of a team has the whole line."""
        others = self.layout.without([self.axis])
        register = (Mode(cdiv(length, self.lanes), self.axis, self.lanes), *others.register)
        return Layout(register, self._renumbered(self.layout.lane, 1), others.warp)

    def _renumbered(self, modes: Sequence[Mode], stride: int) -> tuple[Mode, ...]:
        found = []
        for mode in modes:
            found.append(Mode(mode.size, self.axis, stride) if mode.axis == self.axis else mode)
            stride *= mode.size if mode.axis == self.axis else 1
        return tuple(found)


@frozen
class SortPlan:
    method: Literal["network", "passes", "bisection"]
    lines: Lines
    result: Layout
    key_bytes: int  # with its position
    candidates: int = 0  # the most keys of a line that may lie below the bound

    @property
    def keys_per_round(self) -> int:
        """How many keys each thread hands to another warp at once, in a network."""
        layout = self.lines.layout
        return max(1, min(layout.registers, BUFFER_BYTES // (32 * layout.warps * self.key_bytes)))

    @property
    def partials_bytes(self) -> int:
        """The room for what each warp of a team tells the others about each line: a key, or two numbers."""
        lines = self.lines
        return round_up(lines.teams * lines.per_thread * lines.warps * 16, 16) if lines.warps > 1 else 0

    @property
    def buffer_bytes(self) -> int:
        lines = self.lines
        if self.method == "network":
            return self.keys_per_round * 32 * lines.layout.warps * self.key_bytes if lines.warps > 1 else 0
        return self.partials_bytes + lines.teams * lines.per_thread * self.candidates * self.key_bytes


def position_bits(layout: Layout, axis: int) -> int:
    return (layout.extent(axis) - 1).bit_length()


@lru_cache(maxsize=256)
def plan_sort(layout: Layout, axis: int, length: int, kept: int, element_bits: int) -> SortPlan:
    """Chooses the method that gives the first `kept` of each line's `length` elements."""
    lines = Lines(layout, axis)
    is_one_word = max(8, element_bits) + position_bits(layout, axis) + 2 <= 32
    key_bytes = 4 if is_one_word else 8 if element_bits <= 32 else 12
    if kept <= min(MOST_PASSES, length // 4):
        return SortPlan("passes", lines, lines.in_each_warp(kept), key_bytes)
    candidates = round_up(2 * kept, lines.lanes)
    plan = SortPlan("bisection", lines, lines.in_each_warp(kept), key_bytes, candidates)
    is_long = length >= max(4 * candidates, SHORTEST_BISECTED)
    fits_one_warp = candidates // lines.lanes <= max(16, lines.registers)
    if is_long and fits_one_warp and key_bytes <= 8 and plan.buffer_bytes <= BUFFER_BYTES:
        return plan
    return SortPlan("network", lines, lines.in_runs(), key_bytes)


def sorting_network(count: int) -> list[Pair]:
    """Pairs to put in order, one after another, which sort any `count` keys: Batcher's odd-even merge sort.

    It is that of the next power of two, less the pairs that reach past `count`. Keys there can be thought of as
    infinite, and so would never move.
    """

    def merge(items: range) -> Iterator[Pair]:
        if len(items) == 2:
            yield items[0], items[1]
        else:
            yield from merge(items[0::2])
            yield from merge(items[1::2])
            yield from zip(items[1:-1:2], items[2::2], strict=True)

    def sort(items: range) -> Iterator[Pair]:
        if len(items) > 1:
            yield from sort(items[: len(items) // 2])
            yield from sort(items[len(items) // 2 :])
            yield from merge(items)

    return [(low, high) for low, high in sort(range(ceil_power_of_two(count))) if high < count]


def bitonic_network(count: int) -> list[Pair]:
    """The same for keys that rise and then fall, or are a rotation of such."""
    if count % 2:
        return sorting_network(count)
    half = count // 2
    later = [(start + low, start + high) for start in (0, half) for low, high in bitonic_network(half)]
    return [(low, low + half) for low in range(half)] + later


def takes_by_shuffles(source: Layout, shape: Sequence[int], result: Layout, axis: int) -> bool:
    """Whether each thread finds its lines of a source of this shape in its own warp, and sooner than in shared memory.

    A lane hands the same register to all who read it, so each element that is taken costs a shuffle for every register
    of its line.
    """
    lines = Lines(source, axis)
    axes = {mode.axis for mode in result.modes if mode.axis is not None}
    broadcast = [other for other in axes if -other > len(shape) or shape[other] == 1]
    is_near = lines.warps == 1 and source.without([axis]).renames(result.without([axis, *broadcast]))
    return is_near and lines.registers * result.registers <= source.registers + result.registers + BARRIER_CYCLES
