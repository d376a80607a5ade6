"""Floats with Python's operators, so that a formula reads as one. Each operator rounds once, and nothing is fused."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from phobos.codegen.elementary.polynomials import Fit, pieces
from phobos.codegen.llvm import BITS, Value


class Real:
    def __init__(self, value: Value) -> None:
        self.value, self.f, self.width = value, value.f, BITS[value.type]
        self.fraction_bits, self.bias = (23, 127) if self.width == 32 else (52, 1023)

    def like(self, other: Operand) -> Real:
        """A number in this one's type."""
        if isinstance(other, Real):
            return other
        return Real(self.f.constant(self.value.type, float(np.float32(other) if self.width == 32 else other)))

    def _binary(self, name: str, other: Operand) -> Real:
        return Real(self.value.binary(name, self.like(other).value))

    def __add__(self, other: Operand) -> Real:
        return self._binary("fadd", other)

    def __sub__(self, other: Operand) -> Real:
        return self._binary("fsub", other)

    def __mul__(self, other: Operand) -> Real:
        return self._binary("fmul", other)

    def __truediv__(self, other: Operand) -> Real:
        return self._binary("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def __neg__(self) -> Real:
        return Real(self.f.pure(self.value.type, f"fneg {self.value.typed}"))

    def _intrinsic(self, name: str, *others: Operand) -> Real:
        rest = [self.like(other).value for other in others]
        return Real(self.f.intrinsic(f"{name}.f{self.width}", self.value.type, self.value, *rest))

    def __abs__(self) -> Real:
        return self._intrinsic("fabs")

    def fma(self, factor: Operand, addend: Operand) -> Real:
        return self._intrinsic("fma", factor, addend)

    def sqrt(self) -> Real:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Real) -> Real:
        return self._intrinsic("copysign", other)

    def _compare(self, how: str, other: Operand) -> Value:
        return self.f.pure("i1", f"fcmp {how} {self.value.typed}, {self.like(other).value}")

    def __lt__(self, other: Operand) -> Value:
        return self._compare("olt", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("ogt", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("oeq", other)

    def but(self, condition: Value, other: Operand) -> Real:
        """`other` where the condition holds, and else this."""
        return Real(self.f.select(condition, self.like(other).value, self.value))

    def within(self, low: float, high: float) -> Real:
        """A NaN stays one."""
        return self.but(self < low, low).but(self > high, high)

    @property
    def bits(self) -> Value:
        return self.value.cast("bitcast", f"i{self.width}")

    def from_bits(self, bits: Value) -> Real:
        return Real(bits.cast("bitcast", self.value.type))

    def from_integer(self, integer: Value) -> Real:
        return Real(integer.cast("sitofp", self.value.type))

    def two_to(self, exponent: Value) -> Real:
        """For an `i32` in the range of normal numbers. One below that range gives 0."""
        return self.from_bits((exponent + self.bias).resized(f"i{self.width}") << self.fraction_bits)

    def nearest_multiple(self, unit: Fraction) -> tuple[Real, Value]:
        """How many units that is, as a float and as an `i32`, if it is under 2^22 in an `f32` or 2^31 in an `f64`.

        Adding a number whose last place is 1 rounds to a whole number, and leaves that in the low bits.
        """
        anchor = 1.5 * 2**self.fraction_bits
        shifted = self.fma(float(1 / unit), anchor)
        count = shifted.bits - 0x4B400000 if self.width == 32 else shifted.bits.resized("i32")
        return shifted - anchor, count

    def polynomial(self, fit: Fit) -> Real:
        """By Horner's rule."""
        *lower, highest = fit.coefficients(self.width)
        total = self.like(highest)
        for coefficient in reversed(lower):
            total = total.fma(self, coefficient)
        return total

    def pair_of(self, constant: Fraction) -> Pair:
        high, low = pieces(constant, self.fraction_bits + 1, self.fraction_bits + 1)
        return Pair(self.like(high), self.like(low))

    @property
    def is_finite(self) -> Value:
        return abs(self) < math.inf


Operand = Real | float


class Pair(NamedTuple):
    """The sum of two floats, not carried out, which has twice their precision. `low` is the far smaller."""

    high: Real
    low: Real

    def plus(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def times(self, other: Pair) -> Pair:
        product = exact_product(self.high, other.high)
        return Pair(product.high, self.high.fma(other.low, self.low.fma(other.high, product.low)))

    def normalized(self) -> Pair:
        """With a `low` that is under half an ulp of `high`."""
        high = self.high + self.low
        return Pair(high, self.high - high + self.low)


def exact_sum(a: Real, b: Real) -> Pair:
    """The rounded sum, and what rounding took from it (Knuth)."""
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def exact_product(a: Real, b: Real) -> Pair:
    product = a * b
    return Pair(product, a.fma(b, -product))
