"""Reading, subscripting and assigning what a name or a subscript stands for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from phobos.check import maxima, picks, tiles, views, widths
from phobos.check.arithmetic import Operand, assignable, readable
from phobos.check.context import Context
from phobos.check.dots import accumulated
from phobos.check.values import Computed, Constant, Entity, Tile, Tuple, Value, Variable, View, describe
from phobos.dtypes import I32, I64, DType
from phobos.ir.types import dtype_of


def read(cx: Context, entity: Entity, text: str) -> Value:
    if isinstance(entity, Variable):
        if entity.shape:
            return Computed(entity.dtype, dtype_of(entity.ssa), entity.shape, entity.ssa, points=entity.points)
        if entity.known:
            return readable(cx, entity.known)
        value = widths.as_from_i64(cx.scalar(entity.ssa), entity.from_i64)
        return readable(cx, widths.as_word(value, entity.is_word))
    if not isinstance(entity, Value):
        help = None if isinstance(entity, str) else f"call it, as in `{text[1:-1]}(x)`"
        if isinstance(entity, Tuple):
            help = "unpack it, as in `let (a, b) = ..` or Python's `a, b = ..`, or subscript it"
        raise cx.error(f"{text} is {describe(entity)}, not a value", help)
    if not isinstance(entity, View):
        return entity
    return views.read_element(cx, entity) if entity.is_element else replace(entity, site=cx.site)


def variable(
    cx: Context, name: str, key: Hashable, dtype: DType, shape: tuple[int, ...], ssa: SSAValue | None
) -> Variable | View:
    """A new `var`. A tile that the program subscripts lives in a buffer."""
    if shape and key in cx.learned:
        return views.allocate(cx, dtype, shape, name, ssa)
    ssa = ssa or (cx.builder.fill(0, dtype, shape) if shape else cx.builder.constant(0, dtype))
    cx.variables.append(Variable(name, dtype, shape, ssa, key))
    return cx.variables[-1]


def copy_of(cx: Context, name: str, key: Hashable, value: Value, is_typed: bool = False) -> Variable | View:
    """A new `var` that starts with this value."""
    points, value = tiles.points_of(value), tiles.settled(cx, value)
    if isinstance(value, Computed):
        tile = variable(cx, name, key, value.dtype, tiles.own_shape(cx, value), value.ssa)
        if isinstance(tile, View):
            return replace(tile, points=points)
        tile.points = points
        return tile
    new = variable(cx, name, key, value.dtype, (), cx.ssa(value))
    assert isinstance(new, Variable)
    new.is_word = not is_typed and holds_words(cx, key, value)
    new.from_i64 = widths.is_from_i64(value) or ("takes an i64", key) in cx.learned
    return new


def holds_words(cx: Context, key: Hashable, first: Value) -> bool:
    """Whether a scalar `var` is given words, and nothing that may be negative. Learning more repeats the attempt."""
    has_word = widths.is_word(first) or ("takes a word", key) in cx.learned
    is_signed = not widths.is_unsigned(first) or ("takes a signed number", key) in cx.learned
    return has_word and not is_signed and first.dtype == cx.index == I32


def frozen(cx: Context, name: str, key: Hashable, value: Value) -> Value | Variable:
    """What a `let` stands for: the value, computed here and now."""
    points = tiles.points_of(value)
    stays_unrounded = maxima.is_unrounded(value) and not maxima.are_rounded(cx) and key not in cx.learned
    value = tiles.compute(cx, value) if stays_unrounded else tiles.settled(cx, value)
    if isinstance(value, Constant):
        cx.number(value)
    if not isinstance(value, Computed):
        return value
    tile = Variable(name, value.dtype, tiles.own_shape(cx, value), value.ssa, key, mutable=False, points=points)
    if key in cx.learned:
        tile.buffer = _copy_in_memory(cx, tile.ssa, tile.shape, name)
    return tile


def _copy_in_memory(cx: Context, ssa: SSAValue, shape: tuple[int, ...], name: str) -> View:
    return replace(views.allocate(cx, dtype_of(ssa), shape, name, ssa), writable=False)


def in_memory(cx: Context, entity: Entity, text: str) -> View:
    """A tile or a tensor as memory that can be addressed."""
    if isinstance(entity, View) and not entity.is_element:
        return entity
    if isinstance(entity, Variable) and entity.shape:
        if entity.buffer:
            return entity.buffer
        cx.learned.add(entity.key)  # the next attempt declares it in memory; this one goes on with a stand-in
        return replace(views.allocate(cx, entity.dtype, entity.shape, entity.name), writable=entity.mutable)
    if isinstance(entity, Tile) and not isinstance(entity, View):
        tile = tiles.compute(cx, entity, entity.dtype)
        return _copy_in_memory(cx, tile.ssa, tiles.own_shape(cx, tile), text[1:-1])
    raise cx.error(f"{text} is {describe(entity)}, not a tile or a tensor")


def subscript(cx: Context, entity: Entity, cuts: Sequence[views.Cut], text: str) -> Entity:
    has_ids = any(cut.ids for cut in cuts)
    if isinstance(entity, Variable) and entity.shape and not has_ids and not all(cut.is_point for cut in cuts):
        pairs = list(zip(views.padded(cx, entity.shape, cuts, text[1:-1]), entity.shape, strict=True))
        if all(views.takes_all(cx, cut, size) for cut, size in pairs):
            return entity
    view = replace(in_memory(cx, entity, text), name=text[1:-1])
    return (picks if has_ids or view.picks else views).slice_view(cx, view, cuts)


def scalar_for(cx: Context, source: Operand, dtype: DType, target: str) -> Value:
    if isinstance(source.value, Tile):
        raise cx.error(f"{target} is a scalar, but {source.described}", "one element of a tile is `t[i, j]`")
    return assignable(cx, source, dtype)


def write(cx: Context, target: Entity, source: Operand, text: str) -> None:
    if isinstance(target, View):
        views.check_writable(cx, target)
        is_single = isinstance(source.value, Tile) and set(source.value.shape) == {1}
        if target.is_element and not is_single:
            value = cx.ssa(scalar_for(cx, source, target.dtype, text))
            cx.builder.set(target.memory, views.offsets_of(cx, target), value)
        else:
            tiles.store(cx, target, source, text)
    elif not isinstance(target, Variable) or not target.mutable:
        raise cx.error(f"{text} is a computed value, which cannot be changed", "declare it with `var`")
    elif target.shape:
        dot = accumulated(cx, target, source.value) if target.typed else None
        target.ssa = dot.ssa if dot else tiles.filled(cx, source, target.dtype, target.shape, text)
    else:
        if target.known:  # a function assigns it, so this attempt has taken too much for granted
            cx.learned.add(("is assigned", target.key))
            target.known = None
        target.ssa = cx.ssa(scalar_for(cx, source, target.dtype, text))
        if widths.is_from_i64(source.value) and target.dtype == I64 and not target.from_i64:
            cx.learned.add(("takes an i64", target.key))
        if widths.is_word(source.value) and cx.index == I32:
            cx.learned.add(("takes a word", target.key))
        elif target.is_word and not widths.is_unsigned(source.value):
            cx.learned.add(("takes a signed number", target.key))
