"""Lets a producer fill its first stages with one operand while it still has to wait for the other.

A stage holds a tile of the weights W, which can be read at any time, and a tile of X, which the launch before is still
writing. With two stages:

                                         if has_iteration 0: tma_load W[0] to stage 0
                                         if has_iteration 1: tma_load W[1] to stage 1
    dependency_wait                      dependency_wait
    for k:                               for k, in its iteration i:
        s = producer_acquire                 s = producer_acquire
        tma_load X[k] to s                   tma_load X[k] to s
        tma_load W[k] to s                   if i >= 2: tma_load W[k] to s

The early copies need no acquire, since nobody has used their stages yet. Their bytes reach the `full` barrier before
they are announced. That is harmless: the barrier's phase cannot end before the acquire has arrived at it.

So this holds only for the first pass through a pipeline. In a persistent CTA that is under `is_first_tile`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import takewhile

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import BOOL, I32
from phobos.ir.builder import Builder, flag, integer
from phobos.ir.editing import clone_ops, find, move_before, recarry, terminator
from phobos.ir.gpu.ops import HasIterationOp
from phobos.ir.gpu.pipelines import PipelineOp, ProducerAcquireOp, StageTileOp, TmaLoadOp, pipeline_of
from phobos.ir.tile.threads import AssertOp
from phobos.ir.types import dtype_of, value_type
from phobos.ir.walking import ops_after, root_of
from phobos.lower.hoisting import position_steps


def fill_first_stages(job: Job, wait: Operation, tensors: Collection[SSAValue], is_first: SSAValue) -> list[Operation]:
    """Starts the copies of these tensors that follow `wait` in its block before it, and returns them.

    `is_first` holds when the block runs for the first time.
    """
    # How many stages of each pipeline have been acquired so far. Where that is not known, all count as taken.
    taken = dict.fromkeys([*job.pipelines, *job.accumulators], 0)
    started: list[Operation] = []

    def pass_over(op: Operation) -> None:
        for acquire in find(op, ProducerAcquireOp):
            taken[pipeline_of(acquire)] = pipeline_of(acquire).spec.stages

    for op in takewhile(lambda op: op is not wait, job.kernel.func.walk()):
        if isinstance(op, ProducerAcquireOp):
            is_straight = op.parent is wait.parent
            taken[pipeline_of(op)] += 1 if is_straight else pipeline_of(op).spec.stages
    for op in ops_after(wait):
        if find(op, AssertOp):
            break
        if isinstance(op, ProducerAcquireOp):
            started += _start_one_stage(op, taken[pipeline_of(op)], wait, tensors, is_first)
            taken[pipeline_of(op)] += 1
        elif isinstance(op, scf.ForOp):
            before = dict(taken)
            pass_over(op)
            started += _start_iterations(op, before, wait, tensors, is_first)
        else:
            pass_over(op)
    return started


def _movable_loads(acquire: ProducerAcquireOp, wait: Operation, tensors: Collection[SSAValue]) -> list[TmaLoadOp]:
    assert acquire.parent
    loads = [op for op in acquire.parent.ops if isinstance(op, TmaLoadOp) and op.stage is acquire.stage]
    loads = [load for load in loads if root_of(load.memory) in tensors]
    return [load for load in loads if position_steps([load.memory, *load.offsets], wait, tensors) is not None]


def _positions(loads: Sequence[TmaLoadOp], wait: Operation, tensors: Collection[SSAValue]) -> list[Operation]:
    return position_steps([value for load in loads for value in (load.memory, *load.offsets)], wait, tensors) or []


def _copy_to_stage(builder: Builder, load: TmaLoadOp, stage: int, mapping: dict[SSAValue, SSAValue]) -> None:
    tile = load.destination.owner
    assert isinstance(tile, StageTileOp)
    clone_ops(builder, [tile, load], mapping | {load.stage: builder.constant(stage, I32)})


def _only_if(load: TmaLoadOp, condition: SSAValue) -> None:
    builder = Builder.before(load)
    with builder.when(condition):
        builder.move(load)


def _start_one_stage(
    acquire: ProducerAcquireOp, stage: int, wait: Operation, tensors: Collection[SSAValue], is_first: SSAValue
) -> list[TmaLoadOp]:
    loads = _movable_loads(acquire, wait, tensors) if stage < pipeline_of(acquire).spec.stages else []
    for step in _positions(loads, wait, tensors):
        move_before(step, wait)
    builder = Builder.before(wait)
    for load in loads:
        with builder.when(is_first):
            _copy_to_stage(builder, load, stage, {})
        _only_if(load, builder.elementwise("not", is_first))
    return loads


def _start_iterations(
    loop: scf.ForOp, taken: dict[PipelineOp, int], wait: Operation, tensors: Collection[SSAValue], is_first: SSAValue
) -> list[TmaLoadOp]:
    body, acquires = loop.body.block, find(loop, ProducerAcquireOp)
    bounds = position_steps([loop.lb, loop.ub, loop.step], wait, tensors)
    ahead: dict[TmaLoadOp, range] = {}  # with the stages that its first iterations take
    for acquire in acquires if bounds is not None else ():
        pipeline = pipeline_of(acquire)
        if acquire.parent is body and [pipeline_of(other) for other in acquires].count(pipeline) == 1:
            for load in _movable_loads(acquire, wait, tensors):
                used = [value for op in [load, *_positions([load], wait, tensors)] for value in op.operands]
                is_carried = any(isinstance(v, BlockArgument) and v.block is body and v.index for v in used)
                if not is_carried and (stages := range(taken[pipeline], pipeline.spec.stages)):
                    ahead[load] = stages
    if not ahead:
        return []

    for step in position_steps([loop.lb, loop.ub, loop.step], wait, tensors) or ():
        move_before(step, wait)
    for step in _positions(list(ahead), wait, tensors):
        if step.parent is wait.parent:
            move_before(step, wait)
    builder, most = Builder.before(wait), max(map(len, ahead.values()))
    for index in range(most):
        attributes = {"ahead": integer(index), **flag("may_wrap", True)}
        exists = builder.make(HasIterationOp, [loop.lb, loop.step, loop.ub], [value_type(BOOL)], **attributes).result
        loads = [load for load, stages in ahead.items() if index < len(stages)]
        with builder.when(builder.elementwise("and", is_first, exists)):
            distance = builder.elementwise("mul", loop.step, builder.constant(index, dtype_of(loop.lb)))
            mapping: dict[SSAValue, SSAValue] = {body.args[0]: builder.elementwise("add", loop.lb, distance)}
            clone_ops(builder, _positions(loads, wait, tensors), mapping)
            for load in loads:
                _copy_to_stage(builder, load, ahead[load][index], mapping)

    # The iteration's number, which stops at `most`. After the first pass it starts there.
    last = builder.constant(most, I32)
    first = builder.elementwise("select", is_first, builder.constant(0, I32), last)
    recarry(loop, range(len(loop.results)), [(first, first)])
    number, end = body.args[-1], terminator(body)
    for load, stages in ahead.items():
        builder = Builder.before(load)
        _only_if(load, builder.elementwise("ge", number, builder.constant(len(stages), I32)))
    builder = Builder.before(end)
    counted = builder.elementwise("add", number, builder.constant(1, I32))
    end.operands[len(end.operands) - 1] = builder.elementwise("min", counted, last)
    return list(ahead)
