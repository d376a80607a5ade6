"""Promotes a tile variable from a buffer to registers, if it is only sliced at constant places, such as into halves.

Such a slice is some of each thread's registers, if the threads repeat within the largest block of which all the
slices are made.

Ensures: the variable's loads are `tile.extract_slice`s of its value, its stores `tile.insert_slice`s, and its
gathers `tile.take`s.
"""

from __future__ import annotations

import math

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.resources import PROMOTED_REGISTERS
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, find, rebranch, recarry, replace, terminator, users
from phobos.ir.tile import flags, ops
from phobos.ir.tile.sorting import take
from phobos.ir.types import dtype_of, elements_of, memory_of, shape_of, tile_shape
from phobos.ir.walking import blocks_of, enclosing
from phobos.layout.algebra import resize, slice_steps
from phobos.layout.blocked import blocked
from phobos.layout.registers import COL
from phobos.target import VECTOR_BYTES
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.carried_slices import carry_slices, constant_starts

SURELY_HELD = 32  # elements in each thread


def promote_buffers(job: Job) -> None:
    chosen = []
    for alloc in find(job.kernel.func, ops.AllocOp):
        chosen += [alloc] if _fits_registers(job, alloc) else carry_slices(job, alloc)
    for alloc in chosen:
        assert alloc.parent
        job.remark(alloc, "layout", "this tile needs no buffer: it is only sliced at constant places")
        first = Builder.before(alloc).fill(0, dtype_of(alloc.result), _shape(alloc))
        _Promotion(alloc).run(alloc.parent, first)
    if chosen:
        canonicalize(job)


def _shape(alloc: ops.AllocOp) -> tuple[int, ...]:
    return tuple(map(int, memory_of(alloc.result).shape))


def _fits_registers(job: Job, alloc: ops.AllocOp) -> bool:
    element_bytes, threads = dtype_of(alloc.result).bytes, job.kernel.threads
    whole = block = _shape(alloc)
    if math.prod(whole) * max(4, element_bytes) > 4 * PROMOTED_REGISTERS * threads and not _only_feeds_dots(alloc):
        return False
    for op in users(alloc.result):
        if any(isinstance(outer, scf.WhileOp) and not outer.is_ancestor(alloc) for outer in enclosing(op)):
            return False
        if isinstance(op, ops.GatherOp) and _may_take(job, op):
            continue
        if not isinstance(op, ops.LoadOp | ops.StoreOp) or flags.ATOMIC.of(op) or not constant_starts(op):
            return False
        if any(not 0 <= at <= size - n for at, n, size in zip(constant_starts(op), op.lengths, whole, strict=True)):
            return False
        block = tuple(map(math.gcd, block, constant_starts(op), op.lengths))
    if block == whole:
        return True
    whole, block = tile_shape(whole), tile_shape(block)
    layout = blocked(block, job.warps, COL, VECTOR_BYTES // element_bytes)
    steps = slice_steps(whole, (0,) * len(whole), block)
    return math.prod(block) >= threads and resize(layout, whole, steps) is not None


def _only_feeds_dots(alloc: ops.AllocOp) -> bool:
    """Whether it is stored once, whole, and is read only for dots. Those keep their operands elsewhere anyway."""

    def is_operand(tile: SSAValue) -> bool:
        return all(
            is_operand(use.operation.result)
            if isinstance(use.operation, ops.TransposeOp)
            else isinstance(use.operation, ops.DotOp) and use.index < 2
            for use in tile.uses
        )

    others = [op for op in users(alloc.result) if not (isinstance(op, ops.LoadOp) and is_operand(op.result))]
    return len(others) == 1 and isinstance(others[0], ops.StoreOp) and others[0].lengths == _shape(alloc)


def _may_take(job: Job, op: ops.GatherOp) -> bool:
    """A larger gather stays one, since that can be strip-mined, unless a dot takes it and a warp holds its table."""

    def onward(tile: SSAValue) -> list[SSAValue]:
        moves = ops.ElementwiseOp | ops.ReshapeOp | ops.TransposeOp
        return [user.result for user in users(tile) if isinstance(user, moves)]

    is_small = elements_of(op.result) <= SURELY_HELD * job.kernel.threads
    feeds_dot = any(isinstance(user, ops.DotOp) for tile in closure([op.result], onward) for user in users(tile))
    is_in_a_warp = math.prod(map(int, memory_of(op.memory).shape)) <= 32
    return dtype_of(op.positions) == I32 and (is_small or (feeds_dot and is_in_a_warp))


class _Promotion:
    def __init__(self, alloc: ops.AllocOp) -> None:
        self.shape, self.accesses = _shape(alloc), set(users(alloc.result))
        self.reading = {outer for op in self.accesses for outer in enclosing(op)}
        self.writing = {outer for op in self.accesses if not op.results for outer in enclosing(op)}

    def run(self, block: Block, value: SSAValue) -> SSAValue:
        """Gives the variable's value at the block's end."""
        for op in list(block.ops):
            if isinstance(op, ops.GatherOp) and op in self.accesses:
                replace(op, take(Builder.before(op), value, op.positions, COL, in_range=True))
            elif op in self.accesses:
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
        builder, rank = Builder.before(op), len(self.shape)
        walked = [axis for axis in op.axes if axis >= 0]
        order = [axis - rank for axis in range(rank) if axis not in walked] + [axis - rank for axis in walked]
        if isinstance(op, ops.StoreOp):
            piece = builder.reshape(op.value, [op.lengths[axis] for axis in order])
            piece = builder.permute(piece, [order.index(axis) - rank for axis in range(-rank, 0)])
            value = builder.insert_slice(value, constant_starts(op), piece)
            replace(op)
            return value
        part = value if op.lengths == self.shape else _smaller_load(value, op)
        part = part or builder.extract_slice(value, constant_starts(op), op.lengths)
        replace(op, builder.reshape(builder.permute(part, order), shape_of(op.tile)))
        return value


def _smaller_load(value: SSAValue, op: ops.SliceOp) -> SSAValue | None:
    """The part as a load of its own, if the whole is a load from a tensor. A pipeline can then bring it."""
    load = value.owner
    if not isinstance(load, ops.LoadOp) or not isinstance(load.memory, BlockArgument) or -1 in load.axes:
        return None
    builder, offsets, lengths = Builder.before(load), list(load.offsets), list(load.lengths)
    for axis, start, length in zip(load.axes[::-1], constant_starts(op)[::-1], op.lengths[::-1], strict=False):
        offsets[axis] = builder.elementwise("add", offsets[axis], builder.constant(start, dtype_of(offsets[axis])))
        lengths[axis] = length
    return builder.load(load.memory, offsets, lengths, load.axes[-len(tile_shape(op.lengths)) :])
