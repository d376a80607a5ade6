"""Dots on the FMA units: each thread adds outer products of a column of A and a row of B to its block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Number, Value
from phobos.codegen.numbers import apply
from phobos.codegen.words import type_of
from phobos.intmath import floor_power_of_two
from phobos.ir.gpu import ops as gpu
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.mma import Tiling
from phobos.layout.registers import COL, ROW, Layout

ITERATION_FMAS = 2048  # in one iteration of the loop over k. More would overflow the instruction cache.


class _Operand:
    """Loads a thread's elements of one operand as they are first needed, in vectors."""

    def __init__(self, e: Emitter, value: SSAValue, layout: Layout, outer_axis: int, first: Number) -> None:
        self.tile, self.type, self.outer_axis = e[value], type_of(dtype_of(value)), outer_axis
        self.positions = sorted({point[outer_axis] for point in layout.offsets(2)})
        self.origin = self._point(e.origin(layout, 2)[outer_axis], first)
        shared = self.tile.layout
        self.run = math.gcd(shared.run, layout.run(outer_axis)) if shared.axis == outer_axis else shared.run
        self.loaded: dict[tuple[Number, ...], Value] = {}

    def _point(self, outer: Number, depth: Number) -> tuple[Number, ...]:
        return (outer, depth) if self.outer_axis == ROW else (depth, outer)

    def at_depth(self, k: int) -> dict[int, Value]:
        for point in [self._point(position, k) for position in self.positions]:
            if point not in self.loaded:
                for i, value in enumerate(ptx.load(self.tile.at(self.origin, point), self.type, self.run)):
                    neighbour = list(point)
                    neighbour[self.tile.layout.axis] += i
                    self.loaded[tuple(neighbour)] = value
        return {position: self.loaded[self._point(position, k)] for position in self.positions}


def multiply_by_fma(e: Emitter, op: gpu.MmaOp, tiling: Tiling) -> list[Value]:
    layout, depth = tiling.layout, shape_of(op.a)[COL]
    registers = layout.registers_at(2)

    def steps(first: Number, count: int, accumulators: Sequence[Value]) -> list[Value]:
        a, b = _Operand(e, op.a, layout, ROW, first), _Operand(e, op.b, layout, COL, first)
        totals = list(accumulators)
        for k in range(count):
            column, row = a.at_depth(k), b.at_depth(k)
            if k + 1 < count:
                a.at_depth(k + 1)  # these start the loads of the next step
                b.at_depth(k + 1)
            if k % 2 and layout.registers >= 128:
                ptx.fence_schedule(e.f)  # so that the loads stay a step ahead
            for line, (i, left) in enumerate(column.items()):
                # Back and forth, so that each FMA finds an operand of the one before in the reuse cache.
                for j, right in reversed(row.items()) if line % 2 else row.items():
                    total = totals[registers[i, j]]
                    is_float = dtype_of(op.a).is_float
                    totals[registers[i, j]] = apply("fma", left, right, total) if is_float else left * right + total
        return totals

    unrolled = max(4, min(32, floor_power_of_two(ITERATION_FMAS // layout.registers)))
    looped = depth // unrolled * unrolled if depth >= 2 * unrolled else 0
    accumulators = e[op.acc]
    if looped:
        accumulators = e.f.count(
            e.f.of(0), looped // unrolled, 1, accumulators, lambda index, now: steps(index * unrolled, unrolled, now)
        )
    return steps(looped, depth - looped, accumulators)
