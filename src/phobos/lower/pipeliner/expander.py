"""Writes a loop out from a plan, as a prologue, a steady loop and an epilogue.

Ops that run *ahead* start before the loop, and must do no harm when they run past its end:

    for i in range(a, b):                x = load(a) if a < b else 0
        x = load(i)    stage +1          for i in range(a, b), carrying x:
        use(x)                               y = load(i + 1 if i + 1 < b else i)
                                             use(x); x = y

Ops that run *behind* have nothing to do in the first iteration, which is peeled, and finish after the loop:

    for i in range(a, b):                if a < b:
        x = make(i)                          x = make(a)
        use(x)         stage -1              for i in range(a + 1, b), carrying x:
                                                 y = make(i); use(x); x = y
                                             use(x)

Either way, a value that one stage makes and the next uses is carried by the loop. The steady loop keeps the body's own
ops, and the prologue and the epilogue get clones. Whether the new order is safe for memory is the planner's business.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.dtypes import BOOL, I32
from phobos.frozen import frozen
from phobos.ir.builder import Builder, flag, integer
from phobos.ir.editing import (
    ancestor_in,
    clone_ops,
    move_before,
    recarry,
    terminator,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import HasIterationOp
from phobos.ir.gpu.pipelines import AsyncCommitOp, AsyncCopyOp
from phobos.ir.types import dtype_of, shape_of, value_type

Mapping = dict[SSAValue, SSAValue]


@frozen
class Plan:
    """The ops at `moved` have the stage `stage`, which is positive or -1. All others have stage 0."""

    loop: scf.ForOp
    order: Sequence[Operation]  # all ops of the body but its `yield`, as the steady loop is to run them
    moved: Sequence[Operation]
    stage: int
    may_wrap: bool = True  # whether the counter may overflow when it is stepped past the loop's end
    buffer: SSAValue | None = None  # a carried value that counts round `stage` + 1 buffers, one for each iteration


@dataclass
class Expansion:
    steady: scf.ForOp
    prologue: list[Operation] = field(default_factory=list)  # the clones, in order
    epilogue: list[Operation] = field(default_factory=list)


def expand(plan: Plan) -> Expansion:
    return _Expander(plan).expand()


class _Expander:
    def __init__(self, plan: Plan) -> None:
        assert plan.stage > 0 or plan.stage == -1
        self.plan, self.loop, self.body = plan, plan.loop, plan.loop.body.block
        self.counter, self.end = self.body.args[0], terminator(self.body)
        self.stages = dict.fromkeys(plan.moved, plan.stage)
        self.handed = self._handed_values()
        self.result = Expansion(plan.loop)

    def expand(self) -> Expansion:
        count, runs_ahead = len(self.loop.results), self.plan.stage > 0
        firsts = self._start_ahead() if runs_ahead else self._peel_first_iteration()
        self._make_steady(firsts)
        if runs_ahead:
            self._point_ahead()
        else:
            self._finish_behind(count)
        return self.result

    # Stages

    def _stage_of_op(self, op: Operation) -> int:
        return self.stages.get(ancestor_in(self.body, op), 0)

    def _stage_of(self, value: SSAValue) -> int:
        """Of a value of the body. A carried value lags if the op that updates it does."""
        if isinstance(value, BlockArgument):
            update = self.end.operands[value.index - 1].owner if value.index else None
            return min(0, self.stages.get(update, 0)) if isinstance(update, Operation) else 0
        assert isinstance(value.owner, Operation)
        return self.stages.get(value.owner, 0)

    def _handed_values(self) -> list[SSAValue]:
        """What one stage makes and a later one uses."""
        defined = [*self.body.args, *(value for op in self.body.ops for value in op.results)]
        stages = {value: self._stage_of(value) for value in defined}
        handed: dict[SSAValue, None] = {}
        for op in self.body.ops:
            for value in (value for inner in op.walk() for value in inner.operands if value in stages):
                lead = stages[value] - self.stages.get(op, 0)
                is_induction = value is self.counter or value is self.plan.buffer
                assert lead in (0, 1) or (lead < 0 and (is_induction or op is self.end)), "a value skips a stage"
                if lead == 1:
                    handed[value] = None
        return [value for value in defined if value in handed] if self.plan.stage > 0 else list(handed)

    def _make_steady(self, firsts: Sequence[SSAValue]) -> None:
        """Orders the body, and has each later stage take its values from the iteration before."""
        late_uses = [
            [use for use in value.uses if self._stage_of_op(use.operation) < self._stage_of(value)]
            for value in self.handed
        ]
        for op in self.plan.order:
            move_before(op, self.end)
        count = len(self.loop.results)
        self.loop = self.result.steady = recarry(self.loop, range(count), list(zip(firsts, self.handed, strict=True)))
        for carried, uses in zip(self.body.args[1 + count :], late_uses, strict=True):
            for use in uses:
                use.operation.operands[use.index] = carried

    # Ops that run ahead

    def _start_ahead(self) -> Sequence[SSAValue]:
        """Runs them for the first iterations, and gives the first of the handed values."""
        builder = Builder.before(self.loop)
        moved = [op for op in self.body.ops if op in self.stages]
        # A wait counts groups of copies, so an iteration that does not exist still commits an empty one.
        commits = [op for op in moved if isinstance(op, AsyncCommitOp)]
        for index in range(self.plan.stage):
            # A position may be read from a table, so it is worked out only for an iteration that exists.
            exists, counter = self._look_ahead(builder, self.loop.lb, index)
            branch = builder.branch(exists, [value.type for value in self.handed])
            with builder.inside(branch.true_region.block):
                mapping: Mapping = {self.counter: counter}
                if self.plan.buffer:
                    mapping[self.plan.buffer] = builder.constant(index, I32)
                self.result.prologue += clone_ops(builder, [op for op in moved if op not in commits], mapping)
                builder.finish(*(mapping[value] for value in self.handed))
            with builder.inside(branch.false_region.block):
                builder.finish(*(builder.fill(0, dtype_of(value), shape_of(value)) for value in self.handed))
            self.result.prologue += clone_ops(builder, commits, {})
        return branch.results

    def _point_ahead(self) -> None:
        """Gives them a later iteration's counter and buffer. Past the end, a load repeats and a copy is skipped."""
        moved = [op for op in self.body.ops if op in self.stages]
        builder = Builder.before(moved[0])
        exists, later = self._look_ahead(builder, self.counter, self.plan.stage)
        mapping: Mapping = {}
        if self.plan.buffer:
            mapping[self.plan.buffer] = _buffer_before(builder, self.plan.buffer, self.plan.stage + 1)
        mapping[self.counter] = builder.elementwise("select", exists, later, self.counter)
        for op in moved:
            op.operands = [mapping.get(value, value) for value in op.operands]
            # A guard and not a branch, so that the copies can be spread among the MMAs.
            if isinstance(op, AsyncCopyOp):
                op.operands[len(op.operands) - 1] = exists
            if isinstance(op, AsyncCopyOp | AsyncCommitOp):
                op.interleaved = UnitAttr()

    def _look_ahead(self, builder: Builder, counter: SSAValue, count: int) -> tuple[SSAValue, SSAValue]:
        """Whether the loop has an iteration `count` after the one at `counter`, and its counter if so."""
        step, end = self.loop.step, self.loop.ub
        if self.plan.buffer:  # several steps can wrap right past `counter`, which no comparison of their sum would show
            attributes = {"ahead": integer(count), **flag("may_wrap", self.plan.may_wrap)}
            exists = builder.make(HasIterationOp, [counter, step, end], [value_type(BOOL)], **attributes).result
            distance = builder.elementwise("mul", step, builder.constant(count, dtype_of(counter)))
            return exists, builder.elementwise("add", counter, distance)
        assert count <= 1, "only buffers hold more than one iteration"
        later = builder.elementwise("add", counter, step) if count else counter
        is_inside = builder.elementwise("lt", later, end)
        if count and self.plan.may_wrap:
            is_inside = builder.elementwise("and", is_inside, builder.elementwise("gt", later, counter))
        return is_inside, later

    # Ops that run behind

    def _peel_first_iteration(self) -> Sequence[SSAValue]:
        """Puts the loop in a branch, after its first iteration without them. Gives the first of the handed values."""
        loop, builder = self.loop, Builder.before(self.loop)
        branch = builder.branch(builder.elementwise("lt", loop.lb, loop.ub), loop.result_types)
        for old, new in zip(loop.results, branch.results, strict=True):
            old.replace_all_uses_with(new)
        with builder.inside(branch.false_region.block):
            builder.finish(*loop.iter_args)
        with builder.inside(branch.true_region.block):
            mapping: Mapping = dict(zip(self.body.args, [loop.lb, *loop.iter_args], strict=True))
            self.result.prologue = clone_ops(builder, [op for op in self.plan.order if op not in self.stages], mapping)
            builder.move(loop)
        for place, update in enumerate(self.end.operands):
            if update.owner not in self.stages:
                loop.operands[3 + place] = mapping.get(update, update)
        marks.PEELED.set(loop)
        return [mapping[value] for value in self.handed]

    def _finish_behind(self, count: int) -> None:
        """Runs them for the last iteration, and ends the branch with the `count` results of the loop as it was."""
        builder = Builder.after(self.loop)
        mapping: Mapping = dict(zip(self.body.args[1:], self.loop.results, strict=True))
        self.result.epilogue = clone_ops(builder, [op for op in self.plan.order if op in self.stages], mapping)
        pairs = zip(self.end.operands[:count], self.loop.results, strict=False)
        builder.finish(*(mapping[update] if update.owner in self.stages else result for update, result in pairs))


def _buffer_before(builder: Builder, buffer: SSAValue, count: int) -> SSAValue:
    """Of `count` buffers, the one that the last iteration used is also the one that is `count` - 1 ahead."""
    is_first = builder.elementwise("le", buffer, builder.constant(0, I32))
    unwrapped = builder.elementwise("select", is_first, builder.constant(count, I32), buffer)
    return builder.elementwise("sub", unwrapped, builder.constant(1, I32))
