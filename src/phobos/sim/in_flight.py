"""Asynchronous work between its issue and its wait.

Data moves when the work is issued. What waits is the right to touch it: memory keeps a stamp that is ordered before
nothing, and registers are watched, until the latest moment that the program allows.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.sim.clocks import ASYNC, FOREIGN
from phobos.sim.faults import Fault
from phobos.sim.shadow import Batch
from phobos.sim.threads import WARP, WARPGROUP, Threads, unit_bits

if TYPE_CHECKING:
    from phobos.sim.cta import Cta
    from phobos.sim.decoder import Instruction


class Copy(NamedTuple):
    """One side of a copy: the stamps that it left in one plane of a shadow."""

    batch: Batch
    plane: str
    issued: int
    groups: np.ndarray  # for each access, how many groups its thread had committed before
    is_source: bool


class CopyGroups:
    """The groups of `cp.async`, or of bulk stores. Each thread commits and waits for its own."""

    def __init__(self, size: int) -> None:
        self.committed = np.zeros(size, np.int64)
        self.open: list[Copy] = []

    def issue(self, batch: Batch, plane: str, stamp: int, is_source: bool = False) -> None:
        self.open.append(Copy(batch, plane, stamp, self.committed[batch.who], is_source))

    def commit(self, threads: Threads) -> None:
        self.committed += threads.mask

    def wait(self, cta: Cta, threads: Threads, allowed: int, sources_only: bool = False) -> None:
        """Completes all but the newest `allowed` groups; -1 takes in the copies that are in no group yet."""
        ends = np.where(threads.mask, self.committed - allowed, 0)
        self._complete(ends, cta.stamp() + np.arange(cta.size), sources_only)

    def hand_over(self, cta: Cta, threads: Threads, agent: int) -> None:
        """Lets another agent answer for all of these threads' copies."""
        ends = np.where(threads.mask, self.committed + 1, 0)
        self._complete(ends, np.full(cta.size, (cta.stamp() + agent) | FOREIGN), sources_only=False)

    def _complete(self, ends: np.ndarray, stamps: np.ndarray, sources_only: bool) -> None:
        """Gives the copies of each thread's groups before `ends` that thread's stamp."""
        still_open = []
        for copy in self.open:
            done = copy.groups < ends[copy.batch.who]
            if (sources_only and not copy.is_source) or not done.any():
                still_open.append(copy)
                continue
            finished = copy.batch
            if not done.all():
                finished = copy.batch.part(done)
                still_open.append(copy._replace(batch=copy.batch.part(~done), groups=copy.groups[~done]))
            assert finished.storage.shadow
            finished.storage.shadow.complete(
                copy.plane, finished, copy.issued, stamps[finished.who] | (copy.issued & ASYNC)
            )
        self.open = still_open


class Mma(NamedTuple):
    pc: int
    time: int
    is_result: bool  # the register is an accumulator, not a fragment of A


@dataclass
class _Queue:
    at_fence: list[np.ndarray] = field(default_factory=list)  # the registers at the last `wgmma.fence`
    results: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=64))  # of the MMAs since
    committed_since_fence: bool = False
    newest: int = 0
    groups: list[int] = field(default_factory=list)  # the time of each committed group's last MMA
    registers: dict[int, Mma] = field(default_factory=dict)


class TensorCores:
    """Each warpgroup's `wgmma`s. They finish in order, so one time tells which have."""

    def __init__(self) -> None:
        self.queues: defaultdict[int, _Queue] = defaultdict(_Queue)
        self.watched: set[int] = set()  # the registers in any queue

    def issue(self, cta: Cta, warpgroup: int, time: int, results: list[int], operands: list[int]) -> None:
        queue = self.queues[warpgroup]
        if not queue.at_fence:
            raise Fault("no wgmma.fence comes before this wgmma")
        for slot in operands:
            if slot in queue.registers and queue.registers[slot].is_result:
                raise self._too_early(cta, warpgroup, slot)
        queue.newest = time
        queue.registers.update(dict.fromkeys(operands, Mma(cta.pc, time, False)))
        queue.registers.update(dict.fromkeys(results, Mma(cta.pc, time, True)))
        self.watched.update(queue.registers)

    def require_fenced(self, group: Threads, slots: list[int], values: np.ndarray) -> None:
        """Registers must be as they were at the last fence, or as an MMA since then left them.

        The first group after a fence is trusted: LLVM may copy its registers, which ptxas sees through.
        """
        queue = self.queues[group.warpgroups[0]]
        if queue.committed_since_fence:
            at_fence = np.array([group.pick(queue.at_fence[slot]) for slot in slots])
            if not any(np.array_equal(values, old) for old in (at_fence, *queue.results)):
                raise Fault("no wgmma.fence stands between this wgmma and the last write of its registers", group.ids)

    def record(self, warpgroup: int, result: np.ndarray) -> None:
        self.queues[warpgroup].results.append(result)

    def fence(self, cta: Cta, warpgroup: int) -> None:
        queue = self.queues[warpgroup]
        queue.at_fence, queue.committed_since_fence = cta.registers.copy(), False
        queue.results.clear()

    def commit(self, warpgroup: int) -> None:
        queue = self.queues[warpgroup]
        queue.groups.append(queue.newest)
        queue.committed_since_fence = bool(queue.results)

    def wait(self, cta: Cta, warpgroup: int, allowed: int) -> None:
        queue = self.queues[warpgroup]
        if (count := len(queue.groups) - allowed) <= 0:
            return
        finished, queue.groups = queue.groups[count - 1], queue.groups[count:]
        warps = WARPGROUP // WARP
        cta.clocks.learn(slice(warps * warpgroup, warps * (warpgroup + 1)), cta.size + warpgroup, finished)
        queue.registers = {slot: mma for slot, mma in queue.registers.items() if mma.time > finished}
        self.watched.clear()
        self.watched.update(*(queue.registers for queue in self.queues.values()))

    def check(self, cta: Cta, instruction: Instruction, threads: Threads) -> None:
        if self.watched.isdisjoint(instruction.reads) and self.watched.isdisjoint(instruction.writes):
            return
        if instruction.statement.opcode.startswith("wgmma"):
            return
        for warpgroup in threads.warpgroups:
            registers = self.queues[warpgroup].registers
            if instruction.moves:  # ptxas gives both sides one register, so the copy is as unfinished as the original
                targets, sources = instruction.moves
                mma = next((registers[slot] for slot in sources if slot in registers), None)
                for slot in targets:
                    if mma:
                        registers[slot] = mma
                        self.watched.add(slot)
                    else:
                        registers.pop(slot, None)
                continue
            for slot in registers.keys() & (instruction.reads | instruction.writes):
                if registers[slot].is_result or slot in instruction.writes:
                    raise self._too_early(cta, warpgroup, slot)

    def _too_early(self, cta: Cta, warpgroup: int, slot: int) -> Fault:
        mma = self.queues[warpgroup].registers[slot]
        use = "the asynchronous result in {} is used" if mma.is_result else "the operand in {} is overwritten"
        return Fault(
            f"{use.format(cta.program.slots.names[slot])} before its wgmma.wait_group",
            cta.threads(unit_bits(warpgroup, WARPGROUP)).ids,
            [cta.program.remark(mma.pc, "note", "the MMA")],
        )
