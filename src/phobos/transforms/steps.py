"""Turns slices with a step into dense slices, whose elements are then dealt out among the registers.

Every second element of a row cannot be loaded as a vector. But the whole row can, and its even and odd elements are
then two slices of one tile:

    a = X[s :+ 4 : 2]             row = reshape(X[s :+ 8], 4, 2)       a0 b0
    b = X[s + 1 :+ 4 : 2]         a = row[:, 0]                        a1 b1
                                  b = row[:, 1]                        ..

Layout inference gives each thread whole rows of that tile, so the slices are renamings. A position's *phase* is its
column there. Accesses that differ only in their phase make a *group*, and share one dense slice. A negative step is
the positive one and a flip. The columns of a tensor with short rows are phases too: `X[i :+ n, 0]` and `X[i :+ n, 1]`.

For a tensor this is done along the contiguous axis. A dense load may also read phases that nothing asks for, if the
kernel never writes them. A dense store needs every phase. For a buffer it is done on any axis, at constant places, so
that `promote_buffers` can keep it in registers.

It is exact at the edges too: a position is masked in the dense slice just when it is in the stepped one.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.analysis.access import class_of, picked_axes
from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.analysis.steps import Progression, interleave, picks_of, progressions
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import find, is_pure, replace, users
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of
from phobos.ir.walking import access_of, post_order, root_of
from phobos.target import SECTOR_BYTES, VECTOR_BYTES
from phobos.transforms.canonicalize import canonicalize

MOST_FLIPPED_BYTES = 32 * 1024  # a flip may take as much shared memory


@frozen
class _Stepped:
    op: ops.LoadOp | ops.StoreOp
    axis: int  # of the memory
    positions: Progression

    @property
    def period(self) -> int:
        return abs(self.positions.step)

    @property
    def phase(self) -> int:
        return self.positions.lowest.constant % self.period

    @property
    def start(self) -> Affine:
        """Where the dense slice starts."""
        return self.positions.lowest - self.phase

    @property
    def axes(self) -> list[int]:
        """The `axes` of the dense slice. A single column's tile may have no axis for it yet."""
        if self.positions.count > 1:
            return list(self.op.axes)
        return [*(axis for axis in self.op.axes if axis >= 0 and self.op.lengths[axis] > 1), self.axis]

    @property
    def walker(self) -> int:
        return self.axes.index(self.axis) - len(self.axes)

    def shape(self, phases: int = 1) -> list[int]:
        """The shape of a tile with these axes and so many phases."""
        return [self.op.lengths[axis] * (phases if axis == self.axis else 1) if axis >= 0 else 1 for axis in self.axes]

    def split(self, phases: int) -> tuple[list[int], list[int]]:
        """The shape in which the phases have an axis of their own, and where this access's phase starts in that.

        The phases of a single column have one already. The dense slice so keeps its rows, which may share vectors.
        """
        shape, at = self.shape(), len(self.axes) + self.walker
        before, after = shape[: at + (self.positions.count > 1)], shape[at + 1 :]
        return [*before, phases, *after], [0] * len(before) + [self.phase] + [0] * len(after)


def widen_steps(job: Job) -> None:
    while _widen_some(job):
        canonicalize(job)


def _widen_some(job: Job) -> bool:
    """Widens at most one axis of each access. Returns whether anything has changed."""
    bounds, changed = Bounds(job.kernel, job.options), False
    for block in dict.fromkeys(op.parent for op in find(job.kernel.func, ops.SliceOp)):
        assert block
        for group in _groups(job, bounds, block):
            if memory_of(group[0].op.memory).space == "shared":
                _widen_in_buffer(group[0])
            elif not _is_worth_it(job, bounds, group):
                continue
            elif isinstance(group[0].op, ops.LoadOp):
                job.remark(
                    group[0].op, "load", "its elements lie apart, so they are cut from a dense slice in registers"
                )
                _load_densely(group)
            else:
                job.remark(group[-1].op, "store", "its elements lie apart, so they join a dense slice in registers")
                _store_densely(group)
            changed = True
    return changed


def _stepped(job: Job, bounds: Bounds, op: Operation) -> _Stepped | None:
    if not isinstance(op, ops.LoadOp | ops.StoreOp) or flags.ATOMIC.of(op):
        return None
    for axis, positions in progressions(bounds, op).items():
        found = _Stepped(op, axis, positions)
        if positions.step == 1 or positions.count == 1 or not all(map(is_arithmetic, tiles_behind(positions.ids))):
            continue
        if memory_of(op.memory).space == "shared":
            if _stays_in_buffer(found):
                return found
        elif axis == class_of(job, op.memory).unit_axis:
            is_last = math.prod(found.shape()[found.walker :]) == positions.count
            return found if is_last else None
    return _column(job, op)


def _column(job: Job, op: ops.LoadOp | ops.StoreOp) -> _Stepped | None:
    """One column of a tensor with short rows, such as the real parts of complex numbers, is a phase of one position."""
    axis, memory = len(op.offsets) - 1, picks_of(op.memory)[0]
    size, column = memory_of(memory).shape[axis], constant_of(op.offsets[axis])
    if not isinstance(size, int) or column is None or not 0 <= column < size or size == 1 or op.lengths[axis] > 1:
        return None
    is_plain = isinstance(memory, BlockArgument) and axis not in picked_axes(op.memory)
    if not is_plain or class_of(job, memory).unit_axis != axis or math.prod(op.lengths) < job.kernel.threads:
        return None
    return _Stepped(op, axis, Progression(op.offsets[axis], Affine(int(column)), size, 1))


def _stays_in_buffer(access: _Stepped) -> bool:
    """Whether the dense slice needs no mask, and no thread has stores of its own there that rewriting it could undo."""
    buffer, start = picks_of(access.op.memory)[0], access.start
    if not isinstance(buffer.owner, ops.AllocOp) or start.terms:
        return False
    room = int(memory_of(buffer).shape[access.axis]) - access.period * access.positions.count
    return 0 <= start.constant <= room and all(isinstance(op, ops.SliceOp | ops.PickOp) for op in users(buffer))


def _groups(job: Job, bounds: Bounds, block: Block) -> list[list[_Stepped]]:
    """The block's stepped accesses, in groups that can happen at once: no op between two members could tell."""
    groups: list[list[_Stepped]] = []
    open_groups: dict[Hashable, list[_Stepped]] = {}
    for op in block.ops:
        if is_pure(op):
            continue
        access = _stepped(job, bounds, op)
        key = _key(bounds, access) if access else None
        open_groups = {
            own: group for own, group in open_groups.items() if own == key or _commute(job, bounds, group, op)
        }
        if access:
            if key not in open_groups:
                groups.append(open_groups.setdefault(key, []))
            open_groups[key].append(access)
    return groups


def _key(bounds: Bounds, access: _Stepped) -> Hashable:
    op, (memory, picks) = access.op, picks_of(access.op.memory)
    if memory_of(memory).space == "shared":
        return op
    starts = [access.start if axis == access.axis else bounds.modular(at) for axis, at in enumerate(op.offsets)]
    places = tuple((start.constant, frozenset(start.terms.items())) for start in starts)
    others = frozenset((axis, pick.ids, pick.leader) for axis, pick in picks.items() if axis != access.axis)
    return type(op), memory, others, places, op.axes, op.lengths, access.period


def _commute(job: Job, bounds: Bounds, group: Sequence[_Stepped], other: Operation) -> bool:
    member = group[0].op
    if isinstance(member, ops.LoadOp):
        return job.effects.read_only(member.memory) or not job.effects.written_in(other, member.memory)
    access = access_of(other) if isinstance(other, ops.SliceOp | ops.GetOp) else None
    if access is None:
        return isinstance(other, ops.AllocOp | ops.WithinOp)
    if isinstance(other, ops.SliceOp) and interleave(bounds, member, other, apart_from=group[0].axis):
        return True
    return not job.effects.may_alias(access.root, root_of(member.memory))


def _is_worth_it(job: Job, bounds: Bounds, group: Sequence[_Stepped]) -> bool:
    first, phases = group[0], {access.phase for access in group}
    period_bytes, root = first.period * dtype_of(first.op.tile).bytes, root_of(first.op.memory)
    if isinstance(first.op, ops.StoreOp) and job.effects.overlap(root, root):
        return False
    elements = math.prod(first.op.lengths)
    if elements > registers(job).for_one_tile * job.kernel.threads:  # its pieces are widened once it is strip-mined
        return False
    if elements * dtype_of(first.op.tile).bytes > MOST_FLIPPED_BYTES and any(one.positions.step < 0 for one in group):
        return False
    if len(phases) == first.period:
        return period_bytes <= SECTOR_BYTES
    if isinstance(first.op, ops.StoreOp) or not job.effects.read_only(root) or VECTOR_BYTES % period_bytes:
        return False
    return len(phases) > 1 or (first.positions.count > 1 and bounds.divisor(first.start) % first.period == 0)


def _load_densely(group: Sequence[_Stepped]) -> SSAValue:
    """Gives the dense tile, with the phases on an axis of their own."""
    first, builder = group[0], Builder.before(group[0].op)
    memory, offsets = _dense_slice(builder, first)
    lengths = [length * (first.period if axis == first.axis else 1) for axis, length in enumerate(first.op.lengths)]
    dense = builder.reshape(builder.load(memory, offsets, lengths, first.axes), first.split(first.period)[0])
    for access in group:
        if isinstance(access.op, ops.LoadOp):
            builder = Builder.before(access.op)
            shape, starts = access.split(1)
            part = builder.reshape(builder.extract_slice(dense, starts, shape), shape_of(access.op.tile))
            replace(access.op, _in_order(builder, access, part))
    return dense


def _store_densely(group: Sequence[_Stepped], dense: SSAValue | None = None) -> None:
    """`dense` has the phases that the group lacks."""
    last, builder = group[-1], Builder.before(group[-1].op)
    dense = dense or builder.fill(0, dtype_of(last.op.tile), last.split(last.period)[0])
    for access in group:
        shape, starts = access.split(1)
        dense = builder.insert_slice(dense, starts, builder.reshape(_in_order(builder, access, access.op.tile), shape))
    builder.store(*_dense_slice(builder, last), builder.reshape(dense, last.shape(last.period)), last.axes)
    for access in group:
        replace(access.op)


def _widen_in_buffer(access: _Stepped) -> None:
    dense = _load_densely([access])
    if isinstance(access.op, ops.StoreOp):
        _store_densely([access], dense)


def _in_order(builder: Builder, access: _Stepped, tile: SSAValue) -> SSAValue:
    return builder.flip(tile, access.walker) if access.positions.step < 0 else tile


def _dense_slice(builder: Builder, access: _Stepped) -> tuple[SSAValue, list[SSAValue]]:
    """The memory and the offsets of the dense slice."""
    (memory, picks), offsets = picks_of(access.op.memory), list(access.op.offsets)
    for axis, pick in picks.items():
        if axis != access.axis:
            memory = builder.pick(memory, axis, pick.ids, pick.leader.value.data)
    offsets[access.axis] = builder.convert(first_of(builder, access.positions.ids), dtype_of(offsets[access.axis]))
    return memory, builder.shifted(offsets, {access.axis: (access.start - access.positions.first).constant})


def tiles_behind(ids: SSAValue) -> list[SSAValue]:
    def sources(value: SSAValue) -> list[SSAValue]:
        return [arg for arg in value.owner.args if is_tile(arg)] if isinstance(value.owner, ops.ElementwiseOp) else []

    return post_order([ids], sources) if is_tile(ids) else []


def is_arithmetic(tile: SSAValue) -> bool:
    return isinstance(tile.owner, ops.ElementwiseOp | ops.IotaOp)


def first_of(builder: Builder, ids: SSAValue) -> SSAValue:
    """Element 0, as a scalar."""
    firsts: dict[SSAValue, SSAValue] = {}
    for tile in tiles_behind(ids):
        if isinstance(op := tile.owner, ops.ElementwiseOp):
            args = [firsts.get(arg, arg) for arg in op.args]
            firsts[tile] = builder.elementwise(op.fn.data, *args, dtype=dtype_of(tile))
        else:
            firsts[tile] = builder.constant(0, dtype_of(tile))
    return firsts.get(ids, ids)
