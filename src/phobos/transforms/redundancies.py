"""Removes redundant masks, barriers and prefetches, which would keep a dot's loop from being pipelined.

    a = A[0]; for k: use(a); a = A[k + 1]        is        for k: use(A[k])

`load_masks.py` has the masks.
"""

from __future__ import annotations

from xdsl.dialects import scf

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import defined_in, find, in_loop, replace, terminator, users
from phobos.ir.tile import flags, ops, threads
from phobos.ir.types import dtype_of
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.load_masks import fold_mask


def remove_redundancies(job: Job) -> None:
    func = job.kernel.func
    if not find(func, ops.DotOp):
        return
    _drop_barriers(job)
    changes = [fold_mask(job, op) for op in find(func, ops.ElementwiseOp) if op.fn.data == "select"]
    changes += [_drop_prefetch(job, loop, i) for loop in find(func, scf.ForOp) for i in range(len(loop.results))]
    if any(changes):
        canonicalize(job)


def _drop_barriers(job: Job) -> None:
    """The author's `barrier()` orders per-thread stores. With none of those, it only holds up a loop's dots."""
    func = job.kernel.func
    if any(map(flags.PER_THREAD.of, func.walk())):
        return
    for op in find(func, threads.BarrierOp):
        if in_loop(op) and find(op.parent_op() or func, ops.DotOp):
            job.remark(op, "barrier", "this barrier is left out: the compiler orders tile operations itself")
            replace(op)


def _drop_prefetch(job: Job, loop: scf.ForOp, index: int) -> bool:
    body, bounds = loop.body.block, Bounds(job.kernel)
    counter, now, step = body.args[0], body.args[1 + index], constant_of(loop.step)
    first, following = loop.iter_args[index].owner, terminator(body).operands[index].owner
    if not isinstance(first, ops.LoadOp) or not isinstance(following, ops.LoadOp) or not step or not users(now):
        return False
    if first.memory is not following.memory or first.axes != following.axes or not job.effects.read_only(first.memory):
        return False
    paces = [bounds.modular(offset).terms.get(counter, 0) for offset in following.offsets]
    gone = Affine.of(counter) + int(step) - bounds.modular(loop.lb)
    for start, later, pace in zip(first.offsets, following.offsets, paces, strict=True):
        if bounds.modular(later) != bounds.modular(start) + gone * pace or defined_in(loop, first.memory):
            return False
    builder = Builder(body, body.first_op)
    builder.location, distance = following.location, builder.elementwise("sub", counter, loop.lb)
    moves = [builder.elementwise("mul", distance, builder.constant(pace, dtype_of(counter))) for pace in paces]
    offsets = [builder.elementwise("add", *pair) for pair in zip(first.offsets, moves, strict=True)]
    now.replace_all_uses_with(builder.load(first.memory, offsets, first.lengths, first.axes))
    job.remark(following, "pipeline", "the compiler takes over loading this ahead")
    return True
