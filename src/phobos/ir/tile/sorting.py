"""The ops that put a tile's elements in another order, which depends on values."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, result_def, traits_def
from xdsl.traits import Pure

from phobos.dtypes import I32
from phobos.ir.builder import Builder, flag, integer
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import broadcasts, require
from phobos.ir.types import TileType, dtype_of, shape_of, value_type

# NaN is the largest in the first two. `numbers_first` is descending with NaN last.
ORDERS = ("ascending", "descending", "numbers_first")


def _with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    sizes = [1] * (-axis - len(shape)) + list(shape)
    sizes[axis] = size
    return tuple(sizes)


@irdl_op_definition
class SortOp(Op):
    """The lines along `axis` (from the last, as -1) in a stable order, and the position that each element had.

    Results that are shorter than the source on that axis are the first of them. -0.0 equals 0.0, and all NaNs are
    equal. A NaN need not keep its payload.
    """

    name = "tile.sort"
    LEADING: ClassVar = "order"
    order = attr_def(StringAttr)
    axis = attr_def(IntegerAttr)
    source = operand_def(TileType)
    keys = result_def(TileType)
    positions = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def length(self) -> int:
        return shape_of(self.source)[self.axis.value.data]

    @property
    def kept(self) -> int:
        return _size(shape_of(self.keys), self.axis.value.data)

    def verify_(self) -> None:
        shape, axis = shape_of(self.source), self.axis.value.data
        require(self.order.data in ORDERS, f"the orders are {', '.join(ORDERS)}")
        require(-len(shape) <= axis < 0, "the source has no such axis, counted from the last as -1")
        require(dtype_of(self.keys) == dtype_of(self.source), "the keys keep their type")
        require(dtype_of(self.positions) == I32, "the positions are `i32`")
        fits = self.kept <= self.length and _with_size(shape_of(self.keys), axis, self.length) == shape
        require(fits and shape_of(self.keys) == shape_of(self.positions), "the shapes disagree")


def _size(shape: tuple[int, ...], axis: int) -> int:
    return shape[axis] if -axis <= len(shape) else 1


@irdl_op_definition
class TakeOp(Op):
    """The source's element at each of the `positions` along `axis`, or 0 if there is none.

    On the other axes the source broadcasts to the positions. `in_range` promises that every position has an element.
    """

    name = "tile.take"
    axis = attr_def(IntegerAttr)
    in_range = opt_attr_def(UnitAttr)
    source = operand_def(TileType)
    positions = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        source, shape, axis = shape_of(self.source), shape_of(self.result), self.axis.value.data
        require(-len(source) <= axis < 0, "the source has no such axis, counted from the last as -1")
        require(dtype_of(self.positions) == I32, "the positions are `i32`")
        require(dtype_of(self.result) == dtype_of(self.source), "the result has the source's type")
        fits = broadcasts(_with_size(source, axis, 1), _with_size(shape, axis, 1))
        require(fits and shape_of(self.positions) == shape, "the shapes disagree")


def sort(builder: Builder, source: SSAValue, axis: int, order: str, kept: int) -> SortOp:
    shape = _with_size(shape_of(source), axis, kept)
    results = [value_type(dtype_of(source), shape), value_type(I32, shape)]
    return builder.make(SortOp, [source], results, order=StringAttr(order), axis=integer(axis))


def take(builder: Builder, source: SSAValue, positions: SSAValue, axis: int, in_range: bool = False) -> SSAValue:
    if _size(shape_of(source), axis) == 1:
        is_inside = builder.elementwise("eq", positions, builder.constant(0, I32))
        return builder.elementwise("select", is_inside, source, builder.constant(0, dtype_of(source)))
    result = value_type(dtype_of(source), shape_of(positions))
    return builder.make(TakeOp, [source, positions], [result], axis=integer(axis), **flag("in_range", in_range)).result
