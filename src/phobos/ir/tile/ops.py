"""The ops on whole tiles. Control flow is `scf`, and scalar constants are `arith.constant`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from phobos.dtypes import BOOL, DType
from phobos.ir.syntax import Op
from phobos.ir.tile.functions import ASM, FUNCTIONS
from phobos.ir.types import MemoryType, TileType, dtype_of, elements_of, memory_of, padded_shape, shape_of


def require(condition: bool, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def require_one_of(attribute: StringAttr, *choices: str) -> None:
    require(attribute.data in choices, f"`{attribute.data}` is none of {', '.join(choices)}")


def broadcasts(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(source, target) == target
    except ValueError:
        return False


@irdl_op_definition
class ContextOp(Op):
    """A field of `ctx`: `block.x` to `blocks.z`, `thread`, `warp` or `lane`."""

    name = "tile.context"
    LEADING: ClassVar = "field"
    field = attr_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ExtentOp(Op):
    """The size that the tensors' types call `extent`."""

    name = "tile.extent"
    LEADING: ClassVar = "extent"
    extent = attr_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ElementwiseOp(Op):
    """A function of `FUNCTIONS`, on scalars or on operands that broadcast to the result's shape."""

    name = "tile.elementwise"
    LEADING: ClassVar = "fn"
    fn = attr_def(StringAttr)
    args = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        fn, dtypes = self.fn.data, [dtype_of(arg) for arg in self.args]
        require(all(broadcasts(shape_of(arg), shape_of(self.result)) for arg in self.args), "shapes do not broadcast")
        if fn.startswith(ASM):
            has_bytes = any(dtype.bits == 8 for dtype in (*dtypes, dtype_of(self.result)))
            require(bool(dtypes) and not has_bytes, "an `asm` takes operands, and no type of 8 bits")
            return
        require(fn in FUNCTIONS, f"there is no function `{fn}`")
        row = FUNCTIONS[fn]
        require(len(dtypes) == row.arity, f"`{fn}` takes {row.arity} operands")
        if fn == "select":
            require(dtypes.pop(0) == BOOL, "the condition is a bool")
        require(
            len(set(dtypes)) == 1 and dtypes[0] in row.dtypes, f"`{fn}` does not take {', '.join(map(str, dtypes))}"
        )
        if row.result != "given":
            require(dtype_of(self.result) == (BOOL if row.result == "bool" else dtypes[0]), "wrong result type")


@irdl_op_definition
class IotaOp(Op):
    """Each element's `i32` position along `axis`, which counts from the last axis as -1."""

    name = "tile.iota"
    axis = attr_def(IntegerAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())


FOLDED_BY = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}  # each reduction's elementwise function


def neutral_of(kind: str, dtype: DType) -> int | float:
    """The element that changes no reduction of this kind. `max` and `min` pass over a NaN."""
    if kind == "prod":
        return 1
    if dtype.is_float:
        return -0.0 if kind == "sum" else math.nan
    return {"sum": 0, "min": 2 ** (dtype.bits - 1) - 1}.get(kind, -(2 ** (dtype.bits - 1)))


@irdl_op_definition
class ReduceOp(Op):
    """The `sum`, `prod`, `max`, `min` or `argmax` along `axis` (from the last, as -1), which keeps size 1.

    These may take the elements in any order. `tile.fold` keeps their order, and takes any combiner.
    """

    name = "tile.reduce"
    LEADING: ClassVar = "kind"
    kind = attr_def(StringAttr)
    axis = attr_def(IntegerAttr)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.kind.data in (*FOLDED_BY, "argmax"), f"there is no reduction `{self.kind.data}`")
        require(dtype_of(self.source) in FUNCTIONS["add"].dtypes, "reductions are on arithmetic types")


@irdl_op_definition
class TransposeOp(Op):
    """Axis d of the result is axis `order[d]` of the source. A matrix has no `order`: result[j, i] is source[i, j]."""

    name = "tile.transpose"
    order_attr = opt_attr_def(DenseArrayBase, attr_name="order")
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def order(self) -> tuple[int, ...]:
        """Counted from the last axis, as -1."""
        return (-1, -2) if self.order_attr is None else tuple(map(int, self.order_attr.get_values()))

    def verify_(self) -> None:
        shape = shape_of(self.source)
        require((self.order_attr is None) == (len(shape) == 2), "it has an `order` if it has more than two axes")
        require(sorted(self.order) == list(range(-len(shape), 0)), "`order` has each axis once, from the last as -1")
        require(tuple(shape[axis] for axis in self.order) == shape_of(self.result), "the shape is not transposed")


@irdl_op_definition
class ReshapeOp(Op):
    """The same elements in row-major order."""

    name = "tile.reshape"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(elements_of(self.source) == elements_of(self.result), "the sizes differ")


@irdl_op_definition
class DotOp(Op):
    """acc + a x b, or under `negate` acc - a x b, for [M, K] and [K, N] operands of one type, or of the two fp8 types.

    `f16`, `bf16`, fp8 and `i8` operands are meant for tensor cores, and so are `f32` ones under `tf32`,
    which rounds them to ten bits of fraction, ties away from zero. The others are for the FMA units.
    The accumulator is `f32` for floats of up to 32 bits, or `f16` if the operands are too. It is `i32` for `i8`,
    and otherwise of the operands' type.
    Axes before the last two are a batch, and those of `a` and `b` broadcast to the accumulator's.
    """

    name = "tile.dot"
    a = operand_def(TileType)
    b = operand_def(TileType)
    acc = operand_def(TileType)
    tf32 = opt_attr_def(UnitAttr)
    negate = opt_attr_def(UnitAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def wants_tensor_cores(self) -> bool:
        return dtype_of(self.a).bits < 32 or self.tf32 is not None

    def verify_(self) -> None:
        verify_dot(self.a, self.b, self.acc, self.result)
        batch = shape_of(self.result)[:-2]
        require(all(broadcasts(shape_of(side)[:-2], batch) for side in (self.a, self.b)), "the batches disagree")


def verify_dot(a: SSAValue, b: SSAValue, acc: SSAValue, result: SSAValue) -> None:
    (rows, depth), (b_depth, cols) = shape_of(a)[-2:], shape_of(b)[-2:]
    fits = shape_of(acc) == shape_of(result) and shape_of(acc)[-2:] == (rows, cols)
    require(depth == b_depth and fits, "the shapes disagree")
    are_alike = dtype_of(a) == dtype_of(b) or (dtype_of(a).is_fp8 and dtype_of(b).is_fp8)
    require(are_alike and dtype_of(acc) == dtype_of(result), "the element types disagree")


@irdl_op_definition
class ExtractSliceOp(Op):
    """The slice of a tile that begins at `starts`."""

    name = "tile.extract_slice"
    starts = attr_def(DenseArrayBase)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_part(self.starts.get_values(), self.source, self.result)


@irdl_op_definition
class InsertSliceOp(Op):
    """The tile with `part` in place of such a slice."""

    name = "tile.insert_slice"
    starts = attr_def(DenseArrayBase)
    source = operand_def(TileType)
    part = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_part(self.starts.get_values(), self.source, self.part)


def _verify_part(starts: Sequence[int | float], whole: SSAValue, part: SSAValue) -> None:
    shape = shape_of(whole)
    require(len(starts) == len(shape) >= len(shape_of(part)), "one start for each axis")
    sides = zip(starts, padded_shape(part, len(shape)), shape, strict=True)
    require(all(0 <= start <= size - length for start, length, size in sides), "the slice lies inside the tile")


@irdl_op_definition
class AllocOp(Op):
    """A buffer of the CTA with undefined contents, for a tile variable that the program indexes."""

    name = "tile.alloc"
    result = result_def(MemoryType)


@irdl_op_definition
class FlatOp(Op):
    """A memory of constant shape, seen as [1, n] in row-major order."""

    name = "tile.flat"
    memory = operand_def(MemoryType)
    result = result_def(MemoryType)
    traits = traits_def(Pure())


@irdl_op_definition
class WindowOp(Op):
    """A tensor whose slices are also masked outside `lows[d] <= position < highs[d]`. Positions do not shift."""

    name = "tile.window"
    memory = operand_def(MemoryType)
    lows = var_operand_def()
    highs = var_operand_def()
    result = result_def(MemoryType)
    irdl_options = (AttrSizedOperandSegments(),)
    traits = traits_def(Pure())


@irdl_op_definition
class PickOp(Op):
    """A memory whose position i on `axis` is `ids[0, i]`, masked at its edges. Its slices take all the ids.

    i is the slice's own position on the axis `leader`. That is `axis` itself, unless a pass has joined the two.
    """

    name = "tile.pick"
    axis = attr_def(IntegerAttr)
    leader = attr_def(IntegerAttr)
    memory = operand_def(MemoryType)
    ids = operand_def(TileType)
    result = result_def(MemoryType)
    traits = traits_def(Pure())


ViewOp = FlatOp | WindowOp | PickOp


class SliceOp(Op):
    """An access to a slice of `memory` that starts at `offsets`.

    Axis d of the tile walks axis `axes[d]` of the memory, or none if that is -1. The slice has
    length 1 on the memory's other axes. A slice of a tensor is masked; one of a buffer is not.
    """

    axes_attr = attr_def(DenseArrayBase, attr_name="axes")

    if TYPE_CHECKING:  # each op declares these itself, as xdsl 0.75 puts inherited operands last
        memory: SSAValue
        offsets: tuple[SSAValue, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(int(axis) for axis in self.axes_attr.get_values())

    @property
    def tile(self) -> SSAValue:
        return self.results[0] if self.results else self.operands[-1]

    @property
    def lengths(self) -> tuple[int, ...]:
        """The slice's length on each axis of the memory."""
        walked = dict(zip(self.axes, shape_of(self.tile), strict=True))
        return tuple(walked.get(axis, 1) for axis in range(len(self.offsets)))

    def walker(self, axis: int) -> int | None:
        """The tile's axis, from the last as -1, that walks this one of the memory."""
        return self.axes.index(axis) - len(self.axes) if axis in self.axes else None

    def verify_(self) -> None:
        memory = memory_of(self.memory)
        require(len(self.offsets) == len(memory.shape), "one offset for each axis")
        require(dtype_of(self.tile) == memory.dtype, "the tile has the memory's type")
        require(math.prod(self.lengths) == elements_of(self.tile), "every long axis walks the memory")


@irdl_op_definition
class LoadOp(SliceOp):
    """The slice's elements, with 0 for masked ones."""

    name = "tile.load"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    result = result_def(TileType)


@irdl_op_definition
class StoreOp(SliceOp):
    """Writes `value` to the slice, or combines each element with memory by `atomic`: `add`, `max` or `min`."""

    name = "tile.store"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    value = operand_def(TileType)
    atomic = opt_attr_def(StringAttr)

    @property
    def update(self) -> str | None:
        return self.atomic.data if self.atomic else None


@irdl_op_definition
class GetOp(Op):
    """One element, not masked."""

    name = "tile.get"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    result = result_def()


@irdl_op_definition
class SetOp(Op):
    """Writes one element, not masked: once for the CTA, or under `per_thread` in each thread that gets here."""

    name = "tile.set"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    value = operand_def()
    per_thread = opt_attr_def(UnitAttr)


@irdl_op_definition
class GatherOp(Op):
    """memory[positions[..]], not masked, of an [n] or [1, n] memory. `positions` is `i32` or `i64`."""

    name = "tile.gather"
    memory = operand_def(MemoryType)
    positions = operand_def(TileType)
    result = result_def(TileType)


@irdl_op_definition
class WithinOp(Op):
    """The author's promise that `0 <= start` and `start + length <= limit`. Only `cpu` tests it."""

    name = "tile.within"
    start = operand_def()
    length = operand_def()
    limit = operand_def()
    what = attr_def(StringAttr)  # for the message, such as "axis 0 of `v`"
