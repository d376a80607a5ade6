"""Makes a selection of a sort of which only the first elements are read, as in `sort(x)[:, 0 :+ 8]`.

The checker slices a tile by storing it in a buffer and loading from that. So a sorted tile is needed only as far as the
loads from its buffer reach, and positions as far as what is taken at them is needed.

Needs: no buffer has been promoted yet.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import I32
from phobos.ir.builder import Builder, constant_of, slice_axes
from phobos.ir.editing import find, users
from phobos.ir.tile import ops
from phobos.ir.tile.sorting import SortOp, TakeOp, sort, take
from phobos.ir.types import dtype_of, memory_of, padded_shape, shape_of
from phobos.transforms.cleanup import remove_dead


def shorten_sorts(job: Job) -> None:
    for op in reversed(find(job.kernel.func, SortOp)):
        axis = op.axis.value.data
        kept = max(_reach(result, axis) for result in op.results)
        if 0 < kept < op.kept and -axis <= len(shape_of(op.keys)):
            job.remark(op, "sort", f"only the first {kept} of each line are read, so only those are sorted")
            shorter = sort(Builder.before(op), op.source, axis, op.order.data, kept)
            for old, new in zip(op.results, shorter.results, strict=True):
                _hand_over(old, new, axis, kept)
            remove_dead(job)


def _reach(tile: SSAValue, axis: int) -> int:
    """How many of the tile's first positions on the axis are ever read."""

    def by(user: Operation) -> int:
        if isinstance(user, TakeOp) and user.source is not tile and user.axis.value.data == axis:
            return _reach(user.result, axis)
        starts = [(constant_of(load.offsets[axis]), load.lengths[axis]) for load in _loads_after(user, axis)]
        ends = [size if start is None or start < 0 else int(start) + length for start, length in starts]
        return min(size, max(ends, default=size))

    size = shape_of(tile)[axis]
    return max(map(by, users(tile)), default=0)


def _loads_after(store: Operation, axis: int) -> list[ops.LoadOp]:
    """If the op fills a buffer that is otherwise only loaded from, those loads."""
    if not isinstance(store, ops.StoreOp) or not isinstance(store.memory.owner, ops.AllocOp) or store.atomic:
        return []
    others = [user for user in users(store.memory) if user is not store]
    loads = [user for user in others if isinstance(user, ops.LoadOp)]
    fills_it = store.lengths == memory_of(store.memory).shape and store.axes == slice_axes(store.lengths)
    return loads if fills_it and loads == others and -axis <= len(store.lengths) else []


def _hand_over(old: SSAValue, new: SSAValue, axis: int, kept: int) -> None:
    """Has the users of a tile read its first `kept` positions, which `new` holds."""
    for user in list(users(old)):
        builder = Builder.before(user)
        if isinstance(user, TakeOp):
            _hand_over(user.result, take(builder, user.source, new, axis, user.in_range is not None), axis, kept)
            continue
        assert isinstance(user, ops.StoreOp) and isinstance(user.memory.owner, ops.AllocOp)
        alloc, lengths = user.memory.owner, list(user.lengths)
        lengths[axis] = kept
        alloc.result.replace_all_uses_with(Builder.before(alloc).alloc(dtype_of(new), lengths))
        builder.store(user.memory, user.offsets, new)
        user.detach()
        user.erase()


def merged(builder: Builder, op: SortOp, earlier: Sequence[SSAValue], later: Sequence[SSAValue]) -> list[SSAValue]:
    """The op's keys and positions for two neighbouring pieces of its source, from those for each."""
    axis, shape = op.axis.value.data, list(padded_shape(later[0], -op.axis.value.data))
    shape[axis] += op.kept
    place, kept = builder.broadcast(builder.iota(axis, shape[axis]), shape), builder.constant(op.kept, I32)
    is_earlier, later_place = builder.elementwise("lt", place, kept), builder.elementwise("sub", place, kept)
    keys, positions = (
        builder.elementwise("select", is_earlier, take(builder, a, place, axis), take(builder, b, later_place, axis))
        for a, b in zip(earlier, later, strict=True)
    )
    best = sort(builder, keys, axis, op.order.data, op.kept)
    return [best.keys, take(builder, positions, best.positions, axis, in_range=True)]
