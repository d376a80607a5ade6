"""One CTA: its registers and memories, and the scheduler of its threads.

The runnable threads with the lowest program counter run together. That alone would split warps, since compilers
place blocks in any order; so an instruction that needs its whole warp or warpgroup keeps early threads until the
rest arrive.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from phobos.diagnostics import KernelError
from phobos.sim.barriers import Mbarrier, NamedBarrier, Waitlist
from phobos.sim.clocks import TIME_SHIFT, Clocks
from phobos.sim.faults import Fault
from phobos.sim.in_flight import CopyGroups, TensorCores
from phobos.sim.shadow import SharedShadow
from phobos.sim.storage import POISON, RANK_SHIFT, SHARED_START, LocalStorage, Storage
from phobos.sim.tensor_memory import TensorMemory
from phobos.sim.threads import WARP, Threads, describe, threads_of, to_bits

if TYPE_CHECKING:
    from phobos.sim.bundles import Bundle
    from phobos.sim.decoder import Instruction
    from phobos.sim.grid import Cluster, Grid

TURN_STEPS = 50_000  # after so many instructions the other threads get a turn, in case these spin on them


class Cta:
    def __init__(self, grid: Grid, cluster: Cluster, index: tuple[int, int, int]) -> None:
        self.grid: Grid = grid
        self.program = grid.program
        self.cluster = cluster
        self.index: tuple[int, int, int] = index
        self.rank: int = index[0] % grid.cluster_size
        self.size: int = grid.padded_threads
        self.clocks = Clocks(self.size, cluster.number, grid.cluster_size, self.rank)

        self.shared_window = self.rank << RANK_SHIFT
        data = np.full(self.program.static_shared_bytes + grid.dynamic_shared_bytes, POISON, np.uint8)
        private = grid.cluster_size == 1 and not self.program.has_bulk_copies
        shadow = SharedShadow(len(data), self.size // WARP, self.clocks if private else None)
        self.shared = Storage("shared memory", self.shared_window + SHARED_START, data, True, shadow, owner=self)
        self.registers = self.program.fresh_registers(self.size)
        for slot, special in self.program.slots.specials.items():
            self.registers[slot] = np.full(self.size, special(self)).astype(self.registers[slot].dtype)

        # Each live thread is in one of these three, by program counter, or on a barrier's waitlist.
        self.launched = self.alive = (1 << grid.threads) - 1
        self.ready: dict[int, int] = {0: self.alive}
        self.gathering: dict[int, int] = {}
        self.yielded: dict[int, int] = {}
        self.pc = 0
        self.steps = 0

        self.barriers: dict[int, NamedBarrier] = {}
        self.mbarriers: dict[int, Mbarrier] = {}
        self.tensor_cores = TensorCores()
        self.polled: dict[tuple[int, int], bytes] = {}  # what each atomic read last saw, by place and threads
        # What must be over before this CTA exits, as the last stamp of each agent.
        self.visits: dict[int, int] = {}  # accesses by other CTAs' threads
        self.landings: dict[int, int] = {}  # bulk copies into its shared memory

    def __str__(self) -> str:
        return f"block {self.index}"

    @cached_property
    def local(self) -> Storage:
        return LocalStorage(self.program.local_bytes, self.size)

    @cached_property
    def copies(self) -> CopyGroups:
        return CopyGroups(self.size)

    @cached_property
    def bulk_copies(self) -> CopyGroups:
        return CopyGroups(self.size)

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self)

    def threads(self, bits: int) -> Threads:
        return threads_of(bits, self.size)

    def write(self, slot: int, threads: Threads, values: np.ndarray) -> None:
        """Writes a register from values for all of the CTA's threads."""
        self.registers[slot] = values if threads.everyone else np.where(threads.mask, values, self.registers[slot])

    def scatter(self, slots: list[int], threads: Threads, values: np.ndarray) -> None:
        """Writes registers from a row each, of values for `threads` only."""
        registers = self.registers
        if threads.everyone:
            block = np.ascontiguousarray(values)
        else:
            block = np.array([registers[slot] for slot in slots])
            block[:, threads.span] = values
        for slot, row in zip(slots, block, strict=True):
            registers[slot] = row

    def gather(self, slots: list[int], threads: Threads) -> np.ndarray:
        """The inverse of `scatter`."""
        block = np.array([self.registers[slot] for slot in slots])
        return block if threads.everyone else np.ascontiguousarray(block[:, threads.span])

    def stamp(self) -> int:
        """Ticks the launch's clock, and returns thread 0's stamp."""
        return (self.grid.tick(self.pc) << TIME_SHIFT) | self.clocks.first_agent

    def visit(self, rank: int, who: np.ndarray) -> Cta:
        """The CTA of this cluster whose shared memory the threads `who` are about to touch."""
        other = self.neighbour(rank)
        if other is not self:
            stamp = self.stamp()
            other.visits.update({self.clocks.first_agent + thread: stamp + thread for thread in who.tolist()})
        return other

    def neighbour(self, rank: int) -> Cta:
        if not 0 <= rank < self.grid.cluster_size:
            raise Fault(f"out of bounds: a shared address of CTA {rank}, in a cluster of {self.grid.cluster_size}")
        other = self.cluster.ctas[rank]
        if not other.alive:
            raise Fault(f"an access to the shared memory of {other}, which has exited")
        return other

    def resume(self, pc: int, bits: int) -> None:
        if bits:
            self.ready[pc] = self.ready.get(pc, 0) | bits

    def give_way(self, pc: int, bits: int) -> None:
        """The threads go on from `pc` once everyone else has had a turn."""
        self.yielded[pc] = self.yielded.get(pc, 0) | bits

    def poll(self, threads: Threads, seen: bytes) -> None:
        """Ends an instruction that may be spinning: threads that saw the same as last time give way."""
        if self.polled.get((self.pc, threads.bits)) == seen:
            self.give_way(self.pc + 1, threads.bits)
        else:
            self.polled[self.pc, threads.bits] = seen
            self.resume(self.pc + 1, threads.bits)

    def waitlists(self) -> list[Waitlist]:
        named = [barrier.waiting for barrier in self.barriers.values()]
        return [*named, *(barrier.waiting for barrier in self.mbarriers.values()), self.cluster.barrier.waiting]

    def take_turn(self) -> None:
        """Runs until every thread has exited, parked or given way."""
        for pc, bits in self.yielded.items():
            self.resume(pc, bits)
        self.yielded = {}
        turn_end = self.steps + TURN_STEPS
        while self.ready:
            pc = min(self.ready)
            bits = self.ready.pop(pc)
            if self.steps > turn_end:
                self.give_way(pc, bits)
                turn_end = self.steps + TURN_STEPS
                continue
            try:
                if self.steps > self.grid.step_limit:
                    self.pc = pc
                    message = f"still running after the step limit of {self.grid.step_limit:,} instructions"
                    raise Fault(message, notes=["help: if the loop does end, raise the limit with PHOBOS_SIM_STEPS"])
                self._run_straight(pc, bits)
            except Fault as fault:
                who = describe(self.threads(bits).ids if fault.threads is None else fault.threads)
                headline = self.program.remark(self.pc, "error", f"{fault}, in {who} of {self}")
                raise KernelError("\n".join([headline, *fault.notes])) from None
            self.steps += self.pc - pc + 1

    def _run_straight(self, pc: int, bits: int) -> None:
        """Runs one group of threads until it branches, parks, or catches up with another."""
        code, group, watched = self.program.code, self.threads(bits), self.tensor_cores.watched
        stop = min(self.ready, default=len(code))
        while pc < stop:
            self.pc = pc
            instruction = code[pc]
            if (bundle := instruction.bundle) and pc + bundle.length <= stop and self._can_run(bundle, group):
                bundle.run(self, group)
                self.pc = pc = pc + bundle.length - 1
            elif instruction.plain and not watched:
                instruction.run(self, group)
            elif not self._step(instruction, group):
                return
            pc += 1
        self.resume(pc, bits)

    def _can_run(self, bundle: Bundle, group: Threads) -> bool:
        if bundle.needs_whole_warps and group.in_whole_warps != group.bits:
            return False
        return bundle.slots.isdisjoint(self.tensor_cores.watched)

    def _step(self, instruction: Instruction, group: Threads) -> bool:
        """Returns whether the whole group goes on to the next instruction."""
        pc, active = self.pc, group
        if instruction.guard is not None:
            true = to_bits(self.registers[instruction.guard])
            bits = group.bits & (~true if instruction.guard_negated else true)
            if not bits:
                return True
            active = self.threads(bits)
        skipping = group.bits ^ active.bits
        if instruction.meets and (pc in self.gathering or self._complete(instruction, active) != active.bits):
            arrived = active.bits | self.gathering.pop(pc, 0)
            complete = self._complete(instruction, self.threads(arrived))
            if complete != arrived:
                self.gathering[pc] = arrived ^ complete
            if complete != active.bits:
                self.resume(pc, complete)
                self.resume(pc + 1, skipping)
                return False
        if self.tensor_cores.watched:
            self.tensor_cores.check(self, instruction, active)
        if instruction.steers:
            self.resume(pc + 1, skipping)
        try:
            instruction.run(self, active)
        except Fault as fault:
            fault.threads = active.ids if fault.threads is None else fault.threads
            raise
        return not instruction.steers

    def _complete(self, instruction: Instruction, arrived: Threads) -> int:
        """Those of the threads who wait for nobody else."""
        if instruction.meets == "warpgroup":
            return arrived.in_whole_warpgroups
        if arrived.in_whole_warps == arrived.bits:
            return arrived.bits
        if instruction.meets == "warp":
            unlaunched = (1 << self.size) - 1 - self.launched
            return self.threads(arrived.bits | unlaunched).in_whole_warps & arrived.bits
        missing = np.packbits(self.threads(self.alive & ~arrived.bits).mask, bitorder="little").view(np.uint32)
        return to_bits(self.registers[instruction.members] & missing.repeat(WARP) == 0) & arrived.bits
