"""Starts the loads of constant tensors early, where each would otherwise wait for memory by itself, one after another.

- An access to short rows tests whether they are packed, and so ends a basic block. ptxas moves no load above that.
  An exact division in per-thread code does the same.
- To save registers, ptxas moves a load down to its first use. After a reduction, the CTA then waits for memory a second
  time, with nothing else in flight. So such loads go to the top, with a fence after them that ptxas does not cross.

    q = load Q[t]                       q = load Q[t]
    store rms_norm(q)                   k = load K[t]
    k = load K[t]                       schedule_fence
    store rms_norm(k)                   store rms_norm(q) ..

The second costs registers, so it is an optional step. It is not taken for loads that are small, or the same in every
CTA and so in a cache.

Needs: every tile has a layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from xdsl.ir import Block, Operation

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.analysis.resources import registers
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, block_axes, closure, find, is_pure, move_before
from phobos.ir.gpu.ops import ScheduleFenceOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import bytes_of, dtype_of, is_tile, memory_of
from phobos.ir.walking import ops_after, post_order

MOST_REGISTERS = 48  # for the tiles that are loaded early
LEAST_SHARE = 1 / 16  # of the bytes that a first reduction takes, for later loads to be worth a fence


def load_early(job: Job) -> None:
    bounds = Bounds(job.kernel, job.options)
    firsts: dict[Block | None, Operation] = {}
    for op in job.kernel.func.walk():
        if isinstance(op, ops.LoadOp | ops.StoreOp) and width_of(job, bounds, op).rows > 1:
            firsts.setdefault(op.parent, op)
    divisions = {op.parent: op for op in reversed(find(job.kernel.func, ops.ElementwiseOp)) if _branches_in_thread(op)}
    for first in [*firsts.values(), *divisions.values()]:
        _move_loads_before(job, first)
    if job.schedule.load_before_reductions and not firsts:
        _load_before_reductions(job)


def _branches_in_thread(op: ops.ElementwiseOp) -> bool:
    """Whether it is a correctly rounded division of a thread's own scalars, which has a slow path for rare operands."""
    if op.fn.data != "div" or is_tile(op.result) or not dtype_of(op.result).is_float or flags.APPROXIMATE.of(op):
        return False
    contexts = [value.owner for value in closure(op.args) if isinstance(value.owner, ops.ContextOp)]
    return any(context.field.data in ("thread", "lane") for context in contexts)


def _load_before_reductions(job: Job) -> None:
    if any(isinstance(op, Loop | ops.DotOp) for op in job.kernel.func.walk()):
        return  # those have pipelines
    reduction = next((op for op in job.kernel.func.walk() if isinstance(op, ops.ReduceOp | CombiningOp)), None)
    if not reduction or not reduction.parent:
        return
    first = next(op for op in reduction.parent.ops if any(map(is_tile, op.operands)))
    run = _straight_run(first)
    loads = [op for op in reduction.parent.ops if isinstance(op, ops.LoadOp) and memory_of(op.memory).space == "global"]
    needed = closure(reduction.operands)
    own = [op for op in loads if op.result not in needed and block_axes(closure(op.operands))]
    late = [op for op in own if job.effects.read_only(op.memory) and (op in run or op.is_before_in_block(first))]
    is_light = sum(registers_of(op.result) for op in loads) <= registers(job).for_loop_tiles // 2
    is_worth_it = _bytes_of(late) > LEAST_SHARE * _bytes_of([op for op in loads if op.result in needed])
    if reduction in run and is_light and is_worth_it:
        _move_loads_before(job, first)
        Builder.before(first).make(ScheduleFenceOp)
        job.remark(late[0], "pipeline", "loaded before the first reduction, so that the CTA waits for memory once")


def _bytes_of(loads: Sequence[ops.LoadOp]) -> int:
    return sum(bytes_of(op.result) for op in loads)


def _straight_run(first: Operation) -> list[Operation]:
    """The ops from `first` up to the next one that may stop the kernel or repeat. An `assert` may guard a position."""

    accesses = ops.LoadOp | ops.StoreOp | ops.GetOp
    return [first, *takewhile(lambda op: is_pure(op) or isinstance(op, accesses), ops_after(first))]


def _move_loads_before(job: Job, first: Operation) -> None:
    later = _straight_run(first)
    waiting, spare = set(later), MOST_REGISTERS

    def sources(op: Operation) -> list[Operation]:
        return [value.owner for value in op.operands if isinstance(value.owner, Operation) and value.owner in waiting]

    def is_constant_read(op: Operation) -> bool:
        return op is not first and isinstance(op, ops.LoadOp | ops.GetOp) and job.effects.read_only(op.memory)

    for read in filter(is_constant_read, later):
        *steps, _ = needed = post_order([read], sources)
        held = registers_of(read.results[0]) if is_tile(read.results[0]) else 1
        if held <= spare and all(is_pure(step) and not any(map(is_tile, step.results)) for step in steps):
            for step in needed:
                move_before(step, first)
            waiting -= set(needed)
            spare -= held
