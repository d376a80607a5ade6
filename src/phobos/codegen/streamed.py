"""A scaled dot with few rows of activations. Each thread takes every n-th unit of a few rows of weights."""

from __future__ import annotations

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.decoding import ONES, Decoded, sum_of_products
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.lines import operands_of
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import apply
from phobos.codegen.roles import reloaded_thread
from phobos.codegen.staged import multiply_staged
from phobos.ir.gpu import marks
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import layout_of, shape_of
from phobos.layout.mma import PART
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


def _batches(count: int, size: int) -> list[range]:
    return [range(first, min(count, first + size)) for first in range(0, count, size)]


def _multiply_streamed(e: Emitter, op: ScaledDotOp) -> list[Value]:
    f, layout, (parts, rows, cols) = e.f, layout_of(op.result), shape_of(op.result)
    (a, w), registers = operands_of(e, op), layout.registers_at(3)
    runs, each = w.decoder.unit_weights // RUN, layout.registers // rows
    at_once = marks.STREAMING.of(op)

    def iteration(index: Value, sums: list[Value]) -> list[Value]:
        totals, left = list(sums), list[list[Value]]()
        for mine in _batches(each, at_once.cols):
            thread = reloaded_thread(e) if at_once.is_tight else e.thread
            origin = e.coordinates(layout.thread, thread, 3)
            unit = index * parts + origin[PART]
            # In a chain of launches, weights pass through once. They leave the caches to what the launches hand on.
            places = [(f.of(origin[COL]) + col, unit) for col in mine]
            loaded = w.fetch(places, layout.extent(COL) > cols, evict_first=bool(op.waits))
            if op.waits and not left:
                run(f, "griddepcontrol.wait")
            for batch in _batches(rows, at_once.rows):
                if not left or at_once.rows < rows:  # after the weights, which have further to come
                    left = a.fetch([(f.of(row), unit * runs + i) for row in batch for i in range(runs)], padded=False)
                ptx.fence_schedule(f)  # so that all the loads are under way together
                decoded = [a.decode(unit, pieces)[0] for pieces in left]
                for col, pieces in zip(mine, loaded, strict=True):
                    stretches = w.decode(unit, pieces)
                    for place, row in enumerate(batch):
                        at = registers[0, row, col]
                        totals[at] = _add_unit(totals[at], decoded[place * runs : (place + 1) * runs], stretches)
                if at_once.is_tight:  # nor do the next loads start before these words have been used
                    for at in (registers[0, row, col] for row in batch for col in mine):
                        (totals[at],) = run(f, "mov.b32", Out("float"), totals[at])
                    ptx.fence_schedule(f)
        return totals

    return f.count(f.of(0), (w.units + parts - 1) // parts, 1, [f.constant("float", 0)] * layout.registers, iteration)
