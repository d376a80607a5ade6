"""The derivative of a scan by any function, which is a linear scan the other way.

With `y[i] = f(y[i - 1], x[i])`, the whole cotangent of `y[i]` is

    g[i] = dy[i] + g[i + 1] * (the derivative of f by its left side, at i + 1)

and `x[i]` gets `g[i]` times the derivative by the right side. With several tiles that derivative is a matrix. Where it
is triangular, as for `h = a * h + x`, the cotangents are found one after another. Tiles that depend on each other,
as the two parts of a complex number do, share one scan of matrices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from phobos.dtypes import DType
from phobos.gradients import build
from phobos.gradients.masks import varies_along
from phobos.gradients.nodes import Combiner, Node, Symbol
from phobos.gradients.rewriting import substitute
from phobos.gradients.rules import Cotangent, Parts, Value, merged
from phobos.gradients.shapes import ONE

# Takes a result and the symbols of some vars, and gives their cotangents if that of the result is 1.
Derivatives = Callable[[Node, frozenset[Symbol]], dict[Node, list[Cotangent]]]


def _sides(names: Sequence[str], dtype: DType) -> tuple[Node, ...]:
    return tuple(build.var(Symbol(name, "carry"), dtype) for name in names)


@functools.cache
def _linear(dtype: DType, count: int) -> Combiner:
    """Of `h = a @ h + x` for a vector of `count` tiles. Each side has the rows of `a`, and then `x`."""
    span = range(count)
    names = ["a", "x"] if count == 1 else [*(f"a{i}{j}_" for i in span for j in span), *(f"x{i}_" for i in span)]
    left, right = (_sides([f"{name}{side}" for name in names], dtype) for side in (1, 2))
    rows, x = [right[i * count :][:count] for i in span], left[-count:]
    products = [build.total([*map(build.mul, row, left[j::count])]) for row in rows for j in span]
    moved = [
        build.add(build.total([*map(build.mul, row, x)]), own) for row, own in zip(rows, right[-count:], strict=True)
    ]
    return Combiner("link", (*left, *right), (*products, *moved))


def _groups(needs: Mapping[int, Collection[int]]) -> list[tuple[int, ...]]:
    """Those that need each other, directly or not, are one group. Each comes after the groups that it needs."""
    reached = {at: {at, *others} for at, others in needs.items()}
    for via in needs:
        reached = {at: own | reached[via] if via in own else own for at, own in reached.items()}
    order = sorted(needs, key=lambda at: len(reached[at]))
    return list(dict.fromkeys(tuple(other for other in needs if reached[other] == reached[at]) for at in order))


def _combiner(kind: str, dtype: DType) -> Combiner:
    args = _sides(("a", "b"), dtype)
    return Combiner(kind, args, (build.apply({"prod": "mul"}.get(kind, kind), *args),))


def scan_rule(node: Node, d: Cotangent, value: Value, derivatives: Derivatives) -> Parts:
    kind, axis, is_reverse = node.attr
    combiner, which = (_combiner(kind, node.dtype), 0) if isinstance(kind, str) else kind
    sources, count, size = [*map(value, node.args)], len(node.args), node.shape[axis]
    along, ahead = build.iota(axis, size), build.const(-1 if is_reverse else 1)

    def neighbour(tile: Node, move: Callable[[Node, Node], Node]) -> Node:
        """Zero past the ends."""
        return build.take(build.broadcast(tile, node.shape), build.broadcast(move(along, ahead), node.shape), axis)

    results = [build.scans(combiner, at, sources, axis, is_reverse) for at in range(count)]
    results = [value(node)] if isinstance(kind, str) else results
    values = [*(neighbour(result, build.sub) for result in results), *sources]
    markers = [build.var(Symbol("", "carry"), own.dtype, node.shape) for own in values]
    given = {arg: build.known(*pair) for arg, *pair in zip(combiner.args, markers, values, strict=True)}
    slopes: list[dict[int, Node]] = []  # for each result, by each argument
    for result in combiner.results:
        found = derivatives(substitute(result, given), frozenset(marker.attr for marker in markers))
        slopes.append({at: merged(found[own]).settled().value for at, own in enumerate(markers) if own in found})

    d = d.settled(functools.partial(varies_along, axis=axis))
    later = {at: [other for other in range(count) if other != at and at in slopes[other]] for at in range(count)}
    whole: dict[int, Node] = {}
    for group in _groups(later):
        terms = {
            at: [neighbour(build.mul(whole[k], slopes[k][at]), build.add) for k in later[at] if k in whole]
            + ([d.value] if at == which else [])
            for at in group
        }
        if not any(terms.values()):
            continue
        zero = build.const(0, d.value.dtype)
        sums = [build.broadcast(build.total(terms[at] or [zero]), node.shape) for at in group]
        if any(at in slopes[k] for at in group for k in group):
            links = [*(neighbour(slopes[k].get(at, zero), build.add) for at in group for k in group), *sums]
            link, first = _linear(sums[0].dtype, len(group)), len(group) ** 2
            sums = [build.scans(link, at, links, axis, not is_reverse) for at in range(first, len(links))]
        whole.update(zip(group, sums, strict=True))
    is_first = build.apply("eq", along, build.sub(size, ONE) if is_reverse else build.ZERO)
    for at, source in enumerate(node.args):
        zero = build.const(0, build.computed_in(source.dtype))
        parts = [build.mul(whole[k], slopes[k][count + at]) for k in whole if count + at in slopes[k]]
        yield source, Cotangent(build.select(is_first, whole.get(at, zero), build.total(parts or [zero])), d.mask)
