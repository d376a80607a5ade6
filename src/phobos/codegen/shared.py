"""Tiles in shared memory, and the ops that move a tile there and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Number, Value, all_of
from phobos.codegen.memories import vectors
from phobos.codegen.shuffles import shuffle_tile
from phobos.codegen.words import type_of
from phobos.frozen import frozen
from phobos.ir.gpu import marks
from phobos.ir.gpu.layout_rules import is_renaming, shuffles_of
from phobos.ir.gpu.ops import ConvertLayoutOp, SubviewOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import Layout, Point
from phobos.layout.shared import SharedLayout


@frozen
class SharedTile:
    address: Value
    layout: SharedLayout

    def at(self, origin: Sequence[Number], point: Sequence[int]) -> Value:
        """The address of `origin + point`. As much of the point as the swizzle allows becomes an immediate."""
        layout = self.layout
        (line, place), (more_lines, more_places) = layout.split(origin), layout.split(point)
        near_lines, near_places = more_lines % layout.line_period, more_places % layout.place_period
        far = layout.offset_bytes(more_lines - near_lines, more_places - near_places)
        return self.address + layout.offset_bytes(line + near_lines, place + near_places) + far


def _accesses(
    e: Emitter, tile: SharedTile, layout: Layout, shape: Sequence[int], shift: Callable[[Point], Point | None]
) -> list[tuple[Value, list[int], Guard]]:
    """For each vector of a thread, its address, its registers, and whether it holds elements."""
    rank, axis = len(shape), tile.layout.axis
    origin, within = e.origin(layout, rank), e.within(layout, shape, range(-rank, 0))
    run = math.gcd(layout.run(axis), tile.layout.run, shape[axis])
    return [
        (tile.at(origin, landed), registers, within(point))
        for point, registers in vectors(layout, rank, axis, run)
        if (landed := shift(point))
    ]


def write(
    e: Emitter,
    tile: SharedTile,
    layout: Layout,
    shape: Sequence[int],
    values: Sequence[Value],
    shift: Callable[[Point], Point | None] = tuple,
) -> None:
    """`shift` says where in the shared tile a register's offset lands, or that it is left out."""
    is_first = e.is_first_replica(layout)
    for address, registers, guard in _accesses(e, tile, layout, shape, shift):
        ptx.store(address, [values[register] for register in registers], all_of([is_first, guard]))


def read(
    e: Emitter,
    tile: SharedTile,
    layout: Layout,
    shape: Sequence[int],
    type: str,
    shift: Callable[[Point], Point | None] = tuple,
) -> dict[int, Value]:
    found: dict[int, Value] = {}
    for address, registers, guard in _accesses(e, tile, layout, shape, shift):
        found.update(zip(registers, ptx.load(address, type, len(registers), guard), strict=True))
    return found


@emits(SubviewOp)
def _subview(e: Emitter, op: SubviewOp) -> SharedTile:
    tile, origin = e[op.source], list[Number]([0] * len(shape_of(op.source)))
    origin[op.axis.value.data] = e[op.start]
    return SharedTile(tile.at(origin, [0] * len(origin)), tile.layout)


def moved(point: Point, axis: int, by: int) -> Point:
    return tuple(at + by if index == axis % len(point) else at for index, at in enumerate(point))


def into_piece(axis: int, start: int, length: int) -> Callable[[Point], Point | None]:
    """The shift for a shared tile that holds only these positions of an axis."""
    return lambda point: moved(point, axis, -start) if 0 <= point[axis] - start < length else None


@emits(ConvertLayoutOp)
def _convert_layout(e: Emitter, op: ConvertLayoutOp) -> list[Value]:
    source, target, shape, values = layout_of(op.source), layout_of(op.result), shape_of(op.source), e[op.source]
    type = type_of(dtype_of(op.source))
    padding = e.f.constant(type, 0)
    exchange = marks.EXCHANGE.get(op)
    if not exchange and is_renaming(op):
        held = source.registers_at(len(shape))
        return [values[held[point]] if point in held else padding for point in target.offsets(len(shape))]
    if not exchange:
        plan = shuffles_of(op)
        assert plan
        return shuffle_tile(e, plan, values)
    tile, found = SharedTile(e.buffer(op), exchange.buffer), {}
    for start in range(0, shape[exchange.axis], exchange.length):
        shift = into_piece(exchange.axis, start, exchange.length)
        if start:
            e.barrier()
        write(e, tile, source, shape, values, shift)
        e.barrier()
        found.update(read(e, tile, target, shape, type, shift))
    return [found.get(register, padding) for register in range(target.registers)]


@emits(ops.ReshapeOp)
def _reshape(e: Emitter, op: ops.ReshapeOp) -> list[Value]:
    if not marks.BUFFER.get(op):
        return list(e[op.source])
    dtype, target = dtype_of(op.source), layout_of(op.result)
    before, after = (
        SharedTile(e.buffer(op), SharedLayout.plain(shape_of(v), dtype.bytes)) for v in (op.source, op.result)
    )
    write(e, before, layout_of(op.source), shape_of(op.source), e[op.source])
    e.barrier()
    found = read(e, after, target, shape_of(op.result), type_of(dtype))
    return [found[register] for register in range(target.registers)]
