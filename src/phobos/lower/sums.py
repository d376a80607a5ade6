"""Leaves a running sum spread over the threads of its row or column until its loop has ended.

`total = total * shrink + rowsum(p)` is linear, so each thread can run it on its own share, and the
shuffles and barriers happen once instead of in every iteration.

A factor then multiplies each share in place of the whole. Shares of 3 and -3 times 2e38 overflow, though their sum
times 2e38 is 0. And an infinite factor makes NaN of a share of 0, where it would make the whole infinite. So a factor
must be at most 1, or else finite, and meet only shares of one sign.

There is one exception, which the language states: beside a dot, an exponential counts as finite. Attention's
`exp((old - new) * scale)` is, but for a negative `scale`, and joining its sum would cost shuffles in every iteration.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.magnitudes import is_at_most_one, is_finite, is_never_negative
from phobos.analysis.precision import kind_of
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, find, is_zero, operands_if, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import ConvertLayoutOp, JoinOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, layout_of
from phobos.ir.walking import blocks_of, post_order

Use = tuple[Operation, int]  # an op, and the position of one of its operands


def free_sums(job: Job) -> None:
    """Puts a conversion after each running sum's loop, so that its later uses do not decide its layout in the loop."""
    for result, _ in list(_running_sums(job)):
        _pass_through(result, ConvertLayoutOp.create(operands=[result], result_types=[result.type]))


def defer_sums(job: Job) -> None:
    """Marks the reductions that stay within each thread, and joins their shares after the loop.

    Needs: tiles have layouts.
    """
    for result, sums in list(_running_sums(job)):
        if len({(layout_of(op.source).thread, op.axis) for op in sums}) == 1:
            for op in sums:
                marks.UNJOINED.set(op)
                job.remark(op, "reduction", "each thread keeps its own share of this sum until the loop ends")
            _pass_through(result, JoinOp.of([result], ["sum"], layout_of(sums[0].source), sums[0].axis.value.data))


def running_sums(job: Job) -> set[ops.ReduceOp]:
    """The reductions for which the threads need not meet in their loop."""
    return {op for _, sums in _running_sums(job) for op in sums}


def _pass_through(result: OpResult, op: Operation) -> None:
    Builder.after(result.op).insert(op)
    result.replace_uses_with_if(op.results[0], lambda use: use.operation is not op)


def _running_sums(job: Job) -> Iterator[tuple[OpResult, list[ops.ReduceOp]]]:
    """For each running sum, the loop's result and the reductions that add to it."""
    for loop in find(job.kernel.func, scf.ForOp):
        end = terminator(loop.body.block)
        for index, (first, total) in enumerate(zip(loop.iter_args, loop.body.block.args[1:], strict=True)):
            if not is_tile(total) or not dtype_of(total).is_float or not is_zero(first):
                continue
            uses = _shares((end, index), total)
            values = {user.operands[at] for user, at in uses}
            sums = [op for op in find(loop, ops.ReduceOp) if op.result in values]
            values |= {user.body.block.args[at - 2] for user, at in uses if isinstance(user, scf.ForOp)}
            is_closed = all((use.operation, use.index) in uses for value in values for use in value.uses)
            if not sums or total not in values or not is_closed:
                continue
            if _may_overflow(uses, sums, has_dot=bool(find(loop, ops.DotOp))):
                message = "the threads join this sum in every iteration: a factor on their shares might overflow"
                job.remark(sums[0], "reduction", message, "declined", "if it is constant, apply it after the loop")
            else:
                yield loop.results[index], sums


def _may_overflow(uses: set[Use], sums: list[ops.ReduceOp], has_dot: bool) -> bool:
    """Whether a factor could make a share infinite or NaN where it would not make the whole so."""
    products = [(user.operands[at], user.operands[1 - at]) for user, at in uses if kind_of(user) == "mul"]
    if not all(is_at_most_one(factor) or is_finite(factor, exponentials=has_dot) for _, factor in products):
        return True
    one_signed = {op.result for op in sums if is_never_negative(op.source)}
    if len(one_signed) == len(sums) and all(is_never_negative(factor) for _, factor in products):
        return False
    return not all(shares in one_signed or is_at_most_one(factor) for shares, factor in products)


def _shares(last: Use, total: SSAValue) -> set[Use]:
    """If this operand is linear in `total` and in sums, the uses that lead to it from those."""

    def value_at(use: Use) -> SSAValue:
        return use[0].operands[use[1]]

    def is_inside(value: SSAValue) -> bool:
        return isinstance(value, OpResult) and total.owner.is_ancestor(value.op)

    def sides(use: Use) -> list[Use]:
        value = value_at(use)
        if not isinstance(value, OpResult) or not is_inside(value):
            return []
        if isinstance(value.op, scf.IfOp):
            return [(terminator(block), value.index) for block in blocks_of(value.op)]
        if isinstance(value.op, scf.ForOp):
            return [(value.op, 3 + value.index), (terminator(value.op.body.block), value.index)]
        return [(value.op, at) for at, arg in enumerate(operands_if(value, "add", "mul")) if arg.type == value.type]

    def in_inner_loops(value: SSAValue) -> list[SSAValue]:
        """Those that carry it on."""
        inner = [(use.operation, use.index) for use in value.uses if isinstance(use.operation, scf.ForOp)]
        return [loop.body.block.args[index - 2] for loop, index in inner]

    totals = closure([total], in_inner_loops)
    linear: dict[Use, list[Use]] = {}  # each with those of its sides that are linear too
    for use in post_order([last], sides):
        value = value_at(use)
        is_sum = isinstance(value.owner, ops.ReduceOp) and value.owner.kind.data == "sum" and is_inside(value)
        linear_sides = [side for side in sides(use) if side in linear]
        if value in totals or is_sum or len(linear_sides) == (1 if operands_if(value, "mul") else 2):
            linear[use] = linear_sides
    return set(post_order([last], linear.__getitem__)) if last in linear else set()
