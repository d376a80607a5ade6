"""Has the producer also copy ahead the tiles that end up in registers, such as a bias or a tile to add to."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Ring
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    ancestor_in,
    find,
    in_loop,
    is_pure,
    move_before,
    positions,
    replace,
    terminator,
    users,
)
from phobos.ir.scheduled import ConsumerReleaseOp, ConsumerWaitOp, Decision, StreamedLoadOp, decide, decided, layout_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, shape_of, value_type
from phobos.ir.walking import accesses_in
from phobos.layout.blocked import cdiv, round_up
from phobos.layout.boxes import MOST_ELEMENTS, Boxes, boxes_of
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeline import picked_ids, why_not_boxed

MOST_PIECES = 4
OTHER_BYTES = 33 * 1024  # about what else the epilogue needs


@dataclass(frozen=True)
class Pieces:
    """Each has `length` positions of `axis`, but perhaps the last."""

    axis: int
    length: int
    boxes: tuple[Boxes, ...]

    def __str__(self) -> str:
        return f"{len(self.boxes)} of {self.boxes[0].layout}"


def _room_bytes(job: Job) -> int:
    return job.shared_limit_bytes // (job.kernel.min_blocks or 1) - OTHER_BYTES


def stream_loads(job: Job) -> None:
    """In a loop that has a TMA ring, gives each other load a ring of its own, as long as two stages of all fit."""
    bounds = Bounds(job.kernel, job.options)
    blocks = [op.parent for op in find(job.kernel.func, ConsumerWaitOp) if decided(op, "ring").engine == "tma"]
    if job.lean or any(ring.gathers for ring in job.rings):
        return
    for load in find(job.kernel.func, ops.LoadOp):
        if load.parent not in blocks or not in_loop(load) or not isinstance(load.memory, BlockArgument):
            continue
        if not _can_travel(job, bounds, load := _along_rows(job, bounds, load)):
            continue
        buffer = _buffer_for(load)
        boxes = boxes_of(shape_of(load.result), buffer)
        ring = Ring(len(job.rings), "tma", round_up(buffer.bytes, buffer.alignment_bytes), in_loop=True)
        depth = job.kernel.pipeline_depth or 2
        fits = sum(r.stage_bytes * (depth if r.in_loop else 1) for r in [*job.rings, ring]) <= _room_bytes(job)
        if boxes and fits and job.takes("streams"):
            assert load.parent
            job.rings.append(ring)
            readers = [ancestor_in(load.parent, user) for user in users(load.result)]
            move_before(load, min(readers, key=positions(load.parent).__getitem__))
            job.remark(load, "pipeline", f"copied ahead by TMA into {buffer}")
            _receive(load, ring, Pieces(COL, buffer.shape[COL], (boxes,)), terminator(load.parent))


def stream_epilogue_loads(job: Job) -> None:
    """Lets the loads before and after a loop travel in that loop's ring, so that nothing waits for them.

    A tile that is larger than a stage is cut into pieces, which take one stage each. That needs its layout.
    """
    rings = [ring for ring in job.rings if ring.engine == "tma" and ring.in_loop and not ring.gathers]
    if job.lean or not rings:
        return
    bounds = Bounds(job.kernel, job.options)
    held_bytes = sum(ring.stage_bytes for ring in job.rings if not ring.in_loop)
    fitting = (_room_bytes(job) - held_bytes) // sum(ring.stage_bytes for ring in rings)
    for acquire in find(job.kernel.func, ConsumerWaitOp):
        ring, loop = decided(acquire, "ring"), acquire.parent_op()
        if ring not in rings or not isinstance(loop, scf.ForOp):
            continue
        most = min(MOST_PIECES, job.kernel.pipeline_depth or fitting)
        for beside in _beside(loop, "prev_op")[::-1], _beside(loop, "next_op"):
            used = sum(
                len(op.stages) for op in beside if isinstance(op, StreamedLoadOp) and decided(op, "ring") is ring
            )
            for load in [op for op in beside if isinstance(op, ops.LoadOp)]:
                pieces = _cut(load, ring) if _can_travel(job, bounds, load) else None
                if pieces and used + len(pieces.boxes) <= most and job.takes("tails"):
                    used += len(pieces.boxes)
                    ring.least_depth = max(ring.least_depth, used)
                    job.remark(load, "pipeline", f"copied ahead by TMA, in {len(pieces.boxes)} of the loop's stages")
                    _receive(load, ring, pieces, _after_arithmetic(load))


def _beside(loop: Operation, direction: str) -> list[Operation]:
    """The ops up to the nearest other loop or branch."""
    found, op = [], getattr(loop, direction)
    while op and not op.regions:
        found.append(op)
        op = getattr(op, direction)
    return found


def _along_rows(job: Job, bounds: Bounds, load: ops.LoadOp) -> ops.LoadOp:
    """The load, or if it transposes its slice, one that does not, with a transpose after it."""
    if len(load.axes) != 2 or width_of(job, bounds, load).axis != ROW or min(shape_of(load.result)) == 1:
        return load
    builder = Builder.before(load)
    plain = builder.load(load.memory, load.offsets, load.lengths, load.axes[::-1])
    replace(load, builder.transpose(plain))
    assert isinstance(plain.owner, ops.LoadOp)
    return plain.owner


def _can_travel(job: Job, bounds: Bounds, load: ops.LoadOp) -> bool:
    if not isinstance(load.memory, BlockArgument) or len(shape_of(load.result)) > 2:
        return False
    if load.result in picked_ids(job):
        return False
    if width_of(job, bounds, load).axis != COL or why_not_boxed(job, bounds, load):
        return False
    if job.effects.read_only(load.memory):
        return True
    # The producer runs ahead, so no write may come first.
    func, effects = job.kernel.func, job.effects
    first = next(a for a in accesses_in(func) if a.op is load or (a.writes and effects.may_alias(a.root, load.memory)))
    return (
        first.op is load and load.parent_op() is func and not any("synchronizes" in o.attributes for o in func.walk())
    )


def _buffer_for(load: ops.LoadOp) -> SharedLayout:
    (rows, cols), element_bytes = shape_of(load.result), dtype_of(load.result).bytes
    if rows == 1 and cols <= MOST_ELEMENTS:
        return SharedLayout.plain((rows, cols), element_bytes)
    return SharedLayout.swizzled((round_up(rows, 8), cols), element_bytes, COL)


def _cut(load: ops.LoadOp, ring: Ring) -> Pieces | None:
    shape, layout = shape_of(load.result), layout_of(load.result)
    whole = _buffer_for(load)
    padded = whole.shape
    found = []
    for axis, unit in (COL, whole.panel), (ROW, 8):
        step = math.lcm(unit, layout.thread_period(axis), layout.run(axis))
        length = min(padded[axis], ring.stage_bytes * padded[axis] // whole.bytes // step * step)
        if whole.bytes <= ring.stage_bytes:
            length = padded[axis]
        if not length:
            continue
        sizes, room = list(shape), list(padded)
        room[axis] = length
        buffer, boxes = dataclasses.replace(whole, shape=tuple(room)), []
        for index in range(cdiv(shape[axis], length)):
            sizes[axis] = min(length, shape[axis] - index * length)
            boxes.append(boxes_of(tuple(sizes), buffer))
        if all(boxes):
            found.append(Pieces(axis, length, tuple(filter(None, boxes))))
    return min(found, key=lambda pieces: len(pieces.boxes), default=None)


def _after_arithmetic(load: Operation) -> Operation:
    """Where to release the stages, so that ptxas need not hold the whole tile in registers at once."""
    end = load.next_op
    while end and (is_pure(end) or isinstance(end, ops.LoadOp)):
        end = end.next_op
    assert end
    return end


def _receive(load: ops.LoadOp, ring: Ring, pieces: Pieces, release_before: Operation) -> None:
    results = [load.result.type, *[value_type(I32)] * len(pieces.boxes)]
    receive = Builder.before(load).make(StreamedLoadOp, load.operands, results, axes=load.axes_attr)
    decide(receive, ring=ring, pieces=pieces)
    for stage in receive.stages:
        Builder.before(release_before).make(ConsumerReleaseOp, [stage], ring=Decision(ring), by_threads=Decision(True))
    replace(load, receive.result)
