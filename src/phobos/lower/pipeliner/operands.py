"""Chooses who copies each dot's operands into shared memory, and through which pipeline.

    a = load A[k]                               s = consumer_wait
    shared = local_alloc a        becomes       shared = pipelined_load A[k], s
    acc = dot(shared, ..)                       acc = dot(shared, ..)
                                                consumer_release s                under TMA only

The first choice is a producer, with TMA. The second is the kernel's own threads, with `cp.async`. What neither can copy
is left as it is, for `ahead.prefetch`. Of an operand that is unpacked, they copy the loads that `packed` offers.

Needs: dots have their MMA atoms.
Ensures: each pipeline is declared, with the size of a stage. The number of stages is still open.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import MOST_CONSUMER_REGISTERS, registers
from phobos.dtypes import I32
from phobos.intmath import round_up
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import Loop, ancestor_in, find, in_loop, move_before, operands_if, positions, replace, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Engine, Pages, PagesAttr, Stages
from phobos.ir.gpu.ops import DecodeOp, LocalAllocOp, LocalLoadOp
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, PipelineOp, pipeline_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, memory_of, shared_layout_of, value_type
from phobos.ir.walking import enclosing
from phobos.lower.mma import atoms_reading
from phobos.lower.pipeliner.obstacles import NEEDS_PADDING, Obstacles, picked_ids
from phobos.lower.pipeliner.packed import ctas_for_unpacking, offer_packed_loads
from phobos.target import MAX_THREADS
from phobos.transforms.cleanup import remove_dead
from phobos.transforms.swap import streams_tiles

_NO_LOOP_TO_FEED = Obstacle("a producer would have no loop to feed", "see the loop's loads")
_INNER_LOOP_HAS_IT = Obstacle("an inner loop has the pipeline", "load it in the inner loop")


class _Operand(NamedTuple):
    load: ops.LoadOp
    alloc: LocalAllocOp
    unpacked_for: ops.DotOp | None = None
    pages: Pages | None = None
    has_interior: bool = False  # it is a window's, and TMA can copy it where no edge cuts it

    @property
    def is_gathered(self) -> bool:
        return not isinstance(self.load.memory, BlockArgument) and not self.pages

    @property
    def alignment_bytes(self) -> int:
        """The windows of a `dequant` are many and small, and nothing that it reads is swizzled."""
        return 128 if all(isinstance(user, DecodeOp) for user in users(self.alloc.result)) else 1024


def _places_in_stage(group: Sequence[_Operand]) -> list[int]:
    """In bytes: where each tile starts, and then the stage's size."""
    places, end = [], 0
    for operand in group:
        places.append(round_up(end, operand.alignment_bytes))
        end = places[-1] + shared_layout_of(operand.alloc.result).bytes
    return [*places, round_up(end, 1024)]


def pipeline(job: Job) -> None:
    if job.kernel.pipeline == "off":
        job.remark(None, "pipeline", "no loop prefetches: the kernel forbids it", "declined", "remove `@pipeline(off)`")
        return
    offers = {offer.alloc: offer for offer in offer_packed_loads(job)}
    obstacles, allocs = Obstacles(job), find(job.kernel.func, LocalAllocOp)
    operands = [
        _Operand(load, alloc, offers[alloc].dot if alloc in offers else None)
        for alloc in allocs
        if isinstance(load := alloc.source.owner, ops.LoadOp)
    ]
    operands = _unless(job, operands, "asynchronous copy", obstacles.to_async_copy)

    has_producer = job.target.tma and job.target.warp_specialization and job.schedule.warp_specialization
    produced = _unless(job, operands, "TMA", obstacles.to_producer) if has_producer else []
    if any(in_loop(one.load) for one in operands) and not any(in_loop(one.load) for one in produced):
        produced = _unless(job, produced, "TMA", lambda *_: _NO_LOOP_TO_FEED)
    if produced:
        _give_to_producer(job, [_with_uses_of_tma(obstacles, one) for one in produced])
    if job.target.cp_async:
        # Beside a producer, `cp.async` would bring the loop its only barrier. A small load can be prefetched.
        left = [one for one in operands if one not in produced and not (produced and one.unpacked_for)]
        left = _unless(job, left, "cp.async", lambda _, alloc: None if alloc.padded_axis is None else NEEDS_PADDING)
        _give_to_threads(job, obstacles, left)
    for offer in offers.values():
        if offer.alloc.parent:
            offer.withdraw()
        else:
            marks.UNPACKED.set(offer.dot)
    if produced:
        job.producer_threads = producer_threads(job)
    remove_dead(job)
    if job.target.cp_async:
        _note_converted(job)


def _with_uses_of_tma(obstacles: Obstacles, operand: _Operand) -> _Operand:
    load, alloc, *_ = operand
    return operand._replace(pages=obstacles.pages(load, alloc), has_interior=obstacles.can_copy_interior(load, alloc))


def _note_converted(job: Job) -> None:
    for alloc in find(job.kernel.func, LocalAllocOp):
        for load in [value.owner for value in operands_if(alloc.source, "convert")]:
            if isinstance(load, ops.LoadOp) and in_loop(load) and memory_of(load.memory).space == "global":
                message = "no asynchronous copy: it is converted on its way to the dot"
                job.remark(load, "pipeline", message, "declined", f"store it as {dtype_of(alloc.source)}")


def _unless(
    job: Job, operands: Sequence[_Operand], engine: str, why_not: Callable[[ops.LoadOp, LocalAllocOp], Obstacle | None]
) -> list[_Operand]:
    """The operands that meet no obstacle. Each of the others gets a remark."""
    accepted = []
    for operand in operands:
        if obstacle := why_not(operand.load, operand.alloc):
            job.remark(operand.load, "pipeline", f"no {engine}: {obstacle}", "declined", obstacle.cure)
        else:
            accepted.append(operand)
    return accepted


def _give_to_producer(job: Job, operands: Sequence[_Operand]) -> None:
    """Tiles that the same ops read first and last share a stage, and so a pair of mbarriers."""
    groups: dict[tuple[Operation, Operation], list[_Operand]] = {}
    for operand in operands:
        dot = operand.unpacked_for
        first, last = (dot, dot) if dot else map(_dot_after, _first_and_last_readers([operand]))
        groups.setdefault((first, last), []).append(operand)
    for group in sorted(groups.values(), key=lambda group: not in_loop(group[0].load)):
        _read_back(job, group)
        last = _dot_after(_first_and_last_readers(group)[1])
        if dot := next((one.unpacked_for for one in group if one.unpacked_for), None):
            last = dot if last.is_before_in_block(dot) else last  # by then, what was read has been used
        is_read_by_threads = any(atoms_reading(one.alloc.result) != {"wgmma"} for one in group)
        wait = _load_through_pipeline(job, "tma", group)
        release = Builder.after(last).make(ConsumerReleaseOp, [wait.pipeline, wait.stage])
        marks.READ_BY_THREADS.set(release, is_read_by_threads)


def producer_threads(job: Job) -> int:
    """A whole warpgroup if it copies by `cp.async` or has registers to hand to the others, and else one warp."""
    kernel = job.kernel
    has_room = job.target.register_trading and kernel.threads % 128 == 0 and kernel.threads + 128 <= MAX_THREADS
    is_short = registers(job, producer_threads=128).at_launch < MOST_CONSUMER_REGISTERS and not kernel.max_registers
    has_the_sm = ctas_for_unpacking(job, producer_threads=32) == 1
    return 128 if job.has_async_producer or (has_room and is_short and has_the_sm) else 32


def _give_to_threads(job: Job, obstacles: Obstacles, operands: Sequence[_Operand]) -> None:
    """A loop's tiles share a stage. Groups of copies finish in order, so of nested loops only the inner has any."""
    groups: dict[scf.ForOp, list[_Operand]] = {}
    for operand in operands:
        loop = operand.load.parent_op()
        if isinstance(loop, scf.ForOp) and not obstacles.to_running_ahead(loop, operand.load):
            groups.setdefault(loop, []).append(operand)
    for loop, group in groups.items():
        if any(other is not loop and loop.is_ancestor(other) for other in groups):
            _unless(job, group, "cp.async", lambda *_: _INNER_LOOP_HAS_IT)
        else:
            _read_back(job, group)
            _load_through_pipeline(job, "cp.async", group)


def _first_and_last_readers(group: Sequence[_Operand]) -> tuple[Operation, Operation]:
    """The first and the last op of their block that read the shared tiles. A transpose only renames a tile."""
    block = group[0].alloc.parent
    assert block
    readers = [
        ancestor_in(block, reader)
        for operand in group
        for user in users(operand.alloc.result)
        for reader in (users(user.result) if isinstance(user, ops.TransposeOp) else [user])
    ]
    readers.sort(key=positions(block).__getitem__)
    return readers[0], readers[-1]


def _dot_after(reader: Operation) -> Operation:
    """The dot for which the op only reads an operand, or else the op itself. The stage counts as in use until there."""
    takers = users(reader.result) if isinstance(reader, LocalLoadOp | DecodeOp) else []
    while isinstance(reader, DecodeOp) and len(takers) == 1 and isinstance(takers[0], ops.ElementwiseOp):
        takers = users(takers[0].result)
    is_operand = len(takers) == 1 and isinstance(takers[0], ops.DotOp) and takers[0].parent is reader.parent
    return takers[0] if is_operand else reader


def _read_back(job: Job, group: Sequence[_Operand]) -> None:
    """Where an operand is also needed in registers, has it read from the stage, and not loaded again."""
    for load, alloc, *_ in group:
        assert load.parent
        others = [user for user in users(load.result) if not isinstance(user, LocalAllocOp)]
        if others and (in_loop(load) or streams_tiles(job)) and load.result not in picked_ids(job):
            block = others[0].parent  # a branch that alone needs the tile reads it only when it is taken
            if not (block and isinstance(block.parent_op(), scf.IfOp) and all(map(block.is_ancestor, others))):
                block = load.parent
            builder = Builder.before(min((ancestor_in(block, op) for op in others), key=positions(block).__getitem__))
            builder.location = load.location
            copy = builder.make(LocalLoadOp, [alloc.result], [load.result.type]).result
            load.result.replace_uses_with_if(copy, lambda use: not isinstance(use.operation, LocalAllocOp))


def _load_through_pipeline(job: Job, engine: Engine, group: Sequence[_Operand]) -> ConsumerWaitOp:
    chosen, (first_reader, _) = _pipeline_for(job, engine, group), _first_and_last_readers(group)
    assert first_reader.parent
    order = positions(first_reader.parent)
    wait = Builder.before(first_reader).make(ConsumerWaitOp, [chosen.result], [value_type(I32)])
    for operand, offset_bytes in zip(group, _places_in_stage(group), strict=False):
        (load, alloc, *_), (reader, _) = operand, _first_and_last_readers([operand])
        builder = Builder.before(reader)
        builder.location = load.location
        attributes = {"axes": load.axes_attr, "offset_bytes": integer(offset_bytes)}
        new = builder.make(
            PipelinedLoadOp, [*load.operands, chosen.result, wait.stage], alloc.result_types, **attributes
        )
        how: str = "TMA" if engine == "tma" else engine
        if engine == "tma" and operand.is_gathered:
            how = "TMA, or at an edge by cp.async," if operand.has_interior else "the producer's cp.async"
            new.gathered, new.at_edges = UnitAttr(), UnitAttr() if operand.has_interior else None
            chosen.update(async_copies=chosen.spec.async_copies + 1)
        elif operand.pages:
            how = f"TMA, in pages of {operand.pages.rows} rows,"
            new.pages = PagesAttr(operand.pages)
            chosen.update(paged=True)
        for user in users(alloc.result):
            if isinstance(user, ops.TransposeOp) and order.get(user, len(order)) < order[reader]:
                move_before(user, reader)
        replace(alloc, new.result)
        job.remark(load, "pipeline", f"copied ahead by {how} into {shared_layout_of(new.result)}")
    return wait


def _pipeline_for(job: Job, engine: Engine, group: Sequence[_Operand]) -> PipelineOp:
    """Loops that never run together use the same TMA pipelines, which can then be deeper. So does a dot beside them."""
    load, free = group[0].load, list[PipelineOp]()
    stage_bytes = _places_in_stage(group)[-1]
    if engine == "tma" and not any(operand.is_gathered for operand in group):
        free = [other for other in job.pipelines if other.spec.in_loop and not other.spec.async_copies]
    if free and in_loop(load):
        own = _innermost_loop(load)
        waits = [op for op in find(job.kernel.func, ConsumerWaitOp) if in_loop(op)]
        busy = {pipeline_of(op) for op in waits if own.is_ancestor(op) or _innermost_loop(op).is_ancestor(own)}
        free = [other for other in free if other not in busy]
    elif free:
        first, last = _first_and_last_readers(group)
        free = [other for other in free if other.spec.stage_bytes >= stage_bytes and first is last and not last.regions]
    if not free:
        return job.add_pipeline(Stages(engine, stage_bytes, in_loop=in_loop(load)))
    nearest = min(free, key=lambda other: abs(other.spec.stage_bytes - stage_bytes))
    nearest.update(stage_bytes=max(nearest.spec.stage_bytes, stage_bytes))
    return nearest


def _innermost_loop(op: Operation) -> Operation:
    return next(outer for outer in enclosing(op) if isinstance(outer, Loop))
