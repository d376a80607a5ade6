"""Loads one turn ahead into registers: the ring for whatever no copy engine can take.

for i: x = load(i); use(x)    becomes    x = load(first); for i: y = load(i + step); use(x); x = y
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import registers
from phobos.diagnostics import CompileError
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    Loop,
    ancestor_in,
    backward_slice,
    clone_ops,
    defined_in,
    find,
    is_pure,
    is_repeatable,
    positions,
    recarry,
    users,
)
from phobos.ir.gpu.pipelines import PipelinedLoadOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of
from phobos.transforms.cleanup import remove_dead


def why_not_ahead(
    job: Job, loop: scf.ForOp, load: ops.SliceOp, is_written: Callable[[SSAValue], bool] | None = None
) -> Obstacle | None:
    """Why the load of a later turn cannot start in this one, if it cannot. `is_written` may cache `written_in`."""
    is_written = is_written or partial(job.effects.written_in, loop)
    operands = [load.memory, *load.offsets]
    steps = backward_slice(loop, operands)
    for value in [*operands, *(operand for op in steps for operand in op.operands)]:
        if isinstance(value, BlockArgument) and defined_in(loop, value) and value is not loop.body.block.args[0]:
            return Obstacle("its position depends on the turn before", "compute the position from the loop's counter")
    for op in steps:
        is_table = isinstance(op, ops.GetOp) and not is_written(op.memory)
        if not (gives_ids(job, op) if any(map(is_tile, op.results)) else is_pure(op) or is_table):
            return Obstacle(
                "its position depends on what the loop computes",
                "compute the position from the loop's counter and from tensors that the loop only reads",
            )
    if is_written(load.memory):
        return Obstacle(
            "the loop may write to the same memory, or waits for other CTAs",
            "write to a tensor that does not overlap it, or after the loop",
        )
    return None


def gives_ids(job: Job, op: Operation) -> bool:
    """Whether any thread can compute this tile at any time, as the ids of a slice that is copied ahead must be."""
    if isinstance(op, ops.LoadOp):
        return memory_of(op.memory).space == "global" and job.effects.read_only(op.memory)
    return is_repeatable(op)


def prefetch(job: Job) -> None:
    kernel = job.kernel
    if kernel.pipeline == "off":
        return
    reasons = []
    prefetches = any(ring.spec.in_loop for ring in job.pipelines)
    for loop in [op for op in kernel.func.walk() if isinstance(op, Loop)]:
        chosen, reason = _choose(job, loop)
        if chosen and isinstance(loop, scf.ForOp):
            _rotate(job, loop, chosen)
            prefetches = True
        elif not find(loop, PipelinedLoadOp):
            reasons.append((span_of(loop) or kernel.span, reason))
    if kernel.pipeline == "required" and not prefetches:
        message = f"`@pipeline` asks for a loop that prefetches, and `{kernel.name}` has none"
        raise CompileError(kernel.span, message, "remove `@pipeline`", tuple(reasons))
    remove_dead(job)


def _choose(job: Job, loop: Loop) -> tuple[list[ops.LoadOp], str]:
    """The loads to prefetch, and the reason for the last one that is left."""
    if isinstance(loop, scf.WhileOp):
        if any(memory_of(load.memory).space == "global" for load in find(loop, ops.LoadOp)):
            cure = "write it as a `for` with no `break` or `return`"
            job.remark(loop, "pipeline", "nothing is loaded ahead: the turns cannot be counted", "declined", cure)
        return [], "this loop's turns cannot be counted in advance"
    chosen: list[ops.LoadOp] = []
    reason = "this loop loads no slice of a tensor in every turn"
    spare_bytes = registers(job).for_prefetching * 4 * job.kernel.threads
    for_ids = backward_slice(loop, [pick.ids for pick in find(loop, ops.PickOp)])  # these run ahead with what they pick
    is_written, has_product = cache(partial(job.effects.written_in, loop)), bool(find(loop, ops.DotOp))
    for load in loop.body.block.ops:
        if not isinstance(load, ops.LoadOp) or memory_of(load.memory).space != "global" or load in for_ids:
            continue
        size = math.prod(shape_of(load.result)) * dtype_of(load.result).bytes
        if shape_of(load.result)[-2] == 1 and has_product:  # beside a product, every fourth lane holds it
            size *= job.kernel.threads // 4
        obstacle = why_not_ahead(job, loop, load, is_written)
        if not obstacle and size > spare_bytes and job.kernel.pipeline != "required":
            obstacle = Obstacle("there are too few registers to hold it", "load less in each turn")
        if obstacle:
            reason = f"this loop's load cannot run ahead: {obstacle}"
            job.remark(load, "pipeline", f"not loaded ahead: {obstacle}", "declined", obstacle.cure)
        else:
            chosen.append(load)
            spare_bytes -= size
    return chosen, reason


def _rotate(job: Job, loop: scf.ForOp, loads: list[ops.LoadOp]) -> None:
    body, counter = loop.body.block, loop.body.block.args[0]
    may_wrap = not Bounds(job.kernel, job.options).cannot_overstep(loop)

    def load_at(builder: Builder, load: ops.LoadOp, turn: SSAValue) -> SSAValue:
        mapping: dict[SSAValue, SSAValue] = {counter: turn}
        clone_ops(builder, backward_slice(loop, [load.result]), mapping)
        return mapping[load.result]

    # A position may come from a table, so it is only worked out for turns that the loop really makes.
    builder = Builder.before(loop)
    firsts = builder.branch(builder.elementwise("lt", loop.lb, loop.ub), [load.result.type for load in loads])
    with builder.inside(firsts.true_region.block):
        builder.finish(*(load_at(builder, load, loop.lb) for load in loads))
    with builder.inside(firsts.false_region.block):
        builder.finish(*(builder.fill(0, dtype_of(load.result), shape_of(load.result)) for load in loads))

    following = []
    for load in loads:
        builder = Builder.before(_when_free(load))
        later = builder.elementwise("add", counter, loop.step)
        exists = builder.elementwise("lt", later, loop.ub)
        if may_wrap:
            exists = builder.elementwise("and", exists, builder.elementwise("gt", later, counter))
        turn = builder.elementwise("select", exists, later, counter)
        following.append(load_at(builder, load, turn))
        job.remark(load, "pipeline", "loaded one turn ahead into registers")
    recarry(loop, range(len(loop.results)), list(zip(firsts.results, following, strict=True)))
    for load, now in zip(loads, body.args[-len(loads) :], strict=True):
        load.result.replace_all_uses_with(now)


def _when_free(load: ops.LoadOp) -> Operation:
    """Where to start the next load: at a product that hides it, if this turn's registers are free by then."""
    assert load.parent
    order = positions(load.parent)
    last_use = max(order[ancestor_in(load.parent, user)] for user in users(load.result))
    return next((op for op, index in order.items() if isinstance(op, ops.DotOp) and index > last_use), load)
