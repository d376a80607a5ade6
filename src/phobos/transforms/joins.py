"""Turns a reshape that joins a slice's outer axes into a gather of rows, so that the rows go straight to their places.

    reshape(K[pick(pages), :, g, :], 64, D)    row r is K[pages[r / 16], r % 16, g, :]

A paged cache and packed heads look like this. The reshape would cost a trip through shared memory,
and would hide the load from the pipelines.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import field

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.analysis.steps import picks_of
from phobos.dtypes import I32
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.editing import backward_slice, definer_of, find, is_repeatable, replace, users
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, elements_of, is_tile, memory_of, shape_of
from phobos.layout.registers import COL
from phobos.transforms.canonicalize import canonicalize, reshaped_from


@frozen
class Digit:
    """Each joined row's position on one of the axes that were joined."""

    rows: int
    place: int  # how many rows a step along the axis is
    size: int
    looked_up: dict[SSAValue, SSAValue] = field(default_factory=dict)  # `ids[digit]`, by `ids`

    def build(self, builder: Builder) -> SSAValue:
        place, size = builder.constant(self.place, I32), builder.constant(self.size, I32)
        return builder.elementwise("rem", builder.elementwise("div", builder.iota(COL, self.rows), place), size)


def join_rows(job: Job) -> None:
    changed = False
    for op in find(job.kernel.func, ops.SliceOp):
        *outer, cols = shape_of(op.tile)
        joined, builder = (math.prod(outer), cols), Builder.before(op)
        if joined[0] in outer or cols == 1 or memory_of(op.memory).space != "global" or not _has_plain_ids(job, op):
            continue
        if isinstance(op, ops.StoreOp) and reshaped_from(op.value) == joined:
            memory, offsets, axes = _joined(builder, op)
            builder.store(memory, offsets, builder.reshape(op.value, joined), axes, op.update)
            replace(op)
        elif isinstance(op, ops.LoadOp) and [_target(user) for user in users(op.result)] == [joined]:
            memory, offsets, axes = _joined(builder, op)
            lengths = [dict(zip(axes, joined, strict=True)).get(axis, 1) for axis in range(len(offsets))]
            replace(users(op.result)[0], builder.load(memory, offsets, lengths, axes))
        else:
            continue
        job.remark(op, "layout", "the reshape costs nothing: each row's address is worked out by itself")
        changed = True
    if changed:
        canonicalize(job)


def _target(op: object) -> tuple[int, ...] | None:
    return shape_of(op.result) if isinstance(op, ops.ReshapeOp) else None


def _has_plain_ids(job: Job, op: ops.SliceOp) -> bool:
    """Whether they can be computed again, position by position."""
    ids = [pick.ids for pick in picks_of(op.memory)[1].values()]
    steps = backward_slice(job.kernel.func, ids)
    made = {step.results[0] for step in steps if is_repeatable(step)}
    used = [*ids, *(value for step in steps for value in step.operands)]
    return all(value in made for value in used if is_tile(value))


def _joined(builder: Builder, op: ops.SliceOp) -> tuple[SSAValue, list[SSAValue], list[int]]:
    """The memory, offsets and axes of the same slice as a matrix."""
    *outer, _ = shape_of(op.tile)
    digits = {
        op.axes[index]: Digit(math.prod(outer), math.prod(outer[index + 1 :]), size)
        for index, size in enumerate(outer)
        if size > 1
    }
    return *_at_digits(builder, op, digits), [next(iter(digits)), op.axes[COL]]


def _at_digits(builder: Builder, op: ops.SliceOp, digits: Mapping[int, Digit]) -> tuple[SSAValue, list[SSAValue]]:
    """The slice's memory with these axes picked in step, and its offsets there."""
    (memory, picked), offsets = picks_of(op.memory), list(op.offsets)
    for axis, pick in picked.items():
        if axis not in digits:
            memory = builder.pick(memory, axis, pick.ids)
    for axis, digit in digits.items():
        index = dtype_of(offsets[axis])
        if axis in picked:
            ids = _look_up(picked[axis].ids, digit)
        else:
            ids = builder.elementwise("add", builder.convert(digit.build(builder), index), offsets[axis])
        memory = builder.pick(memory, axis, builder.broadcast(ids, (1, digit.rows)), next(iter(digits)))
        flags.JOINS_ROWS.set(definer_of(memory), axis not in picked)
        offsets[axis] = builder.constant(0, index)
    return memory, offsets


def _look_up(ids: SSAValue, digit: Digit) -> SSAValue:
    """ids[digit], computed where the ids were."""
    if ids not in digit.looked_up:
        digit.looked_up[ids] = _recompute(ids, digit)
    return digit.looked_up[ids]


def _recompute(ids: SSAValue, digit: Digit) -> SSAValue:
    op = ids.owner
    if elements_of(ids) == 1:
        return ids
    if isinstance(op, ops.TransposeOp):
        return _look_up(op.source, digit)
    assert isinstance(op, ops.IotaOp | ops.ElementwiseOp | ops.LoadOp)
    builder = Builder.before(op)
    if isinstance(op, ops.ElementwiseOp):
        return builder.elementwise(op.fn.data, *(_look_up(arg, digit) for arg in op.args), dtype=dtype_of(ids))
    if isinstance(op, ops.IotaOp):
        return digit.build(builder)
    axis = op.lengths.index(max(op.lengths))
    lengths = [digit.rows if other == axis else 1 for other in range(len(op.offsets))]
    return builder.load(*_at_digits(builder, op, {axis: digit}), lengths, [-1, axis])
