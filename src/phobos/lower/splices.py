"""Loads a slice that is shifted along the contiguous axis as aligned vectors, and takes each thread's run from two.

    in memory      a0 a1 a2 a3 | b0 b1 b2 b3          a = X[x :+ n], b = X[x + 4 :+ n]
    X[x + 1 :+ n]     a1 a2 a3   b0
    X[x + 2 :+ n]        a2 a3   b0 b1

A thread would otherwise load the four one by one, and each such access passes through L1 as often as a vector does. The
taps of a stencil or of a filter share their vectors, too.

It is exact if the kernel never writes the tensor, since an element is masked by its own position in any slice. A
tile in shared memory must have been written whole, and must hold the vectors.

Needs: tiles have layouts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from xdsl.ir import SSAValue

from phobos.analysis.access import picked_axes, widest_run, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import find, replace, users
from phobos.ir.gpu.ops import SpliceOp
from phobos.ir.tile import ops
from phobos.ir.types import layout_of, memory_of
from phobos.transforms.cleanup import clean_up


def splice_shifted_loads(job: Job) -> None:
    if not job.schedule.splice_shifted_loads:
        return
    bounds, spliced = Bounds(job.kernel, job.options), False
    for (axis, run, *_), shifts in _groups(job, bounds).items():
        vectors = {vector for shift in shifts.values() for vector in (shift // run, (shift + run - 1) // run)}
        if len(vectors) < sum(run // math.gcd(run, shift) for shift in set(shifts.values())):
            _splice(job, shifts, axis, run)
            spliced = True
    if spliced:
        clean_up(job)


def _groups(job: Job, bounds: Bounds) -> dict[Any, dict[ops.LoadOp, int]]:
    """Loads that differ only by a constant along their contiguous axis, each with that constant."""
    groups: dict[Any, dict[ops.LoadOp, int]] = defaultdict(dict)
    for load in find(job.kernel.func, ops.LoadOp):
        width, forms = width_of(job, bounds, load), [bounds.modular(offset) for offset in load.offsets]
        if width.axis is None or width.rows > 1 or picked_axes(load.memory):
            continue
        walked = load.axes[width.axis]
        shift = forms[walked].constant
        forms[walked] -= shift
        run = math.gcd(layout_of(load.result).run(width.axis), widest_run(job, load, walked))
        run = math.gcd(run, bounds.divisor(forms[walked]))
        if run > 1 and _may_read_more(job, bounds, load, walked, -shift % run):
            place = [(frozenset(form.terms.items()), form.constant) for form in forms]
            groups[width.axis, run, load.parent, load.memory, load.axes, load.result.type, *place][load] = shift
    return groups


def _may_read_more(job: Job, bounds: Bounds, load: ops.LoadOp, axis: int, beyond: int) -> bool:
    """Whether the memory stays as it is through the block, and has so many elements after the slice."""
    kind = memory_of(load.memory)
    if kind.space == "global":
        return job.effects.read_only(load.memory)
    store, *others = [op for op in users(load.memory) if not isinstance(op, ops.LoadOp)] or [load]
    is_whole = isinstance(store, ops.StoreOp) and not store.atomic and store.lengths == kind.shape
    if others or not is_whole or not isinstance(load.memory.owner, ops.AllocOp) or store.parent is not load.parent:
        return False
    end = bounds.range(load.offsets[axis]).high + load.lengths[axis] + beyond
    return store.is_before_in_block(load) and end <= int(kind.shape[axis])


def _splice(job: Job, shifts: dict[ops.LoadOp, int], axis: int, run: int) -> None:
    vectors: dict[int, SSAValue] = {}
    for load, shift in shifts.items():
        builder, by = Builder.before(load), shift % run
        starts = [shift - by, shift - by + run] if by else [shift]
        for start in [start for start in starts if start not in vectors]:
            offsets = builder.shifted(load.offsets, {load.axes[axis]: start - shift})
            vectors[start] = builder.make(
                ops.LoadOp, [load.memory, *offsets], load.result_types, **load.attributes
            ).result
        tiles = [vectors[start] for start in starts]
        if by:
            numbers = {"axis": integer(axis), "run": integer(run), "by": integer(by)}
            tiles = [builder.make(SpliceOp, tiles, load.result_types, **numbers).result]
            job.remark(
                load, "halo", "this slice is shifted, so each thread takes its elements from two aligned vectors"
            )
        replace(load, tiles[0])
