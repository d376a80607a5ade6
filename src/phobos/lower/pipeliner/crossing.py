"""Lets the loads of a persistent kernel run on through its grid barriers.

At a barrier every CTA drains its loads, waits for the slowest, and then waits for memory again. But weights do not
depend on any barrier. So a producer brings them, through pipelines that all the loops share. It takes no part in the
barriers, and is as far ahead as there are stages, whichever loop those belong to:

    producer    A0 A1 A2 B0 B1 B2       B3 B4 B5 C0 C1 ..
    consumers      A0 A1 A2  barrier    B0 B1 B2 B3 B4 B5  barrier    C0 C1 ..

It is exact for a tensor that the kernel never writes. The stages take most of an SM's shared memory, so it is only for
kernels whose grid the launcher chooses.

Needs: the dots have their pipelines.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr

from phobos.analysis.job import Job
from phobos.analysis.resources import LEAST_SPECIALIZED_REGISTERS, registers, shared_bytes_for_pipelines
from phobos.intmath import round_up
from phobos.ir.editing import ancestor_in, find, move_before, positions, users
from phobos.ir.gpu.attributes import Pieces, Stages
from phobos.ir.gpu.pipelines import ConsumerWaitOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.threads import GridBarrierOp
from phobos.ir.types import bytes_of, dtype_of, shape_of
from phobos.ir.walking import enclosing
from phobos.layout.boxes import MOST_ELEMENTS, boxes_of
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeliner.obstacles import Obstacles
from phobos.lower.pipeliner.operands import producer_threads
from phobos.lower.pipeliner.streams import after_arithmetic, buffer_for, stream
from phobos.target import KB, MAX_THREADS

LEAST_TILE_BYTES = 4 * KB  # a smaller one costs more in waits than it takes to load
LEAST_STAGES = 2


def stream_through_barriers(job: Job) -> None:
    if not _may_stream(job):
        return
    obstacles = Obstacles(job)
    pipelines = [one for one in job.pipelines if one.by_tma and one.spec.in_loop]
    for loop in find(job.kernel.func, scf.ForOp):
        # Each load of an iteration holds a stage, so each needs a pipeline that the others do not use.
        free = sorted(pipelines, key=lambda one: -one.spec.stage_bytes)
        for load, buffer in _loads_of(job, obstacles, loop):
            size = round_up(buffer.bytes, KB)
            growth = max(0, size - free[0].spec.stage_bytes) if free else size
            if not _fits(job, growth):
                cure = "load less in each iteration"
                job.remark(load, "pipeline", "it stops at grid barriers: its stages do not fit", "declined", cure)
                continue
            if not free:
                free.append(job.add_pipeline(Stages("tma", size)))
                pipelines += free
            pipeline = free.pop(0)
            pipeline.update(stage_bytes=max(size, pipeline.spec.stage_bytes))
            job.remark(load, "pipeline", "copied ahead by TMA, through grid barriers too")
            readers = [ancestor_in(loop.body.block, user) for user in users(load.result)]
            move_before(load, min(readers, key=positions(loop.body.block).__getitem__))
            stream(load, pipeline, Pieces(-1, buffer), after_arithmetic(load)).crossing = UnitAttr()
            job.producer_threads = producer_threads(job)


def _may_stream(job: Job) -> bool:
    kernel, target = job.kernel, job.target
    if not (job.schedule.stream_through_barriers and target.tma and target.warp_specialization):
        return False
    if job.options.ahead_of_time or kernel.pipeline == "off" or job.has_async_producer:
        return False
    has_registers = registers(job, producer_threads=32).at_launch >= LEAST_SPECIALIZED_REGISTERS
    has_room = kernel.threads + 32 <= MAX_THREADS and has_registers
    return has_room and kernel.persistent and not kernel.blocks and bool(find(kernel.func, GridBarrierOp))


def _fits(job: Job, more_bytes: int) -> bool:
    stage_bytes = sum(pipeline.spec.stage_bytes for pipeline in job.pipelines) + more_bytes
    return stage_bytes * (job.kernel.pipeline_depth or LEAST_STAGES) <= shared_bytes_for_pipelines(job)


def _loads_of(job: Job, obstacles: Obstacles, loop: scf.ForOp) -> list[tuple[ops.LoadOp, SharedLayout]]:
    """The largest first. A loop around a barrier prefetches by itself, and one around a dot has its own pipelines."""
    nest = [loop, *(outer for outer in enclosing(loop) if not find(outer, GridBarrierOp))]
    has_dot = any(isinstance(op, ConsumerWaitOp) for op in nest[-1].walk())
    if find(loop, GridBarrierOp) or has_dot or any(map(flags.VARYING.of, nest)):
        return []
    found = []
    for load in [op for op in loop.body.block.ops if isinstance(op, ops.LoadOp)]:
        is_large = bytes_of(load.result) >= LEAST_TILE_BYTES
        if is_large and job.effects.read_only(load.memory) and obstacles.can_stream(load):
            found.append((load, _buffer(load)))
    boxed = [(load, buffer) for load, buffer in found if boxes_of(shape_of(load.result), buffer)]
    return sorted(boxed, key=lambda pair: -pair[1].bytes)


def _buffer(load: ops.LoadOp) -> SharedLayout:
    """Long rows go in the widest boxes, with no swizzle: the lanes of a warp read along them."""
    shape = shape_of(load.result)
    if shape[-1] % MOST_ELEMENTS:
        return buffer_for(load)
    return replace(SharedLayout.plain(shape, dtype_of(load.result).bytes), panel=MOST_ELEMENTS)
