"""Plans the `f32` products of a few rows of activations and the weights of a `dequant`, spelled in either way:

    dot_t(x, dequant(..))               rowsum(dequant(..) * x)

A dot on the FMA units reads its operands from shared memory, where the weights would take seven times their bytes or
more. A multiplication would hold all of a thread's weights and activations at once. So one op decodes a few weights at
a time and multiplies them straight away, and leaves each thread's sums, which an ordinary reduction adds up.

The products are the author's own, and are fused with their sum only where that is allowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import F32
from phobos.intmath import divisors
from phobos.ir.builder import Builder
from phobos.ir.editing import after_definition, find, operands_if, users
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.gpu.quantized import SUMMED_ROWS
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.types import Shape, dtype_of, shape_of, tile_shape, value_type
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.mma import in_runs
from phobos.layout.registers import COL, ROW, Layout, Mode
from phobos.layout.shared import SharedLayout
from phobos.lower.dequant import Product, decode
from phobos.transforms.cleanup import clean_up
from phobos.transforms.partial_sums import sum_in_parts

MOST_ROWS = 8  # of activations
BATCH = -3  # the axis of the sums along which the activations' rows lie

Sums = Callable[[Builder], SSAValue]


def plan_thin_products(job: Job) -> None:
    dequants = find(job.kernel.func, DequantOp) if job.schedule.deep_quantized_stages else []
    planned = [_plan(job, op) for op in dequants]
    if any(planned):
        clean_up(job)


def _plan(job: Job, op: DequantOp) -> bool:
    layout = _weights_layout(job, op)
    if not layout or not op.result.has_one_use():
        return False
    (user,) = users(op.result)
    if user.parent is not op.parent or len(user.results) != 1 or not user.results[0].has_one_use():
        return False
    (last,) = users(user.results[0])
    if isinstance(user, ops.TransposeOp) and isinstance(last, ops.DotOp) and last.b is user.result:
        is_thin = dtype_of(last.a) == F32 and not last.wants_tensor_cores and shape_of(last.a)[ROW] <= MOST_ROWS
        if not is_thin or last.parent is not op.parent:
            return False
        _replace_dot(last, *_sums_of(job, op, layout, last.a))
    elif isinstance(last, ops.ReduceOp) and flags.CONTRACT.of(user) and last.parent is op.parent:
        rows = [arg for arg in user.operands if shape_of(arg) == (1, shape_of(op.result)[COL]) and arg is not op.result]
        if not rows or last.kind.data != "sum" or last.axis.value.data != COL:
            return False
        last.operands[0] = _sums_of(job, op, layout, rows[0])[1](Builder.before(last))
    else:
        return False
    job.remark(op, "quantized", "each thread multiplies the weights that it decodes, and sums their products")
    return True


def _weights_layout(job: Job, op: DequantOp) -> Layout | None:
    """Which weights each thread decodes.

    Neighbouring lanes take different rows, so they read the same activations, in one pass over the banks. Warps go
    along k until each thread has a few rows, for which it loads and widens the activations once.
    """
    (rows, cols), decoder = shape_of(op.result), op.decoder
    shares = [parts for parts in divisors(job.warps) if cols % parts == 0 and decoder.lane_strides(cols // parts)]
    shares = [parts for parts in shares if rows * parts % (8 * job.warps) == 0 and rows % 8 == 0]
    if not shares:
        return None
    parts = max((parts for parts in shares if rows * parts <= SUMMED_ROWS * 8 * job.warps), default=shares[0])
    warp_rows, strides = job.warps // parts, decoder.lane_strides(cols // parts)
    assert strides
    register, lane, warp = in_runs(cols, COL, strides, parts)
    own_rows = Mode(rows // (8 * warp_rows), ROW, 8 * warp_rows)
    return Layout((*register, own_rows), (Mode(8, ROW, 1), *lane), (Mode(warp_rows, ROW, 8), warp))


def _sums_of(job: Job, op: DequantOp, weights: Layout, activations: SSAValue) -> tuple[Shape, Sums]:
    """The shape of the threads' sums, and what builds them. They have a column for each thread along k."""
    (count, depth), parts = shape_of(activations), math.prod(mode.size for mode in weights.thread if mode.axis == COL)
    layout = Layout(
        (*weights.without([COL]).register, Mode(count, BATCH, 1)),
        (Mode(8, ROW, 1), Mode(4, COL, 1)),
        tuple(replace(mode, stride=4) if mode.axis == COL else mode for mode in weights.warp),
    )
    shape = tile_shape((count, shape_of(op.result)[ROW], parts))
    (narrow,) = operands_if(activations, "convert") or (activations,)
    source = narrow if shape_of(narrow) == shape_of(activations) and dtype_of(narrow).is_half else activations
    room = SharedLayout((count, depth), dtype_of(source).bytes, COL, panel=math.gcd(depth, MOST_ELEMENTS))
    shared = after_definition(source).make(LocalAllocOp, [source], [value_type(dtype_of(source), room.shape, room)])

    def build(builder: Builder) -> SSAValue:
        return decode(job, builder, op, layout, Product(shared.result, weights, shape))

    return shape, build


def _replace_dot(dot: ops.DotOp, shape: Shape, sums: Sums) -> None:
    result_shape = shape_of(dot.result)

    def add(builder: Builder, totals: Sequence[SSAValue]) -> list[SSAValue]:
        return [builder.elementwise("add", totals[0], sums(builder))]

    def finish(builder: Builder, totals: Sequence[SSAValue]) -> SSAValue:
        return builder.reshape(builder.reduce("sum", totals[0], COL), result_shape)

    sum_in_parts(dot, [shape], add, finish)
