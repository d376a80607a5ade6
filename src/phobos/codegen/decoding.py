"""Runs a format's decoder on a thread's registers, and with it emits `dequant`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.ir import Operation

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, compute, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Function, Guard, Number, Value
from phobos.codegen.numbers import apply, convert
from phobos.codegen.widening import byte_to_f32, bytes_to_f16, permute
from phobos.codegen.words import Part, pack, unpack
from phobos.dtypes import F16, F32
from phobos.ir.editing import users
from phobos.ir.tile.ops import ElementwiseOp, TransposeOp
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import COL, ROW, Point
from phobos.quant.decoder import SCALE, UNIT, Decoder, Field
from phobos.quant.grids import grid
from phobos.quant.terms import Operations, Term, evaluate

ONES = 0x01010101


@dataclass(frozen=True)
class Decoded:
    """A stretch in registers."""

    quants: list[Value]
    scale: Value
    offset: Value | None


def half(word: Value) -> Value:
    return compute(word.f, "cvt.f32.f16", "float", word.cast("trunc", "i16"))


def sum_of_products(left: Sequence[Value], right: Sequence[Number]) -> Value:
    """Of the signed bytes of these words, as an `f32`."""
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
        "popcount": lambda word: apply("popcount", word),
        "lookup": _lookup,
        "half": half,
        "from_bits": lambda word: word.cast("bitcast", "float"),
        "real": lambda word: compute(f, "cvt.rn.f32.s32", "float", word),  # LLVM would pick a narrow, slower one
    }


def load_bytes(address: Value, size_bytes: int, guard: Guard) -> list[Value]:
    """In one access, or zeros if the guard fails. Fewer than four fill the low end of a word.

    Never by `ld.nc`, which ptxas 13.0 moves past barriers and down to its first use.
    """
    if size_bytes >= 4 or guard is False:
        return ptx.load(address, "i32", max(1, size_bytes // 4), guard)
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
                found |= next(supply) << 8 * at
            return found

        self.known[SCALE] = scale
        self.known.update({field: [word(field) for _ in range(0, field.bytes, 4)] for field in self.widths})
        return [
            Decoded(list(map(self.value, stretch.quants)), self.value(stretch.scale), self.value(stretch.offset))
            for stretch in self.decoder.stretches
        ]


def _weights(stretch: Decoded) -> list[Value]:
    quants = [byte_to_f32(word, index) for word in stretch.quants for index in range(4)]
    if stretch.offset is None:
        return [quant.binary("fmul", stretch.scale) for quant in quants]
    return [apply("fma", quant, stretch.scale, stretch.offset) for quant in quants]


def _rounded_weights(e: Emitter, stretch: Decoded) -> list[Value]:
    """The weights rounded to `f16`, two at once, for a stretch whose scale is an `f16` and that has no offset."""
    quants = bytes_to_f16([Part(word, index, "i8") for word in stretch.quants for index in range(4)], is_signed=True)
    assert quants
    (scale,), zero = pack(convert([stretch.scale] * 2, F32, F16, e.target)), e.f.of(0x80008000)
    halves = unpack([compute(e.f, "fma.rn.f16x2", "i32", pair, scale, zero) for pair in pack(quants)], "i16")
    weights = convert(halves, F16, F32, e.target)
    e.provenance.record("convert", weights, F32, [(halves, F16)], (False,))  # so rounding them again costs nothing
    return weights


def _rounds_to_f16(op: Operation) -> bool:
    if isinstance(op, TransposeOp):
        return all(map(_rounds_to_f16, users(op.result)))
    return isinstance(op, ElementwiseOp) and op.fn.data == "convert" and dtype_of(op.result) == F16


@emits(DequantOp)
def _dequant(e: Emitter, op: DequantOp) -> list[Value]:
    layout, decoder, tile = layout_of(op.result), op.decoder, e[op.source]
    origin, within = e.origin(layout, 2), e.within(layout, shape_of(op.result), [ROW, COL])
    found: dict[Point, Value] = {}
    is_rounded = all(_rounds_to_f16(user) for user in users(op.result))
    in_halves = is_rounded and all(one.scale.op == "half" and one.offset is None for one in decoder.stretches)
    weigh = partial(_rounded_weights, e) if in_halves else _weights
    for row, col in layout.offsets(2):
        if col % decoder.unit_weights == 0:
            number = e.f.of(origin[COL]) // decoder.unit_weights + col // decoder.unit_weights
            block = tile.address + (origin[ROW] + row) * tile.layout.pitch_bytes
            block += number // decoder.units * decoder.block_bytes
            unit, guard = Unit(decoder, number % decoder.units), within((row, col))
            pieces = unit.fetch(lambda start, size: load_bytes(block + start, size, guard))  # noqa: B023
            weights = [weight for stretch in unit.decode(pieces) for weight in weigh(stretch)]
            found.update({(row, col + i): weight for i, weight in enumerate(weights)})
    return [found[point] for point in layout.offsets(2)]
