"""Rotates a loop with arithmetic between two products, so that the last runs under the arithmetic of the next turn.

for i:                          s = first(0); p = work(s)
    s = first(i)                for i from 1:
    p = work(s)       becomes       start s = first(i); start acc = last(p, acc, i - 1)
    acc = last(p, acc, i)           await s; p = work(s); await acc
                                acc = last(p, acc, n - 1)
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    ancestor_in,
    clone_ops,
    closure,
    defined_in,
    replace,
    terminator,
    users,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, PipelinedLoadOp
from phobos.ir.tile import ops
from phobos.ir.types import is_shared, is_tile
from phobos.lower.waits import held_registers, ping_pong, remaining_iterations, wait_for_mmas


def tail_of(job: Job, loop: scf.ForOp, dots: list[ops.DotOp]) -> list[Operation] | None:
    """The ops that can run a turn late: the last product, with its ring and all that depends on its accumulator."""
    body, last = loop.body.block, dots[-1]
    end = terminator(body)
    fetch = last.b.owner.operands[0].owner if isinstance(last.b.owner, ops.TransposeOp) else last.b.owner
    if any(users(dot.result) != [later] or later.acc is not dot.result for dot, later in pairwise(dots[:-1])):
        return None  # the others must be one sum
    if users(last.result) != [end] or not isinstance(fetch, PipelinedLoadOp) or fetch.parent is not body:
        return None
    if defined_in(loop, fetch.memory):  # a view cannot be carried into the next turn
        return None
    if not isinstance(last.a.owner, Operation) or not dots[-2].is_before_in_block(last.a.owner):
        return None  # the next left operand would be made while the running product reads the last
    accumulator = body.args[1 + list(end.operands).index(last.result)]
    late: set[Operation] = set()
    pending: list[SSAValue] = [accumulator, fetch.stage]
    while pending:
        for user in {ancestor_in(body, user) for user in users(pending.pop())} - late - {end}:
            late.add(user)
            pending += user.results
    escaping = [value for op in late for value in op.results if end in users(value)]
    if (
        late.intersection(dots[:-1])
        or escaping != [last.result]
        or end in users(accumulator)
        or any(op.regions for op in late)
    ):
        return None
    lefts = closure([dot.a for dot in dots[:-1]])
    if any(defined_in(loop, value) for value in lefts if is_tile(value) and not is_shared(value)):
        return None
    if sum(map(held_registers, (dots[0].result, last.a, last.result))) > registers(job).for_loop_tiles:
        message = "the loop is not rotated: there are too few registers"
        job.remark(last, "overlap", message, "declined", "take fewer columns in each turn")
        return None
    return [op for op in body.ops if op in late or op is fetch.stage.owner]


class Rotation:
    def __init__(self, loop: scf.ForOp, dots: list[ops.DotOp], tail: list[Operation], takes_turns: bool) -> None:
        self.loop, self.tail, self.takes_turns = loop, tail, takes_turns
        *self.firsts, self.last = dots
        self.body = loop.body.block
        self.nexts = list(terminator(self.body).operands)
        self.slot = self.nexts.index(self.last.result)
        self.head = [op for op in self.body.ops if op not in tail and op is not self.body.last_op]
        # What the tail takes from its own turn, and so must be carried into the next.
        operands = dict.fromkeys(operand for op in tail for operand in op.operands)
        self.handed = [
            value
            for value in operands
            if defined_in(loop, value) and value.owner not in tail and value is not self.body.args[1 + self.slot]
        ]

    def apply(self) -> None:
        loop, builder = self.loop, Builder.before(self.loop)
        branch = builder.branch(builder.elementwise("lt", loop.lb, loop.ub), loop.result_types)
        with builder.inside(branch.false_region.block):
            builder.finish(*loop.iter_args)
        with builder.inside(branch.true_region.block):
            state = self._turn(builder, loop.lb, loop.iter_args, with_tail=False)
            rotated = remaining_iterations(builder, loop, state)
            with builder.inside(rotated.body.block):
                builder.finish(*self._turn(builder, rotated.body.block.args[0], rotated.body.block.args[1:], True))
            results: list[SSAValue] = list(rotated.results[: len(self.nexts)])
            late = self._start_tail(builder, rotated.results, takes_turn=True)
            results[self.slot] = self._finish_tail(builder, late)
            builder.finish(*results)
        replace(loop, *branch.results)

    def _pass_turn(self, builder: Builder, take: bool = False) -> None:
        if self.takes_turns:
            ping_pong(builder, "wait" if take else "pass")

    def _start(self, builder: Builder, dot: ops.DotOp, mapping: dict[SSAValue, SSAValue]) -> None:
        marks.IN_FLIGHT.set(builder.insert(dot.clone(mapping)))

    def _turn(self, builder: Builder, at: SSAValue, state: Sequence[SSAValue], with_tail: bool) -> list[SSAValue]:
        mapping: dict[SSAValue, SSAValue] = dict(zip(self.body.args, [at, *state], strict=False))
        start, split = (self.head.index(self.firsts[index]) for index in (0, -1))
        clone_ops(builder, self.head[:start], mapping)
        self._pass_turn(builder, take=True)
        releases = [op for op in self.head[start:split] if isinstance(op, ConsumerReleaseOp)]
        for op in self.head[start : split + 1]:
            if isinstance(op, ops.DotOp):
                self._start(builder, op, mapping)
            elif op not in releases:
                clone_ops(builder, [op], mapping)
        if with_tail:
            late = self._start_tail(builder, state, takes_turn=False)
        else:
            self._pass_turn(builder)
        scores = self.firsts[-1].result
        mapping[scores] = wait_for_mmas(builder, [mapping[scores]], int(with_tail))[0]
        clone_ops(builder, releases, mapping)

        # The running product still reads its left operand, so the next one is made only after it has finished.
        rest = self.head[split + 1 :]
        last_steps: list[Operation] = []
        for op in rest:
            owners = [operand.owner for inner in op.walk() for operand in inner.operands]
            if self.last.a in op.results or any(owner in last_steps for owner in owners):
                last_steps.append(op)
        clone_ops(builder, [op for op in rest if op not in last_steps], mapping)
        mapping[self.last.result] = self._finish_tail(builder, late) if with_tail else state[self.slot]
        clone_ops(builder, last_steps, mapping)
        return [mapping.get(value, value) for value in [*self.nexts, *self.handed]]

    def _start_tail(self, builder: Builder, state: Sequence[SSAValue], takes_turn: bool) -> dict[SSAValue, SSAValue]:
        mapping = dict(zip(self.handed, state[len(self.nexts) :], strict=True))
        mapping[self.body.args[1 + self.slot]] = state[self.slot]
        clone_ops(builder, self.tail[: self.tail.index(self.last)], mapping)
        if takes_turn:
            self._pass_turn(builder, take=True)
        self._start(builder, self.last, mapping)
        self._pass_turn(builder)
        return mapping

    def _finish_tail(self, builder: Builder, mapping: dict[SSAValue, SSAValue]) -> SSAValue:
        (finished,) = wait_for_mmas(builder, [mapping[self.last.result]], 0)
        clone_ops(builder, self.tail[self.tail.index(self.last) + 1 :], mapping)
        return finished
