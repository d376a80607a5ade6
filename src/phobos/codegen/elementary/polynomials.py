"""Derives the constants and the coefficients, in decimal arithmetic, when a kernel first needs them.

A polynomial that meets a function at the Chebyshev nodes of an interval is within a bit or two of the best one of its
degree. So no coefficient is written down anywhere: a `Fit` names the function, the interval and the count of terms.
"""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import count

from phobos.frozen import frozen

# A node may be as near to 0 as 1e-17, where `(exp(r) - 1 - r) / r²` cancels twice 17 digits.
_DIGITS = decimal.Context(prec=80)
_PI_BITS = 1400  # reducing the largest `f64` takes about 1,200


def _machin() -> Fraction:
    """π = 16 atan(1/5) - 4 atan(1/239), in fixed point."""

    def terms(n: int) -> Iterator[int]:
        power, odd = (1 << _PI_BITS) // n, 1
        while power:
            yield power // odd if odd % 4 == 1 else -(power // odd)
            power, odd = power // (n * n), odd + 2

    return Fraction(16 * sum(terms(5)) - 4 * sum(terms(239)), 1 << _PI_BITS)


PI = _machin()
LN2 = Fraction(_DIGITS.ln(2))


def pieces(number: Fraction, *widths: int) -> list[float]:
    """Positive floats of so many bits each, whose sum is the leading bits of a positive number."""
    found = []
    for bits in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        found.append(float(number - number % unit))
        number %= unit
    return found


def series(first: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of the terms from `first` on, where term n is `ratio(n)` times the one before it."""
    total = term = first
    for n in count(1):
        term *= ratio(n)
        if total + term == total:
            break
        total += term
    return total


@frozen
class Fit:
    function: Callable[[Decimal], Decimal]
    low: float
    high: float
    f32_terms: int
    f64_terms: int

    def coefficients(self, bits: int) -> list[float]:
        """From the constant term up."""
        return _interpolate(self, self.f32_terms if bits == 32 else self.f64_terms)


@cache
def _interpolate(fit: Fit, terms: int) -> list[float]:
    middle, radius = (fit.low + fit.high) / 2, (fit.high - fit.low) / 2
    with decimal.localcontext(_DIGITS):
        nodes = [Decimal(middle + radius * math.cos(math.pi * (i + 0.5) / terms)) for i in range(terms)]
        differences = [fit.function(node) for node in nodes]
        for order in range(1, terms):  # Newton's divided differences
            for i in reversed(range(order, terms)):
                differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order])
        polynomial: list[Decimal] = []
        for node, difference in zip(nodes[::-1], differences[::-1], strict=True):  # times (x - node), plus difference
            shifted = zip([difference, *polynomial], [*polynomial, Decimal(0)], strict=True)
            polynomial = [a - node * b for a, b in shifted]
    return [float(coefficient) for coefficient in polynomial]
