"""Undoes habits that would cost a kernel its gradient, or make that slow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from phobos.dtypes import F64
from phobos.gradients import build, masks
from phobos.gradients.build import FALSE, ZERO
from phobos.gradients.carries import candidates, linear
from phobos.gradients.hidden_rows import HIDING
from phobos.gradients.integers import extreme, inequality, poly, proves
from phobos.gradients.nodes import Node, Store, contains, loop_parts, walk
from phobos.gradients.ranges import forward_size
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.shapes import ONE

TINY = 1e-5  # a guard of at most this much changes a total by no more than the fast `exp` does


def without_skipped_masks(old: Node, new: Node) -> Node:
    """Masks every tile, where the author masks only those that the mask cuts through:

        if col + BC > row { s = where(col + iota(-1) <= row + iota(-2), s, -inf) }

    Where the test fails the mask holds throughout, so the `where` alone gives the same.
    """
    if new.op != "select" or new.args[0].shape:
        return new
    for holds in True, False:
        masking, plain = new.args[1:] if holds else new.args[:0:-1]
        if masking.op == "select" and plain in masking.args[1:]:
            tests = masks.conditions(masking.args[0], masking.args[1] is plain)
            goals, facts = [*map(inequality, tests)], map(inequality, masks.conditions(new.args[0], not holds))
            known = [poly(forward_size(fact.node)) for fact in facts if fact is not None]
            if all(goal is not None and proves(poly(forward_size(goal.node)), known) for goal in goals):
                return masking
    return new


def with_sigmoids(old: Node, new: Node) -> Node:
    """Writes `a / (1 + exp(-x))` as `a * sigmoid(x)`. Its derivative, step by step, is NaN once `exp` overflows."""
    if new.op != "div" or new.args[1].op != "add" or new.dtype.is_narrow:
        return new
    power, one = sorted(new.args[1].args, key=lambda arg: arg.op == "const")
    if power.op != "exp" or build.number_of(one) != 1:
        return new
    sigmoid = build.apply("sigmoid", build.neg(power.args[0]))
    return build.mul(new.args[0], sigmoid).named(old.name, old.site)


def with_masks_outside(old: Node, new: Node) -> Node:
    """Writes `sigmoid(where(seen, s, -inf))` as `where(seen, sigmoid(s), 0)`, and likewise for -1e30 and for `relu`.

    The two are equal, since these functions are exactly 0 that far below. The second shows which tiles can be skipped.
    """
    if new.op not in masks.VANISHING or (score := new.args[0]).op != "select":
        return new
    test, *sides = score.args
    hidden = [(build.number_of(side) or 0) <= HIDING for side in sides]
    zero = build.const(0, new.dtype)
    values = [zero if is_hidden else build.apply(new.op, side) for side, is_hidden in zip(sides, hidden, strict=True)]
    return build.select(test, *values).named(old.name, old.site) if any(hidden) else new


def with_plain_guards(old: Node, new: Node) -> Node:
    """Writes `max(total, 1e-9)`, `total + 1e-9` and `where(total > 0, total, 1)` as `where(total == 0, .., total)`.

    The total of a softmax is 0 for a row with no terms, and else at least 1. Only so does its shift still cancel.
    """
    if new.op in ("max", "maximum", "add", "select"):
        total, guard = sorted(new.args[-2:], key=lambda arg: arg.op == "const")
        if guard.op != "const" or not _is_total(total):
            return new
        zero = build.const(0, total.dtype)
        if new.op == "select":
            test = new.args[0]
            kinds = ("gt", "ne") if total is new.args[1] else ("le", "eq")
            is_guard = test.op in kinds and test.args[0] is total and build.number_of(test.args[1]) == 0
        else:
            is_guard = 0 < guard.attr <= (1 if new.op != "add" else 1e-16 if total.dtype == F64 else TINY)
        if is_guard:
            return build.select(build.apply("eq", total, zero), guard, total).named(old.name, old.site)
    return new


def _is_total(node: Node) -> bool:
    """Whether it is a shifted sum of `exp(x - m)`, where `m` is the running maximum of that same `x`."""
    if node.op != "result":
        return False
    _, carries, firsts, nexts = loop_parts(node.args[0])
    factor, term = linear(nexts[node.attr], carries[node.attr]) or (None, node)
    if not factor or term.op != "reduce" or term.attr[0] != "sum" or term.args[0].op not in ("exp", "exp2"):
        return False
    for carry, first, after in zip(carries, firsts, nexts, strict=True):
        while first.op == "result":  # an earlier loop began the sum
            first = loop_parts(first.args[0])[2][first.attr]
        if (
            len(others := [leaf for leaf in candidates(after, "max") if leaf is not carry and leaf.op != "const"]) != 1
            or after is others[0]
        ):
            continue
        tops = [own for own in walk(others, lambda own: own.is_elementwise) if own.op == "reduce"]
        if len(tops) == 1 and tops[0].attr == ("max", term.attr[1]) and (build.number_of(first) or 0) <= HIDING:
            return _is_difference(term.args[0].args[0], tops[0].args[0], after)
    return False


def _is_difference(node: Node, scores: Node, top: Node) -> bool:
    """But for scalar factors."""

    def unscaled(own: Node) -> Node:
        while own not in (scores, top) and own.op in ("mul", "div") and not all(arg.shape for arg in own.args):
            own = own.args[not own.args[0].shape]
        return own

    gap = unscaled(node)
    return gap.op == "sub" and unscaled(gap.args[0]) is scores and top in walk(gap.args[1:], lambda n: n is not top)


def with_bounded_loops(stores: Sequence[Store]) -> Rewriter:
    """Ends a loop such as `for t in range(Lens[b])` where its stores leave their tensors, if that is all it is for.

    What a recurrence saves must have a size that the launcher knows.
    """
    nodes = list(walk(node for store in stores for node in store.nodes))
    used, given = {node.args[0] for node in nodes if node.op == "result"}, {}
    for loop in (node for node in nodes if node.op == "loop" and node not in used and len(node.args) > 1):
        counter, low, high, step = loop.args[0].args
        places = [store.place for store in stores if loop in store.loops]
        ends = [next(_extents_along(place, counter), ZERO) for place in places]
        if contains(high, "get", "load") and ends and ZERO not in ends:
            end = extreme("min", [high, extreme("max", ends)])
            given[loop.args[0]] = build.loop_range(counter, low, end, step).named(None, loop.site)
    return Rewriter(given)


def _extents_along(place: Node, counter: Node) -> Iterator[Node]:
    for cut, extent in zip(place.args, place.attr.shape, strict=True):
        if cut.op == "span" and cut.args[0] is counter and cut.args[2] is ONE:
            yield extent


def without_overwrites(stores: Sequence[Store]) -> list[Store]:
    """Of two stores to one slice, such as a default and then a value, the first counts only without the second."""
    kept = list(stores)
    for (at, early), (_, late) in itertools.combinations(enumerate(stores), 2):
        is_same = (early.place, early.loops) == (late.place, late.loops) and not late.adds
        if is_same and early.guard.free | late.guard.free <= late.place.free:
            kept[at] = replace(kept[at], guard=build.all_of([kept[at].guard, build.apply("not", late.guard)]))
    return [store for store in kept if store.guard is not FALSE]
