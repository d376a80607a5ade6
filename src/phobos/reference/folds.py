"""Reductions, folds and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp, FoldOp, ScanOp
from phobos.ir.types import shape_of
from phobos.reference.cta import ACTIONS, Action, Cta, action
from phobos.reference.numbers import Array

Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def _total(source: Array) -> Array:
    """The type to sum in. Any order of a float sum is allowed, so this is the most exact one."""
    return np.float64 if source.dtype.kind == "f" else source.dtype


@action(ops.ReduceOp)
def _reduce(op: ops.ReduceOp) -> Action:
    kind, axis = op.kind.data, op.axis.value.data

    def run(cta: Cta, source: Array) -> Array:
        if kind in ("sum", "prod"):
            total = (np.add if kind == "sum" else np.multiply).reduce(source, axis, _total(source), keepdims=True)
            return total.astype(source.dtype).reshape(shape_of(op.result))
        best = (np.fmin if kind == "min" else np.fmax).reduce(source, axis, keepdims=True)
        found = (source == best).argmax(axis, keepdims=True).astype(np.int32) if kind == "argmax" else best
        return found.reshape(shape_of(op.result))

    return run


def combining(op: CombiningOp, cta: Cta, captures: Sequence[Array]) -> Combine:
    """The op's combiner, on arrays of one shape."""
    combiner, values = op.combiner.data, cta.values
    steps = [(step, ACTIONS[type(step)](step)) for step in combiner.steps]

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        values.update(zip(combiner.arguments, (*left, *right, *captures), strict=True))
        for step, run in steps:
            values[step.results[0]] = run(cta, *(values[operand] for operand in step.operands))
        return [np.broadcast_to(values[result], left[0].shape) for result in combiner.results]

    return combine


def along(op: CombiningOp, combine: Combine, tiles: Sequence[Array]) -> list[Array]:
    """The op's results under this combiner. Both kinds take about log2(n) steps."""
    axis, order = op.axis.value.data, -1 if op.is_reverse else 1
    lines = [np.moveaxis(tile, axis, 0)[::order] for tile in tiles]
    lines = _folded(combine, lines) if isinstance(op, FoldOp) else _scanned(combine, lines)
    return [np.moveaxis(line[::order], 0, axis).reshape(op.result_shape()) for line in lines]


def _folded(combine: Combine, lines: list[Array]) -> list[Array]:
    while paired := len(lines[0]) // 2 * 2:
        pairs = combine([line[0:paired:2] for line in lines], [line[1:paired:2] for line in lines])
        lines = [np.concatenate([pair, line[paired:]]) for pair, line in zip(pairs, lines, strict=True)]
    return lines


def _scanned(combine: Combine, lines: list[Array]) -> list[Array]:
    for bit in range((len(lines[0]) - 1).bit_length()):
        step = 1 << bit
        later = combine([line[:-step] for line in lines], [line[step:] for line in lines])
        lines = [np.concatenate([line[:step], rest]) for line, rest in zip(lines, later, strict=True)]
    return lines


def _combine(op: CombiningOp) -> Action:
    count, kind = len(op.outs), op.kind

    def run(cta: Cta, *args: Array) -> list[Array]:
        if kind in ("sum", "prod"):
            function, source = np.add if kind == "sum" else np.multiply, args[0]
            (result,) = along(op, lambda a, b: [function(a[0], b[0])], [source.astype(_total(source))])
            return [result.astype(source.dtype)]
        return along(op, combining(op, cta, args[count:]), args[:count])

    return run


action(FoldOp)(_combine)
action(ScanOp)(_combine)
