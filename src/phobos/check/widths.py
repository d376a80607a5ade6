"""Which integers have bits that 32 do not show, and which functions must see those bits.

- A *wide* scalar has 64 bits. It never widens an `i32` tile, but a comparison, a quotient or a minimum takes all of it.
- A *word* is a `u32` that was read as a scalar. A 32-bit index holds its bits, and the same functions zero-extend it.
- A *pattern* is a literal from 2^31 to 2^32 - 1. A 32-bit index holds its bits too, and it is that negative
  number unless it meets a word, an `i64` or a float.
- A value is *from `i64`* if the author gave a part of it 64 bits. Any other index has them only by the file's choice,
  so its high bits must not change a hash or a random number.
- An `i32` tile with such a scalar is *exact*: a quotient or a conversion takes its 64-bit twin. If it is also
  *hashed*, it may be meant to wrap, and these draw a warning instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from phobos.check.values import Constant, Iota, Mapped, Scalar, Tile, Value
from phobos.dtypes import I32, I64

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_TAKE_ALL_BITS = COMPARISONS | {"div", "rem", "min", "max", "abs"}
_LARGEST_STRIDE = 2**16  # a greater factor is more likely that of a hash


def is_word(value: Value) -> bool:
    return isinstance(value, Constant | Scalar) and value.is_word


def as_word(value: Value, is_word: bool = True) -> Value:
    if isinstance(value, Constant | Scalar) and value.is_word != is_word:
        return replace(value, is_word=is_word)
    return value


def is_from_i64(value: Value) -> bool:
    return isinstance(value, Constant | Scalar | Mapped) and value.from_i64


def as_from_i64(value: Value, from_i64: bool = True) -> Value:
    if isinstance(value, Constant | Scalar) and value.from_i64 != from_i64:
        return replace(value, from_i64=from_i64)
    return value


def gives_i64(fn: str, values: Sequence[Value]) -> bool:
    """Whether this function of integer scalars is from `i64`."""
    is_far_shift = fn == "shl" and isinstance(values[1], Constant) and values[1].number >= 32
    return is_far_shift or any(map(is_from_i64, values))


def gives_hash(fn: str, values: Sequence[Value]) -> bool:
    """Whether this function of `i32` tiles is hashed."""
    if fn == "xor" or any(isinstance(value, Mapped) and value.is_hashed for value in values):
        return True
    limit = {"mul": _LARGEST_STRIDE, "shl": _LARGEST_STRIDE.bit_length()}.get(fn)
    return limit is not None and not any(isinstance(value, Constant) and abs(value.number) < limit for value in values)


def is_exact(value: Value) -> bool:
    return isinstance(value, Mapped) and value.wide is not None and value.is_exact


def gives_exact(fn: str, values: Sequence[Value]) -> bool:
    """Whether this function of `i32` tiles is exact."""
    if any(is_exact(value) or (is_from_i64(value) and _exceeds(value, 2**32)) for value in values):
        return True
    is_counted = fn in ("add", "sub") and any(isinstance(value, Iota) for value in values)
    return is_counted and any(isinstance(value, Scalar) and value.is_word for value in values)


def sees_high_bits(fn: str) -> bool:
    return fn == "shr" or fn in _TAKE_ALL_BITS - COMPARISONS


def is_unsigned(value: Value) -> bool:
    """Whether it is a word, or a constant that could be one."""
    return is_word(value) or (isinstance(value, Constant) and (value.is_pattern or value.number >= 0))


def patterns_as_written(values: Sequence[Value]) -> list[Value]:
    """The operands of one function, with each pattern as a word if it meets a word, an `i64` or a float."""
    if not any(is_word(value) or value.dtype == I64 or value.dtype.is_float for value in values):
        return list(values)
    return [as_word(value) if isinstance(value, Constant) and value.is_pattern else value for value in values]


def _exceeds(value: Value, limit: int) -> bool:
    """Whether it is a scalar that may be below -2^31, or reach `limit`."""
    if isinstance(value, Constant) and value.held == I64:
        return not -(2**31) <= value.number < limit
    return limit <= 2**31 if is_word(value) else isinstance(value, Scalar) and value.held == I64


def needs_64_bits(fn: str, values: Sequence[Value]) -> bool:
    """Whether a function whose type has 32 bits or fewer would go wrong on only the low bits of its scalars."""
    if fn == "shr":
        return _exceeds(values[0], 2**31)
    # Equality with a word or a pattern means having its bits.
    limit = 2**32 if fn in ("eq", "ne") else 2**31
    return fn in _TAKE_ALL_BITS and any(_exceeds(value, limit) for value in values)


def gives_word(fn: str, values: Sequence[Value]) -> bool:
    """Whether the result is sure to lie from 0 to 2^32 - 1, if these operands are words."""
    if not any(map(is_word, values)):
        return False
    if fn in ("shr", "rem", "abs"):
        return is_word(values[0])
    return fn in ("and", "max") or (fn in ("or", "xor", "min", "div", "select") and all(map(is_unsigned, values)))


def has_wide_twin(fn: str, values: Sequence[Value]) -> bool:
    """Whether this function of `i32` tiles drops the high bits of a wide scalar, which a later step may want back.

    A scalar that the author has narrowed, or a pattern, shows that the result is meant to wrap.
    """
    if sees_high_bits(fn) and any(isinstance(value, Mapped) and value.wide for value in values):
        return False  # it took the wrapped tile
    if fn in ("div", "rem", "shr") and isinstance(values[0], Tile):
        return False  # the result fits
    if fn not in COMPARISONS and gives_exact(fn, values):
        return fn != "mul" or not any(_exceeds(value, 2**31) and not _exceeds(value, 2**32) for value in values)
    if fn in ("add", "sub") and any(isinstance(value, Scalar) and value.is_word for value in values):
        return all(isinstance(value, Scalar) or (isinstance(value, Tile) and value.held == I32) for value in values)
    if fn not in COMPARISONS and fn not in ("add", "sub", "mul", "neg", "select"):
        return False
    if any(isinstance(value, Scalar) and value.held != I64 for value in values):
        return False
    if fn in COMPARISONS:
        return any(value.held == I64 or (isinstance(value, Mapped) and value.wide) for value in values)
    if any(_exceeds(value, 2**31) and not _exceeds(value, 2**32) for value in values):
        return False
    return any(_exceeds(value, 2**32) or (isinstance(value, Mapped) and value.wide) for value in values)
