"""Makes a value again of a tile variable that the program only slices at constant places, such as into halves.

Such a slice is some of each thread's registers, if the threads repeat within a *cell*: the largest block of
which all the slices are made.

Ensures: the variable's loads are `tile.part`s of its value, and its stores `tile.patch`es.
"""

from __future__ import annotations

import math

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from phobos.analysis.access import VECTOR_BYTES
from phobos.analysis.job import Job
from phobos.analysis.resources import PROMOTED_REGISTERS
from phobos.ir.builder import Builder, constant_of, integers, slice_axes
from phobos.ir.editing import find, rebranch, recarry, replace, terminator, users
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, memory_of, value_type
from phobos.ir.walking import blocks_of, enclosing
from phobos.layout.blocked import blocked
from phobos.layout.cells import Cells
from phobos.layout.registers import COL
from phobos.transforms.canonicalize import canonicalize


def promote_buffers(job: Job) -> None:
    chosen = {alloc: cells for alloc in find(job.kernel.func, ops.AllocOp) if (cells := _cells(job, alloc))}
    for alloc, cells in chosen.items():
        assert alloc.parent
        job.remark(alloc, "layout", "this tile needs no buffer: it is only sliced at constant places")
        first = Builder.before(alloc).fill(0, dtype_of(alloc.result), cells.whole)
        _Promotion(alloc, cells).run(alloc.parent, first)
    if chosen:
        canonicalize(job)


def _starts(op: ops.SliceOp) -> tuple[int, ...]:
    """Empty unless all are constants."""
    starts = [constant_of(offset) for offset in op.offsets]
    return () if None in starts else tuple(int(start or 0) for start in starts)


def _cells(job: Job, alloc: ops.AllocOp) -> Cells | None:
    kind, threads = memory_of(alloc.result), job.kernel.threads
    whole = cell = tuple(map(int, kind.shape))
    if len(whole) != 2 or math.prod(whole) * max(4, kind.dtype.bytes) > 4 * PROMOTED_REGISTERS * threads:
        return None
    for op in users(alloc.result):
        if not isinstance(op, ops.LoadOp | ops.StoreOp) or "atomic" in op.attributes or not _starts(op):
            return None
        if op.axes not in (slice_axes(op.lengths), slice_axes(op.lengths)[::-1]):
            return None
        if any(not 0 <= at <= size - n for at, n, size in zip(_starts(op), op.lengths, whole, strict=True)):
            return None
        if any(isinstance(outer, scf.WhileOp) and not outer.is_ancestor(alloc) for outer in enclosing(op)):
            return None
        cell = tuple(map(math.gcd, cell, _starts(op), op.lengths))
    cells = Cells(whole, cell, blocked(cell, job.warps, COL, VECTOR_BYTES // kind.dtype.bytes))
    return cells if cell == whole or (math.prod(cell) >= threads and cells.suit(cells.default)) else None


class _Promotion:
    def __init__(self, alloc: ops.AllocOp, cells: Cells) -> None:
        self.cells, self.accesses = cells, set(users(alloc.result))
        self.reading = {outer for op in self.accesses for outer in enclosing(op)}
        self.writing = {outer for op in self.accesses if not op.results for outer in enclosing(op)}

    def run(self, block: Block, value: SSAValue) -> SSAValue:
        """Gives the variable's value at the block's end."""
        for op in list(block.ops):
            if op in self.accesses:
                assert isinstance(op, ops.SliceOp)
                value = self._access(op, value)
            elif op in self.writing:
                value = self._carry(op, value)
            elif op in self.reading:
                for inner in blocks_of(op):
                    self.run(inner, value)
        return value

    def _carry(self, op: Operation, value: SSAValue) -> SSAValue:
        if isinstance(op, scf.IfOp):
            return rebranch(op, range(len(op.results)), [self.run(side, value) for side in blocks_of(op)]).results[-1]
        assert isinstance(op, scf.ForOp)
        loop = recarry(op, range(len(op.results)), [(value, value)])
        body = loop.body.block
        terminator(body).operands[len(loop.results) - 1] = self.run(body, body.args[-1])
        return loop.results[-1]

    def _access(self, op: ops.SliceOp, value: SSAValue) -> SSAValue:
        builder, is_transposed = Builder.before(op), op.axes != slice_axes(op.lengths)
        place: dict[str, Attribute] = {"starts": integers(_starts(op)), "cells": ops.CellsAttr(self.cells)}
        is_whole = op.lengths == self.cells.whole
        if isinstance(op, ops.StoreOp):
            piece = builder.transpose(op.value) if is_transposed else op.value
            value = piece if is_whole else builder.make(ops.InsertSliceOp, [value, piece], [value.type], **place).result
            replace(op)
            return value
        kind = value_type(dtype_of(value), op.lengths)
        part = (
            value
            if is_whole
            else _smaller_load(value, op) or builder.make(ops.ExtractSliceOp, [value], [kind], **place).result
        )
        replace(op, builder.transpose(part) if is_transposed else part)
        return value


def _smaller_load(value: SSAValue, op: ops.SliceOp) -> SSAValue | None:
    """The part as a load of its own, if the whole is a load from a tensor. A ring can then bring it."""
    load = value.owner
    if not isinstance(load, ops.LoadOp) or not isinstance(load.memory, BlockArgument) or -1 in load.axes:
        return None
    builder, offsets, lengths = Builder.before(load), list(load.offsets), list(load.lengths)
    for axis, start, length in zip(load.axes, _starts(op), op.lengths, strict=True):
        offsets[axis] = builder.elementwise("add", offsets[axis], builder.constant(start, dtype_of(offsets[axis])))
        lengths[axis] = length
    return builder.load(load.memory, offsets, lengths, load.axes)
