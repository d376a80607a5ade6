"""Writes each concatenation as stores of its parts.

If it is only stored, the parts go straight to their places. Otherwise they go to a buffer, which `promote_buffers` then
turns into registers wherever the threads repeat within the parts. A few single elements, such as the results of
reductions, need no buffer: each position selects its own.

Ensures: there is no `tile.concat`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.ir import SSAValue

from phobos.analysis.access import picked_axes
from phobos.analysis.job import Job
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import find, replace, users
from phobos.ir.tile import ops
from phobos.ir.tile.shapes import ConcatOp
from phobos.ir.types import dtype_of, elements_of, shape_of
from phobos.layout.registers import COL
from phobos.transforms.canonicalize import canonicalize

LINE_BYTES = 64  # parts with shorter rows than this are joined first, so that the store is wide
FEW_ELEMENTS = 32  # so that each thread has one


def expand_concats(job: Job) -> None:
    concats = find(job.kernel.func, ConcatOp)
    for op in reversed(concats):  # a part may be a concatenation too
        for store in users(op.result):
            if isinstance(store, ops.StoreOp) and _may_store_apart(op, store):
                _store_parts(Builder.before(store), op, store.memory, store.offsets, store.axes, store)
                replace(store)
        builder, shape = Builder.before(op), shape_of(op.result)
        if set(op.lengths) == {1} and elements_of(op.result) <= FEW_ELEMENTS:
            replace(op, _selected(builder, op))
            continue
        buffer, zeros = builder.alloc(dtype_of(op.result), shape), [builder.constant(0, job.kernel.index)] * len(shape)
        if users(op.result):
            _store_parts(builder, op, buffer, zeros, range(len(shape)))
        replace(op, builder.load(buffer, zeros, shape))
    if concats:
        canonicalize(job)


def _selected(builder: Builder, op: ConcatOp) -> SSAValue:
    positions, (whole, *others) = builder.iota(op.axis.value.data, len(op.parts)), list[SSAValue](op.parts)
    for position, part in enumerate(others, 1):
        is_here = builder.elementwise("eq", positions, builder.constant(position, I32))
        whole = builder.elementwise("select", is_here, part, whole)
    return whole


def _may_store_apart(op: ConcatOp, store: ops.StoreOp) -> bool:
    is_wide = op.axis.value.data != COL or min(op.lengths) * dtype_of(op.result).bytes >= LINE_BYTES
    return is_wide and store.axes[op.axis.value.data] not in picked_axes(store.memory)


def _store_parts(
    builder: Builder,
    op: ConcatOp,
    memory: SSAValue,
    offsets: Sequence[SSAValue],
    axes: Sequence[int],
    like: ops.StoreOp | None = None,
) -> None:
    walked = axes[op.axis.value.data]
    for part, start in zip(op.parts, itertools.accumulate(op.lengths, initial=0), strict=False):
        store = builder.store(memory, builder.shifted(offsets, {walked: start}), part, axes[-len(shape_of(part)) :])
        if like:
            store.attributes = like.attributes | store.attributes
