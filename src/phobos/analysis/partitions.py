"""Finds how a kernel's tiles can be cut along one axis, so that each CTA of a cluster works on a part of its own.

A cut spreads from one tile to all that it meets position by position. It ends at a reduction along that axis, whose
parts the CTAs must exchange. Every CTA computes the tiles that are not cut in full, and gets the same bits.

Nothing orders the CTAs' accesses to tensors. So each element that the kernel writes must belong to one CTA alone.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.func import ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.frozen import frozen
from phobos.ir.editing import Loop, closure, definer_of, flows, in_loop, is_pure, users
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.folds import CombiningOp, FoldOp
from phobos.ir.tile.quantized import DequantOp, ScaledDotOp
from phobos.ir.types import is_tile, memory_of, shape_of
from phobos.ir.walking import Access, Structured, accesses_in

Part = tuple[SSAValue, int]  # a tile, and the axis along which it is cut
Exchange = ops.ReduceOp | FoldOp

_CONTROL = Structured | scf.YieldOp | scf.ConditionOp | ReturnOp
_REPEATABLE = ops.LoadOp | ops.GetOp | ops.GatherOp | ops.AllocOp | ops.WithinOp | threads.AssertOp | threads.BarrierOp


@frozen
class Partition:
    axes: dict[SSAValue, int]  # of each tile that is cut
    exchanges: list[Exchange]

    @property
    def lengths(self) -> set[int]:
        """The lengths of the axes that are cut. They differ only across a reshape."""
        return {shape_of(tile)[axis] for tile, axis in self.axes.items()}

    @property
    def may_pad(self) -> bool:
        """Whether the last part may reach past the end. A fold has no neutral element, and a gather no mask."""
        has_fold = any(isinstance(op, FoldOp) for op in self.exchanges)
        has_gather = any(isinstance(tile.owner, ops.GatherOp) for tile in self.axes)
        return len(self.lengths) == 1 and not has_fold and not has_gather


def partition(job: Job, seed: Part, others: Sequence[SSAValue]) -> Partition | Obstacle:
    """Cuts the seed, and those of the `others` that it does not reach, along an axis of the same length."""
    carried: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
    for op in job.kernel.func.walk():
        for value, feeds in flows(op):
            for user, index in feeds:
                carried[value].append(user.operands[index])
                carried[user.operands[index]].append(value)

    axes: dict[SSAValue, int] = {}
    length = shape_of(seed[0])[seed[1]]
    alike = [(tile, axis) for tile in others for axis in _axes(tile) if shape_of(tile)[axis] == length]
    for start in [seed, *alike]:
        pending = [] if start[0] in axes else [start]
        while pending:
            tile, axis = pending.pop()
            if tile in axes:
                if axes[tile] != axis:
                    return Obstacle("it meets its own transpose", "load the transposed tile by itself")
                continue
            axes[tile] = axis
            pending += [(other, axis) for other in carried[tile]]
            for op in definer_of(tile), *users(tile):
                if (tied := _tied(op, tile, axis)) is None:
                    cure = "use only elementwise ops, reductions and plain slices of tensors on it"
                    return Obstacle(f"a `{op.name.removeprefix('tile.')}` needs all of it", cure)
                pending += tied
    if not all(tile in axes for tile in others):
        return Obstacle("another large tile has no axis of that length", "give that tile a kernel of its own")
    reductions = [op for op in job.kernel.func.walk() if isinstance(op, Exchange)]
    exchanges = [op for op in reductions if axes.get(op.operands[0]) == op.axis.value.data]
    return _why_not_repeatable(job) or _why_unordered(job, axes) or Partition(axes, exchanges)


def _axes(tile: SSAValue) -> range:
    return range(-1, -len(shape_of(tile)) - 1, -1)


def _tied(op: Operation, tile: SSAValue, axis: int) -> list[Part] | None:
    """The op's tiles that are cut with this one, or None if it cannot work on parts."""
    if isinstance(op, _CONTROL):
        return []
    if isinstance(op, ops.LoadOp | ops.StoreOp):
        memory = op.memory
        while isinstance(memory.owner, ops.WindowOp):
            memory = memory.owner.memory
        return [] if isinstance(memory, BlockArgument) else None
    if isinstance(op, ops.TransposeOp):
        if tile is op.result:
            return [(op.source, op.order[axis])]
        return [(op.result, op.order.index(axis) - len(op.order))]
    if isinstance(op, ops.ReshapeOp):  # the parts are the same runs of elements if as many come before each axis
        other, outer = op.source if tile is op.result else op.result, math.prod(shape_of(tile)[:axis])
        same = [at for at in _axes(other) if shape_of(other)[at] > 1 and math.prod(shape_of(other)[:at]) == outer]
        return [(other, same[0])] if same else None
    is_across = isinstance(op, CombiningOp) and op.axis.value.data != axis
    if is_across or isinstance(op, ops.ElementwiseOp | ops.IotaOp | ops.GatherOp | Exchange):
        tiles = [value for value in (*op.operands, *op.results) if is_tile(value)]
        return [(other, axis) for other in tiles if axis in _axes(other) and shape_of(other)[axis] > 1]
    return None


def _why_not_repeatable(job: Job) -> Obstacle | None:
    """Every CTA runs every op, except that only the first makes the stores that are not cut."""
    for op in job.kernel.body.walk():
        if isinstance(op, ops.DotOp | ScaledDotOp | DequantOp):
            return Obstacle("the kernel has a dot", "give the dot a kernel of its own")
        is_store = isinstance(op, ops.StoreOp | ops.SetOp) and not flags.PER_THREAD.of(op)
        if not (is_store or is_pure(op) or isinstance(op, _CONTROL | _REPEATABLE)):
            name = op.name.removeprefix("tile.")
            return Obstacle(f"each CTA would repeat a `{name}`", "move that to another kernel")
    return None


def _why_unordered(job: Job, axes: dict[SSAValue, int]) -> Obstacle | None:
    bounds, effects = Bounds(job.kernel, job.options), job.effects

    def owners(access: Access) -> object:
        """Equal for two accesses to a tensor only if they give each element to the same CTA."""
        op = access.op
        if not isinstance(op, ops.SliceOp) or op.tile not in axes:
            return "the first" if access.writes else "all"
        walked = op.axes[axes[op.tile]]
        definers = map(definer_of, closure([op.offsets[walked]]))
        may_move = any(isinstance(other, Loop) or (in_loop(other) and not is_pure(other)) for other in definers)
        return None if may_move else (walked, bounds.form(op.offsets[walked]), op.lengths[walked])

    accesses = [access for access in accesses_in(job.kernel.func) if memory_of(access.root).space == "global"]
    owned = [(access, owners(access)) for access in accesses]
    for write, writers in [pair for pair in owned if pair[0].writes]:
        for other, theirs in owned:
            differs = write.root is other.root and (writers is None or writers != theirs)
            if differs or effects.overlap(write.root, other.root):
                reason = f"one CTA might write a part of `{effects.name(write.root)}` that another uses"
                return Obstacle(reason, "write to a tensor that the kernel does not touch otherwise")
    return None
