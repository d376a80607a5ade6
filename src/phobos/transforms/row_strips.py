"""Shares a tile's work among CTAs, each of which takes a strip of its rows.

    C[m :+ 128, n :+ 64] = relu(W[0 :+ 128, :] + Bias[n :+ 64])
    C[m + 8 * strip :+ 8, n :+ 64] = relu(W[8 * strip :+ 8, :] + Bias[n :+ 64])

It is exact if no row of a result depends on another row, and no strip touches what another writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from xdsl.dialects import arith, scf
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.effects import Effects
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import replace
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, shape_of, value_type
from phobos.ir.walking import access_of, blocks_of
from phobos.layout.registers import COL, ROW

THREAD_ELEMENTS = 4  # in a strip: one vector of sums

_SCALAR_WORK = arith.ConstantOp | ops.ExtentOp | ops.GetOp | ops.WindowOp | ops.WithinOp
_CONTROL = scf.IfOp | scf.ForOp | scf.YieldOp | ReturnOp


def count_strips(steps: Sequence[Operation], tiles: Sequence[SSAValue], effects: Effects, threads: int) -> int:
    """Into how many strips these ops can be cut, with the `tiles` that they start from. It is 1 if they cannot."""
    shapes = {shape_of(value) for value in (*tiles, *(value for op in steps for value in op.results)) if is_tile(value)}
    rows, cols = max(shape[ROW] for shape in shapes), max(shape[COL] for shape in shapes)
    if any(len(shape) > 2 or shape[ROW] not in (1, rows) for shape in shapes):
        return 1
    if not all(_works_by_rows(op, rows) for op in steps) or _strips_may_meet(steps, effects):
        return 1
    heights = [height for height in range(1, rows) if rows % height == 0 and height * cols >= THREAD_ELEMENTS * threads]
    return rows // min(heights, default=rows)


def _works_by_rows(op: Operation, rows: int) -> bool:
    if isinstance(op, ops.StoreOp):
        return shape_of(op.value)[ROW] == rows  # or every strip would store it
    if isinstance(op, ops.ReduceOp):
        return op.axis.value.data == COL
    if isinstance(op, ops.ContextOp):
        return op.field.data.startswith("block")
    return isinstance(op, ops.ElementwiseOp | ops.IotaOp | ops.LoadOp | ops.GatherOp | _SCALAR_WORK | _CONTROL)


def _strips_may_meet(steps: Sequence[Operation], effects: Effects) -> bool:
    accesses = list(filter(None, map(access_of, steps)))
    for access in accesses:
        is_repeated = any(isinstance(op, scf.ForOp) and op.is_ancestor(access.op) for op in steps)
        if access.writes and (is_repeated or effects.overlap(access.root, access.root)):
            return True
    pairs = [(a, b) for a, b in combinations(accesses, 2) if a.writes or b.writes]
    return any(effects.may_alias(a.root, b.root) and not _are_one_slice(a.op, b.op) for a, b in pairs)


def _are_one_slice(a: Operation, b: Operation) -> bool:
    if not isinstance(a, ops.SliceOp) or not isinstance(b, ops.SliceOp):
        return False
    return (a.memory, *a.offsets, a.axes, a.lengths) == (b.memory, *b.offsets, b.axes, b.lengths)


def cut_into_strips(steps: Sequence[Operation], strip: SSAValue, strips: int) -> None:
    """Has the ops work on the strip with this number. `count_strips` has allowed it."""
    values = [value for op in steps for value in (*op.results, *(arg for block in blocks_of(op) for arg in block.args))]
    tall = [value for value in values if is_tile(value) and shape_of(value)[ROW] > 1]
    height = shape_of(tall[0])[ROW] // strips

    def first_row(builder: Builder) -> SSAValue:
        return builder.elementwise("mul", strip, builder.constant(height, dtype_of(strip)))

    for op in steps:
        if isinstance(op, ops.SliceOp) and shape_of(op.tile)[ROW] > 1:
            builder, axis = Builder.before(op), op.axes[ROW]
            op.operands[1 + axis] = builder.elementwise("add", op.offsets[axis], first_row(builder))
    for value in tall:
        if isinstance(iota := value.owner, ops.IotaOp) and iota.axis.value.data == ROW:
            builder = Builder.before(iota)
            rows = builder.elementwise("add", builder.iota(ROW, height), builder.convert(first_row(builder), I32))
            replace(iota, builder.broadcast(rows, (height, shape_of(value)[COL])))
            continue
        Rewriter.replace_value_with_new_type(value, value_type(dtype_of(value), (height, shape_of(value)[COL])))
