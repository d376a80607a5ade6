"""Starts reads before a wait that they do not depend on, so that memory is busy while the CTA is not.

    wait                                     w = load W[n]
    x = load X                               if has_iteration 0: async_copy V[0]
    w = load W[n]                becomes     wait
    if has_iteration 0:                      x = load X
        async_copy U[0]                      if has_iteration 0: async_copy U[0]
        async_copy V[0]                      async_commit
    async_commit

The pipeliner has already put the first loads of each loop before it, under such a branch. A read moves with the ops
that say where it reads, and with no others: arithmetic on its tile would wait for it.

It is exact if the wait orders no write of the tensor. A read stays behind a write that may alias it, behind an acquire,
and behind an `assert`, which may guard its position. A copy also stays behind other uses of the bytes that it fills.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from phobos.analysis.effects import is_acquire
from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.analysis.resources import LOOP_REGISTERS, registers
from phobos.ir.builder import Builder
from phobos.ir.editing import clone_ops, is_pure, is_zero, move_before, replace, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.layout_rules import in_registers
from phobos.ir.gpu.pipelines import AsyncCommitOp, AsyncCopyOp, AsyncWaitOp, StageTileOp, pipeline_of
from phobos.ir.gpu.tensor_memory import MmaIssueOp
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import bytes_of, dtype_of, is_shared, is_tile, layout_of
from phobos.ir.walking import accesses_in, enclosing, ops_after, post_order, root_of

FEW_REGISTERS = 16  # for a tile that several threads hold, and that so brings few bytes for its registers

_Load = ops.LoadOp | ops.GetOp | threads.GetRunOp
# No read moves above these, which have no registers to spare.
_CROWDING = gpu.MmaOp | MmaIssueOp | ops.DotOp | ScaledDotOp


def position_steps(
    values: Iterable[SSAValue], after: Operation, tensors: Collection[SSAValue]
) -> list[Operation] | None:
    """The ops after `after` that compute the values, in order, or None if they cannot all run before it.

    They may read `tensors`. Arguments of blocks are the caller's to check.
    """
    later = set(ops_after(after))

    def owners(operands: Iterable[SSAValue]) -> list[Operation]:
        found = [value.owner for value in operands if isinstance(value.owner, Operation)]
        return [op for op in found if not later.isdisjoint((op, *enclosing(op)))]

    def may_run_early(op: Operation) -> bool:
        if isinstance(op, _Load):
            return root_of(op.operands[0]) in tensors
        return isinstance(op, ops.ViewOp) or _is_in_registers(op)

    steps = post_order(owners(values), lambda op: owners(op.operands))
    return steps if all(map(may_run_early, steps)) else None


def _is_in_registers(op: Operation) -> bool:
    return is_pure(op) and not marks.BUFFER.get(op) and not any(map(is_shared, op.operands))


def hoist_reads(
    job: Job, wait: Operation, tensors: Collection[SSAValue], is_repeated: bool, most_registers: int | None = None
) -> list[Operation]:
    """Moves the reads of these tensors that follow `wait` in its block to just before it, and returns them.

    `is_repeated` says that the block may run more than once. With `most_registers`, only a few small loads move.
    """
    later = list(itertools.takewhile(lambda op: not any(map(_stops_reads, op.walk())), ops_after(wait)))
    # In a loop, the writes that follow a read also come before it.
    reads, unchanged = list[Operation](), unwritten(job, tensors, job.kernel.func) if is_repeated else list(tensors)
    for outer in later:
        unchanged = unwritten(job, unchanged, outer)
        found = [op for op in _candidates(outer) if root_of(op.operands[0]) in unchanged]
        if most_registers:
            found = [op for op in found if isinstance(op, _Load) and _held(op) <= most_registers]
        reads += [op for op in found if position_steps(_needs(op, wait), wait, unchanged) is not None]
    may_be_in_use = is_repeated or _follows_shared_memory(job, wait)
    copies = [op for op in reads if isinstance(op, AsyncCopyOp) and _has_free_stage(op, later, may_be_in_use)]
    chosen = {*copies, *_fitting_loads(job, [op for op in reads if isinstance(op, _Load)], later, most_registers)}

    moved: list[Operation] = []
    keeps_groups = True  # no copy has stayed behind so far, so the commits can move too
    for outer in later:
        if isinstance(outer, AsyncCommitOp) and keeps_groups and moved:
            move_before(outer, wait)
            continue
        if isinstance(outer, scf.IfOp):
            moved += _hoist_from_branch(outer, [op for op in _candidates(outer) if op in chosen], wait, tensors)
        elif outer in chosen:
            for step in [*(position_steps(outer.operands, wait, tensors) or ()), outer]:
                move_before(step, wait)
            moved.append(outer)
            continue
        keeps_groups &= not any(isinstance(op, AsyncCopyOp | AsyncCommitOp | AsyncWaitOp) for op in outer.walk())
    for read in moved:
        if isinstance(read, marks.READ_ONLY.on):  # ptxas 13.0 moves an `ld.nc` down to its first use, past any wait
            marks.READ_ONLY.set(read, False)
    return moved


def unwritten(job: Job, tensors: Iterable[SSAValue], op: Operation) -> list[SSAValue]:
    """Those of the tensors that nothing in the op may write."""
    written, effects = {access.root for access in accesses_in(op) if access.writes}, job.effects
    return [tensor for tensor in tensors if not any(effects.may_alias(tensor, other) for other in written)]


def _stops_reads(op: Operation) -> bool:
    return isinstance(op, _CROWDING | threads.AssertOp | threads.GridBarrierOp | threads.GridArriveOp) or is_acquire(op)


def _candidates(op: Operation) -> list[Operation]:
    """The op if it is a read, or the reads that stand directly in its first side if it is a branch."""
    is_branch = isinstance(op, scf.IfOp) and not flags.VARYING.of(op)
    inside = op.regions[0].block.ops if is_branch else [op]
    return [read for read in inside if isinstance(read, _Load | AsyncCopyOp)]


def _needs(read: Operation, wait: Operation) -> list[SSAValue]:
    branch = read.parent_op()
    return [*read.operands, *(branch.operands if branch and read.parent is not wait.parent else ())]


def _crossed(read: Operation, later: Sequence[Operation]) -> list[Operation]:
    """All that the read would overtake."""
    return list(itertools.takewhile(lambda op: op is not read, (inner for outer in later for inner in outer.walk())))


def _has_free_stage(copy: AsyncCopyOp, later: Sequence[Operation], may_be_in_use: bool) -> bool:
    """Whether the bytes that the copy fills are free at the wait, and unused by all that it would overtake.

    If they may still be in use at the wait, then any barrier after it may be the one that frees them.
    """
    tile = copy.destination.owner
    assert isinstance(tile, StageTileOp)
    pipeline = pipeline_of(tile)
    start, end = pipeline.spec.offset_bytes, pipeline.spec.offset_bytes + pipeline.spec.bytes
    for op in _crossed(copy, later):
        buffer = marks.BUFFER.get(op)
        other = pipeline_of(op).spec if isinstance(op, StageTileOp) and pipeline_of(op) is not pipeline else buffer
        if other and other.offset_bytes < end and start < other.offset_bytes + other.bytes:
            return False
        meets = buffer or isinstance(op, gpu.BarrierOp | threads.BarrierOp) or flags.BARRIER.of(op)
        if meets and may_be_in_use:
            return False
    return True


def _follows_shared_memory(job: Job, wait: Operation) -> bool:
    """Whether any op before the wait has a buffer, or reads a stage."""
    earlier = itertools.takewhile(lambda op: op is not wait, job.kernel.func.walk())
    return any(marks.BUFFER.get(op) or isinstance(op, AsyncWaitOp) for op in earlier)


def _held(op: Operation) -> int:
    """The registers that the op's results take."""
    scalars = sum(not is_tile(value) for value in op.results)
    return scalars + sum(registers_of(value) for value in op.results if in_registers(value))


def _fitting_loads(
    job: Job, loads: Sequence[Operation], later: Sequence[Operation], most_registers: int | None
) -> list[Operation]:
    """The loads that registers can hold, largest first. Each must fit beside the largest result that it overtakes."""

    def size_bytes(load: Operation) -> int:
        return sum(bytes_of(value) for value in load.results)

    chosen, spare = list[Operation](), registers(job).consumer - LOOP_REGISTERS
    for load in sorted(loads, key=size_bytes, reverse=True):
        tile = load.results[0]
        is_replicated = is_tile(tile) and any(mode.axis is None and mode.size > 1 for mode in layout_of(tile).thread)
        if is_replicated and _held(load) > FEW_REGISTERS:
            continue
        overtaken = [op for op in _crossed(load, later) if op not in chosen and op is not load.parent_op()]
        beside = max((_held(op) for op in overtaken if not isinstance(op, ops.ElementwiseOp)), default=0)
        is_within_limit = not most_registers or sum(_held(op) for op in [*chosen, load]) <= most_registers
        if is_within_limit and _held(load) + beside <= spare:
            chosen.append(load)
            spare -= _held(load)
    return chosen


def _hoist_from_branch(
    branch: scf.IfOp, reads: Sequence[Operation], wait: Operation, tensors: Collection[SSAValue]
) -> list[Operation]:
    """Moves the reads before the wait, under a new branch on the same condition, whose other side gives zeros."""
    if not reads:
        return []
    steps = position_steps([branch.cond, *(value for read in reads for value in read.operands)], wait, tensors) or []
    for step in steps:
        if step.parent is wait.parent:
            move_before(step, wait)
    builder, mapping = Builder.before(wait), dict[SSAValue, SSAValue]()
    builder.location = branch.location
    values = [value for read in reads for value in read.results]
    early = builder.branch(branch.cond, [value.type for value in values])
    inside = [op for op in branch.true_region.block.ops if op in steps or op in reads]
    with builder.inside(early.true_region.block):
        clone_ops(builder, inside, mapping)
        moved = [clone for clone, op in zip(early.true_region.block.ops, inside, strict=True) if op in reads]
        builder.finish(*(mapping[value] for value in values))
    with builder.inside(early.false_region.block):
        builder.finish(*(_zero_like(builder, value) for value in values))
    hoisted = dict(zip(values, early.results, strict=True))
    if branch.results:  # a prologue gives nothing but its loads, or zeros
        sides = (terminator(region.block).operands for region in branch.regions)
        for result, first, other in zip(branch.results, *sides, strict=True):
            if first in hoisted and is_zero(other):
                result.replace_all_uses_with(hoisted[first])
    for read in reads:
        replace(read, *(hoisted[value] for value in read.results))
    return moved


def _zero_like(builder: Builder, value: SSAValue) -> SSAValue:
    zero = builder.constant(0, dtype_of(value))
    return (
        builder.make(ops.ElementwiseOp, [zero], [value.type], fn=StringAttr("copy")).result if is_tile(value) else zero
    )
