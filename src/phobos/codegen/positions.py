"""Compares positions, such as `col + iota(1) <= row + iota(0)`, with one instruction for each register."""

from __future__ import annotations

from collections.abc import Sequence

from phobos.codegen import numbers
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.tile.functions import FARTHEST
from phobos.ir.types import layout_of, shape_of


def distance(e: Emitter, op: ops.ElementwiseOp, a: Value, b: Value) -> Value:
    """`a - b` without wrapping, as an `i32` that stops at `FARTHEST` on either side."""
    gap = a - b
    if not marks.NO_WRAP.of(op):
        is_below = a < b
        has_wrapped = is_below ^ (gap < 0)
        gap = e.f.select(has_wrapped, e.f.select(is_below, e.f.of(-FARTHEST, "i64"), FARTHEST), gap)
    return e.f.clamp(gap, -FARTHEST, FARTHEST).resized("i32")


def by_runs(op: ops.ElementwiseOp, results: Sequence[Value], run: int) -> list[Value]:
    """Each register takes the result of the first in its run, so that the others' are never computed."""
    layout, rank = layout_of(op.result), len(shape_of(op.result))
    registers = layout.registers_at(rank)
    return [results[registers[*point[:-1], point[-1] // run * run]] for point in layout.offsets(rank)]


def compare(e: Emitter, op: ops.ElementwiseOp, lefts: Sequence[Value], rights: Sequence[Value]) -> list[Value]:
    """Compares each pair of registers as a constant against one gap, which many registers share.

    `a + 3 <= b + 1` becomes `2 <= b - a`. A register's base alone may have wrapped, so the gap is taken between two
    real elements.

    Needs: no step of either side wraps, so that registers differ by just what their offsets do.
    """
    fn, f = op.fn.data, e.f
    is_near = marks.NO_WRAP.of(op)
    firsts: dict[tuple[str, str], tuple[Value, Value]] = {}
    results = []
    for a, b in zip(lefts, rights, strict=True):
        first_a, first_b = firsts.setdefault((a.name, b.name), (a, b))
        offset = (a.offset - first_a.offset) - (b.offset - first_b.offset)
        if abs(offset) >= 2**30:
            results.append(numbers.apply(fn, a, b))
            continue
        if is_near:
            gap = first_b.binary("sub", first_a)
        else:
            gap = f.clamp(first_b.resized("i64") - first_a.resized("i64"), -(2**30), 2**30).resized("i32")
        results.append(numbers.apply(fn, f.of(offset), gap))
    return results
