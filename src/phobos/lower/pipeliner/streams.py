"""Has the producer also bring the tiles that end up in registers, such as a bias or a tile to add to."""

from __future__ import annotations

import dataclasses
import math
from itertools import takewhile

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import least_pipeline_bytes, shared_bytes_for_pipelines
from phobos.dtypes import I32
from phobos.intmath import round_up
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    ancestor_in,
    closure,
    contracted_factors,
    find,
    in_loop,
    is_pure,
    move_before,
    positions,
    replace,
    terminator,
    users,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Pieces, PiecesAttr, Stages
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelineOp, StreamedLoadOp, pipeline_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, layout_of, shape_of, value_type
from phobos.ir.walking import enclosing
from phobos.layout.boxes import MOST_ELEMENTS, boxes_of
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeliner.obstacles import Obstacles, picked_ids
from phobos.transforms.swap import streams_tiles

MOST_PIECES = 4


def stream_loads(job: Job) -> None:
    """In a loop that has a TMA pipeline, gives each other load one of its own, as long as two stages of all fit.

    If no dot stands in a loop, that loop is the one of a persistent CTA over its tiles.
    """
    if not job.schedule.stream_loop_loads or job.has_async_producer:
        return
    obstacles, is_one_loop = Obstacles(job), streams_tiles(job)
    blocks = [op.parent for op in find(job.kernel.func, ConsumerWaitOp) if pipeline_of(op).by_tma]
    for load in find(job.kernel.func, ops.LoadOp):
        if (
            load.parent not in blocks
            or not (in_loop(load) or is_one_loop)
            or not isinstance(load.memory, BlockArgument)
        ):
            continue
        is_column = shape_of(load.result)[COL] == 1
        if is_column and load.result in picked_ids(job):
            continue
        plain = _along_rows(job, obstacles.bounds, load)
        if stages := _stages_for(job, obstacles, plain):
            assert plain.parent
            buffer, readers = buffer_for(plain), [ancestor_in(plain.parent, user) for user in _readers_of(plain)]
            move_before(plain, min(readers, key=positions(plain.parent).__getitem__))
            job.remark(plain, "pipeline", f"copied ahead by TMA into {buffer}")
            # A column takes few registers. Released at once, it has its fence while the MMAs before it run.
            release_before = plain.next_op if is_column and plain.next_op else terminator(plain.parent)
            release_before = release_before if in_loop(plain) else after_arithmetic(plain)
            stream(plain, job.add_pipeline(stages), Pieces(COL, buffer), release_before)
        elif is_column and plain is not load:  # as a row it would seem too large to prefetch
            (transpose,) = users(plain.result)
            replace(transpose, Builder.before(plain).load(plain.memory, plain.offsets, plain.lengths, plain.axes[::-1]))
            plain.detach()
            plain.erase()


def _stages_for(job: Job, obstacles: Obstacles, load: ops.LoadOp) -> Stages | None:
    """A pipeline of its own, if TMA can bring the tile and there is room."""
    if not obstacles.can_stream(load):
        return None
    buffer = buffer_for(load)
    stages = Stages("tma", round_up(buffer.bytes, buffer.alignment_bytes), in_loop=in_loop(load))
    fits = least_pipeline_bytes(job, [stages]) <= shared_bytes_for_pipelines(job)
    return stages if fits and boxes_of(shape_of(load.result), buffer) else None


def _readers_of(load: ops.LoadOp) -> list[Operation]:
    """The ops that read the tile. A multiplication that is contracted into one of them counts too.

    It is the same instruction, and may be what waits for an MMA.
    """
    direct = users(load.result)
    operands = [operand.owner for user in direct for operand in user.operands if contracted_factors(operand)]
    later = [op for op in operands if isinstance(op, Operation) and op.parent is load.parent]
    return [*direct, *(op for op in later if load.is_before_in_block(op))]


def stream_epilogue_loads(job: Job) -> None:
    """Sends the loads before and after a loop through that loop's pipeline, so that nothing waits for them.

    A tile that is larger than a stage is cut into pieces, which take one stage each. That needs its layout.
    """
    pipelines = [one for one in job.pipelines if one.by_tma and one.spec.in_loop]
    pipelines = [one for one in pipelines if one.spec.readers == "threads"]  # else they would hold up the issuer
    if not job.schedule.stream_epilogue_loads or not pipelines:
        return
    obstacles = Obstacles(job)
    held_bytes = sum(one.spec.stage_bytes for one in job.pipelines if not one.spec.in_loop)
    fitting = (shared_bytes_for_pipelines(job) - held_bytes) // sum(one.spec.stage_bytes for one in pipelines)
    most_stages = min(MOST_PIECES, job.kernel.pipeline_depth or fitting)
    for wait in find(job.kernel.func, ConsumerWaitOp):
        pipeline, nest = pipeline_of(wait), takewhile(lambda outer: isinstance(outer, scf.ForOp), enclosing(wait))
        for loop in nest if pipeline in pipelines else ():
            _stream_run(obstacles, _beside(loop, "prev_op")[::-1], pipeline, most_stages)
            _stream_run(obstacles, _beside(loop, "next_op"), pipeline, most_stages)


def _stream_run(obstacles: Obstacles, run: list[Operation], pipeline: PipelineOp, most_stages: int) -> None:
    """The loads of one run of ops may all hold their stages at once."""
    used = sum(len(op.stages) for op in run if isinstance(op, StreamedLoadOp) and pipeline_of(op) is pipeline)
    for load in [op for op in run if isinstance(op, ops.LoadOp)]:
        pieces = _cut(load, pipeline.spec.stage_bytes) if obstacles.can_stream(load) else None
        count = len(pieces.shapes(shape_of(load.result))) if pieces else 0
        if pieces and used + count <= most_stages:
            used += count
            pipeline.needs_stages(used)
            obstacles.job.remark(load, "pipeline", f"copied ahead by TMA, in {count} of the loop's stages")
            _wait_before_factors(load)
            stream(load, pipeline, pieces, after_arithmetic(load))


def _wait_before_factors(load: ops.LoadOp) -> None:
    """A wait ends a basic block. Between `a * b` and the FMA that takes it in, it would have both factors held."""
    earlier = list(takewhile(lambda op: is_pure(op) or isinstance(op, ops.LoadOp), _beside(load, "prev_op")))
    products = [op.results[0] for op in earlier if contracted_factors(op.results[0])]
    if any(user not in earlier for product in products for user in users(product)):
        sources = closure(load.operands)
        Builder.after(load).move(*(op for op in reversed(earlier) if op.results[0] not in sources))


def _beside(loop: Operation, direction: str) -> list[Operation]:
    """The ops up to the nearest other loop or branch."""
    found, op = [], getattr(loop, direction)
    while op and not op.regions:
        found.append(op)
        op = getattr(op, direction)
    return found


def _along_rows(job: Job, bounds: Bounds, load: ops.LoadOp) -> ops.LoadOp:
    """The load, or if it transposes its slice, one that does not, with a transpose after it."""
    if len(load.axes) != 2 or width_of(job, bounds, load).axis != ROW:
        return load
    builder = Builder.before(load)
    plain = builder.load(load.memory, load.offsets, load.lengths, load.axes[::-1])
    replace(load, builder.transpose(plain))
    assert isinstance(plain.owner, ops.LoadOp)
    return plain.owner


def buffer_for(load: ops.LoadOp) -> SharedLayout:
    (rows, cols), element_bytes = shape_of(load.result), dtype_of(load.result).bytes
    if rows == 1 and cols <= MOST_ELEMENTS:
        return SharedLayout.plain((rows, cols), element_bytes)
    return SharedLayout.swizzled((round_up(rows, 8), cols), element_bytes, COL)


def _cut(load: ops.LoadOp, stage_bytes: int) -> Pieces | None:
    shape, layout = shape_of(load.result), layout_of(load.result)
    whole = buffer_for(load)
    padded = whole.shape
    found = []
    for axis, unit in (COL, whole.panel), (ROW, 8):
        step = math.lcm(unit, layout.thread_period(axis), layout.run(axis))
        length = min(padded[axis], stage_bytes * padded[axis] // whole.bytes // step * step)
        if whole.bytes <= stage_bytes:
            length = padded[axis]
        if not length:
            continue
        room = list(padded)
        room[axis] = length
        pieces = Pieces(axis, dataclasses.replace(whole, shape=tuple(room)))
        if pieces.are_boxes(shape):
            found.append(pieces)
    return min(found, key=lambda pieces: len(pieces.shapes(shape)), default=None)


def after_arithmetic(load: Operation) -> Operation:
    """Where to release the stages, so that ptxas need not hold the whole tile in registers at once."""
    end = load.next_op
    while end and (is_pure(end) or isinstance(end, ops.LoadOp)):
        end = end.next_op
    assert end
    return end


def stream(load: ops.LoadOp, pipeline: PipelineOp, pieces: Pieces, release_before: Operation) -> StreamedLoadOp:
    results = [load.result.type, *(value_type(I32) for _ in pieces.shapes(shape_of(load.result)))]
    operands = [*load.operands, pipeline.result]
    new = Builder.before(load).make(StreamedLoadOp, operands, results, axes=load.axes_attr, pieces=PiecesAttr(pieces))
    for stage in new.stages:
        marks.READ_BY_THREADS.set(Builder.before(release_before).make(ConsumerReleaseOp, [pipeline.result, stage]))
    replace(load, new.result)
    return new
