"""The tile scheduler: chooses the order of the grid's CTAs, and whether they are persistent and form clusters.

An operand that a loop streams is read again by every CTA along a grid axis that its position does not depend on.
Running those CTAs together lets L2 serve them, and a cluster of two can even share one copy, by multicast. With two
such axes, as in a matmul, the CTAs that run together form a *raster group*. `TileOrder` has a picture of one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds, loop_of
from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, block_axes, closure, controls, find, in_loop, inputs, operands_if
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.attributes import TileOrder
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelinedLoadOp, pipeline_of
from phobos.ir.gpu.roles import ForEachTileOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, memory_of, shape_of, shared_layout_of
from phobos.ir.walking import enclosing, post_order
from phobos.layout.boxes import boxes_of
from phobos.lower.pipeliner.obstacles import producer_inputs
from phobos.lower.pipeliner.synchronous import has_synchronous_dots

GROUP_ROWS = 2048  # of the result, in a raster group
GROUP_ITERATION_BYTES = 2 << 20  # what a group of CTAs that share nothing may read in one iteration


def choose_tile_order(job: Job) -> None:
    func, dots = job.kernel.func, find(job.kernel.func, ops.DotOp)
    if not dots or job.effects.ctas_may_wait:
        return
    tma_loads = [op for op in find(func, PipelinedLoadOp) if pipeline_of(op).by_tma]
    used = block_axes(op.result for op in find(func, ops.ContextOp))
    loops = list({outer: None for dot in dots for outer in enclosing(dot) if isinstance(outer, Loop)})
    steering = block_axes(closure([value for loop in loops for value in controls(loop)]))
    # On FMA units the copies' head start is worth less than the registers that the outer loop takes.
    gains = bool(tma_loads) and any(dot.wants_tensor_cores for dot in dots)
    # Beside `mma.sync` it is also worth less than the hardware's own balancing of tiles that differ in length.
    gains = gains and not (steering and has_synchronous_dots(job))
    persistent = gains and job.target.persistent_grid and job.schedule.persistent
    if persistent:
        job.remark(None, "scheduler", "CTAs are persistent, so one tile's copies overlap the epilogue of the last")

    reused_bytes, spans = _reuse(job, used)
    reused = sorted((axis for axis in used if reused_bytes[axis]), key=lambda axis: (-reused_bytes[axis], axis))
    if reused and reused[0] in steering:
        along, growth = reused[0], _growth(job, loops, reused[0])
        if growth and job.schedule.longest_first:
            # The longest go first, of as many neighbours as L2 can serve together.
            first, third = sorted((axis for axis in range(3) if axis != along), key=lambda axis: axis not in used)
            job.order = TileOrder(
                (first, along, third),
                group=max(2, GROUP_ITERATION_BYTES // reused_bytes[along]),
                persistent=persistent,
                uneven=True,
                backwards=along if growth > 0 else None,
                longest_first=True,
            )
            job.remark(None, "scheduler", f"CTAs differ in length along {'xyz'[along]}, so the longest start first")
            return
        reused = []  # the author's order stands
    first, second, third = [*reused, *(axis for axis in range(3) if axis not in reused)]
    group = max(2, min(GROUP_ROWS // spans[first], 32) // 2 * 2) if len(reused) > 1 else None
    clustered = bool(reused) and _multicast(job, tma_loads, first)
    job.order = TileOrder((first, second, third), group, clustered, persistent, uneven=bool(steering) and not clustered)
    if group:
        job.remark(
            None, "scheduler", f"CTAs run in raster groups of {group} along {'xyz'[first]}, to share operands in L2"
        )


def _reuse(job: Job, used: set[int]) -> tuple[dict[int, int], dict[int, int]]:
    """For each grid axis: the bytes of an iteration that neighbours along it also read, and the rows between them."""
    bounds, reused_bytes, spans = Bounds(job.kernel, may_wrap=False), dict.fromkeys(used, 0), dict.fromkeys(used, 1)

    def sources(value: SSAValue) -> Sequence[SSAValue]:
        """What decides the places that a value visits.

        Loops that differ only in where they end, as under a causal mask, visit the same places. So do those that have
        the same end, and start at different multiples of their step.
        """
        if not (loop := loop_of(value)):
            return inputs(value)
        step = bounds.form(loop.step)
        on_the_way = not step.terms and bounds.divisor(loop.lb) % step.constant == 0
        return [] if on_the_way and not block_axes(closure([loop.ub])) else [loop.lb, loop.step]

    for op in find(job.kernel.func, ops.SliceOp):
        if op.results and in_loop(op) and memory_of(op.memory).space == "global":
            for axis in used - block_axes(closure([op.memory, *op.offsets], sources)):
                reused_bytes[axis] += math.prod(op.lengths) * dtype_of(op.tile).bytes
            for offset, length in zip(op.offsets, op.lengths, strict=True):
                for axis in block_axes(closure([offset], sources)):
                    spans[axis] = max(spans[axis], length)
    return reused_bytes, spans


def _growth(job: Job, loops: list[Loop], axis: int) -> int:
    """Positive if the loops get longer along a grid axis, negative if shorter, and 0 if that is not known."""
    bounds = Bounds(job.kernel, may_wrap=False)

    def terms(value: SSAValue) -> list[tuple[SSAValue, int]]:
        """The values that this one rises or falls with, and by what factor."""
        found: list[tuple[SSAValue, int]] = []
        for atom, scale in bounds.form(value).terms.items():
            if not isinstance(atom, str):
                args = operands_if(atom, "min", "max", "convert", "select")[-2:] or operands_if(atom, "div", "shr")[:1]
                found += [(arg, scale) for arg in args]
        return found

    counted = [loop for loop in loops if isinstance(loop, scf.ForOp)]
    ends = [end for loop in counted for end in (loop.lb, loop.ub)]
    slopes: dict[SSAValue, int] = {}
    for value in post_order(ends, lambda value: [arg for arg, _ in terms(value)]):
        own = bounds.form(value).terms.get(f"ctx.block.{'xyz'[axis]}", 0)
        slopes[value] = own + sum(scale * slopes[arg] for arg, scale in terms(value))
    return sum(slopes[loop.ub] - slopes[loop.lb] for loop in counted)


def _multicast(job: Job, tma_loads: list[PipelinedLoadOp], axis: int) -> bool:
    """Has neighbours along the axis share the copies that both would make. Returns whether there are any."""
    waits = find(job.kernel.func, ConsumerWaitOp)
    out_of_step = {pipeline_of(op) for op in waits if axis in block_axes(producer_inputs(op))}
    shared = {
        op: None
        for op in tma_loads
        if pipeline_of(op).spec.in_loop and pipeline_of(op) not in out_of_step and not op.gathered
        if axis not in block_axes(producer_inputs(op))
        if (boxes := boxes_of(shape_of(op.result), shared_layout_of(op.result))) and boxes.halved()
    }
    on_wgmma = all(marks.TILING.of(dot).atom == "wgmma" for dot in find(job.kernel.func, ops.DotOp))
    if not shared or not on_wgmma or not job.target.clusters or not job.schedule.cluster_multicast:
        return False
    for op in shared:
        op.multicast = UnitAttr()
        pipeline_of(op).update(multicast=True)
        job.remark(op, "scheduler", f"neighbours along {'xyz'[axis]} each copy half of this tile for both")
    return True


@contextmanager
def for_each_tile(job: Job, builder: Builder) -> Iterator[None]:
    """Puts what is built meanwhile under the tile scheduler. In the grid's own order there is none."""
    if job.order == TileOrder():
        yield
    else:
        with builder.region_op(ForEachTileOp):
            yield


def reload_thread_id(job: Job) -> None:
    """In a persistent CTA, has what follows each outermost loop read its thread's number anew."""
    if not job.order.persistent:
        return
    for op in list(job.kernel.func.walk()):
        if isinstance(op, scf.ForOp | scf.IfOp) and not in_loop(op) and find(op, scf.ForOp):
            Builder.after(op).make(gpu.ReloadThreadIdOp)
