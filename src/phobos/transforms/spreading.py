"""Spreads a tile that is too large for one CTA over a cluster, whose CTAs each hold a part in their registers.

    x = load X[row, 0 :+ 65536]             x = load X[row, 8192 * rank :+ 8192]
    top = rowmax(x)                         top = max(all_gather(rowmax(x)))
    store Y[row, 0 :+ 65536], x - top       store Y[row, 8192 * rank :+ 8192], x - top

Strip-mining would read the row from memory again for each reduction and each store. Here it is read once. Where one
read is all that strip-mining needs, or where it can take whole rows at a time, the tile is left to it.

Only the order of a reduction's steps changes, and a fold keeps that too. Where the parts do not divide the axis, the
last is padded: its accesses are masked, and a reduction sees neutral elements.

Ensures: `job.spread` CTAs run each of the author's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.partitions import Exchange, Partition, partition
from phobos.analysis.resources import registers
from phobos.contract import PORTABLE_CLUSTER_CTAS
from phobos.dtypes import I32, I64
from phobos.intmath import cdiv, ceil_power_of_two, round_up
from phobos.ir.builder import Builder
from phobos.ir.editing import find, replace
from phobos.ir.tile import ops
from phobos.ir.tile.folds import FoldOp
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, elements_of, is_tile, memory_of, shape_of, value_type
from phobos.layout.registers import COL
from phobos.target import KB
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cluster_steps import MOST_CELLS, all_gather, enter_cluster, leave_to_first, merge_gathers
from phobos.transforms.strip_mining import LINE_BYTES

CROWDING_BYTES = 64 * KB  # a CTA that holds a larger load has its SM to itself, which then idles while it reduces
PART_ELEMENTS = 8192  # so that four CTAs fit an SM
LEAST_THREAD_ELEMENTS = 16
MOST_CTAS = 16
VECTOR_ELEMENTS = 16  # a long part starts at a multiple, so that vectors stay aligned


def spread_over_cluster(job: Job) -> None:
    if not job.target.clusters or not job.schedule.spread_over_cluster or job.kernel.co_resident:
        return
    values = dict.fromkeys(value for op in job.kernel.func.walk() for value in op.operands)
    large = [value for value in values if is_tile(value) and _is_large(job, value)]
    if not large:
        return
    tile = max(large, key=elements_of)
    shape, most = shape_of(tile), _count_ctas(job, elements_of(tile))
    found = {axis: partition(job, (tile, axis), large) for axis in range(-len(shape), 0) if shape[axis] > 1}
    cuts = {axis: cut for axis, cut in found.items() if isinstance(cut, Partition)}
    for axis, cut in cuts.items():
        narrowest = LINE_BYTES // dtype_of(tile).bytes if axis == COL else 1  # of a strip that suits memory
        if not cut.exchanges and elements_of(tile) // shape[axis] * narrowest <= _most_elements(job):
            return
    counts = [1 << bit for bit in range(1, most.bit_length())]
    usable = [(cut, ctas) for cut in cuts.values() if _passes(cut) > 1 for ctas in counts if _can_cut(cut, ctas)]
    place = tile.owner if isinstance(tile.owner, Operation) else None
    if usable:
        cut, ctas = min(usable, key=lambda pair: (-pair[1], _exchanged(pair[0])))
        _Cutter(job, cut, ctas).cut()
        job.remark(place, "cluster", f"a {list(shape)} tile is spread over a cluster of {ctas} CTAs")
        canonicalize(job)
        merge_gathers(job)
    elif isinstance(obstacle := found[max(found, key=shape.__getitem__)], Obstacle) and _is_reduced(large):
        message = f"a {list(shape)} tile is not spread over a cluster: {obstacle}"
        job.remark(place, "cluster", message, "declined", obstacle.cure)


def _most_elements(job: Job) -> int:
    return registers(job).for_one_tile * job.kernel.threads


def _is_large(job: Job, tile: SSAValue) -> bool:
    crowds = isinstance(tile.owner, ops.LoadOp) and elements_of(tile) * dtype_of(tile).bytes > CROWDING_BYTES
    return crowds or elements_of(tile) > _most_elements(job)


def _is_reduced(tiles: Sequence[SSAValue]) -> bool:
    return any(isinstance(use.operation, Exchange) for tile in tiles for use in tile.uses)


def _count_ctas(job: Job, elements: int) -> int:
    part = min(max(PART_ELEMENTS, LEAST_THREAD_ELEMENTS * job.kernel.threads), _most_elements(job))
    wanted = ceil_power_of_two(cdiv(elements, part))
    return max(2, min(wanted, PORTABLE_CLUSTER_CTAS if job.options.ahead_of_time else MOST_CTAS))


def _passes(cut: Partition) -> int:
    """How often strip-mining would walk the tile, if the CTAs have anything to exchange."""
    stores = {use.operation for tile in cut.axes for use in tile.uses if isinstance(use.operation, ops.StoreOp)}
    return len(cut.exchanges) + len(stores) if cut.exchanges else 0


def _exchanged(cut: Partition) -> int:
    return max(elements_of(op.results[0]) * len(op.results) for op in cut.exchanges)


def _can_cut(cut: Partition, ctas: int) -> bool:
    divides = all(length % ctas == 0 for length in cut.lengths)
    return (divides or cut.may_pad) and min(cut.lengths) >= 2 * ctas and _exchanged(cut) * ctas <= MOST_CELLS


class _Cutter:
    def __init__(self, job: Job, cut: Partition, ctas: int) -> None:
        self.job, self.partition, self.ctas = job, cut, ctas
        self.bounds = Bounds(job.kernel, job.options)
        self.rank = enter_cluster(job, ctas)

    def part_of(self, length: int) -> int:
        part = cdiv(length, self.ctas)
        is_long = part >= VECTOR_ELEMENTS**2 and self.partition.may_pad
        return round_up(part, math.gcd(length, VECTOR_ELEMENTS)) if is_long else part

    def start(self, builder: Builder, length: int) -> SSAValue:
        return builder.elementwise("mul", self.rank, builder.constant(self.part_of(length), I32))

    def is_padded(self, length: int) -> bool:
        return self.part_of(length) * self.ctas > length

    def cut(self) -> None:
        axes, func = self.partition.axes, self.job.kernel.func
        for op in list(func.walk()):
            if isinstance(op, ops.SliceOp) and op.tile in axes:
                self._move_slice(op, op.axes[axes[op.tile]])
            elif isinstance(op, ops.StoreOp | ops.SetOp) and memory_of(op.memory).space == "global":
                leave_to_first(op, self.rank)
        lengths = {op: shape_of(op.operands[0])[op.axis.value.data] for op in self.partition.exchanges}
        iotas = [op for op in find(func, ops.IotaOp) if axes.get(op.result) == op.axis.value.data]
        counts = {op: shape_of(op.result)[op.axis.value.data] for op in iotas}
        for tile, axis in axes.items():
            shape = list(shape_of(tile))
            shape[axis] = self.part_of(shape[axis])
            Rewriter.replace_value_with_new_type(tile, value_type(dtype_of(tile), shape))
        for iota, count in counts.items():
            builder = Builder.before(iota)
            replace(iota, builder.elementwise("add", builder.insert(iota.clone()).result, self.start(builder, count)))
        for op, length in lengths.items():
            self._exchange(op, length)

    def _move_slice(self, op: ops.SliceOp, walked: int) -> None:
        builder, offset, length = Builder.before(op), op.offsets[walked], op.lengths[walked]
        beyond = self.bounds.form(offset) + length - Affine.of(memory_of(op.memory).shape[walked])
        if self.is_padded(length) and not self.bounds.never_negative(beyond):  # else the tensor's own edge masks it
            lows = [builder.constant(0, I64)] * len(op.offsets)
            highs = [builder.constant(Interval.of(I64).high // 2 + 1, I64)] * len(op.offsets)
            highs[walked] = builder.elementwise("add", builder.convert(offset, I64), builder.constant(length, I64))
            op.operands[0] = builder.window(op.memory, lows, highs)
        start = builder.convert(self.start(builder, length), dtype_of(offset))
        op.operands[1 + walked] = builder.elementwise("add", offset, start)

    def _exchange(self, op: Exchange, length: int) -> None:
        """Makes the op reduce this CTA's part, and joins the results of all, in the order of their ranks."""
        axis, uses = op.axis.value.data, [list(result.uses) for result in op.results]
        if isinstance(op, ops.ReduceOp) and self.is_padded(length):
            builder, dtype = Builder.before(op), dtype_of(op.source)
            room = builder.elementwise("sub", builder.constant(length, I32), self.start(builder, length))
            is_real = builder.elementwise("lt", builder.iota(axis, self.part_of(length)), room)
            neutral = builder.constant(ops.neutral_of(op.kind.data, dtype), dtype)
            op.operands[0] = builder.elementwise("select", is_real, op.source, neutral)
        builder, own = Builder.after(op), list[SSAValue](op.results)
        if isinstance(op, ops.ReduceOp) and op.kind.data == "argmax":
            position = builder.elementwise("add", op.result, self.start(builder, length))
            own = [position, builder.reduce("max", op.source, axis)]
        whole = reduce(lambda left, right: _joined(builder, op, left, right), all_gather(builder, own, self.ctas))
        for tile, own_uses in zip(whole, uses, strict=False):
            for use in own_uses:
                use.operation.operands[use.index] = tile


def _joined(builder: Builder, op: Exchange, left: Sequence[SSAValue], right: Sequence[SSAValue]) -> list[SSAValue]:
    if isinstance(op, FoldOp):
        return list(op.combiner.data.apply(builder, left, right, op.captures))
    if op.kind.data != "argmax":
        return [builder.elementwise(ops.FOLDED_BY[op.kind.data], left[0], right[0])]
    top = builder.elementwise("max", left[1], right[1])  # the first of equals wins, and a NaN loses to any number
    has_risen = builder.elementwise("and", builder.elementwise("ne", top, left[1]), builder.elementwise("eq", top, top))
    return [builder.elementwise("select", has_risen, right[0], left[0]), top]
