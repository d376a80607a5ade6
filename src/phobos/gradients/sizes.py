"""Chooses what a backward kernel offers the tuner: tile sizes by the role of each axis, and counts of threads.

An axis is *owned* if the grid walks it, and *summed* if a loop does. The first value of each list runs untuned.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from phobos.gradients import build
from phobos.gradients.integers import poly
from phobos.gradients.nodes import Node, walk
from phobos.gradients.partial_sums import Stride
from phobos.gradients.ranges import count_of, counter_of, first_size, is_free_size, step_of
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.scheduling import Launch
from phobos.gradients.shapes import ONE, long_axes
from phobos.intmath import floor_power_of_two

TILE_ELEMENTS = 2048  # of a kernel with no dots
WIDE_TILE = 4096  # elements. With as many at once, two CTAs on each SM keep up with memory. Else it takes eight.
WARP_ROW = 1024  # elements that one warp can hold, and then sum with no barrier
FEW_CTAS, MANY_CTAS = 264, 1056


@dataclass
class Sizes:
    values: dict[Node, tuple[int, ...]] = field(default_factory=dict)  # for each free size
    threads: tuple[int, ...] = ()  # to search
    rows: Node | None = None  # or the size for each 64 of which there is a warpgroup
    is_wide: bool = True  # a CTA takes many elements at once

    def parts(self, launch: Launch, stride: Stride) -> Node:
        """How many partial sums fill the GPU."""
        firsts = Rewriter({size: build.const(values[0]) for size, values in self.values.items()})
        wanted = build.const(FEW_CTAS if self.is_wide else MANY_CTAS)
        for over in launch.grid:
            if over is not stride.parts:
                wanted = build.cdiv(wanted, build.apply("max", count_of(firsts(over)), ONE))
        return build.apply("min", wanted, count_of(firsts(stride.over)))


def sizes_for(launch: Launch, firsts: dict[str, int], forward_threads: int) -> Sizes:
    nodes = list(walk([*launch.grid, *(node for store in launch.stores for node in store.nodes)]))
    free = [node for node in nodes if is_free_size(node)]
    owned = [step_of(over) for over in launch.grid if step_of(over) in free]
    dots = [node for node in nodes if node.op == "dot"]
    fixed = {size: (value,) for size, value in launch.tiles.items()}

    def elements(shape: tuple[Node, ...], given: Mapping[Node, tuple[int, ...]]) -> int:
        return math.prod(given[size][0] if size in given else first_size(size, firsts) for size in shape)

    if not dots:
        shape = max((node.shape for node in nodes), key=lambda shape: (len(long_axes(shape)), elements(shape, {})))
        found = Sizes(_without_dots(launch, shape, free, firsts) | fixed)
        largest = max(elements(node.shape, found.values) for node in nodes)
        found.threads = (256, 512) if largest >= TILE_ELEMENTS else (128, 256) if largest > 256 else (64, 128)
        if 256 < largest <= WARP_ROW and any(node.op == "reduce" and node.attr[1] == -1 for node in nodes):
            found.threads += (32,)
        found.is_wide = largest >= WIDE_TILE
        return found

    on_tensor_cores = all(dot.args[0].dtype.is_narrow for dot in dots)
    sums = [node for node in nodes if node.op == "fold" and len(long_axes(node.shape)) > 1]
    sums = [node for node in sums if node.args[1].op != "fold"]
    is_chained = any(other.op == "dot" for dot in dots for other in walk(dot.args))
    rows = next((size for dot in dots for size in owned if size is dot.shape[-2]), None)
    widths = sum(elements(node.shape[-1:], {}) for node in sums if node.shape[-1] not in free)
    found = Sizes()
    values: tuple[int, ...]
    for size in free:
        if not on_tensor_cores:
            values = (64, 32) if size in owned else (32, 16)
        elif size is rows:
            values = (64,) if widths > 256 else (128, 64)
        elif size in owned:
            values = (256, 128, 64) if len(dots) == 1 else (128, 64) if len(dots) == 2 and not is_chained else (64, 128)
        elif is_chained:
            values = (32, 64) if len(sums) > 1 or widths > 128 else (64, 128)
        else:
            values = (64,)
        if size in owned and _has_recurrence(launch):
            values = tuple(dict.fromkeys((first_size(size, firsts), *values)))
        found.values[size] = values
    found.values |= fixed
    if on_tensor_cores and rows and len(owned) == 1 and all(value in (64, 128) for value in found.values[rows]):
        found.rows = rows
    elif not free or not owned:
        found.threads = tuple(dict.fromkeys((forward_threads, 128, 256)))
    return found


def _has_recurrence(launch: Launch) -> bool:
    """Its iterations follow each other, so it needs as many CTAs as the forward kernel had."""
    return any(store.loops and store.loops[-1].op == "loop" for store in launch.stores)


def _without_dots(
    launch: Launch, shape: tuple[Node, ...], free: list[Node], firsts: dict[str, int]
) -> dict[Node, tuple[int, ...]]:
    """Long rows, and as many of them as make a tile of the usual size."""
    loops = [node for store in launch.stores for node in walk([store.value]) if node.op == "range"]
    if parts := [step_of(over) for over in loops if counter_of(over).attr.name == "part" and step_of(over) in free]:
        # Many sums at once would spill, and where another loop stands around them there are few parts.
        is_crowded = len(launch.stores) > 3 or len(set(loops)) > 1
        return {size: (32,) if size not in parts else (16, 32, 128) if is_crowded else (128,) for size in free}
    values: dict[Node, tuple[int, ...]] = {size: (first_size(size, firsts),) for size in free}
    if _has_recurrence(launch):
        return values
    # Nor does a sum down the whole of a long axis get wider tiles than it had, which would leave it few CTAs.
    summed = [over for over in loops if step_of(over) in free and over.args[1] is build.ZERO]
    owned = [step_of(over) for over in launch.grid] if summed else []
    lengths = {step_of(over): n for over in launch.grid if (n := poly(over.args[2]).constant) and n > 0}
    room, long = TILE_ELEMENTS, [size for size in shape if size is not ONE]
    for size in reversed(long):
        if size in free:
            first = max(floor_power_of_two(room), 2)
            first = min(first, 256) if size is not long[0] else first
            first = min(first, first_size(size, firsts)) if size in owned else first
            first = min(first, max(2, floor_power_of_two(2 * lengths[size] - 1))) if size in lengths else first
            values[size] = (first, 2 * first) if free[1:] else (first, max(first // 2, 2), 2 * first)
        room //= values[size][0] if size in free else first_size(size, firsts)
    return values
