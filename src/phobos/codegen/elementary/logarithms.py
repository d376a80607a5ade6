"""`log` and its relatives. With x = 2^k m and m between √½ and √2, ln x is k ln 2 + ln m."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from phobos.codegen.elementary.exponentials import exp, ln2_pieces
from phobos.codegen.elementary.polynomials import LN2, Fit, series
from phobos.codegen.elementary.reals import Pair, Real, exact_product, exact_sum
from phobos.codegen.llvm import Value


def _atanh_tail(square: Decimal) -> Decimal:
    return series(Decimal(2) / 5, lambda n: square * (2 * n + 3) / (2 * n + 5))


_LOG = Fit(lambda f: ((1 + f).ln() - f) / (f * f), -0.2929, 0.4143, 10, 21)  # ln(1 + f) = f + f² P(f)
_ATANH = Fit(_atanh_tail, 0, 0.02944, 4, 8)  # 2 atanh s = 2s + 2s³/3 + s⁵ P(s²)


def _split_normal(x: Real) -> tuple[Value, Real]:
    """k and m. Taking the bits of √½ from those of x borrows from the exponent just where m would be under √½."""
    root = int(np.array(math.sqrt(0.5), f"f{x.width // 8}").view(f"i{x.width // 8}"))
    k = (x.bits - root).binary("ashr", x.fraction_bits)
    return k.resized("i32"), x.from_bits(x.bits - (k << x.fraction_bits))


def _split(x: Real) -> tuple[Real, Real]:
    is_subnormal, lift = x < 2.0 ** (1 - x.bias), x.fraction_bits + 1
    k, m = _split_normal(x.but(is_subnormal, x * 2.0**lift))
    return x.from_integer(x.f.select(is_subnormal, k - lift, k)), m


def _with_edges(result: Real, x: Real) -> Real:
    """The logarithm of 0, of what is negative, of infinity and of NaN."""
    return result.but(~(x < math.inf), x).but(x < 0, math.nan).but(x.equals(0), -math.inf)


def _joined(k: Real, f: Real, extra: Real | float = 0.0) -> Real:
    """k ln 2 + ln(1 + f) + extra, from the smallest term up."""
    high, low = ln2_pieces(f)
    return k.fma(high, f + (f * f).fma(f.polynomial(_LOG), k.fma(low, extra)))


def log(x: Real) -> Real:
    k, m = _split(x)
    return _with_edges(_joined(k, m - 1), x)


def log2(x: Real) -> Real:
    k, m = _split(x)
    f, scale = m - 1, x.pair_of(1 / LN2)
    small = (f * f * f.polynomial(_LOG)).fma(scale.high, f * scale.low)
    return _with_edges(k + f.fma(scale.high, small), x)


def log1p(x: Real) -> Real:
    """What rounding takes from 1 + x is put back through the derivative, 2^-k / (1 + f)."""
    total = exact_sum(x.like(1), x)
    k, m = _split_normal(total.high)
    f, lost = m - 1, total.low * x.two_to(0 - x.f.clamp(k, -x.bias, x.bias))
    result = _joined(x.from_integer(k), f, lost * f.fma(f - 1, 1))
    return _with_edges(result, total.high).but(x.equals(0), x)


def _long_log(x: Real) -> Pair:
    """With about 12 bits more than the type has, as ln m = 2 atanh s for s = (m - 1) / (m + 1)."""
    k, m = _split(x)
    above, below = m - 1, exact_sum(m, x.like(1))
    inverse = 1 / below.high
    first = above * inverse
    s = Pair(first, (-first).fma(below.low, (-first).fma(below.high, above)) * inverse)
    square = s.times(s)
    cube = square.times(s)
    two_thirds = x.pair_of(Fraction(2, 3))
    factor = Pair(two_thirds.high, square.high.fma(square.high.polynomial(_ATANH), two_thirds.low)).normalized()
    of_m = Pair(s.high * 2, s.low * 2).plus(cube.times(factor))
    high, low = ln2_pieces(x)
    return exact_sum(k * high, k * low).plus(of_m).normalized()


def power(a: Real, b: Real) -> Real:
    """e^(b ln a). The exponent reaches 700 in an `f64`, where one ulp of it is 500 of the result, so it is a pair."""
    logarithm = _long_log(a)
    exponent = exact_product(_with_edges(logarithm.high, a), b)
    result = exp(exponent.high, logarithm.low.fma(b, exponent.low))
    return result.but(a.equals(1) | (b.equals(0) & ~(a < 0)), 1)
