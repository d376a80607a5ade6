"""Reductions and running sums: first within a thread, then by shuffles, then between warps in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Operation

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Guard, Number, Value, all_of
from phobos.codegen.numbers import apply
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.ops import JoinSumsOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import ROW, Layout, Mode, places

State = Sequence[Value]  # a partial result: one value, or for `argmax` a value and its position
NO_POSITION = 2**31 - 1


def _fold(combine: Callable[[State, State], State], states: Sequence[State]) -> State:
    """In a few chains side by side: one would stall on each step, and a tree would hold half the inputs."""
    chains = list(states[:2])
    for index, state in enumerate(states[2:]):
        chains[index % 2] = combine(chains[index % 2], state)
    return combine(*chains) if len(chains) == 2 else chains[0]


def _first_largest(a: State, b: State) -> State:
    """As with `max`, a NaN loses to any number."""
    top = apply("max", a[0], b[0])
    a_wins, b_wins = (apply("eq", state[0], top) for state in (a, b))
    takes_a = top.f.select(a_wins ^ b_wins, a_wins, a[1] < b[1])
    return top, top.f.select(takes_a, a[1], b[1])


def _lane_bits(layout: Layout, mode: Mode) -> list[int]:
    place = next(place for other, place in places(layout.lane) if other == mode)
    return [place << bit for bit in range(mode.size.bit_length() - 1)]


def _among_warps(
    e: Emitter,
    op: Operation,
    layout: Layout,
    modes: Sequence[Mode],
    values: Sequence[Value],
    alike: Callable[[Mode], bool],
) -> Iterator[list[Value]]:
    """For each value, that of the same lane in every warp along `modes`. Lanes that are `alike` hold the same."""
    slot: Number = 0
    lanes, guards = 1, list[Guard]()
    for lane_mode, digit in e.digits(layout.lane, e.lane):
        if alike(lane_mode):
            guards.append(digit.equals(0))
        else:
            slot, lanes = slot + digit * lanes, lanes * lane_mode.size
    along = [(mode, place) for mode, place in places(layout.warp) if mode in modes]
    warp, cell_bytes = e.thread // 32, max(4, dtype_of(op.operands[0]).bytes)
    own = e.buffer(op) + (warp * lanes + slot) * cell_bytes
    warp_bytes = lanes * cell_bytes
    value_bytes = e.entry.warps * warp_bytes
    for index, value in enumerate(values):
        ptx.store(own + index * value_bytes, [value], all_of(guards))
    e.barrier()
    first, offsets = own, [0]
    for mode, place in along:
        first -= warp // place % mode.size * (place * warp_bytes)
        offsets = [offset + digit * place * warp_bytes for digit in range(mode.size) for offset in offsets]
    fastest, fastest_place = along[0]
    for index, value in enumerate(values):
        is_dense = fastest_place * warp_bytes * 8 == BITS[value.type]
        run = math.gcd(fastest.size, 16 // cell_bytes) if is_dense else 1
        addresses = (first + index * value_bytes + offset for offset in offsets[::run])
        yield [part for address in addresses for part in ptx.load(address, value.type, run)]


@emits(ops.ReduceOp, gpu.ThreadSumOp)
def _reduce(e: Emitter, op: ops.ReduceOp | gpu.ThreadSumOp) -> list[Value]:
    layout, shape, dtype = layout_of(op.source), shape_of(op.source), dtype_of(op.source)
    kind, axis, f = op.kind.data if isinstance(op, ops.ReduceOp) else "sum", op.axis.value.data, e.f
    neutral = ops.neutral_of(kind, dtype)

    def combine(a: State, b: State) -> State:
        return _first_largest(a, b) if kind == "argmax" else [apply("add" if kind == "sum" else kind, a[0], b[0])]

    within, first = e.within(layout, shape, [axis]), f.of(e.origin(layout, len(shape))[axis])
    groups: dict[tuple[int, ...], list[State]] = {point: [] for point in layout.without([axis]).offsets(len(shape))}
    for point, value in zip(layout.offsets(len(shape)), e[op.source], strict=True):
        if (is_real := within(point)) is not False:
            state = [f.select(is_real, value, f.constant(value.type, neutral))]
            if kind == "argmax":
                state.append(f.select(is_real, first + point[axis], NO_POSITION))
            groups[tuple(0 if i == axis % len(shape) else at for i, at in enumerate(point))].append(state)
    states = [_fold(combine, group) for group in groups.values()]
    if isinstance(op, ops.ReduceOp):
        states = _join(e, op, layout, axis, states, combine)
    return [state[-1] for state in states]


def _join(
    e: Emitter, op: Operation, layout: Layout, axis: int, states: list[State], combine: Callable[[State, State], State]
) -> list[State]:
    """Combines the partial results of the threads that lie along an axis."""
    for bit in layout.lane_bits(axis):
        states = [combine(state, [ptx.shuffle(value, "bfly", bit) for value in state]) for state in states]
    if across := [mode for mode in layout.warp if mode.axis == axis]:
        values = [value for state in states for value in state]
        found = _among_warps(e, op, layout, across, values, lambda other: other.axis == axis)
        states = [_fold(combine, list(zip(*(next(found) for _ in state), strict=True))) for state in states]
    return states


@emits(JoinSumsOp)
def _join_sums(e: Emitter, op: JoinSumsOp) -> list[Value]:
    shares: list[State] = [[value] for value in e[op.source]]
    sums = _join(e, op, op.summed.data, op.axis.value.data, shares, lambda a, b: [apply("add", a[0], b[0])])
    return [total for (total,) in sums]


@emits(ops.CumsumOp)
def _cumsum(e: Emitter, op: ops.CumsumOp) -> list[Value]:
    """Takes the digits of the row number from the lowest up, and so sums over ever larger groups of rows."""
    layout, f = layout_of(op.source), e.f
    sums: list[Value] = list(e[op.source])  # from the start of the element's group
    totals = list(sums)  # of the whole group

    def add_where(is_later: Guard, value: Value, earlier: Value) -> Value:
        return f.select(is_later, apply("add", value, earlier), value)

    modes = [mode for mode in layout.register + layout.lane + layout.warp if mode.axis == ROW]
    is_buffer_used = False
    for mode in sorted(modes, key=lambda mode: mode.stride):
        distinct = list({str(total): total for total in totals}.values())
        if mode in layout.register:
            place = next(place for other, place in places(layout.register) if other == mode)
            for first in [r for r in range(layout.registers) if r // place % mode.size == 0]:
                members, running = range(first, first + place * mode.size, place), totals[first]
                for register in members[1:]:
                    sums[register] = apply("add", sums[register], running)
                    running = apply("add", running, totals[register])
                for register in members:
                    totals[register] = running
        elif mode in layout.lane:
            for bit in _lane_bits(layout, mode):
                others = {str(total): total for total in totals}
                others = {name: ptx.shuffle(total, "bfly", bit) for name, total in others.items()}
                is_later = (e.lane & bit).compare("ne", 0)
                sums = [add_where(is_later, a, others[str(total)]) for a, total in zip(sums, totals, strict=True)]
                totals = [apply("add", total, others[str(total)]) for total in totals]
        else:
            digit = dict(e.digits(layout.warp, e.thread // 32))[mode]

            def alike(other: Mode, mode: Mode = mode) -> bool:
                return other.axis == ROW and other.stride < mode.stride

            if is_buffer_used:
                e.barrier()
            is_buffer_used = True
            found = dict(zip(map(str, distinct), _among_warps(e, op, layout, [mode], distinct, alike), strict=True))
            for register, total in enumerate(totals):
                before = whole = f.constant(total.type, -0.0)
                for index, part in enumerate(found[str(total)]):
                    before, whole = add_where(digit > index, before, part), apply("add", whole, part)
                sums[register], totals[register] = apply("add", sums[register], before), whole
    return sums
