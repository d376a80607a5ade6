"""`reduce` and `scan` along an axis, by the author's function.

The function is inlined once, on stand-ins that are tiles of one element. So it has the arithmetic of tiles, in which an
`i32` stays an `i32` whatever the index's width. What it computes from the stand-ins becomes the op's combiner. What it
computes from scalars alone stays in the kernel, and is captured.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects import arith
from xdsl.ir import Block, Operation, SSAValue

from phobos.check import axes, folds, functions, places, tiles, views
from phobos.check.arithmetic import Operand, check_shapes, computed_in, convert, joint_shape, shape_of
from phobos.check.calls import Call
from phobos.check.context import Context, site_of
from phobos.check.values import Binding, Computed, Entity, Function, Size, Tile, Tuple, Value, counted, describe
from phobos.dtypes import F32, F64, DType
from phobos.ir import types
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombinedOp, Combiner, is_combiner_step
from phobos.syntax import tree

_ONE_ELEMENT = (1,)


def reduce(call: Call) -> Entity:
    sources, combiner, captures = _prepare(call)
    shape, values = list(tiles.own_shape(call.cx, sources[0])), [source.ssa for source in sources]
    chosen = folds.chosen_axes(call, sources[0])
    for axis in sorted(chosen, reverse=True):  # so that the order is row-major
        values = call.cx.builder.fold(combiner, values, axis - len(shape), captures)
        shape[axis] = 1
    results = [replace(source, shape=tuple(shape), ssa=ssa) for source, ssa in zip(sources, values, strict=True)]
    return _one_or_tuple([folds.with_kept_axes(call, result, chosen) for result in results])


def scan(call: Call) -> Entity:
    sources, combiner, captures = _prepare(call)
    axis = folds.chosen_axis(call, sources[0]) - len(sources[0].shape)
    values = [source.ssa for source in sources]
    values = call.cx.builder.scan(combiner, values, axis, captures, reverse=axes.flag(call, "reverse"))
    return _one_or_tuple([replace(source, ssa=ssa) for source, ssa in zip(sources, values, strict=True)])


def _one_or_tuple(results: Sequence[Value]) -> Entity:
    return Tuple(tuple(results)) if results[1:] else results[0]


def _prepare(call: Call) -> tuple[list[Computed], Combiner, list[SSAValue]]:
    """The tiles in one shape, the combiner, and its captures."""
    last, function = len(call) - 1, call.entities[-1]
    if not isinstance(function, Function):
        message = f"{call} takes a `fn` as its last argument, but {call.text(last)} is {describe(function)}"
        raise call.cx.error(message, "the axis goes by its name: `<axis 0>` or, in Python, `axis=0`")
    operands = [operand for position in range(last) for operand in call.items(position)]
    if (count := len(function.definition.parameters)) != 2 * len(operands):
        message = f"{call} is given {counted(len(operands), 'tile')}, so {call.text(last)} must take"
        help = "it takes the left value of each tile, and then the right value of each"
        raise call.cx.error(f"{message} {2 * len(operands)} parameters, not {count}", help)
    sources = _in_one_shape(call, operands)
    return sources, *_Tracer(call, operands, [source.held for source in sources]).trace(function)


def _in_one_shape(call: Call, operands: Sequence[Operand]) -> list[Computed]:
    """Halves are combined in `f32`, and are rounded when the result is assigned.

    A float scalar beside an `f64` is one too, or the powers of a decay such as 0.9 would have only `f32`'s digits.
    """
    cx, joint = call.cx, tuple[Size, ...]()
    check_shapes(cx, operands)
    for operand in operands:
        own = tiles.own_shape(cx, operand.value) if isinstance(operand.value, Tile) else ()
        joint = joint_shape(cx, joint, own) or ()
    if not joint:
        raise cx.error(f"{call} takes a tile with a shape, but {operands[0].described}")
    shape, found = tuple(size for size in joint if isinstance(size, int)), []
    views.check_tile_size(cx, shape)
    has_f64 = any(operand.value.dtype == F64 for operand in operands)
    for operand in operands:
        dtype = F32 if operand.value.dtype.is_fp8 else operand.value.dtype
        if has_f64 and dtype.is_float and not isinstance(operand.value, Tile):
            dtype = F64
        value = convert(cx, operand.value, computed_in(dtype))
        ssa = cx.builder.broadcast(tiles.emit(cx, value, tiles.Frame(shape)), shape)
        found.append(Computed(dtype, value.held, shape, ssa))
    return found


class _Tracer:
    def __init__(self, call: Call, operands: Sequence[Operand], dtypes: Sequence[DType]) -> None:
        self.call, self.operands, self.dtypes = call, operands, dtypes
        self.cx: Context = call.cx
        self.name = call.text(len(call) - 1)
        self.traced = Block(arg_types=[types.value_type(dtype, _ONE_ELEMENT) for dtype in (*dtypes, *dtypes)])
        self.block = Block(arg_types=[types.value_type(dtype) for dtype in (*dtypes, *dtypes)])
        self.scalars: dict[SSAValue, SSAValue] = dict(zip(self.traced.args, self.block.args, strict=True))
        self.captures: list[SSAValue] = []

    def trace(self, function: Function) -> tuple[Combiner, list[SSAValue]]:
        cx, before = self.cx, [variable.ssa for variable in self.cx.variables]
        with cx.builder.inside(self.traced):
            results = self._results(function)
        for variable, old in zip(cx.variables, before, strict=True):
            if variable.ssa is not old:
                raise cx.error(f"{self.name} assigns `{variable.name}`, but it may only compute its result")
        for op in list(self.traced.ops):
            if self._is_for_each_pair(op):
                self._add_step(op)
            else:
                cx.builder.insert(self.traced.detach_op(op))
        self.block.add_op(CombinedOp.create(operands=[self._scalar(result) for result in results]))
        self.traced.drop_all_references()
        return Combiner.of(self.block), self.captures

    def _results(self, function: Function) -> list[SSAValue]:
        cx, span, count = self.cx, self.call.node.args[-1].span, len(self.operands)
        names = [tree.Name(operand.span, f"stand-in {at}") for at, operand in enumerate([*self.operands] * 2)]
        with cx.scoped():
            for name, stand_in in zip(names, self.traced.args, strict=True):
                dtype = types.dtype_of(stand_in)
                cx.scope[name.name] = Binding(Computed(dtype, dtype, _ONE_ELEMENT, stand_in), name.span)
            given = functions.call(cx, function, replace(self.call.node, args=tuple(names), options=()))
        items = given.items if isinstance(given, Tuple) else () if given is None else (given,)
        if len(items) != count:
            wanted = f"a tuple of {count} values" if count > 1 else "one value"
            message = f"{self.call} is given {counted(count, 'tile')}, so {self.name} must give {wanted}"
            help = "write it as in `fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)`"
            raise cx.error(f"{message}, not {len(items) or 'none'}", help)
        results = []
        for item, operand, dtype in zip(items, self.operands, self.dtypes, strict=True):
            value = places.read(cx, item, self.name)
            if set(shape_of(value)) - {1}:
                raise self._uses_a_tile()
            if value.dtype.is_float and not dtype.is_float:
                message = f"{self.name} gives an `{value.dtype}` for {operand}, which holds `{dtype}`"
                raise cx.error(message, f"convert the tile first, as in `f32({operand.span.text})`")
            results.append(tiles.filled(cx, Operand(value, span), dtype, _ONE_ELEMENT, self.name))
        return results

    def _uses_a_tile(self) -> Exception:
        help = f"besides its parameters it may use scalars; give the tile to {self.call} too, and pass it on"
        return self.cx.error(f"{self.name} combines single elements, but it uses a tile", help)

    def _is_for_each_pair(self, op: Operation) -> bool:
        uses_pair = any(value in self.scalars for inner in op.walk() for value in inner.operands)
        if is_combiner_step(op):
            return uses_pair or types.shape_of(op.results[0]) == types.tile_shape(_ONE_ELEMENT)
        if uses_pair or not (op.results or isinstance(op, ops.WithinOp)):
            message = f"{self.call} takes a function that only computes elementwise, and {self.name} does more here"
            raise site_of(op).error(message, "choose with `where(c, a, b)`, and load and store outside the function")
        return False

    def _add_step(self, op: Operation) -> None:
        args, result = [self._scalar(operand) for operand in op.operands], op.results[0]
        if isinstance(op, ops.ElementwiseOp) and op.fn.data == "copy":
            self.scalars[result] = args[0]
            return
        scalar = types.value_type(types.dtype_of(result))
        step = type(op).create(operands=args, result_types=[scalar], attributes=op.attributes)
        self.block.add_op(step)
        self.scalars[result] = step.results[0]

    def _scalar(self, value: SSAValue) -> SSAValue:
        """What stands for the value in the combiner."""
        if value in self.scalars:
            return self.scalars[value]
        if types.is_tile(value):
            raise self._uses_a_tile()
        if isinstance(value.owner, arith.ConstantOp):
            self.block.add_op(constant := arith.ConstantOp(value.owner.value))
            return constant.result
        if value not in self.captures:
            self.captures.append(value)
            self.block.insert_arg(value.type, len(self.block.args))
        return self.block.args[2 * len(self.dtypes) + self.captures.index(value)]
