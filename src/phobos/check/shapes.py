"""Asking for a shape, changing one, and making a tile of one, mostly in PyTorch's spellings."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from phobos.check import places, steps, tiles, views
from phobos.check.arithmetic import Operand, assignable, calculate
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import (
    Computed,
    Constant,
    Entity,
    Size,
    Tile,
    Tuple,
    Value,
    Variable,
    View,
    counted,
    describe,
    has_axes,
    shape_text,
)
from phobos.dtypes import BOOL, F32, I32, I64, DType
from phobos.syntax import tree


def reshaped(cx: Context, value: Value, shape: Sequence[int]) -> Computed:
    views.check_tile_size(cx, shape)
    tile = tiles.compute(cx, value)
    return replace(tile, shape=tuple(shape), ssa=cx.builder.reshape(tile.ssa, shape))


def plain_subscripts(cx: Context, base: Entity, expr: tree.Subscript) -> tuple[list[tree.Expr | tree.Range], list[int]]:
    """The subscripts without `None` and `...`, or none if they take all of `base`. And the result's new axes."""
    plain = [item for item in expr.subscripts if isinstance(item, tree.Expr | tree.Range)]
    if len(plain) == len(expr.subscripts):
        return plain, []
    text, items = cx.text(expr.base), list(expr.subscripts)
    if not has_axes(base):
        help = (
            "`ph.arange(n)` has a shape"
            if isinstance(base, Tile) and not base.shape
            else "a scalar broadcasts by itself"
        )
        raise cx.error(f"{text} is {describe(base)}, which has no axes", help, expr.span)
    dots = [position for position, item in enumerate(items) if isinstance(item, tree.OtherAxes)]
    missing = len(base.shape) - len(plain)
    if missing < 0 or len(dots) > 1:
        message = f"{text} is {shape_text(base.shape)}, but has {counted(len(plain), 'subscript')}"
        raise cx.error("only one subscript can be `...`" if missing >= 0 else message, span=expr.span)
    if missing and not dots and plain and base.shape[0] == 1 and isinstance(items[-1], tree.NewAxis):
        message = f"{text} is {shape_text(base.shape)}, so this `None` does not come after its last axis"
        help = "a point keeps its axis, as in `X[i, :]`; write `.T` for a column, or `[..., None]`"
        cx.warn(cx.site_at(expr.span), "axis", message, help)
    elif missing and not dots and isinstance(base, View) and -1 in base.points and isinstance(items[-1], tree.NewAxis):
        message = f"{text} is already {shape_text(base.shape)}, so this `None` makes one more axis"
        cx.warn(cx.site_at(expr.span), "axis", message, "a point keeps its axis, so `X[:, j]` is a column as it is")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [tree.Range(expr.span, None)] * missing
    new_axes = [position for position, item in enumerate(items) if isinstance(item, tree.NewAxis)]
    plain = [item for item in items if isinstance(item, tree.Expr | tree.Range)]
    takes_all = all(isinstance(item, tree.Range) and item == tree.Range(item.span, None) for item in plain)
    return [] if takes_all else plain, new_axes


def with_axes(cx: Context, entity: Entity, new_axes: Sequence[int], text: str) -> Value:
    """`new_axes` are positions in the result, in rising order."""
    assert isinstance(entity, Tile | Variable)
    value = replace(entity, is_element=False) if isinstance(entity, View) else places.read(cx, entity, text)
    assert isinstance(value, Tile)
    shape = list(tiles.own_shape(cx, value))
    for axis in new_axes:
        shape.insert(axis, 1)
    return reshaped(cx, value, shape)


def _sizes(call: Call) -> tuple[Size, ...]:
    entity = call.entities[0]
    if views.has_no_axes(entity):
        return ()
    if not has_axes(entity):
        raise call.cx.error(f"{call} takes a tile or a tensor, but {call.text(0)} is {describe(entity)}")
    return entity.shape


def axis_of(call: Call, axis: int, rank: int) -> int:
    """Counted from the first, among `rank` axes."""
    if not -rank <= axis < rank:
        raise call.cx.error(f"{call.text(0)} is {shape_text(_sizes(call))}, which has no axis {axis}")
    return axis % rank


def shape(call: Call) -> Tuple:
    return Tuple(tuple(map(call.cx.size_value, _sizes(call))))


def size(call: Call) -> Entity:
    if len(call) == 1:
        return shape(call)
    if isinstance(entity := call.entities[0], Tuple):  # `len(x.shape)`
        return call.cx.integer(len(entity.items))
    return shape(call).items[axis_of(call, call.constant(1, "an axis"), len(_sizes(call)))]


def rank(call: Call) -> Value:
    return call.cx.integer(len(_sizes(call)))


def count(call: Call) -> Value:
    return functools.reduce(functools.partial(calculate, call.cx, "mul"), map(call.cx.size_value, _sizes(call) or [1]))


def reshape(call: Call) -> Value:
    cx, tile = call.cx, tiles.compute(call.cx, call.tile(0).value)
    total, sizes = math.prod(tiles.own_shape(cx, tile)), call.integers(range(1, len(call)), "a size")
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0 and total % known == 0:
        sizes[sizes.index(-1)] = total // known
    if math.prod(sizes) != total or not sizes:
        had, wanted = shape_text(tile.shape), shape_text(tuple(sizes))
        raise cx.error(f"{call.text(0)} is {had}, with {total} elements, which do not fill {wanted}")
    return reshaped(cx, tile, sizes)


def flatten(call: Call) -> Value:
    tile = tiles.compute(call.cx, call.tile(0).value)
    sizes, ends = tiles.own_shape(call.cx, tile), []
    for name, default in ("start_dim", 0), ("end_dim", -1):
        position = call.position(name)
        ends.append(axis_of(call, default if position is None else call.constant(position, "an axis"), len(sizes)))
    first, last = ends
    if first > last:
        raise call.cx.error(f"{call} starts at axis {first}, which comes after its end, axis {last}")
    return reshaped(call.cx, tile, [*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :]])


def unsqueeze(call: Call) -> Value:
    axis = axis_of(call, call.constant(1, "an axis"), len(_sizes(call)) + 1)
    return with_axes(call.cx, call.entities[0], [axis], call.text(0))


def squeeze(call: Call) -> Value:
    tile = tiles.compute(call.cx, call.tile(0).value)
    sizes = tiles.own_shape(call.cx, tile)
    axes = [axis_of(call, call.constant(1, "an axis"), len(sizes))] if len(call) > 1 else range(len(sizes))
    return narrowed(call.cx, tile, [size for axis, size in enumerate(sizes) if size > 1 or axis not in axes])


def narrowed(cx: Context, tile: Computed, sizes: Sequence[int]) -> Value:
    """The tile without some axes of size 1. With none left it is a scalar, which every thread reads from a buffer."""
    if sizes:
        return reshaped(cx, tile, sizes)
    single = tiles.compute(cx, reshaped(cx, tile, [1]), tile.dtype)
    return views.read_element(cx, views.allocate(cx, tile.dtype, [1], "the result", single.ssa))


def swap_axes(call: Call) -> Value:
    sizes = _sizes(call)
    first, second = sorted(axis_of(call, axis, len(sizes)) for axis in call.integers((1, 2), "an axis"))
    if first == second:
        return call[0].value
    order = [{first: second, second: first}.get(axis, axis) for axis in range(len(sizes))]
    return permuted(call.cx, tiles.compute(call.cx, call.tile(0).value), order)


def permuted(cx: Context, tile: Computed, order: Sequence[int]) -> Computed:
    moved = cx.builder.permute(tile.ssa, [axis - len(order) for axis in order])
    return replace(tile, shape=tuple(tile.shape[axis] for axis in order), ssa=moved)


def filled(call: Call, sizes: Sequence[int], fill: Operand, default: DType) -> Value:
    position = call.position("dtype")
    dtype = default if position is None else call.dtype(position)
    if dtype == BOOL and isinstance(fill.value, Constant):
        fill = replace(fill, value=Constant(BOOL, BOOL, int(fill.value.number != 0)))
    if not sizes:
        return assignable(call.cx, fill, dtype)
    return Computed(dtype, dtype, tuple(sizes), tiles.filled(call.cx, fill, dtype, tuple(sizes), str(call)))


def constant_tile(number: int, call: Call) -> Value:
    """`zeros` and `ones`."""
    return filled(call, call.integers([0], "a tile's size"), Operand(call.cx.integer(number), call.node.span), F32)


def typed_fill(fill: Operand) -> tuple[Operand, DType]:
    """An integer constant fills an `i32` tile if it fits, and else an `i64` one, whatever the width of the index."""
    value = fill.value
    if not (isinstance(value, Constant) and value.dtype.kind == "int"):
        return fill, value.dtype
    if value.whole is not None and not -(2**31) <= value.whole < 2**31:
        return replace(fill, value=Constant(I64, I64, value.whole, from_i64=True)), I64
    return fill, I32 if -(2**31) <= value.number < 2**31 else value.dtype


def full(call: Call) -> Value:
    fill = call.scalar(1)
    return filled(call, call.integers([0], "a tile's size"), *typed_fill(fill))


def filled_like(number: int | None, call: Call) -> Value:
    """`number` is None where the call gives the value."""
    like = call.tile(0).value
    assert isinstance(like, Tile)
    fill = call.scalar(1) if number is None else Operand(call.cx.integer(number), call.node.span)
    return filled(call, tiles.own_shape(call.cx, like), fill, like.dtype)


def arange(call: Call) -> Value:
    cx, bounds = call.cx, [call.integer(position, "a bound of `arange`") for position in range(len(call))]
    if "step" in call.names and "end" not in call.names:
        raise cx.error(f"{call} with a step needs both bounds", "write `ph.arange(0, n, step)`")
    start, end = bounds[:2] if len(bounds) > 1 else (cx.integer(0), bounds[0])
    step = steps.step_of(cx, call[2]) if len(bounds) > 2 else 1
    length = views.length_of(cx, views.Cut(call.node.span, start, end, step=step), 0)
    if not isinstance(length, int):
        cx.ask_for_extents(length)
        help = "a tile needs a constant length, as in `at + arange(64)`"
        raise cx.error("the length of this `arange` is known only at run time", help)
    views.check_tile_size(cx, [length])
    positions: Value = Computed(I32, I32, (length,), cx.builder.iota(-1, length))
    positions = calculate(cx, "mul", positions, step) if step != 1 else positions
    return calculate(cx, "add", positions, start) if len(bounds) > 1 else positions
