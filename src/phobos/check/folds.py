"""Python's folds along axes, such as `x.sum(axis=1)`. A folded axis is dropped unless `keepdims` is set."""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.check import shapes, tiles
from phobos.check.arithmetic import Operand, apply, calculate, check_number, computed_in, convert, operate
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Value, shape_text
from phobos.check.whole_tiles import summed
from phobos.dtypes import BOOL, F32, I32, I64, U32


def as_number(cx: Context, value: Value) -> Value:
    """A `bool` as 0 or 1."""
    return (
        apply(cx, "select", [value, Constant(I32, I32, 1), Constant(I32, I32, 0)], I32)
        if value.dtype == BOOL
        else value
    )


def _comparable(call: Call) -> Computed:
    operand = call.tile(0)
    check_number(call.cx, operand, str(call))
    value = convert(call.cx, operand.value, F32) if operand.value.dtype.is_fp8 else operand.value
    return tiles.compute(call.cx, value, computed_in(value.dtype))


def _addable(call: Call) -> Computed:
    """In at least 32 bits."""
    value = as_number(call.cx, call.tile(0).value)
    dtype = I64 if value.dtype == U32 else value.dtype
    if dtype.bits < 32:
        dtype = F32 if dtype.is_float else I32
    return tiles.compute(call.cx, convert(call.cx, value, dtype))


def _axes(call: Call, tile: Computed) -> list[int]:
    """Counted from the first. All of them, unless the call names some."""
    position, rank = call.position("axis", "dim"), len(tile.shape)
    if position is None:
        return list(range(rank))
    axes = [shapes.axis_of(call, axis, rank) for axis in call.integers([position], "an axis")]
    if len(set(axes)) < len(axes) or not axes:
        raise call.cx.error(f"{call} takes distinct axes, and at least one, but is given {call.text(position)}")
    if axes == [0] and rank == 2 and tile.shape[0] == 1 and tile.shape[1] != 1 and not call.cx.ones_may_vary:
        message = f"this {call} folds nothing: {call.text(0)} is {shape_text(tile.shape)}"
        call.cx.warn(call.cx.site, "axis", message, "a point keeps its axis, as in `X[i, :]`; the last axis is -1")
    return axes


def _one_axis(call: Call, tile: Computed) -> int:
    if call.position("axis", "dim") is None or len(axes := _axes(call, tile)) != 1:
        raise call.cx.error(f"{call} takes one axis", "give it, as in `axis=-1`")
    return axes[0]


def _reduced(cx: Context, kind: str, tile: Computed, axes: list[int]) -> Computed:
    """The axes stay, with size 1."""
    sizes, ssa = list(tiles.own_shape(cx, tile)), tile.ssa
    for axis in sorted(axes, reverse=True):
        if sizes[axis] > 1:
            ssa = cx.builder.reduce(kind, ssa, axis - len(sizes))
        elif kind == "argmax":
            ssa = cx.builder.fill(0, I32, sizes)
        sizes[axis] = 1
    return Computed(I32, I32, tuple(sizes), ssa) if kind == "argmax" else replace(tile, shape=tuple(sizes), ssa=ssa)


def _result(call: Call, value: Value, axes: list[int]) -> Value:
    tile, position = tiles.compute(call.cx, value), call.position("keepdims", "keepdim")
    if position is not None:
        keeps = call[position].value
        if not isinstance(keeps, Constant):
            raise call.cx.error(f"`{call.names[position]}` must be a constant, but {call.text(position)} is not")
        if keeps.number:
            return tile
    sizes = tiles.own_shape(call.cx, tile)
    return shapes.narrowed(call.cx, tile, [size for axis, size in enumerate(sizes) if axis not in axes])


def fold(kind: str, call: Call) -> Value:
    """`kind` is `sum`, `max` or `min`."""
    tile = _addable(call) if kind == "sum" else _comparable(call)
    axes = _axes(call, tile)

    def folded(tile: Computed) -> Value:
        return _result(call, _reduced(call.cx, kind, tile, axes), axes)

    return summed(call.cx, tile, folded) if kind == "sum" else folded(tile)


def mean(call: Call) -> Value:
    cx, tile = call.cx, _addable(call)
    tile = tile if tile.dtype.is_float else tiles.compute(cx, convert(cx, tile, F32))
    axes, sizes = _axes(call, tile), tiles.own_shape(cx, tile)
    count = math.prod(sizes[axis] for axis in axes)
    return _result(call, calculate(cx, "div", _reduced(cx, "sum", tile, axes), count), axes)


def vote(mode: str, call: Call) -> Value:
    cx, value = call.cx, call.tile(0).value
    if value.dtype != BOOL:
        value = calculate(cx, "ne", _addable(call), 0)
    tile = tiles.compute(cx, as_number(cx, value))
    axes = _axes(call, tile)
    return calculate(cx, "ne", _result(call, _reduced(cx, "max" if mode == "any" else "min", tile, axes), axes), 0)


def position_of(kind: str, call: Call) -> Value:
    """Of the first `max` or `min`. Without an axis, it counts in row-major order."""
    cx, tile = call.cx, _comparable(call)
    if kind == "min":  # both reverse the order exactly: `-x` would overflow at the least integer
        tile = tiles.compute(cx, apply(cx, "neg" if tile.dtype.is_float else "not", [tile], tile.dtype, tile.held))
    if call.position("axis", "dim") is not None:
        axes = [_one_axis(call, tile)]
        return _result(call, _reduced(cx, "argmax", tile, axes), axes)
    sizes = tiles.own_shape(cx, tile)
    row = shapes.reshaped(cx, tile, [1] * (len(sizes) - 1) + [math.prod(sizes)])
    return _result(call, _reduced(cx, "argmax", row, [len(sizes) - 1]), list(range(len(sizes))))


def softmax(is_logarithm: bool, call: Call) -> Value:
    cx, tile = call.cx, _addable(call)
    axes = [_one_axis(call, tile)]
    shifted = tiles.compute(cx, calculate(cx, "sub", tile, _reduced(cx, "max", tile, axes)))
    weights = tiles.compute(cx, operate(cx, "exp", [Operand(shifted, call.node.span)], str(call)))
    total = _reduced(cx, "sum", weights, axes)
    if is_logarithm:
        return calculate(cx, "sub", shifted, calculate(cx, "log", total))
    return calculate(cx, "div", weights, total)


def cumsum(call: Call) -> Value:
    cx, tile, build = call.cx, _addable(call), call.cx.builder
    axis, sizes = _one_axis(call, tile), tiles.own_shape(cx, tile)
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    if before == 1:
        summed = build.cumsum(build.reshape(tile.ssa, (sizes[axis], after)))
    elif after == 1:
        summed = build.transpose(build.cumsum(build.transpose(build.reshape(tile.ssa, (before, sizes[axis])))))
    else:
        message = f"{call} runs along the first or the last axis, but {call.text(0)} is {shape_text(sizes)}"
        raise cx.error(message, "take slices with 2 axes, in a loop")
    return replace(tile, ssa=build.reshape(summed, sizes))
