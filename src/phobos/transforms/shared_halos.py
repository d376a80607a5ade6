"""Passes the slices of a wide stencil in a loop through shared memory, as one box with a halo on every side.

    for z:                                        for z:
        U[z, y - 4 :+ 16, x :+ 128]                   box = U[z, y - 4 :+ 24, x - 4 :+ 136]
        U[z, y :+ 16, x + 1 :+ 128]     become        box[0 :+ 16, 4 :+ 128]
        .. and fifteen more                           box[4 :+ 16, 5 :+ 128] ..

So many slices are too large to load ahead, and each has its own masks and addresses. The box is one load, and its
slices have neither. Its rows start and end with whole vectors.

It is exact if the kernel never writes the tensor, since an element is masked by its own position in any slice.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from phobos.analysis.access import picked_axes, widest_run, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.intmath import round_up
from phobos.ir.builder import Builder
from phobos.ir.editing import definer_of, find, in_loop, replace
from phobos.ir.tile import flags, ops
from phobos.ir.types import Shape, dtype_of, elements_of, memory_of, shape_of
from phobos.layout.registers import COL
from phobos.transforms.cleanup import clean_up

LEAST_SAVING = 4  # the elements that the slices would load, once they share their vectors, over those of the box

_Starts = dict[ops.LoadOp, Shape]  # the constant part of each load's offsets, on the axes of its tile


def share_halos(job: Job) -> None:
    if not job.schedule.share_halos or job.kernel.co_resident or find(job.kernel.func, ops.DotOp):
        return
    if [starts for starts in _groups(job) if _share(job, starts)]:
        clean_up(job)


def _groups(job: Job) -> list[_Starts]:
    bounds, groups = Bounds(job.kernel, job.options), defaultdict[Any, _Starts](dict)
    for load in filter(in_loop, find(job.kernel.func, ops.LoadOp)):
        is_plain = memory_of(load.memory).space == "global" and not picked_axes(load.memory) and -1 not in load.axes
        if is_plain and width_of(job, bounds, load).axis == COL and job.effects.read_only(load.memory):
            forms = [bounds.modular(offset) for offset in load.offsets]
            place = [
                (frozenset(form.terms.items()), load.lengths[at] == 1 and form.constant)
                for at, form in enumerate(forms)
            ]
            key = load.parent, load.memory, load.axes, load.lengths, *place
            groups[key][load] = tuple(forms[axis].constant for axis in load.axes)
    return list(groups.values())


def _share(job: Job, starts: _Starts) -> bool:
    first = next(iter(starts))
    run, dtype = widest_run(job, first, first.axes[COL]), dtype_of(first.result)
    lows, highs = ([extreme(along) for along in zip(*starts.values(), strict=True)] for extreme in (min, max))
    lows[COL], highs[COL] = lows[COL] // run * run, round_up(highs[COL], run)
    box = [size + high - low for size, low, high in zip(shape_of(first.result), lows, highs, strict=True)]
    vectors = {(*start[:COL], start[COL] // run) for start in starts.values()}
    fits = math.prod(box) * dtype.bytes <= 4 * registers(job).for_prefetching * job.kernel.threads // 2
    if not fits or len(vectors) * elements_of(first.result) < LEAST_SAVING * math.prod(box):
        return False

    builder, sizes, index = Builder.before(first), dict(zip(first.axes, box, strict=True)), job.kernel.index
    moves = {axis: low - start for axis, low, start in zip(first.axes, lows, starts[first], strict=True)}
    lengths = [sizes.get(axis, 1) for axis in range(len(first.offsets))]
    whole = builder.load(first.memory, builder.shifted(first.offsets, moves), lengths, first.axes)
    buffer = builder.alloc(dtype, box)
    builder.store(buffer, [builder.constant(0, index)] * len(box), whole)
    flags.SHARED_HALO.set(definer_of(buffer))
    job.remark(first, "halo", f"{len(starts)} slices that overlap pass through shared memory as one, of {box}")
    for load, start in starts.items():
        builder = Builder.before(load)
        offsets = [builder.constant(at - low, index) for at, low in zip(start, lows, strict=True)]
        replace(load, builder.load(buffer, offsets, shape_of(load.result)))
    return True
