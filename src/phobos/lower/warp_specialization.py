"""Splits a kernel that has TMA pipelines into two roles: a producer, which issues the copies, and the consumers.

                                            warp_specialize
    for k:                                    role (the kernel's warps)          role (one warp, or a warpgroup)
        s = consumer_wait                       for k:                             elect: for k:
        a = pipelined_load A[k], s                  s = consumer_wait                  s = producer_acquire
        acc = mma(a, acc)                           acc = mma(stage_tile s, acc)       tma_load A[k] to stage_tile s
        consumer_release s                          consumer_release s
    store acc                                   store acc

The producer runs the kernel's own loops and branches, cut down to what decides where and when it copies. So both
roles pass through each pipeline in the same order. `phobos.ir.gpu.pipelines` has the protocol between them.

Needs: the pipelines have their stages, and the producer can compute all that it needs by itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.analysis.pressure import crowds_dots
from phobos.analysis.resources import registers
from phobos.dtypes import BOOL, I32, I64
from phobos.ir.builder import Builder, flag, integer, integers
from phobos.ir.editing import find, replace, users
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.pipelines import (
    AsyncWaitOp,
    ConsumerReleaseOp,
    ConsumerWaitOp,
    InitPipelinesOp,
    PipelinedLoadOp,
    PipelineOp,
    ProducerAcquireOp,
    ProducerCommitOp,
    ProducerTailOp,
    StageTileOp,
    StreamedLoadOp,
    TmaLoadOp,
    pipeline_of,
)
from phobos.ir.gpu.roles import ElectOp, RoleOp, SetRegistersOp, WarpSpecializeOp
from phobos.ir.tile.ops import WindowOp
from phobos.ir.types import Shape, dtype_of, memory_of, shape_of, shared_layout_of, value_type
from phobos.ir.walking import root_of
from phobos.layout.boxes import boxes_of
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeliner.ahead import async_copy, stage_tile
from phobos.lower.pipeliner.obstacles import producer_inputs
from phobos.lower.role_slices import RoleSlice
from phobos.lower.tile_scheduler import for_each_tile, reload_thread_id


def specialize_warps(job: Job) -> None:
    """Also puts what each role runs under the tile scheduler, as it does with the body of any other kernel."""
    body = job.kernel.body
    *work, end = (op for op in body.ops if not isinstance(op, PipelineOp))
    pipelines = [pipeline for pipeline in job.pipelines if pipeline.by_tma]
    builder = Builder.before(end).at(job.kernel.span)
    if not pipelines:
        with for_each_tile(job, builder):
            builder.move(*work)
        return

    producer = Block()
    _Producer(job, pipelines).build(Builder(producer).at(job.kernel.span), work)
    _expand_consumer(job)
    reload_thread_id(job)
    *work, end = (op for op in body.ops if not isinstance(op, PipelineOp))
    builder.make(InitPipelinesOp, [pipeline.result for pipeline in pipelines])
    with builder.region_op(WarpSpecializeOp):
        with builder.region_op(RoleOp, warps=integer(job.warps)):
            _build_consumer(job, builder, work)
        with builder.region_op(RoleOp, warps=integer(job.producer_threads // 32)):
            builder.move(*producer.ops)


def _build_consumer(job: Job, builder: Builder, work: Sequence[Operation]) -> None:
    has_ping_pong = bool(find(job.kernel.func, gpu.PingPongOp))
    has_tma_store = bool(find(job.kernel.func, gpu.TmaStoreOp))
    if (budget := registers(job)).are_traded:
        builder.make(SetRegistersOp, direction=StringAttr("inc"), count=integer(budget.consumer))
    if has_ping_pong:  # the last warpgroup passes to the first, which puts the token in play
        with builder.when(_warp_is(builder, "ge", job.warps - 4)):
            builder.make(gpu.PingPongOp, action=StringAttr("pass"))
    with for_each_tile(job, builder):
        builder.move(*work)
    if has_ping_pong:  # and the first takes the pass that is left over
        with builder.when(_warp_is(builder, "lt", 4)):
            builder.make(gpu.PingPongOp, action=StringAttr("wait"))
    if has_tma_store:  # shared memory must outlive the reads of TMA
        builder.make(gpu.TmaStoreWaitOp, until=StringAttr("read"))


def _warp_is(builder: Builder, comparison: str, number: int) -> SSAValue:
    return builder.elementwise(comparison, builder.context("warp", I32), builder.constant(number, I32))


def _piece_tile(builder: Builder, load: StreamedLoadOp, shape: tuple[int, ...], stage: SSAValue) -> SSAValue:
    kind = value_type(dtype_of(load.result), shape, load.pieces.data.buffer)
    return builder.make(StageTileOp, [load.pipeline, stage], [kind], offset_bytes=integer(0)).result


def _is_released_last(load: StreamedLoadOp) -> bool:
    """Whether no arithmetic of its block follows the release of its stage."""
    (release,) = users(load.stages[0])
    following: Operation | None = release
    while isinstance(following, ConsumerReleaseOp | gpu.MmaWaitOp):
        following = following.next_op
    return release.parent is load.parent and isinstance(following, scf.YieldOp)


def _releases_from(op: Operation | None) -> Iterator[ConsumerReleaseOp]:
    """This release, and those that follow it directly."""
    while isinstance(op, ConsumerReleaseOp):
        yield op
        op = op.next_op


def _expand_consumer(job: Job) -> None:
    """Turns the loads that go through pipelines into reads of their stages."""
    loads = [op for op in job.kernel.func.walk() if isinstance(op, PipelinedLoadOp | StreamedLoadOp)]
    by_tma = {pipeline_of(op) for op in loads if isinstance(op, StreamedLoadOp) or op.at_edges or not op.gathered}
    has_async_mmas = job.target.wgmma or bool(job.accumulators)
    for op in list(job.kernel.func.walk()):
        if isinstance(op, ConsumerWaitOp) and pipeline_of(op).spec.async_copies and has_async_mmas:
            Builder.after(op).make(gpu.ProxyFenceOp)
        elif isinstance(op, PipelinedLoadOp):
            replace(op, stage_tile(Builder.before(op), op, op.stage))
        elif isinstance(op, StreamedLoadOp):
            builder, stages, tiles = Builder.before(op), list[SSAValue](), list[SSAValue]()
            for shape in op.pieces.data.shapes(shape_of(op.result)):
                stages.append(builder.make(ConsumerWaitOp, [op.pipeline], [value_type(I32)]).stage)
                tiles.append(_piece_tile(builder, op, shape, stages[-1]))
            if isinstance(op.next_op, gpu.MmaWaitOp) and crowds_dots(job, op, op.result):
                builder = Builder.after(op.next_op)  # ptxas can then read it a few registers at a time
            load = builder.make(gpu.LocalLoadOp, tiles, [op.result.type], axis=integer(op.pieces.data.axis))
            marks.STAGE_HELD.set(load, len(tiles) == 1 and _is_released_last(op))
            replace(op, load.result, *stages)
    # Without the fence, TMA has overwritten a stage while loads from it were still on their way.
    read_by_threads = [op for op in find(job.kernel.func, ConsumerReleaseOp) if marks.READ_BY_THREADS.of(op)]
    for release in [release for release in read_by_threads if release.prev_op not in read_by_threads]:
        builder = Builder.before(release)
        if has_async_mmas or any(pipeline_of(op) in by_tma for op in _releases_from(release)):
            # The threads are idle while they wait for an MMA, so before that wait the fence costs nothing.
            previous = release.prev_op
            fence_at = Builder.before(previous) if isinstance(previous, gpu.MmaWaitOp) else builder
            fence_at.make(gpu.ProxyFenceOp)
        builder.make(gpu.WarpBarrierOp)
    for release in read_by_threads:
        marks.READ_BY_THREADS.set(release, False)


class _Producer(RoleSlice):
    def __init__(self, job: Job, pipelines: Sequence[PipelineOp]) -> None:
        self.job, self.pipelines = job, pipelines
        through = ConsumerWaitOp | PipelinedLoadOp | StreamedLoadOp
        own = [op for op in job.kernel.func.walk() if isinstance(op, through) and pipeline_of(op).by_tma]
        super().__init__(own, (value for op in own for value in producer_inputs(op)))

    def build(self, builder: Builder, work: Sequence[Operation]) -> None:
        if (budget := registers(self.job)).are_traded:
            builder.make(SetRegistersOp, direction=StringAttr("dec"), count=integer(budget.producer))
        if self.job.has_async_producer:  # then all its threads copy
            self._run_tiles(builder, work)
            builder.make(AsyncWaitOp)
        else:
            with builder.region_op(ElectOp):
                self._run_tiles(builder, work)

    def _run_tiles(self, builder: Builder, work: Sequence[Operation]) -> None:
        with for_each_tile(self.job, builder):
            self.clone(builder, work)
        for pipeline in self.pipelines:
            if pipeline.spec.multicast:
                builder.make(ProducerTailOp, [pipeline.result])

    def clone_op(self, builder: Builder, op: Operation) -> None:
        if isinstance(op, ConsumerWaitOp):
            self._acquire(builder, op)
        elif isinstance(op, PipelinedLoadOp):
            self._copy(builder, op)
        elif isinstance(op, StreamedLoadOp):
            self._copy_pieces(builder, op)
        else:
            super().clone_op(builder, op)

    def _acquire(self, builder: Builder, wait: ConsumerWaitOp) -> None:
        loads = [user for user in users(wait.stage) if isinstance(user, PipelinedLoadOp) and not user.gathered]
        tiles = [(shape_of(load.result), shared_layout_of(load.result)) for load in loads]
        self.mapping[wait.stage] = self._acquired(builder, wait.pipeline, tiles)

    def _acquired(self, builder: Builder, pipeline: SSAValue, tiles: Sequence[tuple[Shape, SharedLayout]]) -> SSAValue:
        size = sum(boxes.bytes for shape, layout in tiles if (boxes := boxes_of(shape, layout)))
        return builder.make(ProducerAcquireOp, [pipeline], [value_type(I32)], bytes=integer(size)).stage

    def _copy(self, builder: Builder, load: PipelinedLoadOp) -> None:
        stage = self.mapping[load.stage]
        tile = stage_tile(builder, load, stage)
        memory, *offsets = self.now([load.memory, *load.offsets])
        rest = [*offsets, tile, load.pipeline, stage]
        if not load.gathered:
            attributes = {"axes": load.axes_attr, **flag("multicast", bool(load.multicast))}
            builder.make(TmaLoadOp, [memory, *rest], **attributes).pages = load.pages
            return
        if load.at_edges:
            branch = builder.branch(self._is_interior(builder, load))
            with builder.inside(branch.true_region.block):
                builder.make(TmaLoadOp, [root_of(memory), *rest], axes=load.axes_attr, expects=UnitAttr())
                builder.finish()
            with builder.inside(branch.false_region.block):
                builder.make(gpu.ReloadThreadIdOp)  # so that no address is held through the loop for this rare side
                self._gather(builder, load, tile)
                builder.finish()
        else:
            self._gather(builder, load, tile)
        builder.make(ProducerCommitOp, [load.pipeline, stage])

    def _is_interior(self, builder: Builder, load: PipelinedLoadOp) -> SSAValue:
        """Whether the windows mask nothing of the slice that the tensor's own edges, which TMA knows, would not."""
        bounds, memory, tests = Bounds(self.job.kernel, self.job.options), load.memory, [builder.constant(1, BOOL)]

        def is_ahead(far: SSAValue, near: SSAValue, least: int) -> SSAValue:
            ends = [builder.convert(end, I64) for end in self.now([far, near])]
            distance = builder.elementwise("distance", *ends, dtype=I32)
            return builder.elementwise("ge", distance, builder.constant(least, I32))

        while isinstance(window := memory.owner, WindowOp):
            memory = window.memory
            sides = zip(load.offsets, load.lengths, window.lows, window.highs, memory_of(memory).shape, strict=True)
            for offset, length, low, high, size in sides:
                if bounds.range(low).high > 0:
                    tests.append(is_ahead(offset, low, 0))
                if not bounds.never_negative(bounds.form(high) - Affine.of(size)):
                    tests.append(is_ahead(high, offset, length))
        return reduce(partial(builder.elementwise, "and"), tests)

    def _gather(self, builder: Builder, load: PipelinedLoadOp, tile: SSAValue) -> None:
        copy = async_copy(self.job, builder, load, tile)
        copy.operands = self.now(copy.operands)

    def _copy_pieces(self, builder: Builder, load: StreamedLoadOp) -> None:
        pieces = load.pieces.data
        for index, shape in enumerate(pieces.shapes(shape_of(load.result))):
            stage = self._acquired(builder, load.pipeline, [(shape, pieces.buffer)])
            operands = [*self.now([load.memory, *load.offsets]), _piece_tile(builder, load, shape, stage)]
            copy = builder.make(TmaLoadOp, [*operands, load.pipeline, stage], axes=load.axes_attr)
            if index:
                corner = [0, 0]
                corner[pieces.axis] = index * pieces.length
                copy.corner = integers(corner)
            for _ in range(pipeline_of(load).spec.async_copies):  # every stage of the pipeline counts these arrivals
                builder.make(ProducerCommitOp, [load.pipeline, stage])
