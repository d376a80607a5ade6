"""Counts the operations and the bytes of one launch, without running it.

Only the scalars that steer loops and branches are computed, for all CTAs at once. A `weight` says how
often an op runs: it has a row for each CTA, and a column for each thread where the threads differ.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.contract import GRID_AXES, with_axes
from phobos.dtypes import F16, F64
from phobos.frozen import frozen
from phobos.ir.builder import constant_of
from phobos.ir.editing import Loop, closure, controls
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops, quantized, threads
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import dtype_of, elements_of, is_tile, shape_of
from phobos.ir.walking import access_of, blocks_of, root_of
from phobos.reference import numbers
from phobos.reference.numbers import Array

MOST_CTAS = 2048  # a larger grid is sampled
MOST_ITERATIONS = 50_000  # that are followed one by one


@frozen
class Work:
    operations: dict[tuple[str, str], float]  # by unit, `fma` or `tensor`, and by type. Integers count in dots only.
    bytes: float  # that must cross to or from device memory: each element once if read, and once if written
    is_complete: bool  # or else some loop or branch depends on what the kernel computes, and is left out


def count_work(kernel: Kernel, args: Sequence[Any], grid: Sequence[int]) -> Work:
    """`args` has a NumPy array for each tensor, and a number for each scalar."""
    counter = _Counter(kernel, args, grid)
    if ctas := len(counter.numbers):
        with np.errstate(all="ignore"):
            counter.block(kernel.body, np.full((ctas, 1), math.prod(grid) / ctas))
    moved = sum(min(size, args[index].nbytes) for (index, _), size in counter.bytes.items())
    return Work({kind: count for kind, count in counter.operations.items() if count}, moved, counter.is_complete)


class _Counter:
    def __init__(self, kernel: Kernel, args: Sequence[Any], grid: Sequence[int]) -> None:
        self.kernel, self.grid, count = kernel, with_axes(grid, len(kernel.grid_axes)), math.prod(grid)
        self.numbers = (
            np.arange(count) if count <= MOST_CTAS else np.random.default_rng(0).integers(0, count, MOST_CTAS)
        )
        self.operations: dict[tuple[str, str], float] = defaultdict(float)
        self.bytes: dict[tuple[int, bool], float] = defaultdict(float)  # by parameter, and by whether they are written
        self.is_complete, self.iterations = True, 0
        self.values: dict[SSAValue, Array | None] = {}  # None for what is not known
        self.extents: dict[int | str, int] = {}
        for parameter, value, arg in zip(kernel.parameters, kernel.body.args, args, strict=True):
            self.values[value] = parameter.dtype.numpy.type(arg) if parameter.shape is None else arg
            self.extents |= dict(zip(parameter.shape or (), np.shape(arg), strict=True))
        everything = list(kernel.func.walk())
        steering = [value for op in everything if isinstance(op, Loop | scf.IfOp) for value in controls(op)]
        steering += [op.length for op in everything if isinstance(op, quantized.LinesOp)]
        self.needed = closure(steering + [op.blocks for op in everything if isinstance(op, quantized.ScaledDotOp)])
        self.varying = {op.result for op in everything if isinstance(op, ops.ContextOp) and "." not in op.field.data}

    def block(self, block: Block, weight: Array, args: Sequence[Array | None] = ()) -> list[Array | None]:
        self.values.update(zip(block.args, args, strict=False))
        *body, end = block.ops
        for op in body:
            if isinstance(op, scf.IfOp):
                results = self._branch(op, weight)
            elif isinstance(op, scf.ForOp):
                results = self._for(op, weight)
            elif isinstance(op, scf.WhileOp):
                results = self._while(op, weight)
            else:
                self._count(op, weight)
                results = [self._value(op)] if op.results and op.results[0] in self.needed else []
            self.values.update(zip(op.results, results or [None] * len(op.results), strict=False))
        return self._known(end.operands)

    def _known(self, values: Sequence[SSAValue]) -> list[Any]:
        return [self.values.get(value) for value in values]

    def _give_up(self) -> list[Array | None]:
        self.is_complete = False
        return []

    def _value(self, op: Operation) -> Array | None:
        args, dtype = self._known(op.operands), dtype_of(op.results[0])
        if is_tile(op.results[0]) or any(arg is None for arg in args):
            return None
        if isinstance(op, arith.ConstantOp):
            return dtype.numpy.type(constant_of(op.result))
        if isinstance(op, ops.ExtentOp):
            return dtype.numpy.type(self.extents[op.extent.data])
        if isinstance(op, ops.ElementwiseOp):
            return numbers.function(op.fn.data, dtype)(*args)
        if isinstance(op, ops.GetOp) and args[0].size:
            return args[0][tuple(np.clip(at, 0, size - 1) for at, size in zip(args[1:], args[0].shape, strict=True))]
        if isinstance(op, ops.ContextOp):
            thread, fields = np.arange(self.kernel.threads)[None], dict[str, Array]()
            for axis, size, at in zip(
                GRID_AXES, self.grid, np.unravel_index(self.numbers, self.grid, "F"), strict=False
            ):
                fields |= {f"block.{axis}": at[:, None], f"blocks.{axis}": np.array(size)}
            fields |= {"thread": thread, "warp": thread // 32, "lane": thread % 32}
            return fields[op.field.data].astype(dtype.numpy)
        return None

    def _branch(self, op: scf.IfOp, weight: Array) -> list[Array | None]:
        if (test := self.values.get(op.cond)) is None:
            return self._give_up()
        sides = [self.block(side, weight * chosen) for side, chosen in zip(blocks_of(op), (test, ~test), strict=False)]
        return _merged(test, sides[0], sides[-1])

    def _for(self, loop: scf.ForOp, weight: Array) -> list[Array | None]:
        low, high, step, *carried = operands = self._known(loop.operands)
        if any(bound is None for bound in operands[:3]):
            return self._give_up()
        trips, body = np.maximum(0, -((low.astype(np.int64) - high) // np.maximum(step, 1))), loop.body.block
        if not any(value in self.needed for value in (*body.args, *loop.results)):
            self.block(body, weight * trips)
            return []
        for iteration in range(int(np.max(trips * (weight > 0)))):
            if (iterations := self.iterations) > MOST_ITERATIONS:
                return self._give_up()
            self.iterations, going = iterations + 1, iteration < trips
            carried = _merged(going, self.block(body, weight * going, [low + iteration * step, *carried]), carried)
        return carried

    def _while(self, loop: scf.WhileOp, weight: Array) -> list[Array | None]:
        (before, after), carried = blocks_of(loop), self._known(loop.operands)
        while self.iterations <= MOST_ITERATIONS:
            test, *passed = self.block(before, weight, carried)
            if test is None:
                break
            if not (weight := weight * test).any():
                return passed
            self.iterations, carried = self.iterations + 1, _merged(test, self.block(after, weight, passed), carried)
        return self._give_up()

    def _count(self, op: Operation, weight: Array) -> None:
        times = float(weight.sum())
        if self.varying.intersection(op.operands) or "per_thread" in op.attributes:
            self.varying.update(op.results)
            times *= self.kernel.threads / weight.shape[1]
        if isinstance(op, ops.DotOp):
            kind = "tf32" if op.tf32 else "f16acc" if dtype_of(op.result) == F16 else dtype_of(op.a).name
            unit = "tensor" if op.wants_tensor_cores or dtype_of(op.a) == F64 else "fma"
            size = 2 * elements_of(op.result) * shape_of(op.a)[-1]
            self.operations[unit, "fp8" if dtype_of(op.a).is_fp8 else kind] += size * times
        elif isinstance(op, quantized.ScaledDotOp):
            size = 2 * elements_of(op.result) * op.decoder.format.block_weights
            self.operations["tensor", "i8"] += size * self._total(op.blocks, weight)
        elif isinstance(op, quantized.LinesOp):
            self._move(op.memory, False, op.count * self._total(op.length, weight))
        elif isinstance(op, CombiningOp):
            for step in op.combiner.data.steps:
                if isinstance(step, ops.ElementwiseOp) and dtype_of(step.result).is_float and not _is_free(step):
                    kind = "f64" if dtype_of(step.result) == F64 else "f32"
                    self.operations["fma", kind] += elements_of(op.sources[0]) * times
        elif isinstance(op, ops.ElementwiseOp | ops.ReduceOp):
            value = op.result if isinstance(op, ops.ElementwiseOp) else op.source
            if dtype_of(value).is_float and not _is_free(op):
                self.operations["fma", "f64" if dtype_of(value) == F64 else "f32"] += elements_of(value) * times
        elif (access := access_of(op)) and not isinstance(op.operands[0].owner, quantized.LinesOp):
            tiles = [elements_of(value) for value in (*op.results, op.operands[-1])]
            size = op.length if isinstance(op, threads.GetRunOp | threads.SetRunOp) else max(tiles)
            for writes in [False] * access.reads + [True] * access.writes:
                self._move(access.root, writes, size * times)

    def _total(self, value: SSAValue, weight: Array) -> float:
        if (known := self.values.get(value)) is None:
            self._give_up()
        return 0.0 if known is None else float((weight * known).sum())

    def _move(self, memory: SSAValue, writes: bool, elements: float) -> None:
        if isinstance(root := root_of(memory), BlockArgument):
            self.bytes[root.index, writes] += elements * dtype_of(root).bytes


def _is_free(op: Operation) -> bool:
    """Moving and converting are not arithmetic, and a dot adds to its accumulator as it goes."""
    if not isinstance(op, ops.ElementwiseOp):
        return False
    accumulates = op.fn.data == "add" and any(isinstance(arg.owner, ops.DotOp) for arg in op.args)
    return accumulates or op.fn.data in ("copy", "convert", "bitcast", "select")


def _merged(chosen: Array, new: Sequence[Array | None], old: Sequence[Array | None]) -> list[Array | None]:
    return [None if a is None or b is None else np.where(chosen, a, b) for a, b in zip(new, old, strict=True)]
