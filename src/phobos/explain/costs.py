"""Ranks what holds a kernel back. Each cost has a cure, and about the cycles that it adds to `Effort.least`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from xdsl.ir import Operation

from phobos.explain.effort import ACCESS_CYCLES, Effort
from phobos.explain.facts import Fact, count, memory_name, tile_name
from phobos.explain.listings import Place
from phobos.explain.waste import padding, short_elements
from phobos.frozen import frozen
from phobos.ir.editing import Loop, find, in_loop, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import ConvertLayoutOp, JoinOp, LocalAllocOp, SpliceOp
from phobos.ir.gpu.pipelines import PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import bytes_of, dtype_of, elements_of, is_tile, memory_of
from phobos.ir.walking import enclosing
from phobos.lower.left_operands import cure_for_trip
from phobos.schedule.splits import LOAD_CYCLES, SM_BYTES_PER_CYCLE
from phobos.target import VECTOR_BYTES
from phobos.toolkit import Resources

MOST_COSTS = 3
LEAST_SHARE = 0.08  # of the estimated time

ENOUGH_BYTES = 32 * 1024  # under way in each SM, to keep device memory busy
SHARED_BYTES_PER_CYCLE = 128
BARRIER_CYCLES = 40
SLOW_CONVERSIONS_PER_CYCLE = 16
_SLOW_CONVERSION = re.compile(r"cvt\..*(\.b?f\d+\.[su]\d+|\.[su]\d+\.b?f\d+|\.f64(\.f32)?)$")


@frozen
class Cost:
    kind: str
    place: Place | None  # None for the launch as a whole
    message: str
    cure: str
    cycles: float


def main_costs(effort: Effort, facts: Sequence[Fact], used: Resources | None) -> list[Cost]:
    """The largest costs, in order. Those of one kind count together, under the words of their largest."""
    declined = [fact for fact in facts if fact.level in ("declined", "warning") and fact.help]
    found = [
        *_narrow_accesses(effort, declined),
        *(Cost("narrow accesses", effort.kernel.place(one.op), *one[1:]) for one in short_elements(effort)),
        *(Cost("padding", effort.kernel.place(one.op), *one[1:]) for one in padding(effort)),
        *_repeated_loads(effort, declined),
        *_trips_through_shared_memory(effort, facts),
        *_slow_conversions(effort),
        *_arithmetic(effort),
        *_slow_dots(effort, declined),
        *_spills(effort, declined, used),
    ]
    found = [*_with_idle_sms(effort, found), *_waits_for_loads(effort, declined), *_waits_outside_loops(effort)]
    kinds: dict[str, list[Cost]] = defaultdict(list)
    for cost in sorted(found, key=lambda cost: -cost.cycles):
        if cost.cycles > 0:
            kinds[cost.kind].append(cost)
    merged = [replace(costs[0], cycles=sum(cost.cycles for cost in costs)) for costs in kinds.values()]
    least_cycles = LEAST_SHARE * (effort.least + sum(cost.cycles for cost in merged))
    return sorted((cost for cost in merged if cost.cycles >= least_cycles), key=lambda cost: -cost.cycles)[:MOST_COSTS]


def _from(fact: Fact, kind: str, cycles: float) -> Cost:
    return Cost(kind, fact.place, fact.message, fact.help or "", cycles)


def _with_idle_sms(effort: Effort, costs: list[Cost]) -> list[Cost]:
    """What would go if the work were spread evenly over all SMs is charged to the grid, and not to these costs."""
    job, ctas, sms = effort.kernel.job, effort.ctas, effort.sms
    if not effort.launch or not ctas or job.schedule.split or job.kernel.persistent:
        return costs
    used = ctas / (effort.ctas_in_sm * sms)
    added = sum(max(cost.cycles, 0) for cost in costs)
    cycles = min(effort.least - effort.memory, (1 - used) * effort.least) + (1 - used) * added
    if ctas < sms:
        kind, message, cure = "too few CTAs", f"{count(ctas, 'CTA')} for {sms} SMs", "give each CTA a smaller tile"
    else:
        kind, message = "a ragged wave", f"the last {ctas % sms} of {ctas} CTAs leave the rest of {sms} SMs idle"
        cure = f"choose tiles whose number is just under a multiple of {sms}, or smaller ones"
    if obstacle := job.split_obstacle:
        message += f", and its loop cannot be split: {obstacle}"
        cure += f"; or {obstacle.cure}"
    return [Cost(kind, None, message, cure, cycles), *(replace(cost, cycles=used * cost.cycles) for cost in costs)]


def _narrow_accesses(effort: Effort, declined: Sequence[Fact]) -> Iterator[Cost]:
    kernel = effort.kernel
    for fact in declined:
        if (name := fact.details.get("memory")) is None:
            continue
        for op in effort.accesses:
            if kernel.place(op)[:2] != fact.place[:2] or memory_name(kernel.job, op.memory) != f"`{name}`":
                continue
            moved_bytes = effort.runs(op) * bytes_of(op.tile)
            if fact.topic == "sectors":
                wasted = 32 * fact.details["sectors"] / fact.details["used_bytes"] - 1
                yield _from(fact, "narrow accesses", wasted * moved_bytes / SM_BYTES_PER_CYCLE)
            else:
                accesses = moved_bytes / 32 * (1 / fact.details["width_bytes"] - 1 / VECTOR_BYTES)
                yield _from(fact, "narrow accesses", accesses * ACCESS_CYCLES)


def _repeated_loads(effort: Effort, declined: Sequence[Fact]) -> Iterator[Cost]:
    """Slices that overlap, as a stencil's do, or that two loops both pass over."""
    kernel = effort.kernel
    loads = [op for op in effort.accesses if isinstance(op, ops.LoadOp | StreamedLoadOp)]
    loads = [op for op in loads if not any(isinstance(user, SpliceOp) for user in users(op.results[0]))]
    overlapping, passes = dict[ops.SliceOp, ops.SliceOp](), dict[ops.SliceOp, ops.SliceOp]()
    for a, b in combinations(loads, 2):
        if a.memory is not b.memory or a.lengths != b.lengths:
            continue
        gaps = [kernel.bounds.difference(*pair) for pair in zip(a.offsets, b.offsets, strict=True)]
        overlap = all(not gap.terms and abs(gap.constant) < n for gap, n in zip(gaps, a.lengths, strict=True))
        if a.parent is b.parent and overlap:
            overlapping.setdefault(b, a)
        elif in_loop(a) and in_loop(b) and _places(effort, a) != _places(effort, b) and not _share_loop(a, b):
            passes.setdefault(b, a)
    for load in overlapping:
        message = f"slices of {memory_name(kernel.job, load.memory)} overlap, and each is loaded whole"
        cure = "they load as one if they differ on an outer axis: make that long, with 8 bytes a thread in the others"
        yield Cost("repeated loads", kernel.place(load), message, cure, _load_cycles(effort, load))
    for load, first in passes.items():
        _, first_loop = _places(effort, first)
        message = f"{memory_name(kernel.job, load.memory)} is read again, after the loop of line {first_loop.line}"
        cure = "give each CTA so little of it that it can be held in registers, or at least stays in L2"
        if fact := next((fact for fact in declined if fact.topic == "passes"), None):
            message, cure = f"{message}, and is not held: {fact.message.partition(': ')[2]}", fact.help or cure
        yield Cost("repeated loads", _places(effort, load)[1], message, cure, 2 * _load_cycles(effort, load))


def _places(effort: Effort, load: ops.SliceOp) -> tuple[Place, Place]:
    """Its own and its loop's. Loads in a function have one place, wherever it is called."""
    loop = next(outer for outer in enclosing(load) if isinstance(outer, Loop))
    return effort.kernel.place(load), effort.kernel.place(loop)


def _load_cycles(effort: Effort, load: ops.SliceOp) -> float:
    return effort.runs(load) * bytes_of(load.tile) / SM_BYTES_PER_CYCLE


def _share_loop(a: Operation, b: Operation) -> bool:
    return any(isinstance(loop, Loop) and loop.is_ancestor(b) for loop in enclosing(a))


def _waits_for_loads(effort: Effort, declined: Sequence[Fact]) -> Iterator[Cost]:
    """By Little's law: a loop runs no faster than the loads that it has under way can arrive."""
    kernel, loops = effort.kernel, defaultdict[Operation, list[ops.SliceOp]](list)
    for op in effort.accesses:
        if op.results and in_loop(op):
            loops[next(loop for loop in enclosing(op) if isinstance(loop, Loop))].append(op)
    for loop, loads in loops.items():
        slowest = min(loads, key=lambda load: (_stages(load), -bytes_of(load.tile)))
        cycles = effort.runs(slowest) * LOAD_CYCLES / (_stages(slowest) * effort.resident) - effort.least
        under_way = effort.resident * sum(_stages(load) * bytes_of(load.tile) for load in loads)
        places = {kernel.place(op) for op in (loop, *loads)} | {kernel.start}
        reasons = [fact for fact in declined if fact.topic in ("pipeline", "stages") and fact.place in places]
        if reason := next((fact for fact in reasons if "ahead" in fact.message or "prefetch" in fact.message), None):
            yield _from(reason, "no prefetch", cycles + effort.least)  # nothing runs meanwhile
        elif under_way < ENOUGH_BYTES:
            message = f"each iteration waits for its loads, of which an SM has only {under_way} bytes under way"
            cure = "load more in each iteration, as one tile for several steps, or have more CTAs"
            yield Cost("little prefetch", kernel.place(slowest), message, cure, cycles)


def _waits_outside_loops(effort: Effort) -> Iterator[Cost]:
    """Each CTA waits once for what no producer brings. Only the other CTAs of its SM hide that."""
    loads = [op for op in effort.accesses if isinstance(op, ops.LoadOp)]
    under_way = effort.resident * sum(bytes_of(load.tile) for load in loads)
    if not loads or any(map(in_loop, effort.accesses)) or effort.ctas_in_sm <= effort.resident:
        return
    life_cycles = 2 * LOAD_CYCLES  # it takes about as long again to start and to end
    cycles = effort.ctas_in_sm * life_cycles / effort.resident - (0 if effort.dots else effort.least)
    if under_way < ENOUGH_BYTES:
        largest, ctas = max(loads, key=lambda load: bytes_of(load.tile)), count(effort.resident, "CTA")
        message = f"each CTA waits for its loads, and an SM, which holds {ctas}, has only {under_way} bytes under way"
        cure = "give each CTA a larger tile, or fewer threads so that more CTAs fit"
        yield Cost("little prefetch", effort.kernel.place(largest), message, cure, cycles)


def _stages(load: ops.SliceOp) -> int:
    return pipeline_of(load).spec.stages if isinstance(load, PipelinedLoadOp | StreamedLoadOp) else 1


def _trips_through_shared_memory(effort: Effort, facts: Sequence[Fact]) -> Iterator[Cost]:
    kernel, kind = effort.kernel, "a trip through shared memory"
    for op in kernel.ops:
        barriers, moved_bytes = 2, 0
        if isinstance(op, ConvertLayoutOp | ops.ReshapeOp | LocalAllocOp) and marks.BUFFER.get(op):
            moved_bytes = 2 * bytes_of(op.source)
            message, cure = _why_shared(effort, op, facts)
        elif isinstance(op, ops.SliceOp | ops.GatherOp) and memory_of(op.memory).space == "shared":
            if isinstance(op.memory.owner, ops.AllocOp) and flags.SHARED_HALO.of(op.memory.owner):
                continue  # it is the compiler's own, and spares larger loads
            tile = op.tile if isinstance(op, ops.SliceOp) else op.result
            barriers, moved_bytes = 1, bytes_of(tile)
            message = f"{tile_name(tile)} is indexed, so it passes through a tile in shared memory"
            cure = "index it only at constant positions, by which it stays in registers, or less often"
        elif isinstance(op, ops.ReduceOp | CombiningOp | JoinOp) and marks.BUFFER.get(op) and in_loop(op):
            barriers, message = 4, f"in each iteration, warps meet to reduce to {tile_name(op.results[0])}"
            cure = "give each warp rows of its own, or combine tiles in the loop and reduce once after it"
        else:
            continue
        cycles = moved_bytes / SHARED_BYTES_PER_CYCLE + barriers * BARRIER_CYCLES / effort.resident
        yield Cost(kind, kernel.place(op), message, cure, effort.runs(op) * cycles)
    for fact in facts:
        if fact.topic == "banks" and fact.help:
            passes = (fact.details["passes"] - fact.details["least"]) * kernel.job.warps
            yield _from(fact, "bank conflicts", effort.runs_at(fact.place) * passes)


def _why_shared(
    effort: Effort, op: ConvertLayoutOp | ops.ReshapeOp | LocalAllocOp, facts: Sequence[Fact]
) -> tuple[str, str]:
    place, tile = effort.kernel.place(op), tile_name(op.source)
    if isinstance(op, ops.ReshapeOp):
        return f"{tile} takes its new shape in shared memory", "keep the last axis as it is, or load it in that shape"
    if isinstance(op, ConvertLayoutOp):
        said = [fact.message for fact in facts if fact.place == place and fact.details.get("through_shared")]
        return next(iter(said), f"{tile} changes its layout"), "load and store it along one axis, with no transpose"
    places = {place, effort.kernel.place(op.source.owner)} if isinstance(op.source.owner, Operation) else {place}
    for fact in facts:
        if fact.place in places and fact.message.partition("`: ")[2].startswith("no asynchronous copy") and fact.help:
            return fact.message, fact.help
    return f"{tile} is written to shared memory for a dot", cure_for_trip(effort.kernel.job, op)


def _slow_conversions(effort: Effort) -> Iterator[Cost]:
    kernel = effort.kernel
    for op in find(kernel.job.kernel.func, ops.ElementwiseOp):
        if op.fn.data != "convert" or not is_tile(op.result):
            continue
        source, target = dtype_of(op.args[0]), dtype_of(op.result)
        if source.is_float == target.is_float and 64 not in (source.bits, target.bits):
            continue
        if any(_SLOW_CONVERSION.match(code.opcode) for code in kernel.emitted(op, "cvt.")):
            message = f"{tile_name(op.args[0])} becomes {target} at an eighth of the rate of other arithmetic"
            cure = "convert after summing, or store the values as floats"
            if target.is_float and not source.is_float:
                cure = "mask or shift the integers so that their range is known to be small, or " + cure
            cycles = effort.runs(op) * elements_of(op.result) / SLOW_CONVERSIONS_PER_CYCLE
            yield Cost("a costly conversion", kernel.place(op), message, cure, cycles - effort.least / 2)


def _arithmetic(effort: Effort) -> Iterator[Cost]:
    kernel, lines = effort.kernel, defaultdict[Place, float](float)
    for op in kernel.ops:
        if not isinstance(op, ops.DotOp):
            lines[Place(*kernel.place(op)[:2])] += effort.arithmetic([op])
    if effort.elementwise > effort.least:
        place = max(lines, key=lines.__getitem__)
        message = (
            f"elementwise work outweighs loads and dots, and {lines[place] / effort.elementwise:.0%} of it is here"
        )
        cure = "take fewer steps for each element: move what repeats out of the loop, or apply it to a smaller tile"
        yield Cost("arithmetic", place, message, cure, effort.elementwise - effort.least)


def _slow_dots(effort: Effort, declined: Sequence[Fact]) -> Iterator[Cost]:
    """These count only as far as the dots, and not memory, set the pace."""
    for fact in declined:
        if fact.topic == "overlap":
            yield _from(fact, "no overlap", min(effort.dots + effort.elementwise - effort.least, effort.elementwise))
        elif fact.topic == "dot" and fact.message.startswith(("no wgmma", "no tcgen05")):
            yield _from(fact, "a slow dot", 1.5 * effort.dots - effort.least)
        elif fact.topic == "dot" and "tensor cores" in fact.message:
            yield _from(fact, "a slow dot", 8 * effort.dots - effort.least)


def _spills(effort: Effort, declined: Sequence[Fact], used: Resources | None) -> Iterator[Cost]:
    """ptxas does not say where it spills. It is taken to be where the registers are fullest."""
    spilled_bytes = used.spill_store_bytes + used.spill_load_bytes if used else 0
    for fact in declined:
        if fact.topic == "spills" or (fact.topic == "registers" and fact.level == "warning"):
            moved_bytes = effort.runs_at(fact.place) * spilled_bytes * effort.kernel.job.kernel.threads
            yield _from(fact, "spills", moved_bytes / SHARED_BYTES_PER_CYCLE if used else effort.least)
