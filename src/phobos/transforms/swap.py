"""Computes a dot transposed when its right operand is computed in the loop, as weights that are widened are.

    dot(a, f(b), acc)    becomes    transpose(dot(transpose(f(b)), transpose(a), transpose(acc)))

An MMA takes only its left operand from registers. The right one would pass through shared memory, and two barriers, in
every iteration. `wgmma` always gains. `mma.sync` does if there are few rows, since each warp then reads all of `a`.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation, OpResult, SSAValue

from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, definer_of, find, in_loop, is_repeatable, replace, users
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile, shape_of

MOST_ROWS = {"wgmma": 256, "mma": 32}


def unpacking_of(operand: SSAValue, block: Block | None) -> list[Operation] | None:
    """The ops of the block that compute a tile, loads included. None unless a layout passes through them all.

    Each thread can then compute its own registers from what it loads, and exchanges nothing with others.
    """
    moves = ops.TransposeOp | ops.ReshapeOp | ops.ExtractSliceOp | ops.InsertSliceOp

    def sources(tile: SSAValue) -> list[SSAValue]:
        is_inside = isinstance(tile, OpResult) and tile.op.parent is block
        return list(filter(is_tile, definer_of(tile).operands)) if is_inside else []

    steps = [tile.op for tile in closure([operand], sources) if isinstance(tile, OpResult) and tile.op.parent is block]
    return steps if all(is_repeatable(op) or isinstance(op, ops.GatherOp | moves) for op in steps) else None


def swap_operands(job: Job) -> None:
    dots = find(job.kernel.func, ops.DotOp)
    chosen = [dot for dot in dots if job.schedule.swap_operands and all(_gains(job, one) for one in _sharing(dot))]
    for dot in chosen:
        builder = Builder.before(dot)
        swapped = builder.dot(builder.transpose(dot.b), builder.transpose(dot.a), builder.transpose(dot.acc))
        assert isinstance(swapped.owner, ops.DotOp)
        flags.SWAPPED.set(swapped.owner)
        job.remark(dot, "dot", "computed transposed, so that the operand that is computed stays in registers")
        replace(dot, builder.transpose(swapped))


def _sharing(dot: ops.DotOp) -> list[ops.DotOp]:
    """The chain of dots that add to one accumulator. They must agree on its layout."""

    def neighbours(result: SSAValue) -> list[SSAValue]:
        assert isinstance(result.owner, ops.DotOp)
        return [op.result for op in (result.owner.acc.owner, *users(result)) if isinstance(op, ops.DotOp)]

    return [result.owner for result in closure([dot.result], neighbours) if isinstance(result.owner, ops.DotOp)]


def _gains(job: Job, dot: ops.DotOp) -> bool:
    rows, cols = shape_of(dot.result)
    if not in_loop(dot) or not dtype_of(dot.a).is_half:
        return False
    if not isinstance(dot.a.owner, ops.LoadOp) and (rows > MOST_ROWS["mma"] or rows >= 16 * job.warps):
        return False  # then the left operand can stay in registers, or is as costly to share as the right
    is_computed = any(isinstance(op, ops.ElementwiseOp) for op in unpacking_of(dot.b, dot.parent) or ())
    most_rows = MOST_ROWS["wgmma" if job.target.wgmma and job.warps % 4 == 0 else "mma"]
    return is_computed and cols % (16 * job.warps) == 0 and rows <= most_rows
