"""Folds and scans along an axis, by any associative function of any number of tiles.

The function is a *combiner*: a region of elementwise ops on scalars. This one composes two steps of `h = a * h + x`:

    #combiner0 = #tile.combiner<{
    ^bb0(%left: f32, %left_1: f32, %right: f32, %right_1: f32):
      %step = tile.elementwise mul %left, %right : f32
      %step_1 = tile.elementwise mul %right, %left_1 : f32
      %step_2 = tile.elementwise add %step_1, %right_1 : f32
      tile.yield %step, %step_2
    }>
    %decay, %h = tile.scan %a, %x {axis = -2 : i64, combiner = #combiner0} : !tile.value<f32[64, 128]>, ..

The region stands in an attribute, and sees only its own arguments. So to every pass these ops are as plain as an
addition: nothing is hoisted out of a combiner or merged into it, and two equal scans are found to be equal.

The folds whose order is free, such as a sum, are `tile.reduce`.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import field
from functools import cache
from typing import TYPE_CHECKING, Literal

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import Block, Data, Operation, Region, SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    opt_attr_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure

from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import FOLDED_BY, ElementwiseOp, require
from phobos.ir.types import Shape, dtype_of, is_tile, shape_of, tile_shape, value_type
from phobos.layout.registers import Layout

if TYPE_CHECKING:
    from phobos.ir.builder import Builder


@irdl_op_definition
class CombinedOp(Op):
    """Ends a combiner."""

    name = "tile.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


@frozen
class Combiner:
    """Its arguments are n left values, n right ones, and then the scalars that it captures. It never changes."""

    region: Region = field(compare=False, repr=False)
    text: str

    @classmethod
    def of(cls, block: Block) -> Combiner:
        assert block.last_op
        count, region, text = len(block.last_op.operands), block.parent or Region(block), io.StringIO()
        for argument in block.args:
            argument.name_hint = ("left", "right", "captured")[min(argument.index // max(count, 1), 2)]
        for result in (result for step in block.ops for result in step.results):
            result.name_hint = "step"
        Printer(text).print_region(region)
        return cls(region, text.getvalue())

    @property
    def arguments(self) -> Sequence[SSAValue]:
        return self.region.block.args

    @property
    def steps(self) -> list[Operation]:
        return list(self.region.block.ops)[:-1]

    @property
    def results(self) -> Sequence[SSAValue]:
        assert self.region.block.last_op
        return self.region.block.last_op.operands

    def apply(
        self, builder: Builder, left: Sequence[SSAValue], right: Sequence[SSAValue], captures: Sequence[SSAValue] = ()
    ) -> list[SSAValue]:
        """Writes it out as elementwise ops, on scalars or on tiles that broadcast."""
        values = dict(zip(self.arguments, (*left, *right, *captures), strict=True))
        for step in self.steps:
            args, result = [values[operand] for operand in step.operands], step.results[0]
            kind = value_type(dtype_of(result), _joint_shape(args))
            copy = type(step).create(
                operands=args, result_types=[kind], attributes=step.attributes, properties=step.properties
            )
            values[result] = builder.insert(copy).results[0]
        shape = _joint_shape([*left, *right])
        return [builder.broadcast(values[result], shape) if shape else values[result] for result in self.results]


def _joint_shape(values: Sequence[SSAValue]) -> Shape:
    return tuple(np.broadcast_shapes(*map(shape_of, values)))


@cache
def combiner_for(kind: str, dtype: DType) -> Combiner:
    """Of a `sum`, `prod`, `max` or `min`."""
    scalar = value_type(dtype)
    block = Block(arg_types=[scalar, scalar])
    step = ElementwiseOp.create(
        operands=block.args, result_types=[scalar], attributes={"fn": StringAttr(FOLDED_BY[kind])}
    )
    block.add_ops([step, CombinedOp.create(operands=step.results)])
    return Combiner.of(block)


def choosing(side: Literal["left", "right"], dtypes: Sequence[DType]) -> Combiner:
    """Its fold is the first element of each tile, or the last."""
    block = Block(arg_types=[value_type(dtype) for dtype in (*dtypes, *dtypes)])
    block.add_op(CombinedOp.create(operands=block.args[: len(dtypes)] if side == "left" else block.args[len(dtypes) :]))
    return Combiner.of(block)


@irdl_attr_definition
class CombinerAttr(Data[Combiner]):
    name = "tile.combiner"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Combiner:
        assert isinstance(parser, Parser)
        outer, parser.ssa_values = parser.ssa_values, {}
        with parser.in_angle_brackets():
            start, region = parser.pos, parser.parse_region()
        parser.ssa_values = outer
        if len(region.blocks) != 1 or not isinstance(region.block.last_op, CombinedOp):
            parser.raise_error("a combiner is one block, which ends with `tile.yield`", start)
        return Combiner.of(region.block)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.text}>")


class CombiningOp(Op):
    """Takes n tiles of one shape and then the combiner's captures, and gives n tiles. `axis` is negative."""

    axis = attr_def(IntegerAttr)
    combiner = attr_def(CombinerAttr)
    args = var_operand_def()
    outs = var_result_def()
    traits = traits_def(Pure())

    @property
    def sources(self) -> Sequence[SSAValue]:
        return self.args[: len(self.outs)]

    @property
    def captures(self) -> Sequence[SSAValue]:
        return self.args[len(self.outs) :]

    @property
    def kind(self) -> str | None:
        """`sum`, `prod`, `max` or `min`, if the combiner is one of those."""
        dtype = dtype_of(self.args[0])
        return next((kind for kind in FOLDED_BY if self.combiner.data == combiner_for(kind, dtype)), None)

    @property
    def is_reverse(self) -> bool:
        return "reverse" in self.attributes

    @property
    def cell_bytes(self) -> int:
        """What one value takes on its way to other warps."""
        return max(4, *(dtype_of(source).bytes for source in self.sources))

    def must_skip_padding(self, layout: Layout) -> bool:
        """Whether the layout pads the axis, and that would reach real results. A forward scan meets it last."""
        axis = self.axis.value.data
        return layout.extent(axis) > shape_of(self.args[0])[axis] and (isinstance(self, FoldOp) or self.is_reverse)

    def result_shape(self) -> Shape:
        return shape_of(self.args[0])

    def verify_(self) -> None:
        combiner, sources = self.combiner.data, self.sources
        require(0 < len(sources) == len(self.outs), "it takes a tile for each of its results")
        require(all(map(is_tile, sources)) and len(set(map(shape_of, sources))) == 1, "its tiles have one shape")
        require(not any(map(is_tile, self.captures)), "a combiner captures only scalars")
        require(-len(shape_of(sources[0])) <= self.axis.value.data < 0, "`axis` counts from the last, as -1")
        scalars = [value_type(dtype_of(source)) for source in sources]
        wanted = [*scalars, *scalars, *(capture.type for capture in self.captures)]
        given = [argument.type for argument in combiner.arguments]
        require(given == wanted, "the combiner takes the left values, the right ones and the captures")
        require([value.type for value in combiner.results] == scalars, "the combiner gives a value for each tile")
        for step in combiner.steps:
            is_scalar = len(step.results) == 1 and not is_tile(step.results[0])
            require(is_combiner_step(step) and is_scalar, "a combiner has only elementwise ops on scalars")
            step.verify()
        for source, out in zip(sources, self.outs, strict=True):
            require((dtype_of(out), shape_of(out)) == (dtype_of(source), self.result_shape()), "wrong result type")


def is_combiner_step(op: Operation) -> bool:
    return isinstance(op, ElementwiseOp | arith.ConstantOp)


@irdl_op_definition
class FoldOp(CombiningOp):
    """f(..f(f(t[0], t[1]), t[2]).., t[n - 1]) along `axis`, which keeps size 1. Any bracketing is allowed."""

    name = "tile.fold"

    def result_shape(self) -> Shape:
        shape = list(shape_of(self.args[0]))
        shape[self.axis.value.data] = 1
        return tile_shape(shape)


@irdl_op_definition
class ScanOp(CombiningOp):
    """result[i] is the fold of t[0], .., t[i] along `axis`. Under `reverse`, it is that of t[n - 1], .., t[i]."""

    name = "tile.scan"
    reverse = opt_attr_def(UnitAttr)
