"""Reverses a tile along an axis.

With no padding, reversing a coordinate reverses each of its digits: `d` becomes `size - 1 - d`. For a register's digit
that is a renaming, and for a lane's it flips bits of the lane's number, which one butterfly shuffle does.

    lane 0     a b         renamed   b a         shuffled   d c
    lane 1     c d                   d c                    b a

If warps lie along the axis, or padding would come to the front, the tile passes through shared memory.
"""

from __future__ import annotations

import math

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Value
from phobos.codegen.memories import row_major, vectors
from phobos.codegen.shared import SharedTile, moved, write
from phobos.codegen.words import pack, type_of, unpack
from phobos.ir.gpu import marks
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import COL
from phobos.layout.shared import SharedLayout


@emits(FlipOp)
def _flip(e: Emitter, op: FlipOp) -> list[Value]:
    return _through_shared_memory(e, op) if marks.BUFFER.get(op) else _within_warps(e, op)


def _within_warps(e: Emitter, op: FlipOp) -> list[Value]:
    layout, shape, axis, values = layout_of(op.source), shape_of(op.source), op.axis.value.data, e[op.source]
    registers, last = layout.registers_at(len(shape)), shape[axis] - 1 - layout.thread_reach(axis)
    mirrored = [moved(point, axis, last - 2 * point[axis]) for point in layout.offsets(len(shape))]
    renamed = [values[registers.get(point, 0)] for point in mirrored]  # padding takes any value
    if not (bits := sum(layout.lane_bits(axis))):
        return renamed
    type = renamed[0].type
    if BITS[type] not in (8, 16):
        return [ptx.shuffle(value, "bfly", bits) for value in renamed]
    return unpack([ptx.shuffle(word, "bfly", bits) for word in pack(renamed)], type, len(renamed))


def _through_shared_memory(e: Emitter, op: FlipOp) -> list[Value]:
    layout, shape, axis, dtype = layout_of(op.source), shape_of(op.source), op.axis.value.data, dtype_of(op.source)
    plain, rank = SharedLayout.plain(shape, dtype.bytes), len(shape)
    write(e, SharedTile(e.buffer(op), plain), layout, shape, e[op.source])
    e.barrier()

    run = math.gcd(layout.run(COL), plain.run, shape[COL])
    is_along_run = axis == COL
    origin, within = e.origin(layout, rank), e.within(layout, shape, range(-rank, 0))
    origin[axis] = shape[axis] - (run if is_along_run else 1) - origin[axis]
    memory = row_major(e.buffer(op), shape, dtype.bytes)
    first, found = memory.at(origin), dict[int, Value]()
    for point, registers in vectors(layout, rank, COL, run):
        address = first + memory.distance(moved(point, axis, -2 * point[axis]))
        loaded = ptx.load(address, type_of(dtype), run, within(point))
        found.update(zip(registers, loaded[::-1] if is_along_run else loaded, strict=True))
    return [found[register] for register in range(layout.registers)]
