"""The built-in folds and scans along axes.

`sum<axis 1>(x)` keeps its axis, with size 1. Python's `x.sum(axis=1)` drops it, unless `keepdims` is set.
"""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.check import axes, shapes, tiles
from phobos.check.arithmetic import Operand, apply, calculate, check_number, computed_in, convert, operate
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Value, View, has_axes, shape_text
from phobos.check.whole_tiles import summed
from phobos.dtypes import BOOL, F32, I32, I64, U32


def as_number(cx: Context, value: Value) -> Value:
    """A `bool` as 0 or 1."""
    if value.dtype != BOOL:
        return value
    return apply(cx, "select", [value, Constant(I32, I32, 1), Constant(I32, I32, 0)], I32)


def _comparable(call: Call) -> Computed:
    operand = call.tile(0)
    check_number(call.cx, operand, str(call))
    value = convert(call.cx, operand.value, F32) if operand.value.dtype.is_fp8 else operand.value
    return tiles.compute(call.cx, value, computed_in(value.dtype))


def _addable(call: Call) -> Computed:
    """The call's tile, widened to at least 32 bits."""
    value = as_number(call.cx, call.tile(0).value)
    dtype = I64 if value.dtype == U32 else value.dtype
    if dtype.bits < 32:
        dtype = F32 if dtype.is_float else I32
    return tiles.compute(call.cx, convert(call.cx, value, dtype))


def as_floats(call: Call) -> Computed:
    """The call's tile as floats of at least 32 bits."""
    tile = _addable(call)
    return tile if tile.dtype.is_float else tiles.compute(call.cx, convert(call.cx, tile, F32))


def chosen_axes(call: Call, tile: Computed) -> list[int]:
    """The axes that the call folds, counted from the first. A method that names none folds all."""
    if call.names and not axes.is_given(call):
        return list(range(len(tile.shape)))
    return _warning_if_idle(call, tile, axes.several(call, tile.shape))


def chosen_axis(call: Call, tile: Computed) -> int:
    return _warning_if_idle(call, tile, [axes.one(call, tile.shape)])[0]


def _warning_if_idle(call: Call, tile: Computed, chosen: list[int]) -> list[int]:
    """In NumPy a point drops its axis, so the same number names another one. Only a slice still knows its points."""
    source = call.entities[0]
    points = {axis + len(tile.shape) for axis in source.points} if isinstance(source, View) else set()
    is_point = points.issuperset(chosen) or (chosen == [0] and tile.shape[0] == 1 and not call.cx.ones_may_vary)
    if is_point and any(size != 1 for size in tile.shape) and not call.cx.in_library:
        message = f"this {call} folds nothing: {call.text(0)} is {shape_text(tile.shape)}"
        help = "a point keeps its axis: fold `X[i, :]` along axis -1, and `X[:, j]` along axis 0"
        call.cx.warn(call.cx.site, "axis", message, help)
    return chosen


def reduced(cx: Context, kind: str, tile: Computed, chosen: list[int]) -> Computed:
    """The tile folded along the chosen axes, which stay with size 1."""
    sizes, ssa = list(tiles.own_shape(cx, tile)), tile.ssa
    for axis in sorted(chosen, reverse=True):
        if sizes[axis] > 1 or (kind in ("max", "min") and tile.dtype.is_half):  # `maxima` looks for the op
            ssa = cx.builder.reduce(kind, ssa, axis - len(sizes))
        elif kind == "argmax":
            ssa = cx.builder.fill(0, I32, sizes)
        sizes[axis] = 1
    return Computed(I32, I32, tuple(sizes), ssa) if kind == "argmax" else replace(tile, shape=tuple(sizes), ssa=ssa)


def with_kept_axes(call: Call, value: Value, folded: list[int]) -> Value:
    tile = tiles.compute(call.cx, value)
    if axes.flag(call, "keepdims", default=not call.names):
        return tile
    sizes = tiles.own_shape(call.cx, tile)
    return shapes.narrowed(call.cx, tile, [size for axis, size in enumerate(sizes) if axis not in folded])


def fold(kind: str, call: Call) -> Value:
    """`kind` is `sum`, `prod`, `max` or `min`."""
    if kind in ("max", "min") and call.names[1:2] == ("axis",) and has_axes(call.entities[1]):
        raise call.cx.error(f"the method {call} takes an axis, not a tile", f"write `ph.{kind}imum(a, b)`")
    tile = _addable(call) if kind in ("sum", "prod") else _comparable(call)
    chosen = chosen_axes(call, tile)

    def folded(tile: Computed) -> Value:
        return with_kept_axes(call, reduced(call.cx, kind, tile, chosen), chosen)

    return summed(call.cx, tile, folded) if kind in ("sum", "prod") else folded(tile)


def mean(call: Call) -> Value:
    cx, tile = call.cx, as_floats(call)
    chosen, sizes = chosen_axes(call, tile), tiles.own_shape(cx, tile)
    count = math.prod(sizes[axis] for axis in chosen)
    return with_kept_axes(call, calculate(cx, "div", reduced(cx, "sum", tile, chosen), count), chosen)


def vote(mode: str, call: Call) -> Value:
    cx, value = call.cx, call.tile(0).value
    if value.dtype != BOOL:
        value = calculate(cx, "ne", _addable(call), 0)
    tile = tiles.compute(cx, as_number(cx, value))
    chosen = chosen_axes(call, tile)
    folded = reduced(cx, "max" if mode == "any" else "min", tile, chosen)
    return calculate(cx, "ne", with_kept_axes(call, folded, chosen), 0)


def position_of(kind: str, call: Call) -> Value:
    """`argmax` and `argmin`: the position of the first extreme. Without an axis, it counts in row-major order."""
    cx, tile = call.cx, _comparable(call)
    if kind == "min":  # both reverse the order exactly: `-x` would overflow at the least integer
        tile = tiles.compute(cx, apply(cx, "neg" if tile.dtype.is_float else "not", [tile], tile.dtype, tile.held))
    if not call.names or axes.is_given(call):
        chosen = [chosen_axis(call, tile)]
        return with_kept_axes(call, reduced(cx, "argmax", tile, chosen), chosen)
    sizes = tiles.own_shape(cx, tile)
    row = shapes.reshaped(cx, tile, [1] * (len(sizes) - 1) + [math.prod(sizes)])
    return with_kept_axes(call, reduced(cx, "argmax", row, [len(sizes) - 1]), list(range(len(sizes))))


def softmax(is_logarithm: bool, call: Call) -> Value:
    cx, tile = call.cx, _addable(call)
    chosen = [chosen_axis(call, tile)]
    shifted = tiles.compute(cx, calculate(cx, "sub", tile, reduced(cx, "max", tile, chosen)))
    weights = tiles.compute(cx, operate(cx, "exp", [Operand(shifted, call.node.span)], str(call)))
    total = reduced(cx, "sum", weights, chosen)
    if is_logarithm:
        return calculate(cx, "sub", shifted, calculate(cx, "log", total))
    return calculate(cx, "div", weights, total)


def running(kind: str, call: Call) -> Value:
    """`cumsum`, `cumprod` and `cummax`."""
    tile = _comparable(call) if kind == "max" else _addable(call)
    axis, is_reverse = chosen_axis(call, tile) - len(tile.shape), axes.flag(call, "reverse")

    def scanned(tile: Computed) -> Value:
        return replace(tile, ssa=call.cx.builder.running(kind, tile.ssa, axis, is_reverse))

    return scanned(tile) if kind == "max" else summed(call.cx, tile, scanned)
