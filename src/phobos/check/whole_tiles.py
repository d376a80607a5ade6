"""The built-ins that take a tile or a tensor as a whole: to reduce it, rearrange it or view it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from phobos.check import arithmetic, places, tiles, views
from phobos.check.arithmetic import assignable, check_number, computed_in, convert
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Entity, Tile, Value, View, describe, has_axes, shape_text
from phobos.dtypes import BF16, BOOL, F32, F64, I32, I64, U32
from phobos.ir.types import memory_of


def _summable(call: Call) -> tuple[Computed, int, int]:
    operand = call.tile(0)
    check_number(call.cx, operand, str(call))
    value = convert(call.cx, operand.value, F32) if operand.value.dtype.is_fp8 else operand.value
    return call.matrix(replace(operand, value=value), computed_in(value.dtype))


def matrix(call: Call) -> Value:
    tile, rows, cols = _summable(call)
    return replace(tile, shape=(rows, cols))


def _with_room(call: Call, tile: Computed) -> Computed:
    """`i8` and `i16` are added up in `i32`, so that an assignment to a wider type gets the whole sum."""
    if not tile.held.is_short:
        return tile
    return replace(tile, held=I32, ssa=call.cx.builder.convert(tile.ssa, I32))


def summed(cx: Context, tile: Computed, add_up: Callable[[Computed], Value]) -> Value:
    """A sum of `i32` elements comes with its twin, so that an assignment to `i64` gets the whole of it."""
    total = add_up(tile)
    if tile.dtype != I32 or not isinstance(total, Computed):
        return total
    return replace(total, wide=tiles.compute(cx, add_up(tiles.compute(cx, convert(cx, tile, I64)))))


def reduce(kind: str, axis: int, call: Call) -> Value:
    tile, rows, cols = _summable(call)
    shape = (rows, 1) if axis == -1 else (1, cols)

    def reduced(tile: Computed) -> Computed:
        dtype, held = (I32, I32) if kind == "argmax" else (tile.dtype, tile.held)
        return Computed(dtype, held, shape, call.cx.builder.reduce(kind, tile.ssa, axis))

    return summed(call.cx, _with_room(call, tile), reduced) if kind == "sum" else reduced(tile)


def cumsum(call: Call) -> Value:
    tile, rows, cols = _summable(call)
    cx, build, is_vector = call.cx, call.cx.builder, len(tile.shape) == 1

    def running(tile: Computed) -> Computed:
        shape, axis = (tile.shape, -1) if is_vector else ((rows, cols), -2)  # a vector's axis 0 is its row
        return replace(tile, shape=shape, ssa=build.running("sum", tile.ssa, axis))

    if rows == 1 and cols > 1 and not (is_vector or cx.in_library or cx.ones_may_vary):
        message = f"this `cumsum` does nothing: it runs along axis 0, and {call.text(0)} is [1, {cols}]"
        cx.warn(cx.site, "cumsum", message, "along a row, it is `cumsum<axis -1>(t)`, or in Python `t.cumsum(axis=-1)`")
    return summed(cx, _with_room(call, tile), running)


def tril(call: Call) -> Value:
    (tile, rows, cols), build = call.matrix(call.tile(0)), call.cx.builder
    below = build.elementwise("le", build.iota(-1, cols), build.iota(-2, rows))
    kept = build.elementwise("select", below, tile.ssa, build.constant(0, tile.held))
    return replace(tile, shape=(rows, cols), ssa=kept)


def transpose(call: Call) -> Value:
    operand = call.tile(0)
    tile, rows, cols = call.matrix(operand, operand.value.dtype)
    return replace(tile, shape=(cols, rows), ssa=call.cx.builder.transpose(tile.ssa))


def reshape(call: Call) -> Value:
    cx, operand = call.cx, call.tile(0)
    shape = tuple(call.constant(position, "a size in `reshape`") for position in range(1, len(call)))
    views.check_tile_size(cx, shape)
    tile = tiles.compute(cx, operand.value, operand.value.dtype)
    if (count := math.prod(tiles.own_shape(cx, tile))) != math.prod(shape):
        had, wanted = shape_text(tile.shape), shape_text(shape)
        raise cx.error(f"{operand} is {had}, with {count} elements, but {wanted} has {math.prod(shape)}")
    return replace(tile, shape=shape, ssa=cx.builder.reshape(tile.ssa, shape))


def flat(call: Call) -> Value:
    view = places.in_memory(call.cx, call.entities[0], call.text(0))
    views.constant_shape(call.cx, replace(view, site=call.cx.site))
    if not views.is_whole(call.cx, view):
        help = "copy the slice to a `var` first, or use `reshape`"
        raise call.cx.error(f"`flat` takes a whole tile or tensor, but {call.text(0)} is a slice", help)
    return views.flattened(call.cx, view)


def gather(call: Call) -> Value:
    cx, table, positions = call.cx, places.in_memory(call.cx, call.entities[0], call.text(0)), call[1]
    for size in table.shape[:-1]:
        cx.ask_for_extents(cx.size_value(size))
    if any(size != 1 for size in table.shape[:-1]):
        message = f"the table of `gather` is [n] or [1, n], but {call.text(0)} is {shape_text(table.shape)}"
        raise cx.error(message, "`flat(t)` makes one row of a tile")
    if positions.value.dtype.kind not in ("int", "uint"):
        raise cx.error(f"the positions of `gather` must be integers, but {positions.described}")
    if not isinstance(positions.value, Tile):
        cut = views.Cut(positions.span, arithmetic.as_index(cx, positions.value), is_point=True)
        return views.read_element(cx, views.slice_view(cx, table, [cut]))
    is_one_row = len(table.shape) == 1 or (len(table.shape) == 2 and memory_of(table.memory).shape[0] == 1)
    if not (is_one_row and views.is_dense(table)):
        copy = tiles.compute(cx, table)  # one row of a larger memory
        table = views.allocate(cx, table.dtype, tiles.own_shape(cx, copy)[-1:], table.name, copy.ssa)
    is_shifted = cx.form(table.offsets[-1]) != cx.form(0)
    may_be_far = views.is_tensor(table) and cx.index == I64 and (is_shifted or positions.value.dtype == U32)
    wide = convert(cx, positions.value, I64 if may_be_far or positions.value.dtype == I64 else I32)
    shifted = arithmetic.calculate(cx, "add", wide, table.offsets[-1]) if is_shifted else wide
    tile = tiles.compute(cx, shifted)
    return Computed(table.dtype, table.dtype, tile.shape, cx.builder.gather(table.memory, tile.ssa))


def extent(call: Call) -> Value:
    entity, axis = call.entities[0], call.constant(1, "the axis of `extent`")
    if not has_axes(entity):
        raise call.cx.error(f"{call.text(0)} is {describe(entity)}, which has no extents")
    if not -len(entity.shape) <= axis < len(entity.shape):
        raise call.cx.error(f"{call.text(0)} is {shape_text(entity.shape)}, which has no axis {axis}")
    if axis == -2 and isinstance(entity, View) and entity.row_axis:
        axis = entity.row_axis
    return call.cx.size_value(entity.shape[axis])


def window(call: Call) -> Entity:
    cx, view = call.cx, call.entities[0]
    if not isinstance(view, View) or view.is_element or not views.is_tensor(view):
        raise cx.error(f"`window` takes a slice of a tensor, but {call.text(0)} is {describe(view)}")
    return views.windowed(cx, view, assignable(cx, call.scalar(1), view.dtype) if len(call) > 1 else None)


def matrix_window(call: Call) -> Entity:
    """A window that takes two subscripts, even with points between its rows and columns, as in `K[b, :, h, :]`."""
    view = window(call)
    assert isinstance(view, View)
    long_axes = [axis for axis in range(-len(view.shape), -1) if view.shape[axis] != 1]
    return replace(view, row_axis=long_axes[0]) if len(long_axes) == 1 else view


def has_whole_rows(call: Call) -> Value:
    """Whether it is a matrix of floats that reach below -1e30, other than one step of a loop over a dot's columns.

    In such a loop, no fill that depends on one tile is right for the whole row.
    """
    cx, value = call.cx, call[0].value
    shape = arithmetic.shape_of(value)
    is_matrix = len(shape) > 1 and all(isinstance(size, int) for size in shape) and set(shape[:-2]) <= {1}
    is_step = cx.has_dot and cx.builder.block is not cx.body
    return Constant(BOOL, BOOL, int(value.dtype in (BF16, F32, F64) and is_matrix and not is_step))


def stray_pick(call: Call) -> Value:
    raise call.cx.error("`pick` is a subscript, and has no value of its own", "write `X[pick(ids), k :+ 64]`")
