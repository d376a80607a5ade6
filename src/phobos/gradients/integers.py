"""Positions as polynomials, and proofs of inequalities between them. Positions are taken not to wrap."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from phobos.dtypes import I64
from phobos.gradients import build
from phobos.gradients.nodes import Node, Symbol, refusal, walk
from phobos.gradients.plan import OPERATORS, Size
from phobos.limits import MAX_FACTORS

Monomial = tuple[Node, ...]
MOST_FACTS = 4  # in one proof
LARGEST_FACTOR = 2**20  # of a position. A larger one is likely a hash's, which is meant to wrap.


class Poly:
    """A sum of products of atoms: the nodes that are no sums or products themselves."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: scale for monomial, scale in terms.items() if scale}

    def __add__(self, other: Poly | Node | int) -> Poly:
        terms = dict(self.terms)
        for monomial, scale in poly(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + scale
        return Poly(terms)

    def __sub__(self, other: Poly | Node | int) -> Poly:
        return self + poly(other) * -1

    def __mul__(self, other: Poly | Node | int) -> Poly:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in poly(other).terms.items():
                monomial = tuple(sorted(left + right, key=_rank))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Poly(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly | Node | int) and self.terms == poly(other).terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return repr(self.node)

    @property
    def atoms(self) -> list[Node]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def free(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.free for atom in self.atoms))

    @property
    def constant(self) -> int | None:
        return None if self.atoms else self.terms.get((), 0)

    def replaced(self, given: Mapping[Node, Poly]) -> Poly:
        result = Poly({})
        for monomial, scale in self.terms.items():
            result += functools.reduce(operator.mul, (given.get(atom, _atom(atom)) for atom in monomial), poly(scale))
        return result

    def split(self, atom: Node) -> tuple[Poly, Poly] | None:
        """`slope` and `rest` of `slope * atom + rest`, if neither depends on the atom."""
        rest = self.replaced({atom: Poly({})})
        slope = self.replaced({atom: poly(1)}) - rest
        is_inside = any(atom in walk([other]) for other in (*rest.atoms, *slope.atoms))
        return (slope, rest) if not is_inside and slope * atom + rest == self else None

    def over(self, divisor: Poly) -> Poly | None:
        """The exact quotient by one term."""
        if len(divisor.terms) != 1:
            return None
        ((factors, by),) = divisor.terms.items()
        terms = {}
        for monomial, scale in self.terms.items():
            left = list(monomial)
            for factor in factors:
                if factor not in left:
                    return None
                left.remove(factor)
            if scale % by:
                return None
            terms[tuple(left)] = scale // by
        return Poly(terms)

    def sides(self) -> tuple[Poly, Poly]:
        """What is added, and what is taken away."""
        added = Poly({monomial: scale for monomial, scale in self.terms.items() if scale > 0})
        return added, added - self

    @property
    def node(self) -> Node:
        def products(side: Poly) -> Iterator[Node]:
            for monomial in sorted(side.terms, key=lambda monomial: [*map(_rank, monomial)] or [(9, 0)]):
                yield functools.reduce(build.mul, (*monomial, build.const(side.terms[monomial])))

        added, taken = self.sides()
        if not added.terms and taken.terms:
            first, *others = products(taken)
            return functools.reduce(build.sub, others, build.neg(first))
        if taken.terms and added.atoms and () in added.terms:  # the number goes last
            return build.add((self - added.terms[()]).node, build.const(added.terms[()]))
        return functools.reduce(build.sub, products(taken), build.total([*products(added)] or [build.ZERO]))


def _rank(atom: Node) -> tuple[int, int]:
    return 0 if atom.free else 1 if atom.op == "iota" else 2, atom.serial


def _atom(node: Node) -> Poly:
    return Poly({(node,): 1})


def poly(value: Poly | Node | int) -> Poly:
    if isinstance(value, Poly):
        return value
    return Poly({(): value}) if isinstance(value, int) else _poly_of(value)


@functools.lru_cache(maxsize=4096)
def _poly_of(node: Node) -> Poly:
    if node.op == "const":
        return poly(int(node.attr))
    if node.op == "broadcast" or (node.op == "convert" and node.dtype == I64 and node.args[0].dtype.kind == "int"):
        return poly(node.args[0])
    if node.op == "symbol" and node.attr.kind == "constant" and node.attr.size:
        return poly(node.attr.size)
    if node.op in ("div", "rem", "cdiv") and None not in (numbers := [poly(arg).constant for arg in node.args]):
        return poly(OPERATORS[node.op](*numbers))
    if node.op == "neg":
        return poly(node.args[0]) * -1
    if node.op in ("add", "sub", "mul", "distance"):
        a, b = map(poly, node.args)
        if node.op == "mul" and _factors_in_product(a, b) > MAX_FACTORS:
            reason = f"multiplied out, this integer has more than the limit of {MAX_FACTORS:,} factors"
            raise refusal(node.site, reason, "compute it in another kernel, and pass it in a tensor")
        return a + b if node.op == "add" else a * b if node.op == "mul" else a - b
    return _atom(node)


def _factors_in_product(a: Poly, b: Poly) -> int:
    return sum(map(len, a.terms)) * len(b.terms) + sum(map(len, b.terms)) * len(a.terms)


def is_integer(node: Node) -> bool:
    return node.dtype.kind == "int" and node.dtype.bits in (0, 32, 64)


def is_position(form: Poly) -> bool:
    """Whether it is made of counters, sizes and `iota`s in a way that is not likely to wrap."""
    hashing = ("xor", "shl", "shr", "convert", "bitcast")
    is_hashed = any(node.op in hashing for node in walk(form.atoms, lambda node: node.is_elementwise))
    return not is_hashed and all(abs(scale) < LARGEST_FACTOR for scale in form.terms.values())


def at_least_zero(form: Poly) -> Node:
    """The one node for `form >= 0`."""
    if form.constant is not None:
        return build.TRUE if form.constant >= 0 else build.FALSE
    is_strict = form.terms.get((), 0) < 0
    added, taken = (form + 1 if is_strict else form).sides()
    if not taken.atoms:
        return build.apply("gt" if is_strict else "ge", added.node, taken.node)
    return build.apply("lt" if is_strict else "le", taken.node, added.node)


def inequality(test: Node) -> Poly | None:
    """What is not negative just where the test holds, if it orders positions."""
    if test.op not in ("lt", "le", "gt", "ge") or not all(map(is_integer, test.args)):
        return None
    low, high = test.args if test.op[0] == "l" else test.args[::-1]
    form = poly(high) - low - int(test.op[1] == "t")
    return form if is_position(form) else None


def _is_positive(atom: Node) -> bool:
    return atom.op == "symbol" and atom.attr.kind in ("size", "constant") and atom.attr.is_natural


def _is_natural(atom: Node) -> bool:
    if atom.op in ("symbol", "var"):
        return bool(atom.attr.is_natural)
    if atom.op in ("div", "rem", "cdiv", "min", "max"):
        return (any if atom.op == "max" else all)(proves(poly(arg)) for arg in atom.args)
    return atom.op == "iota"


def proves(goal: Poly, facts: Sequence[Poly] = (), depth: int = MOST_FACTS) -> bool:
    """Whether `goal >= 0` follows if each of the facts is `>= 0`. It takes on one doubtful term at a time."""
    doubtful = [m for m, scale in goal.terms.items() if m and (scale < 0 or not all(map(_is_natural, m)))]
    if not doubtful and sum(scale for m, scale in goal.terms.items() if all(map(_is_positive, m))) >= 0:
        return True
    compound = [m for m in goal.terms if any(atom.op in ("min", "max", "div", "cdiv") for atom in m)]
    for monomial in dict.fromkeys([*compound[:1], *(doubtful[:1] or filter(None, goal.terms))]):
        scale = goal.terms[monomial]
        for bounds in _bounds(monomial, scale, facts, depth):
            if all(proves(goal - Poly({monomial: scale}) + bound, facts, depth) for bound in bounds):
                return True
        for fact in facts if depth else ():
            own = fact.terms.get(monomial, 0)
            others = [other for other in facts if other is not fact]
            if own * scale > 0 and proves(goal * abs(own) - fact * abs(scale), others, depth - 1):
                return True
    return False


def _bounds(monomial: Monomial, scale: int, facts: Sequence[Poly], depth: int) -> Iterator[list[Poly]]:
    """Lists of which the least is at most the term."""
    for position, atom in enumerate(monomial):
        others = monomial[:position] + monomial[position + 1 :]
        if not all(map(_is_natural, others)):
            continue
        factor = Poly({others: scale})
        if atom.op in ("min", "max"):
            sides = [factor * arg for arg in atom.args]
            yield from [sides] if (atom.op == "min") == (scale > 0) else ([side] for side in sides)
        elif atom.op in ("div", "cdiv"):
            dividend, divisor = map(poly, atom.args)
            if (times := factor.over(divisor)) is not None and proves(dividend, facts, depth):
                lowest = dividend if atom.op == "cdiv" else dividend - divisor + 1
                yield [times * (lowest if scale > 0 else lowest + divisor - 1)]
        elif scale < 0 and atom.op in ("iota", "rem") and _is_natural(atom):
            yield [factor * (poly(atom.args[-1]) - 1)]
        elif scale < 0 and atom.op == "var" and atom.attr.below:
            yield [factor * (poly(atom.attr.below) - 1)]


def extreme(fn: str, values: Iterable[Node]) -> Node:
    """The `min` or `max`, without the values that can never be it."""
    sign, kept = 1 if fn == "max" else -1, list[Node]()
    for value in values:
        if not any(proves((poly(other) - value) * sign) for other in kept):
            kept = [other for other in kept if not proves((poly(value) - other) * sign)] + [value]
    return functools.reduce(functools.partial(build.apply, fn), kept)


def as_size(node: Node) -> Size:
    """Of a node for which `is_launch_constant` holds."""
    if node.op == "symbol":
        is_fixed = node.attr.size and (node.attr.kind == "constant" or not node.attr.name)
        return as_size(node.attr.size) if is_fixed else str(node.attr.name)
    return int(node.attr) if node.op == "const" else (node.op, *map(as_size, node.args))


def evaluate(root: Node, values: Mapping[str, int]) -> int:
    """A constant that is not among the values has its own."""
    if root.op == "symbol":
        return values[root.attr.name] if root.attr.name in values else evaluate(root.attr.size, values)
    return int(root.attr if root.op == "const" else OPERATORS[root.op](*(evaluate(arg, values) for arg in root.args)))
