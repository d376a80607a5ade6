"""Ranges: of the grid's axes and of loops.

A range is *tiled* if its step is a `size` symbol. Its counter is then the first position of a tile that may have any
size and any start, and nothing comes of the positions past its end. The others keep the forward kernel's steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from phobos.gradients import build
from phobos.gradients.build import ZERO
from phobos.gradients.integers import Poly, evaluate, extreme, inequality, poly, proves
from phobos.gradients.nodes import Node, is_launch_constant, walk
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.shapes import ONE

MOST_SHORT = 16  # iterations of a loop that is not worth splitting


def counter_of(over: Node) -> Node:
    return over.args[0]


def step_of(over: Node) -> Node:
    return over.args[3]


def is_free_size(node: Node) -> bool:
    return node.op == "symbol" and node.attr.kind == "size"


def is_tiled(over: Node) -> bool:
    return is_free_size(step_of(over))


def forward_size(node: Node) -> Node:
    """With each size symbol written out."""
    sizes = [part for part in walk([node]) if part.op == "symbol" and not part.attr.name and part.attr.size]
    return substitute(node, {size: forward_size(size.attr.size) for size in sizes})


def first_size(size: Node, firsts: Mapping[str, int]) -> int:
    """`firsts` has the first values of the forward kernel's constants."""
    return int(evaluate(forward_size(size), firsts))


def with_limits(over: Node, limits: Iterable[Node] = ()) -> Node:
    counter, low, high, step = over.args[:4]
    return build.loop_range(counter, low, high, step, limits).named(None, over.site)


def with_step(over: Node, step: Node) -> Node:
    counter, low, high = over.args[:3]
    return build.loop_range(counter, low, high, step)


def fits_a_grid(over: Node) -> bool:
    return all(map(is_launch_constant, over.args[1:4]))


def count_of(over: Node) -> Node:
    _, low, high, step = over.args[:4]
    length = poly(high) - low
    whole = length.over(poly(step)) if poly(step) != 1 else length
    count = whole.node if whole is not None else build.cdiv(length.node, step)
    return count if proves(length) else build.apply("max", count, ZERO)


def is_short(over: Node) -> bool:
    count = poly(count_of(over)).constant
    return count is not None and count <= MOST_SHORT


def new_counter(like: Node, name: str | None = None) -> Node:
    return build.var(replace(like.attr, name=name or like.attr.name))


def bounds_of(over: Node, at: Node | Poly) -> list[Poly]:
    """None of them is negative if the position is in the range."""
    return [poly(at) - over.args[1], poly(over.args[2]) - 1 - at]


def farthest(form: Poly, ranges: Sequence[Node], is_upper: bool = True) -> Node | None:
    """A bound on it over all these ranges, which the launcher can work out."""
    for atom in form.atoms:  # `min(at + 64, L) - at` is at most 64, which its terms one by one would not show
        parts = form.split(atom) if atom.op in ("min", "max") and atom.free else None
        if parts and parts[0] == 1 and (parts[1].free or len(form.terms) == 1):
            found = [bound for arg in atom.args if (bound := farthest(parts[1] + arg, ranges, is_upper))]
            if len(found) == 2 or (found and atom.op == ("min" if is_upper else "max")):
                return extreme(atom.op, found)
    total = poly(0)
    for monomial, scale in form.terms.items():
        moving = [atom for atom in monomial if not is_launch_constant(atom)]
        factor = Poly({tuple(atom for atom in monomial if atom not in moving): scale})
        if moving:
            is_natural = proves(factor * (1 if scale > 0 else -1))
            bound = _farthest(moving[0], ranges, is_upper == (scale > 0)) if len(moving) == 1 and is_natural else None
            if bound is None:
                return None
            factor *= bound
        total += factor
    return total.node


def _farthest(atom: Node, ranges: Sequence[Node], is_upper: bool) -> Node | None:
    for over in ranges:
        if counter_of(over) is atom:
            return farthest(poly(over.args[2]) - 1 if is_upper else poly(over.args[1]), ranges, is_upper)
    bounds = [farthest(poly(arg), ranges, is_upper) for arg in atom.args if atom.op in ("min", "max", "div", "cdiv")]
    found = [bound for bound in bounds if bound]
    if atom.op == ("min" if is_upper else "max") and found:
        return extreme(atom.op, found)
    if len(found) == 2 and (atom.op in ("min", "max") or is_launch_constant(atom.args[1])):
        return build.apply(atom.op, *found)
    return None


def without_iotas(limit: Poly) -> Poly | None:
    """The most that it is for any element of the tiles."""
    given = {}
    for atom in (atom for atom in limit.atoms if atom.shape):
        parts = limit.split(atom) if atom.op == "iota" else None
        if not parts or not parts[0].constant:
            return None
        given[atom] = poly(atom.args[0]) - 1 if parts[0].constant > 0 else poly(0)
    return limit.replaced(given)


def tightened(over: Node) -> Node:
    """With no limits, and without the steps that they rule out."""
    counter, low, high, step, *limits = over.args
    lows, highs = [], [high]
    for limit in map(poly, limits):
        if is_tiled(over):  # the counter stands for each position of its tile
            limit = limit.replaced(
                {atom: poly(0) for atom in limit.atoms if atom.op == "iota" and atom.args[0] is step}
            )
        widest = without_iotas(limit)
        parts = widest and widest.split(counter)
        if not parts or not (slope := parts[0].constant):
            continue
        if slope > 0:
            least = (parts[1] * -1).node
            lows.append(least if slope == 1 else build.div(build.apply("max", least, ZERO), build.const(slope)))
        else:
            highs.append(
                (parts[1] + 1).node if slope == -1 else build.add(build.div(parts[1].node, build.const(-slope)), ONE)
            )
    first = extreme("max", [low, *lows])
    if step is not ONE and first is not low and not (is_tiled(over) and first.op == "var"):
        rounded = build.cdiv if len(_exact_limits(over)) == len(limits) else build.div
        first = build.add(low, build.mul(rounded(build.sub(first, low), step), step))
    return build.loop_range(counter, first, extreme("min", highs[::-1]), step)


def _exact_limits(over: Node) -> list[Poly]:
    """Those that say of each step as a whole whether it counts, and from which a bound follows with no rounding."""
    forms = [] if is_tiled(over) else [poly(limit) for limit in over.args[4:] if not limit.shape]
    return [form for form in forms if (parts := form.split(counter_of(over))) and parts[0].constant in (1, -1)]


def with_tight_ranges(old: Node, new: Node) -> Node:
    """A sum also loses the tests that its new bounds make true. A `where` around a dot would cost an accumulator."""
    if new.op == "range":
        return tightened(new)
    if new.op != "fold" or len(facts := _exact_limits(old.args[0])) != len(old.args[0].args[4:]) or not facts:
        return new
    counter = counter_of(new.args[0])

    def without_tests(old: Node, own: Node) -> Node:
        goal = inequality(own) if not own.shape and counter.attr in own.free else None
        return build.TRUE if goal is not None and proves(goal, facts) else own

    term = Rewriter(change=without_tests)(new.args[1])
    return build.fold(new.attr, new.args[0], term).named(old.name, old.site)
