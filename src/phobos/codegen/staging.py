"""Stores accumulator fragments as whole rows.

A lane's fragment is a few bytes in each of many rows. So each warp passes blocks of 16 rows through
a buffer of its own, which needs no barrier, and from there they leave by TMA or as 16-byte vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

from phobos.codegen import ptx
from phobos.codegen.assembly import At, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value, all_of
from phobos.codegen.shared import SharedTile
from phobos.codegen.tma import box_operand
from phobos.codegen.words import pack
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.attributes import Staging
from phobos.ir.tile import ops
from phobos.ir.types import layout_of, shape_of
from phobos.layout.mma import is_fragments
from phobos.layout.registers import COL, ROW, Layout, Point

Store = ops.StoreOp | gpu.TmaStoreOp


def _blocks(e: Emitter, op: Store, staging: Staging) -> Iterator[tuple[Point, SharedTile]]:
    """The corner of each block of a warp, relative to its first, with the buffer that it goes through."""
    buffer = staging.buffer
    own = e.buffer(op) + e.warp * (staging.copies * buffer.bytes)
    corners = sorted(
        (row, col) for row, col in layout_of(op.value).offsets(2) if row % buffer.lines == col % buffer.panel == 0
    )
    for index, corner in enumerate(corners):
        yield corner, SharedTile(own + index % staging.copies * buffer.bytes, buffer)


def _fill(e: Emitter, op: Store, corner: Point, tile: SharedTile) -> None:
    values, registers = e[op.value], layout_of(op.value).registers_at(2)

    if is_fragments(layout_of(op.value).transposed()):
        return _fill_transposed(e, tile, lambda row, col: values[registers[corner[ROW] + row, corner[COL] + col]])

    def pair(row: int, col: int) -> list[Value]:
        return [values[registers[corner[ROW] + row, corner[COL] + col + i]] for i in range(2)]

    if tile.layout.element_bytes == 2 and e.target.stmatrix:
        for col in range(0, tile.layout.panel, 16):
            words = [pack(pair(row, col + more))[0] for more in (0, 8) for row in (0, 8)]
            address = tile.at([e.lane % 16, e.lane // 16 * 8], (0, col))
            run(e.f, "stmatrix.sync.aligned.m8n8.x4.shared.b16", At(address), words)
        return
    for col in range(0, tile.layout.panel, 8):
        for row in (0, 8):
            ptx.store(tile.at([e.lane // 4, e.lane % 4 * 2], (row, col)), pair(row, col))


def _fill_transposed(e: Emitter, tile: SharedTile, value_at: Callable[[int, int], Value]) -> None:
    """From the transpose of an accumulator, in which a lane holds pairs of neighbours down a column."""
    if tile.layout.element_bytes == 2 and e.target.stmatrix:
        for row in range(0, tile.layout.lines, 16):
            words = pack([value_at(row + down, col) for col in (0, 8) for down in (0, 1, 8, 9)])
            address = tile.at([e.lane % 16, e.lane // 16 * 8], (row, 0))
            run(e.f, "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16", At(address), words)
        return
    for row, down, col in product(range(0, tile.layout.lines, 8), (0, 1), (0, 8)):
        ptx.store(tile.at([e.lane % 4 * 2, e.lane // 4], (row + down, col)), [value_at(row + down, col)])


@emits(gpu.TmaStoreOp)
def _tma_store(e: Emitter, op: gpu.TmaStoreOp) -> None:
    staging = op.staging.data
    f, shape, is_leader = e.f, shape_of(op.value), ptx.elect(e.f)
    layout = layout_of(op.value)
    origin = e.coordinates(layout.warp, e.warp, 2)
    for index, (corner, tile) in enumerate(_blocks(e, op, staging)):
        if index == 0 or index >= staging.copies:
            run(f, "cp.async.bulk.wait_group.read", staging.copies - 1 if index else 0)
            ptx.sync_warp(f)
        _fill(e, op, corner, tile)
        ptx.fence_async_proxy(f)
        ptx.sync_warp(f)
        at = [origin[axis] + corner[axis] for axis in (ROW, COL)]
        is_real = all_of(layout.extent(axis) == shape[axis] or at[axis] < shape[axis] for axis in (ROW, COL))
        box = box_operand(e, op, tile.layout, tile.layout.lines, at)
        way = f"async.bulk.tensor.{len(box.coordinates)}d.global.shared::cta"
        name = f"cp.reduce.{way}.add.bulk_group" if op.atomic else f"cp.{way}.bulk_group"
        run(f, name, box, At(tile.address), guard=all_of([is_leader, is_real]))
        run(f, "cp.async.bulk.commit_group")


@emits(gpu.TmaStoreWaitOp)
def _tma_store_wait(e: Emitter, op: gpu.TmaStoreWaitOp) -> None:
    run(e.f, "cp.async.bulk.wait_group.read" if op.until.data == "read" else "cp.async.bulk.wait_group", 0)


def gather_rows(e: Emitter, op: ops.StoreOp, staging: Staging) -> tuple[Layout, list[Value]]:
    layout, buffer, type = staging.rows(layout_of(op.value)), staging.buffer, e[op.value][0].type
    rows = 32 * buffer.run // buffer.panel
    origin, found = e.coordinates(layout.lane, e.lane, 2), {}
    for corner, tile in _blocks(e, op, staging):
        ptx.sync_warp(e.f)
        _fill(e, op, corner, tile)
        ptx.sync_warp(e.f)
        for row in range(0, 16, rows):
            for col, value in enumerate(ptx.load(tile.at(origin, (row, 0)), type, buffer.run)):
                found[corner[ROW] + row, corner[COL] + col] = value
    return layout, [found[row, col] for row, col in layout.offsets(2)]
