"""`tile.sort` and `tile.take`. `layout.sorting` chooses how each is done."""

from __future__ import annotations

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Number, Value, all_of
from phobos.codegen.networks import sort_lines
from phobos.codegen.selection import Entry, select_by_bisection, select_by_passes
from phobos.codegen.shared import SharedTile
from phobos.codegen.sort_keys import Keys
from phobos.codegen.teams import Team
from phobos.codegen.whole_numbers import with_low_bits_of
from phobos.codegen.words import type_of
from phobos.ir.gpu.layout_rules import sort_plan_of
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.types import dtype_of, is_shared, layout_of, shape_of
from phobos.layout.registers import Point, places
from phobos.layout.sorting import Lines, position_bits


@emits(SortOp)
def _sort(e: Emitter, op: SortOp) -> tuple[list[Value], list[Value]]:
    plan, shape, axis, values = sort_plan_of(op), shape_of(op.source), op.axis.value.data, e[op.source]
    layout = plan.lines.layout
    keys = Keys(e.f, dtype_of(op.source), op.order.data, plan.key_bytes, position_bits(layout, axis))
    team = Team(e, plan.lines, e.buffer(op) if plan.buffer_bytes else None)
    origin, within = e.f.of(e.origin(layout, len(shape))[axis]), e.within(layout, shape, [axis])
    # Hidden from LLVM, which would compute every position before a loop, and hold a register for each all through it.
    (origin,) = run(e.f, "mov.b32", Out("i32"), origin)
    points = layout.offsets(len(shape))

    def entry(register: int, offset: int) -> Entry:
        rank = keys.rank(values[register], within(points[register]))
        return Entry(rank, keys.low(values[register], origin + offset), offset)

    lines = [[entry(*held) for held in line] for line in plan.lines.grouped(len(shape)).values()]
    if plan.method == "passes":
        found = select_by_passes(team, keys, lines, op.kept)
    elif plan.method == "bisection":
        found = select_by_bisection(team, keys, lines, op.kept, plan, origin)
    else:
        # Equal integers cannot be told apart, so they need their positions only if someone asks for those.
        is_bare = not (op.positions.uses or keys.dtype.is_float)
        unsorted = [[(one.rank,) if is_bare else keys.join(one.rank, one.low) for one in line] for line in lines]
        found = sort_lines(team, unsorted, team.lanes * team.warps, plan.keys_per_round)
        if is_bare:
            return [keys.element(rank, e.f.of(0)) for line in found for (rank,) in line], []
    elements, positions = zip(*(keys.split(key) for line in found for key in line), strict=True)
    return list(elements), list(positions)


@emits(TakeOp)
def _take(e: Emitter, op: TakeOp) -> list[Value]:
    source, layout, axis = shape_of(op.source), layout_of(op.result), op.axis.value.data
    shape = (1,) * (len(source) - len(shape_of(op.result))) + shape_of(op.result)
    rank = len(shape)
    origin, within = e.origin(layout, rank), e.within(layout, shape, range(-rank, 0))
    walked = [other for other in range(-len(source), 0) if other != axis and source[other] > 1]
    found = []
    for position, point in zip(e[op.positions], layout.offsets(rank), strict=True):
        exists: Guard = True if op.in_range else position.compare("ult", source[axis])
        line = tuple(point[other] if other in walked else 0 for other in range(-len(source), 0))
        if is_shared(op.source):
            start: list[Number] = [origin[other] if other in walked else 0 for other in range(-len(source), 0)]
            start[axis] = position
            tile: SharedTile = e[op.source]
            found += ptx.load(tile.at(start, line), type_of(dtype_of(op.source)), 1, all_of([exists, within(point)]))
        else:
            taken = _from_registers(e, op, line, position)
            found.append(e.f.select(exists, taken, e.f.constant(taken.type, 0)))
    return found


def _from_registers(e: Emitter, op: TakeOp, line: Point, position: Value) -> Value:
    """Reads every register of the line from the lane that has the position, and keeps the right one."""
    layout, axis, values = layout_of(op.source), op.axis.value.data, e[op.source]
    lines = Lines(layout, axis)
    held = e.f.once((op, "lines"), lambda: lines.grouped(len(line))).get(line)
    if held is None:  # padding that the source lacks
        return e.f.constant(values[0].type, 0)
    lane, offset = e.lane, e.f.of(0)
    for mode, place in places(layout.lane):
        if mode.axis == axis:
            lane += (position // mode.stride % mode.size - e.lane // place % mode.size) * place
    first, *others = layout.lane
    if (first.axis, first.stride) == (axis, 1) and len(held) == 1 and all(mode.axis is None for mode in others):
        # The other lanes repeat the line, and a shuffle ignores all but five bits.
        lane = with_low_bits_of(e, position, first.size.bit_length() - 1)
    for mode in layout.register:
        if mode.axis == axis:
            offset += position // mode.stride % mode.size * mode.stride
    taken = None
    for register, own_offset in held:
        value = ptx.shuffle(values[register], "idx", lane) if lines.lanes > 1 else values[register]
        taken = value if taken is None else e.f.select(offset.equals(own_offset), value, taken)
    assert taken is not None
    return taken
