"""Places every buffer in shared memory, and makes the pipelines as deep as what is left allows.

Needs: ops have their `pgpu.buffer`.
Ensures: each has its offset, and buffers that are live together do not overlap.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import Operation

from phobos.analysis.buffers import LiveBuffer, buffers_of, place_buffers
from phobos.analysis.job import Job
from phobos.analysis.resources import least_stages, registers, shared_bytes_per_cta
from phobos.diagnostics import DoesNotFit
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import (
    PipelinedLoadOp,
    PipelineOp,
    pipeline_of,
)
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, shape_of, shared_layout_of
from phobos.lower.pipeliner.packed import ctas_for_unpacking
from phobos.lower.pipeliner.synchronous import ctas_for_synchronous_dots
from phobos.lower.residency import ctas_to_hide_waits
from phobos.lower.scratch import set_staging
from phobos.transforms.swap import streams_tiles

MOST_STAGES = {"tma": 6, "cp.async": 4}
GOOD_STAGES = 4


def fits_shared_memory(job: Job) -> bool:
    """Whether the buffers fit the schedule's limit, with the fewest stages that the pipelines can do with."""
    return _shrink(job, buffers_of(job)) <= job.schedule.shared_limit_bytes


def _shrink(job: Job, buffers: list[LiveBuffer]) -> int:
    """Gives each pipeline its fewest stages, and stores one buffer if two do not fit. Returns the bytes in all."""
    for pipeline in job.pipelines:
        pipeline.update(stages=least_stages(job, pipeline.spec))
    if place_buffers(job, buffers) > job.schedule.shared_limit_bytes:
        _set_staging_copies(job, 1)
    return place_buffers(job, buffers)


def allocate(job: Job) -> None:
    buffers, pipelines, fixed = buffers_of(job), job.pipelines, job.kernel.pipeline_depth
    if _shrink(job, buffers) > job.schedule.shared_limit_bytes:
        raise _too_large(job, buffers)

    _share_the_sm(job, buffers)
    limit = shared_bytes_per_cta(job)
    in_loops = [pipeline for pipeline in pipelines if pipeline.spec.in_loop and not fixed]
    # With a second stage, a persistent CTA's next tile gets its one-off operands early. That beats a fifth in the loop.
    one_offs = [one for one in pipelines if one.by_tma and not one.spec.in_loop and job.order.persistent]
    while growing := [pipeline for pipeline in in_loops if pipeline.spec.stages < _most_stages(job, pipeline)]:
        if all(one.spec.stages >= GOOD_STAGES for one in growing) and _add_stage(job, buffers, one_offs, limit):
            one_offs = []
        if not _add_stage(job, buffers, growing, limit):
            break
    # A shallow pipeline may take the room of the stores' second buffers. They get it back if both fit.
    if any(pipeline.by_tma and pipeline.spec.stages < GOOD_STAGES for pipeline in in_loops):
        _set_staging_copies(job, 1)
        _add_stage(job, buffers, in_loops, limit)
        _set_staging_copies(job, 2)
        if place_buffers(job, buffers) > limit:
            _set_staging_copies(job, 1)
    _add_stage(job, buffers, one_offs, limit)
    for _ in range(GOOD_STAGES - 2 if streams_tiles(job) else 0):  # then these are all that keeps memory busy
        _add_stage(job, buffers, one_offs, limit)
    job.shared_bytes = place_buffers(job, buffers)
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := marks.STAGING.get(store)) and staging.by_tma:
            owner = next(buffer.op for buffer in buffers if marks.STAGING.get(buffer.op) == staging)
            marks.BUFFER.set(store, marks.BUFFER.of(owner))
    for buffer in buffers:
        if buffer.pipeline:
            spec = buffer.pipeline.spec
            job.remark(buffer.op, "memory", f"a pipeline of {spec.stages} stages of {spec.stage_bytes} bytes")


def _share_the_sm(job: Job, buffers: list[LiveBuffer]) -> None:
    """Leaves room for as many CTAs as the kernel wants on an SM, and as fit with the fewest stages."""
    if not registers(job).are_traded:
        for ctas in range(max(ctas_for_unpacking(job, job.extra_threads), ctas_for_synchronous_dots(job)), 1, -1):
            if place_buffers(job, buffers) <= shared_bytes_per_cta(job, ctas):
                job.kernel.min_blocks = ctas
                return
    for ctas in range(ctas_to_hide_waits(job), 1, -1):
        for copies in (2, 1):
            _set_staging_copies(job, copies)
            if place_buffers(job, buffers) <= shared_bytes_per_cta(job, ctas):
                job.kernel.min_blocks, job.producer_threads, job.shares_the_sm = ctas, 32, True
                return
        _set_staging_copies(job, 2)
        _shrink(job, buffers)


def _set_staging_copies(job: Job, copies: int) -> None:
    """Sets the number of buffers that each warp has for stores by TMA.

    Two are a little faster than one, but are worth less than another stage of a pipeline.
    """
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := marks.STAGING.get(store)) and staging.by_tma:
            set_staging(job, store, replace(staging, copies=copies))


def _most_stages(job: Job, pipeline: PipelineOp) -> int:
    """The limit is doubled for a CTA that takes all of an SM's registers, which may as well fill its shared memory."""
    has_the_sm = job.extra_threads == 128 and (job.kernel.min_blocks or 1) == 1
    is_doubled = has_the_sm and pipeline.by_tma and len(job.pipelines) <= 3
    most = MOST_STAGES[pipeline.spec.engine] * (2 if is_doubled else 1)
    return pipeline.spec.most_stages or most


def _add_stage(job: Job, buffers: list[LiveBuffer], pipelines: list[PipelineOp], limit_bytes: int) -> bool:
    """Gives each of the pipelines one more stage, if all of those fit."""
    for pipeline in pipelines:
        pipeline.update(stages=pipeline.spec.stages + 1)
    if place_buffers(job, buffers) <= limit_bytes:
        return True
    for pipeline in pipelines:
        pipeline.update(stages=pipeline.spec.stages - 1)
    return False


def _too_large(job: Job, buffers: list[LiveBuffer]) -> DoesNotFit:
    notes: list[tuple[Operation, str]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.bytes)[:6]:
        if buffer.pipeline:
            for load in find(job.kernel.func, PipelinedLoadOp):
                if pipeline_of(load) is buffer.pipeline:
                    tile = f"{dtype_of(load.result)}{list(shape_of(load.result))}"
                    size = f"{shared_layout_of(load.result).bytes} bytes"
                    stages = buffer.pipeline.spec.stages
                    notes.append((load, f"this {tile} tile takes {size} in each of {stages} stages"))
        else:
            notes.append((buffer.op, f"this takes {buffer.bytes} bytes"))
    needed, limit = place_buffers(job, buffers), job.schedule.shared_limit_bytes
    return DoesNotFit(
        job.kernel.span,
        f"`{job.kernel.name}` needs {needed} bytes of shared memory, and {job.target.name} has {limit}",
        "use smaller tiles, or a smaller depth in `@pipeline`" if job.kernel.pipeline_depth else "use smaller tiles",
        tuple((span_of(op) or job.kernel.span, message) for op, message in notes),
    )
