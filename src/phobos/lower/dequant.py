"""Plans `dequant`: how its bytes reach shared memory, and which thread decodes which of them.

Copy engines start only at aligned addresses, and blocks have sizes such as 210 bytes. So the bytes are loaded as
*windows*, which start at the aligned place before them, and threads skip the *skew* as they read:

    the row      ..  |                |                |   ..   |                |        a bar for each 16 bytes
    the block                 [==============================..========]
    its window       [--skew--                               ..                  ]

The bytes around the block are never looked at, so it does not matter whether they are the tensor's or its mask's.

Needs: dots have their tilings.
Ensures: each `tile.dequant` is a `pgpu.decode` of shared tiles, with the layout of its result.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import Attribute, SSAValue

from phobos.analysis.access import class_of, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.dtypes import F32, I32
from phobos.intmath import divisors, round_up
from phobos.ir import editing
from phobos.ir.builder import Builder
from phobos.ir.editing import find, in_loop
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import DecodeOp, LocalAllocOp
from phobos.ir.gpu.quantized import Windows, WindowsAttr
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.types import LayoutAttr, Shape, dtype_of, is_shared, memory_of, shape_of, value_type
from phobos.layout.blocked import blocked
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.registers import COL, ROW, Layout, Mode
from phobos.layout.shared import SharedLayout
from phobos.target import VECTOR_BYTES
from phobos.transforms.cleanup import clean_up
from phobos.transforms.swap import MOST_ROWS_BESIDE_BLOCKS, dequant_behind

WORD_BYTES = 4
MOST_WINDOWS = 64


class Product(NamedTuple):
    """For a `pgpu.decode` that multiplies its weights, and gives each thread's sums."""

    activations: SSAValue
    weights: Layout
    shape: Shape  # of the sums


def plan_dequants(job: Job) -> None:
    dequants, operands = find(job.kernel.func, DequantOp), _operand_layouts(job)
    for op in dequants:
        where = "straight into the dot's operand" if op in operands else "from shared memory"
        job.remark(op, "quantized", f"each thread decodes {op.decoder.unit_weights} weights at a time, {where}")
        if op not in operands:
            _note_few_rows(job, op)
        editing.replace(op, decode(job, Builder.before(op), op, operands.get(op) or _own_layout(job, op)))
    if dequants:
        clean_up(job)


def decode(job: Job, builder: Builder, op: DequantOp, layout: Layout, product: Product | None = None) -> SSAValue:
    """Builds what takes the op's place. `layout` is that of the new result."""
    bounds, load = Bounds(job.kernel, job.options), op.source.owner
    builder.location = op.location
    alignment = _row_alignment(job, bounds, load) if isinstance(load, ops.LoadOp) else 1
    if isinstance(load, ops.LoadOp) and alignment >= WORD_BYTES and job.schedule.deep_quantized_stages:
        is_multiplied = product is not None or op in _operand_layouts(job)
        takes_boxes = job.target.tma and alignment == VECTOR_BYTES and (in_loop(load) or is_multiplied)
        windows, skew, tiles = _load_windows(bounds, op, load, alignment, takes_boxes)
    else:
        blocks = shape_of(op.source)[COL] // op.decoder.block_bytes
        windows, skew, tiles = Windows(blocks), builder.constant(0, I32), [op.source]
    shared, shape = [_in_shared_memory(builder, tile) for tile in tiles], shape_of(op.result)
    attributes: dict[str, Attribute] = {"format": op.format, "cut": WindowsAttr(windows)}
    if product:
        shared, shape = [*shared, product.activations], product.shape
        attributes["summed"] = LayoutAttr(product.weights)
    new = builder.make(DecodeOp, [skew, *shared], [value_type(F32, shape)], **attributes)
    marks.RESULT_LAYOUT.set(new, layout)
    return new.result


def _note_few_rows(job: Job, op: DequantOp) -> None:
    """Says so if a dot with few rows could have had the weights from registers, with other sizes."""
    for dot in find(job.kernel.func, ops.DotOp):
        is_thin = dtype_of(dot.b).is_half and shape_of(dot.result)[ROW] <= MOST_ROWS_BESIDE_BLOCKS
        weights = dot.b
        while isinstance(move := weights.owner, ops.TransposeOp | LocalAllocOp):
            weights = move.source
        if is_thin and job.schedule.permute_depth and op in (dequant_behind(weights, axis) for axis in (ROW, COL)):
            cure = f"take {16 * job.warps} rows of weights and 256 of k at a time, or 16 rows and {256 * job.warps}"
            job.remark(op, "quantized", "the weights reach the dot through shared memory", "declined", cure)


def _operand_layouts(job: Job) -> dict[DequantOp, Layout]:
    """For those that a dot takes from registers, in runs of whole units."""
    found = {}
    for dot in find(job.kernel.func, ops.DotOp):
        tiling, op = marks.TILING.of(dot), dequant_behind(dot.a)
        if op and not is_shared(dot.a) and tiling.depth_run and tiling.depth_run % op.decoder.unit_weights == 0:
            found[op] = tiling.left_operand(shape_of(dot.a)[COL])
    return found


def _own_layout(job: Job, op: DequantOp) -> Layout:
    (rows, cols), unit = shape_of(op.result), op.decoder.unit_weights
    units = blocked((rows, cols // unit), job.warps)
    choices = [units]
    if find(job.kernel.func, ops.DotOp) and [mode.axis for mode in units.lane] == [COL, ROW]:
        # A dot takes the weights from shared memory. There, units may lie on the same banks, and rows do not.
        choices.append(replace(units, lane=units.lane[::-1]))
    operand = SharedLayout.swizzled((units.extent(ROW), units.extent(COL) * unit), 2, COL)
    return min((_of_weights(choice, unit) for choice in choices), key=operand.wavefronts)


def _of_weights(units: Layout, unit: int) -> Layout:
    register, lane, warp = (
        tuple(replace(mode, stride=mode.stride * unit) if mode.axis == COL else mode for mode in modes)
        for modes in (units.register, units.lane, units.warp)
    )
    return Layout((Mode(unit, COL, 1), *register), lane, warp)


def _row_alignment(job: Job, bounds: Bounds, load: ops.LoadOp) -> int:
    """In bytes, of the rows of a tensor that the slice runs along. Any other load gives 1."""
    if memory_of(load.memory).space != "global" or width_of(job, bounds, load).axis != COL:
        return 1
    facts = class_of(job, load.memory)
    return math.gcd(facts.address_multiple, facts.stride_multiple, VECTOR_BYTES)


def _load_windows(
    bounds: Bounds, op: DequantOp, load: ops.LoadOp, alignment: int, takes_boxes: bool
) -> tuple[Windows, SSAValue, list[SSAValue]]:
    """How the slice is cut, its skew, and the windows. There are several only if one is too wide for a box of TMA."""
    builder, axis, block_bytes = Builder.before(load), load.axes[COL], op.decoder.block_bytes
    start, blocks = load.offsets[axis], load.lengths[axis] // block_bytes
    skew_multiple = math.gcd(bounds.divisor(start), alignment)

    def width_of_windows(windows: Windows) -> int:
        lead = max(windows.lead_bytes(window, block_bytes) for window in range(blocks // windows.blocks))
        chunks = round_up(alignment - skew_multiple + lead + windows.blocks * block_bytes, VECTOR_BYTES) // VECTOR_BYTES
        return (chunks | 1) * VECTOR_BYTES  # an odd number, so that neighbouring rows start on different banks

    cuts = [Windows(blocks // count, alignment, skew_multiple) for count in divisors(blocks) if count <= MOST_WINDOWS]
    windows = next((cut for cut in cuts if takes_boxes and width_of_windows(cut) <= MOST_ELEMENTS), cuts[0])

    offsets, lengths, skew = list(load.offsets), list(load.lengths), builder.constant(0, I32)
    lengths[axis] = width_of_windows(windows)
    if skew_multiple < alignment:
        offsets[axis] = builder.elementwise("and", start, builder.constant(-alignment, dtype_of(start)))
        skew = builder.elementwise("and", builder.convert(start, I32), builder.constant(alignment - 1, I32))
    firsts = [block * block_bytes // alignment * alignment for block in range(0, blocks, windows.blocks)]
    tiles = [builder.load(load.memory, builder.shifted(offsets, {axis: first}), lengths, load.axes) for first in firsts]
    return windows, skew, tiles


def _in_shared_memory(builder: Builder, tile: SSAValue) -> SSAValue:
    rows, width = shape_of(tile)
    layout = SharedLayout.plain((rows, round_up(width, WORD_BYTES)), 1)
    return builder.make(LocalAllocOp, [tile], [value_type(dtype_of(tile), (rows, width), layout)]).result
