"""Moves tensor-core fragments by `ldmatrix` and `stmatrix`, which take a block of 16 lines by 32 bytes for a warp."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from phobos.codegen.assembly import At, Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.shared import SharedTile, into_piece, moved, read, write
from phobos.codegen.words import pack, type_of, unpack
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp
from phobos.ir.types import dtype_of, layout_of, shape_of, shared_layout_of
from phobos.layout.blocked import blocked
from phobos.layout.mma import is_fragments
from phobos.layout.registers import COL, ROW, Layout, Point


def block_points(row: int, col: int, rows_apart: int = 8) -> list[Point]:
    """A thread's four elements of the 16x8 block at this offset, in the instructions' order."""
    return [(row + down, col + across) for down in (0, rows_apart) for across in (0, 1)]


def block_loader(e: Emitter, tile: SharedTile, layout: Layout, outer_axis: int) -> Callable[[int, int], list[Value]]:
    """Gives a function that loads an operand's four words, at an offset along the result's layout and along k."""
    first, room = e.coordinates(layout.warp, e.thread // 32, 2)[outer_axis], tile.layout.shape[outer_axis]
    if room < layout.extent(outer_axis):  # a warp that holds only padding may read any block
        first = e.f.unsigned("min", e.f.of(first), room - 16)
    return _loader(e, tile, outer_axis, first, 0)


def _loader(
    e: Emitter, tile: SharedTile, outer_axis: int, first: Value | int, first_k: Value | int
) -> Callable[[int, int], list[Value]]:
    address = _lines(e, tile, outer_axis, first, first_k)
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if tile.layout.axis == outer_axis else ''}.shared.b16"
    return lambda offset, k: run(e.f, name, [Out("i32") for _ in range(4)], address(offset, k))


def _lines(
    e: Emitter, tile: SharedTile, outer_axis: int, first: Value | int, first_k: Value | int
) -> Callable[[int, int], At]:
    """Gives the address of the line that this lane names, of the block at an offset along the result and along k."""
    matrix, line = e.lane // 8, e.lane % 8
    across, deep = (matrix % 2, matrix // 2) if outer_axis == ROW else (matrix // 2, matrix % 2)
    outer, depth = across * 8 + first, deep * (16 // tile.layout.element_bytes) + first_k
    is_transposed = tile.layout.axis == outer_axis
    outer, depth = (outer, depth + line) if is_transposed else (outer + line, depth)
    if outer_axis == ROW:
        return lambda offset, k: At(tile.at((outer, depth), (offset, k)))
    return lambda offset, k: At(tile.at((depth, outer), (k, offset)))


def read_stage(
    e: Emitter,
    tile: SharedTile,
    layout: Layout,
    shape: Sequence[int],
    type: str,
    shift: Callable[[Point], Point | None] = tuple,
) -> dict[int, Value]:
    """As `shared.read`, for a tile that a pipeline has brought."""
    is_whole = all(layout.extent(axis) == shape[axis] for axis in (ROW, COL))
    if type == "i16" and tile.layout.swizzle_bytes and is_whole:
        for order in (1, -1):  # as the tile is, and transposed
            own = layout if order == 1 else layout.transposed()
            corners = {at: shift(at[::order]) for at in own.offsets(2) if at[ROW] % 16 == at[COL] % 16 == 0}
            is_uncut = all(bool(shift((row + 8, col + 8)[::order])) == bool(to) for (row, col), to in corners.items())
            if is_fragments(own) and is_uncut:
                seen = tile if order == 1 else SharedTile(tile.address, tile.layout.transposed())
                return _read_blocks(e, seen, own, {at: to[::order] for at, to in corners.items() if to})
    return read(e, tile, layout, shape, type, shift)


def _read_blocks(e: Emitter, tile: SharedTile, layout: Layout, corners: dict[Point, Point]) -> dict[int, Value]:
    load, registers = _loader(e, tile, ROW, *e.coordinates(layout.warp, e.thread // 32, 2)), layout.registers_at(2)
    return {
        registers[point]: value
        for (row, col), place in corners.items()
        for point, value in zip(
            block_points(row, col) + block_points(row, col + 8), unpack(load(*place), "i16"), strict=True
        )
    }


def _write_operand(e: Emitter, tile: SharedTile, layout: Layout, shape: Sequence[int], values: Sequence[Value]) -> None:
    """As `shared.write`, and by `stmatrix` if the tile is halves that an MMA has left."""
    is_whole = len(shape) == 2 and all(layout.extent(axis) == shape[axis] for axis in (ROW, COL))
    if is_whole and is_fragments(layout.transposed()):
        tile, layout, shape = SharedTile(tile.address, tile.layout.transposed()), layout.transposed(), shape[::-1]
    has_blocks = is_whole and is_fragments(layout) and values[0].type == "i16"
    if not (e.target.stmatrix and tile.layout.swizzle_bytes and has_blocks):
        return write(e, tile, layout, shape, values)
    address, registers = _lines(e, tile, ROW, *e.coordinates(layout.warp, e.thread // 32, 2)), layout.registers_at(2)
    name = f"stmatrix.sync.aligned.m8n8.x4{'.trans' if tile.layout.axis == ROW else ''}.shared.b16"
    for row, col in [(row, col) for row, col in registers if row % 16 == col % 16 == 0]:
        points = block_points(row, col) + block_points(row, col + 8)
        run(e.f, name, address(row, col), pack([values[registers[point]] for point in points]))


@emits(LocalAllocOp)
def _local_alloc(e: Emitter, op: LocalAllocOp) -> SharedTile:
    tile, shape = SharedTile(e.buffer(op), shared_layout_of(op.result)), shape_of(op.source)
    _write_operand(e, tile, layout_of(op.source), shape, e[op.source])
    if op.padded_axis is not None:
        axis = op.padded_axis.value.data
        padding = list(shape)
        padding[axis] = tile.layout.shape[axis] - shape[axis]
        layout = blocked(padding, e.entry.warps, tile.layout.axis)
        zeros = [e.f.constant(type_of(dtype_of(op.source)), 0)] * layout.registers
        write(e, tile, layout, padding, zeros, lambda point: moved(point, axis, shape[axis]))
    return tile


@emits(LocalLoadOp)
def _local_load(e: Emitter, op: LocalLoadOp) -> list[Value]:
    layout, shape, type = layout_of(op.result), shape_of(op.result), type_of(dtype_of(op.result))
    found: dict[int, Value] = {}
    for index, source in enumerate(op.sources):
        if op.axis is None:
            found.update(read_stage(e, e[source], layout, shape, type))
        else:
            axis = op.axis.value.data
            length = e[source].layout.shape[axis]
            found.update(read_stage(e, e[source], layout, shape, type, into_piece(axis, index * length, length)))
    return [found.get(register, e.f.constant(type, 0)) for register in range(layout.registers)]
