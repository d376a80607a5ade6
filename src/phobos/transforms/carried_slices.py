"""Gives each slice of a tile variable that a loop updates a variable of its own, for the length of that loop.

    for t:                               a = sums[0, :]; b = sums[1, :]
        sums[0, :] += colsum(x)          for t:
        sums[1, :] += colsum(x * x)          a += colsum(x); b += colsum(x * x)
                                         sums[0, :] = a; sums[1, :] = b

The rows are too small for threads to repeat within them, so `sums` stays in shared memory. But `a` and `b` are only
used whole. They live in registers, where the threads need not meet before the loop has ended.

It is exact if any two of the loop's accesses are the same slice or do not meet, and nothing else names the variable.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import combinations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import find, operands_if, users
from phobos.ir.tile import flags, ops
from phobos.ir.types import Shape, dtype_of, is_tile, memory_of

MOST_SLICES = 16
MOST_ELEMENTS = 32  # of all of them, for each thread

_Box = tuple[Shape, Shape]  # starts and lengths


def constant_starts(op: ops.SliceOp) -> Shape:
    """Empty unless all are constants."""
    starts = [constant_of(offset) for offset in op.offsets]
    return () if None in starts else tuple(int(start or 0) for start in starts)


def carry_slices(job: Job, alloc: ops.AllocOp) -> list[ops.AllocOp]:
    """The new variables."""
    if not all(isinstance(op, ops.LoadOp | ops.StoreOp) and not flags.ATOMIC.of(op) for op in users(alloc.result)):
        return []
    made = []
    for loop in find(job.kernel.func, scf.ForOp):  # outer ones first, which leave the inner ones no access
        boxes = defaultdict[_Box, list[ops.SliceOp]](list)
        for op in find(loop, ops.SliceOp):
            if op.memory is alloc.result:
                boxes[constant_starts(op), op.lengths].append(op)
        if not loop.is_ancestor(alloc) and not find(loop, scf.WhileOp) and _may_carry(job, alloc, boxes):
            fill = _fill_before(loop, alloc)
            made += [_carry(job, loop, alloc, box, accesses, fill) for box, accesses in boxes.items()]
    return made


def _may_carry(job: Job, alloc: ops.AllocOp, boxes: dict[_Box, list[ops.SliceOp]]) -> bool:
    def is_inside(starts: Shape, lengths: Shape) -> bool:
        sides = zip(starts, lengths, memory_of(alloc.result).shape, strict=False)
        return bool(starts) and all(0 <= start <= int(size) - length for start, length, size in sides)

    def meet(a: _Box, b: _Box) -> bool:
        return all(-theirs < other - start < own for start, own, other, theirs in zip(*a, *b, strict=True))

    elements = sum(math.prod(lengths) for _, lengths in boxes)
    if len(boxes) > MOST_SLICES or elements > MOST_ELEMENTS * job.kernel.threads:
        return False
    is_updated = all({type(op) for op in accesses} == {ops.LoadOp, ops.StoreOp} for accesses in boxes.values())
    return (
        is_updated and all(is_inside(*box) for box in boxes) and not any(meet(*two) for two in combinations(boxes, 2))
    )


def _fill_before(loop: scf.ForOp, alloc: ops.AllocOp) -> SSAValue | None:
    """The scalar that fills the variable when the loop starts. A sum is only deferred if it is seen to start at 0."""
    op = loop.prev_op
    while op and not any(alloc.result in inner.operands for inner in op.walk()):
        op = op.prev_op
    if not isinstance(op, ops.StoreOp) or op.lengths != memory_of(alloc.result).shape:
        return None
    return next((arg for arg in operands_if(op.value, "copy") if not is_tile(arg)), None)


def _carry(
    job: Job, loop: scf.ForOp, alloc: ops.AllocOp, box: _Box, accesses: list[ops.SliceOp], fill: SSAValue | None
) -> ops.AllocOp:
    before, after, (starts, lengths) = Builder.before(loop), Builder.after(loop), box
    before.location = after.location = accesses[0].location
    own, zeros = before.alloc(dtype_of(alloc.result), lengths), [before.constant(0, job.kernel.index)] * len(lengths)
    offsets = [before.constant(start, job.kernel.index) for start in starts]
    first = before.broadcast(fill, lengths) if fill else before.load(alloc.result, offsets, lengths)
    before.store(own, zeros, first)
    after.store(alloc.result, offsets, after.load(own, zeros, lengths))
    for op in accesses:
        op.operands = [own, *zeros, *op.operands[1 + len(zeros) :]]
    assert isinstance(own.owner, ops.AllocOp)
    return own.owner
