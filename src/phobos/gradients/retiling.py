"""Frees the tile sizes of a contribution once its costly part is stored, where only that part depended on them."""

from __future__ import annotations

from dataclasses import replace

from phobos.dtypes import F32
from phobos.gradients import build
from phobos.gradients.nodes import Node, make
from phobos.gradients.ranges import counter_of, fits_a_grid, is_tiled, new_counter, step_of
from phobos.gradients.reverse import Contribution
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.tilings import freed, is_seamless


def retiled(part: Contribution, made: dict[object, Node]) -> Contribution:
    """`made` has the new counters and sizes, so that contributions which shared a range still do."""
    for position in range(len(part.scope)):
        over = part.scope[position]
        counter, size = counter_of(over), step_of(over)
        if is_tiled(over) or size.op != "symbol" or size.attr.name or not fits_a_grid(over):
            continue
        if any(counter.attr in other.free for other in part.scope):
            continue
        is_owned = size in part.place.shape
        term = make("sink", (part.place, part.value, build.TRUE), F32) if is_owned else part.value
        if counter.attr in part.place.free and not is_owned:
            continue
        free = is_seamless([term], counter, size, []) and freed(over, size, [term], [])
        if free:
            given = {
                counter: made.setdefault(counter, new_counter(counter)),
                size: made.setdefault(size, build.symbol(replace(size.attr, kind="size"))),
            }
            rewriter = Rewriter(given)
            scope = (*part.scope[:position], free, *part.scope[position + 1 :])
            part = Contribution(rewriter(part.place), rewriter(part.value), tuple(map(rewriter, scope)))
    return part
