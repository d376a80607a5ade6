"""The tile scheduler: finds the tiles of the logical grid that fall to this CTA, in the entry's order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.stream_k import run_parts
from phobos.contract import Formula
from phobos.ir.gpu.attributes import TileOrder
from phobos.ir.gpu.entry import Entry
from phobos.ir.gpu.roles import ForEachTileOp

ROUND_TILES = 128  # about as many as a large GPU runs at once


def logical_grid(entry: Entry) -> list[Formula]:
    return [["grid", axis] for axis in range(len(entry.grid_axes))]


def launch_grid(entry: Entry) -> list[Formula]:
    x, *others = _unspread_grid(entry)
    return [["mul", x, entry.spread] if entry.spread > 1 else x, *others]


def _unspread_grid(entry: Entry) -> list[Formula]:
    if not entry.takes_grid:
        return logical_grid(entry)
    order, count = entry.order, reduce(lambda a, b: ["mul", a, b], logical_grid(entry))
    if order.persistent and (order.uneven or order.stream_k):
        count = ["min", count, ["resident"]]
    elif order.persistent:  # the fewest CTAs that need no more rounds
        count = ["cdiv", count, ["max", ["cdiv", count, ["max", ["resident"], 1]], 1]]
    return [["mul", ["cdiv", count, 2], 2] if order.clustered else count, 1, 1]


def scheduled_grid(e: Emitter) -> list[Value]:
    """The three axes that a `TileOrder` names. The third has all later ones folded into it."""
    x, y, *others = (e.context[f"blocks.{axis}"] for axis in e.entry.grid_axes)
    return [x, y, reduce(operator.mul, others)]


def unfolded(number: Value, axes: str, context: Mapping[str, Value]) -> dict[str, Value]:
    """The position on these axes of the CTA that is the `number`th among them. The first axis runs fastest."""
    position = {}
    for axis in axes[:-1]:
        size = context[f"blocks.{axis}"]
        quotient = number // size
        position[f"block.{axis}"], number = number - quotient * size, quotient
    return position | {f"block.{axes[-1]}": number}


@emits(ForEachTileOp)
def _for_each_tile(e: Emitter, op: ForEachTileOp) -> None:
    f, order = e.f, e.entry.order
    real, grid = [f.special(f"ctaid.{axis}") for axis in "xyz"], scheduled_grid(e)
    count, position = grid[0] * grid[1] * grid[2], _positions(order, grid)

    def run_tile(number: Value, part: dict[str, Value] | None = None) -> None:
        x, y, others = position(number)
        tile = {"block.x": x, "block.y": y, "tile": number} | unfolded(others, e.entry.grid_axes[2:], e.context)
        replace(e, context=e.context | tile | (part or {})).emit_block(op.body.block)

    if order.stream_k:
        run_parts(e, count, run_tile)
    elif order.persistent:
        width = f.special("nctaid.x")

        def run_round(now: list[Value]) -> list[Value]:
            number, place = now
            run_tile(number)
            # Back and forth, so that whoever had the longest tile of one round has the shortest of the next.
            following = width - 1 - place if order.uneven else place
            return [number - place + width + following, following]

        f.loop([real[0], real[0]], lambda now: (now[0].compare("ult", count), now), run_round)
    elif order.clustered:
        with f.when(real[0] < count):
            run_tile(real[0])
    else:
        run_tile((real[2] * grid[1] + real[1]) * grid[0] + real[0])


class _Divisor:
    """Divides numbers below 2^31 with one multiplication. The tensor cores are idle while a CTA finds its next tile."""

    def __init__(self, value: Value, inverse: Value | None = None) -> None:
        self.value = value
        self.inverse = value.f.of(-1) // value.f.clamp(value, 1, 2**31 - 1) if inverse is None else inverse

    def divide(self, number: Value) -> tuple[Value, Value]:
        """The quotient and the remainder."""
        estimate = ((number.resized("i64", False) * self.inverse.resized("i64", False)) >> 32).resized("i32")
        rest = number - estimate * self.value
        is_short = rest.compare("uge", self.value)
        return estimate + is_short.cast("zext", "i32"), number.f.select(is_short, rest - self.value, rest)


class _Groups:
    """Rows in groups of `full`, of which the last may have fewer. A group is walked column by column."""

    def __init__(self, rows: Value, cols: Value, full: Value) -> None:
        self.rows, self.tiles, self.full = rows, _Divisor(cols * full), _Divisor(full)
        self.last = _Divisor(self.full.divide(rows)[1])

    def locate(self, number: Value) -> tuple[Value, Value, Value]:
        """The group, the row and the column of the `number`th tile."""
        f, full, last = number.f, self.full, self.last
        group, number = self.tiles.divide(number)
        is_full = group * full.value + full.value <= self.rows
        height = _Divisor(f.select(is_full, full.value, last.value), f.select(is_full, full.inverse, last.inverse))
        col, row = height.divide(number)
        return group, group * full.value + row, col


Walk = Callable[[Value], Sequence[Value]]  # from the number of a tile to its position on the order's three axes


def _positions(order: TileOrder, grid: Sequence[Value]) -> Callable[[Value], list[Value]]:
    """Gives the position of the tile that runs as the `number`th."""
    rows, cols, planes = (grid[axis] for axis in order.axes)
    walk = _longest_first(rows, cols, planes, order) if order.longest_first else _plane_by_plane(rows, cols, order)

    def position(number: Value) -> list[Value]:
        found = dict(zip(order.axes, walk(number), strict=True))
        return [grid[axis] - 1 - found[axis] if axis == order.backwards else found[axis] for axis in range(3)]

    return position


def _group_rows(rows: Value, order: TileOrder) -> Value:
    return rows.f.clamp(rows, 1, order.group) if order.group else rows


def _plane_by_plane(rows: Value, cols: Value, order: TileOrder) -> Walk:
    plane_tiles = _Divisor(rows * cols)
    groups = _Groups(rows, cols, _group_rows(rows, order))

    def walk(number: Value) -> Sequence[Value]:
        plane, number = plane_tiles.divide(number)
        _, row, col = groups.locate(number)
        return row, col, plane

    return walk


def _longest_first(rows: Value, cols: Value, planes: Value, order: TileOrder) -> Walk:
    r"""For tiles that get shorter with each column. The rows of all planes form groups of nearly one size.

    Persistent CTAs take their tiles back and forth, which evens out their loads as long as the lengths change steadily.
    A jump from one group's shortest tile to the next one's longest would not cancel, and the same CTAs can meet it
    again and again. So every other group runs from its shortest tile, and the last from its longest:

        length    \      /\
                   \    /  \
                    \  /    \
                     \/      \
        group       0   1   2

    A low group shares more in L2, so it grows past a plane only until it fills a few rounds. Persistent CTAs need more
    of them than those that the hardware deals out.
    """
    f, all_rows, plane_rows = rows.f, rows * planes, _Divisor(rows)

    def cdiv(a: Value, b: Value) -> Value:
        return (f.clamp(a, 1, 2**31 - 1) - 1) // f.clamp(b, 1, 2**31 - 1) + 1

    least_tiles = (3 if order.persistent else 2) * ROUND_TILES
    most_rows = f.unsigned("max", cdiv(f.of(least_tiles), cols), _group_rows(rows, order))
    full = cdiv(all_rows, cdiv(all_rows, most_rows))
    groups, last_group = _Groups(all_rows, cols, full), cdiv(all_rows, full) - 1

    def walk(number: Value) -> Sequence[Value]:
        group, row, col = groups.locate(number)
        plane, row = plane_rows.divide(row)
        return row, f.select(((group ^ last_group) & 1).equals(0), col, cols - 1 - col), plane

    return walk
