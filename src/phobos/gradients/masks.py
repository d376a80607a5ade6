"""Where a value is known to be zero, and how to make it so where it must be.

A cotangent is zero on the side of a `where` that was not taken, and in the rows that the forward kernel never stored.
What it is multiplied by may be infinite there, so the zero has to be selected again before anything is summed. That
is left out where it is certain to be zero already.

A *mask* is a tuple of conditions, all of which hold wherever the value is not zero. Tensors are taken to be finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from phobos.gradients import build, library
from phobos.gradients.build import FALSE, NONE, TRUE
from phobos.gradients.integers import at_least_zero, inequality, poly, proves
from phobos.gradients.nodes import Node
from phobos.gradients.shapes import ONE, joint_shape, long_axes, moved_axes, size_at

Mask = tuple[Node, ...]

_KEEP_ZERO = {
    "neg", "convert", "broadcast", "stop_gradient", "abs", "sqrt", "tanh", "sin", "erf", "expm1", "log1p", "relu",
    "relu6", "silu", "gelu", "mish", "hardtanh",
}  # fmt: skip
_KEEP_FINITE = {
    "add", "sub", "mul", "neg", "convert", "broadcast", "reshape", "permute", "flip", "take", "extract", "insert",
    "element", "dot", "reduce", "min", "max", "minimum", "maximum", "abs", "tanh", "sin", "cos", "floor", "ceil",
    "round", "stop_gradient",
}  # fmt: skip
VANISHING = ("sigmoid", "relu", "softplus")  # 0 at -inf
_OPPOSITES = {"eq": "ne", "ne": "eq"}


def conditions(test: Node, holds: bool = True) -> Mask:
    """The test, or its opposite, taken apart at `&&`."""
    test = build.bare(test)
    if test.op == "not":
        return conditions(test.args[0], not holds)
    if test.op == ("and" if holds else "or"):
        return joined(*(conditions(side, holds) for side in test.args))
    if (form := inequality(test)) is not None:
        form = form if holds else form * -1 - 1
        return () if proves(form) else (at_least_zero(form),)
    if not holds:
        test = build.apply(_OPPOSITES[test.op], *test.args) if test.op in _OPPOSITES else build.apply("not", test)
    return () if test is TRUE else (test,)


def joined(*masks: Iterable[Node]) -> Mask:
    return tuple(dict.fromkeys(condition for mask in masks for condition in mask))


def implies(mask: Sequence[Node], condition: Node) -> bool:
    if condition in mask or FALSE in mask:
        return True
    goal = inequality(condition)
    return goal is not None and proves(goal, [form for form in map(inequality, mask) if form is not None])


def shared(*masks: Mask) -> Mask:
    return tuple(condition for condition in joined(*masks) if all(implies(mask, condition) for mask in masks))


def varies_along(node: Node, axis: int) -> bool:
    return size_at(build.bare(node).shape, axis) is not ONE


def _moved(mask: Mask, move: Callable[[Node], Node]) -> Mask:
    """With the same change of axes at the leaves of each condition."""

    @functools.cache
    def moved(node: Node) -> Node:
        if not long_axes(node.shape):
            return node
        return build.apply(node.op, *map(moved, node.args), dtype=node.dtype) if node.is_elementwise else move(node)

    return joined(*(conditions(moved(condition)) for condition in mask))


def permuted(mask: Mask, order: Sequence[int]) -> Mask:
    return _moved(mask, lambda leaf: build.permute(leaf, order))


def with_axes_moved(mask: Mask, moves: dict[int, int]) -> Mask:
    return _moved(mask, lambda leaf: build.with_axes_moved(leaf, moves))


def positions(place: Node) -> list[Node]:
    """For each axis of the tensor, where each element of the slice is on it."""
    walkers, found = build.walkers_of(place), []
    for axis, cut in enumerate(place.args):
        if axis not in walkers:
            found.append(cut.args[0])
        elif cut.op == "pick":
            found.append(build.with_axes_moved(cut.args[0], {-1: walkers[axis]}))
        else:
            found.append(build.add(cut.args[0], build.mul(build.iota(walkers[axis], cut.args[1]), cut.args[2])))
    return found


@functools.lru_cache(maxsize=512)
def inside(place: Node, with_window: bool = True) -> Mask:
    """Holds for the elements of the slice that are not masked."""
    forms = []
    for at, cut, size in zip(positions(place), place.args, place.attr.shape, strict=True):
        low, high = cut.args[-2:] if with_window else (NONE, NONE)
        forms += [poly(at) - edge for edge in (build.ZERO, low) if edge is not NONE]
        forms += [poly(edge) - 1 - at for edge in (size, high) if edge is not NONE]
    return joined(at_least_zero(form) for form in forms if not proves(form))


@functools.lru_cache(maxsize=4096)
def is_finite(node: Node, unless: Node | None = None) -> bool:
    """Overflow of sums and products aside. With a condition, it need only be so where that fails."""
    if unless and node.op in ("exp", "exp2"):
        return _is_bounded(node.args[0], unless)
    if not node.dtype.is_float or node.op in ("load", "get", "symbol", "saved", "uniform", "randn"):
        return True
    if node.op == "var":
        return bool(node.attr.kind == "cotangent")
    if node.op == "const":
        return math.isfinite(node.attr)
    if node.op == "div":
        return not node.args[1].shape and not node.args[1].free and is_finite(node.args[0], unless)
    if node.op in ("log", "sqrt", "rsqrt", "exp") and not (node.shape or node.free):  # a parameter, such as a scale
        return is_finite(node.args[0])
    if node.op in ("fold", "scan"):
        return "sum" in (node.attr if node.op == "scan" else [node.attr]) and is_finite(node.args[-1])
    is_tame = node.op in _KEEP_FINITE or node.op == "select" or library.has_slopes(node.op) or library.is_slope(node.op)
    return is_tame and all(is_finite(arg, unless if node.is_elementwise else None) for arg in node.args)


def _is_bounded(score: Node, unless: Node) -> bool:
    """Whether it is at most 0 where the condition fails, as a score is in a row of out-of-bounds fill."""
    if score.op == "const":
        return bool(score.attr <= 0)
    if score.op in ("select", "add"):
        return all(_is_bounded(arg, unless) for arg in score.args[-2:])
    if score.op == "sub":
        return _is_bounded(score.args[0], unless) and unless in support(score.args[1])
    return unless in support(score)


@functools.lru_cache(maxsize=4096)
def support(node: Node, is_loose: bool = False) -> Mask:
    """A mask of the value as it is computed. A loose one takes zero times anything for zero."""

    def of(arg: Node) -> Mask:
        return support(arg, is_loose)

    def product(a: Node, b: Node, left: Mask, right: Mask) -> Mask:
        pairs = [*((test, b) for test in left), *((test, a) for test in right)]
        kept = (test for test, other in pairs if is_loose or is_finite(other, test if node.op == "mul" else None))
        return joined(kept, shared(left, right))

    args = node.args
    match node.op:
        case "const":
            return (FALSE,) if node.attr == 0 else ()
        case "load":
            return inside(args[0])
        case "select":
            taken, other = joined(conditions(args[0]), of(args[1])), joined(conditions(args[0], False), of(args[2]))
            return shared(taken, other)
        case "add" | "sub":
            return shared(*map(of, args))
        case "mul":
            return product(args[0], args[1], of(args[0]), of(args[1]))
        case "div":
            return of(args[0]) if is_loose or not (args[1].shape or args[1].free) else ()
        case "exp" | "exp2":
            return _unhidden(args[0])
        case "dot":
            left = tuple(condition for condition in of(args[0]) if not varies_along(condition, -1))
            right = tuple(condition for condition in of(args[1]) if not varies_along(condition, -2))
            return product(args[0], args[1], left, right)
        case "reduce":
            return tuple(condition for condition in of(args[0]) if not varies_along(condition, node.attr[1]))
        case "permute":
            return permuted(of(args[0]), node.attr)
        case "reshape" if (moves := moved_axes(args[0].shape, node.shape)) is not None:
            return with_axes_moved(of(args[0]), moves)
        case "known":
            return of(args[0])
        case "fold" | "result" if node.attr == "sum" or args[0].op == "sums":
            over, term = args if node.op == "fold" else (args[0].args[0], args[0].args[1 + node.attr])
            return tuple(condition for condition in of(term) if not condition.free & over.args[0].free)
    kept = of(args[0]) if node.op in _KEEP_ZERO else ()
    return joined(kept, _unhidden(args[0])) if node.op.removesuffix("_slope") in VANISHING else kept


def _unhidden(score: Node) -> Mask:
    """Holds wherever it is not -inf."""
    args = score.args
    match score.op:
        case "const":
            return (FALSE,) if score.attr == -math.inf else ()
        case "select":
            sides = [joined(conditions(args[0], side == 1), _unhidden(args[side])) for side in (1, 2)]
            return shared(*sides)
        case "add":
            return joined(*(_unhidden(arg) for arg in args))
        case "sub" if args[1].op == "select" and build.number_of(args[1].args[2]) == math.inf:
            return joined(_unhidden(args[0]), conditions(args[1].args[0]))
        case "sub" | "convert" | "broadcast":
            return _unhidden(args[0])
        case "mul" | "div":  # by a scalar that is not positive, the forward kernel has no result either
            tile, scalar = args if not args[1].shape or score.op == "div" else args[::-1]
            if not scalar.shape and (build.number_of(scalar) or 1) > 0:
                return _unhidden(tile)
    return ()


def masked(value: Node, mask: Iterable[Node], given: Iterable[Node] = ()) -> Node:
    """The value with zeros where the mask fails. What it is where `given` fails does not matter."""
    known, needed = joined(given, support(value)), list(mask)
    for condition in list(needed):
        if implies([*known, *(other for other in needed if other is not condition)], condition):
            needed.remove(condition)
    return _selected(value, tuple(needed)) if needed else value


def _selected(value: Node, mask: Mask) -> Node:
    """The `where` goes to the one factor that may be infinite, which other products then share."""
    if value.op == "neg":
        return build.neg(_selected(value.args[0], mask)).named(value.name)
    if value.op == "select" and build.number_of(value.args[2]) == 0 and value.args[0].shape:
        return _selected(value.args[1], joined(conditions(value.args[0]), mask)).named(value.name)
    args, test = value.args, build.all_of(sorted(mask, key=lambda condition: condition.serial))
    fits = joint_shape([value.shape, test.shape]) == value.shape
    if value.op == "mul" and is_finite(args[0]) != is_finite(args[1]):
        tame, wild = args if is_finite(args[0]) else args[::-1]
        if joint_shape([wild.shape, test.shape]) == wild.shape:
            wild = _selected(wild, mask)
            return build.mul(*((tame, wild) if tame is args[0] else (wild, tame))).named(value.name)
    if value.op == "mul" and not args[1].shape and is_finite(args[1]) and fits:
        return build.mul(_selected(args[0], mask), args[1]).named(value.name)
    if value.op == "convert" and args[0].dtype.is_float and not is_finite(args[0]):
        return build.convert(_selected(args[0], mask), value.dtype).named(value.name)
    if value.op in ("exp", "exp2") and args[0].op == "sub" and fits:
        scores, shift = args[0].args
        if joint_shape([shift.shape, test.shape]) == shift.shape and _is_score(scores):
            endless = build.select(test, shift, build.const(math.inf, shift.dtype)).named(shift.name)
            return build.apply(value.op, build.sub(scores, endless)).named(value.name)
        if scores.op == "select" and build.number_of(scores.args[2]) == -math.inf and is_finite(shift):
            hidden = build.select(build.all_of([scores.args[0], *mask]), *scores.args[1:]).named(scores.name)
            return build.apply(value.op, build.sub(hidden, shift)).named(value.name)
    return build.select(test, value, build.const(0, value.dtype)).named(value.name)


def _is_score(node: Node) -> bool:
    """Finite, or -inf."""
    if node.op in ("select", "convert"):
        return all(map(_is_score, node.args))
    if node.op == "sub":
        return _is_score(node.args[0]) and is_finite(node.args[1])
    return is_finite(node) or build.number_of(node) == -math.inf
