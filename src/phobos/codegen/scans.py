r"""Folds and scans that keep the order of their elements, in any layout.

The modes that a layout has on the axis are the digits of a position. From the lowest digit up, they gather the
elements into ever larger groups of neighbours. Here are 16 elements in 2 registers, 4 lanes and 2 warps:

    position     0  1 | 2  3 | 4  5 | 6  7 || 8  9 | 10 11 | 12 13 | 14 15
    registers    \__/   \__/   \__/   \__/    \__/   \___/   \___/   \___/      in each thread
    lanes        \_______________________/    \__________________________/      by shuffles
    warps        \_______________________________________________________/      through shared memory

A fold combines each group into its *total*, digit by digit. A scan does that too, and then comes down again with each
group's *prefix*: the fold of all that comes before it. A group's prefix is that of the group around it, combined with
the totals of its earlier siblings. An element's result is its prefix, combined with itself.

A combiner has no known neutral element, so a prefix comes with a guard that says whether there is one. For the same
reason padding cannot be filled in. It lies at the end of the axis, where it does no harm to a forward scan. Otherwise
each total carries one more value, which says whether it starts with a real element.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Value
from phobos.codegen.reductions import among_warps
from phobos.frozen import frozen
from phobos.ir.tile.folds import CombiningOp, FoldOp, ScanOp
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.ordered import Digit, digits_along
from phobos.layout.registers import Mode, Point

State = tuple[Value, ...]  # one value for each tile of the op
Totals = dict[Point, State]  # by the register that holds the group's first element


@frozen
class Prefix:
    state: State
    exists: Guard = True


Prefixes = dict[Point, Prefix | None]  # None: nothing comes before the group


@emits(FoldOp)
def _fold(e: Emitter, op: FoldOp) -> tuple[list[Value], ...]:
    line = _Line(e, op)
    totals = line.elements
    for digit in line.digits:
        totals = line.fold(totals, digit)
    points = line.layout.without([line.axis]).offsets(line.rank)
    return tuple([totals[point][index] for point in points] for index in range(len(op.outs)))


@emits(ScanOp)
def _scan(e: Emitter, op: ScanOp) -> tuple[list[Value], ...]:
    line = _Line(e, op)
    prefixes = line.prefixes(line.elements, line.digits)
    results = [line.extended(prefixes[point], element) for point, element in line.elements.items()]
    return tuple([state[index] for state in results] for index in range(len(op.outs)))


class _Line:
    """The elements along the op's axis, as one thread sees them."""

    def __init__(self, e: Emitter, op: CombiningOp) -> None:
        self.e, self.op, self.axis = e, op, op.axis.value.data
        self.layout, shape = layout_of(op.sources[0]), shape_of(op.sources[0])
        self.rank, self.digits = len(shape), digits_along(self.layout, self.axis)
        self.is_buffer_used = False
        self.skips_padding = op.must_skip_padding(self.layout)
        states = zip(*(e[source] for source in op.sources), strict=True)
        self.elements: Totals = dict(zip(self.layout.offsets(self.rank), states, strict=True))
        if self.skips_padding:
            within = e.within(self.layout, shape, [self.axis])
            for point, state in self.elements.items():
                is_real = within(point)
                self.elements[point] = (*state, is_real if isinstance(is_real, Value) else e.f.constant("i1", is_real))

    # Combining

    def combine(self, left: State, right: State) -> State:
        if not self.skips_padding:
            return self._call(left, right)
        earlier, later = (right, left) if self.op.is_reverse else (left, right)
        is_real: Guard = later[-1] if later[-1].number is None else bool(later[-1].number)
        if is_real is False:
            return earlier
        return (*self.select(is_real, self._call(left[:-1], right[:-1]), earlier[:-1]), earlier[-1])

    def _call(self, left: State, right: State) -> State:
        e, combiner = self.e, self.op.combiner.data
        arguments = (*left, *right, *(e[capture] for capture in self.op.captures))

        def write_out() -> State:
            e.values.update(zip(combiner.arguments, arguments, strict=True))
            for step in combiner.steps:
                e.emit(step)
            return tuple(e[result] for result in combiner.results)

        state: State = e.f.once((combiner, *map(str, arguments)), write_out)
        return state

    def select(self, guard: Guard, chosen: State, other: State) -> State:
        return tuple(self.e.f.select(guard, a, b) for a, b in zip(chosen, other, strict=True))

    def extended(self, prefix: Prefix | None, state: State) -> State:
        return state if prefix is None else self.select(prefix.exists, self.combine(prefix.state, state), state)

    def joined(self, outer: Prefix | None, inner: Prefix) -> Prefix:
        if outer is None:
            return inner
        state = self.select(inner.exists, self.extended(outer, inner.state), outer.state)
        assert isinstance(inner.exists, Value)
        return Prefix(state, outer.exists | inner.exists if isinstance(outer.exists, Value) else True)

    # Finding a group's siblings

    def in_registers(self, totals: Totals, mode: Mode) -> dict[Point, list[Point]]:
        """For each larger group, its members in the order in which they are combined."""
        groups: dict[Point, list[Point]] = {}
        for point in sorted(totals, key=lambda point: point[self.axis], reverse=self.op.is_reverse):
            first = list(point)
            first[self.axis] -= point[self.axis] // mode.stride % mode.size * mode.stride
            groups.setdefault(tuple(first), []).append(point)
        return groups

    def rank_in(self, digit: Digit) -> Value:
        """How many siblings come before this thread's group."""
        number = (self.e.lane if digit.level == "lane" else self.e.thread // 32) // digit.place % digit.mode.size
        return digit.mode.size - 1 - number if self.op.is_reverse else number

    def shuffled(self, state: State, how: str, lane: Value | int) -> State:
        return tuple(ptx.shuffle(value, how, lane, clamp=0 if how == "up" else 31) for value in state)

    def in_warps(self, totals: Totals, mode: Mode) -> dict[Point, list[State]]:
        """For each group, the totals of all its siblings and its own, in the order in which they are combined."""
        if self.is_buffer_used:
            self.e.barrier()
        self.is_buffer_used = True
        cell_bytes = self.op.cell_bytes
        is_uniform = not self.skips_padding and all(dtype_of(tile).bytes == cell_bytes for tile in self.op.sources)
        width = math.gcd(len(totals), 16 // cell_bytes) if is_uniform else 1
        columns = list(zip(*totals.values(), strict=True))
        vectors = [column[at : at + width] for column in columns for at in range(0, len(totals), width)]

        def is_alike(other: Mode) -> bool:
            return other.axis == self.axis and other.stride < mode.stride

        found = list(among_warps(self.e, self.op, self.layout, [mode], vectors, is_alike, cell_bytes))
        order = -1 if self.op.is_reverse else 1
        return {point: list(zip(*found[at :: len(totals)], strict=True))[::order] for at, point in enumerate(totals)}

    # Folding

    def fold(self, totals: Totals, digit: Digit) -> Totals:
        """The totals of the next larger groups. All threads that have a part of one get the same bits."""
        if digit.level == "register":
            groups = self.in_registers(totals, digit.mode)
            return {first: functools.reduce(self.combine, map(totals.__getitem__, groups[first])) for first in groups}
        if digit.level == "warp":
            siblings = self.in_warps(totals, digit.mode)
            return {point: functools.reduce(self.combine, states) for point, states in siblings.items()}
        totals = dict(totals)
        for step in digit.steps:
            is_right = (self.e.lane & (step * digit.place)).compare("ne", 0)
            for point, own in totals.items():
                other = self.shuffled(own, "bfly", step * digit.place)
                totals[point] = self.combine(self.select(is_right, other, own), self.select(is_right, own, other))
        return totals

    # Scanning

    def prefixes(self, totals: Totals, digits: Sequence[Digit]) -> Prefixes:
        """The prefix before each group. The groups have these totals, and `digits` tell them apart."""
        if not digits:
            return dict.fromkeys(totals)
        digit, *higher = digits
        if digit.level == "register":
            return self._register_prefixes(totals, digit, higher)
        find = self._lane_prefixes if digit.level == "lane" else self._warp_prefixes
        inner, larger = find(totals, digit, bool(higher))
        outer = self.prefixes(larger, higher)
        return {point: self.joined(outer.get(point), prefix) for point, prefix in inner.items()}

    def _register_prefixes(self, totals: Totals, digit: Digit, higher: Sequence[Digit]) -> Prefixes:
        outer = self.prefixes(self.fold(totals, digit), higher) if higher else {}
        found: Prefixes = {}
        for first, members in self.in_registers(totals, digit.mode).items():
            found[members[0]] = outer.get(first)
            for before, member in itertools.pairwise(members):
                found[member] = Prefix(self.extended(found[before], totals[before]))
        return found

    def _lane_prefixes(self, totals: Totals, digit: Digit, has_higher: bool) -> tuple[dict[Point, Prefix], Totals]:
        """The prefixes among siblings, and the totals of the larger groups. Each step doubles what a lane has seen."""
        rank, lane, place = self.rank_in(digit), self.e.lane, digit.place
        how, running = "down" if self.op.is_reverse else "up", dict(totals)
        for step in digit.steps:
            for point, own in running.items():
                running[point] = self.extended(Prefix(self.shuffled(own, how, step * place), rank >= step), own)
        inner = {point: Prefix(self.shuffled(own, how, place), rank > 0) for point, own in running.items()}
        bits = (digit.mode.size - 1) * place
        last = lane & ~bits if self.op.is_reverse else lane | bits
        return inner, {point: self.shuffled(own, "idx", last) for point, own in running.items() if has_higher}

    def _warp_prefixes(self, totals: Totals, digit: Digit, has_higher: bool) -> tuple[dict[Point, Prefix], Totals]:
        rank, inner, larger = self.rank_in(digit), dict[Point, Prefix](), Totals()
        for point, (first, *others) in self.in_warps(totals, digit.mode).items():
            own = running = first
            for count, sibling in enumerate(others, 1):
                own = self.select(rank >= count, running, own) if count > 1 else own
                running = self.combine(running, sibling)
            inner[point], larger[point] = Prefix(own, rank > 0), running
        return inner, larger
