"""The ops that reverse and join tiles. `tile.transpose`, `tile.reshape` and the slices are in `ops`."""

from __future__ import annotations

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from phobos.ir.syntax import Op
from phobos.ir.tile.ops import require
from phobos.ir.types import TileType, dtype_of, padded_shape, shape_of


@irdl_op_definition
class FlipOp(Op):
    """The same elements, in reverse order along `axis` (from the last, as -1)."""

    name = "tile.flip"
    axis = attr_def(IntegerAttr)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(-len(shape_of(self.source)) <= self.axis.value.data < 0, "the axis counts from the last, as -1")
        require(shape_of(self.source) == shape_of(self.result), "the shape stays the same")
        require(dtype_of(self.source) == dtype_of(self.result), "the element type stays the same")


@irdl_op_definition
class ConcatOp(Op):
    """The parts, one after another along `axis` (from the last, as -1)."""

    name = "tile.concat"
    axis = attr_def(IntegerAttr)
    parts = var_operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def lengths(self) -> list[int]:
        """Of each part, along the axis."""
        return [padded_shape(part, len(shape_of(self.result)))[self.axis.value.data] for part in self.parts]

    def verify_(self) -> None:
        shape, axis = list(shape_of(self.result)), self.axis.value.data
        require(-len(shape) <= axis < 0, "the axis counts from the last, as -1")
        require(sum(self.lengths) == shape[axis], "the parts' lengths add up to the result's")
        for part, length in zip(self.parts, self.lengths, strict=True):
            shape[axis] = length
            require(padded_shape(part, len(shape)) == tuple(shape), "the parts agree on the other axes")
            require(dtype_of(part) == dtype_of(self.result), "the element type stays the same")
