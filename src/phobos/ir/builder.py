"""Builds ops at an insertion point, each with the current source location."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from xdsl.dialects import arith, builtin, scf
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from phobos.diagnostics import Span
from phobos.dtypes import BOOL, F32, I32, I64, DType
from phobos.ir.kernel import location_of
from phobos.ir.syntax import YieldOp
from phobos.ir.tile import ops, shapes
from phobos.ir.tile.folds import Combiner, CombinerAttr, FoldOp, ScanOp, combiner_for
from phobos.ir.tile.functions import FUNCTIONS
from phobos.ir.types import Memory, MemoryType, dtype_of, memory_of, padded_shape, shape_of, tile_shape, value_type

OpT = TypeVar("OpT", bound=Operation)


def integer(value: int) -> IntegerAttr:
    return IntegerAttr(value, builtin.i64)


def integers(values: Sequence[int]) -> DenseArrayBase:
    return DenseArrayBase.from_list(builtin.i32, list(values))


def flag(name: str, present: bool) -> dict[str, Attribute]:
    return {name: UnitAttr()} if present else {}


def wrap(value: int, bits: int) -> int:
    """The signed integer with the low `bits` bits of `value`."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def constant_of(value: SSAValue) -> int | float | None:
    """The number, if `value` is a scalar constant. A bool is 0 or 1."""
    if not isinstance(value.owner, arith.ConstantOp):
        return None
    attribute = value.owner.value
    assert isinstance(attribute, IntegerAttr | FloatAttr)
    number = attribute.value.data
    return int(number != 0) if dtype_of(value) == BOOL else number


def slice_axes(lengths: Sequence[int]) -> tuple[int, ...]:
    """The `axes` of a plain slice, whose tile has the shape `tile_shape(lengths)`."""
    rank = len(tile_shape(lengths))
    return tuple(max(axis, -1) for axis in range(len(lengths) - rank, len(lengths)))


class Builder:
    """Appends to `block`, or inserts before the op `anchor` in it."""

    def __init__(self, block: Block, anchor: Operation | None = None) -> None:
        self.block = block
        self.anchor = anchor
        self.location = anchor.location if anchor else builtin.UnknownLoc()

    @classmethod
    def before(cls, op: Operation) -> Builder:
        assert op.parent
        return cls(op.parent, op)

    @classmethod
    def after(cls, op: Operation) -> Builder:
        assert op.parent
        builder = cls(op.parent, op.next_op)
        builder.location = op.location
        return builder

    def at(self, span: Span) -> Builder:
        self.location = location_of(span)
        return self

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Appends to `block` meanwhile."""
        outer = self.block, self.anchor
        self.block, self.anchor = block, None
        try:
            yield
        finally:
            self.block, self.anchor = outer

    def insert(self, op: OpT) -> OpT:
        if isinstance(op.location, builtin.UnknownLoc):
            op.location = self.location
        if self.anchor:
            self.block.insert_op_before(op, self.anchor)
        else:
            self.block.add_op(op)
        return op

    def move(self, *moved: Operation) -> None:
        """Takes the ops from where they stand, and inserts them here."""
        for op in moved:
            op.detach()
            self.insert(op)

    def make(
        self,
        kind: type[OpT],
        operands: Sequence[SSAValue] = (),
        results: Sequence[Attribute] = (),
        /,
        **attrs: Attribute,
    ) -> OpT:
        return self.insert(kind.create(operands=operands, result_types=results, attributes=attrs))

    def constant(self, value: int | float, dtype: DType) -> SSAValue:
        """Integers wrap. A narrow float or an unsigned constant is a conversion of a wider one."""
        if dtype.is_narrow or dtype.kind == "uint":
            return self.convert(self.constant(value, F32 if dtype.is_narrow else I64), dtype)
        kind = value_type(dtype)
        if isinstance(kind, builtin.IntegerType):
            return self.insert(arith.ConstantOp(IntegerAttr(wrap(int(value), dtype.bits), kind))).result
        assert isinstance(kind, builtin.Float32Type | builtin.Float64Type)
        with np.errstate(over="ignore"):
            return self.insert(arith.ConstantOp(FloatAttr(float(dtype.numpy.type(value)), kind))).result

    def elementwise(
        self, fn: str, *args: SSAValue, dtype: DType | None = None, shape: Sequence[int] | None = None
    ) -> SSAValue:
        """`dtype` is the result's type, for a conversion. `shape` defaults to the operands' broadcast shape."""
        dtype = dtype or (BOOL if FUNCTIONS[fn].result == "bool" else dtype_of(args[-1]))
        if shape is None:
            shape = np.broadcast_shapes(*map(shape_of, args))
        return self.make(ops.ElementwiseOp, args, [value_type(dtype, shape)], fn=StringAttr(fn)).result

    def convert(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if dtype_of(value) == dtype else self.elementwise("convert", value, dtype=dtype)

    def broadcast(self, value: SSAValue, shape: Sequence[int]) -> SSAValue:
        return value if shape_of(value) == tile_shape(shape) else self.elementwise("copy", value, shape=shape or (1,))

    def fill(self, number: int | float, dtype: DType, shape: Sequence[int]) -> SSAValue:
        return self.broadcast(self.constant(number, dtype), shape)

    def context(self, field: str, index: DType) -> SSAValue:
        return self.make(ops.ContextOp, (), [value_type(index)], field=StringAttr(field)).result

    def extent(self, name: str, index: DType) -> SSAValue:
        return self.make(ops.ExtentOp, (), [value_type(index)], extent=StringAttr(name)).result

    def iota(self, axis: int, size: int) -> SSAValue:
        """0 to `size` - 1 along the negative `axis`, with size 1 on the axes after it."""
        shape = (size,) + (1,) * (-axis - 1)
        if size == 1:
            return self.fill(0, I32, shape)
        return self.make(ops.IotaOp, (), [value_type(I32, shape)], axis=integer(axis)).result

    def reduce(self, kind: str, source: SSAValue, axis: int = -1) -> SSAValue:
        shape = list(shape_of(source))
        if -axis > len(shape):  # a leading axis of size 1, which tiles leave out
            return self.fill(0, I32, shape) if kind == "argmax" else source
        shape[axis] = 1
        result = value_type(I32 if kind == "argmax" else dtype_of(source), shape)
        return self.make(ops.ReduceOp, [source], [result], kind=StringAttr(kind), axis=integer(axis)).result

    def fold(
        self, combiner: Combiner, sources: Sequence[SSAValue], axis: int, captures: Sequence[SSAValue] = ()
    ) -> list[SSAValue]:
        shape = list(shape_of(sources[0]))
        if -axis > len(shape) or shape[axis] == 1:
            return list(sources)
        shape[axis] = 1
        results = [value_type(dtype_of(source), shape) for source in sources]
        op = self.make(FoldOp, [*sources, *captures], results, axis=integer(axis), combiner=CombinerAttr(combiner))
        return list(op.outs)

    def scan(
        self,
        combiner: Combiner,
        sources: Sequence[SSAValue],
        axis: int,
        captures: Sequence[SSAValue] = (),
        reverse: bool = False,
    ) -> list[SSAValue]:
        shape = shape_of(sources[0])
        if -axis > len(shape) or shape[axis] == 1:
            return list(sources)
        attributes = {"axis": integer(axis), "combiner": CombinerAttr(combiner), **flag("reverse", reverse)}
        return list(self.make(ScanOp, [*sources, *captures], [source.type for source in sources], **attributes).outs)

    def running(self, kind: str, source: SSAValue, axis: int, reverse: bool = False) -> SSAValue:
        """The running `sum`, `prod`, `max` or `min`."""
        return self.scan(combiner_for(kind, dtype_of(source)), [source], axis, reverse=reverse)[0]

    def transpose(self, source: SSAValue) -> SSAValue:
        return self.make(ops.TransposeOp, [source], [value_type(dtype_of(source), shape_of(source)[::-1])]).result

    def permute(self, source: SSAValue, order: Sequence[int]) -> SSAValue:
        """Axis d of the result is the negative axis `order[d]` of the source. Moving unit axes is only a reshape."""
        shape = padded_shape(source, len(order))
        long_axes = [axis for axis in order if shape[axis] > 1]
        if long_axes != (before := sorted(long_axes)):
            source = self.reshape(source, [shape[axis] for axis in before])
            moves = {"order": integers([before.index(axis) - len(before) for axis in long_axes])} if before[2:] else {}
            kind = value_type(dtype_of(source), [shape[axis] for axis in long_axes])
            source = self.make(ops.TransposeOp, [source], [kind], **moves).result
        return self.reshape(source, [shape[axis] for axis in order])

    def flip(self, source: SSAValue, axis: int) -> SSAValue:
        """Reverses the negative `axis`."""
        if padded_shape(source, -axis)[axis] == 1:
            return source
        return self.make(shapes.FlipOp, [source], [source.type], axis=integer(axis)).result

    def concat(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        """Joins the parts along the negative `axis`."""
        if len(parts) == 1:
            return parts[0]
        shape = list(padded_shape(parts[0], -axis))
        shape[axis] = sum(padded_shape(part, -axis)[axis] for part in parts)
        return self.make(shapes.ConcatOp, parts, [value_type(dtype_of(parts[0]), shape)], axis=integer(axis)).result

    def extract_slice(self, source: SSAValue, starts: Sequence[int], lengths: Sequence[int]) -> SSAValue:
        if tile_shape(lengths) == shape_of(source):
            return source
        kind, own = value_type(dtype_of(source), lengths), (0, *starts)[-len(shape_of(source)) :]
        return self.make(ops.ExtractSliceOp, [source], [kind], starts=integers(own)).result

    def insert_slice(self, source: SSAValue, starts: Sequence[int], part: SSAValue) -> SSAValue:
        if shape_of(part) == shape_of(source):
            return part
        own = (0, *starts)[-len(shape_of(source)) :]
        return self.make(ops.InsertSliceOp, [source, part], [source.type], starts=integers(own)).result

    def reshape(self, source: SSAValue, shape: Sequence[int]) -> SSAValue:
        if shape_of(source) == tile_shape(shape):
            return source
        return self.make(ops.ReshapeOp, [source], [value_type(dtype_of(source), shape)]).result

    def dot(self, a: SSAValue, b: SSAValue, acc: SSAValue, tf32: bool = False) -> SSAValue:
        return self.make(ops.DotOp, [a, b, acc], [acc.type], **flag("tf32", tf32)).result

    def alloc(self, dtype: DType, shape: Sequence[int]) -> SSAValue:
        return self.make(ops.AllocOp, (), [MemoryType(Memory(tuple(shape), dtype, "shared"))]).result

    def flat(self, memory: SSAValue) -> SSAValue:
        kind = memory_of(memory)
        size = math.prod(map(int, kind.shape))
        return self.make(ops.FlatOp, [memory], [MemoryType(Memory((1, size), kind.dtype, kind.space))]).result

    def window(self, memory: SSAValue, lows: Sequence[SSAValue], highs: Sequence[SSAValue]) -> SSAValue:
        return self.insert(ops.WindowOp.build(operands=[memory, lows, highs], result_types=[memory.type])).result

    def pick(self, memory: SSAValue, axis: int, ids: SSAValue, leader: int | None = None) -> SSAValue:
        axes = {"axis": integer(axis), "leader": integer(axis if leader is None else leader)}
        return self.make(ops.PickOp, [memory, ids], [memory.type], **axes).result

    def shifted(self, offsets: Sequence[SSAValue], by: Mapping[int, int]) -> list[SSAValue]:
        """A slice's offsets, with a constant added on some axes."""
        return [
            self.elementwise("add", offset, self.constant(by[axis], dtype_of(offset))) if by.get(axis) else offset
            for axis, offset in enumerate(offsets)
        ]

    def load(
        self, memory: SSAValue, offsets: Sequence[SSAValue], lengths: Sequence[int], axes: Sequence[int] | None = None
    ) -> SSAValue:
        """`lengths` has one entry for each axis of the memory."""
        axes = slice_axes(lengths) if axes is None else axes
        result = value_type(dtype_of(memory), [lengths[axis] if axis >= 0 else 1 for axis in axes])
        return self.make(ops.LoadOp, [memory, *offsets], [result], axes=integers(axes)).result

    def store(
        self,
        memory: SSAValue,
        offsets: Sequence[SSAValue],
        value: SSAValue,
        axes: Sequence[int] | None = None,
        atomic: str | None = None,
    ) -> ops.StoreOp:
        """By default the tile's axes are the memory's last ones."""
        if axes is None:
            axes = [max(axis, -1) for axis in range(len(offsets) - len(shape_of(value)), len(offsets))]
        update = {"atomic": StringAttr(atomic)} if atomic else {}
        return self.make(ops.StoreOp, [memory, *offsets, value], axes=integers(axes), **update)

    def get(self, memory: SSAValue, offsets: Sequence[SSAValue]) -> SSAValue:
        return self.make(ops.GetOp, [memory, *offsets], [value_type(dtype_of(memory))]).result

    def set(self, memory: SSAValue, offsets: Sequence[SSAValue], value: SSAValue, per_thread: bool = False) -> None:
        self.make(ops.SetOp, [memory, *offsets, value], **flag("per_thread", per_thread))

    def gather(self, memory: SSAValue, positions: SSAValue) -> SSAValue:
        return self.make(ops.GatherOp, [memory, positions], [value_type(dtype_of(memory), shape_of(positions))]).result

    def within(self, start: SSAValue, length: SSAValue, limit: SSAValue, what: str) -> None:
        self.make(ops.WithinOp, [start, length, limit], what=StringAttr(what))

    def loop(self, low: SSAValue, high: SSAValue, step: SSAValue, carried: Sequence[SSAValue] = ()) -> scf.ForOp:
        """An `scf.for` with an empty body, for the caller to fill and end with `finish`."""
        body = Block(arg_types=[low.type, *(value.type for value in carried)])
        return self.insert(scf.ForOp(low, high, step, carried, body))

    def branch(self, condition: SSAValue, results: Sequence[Attribute] = ()) -> scf.IfOp:
        """An `scf.if` with two empty blocks, for the caller to fill and end with `finish`."""
        return self.insert(scf.IfOp(condition, results, Region(Block()), Region(Block())))

    @contextmanager
    def when(self, condition: SSAValue) -> Iterator[None]:
        """Inserts an `scf.if` with no results, and appends to its true side meanwhile."""
        branch = self.branch(condition)
        with self.inside(branch.false_region.block):
            self.finish()
        with self.inside(branch.true_region.block):
            yield
            self.finish()

    @contextmanager
    def region_op(self, kind: type[Operation], /, **attributes: Attribute) -> Iterator[None]:
        """Inserts a `pgpu` op that has one region, and appends to that meanwhile."""
        op = self.insert(kind.create(attributes=attributes, regions=[Region(Block())]))
        with self.inside(op.regions[0].block):
            yield
            self.make(YieldOp)

    def finish(self, *values: SSAValue) -> None:
        self.insert(scf.YieldOp(*values))
