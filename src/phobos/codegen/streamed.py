"""A scaled product with few rows of activations. Each thread takes every n-th unit of a few rows of weights."""

from __future__ import annotations

from phobos.codegen.assembly import run
from phobos.codegen.decoding import ONES, Decoded, sum_of_products
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.lines import operands_of
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import apply
from phobos.codegen.staged import multiply_staged
from phobos.ir.gpu import marks
from phobos.ir.gpu.quantized import PART, STREAMED_COLS
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import layout_of, shape_of
from phobos.layout.registers import COL
from phobos.quant.decoder import RUN


@emits(ScaledDotOp)
def _scaled_dot(e: Emitter, op: ScaledDotOp) -> list[Value]:
    return multiply_staged(e, op) if marks.QUANTIZED_STAGE.get(op) else _multiply_streamed(e, op)


def _add_unit(total: Value, runs: list[Decoded], stretches: list[Decoded]) -> Value:
    each = len(stretches) // len(runs)
    for index, left in enumerate(runs):
        terms = []
        for place, stretch in enumerate(stretches[index * each : (index + 1) * each]):
            words = left.quants[place * 8 // each : (place + 1) * 8 // each]
            terms.append((sum_of_products(stretch.quants, words), stretch.scale))
            if stretch.offset is not None:
                terms.append((sum_of_products(words, [ONES] * len(words)), stretch.offset))
        part = apply("mul", *terms[0])
        for term in terms[1:]:
            part = apply("fma", *term, part)
        total = apply("fma", part, left.scale, total)
    return total


def _multiply_streamed(e: Emitter, op: ScaledDotOp) -> list[Value]:
    f, layout, (parts, rows, cols) = e.f, layout_of(op.result), shape_of(op.result)
    (a, w), origin, registers = operands_of(e, op), e.origin(layout, 3), layout.registers_at(3)
    runs, each = w.decoder.unit_weights // RUN, layout.registers // rows

    def iteration(index: Value, sums: list[Value]) -> list[Value]:
        unit, totals, left = index * parts + origin[PART], list(sums), list[list[Value]]()
        for first in range(0, each, STREAMED_COLS):
            mine = range(first, min(each, first + STREAMED_COLS))
            loaded = w.fetch([(f.of(origin[COL]) + col, unit) for col in mine], layout.extent(COL) > cols)
            if not left:  # after the weights, which have further to come
                places = [(f.of(row), unit * runs + i) for row in range(rows) for i in range(runs)]
                left = a.fetch(places, padded=False)
            run(f, "pmevent", 0)  # ptxas 13.0 moves nothing across this, so all the loads are under way together
            decoded = [a.decode(unit, pieces)[0] for pieces in left]
            for col, pieces in zip(mine, loaded, strict=True):
                stretches = w.decode(unit, pieces)
                for row in range(rows):
                    at = registers[0, row, col]
                    totals[at] = _add_unit(totals[at], decoded[row * runs : (row + 1) * runs], stretches)
        return totals

    return f.count(f.of(0), (w.units + parts - 1) // parts, 1, [f.constant("float", 0)] * layout.registers, iteration)
