"""Plans in which the kernel's own threads load ahead: by `cp.async` into a pipeline, or else into registers.

With three buffers, a copy has stage +2. In the order of the steady loop:

     0  async_wait, 1 pending       this iteration's group of copies has landed
     0  barrier                     for all threads; and they are done with the last iteration's buffer
    +2  async_copy A[k]; commit     into that buffer
     0  mma

The ops that work out a load's position move with it. Others may use them too, so the load gets clones of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from phobos.analysis.access import copy_layout, leading_loads
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import registers
from phobos.diagnostics import CompileError
from phobos.dtypes import BOOL, I32
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import (
    Loop,
    ancestor_in,
    backward_slice,
    clone_ops,
    find,
    positions,
    recarry,
    replace,
    terminator,
    users,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import BarrierOp, ProxyFenceOp
from phobos.ir.gpu.pipelines import (
    AsyncCommitOp,
    AsyncCopyOp,
    AsyncWaitOp,
    ConsumerWaitOp,
    PipelinedLoadOp,
    StageTileOp,
    pipeline_of,
)
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import LayoutAttr, bytes_of, memory_of, shape_of
from phobos.lower.mma import atoms_reading
from phobos.lower.pipeliner.expander import Plan, expand
from phobos.lower.pipeliner.obstacles import Obstacles
from phobos.transforms.cleanup import remove_dead


def _clone_positions(builder: Builder, loop: scf.ForOp, loads: Sequence[ops.SliceOp]) -> list[Operation]:
    """Gives the loads their own clones of the ops of the loop that say where they read."""
    mapping: dict[SSAValue, SSAValue] = {}
    steps = backward_slice(loop, [value for load in loads for value in (load.memory, *load.offsets)])
    clones = clone_ops(builder, steps, mapping)
    for load in loads:
        load.operands = [mapping.get(value, value) for value in load.operands]
    return clones


# Into registers


def prefetch(job: Job) -> None:
    """Loads one iteration ahead whatever no copy engine has taken."""
    kernel = job.kernel
    if kernel.pipeline == "off":
        return
    reasons = []
    prefetches = any(pipeline.spec.in_loop for pipeline in job.pipelines)
    for loop in [op for op in kernel.func.walk() if isinstance(op, Loop)]:
        loads, reason = _loads_to_prefetch(job, loop)
        if loads and isinstance(loop, scf.ForOp):
            expand(_plan_prefetch(job, loop, loads))
            prefetches = True
        elif not find(loop, PipelinedLoadOp):
            reasons.append((span_of(loop) or kernel.span, reason))
    if kernel.pipeline == "required" and not prefetches:
        message = f"`@pipeline` asks for a loop that prefetches, and `{kernel.name}` has none"
        raise CompileError(kernel.span, message, "remove `@pipeline`", tuple(reasons))
    remove_dead(job)


def _loads_to_prefetch(job: Job, loop: Loop) -> tuple[list[ops.LoadOp], str]:
    """The loads that can run an iteration ahead, and the reason why the last of the others cannot."""
    loads = [load for load in find(loop, ops.LoadOp) if memory_of(load.memory).space == "global"]
    if isinstance(loop, scf.WhileOp):
        if loads:
            cure = "write it as a `for` with no `break` or `return`"
            job.remark(loop, "pipeline", "nothing is loaded ahead: the iterations cannot be counted", "declined", cure)
        return [], "this loop's iterations cannot be counted in advance"
    chosen, reason = list[ops.LoadOp](), "this loop loads no slice of a tensor in every iteration"
    obstacles, has_dot = Obstacles(job), bool(find(loop, ops.DotOp))
    spare_bytes = registers(job).for_prefetching * 4 * job.kernel.threads
    for_ids = backward_slice(loop, [pick.ids for pick in find(loop, ops.PickOp)])  # these run ahead with what they pick
    loads = [load for load in loads if load.parent_op() is loop and load not in for_ids]
    leaders = loads if has_dot else leading_loads(obstacles.bounds, loop, loads)
    for load in [load for load in loads if load not in leaders]:
        job.remark(load, "pipeline", "found in L1, since a slice that overlaps it is loaded first")
    for load in leaders:
        held_bytes = bytes_of(load.result)
        if shape_of(load.result)[-2] == 1 and has_dot:  # beside a dot, every fourth lane holds a row
            held_bytes *= job.kernel.threads // 4
        obstacle = obstacles.to_running_ahead(loop, load)
        if not obstacle and held_bytes > spare_bytes and job.kernel.pipeline != "required":
            obstacle = Obstacle("there are too few registers to hold it", "load less in each iteration")
        if obstacle:
            reason = f"this loop's load cannot run ahead: {obstacle}"
            job.remark(load, "pipeline", f"not loaded ahead: {obstacle}", "declined", obstacle.cure)
        else:
            chosen.append(load)
            spare_bytes -= held_bytes
    return chosen, reason


def _plan_prefetch(job: Job, loop: scf.ForOp, loads: Sequence[ops.LoadOp]) -> Plan:
    """A load starts where it stands, or at a dot that hides it, if this iteration's tile has been used up by then."""
    body, place = loop.body.block, positions(loop.body.block)
    dots = [op for op in body.ops if isinstance(op, ops.DotOp)]
    last_uses = [max(place[ancestor_in(body, user)] for user in users(load.result)) for load in loads]
    may_wrap = not Bounds(job.kernel, job.options).cannot_overstep(loop)
    moved: dict[Operation, float] = {}
    for load, last_use in zip(loads, last_uses, strict=True):
        start = next((dot for dot in dots if place[dot] > last_use), load)
        for op in [*_clone_positions(Builder.before(load), loop, [load]), load]:
            moved[op] = place[start] - 0.5
        job.remark(load, "pipeline", "loaded one iteration ahead into registers")
    *work, _ = body.ops
    order = sorted(work, key=lambda op: moved[op] if op in moved else place[op])
    return Plan(loop, order, list(moved), stage=1, may_wrap=may_wrap)


# By `cp.async`


def expand_async_copies(job: Job) -> None:
    """Needs: the pipelines have their stages, and slices their `pgpu.access`."""
    bounds = Bounds(job.kernel, job.options)
    planned = []
    for wait in find(job.kernel.func, ConsumerWaitOp):
        loop, pipeline = wait.parent_op(), pipeline_of(wait)
        if not pipeline.by_tma:
            assert isinstance(loop, scf.ForOp)
            planned.append((loop, wait, not bounds.cannot_overstep(loop, pipeline.spec.stages)))
    for loop, wait, may_wrap in planned:
        plan = _plan_async_copies(job, loop, wait, may_wrap)
        if plan.stage:
            expand(plan)


def _plan_async_copies(job: Job, loop: scf.ForOp, wait: ConsumerWaitOp, may_wrap: bool) -> Plan:
    """Replaces the wait and its loads by the ops that stand in the picture. One buffer leaves no room to run ahead."""
    count, builder = pipeline_of(wait).spec.stages, Builder.before(wait)
    loads = [op for op in loop.body.block.ops if isinstance(op, PipelinedLoadOp) and op.stage is wait.stage]
    loop, buffer = _count_round(builder, loop, count)

    def start_copies() -> list[Operation]:
        before = set(loop.body.block.ops)
        _clone_positions(builder, loop, loads)
        for load in loads:
            async_copy(job, builder, load, stage_tile(builder, load, buffer))
        builder.make(AsyncCommitOp)
        return [op for op in loop.body.block.ops if op not in before]

    if count == 1:
        builder.make(BarrierOp, reason=StringAttr("the stage must be free"))
        start_copies()
    builder.make(AsyncWaitOp, pending=integer(max(0, count - 2)))
    if any("wgmma" in atoms_reading(load.result) for load in loads):
        builder.make(ProxyFenceOp)
    builder.make(BarrierOp, reason=StringAttr("this stage must be full, and the last one free"))
    moved = start_copies() if count > 1 else []
    for load in loads:
        replace(load, stage_tile(Builder.before(load), load, buffer))
    replace(wait, buffer)
    *order, _ = loop.body.block.ops
    return Plan(loop, order, moved, count - 1, may_wrap, buffer)


def _count_round(builder: Builder, loop: scf.ForOp, count: int) -> tuple[scf.ForOp, SSAValue]:
    """Has the loop also carry a number that counts from 0 to `count` - 1 and wraps. Gives the loop and the number."""
    zero = Builder.before(loop).constant(0, I32)
    loop = recarry(loop, range(len(loop.results)), [(zero, zero)])
    current, end = loop.body.block.args[-1], terminator(loop.body.block)
    wraps = builder.elementwise("eq", current, builder.constant(count - 1, I32))
    following = builder.elementwise("add", current, builder.constant(1, I32))
    end.operands[len(end.operands) - 1] = builder.elementwise("select", wraps, zero, following)
    return loop, current


def stage_tile(builder: Builder, load: PipelinedLoadOp, stage: SSAValue) -> SSAValue:
    """Where the load's tile lies in this stage of its pipeline."""
    return builder.make(StageTileOp, [load.pipeline, stage], [load.result.type], offset_bytes=load.offset_bytes).result


def async_copy(job: Job, builder: Builder, load: PipelinedLoadOp, destination: SSAValue) -> AsyncCopyOp:
    """The copy of what `load` reads, with a guard that always holds."""
    operands = [load.memory, *load.offsets, destination, builder.constant(1, BOOL)]
    layout = LayoutAttr(copy_layout(job, load, marks.ACCESS.of(load).width))
    copy = builder.make(AsyncCopyOp, operands, axes=load.axes_attr, layout=layout)
    copy.location = load.location
    marks.ACCESS.set(copy, marks.ACCESS.of(load))
    return copy
