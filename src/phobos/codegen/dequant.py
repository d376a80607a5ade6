"""Emits `pgpu.decode`: each thread reads the fields of its own units from shared memory, and turns them into weights.

Where each thread's field starts is known now, but for the skew. So the widest loads that stay aligned in all threads
are chosen, and units that share bytes, as those of Q6_K do, share their loads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, product
from typing import Any

import numpy as np
from xdsl.ir import Operation

from phobos.codegen import ptx
from phobos.codegen.decoding import Unit, load_bytes
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Number, Value
from phobos.codegen.numbers import apply, convert
from phobos.codegen.weights import weights_of
from phobos.codegen.widening import permute
from phobos.codegen.words import type_of
from phobos.dtypes import F16, F32
from phobos.ir.editing import users
from phobos.ir.gpu.ops import DecodeOp
from phobos.ir.gpu.quantized import SUMMED_ROWS
from phobos.ir.tile.ops import ElementwiseOp, TransposeOp
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import COL, ROW, Layout, Point, points
from phobos.quant.decoder import Field

IN_ORDER = 0x3210  # the selector with which `prmt` changes nothing


class _Reader:
    def __init__(self, e: Emitter, op: DecodeOp, layout: Layout) -> None:
        tiles = [e[window] for window in op.windows]
        self.f, self.decoder, self.cut = e.f, op.decoder, op.cut.data
        self.pitch_bytes, origin = tiles[0].layout.pitch_bytes, e.origin(layout, 2)
        self.windows = [tile.address for tile in tiles]
        self.row_start = e[op.skew] + origin[ROW] * self.pitch_bytes
        # A thread's first unit in its row, and all the values which that takes.
        self.first_unit = e.f.of(origin[COL]) // self.decoder.unit_weights
        self.first_units = np.unique(points(layout.thread, 2)[:, COL]) // self.decoder.unit_weights
        self.alignment_bytes = math.gcd(16, self.pitch_bytes)
        if self.cut.skew_multiple < self.cut.alignment_bytes:
            self.alignment_bytes = math.gcd(self.alignment_bytes, self.cut.skew_multiple)
        self.bases: dict[bytes, Value] = {}
        self.loaded: dict[tuple[object, ...], list[Value]] = {}

    def unit_at(self, row: int, col: int, guard: Guard = True) -> Unit:
        """Loads the one that starts at this offset from the thread's first weight."""
        number = col // self.decoder.unit_weights
        unit = Unit(self.decoder, (self.first_unit + number) % self.decoder.units)
        unit.known.update({field: self._words(field, unit, row, number, guard) for field in self.decoder.fields})
        return unit

    def _words(self, field: Field, unit: Unit, row: int, number: int, guard: Guard) -> list[Value]:
        """The field of the unit that is `number` after the thread's first, with zeros to fill its last word."""
        blocks, units = np.divmod(self.first_units + number, self.decoder.units)
        windows, starts = blocks // self.cut.blocks, self._block_start(blocks) + field.starts(self.decoder.units)[units]
        first = int(starts[0])
        key = windows.tobytes() + (starts - first).tobytes()
        if key not in self.bases:
            block = (self.first_unit + number) // self.decoder.units
            within = self._block_start(block) + unit.value(field.start) - first
            self.bases[key] = self._window(windows, block // self.cut.blocks) + self.row_start + within
        alignment = math.gcd(self.alignment_bytes, *(starts - first).tolist())
        base, first = self.bases[key], first + row * self.pitch_bytes

        def load(address: Value, size_bytes: int) -> list[Value]:
            place = address.name, address.offset, size_bytes, str(guard)
            if place not in self.loaded:
                self.loaded[place] = load_bytes(address, size_bytes, guard)
            return self.loaded[place]

        if field.bytes < 4:
            size = math.gcd(alignment, first, field.bytes)
            low, *rest = (load(base + first + at, size)[0] for at in range(0, field.bytes, size))
            return [sum((piece << (8 * size * place) for place, piece in enumerate(rest, 1)), low)]
        if alignment >= 4:
            size = math.gcd(alignment, field.bytes)
            places = range(first // size * size, first + field.bytes, size)
            words = [word for at in places for word in load(base + at, size)]
            return _shifted(words[first % size // 4 :], first % 4, field.bytes // 4)
        # The field may straddle words, by a distance that only the thread knows. If it does not, the word after it
        # may be past the tile, so the last word is loaded twice instead.
        start = base + first % 4
        word, last = start & -4, (start + 3) & -4
        addresses = [*(word + at for at in range(0, field.bytes, 4)), last + field.bytes - 4]
        return _shifted([load(at + first // 4 * 4, 4)[0] for at in addresses], start & 3, field.bytes // 4)

    def _block_start(self, block: Any) -> Any:
        """Where a block starts in its window. `block` is a thread's value, or an array with those of all threads."""
        size, count = self.decoder.block_bytes, self.cut.blocks
        return self.cut.lead_bytes(block // count, size) + block % count * size

    def _window(self, table: np.ndarray, number: Value) -> Value:
        """The address of a window. In one stage of a pipeline, windows are evenly spaced."""
        first, *others = np.unique(table.clip(0, len(self.windows) - 1)).tolist()
        address: Value = self.windows[first]
        if others and all(self.windows[other].name == address.name for other in others):
            gaps = {(self.windows[other].offset - address.offset) / (other - first) for other in others}
            if len(gaps) == 1 and (gap := gaps.pop()).is_integer():
                return address + (number - first) * int(gap)
        for other in others:
            address = self.f.select(number.equals(other), self.windows[other], address)
        return address


def _shifted(words: Sequence[Value], down_bytes: Number, count: int) -> list[Value]:
    if isinstance(down_bytes, int) and down_bytes == 0:
        return list(words[:count])
    return [permute(words[i], words[i + 1], down_bytes * 0x1111 + IN_ORDER) for i in range(count)]


def _rounds_to_f16(op: Operation) -> bool:
    if isinstance(op, TransposeOp):
        return all(map(_rounds_to_f16, users(op.result)))
    return isinstance(op, ElementwiseOp) and op.fn.data == "convert" and dtype_of(op.result) == F16


@emits(DecodeOp)
def _decode(e: Emitter, op: DecodeOp) -> list[Value]:
    if op.summed:
        return _multiply(e, op, op.summed.data)
    layout = layout_of(op.result)
    reader, within = _Reader(e, op, layout), e.within(layout, shape_of(op.result), [ROW, COL])
    is_rounded = all(_rounds_to_f16(user) for user in users(op.result))
    found: dict[Point, Value] = {}
    for row, col in layout.offsets(2):
        if col % op.decoder.unit_weights == 0 and within((row, col)) is not False:
            weights = chain(*weights_of(e, reader.unit_at(row, col, within((row, col))), is_rounded))
            found.update({(row, col + i): weight for i, weight in enumerate(weights)})
    return [found.get(point, e.f.constant("float", 0)) for point in layout.offsets(2)]


def _multiply(e: Emitter, op: DecodeOp, layout: Layout) -> list[Value]:
    """Eight activations at a time meet the weights of a few rows, so that little is held meanwhile."""
    reader, tile, dtype = _Reader(e, op, layout), e[op.tiles[-1]], dtype_of(op.tiles[-1])
    rows, cols = (sorted({point[axis] for point in layout.offsets(2)}) for axis in (ROW, COL))
    origin, count, run = (0, e.origin(layout, 2)[COL]), shape_of(op.tiles[-1])[ROW], 16 // dtype.bytes
    sums = dict.fromkeys(layout_of(op.result).offsets(3), e.f.constant("float", -0.0))

    def activations(line: int, first: int) -> list[Value]:
        starts = range(first, first + 8, run)
        loaded = [x for start in starts for x in ptx.load(tile.at(origin, (line, start)), type_of(dtype), run)]
        return convert(loaded, dtype, F32, e.target)

    for some in (rows[first : first + SUMMED_ROWS] for first in range(0, len(rows), SUMMED_ROWS)):
        for col in cols[:: op.decoder.unit_weights]:
            supplies = {row: weights_of(e, reader.unit_at(row, col)) for row in some}
            for first in range(col, col + op.decoder.unit_weights, 8):
                weights = {row: [*next(supply), *next(supply)] for row, supply in supplies.items()}
                for line in range(count):
                    for (place, x), row in product(enumerate(activations(line, first)), some):
                        sums[line, row, 0] = apply("fma", weights[row][place], x, sums[line, row, 0])
    return list(sums.values())
