"""`sin`, `cos` and `atan2`. With x = k π/2 + r and |r| <= π/4, sin x is ±sin r or ±cos r, by the last two bits of k."""

from __future__ import annotations

import math
from decimal import Decimal

from phobos.codegen.elementary.polynomials import PI, Fit, pieces, series
from phobos.codegen.elementary.reals import Pair, Real, exact_product, exact_sum
from phobos.codegen.llvm import Value

_WORDS = 20  # of 2/π: one of zeros, and then enough for the largest exponent
_TABLE = "@__two_over_pi"


def _atan_tail(s: Decimal) -> Decimal:
    """By Euler's series, which unlike Taylor's is quick at 1."""
    return (series(1 / (1 + s), lambda n: s / (1 + s) * (2 * n) / (2 * n + 1)) - 1) / s


# sin r = r + r³ P(r²), cos r = 1 + r² P(r²), and atan t = t + t³ P(t²)
_SIN = Fit(lambda s: series(Decimal(-1) / 6, lambda n: -s / ((2 * n + 2) * (2 * n + 3))), 0, 0.62, 4, 7)
_COS = Fit(lambda s: series(Decimal(-1) / 2, lambda n: -s / ((2 * n + 1) * (2 * n + 2))), 0, 0.62, 4, 7)
_ATAN = Fit(_atan_tail, 0, 1, 9, 21)


def less_whole_turns(x: Real) -> Real:
    """An `f32` brought to [-π, π], where the hardware's sine is good. Up to 1e6 it is off by at most 1.3e-7."""
    high, low = pieces(2 * PI, 24, 24)
    turns, _ = x.nearest_multiple(2 * PI)  # never -0.0, which leaves x its sign
    return turns.fma(-low, turns.fma(-high, x))


def _reduced_nearby(x: Real) -> tuple[Value, Pair]:
    """Takes away k π/2 in three pieces (Cody and Waite). The first step is exact."""
    whole, k = x.nearest_multiple(PI / 2)
    first, second, third = pieces(PI / 2, *[x.fraction_bits + 1] * 3)
    more = exact_product(whole, x.like(-second))
    r = exact_sum(whole.fma(-first, x), more.high)
    return k, Pair(r.high, r.low + whole.fma(-third, more.low))


def _window(offset: Value) -> list[Value]:
    """The 192 bits of 2/π that start `offset - 64` places after the point, highest word first."""
    f, digits = offset.f, math.floor(2 / PI * 2 ** (64 * (_WORDS - 1)))
    table = ", ".join(f"i64 {f.constant('i64', digits >> (64 * place))}" for place in reversed(range(_WORDS)))
    f.declarations[_TABLE] = f"{_TABLE} = private addrspace(4) constant [{_WORDS} x i64] [{table}]"
    words = []
    for index in range(4):
        address = f.value("ptr", f"getelementptr i64, ptr addrspace(4) {_TABLE}, {((offset >> 6) + index).typed}")
        words.append(f.value("i64", f"load i64, ptr addrspace(4) {address}"))
    return [f.intrinsic("fshl.i64", "i64", words[index], words[index + 1], offset) for index in range(3)]


def _reduced_from_afar(x: Real) -> tuple[Value, Pair]:
    """For a finite, positive `f64` from 2^14 up, in integers (Payne and Hanek).

    x is m 2^e for a whole m. Of the product m 2^e 2/π only k mod 4 and the fraction matter, so the leading bits of 2/π,
    which give multiples of 4, are skipped. No `f64` is within 2^-62 of a multiple of π/2, so 126 bits of fraction do.
    """
    f, m, e = x.f, (x.bits & (2**52 - 1)) | 2**52, (x.bits >> 52) - 1075
    top, middle, bottom = _window(e - 2 + 64)

    def upper_half(word: Value) -> Value:
        return f.intrinsic("nvvm.mulhi.ull", "i64", m, word)

    low = upper_half(bottom) + m * middle
    high = m * top + upper_half(middle) + low.compare("ult", m * middle).cast("zext", "i64")
    # `high` starts with k. Without those two bits and read as signed, the rest is the distance to the nearest k.
    leading, following = (high << 2).binary("ashr", 22), ((high & (2**20 - 1)) << 32) | (low >> 32)
    fraction = exact_sum(x.from_integer(leading) * 2.0**-42, x.from_integer(following) * 2.0**-94)
    fraction = Pair(fraction.high, x.from_integer(low & (2**32 - 1)).fma(2.0**-126, fraction.low))
    return ((high + 2**61) >> 62).resized("i32"), fraction.normalized().times(x.pair_of(PI / 2))


def _reduced(size: Real) -> tuple[Value, Pair]:
    def nearby() -> list[Value]:
        k, r = _reduced_nearby(size)
        return [k.binary("and", 3), r.high.value, r.low.value]

    def afar() -> list[Value]:
        k, r = _reduced_from_afar(Real(size.value.cast("fpext", "double")))
        high = r.high.value.cast("fptrunc", size.value.type)
        low = r.high - Real(high.cast("fpext", "double")) + r.low
        return [k, high, low.value.cast("fptrunc", size.value.type)]

    is_far = (size > 2.0 ** (14 if size.width == 32 else 30)) & size.is_finite
    k, high, low = size.f.once(("quadrant", str(size.value)), lambda: size.f.branch(is_far, afar, nearby))
    return k, Pair(Real(high), Real(low))


def _sine(k: Value, r: Pair) -> Real:
    square = r.high * r.high
    sine = r.high + (r.high * square).fma(square.polynomial(_SIN), r.low * square.fma(-0.5, 1))
    cosine = 1 + square.fma(square.polynomial(_COS), -r.high * r.low)
    result = sine.but((k & 1).equals(1), cosine)
    return result.but((k & 2).equals(2), -result)


def sin(x: Real) -> Real:
    result = _sine(*_reduced(abs(x)))
    return result.but(x.bits < 0, -result)


def cos(x: Real) -> Real:
    k, r = _reduced(abs(x))
    return _sine(k + 1, r)


def atan2(y: Real, x: Real) -> Real:
    """The angle in the first octant, mirrored at the diagonal and at the two axes as the point's place asks."""
    is_steep = abs(y) > abs(x)
    smaller, larger = abs(y).but(is_steep, abs(x)), abs(x).but(is_steep, abs(y))
    t = (smaller / larger).but(smaller.equals(larger), x.like(1).but(larger.equals(0), 0))  # also 0/0 and inf/inf
    square = t * t
    angle = (t * square).fma(square.polynomial(_ATAN), t)
    is_left, quarter = x.bits < 0, x.pair_of(PI / 2)
    quarters = x.like(0).but(is_left, 2).but(is_steep, 1)
    angle = angle.but(is_steep ^ is_left, -angle)
    return quarters.fma(quarter.high, quarters.fma(quarter.low, angle)).with_sign_of(y)
