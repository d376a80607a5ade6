"""Blackwell's tensor memory: its cells, its allocations, and the order of the accesses to it.

It has 128 lanes of 512 columns of 32 bits, and the address of a cell is `lane << 16 | column`. Every access is
asynchronous, so each warp has an agent for its loads, one for its stores and one for its MMAs. As elsewhere, data moves
at once, and a later access must be ordered after the stamp that stays behind. The PTX manual asks for these steps:

    the earlier access                 then, in its warp                 in the warp of the later access
    tcgen05.ld or .st, same warp       tcgen05.wait
    tcgen05.ld or .st, another warp    tcgen05.wait, fence::before..     a barrier, fence::after..
    tcgen05.mma                        tcgen05.commit                    the mbarrier's wait, fence::after..

An MMA needs no commit to follow an MMA of the same shape into the same accumulator, or to overwrite the A of one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from phobos.sim.clocks import AGENT_MASK, TCGEN05_AGENTS, TIME_SHIFT, Knowledge, first_tcgen05_agent
from phobos.sim.faults import Fault
from phobos.sim.threads import WARP, Threads, unit_bits

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

LANES, COLUMNS = 128, 512
LANE_SHIFT = 16

Kind = Literal["ld", "st", "mma", "fence"]  # the agents of a warp; the last stands for its `fence::before_thread_sync`
KINDS: tuple[Kind, ...] = ("ld", "st", "mma", "fence")
assert len(KINDS) == TCGEN05_AGENTS

Cells = tuple[np.ndarray, np.ndarray | slice]  # an index of lanes and columns


def split_address(address: int) -> tuple[int, int]:
    return divmod(address, 1 << LANE_SHIFT)


class TensorMemory:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.data = np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)
        self.allocations: dict[int, tuple[int, int]] = {}  # by first column: the columns, and the `alloc`'s place
        self.may_allocate = COLUMNS  # no allocation may be larger than the one before

        self.writes = np.zeros((LANES, COLUMNS), np.int64)
        self.reads: dict[int, np.ndarray] = {}  # by agent
        self.after_fence = np.zeros_like(cta.clocks.near)  # what each warp knew at its last `fence::after_thread_sync`
        self.accumulations: dict[int, object] = {}  # the accumulator, shape and kind of the MMA at each time
        self.newest_mma: dict[int, int] = {}  # the time of each thread's last

    def agent(self, warp: int, kind: Kind) -> int:
        """Within the CTA."""
        return first_tcgen05_agent(self.cta.size) + len(KINDS) * warp + KINDS.index(kind)

    def allocate(self, columns: int) -> int:
        """Takes the highest columns that are free, so that a kernel which expects column 0 fails."""
        if columns not in (32, 64, 128, 256, 512):
            raise Fault(f"{columns} columns of tensor memory: the count must be a power of two from 32 to 512")
        if not self.may_allocate:
            raise Fault("tensor memory is allocated after tcgen05.relinquish_alloc_permit")
        if columns > self.may_allocate:
            raise Fault(f"{columns} columns are allocated after {self.may_allocate}, and the count must not grow")
        for start in range(COLUMNS - columns, -1, -columns):
            if not any(at < start + columns and start < at + count for at, (count, _) in self.allocations.items()):
                self.allocations[start], self.may_allocate = (columns, self.cta.pc), columns
                return start
        held = sum(count for count, _ in self.allocations.values())
        raise Fault(f"deadlock: the CTA waits for {columns} columns of tensor memory, and itself holds {held} of 512")

    def free(self, warp: int, address: int, columns: int) -> None:
        if address not in self.allocations or self.allocations[address][0] != columns:
            raise Fault(f"no allocation of {columns} columns of tensor memory starts at {address:#x}")
        cells = np.arange(LANES), slice(address, address + columns)
        self._check(warp, "deallocation", cells, [self.writes, *self.reads.values()])
        del self.allocations[address]
        self.data[cells] = 0xFFFFFFFF
        for plane in (self.writes, *self.reads.values()):
            plane[cells] = 0

    def require_all_freed(self) -> None:
        for columns, pc in self.allocations.values():
            note = self.cta.program.remark(pc, "note", "the allocation")
            raise Fault(f"the CTA exits without deallocating {columns} columns of tensor memory", notes=[note])

    def require_allocated(self, first: int, end: int) -> None:
        """Faults unless the columns from `first` up to `end` are allocated."""
        if not any(at <= first and end <= at + count for at, (count, _) in self.allocations.items()):
            held = ", ".join(f"{at} to {at + count - 1}" for at, (count, _) in sorted(self.allocations.items()))
            message = f"out of bounds: columns {first} to {end - 1} of tensor memory, where the CTA holds"
            raise Fault(f"{message} {held or 'none'}")

    def read(self, warp: int, kind: Kind, cells: Cells, stamp: int) -> np.ndarray:
        """`stamp` is that of thread 0, here and below."""
        agent = self.agent(warp, kind)
        self._check(warp, "read", cells, [self.writes])
        if agent not in self.reads:
            self.reads[agent] = np.zeros_like(self.writes)
        self.reads[agent][cells] = stamp + agent
        return self.data[cells]

    def write(self, warp: int, cells: Cells, stamp: int, words: np.ndarray) -> None:
        self._check(warp, "write", cells, [self.writes, *self.reads.values()])
        self.writes[cells], self.data[cells] = stamp + self.agent(warp, "st"), words

    def accumulate(self, thread: int, cells: Cells, stamp: int, words: np.ndarray, accumulation: object) -> None:
        """An MMA's write."""
        warp, time = thread // WARP, stamp >> TIME_SHIFT
        self._check(warp, "write", cells, [self.writes, *self.reads.values()], accumulation)
        self.writes[cells], self.data[cells] = stamp + self.agent(warp, "mma"), words
        self.accumulations[time], self.newest_mma[thread] = accumulation, time

    def pass_point(self, threads: Threads, kind: Kind) -> None:
        """The warps know that their own loads or stores have ended, or that they have passed a fence."""
        for warp in threads.warps:
            self.cta.clocks.learn(slice(warp, warp + 1), self.agent(warp, kind), self.cta.grid.now)

    def fence_after(self, threads: Threads) -> None:
        self.after_fence[threads.warps] = self.cta.clocks.near[threads.warps]

    def commit(self, thread: int) -> Knowledge:
        """What those learn who see the arrival. The thread itself knows no more than before."""
        cta, warp = self.cta, thread // WARP
        knowledge = cta.clocks.release(cta.threads(1 << thread), cta.grid.now)
        mmas, fences = (cta.clocks.start + self.agent(warp, kind) for kind in KINDS[2:])
        knowledge.near[mmas] = max(knowledge.near[mmas], self.newest_mma.get(thread, 0))
        knowledge.near[fences] = cta.grid.now
        return knowledge

    def _check(
        self, warp: int, action: str, cells: Cells, planes: list[np.ndarray], accumulation: object = None
    ) -> None:
        for plane in planes:
            stamps = plane[cells]
            newest = stamps.item(stamps.argmax())
            for stamp in [newest] if stamps.item(stamps.argmin()) == newest else np.unique(stamps).tolist():
                if stamp and (problem := self._problem(warp, action, stamp, plane is self.writes, accumulation)):
                    raise self._report(warp, cells, stamp, plane, problem.replace("ACCESS", f"{action} of CELL"))

    def _problem(self, warp: int, action: str, stamp: int, is_write: bool, accumulation: object) -> str | None:
        """The first step of the table above that is missing."""
        clocks, time = self.cta.clocks, stamp >> TIME_SHIFT
        other, number = divmod((stamp & AGENT_MASK) - clocks.first_agent - self.agent(0, "ld"), len(KINDS))
        kind = KINDS[number]
        needed = [clocks.start + self.agent(other, kind), clocks.start + self.agent(other, "fence")]
        ended, fenced = clocks.near[warp, needed] >= time
        seen = self.after_fence[warp, needed] >= time
        pipelined = kind == "mma" and accumulation and (not is_write or self.accumulations[time] == accumulation)
        if pipelined and (other == warp or seen[1]):
            return None
        if not ended:
            cure = "tcgen05.commit and a wait at its mbarrier" if kind == "mma" else f"tcgen05.wait::{kind}"
            barrier = " and a barrier" if kind != "mma" and other != warp else ""
            return f"race: this ACCESS does not wait for a tcgen05.{kind}, which takes {cure}{barrier}"
        if kind != "mma" and other == warp:
            return None
        if not fenced:
            return f"missing fence: no tcgen05.fence::before_thread_sync orders a tcgen05.{kind} before this ACCESS"
        if not seen.all() and action != "deallocation":  # which is synchronous
            return f"missing fence: no tcgen05.fence::after_thread_sync orders this ACCESS after a tcgen05.{kind}"
        return None

    def _report(self, warp: int, cells: Cells, stamp: int, plane: np.ndarray, problem: str) -> Fault:
        cta = self.cta
        numbers = np.arange(plane.size).reshape(plane.shape)
        lane, column = divmod(int(numbers[cells][plane[cells] == stamp][0]), COLUMNS)
        access = f"the {'write' if plane is self.writes else 'read'}, by {cta.grid.describe_agent(stamp & AGENT_MASK)}"
        note = cta.program.remark(cta.grid.history[stamp >> TIME_SHIFT], "note", access)
        message = problem.replace("CELL", f"lane {lane}, column {column} of tensor memory")
        return Fault(message, cta.threads(unit_bits(warp, WARP)).ids, [note])
