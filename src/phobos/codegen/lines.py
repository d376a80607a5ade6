"""The operands of a scaled dot: where each block lies, whether it is masked, and what it decodes to."""

from __future__ import annotations

from collections.abc import Sequence

from phobos.codegen.assembly import compute
from phobos.codegen.decoding import Decoded, Unit, half, load_bytes
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Guard, Number, Value, all_of
from phobos.frozen import frozen
from phobos.ir.gpu import marks
from phobos.ir.tile.quantized import ACTIVATIONS, LinesOp, ScaledDotOp
from phobos.ir.types import dtype_of
from phobos.quant.decoder import RUN, Decoder
from phobos.quant.products import GROUP

FARTHEST = 2**31 - 1


class Lines:
    def __init__(self, e: Emitter, op: LinesOp) -> None:
        self.f, self.op, self.memory = e.f, op, e[op.memory]
        self.element_bytes = dtype_of(op.memory).bytes
        offsets = [e[offset] for offset in op.offsets]
        self.start = offsets[op.axes[1]]  # in each line
        self.first = self.memory.at([*offsets[:-1], self.start * GROUP] if op.grouped else offsets)
        self.limits: dict[tuple[int, int], Value] = {}  # by axis and side, counted from the slice's start
        for axis, side in marks.LINE_ACCESS.of(op).edges:
            edge = e.f.of(self.memory.sizes[axis] * side, "i64").resized("i64")
            edge = edge & -GROUP if op.grouped and axis == op.axes[0] else edge
            start = offsets[axis].resized("i64")
            if axis in marks.LINE_ACCESS.of(op).unsigned_axes:
                limit = e.f.unsigned("min", e.f.unsigned("max", edge, start) - start, FARTHEST)
            else:
                limit = e.f.clamp(edge - start, 0, FARTHEST)
            self.limits[axis, side] = limit.resized("i32")

    def distance(self, line: Number, place: Number) -> Number:
        """In bytes. Neither number is negative, and `place` has no offset that could be."""
        strides = [self.memory.strides_bytes[axis] for axis in self.op.axes]
        steps = [self.f.of(step) for step in (line, place)]
        wide = [step.base.resized(self.first.type, signed=False) + step.offset for step in steps]
        return wide[0] * strides[0] + wide[1] * strides[1]

    def address(self, line: Value, place: Number) -> Value:
        """Lines that differ by a constant share one address. LLVM would carry one for each through the loop."""
        shared = self.first + self.distance(line.base, place)
        return compute(self.f, f"mov.b{BITS[shared.type]}", shared.type, shared) + self.distance(line.offset, 0)

    def inside(self, line: Value, place: Number, end: Value | None = None) -> Guard:
        """Whether the position is not masked, and lies before `end` in its line."""
        position, limits = dict(zip(self.op.axes, (line, place), strict=True)), dict(self.limits)
        if end is not None:
            limits[self.op.axes[1], 1] = self.f.clamp(limits.get((self.op.axes[1], 1), end), 0, end)
        tests = [(position.get(axis, 0), side, limit) for (axis, side), limit in limits.items()]
        return all_of(limit > at if side else limit <= at for at, side, limit in tests)

    def blocks(self, places: Sequence[tuple[Value, Value]], size: int) -> list[Value]:
        """The address of each (line, block), for blocks of `size` elements."""
        if not self.op.grouped:
            return [self.address(line, block * size) for line, block in places]
        f, slots = self.f, [block * GROUP + line % GROUP for line, block in places]
        width = f.of(self.memory.sizes[self.op.axes[1]]).resized("i32")
        # A group's blocks fill its eight rows in order. Only rows with a gap between them need the division.
        gap = f.of(self.distance(1, 0) - self.distance(0, width))
        each = f.clamp(width // size, 1, FARTHEST)
        first_slot = self.start.resized("i32").binary("sdiv", size) * GROUP
        skipped = f.branch(
            gap.equals(0),
            lambda: [f.constant(gap.type, 0)] * len(slots),
            lambda: [((first_slot + slot) // each).resized(gap.type, signed=False) * gap for slot in slots],
        )
        starts = [self.distance(line & -GROUP, slot * size) for (line, _), slot in zip(places, slots, strict=True)]
        return [self.first + start + more for start, more in zip(starts, skipped, strict=True)]


@emits(LinesOp)
def _lines(e: Emitter, op: LinesOp) -> Lines:
    return Lines(e, op)


Place = tuple[Value, Value]  # a line, and the number of a unit in it


@frozen
class Quantized:
    """The activations or the weights. Past their last line and their last unit, they read as zeros."""

    decoder: Decoder
    quants: Lines
    scales: Lines | None
    units: Value  # in a line

    def _unit(self, number: Value) -> Unit:
        return Unit(self.decoder, number % self.decoder.units, marks.LINE_ACCESS.of(self.quants.op).vector_bytes)

    def fetch(
        self, places: Sequence[Place], padded: bool, with_quants: bool = True, evict_first: bool = False
    ) -> list[list[Value]]:
        """Starts the loads for each place. `padded` says that some line may be past the last."""
        quants, scales, size = self.quants, self.scales, self.decoder.block_bytes
        blocks = [(line, number // self.decoder.units) for line, number in places]
        starts, scales_at = quants.blocks(blocks, size), scales.blocks(blocks, 1) if scales else []

        def one(index: int) -> list[Value]:
            (line, block), number = blocks[index], places[index][1]
            exists = not padded or line < quants.op.count

            def load(at: Number, size_bytes: int) -> list[Value]:
                guard = all_of([exists, number < self.units, quants.inside(line, block * size + at)])
                return load_bytes(starts[index] + quants.distance(0, at), size_bytes, guard, evict_first)

            pieces = self._unit(number).fetch(load) if with_quants else []
            if scales:
                guard = all_of([exists, scales.inside(line, block, self.units // self.decoder.units)])
                pieces += load_bytes(scales_at[index], scales.element_bytes, guard)
            return pieces

        return [one(index) for index in range(len(places))]

    def scale(self, pieces: Sequence[Value]) -> Value:
        """The scale of a block, where that is stored apart."""
        assert self.scales
        return half(pieces[-1]) if self.scales.element_bytes == 2 else pieces[-1].cast("bitcast", "float")

    def decode(self, number: Value, pieces: Sequence[Value]) -> list[Decoded]:
        return self._unit(number).decode(pieces, self.scale(pieces) if self.scales else None)


def operands_of(e: Emitter, op: ScaledDotOp) -> tuple[Quantized, Quantized]:
    a, a_scales, w, *scales = (e[operand] for operand in op.lines)
    blocks, decoder = e.f.clamp(e[op.blocks], 0, FARTHEST).resized("i32"), op.decoder
    return (
        Quantized(ACTIVATIONS, a, a_scales, blocks * (decoder.format.block_weights // RUN)),
        Quantized(decoder, w, scales[0] if scales else None, blocks * decoder.units),
    )
