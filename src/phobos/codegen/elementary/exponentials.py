"""`exp` and its relatives. With x = k ln 2 + r and |r| <= ln 2 / 2, e^x is 2^k e^r."""

from __future__ import annotations

from decimal import Decimal
from fractions import Fraction

from phobos.codegen.elementary.polynomials import LN2, Fit, pieces
from phobos.codegen.elementary.reals import Pair, Real
from phobos.codegen.llvm import Value

_EXPONENT_BITS = 12  # enough for any k
_TANH_SERIES_END = 0.625


def _tanh_tail(s: Decimal) -> Decimal:
    x = s.sqrt()
    return (1 - 2 / ((2 * x).exp() + 1) - x) / (x * s)


_EXP = Fit(lambda r: (r.exp() - 1 - r) / (r * r), -0.3467, 0.3467, 6, 11)  # e^r = 1 + r + r² P(r)
_TANH = Fit(_tanh_tail, 0, _TANH_SERIES_END**2, 5, 12)  # tanh x = x + x³ P(x²)


def ln2_pieces(like: Real) -> list[float]:
    """The first is so short that its product with any exponent is exact."""
    return pieces(LN2, like.fraction_bits + 1 - _EXPONENT_BITS, like.fraction_bits + 1)


def _reduced(x: Real) -> tuple[Value, Pair]:
    (whole, k), (high, low) = x.nearest_multiple(LN2), ln2_pieces(x)
    return k, Pair(whole.fma(-high, x), whole * -low)


def _curve(r: Pair) -> Real:
    """e^r - 1 - r.high."""
    whole = r.high + r.low
    return (whole * whole).fma(whole.polynomial(_EXP), r.low)


def _scaled(k: Value, r: Pair) -> Real:
    """2^k e^r. The power is applied in two halves, since it may not be a normal number itself."""
    near_one, half = 1 + (r.high + _curve(r)), k.binary("ashr", 1)
    return near_one * near_one.two_to(half) * near_one.two_to(k - half)


def exp(x: Real, extra: Real | None = None) -> Real:
    """`extra` holds further digits of x."""
    limit = 1.5 * x.bias * float(LN2)  # beyond it, the result is 0 or infinite
    k, r = _reduced(x.within(-limit, limit))
    return _scaled(k, r if extra is None else Pair(r.high, r.low + extra.but(~(abs(x) < limit), 0)))


def exp2(x: Real) -> Real:
    x = x.within(-1.5 * x.bias, 1.5 * x.bias)
    whole, k = x.nearest_multiple(Fraction(1))
    rest, ln2 = x - whole, x.pair_of(LN2)
    high = rest * ln2.high
    return _scaled(k, Pair(high, rest.fma(ln2.low, rest.fma(ln2.high, -high))))


def expm1(x: Real) -> Real:
    """2^k (e^r - 1) + (2^k - 1). It is halved until the end, since 2^k may overflow where the result does not."""
    k, r = _reduced(x.within(-x.fraction_bits, (x.bias + 1.25) * float(LN2)))
    scale = x.two_to(k - 1)
    half = scale.fma(_curve(r), scale.fma(r.high, scale - 0.5))
    return (half + half).but(abs(x) < 2.0 ** -(x.fraction_bits + 2), x)


def tanh(x: Real) -> Real:
    size, square = abs(x), x * x
    near_zero = (size * square).fma(square.polynomial(_TANH), size)
    return (1 - 2 / (exp(size + size) + 1)).but(size < _TANH_SERIES_END, near_zero).with_sign_of(x)
