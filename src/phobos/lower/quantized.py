"""Plans the scaled int8 dots, and has `thin_products` plan those of `dequant` on the FMA units.

A dot with few rows of activations is *streamed*: lanes lie along k, and multiply what they
load by `dp4a`. Any other is *staged*: step by step, the CTA copies or decodes each weight once into
shared memory, and tensor cores multiply from there. Both may split k, and an ordinary sum adds the parts.

Ensures: each of these ops has the `layout` of its result.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.access import class_of
from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers, shared_bytes_for_staging
from phobos.dtypes import F32, I8
from phobos.intmath import cdiv, divisors
from phobos.ir import editing
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.gpu.quantized import LineAccess, QuantizedStage, Side, Streaming
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import ACTIVATIONS, LinesOp, ScaledDotOp
from phobos.ir.types import dtype_of, memory_of, shape_of, value_type
from phobos.layout.mma import PART, fragments
from phobos.layout.registers import COL, ROW, Layout, Mode
from phobos.lower.thin_products import plan_thin_products
from phobos.quant.decoder import RUN, Decoder
from phobos.target import VECTOR_BYTES

MOST_STREAMED_ROWS = 4
STREAMED_COLS = 4  # rows of weights that a thread loads at once, and multiplies by the same activations
STREAMING_REGISTERS = 30  # for the loop's addresses and masks, and for decoding
STAGING_REGISTERS = 48  # for those, and for the MMAs' operands and factors
MOST_HELD_WORDS = 28  # that a thread loads a step ahead
MOST_RUNS = 16  # in a step
SM_THREADS = 512  # enough to hide one CTA's barriers behind another's work, and it leaves each 128 registers


def plan_quantized(job: Job) -> None:
    plan_thin_products(job)
    for lines in find(job.kernel.func, LinesOp):
        _assume_dense_rows(job, lines)
    bounds = Bounds(job.kernel, job.options)
    for lines in find(job.kernel.func, LinesOp):
        _plan_lines(job, bounds, lines)
    for dot in find(job.kernel.func, ScaledDotOp):
        _plan_scaled_dot(job, dot)


def _assume_dense_rows(job: Job, op: LinesOp) -> None:
    """Ahead of time rows are dense, so the stride of rows of whole blocks is a multiple of a block."""
    facts, width = class_of(job, op.memory), Affine.of(memory_of(op.memory).shape[-1])
    is_whole = isinstance(op.memory, BlockArgument) and (op.grouped or Bounds(job.kernel).form(op.length) == width)
    if job.options.ahead_of_time and is_whole and dtype_of(op.memory) == I8 and facts.unit_axis == op.axes[1]:
        assert isinstance(op.memory, BlockArgument)
        stride = max(facts.stride_multiple, math.gcd(op.block.value.data, VECTOR_BYTES))
        tensors = {job.kernel.parameters[op.memory.index].name: replace(facts, stride_multiple=stride)}
        job.options = replace(job.options, tensors={**job.options.tensors, **tensors})


def _plan_lines(job: Job, bounds: Bounds, op: LinesOp) -> None:
    """Decides which edges need masks, and how many bytes one load may take."""
    facts, kind, along = class_of(job, op.memory), memory_of(op.memory), op.axes[1]
    lengths = {op.axes[0]: Affine(op.count), along: bounds.form(op.length)}
    edges, unsigned = [], []
    for axis, offset in enumerate(op.offsets):  # a buffer may hold a workspace, whose slices are masked too
        start = bounds.form(offset)
        room = Affine.of(kind.shape[axis]) - start - lengths.get(axis, 1)
        sides = [side for side, gap in enumerate((start, room)) if not bounds.never_negative(gap)]
        if 0 in sides and axis != along and bounds.divisor(offset) >= (op.count if axis == op.axes[0] else 1):
            sides = [1]  # as in `may_straddle_zero`
            unsigned.append(axis)
        edges += [(axis, side) for side in sides]
    width = math.gcd(facts.address_multiple, facts.stride_multiple, bounds.divisor(op.offsets[along]))
    if (along, 1) in edges and not op.grouped:  # grouped rows end with a whole block
        width = math.gcd(width, bounds.divisor(Affine.of(kind.shape[along])))
    width = width if facts.unit_axis == along else 1
    marks.LINE_ACCESS.set(op, LineAccess(tuple(edges), width, tuple(unsigned)))
    if kind.dtype == I8 and width < (best := math.gcd(op.block.value.data, VECTOR_BYTES)):
        unit = "bytes" if width > 1 else "byte"
        message = f"quants are loaded {width} {unit} at a time, and not {best}"
        cure = f"start contiguous rows, and slices of them, at multiples of {best} bytes"
        job.remark(op, "quantized", message, "warning" if width < 4 else "declined", cure)


def _plan_scaled_dot(job: Job, op: ScaledDotOp) -> None:
    rows, cols = shape_of(op.result)
    builder, stage = Builder.before(op), None
    if rows <= MOST_STREAMED_ROWS:
        layout = _streamed_layout(rows, cols, job.warps, _streamed_cols(job, op))
        job.remark(op, "dot", f"streamed through dp4a, with {layout.extent(PART)} threads along k")
    else:
        blocks = constant_of(op.blocks)
        runs = 32 if blocks is None else max(1, int(blocks)) * op.decoder.format.block_weights // RUN
        layout = _staged_layout(rows, cols, job.warps, runs if job.schedule.deep_quantized_stages else 1)
        _share_the_sm(job, op, layout)
        stage = _choose_stage(job, op, layout, runs)
        job.remark(op, "dot", f"mma on quants that are staged in shared memory, {stage}")
    parts = layout.extent(PART)
    planned = builder.make(ScaledDotOp, op.operands, [value_type(F32, (parts, rows, cols))], format=op.format)
    marks.RESULT_LAYOUT.set(planned, layout)
    if stage:
        marks.QUANTIZED_STAGE.set(planned, stage)
        marks.BUFFER.set(planned, Buffer(stage.copies * stage.bytes))
    else:
        marks.STREAMING.set(planned, _choose_streaming(job, op, layout))
    editing.replace(op, builder.reduce("sum", planned.result, PART) if parts > 1 else planned.result)


def _share_the_sm(job: Job, op: ScaledDotOp, layout: Layout) -> None:
    """Asks for several CTAs on an SM, if the tile is small enough not to spill then.

    Left alone, ptxas spends the SM's registers on too few CTAs to keep memory busy.
    """
    kernel = job.kernel
    dots = [other for other in kernel.func.walk() if isinstance(other, ScaledDotOp | ops.DotOp)]
    is_free = not (kernel.min_blocks or kernel.max_registers) and dots == [op]
    if is_free and layout.registers <= 16 and 2 * kernel.threads <= SM_THREADS:
        kernel.min_blocks = min(8, SM_THREADS // kernel.threads)


def _streamed_words(decoder: Decoder) -> tuple[int, int]:
    """The registers for one unit of a row of activations, and of a row of weights."""
    return decoder.unit_weights // RUN * (ACTIVATIONS.unit_words + 1), decoder.unit_words + 3


def _streamed_cols(job: Job, op: ScaledDotOp) -> int:
    """For each thread: fewer, if the sums of all rows would leave no room for one unit of each operand."""
    room = registers(job).at_launch - STREAMING_REGISTERS - sum(_streamed_words(op.decoder))
    return min(STREAMED_COLS, max(1, max(room, STREAMED_COLS) // shape_of(op.result)[ROW]))


def _streamed_layout(rows: int, cols: int, warps: int, thread_cols: int) -> Layout:
    """Warps share out the weights' rows, and lanes do so only when there are too few warps."""
    groups = cdiv(cols, thread_cols)
    warp_cols = next((count for count in divisors(warps) if count >= groups), warps)
    lane_cols = next((count for count in (1, 2, 4) if count * warp_cols >= groups), 8)
    each, lanes = cdiv(cols, warp_cols * lane_cols), 32 // lane_cols
    return Layout(
        register=(Mode(each, COL, 1), Mode(rows, ROW, 1)),
        lane=(Mode(lanes, PART, 1), Mode(lane_cols, COL, each)),
        warp=(Mode(warps // warp_cols, PART, lanes), Mode(warp_cols, COL, each * lane_cols)),
    )


def _choose_streaming(job: Job, op: ScaledDotOp, layout: Layout) -> Streaming:
    """Loads as many rows of weights and of activations at once as the registers hold."""
    rows, (row_words, col_words) = shape_of(op.result)[ROW], _streamed_words(op.decoder)
    room = registers(job).at_launch - layout.registers - STREAMING_REGISTERS
    if rows * row_words + STREAMED_COLS * col_words <= room:
        return Streaming(STREAMED_COLS, rows)
    held_rows = rows if rows * row_words + col_words <= room else 1
    return Streaming(max(1, min(STREAMED_COLS, (room - held_rows * row_words) // col_words)), held_rows, is_tight=True)


def _staged_layout(rows: int, cols: int, warps: int, runs: int) -> Layout:
    """The layout that pads least. Warps split k only until each has two blocks of 16x16, which share an operand."""

    def candidate(parts: int, warp_cols: int) -> tuple[tuple[float, ...], Layout]:
        warp_rows = warps // parts // warp_cols
        down, across = cdiv(rows, 16 * warp_rows), cdiv(cols, 16 * warp_cols)
        layout = fragments(cols, 16 * down, warp_cols, warp_rows).transposed()
        cost = down * across / parts, max(down * across, 2), -parts, down + across, down
        return cost, replace(layout, warp=(*layout.warp, Mode(parts, PART, 1)))

    splits = [parts for parts in (1, 2, 4, 8) if warps % parts == 0 and parts <= runs]
    candidates = (candidate(parts, warp_cols) for parts in splits for warp_cols in divisors(warps // parts))
    return min(candidates, key=lambda pair: pair[0])[1]


def _side(job: Job, quants: SSAValue, lines: int, decoder: Decoder) -> Side:
    assert isinstance(quants.owner, LinesOp)
    is_plain = decoder is ACTIVATIONS and marks.LINE_ACCESS.of(quants.owner).vector_bytes == VECTOR_BYTES
    can_copy = job.target.cp_async and memory_of(quants.owner.memory).space == "global" and job.kernel.pipeline != "off"
    is_scale_apart = decoder.block_bytes < decoder.format.block_bytes
    by_cp_async = is_plain and can_copy and job.schedule.deep_quantized_stages
    return Side(lines, decoder.format.name, is_scale_apart, by_cp_async)


def _choose_stage(job: Job, op: ScaledDotOp, layout: Layout, runs: int) -> QuantizedStage:
    """The longest step that registers and shared memory allow, in two copies if they fit. A third gains nothing."""
    ctas = job.kernel.min_blocks or max(1, SM_THREADS // 2 // job.kernel.threads)
    room = shared_bytes_for_staging(job, ctas) if job.schedule.deep_quantized_stages else 0
    weights = _side(job, op.lines[2], layout.extent(COL), op.decoder)
    sides = weights, _side(job, op.lines[0], layout.extent(ROW), ACTIVATIONS)
    stage = QuantizedStage(sides, max(layout.extent(PART), op.decoder.unit_weights // RUN))
    least = 2 if stage.uses_cp_async else 1

    def held_words(runs: int) -> int:
        return sum(side.held_words(runs, job.kernel.threads) for side in sides)

    while stage.runs < min(runs, MOST_RUNS):
        longer = replace(stage, runs=2 * stage.runs)
        if least * longer.bytes > room or held_words(longer.runs) > MOST_HELD_WORDS:
            break
        stage = longer
    copies = 2 if 2 * stage.bytes <= room and stage.runs < runs else least
    spare = registers(job).at_launch - layout.registers - STAGING_REGISTERS
    return replace(stage, copies=copies, is_tight=held_words(stage.runs) > spare, by_blocks=spare < 0)
