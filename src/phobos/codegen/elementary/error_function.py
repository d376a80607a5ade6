"""`erf` and `erfc`, which the library uses where its short polynomials would not do."""

from __future__ import annotations

import decimal
from decimal import Decimal

from phobos.codegen.elementary.exponentials import exp
from phobos.codegen.elementary.polynomials import PI, Fit, series
from phobos.codegen.elementary.reals import Real, exact_product

_SERIES_END = 1.0
_VANISHES = 27.5  # from here on, `erfc` is 0 even as an `f64`


def _sum(square: Decimal) -> Decimal:
    """erf(x) e^(x²) / x."""
    return series(2 / (Decimal(PI.numerator) / PI.denominator).sqrt(), lambda n: 2 * square / (2 * n + 1))


def _flattened(q: Decimal) -> Decimal:
    """(1 + 2x) e^(x²) erfc(x) for q = (x - 4) / (x + 4). It stays between 1 and 1.3, so a polynomial fits it well."""
    with decimal.localcontext(prec=400):  # the difference cancels up to 330 digits
        x = 4 * (1 + q) / (1 - q)
        return (1 + 2 * x) * ((x * x).exp() - x * _sum(x * x))


_ERF = Fit(lambda s: _sum(s) / s.exp() - 1, 0, _SERIES_END**2, 7, 13)  # erf x = x + x P(x²)
_ERFC = Fit(_flattened, -1, (_VANISHES - 4) / (_VANISHES + 4), 11, 24)


def erfc(x: Real) -> Real:
    """`erfc` of the magnitude of x, within 6 ulp."""
    size = abs(x).within(0, _VANISHES)
    square = exact_product(size, size)
    return ((size - 4) / (size + 4)).polynomial(_ERFC) / size.fma(2, 1) * exp(-square.high, -square.low)


def erf(x: Real) -> Real:
    size = abs(x)
    return (1 - erfc(x)).but(size < _SERIES_END, size.fma((x * x).polynomial(_ERF), size)).with_sign_of(x)
