"""Removes redundant masks, barriers and prefetches, which would keep a dot's loop from being pipelined.

where(k + iota(1) < K, A[m :+ 128, k :+ 64], 0)    is the slice, which is masked already
a = A[0]; for k: use(a); a = A[k + 1]              is    for k: use(A[k])
"""

from __future__ import annotations

from functools import cache

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import defined_in, find, in_loop, is_zero, operands_if, replace, terminator, users
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, memory_of
from phobos.transforms.canonicalize import canonicalize


def remove_redundancies(job: Job) -> None:
    func = job.kernel.func
    if not find(func, ops.DotOp):
        return
    _drop_barriers(job)
    changes = [_drop_mask(job, op) for op in find(func, ops.ElementwiseOp) if op.fn.data == "select"]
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


def _drop_mask(job: Job, select: ops.ElementwiseOp) -> bool:
    condition, kept, fill = select.args
    load, bounds = (operands_if(kept, "convert") or [kept])[0].owner, Bounds(job.kernel, job.options)
    if not isinstance(load, ops.LoadOp) or not isinstance(load.memory, BlockArgument) or not is_zero(fill):
        return False

    def named(form: Affine) -> Affine:
        """With each `iota` named by its axis."""
        total = Affine(form.constant)
        for atom, scale in form.terms.items():
            if not isinstance(atom, str) and isinstance(atom.owner, ops.IotaOp):
                atom = f"iota {atom.owner.axis.value.data}"
            total += Affine.of(atom) * scale
        return total

    sizes = [Affine.of(size) for size in memory_of(load.memory).shape]
    steps = [Affine.of(f"iota {load.walker(axis)}" if n > 1 else 0) for axis, n in enumerate(load.lengths)]
    places = [bounds.form(offset) + step for offset, step in zip(load.offsets, steps, strict=True)]
    # Each of these is at least 0 wherever the slice is inside its tensor.
    gaps = places + [size - place - 1 for size, place in zip(sizes, places, strict=True)]

    def inside(value: SSAValue) -> Affine:
        """A form that equals the value there. What has the bits of a position in the tensor is that position."""
        bits = dtype_of(value).bits
        for offset, step, size, place in zip(load.offsets, steps, sizes, places, strict=True):
            is_alike = named(bounds.modular(value)) == (bounds.modular(offset) + step).wrapped(bits)
            if is_alike and bits <= dtype_of(offset).bits and bounds.range(size) in Interval.of(dtype_of(value)):
                return place
        return named(bounds.form(value))

    @cache
    def holds_inside(test: SSAValue) -> bool:
        if parts := operands_if(test, "and"):
            return all(map(holds_inside, parts))
        for fn, order, least in ("lt", 1, 1), ("le", 1, 0), ("gt", -1, 1), ("ge", -1, 0):
            if (args := operands_if(test, fn)[::order]) and dtype_of(args[0]).kind == "int":
                return _without_distance(bounds, inside(args[1]) - inside(args[0]) - least) in gaps
        return False

    if kept.type != select.result.type or not holds_inside(condition):
        return False
    job.remark(select, "access", "this mask is left out: the slice reads as 0 outside its tensor anyway")
    replace(select, kept)
    return True


def _without_distance(bounds: Bounds, gap: Affine) -> Affine:
    """A form with the same sign. Positions are compared through a `distance`, which stops beyond all `iota`s."""
    for atom, scale in gap.terms.items():
        if not isinstance(atom, str) and abs(scale) == 1 and (args := operands_if(atom, "distance")):
            return gap + (bounds.form(args[0]) - bounds.form(args[1]) - Affine.of(atom)) * scale
    return gap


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
