"""Plans the dots that unpack their left operand, and have so few columns that each warp can afford to read them all.

Both operands are then in registers, and `mma.sync` beats `wgmma`, which holds up the arithmetic for longer. A lane
takes *runs* of k, so that it unpacks whole words or whole units of a block: see `layout.mma.Tiling`.

A warp takes 16 rows at a time. If there are too few for all warps, they share out k as well, and the accumulator gets a
leading axis of partial sums:

    for k:                                      for k:
        acc = dot(w, x, acc)                        parts = dot(w, x, parts)            [4, 16, 8] for 4 warps
                                                acc + sum(parts)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.intmath import round_up
from phobos.ir.builder import Builder
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, elements_of, shape_of
from phobos.layout.mma import PART, Tiling, register_tiling
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.transforms.partial_sums import sum_in_parts
from phobos.transforms.swap import dequant_behind, runs_for, unpacking_of

LONG_RUN = 32


def tiling_in_runs(job: Job, dot: ops.DotOp, majors: list[int]) -> Tiling | None:
    """For a dot whose left operand is unpacked."""
    (rows, depth), cols = shape_of(dot.a), shape_of(dot.b)[COL]
    runs = runs_for(job, dot, dot.a, depth_axis=COL)
    if not runs or majors[1] != ROW:
        return None
    steps, is_decoded = unpacking_of(dot.a, dot.parent) or [], dequant_behind(dot.a)
    loads = sorted((op.result for op in steps if isinstance(op, ops.LoadOp)), key=elements_of)
    # Where each k has a line of its own in memory, lanes that are a run apart would meet on the same banks.
    if majors[0] == ROW and (is_decoded or not loads or shape_of(loads[-1])[0] >= depth):
        return None
    tiling = register_tiling(rows, cols, job.warps // runs.warps, runs.warps, runs.lane_strides)
    if is_decoded or not loads:
        return tiling
    # A run that is a whole group has one scale to load and convert, and not two.
    has_short_groups = any(elements_of(load) * LONG_RUN == rows * depth for load in loads[:-1])
    if has_short_groups and depth % (4 * LONG_RUN * runs.warps) == 0:
        tiling = replace(tiling, depth_run=LONG_RUN)
    # Nibbles that are half a word apart need only a mask to become a pair. Then the right operand's elements must be
    # paired anew, which is cheaper if they are fewer.
    has_nibbles = elements_of(loads[-1]) * dtype_of(loads[-1]).bits == 4 * rows * depth
    is_in_order = not any(isinstance(op, ops.InsertSliceOp) for op in steps)
    if has_nibbles and is_in_order and round_up(cols, 8) < rows // tiling.warp_rows:
        tiling = replace(tiling, depth_pair=4)
    return tiling


def for_runs(layout: SharedLayout, tiling: Tiling, shape: tuple[int, ...]) -> SharedLayout:
    """The right operand's layout, skewed if lanes would otherwise meet on the same banks."""
    held, choices = tiling.right_operand(*shape), [layout]
    if layout.swizzle_bytes == 128:
        if shape[COL] in (1, 2, 4):  # lanes repeat so few columns, and read no padding
            choices = [replace(layout, shape=shape, skew_lines=skew) for skew in (1, 2, 3)] + choices
        choices += [replace(layout, skew_lines=skew) for skew in (1, 2, 4)]
    return min(choices, key=lambda choice: choice.wavefronts(held))


def add_up_parts(job: Job) -> None:
    """Gives each dot whose warps share out k its partial sums."""
    for dot in find(job.kernel.func, ops.DotOp):
        if (parts := marks.TILING.of(dot).layout.extent(PART)) > 1:
            shape = parts, *shape_of(dot.result)
            if not sum_in_parts(dot, [shape], partial(_onto_parts, dot), _summed):
                message = "warps along k meet here in every iteration, since more than dots use the accumulator"
                job.remark(dot, "dot", message, "declined", "take 16 columns of the result for each warp")


def _onto_parts(dot: ops.DotOp, builder: Builder, parts: Sequence[SSAValue]) -> list[SSAValue]:
    return [builder.make(ops.DotOp, [dot.a, dot.b, *parts], [parts[0].type], **dot.attributes).result]


def _summed(builder: Builder, parts: Sequence[SSAValue]) -> SSAValue:
    return builder.reduce("sum", parts[0], PART)
