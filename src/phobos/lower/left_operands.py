"""Finds the computed left operands that each thread can make in the very registers from which `wgmma` takes them.

    x = load X[k]                                   mean = load Mean[m]           the same for all of k, so read once
    a = f16(transpose(x - load Mean[m]))            for k:
    acc = dot(local_alloc a, b, acc)                    x = load X[k]             from a stage, by `ldmatrix.trans`
                                                        acc = dot(f16(transpose(x - mean)), b, acc)

In shared memory the operand would take two barriers in every iteration, which hold the warpgroups in step.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.ir.editing import closure, feeds_of, in_loop, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.tile import ops
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import dtype_of, is_shared, is_tile, shape_of
from phobos.layout.registers import COL, ROW
from phobos.transforms.loops import hoist
from phobos.transforms.swap import dots_behind, streams_tiles, unpacking_of, untransposed


def is_made_in_fragments(job: Job, dot: ops.DotOp, major: int) -> bool:
    """Whether the left operand is computed from tiles that can take its layout. `major` is its contiguous axis."""
    if not isinstance(untransposed(dot.a).owner, ops.ElementwiseOp):
        return False
    is_loaded = any(isinstance(tile.owner, ops.LoadOp) for tile in closure([dot.a]))
    if not (in_loop(dot) or (is_loaded and streams_tiles(job))):
        return False
    if major == COL and isinstance(dot.a.owner, ops.ElementwiseOp):
        return True
    if in_loop(dot) and _lies_as_result(dot.a):
        return True
    # A transposed tile that has a layout already, as a dot's result has, must pass through shared memory.
    steps = unpacking_of(dot.a, dot.parent) or []
    outside = [tile for op in steps for tile in op.operands if is_tile(tile) and tile.owner not in steps]
    is_own = dot.a.has_one_use() and untransposed(dot.a).has_one_use()
    return bool(steps) and is_own and all(1 in shape_of(tile) for tile in outside)


def _lies_as_result(operand: SSAValue) -> bool:
    """Whether it is computed from the results of dots, and from each through an even number of transposes."""
    pending, seen = [(operand, False)], set[tuple[SSAValue, bool]]()
    while pending:
        tile, is_flipped = step = pending.pop()
        if step not in seen:
            seen.add(step)
            if isinstance(op := tile.owner, ops.TransposeOp):
                pending.append((op.source, not is_flipped))
            else:
                args = op.args if isinstance(op, ops.ElementwiseOp) else feeds_of(tile)
                pending += [(arg, is_flipped) for arg in args if shape_of(arg) == shape_of(tile)]
    return {is_flipped for tile, is_flipped in seen if isinstance(tile.owner, ops.DotOp)} == {False}


def hoist_invariants(job: Job, dot: ops.DotOp) -> None:
    """Of a left operand in registers: its tables, and what has one value for each row. Both take few registers."""
    if not isinstance(loop := dot.parent_op(), scf.ForOp):
        return
    for step in unpacking_of(dot.a, dot.parent) or ():
        if isinstance(step, TakeOp):
            hoist(job, loop, step.source)
    pending, seen = [(dot.a, COL)], set[SSAValue]()
    while pending:
        tile, depth_axis = pending.pop()
        if tile in seen or len(shape_of(tile)) != 2:
            continue
        seen.add(tile)
        if tile is not dot.a and shape_of(tile)[depth_axis] == 1 and hoist(job, loop, tile):
            continue
        if isinstance(op := tile.owner, ops.TransposeOp):
            pending.append((op.source, ROW + COL - depth_axis))
        elif isinstance(op, ops.ElementwiseOp):
            pending += [(arg, depth_axis) for arg in op.args]


def cure_for_trip(job: Job, alloc: LocalAllocOp) -> str:
    """What would spare an operand, which the threads write to shared memory, that trip."""
    tiles = [alloc.result, *(op.result for op in users(alloc.result) if isinstance(op, ops.TransposeOp))]
    dot = next((op for tile in tiles for op in users(tile) if isinstance(op, ops.DotOp)), None)
    elsewhere = "apply its arithmetic to the dot's result, or in a kernel before this one"
    if not dot or not isinstance(untransposed(alloc.source).owner, ops.ElementwiseOp):
        return "take it straight from a tensor, in the dot's type"
    tiling, is_result = marks.TILING.of(dot), bool(dots_behind(untransposed(alloc.source)))
    if dtype_of(dot.a).bits > 16:
        return f"use operands of 16 bits, or {elsewhere}"
    if dot.a in tiles:
        if tiling.warp_cols > 1:
            return f"warps share its rows: give the dot 16 rows for each of the {job.warps} warps, or launch fewer"
        if is_result:
            return "it is the transpose of a dot's result: swap that dot's operands, so that it gives the transpose"
        return elsewhere
    if is_result:
        return "only a left operand can stay in registers: transpose both this dot and the one that it comes from"
    if not is_shared(dot.a) or isinstance(untransposed(dot.a).owner, LocalAllocOp):
        return f"only one of a dot's operands can stay in registers: take this one from a tensor, and {elsewhere}"
    if in_loop(dot) and shape_of(dot.result)[COL] % (16 * job.warps):
        return f"give the dot 16 columns for each of the {job.warps} warps, so that it can be computed transposed"
    return f"make it the left operand, or {elsewhere}"
