"""Puts the source of a `tile.take` in shared memory, unless shuffles can take from it.

It is written there once, however many takes read it, and before any loop in which it does not change.

Needs: every tile has a layout.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import ancestor_in, find
from phobos.ir.gpu.layout_rules import is_taken_by_shuffles
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import dtype_of, shape_of, value_type
from phobos.layout.shared import SharedLayout


def stage_takes(job: Job) -> None:
    staged: dict[SSAValue, SSAValue] = {}
    for op in find(job.kernel.func, TakeOp):
        if is_taken_by_shuffles(op):
            continue
        source = op.source
        if source not in staged:
            dtype, shape = dtype_of(source), shape_of(source)
            kind = value_type(dtype, shape, SharedLayout.plain(shape, dtype.bytes))
            block = source.owner.parent if isinstance(source.owner, Operation) else source.owner
            first_reader = block and ancestor_in(block, op)
            assert first_reader
            builder = Builder.before(first_reader)
            builder.location = op.location
            staged[source] = builder.make(LocalAllocOp, [source], [kind]).result
        op.operands[0] = staged[source]
