"""Makes one loop of a nest that only reduces, so that prefetching runs on where the inner loop would have ended.

    for tap in range(3):                      for i in range(3 * cdiv(C, 32)):
        for c in range(0, C, 32):    to           tap, c = i % 3, i / 3 * 32
            acc += dot(..)                        acc += dot(..)

A convolution's inner loop is often two or three iterations long, and the threads wait for its first load every time.
A producer runs ahead through any nest, so this is only for a dot with an operand that passes through registers.

The outer loop must have a constant length, and becomes the faster digit, which keeps the divisor constant. That
changes the order of the iterations, so the nest must be a reduction: see `analysis/reductions.py`.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.reductions import combiner_of, only_reads
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops, constant_range, find, is_pure, replace
from phobos.ir.tile import flags, ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, memory_of
from phobos.transforms.cleanup import clean_up
from phobos.transforms.loops import hoist
from phobos.transforms.prepasses import times

MOST_OUTER_ITERATIONS = 64


def flatten_nests(job: Job) -> None:
    if not job.schedule.flatten_nests or job.kernel.pipeline == "off":
        return
    flattened = [_flatten(job, loop) for loop in reversed(find(job.kernel.func, scf.ForOp))]  # inner loops first
    if any(flattened):
        clean_up(job)


def _flatten(job: Job, outer: scf.ForOp) -> bool:
    counters, inner = constant_range(outer), _only_work_of(outer)
    if inner is None or not 1 < len(counters) <= MOST_OUTER_ITERATIONS or not _gains(inner):
        return False
    if not all(map(only_reads, outer.walk())) or not all(combiner_of(outer, at) for at in range(len(outer.results))):
        return False
    if not hoist(job, outer, inner.ub) or not (flat := _merge(job, outer, inner, fast=outer)):
        return False
    flags.FLATTENED.set(flat)
    job.remark(flat, "pipeline", "this loop and the next are one, so that loads run ahead across both")
    return True


def merge_with_outer_loop(job: Job, inner: scf.ForOp) -> None:
    """For a loop of constant length that is all the work of the one around it. The iterations keep their order."""
    outer = inner.parent_op()
    if isinstance(outer, scf.ForOp) and _only_work_of(outer) is inner and flags.UNROLL.get(outer) is None:
        _merge(job, outer, inner, fast=inner)


def _merge(job: Job, outer: scf.ForOp, inner: scf.ForOp, fast: scf.ForOp) -> scf.ForOp | None:
    """One loop in place of both, unless its counter might wrap. `fast` is the one that has a constant length."""
    slow, counters = inner if fast is outer else outer, constant_range(fast)
    low, step, dtype = constant_of(slow.lb), constant_of(slow.step), dtype_of(slow.lb)
    if not isinstance(low, int) or not isinstance(step, int) or low < 0 or step <= 0:
        return None
    highest = max(Bounds(job.kernel, job.options).range(slow.ub).high, low) + step
    if max(highest, highest // step * len(counters)) > Interval.of(dtype).high or dtype != dtype_of(fast.lb):
        return None

    builder = Builder.before(outer)

    def apply(fn: str, value: SSAValue, number: int) -> SSAValue:
        return builder.elementwise(fn, value, builder.constant(number, dtype))

    iterations = apply("div", apply("add", apply("max", slow.ub, low), step - 1 - low), step)
    end = times(builder, iterations, len(counters))
    flat = builder.loop(builder.constant(0, dtype), end, builder.constant(1, dtype), outer.iter_args)
    with builder.inside(flat.body.block):
        number, *carried = flat.body.block.args
        digit = apply("add", apply("mul", apply("rem", number, len(counters)), counters.step), counters.start)
        rest = apply("add", apply("mul", apply("div", number, len(counters)), step), low)
        mapping: dict[SSAValue, SSAValue] = dict(zip(inner.body.block.args[1:], carried, strict=True))
        mapping |= {fast.body.block.args[0]: digit, slow.body.block.args[0]: rest}
        clone_ops(builder, [*filter(is_pure, outer.body.block.ops), *inner.body.block.ops], mapping)
    replace(outer, *flat.results)
    return flat


def _only_work_of(outer: scf.ForOp) -> scf.ForOp | None:
    """The inner loop, if the outer does nothing else but arithmetic on scalars."""
    *body, end = outer.body.block.ops
    work = [op for op in body if not is_pure(op) or any(map(is_tile, op.results))]
    if len(work) != 1 or not isinstance(inner := work[0], scf.ForOp):
        return None
    passes_on = list(inner.iter_args) == list(outer.body.block.args[1:]) and list(end.operands) == list(inner.results)
    return inner if passes_on and flags.UNROLL.get(inner) is None else None


def _gains(loop: scf.ForOp) -> bool:
    """Whether an operand of a dot is computed from what the loop loads."""
    dots = [op for op in loop.body.block.ops if isinstance(op, ops.DotOp)]
    computed = [operand for dot in dots for operand in (dot.a, dot.b) if isinstance(operand.owner, ops.ElementwiseOp)]
    steps = backward_slice(loop, computed)
    return any(isinstance(op, ops.LoadOp) and memory_of(op.memory).space == "global" for op in steps)
