"""Reads the schedule that a kernel has got off its IR.

Needs: the kernel is planned and allocated, and not yet expanded.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.ir.editing import users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import OpaqueOp, PingPongOp, ScheduleFenceOp, SpliceOp
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import dtype_of, is_shared, layout_of, shape_of
from phobos.layout.mma import PART
from phobos.lower.dependent_launch import overlaps_prepasses
from phobos.lower.pipeliner.synchronous import has_synchronous_dots
from phobos.schedule import Schedule
from phobos.schedule.chosen import Accumulators, Chosen, Mma, Pipeline, Role


def chosen_schedule(job: Job) -> Chosen:
    dots = [op for op in job.kernel.func.walk() if isinstance(op, ops.DotOp | ScaledDotOp)]
    specs = [pipeline.spec for pipeline in job.pipelines]
    return Chosen(
        schedule=taken_schedule(job),
        mmas=tuple(dict.fromkeys(map(_mma, dots))),
        pipelines=tuple(Pipeline(spec.engine, spec.stages, spec.stage_bytes, spec.multicast) for spec in specs),
        roles=_roles(job),
        cluster=2 if job.order.clustered else job.spread,
        tile_order=job.order,
        prepasses=tuple(prepass.kernel.name for prepass in job.prepasses),
        shared_bytes=job.shared_bytes,
        accumulators=tuple(Accumulators(one.spec.stages, one.spec.stage_columns) for one in job.accumulators[:-1]),
        tensor_memory_columns=job.tensor_memory_columns,
    )


def taken_schedule(job: Job) -> Schedule:
    """The job's schedule, less the optional steps that have left no trace in the kernel."""
    everything = list(job.kernel.func.walk())
    running = [op for op in everything if isinstance(op, ops.DotOp) and marks.IN_FLIGHT.of(op)]
    in_loop, in_epilogue = _streamed_loads(everything)
    prepasses = {prepass.step for prepass in job.prepasses}
    is_held = job.schedule.hold_rows and bool(job.schedule.split and job.schedule.split.held)
    is_taken = {
        "persistent": job.order.persistent,
        "pairs": job.order.clustered,
        "sorting": job.order.longest_first,
        "coarsening": bool(job.schedule.split and job.schedule.split.coarsened),
        "splitting": "splitting" in prepasses or job.order.stream_k,
        "chaining": overlaps_prepasses(job),
        "rounding": "rounding" in prepasses,
        "decoding": "decoding" in prepasses,
        "precomputing": "precomputing" in prepasses,
        "preparing": "preparing" in prepasses,
        "swapping": any(map(flags.SWAPPED.of, everything)),
        "versions": any(map(flags.VERSIONED.of, everything)),
        "flattening": any(map(flags.FLATTENED.of, everything)),
        "halos": any(map(flags.WITH_HALO.of, everything)),
        "holding": is_held,
        "spreading": job.spread > 1 and not is_held,
        "boxes": any(map(flags.SHARED_HALO.of, everything)),
        "splicing": any(isinstance(op, SpliceOp) for op in everything),
        "unrolling": any(map(flags.UNROLLED_FOR_LOADS.of, everything)),
        "producer": bool(job.producer_threads) and has_synchronous_dots(job),
        "gathering": job.has_async_producer,
        "paging": any(op.pages for op in everything if isinstance(op, PipelinedLoadOp)),
        "unpacking": any(map(marks.UNPACKED.of, everything)),
        "batching": any(pipeline.spec.most_stages for pipeline in job.pipelines),
        "merging": any(map(marks.MERGED.of, everything)),
        "recomputing": any(isinstance(op, OpaqueOp) for op in everything),
        "hoisting": any(isinstance(op, ScheduleFenceOp) for op in everything),
        "evicting": any(map(marks.EVICT_FIRST.of, everything)),
        "warming": any(map(marks.CTAS_AHEAD.get, everything)),
        "permuting": any(marks.TILING.of(op).depth_run for op in everything if isinstance(op, ops.DotOp)),
        "streams": in_loop,
        "crossing": any(op.crossing for op in everything if isinstance(op, StreamedLoadOp)),
        "tails": in_epilogue,
        "sharing": job.shares_the_sm,
        "lookahead": any(map(_runs_into_next_iteration, running)) or any(map(flags.PAIRED.of, everything)),
        "rotation": any(map(_runs_an_iteration_late, running)) or any(map(marks.ISSUED_AHEAD.of, everything)),
        "turns": any(isinstance(op, PingPongOp) for op in everything),
        "skips": any(map(flags.USUALLY_BY_ONE.of, everything)),
    }
    return job.schedule.without(step for step, taken in is_taken.items() if not taken)


def _streamed_loads(everything: Sequence[Operation]) -> tuple[bool, bool]:
    """Whether any has a pipeline of its own, and whether any travels in the pipeline of a loop's dots."""
    of_dots = {pipeline_of(op) for op in everything if isinstance(op, ConsumerWaitOp)}
    streamed = {pipeline_of(op) for op in everything if isinstance(op, StreamedLoadOp) and not op.crossing}
    return bool(streamed - of_dots), bool(streamed & of_dots)


def _runs_into_next_iteration(dot: ops.DotOp) -> bool:
    return any(isinstance(user, scf.YieldOp) for user in users(dot.result))


def _runs_an_iteration_late(dot: ops.DotOp) -> bool:
    """Its left operand is then in registers that the iteration before has filled."""
    return isinstance(dot.a, BlockArgument) and not is_shared(dot.a)


def _mma(dot: ops.DotOp | ScaledDotOp) -> Mma:
    rows, cols = shape_of(dot.result)[-2:]
    if isinstance(dot, ops.DotOp):
        tiling = marks.TILING.of(dot)
        return Mma(tiling.atom, dtype_of(dot.a).name, (rows, cols), str(tiling))
    if stage := marks.QUANTIZED_STAGE.get(dot):
        return Mma("mma", "i8", (rows, cols), f"mma on staged quants, {stage}")
    return Mma("dp4a", "i8", (rows, cols), f"dp4a, with {layout_of(dot.result).extent(PART)} threads along k")


def _roles(job: Job) -> tuple[Role, ...]:
    budget = registers(job)
    if not job.producer_threads:
        return (Role("compute", job.warps, budget.consumer),)
    producer = Role("producer", job.producer_threads // 32, budget.producer)
    issuers = [Role("issuer", job.issuer_threads // 32, budget.producer)] if job.issuer_threads else []
    return Role("consumer", job.warps, budget.consumer), producer, *issuers
