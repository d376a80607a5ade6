"""The layout that suits memory: each thread takes a short run, and neighbouring lanes take neighbouring runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from phobos.intmath import cdiv, divisors, floor_power_of_two
from phobos.layout.algebra import reshape
from phobos.layout.registers import COL, ROW, Layout, Mode


def blocked(shape: Sequence[int], warps: int, fast_axis: int = -1, run: int = 1, least_run: int = 1) -> Layout:
    """Runs of up to `run` elements along `fast_axis`, in the fewest registers.

    Warps take different rows where they can, so that reducing a row stays inside a warp.
    """
    return _blocked(tuple(shape), warps, fast_axis, run, least_run)


@cache
def _blocked(shape: tuple[int, ...], warps: int, fast_axis: int, run: int, least_run: int) -> Layout:
    order = [fast_axis, *(axis for axis in range(-1, -len(shape) - 1, -1) if axis != fast_axis)]
    return min(candidates(shape, warps, order, run, least_run), key=lambda layout: layout.registers)


def candidates(
    shape: tuple[int, ...], warps: int, order: list[int], run: int, least_run: int = 1, by_warps: Sequence[int] = ()
) -> list[Layout]:
    """The ways to put runs on the first axis of `order`. The threads that are left go to the others, in that order.

    `by_warps` is another order for the warps, with the same first axis.
    """
    while run > least_run and (math.prod(shape) < 32 * warps * run or shape[order[0]] % run):
        run //= 2
    runs = shape[order[0]] // run
    # Fewer than eight lanes side by side would split cache lines.
    lane_counts = [lanes for lanes in (32, 16, 8, 4, 2, 1) if min(8, runs) <= lanes < 2 * runs]
    shares = itertools.product(lane_counts, divisors(warps))
    return [_spread(shape, order, list(by_warps or order), run, lanes, along, warps) for lanes, along in shares]


def sparing(shape: tuple[int, ...], warps: int, fast_axis: int, run: int, spared: Collection[int]) -> list[Layout]:
    """Ways to put runs on `fast_axis`, in which warps go to the `spared` axes last. In the first ways lanes do too."""
    order = [fast_axis, *(axis for axis in range(-1, -len(shape) - 1, -1) if axis != fast_axis)]
    sparing_order = [fast_axis, *sorted(order[1:], key=spared.__contains__)]
    ways = [candidates(shape, warps, by_lanes, run, run, sparing_order) for by_lanes in (sparing_order, order)]
    return list(dict.fromkeys(layout for way in ways for layout in way))


def _spread(
    shape: tuple[int, ...], order: list[int], warp_order: list[int], run: int, lanes: int, warps_along: int, warps: int
) -> Layout:
    """With `lanes` lanes and `warps_along` warps on the first axis of both orders, and the rest on the others."""
    covered = dict.fromkeys(order, 1)

    def mode(size: int, axis: int) -> Mode:
        covered[axis] *= size
        return Mode(size, axis, covered[axis] // size)

    def share_out(first: int, total: int, axes: list[int]) -> tuple[Mode, ...]:
        modes, left = [mode(first, axes[0])], total // first
        for axis in axes[1:]:
            need = cdiv(shape[axis], covered[axis])
            size = next((size for size in divisors(left) if size >= need), left)
            modes.append(mode(size, axis))
            left //= size
        return (*modes, Mode(left))

    inner = mode(run, order[0])
    lane, warp = share_out(lanes, 32, order), share_out(warps_along, warps, warp_order)
    return Layout((inner, *(mode(cdiv(shape[axis], covered[axis]), axis) for axis in order)), lane, warp)


def by_rows(shape: Sequence[int], warps: int, rows: int) -> Layout:
    """For a short last axis: each thread takes runs of up to `rows` whole rows."""
    column = blocked((*shape[:-1], 1), warps, ROW, rows)
    return replace(column, register=(Mode(shape[COL], COL, 1), *column.register))


def sliceable_layouts(whole: tuple[int, ...], block: tuple[int, ...], warps: int, run: int, rows: int) -> list[Layout]:
    """Layouts for a block that a tile's slices are made of. The first suit memory best.

    A vector of the whole tile is `run` elements. If its rows are short, it may take `rows` of them to fill vectors.
    """
    fast_axis = next((axis for axis in reversed(range(-len(block), 0)) if block[axis] > 1), COL)
    # Where the slices take single positions of the last axes, one vector has some of each.
    fast_run = run // math.gcd(run, math.prod(whole[len(whole) + fast_axis + 1 :]))
    found = [blocked(block, warps, fast_axis, fast_run if fast_axis == COL else max(fast_run, rows))]
    found.append(unpadded(block, warps, run))
    # Slices that are cut again and again, as in an FFT, want all registers on the highest digits, or on the lowest.
    flat = 1, math.prod(block)
    for length in max(1, run // 4), floor_power_of_two(flat[COL] // (32 * warps)):
        found += filter(None, [reshape(blocked(flat, warps, COL, length), flat, block)])
    return found


def unpadded(shape: Sequence[int], warps: int, run: int, pads_first_axis: bool = False) -> Layout:
    """As `blocked` along the last axis, but threads take only factors of each axis, and registers take the rest.

    So a row of 96 in runs of 8 goes to 4 lanes, three times over, where `blocked` would pad it to 128. Threads that are
    left over are replicas, unless they may pad the first axis.
    """
    run = math.gcd(run, shape[-1])
    while run > 1 and math.prod(shape) < 32 * warps * run:
        run //= 2
    first = -len(shape)
    inside_out = range(-1, first - 1, -1)
    covered = dict.fromkeys(inside_out, 1)

    def left_on(axis: int) -> int:
        return cdiv(shape[axis], covered[axis])

    def mode(size: int, axis: int) -> Mode:
        covered[axis] *= size
        return Mode(size, axis, covered[axis] // size)

    def share_out(threads: int, axes: Sequence[int]) -> tuple[Mode, ...]:
        modes = []
        for axis in axes:
            modes.append(mode(math.gcd(threads, left_on(axis)), axis))
            threads //= modes[-1].size
        if pads_first_axis:
            modes.append(mode(next((size for size in divisors(threads) if size >= left_on(first)), threads), first))
            threads //= modes[-1].size
        return (*modes, Mode(threads))

    inner = mode(run, -1)
    lane, warp = share_out(32, inside_out), share_out(warps, inside_out[::-1])
    return Layout((inner, *(mode(left_on(axis), axis) for axis in inside_out)), lane, warp)
