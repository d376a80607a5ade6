"""Has the threads meet once for several reductions that do not depend on each other.

Each thread first reduces its own elements, where the author wrote it. The rest is the *join*: shuffles, and between
warps a trip through shared memory with a barrier. A join waits for the later ones of its block, and what needs its
result waits with it:

    sum = rowsum(x)                     own_sum = thread_reduce x
    mean = sum / n                      own_squares = thread_reduce x * x
    squares = rowsum(x * x)             sum, squares = join own_sum, own_squares
                                        mean = sum / n

Several values also share their shuffles, as `layout/butterflies.py` shows. That pays for one reduction too, if each
thread has several of its results. Only the order of a reduction's steps changes.

A reduction over several axes is a chain. Each thread goes through all of it with its own elements, and only then do the
threads join, with the few values that are left.

Needs: tiles have layouts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.ir.builder import Builder
from phobos.ir.editing import is_pure, move_before, replace
from phobos.ir.gpu import marks
from phobos.ir.gpu.layout_rules import in_registers
from phobos.ir.gpu.ops import JoinOp
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import layout_of
from phobos.layout.butterflies import transposing_pays, warps_along
from phobos.layout.registers import Layout

MOST_HELD_REGISTERS = 64  # of the tiles that wait for a join
Reduction = ops.ReduceOp | JoinOp


@dataclass
class _Group:
    members: list[Reduction]
    waiting: list[Operation] = field(default_factory=list)  # the ops among them that need an earlier one's result


def merge_reductions(job: Job) -> None:
    everything = list(job.kernel.func.walk())
    # Between MMAs, a join that waits would hold back the work that is to overlap them.
    if not job.schedule.merge_reductions or any(isinstance(op, ops.DotOp | ScaledDotOp) for op in everything):
        return
    for op in everything:
        if isinstance(op, ops.ReduceOp) and _joins_threads(op):
            _join_after_chain(op)
    done: set[Operation] = set()
    for op in list(job.kernel.func.walk()):
        if isinstance(op, Reduction) and op not in done and _joins_threads(op):
            group = _group_from(op)
            done.update(group.members)
            _merge(job, group)


def _join_after_chain(first: ops.ReduceOp) -> None:
    """Puts the join off until after the reductions of the same kind that follow, if they leave fewer values to join."""
    last, (layout, axis) = first, _reduced(first)
    while last.result.has_one_use() and isinstance(user := next(iter(last.result.uses)).operation, ops.ReduceOp):
        if user.kind != first.kind or user.parent is not first.parent or user.axis == first.axis:
            break
        last, layout = user, layout.without([user.axis.value.data])
    if layout_of(last.result).registers < layout_of(first.result).registers and not marks.UNJOINED.of(last):
        join = Builder.after(last).insert(JoinOp.of([last.result], _kinds(first), layout, axis))
        marks.UNJOINED.set(first)
        last.result.replace_uses_with_if(join.joined[0], lambda use: use.operation is not join)


def _reduced(op: Reduction) -> tuple[Layout, int]:
    """The layout of the tile that is reduced, and the axis."""
    return op.reduced.data if isinstance(op, JoinOp) else layout_of(op.source), op.axis.value.data


def _kinds(op: Reduction) -> list[str]:
    return op.kinds if isinstance(op, JoinOp) else [op.kind.data]


def _joins_threads(op: Reduction) -> bool:
    layout, axis = _reduced(op)
    is_spread = any(mode.axis == axis for mode in layout.thread)
    return is_spread and _kinds(op) != ["argmax"] and not marks.UNJOINED.of(op)


def _is_alike(op: Reduction, first: Reduction) -> bool:
    (layout, axis), (first_layout, first_axis) = _reduced(op), _reduced(first)
    is_same_tile = op.results[0].type == first.results[0].type
    return _joins_threads(op) and is_same_tile and (layout.thread, axis) == (first_layout.thread, first_axis)


def _group_from(first: Reduction) -> _Group:
    """It ends where something that cannot be moved needs a result, or where too much would be held for the wait."""
    group, pending, held = _Group([first]), set[SSAValue](first.results), set[SSAValue]()
    waiting: list[Operation] = []
    op = first.next_op
    while op and not op.regions:
        if not pending.isdisjoint(op.operands):
            held.update(value for value in op.operands if value not in pending and in_registers(value))
            if not is_pure(op) or sum(map(registers_of, held)) > MOST_HELD_REGISTERS:
                break
            waiting.append(op)
            pending.update(op.results)
        elif isinstance(op, Reduction) and _is_alike(op, first):
            group.members.append(op)
            group.waiting = list(waiting)
            pending.update(op.results)
        op = op.next_op
    return group


def _merge(job: Job, group: _Group) -> None:
    first, last = group.members[0], group.members[-1]
    (layout, axis), kinds = _reduced(first), [kind for op in group.members for kind in _kinds(op)]
    registers = layout_of(first.results[0]).registers
    transposing = transposing_pays(layout, axis, [count * registers for count in Counter(kinds).values()])
    if not transposing and (first is last or warps_along(layout, axis) == 1):
        return
    shares = [share for op in group.members for share in (op.sources if isinstance(op, JoinOp) else op.results)]
    builder = Builder.after(last)
    join = builder.insert(JoinOp.of(shares, kinds, layout, axis, transposing))
    marks.MERGED.set(join)
    for op in group.waiting:
        assert builder.anchor
        move_before(op, builder.anchor)
    results = iter(join.joined)
    for op in group.members:
        _hand_over(op, [next(results) for _ in op.results], join)
    if first is not last:
        job.remark(last, "reduction", f"the threads meet once for {len(kinds)} reductions")


def _hand_over(op: Reduction, results: Sequence[SSAValue], join: JoinOp) -> None:
    if isinstance(op, JoinOp):
        replace(op, *results)
    else:
        marks.UNJOINED.set(op)
        op.result.replace_uses_with_if(results[0], lambda use: use.operation is not join)
