"""What a format is, and the decoder that its description leaves.

A *block* is what a format stores together. A *unit* is the part of a block that one thread decodes:
one or two runs of 32 weights. A *stretch* is 16 or 32 weights that share their scale:

    weight = scale * quant + offset,    with each quant a signed byte
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.quant.terms import ON_ARRAYS, Real, Term, Word, evaluate, half, part

RUN = 32
SCALE_BYTES = 2
UNIT = Word("unit")  # the unit's number in its block
SCALE = Real("scale")  # the block's scale, where that is stored apart


@frozen
class Stretch:
    quants: Sequence[Word]
    scale: Real
    offset: Real | None = None


@frozen(eq=False)
class Field(Term):
    """Bytes that a unit reads from its block. Its value is a list of words, the last filled up with zeros."""

    start: Word | int = 0
    bytes: int = 0

    def starts(self, units: int) -> np.ndarray:
        """For each unit of a block."""
        return np.broadcast_to(evaluate(self.start, ON_ARRAYS, {UNIT: np.arange(units, dtype=np.uint32)}), units)


class Block:
    """A block as a description sees it. Positions count as if the block's own scale were not in it."""

    def __init__(self, scale_at: int | None, scale_apart: bool) -> None:
        self.fields: list[Field] = []
        self._scale_at = None if scale_apart else scale_at

    @cached_property
    def scale(self) -> Real:
        return SCALE if self._scale_at is None else half(self._read(self._scale_at, SCALE_BYTES)[0])

    def words(self, at: Word | int, count: int) -> list[Word]:
        return self._read(self._place(at), 4 * count)

    def number(self, at: Word | int, size_bytes: int = 1) -> Word:
        return self._read(self._place(at), size_bytes)[0]

    def _place(self, at: Word | int) -> Word | int:
        return at + SCALE_BYTES if self._scale_at == 0 else at

    def _read(self, start: Word | int, size_bytes: int) -> list[Word]:
        self.fields.append(Field("field", start=start, bytes=size_bytes))
        return [part(self.fields[-1], index) for index in range(cdiv(size_bytes, 4))]


Description = Callable[[Block, Word], Sequence[Stretch]]


@frozen
class Format:
    name: str
    block_bytes: int
    block_weights: int
    describe: Description  # gives the stretches of one unit, in order
    scale_at: int | None = 0  # of the `f16` that a matmul takes apart from the block: first or last in it


@frozen(eq=False)
class Decoder:
    format: Format
    block_bytes: int  # as stored
    fields: Sequence[Field]
    stretches: Sequence[Stretch]

    @property
    def stretch_weights(self) -> int:
        return 4 * len(self.stretches[0].quants)

    @property
    def unit_weights(self) -> int:
        return self.stretch_weights * len(self.stretches)

    @property
    def unit_words(self) -> int:
        return sum(cdiv(field.bytes, 4) for field in self.fields)

    @property
    def units(self) -> int:
        """How many units a block has."""
        return self.format.block_weights // self.unit_weights

    @property
    def has_offsets(self) -> bool:
        return self.stretches[0].offset is not None

    def alignment_bytes(self, field: Field) -> int:
        """A power of two that divides the field's size, and its distance from the start of any block of a row."""
        return math.gcd(16, self.block_bytes, field.bytes, *field.starts(self.units).tolist())

    def lane_strides(self, depth: int) -> tuple[int, int] | None:
        """How far along k the two bits of a lane's number move it, if four lanes share out `depth` weights by units.

        A lane with several units takes those that share the most bytes. Failing that it takes neighbours, since two
        blocks together are better aligned than one.
        """
        unit = self.unit_weights
        if depth % (8 * unit) or unit > RUN:
            return None if depth % (4 * unit) else (unit, 2 * unit)

        def fields_read(distance: int) -> int:
            wide = [field.starts(self.units) for field in self.fields if field.bytes > 4]
            return len({int(starts[at]) for starts in wide for at in (0, distance)})

        own = min((1, 2, 4), key=fields_read) if self.units == 8 else 1
        first, second = (distance * unit for distance in (1, 2, 4) if distance != own)
        return first, second

    def weights(self, rows: np.ndarray, scales: np.ndarray | None = None, dtype: Any = np.float32) -> np.ndarray:
        """Decodes rows of whole blocks. `scales` has one number for each block, if they are stored apart."""
        *leading, width = rows.shape
        blocks = np.ascontiguousarray(rows).view(np.uint8).reshape(-1, self.block_bytes)
        known: dict[Term, Any] = {UNIT: np.arange(self.units, dtype=np.uint32)}
        if scales is not None:
            known[SCALE] = scales.astype(np.float32).reshape(-1, 1)
        for field in self.fields:
            found = np.zeros((len(blocks), self.units, round_up(field.bytes, 4)), np.uint8)
            found[..., : field.bytes] = blocks[:, field.starts(self.units)[:, None] + np.arange(field.bytes)]
            known[field] = np.moveaxis(found.view("<u4"), -1, 0)

        def value(term: Term) -> np.ndarray:
            return np.broadcast_to(evaluate(term, ON_ARRAYS, known), (len(blocks), self.units))[..., None]

        parts = []
        with np.errstate(over="ignore", invalid="ignore"):
            for stretch in self.stretches:
                quants = np.concatenate([value(word) for word in stretch.quants], -1).astype("<u4", order="C")
                scaled = quants.view(np.int8).astype(dtype) * value(stretch.scale)
                parts.append(scaled + value(stretch.offset) if stretch.offset else scaled)
        return np.concatenate(parts, -1).reshape(*leading, width // self.block_bytes * self.format.block_weights)


@cache
def decoder_of(format: Format, *, scale_apart: bool = False) -> Decoder:
    block = Block(format.scale_at, scale_apart)
    stretches = format.describe(block, UNIT)
    return Decoder(format, format.block_bytes - SCALE_BYTES * scale_apart, block.fields, stretches)
