"""Integers as symbols, which is how `A[i * 8 : (i + 1) * 8]` gets a constant length.

A form is a constant plus a sum of coefficient * atom. Equal forms are equal numbers.
"""

from __future__ import annotations

from collections.abc import Hashable

from phobos.frozen import frozen

MOST_TERMS = 64  # a longer sum becomes an atom, or each step of it would cost more than the last
LARGEST_CONSTANT = 2**64  # or repeated squaring would double its digits at each step
_MODERATE = 2**22


@frozen(eq=False)
class Atom:
    """An integer that is not a sum of others."""

    extents: frozenset[str] | None = None  # fixing these would make it a constant; None if nothing would
    counts: bool = False  # it is an extent, a field of `ctx` or a loop's variable
    name: str = "?"  # of an extent


@frozen
class Form:
    constant: int = 0
    terms: frozenset[tuple[Atom, int]] = frozenset()

    def __add__(self, other: Form) -> Form:
        terms = dict(self.terms)
        for atom, scale in other.terms:
            terms[atom] = terms.get(atom, 0) + scale
        return Form(self.constant + other.constant, frozenset(term for term in terms.items() if term[1]))

    def __mul__(self, factor: int) -> Form:
        return Form(self.constant * factor, frozenset((atom, scale * factor) for atom, scale in self.terms if factor))

    def __sub__(self, other: Form) -> Form:
        return self + other * -1

    @property
    def is_moderate(self) -> bool:
        """Whether it is a sum of small multiples of counters, and so about as large as the data."""
        return abs(self.constant) <= _MODERATE and all(atom.counts and abs(by) <= _MODERATE for atom, by in self.terms)

    @property
    def extents(self) -> frozenset[str] | None:
        return _union([atom.extents for atom, _ in self.terms])


def _union(sets: list[frozenset[str] | None]) -> frozenset[str] | None:
    return None if None in sets else frozenset().union(*filter(None, sets))


class Forms:
    """Gives the same atom to the same computation."""

    def __init__(self) -> None:
        self._atoms: dict[Hashable, Atom] = {}

    def atom(self, key: Hashable, extents: frozenset[str] | None = None) -> Form:
        return Form(0, frozenset({(self._atoms.setdefault(key, Atom(extents)), 1)}))

    def counter(self, key: Hashable) -> Form:
        return Form(0, frozenset({(self._atoms.setdefault(key, Atom(counts=True)), 1)}))

    def extent(self, name: str, follows: frozenset[str] | None = None) -> Form:
        """The first call for a size that is a formula says which extents it `follows`."""
        atom = self._atoms.setdefault(("extent", name), Atom(follows or frozenset({name}), counts=True, name=name))
        return Form(0, frozenset({(atom, 1)}))

    def opaque(self, key: Hashable, operands: list[Form]) -> Form:
        return self.atom((key, *operands), _union([form.extents for form in operands]))

    def of(self, fn: str, operands: list[Form]) -> Form:
        """The form of an elementwise function of indices."""
        match fn, operands:
            case "add" | "sub", [a, b] if len((total := a + b if fn == "add" else a - b).terms) <= MOST_TERMS:
                return total
            case "neg", [a]:
                return a * -1
            case "mul", [a, b] if not (a.terms and b.terms) and abs(a.constant * b.constant) < LARGEST_CONSTANT:
                return a * b.constant if a.terms else b * a.constant
        return self.opaque(fn, operands)
