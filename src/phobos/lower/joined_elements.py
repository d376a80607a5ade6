"""Joins a thread's accesses to neighbouring elements into runs, which move as vectors.

    w = get Q[i, 0]; x = get Q[i, 1]; y = get Q[i, 2]; z = get Q[i, 3]        w, x, y, z = get_run Q[i, 0]

Each narrow access of a warp passes over all the lines of its rows, and a store fills only part of each sector.

A read moves up to the first of its run, which is exact if the kernel never writes the tensor. A write moves down to
the last, past nothing that may touch the same memory or order it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.ir import Block, BlockArgument

from phobos.analysis.access import class_of, run_width
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import closure, find, is_pure, replace
from phobos.ir.gpu import marks
from phobos.ir.tile import flags, ops
from phobos.ir.tile.threads import GetRunOp, SetRunOp
from phobos.ir.types import dtype_of
from phobos.target import VECTOR_BYTES

_Access = ops.GetOp | ops.SetOp
_Row = dict[int, _Access]  # accesses that differ only by these constants, on the contiguous axis


def join_elements(job: Job) -> None:
    fields = {op.field.data for op in find(job.kernel.func, ops.ContextOp)}
    if fields.isdisjoint(("thread", "lane")):
        return
    bounds = Bounds(job.kernel, job.options)
    for block in dict.fromkeys(op.parent for op in job.kernel.func.walk() if isinstance(op, _Access)):
        assert block
        for row in list(_rows(job, bounds, block)):
            most = VECTOR_BYTES // dtype_of(next(iter(row.values())).memory).bytes
            for length in (most >> halvings for halvings in range(int(math.log2(most)))):
                for start in sorted(row):
                    places = range(start, start + length)
                    if all(at in row for at in places) and _join(job, bounds, [row[at] for at in places]):
                        row = {at: op for at, op in row.items() if at not in places}


def _rows(job: Job, bounds: Bounds, block: Block) -> Iterator[_Row]:
    reads, writes = defaultdict[Any, _Row](dict), defaultdict[Any, _Row](dict)
    for op in block.ops:
        key, shift = _place(job, bounds, op) if isinstance(op, _Access) else (None, 0)
        if isinstance(op, ops.GetOp) and job.effects.read_only(op.memory):
            if key and not marks.CTAS_AHEAD.get(op):
                reads[key].setdefault(shift, op)
        elif not is_pure(op):
            is_write = key and isinstance(op, ops.SetOp) and op.per_thread
            for other in list(writes):
                may_meet = (
                    shift in writes[other] if other == key else not key or job.effects.may_alias(other[0], key[0])
                )
                if may_meet or not is_write:
                    yield writes.pop(other)
            if is_write and isinstance(op, ops.SetOp):
                writes[key][shift] = op
    yield from (*reads.values(), *writes.values())


def _place(job: Job, bounds: Bounds, op: _Access) -> tuple[Any, int]:
    """What the accesses of one row have in common, or None if this one is not a thread's own. Then its constant."""
    unit = class_of(job, op.memory).unit_axis
    fields = {value.owner.field.data for value in closure(op.offsets) if isinstance(value.owner, ops.ContextOp)}
    if unit is None or not isinstance(op.memory, BlockArgument) or fields.isdisjoint(("thread", "lane")):
        return None, 0
    forms = [bounds.modular(offset) for offset in op.offsets]
    place = [(frozenset(form.terms.items()), axis != unit and form.constant) for axis, form in enumerate(forms)]
    return (op.memory, *place), forms[unit].constant


def _join(job: Job, bounds: Bounds, members: Sequence[_Access]) -> bool:
    """If the members, in the order of their addresses, are provably one aligned vector."""
    lowest, unit = members[0], class_of(job, members[0].memory).unit_axis or 0
    in_order = sorted(members, key=lambda op: sum(other.is_before_in_block(op) for other in members))
    first, attributes = in_order[0], {"axis": integer(unit)}
    run: GetRunOp | SetRunOp
    if values := [op.value for op in members if isinstance(op, ops.SetOp)]:
        builder = Builder.before(in_order[-1])
        run = builder.insert(SetRunOp.build(operands=[lowest.memory, lowest.offsets, values], attributes=attributes))
        flags.PER_THREAD.set(run)
    else:
        builder = Builder.before(first)
        offsets = builder.shifted(first.offsets, {unit: -members.index(first)})
        run = builder.make(GetRunOp, [first.memory, *offsets], [op.results[0].type for op in members], **attributes)
    if run_width(job, bounds, run) < len(members):
        run.detach()
        run.erase()
        return False
    job.remark(run, "access", f"{len(members)} neighbouring elements move as one vector")
    for at, op in enumerate(members):
        replace(op, *run.results[at : at + 1])
    return True
