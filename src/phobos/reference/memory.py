"""The ops that touch memory, with the checks of what the language leaves unmasked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from phobos.contract import Formula, Scratch, evaluate
from phobos.dtypes import DTYPES, F32, DType
from phobos.frozen import frozen
from phobos.ir.tile import ops
from phobos.ir.types import memory_of, shape_of
from phobos.reference.cta import Action, Cta, action
from phobos.reference.numbers import Array


@frozen
class Memory:
    array: Array
    name: str
    is_flat: bool = False  # seen as [1, n], whatever the array's strides are
    lows: tuple[int, ...] | None = None  # of a window
    highs: tuple[int, ...] | None = None
    picks: Mapping[int, Array] = field(default_factory=dict)  # the positions on each picked axis
    leaders: Mapping[int, int] = field(default_factory=dict)  # for each of those, the slice's axis that walks its ids

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, self.array.size) if self.is_flat else tuple(self.array.shape)

    def key(self, positions: Sequence[Array]) -> tuple[Array, ...]:
        """Subscripts for `array`."""
        if not self.is_flat:
            return tuple(positions)
        row, along = positions
        if isinstance(row, slice):
            along = np.arange(along.start, along.stop)[None][: row.stop - row.start]
        elif self.picks:
            along = along + row
        return np.unravel_index(along, self.array.shape)


def undefined(dtype: DType, shape: Sequence[int]) -> Array:
    """All bits set, which is NaN in every float type, so that a read before the first write shows."""
    return np.full(shape, np.nan if dtype.is_float else -1).astype(dtype.numpy)


def sizes_of(formulas: Sequence[Formula], grid: Sequence[int], tensors: Mapping[str, Array]) -> list[int]:
    def leaf(what: str, which: str | int, axis: int = 0) -> int:
        return grid[int(which)] if what == "grid" else int(tensors[str(which)].shape[axis])

    return [evaluate(formula, leaf) for formula in formulas]


def new_workspace(workspace: Scratch, grid: Sequence[int], tensors: Mapping[str, Array]) -> Array:
    shape, dtype = sizes_of(workspace["shape"], grid, tensors), DTYPES[workspace["dtype"]]
    return np.zeros(shape, dtype.numpy) if workspace.get("zeroed") else undefined(dtype, shape)


@action(ops.AllocOp)
def _alloc(op: ops.AllocOp) -> Action:
    kind = memory_of(op.result)
    return lambda cta: Memory(undefined(kind.dtype, [int(size) for size in kind.shape]), "the tile")


@action(ops.FlatOp)
def _flat(op: ops.FlatOp) -> Action:
    return lambda cta, memory: replace(memory, is_flat=True)


@action(ops.WindowOp)
def _window(op: ops.WindowOp) -> Action:
    def run(cta: Cta, memory: Memory, *edges: Array) -> Memory:
        rank = len(memory.shape)
        lows = map(max, map(int, edges[:rank]), memory.lows or [0] * rank)
        highs = map(min, map(int, edges[rank:]), memory.highs or memory.shape)
        return replace(memory, lows=tuple(lows), highs=tuple(highs))

    return run


@action(ops.PickOp)
def _pick(op: ops.PickOp) -> Action:
    axis, leader = op.axis.value.data, op.leader.value.data

    def run(cta: Cta, memory: Memory, ids: Array) -> Memory:
        return replace(memory, picks={**memory.picks, axis: ids.ravel()}, leaders={**memory.leaders, axis: leader})

    return run


def overlap(memory: Memory, offsets: Sequence[Array], lengths: Sequence[int]) -> tuple[Sequence[Array], Array]:
    """The part of a slice that is not masked, as subscripts of the memory and of the slice."""
    outer, inner = [], []
    lows, highs = memory.lows or [0] * len(lengths), memory.highs or memory.shape
    for offset, length, low, high in zip(map(int, offsets), lengths, lows, highs, strict=True):
        start, stop = max(offset, low), min(offset + length, high)
        outer.append(slice(start, stop) if start < stop else slice(0, 0))
        inner.append(slice(start - offset, stop - offset) if start < stop else slice(0, 0))
    if not memory.picks:
        return outer, tuple(inner)
    positions, kept = ([np.arange(part.start, part.stop) for part in parts] for parts in (outer, inner))
    are_inside: dict[int, Array] = {}  # by leader
    for axis, ids in memory.picks.items():
        leader = memory.leaders[axis]
        are_inside[leader] = are_inside.get(leader, True) & (ids >= lows[axis]) & (ids < highs[axis])
    for axis in memory.picks:  # an axis that follows another has length 1
        kept[axis] = np.flatnonzero(are_inside.get(axis, True))
    in_memory, in_slice = list(np.ix_(*positions)), np.ix_(*kept)
    for axis, ids in memory.picks.items():
        in_memory[axis] = ids[in_slice[memory.leaders[axis]]]
    return tuple(in_memory), in_slice


def _order(op: ops.SliceOp) -> list[int]:
    """The memory's axes in the order that the tile has them, after those that it does not walk."""
    walked = [axis for axis in op.axes if axis >= 0]
    return [axis for axis in range(len(op.offsets)) if axis not in walked] + walked


def inside(op: ops.SliceOp, lengths: Sequence[int], memory: Memory, offsets: Sequence[Array]) -> Array | None:
    """Which elements of the op's tile are not masked, with size 1 on a whole axis; None if that is plainly all."""
    _, inner = overlap(memory, offsets, lengths)
    if not memory.picks and all(part.stop - part.start == length for part, length in zip(inner, lengths, strict=True)):
        return None
    sizes = [1 if not memory.picks and part == slice(0, n) else n for part, n in zip(inner, lengths, strict=True)]
    found = np.zeros(sizes, bool)
    found[inner] = True
    return found.transpose(_order(op)).reshape([sizes[axis] if axis >= 0 else 1 for axis in op.axes])


@action(ops.LoadOp)
def _load(op: ops.LoadOp) -> Action:
    lengths, order, shape = op.lengths, _order(op), shape_of(op.result)

    def run(cta: Cta, memory: Memory, *offsets: Array) -> Array:
        outer, inner = overlap(memory, offsets, lengths)
        tile = np.zeros(lengths, memory.array.dtype)
        tile[inner] = memory.array[memory.key(outer)]
        return tile.transpose(order).reshape(shape)

    return run


def _extreme(is_max: bool, old: Array, new: Array) -> Array:
    """The maximum or the minimum. It passes over a NaN and, unlike NumPy's `fmax`, has 0.0 above -0.0."""
    a, b = (np.asarray(x, np.float64 if np.asarray(x).dtype.kind != "i" else None) for x in (old, new))
    stays = np.isnan(b) | (a > b if is_max else a < b) | ((a == b) & (np.signbit(b) == is_max))
    return np.asarray(np.where(stays, old, new))[()]


# What each kind of atomic makes of the old value and its operand.
COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
}


def atomic_flush(cta: Cta, memory: SSAValue) -> Callable[[Array], Array]:
    """What an atomic addition does to its operands and its result. In a tensor of `f32`, subnormals become zeros."""
    kind = memory_of(memory)
    if (kind.space, kind.dtype) != ("global", F32) or cta.launch.kernel.precise:
        return lambda x: x
    return lambda x: np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


@action(ops.StoreOp)
def _store(op: ops.StoreOp) -> Action:
    lengths, order = op.lengths, _order(op)
    shape, back = [lengths[axis] for axis in order], np.argsort(order)

    def run(cta: Cta, memory: Memory, *operands: Array) -> None:
        outer, inner = overlap(memory, operands[:-1], lengths)
        key, part = memory.key(outer), operands[-1].reshape(shape).transpose(back)[inner]
        if not op.atomic:
            memory.array[key] = part
        elif op.update in ("max", "min"):
            _keep_extremes(memory.array, key, part, COMBINE[op.update], may_repeat=bool(memory.picks))
        elif memory.picks:  # ids may repeat
            flush = atomic_flush(cta, op.memory)
            memory.array[key] = flush(memory.array[key])
            np.add.at(memory.array, key, flush(part))
            memory.array[key] = flush(memory.array[key])
        else:
            flush = atomic_flush(cta, op.memory)
            memory.array[key] = flush(flush(memory.array[key]) + flush(part))
        cta.launch.changes += 1

    return run


def _keep_extremes(array: Array, key: Any, part: Array, combine: Callable[..., Array], may_repeat: bool) -> None:
    if not may_repeat:
        array[key] = combine(array[key], part)
        return
    *positions, values = (found.ravel() for found in np.broadcast_arrays(*key, part))
    # Of several stores to one position one wins, so those that still change something are repeated.
    while values.size:
        old = array[tuple(positions)]
        new = combine(old, values)
        changes = new.view(f"u{new.itemsize}") != old.view(f"u{old.itemsize}")
        positions, values = [along[changes] for along in positions], values[changes]
        array[tuple(positions)] = values


def checked(cta: Cta, op: Operation, memory: Memory, offsets: Sequence[Array], varies: bool) -> tuple[Array, ...]:
    """The subscripts of one element, or if it `varies`, of one for each active thread."""
    positions = [cta.each(offset) for offset in offsets] if varies else [int(offset) for offset in offsets]
    for axis, (position, size) in enumerate(zip(positions, memory.shape, strict=True)):
        outside = (position < 0) | (position >= size)
        if np.any(outside) if varies else outside:
            first = int(np.argmax(outside))
            where = memory.name if memory.is_flat else f"axis {axis} of {memory.name}"
            message = f"position {np.ravel(position)[first]} is out of bounds on {where}, which has size {size}"
            help = "only slices of tensors are masked; test the position first"
            if np.ravel(position)[first] < 0:
                help += ". A negative one does not count from the end"
            raise cta.fault(op, message, help, int(cta.running[first]) if varies else None)
    return memory.key(positions)


@action(ops.GetOp)
def _get(op: ops.GetOp) -> Action:
    def run(cta: Cta, memory: Memory, *offsets: Array) -> Array:
        varies = any(offset.ndim for offset in offsets)
        found = memory.array[checked(cta, op, memory, offsets, varies)]
        return cta.spread(found) if varies else found

    return run


@action(ops.SetOp)
def _set(op: ops.SetOp) -> Action:
    def run(cta: Cta, memory: Memory, *operands: Array) -> None:
        varies = any(operand.ndim for operand in operands)
        *offsets, value = operands
        memory.array[checked(cta, op, memory, offsets, varies)] = cta.each(value) if varies else value
        cta.launch.changes += 1

    return run


@action(ops.GatherOp)
def _gather(op: ops.GatherOp) -> Action:
    def run(cta: Cta, memory: Memory, positions: Array) -> Array:
        size = memory.shape[-1]
        if (outside := positions[(positions < 0) | (positions >= size)]).size:
            message = f"position {outside[0]} is out of bounds in {memory.name}, which has size {size}"
            raise cta.fault(op, message, "`gather` is not masked; hold its positions in range with `clamp`")
        return memory.array[memory.key([0, positions][-len(memory.shape) :])]

    return run


@action(ops.WithinOp)
def _within(op: ops.WithinOp) -> Action:
    def run(cta: Cta, *operands: Array) -> None:
        varies = any(operand.ndim for operand in operands)
        if not varies and 0 <= int(operands[0]) <= int(operands[2]) - int(operands[1]):
            return
        start, length, limit = (cta.each(operand).astype(np.int64) for operand in operands)
        if (outside := (length > 0) & ((start < 0) | (start > limit - length))).any():
            at = int(outside.argmax())
            end = f" to {start[at] + length[at] - 1}" if length[at] > 1 else ""
            message = f"position {start[at]}{end} is out of bounds on {op.what.data}, which has size {limit[at]}"
            help = "only slices of tensors are masked; those of tiles and views must stay inside"
            raise cta.fault(op, message, help, int(cta.running[at]) if varies else None)

    return run
