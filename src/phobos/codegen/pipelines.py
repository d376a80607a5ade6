"""The steps through a ring that are the same for both copy engines."""

from __future__ import annotations

from functools import partial
from typing import Any

from xdsl.dialects import scf

from phobos.analysis.job import Ring
from phobos.codegen import cp_async, tma
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.matrices import read_stage
from phobos.codegen.shared import SharedTile, into_piece, moved
from phobos.codegen.words import type_of
from phobos.ir.scheduled import ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, decided, layout_of
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.boxes import boxes_of


def start_cursors(e: Emitter) -> None:
    e.cursors = {ring: (e.f.variable(e.f.of(0)), e.f.variable(e.f.of(0))) for ring in e.job.rings}


def _advance(e: Emitter, ring: Ring) -> tuple[Value, Value]:
    """The ring's next stage, and its phase."""
    next_stage, next_phase = e.cursors[ring]
    stage, phase = next_stage.get(), next_phase.get()
    wraps = stage.equals(ring.depth - 1)
    next_stage.set(e.f.select(wraps, e.f.of(0), stage + 1))
    next_phase.set(phase ^ wraps.cast("zext", "i32"))
    return stage, phase


def drain_rings(e: Emitter) -> None:
    """Keeps a CTA alive until the other of its pair has made its last arrivals here. A later one would fault."""

    def wait(ring: Ring, *_: object) -> list[Value]:
        tma.await_empty(e, ring, *_advance(e, ring))
        return []

    for ring in [ring for ring in e.job.rings if ring.multicast]:
        e.f.count(e.f.of(0), ring.depth, 1, [], partial(wait, ring))


@emits(ConsumerWaitOp)
def _acquire(e: Emitter, op: ConsumerWaitOp) -> Value:
    ring, loop = decided(op, "ring"), op.parent_op()
    stage, phase = _advance(e, ring)
    if ring.engine == "tma":
        tma.await_stage(e, ring, stage, phase, decided(op, "copied_bytes"))
    else:
        assert isinstance(loop, scf.ForOp)
        cp_async.await_stage(e, loop, ring, stage)
    return stage


@emits(PipelinedLoadOp)
def _fetch(e: Emitter, op: PipelinedLoadOp) -> SharedTile:
    tile = cp_async.stage_tile(e, op, e[op.stage])
    if e.only is not None and decided(op, "gathered"):
        cp_async.copy_slice(e, op, tile)
        e.catch_up()
        tma.arrive_after_copies(e, decided(op, "ring"), e[op.stage])
    elif e.only is not None:
        boxes = decided(op, "multicast") or boxes_of(shape_of(op.result), tile.layout)
        assert boxes
        tma.copy_boxes(e, op, e[op.stage], tile.address, boxes)
    return tile


@emits(StreamedLoadOp)
def _receive(e: Emitter, op: StreamedLoadOp) -> tuple[Any, ...] | None:
    ring, pieces, layout = decided(op, "ring"), decided(op, "pieces"), layout_of(op.result)
    stages, tiles = [], []
    for index, boxes in enumerate(pieces.boxes):
        stage, phase = _advance(e, ring)
        tma.await_stage(e, ring, stage, phase, boxes.bytes)
        stages.append(stage)
        tiles.append(SharedTile(e.shared + stage * ring.stage_bytes + ring.offset_bytes, boxes.layout))
        if e.only is not None:
            tma.copy_boxes(e, op, stage, tiles[-1].address, boxes, moved((0, 0), pieces.axis, index * pieces.length))
    if e.only is not None:
        return None
    type, found = type_of(dtype_of(op.result)), {}
    for index, tile in enumerate(tiles):
        shift = into_piece(pieces.axis, index * pieces.length, pieces.length)
        found.update(read_stage(e, tile, layout, shape_of(op.result), type, shift))
    return [found.get(register, e.f.constant(type, 0)) for register in range(layout.registers)], *stages
