"""The ops that read block formats. Each names its format, which `phobos.quant.formats` describes."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from phobos.dtypes import F32
from phobos.ir.builder import Builder, flag, integer, integers
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import require
from phobos.ir.types import Memory, MemoryType, TileType, memory_of, shape_of, value_type
from phobos.quant.decoder import Decoder, decoder_of
from phobos.quant.formats import FORMATS

ACTIVATIONS = decoder_of(FORMATS["Q8_0"], scale_apart=True)


@irdl_op_definition
class DequantOp(Op):
    """The `f32` weights of rows of whole blocks, as a file stores them."""

    name = "tile.dequant"
    LEADING: ClassVar = "format"
    format = attr_def(StringAttr)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def decoder(self) -> Decoder:
        return decoder_of(FORMATS[self.format.data])

    def verify_(self) -> None:
        (rows, width), format = shape_of(self.source), self.decoder.format
        require(width % format.block_bytes == 0, "the rows are whole blocks")
        require(shape_of(self.result) == (rows, width // format.block_bytes * format.block_weights), "wrong shape")


@irdl_op_definition
class LinesOp(Op):
    """An operand of the scaled dot that follows: a slice, masked like a load, with a `length` that need be no constant.

    Lines are counted on the memory's axis `axes[0]`, and run along `axes[1]`, with `block` elements for
    each block of the format. Under `grouped`, each eight rows of the memory are interleaved by blocks, and the
    offsets and the length are those of the slice in the rows as they were before that.
    """

    name = "tile.lines"
    axes_attr = attr_def(DenseArrayBase, attr_name="axes")
    block = attr_def(IntegerAttr)
    grouped = opt_attr_def(UnitAttr)
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    length = operand_def()
    result = result_def(MemoryType)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(int(axis) for axis in self.axes_attr.get_values())

    @property
    def count(self) -> int:
        return int(memory_of(self.result).shape[0])


@irdl_op_definition
class ScaledDotOp(Op):
    """Quantized activations times transposed quantized weights, over the first `blocks` blocks of the weights.

    The operands are `tile.lines`: the activations, their scales, the weights, and their scales if those are
    stored apart. Once it is planned, the result may have a leading axis of partial sums.

    Under `waits`, it is a `pgpu.dependency_wait` between its first loads of weights and those of activations.
    """

    name = "tile.scaled_dot"
    LEADING: ClassVar = "format"
    format = attr_def(StringAttr)
    waits = opt_attr_def(UnitAttr)
    blocks = operand_def()
    lines = var_operand_def(MemoryType)
    result = result_def(TileType)

    @property
    def decoder(self) -> Decoder:
        return decoder_of(FORMATS[self.format.data], scale_apart=len(self.lines) == 4)

    def verify_(self) -> None:
        require(all(isinstance(operand.owner, LinesOp) for operand in self.lines), "the operands are lines")
        counts = tuple(memory_of(operand).shape[0] for operand in self.lines[::2])
        require(shape_of(self.result)[-2:] == counts, "shapes disagree")


def dequant(builder: Builder, format: str, source: SSAValue) -> SSAValue:
    (rows, width), found = shape_of(source), FORMATS[format]
    result = value_type(F32, (rows, width // found.block_bytes * found.block_weights))
    return builder.make(DequantOp, [source], [result], format=StringAttr(format)).result


def lines(
    builder: Builder,
    memory: SSAValue,
    offsets: list[SSAValue],
    axes: tuple[int, int],
    count: int,
    length: SSAValue,
    block: int,
    grouped: bool = False,
) -> SSAValue:
    kind = memory_of(memory)
    result = MemoryType(Memory((count, "?"), kind.dtype, kind.space))
    attributes = {"axes": integers(axes), "block": integer(block), **flag("grouped", grouped)}
    return builder.make(LinesOp, [memory, *offsets, length], [result], **attributes).result


def scaled_dot(builder: Builder, format: str, blocks: SSAValue, operands: list[SSAValue]) -> SSAValue:
    result = value_type(F32, [int(memory_of(operand).shape[0]) for operand in operands[::2]])
    return builder.make(ScaledDotOp, [blocks, *operands], [result], format=StringAttr(format)).result
