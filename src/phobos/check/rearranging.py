"""The built-ins that reorder a tile's axes or elements, join tiles, or make a tile of a given shape."""

from __future__ import annotations

import functools
from dataclasses import replace

from phobos.check import axes, shapes, tiles, views
from phobos.check.arithmetic import Operand, check_number, settle, wider
from phobos.check.calls import Builtin, Call, by_name
from phobos.check.values import Computed, Tile, Value, shape_text
from phobos.limits import MAX_JOINED_TILES, MAX_RANK


def permute(call: Call) -> Value:
    cx, tile = call.cx, tiles.compute(call.cx, call.tile(0).value)
    rank, given = len(tile.shape), call.integers(range(1, len(call)), "an axis")
    order = [shapes.axis_of(call, axis, rank) for axis in given]
    if sorted(order) != list(range(rank)):
        message = f"{call} takes each axis once, but is given {', '.join(map(str, given))}"
        help = f"{call.text(0)} is {shape_text(tile.shape)}: name all of 0 to {rank - 1}, those of size 1 too"
        raise cx.error(message, help)
    return shapes.permuted(cx, tile, order)


def flip(call: Call) -> Value:
    tile = tiles.compute(call.cx, call.tile(0).value)
    for axis in axes.several(call, tile.shape):
        tile = replace(tile, ssa=call.cx.builder.flip(tile.ssa, axis - len(tile.shape)))
    return tile


def _parts(call: Call) -> list[Operand]:
    """They are the arguments, or the items of a tuple."""
    axis = call.position("axis", "dim")
    parts = [part for position in range(len(call)) if position != axis for part in call.items(position)]
    for part in parts:
        if not isinstance(part.value, Tile):
            raise call.cx.error(f"{call} takes tiles, but {part.described}", "`full(x, 1)` is a tile of one element")
    if not parts:
        raise call.cx.error(f"{call} takes at least one tile")
    return parts


def concat(call: Call) -> Value:
    cx, parts = call.cx, _parts(call)
    if len({part.value.dtype for part in parts}) > 1:
        for part in parts:
            check_number(cx, part, str(call))
    dtype = functools.reduce(wider, (part.value.dtype for part in parts))
    computed = [tiles.compute(cx, settle(cx, part.value), dtype) for part in parts]

    # As in broadcasting, a part may lack leading axes of size 1.
    rank = max(len(tile.shape) for tile in computed)
    sizes = [(1,) * (rank - len(tile.shape)) + tiles.own_shape(cx, tile) for tile in computed]
    axis = axes.one(call, sizes[0], default=0 if call.names else None)
    for part, tile, own in zip(parts, computed, sizes, strict=True):
        if differing := [other for other in range(rank) if other != axis and own[other] != sizes[0][other]]:
            both = f"{parts[0]} is {shape_text(computed[0].shape)} and {part} is {shape_text(tile.shape)}"
            raise cx.error(f"{both}, which differ on axis {differing[0]}", f"only axis {axis} may differ")
    shape = (*sizes[0][:axis], sum(own[axis] for own in sizes), *sizes[0][axis + 1 :])
    views.check_tile_size(cx, shape)
    return Computed(dtype, dtype, shape, cx.builder.concat([tile.ssa for tile in computed], axis - rank))


def _sizes(call: Call) -> list[int]:
    return call.integers(range(1, len(call)), "a tile's size")


def zeros(call: Call) -> Value:
    return shapes.filled(call, _sizes(call), Operand(call.cx.integer(0), call.node.span), call.dtype(0))


def full(call: Call) -> Value:
    fill = call.scalar(0)
    return shapes.filled(call, _sizes(call), *shapes.typed_fill(fill))


BUILTINS = by_name(
    Builtin(
        "permute(t: Tile, *axes: Axes) -> Tile",
        "`t` with its axes in this order.",
        permute,
        longest_list=MAX_RANK,
    ),
    Builtin("flip(t: Tile, *, axis: Axes) -> Tile", "`t` in reverse order along `axis`.", flip),
    Builtin(
        "concat(*tiles: Tile | tuple[Tile, ...], axis: int) -> Tile",
        "The tiles, one after another along `axis`.",
        concat,
        longest_list=MAX_JOINED_TILES,
    ),
    # Python has these three in NumPy's spelling instead.
    Builtin("arange(n: int) -> Tile", "The `i32` numbers from 0 to `n - 1`.", shapes.arange),
    Builtin("zeros(dtype: DType, *sizes: int) -> Tile", "A tile of zeros.", zeros, longest_list=MAX_RANK),
    Builtin("full(x: float, *sizes: int) -> Tile", "A tile of one value.", full, longest_list=MAX_RANK),
)
