"""Turns each batched dot into dots of matrices.

The batch is known while compiling, so each of its matrices can be a tile of its own. It is not enough to cut the dot's
operands. A load must be cut too, or no copy engine could bring it, and so must an accumulator, or it could not stay
with the tensor cores. So the cut spreads from the dot through all that treats the matrices one by one:

    acc = zeros [2, M, N]                         acc0 = zeros [M, N]; acc1 = zeros [M, N]
    for k:                                        for k:
        acc = dot(A[b :+ 2, ..], W[..], acc)          acc0 = dot(A[b, ..], W[..], acc0)
                                                      acc1 = dot(A[b + 1, ..], W[..], acc1)
    C[b :+ 2, ..] = relu(acc)                     C[b, ..] = relu(acc0); C[b + 1, ..] = relu(acc1)

Where it stops, as at a sum over the batch, the matrices are sliced from a whole tile or concatenated to one.

All warps work on each dot, which suits no tiny matrix. If the right side is the same for the whole batch, short left
sides are stacked instead, as the rows of one dot, and likewise small right sides as its columns.
Many tiny dots become one multiplication and one sum. So does a single dot with a tiny side, such as points times a
rotation, which would otherwise pass its long side through shared memory.

Ensures: every `tile.dot` has two axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.access import picked_axes
from phobos.analysis.job import Job
from phobos.diagnostics import DoesNotFit
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    after_definition,
    closure,
    find,
    flows,
    in_loop,
    operands_if,
    rebranch,
    recarry,
    replace,
    terminator,
)
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.types import Shape, dtype_of, is_tile, shape_of, value_type
from phobos.ir.walking import blocks_of
from phobos.layout.registers import COL, ROW
from phobos.limits import MAX_BATCH
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.legalize_dots import round_to_tf32

WARPGROUP_ROWS = 64  # a shorter left side leaves tensor cores idle
TINY_DOT = 8 * 8 * 8  # multiplications: a quarter of the smallest MMA's
TINY_SIDE = 32  # elements
FEW = 8  # matrices
MMA_ELEMENTS = 16 * 16  # of the result, in the smallest tile that a warp takes

Index = tuple[int, ...]  # a position in a batch


def split_batches(job: Job) -> None:
    slender = [dot for dot in find(job.kernel.func, ops.DotOp) if _has_tiny_side(job, dot)]
    for dot in slender:
        job.remark(dot, "dot", "one side is tiny, so each thread multiplies it with its own part of the other")
        _multiply_and_sum(dot)
    if not slender and not _batched_dots(job):
        return
    for dot in _batched_dots(job):
        (rows, depth), count = shape_of(dot.a)[ROW:], len(_indices(dot.result))
        if not _is_batch(dot.b) and (rows < WARPGROUP_ROWS or count > FEW) and _indices(dot.a) == _indices(dot.result):
            job.remark(dot, "dot", f"the batch's {count} left sides are the rows of one dot")
            _stack_rows(dot)
        elif count > FEW and rows * depth * shape_of(dot.b)[COL] <= TINY_DOT:
            job.remark(
                dot, "dot", f"the batch's {count} matrices are tiny, so the FMA units multiply them side by side"
            )
            _multiply_and_sum(dot)
        elif not _is_batch(dot.a) and _is_small(job, dot) and _indices(dot.b) == _indices(dot.result):
            job.remark(dot, "dot", f"the batch's {count} right sides are the columns of one dot")
            _stack_columns(dot)
        elif count > MAX_BATCH:
            message = f"this dot has a batch of {count} matrices, and the limit is {MAX_BATCH}"
            raise DoesNotFit(span_of(dot) or job.kernel.span, message, "give each CTA fewer, or take them in a loop")
    _Splitting(job).run(job.kernel.body)
    canonicalize(job)


def _is_batch(value: SSAValue) -> bool:
    return len(shape_of(value)) > 2


def _batched_dots(job: Job) -> list[ops.DotOp]:
    return [dot for dot in find(job.kernel.func, ops.DotOp) if _is_batch(dot.result)]


def _indices(value: SSAValue) -> list[Index]:
    return list(np.ndindex(*shape_of(value)[:ROW]))


def _has_tiny_side(job: Job, dot: ops.DotOp) -> bool:
    """Whether it is for the FMA units, each thread can hold one operand whole, and the other has lines for all."""
    if dot.wants_tensor_cores or _is_batch(dot.result) or in_loop(dot):
        return False
    short, long = sorted(shape_of(dot.result))
    return short * shape_of(dot.a)[COL] <= TINY_SIDE and long >= job.kernel.threads


def _stack_rows(dot: ops.DotOp) -> None:
    builder = Builder.before(dot)
    a, acc = (
        builder.reshape(tile, [math.prod(shape_of(tile)[:COL]), shape_of(tile)[COL]]) for tile in (dot.a, dot.acc)
    )
    stacked = builder.make(ops.DotOp, [a, dot.b, acc], [acc.type], **dot.attributes).result
    replace(dot, builder.reshape(stacked, shape_of(dot.result)))


def _is_small(job: Job, dot: ops.DotOp) -> bool:
    """Whether one of its matrices is less than an MMA's for each warp."""
    return math.prod(shape_of(dot.result)[ROW:]) < MMA_ELEMENTS * job.warps


def _stack_columns(dot: ops.DotOp) -> None:
    """[B, K, N] becomes [K, B * N]."""
    builder, count, (rows, cols) = Builder.before(dot), len(_indices(dot.result)), shape_of(dot.result)[ROW:]

    def side_by_side(tile: SSAValue) -> SSAValue:
        height = shape_of(tile)[ROW]
        if (fill := next(iter(operands_if(tile, "copy")), None)) and not is_tile(fill):
            return builder.broadcast(fill, [height, count * cols])
        batch = builder.reshape(tile, [count, height, cols])
        return builder.reshape(builder.permute(batch, [ROW, ROW - 1, COL]), [height, count * cols])

    acc = side_by_side(dot.acc)
    stacked = builder.make(ops.DotOp, [dot.a, side_by_side(dot.b), acc], [acc.type], **dot.attributes).result
    batch = builder.permute(builder.reshape(stacked, [rows, count, cols]), [ROW, ROW - 1, COL])
    replace(dot, builder.reshape(batch, shape_of(dot.result)))


def _multiply_and_sum(dot: ops.DotOp) -> None:
    """[.., M, K, 1] times [.., 1, K, N], summed along K."""
    builder, dtype = Builder.before(dot), dtype_of(dot.result)
    a, b = (round_to_tf32(builder, tile) if dot.tf32 else builder.convert(tile, dtype) for tile in (dot.a, dot.b))
    a, b = builder.reshape(a, [*shape_of(a), 1]), builder.reshape(b, [*shape_of(b)[:ROW], 1, *shape_of(b)[ROW:]])
    sums = builder.reshape(builder.reduce("sum", builder.elementwise("mul", a, b), ROW), shape_of(dot.result))
    replace(dot, builder.elementwise("sub" if dot.negate else "add", dot.acc, sums))


def _keeps_matrices_apart(op: Operation) -> bool:
    """Whether each matrix that it gives or stores comes from one matrix of each operand."""
    if isinstance(op, ops.LoadOp | ops.StoreOp):
        return picked_axes(op.memory).isdisjoint(op.axes[:ROW])
    if isinstance(op, ops.ReduceOp | FlipOp):
        return op.axis.value.data >= ROW
    if isinstance(op, ops.TransposeOp):
        return op.order[:ROW] == tuple(range(-len(op.order), ROW))
    if isinstance(op, ops.ReshapeOp):
        return (
            shape_of(op.source)[ROW:] == shape_of(op.result)[ROW:]
            or shape_of(op.source)[:ROW] == shape_of(op.result)[:ROW]
        )
    return isinstance(op, ops.DotOp | ops.ElementwiseOp | ops.IotaOp)


class _Splitting:
    """Each tile that is cut is replaced by the concatenation of its matrices, which later ops see through."""

    def __init__(self, job: Job) -> None:
        tied: dict[SSAValue, list[SSAValue]] = {}
        for op in job.kernel.func.walk():
            groups = [[*op.operands, *op.results]] if _keeps_matrices_apart(op) else []
            if isinstance(op, scf.ForOp | scf.IfOp):
                groups = [[value, *(user.operands[at] for user, at in feeds)] for value, feeds in flows(op)]
            for group in groups:
                batches = list(filter(_is_batch, group))
                for value in batches:
                    tied.setdefault(value, []).extend(batches)
        self.cut = set(closure([dot.result for dot in _batched_dots(job)], lambda value: tied.get(value, [])))
        self.matrices: dict[SSAValue, dict[Index, SSAValue]] = {}

    def run(self, block: Block) -> None:
        for op in list(block.ops):
            if isinstance(op, scf.ForOp):
                self._loop(op)
            elif isinstance(op, scf.IfOp):
                self._branch(op)
            elif _keeps_matrices_apart(op) and not self.cut.isdisjoint([*op.operands, *op.results]):
                self._each_matrix(op)
            else:
                for inner in blocks_of(op):
                    self.run(inner)

    def _matrix(self, value: SSAValue, index: Index) -> SSAValue:
        """The matrix that broadcasts to this position of a batch."""
        if not _is_batch(value):
            return value
        batch = shape_of(value)[:ROW]
        if value not in self.matrices:
            builder, lengths = after_definition(value), (1,) * len(batch) + shape_of(value)[ROW:]
            self.matrices[value] = {at: builder.extract_slice(value, (*at, 0, 0), lengths) for at in _indices(value)}
        return self.matrices[value][
            tuple(min(at, size - 1) for at, size in zip(index[-len(batch) :], batch, strict=True))
        ]

    def _all_of(self, value: SSAValue) -> list[SSAValue]:
        return [self._matrix(value, index) for index in _indices(value)]

    def _replace(self, builder: Builder, value: SSAValue, matrices: Sequence[SSAValue]) -> None:
        whole = builder.reshape(builder.concat(matrices, ROW - 1), shape_of(value))
        self.matrices[whole] = dict(zip(_indices(value), matrices, strict=True))
        self.cut.add(whole)
        value.replace_all_uses_with(whole)

    def _each_matrix(self, op: Operation) -> None:
        builder, tile = Builder.before(op), op.tile if isinstance(op, ops.SliceOp) else op.results[0]
        if isinstance(op, ops.ReshapeOp):
            made = [builder.reshape(matrix, shape_of(tile)[ROW:]) for matrix in self._all_of(op.source)]
        else:
            made = [self._one_matrix(builder, op, shape_of(tile)[ROW:], index) for index in _indices(tile)]
        if op.results:
            self._replace(builder, op.results[0], made)
        op.detach()
        op.erase()

    def _one_matrix(self, builder: Builder, op: Operation, shape: Shape, index: Index) -> SSAValue:
        """For a store, what it stores."""
        if isinstance(op, ops.LoadOp | ops.StoreOp):
            offsets = builder.shifted(op.offsets, dict(zip(op.axes, index, strict=False)))
            if isinstance(op, ops.LoadOp):
                return builder.load(op.memory, offsets, op.lengths, op.axes[ROW:])
            store = builder.store(op.memory, offsets, self._matrix(op.value, index), op.axes[ROW:])
            store.attributes = op.attributes | store.attributes
            return store.value
        if isinstance(op, ops.IotaOp) and op.axis.value.data < ROW:
            return builder.fill(index[op.axis.value.data - ROW], dtype_of(op.result), shape)
        operands = [self._matrix(operand, index) for operand in op.operands]
        if isinstance(op, ops.TransposeOp):
            return builder.permute(operands[0], op.order[ROW:])
        kind = value_type(dtype_of(op.results[0]), shape)
        return builder.make(type(op), operands, [kind], **op.attributes).results[0]

    def _loop(self, loop: scf.ForOp) -> None:
        """The matrices are carried beside the whole tiles, which nothing needs any more."""
        count = len(loop.results)
        cut = [position for position, result in enumerate(loop.results) if result in self.cut]
        firsts = [self._all_of(loop.iter_args[position]) for position in cut]
        if cut:
            loop = recarry(loop, range(count), [(first, first) for matrices in firsts for first in matrices])
        body, added = loop.body.block, []
        ops_before = list(body.ops)
        for position, matrices in zip(cut, firsts, strict=True):
            added.append(slice(count, count + len(matrices)))
            count += len(matrices)
            self._replace(Builder.before(ops_before[0]), body.args[1 + position], body.args[1:][added[-1]])
            self._replace(Builder.after(loop), loop.results[position], loop.results[added[-1]])
        self.run(body)
        passed = list(terminator(body).operands)
        for position, place in zip(cut, added, strict=True):
            passed[place] = self._all_of(passed[position])
        terminator(body).operands = passed

    def _branch(self, branch: scf.IfOp) -> None:
        cut = [position for position, result in enumerate(branch.results) if result in self.cut]
        for side in blocks_of(branch):
            self.run(side)
        for position in cut:
            count = len(branch.results)
            sides = [self._all_of(terminator(side).operands[position]) for side in blocks_of(branch)]
            for pair in zip(*sides, strict=True):
                branch = rebranch(branch, range(len(branch.results)), pair)
            self._replace(Builder.after(branch), branch.results[position], branch.results[count:])
