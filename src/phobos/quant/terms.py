"""The small algebra in which formats are described: unsigned 32-bit words, and `f32` scales.

A description runs once, and leaves a graph of terms. NumPy evaluates that graph for the `cpu`
device and for the host, and codegen evaluates it on a thread's registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from phobos.frozen import frozen
from phobos.quant.grids import grid

Operations = Mapping[str, Callable[..., Any]]


@frozen(eq=False)
class Term:
    op: str
    args: tuple[Any, ...] = ()  # terms, and constants


def _binary(op: str, swapped: bool = False) -> Callable[[Word, Word | int], Word]:
    def apply(a: Word, b: Word | int) -> Word:
        return Word(op, (_word(b), a) if swapped else (a, _word(b)))

    return apply


class Word(Term):
    """Four bytes, the lowest first. Arithmetic wraps, and `>>` shifts zeros in."""

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __and__ = __rand__ = _binary("and_")
    __or__ = __ror__ = _binary("or_")
    __xor__ = _binary("xor")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __lshift__, __rshift__ = _binary("lshift"), _binary("rshift")


class Real(Term):
    def __mul__(self, other: Real | float) -> Real:
        return Real("times", (self, other if isinstance(other, Real) else Real("real_constant", (other,))))


def _word(value: Word | int) -> Word:
    return value if isinstance(value, Word) else Word("constant", (value % 2**32,))


def permute(low: Word | int, high: Word | int, selector: Word | int) -> Word:
    """Nibble i of the selector, from 0 to 7, picks byte i of the result from the eight of `low` and `high`."""
    return Word("permute", (_word(low), _word(high), _word(selector)))


def less(word: Word, amount: int) -> Word:
    """Takes `amount` from each byte. Neither may be above 127."""
    return Word("less", (word, amount))


def popcount(word: Word) -> Word:
    return Word("popcount", (word,))


def lookup(name: str, entry: Word) -> list[Word]:
    """The words of an entry of a grid."""
    found = Term("lookup", (name, entry))
    return [part(found, index) for index in range(grid(name).shape[1] // 4)]


def part(words: Term, index: int) -> Word:
    return Word("getitem", (words, index))


def half(word: Word) -> Real:
    """The `f16` in the low 16 bits."""
    return Real("half", (word,))


def real(word: Word) -> Real:
    """The word as a signed number."""
    return Real("real", (word,))


def rounded(number: Real) -> Real:
    """To the nearest `f16`."""
    return Real("rounded", (number,))


def two_to(exponent: Word) -> Real:
    """For a signed exponent from -126 to 127."""
    return Real("from_bits", ((exponent + 127) << 23,))


def constant_of(word: Word) -> int | None:
    return int(word.args[0]) if word.op == "constant" else None


def possible_bits(word: Word) -> int:
    """A mask with at least the bits that the word may have set."""
    if word.op == "constant":
        return int(word.args[0])
    if word.op in ("and_", "or_", "xor"):
        a, b = map(possible_bits, word.args)
        return a & b if word.op == "and_" else a | b
    if word.op in ("lshift", "rshift") and (distance := constant_of(word.args[1])) is not None:
        return int(getattr(operator, word.op)(possible_bits(word.args[0]), distance)) % 2**32
    return 2**32 - 1


def evaluate(term: Any, operations: Operations, known: dict[Term, Any]) -> Any:
    """`known` starts with the terms that the caller supplies, and gains all that are computed."""
    if not isinstance(term, Term):
        return term
    if term not in known:
        function = operations.get(term.op) or getattr(operator, term.op)
        known[term] = function(*(evaluate(arg, operations, known) for arg in term.args))
    return known[term]


def _permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    pool = low.astype(np.uint64) | (high.astype(np.uint64) << 32)
    return np.asarray(sum(((pool >> (((selector >> (4 * i)) & 7) * 8)) & 0xFF) << (8 * i) for i in range(4)), np.uint32)


ON_ARRAYS: Operations = {
    "constant": lambda number: np.array([number], np.uint32),
    "real_constant": np.float32,
    "times": operator.mul,
    "permute": _permute,
    "less": lambda word, amount: (word + (0x80 - amount) * 0x01010101) ^ 0x80808080,  # no byte borrows from the next
    "popcount": lambda word: np.bitwise_count(word).astype(np.uint32),
    "lookup": lambda name, entry: np.moveaxis(grid(name).view("<u4")[entry], -1, 0),
    "half": lambda word: word.astype(np.uint16).view(np.float16).astype(np.float32),
    "rounded": lambda number: number.astype(np.float16).astype(np.float32),
    "from_bits": lambda word: word.view(np.float32),
    "real": lambda word: word.view(np.int32).astype(np.float32),
}
