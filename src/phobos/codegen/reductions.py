"""Reductions in any order: first within a thread, then by shuffles, then between warps in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from xdsl.ir import Operation

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Guard, Number, Value, all_of
from phobos.codegen.numbers import apply
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.ops import JoinOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.butterflies import place_of
from phobos.layout.registers import Layout, Mode, places

State = Sequence[Value]  # a partial result: one value, or for `argmax` a value and its position
NO_POSITION = 2**31 - 1


def _fold(combine: Callable[[State, State], State], states: Sequence[State]) -> State:
    """Combines the states in two chains side by side. One would stall on each step, and a tree would hold half."""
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


def among_warps(
    e: Emitter,
    op: Operation,
    layout: Layout,
    modes: Sequence[Mode],
    vectors: Sequence[Sequence[Value]],
    alike: Callable[[Mode], bool],
    cell_bytes: int,
) -> Iterator[list[Value]]:
    """For each value, that of the same lane in every warp along `modes`. Lanes that are `alike` hold the same.

    The values come in vectors of one length, each of which is written and read in one access.
    """
    slot: Number = 0
    lanes, guards, width = 1, list[Guard](), len(vectors[0])
    for lane_mode, digit in e.digits(layout.lane, e.lane):
        if alike(lane_mode):
            guards.append(digit.equals(0))
        else:
            slot, lanes = slot + digit * lanes, lanes * lane_mode.size
    along = [(mode, place) for mode, place in places(layout.warp) if mode in modes]
    warp, slot_bytes = e.thread // 32, width * cell_bytes
    own = e.buffer(op) + (warp * lanes + slot) * slot_bytes
    warp_bytes = lanes * slot_bytes
    vector_bytes = e.entry.warps * warp_bytes
    for index, vector in enumerate(vectors):
        ptx.store(own + index * vector_bytes, vector, all_of(guards))
    e.barrier()
    first, offsets = own, [0]
    for mode, place in along:
        first -= warp // place % mode.size * (place * warp_bytes)
        offsets = [offset + digit * place * warp_bytes for digit in range(mode.size) for offset in offsets]
    fastest, fastest_place = along[0]
    for index, (value, *_) in enumerate(vectors):
        is_dense = fastest_place * warp_bytes * 8 == width * BITS[value.type]
        run = math.gcd(fastest.size, 16 // slot_bytes) if is_dense else 1
        addresses = (first + index * vector_bytes + offset for offset in offsets[::run])
        parts = [part for address in addresses for part in ptx.load(address, value.type, run * width)]
        yield from (parts[at::width] for at in range(width))


@emits(ops.ReduceOp, gpu.ThreadReduceOp)
def _reduce(e: Emitter, op: ops.ReduceOp | gpu.ThreadReduceOp) -> list[Value]:
    layout, shape, dtype = layout_of(op.source), shape_of(op.source), dtype_of(op.source)
    kind, axis, f = op.kind.data, op.axis.value.data, e.f
    neutral = ops.neutral_of(kind, dtype)

    def combine(a: State, b: State) -> State:
        return _first_largest(a, b) if kind == "argmax" else [apply(ops.FOLDED_BY[kind], a[0], b[0])]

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
        values, cell_bytes = [[value] for state in states for value in state], max(4, dtype_of(op.operands[0]).bytes)
        found = among_warps(e, op, layout, across, values, lambda other: other.axis == axis, cell_bytes)
        states = [_fold(combine, list(zip(*(next(found) for _ in state), strict=True))) for state in states]
    return states


@emits(JoinOp)
def _join_shares(e: Emitter, op: JoinOp) -> tuple[list[Value], ...]:
    layout, axis, bits = op.reduced.data, op.axis.value.data, op.reduced.data.lane_bits(op.axis.value.data)
    by_function: dict[str, list[Value]] = {}
    for kind, source in zip(op.kinds, op.sources, strict=True):
        by_function.setdefault(ops.FOLDED_BY[kind], []).extend(e[source])
    step = _transposing_step if op.transposing else _plain_step
    left = {fn: reduce(partial(step, e, fn), bits, values) for fn, values in by_function.items()}

    if across := [mode for mode in layout.warp if mode.axis == axis]:
        values, cell_bytes = [[value] for own in left.values() for value in own], max(4, dtype_of(op.joined[0]).bytes)
        found = among_warps(
            e, op, layout, across, values, lambda mode: mode.axis == axis and not op.transposing, cell_bytes
        )
        left = {fn: [_combined(fn, next(found)) for _ in own] for fn, own in left.items()}

    def result(fn: str, index: int) -> Value:
        if not op.transposing:
            return left[fn][index]
        position, lane_bits = place_of(index, bits)
        return ptx.shuffle(left[fn][position], "idx", (e.lane & ~sum(bits)) | lane_bits)

    results = {fn: iter([result(fn, index) for index in range(len(own))]) for fn, own in by_function.items()}
    pairs = zip(op.kinds, op.sources, strict=True)
    return tuple([next(results[ops.FOLDED_BY[kind]]) for _ in e[source]] for kind, source in pairs)


def _combined(fn: str, values: Sequence[Value]) -> Value:
    return _fold(lambda a, b: [apply(fn, a[0], b[0])], [[value] for value in values])[0]


def _plain_step(e: Emitter, fn: str, values: list[Value], bit: int) -> list[Value]:
    return [apply(fn, value, ptx.shuffle(value, "bfly", bit)) for value in values]


def _transposing_step(e: Emitter, fn: str, values: list[Value], bit: int) -> list[Value]:
    """See `layout/butterflies.py`. A value with no partner stays in both lanes."""
    keeps_first, paired = (e.lane & bit).equals(0), len(values) // 2 * 2
    halved = []
    for first, second in zip(values[:paired:2], values[1::2], strict=True):
        kept, sent = e.f.select(keeps_first, first, second), e.f.select(keeps_first, second, first)
        halved.append(apply(fn, kept, ptx.shuffle(sent, "bfly", bit)))
    return halved + _plain_step(e, fn, values[paired:], bit)
