"""`pick`: subscripts that select positions by a tile of ids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from phobos.check import steps, tiles, views
from phobos.check.arithmetic import Operand, apply, calculate, convert
from phobos.check.context import Context
from phobos.check.values import Computed, Size, Tile, Value, View, shape_text
from phobos.check.views import Cut
from phobos.diagnostics import Span
from phobos.dtypes import BOOL, I32, I64


def cut_of(cx: Context, operand: Operand, span: Span) -> Cut:
    ids = operand.value
    if not isinstance(ids, Tile) or ids.dtype.kind not in ("int", "uint"):
        help = "convert it with `i32(x)`" if isinstance(ids, Tile) else "one position is a plain subscript"
        raise cx.error(f"`pick` takes a tile of integers, but {operand.described}", help, operand.span)
    cx.at(span)
    tile = tiles.compute(cx, convert(cx, ids, I32 if ids.dtype.bits < 32 or ids.dtype == I32 else I64))
    shape = tiles.own_shape(cx, tile)
    if (count := math.prod(shape)) not in shape:
        message = f"`pick` takes one row or one column of ids, but {operand} is {shape_text(shape)}"
        raise cx.error(message, f"`reshape(.., {count})` makes one row of it", operand.span)
    row = replace(tile, shape=(count,), ssa=cx.builder.reshape(tile.ssa, (count,)))
    return Cut(span, cx.integer(0), length=cx.integer(count), ids=row)


def slice_view(cx: Context, view: View, cuts: Sequence[Cut]) -> View:
    """As `views.slice_view`, where the view has picked axes or the cuts pick some."""
    cuts = views.padded(cx, view.shape, cuts, view.name)
    if all(cut.is_point for cut in cuts):
        return _element(cx, view, cuts)
    picks = {axis: _narrowed(cx, ids, cuts[axis], view.name) for axis, ids in view.picks.items()}
    for axis, cut in enumerate(cuts):
        if cut.ids and axis not in picks:
            picks[axis] = _in_memory(cx, view, axis, cut.ids)
    plain = [Cut(cut.span, cx.integer(0)) if axis in picks else cut for axis, cut in enumerate(cuts)]
    others = {axis: step for axis, step in view.steps.items() if axis not in picks}
    part = views.slice_view(cx, replace(view, picks={}, steps=others), plain)
    shape = tuple(picks[axis].shape[0] if axis in picks else size for axis, size in enumerate(part.shape))
    offsets = tuple(cx.integer(0) if axis in picks else offset for axis, offset in enumerate(part.offsets))
    return replace(part, shape=shape, offsets=offsets, picks=picks)


def _in_memory(cx: Context, view: View, axis: int, ids: Computed) -> Computed:
    """Ids count from the view's start. Those outside it become -1, unless a mask is already at its edges."""
    positions: Value = ids
    if axis in view.steps:
        positions = steps.advanced(cx, view, axis, convert(cx, ids, I64))
    elif cx.form(view.offsets[axis]) != cx.form(0):
        wide = convert(cx, ids, max(ids.dtype, cx.index, key=lambda dtype: dtype.bits))
        positions = calculate(cx, "add", wide, view.offsets[axis])
    if not view.masked:
        inside = _between(cx, ids, view.shape[axis])
        positions = apply(
            cx, "select", [inside, positions, convert(cx, cx.integer(-1), positions.dtype)], positions.dtype
        )
    return tiles.compute(cx, positions)


def _between(cx: Context, ids: Computed, size: Size) -> Value:
    sides = calculate(cx, "ge", ids, 0), calculate(cx, "lt", ids, size)
    return apply(cx, "and", sides, BOOL)


def _table(cx: Context, ids: Value, name: str) -> View:
    tile = tiles.compute(cx, ids)
    return views.allocate(cx, tile.dtype, tiles.own_shape(cx, tile), name, tile.ssa)


def _narrowed(cx: Context, ids: Computed, cut: Cut, name: str) -> Computed:
    """The ids that remain when a picked axis is subscripted again."""
    if cut.ids:  # what is masked reads as 0, and must stay masked
        shifted = slice_view(cx, _table(cx, calculate(cx, "add", ids, 1), name), [cut])
        return tiles.compute(cx, calculate(cx, "sub", shifted, 1))
    if views.takes_all(cx, cut, ids.shape[0]):
        return ids
    return tiles.compute(cx, replace(views.slice_view(cx, _table(cx, ids, name), [cut]), is_element=False))


def _element(cx: Context, view: View, cuts: Sequence[Cut]) -> View:
    offsets, points = list(view.offsets), list(cuts)
    for axis, ids in view.picks.items():
        offsets[axis] = views.read_element(cx, views.slice_view(cx, _table(cx, ids, view.name), [cuts[axis]]))
        points[axis] = replace(cuts[axis], start=cx.integer(0))
    return views.slice_view(cx, replace(view, offsets=tuple(offsets), picks={}), points)
