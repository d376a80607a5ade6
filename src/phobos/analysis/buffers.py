"""Finds when each buffer in shared memory is live, and places them so that those live together do not overlap.

Needs: ops have their `pgpu.buffer`, and pipelines their stages.
"""

from __future__ import annotations

import math

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.frozen import frozen
from phobos.intmath import round_up
from phobos.ir.editing import Loop, in_loop, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.gpu.clusters import MailboxOp
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.gpu.pipelines import (
    ConsumerReleaseOp,
    ConsumerWaitOp,
    PipelineOp,
    StreamedLoadOp,
    pipeline_of,
)
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import LinesOp
from phobos.ir.types import shared_layout_of
from phobos.ir.walking import enclosing

MOST_APART_BYTES = 512


@frozen(eq=False)
class LiveBuffer:
    op: Operation
    start: int  # the first and last op, counted through the kernel, during which it is live
    end: int
    alignment_bytes: int
    pipeline: PipelineOp | None = None

    @property
    def bytes(self) -> int:
        return (self.pipeline.spec if self.pipeline else marks.BUFFER.of(self.op)).bytes

    @property
    def offset_bytes(self) -> int:
        return (self.pipeline.spec if self.pipeline else marks.BUFFER.of(self.op)).offset_bytes


def buffers_of(job: Job) -> list[LiveBuffer]:
    sequence = list(job.kernel.func.walk())
    index = {op: number for number, op in enumerate(sequence)}

    def end_of(op: Operation) -> int:
        return max(index[inner] for inner in op.walk())

    def last_use(origin: Operation, value: SSAValue) -> int:
        last = index[origin]
        for use in value.uses:
            user = use.operation
            loops = [outer for outer in enclosing(user) if isinstance(outer, Loop) and not outer.is_ancestor(origin)]
            last = max(last, end_of(loops[-1] if loops else user))
            if isinstance(user, (ops.TransposeOp, ops.ViewOp, LinesOp)):
                last = max(last, last_use(origin, user.result))
        return last

    def all_along(users: list[Operation]) -> tuple[int, int]:
        """The live range of a buffer that TMA may use at any time: the whole kernel.

        If all its users are in the first side of a branch that every CTA takes alike, it ends with that side.
        """
        for branch in [op for op in enclosing(users[0]) if flags.SAME_IN_ALL_CTAS.of(op)]:
            if all(branch.regions[0].is_ancestor(user) for user in users):
                return 0, index[terminator(branch.regions[0].block)]
        return 0, len(sequence)

    through = [op for op in sequence if isinstance(op, ConsumerWaitOp | StreamedLoadOp | ConsumerReleaseOp)]
    buffers: list[LiveBuffer] = []
    apart = _partials_kept_apart(job, sequence)
    for op in sequence:
        staging = marks.STAGING.get(op)
        if isinstance(op, ConsumerWaitOp | StreamedLoadOp):
            pipeline, loop = pipeline_of(op), op.parent_op()
            if any(buffer.pipeline is pipeline for buffer in buffers):
                continue
            assert loop
            if pipeline.by_tma:  # the producer runs ahead of everything, so its stages are always live
                start, end = all_along([user for user in through if pipeline_of(user) is pipeline])
            else:
                start, end = index[loop], end_of(loop)
            buffers.append(LiveBuffer(op, start, end, math.gcd(pipeline.spec.stage_bytes, 1024), pipeline))
        elif staging and staging.by_tma:  # such stores use one buffer, as each warp first waits for its earlier ones
            alike = [other for other in sequence if marks.STAGING.get(other) == staging]
            if op is alike[0]:
                buffers.append(LiveBuffer(op, *all_along(alike), staging.buffer.alignment_bytes))
        elif staging:
            buffers.append(LiveBuffer(op, index[op], index[op], staging.buffer.alignment_bytes))
        elif isinstance(op, LocalAllocOp):
            alignment_bytes = shared_layout_of(op.result).alignment_bytes
            buffers.append(LiveBuffer(op, index[op], last_use(op, op.result), alignment_bytes))
        elif isinstance(op, ops.AllocOp):
            buffers.append(LiveBuffer(op, index[op], last_use(op, op.result), 16))
        elif isinstance(op, MailboxOp) or op in apart:  # other CTAs write to a mailbox at any time
            buffers.append(LiveBuffer(op, 0, len(sequence), 16))
        elif marks.BUFFER.get(op):
            buffers.append(LiveBuffer(op, index[op], index[op], 16))
    return buffers


def _partials_kept_apart(job: Job, sequence: list[Operation]) -> set[Operation]:
    """The reductions in loops whose buffers are not to share bytes with any other.

    A reduction that shared its bytes would need a second barrier, before it writes them.
    """
    if not job.schedule.wide_conversions or job.kernel.co_resident or any(isinstance(op, ops.DotOp) for op in sequence):
        return set()
    reductions: list[Operation] = [op for op in sequence if isinstance(op, ops.ReduceOp)]
    found = {op for op in reductions if marks.BUFFER.get(op) and in_loop(op)}
    return found if sum(marks.BUFFER.of(op).bytes for op in found) <= MOST_APART_BYTES else set()


def place_buffers(job: Job, buffers: list[LiveBuffer]) -> int:
    """Gives each buffer its offset, by first fit with the largest first. Returns the bytes needed in all."""
    placed: list[tuple[int, int, LiveBuffer]] = []  # with the start and the end of its bytes
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.alignment_bytes, -buffer.bytes)):
        offset, size = 0, buffer.bytes
        for start, end, other in sorted(placed, key=lambda place: place[0]):
            if other.start <= buffer.end and buffer.start <= other.end and start < offset + size:
                offset = max(offset, round_up(end, buffer.alignment_bytes))
        placed.append((offset, offset + size, buffer))
        if buffer.pipeline:
            buffer.pipeline.update(offset_bytes=offset)
        else:
            marks.BUFFER.set(buffer.op, Buffer(size, offset))
    total = max((end for _, end, _ in placed), default=0)
    for pipeline in (*job.pipelines, *job.accumulators):
        if pipeline.has_mbarriers:  # a `full` and an `empty` barrier for each stage
            pipeline.update(barriers_offset_bytes=round_up(total, 16))
            total = pipeline.spec.barriers_offset_bytes + 16 * pipeline.spec.stages
    if job.accumulators:
        total += 16  # for the address of the tensor memory
    return total
