"""Writes out the pipelines that the kernel's own threads fill by `cp.async`. With three stages:

    for k:                                  copy(first, stage 0); commit
        s = consumer_wait                   copy(first + step, stage 1); commit
        a = pipelined_load A[k], s          for k, carrying s from 0:
        mma(a)                    becomes       async_wait, 1 pending     this iteration's group has landed
                                                barrier                   for all threads; and stage s - 1 is free
                                                copy(k + 2 * step, stage s - 1); commit
                                                mma(stage_tile s)

There is one group of copies for each iteration, even an empty one past the loop's end, so that the count is constant.

Needs: the pipelines have their stages, and slices their `pgpu.access`.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from phobos.analysis.access import copy_layout
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.dtypes import BOOL, I32
from phobos.ir.builder import Builder, flag, integer
from phobos.ir.editing import backward_slice, clone_ops, find, recarry, replace, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.pipelines import (
    AsyncCommitOp,
    AsyncCopyOp,
    AsyncWaitOp,
    ConsumerWaitOp,
    PipelinedLoadOp,
    StageTileOp,
    pipeline_of,
)
from phobos.ir.types import LayoutAttr, dtype_of, value_type
from phobos.lower.mma import atoms_reading


def expand_async_copies(job: Job) -> None:
    bounds = Bounds(job.kernel, job.options)
    waits = [wait for wait in find(job.kernel.func, ConsumerWaitOp) if not pipeline_of(wait).by_tma]
    expansions = [_Expansion(job, bounds, wait) for wait in waits]  # all ask `bounds` before any changes a loop
    for expansion in expansions:
        expansion.apply()


def stage_tile(builder: Builder, load: PipelinedLoadOp, pipeline: SSAValue, stage: SSAValue) -> SSAValue:
    return builder.make(StageTileOp, [pipeline, stage], [load.result.type], offset_bytes=load.offset_bytes).result


def async_copy(
    job: Job, builder: Builder, load: PipelinedLoadOp, destination: SSAValue, guard: SSAValue, interleaved: bool = False
) -> AsyncCopyOp:
    """The copy of what `load` reads."""
    operands = [load.memory, *load.offsets, destination, guard]
    layout = LayoutAttr(copy_layout(job, load, marks.ACCESS.of(load).width))
    copy = builder.make(AsyncCopyOp, operands, axes=load.axes_attr, layout=layout, **flag("interleaved", interleaved))
    copy.location = load.location
    marks.ACCESS.set(copy, marks.ACCESS.of(load))
    return copy


class _Expansion:
    def __init__(self, job: Job, bounds: Bounds, wait: ConsumerWaitOp) -> None:
        loop = wait.parent_op()
        assert isinstance(loop, scf.ForOp)
        self.job, self.wait, self.loop, self.stages = job, wait, loop, pipeline_of(wait).spec.stages
        self.loads = [op for op in loop.body.block.ops if isinstance(op, PipelinedLoadOp) and op.stage is wait.stage]
        self.may_wrap = not bounds.cannot_overstep(loop, self.stages)

    def apply(self) -> None:
        self._fill_first_stages()
        builder, pipeline = Builder.before(self.wait), self.wait.pipeline
        counter = self.loop.body.block.args[0]
        stage = self._carry_stage()
        if self.stages == 1:
            builder.make(gpu.BarrierOp, reason=StringAttr("the stage must be free"))
            self._copy(builder, counter, stage, builder.constant(1, BOOL))
        builder.make(AsyncWaitOp, pending=integer(max(0, self.stages - 2)))
        if any("wgmma" in atoms_reading(load.result) for load in self.loads):
            builder.make(gpu.ProxyFenceOp)
        builder.make(gpu.BarrierOp, reason=StringAttr("this stage must be full, and the last one free"))
        if self.stages > 1:
            # A guard and not a branch, so that the copies can be spread among the MMAs.
            exists, later = self._ahead(builder, counter, self.stages - 1)
            is_first = builder.elementwise("le", stage, builder.constant(0, I32))
            after_last = builder.elementwise("select", is_first, builder.constant(self.stages, I32), stage)
            last = builder.elementwise("sub", after_last, builder.constant(1, I32))
            self._copy(builder, builder.elementwise("select", exists, later, counter), last, exists, interleaved=True)
        for load in self.loads:
            replace(load, stage_tile(Builder.before(load), load, pipeline, stage))
        replace(self.wait, stage)

    def _fill_first_stages(self) -> None:
        builder = Builder.before(self.loop)
        for stage in range(self.stages - 1):
            exists, counter = self._ahead(builder, self.loop.lb, stage)
            branch = builder.branch(exists)
            with builder.inside(branch.true_region.block):
                self._copy(builder, counter, builder.constant(stage, I32), builder.constant(1, BOOL), commits=False)
                builder.finish()
            with builder.inside(branch.false_region.block):
                builder.finish()
            builder.make(AsyncCommitOp)

    def _carry_stage(self) -> SSAValue:
        """Has the loop count through the stages, and gives the current one."""
        zero = Builder.before(self.loop).constant(0, I32)
        self.loop = recarry(self.loop, range(len(self.loop.results)), [(zero, zero)])
        stage, builder = self.loop.body.block.args[-1], Builder.before(self.wait)
        wraps = builder.elementwise("eq", stage, builder.constant(self.stages - 1, I32))
        following = builder.elementwise("add", stage, builder.constant(1, I32))
        terminator(self.loop.body.block).operands[len(self.loop.results) - 1] = builder.elementwise(
            "select", wraps, zero, following
        )
        return stage

    def _ahead(self, builder: Builder, counter: SSAValue, count: int) -> tuple[SSAValue, SSAValue]:
        """Whether the loop has an iteration so many after the one at `counter`, and its counter if so."""
        loop, attributes = self.loop, {"ahead": integer(count), **flag("may_wrap", self.may_wrap)}
        exists = builder.make(gpu.HasIterationOp, [counter, loop.step, loop.ub], [value_type(BOOL)], **attributes)
        distance = builder.elementwise("mul", loop.step, builder.constant(count, dtype_of(counter)))
        return exists.result, builder.elementwise("add", counter, distance)

    def _copy(
        self,
        builder: Builder,
        counter: SSAValue,
        stage: SSAValue,
        guard: SSAValue,
        interleaved: bool = False,
        commits: bool = True,
    ) -> None:
        """Starts the copies of the iteration at `counter`."""
        mapping: dict[SSAValue, SSAValue] = {self.loop.body.block.args[0]: counter}
        positions = [value for load in self.loads for value in (load.memory, *load.offsets)]
        clone_ops(builder, backward_slice(self.loop, positions), mapping)
        for load in self.loads:
            destination = stage_tile(builder, load, self.wait.pipeline, stage)
            copy = async_copy(self.job, builder, load, destination, guard, interleaved)
            copy.operands = [mapping.get(operand, operand) for operand in copy.operands[:-2]] + [destination, guard]
        if commits:
            builder.make(AsyncCommitOp, **flag("interleaved", interleaved))
