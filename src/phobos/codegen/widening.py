"""Turns bytes into floats by their bits. The conversion instructions run at a quarter of the rate."""

from __future__ import annotations

from collections.abc import Sequence

from phobos.codegen.assembly import compute
from phobos.codegen.llvm import Number, Value
from phobos.codegen.words import Part, unpack

TWO_TO_23 = 0x4B000000  # as an `f32`, whose last bit counts ones
TWO_TO_10 = 0x6400  # likewise as an `f16`
ONE = 0x3C00


def permute(low: Value, high: Number, selector: Number) -> Value:
    return compute(low.f, "prmt.b32", "i32", low, low.f.of(high), low.f.of(selector))


def _biased(word: Value, is_signed: bool) -> tuple[Value, int]:
    """Its bytes as unsigned numbers, and what that has added to each."""
    return (word ^ word.f.of(0x80808080), 128) if is_signed else (word, 0)


def byte_to_f32(word: Value, index: int, is_signed: bool = True) -> Value:
    word, bias = _biased(word, is_signed)
    large = permute(word, TWO_TO_23, 0x7440 + index).cast("bitcast", "float")
    return large.binary("fsub", word.f.constant("float", 2**23 + bias))


def bytes_to_f16(parts: Sequence[Part], is_signed: bool) -> list[Value] | None:
    """Two to an instruction. None unless each pair lies in one word."""
    pairs, words = list(zip(parts[::2], parts[1::2], strict=False)), []
    if len(parts) % 2 or any(low.word is not high.word for low, high in pairs):
        return None
    for low, high in pairs:
        f, (word, bias) = low.f, _biased(low.word, is_signed)
        large = permute(word, TWO_TO_10, 0x5050 + low.index + (high.index << 8))
        words.append(
            compute(f, "fma.rn.f16x2", "i32", large, f.of(ONE * 0x10001), f.of((0x8000 | (TWO_TO_10 + bias)) * 0x10001))
        )
    return unpack(words, "i16")
