"""Has a launch before the kernel decode a product's quantized operand once, into scratch.

Otherwise every CTA that needs a block would decode it again, between the steps of its product.
That is worth the traffic only with many rows, so the step is optional and the tuner asks.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.contract import Formula
from phobos.dtypes import DType
from phobos.ir.builder import Builder
from phobos.ir.editing import find, operands_if, replace
from phobos.ir.kernel import Parameter
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import DequantOp, dequant
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.registers import COL, ROW
from phobos.options import TensorClass
from phobos.quant.decoder import Decoder
from phobos.transforms.cleanup import clean_up
from phobos.transforms.prepasses import is_reread, prepass, serves_many_rows

STEP = 64  # of k: a line of the widest swizzle
DECODED_ROWS, DECODED_UNITS = 8, 32  # by one CTA of the first launch


def decode_in_prepass(job: Job) -> None:
    if not job.target.prepasses or not job.schedule.predecode_operands or not find(job.kernel.func, DequantOp):
        return
    copies: dict[str, SSAValue] = {}
    operands = [(dot, position) for dot in find(job.kernel.func, ops.DotOp) for position in (0, 1)]
    changed = dict.fromkeys(dot for dot, position in operands if _redirect(job, dot, position, copies))
    clean_up(job)
    for dot in changed:
        _shorten_steps(job, dot)
    clean_up(job)


def _redirect(job: Job, dot: ops.DotOp, position: int, copies: dict[str, SSAValue]) -> bool:
    """Makes an operand a slice of the decoded copy, if it can be one."""
    value, axes, dtype = dot.operands[position], (0, 1), dtype_of(dot.a)
    while isinstance(value.owner, ops.TransposeOp) or (operands_if(value, "convert") and dtype_of(value) == dtype):
        axes = axes[::-1] if isinstance(value.owner, ops.TransposeOp) else axes
        value = value.owner.operands[0]  # type: ignore[union-attr]
    op = value.owner
    load = op.source.owner if isinstance(op, DequantOp) and dtype.is_half else None
    if not isinstance(op, DequantOp) or not isinstance(load, ops.LoadOp) or not isinstance(load.memory, BlockArgument):
        return False
    format = op.decoder.format
    is_on_blocks = (
        load.axes == (0, 1) and Bounds(job.kernel, job.options).divisor(load.offsets[1]) % format.block_bytes == 0
    )
    if not (is_reread(job, load) and is_on_blocks and len(load.offsets) == 2 and job.effects.read_only(load.memory)):
        return False
    if not serves_many_rows(dot, position):
        return False
    name = f"{job.kernel.parameters[load.memory.index].name}.{format.name}.{dtype}"
    if name not in copies:
        copies[name] = _add_copy(job, load.memory, name, op.decoder, dtype)
    builder, index = Builder.before(load), job.kernel.index
    block = builder.elementwise("div", load.offsets[1], builder.constant(format.block_bytes, index))
    column = builder.elementwise("mul", block, builder.constant(format.block_weights, index))
    dot.operands[position] = builder.load(copies[name], [load.offsets[0], column], shape_of(op.result), axes)
    job.remark(op, "restage", f"a launch before the kernel decodes this tensor to {dtype} once")
    return True


def _add_copy(job: Job, tensor: BlockArgument, name: str, decoder: Decoder, dtype: DType) -> SSAValue:
    source, format = job.kernel.parameters[tensor.index], decoder.format
    copy = Parameter(name, dtype, (f"{name}.rows", f"{name}.cols"))
    # Never empty, so that a tensor map can describe it.
    rows: Formula = ["max", ["size", source.name, 0], 1]
    cols: Formula = ["mul", ["max", ["cdiv", ["size", source.name, 1], format.block_bytes], 1], format.block_weights]
    job.scratch.append({"name": name, "dtype": dtype.name, "shape": [rows, cols], "strides": [cols, 1]})
    decoded = job.add_tensor(copy, TensorClass(1, 16, 16, 8, mappable=True))
    grid: list[Formula] = [["cdiv", rows, DECODED_ROWS], ["cdiv", cols, DECODED_UNITS * decoder.unit_weights], 1]
    with prepass(job, "decoding", name, (source, copy), grid) as (builder, pair):
        _decode_tile(builder, pair, decoder, job.kernel.index)
    return decoded


def _decode_tile(builder: Builder, pair: Sequence[SSAValue], decoder: Decoder, index: DType) -> None:
    (source, copy), format, blocks = pair, decoder.format, DECODED_UNITS // decoder.units

    def start(axis: str, step: int) -> SSAValue:
        number = builder.context(f"block.{axis}", index)
        return builder.elementwise("mul", number, builder.constant(step, index))

    row, width = start("x", DECODED_ROWS), blocks * format.block_bytes
    weights = dequant(builder, format.name, builder.load(source, [row, start("y", width)], [DECODED_ROWS, width]))
    builder.store(copy, [row, start("y", blocks * format.block_weights)], builder.convert(weights, dtype_of(copy)))


def _shorten_steps(job: Job, dot: ops.DotOp) -> None:
    """The author had to take whole blocks, whose stages are too large for a deep ring. Slices can be any length."""
    depth, loads = shape_of(dot.a)[COL], [op for op in (dot.a.owner, dot.b.owner) if isinstance(op, ops.LoadOp)]
    if depth <= STEP or depth % STEP or len(loads) < 2:
        return
    if not all(isinstance(load.memory, BlockArgument) and job.effects.read_only(load.memory) for load in loads):
        return
    builder = Builder.before(dot)
    low, high, step = (builder.constant(number, job.kernel.index) for number in (0, depth, STEP))
    loop = builder.loop(low, high, step, [dot.acc])
    with builder.inside(loop.body.block):
        (k, total), parts = loop.body.block.args, []
        for load, depth_axis in zip(loads, (COL, ROW), strict=True):
            offsets, lengths, axis = list(load.offsets), list(load.lengths), load.axes[depth_axis]
            offsets[axis], lengths[axis] = builder.elementwise("add", offsets[axis], k), STEP
            parts.append(builder.load(load.memory, offsets, lengths, load.axes))
        builder.finish(builder.dot(parts[0], parts[1], total))
    replace(dot, *loop.results)
