"""For each element of a float tile, all the values that the language allows it to have.

Huge numbers cancel and overflow, so no tolerance on a result is both fair and strict. Here each operation gives an
interval instead, which is one number unless the operation uses a freedom that docs/language.md grants:

    a sum of three or more terms         any order, and the truncation of tensor cores
    a product whose one user is a sum    fused or not
    three or more unnamed factors        any order
    exp, log, tanh, sqrt                 the hardware's error, and so for a quotient whose last bits cannot show

Rounding is monotonic, so the rounded ends of an interval bound the rounded values inside it.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from support.arrays import TYPES

LARGEST = float(np.finfo(np.float32).max)
SMALLEST_NORMAL = 2.0**-126
TWO_ULPS = 2.0**-22


class Terms(NamedTuple):
    """What bounds the error of a sum in any order. Infinite terms count as 0."""

    count: int
    positive: np.ndarray  # the sum of the positive terms
    negative: np.ndarray  # and the magnitude of that of the others
    largest: np.ndarray  # the largest magnitude
    rest: np.ndarray  # the sum of the other magnitudes
    quantum: np.ndarray  # a power of two that divides every term, or 0


class Truth(NamedTuple):
    can_hold: np.ndarray
    can_fail: np.ndarray


@dataclass(frozen=True, eq=False)
class Floats:
    low: np.ndarray  # both ends are NaN where the value must be NaN
    high: np.ndarray
    can_be_nan: np.ndarray
    has_sign: np.ndarray  # whether a zero is known to have the sign of `low`
    dtype: str = "f32"
    terms: Terms | None = None  # of a sum that may still be reordered with what is added to it
    unrounded: tuple[np.ndarray, np.ndarray] | None = (
        None  # of a product that may be fused: the floats on both sides of it
    )
    rivals: dict = field(default_factory=dict)  # of a maximum: for each operand, the most that the other elements are
    quotients: frozenset = frozenset()  # the divisions whose last bits this shows
    exponentials: frozenset = frozenset()  # and the calls of `exp` that it shows, neither summed nor narrowed
    is_approximate: bool = False

    @property
    def is_known(self):
        return (self.low == self.high) & ~self.can_be_nan & (self.has_sign | (self.low != 0))

    def rearranged(self, move):
        arrays = np.broadcast_arrays(self.low, self.high, self.can_be_nan, self.has_sign)
        return derived([self], *map(move, arrays))

    def allows(self, numbers):
        same_sign = np.signbit(numbers) == np.signbit(self.low)
        is_inside = (self.low <= numbers) & (numbers <= self.high) & (same_sign | ~self.is_known)
        return np.where(np.isnan(numbers), self.can_be_nan, is_inside)


def exactly(numbers, dtype="f32"):
    numbers = np.asarray(numbers).astype(np.float64)
    return Floats(numbers, numbers, np.isnan(numbers), np.ones(numbers.shape, bool), dtype)


def derived(sources, low, high, can_be_nan, has_sign=None, **fields):
    """A result, with the type and the history that it has from its operands."""
    if has_sign is None:
        has_sign = reduce(np.logical_and, [source.is_known for source in sources])
    types = {source.dtype for source in sources if source.low.ndim} or {source.dtype for source in sources}
    is_approximate = fields.pop("is_approximate", any(source.is_approximate for source in sources))
    quotients = frozenset() if is_approximate else frozenset().union(*(source.quotients for source in sources))
    fields.setdefault("exponentials", frozenset().union(*(source.exponentials for source in sources)))
    arrays = np.broadcast_arrays(low, high, can_be_nan | np.isnan(low), has_sign)
    dtype = types.pop() if len(types) == 1 else "f32"
    return Floats(*arrays, dtype, quotients=quotients, is_approximate=is_approximate, **fields)


def nearest(numbers, dtype="f32"):
    return np.asarray(numbers).astype(np.float32).astype(TYPES[dtype]).astype(np.float64)


def outward(low, high):
    below, above = np.asarray(low).astype(np.float32), np.asarray(high).astype(np.float32)
    below = np.where(below > low, np.nextafter(below, np.float32(-np.inf)), below)
    above = np.where(above < high, np.nextafter(above, np.float32(np.inf)), above)
    return below.astype(np.float64), above.astype(np.float64)


def finite(numbers):
    return np.where(np.isfinite(numbers), numbers, 0.0)


def widened(low, high, relative, absolute=0.0):
    return low - finite(abs(low) * relative) - absolute, high + finite(abs(high) * relative) + absolute


def converted(x, dtype):
    if dtype == "f32":
        return replace(x, dtype=dtype)
    result = derived([x], nearest(x.low, dtype), nearest(x.high, dtype), x.can_be_nan)
    return replace(result, dtype=dtype, quotients=frozenset(), exponentials=frozenset())


def magnitude(low, high):
    return np.maximum(abs(finite(low)), abs(finite(high)))


def quantum_of(low, high):
    fraction, exponent = np.frexp(finite(low))
    digits = np.ldexp(abs(fraction), 53).astype(np.int64)
    lowest_bit = np.where(digits == 0, np.inf, np.ldexp((digits & -digits).astype(np.float64), exponent - 53))
    return np.where(low == high, lowest_bit, 0.0)


def terms_of(x):
    return x.terms or single_term(*x.unrounded or (x.low, x.high))


def single_term(low, high):
    positive, negative = np.maximum(finite(high), 0), np.maximum(-finite(low), 0)
    return Terms(1, positive, negative, magnitude(low, high), np.zeros_like(low), quantum_of(low, high))


def in_any_order(sources, low, high, can_be_nan, terms):
    """A sum, from the sums of its terms' ends."""
    low, high = np.where(np.isnan(low), high, low), np.where(np.isnan(high), low, high)
    fields = {"terms": terms, "exponentials": frozenset()}
    if terms.count <= 2:
        is_known = [source.is_known & (source.unrounded is None) for source in sources]
        return derived(sources, nearest(low), nearest(high), can_be_nan, reduce(np.logical_and, is_known), **fields)
    mass, relative = terms.positive + terms.negative, terms.count * TWO_ULPS
    is_exact = (mass < 2**23 * terms.quantum) & (terms.quantum >= SMALLEST_NORMAL) | (mass == 0)
    flushed = np.where(is_exact, 0.0, terms.count * SMALLEST_NORMAL)
    # Terms far below the last bit of the largest cannot move it, even where sums are truncated.
    error = np.where(is_exact, 0.0, np.minimum(relative * mass, 64 * terms.rest)) + flushed
    error += np.where(is_exact, 0.0, mass * 2.0**-48)  # they can break a tie, though, and `f64` would lose them
    least, most = widened(low, high, relative, flushed)
    least = np.where(terms.negative == 0, np.maximum(low - error, np.maximum(least, np.minimum(low, 0))), low - error)
    can_rise, can_fall = (np.isinf(nearest(side + error)) for side in (terms.positive, terms.negative))
    most = np.where(can_rise & (high > -np.inf), np.inf, high + error)
    least = np.where(can_fall & (low < np.inf), -np.inf, least)
    # A truncated sum that overflows may stop at the largest float.
    least = np.where(low < np.inf, np.minimum(least, LARGEST), least)
    most = np.where(high > -np.inf, np.maximum(most, -LARGEST), most)
    can_be_nan = can_be_nan | (can_rise | (high == np.inf)) & (can_fall | (low == -np.inf))
    return derived(sources, nearest(least), nearest(most), can_be_nan, False, **fields)


def add(a, b):
    (a_low, a_high), (b_low, b_high) = (x.unrounded or (x.low, x.high) for x in (a, b))
    s, t = terms_of(a), terms_of(b)
    terms = Terms(
        s.count + t.count,
        s.positive + t.positive,
        s.negative + t.negative,
        np.maximum(s.largest, t.largest),
        s.rest + t.rest + np.minimum(s.largest, t.largest),
        np.minimum(s.quantum, t.quantum),
    )
    clashes = (a_high == np.inf) & (b_low == -np.inf) | (a_low == -np.inf) & (b_high == np.inf)
    return in_any_order([a, b], a_low + b_low, a_high + b_high, a.can_be_nan | b.can_be_nan | clashes, terms)


def negate(x):
    terms = x.terms and x.terms._replace(positive=x.terms.negative, negative=x.terms.positive)
    unrounded = x.unrounded and (-x.unrounded[1], -x.unrounded[0])
    return replace(x, low=-x.high, high=-x.low, terms=terms, unrounded=unrounded, rivals={})


def subtract(a, b):
    if a not in b.rivals:
        return add(a, negate(b))
    # `b` is a maximum over `a`, so this is never positive, and 0 where nothing else can be larger.
    plain = add(replace(a, terms=None, unrounded=None), negate(b))
    least = np.fmax(plain.low, np.fmin(nearest(a.low - b.rivals[a]), 0))
    least = np.where(np.isnan(plain.low), np.nan, least)
    return derived([a, b], least, np.minimum(plain.high, 0), plain.can_be_nan, False)


def summed(sources, low, high, can_be_nan, quantum, sizes, axis):
    positive = np.where(high > 0, np.maximum(finite(high), sizes * (low == high)), 0).sum(axis)
    negative = np.where(low < 0, np.maximum(-finite(low), sizes * (low == high)), 0).sum(axis)
    ordered = np.sort(np.moveaxis(sizes, axis, -1))
    terms = Terms(
        low.shape[axis] + 2, positive, negative, ordered[..., -1], ordered[..., :-1].sum(-1), quantum.min(axis)
    )
    clashes = (high == np.inf).any(axis) & (low == -np.inf).any(axis)
    return in_any_order(sources, low.sum(axis), high.sum(axis), can_be_nan.any(axis) | clashes, terms)


def row_sum(x):
    low, high = (end[:, None] for end in x.unrounded or (x.low, x.high))
    return summed([x], low, high, x.can_be_nan[:, None], quantum_of(low, high), magnitude(low, high), 2)


def corners(function, a, b):
    """The ends of a product or quotient of two pairs of ends, and where it can be NaN."""
    values = [function(x, y) for x in a for y in b]
    low, high = reduce(np.fmin, values), reduce(np.fmax, values)
    is_open = reduce(np.logical_or, map(np.isnan, values))
    for (low_1, high_1), (low_2, high_2) in (a, b), (b, a):
        is_open |= (low_1 < 0) & (high_1 > 0) & (np.isinf(low_2) | np.isinf(high_2))
    is_single = (a[0] == a[1]) & (b[0] == b[1]) | np.isnan(a[0]) | np.isnan(b[0])
    low = np.where(is_single, values[0], np.where(is_open, -np.inf, low))
    return low, np.where(is_single, values[0], np.where(is_open, np.inf, high)), is_open


def dot(a, b):
    """Half-precision operands are already rounded."""
    left, right = (a.low[:, :, None], a.high[:, :, None]), (b.low[None], b.high[None])
    low, high, is_open = corners(np.multiply, left, right)

    def size(ends, dtype):
        """Tensor cores align a subnormal number as if it were the smallest normal one."""
        sizes = magnitude(*ends)
        return np.where(sizes == 0, 0, np.maximum(sizes, 2.0**-14 if dtype == "f16" else SMALLEST_NORMAL))

    quantum = np.nan_to_num(quantum_of(*left) * quantum_of(*right), nan=np.inf, posinf=np.inf)
    quantum = np.where(low == high, quantum, 0.0)
    can_be_nan = is_open | a.can_be_nan[:, :, None] | b.can_be_nan[None]
    sizes = size(left, a.dtype) * size(right, b.dtype)
    return replace(summed([a, b], low, high, can_be_nan, quantum, sizes, 1), dtype="f32")


def scaled_terms(x, factor, product):
    """A factor on a sum may be applied to many such sums at once, or to each of its parts unless those overflow."""
    terms, size = x.terms, magnitude(factor.low, factor.high)
    positive = np.maximum(terms.positive * (factor.high > 0), terms.negative * (factor.low < 0)) * size
    negative = np.maximum(terms.negative * (factor.high > 0), terms.positive * (factor.low < 0)) * size
    quantum = np.nan_to_num(terms.quantum * quantum_of(factor.low, factor.high), posinf=np.inf)
    parts = positive, negative, terms.largest * size, terms.rest * size, quantum
    whole = single_term(*product)._replace(rest=magnitude(*product))[1:]
    overflows = np.maximum(positive, negative) > LARGEST
    return Terms(terms.count + 2, *(np.where(overflows, a, b) for a, b in zip(whole, parts, strict=True)))


def multiply(a, b):
    low, high, is_open = corners(np.multiply, *(x.unrounded or (x.low, x.high) for x in (a, b)))
    if a.unrounded or b.unrounded:
        is_exact = (low == high) & (nearest(low) == low)
        low, high = np.where(is_exact, (low, high), widened(low, high, TWO_ULPS))
    sums = [scaled_terms(x, y, (low, high)) for x, y in ((a, b), (b, a)) if x.terms and x.terms.count > 2]
    fields = {"unrounded": outward(low, high), "terms": sums[0] if sums else None}
    if sums:  # an infinite factor may meet a part that is 0
        factor = b if a.terms and a.terms.count > 2 else a
        is_open = is_open | np.isinf(factor.low) | np.isinf(factor.high)
    return derived([a, b], nearest(low), nearest(high), a.can_be_nan | b.can_be_nan | is_open, **fields)


def divide(a, b, is_rough):
    if not b.low.ndim and b.is_known and abs(np.frexp(b.low)[0]) == 0.5 and 2.0**-126 <= abs(b.low) <= 2.0**126:
        return multiply(a, replace(b, low=1 / b.low, high=1 / b.low))  # which may be fused
    low, high, is_open = corners(np.divide, (a.low, a.high), (b.low, b.high))
    has_pole = (b.low <= 0) & (b.high >= 0) & ~b.is_known & ~np.isnan(a.low)
    low, high = np.where(has_pole, -np.inf, low), np.where(has_pole, np.inf, high)
    can_be_nan = a.can_be_nan | b.can_be_nan | is_open | has_pole & (a.low <= 0) & (a.high >= 0)
    if not is_rough:
        return derived([a, b], nearest(low), nearest(high), can_be_nan)
    low, high = widened(*widened(low, high, TWO_ULPS), TWO_ULPS, SMALLEST_NORMAL * ((low != 0) | (high != 0)))
    return derived([a, b], nearest(low), nearest(high), can_be_nan, False, unrounded=outward(low, high))


def maximum(a, b):
    """A NaN gives way to the other side."""
    low = np.fmax(a.low, b.low)
    low = np.where(a.can_be_nan & ~np.isnan(b.low), np.fmin(low, b.low), low)
    low = np.where(b.can_be_nan & ~np.isnan(a.low), np.fmin(low, a.low), low)
    rivals = {}
    for side, other in (a, b), (b, a):
        rivals |= {x: np.fmax(most, other.high) for x, most in {**side.rivals, side: -np.inf}.items()}
    return derived([a, b], low, np.fmax(a.high, b.high), a.can_be_nan & b.can_be_nan, False, rivals=rivals)


def minimum(a, b):
    return negate(maximum(negate(a), negate(b)))


def row_max(x):
    high = np.fmax.reduce(x.high, 1, keepdims=True)
    low = np.fmax.reduce(np.where(x.can_be_nan, np.nan, x.low), 1, keepdims=True)
    low = np.where(np.isnan(low), np.fmin.reduce(x.low, 1, keepdims=True), low)
    ordered = np.sort(np.pad(np.fmax(x.high, -np.inf), ((0, 0), (1, 0)), constant_values=-np.inf))
    rivals = {x: np.where(x.high == high, ordered[:, -2:-1], high)}
    return derived([x], low, high, x.can_be_nan.all(1, keepdims=True), False, rivals=rivals)


def absolute(x):
    low = np.where((x.low < 0) & (x.high > 0), 0.0, np.minimum(abs(x.low), abs(x.high)))
    return derived([x], low, np.maximum(abs(x.low), abs(x.high)), x.can_be_nan, x.low == x.high)


def stepped(function, x):
    return derived([x], function(x.low), function(x.high), x.can_be_nan)


def exponential(x, error):
    """`ex2` takes a rounded multiple of `x`, and flushes a subnormal result."""
    low, high = widened(x.low, x.high, TWO_ULPS)
    low, high = widened(np.exp(low), np.exp(high), error)
    low = np.where(low < SMALLEST_NORMAL, 0.0, low)
    fields = {"is_approximate": True, "exponentials": frozenset()}
    return derived([x], nearest(low), nearest(high), x.can_be_nan, False, **fields)


# Each rises with its argument. The least argument, and the relative and absolute errors.
APPROXIMATE = {
    "log": (np.log, 0.0, 4 * TWO_ULPS, 2 * TWO_ULPS),
    "sqrt": (np.sqrt, 0.0, 2 * TWO_ULPS, 0.0),
    "tanh": (np.tanh, -np.inf, 2.0**-10, SMALLEST_NORMAL),
}


def approximate(name, x):
    function, least, relative, error = APPROXIMATE[name]
    low = np.where(x.high < least, np.nan, np.maximum(x.low, least))
    ends = widened(function(low), function(x.high), relative, error)
    return derived([x], *map(nearest, ends), x.can_be_nan | (x.low < least), False, is_approximate=True)


def compare(op, a, b):
    is_unordered = a.can_be_nan | b.can_be_nan
    if op in (">", ">="):
        return compare(op.replace(">", "<"), b, a)
    if op == "<":
        return Truth(a.low < b.high, (a.high >= b.low) | is_unordered)
    if op == "<=":
        return Truth(a.low <= b.high, (a.high > b.low) | is_unordered)
    can_equal = (a.low <= b.high) & (b.low <= a.high)
    can_differ = (a.low < b.high) | (b.low < a.high) | is_unordered
    return Truth(can_equal, can_differ) if op == "==" else Truth(can_differ, can_equal)


def select(test, a, b):
    def either(join, x, y):
        return np.where(test.can_hold & test.can_fail, join(x, y), np.where(test.can_hold, x, y))

    fields = {}  # a mask that always holds is dropped, and then what is on both sides of it may be fused or reordered
    if a.unrounded or b.unrounded:
        (a_low, a_high), (b_low, b_high) = (x.unrounded or (x.low, x.high) for x in (a, b))
        fields["unrounded"] = either(np.fmin, a_low, b_low), either(np.fmax, a_high, b_high)
    if a.terms or b.terms:
        s, t = terms_of(a), terms_of(b)
        sizes = [either(np.maximum, x, y) for x, y in zip(s[1:-1], t[1:-1], strict=True)]
        fields["terms"] = Terms(max(s.count, t.count), *sizes, either(np.minimum, s.quantum, t.quantum))
    ends = either(np.fmin, a.low, b.low), either(np.fmax, a.high, b.high)
    has_sign = either(np.logical_and, a.has_sign, b.has_sign) & (test.can_hold != test.can_fail)
    return derived([a, b], *ends, either(np.logical_or, a.can_be_nan, b.can_be_nan), has_sign, **fields)
