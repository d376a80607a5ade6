"""Packs elements into the 32-bit words that memory and tensor cores take, and unpacks them.

An unpacked element remembers its word, so packing it again with its neighbours costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from phobos.codegen.llvm import BITS, Value
from phobos.dtypes import DType
from phobos.intmath import cdiv


def type_of(dtype: DType) -> str:
    """Floats narrower than `f32` are held as their bits."""
    return {"f32": "float", "f64": "double"}.get(dtype.name, f"i{dtype.bits}")


class Part(Value):
    """Element `index` of `word`, extracted where it is used."""

    __slots__ = ("index", "word")

    def __init__(self, word: Value, index: int, type: str) -> None:
        super().__init__(word.f, type, "")
        self.word, self.index = word, index

    def __str__(self) -> str:
        if self.type == "i16":
            pair = self.word.cast("bitcast", "<2 x i16>")
            return self.f.pure("i16", f"extractelement {pair.typed}, i32 {self.index}").name
        return (self.word >> (8 * self.index)).cast("trunc", "i8").name


def pack(values: Sequence[Value]) -> list[Value]:
    """Elements narrower than a word become words, the last filled up with zeros. Others stay as they are."""
    count = 32 // BITS[values[0].type] if values[0].type in ("i8", "i16") else 1
    if count == 1:
        return list(values)
    return [_word(values[i : i + count], count) for i in range(0, len(values), count)]


def _word(parts: Sequence[Value], count: int) -> Value:
    first, bits = parts[0], 32 // count
    if isinstance(first, Part) and len(parts) == count:
        places = [(part.word, part.index) if isinstance(part, Part) else None for part in parts]
        if places == [(first.word, index) for index in range(count)]:
            return first.word
        halves = [half for pair in (parts[:2], parts[2:]) for half in _half_of(*pair)] if count == 4 else []
        if len(halves) == 2:
            return _word(halves, 2)
    if all(part.number is not None for part in parts):
        return first.f.constant("i32", sum((int(p.number or 0) % 2**bits) << (i * bits) for i, p in enumerate(parts)))
    if count == 2:
        pair = Value(first.f, "<2 x i16>", "zeroinitializer")
        for index, part in enumerate(parts):
            pair = first.f.pure(pair.type, f"insertelement {pair.typed}, {part.typed}, i32 {index}")
        return pair.cast("bitcast", "i32")
    word = first.cast("zext", "i32")
    for index, part in enumerate(parts[1:], 1):
        word |= part.cast("zext", "i32") << (index * bits)
    return word


def _half_of(low: Value, high: Value) -> list[Value]:
    """The half of a word that holds these two bytes, if there is one."""
    if not (isinstance(low, Part) and isinstance(high, Part) and low.word is high.word):
        return []
    return [Part(low.word, low.index // 2, "i16")] if (low.index % 2, high.index) == (0, low.index + 1) else []


def unpack(words: Sequence[Value], type: str, count: int | None = None) -> list[Value]:
    """The first `count` elements, by default all."""
    if type not in ("i8", "i16"):
        return list(words)
    return list[Value](Part(word, index, type) for word in words for index in range(32 // BITS[type]))[:count]


def word_types(type: str, count: int) -> list[str]:
    """The types of what `pack` gives for `count` elements."""
    return ["i32"] * cdiv(count * BITS[type], 32) if type in ("i8", "i16") else [type] * count
