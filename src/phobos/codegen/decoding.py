"""Runs a format's decoder on a thread's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, compute, run
from phobos.codegen.llvm import Function, Guard, Number, Value
from phobos.codegen.numbers import apply
from phobos.codegen.widening import permute
from phobos.frozen import frozen
from phobos.quant.decoder import SCALE, UNIT, Decoder, Field
from phobos.quant.grids import grid
from phobos.quant.terms import Operations, Term, evaluate

ONES = 0x01010101


@frozen
class Decoded:
    """A stretch in registers."""

    quants: list[Value]
    scale: Value
    offset: Value | None


def half(word: Value) -> Value:
    return compute(word.f, "cvt.f32.f16", "float", word.cast("trunc", "i16"))


def sum_of_products(left: Sequence[Value], right: Sequence[Number]) -> Value:
    """The dot product of the signed bytes of these words, as an `f32`."""
    f = left[0].f
    total = f.of(0)
    for a, b in zip(left, right, strict=True):
        total = compute(f, "dp4a.s32.s32", "i32", a, f.of(b), total)
    return total.cast("sitofp", "float")


def _lookup(name: str, entry: Value) -> list[Value]:
    f, table = entry.f, grid(name)
    words, symbol = table.view("<i4").ravel(), f"@__grid_{name}"
    if symbol not in f.declarations:
        values = ", ".join(f"i32 {word}" for word in words.tolist())
        f.declarations[symbol] = f"{symbol} = internal addrspace(1) constant [{len(words)} x i32] [{values}], align 8"
    address = f.pure("i64", f"ptrtoint ptr addrspace(1) {symbol} to i64") + entry.cast("zext", "i64") * table.shape[1]
    return ptx.load(address, "i32", table.shape[1] // 4, read_only=True)


def _operations(f: Function) -> Operations:
    return {
        "constant": f.of,
        "real_constant": lambda number: f.constant("float", float(np.float32(number))),
        "lshift": lambda a, b: a.binary("shl", b),
        "rshift": lambda a, b: a.binary("lshr", b),
        "times": lambda a, b: a.binary("fmul", b),
        "permute": permute,
        "less": lambda word, amount: (word + f.of((0x80 - amount) * ONES)) ^ f.of(0x80 * ONES),
        "popcount": lambda word: apply("popcount", word),
        "lookup": _lookup,
        "half": half,
        "rounded": lambda number: half(compute(f, "cvt.rn.f16.f32", "i16", number).cast("zext", "i32")),
        "from_bits": lambda word: word.cast("bitcast", "float"),
        "real": lambda word: compute(f, "cvt.rn.f32.s32", "float", word),  # LLVM would pick a narrow, slower one
    }


def load_bytes(address: Value, size_bytes: int, guard: Guard, evict_first: bool = False) -> list[Value]:
    """Loads the bytes in one access, or gives zeros if the guard fails. Fewer than four fill the low end of a word.

    It never uses `ld.nc`, which ptxas 13.0 moves past barriers and down to its first use.
    """
    if size_bytes >= 4 or guard is False:
        return ptx.load(address, "i32", max(1, size_bytes // 4), guard, evict_first=evict_first)
    # Straight into a word, as widening it here would make the thread wait for the load.
    name = f"ld.{ptx.space_of(address)}.u{8 * size_bytes}"
    return run(address.f, name, Out("i32", None if guard is True else address.f.of(0)), At(address), guard=guard)


class Unit:
    """One unit of a block: first its pieces are loaded, and later, when they have arrived, decoded."""

    def __init__(self, decoder: Decoder, number: Value, vector_bytes: int = 16) -> None:
        self.decoder, self.operations = decoder, _operations(number.f)
        self.known: dict[Term, object] = {UNIT: number}
        self.widths = {field: min(vector_bytes, decoder.alignment_bytes(field)) for field in decoder.fields}

    def value(self, term: object) -> Value:
        return evaluate(term, self.operations, self.known)

    def fetch(self, load: Callable[[Number, int], list[Value]]) -> list[Value]:
        """`load(start, size)` reads bytes of the block."""
        starts = {field: self.value(field.start) for field in self.widths}
        pieces = [
            (starts[field] + at, size) for field, size in self.widths.items() for at in range(0, field.bytes, size)
        ]
        return [word for start, size in pieces for word in load(start, size)]

    def decode(self, pieces: Sequence[Value], scale: Value | None = None) -> list[Decoded]:
        supply = iter(pieces)

        def word(field: Field) -> Value:
            width, found = self.widths[field], next(supply)
            for at in range(width, min(4, field.bytes), width):
                found |= next(supply) << (8 * at)
            return found

        self.known[SCALE] = scale
        self.known.update({field: [word(field) for _ in range(0, field.bytes, 4)] for field in self.widths})
        return [
            Decoded(list(map(self.value, stretch.quants)), self.value(stretch.scale), self.value(stretch.offset))
            for stretch in self.decoder.stretches
        ]
