"""The derivative of each op, as the cotangents of its operands. An op that is not here is refused."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from phobos.dtypes import BF16
from phobos.frozen import frozen
from phobos.gradients import build, library, masks
from phobos.gradients.build import ZERO, add, apply, div, mul, neg, select, sub
from phobos.gradients.masks import Mask, varies_along
from phobos.gradients.nodes import Node, NoGradient, Shape, Symbol, refusal
from phobos.gradients.shapes import ONE, joint_shape, long_axes, moved_axes, size_at


@frozen
class Cotangent:
    """It is `value` where the mask holds, and zero elsewhere."""

    value: Node
    mask: Mask = ()

    def settled(self, which: Callable[[Node], bool] = lambda test: True) -> Cotangent:
        """With these of its conditions selected into the value."""
        now = [test for test in self.mask if which(test)]
        later = tuple(test for test in self.mask if test not in now)
        return Cotangent(masks.masked(self.value, now, later), later)

    def times(self, factor: Node) -> Cotangent:
        """Where the factor lies outside its tensor, the product is zero even if the cotangent is infinite."""
        if factor.op == "select" and build.number_of(factor.args[2]) == 0 and not masks.is_finite(factor):
            # Some product will need it masked, and so one `where` serves them all.
            fitting = [test for test in self.mask if joint_shape([factor.shape, test.shape]) == factor.shape]
            factor = masks.masked(factor, [test for test in fitting if test.shape])
        in_bounds = [test for test in masks.support(factor) if test.shape] if not masks.is_finite(self.value) else []
        rest, scalar = scalar_factor(self.value)
        if factor.shape or not rest.shape:
            return Cotangent(scaled(mul(rest, factor), scalar), masks.joined(self.mask, in_bounds))
        return Cotangent(scaled(rest, _scalar_product(scalar, factor) if scalar else factor), self.mask)

    def map(self, change: Callable[[Node], Node]) -> Cotangent:
        """By a linear function that keeps the axes of the mask."""
        rest, scalar = scalar_factor(self.value)
        return Cotangent(scaled(change(rest), scalar), self.mask)


def scalar_factor(node: Node) -> tuple[Node, Node | None]:
    """Scalar factors are kept outermost, so that they can be applied once, after a dot or a loop."""
    if node.op == "neg" and node.shape:
        return node.args[0], build.const(-1, node.dtype)
    is_scaled = node.op == "mul" and node.args[0].shape and not node.args[1].shape
    return (node.args[0], node.args[1]) if is_scaled else (node, None)


def _scalar_product(a: Node, b: Node) -> Node:
    """As one number times a quotient, in which `cap * (1.0 / cap)` has cancelled."""
    number, above, below = 1.0, list[Node](), list[Node]()
    pending = [(b, True), (a, True)]
    while pending:
        node, is_above = pending.pop()
        own, other = (above, below) if is_above else (below, above)
        if node.op == "const" and is_above:
            number *= node.attr
        elif node.op in ("mul", "div") and not node.name:
            pending += [(node.args[1], is_above == (node.op == "mul")), (node.args[0], is_above)]
        elif node.op == "neg" and not node.name:
            number, pending = -number, [*pending, (node.args[0], is_above)]
        elif node in other:
            other.remove(node)
        else:
            own.append(node)
    if number == -1 and above:
        number, above[0] = 1, neg(above[0])
    return functools.reduce(div, below, functools.reduce(mul, above, build.const(number, a.dtype)))


def scaled(node: Node, scalar: Node | None) -> Node:
    return node if scalar is None else neg(node) if build.number_of(scalar) == -1 else mul(node, scalar)


def merged(parts: Sequence[Cotangent]) -> Cotangent:
    mask = masks.shared(*(part.mask for part in parts))
    values = [masks.masked(part.value, part.mask, mask) for part in parts]
    return Cotangent(functools.reduce(_sum_of_two, values), mask)


def _sum_of_two(a: Node, b: Node) -> Node:
    if a is b:
        return Cotangent(a).times(build.const(2, a.dtype)).value
    for whole, patch in (a, b), (b, a):
        if patch.op == "insert" and build.number_of(patch.args[0]) == 0:
            _, part, *starts = patch.args
            sizes = tuple(size_at(part.shape, axis) for axis in range(-len(starts), 0))
            return build.insert(whole, add(build.extract(whole, tuple(starts), sizes), part), tuple(starts))
    return add(b, a) if a.op == "neg" and not a.name else add(a, b)


def summed_to(d: Cotangent, shape: Shape) -> Cotangent:
    """Undoes a broadcast."""
    for axis in long_axes(d.value.shape)[::-1]:
        if size_at(shape, axis) is ONE:
            d = d.settled(functools.partial(varies_along, axis=axis))
            d = Cotangent(_sum_along(d.value, axis), d.mask)
    return Cotangent(build.broadcast(d.value, shape), d.mask)


def _sum_along(node: Node, axis: int) -> Node:
    """Factors that are the same all along the axis stay outside the sum."""
    if node.op == "neg":
        return neg(_sum_along(node.args[0], axis))
    if node.op in ("mul", "div") and not varies_along(node.args[1], axis):
        return apply(node.op, _sum_along(node.args[0], axis), node.args[1])
    return build.reduce("sum", node, axis)


def no_rule(node: Node) -> NoGradient:
    what = node.attr[0] if node.op in ("reduce", "scan") else node.op
    return refusal(node.site, f"there is no rule for this `{what}`")


Number = Callable[[float], Node]


def _slopes_of_power(n: Number, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """Both are 0 at `pow(0, 0)`, as in PyTorch. The formulas would give NaN and -inf."""
    is_flat = apply("eq", b, n(0))
    is_edge = apply("or", apply("eq", y, n(0)), apply("and", is_flat, apply("eq", a, n(0))))
    return select(is_flat, n(0), mul(b, apply("pow", a, sub(b, n(1))))), select(is_edge, n(0), mul(y, apply("log", a)))


# The derivative by each operand, from a maker of constants, the result and the operands. A pair is a tile and a scalar.
_SLOPES: dict[str, Callable[..., Sequence[Node | tuple[Node, Node] | None]]] = {
    "mul": lambda n, y, a, b: (b, a),
    "rem": lambda n, y, a, b: (n(1), neg(apply("round", div(sub(a, y), b)))),
    "exp": lambda n, y, x: [y],
    "exp2": lambda n, y, x: [(y, n(math.log(2)))],
    "expm1": lambda n, y, x: [apply("exp", x)],
    "log": lambda n, y, x: [div(n(1), x)],
    "log2": lambda n, y, x: [div(n(1 / math.log(2)), x)],
    "log1p": lambda n, y, x: [div(n(1), add(n(1), x))],
    "sqrt": lambda n, y, x: [div(n(0.5), y)],
    "rsqrt": lambda n, y, x: [(mul(mul(y, y), y), n(-0.5))],
    "tanh": lambda n, y, x: [sub(n(1), mul(y, y))],
    "sin": lambda n, y, x: [apply("cos", x)],
    "cos": lambda n, y, x: [(apply("sin", x), n(-1))],
    "atan2": lambda n, y, a, b: [div(top, add(mul(a, a), mul(b, b))) for top in (b, neg(a))],
    "pow": _slopes_of_power,
    "abs": lambda n, y, x: [apply("sign", x)],
    "copysign": lambda n, y, a, b: (mul(apply("sign", a), apply("copysign", n(1), b)), None),
    **dict.fromkeys(("floor", "ceil", "round"), lambda n, y, x: [None]),
}

Value = Callable[[Node], Node]
Parts = Iterator[tuple[Node, Cotangent]]


def elementwise(node: Node, d: Cotangent, value: Value, is_active: Callable[[Node], bool]) -> Parts:
    """Each in the result's shape. `value` gives a node's value, for use in a backward kernel."""
    op, args = node.op, node.args
    if op in ("add", "sub", "neg"):
        for position, arg in enumerate(args):
            yield arg, d.times(build.const(-1, node.dtype)) if op == "neg" or (op == "sub" and position) else d
    elif op == "convert":
        yield args[0], Cotangent(build.convert(d.value, build.computed_in(args[0].dtype)), d.mask)
    elif op == "select":
        for arg, holds in (args[1], True), (args[2], False):
            yield arg, Cotangent(d.value, masks.joined(d.mask, masks.conditions(value(args[0]), holds)))
    elif op == "mul" and args[0] is args[1]:
        yield args[0], d.times(build.const(2, node.dtype)).times(value(args[0]))
    elif op == "div":
        divisor, minus = value(args[1]), build.const(-1, node.dtype)
        reciprocal = div(build.const(1, node.dtype), divisor)
        is_uniform = not long_axes(divisor.shape) or build.number_of(divisor) == 1
        yield args[0], d.times(build.bare(reciprocal)) if is_uniform else d.map(lambda rest: div(rest, divisor))
        yield args[1], d.times(value(node)).map(lambda rest: div(rest, divisor)).times(minus)
    elif library.has_slopes(op):
        call = build.apply(op, *map(value, args), dtype=node.dtype)
        for position, arg in enumerate(args):
            if is_active(arg) and (slope := library.slope(build.bare(call), position)):
                yield arg, d.times(slope)
    elif op in _SLOPES:
        slopes = _SLOPES[op](lambda number: build.const(number, node.dtype), value(node), *map(value, args))
        for arg, factors in zip(args, slopes, strict=True):
            if factors and is_active(arg):
                yield arg, functools.reduce(Cotangent.times, factors if isinstance(factors, tuple) else [factors], d)
    else:
        raise no_rule(node)


def structural(node: Node, d: Cotangent, value: Value) -> Parts:
    """Of the ops that move elements, or combine them along an axis."""
    source = node.args[0]
    match node.op:
        case "broadcast":
            yield source, d
        case "element":
            yield source, Cotangent(build.broadcast(d.value, source.shape), d.mask)
        case "permute":
            order = [node.attr.index(axis) - len(node.attr) for axis in range(-len(node.attr), 0)]
            flipped = transposed(d.value) if build.is_transpose(node) else build.permute(d.value, order)
            yield source, Cotangent(flipped, masks.permuted(d.mask, order))
        case "reshape":
            moves = moved_axes(node.shape, source.shape)
            d = d.settled(lambda test: moves is None and bool(test.shape))
            d = d.map(lambda rest: build.reshape(rest, source.shape))
            yield source, Cotangent(d.value, masks.with_axes_moved(d.mask, moves or {}))
        case "flip":
            d = d.settled(functools.partial(varies_along, axis=node.attr))
            yield source, d.map(lambda rest: build.flip(rest, node.attr))
        case "reduce" if node.attr[0] == "sum":
            yield source, Cotangent(build.broadcast(d.value, source.shape), d.mask)
        case "reduce" if node.attr[0] == "prod":
            yield source, Cotangent(build.broadcast(d.value, source.shape), d.mask).times(_others(value(source), node))
        case "scan" if node.attr[0] == "sum":
            _, axis, is_reverse = node.attr
            d = d.settled(functools.partial(varies_along, axis=axis))
            yield source, d.map(lambda rest: build.scan("sum", rest, axis, not is_reverse))
        case "extract":
            starts = tuple(map(value, node.args[1 : 1 + len(source.shape)]))
            d = d.settled(lambda test: bool(test.shape))
            yield (
                source,
                Cotangent(build.insert(build.full(0, d.value.dtype, source.shape), _tile(d.value), starts), d.mask),
            )
        case "insert":
            part, starts = node.args[1], tuple(map(value, node.args[2:]))
            sizes = tuple(size_at(part.shape, axis) for axis in range(-len(starts), 0))
            cut = [axis for axis in range(-len(sizes), 0) if sizes[axis] is not node.shape[axis]]
            d = d.settled(lambda test: any(varies_along(test, axis) for axis in cut))
            yield part, Cotangent(build.extract(d.value, starts, sizes), d.mask)
            yield source, Cotangent(build.insert(d.value, build.full(0, d.value.dtype, part.shape), starts), d.mask)
        case "take":
            d = d.settled(functools.partial(varies_along, axis=node.attr[0]))
            yield source, d.map(lambda rest: _put_back(rest, value(node.args[1]), source.shape, node.attr[0]))
        case "dot":
            yield from _dot(node, d, value)
        case _:
            raise no_rule(node)


def _tile(node: Node) -> Node:
    return build.broadcast(node, (ONE, ONE))


def _put_back(d: Node, positions: Node, shape: Shape, axis: int) -> Node:
    """Adds each element at its position along the axis."""
    if positions.op == "argsort":
        return build.take(d, build.argsort(positions, axis), axis)
    count, at = size_at(d.shape, axis), build.var(Symbol("taken", "counter", is_natural=True))
    starts = tuple(at if own == axis and count is not ONE else ZERO for own in range(-len(d.shape), 0))
    sizes = tuple(ONE if own == axis else d.shape[own] for own in range(-len(d.shape), 0))
    is_here = apply("eq", build.iota(axis, size_at(shape, axis)), build.extract(positions, starts, sizes))
    term = select(is_here, build.extract(d, starts, sizes), build.const(0, d.dtype))
    return term if count is ONE else build.fold("sum", build.loop_range(at, ZERO, count, ONE), term)


def _others(tile: Node, product: Node) -> Node:
    """For each element, the product of the others, which is no quotient if it is 0."""
    axis, zero, one = product.attr[1], build.const(0, tile.dtype), build.const(1, tile.dtype)
    is_zero = apply("eq", tile, zero)
    safe, zeros = select(is_zero, one, tile), select(is_zero, one, zero)
    has_no_other_zero = apply("eq", build.reduce("sum", zeros, axis), zeros)
    return select(has_no_other_zero, div(build.reduce("prod", safe, axis), safe), zero)


def transposed(node: Node) -> Node:
    """A dot that is transposed is the dot of its operands transposed, the other way round."""
    rest, scalar = scalar_factor(node)
    if rest.op == "dot":
        return scaled(build.dot(*map(build.transpose, rest.args[::-1])), scalar)
    if rest.op == "mul" and rest.args[0].op == "dot":
        return scaled(mul(transposed(rest.args[0]), build.transpose(rest.args[1])), scalar)
    if rest.op == "fold" and rest.attr == "sum":
        return scaled(build.fold("sum", rest.args[0], transposed(rest.args[1])), scalar)
    if rest.op == "add" and all(arg.shape == rest.shape for arg in rest.args):
        return scaled(add(*map(transposed, rest.args)), scalar)
    return scaled(build.transpose(rest), scalar)


def _operands(a: Node, b: Node) -> tuple[Node, Node]:
    """In the type that a backward dot takes, which is a half if both were widened from it."""
    halves = [x.args[0] if x.op == "convert" else x for x in (y.args[0] if y.op == "permute" else y for y in (a, b))]
    dtype = halves[0].dtype if halves[0].dtype == halves[1].dtype and halves[0].dtype.is_half else a.dtype
    dtype = a.dtype if a.dtype.is_half else BF16 if dtype.is_fp8 else dtype

    def narrowed(x: Node) -> Node:
        return build.permute(narrowed(x.args[0]), x.attr) if x.op == "permute" else build.convert(x, dtype)

    return narrowed(a), narrowed(b)


def _product(a: Node, b: Node) -> Node:
    """A factor for each row of `a`, or column of `b`, goes after the dot if the operand is then a plain load."""

    def split(operand: Node, axis: int) -> tuple[Node, Node | None]:
        if build.is_transpose(operand):
            inner, factor = split(operand.args[0], -3 - axis)
            return build.transpose(inner), factor and build.transpose(factor)
        if operand.op == "convert" and operand.args[0].op == "mul":
            for own, factor in operand.args[0].args, operand.args[0].args[::-1]:
                loaded = build.convert(own, operand.dtype)
                if loaded.op == "load" and loaded.shape == operand.shape and not varies_along(factor, axis):
                    return loaded, factor
        return operand, None

    (a, rows), (b, columns) = split(a, -1), split(b, -2)
    return functools.reduce(mul, filter(None, (rows, columns)), build.dot(a, b))


def _dot(node: Node, d: Cotangent, value: Value) -> Parts:
    a, b = _operands(*map(value, node.args))
    for operand, other, axis in (node.args[0], b, -1), (node.args[1], a, -2):
        # `axis` is the one of the result that this sums over. `other` has it in the same place.
        def is_only_along(test: Node, axis: int = axis) -> bool:
            return not varies_along(test, -3 - axis)

        in_bounds = [test for test in masks.support(other) if varies_along(test, axis) and is_only_along(test)]
        own = d if masks.is_finite(d.value) else Cotangent(d.value, masks.joined(d.mask, in_bounds))
        across = [test for test in d.mask if varies_along(test, axis) and is_only_along(test)]
        given = [test for test in d.mask if test not in across and is_only_along(test)]
        other = masks.masked(other, [test for test in across if not masks.is_finite(other, test)], given)
        own = own.settled(functools.partial(varies_along, axis=axis))
        rest, scalar = scalar_factor(own.value)
        rounded = build.convert(rest, other.dtype)
        product = _product(rounded, build.transpose(other)) if axis == -1 else _product(build.transpose(other), rounded)
        yield operand, Cotangent(scaled(product, scalar), own.mask)


def _is_of_kind(node: Node, kind: str) -> bool:
    return node.op in (kind, f"{kind}imum") or (node.op == "reduce" and node.attr[0] == kind)


def extreme(node: Node, d: Cotangent, value: Value) -> Parts:
    """The elements that tie for a maximum or a minimum share its cotangent evenly. A constant takes a tie whole."""
    kind, best = node.attr[0] if node.op == "reduce" else node.op[:3], value(node)
    bound = next((arg for arg in node.args if arg.op == "const"), None)
    if bound and all(arg.op != "fold" for arg in node.args):
        other = node.args[node.args[0] is bound]
        wins = apply("gt" if kind == "max" else "lt", value(other), bound)
        yield other, Cotangent(d.value, masks.joined(d.mask, [wins]))
    else:
        count = ties(node, best, value, kind).named("ties")
        yield from share(node, d.map(lambda rest: div(rest, count)), best, value, kind)


def ties(part: Node, best: Node, value: Value, kind: str) -> Node:
    if part.op == "reduce" and _is_of_kind(part, kind):
        inner = ties(part.args[0], best, value, kind)
        return build.reduce("sum", build.broadcast(inner, part.args[0].shape), part.attr[1])
    if part.op == "fold" and part.attr == kind:
        inner = ties(part.args[1], best, value, kind)
        return build.fold("sum", value(part.args[0]), build.broadcast(inner, part.shape))
    if _is_of_kind(part, kind):
        return add(*(ties(arg, best, value, kind) for arg in part.args))
    return select(apply("eq", value(part), best), build.const(1, best.dtype), build.const(0, best.dtype))


def share(part: Node, d: Cotangent, best: Node, value: Value, kind: str) -> Parts:
    """A loop among the parts gets the share as it is, and must compare its terms itself."""
    if _is_of_kind(part, kind):
        for arg in part.args:
            yield from share(arg, Cotangent(build.broadcast(d.value, arg.shape), d.mask), best, value, kind)
    elif part.op == "fold" and part.attr == kind:
        yield part, d
    else:
        yield part, Cotangent(d.value, masks.joined(d.mask, [apply("eq", value(part), best)]))
