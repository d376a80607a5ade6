"""The mbarriers and the cursors of pipelines. `phobos.ir.gpu.pipelines` explains the protocol."""

from __future__ import annotations

from contextlib import nullcontext

from phobos.codegen import ptx
from phobos.codegen.assembly import At, compute, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Number, Value
from phobos.codegen.roles import one_thread
from phobos.codegen.shared import SharedTile
from phobos.ir.gpu.pipelines import (
    ConsumerReleaseOp,
    ConsumerWaitOp,
    InitPipelinesOp,
    PipelineOp,
    ProducerAcquireOp,
    ProducerCommitOp,
    ProducerTailOp,
    StageTileOp,
    pipeline_of,
)
from phobos.ir.types import shared_layout_of

COPYING_THREADS = 128  # a producer that copies by `cp.async` is a warpgroup, and each of its threads arrives


def full_barrier(e: Emitter, pipeline: PipelineOp, stage: Number) -> Value:
    """Its address. Each stage has 16 bytes: its `full` mbarrier, and then its `empty` one."""
    return e.shared + pipeline.spec.barriers_offset_bytes + stage * 16


def empty_barrier(e: Emitter, pipeline: PipelineOp, stage: Number) -> Value:
    return full_barrier(e, pipeline, stage) + 8


def _readers(e: Emitter, pipeline: PipelineOp) -> Number:
    """How many CTAs read what is copied into a stage."""
    return e.multicasts.cast("zext", "i32") + 1 if pipeline.spec.multicast and e.multicasts is not None else 1


def _releases(e: Emitter, pipeline: PipelineOp) -> Number:
    """The arrivals that empty a stage: one for each warp, and one for the MMAs of `tcgen05`."""
    by_warps = _readers(e, pipeline) * e.entry.warps
    return {"threads": by_warps, "mma": 1, "both": e.entry.warps + 1}[pipeline.spec.readers]


@emits(PipelineOp)
def _pipeline(e: Emitter, op: PipelineOp) -> None:
    if op.has_mbarriers:
        e.cursors[op] = e.f.variable(e.f.of(0)), e.f.variable(e.f.of(0))
    if op.spec.engine == "mma":  # the issuer may be one of the consumers too
        e.issuer_cursors[op] = e.f.variable(e.f.of(0)), e.f.variable(e.f.of(0))


def _advance(e: Emitter, pipeline: PipelineOp, fills: bool = False) -> tuple[Value, Value]:
    """Gives the stage and the phase at this role's cursor, and moves the cursor on."""
    next_stage, next_phase = (e.issuer_cursors if fills and pipeline.spec.engine == "mma" else e.cursors)[pipeline]
    stage, phase = next_stage.get(), next_phase.get()
    wraps = stage.equals(pipeline.spec.stages - 1)
    next_stage.set(e.f.select(wraps, e.f.of(0), stage + 1))
    next_phase.set(phase ^ wraps.cast("zext", "i32"))
    return stage, phase


@emits(InitPipelinesOp)
def _init_pipelines(e: Emitter, op: InitPipelinesOp) -> None:
    f = e.f
    with f.when(e.thread.equals(0)):
        for pipeline in [value.owner for value in op.pipelines if isinstance(value.owner, PipelineOp)]:
            arrivals = 1 + COPYING_THREADS * pipeline.spec.async_copies
            for stage in range(pipeline.spec.stages):
                full, empty = At(full_barrier(e, pipeline, stage)), At(empty_barrier(e, pipeline, stage))
                run(f, "mbarrier.init.shared::cta.b64", full, arrivals)
                run(f, "mbarrier.init.shared::cta.b64", empty, _releases(e, pipeline))
        run(f, "fence.mbarrier_init.release.cluster")
        e.map_prefetches = f.reserve()
    if e.entry.order.clustered:
        run(f, "barrier.cluster.arrive.relaxed")
        run(f, "barrier.cluster.wait")
    else:
        run(f, "bar.sync", 0)


def _wait_until_empty(e: Emitter, pipeline: PipelineOp) -> Value:
    stage, phase = _advance(e, pipeline, fills=True)
    # A thread that a pipeline does not wait for could miss one of its phases, so it stays away.
    with nullcontext() if pipeline.spec.async_copies else one_thread(e):
        ptx.wait_for_phase(empty_barrier(e, pipeline, stage), phase ^ 1)
    return stage


@emits(ProducerAcquireOp)
def _producer_acquire(e: Emitter, op: ProducerAcquireOp) -> Value:
    stage = _wait_until_empty(e, pipeline_of(op))
    if pipeline_of(op).spec.engine == "mma":  # `mma_commit` is the one arrival
        return stage
    with one_thread(e):
        full = At(full_barrier(e, pipeline_of(op), stage))
        run(e.f, "mbarrier.arrive.expect_tx.shared::cta.b64", "_", full, op.bytes.value.data)
    return stage


@emits(ProducerCommitOp)
def _producer_commit(e: Emitter, op: ProducerCommitOp) -> None:
    run(e.f, "cp.async.mbarrier.arrive.noinc.shared::cta.b64", At(full_barrier(e, pipeline_of(op), e[op.stage])))


@emits(ProducerTailOp)
def _producer_tail(e: Emitter, op: ProducerTailOp) -> None:
    def wait(*_: object) -> list[Value]:
        _wait_until_empty(e, pipeline_of(op))
        return []

    e.f.count(e.f.of(0), pipeline_of(op).spec.stages, 1, [], wait)


@emits(ConsumerWaitOp)
def _consumer_wait(e: Emitter, op: ConsumerWaitOp) -> Value:
    stage, phase = _advance(e, pipeline_of(op))
    with one_thread(e) if pipeline_of(op).spec.readers == "mma" else nullcontext():
        ptx.wait_for_phase(full_barrier(e, pipeline_of(op), stage), phase)
    return stage


@emits(ConsumerReleaseOp)
def _consumer_release(e: Emitter, op: ConsumerReleaseOp) -> None:
    """Lane 0 of each warp arrives here. Under multicast, lane 1 arrives in the other CTA."""
    f, pipeline, stage = e.f, pipeline_of(op), e[op.stage]
    if pipeline.spec.engine == "mma":
        ptx.sync_warp(f)
    guard = e.lane < _readers(e, pipeline)
    if pipeline.spec.multicast:
        rank = (f.special("ctaid.x") ^ e.lane) % 2
        barrier = compute(f, "mapa.shared::cluster.u32", "i32", empty_barrier(e, pipeline, 0), rank) + stage * 16
        run(f, "mbarrier.arrive.shared::cluster.b64", "_", At(barrier), guard=guard)
    else:
        run(f, "mbarrier.arrive.shared::cta.b64", "_", At(empty_barrier(e, pipeline, stage)), guard=guard)


@emits(StageTileOp)
def _stage_tile(e: Emitter, op: StageTileOp) -> SharedTile:
    spec = pipeline_of(op).spec
    address = e.shared + e[op.stage] * spec.stage_bytes + (spec.offset_bytes + op.offset_bytes.value.data)
    return SharedTile(address, shared_layout_of(op.result))
