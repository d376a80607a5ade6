"""Splits a sum that has too few owners to fill the GPU, such as the gradient of a norm's weights.

Its terms are computed where the forward kernel had them, beside the other gradients. Each CTA strides through the
longest range and keeps its own sum, in `f32`. A second launch adds those up, always in the same order.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from phobos.frozen import frozen
from phobos.gradients import build
from phobos.gradients.build import NONE, TRUE, ZERO
from phobos.gradients.integers import poly
from phobos.gradients.nodes import Node, Store, Symbol, contains, walk
from phobos.gradients.owners import owned_by
from phobos.gradients.ranges import (
    MOST_SHORT,
    counter_of,
    first_size,
    fits_a_grid,
    is_short,
    is_tiled,
    step_of,
    with_limits,
)
from phobos.gradients.reverse import Contribution, Job, Scope, summed_over
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.rules import scalar_factor
from phobos.gradients.shapes import ONE, long_axes
from phobos.gradients.temporaries import lower_name, temporary

SPREAD = 32  # columns that a CTA of the second launch takes
FEW_TILES = 4  # splitting a sum of no more gains too few CTAs to pay for the second launch


@frozen
class Stride:
    """In place of the range `over`, the CTAs of `parts` each run `loop`."""

    over: Node
    parts: Node
    loop: Node


class PartialSums:
    def __init__(self, firsts: dict[str, int]) -> None:
        self.firsts = firsts  # the forward kernel's first values
        self.strides: dict[frozenset[Node], Stride | None] = {}  # by the counters of a scope
        self.spreads: dict[Hashable, Node] = {}

    def is_needed(self, part: Contribution) -> bool:
        owners = owned_by(part)
        others = [over for over in part.scope if over not in owners]
        if all(map(is_short, others)) or any(cut.op != "span" for cut in part.place.args):
            return False
        tiles = sum(step_of(over) is not ONE and step_of(over) in part.place.shape for over in owners)
        dots = [node for node in walk([part.value], lambda node: node.op != "fold") if node.op == "dot"]
        is_product = any(dot.args[0].shape[-1] is step_of(over) for dot in dots for over in others)
        if is_product and owners and all(map(self._has_few_tiles, others)):
            return False
        return tiles < (1 if is_product else 2) and all(map(fits_a_grid, part.scope))

    def unrolled(self, part: Contribution) -> list[Contribution]:
        """One for each step of the short loops that choose its slice, as a filter's taps do.

        Their sums then stand side by side in one CTA, which reads the terms once. As owners, each would read them.
        """
        if not self.is_needed(part) or contains(part.value, "dot"):
            return [part]
        copies = [part]
        for over in reversed(owned_by(part)):
            counter, low, high, step = over.args[:4]
            first, last = poly(low).constant, poly(high).constant
            if first is None or last is None or step is not ONE or not 0 < len(copies) * (last - first) <= MOST_SHORT:
                break
            if over is not copies[0].scope[-1]:
                break
            steps = [Rewriter({counter: build.const(at)}) for at in range(first, last)]
            copies = [Contribution(at(own.place), at(own.value), own.scope[:-1]) for own in copies for at in steps]
        return copies

    def _has_few_tiles(self, over: Node) -> bool:
        """As a head's columns do, when the forward kernel shares them among CTAs."""
        length = (poly(over.args[2]) - over.args[1]).constant
        return length is not None and is_tiled(over) and length <= FEW_TILES * first_size(step_of(over), self.firsts)

    def stride(self, part: Contribution, scope_has_loops: bool) -> Stride | None:
        """One for each scope, since its jobs share a kernel."""
        key = frozenset(map(counter_of, part.scope))
        others = [over for over in part.scope if over not in owned_by(part) and not is_short(over)]
        if key not in self.strides and not scope_has_loops:
            over = with_limits(max(others, key=lambda over: step_of(over) is not ONE))
            counter, low, high, step = over.args
            total = build.symbol(Symbol("PARTS", "extent", is_natural=True, is_stride=True))
            number = build.var(Symbol("part", "counter", True, below=total))
            loop = build.loop_range(counter, build.add(low, build.mul(number, step)), high, build.mul(total, step))
            self.strides[key] = Stride(over, build.loop_range(number, ZERO, total, ONE), loop)
        return self.strides.setdefault(key, None)

    def split(self, part: Contribution, name: str, scope_has_loops: bool) -> tuple[Job, Contribution] | None:
        """The job that stores the partial sums, and what they contribute."""
        owners, scope, value = owned_by(part), tuple(map(with_limits, part.scope)), part.value
        stride = self.stride(part, scope_has_loops)
        if stride and counter_of(stride.over).attr not in part.place.free:
            value = summed_over(stride.loop, value)
            scalar_factor(value)[0].named(lower_name(part.place.attr.name))
            scope = tuple(stride.parts if counter_of(over) is counter_of(stride.over) else over for over in scope)
        others = [over for over in scope if counter_of(over).attr not in part.place.free]
        dots = [node for node in walk([value]) if node.op == "dot"]
        size = dots and (128 if all(dot.args[0].dtype.is_narrow for dot in dots) else 32)
        tiles = {step_of(over): size or first_size(step_of(over), self.firsts) for over in others if is_tiled(over)}
        depends = [counter_of(over).attr for over in scope]
        held = temporary(name, value.dtype, part.place.shape, depends, scope, tiles)
        if held is None or not set(others) <= set(held.counted):
            return None
        job = Job(Store(held.place, held.stored(value), TRUE), scope, tuple(tiles.items()))

        cuts, target = list(held.place.args), list(part.place.args)
        ranges = [with_limits(over) for over in owners]
        long = [axis for axis in range(len(target)) if build.length_of(target[axis]) is not ONE]
        for position, axis in enumerate(long):
            start, length, step, low, high = target[axis].args
            is_wide = first_size(length, self.firsts) > SPREAD or position < len(long) - 1
            if length not in map(step_of, owners) and is_wide and step is ONE and high is NONE:
                over = self.spread("n" if position == len(long) - 1 else "m", length, position - len(long))
                end = (poly(start) + length).node
                end = NONE if poly(end) == part.place.attr.shape[axis] else end
                target[axis] = build.span(build.add(start, counter_of(over)), step_of(over), ONE, low, end)
                cuts[len(held.counted) + position] = build.span(counter_of(over), step_of(over))
                ranges.append(over)
        longest = (
            stride.parts
            if stride and stride.parts in others
            else max(others, key=lambda over: step_of(over) is not ONE)
        )
        for over in others:
            axis = held.counted.index(over)
            extent = held.tensor.shape[axis]
            if over is longest and len(long) < 2:
                own = self.spread("part", extent, None)
            else:
                own = self.one_by_one(counter_of(over), extent)
            cuts[axis] = build.span(counter_of(own), step_of(own))
            ranges.append(own)
        loaded, place = build.load(build.place(held.tensor, cuts)), build.place(part.place.attr, target)
        if len(long) < 2:
            loaded = build.reduce("sum", loaded, long_axes(loaded.shape)[0])
        return job, Contribution(place, build.reshape(loaded, place.shape), tuple(ranges))

    def spread(self, name: str, extent: Node, axis: int | None) -> Node:
        key = name, poly(extent), axis
        if key not in self.spreads:
            size = build.symbol(Symbol("", "size", True, size=build.const(SPREAD)))
            self.spreads[key] = build.loop_range(build.var(Symbol(name, "counter", True)), ZERO, extent, size)
        return self.spreads[key]

    def one_by_one(self, like: Node, extent: Node) -> Node:
        """Sums that shared a range get the same one again, and so share a loop."""
        counter = build.var(Symbol(like.attr.name, "counter", True, below=extent))
        return self.spreads.setdefault((like, poly(extent)), build.loop_range(counter, ZERO, extent, ONE))

    def strided(self, job: Job) -> Job:
        """A job of a scope that has a stride joins that loop."""
        stride = self.strides.get(frozenset(map(counter_of, job.ranges)))
        if not stride:
            return job
        ranges: Scope = tuple(
            stride.parts if counter_of(over) is counter_of(stride.over) else over for over in job.ranges
        )
        return replace(job, store=replace(job.store, loops=(stride.loop, *job.store.loops)), ranges=ranges)
