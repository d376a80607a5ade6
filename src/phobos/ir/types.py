"""The types of the `tile` dialect, and the way from any SSA value to its shape and element type.

A scalar has a built-in MLIR type. The language's index is `i32` or `i64`, as the module has it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from phobos.dtypes import DTYPES, DType
from phobos.frozen import frozen
from phobos.ir.concrete import Concrete
from phobos.ir.records import attribute_of, record_attribute
from phobos.layout.registers import Layout
from phobos.layout.shared import SharedLayout
from phobos.layout.tensor_memory import TensorMemoryLayout

Shape = tuple[int, ...]
LayoutAttr = record_attribute("pgpu.layout", Layout)
SharedLayoutAttr = record_attribute("pgpu.shared", SharedLayout)
TensorMemoryLayoutAttr = record_attribute("pgpu.tmem", TensorMemoryLayout)


def tile_shape(sizes: Sequence[int]) -> Shape:
    """A shape as tiles have it: at least two axes, and beyond two no leading axis of size 1.

    Shapes broadcast from their last axis, so this loses nothing.
    """
    shape = (1, 1, *sizes)
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape


@frozen
class Tile:
    shape: Shape
    dtype: DType
    layout: Layout | SharedLayout | TensorMemoryLayout | None = None  # only in the gpu IR
    is_future: bool = False  # an MMA is still computing it


@frozen
class Memory:
    shape: tuple[int | str, ...]  # a name is an extent that the launch supplies
    dtype: DType
    space: Literal["global", "shared"]


def _parse_sizes(parser: AttrParser) -> tuple[DType, tuple[Any, ...]]:
    def size() -> int | str:
        number = parser.parse_optional_integer()
        return parser.parse_str_literal() if number is None else number

    start, name = parser.pos, parser.parse_identifier()
    if name not in DTYPES:
        parser.raise_error(f"`{name}` is no element type", start)
    return DTYPES[name], tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, size))


def _sizes(dtype: DType, shape: Sequence[int | str]) -> str:
    return f"{dtype}[" + ", ".join(f'"{size}"' if isinstance(size, str) else str(size) for size in shape) + "]"


@irdl_attr_definition
class TileType(Data[Tile], TypeAttribute, metaclass=Concrete):
    """An immutable array that the CTA holds: `!tile.value<f32[128, 64]>`, or `!tile.value<f32[128, 64], #layout>`."""

    name = "tile.value"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tile:
        with parser.in_angle_brackets():
            start, (dtype, shape) = parser.pos, _parse_sizes(parser)
            if not all(isinstance(size, int) and size > 0 for size in shape) or shape != tile_shape(shape):
                parser.raise_error("a tile has two or more constant sizes, and beyond two the first is not 1", start)
            if not parser.parse_optional_punctuation(","):
                return Tile(shape, dtype)
            start, layout = parser.pos, parser.parse_attribute()
            if not isinstance(layout, LayoutAttr | SharedLayoutAttr | TensorMemoryLayoutAttr):
                parser.raise_error("expected a `#pgpu.layout`, a `#pgpu.shared` or a `#pgpu.tmem`", start)
            is_future = bool(parser.parse_optional_punctuation(",") and parser.parse_keyword("future"))
            return Tile(shape, dtype, layout.data, is_future)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string(_sizes(self.data.dtype, self.data.shape))
            if self.data.layout:
                printer.print_string(", ")
                printer.print_attribute(attribute_of(self.data.layout))
            if self.data.is_future:
                printer.print_string(", future")


@irdl_attr_definition
class MemoryType(Data[Memory], TypeAttribute, metaclass=Concrete):
    """A tensor, or a row-major buffer of the CTA, of any rank: `!tile.memory<global f16["M", 64]>`."""

    name = "tile.memory"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Memory:
        with parser.in_angle_brackets():
            is_global = parser.parse_identifier() == "global"
            dtype, shape = _parse_sizes(parser)
        return Memory(shape, dtype, "global" if is_global else "shared")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.space} {_sizes(self.data.dtype, self.data.shape)}>")


def _builtin_type(dtype: DType) -> Attribute:
    if dtype.is_fp8:
        return {"f8e4m3": builtin.f8E4M3FN, "f8e5m2": builtin.f8E5M2, "f8e8m0": builtin.f8E8M0FNU}[dtype.name]
    if dtype.is_float:
        return {"f16": builtin.f16, "bf16": builtin.bf16, "f32": builtin.f32, "f64": builtin.f64}[dtype.name]
    signedness = builtin.Signedness.UNSIGNED if dtype.kind == "uint" else builtin.Signedness.SIGNLESS
    return builtin.IntegerType(dtype.bits, signedness)


_SCALAR_TYPES = {dtype: _builtin_type(dtype) for dtype in DTYPES.values()}
_SCALAR_DTYPES = {scalar: dtype for dtype, scalar in _SCALAR_TYPES.items()}


def value_type(dtype: DType, shape: Sequence[int] = (), layout: Any = None) -> Attribute:
    """The type of a scalar if `shape` is empty, and else of a tile."""
    return TileType(Tile(tile_shape(shape), dtype, layout)) if shape else _SCALAR_TYPES[dtype]


def dtype_of(value: SSAValue) -> DType:
    kind = value.type
    return kind.data.dtype if isinstance(kind, TileType | MemoryType) else _SCALAR_DTYPES[kind]


def shape_of(value: SSAValue) -> Shape:
    """A tile's shape; empty for a scalar."""
    return value.type.data.shape if isinstance(value.type, TileType) else ()


def elements_of(value: SSAValue) -> int:
    """How many a tile has; 1 for a scalar."""
    return math.prod(shape_of(value))


def bytes_of(value: SSAValue) -> int:
    """The size of a tile's elements together, without any padding that its layout adds."""
    return elements_of(value) * dtype_of(value).bytes


def padded_shape(value: SSAValue, rank: int) -> Shape:
    """A tile's shape, with leading axes of size 1 up to this rank."""
    return (1,) * (rank - len(shape_of(value))) + shape_of(value)


def is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, TileType)


def memory_of(value: SSAValue) -> Memory:
    assert isinstance(value.type, MemoryType)
    return value.type.data


def is_shared(value: SSAValue) -> bool:
    return isinstance(value.type, TileType) and isinstance(value.type.data.layout, SharedLayout)


def layout_of(value: SSAValue) -> Layout:
    assert isinstance(value.type, TileType) and isinstance(value.type.data.layout, Layout)
    return value.type.data.layout


def shared_layout_of(value: SSAValue) -> SharedLayout:
    assert isinstance(value.type, TileType) and isinstance(value.type.data.layout, SharedLayout)
    return value.type.data.layout


def in_tensor_memory(value: SSAValue) -> bool:
    return isinstance(value.type, TileType) and isinstance(value.type.data.layout, TensorMemoryLayout)


def tensor_memory_layout_of(value: SSAValue) -> TensorMemoryLayout:
    assert isinstance(value.type, TileType) and isinstance(value.type.data.layout, TensorMemoryLayout)
    return value.type.data.layout


def is_future(value: SSAValue) -> bool:
    return isinstance(value.type, TileType) and value.type.data.is_future


def future_type(value: SSAValue) -> TileType:
    """The type of this tile while an MMA is still computing it."""
    assert isinstance(value.type, TileType)
    return TileType(replace(value.type.data, is_future=True))
