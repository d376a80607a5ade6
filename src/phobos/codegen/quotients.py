"""Correctly rounded `f32` quotients that share their divisor.

`div.rn` takes about ten instructions, with a branch among them. Given r, the rounded 1 / b, three will do:

    q = a * r               within two ulps
    e = fma(b, q, -a)       how far b * q is off
    fma(e, -r, q)           the nearest float to a / b

That holds while no step overflows or underflows. A zero keeps its sign if b is positive. So a thread tests the sizes of
a batch of numbers at once, and divides them as written if any is huge or tiny.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.numbers import apply

DIVISOR_EXPONENT, DIVIDEND_EXPONENT = 40, 80  # each lies between 2 to the minus this and 2 to this
BATCH = 16


def divide_by_reciprocals(dividends: Sequence[Value], divisors: Sequence[Value], are_moderate: bool) -> list[Value]:
    """`are_moderate` says that the dividends need no test."""
    batches = (slice(start, start + BATCH) for start in range(0, len(dividends), BATCH))
    return [quotient for at in batches for quotient in _divide(dividends[at], divisors[at], are_moderate)]


def _divide(dividends: Sequence[Value], divisors: Sequence[Value], are_moderate: bool) -> list[Value]:
    pairs = list(zip(dividends, divisors, strict=True))
    distinct = {divisor.name: divisor for divisor in divisors}
    reciprocals = {name: _reciprocal(divisor) for name, divisor in distinct.items()}

    def short() -> list[Value]:
        return [_quotient(a, b, reciprocals[b.name]) for a, b in pairs]

    def as_written() -> list[Value]:
        return [apply("div", a, b) for a, b in pairs]

    is_safe = all_of([*map(_is_moderate_divisor, distinct.values()), are_moderate or _are_moderate(dividends)])
    if isinstance(is_safe, bool):
        return short() if is_safe else as_written()
    return is_safe.f.branch(is_safe, short, as_written)


def _reciprocal(b: Value) -> Value:
    if b.number is None:
        return apply("div", b.f.constant("float", 1), b)
    with np.errstate(divide="ignore", over="ignore"):
        return b.f.constant("float", float(1 / np.float32(b.number)))


def _quotient(a: Value, b: Value, reciprocal: Value) -> Value:
    estimate = apply("mul", a, reciprocal)
    return apply("fma", apply("fma", b, estimate, apply("neg", a)), apply("neg", reciprocal), estimate)


def _is_moderate_divisor(b: Value) -> Guard:
    least, most = 2.0**-DIVISOR_EXPONENT, 2.0**DIVISOR_EXPONENT
    if b.number is not None:
        return least <= b.number <= most
    return apply("ge", b, b.f.constant("float", least)) & apply("le", b, b.f.constant("float", most))


def _are_moderate(dividends: Sequence[Value]) -> Value:
    """Or zero, or NaN. Doubling a float's bits drops its sign, and taking 1 off makes zero the largest."""
    f = dividends[0].f
    largest = reduce(lambda a, b: apply("max", a, b), (apply("abs", a) for a in dividends))
    keys = ((a.cast("bitcast", "i32") << 1) - 1 for a in dividends)
    least_key = reduce(lambda a, b: f.unsigned("min", a, b), keys)
    is_large_enough = least_key.compare("uge", (127 - DIVIDEND_EXPONENT) << 24)
    return is_large_enough & apply("le", largest, f.constant("float", 2.0**DIVIDEND_EXPONENT))
