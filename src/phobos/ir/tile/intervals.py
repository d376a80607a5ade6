"""Interval arithmetic on integers of unlimited width. `Bounds` decides what happens when a result leaves its type."""

from __future__ import annotations

from collections.abc import Sequence

from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.intmath import round_up, truncated_div
from phobos.ir.tile.functions import FARTHEST


@frozen
class Interval:
    """From `low` to `high`, both included."""

    low: int
    high: int

    @classmethod
    def of(cls, dtype: DType) -> Interval:
        """All values of an integer type."""
        if dtype.kind == "int":
            return cls(-(1 << (dtype.bits - 1)), (1 << (dtype.bits - 1)) - 1)
        return cls(0, (1 << dtype.bits) - 1)

    @classmethod
    def around(cls, numbers: Sequence[int]) -> Interval:
        return cls(min(numbers), max(numbers))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def __contains__(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def __add__(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        return Interval.around([a * b for a in (self.low, self.high) for b in (other.low, other.high)])

    def __or__(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: Interval) -> Interval:
        """Two claims about one value contradict each other only in code that never runs. Then either will do."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Interval(low, high) if low <= high else self

    def multiples_of(self, divisor: int) -> Interval:
        """With both ends moved inward to a multiple."""
        if not divisor:
            return Interval(0, 0)
        return self & Interval(round_up(self.low, divisor), self.high // divisor * divisor)


def result_of(fn: str, args: Sequence[Interval], bits: int) -> Interval | None:
    """Where an elementwise function of `bits`-bit integers lies before it wraps. None if that is unknown."""
    match fn, args:
        case "copy" | "convert", [a]:
            return a
        case "select", [_, a, b]:
            return a | b
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a - b
        case "mul", [a, b]:
            return a * b
        case "neg", [a]:
            return -a
        case "not", [a]:
            return Interval(~a.high, ~a.low)
        case "abs", [a]:
            return Interval(0, a.magnitude)
        case "min", [a, b]:
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case "max", [a, b]:
            return Interval(max(a.low, b.low), max(a.high, b.high))
        case "div", [a, b]:
            return _quotient(a, b)
        case "rem", [a, b]:
            return _remainder(a, b)
        case "shl" | "shr", [a, b]:
            return _shifted(fn, a, b if b in Interval(0, bits - 1) else Interval(0, bits - 1))
        case "and", [a, b] if max(a.low, b.low) >= 0:
            return Interval(0, min(side.high for side in args if side.low >= 0))
        case "and" | "or" | "xor", [a, b]:
            power = 1 << max(a.high, b.high, ~a.low, ~b.low).bit_length()
            return Interval(0 if min(a.low, b.low) >= 0 else -power, power - 1)
        case "distance", [a, b]:
            return Interval.around([max(-FARTHEST, min(end, FARTHEST)) for end in (a.low - b.high, a.high - b.low)])
        case "popcount", _:
            return Interval(0, 32)
    return None


def _quotient(a: Interval, b: Interval) -> Interval:
    """The language leaves a division by zero open. Generated code gives the dividend."""
    divisors = [divisor or 1 for divisor in (b.low, -1, 1, b.high) if b.low <= divisor <= b.high]
    quotients = Interval.around([truncated_div(end, divisor) for end in (a.low, a.high) for divisor in divisors])
    return quotients | a if b.low <= 0 <= b.high else quotients


def _remainder(a: Interval, b: Interval) -> Interval:
    """Generated code gives 0 for a divisor of zero."""
    largest = max(b.magnitude - 1, 0)
    return Interval(max(min(a.low, 0), -largest), min(max(a.high, 0), largest))


def _shifted(fn: str, a: Interval, distance: Interval) -> Interval:
    """Generated code takes the low bits of an oversized distance."""
    corners = [(end, by) for end in (a.low, a.high) for by in (distance.low, distance.high)]
    return Interval.around([end << by if fn == "shl" else end >> by for end, by in corners])
