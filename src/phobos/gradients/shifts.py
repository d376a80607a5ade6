"""Proves that a shift cancels, as the maximum of a softmax does.

Let the shift `m` grow by `t`. A value then *moves*, to `value + rate * t`, or it *scales*, to `value * exp(rate * t)`:

    s - m  moves at -1        exp(s - m)  scales at -1        log(rowsum(exp(s - m))) + m  stays

Sums need equal rates, and products add them. If all that is stored stays, any shift gives the same results, and so
`m` is a constant to the derivative.
"""

from __future__ import annotations

import math

from phobos.frozen import frozen
from phobos.gradients import build
from phobos.gradients.nodes import Node, walk
from phobos.gradients.shapes import long_axes, moved_axes


@frozen(eq=False)
class Response:
    """The rate is `number` times the `scalars`."""

    scales: bool
    number: float
    scalars: tuple[Node, ...] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Response) or not math.isclose(self.number, other.number, rel_tol=1e-6):
            return False
        return not self.number or (self.scales, self.scalars) == (other.scales, other.scalars)

    def times(self, number: float, scales: bool | None = None) -> Response:
        return Response(self.scales if scales is None else scales, self.number * number, self.scalars)

    def plus(self, other: Response) -> Response | None:
        if not (self.number and other.number):
            return self if self.number else other
        if self == other.times(-1):
            return STAYS
        is_alike = (self.scales, self.scalars) == (other.scales, other.scalars)
        return Response(self.scales, self.number + other.number, self.scalars) if is_alike else None


STAYS = Response(False, 0)
_SAME = ("convert", "broadcast", "known", "stop_gradient")
_BASES = {"exp": 1.0, "exp2": math.log(2), "log": 1.0, "log2": 1 / math.log(2)}


def response(root: Node, shift: Node) -> Response | None:
    """None if it neither moves nor scales."""
    found: dict[Node, Response | None] = {shift: Response(False, 1)}
    axes: dict[Node, set[int]] = {shift: set(long_axes(build.bare(shift).shape))}  # along which `t` varies
    for node in walk([root], lambda node: node is not shift):
        if node is shift:
            continue
        args = node.args[:1] if node.op == "known" else node.args
        if node.op == "result" and node.args[0].op == "sums":
            args = node.args[0].args[0], node.args[0].args[1 + node.attr]
        given = [found[arg] for arg in args]
        moving = [arg for arg in args if found[arg] != STAYS]
        axes[node] = set().union(*(axes[arg] for arg in moving))
        if not moving:
            found[node] = STAYS
        elif None in given or any(axes[arg] != axes[node] for arg in moving):
            found[node] = None
        else:
            found[node] = _of(node, args, [item for item in given if item], axes[node], shift)
    return found[root]


def _of(node: Node, args: tuple[Node, ...], given: list[Response], axes: set[int], shift: Node) -> Response | None:
    first, last = given[0], given[-1]
    can_scale = all(item.scales or item == STAYS for item in given)
    can_move = not any(item.scales for item in given if item != STAYS)
    match node.op:
        case op if op in _SAME:
            return first if node.dtype.is_float else None
        case "neg":
            return first if first.scales else first.times(-1)
        case "add" | "sub" if can_move:
            return first.plus(last.times(1 if node.op == "add" else -1))
        case "add" | "sub" | "min" | "max":
            return _common(args, given)
        case "select" if first == STAYS:
            return given[2] if guards_a_zero(node) else _common(args[1:], given[1:])
        case "eq" | "ne" | "gt" | "lt" | "ge" | "le":
            return STAYS if _common(args, given) else None
        case "mul" | "div" if can_scale:
            return first.plus(last.times(1 if node.op == "mul" else -1))
        case "mul" | "div" if STAYS in given:
            (_, moving), (factor, _) = sorted(zip(args, given, strict=True), key=lambda pair: pair[1] == STAYS)
            number = build.number_of(factor)
            if node.op == "div" and factor is not args[1]:
                return None
            if number:
                return moving.times(number if node.op == "mul" else 1 / number)
            if not factor.shape and not factor.free - shift.free:
                factor = factor if node.op == "mul" else build.div(build.const(1, factor.dtype), factor)
                scalars = sorted((*moving.scalars, factor), key=lambda scalar: scalar.serial)
                return Response(False, moving.number, tuple(scalars))
        case "exp" | "exp2" if can_move:
            return first.times(_BASES[node.op], scales=True)
        case "log" | "log2" if can_scale:
            return first.times(_BASES[node.op], scales=False)
        case "reduce" if node.attr[1] not in axes:
            return first if node.attr[0] in ("max", "min") or (node.attr[0] == "sum" and first.scales) else None
        case "dot" if can_scale and STAYS in given:
            return None if (-1 if last == STAYS else -2) in axes else first.plus(last)
        case "result" if first == STAYS and last.scales and node.args[0].op == "sums":
            return None if args[0].args[0].free & shift.free else last
        case "permute" | "reshape":
            if node.op == "permute":
                moves = {axis: at - len(node.attr) for at, axis in enumerate(node.attr)}
            elif (moves := moved_axes(args[0].shape, node.shape) or {}) == {} and axes:
                return None
            moved = {moves.get(axis, axis) for axis in axes}
            axes.clear()
            axes.update(moved)
            return first
    return None


def _common(args: tuple[Node, ...], given: list[Response]) -> Response | None:
    """Zero scales at any rate, and infinity moves at any."""
    numbers = [build.number_of(arg) for arg in args]
    kept = next((item for item in given if item != STAYS), STAYS)
    neutral = (0,) if kept.scales else (math.inf, -math.inf)
    return kept if all(item == kept or number in neutral for item, number in zip(given, numbers, strict=True)) else None


def guards_a_zero(choice: Node) -> bool:
    """`where(total == 0, 1, total)`, for a row that has no terms and so no cotangents either."""
    test, instead, value = choice.args
    return test.op == "eq" and test.args[0] is value and build.number_of(test.args[1]) == 0 and instead.op == "const"


def cancelling_maxima(loss: Node) -> set[Node]:
    """Those that are subtracted from something, and make no difference in the end."""

    def is_maximum(node: Node) -> bool:
        if node.op in ("select", "max", "known", "convert"):
            return any(is_maximum(arg) for arg in node.args if arg.shape == node.shape)
        return node.dtype.is_float and (node.attr == "max" if node.op == "fold" else _reduces_by(node, "max"))

    subtracted = [node.args[1] for node in walk([loss]) if node.op == "sub" and is_maximum(node.args[1])]
    return {node for node in subtracted if response(loss, node) == STAYS}


def _reduces_by(node: Node, kind: str) -> bool:
    return node.op == "reduce" and node.attr[0] == kind
