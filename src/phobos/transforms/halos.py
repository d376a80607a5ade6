"""Loads slices that overlap as one slice with a halo, as a stencil's or a convolution's do.

    X[t - 1 :+ 8, c :+ 512]                    all = X[t - 1 :+ 10, c :+ 512]
    X[t     :+ 8, c :+ 512]        become      all[0 :+ 8, :]    all[1 :+ 8, :]    all[2 :+ 8, :]
    X[t + 1 :+ 8, c :+ 512]

Each thread then holds all ten rows of its columns, so the three slices are only names for its registers, and what is
done alike to each, such as a conversion, is done once. That needs the other axes to have a vector for every thread.

It is exact if the kernel never writes the tensor, since an element is masked by its own position in any slice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from phobos.analysis.access import picked_axes, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.frozen import frozen
from phobos.ir.builder import Builder, integers
from phobos.ir.editing import find, replace
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, elements_of, memory_of, shape_of
from phobos.layout.registers import COL
from phobos.transforms.cleanup import clean_up

LEAST_VECTOR_BYTES = 8
LEAST_SAVING = 1.4  # the rows that the slices load apart, over those that they load together


@frozen
class _Group:
    """Loads that differ only by a constant along one axis of their tiles."""

    axis: int
    shifts: dict[ops.LoadOp, int]  # from the first load

    @property
    def first(self) -> ops.LoadOp:
        return next(iter(self.shifts))

    @property
    def length(self) -> int:
        return shape_of(self.first.result)[self.axis] + max(self.shifts.values()) - min(self.shifts.values())

    @property
    def saving(self) -> float:
        return len(self.shifts) * shape_of(self.first.result)[self.axis] / self.length


def merge_overlapping_loads(job: Job) -> None:
    func = job.kernel.func
    loads = [op for op in find(func, ops.LoadOp) if memory_of(op.memory).space == "global"]
    if len(loads) < 2 or not job.schedule.merge_overlapping_loads or find(func, ops.DotOp):
        return
    bounds, axes = Bounds(job.kernel, job.options), defaultdict[int, list[_Group]](list)
    for group in _groups(job, bounds, loads):
        if group.saving >= LEAST_SAVING and _fits(job, group) and job.effects.read_only(group.first.memory):
            axes[group.axis].append(group)
    if not axes:
        return
    # One axis for all, since the threads must lie along the others. Of equals, the innermost.
    inside_out = [axes[axis] for axis in sorted(axes, reverse=True)]
    for group in max(inside_out, key=lambda groups: sum(len(g.shifts) * (1 - 1 / g.saving) for g in groups)):
        _merge(job, group)
    clean_up(job)


def _groups(job: Job, bounds: Bounds, loads: Sequence[ops.LoadOp]) -> list[_Group]:
    groups: dict[Any, _Group] = {}
    for load in loads:
        if width_of(job, bounds, load).axis != COL or picked_axes(load.memory):
            continue
        forms = [bounds.modular(offset) for offset in load.offsets]
        for axis in range(-len(load.axes), COL):
            if (walked := load.axes[axis]) < 0:
                continue
            place = [(frozenset(form.terms.items()), at != walked and form.constant) for at, form in enumerate(forms)]
            key = load.parent, load.memory, load.axes, load.lengths, axis, *place
            group = groups.setdefault(key, _Group(axis, {}))
            first = group.first if group.shifts else load
            group.shifts[load] = bounds.difference(load.offsets[walked], first.offsets[walked]).constant
    return list(groups.values())


def _fits(job: Job, group: _Group) -> bool:
    tile, threads = group.first.result, job.kernel.threads
    row_bytes = elements_of(tile) // shape_of(tile)[group.axis] * dtype_of(tile).bytes
    has_vectors = row_bytes % (LEAST_VECTOR_BYTES * threads) == 0
    return has_vectors and group.length * row_bytes <= 4 * registers(job).for_prefetching * threads


def _merge(job: Job, group: _Group) -> None:
    first, lowest = group.first, min(group.shifts.values())
    builder, walked = Builder.before(first), first.axes[group.axis]
    offsets, lengths = list(first.offsets), list(first.lengths)
    offsets[walked] = builder.elementwise("add", offsets[walked], builder.constant(lowest, dtype_of(offsets[walked])))
    lengths[walked] = group.length
    whole = builder.load(first.memory, offsets, lengths, first.axes)
    assert isinstance(whole.owner, ops.LoadOp)
    flags.WITH_HALO.set(whole.owner)
    job.remark(first, "halo", f"{len(group.shifts)} slices that overlap are loaded as one, of {list(shape_of(whole))}")
    for load, shift in group.shifts.items():
        starts = [0] * len(first.axes)
        starts[group.axis] = shift - lowest
        part = Builder.before(load).make(ops.ExtractSliceOp, [whole], [load.result.type], starts=integers(starts))
        replace(load, part.result)
