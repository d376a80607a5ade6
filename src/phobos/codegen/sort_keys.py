"""Turns elements into integers whose order is that of a stable sort, and back.

    | rank, signed | 0 | position | 0 .. 0 | sign |
                   |<-------- the low field ----->|

The rank orders the elements. The position settles ties, and the last bit tells the two zeros apart again afterwards.
Padding has the highest rank, and its positions come after all others.

A float's rank comes from its magnitude's bits, negated if it is negative. With L for those of infinity:

                        -NaN     -inf    ±0     inf     NaN
    signed magnitude    < -L     -L      0      L       > L
    plus L, unsigned    wraps    0       L      2 L     > 2 L      so a minimum with 2 L + 1 makes all NaNs one

A key is one `i32` or `i64` if that holds all this. With a 64-bit element, rank and low field are a word each.
"""

from __future__ import annotations

import numpy as np

from phobos.codegen import ptx
from phobos.codegen.assembly import compute, compute_block
from phobos.codegen.llvm import BITS, Function, Guard, Number, Value
from phobos.codegen.numbers import apply
from phobos.codegen.words import type_of
from phobos.dtypes import DType
from phobos.frozen import frozen

Key = tuple[Value, ...]

# Of the ranks $1 and $3, and where they are equal, of the low fields $2 and $4.
_TWO_WORDS_LESS = ("setp.lt.s32 $0, $2, $4;", "setp.eq.and.s64 $0, $1, $3, $0;", "setp.lt.or.s64 $0, $1, $3, $0;")


def is_less(a: Key, b: Key) -> Value:
    """Compares two keys in inline PTX, since LLVM would make `min` and `max` of later selects, and compare twice.

    The test for equal ranks is hidden too. With it in sight, LLVM 22 takes over ten times as long for a network of
    128 keys in each thread.
    """
    if len(a) == 1:
        return compute(a[0].f, f"setp.lt.s{BITS[a[0].type]}", "i1", a[0], b[0])
    return compute_block(a[0].f, _TWO_WORDS_LESS, "i1", [*a, *b])


def chosen(condition: Guard, a: Key, b: Key) -> Key:
    return tuple(x.f.select(condition, x, y) for x, y in zip(a, b, strict=True))


def in_order(a: Key, b: Key) -> tuple[Key, Key]:
    if a[0].type == "i32":
        return (apply("min", a[0], b[0]),), (apply("max", a[0], b[0]),)
    swaps = is_less(b, a)
    return chosen(swaps, b, a), chosen(swaps, a, b)


def shuffled(key: Key, lane_xor: Number) -> Key:
    return tuple(ptx.shuffle(word, "bfly", lane_xor) for word in key)


@frozen
class Keys:
    """The keys of one sort."""

    f: Function
    dtype: DType
    order: str
    key_bytes: int
    position_bits: int

    @property
    def type(self) -> str:
        """The type of a key's first word."""
        return "i32" if self.key_bytes == 4 else "i64"

    @property
    def _rank_type(self) -> str:
        return "i64" if self.dtype.bits == 64 else "i32"

    @property
    def _top_rank(self) -> int:
        return (1 << (max(8, self.dtype.bits) - 1)) - 1

    @property
    def low_bits(self) -> int:
        return 32 - max(8, self.dtype.bits) if self.key_bytes == 4 else 32

    @property
    def position_unit(self) -> int:
        """The position stands as high as it can, so that a bisection is soon at its bits."""
        return 1 << (self.low_bits - 1 - self.position_bits)

    @property
    def last(self) -> Key:
        """A key that is greater than any element's."""
        return self.join(self.f.constant(self._rank_type, self._top_rank), (1 << (self.low_bits - 1)) - 1)

    def _bits(self, element: Value) -> Value:
        return element.cast("bitcast", f"i{self.dtype.bits}").resized(self._rank_type, self.dtype.kind != "bool")

    def rank(self, element: Value, is_real: Guard) -> Value:
        f, top, rank = self.f, self._top_rank, self._bits(element)
        if self.dtype.is_float:
            sign, largest = rank.binary("ashr", BITS[rank.type] - 1), _largest_size(self.dtype)
            number = ((rank & top) ^ sign) - sign
            shifted = largest - number if self.order == "numbers_first" else largest + number
            rank = f.unsigned("min", shifted, 2 * largest + 1) - (top + 1)
        elif self.dtype.kind == "uint":
            rank = self._bits(element ^ -(top + 1))
        return f.select(is_real, ~rank if self._is_flipped else rank, top)

    @property
    def _is_flipped(self) -> bool:
        return self.order == "descending" or (self.order == "numbers_first" and not self.dtype.is_float)

    def low(self, element: Value, position: Number) -> Value:
        field = self.f.of(position * self.position_unit)
        return field | (self._bits(element) < 0).cast("zext", "i32") if self.dtype.is_float else field

    def join(self, rank: Value, low: Number) -> Key:
        low = self.f.of(low)
        if self.key_bytes == 8:
            return (compute(self.f, "mov.b64", "i64", [low, rank]),)
        return ((rank << self.low_bits) | low,) if self.key_bytes == 4 else (rank, low)

    def split(self, key: Key) -> tuple[Value, Value]:
        """The element and its position."""
        if self.key_bytes == 12:
            rank, low = key
        else:
            rank, low = key[0].binary("ashr", self.low_bits).resized("i32"), key[0].resized("i32")
        return self.element(rank, low), low // self.position_unit % (1 << self.position_bits)

    def element(self, rank: Value, low: Value) -> Value:
        bits = ~rank if self._is_flipped else rank
        if self.dtype.is_float:
            largest = _largest_size(self.dtype)
            signed = bits + (self._top_rank + 1 - largest)  # never the least integer, so the plain `abs` will do
            size = compute(self.f, f"abs.s{BITS[bits.type]}", bits.type, signed)
            magnitude = self.f.select(size <= largest, size, self._top_rank)
            bits = magnitude | (low.resized(bits.type) << (self.dtype.bits - 1))
        elif self.dtype.kind == "uint":
            bits ^= -(self._top_rank + 1)
        return bits.resized(f"i{self.dtype.bits}").cast("bitcast", type_of(self.dtype))


def _largest_size(dtype: DType) -> int:
    """The bits of the largest magnitude that is no NaN: of infinity, if the type has one."""
    largest, beyond = np.array([dtype.largest, np.inf]).astype(dtype.numpy)
    return int(np.array(largest if np.isnan(beyond) else beyond).view(f"i{dtype.bytes}"))
