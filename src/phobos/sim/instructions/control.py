"""Branches, exits, and the instructions that only tune the hardware."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.clocks import TIME_MASK, TIME_SHIFT
from phobos.sim.decoder import Decoder, Run, handles, literal
from phobos.sim.faults import Fault, Unsupported
from phobos.sim.threads import WARP, Threads, to_bits

if TYPE_CHECKING:
    from phobos.sim.cta import Cta


@handles("bra")
def branch(op: Decoder) -> Run:
    op.ignore("uni")
    op.steers = True
    (target,) = map(op.label, op.operands)
    return lambda cta, threads: cta.resume(target, threads.bits)


@handles("brx.idx")
def branch_by_table(op: Decoder) -> Run:
    op.ignore("uni")
    op.steers = True
    index, table = op.source(op.operands[0], "u32"), op.operands[1]
    labels = next((s.branch_targets[table] for s in op.statement.scope.chain() if table in s.branch_targets), [])
    targets = [op.label(label) for label in labels]

    def run(cta: Cta, threads: Threads) -> None:
        for i in np.unique(threads.pick(cta.registers[index])).tolist():
            if i >= len(targets):
                raise Fault(f"branch {i} of a table of {len(targets)}")
            cta.resume(targets[i], threads.bits & to_bits(cta.registers[index] == i))

    return run


@handles("ret", "exit")
def leave(op: Decoder) -> Run:
    op.ignore("uni")
    op.steers = True

    def run(cta: Cta, threads: Threads) -> None:
        cta.alive ^= threads.bits
        while cta.gathering:  # a shuffle or a vote need no longer wait for these threads
            cta.resume(*cta.gathering.popitem())
        if not cta.alive:
            _check_shared_memory_is_idle(cta)
            if "tensor_memory" in vars(cta):  # it is made at its first use
                cta.tensor_memory.require_all_freed()
        cta.cluster.barrier.settle()

    return run


def _check_shared_memory_is_idle(cta: Cta) -> None:
    """The next CTA gets this one's shared memory as soon as it exits."""

    def fault(what: str, stamp: int) -> Fault:
        note = cta.program.remark(cta.grid.history[(stamp >> TIME_SHIFT) & TIME_MASK], "note", "the access")
        return Fault(f"the CTA exits without waiting for {what} its shared memory", notes=[note])

    for copy in cta.bulk_copies.open:
        if copy.is_source:
            raise fault("an asynchronous store that reads", copy.issued)
    for what, stamps in (("an asynchronous load into", cta.landings), ("another CTA's access to", cta.visits)):
        if stamps:
            values = np.array(list(stamps.values()))
            unknown = cta.clocks.unordered(values, np.arange(0, cta.size, WARP)[:, None]).all(axis=0)
            if unknown.any():
                raise fault(what, int(values[unknown][0]))


@handles("trap")
def trap(op: Decoder) -> Run:
    def run(cta: Cta, threads: Threads) -> None:
        raise Fault("the kernel trapped")

    return run


def _nothing(cta: Cta, threads: Threads) -> None:
    pass


@handles("pmevent", "nanosleep", "prefetch", "prefetchu", "cp.async.bulk.prefetch")
def hint(op: Decoder) -> Run:
    op.modifiers.clear()
    return _nothing


@handles("griddepcontrol")
def control_dependencies(op: Decoder) -> Run:
    def wait(cta: Cta, threads: Threads) -> None:
        if cta.grid.overlap:
            cta.grid.overlap.wait(cta, threads)

    return wait if op.take_one(("wait", "launch_dependents")) == "wait" else _nothing


@handles("setmaxnreg")
def set_register_budget(op: Decoder) -> Run:
    op.ignore("inc", "dec", "sync", "aligned")
    op.meets = "warpgroup"
    if literal(op.operands[0]) not in range(24, 257, 8):
        raise Unsupported("the count must be a multiple of 8 from 24 to 256")
    return _nothing
