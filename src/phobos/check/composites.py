"""PyTorch's methods that are a few of the language's own operations, such as `x.var` and `x.chunk`."""

from __future__ import annotations

import math
from functools import partial

from phobos.check import arithmetic, axes, elementwise, folds, places, shapes, sorting, tiles, views
from phobos.check.arithmetic import Operand, calculate, operate
from phobos.check.calls import Builtin, Call, by_name
from phobos.check.constants import literal
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Tile, Tuple, Value, shape_text
from phobos.dtypes import I32
from phobos.intmath import cdiv
from phobos.limits import MAX_ITEMS


def _choose(cx: Context, test: Value, a: Value, b: Value) -> Value:
    return arithmetic.select(cx, test, Operand(a, cx.site.span), Operand(b, cx.site.span), "`where`")


def _is_finite(cx: Context, value: Value) -> Value:
    return calculate(cx, "lt", calculate(cx, "abs", value), literal(cx, math.inf))


def _constant(call: Call, name: str, default: int) -> int:
    position = call.position(name)
    return default if position is None else call.constant(position, f"`{name}`")


def _shape(call: Call, position: int) -> tuple[int, ...]:
    tile = call.tile(position).value
    assert isinstance(tile, Tile)
    return tiles.own_shape(call.cx, tile)


def _folded(cx: Context, kind: str, value: Value, chosen: list[int]) -> Value:
    return folds.reduced(cx, kind, tiles.compute(cx, value), chosen)


def _correction(call: Call) -> int:
    """What a variance takes off the count. PyTorch's default is 1 and NumPy's is 0, and only PyTorch says `dim`."""
    if call.position("unbiased", "correction") is None and "dim" not in call.names:
        help = "add `correction=0` to divide by the count, as NumPy does, or `correction=1` for PyTorch's one less"
        raise call.cx.error(f"this {call} does not say what it divides by", help)
    return _constant(call, "correction", int(axes.flag(call, "unbiased", default=True)))


def _variance(is_root: bool, call: Call) -> Value:
    cx, tile = call.cx, folds.as_floats(call)
    chosen, sizes = folds.chosen_axes(call, tile), tiles.own_shape(cx, tile)
    count = math.prod(sizes[axis] for axis in chosen)
    centred = calculate(cx, "sub", tile, calculate(cx, "div", _folded(cx, "sum", tile, chosen), count))
    squares = _folded(cx, "sum", calculate(cx, "mul", centred, centred), chosen)
    variance = calculate(cx, "div", squares, max(count - _correction(call), 0))
    return folds.with_kept_axes(call, calculate(cx, "sqrt", variance) if is_root else variance, chosen)


def _norm(call: Call) -> Value:
    cx, tile, position = call.cx, folds.as_floats(call), call.position("p")
    given = cx.integer(2) if position is None else call[position].value
    order, chosen = given.number if isinstance(given, Constant) else None, folds.chosen_axes(call, tile)
    if order not in (1, 2):
        help = "the axis is `dim=`; for another order, write `(x.abs() ** p).sum(axis=-1, keepdims=True) ** (1 / p)`"
        raise cx.error(f"the order of {call} is 1 or 2", help)
    terms = calculate(cx, "abs", tile) if order == 1 else calculate(cx, "mul", tile, tile)
    total = _folded(cx, "sum", terms, chosen)
    return folds.with_kept_axes(call, total if order == 1 else calculate(cx, "sqrt", total), chosen)


def _logsumexp(call: Call) -> Value:
    cx, tile = call.cx, folds.as_floats(call)
    chosen = folds.chosen_axes(call, tile)
    top = _folded(cx, "max", tile, chosen)
    shift = _choose(cx, _is_finite(cx, top), top, cx.integer(0))  # `inf - inf` would be NaN
    total = _folded(cx, "sum", calculate(cx, "exp", calculate(cx, "sub", tile, shift)), chosen)
    return folds.with_kept_axes(call, calculate(cx, "add", shift, calculate(cx, "log", total)), chosen)


def _parts(kind: str, call: Call) -> Tuple:
    """`kind` is `chunk`, `split` or `unbind`."""
    cx, sizes = call.cx, _shape(call, 0)
    axis = axes.one(call, sizes, default=0)
    size, given = sizes[axis], [1] if kind == "unbind" else call.integers([1], f"the argument of {call}")
    if min(given, default=0) < 1:
        raise cx.error(f"{call} takes positive numbers, but is given {call.text(1)}")
    lengths = given
    if kind != "split" or not isinstance(call.entities[1], Tuple):
        each = cdiv(size, given[0]) if kind == "chunk" else given[0]
        lengths = [min(each, size - start) for start in range(0, size, each)]
    if len(lengths) > MAX_ITEMS:
        raise cx.error(f"{call} gives {len(lengths):,} parts, and the limit is {MAX_ITEMS:,}", "slice it in a loop")
    if sum(lengths) != size:
        raise cx.error(f"{call.text(1)} adds up to {sum(lengths)}, but axis {axis} of {call.text(0)} has size {size}")

    parts, start, cuts = [], 0, [views.Cut(call.node.span, cx.integer(0))] * len(sizes)
    for length in lengths:
        cuts[axis] = views.Cut(call.node.span, cx.integer(start), length=cx.integer(length))
        part = tiles.settled(cx, places.read(cx, places.subscript(cx, call.entities[0], cuts, call.text(0)), str(call)))
        if kind == "unbind":
            part = shapes.narrowed(cx, tiles.compute(cx, part), sizes[:axis] + sizes[axis + 1 :])
        parts.append(part)
        start += length
    return Tuple(tuple(parts))


def _gather(call: Call) -> Value:
    """`take` would broadcast positions that are too few, where PyTorch reads only the first rows."""
    own, wanted = _shape(call, 0), _shape(call, 2)
    axis = axes.one(call, own)
    if len(own) != len(wanted) or own[:axis] + own[axis + 1 :] != wanted[:axis] + wanted[axis + 1 :]:
        both = f"{call.text(0)} is {shape_text(own)} and {call.text(2)} is {shape_text(wanted)}"
        raise call.cx.error(f"{both}, but only axis {axis} may differ", "`ph.take(x, ids, axis=..)` broadcasts")
    return sorting.take(call.reordered(0, 2, 1))


def _triangle(test: str, call: Call) -> Value:
    cx, tile = call.cx, tiles.compute(call.cx, call.tile(0).value)
    rows, cols = (1, *tiles.own_shape(cx, tile))[-2:]
    row = Computed(I32, I32, (rows, 1), cx.builder.iota(-2, rows))
    column = Computed(I32, I32, (cols,), cx.builder.iota(-1, cols))
    edge = calculate(cx, "add", row, call.integer(1, "`diagonal`")) if len(call) > 1 else row
    zeros = shapes.filled(call, [rows, cols], Operand(cx.integer(0), call.node.span), tile.dtype)
    return _choose(cx, calculate(cx, test, column, edge), tile, zeros)


def _where(call: Call) -> Value:
    return elementwise.where(call.reordered(1, 0, 2))


def _truncate(call: Call) -> Value:
    cx, x = call.cx, call[0]
    if not x.value.dtype.is_float:
        return x.value
    return calculate(cx, "copysign", calculate(cx, "floor", operate(cx, "abs", [x], str(call))), x.value)


def _finite(call: Call) -> Value:
    return _is_finite(call.cx, elementwise.as_stored(call).value)


def _reciprocal(call: Call) -> Value:
    return operate(call.cx, "div", [Operand(literal(call.cx, 1.0), call.node.span), call[0]], str(call))


def _binary(name: str, fn: str, doc: str) -> Builtin:
    return Builtin(f"{name}(x: Tile, other: Value) -> Tile", doc, partial(elementwise.function, fn))


_AXES = "axis: Axes = ..., *, dim: Axes = ..., keepdims: bool = ..., keepdim: bool = ..."
_SPREAD = f"(x: Tile, {_AXES}, correction: int = ..., unbiased: bool = ...) -> Folded"
_ALONG = "axis: int = ..., *, dim: int = ...) -> tuple[Tile, ...]"
METHODS = by_name(
    Builtin(f"var{_SPREAD}", "The variance, divided by the count less `correction`.", partial(_variance, False)),
    Builtin(f"std{_SPREAD}", "The square root of `var`.", partial(_variance, True)),
    Builtin(f"norm(x: Tile, p: float = ..., {_AXES}) -> Folded", "The norm of order 2, or 1.", _norm),
    Builtin(f"logsumexp(x: Tile, {_AXES}) -> Folded", "`log(sum(exp(x)))`, with no overflow.", _logsumexp),
    Builtin(f"chunk(x: Tile, chunks: int, {_ALONG}", "Up to this many equal parts.", partial(_parts, "chunk")),
    Builtin(f"split(x: Tile, size: Axes, {_ALONG}", "Parts of this size, or of these.", partial(_parts, "split")),
    Builtin(f"unbind(x: Tile, {_ALONG}", "Each position along the axis, without it.", partial(_parts, "unbind")),
    Builtin("gather(x: Tile, dim: int, index: Tile) -> Tile", "`ph.take(x, index, axis=dim)`.", _gather),
    Builtin("tril(x: Tile, diagonal: int = ...) -> Tile", "With zeros above the diagonal.", partial(_triangle, "le")),
    Builtin("triu(x: Tile, diagonal: int = ...) -> Tile", "With zeros below the diagonal.", partial(_triangle, "ge")),
    Builtin("where(x: Tile, condition: Value, other: Value) -> Tile", "`ph.where(condition, x, other)`.", _where),
    Builtin("trunc(x: Tile) -> Tile", "Rounded toward zero.", _truncate),
    Builtin("isfinite(x: Tile) -> Tile", "Whether it is neither infinite nor NaN.", _finite),
    Builtin("reciprocal(x: Tile) -> Tile", "`1.0 / x`.", _reciprocal),
    _binary("clamp_min", "max", "`clamp(min=other)`."),
    _binary("clamp_max", "min", "`clamp(max=other)`."),
)
