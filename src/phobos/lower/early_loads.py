"""Starts the loads of constant tensors before an access to short rows, which would otherwise hold them up.

ptxas moves a load up only within its basic block. An access to short rows tests whether they are packed, and so ends
one. Each load after it would wait for memory by itself, one after another.

Needs: every tile has a layout.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.ir.editing import is_pure, move_before
from phobos.ir.tile import ops
from phobos.ir.types import is_tile
from phobos.ir.walking import post_order

MOST_REGISTERS = 32  # for the tiles that are loaded early


def load_early(job: Job) -> None:
    bounds = Bounds(job.kernel, job.options)
    firsts: dict[Block | None, Operation] = {}
    for op in job.kernel.func.walk():
        if isinstance(op, ops.LoadOp | ops.StoreOp) and width_of(job, bounds, op).rows > 1:
            firsts.setdefault(op.parent, op)
    for first in firsts.values():
        _move_loads_before(job, first)


def _move_loads_before(job: Job, first: Operation) -> None:
    """Up to the next op that may stop the kernel or repeat: an `assert` may guard a position."""
    later, op = [first], first.next_op
    while op and (is_pure(op) or isinstance(op, ops.LoadOp | ops.StoreOp | ops.GetOp)):
        later.append(op)
        op = op.next_op
    waiting, spare = set(later), MOST_REGISTERS

    def sources(op: Operation) -> list[Operation]:
        return [value.owner for value in op.operands if isinstance(value.owner, Operation) and value.owner in waiting]

    def is_constant_read(op: Operation) -> bool:
        return op is not first and isinstance(op, ops.LoadOp | ops.GetOp) and job.effects.read_only(op.memory)

    for read in filter(is_constant_read, later):
        *steps, _ = needed = post_order([read], sources)
        held = registers_of(read.results[0]) if is_tile(read.results[0]) else 1
        if held <= spare and all(is_pure(step) and not any(map(is_tile, step.results)) for step in steps):
            for step in needed:
                move_before(step, first)
            waiting -= set(needed)
            spare -= held
