"""Chooses whether a launch splits its reduction, and how. `transforms/split_reduction.py` shows what that does.

A grid leaves SMs idle in two ways. With 132 SMs:

    16 tiles     all of them are split, into 8 parts each: 128 CTAs
    18 x 8       the first 16 x 8 run whole. The 2 x 8 of the ragged wave are split, into 8 parts each.

Persistent CTAs have a better way with a ragged wave, which `lower/stream_k.py` shows. It needs no other launch.

The choice weighs rough times, which need only tell a clear gain from none. Where the tuner runs, it measures both.
It depends on the sizes, the grid and the GPU alone, so one call gives the same bits in every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from phobos.contract import Formula
from phobos.frozen import frozen
from phobos.intmath import cdiv
from phobos.options import STREAM_K, Split
from phobos.schedule.coarsening import Coarsening
from phobos.schedule.holding import Passes

# In the cycles of an SM
LAUNCH_CYCLES = 4000  # one more launch, with its ramp
WAVE_CYCLES = 1500  # filling a CTA's pipeline, and its epilogue
LOAD_CYCLES = 700  # a load that nothing hides
MERGING_CYCLES = 1000  # of an iteration that waits for a maximum, and then for all that follows from it
SM_BYTES_PER_CYCLE = 56  # what one SM can draw from L2
SUM_BYTES_PER_CYCLE = 32  # the same for partial sums, which all SMs move at once, in a short burst
MEMORY_BYTES_PER_CYCLE = 18  # from device memory, divided by the number of SMs

LEAST_GAIN = 1.1
LEAST_STREAM_K_GAIN = 1.06  # less, as it changes no bit and adds no launch
LEAST_SAVED_CYCLES = 4000  # since a split also costs the host more
MOST_PARTS = 256
MOST_WAVES = 8  # in a grid that is split, and of its parts
MOST_STREAM_K_WAVES = 17  # with more, a ragged one costs less than the least gain
MOST_TILES = 65535  # along a grid axis, with its parts or strips

# The scalars that stand for a split's numbers in a contract: its parts, and where its tiles start on each axis
PARTS = "split.parts"
FIRST_TILES = "split.x", "split.y", "split.z"

Evaluate = Callable[[Formula], int]


class Workload(TypedDict):
    """What the launcher knows of the loops that it may split. All is for one tile."""

    reduces: bool  # whether they only reduce, so that split-K can run their parts side by side
    needs_few_tiles: bool  # whether its merge or its guessed length is worth it only if half the SMs would be idle
    follows: bool  # whether it carries tiles that follow a maximum
    hands_over: bool  # whether stream-K can have one CTA start the loop and another finish it
    iterations: Formula
    busy_cycles: Formula  # in which its SM can do nothing else
    waiting_cycles: Formula  # for its loads, while other CTAs of the SM may run
    loaded_bytes: Formula
    tensors: list[str]  # those that the loops read
    sum_bytes: int
    strips: int  # how many CTAs share the fix-up
    parts_at_once: int  # how many partial sums the fix-up loads before it waits for one
    reads_grid: list[int]  # the axes along which the kernel reads `ctx.blocks`, so that its grid cannot be shortened


class Workloads(TypedDict):
    """What a launch may change about a kernel's loops, or about its CTAs."""

    reduction: Workload | None
    passes: Passes | None
    coarsening: Coarsening | None


class Machine(NamedTuple):
    sms: int
    resident: Callable[[], int]  # how many CTAs of the kernel it holds at once


@frozen
class Estimate:
    """The cycles of one launch, with or without a split."""

    workload: Workload
    grid: Sequence[int]
    sms: int
    resident: int
    iterations: int
    busy_cycles: int
    waiting_cycles: int
    fetched_bytes: float  # a tile's share of what must come from device memory

    @classmethod
    def of(
        cls, workload: Workload, grid: Sequence[int], machine: Machine, evaluate: Evaluate, tensor_bytes: int
    ) -> Estimate:
        """`tensor_bytes` are those of the workload's `tensors`."""
        formulas = workload["iterations"], workload["busy_cycles"], workload["waiting_cycles"]
        iterations, busy, waiting = map(evaluate, formulas)
        fetched_bytes = min(tensor_bytes / math.prod(grid), evaluate(workload["loaded_bytes"]))
        return cls(workload, grid, machine.sms, machine.resident(), iterations, busy, waiting, fetched_bytes)

    def whole(self, tiles: int) -> float:
        return self._loops(tiles, 1, 1.0)

    def split(self, split: Split) -> float:
        tail, tiles = split.tiles_of(self.grid), math.prod(self.grid)
        cycles = self._loops(tail, split.parts, cdiv(self.iterations, split.parts) / self.iterations)
        cycles += LAUNCH_CYCLES + self._fix_up(tail, split.parts)
        if tail < tiles:
            cycles += LAUNCH_CYCLES + self.whole(tiles - tail)
        return cycles

    def streamed(self) -> float:
        """Each CTA has an equal share of the iterations, and stores and loads what the loop carries once."""
        tiles, ctas_in_sm = math.prod(self.grid), self.resident / self.sms
        handing = 2 * ctas_in_sm * self.workload["sum_bytes"] / SUM_BYTES_PER_CYCLE + 2 * LOAD_CYCLES
        return self.whole(self.resident) * tiles / self.resident + handing

    def _loops(self, tiles: int, parts: int, share: float) -> float:
        """The cycles of `parts` CTAs for each tile, which each run `share` of its loop.

        The limit may be the SMs, the latency of the loads, or device memory.
        """
        waves = cdiv(tiles * parts, self.resident)
        busy = cdiv(tiles * parts, self.sms) * share * self.busy_cycles
        fetching = tiles * self.fetched_bytes / (MEMORY_BYTES_PER_CYCLE * self.sms)
        loading = math.hypot(waves * share * self.waiting_cycles, fetching)  # a load takes longer when memory is busy
        return max(busy, loading) + waves * WAVE_CYCLES

    def _fix_up(self, tiles: int, parts: int) -> float:
        """Storing the partial sums, and loading them."""
        strips, sum_bytes = self.workload["strips"], self.workload["sum_bytes"]
        stored_bytes = cdiv(tiles * parts, self.sms) * sum_bytes
        loaded_bytes = cdiv(tiles * strips, self.sms) * parts * sum_bytes / strips
        waits = cdiv(parts, self.workload["parts_at_once"])
        return (stored_bytes + loaded_bytes) / SUM_BYTES_PER_CYCLE + waits * LOAD_CYCLES


def choose_split(
    workload: Workload, grid: Sequence[int], machine: Machine, evaluate: Evaluate, tensor_bytes: int
) -> Split | None:
    tiles = math.prod(grid)
    if not 0 < tiles < (MOST_STREAM_K_WAVES if workload["hands_over"] else MOST_WAVES) * machine.sms:
        return None
    estimate = Estimate.of(workload, grid, machine, evaluate, tensor_bytes)
    has_few_tiles = 2 * tiles <= machine.sms
    if workload["follows"] and has_few_tiles:
        estimate = replace(estimate, waiting_cycles=estimate.waiting_cycles + estimate.iterations * MERGING_CYCLES)
    plain = estimate.whole(tiles)
    if plain < LAUNCH_CYCLES + LEAST_SAVED_CYCLES:
        return None
    found: dict[Split, float] = {}
    if workload["reduces"] and (has_few_tiles if workload["needs_few_tiles"] else tiles < MOST_WAVES * machine.sms):
        times = {split: estimate.split(split) for split in _candidates(estimate)}
        found = {split: cycles for split, cycles in times.items() if cycles < plain / LEAST_GAIN}
    if workload["hands_over"] and tiles > estimate.resident and estimate.streamed() < plain / LEAST_STREAM_K_GAIN:
        found[STREAM_K] = estimate.streamed()
    best = min(found, key=found.__getitem__, default=None)
    return best if best and found[best] < plain - LEAST_SAVED_CYCLES else None


def _candidates(estimate: Estimate) -> Iterator[Split]:
    """For the whole grid and for what its full waves leave over, the counts of parts that nearly fill some waves."""
    grid, sms, workload, iterations = estimate.grid, estimate.sms, estimate.workload, estimate.iterations
    tiles = math.prod(grid)
    cuts = [(axis, tiles // sms * sms * grid[axis] // tiles) for axis in range(3) if axis not in workload["reads_grid"]]
    for axis, whole in [(0, 0), *((axis, whole) for axis, whole in cuts if 0 < whole < grid[axis])]:
        tail = Split(1, axis, whole).tiles_of(grid)
        for ctas in (sms // 4, sms // 2, *range(sms, MOST_WAVES * sms + 1, sms)):
            parts = min(ctas // tail, iterations, MOST_PARTS)
            if parts > 1 and grid[2] * max(parts, workload["strips"]) <= MOST_TILES:
                yield Split(cdiv(iterations, cdiv(iterations, parts)), axis, whole)  # so that no part is empty
