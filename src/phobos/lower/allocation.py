"""Places every buffer in shared memory, and makes the pipelines as deep as what is left allows.

Needs: ops have their `pgpu.buffer`.
Ensures: each has its offset, and buffers that are live together do not overlap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.diagnostics import DoesNotFit
from phobos.ir.editing import Loop, find, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.gpu.pipelines import (
    ConsumerReleaseOp,
    ConsumerWaitOp,
    PipelinedLoadOp,
    PipelineOp,
    StreamedLoadOp,
    pipeline_of,
)
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import LinesOp
from phobos.ir.types import dtype_of, shape_of, shared_layout_of
from phobos.ir.walking import enclosing
from phobos.layout.blocked import round_up
from phobos.lower.scratch import set_staging

MOST_STAGES = {"tma": 6, "cp.async": 4}
GOOD_STAGES = 4


@dataclass(frozen=True, eq=False)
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


def leave_tight_budget(job: Job) -> None:
    """Spares the later passes when one stage of each TMA pipeline already fills a budget that can still grow."""
    held_bytes = sum(pipeline.spec.stage_bytes for pipeline in job.pipelines if pipeline.by_tma)
    if held_bytes >= job.shared_limit_bytes < job.target.shared_bytes:
        raise DoesNotFit(job.kernel.span, f"the pipelines of `{job.kernel.name}` take {held_bytes} bytes at the least")


def allocate(job: Job) -> None:
    buffers, pipelines, fixed = buffers_of(job), job.pipelines, job.kernel.pipeline_depth
    for pipeline in pipelines:
        wanted = max(pipeline.spec.least_stages, 1 if job.lean else 2)
        pipeline.update(stages=(fixed or wanted) if pipeline.spec.in_loop else 1)
    if _place(job, buffers) > job.shared_limit_bytes:
        _set_staging_copies(job, 1)
    if _place(job, buffers) > job.shared_limit_bytes:
        raise _too_large(job, buffers)

    # More stages must not cost the CTAs that the author asked to fit on an SM.
    reserved = job.target.reserved_shared_bytes
    share = (job.target.shared_bytes + reserved) // (job.kernel.min_blocks or 1) - reserved
    limit = min(job.shared_limit_bytes, share)
    in_loops = [pipeline for pipeline in pipelines if pipeline.spec.in_loop and not fixed]
    while growing := [pipeline for pipeline in in_loops if pipeline.spec.stages < _most_stages(job, pipeline)]:
        if not _add_stage(job, buffers, growing, limit):
            break
    if any(pipeline.by_tma and pipeline.spec.stages < GOOD_STAGES for pipeline in in_loops):
        _set_staging_copies(job, 1)
        _add_stage(job, buffers, in_loops, limit)
        _set_staging_copies(job, 2)
        if _place(job, buffers) > limit:
            _set_staging_copies(job, 1)
    if job.order.persistent:  # the next tile's one-off operands can then arrive early too
        _add_stage(job, buffers, [one for one in pipelines if one.by_tma and not one.spec.in_loop], limit)
    job.shared_bytes = _place(job, buffers)
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := marks.STAGING.get(store)) and staging.by_tma:
            owner = next(buffer.op for buffer in buffers if marks.STAGING.get(buffer.op) == staging)
            marks.BUFFER.set(store, marks.BUFFER.of(owner))
    for buffer in buffers:
        if buffer.pipeline:
            spec = buffer.pipeline.spec
            job.remark(buffer.op, "memory", f"a ring of {spec.stages} stages of {spec.stage_bytes} bytes")


def _set_staging_copies(job: Job, copies: int) -> None:
    """Stores by TMA are a little faster with two buffers in each warp, but not by as much as a stage is worth."""
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := marks.STAGING.get(store)) and staging.by_tma:
            set_staging(job, store, replace(staging, copies=copies))


def _most_stages(job: Job, pipeline: PipelineOp) -> int:
    """A CTA that takes all of an SM's registers may as well fill its shared memory."""
    has_the_sm = job.producer_threads == 128 and (job.kernel.min_blocks or 1) == 1
    is_doubled = has_the_sm and pipeline.by_tma and len(job.pipelines) <= 3
    return MOST_STAGES[pipeline.spec.engine] * (2 if is_doubled else 1)


def _add_stage(job: Job, buffers: list[LiveBuffer], pipelines: list[PipelineOp], limit_bytes: int) -> bool:
    """Gives each of the pipelines one more stage, if all of those fit."""
    for pipeline in pipelines:
        pipeline.update(stages=pipeline.spec.stages + 1)
    if _place(job, buffers) <= limit_bytes:
        return True
    for pipeline in pipelines:
        pipeline.update(stages=pipeline.spec.stages - 1)
    return False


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
        """The whole kernel, but for the last side of a branch that a launch takes in every CTA or in none."""
        for branch in [op for op in enclosing(users[0]) if flags.SAME_IN_ALL_CTAS.of(op)]:
            if all(branch.regions[0].is_ancestor(user) for user in users):
                return 0, index[terminator(branch.regions[0].block)]
        return 0, len(sequence)

    through = [op for op in sequence if isinstance(op, ConsumerWaitOp | StreamedLoadOp | ConsumerReleaseOp)]
    buffers: list[LiveBuffer] = []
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
        elif marks.BUFFER.get(op):
            buffers.append(LiveBuffer(op, index[op], index[op], 16))
    return buffers


def _place(job: Job, buffers: list[LiveBuffer]) -> int:
    """First fit, the largest first. Returns the bytes needed in all."""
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
    for pipeline in job.pipelines:
        if pipeline.by_tma:  # a `full` and an `empty` barrier for each stage
            pipeline.update(barriers_offset_bytes=round_up(total, 16))
            total = pipeline.spec.barriers_offset_bytes + 16 * pipeline.spec.stages
    return total


def _too_large(job: Job, buffers: list[LiveBuffer]) -> DoesNotFit:
    notes: list[tuple[Operation, str]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.bytes)[:6]:
        if buffer.pipeline:
            for fetch in find(job.kernel.func, PipelinedLoadOp):
                if pipeline_of(fetch) is buffer.pipeline:
                    tile = f"{dtype_of(fetch.result)}{list(shape_of(fetch.result))}"
                    size = f"{shared_layout_of(fetch.result).bytes} bytes"
                    notes.append(
                        (fetch, f"this {tile} tile takes {size} in each of {buffer.pipeline.spec.stages} stages")
                    )
        else:
            notes.append((buffer.op, f"this takes {buffer.bytes} bytes"))
    needed, limit = _place(job, buffers), job.shared_limit_bytes
    return DoesNotFit(
        job.kernel.span,
        f"`{job.kernel.name}` needs {needed} bytes of shared memory, and {job.target.name} has {limit}",
        "use smaller tiles" + (", or a smaller depth in `@pipeline`" if job.kernel.pipeline_depth else ""),
        tuple((span_of(op) or job.kernel.span, message) for op, message in notes),
    )
