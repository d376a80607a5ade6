"""Writes the sums of an online softmax as plain ones, under one shift for all iterations.

    c = c * exp(m - next_m) + term(next_m)        ends as        c0 * exp(m0 - M) + sums(term(M))

Any `M` will do if it cancels later. The one to save is `m + log(total)`: under it the total is 1, and an accumulator is
what attention stores anyway. The first value is one more term, which is how a sink gets its gradient.
Where `m` may be huge, the two parts are saved apart, and subtracted one after the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence

from phobos.frozen import frozen
from phobos.gradients import build
from phobos.gradients.nodes import Node, walk
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.shifts import STAYS, Response, guards_a_zero, response


@frozen
class ShiftedSums:
    """By their carries."""

    terms: dict[Node, Node]
    firsts: dict[Node, Node]
    rate: Response  # of each term, as the shift grows


def under_one_shift(
    shift: Node, after: Node, fixed: Node, parts: Mapping[Node, tuple[Node, Node]], firsts: Mapping[Node, Node]
) -> ShiftedSums | None:
    """`after` is the next value of the carry `shift`. `parts` has the factor and the term of each sum."""
    nodes = list(walk(node for pair in parts.values() for node in pair))
    given = {after: fixed} | {node: fixed for node in nodes if _made_finite(node) is after}
    rewriter = Rewriter(given | {node: shift for node in nodes if _made_finite(node) is shift})
    terms, starts, rates = {}, {}, []
    for carry, pair in parts.items():
        factor, terms[carry] = map(rewriter, pair)
        if not _is_change_of_shift(factor, shift, fixed):
            return None
        rates += [response(factor, fixed), response(terms[carry], fixed)]
        starts[carry] = firsts[carry]
        if build.number_of(firsts[carry]) != 0:
            starts[carry] = build.mul(build.widened(firsts[carry]), substitute(factor, {shift: firsts[shift]}))
    rate = rates[0]
    return ShiftedSums(terms, starts, rate) if rate and rate.scales and all(own == rate for own in rates) else None


def divisors_among(nodes: Collection[Node]) -> set[Node]:
    """What is divided by, or has its logarithm taken. Where that is 0, a row has no result to differentiate."""
    found = {node.args[-1] for node in nodes if node.op in ("div", "log", "log2")}
    return found | {node.args[2] for node in found if node.op == "select" and guards_a_zero(node)}


def saved_shift(last: Node, total: Node | None = None, rate: Response = STAYS) -> Node:
    """From the forward kernel's last shift and total. It is 0 for a row with no terms, which must stay finite."""
    zero = build.const(0, last.dtype)
    if total is None:
        return build.select(build.apply("eq", last, build.const(-math.inf, last.dtype)), zero, last)
    return build.select(build.apply("eq", total, zero), zero, build.add(last, _gap(total, rate)))


def _gap(total: Node, rate: Response) -> Node:
    gap = build.mul(build.apply("log", total), build.const(-1 / rate.number, total.dtype))
    for scalar in rate.scalars:
        gap = build.div(gap, scalar)
    return gap


def rest_of_shift(total: Node, rate: Response) -> Node:
    """What moves the last shift to where the total is 1."""
    zero = build.const(0, total.dtype)
    return build.select(build.apply("eq", total, zero), zero, _gap(total, rate))


def in_two_parts(loss: Node, rests: Mapping[Node, Node]) -> Node:
    """With its rest added to each shift. `s - (m + rest)` is computed as `s - m - rest`."""
    wholes = {shift: build.add(shift, rest) for shift, rest in rests.items()}

    def parts(node: Node) -> Sequence[Node]:
        if node in wholes.values():
            return node.args
        if node.op == "mul" and not node.args[0].shape:
            return [build.mul(node.args[0], part) for part in parts(node.args[1])]
        if node.op in ("mul", "div", "convert"):
            return [build.apply(node.op, part, *node.args[1:], dtype=node.dtype) for part in parts(node.args[0])]
        return ()

    def change(old: Node, new: Node) -> Node:
        both = parts(new.args[1]) if new.op == "sub" else ()
        return functools.reduce(build.sub, both, new.args[0]).named(old.name, old.site) if both else new

    return Rewriter(wholes, change)(loss)


def share_of(last: Node, total: Node) -> Node:
    """A sum's value under that shift."""
    one, is_empty = build.const(1, total.dtype), build.apply("eq", total, build.const(0, total.dtype))
    return build.convert(build.div(build.widened(last), build.select(is_empty, one, total)), last.dtype)


def _made_finite(node: Node) -> Node | None:
    """`m`, if it is `where(m == -inf, 0, m)`. Where they differ, the row has no terms yet."""
    if node.op != "select" or node.args[0].op not in build.COMPARISONS:
        return None
    (test, a, b), (value, edge) = node.args, node.args[0].args
    kept, other = (b, a) if test.op in ("eq", "le") else (a, b)
    is_guard = test.op in ("eq", "le", "ne", "gt") and build.number_of(edge) == -math.inf and other.op == "const"
    return value if is_guard and kept is value else None


def _is_change_of_shift(factor: Node, old: Node, new: Node) -> bool:
    """Whether it is `exp(rate * (old - new))`."""

    def is_zero(node: Node) -> bool:
        if node.op == "sub":
            return node.args[0] is node.args[1]
        return any(map(is_zero, node.args[: 1 + (node.op == "mul")])) if node.op in ("mul", "div", "neg") else False

    before, after = response(factor, old), response(factor, new)
    is_alone = not factor.free - new.free - old.free
    same = substitute(factor, {new: old})
    cancels = bool(before and after and before.plus(after) == STAYS)
    return is_alone and cancels and same.op in ("exp", "exp2") and is_zero(same.args[0])


def is_positive(node: Node) -> bool:
    """Or zero."""
    if node.op in ("exp", "exp2", "const"):
        return node.op != "const" or node.attr >= 0
    is_sum = node.op in ("add", "mul", "convert", "broadcast") or (node.op == "reduce" and node.attr[0] == "sum")
    parts = [arg for arg in node.args if arg.dtype.is_float]
    return (is_sum or node.op == "select") and bool(parts) and all(map(is_positive, parts))
