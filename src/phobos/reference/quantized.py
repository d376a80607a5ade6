"""The ops that read block formats."""

from __future__ import annotations

import numpy as np

from phobos.intmath import round_up
from phobos.ir.tile import quantized
from phobos.ir.types import dtype_of
from phobos.quant.products import GROUP, ungroup
from phobos.reference.cta import Action, Cta, action
from phobos.reference.memory import Memory, overlap
from phobos.reference.numbers import Array


@action(quantized.DequantOp)
def _dequant(op: quantized.DequantOp) -> Action:
    return lambda cta, source: op.decoder.weights(source)


def _masked(op: quantized.LinesOp, memory: Memory, starts: list[int], shape: tuple[int, int]) -> Array:
    """The slice with a line in each row, and zeros where it is outside the memory."""
    walked = dict(zip(op.axes, shape, strict=True))
    found = np.zeros([walked.get(axis, 1) for axis in range(len(starts))], dtype_of(op.result).numpy)
    outer, inner = overlap(memory, starts, found.shape)
    found[inner] = memory.array[memory.key(outer)]
    return np.moveaxis(found, op.axes, (-2, -1)).reshape(shape)


@action(quantized.LinesOp)
def _lines(op: quantized.LinesOp) -> Action:
    def run(cta: Cta, memory: Memory, *operands: Array) -> Array:
        *offsets, length = operands
        starts, wanted = [int(offset) for offset in offsets], (op.count, max(0, int(length)))
        if not op.grouped:
            return _masked(op, memory, starts, wanted)
        whole_groups = round_up(op.count, GROUP), memory.shape[-1]
        rows = ungroup(_masked(op, memory, [*starts[:-1], 0], whole_groups), op.block.value.data)
        found = np.zeros(wanted, rows.dtype)
        outer, inner = overlap(Memory(rows, memory.name), [0, starts[-1]], wanted)
        found[inner] = rows[tuple(outer)]
        return found

    return run


@action(quantized.ScaledDotOp)
def _scaled_dot(op: quantized.ScaledDotOp) -> Action:
    def run(cta: Cta, blocks: Array, a: Array, a_scales: Array, w: Array, scales: Array | None = None) -> Array:
        # A quant times its scale is exact in `f64`, which leaves the order of the sums as the only freedom.
        left, right = quantized.ACTIVATIONS.weights(a, a_scales, np.float64), op.decoder.weights(w, scales, np.float64)
        return (left @ right.T).astype(np.float32)

    return run
