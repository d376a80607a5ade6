"""Computes a dot transposed when its right operand is computed in the loop, as weights that are widened are.

    dot(a, f(b), acc)    becomes    transpose(dot(transpose(f(b)), transpose(a), transpose(acc)))

An MMA takes only its left operand from registers. The right one would pass through shared memory, and two barriers, in
every iteration. `wgmma` always gains. `mma.sync` does if there are few rows, since each warp then reads all of `a`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import Block, Operation, OpResult, SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import F32
from phobos.intmath import cdiv
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, definer_of, feeds_of, find, in_loop, is_repeatable, is_zero, replace, users
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import dtype_of, is_tile, shape_of
from phobos.layout.mma import DEPTH_RUN
from phobos.layout.registers import COL, ROW
from phobos.limits import MAX_THREAD_ELEMENTS

MOST_ROWS = {"wgmma": 256, "mma": 32}
MOST_ROWS_IN_RUNS = 16
MOST_ROWS_BESIDE_BLOCKS = 32  # more, since `dequant` has no other way to stay in registers


class Runs(NamedTuple):
    """How a dot with both operands in registers shares out k. `lower/runs.py` plans those."""

    warps: int
    lane_strides: tuple[int, int]


def unpacking_of(operand: SSAValue, block: Block | None) -> list[Operation] | None:
    """The ops of the block that compute a tile, loads included. None unless a layout passes through them all.

    Each thread can then compute its own registers from what it loads, and exchanges nothing with others.
    A `dequant` counts as a load, since each thread reads its bytes from shared memory.
    """
    moves = ops.TransposeOp | ops.ReshapeOp | ops.ExtractSliceOp | ops.InsertSliceOp
    reads = ops.GatherOp | TakeOp | DequantOp

    def sources(tile: SSAValue) -> list[SSAValue]:
        is_inside = isinstance(tile, OpResult) and tile.op.parent is block and not isinstance(tile.op, DequantOp)
        return list(filter(is_tile, definer_of(tile).operands)) if is_inside else []

    steps = [tile.op for tile in closure([operand], sources) if isinstance(tile, OpResult) and tile.op.parent is block]
    return steps if all(is_repeatable(op) or isinstance(op, reads | moves) for op in steps) else None


def streams_tiles(job: Job) -> bool:
    """Whether the kernel's only loop around dots is the one that a persistent CTA makes over its tiles."""
    is_persistent = job.target.wgmma and job.target.persistent_grid and job.schedule.stream_loop_loads
    return is_persistent and not any(map(in_loop, find(job.kernel.func, ops.DotOp)))


def untransposed(tile: SSAValue) -> SSAValue:
    return tile.owner.source if isinstance(tile.owner, ops.TransposeOp) else tile


def dequant_behind(operand: SSAValue, depth_axis: int = COL) -> DequantOp | None:
    """If the operand is computed element by element from the weights of one, whose rows run along `depth_axis`."""
    pending, seen = [(operand, depth_axis)], set[SSAValue]()
    while pending:
        value, axis = pending.pop()
        if value not in seen and len(shape_of(value)) == 2:
            seen.add(value)
            if isinstance(op := value.owner, DequantOp) and axis == COL:
                return op
            if isinstance(op, ops.TransposeOp):
                pending.append((op.source, ROW + COL - axis))
            elif isinstance(op, ops.ElementwiseOp):
                pending += [(arg, axis) for arg in op.args if shape_of(arg) == shape_of(value)]
    return None


def runs_for(job: Job, dot: ops.DotOp, weights: SSAValue, depth_axis: int) -> Runs | None:
    """If the sizes let each lane unpack runs of this operand, and each warp read all of the other."""
    shape, dequant = shape_of(weights), dequant_behind(weights, depth_axis)
    count, depth, others = shape[ROW + COL - depth_axis], shape[depth_axis], shape_of(dot.result)[depth_axis]
    if not job.schedule.permute_depth or others > (MOST_ROWS_BESIDE_BLOCKS if dequant else MOST_ROWS_IN_RUNS):
        return None
    # A warp with 8 rows pads each MMA to 16. That is cheap beside decoding, whose units cannot be cut along k.
    choices = [math.gcd(count // 16, job.warps)] if count % 16 == 0 else []
    if dequant and count % 8 == 0 and job.warps % (count // 8) == 0 and dtype_of(dot.acc) == F32:
        choices.append(count // 8)
    for warps in (job.warps // warp_rows for warp_rows in choices):
        is_held = depth // warps // 4 * cdiv(others, 8) <= MAX_THREAD_ELEMENTS  # the other operand, in a thread
        if is_held and depth % (4 * DEPTH_RUN * warps) == 0 and (warps == 1 or dtype_of(dot.acc) == F32):
            strides = dequant.decoder.lane_strides(depth // warps) if dequant else (DEPTH_RUN, 2 * DEPTH_RUN)
            if strides:
                return Runs(warps, strides)
    return None


def swap_operands(job: Job) -> None:
    chosen = [dot for dot in find(job.kernel.func, ops.DotOp) if job.schedule.swap_operands and _gains(job, dot)]
    while lonely := [dot for dot in chosen if any(one not in chosen for one in (*_sharing(dot), *dots_behind(dot.b)))]:
        chosen = [dot for dot in chosen if dot not in lonely]
    for dot in chosen:
        builder = Builder.before(dot)
        swapped = builder.dot(builder.transpose(dot.b), builder.transpose(dot.a), builder.transpose(dot.acc))
        assert isinstance(swapped.owner, ops.DotOp)
        flags.SWAPPED.set(swapped.owner)
        job.remark(dot, "dot", "computed transposed, so that the operand that is computed stays in registers")
        replace(dot, builder.transpose(swapped))


def _sharing(dot: ops.DotOp) -> list[ops.DotOp]:
    """The dots of its block whose results meet its own, element by element. They must agree on a layout."""

    def tied_by(op: object) -> list[SSAValue]:
        if not isinstance(op, ops.DotOp | ops.ElementwiseOp) or op.parent is not dot.parent:
            return []
        tiles = [op.result, *([op.acc] if isinstance(op, ops.DotOp) else op.args)]
        return [tile for tile in tiles if shape_of(tile) == shape_of(dot.result) and not is_zero(tile)]

    def neighbours(tile: SSAValue) -> list[SSAValue]:
        return [other for tiles in map(tied_by, (tile.owner, *users(tile))) if tile in tiles for other in tiles]

    met = [tile.owner for tile in closure([dot.result], neighbours)]
    return [op for op in met if isinstance(op, ops.DotOp) and op.parent is dot.parent]


def dots_behind(tile: SSAValue) -> list[ops.DotOp]:
    """Those from whose results it is computed, element by element. It has their layout."""

    def sources(value: SSAValue) -> list[SSAValue]:
        args = value.owner.args if isinstance(value.owner, ops.ElementwiseOp) else feeds_of(value)
        return [arg for arg in args if shape_of(arg) == shape_of(tile)]

    return [value.owner for value in closure([tile], sources) if isinstance(value.owner, ops.DotOp)]


def _gains(job: Job, dot: ops.DotOp) -> bool:
    rows, cols = shape_of(dot.result)
    if not (in_loop(dot) or streams_tiles(job) or dequant_behind(dot.b, ROW)) or not dtype_of(dot.a).is_half:
        return False
    is_plain = isinstance(untransposed(dot.a).owner, ops.LoadOp)
    if not is_plain and (rows > MOST_ROWS["mma"] or rows >= 16 * job.warps):
        return False  # then the left operand can stay in registers, or is as costly to share as the right
    steps = unpacking_of(dot.b, dot.parent) or ()
    is_computed = any(isinstance(op, ops.ElementwiseOp) for op in steps)
    is_computed |= job.target.wgmma and job.warps % 4 == 0 and bool(dots_behind(dot.b))  # if those are swapped too
    if any(isinstance(op, DequantOp) for op in steps):
        return bool(dequant_behind(dot.b, ROW) and runs_for(job, dot, dot.b, ROW))
    if any(isinstance(op, ops.ReshapeOp) for op in steps) and runs_for(job, dot, dot.b, ROW):
        return is_computed
    most_rows = MOST_ROWS["wgmma" if (job.target.wgmma or job.target.tcgen05) and job.warps % 4 == 0 else "mma"]
    return is_computed and cols % (16 * job.warps) == 0 and rows <= most_rows
