"""Finds two habits from Triton and CUDA that cost time: tiles padded to a power of two, and one element a thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation

from phobos.analysis.access import picked_axes
from phobos.explain.effort import ACCESS_CYCLES, Effort
from phobos.explain.facts import count, memory_name
from phobos.ir.builder import constant_of
from phobos.ir.editing import closure
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, memory_of
from phobos.ir.walking import root_of


class Waste(NamedTuple):
    op: Operation
    message: str
    cure: str
    cycles: float


def padding(effort: Effort) -> Iterator[Waste]:
    """Of the slices that start at 0 and are longer than their axis, the one with the most bytes outside."""
    job, shapes, found = (
        effort.kernel.job,
        effort.launch.shapes if effort.launch else {},
        dict[tuple[ops.SliceOp, int, int], float](),
    )
    for op in effort.accesses:
        root = root_of(op.memory)
        sizes = shapes.get(job.effects.name(root) or "", memory_of(root).shape)
        for axis, size in enumerate(sizes if memory_of(root) == memory_of(op.memory) else ()):
            is_plain = axis not in picked_axes(op.memory) and constant_of(op.offsets[axis]) == 0
            if is_plain and isinstance(size, int) and size < (length := op.lengths[axis]):
                found[op, axis, size] = effort.runs(op) * bytes_of(op.tile) * (1 - size / length)
    if found:
        op, axis, size = max(found, key=found.__getitem__)
        name, length = memory_name(job, op.memory), op.lengths[axis]
        message = f"a slice of {name} has {length} positions on axis {axis}, which has {size}, and all are computed on"
        cure = "write `:` for the whole axis: a tile's sizes need not be powers of two"
        share = min(1, sum(found.values()) / max(1, effort.moved_bytes))
        yield Waste(op, message, cure, share * (effort.dots + effort.elementwise))


def short_elements(effort: Effort) -> Iterator[Waste]:
    """A warp's access to single elements of one or two bytes fills only a part of a cache line."""
    job = effort.kernel.job
    for op in effort.kernel.ops:
        if not isinstance(op, ops.GetOp | ops.SetOp) or memory_of(op.memory).space != "global":
            continue
        sources = [value.owner for value in closure(op.offsets)]
        is_by_thread = any(
            isinstance(source, ops.ContextOp) and source.field.data in ("thread", "lane") for source in sources
        )
        if is_by_thread and (width := dtype_of(op.memory).bytes) < 4:
            message = (
                f"each thread moves one element of {memory_name(job, op.memory)}, {count(width, 'byte')} at a time"
            )
            cure = "take a slice for the whole CTA, as in `X[row, at :+ 1024]`, or a run in each thread"
            yield Waste(op, message, cure, effort.runs(op) * job.warps * ACCESS_CYCLES)
