"""MMAs on `f64`, by `mma.sync`, with operands brought by plain 8-byte loads.

The instruction takes k in steps of four. In a step, lane `4g + t` supplies A[g, t], A[g + 8, t] and B[t, g]. A sum does
not mind its order, so a step may take any four k, as long as A and B agree. That is used to avoid bank conflicts.

Half a warp loads at once: g is 0 to 3. The swizzle XORs the low three bits of a line's number onto bits 1 to 3 of the
place in the line, and the 16 lanes must end up at 16 different places.

    k along the line, g across lines     g varies bits 1 and 2 of the place, so t must vary bits 0 and 3 of k
    g along the line, k across lines     g varies bits 0 and 1 of the place, so t must vary bits 1 and 2 of k

k = 0, 3, 12, 15 does both, and the other three steps of 16 are these four XORed with 1, 4 and 5.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.matrices import block_points
from phobos.ir.gpu import ops as gpu
from phobos.ir.types import shape_of
from phobos.layout.mma import Tiling
from phobos.layout.registers import COL


class _Step(NamedTuple):
    """This lane's k is the sum of the two."""

    own: Value
    start: int


def _steps(e: Emitter, depth: int) -> list[_Step]:
    """What is left over after the sixteens is taken in order."""
    t, whole = e.lane % 4, depth // 16 * 16
    spread = ((t & 1) * 3) | ((t & 2) * 6)
    steps = [_Step(spread ^ flip, start) for start in range(0, whole, 16) for flip in (0, 1, 4, 5)]
    return steps + [_Step(t, start) for start in range(whole, depth, 4)]


def _multiply(e: Emitter, a: Sequence[Value], b: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
    """A block of 16x8, for one or two steps."""
    rows = e.target.f64_mma_shape[0]
    name = f"mma.sync.aligned.m{rows}n8k{4 * len(b)}.row.col.f64.f64.f64.f64"
    halves = [(a, totals)] if rows == 16 else [(a[:1], totals[:2]), (a[1:], totals[2:])]
    return [
        total
        for left, old in halves
        for total in run(e.f, name, [Out("double") for _ in old], list(left), list(b), list(old))
    ]


def multiply_by_dmma(e: Emitter, op: gpu.MmaOp, tiling: Tiling) -> list[Value]:
    points = tiling.layout.offsets(2)
    accumulators = dict(zip(points, e[op.acc], strict=True))
    rows = sorted({row for row, _ in points if row % 16 == 0})
    cols = sorted({col for _, col in points if col % 8 == 0})
    top, left = (e.lane // 4 + edge for edge in e.coordinates(tiling.layout.warp, e.thread // 32, 2))

    def of_a(row: int, step: _Step) -> Value:
        return ptx.load(e[op.a].at((top, step.own), (row, step.start)), "double")[0]

    def of_b(col: int, step: _Step) -> Value:
        return ptx.load(e[op.b].at((step.own, left), (step.start, col)), "double")[0]

    steps, count = _steps(e, shape_of(op.a)[COL]), e.target.f64_mma_shape[1] // 4
    groups = [steps[first : first + count] for first in range(0, len(steps), count)]
    for index, group in enumerate(groups):
        lefts = [[of_a(row + down, step) for step in group for down in (0, 8)] for row in rows]
        rights = [[of_b(col, step) for step in group] for col in cols]
        e.catch_up(len(groups) - index)
        for col, b in zip(cols, rights, strict=True):
            for row, a in zip(rows, lefts, strict=True):
                block = block_points(row, col)
                totals = _multiply(e, a, b, [accumulators[point] for point in block])
                accumulators.update(zip(block, totals, strict=True))
    return [accumulators[point] for point in points]
