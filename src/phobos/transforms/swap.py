"""Computes a dot transposed when its right operand is computed in the loop, as weights that are widened are.

    dot(a, f(b), acc)    becomes    transpose(dot(transpose(f(b)), transpose(a), transpose(acc)))

`wgmma` takes only its left operand from registers. The right one would pass through shared memory, and two
barriers, in every iteration.
"""

from __future__ import annotations

from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import backward_slice, find, in_loop, is_repeatable, replace, users
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile, shape_of


def swap_operands(job: Job) -> None:
    if not job.target.wgmma or job.warps % 4:
        return
    for dot in find(job.kernel.func, ops.DotOp):
        if _gains(job, dot) and job.schedule.swap_operands:
            builder = Builder.before(dot)
            swapped = builder.dot(builder.transpose(dot.b), builder.transpose(dot.a), builder.transpose(dot.acc))
            assert isinstance(swapped.owner, ops.DotOp)
            flags.SWAPPED.set(swapped.owner)
            job.remark(dot, "dot", "computed transposed, so that the operand that is computed stays in registers")
            replace(dot, builder.transpose(swapped))


def _gains(job: Job, dot: ops.DotOp) -> bool:
    loop, (rows, cols) = dot.parent_op(), shape_of(dot.result)
    if not loop or not in_loop(dot) or not dtype_of(dot.a).is_half or not isinstance(dot.a.owner, ops.LoadOp):
        return False
    steps = [op for op in backward_slice(loop, [dot.b]) if any(map(is_tile, op.results))]
    is_computed = any(isinstance(op, ops.ElementwiseOp) for op in steps) and all(map(is_repeatable, steps))
    shares_sum = any(isinstance(op, ops.DotOp) for op in (dot.acc.owner, *users(dot.result)))
    return is_computed and not shares_sum and cols % (16 * job.warps) == 0 and rows <= 256
