"""Brings loops to the form that prefetching needs.

Ensures: a `while` that counts is a `for`; a variable that steps by a fixed amount is a function of
the counter; and a view, a dot's operand or a small slice that is the same in every iteration is hoisted.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    Loop,
    backward_slice,
    clone_ops,
    closure,
    defined_in,
    find,
    is_pure,
    move_before,
    operands_if,
    replace,
    terminator,
)
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, elements_of, is_tile, memory_of, shape_of
from phobos.ir.walking import blocks_of
from phobos.layout.registers import COL
from phobos.transforms.cleanup import clean_up

MOST_HOISTED_ELEMENTS = 8  # for each thread, of the slices that are loaded before a loop and held all through it
MOST_HELD_ELEMENTS = 32  # the same, if it loads nothing else


def normalize_loops(job: Job) -> None:
    for loop in reversed(find(job.kernel.func, scf.WhileOp)):  # inner loops first, since a body is cloned
        _count(job, loop)
    for counted in reversed(find(job.kernel.func, scf.ForOp)):
        _derive_from_counter(job, counted)
        for op in list(counted.body.block.ops):
            if isinstance(op, ops.ViewOp):
                hoist(job, counted, op.result)
        for dot in _unconditional_dots(counted):
            for operand in dot.a, dot.b:
                hoist(job, counted, operand)
        _hoist_small_loads(job, counted)
    clean_up(job)


def _hoist_small_loads(job: Job, loop: scf.ForOp) -> None:
    """Beside a dot only columns are small, since every fourth lane would hold a whole row.

    A loop that reads nothing new needs no registers for loading ahead, so it may hold more.
    """
    has_dot, spare = bool(find(loop, ops.DotOp)), MOST_HOISTED_ELEMENTS * job.kernel.threads
    if not has_dot and all(is_invariant(job, loop, load.result) for load in find(loop, ops.LoadOp)):
        spare = max(spare, min(MOST_HELD_ELEMENTS, registers(job).for_prefetching) * job.kernel.threads)
    for op in list(loop.body.block.ops):
        if isinstance(op, ops.LoadOp) and op.parent_op() is loop and (not has_dot or shape_of(op.result)[COL] == 1):
            is_plain = not any(is_tile(value) for value in closure(op.operands))
            if is_plain and elements_of(op.result) <= spare and hoist(job, loop, op.result):
                job.remark(op, "pipeline", "loaded once before the loop, since it is the same in every iteration")
                spare -= elements_of(op.result)


def _unconditional_dots(loop: scf.ForOp) -> Iterator[ops.DotOp]:
    """The loop's dots that stand in no branch. They may stand in inner loops."""
    for op in list(loop.body.block.ops):
        if isinstance(op, scf.ForOp):
            yield from _unconditional_dots(op)
        elif isinstance(op, ops.DotOp):
            yield op


def is_invariant(job: Job, loop: Loop, value: SSAValue, counter: SSAValue | None = None) -> bool:
    """Whether it can as well be computed before the loop, given `counter`, even if the loop has no iteration."""
    steps = backward_slice(loop, [value])
    used = [value, *(operand for op in steps for operand in op.operands)]
    if any(isinstance(arg, BlockArgument) and defined_in(loop, arg) and arg is not counter for arg in used):
        return False
    masked = [op for op in steps if isinstance(op, ops.LoadOp) and memory_of(op.memory).space == "global"]
    return all(is_pure(op) or (op in masked and not job.effects.written_in(loop, op.operands[0])) for op in steps)


def hoist(job: Job, loop: Loop, value: SSAValue) -> bool:
    """Moves the computation of `value` before the loop if it can, and says whether it stands there."""
    if not is_invariant(job, loop, value):
        return False
    for op in backward_slice(loop, [value]):
        move_before(op, loop)
    return True


def _step_of(job: Job, loop: scf.ForOp | scf.WhileOp, now: SSAValue, following: SSAValue) -> SSAValue | None:
    """What each iteration adds to an integer variable, if that is fixed."""
    args = operands_if(following, "add")
    if is_tile(now) or dtype_of(now) != job.kernel.index or now not in args:
        return None
    step = args[1] if args[0] is now else args[0]
    return step if hoist(job, loop, step) else None


def _can_count_steps(job: Job, loop: scf.ForOp) -> bool:
    """Whether `(counter - lb) / step` numbers the iterations. A difference that wraps must not be divided."""
    bounds = Bounds(job.kernel, job.options)
    gone = bounds.range(Affine.of(loop.body.block.args[0]) - bounds.form(loop.lb))
    return constant_of(loop.step) == 1 or gone.high <= Interval.of(dtype_of(loop.lb)).high


def _ends_alike(job: Job, end: SSAValue, step: SSAValue) -> bool:
    """Whether `while i < end: i += step` is a `for`, which stops where the `while` would wrap and go on."""
    bounds = Bounds(job.kernel, job.options)
    steps = bounds.range(step)
    if steps.low < 1:
        return False
    # A power of two that wraps comes round to the same values, so that loop would never end.
    is_power_of_two = steps.low == steps.high and steps.low.bit_count() == 1
    return is_power_of_two or bounds.range(end).high - 1 + steps.high <= Interval.of(dtype_of(end)).high


def _derive_from_counter(job: Job, loop: scf.ForOp) -> None:
    body = loop.body.block
    for first, now, following in zip(loop.iter_args, body.args[1:], terminator(body).operands, strict=True):
        step = _step_of(job, loop, now, following)
        if step is not None and loop.lb.type == now.type and (step is loop.step or _can_count_steps(job, loop)):
            builder = Builder(body, body.first_op)
            gone = builder.elementwise("sub", body.args[0], loop.lb)
            if step is not loop.step:
                gone = builder.elementwise("mul", builder.elementwise("div", gone, loop.step), step)
            now.replace_all_uses_with(builder.elementwise("add", first, gone))


def _count(job: Job, loop: scf.WhileOp) -> None:
    """Replaces a `while i < end` that adds a fixed step to `i` by a `for`."""
    before, after = blocks_of(loop)
    condition, *passed = terminator(before).operands
    compared = operands_if(condition, "lt") or operands_if(condition, "gt")[::-1]
    if not compared or passed != list(before.args) or compared[0] not in passed:
        return
    index = passed.index(compared[0])
    step = _step_of(job, loop, after.args[index], terminator(after).operands[index])
    if step is None or not _ends_alike(job, compared[1], step):
        return
    if not all(map(is_pure, list(before.ops)[:-1])) or not hoist(job, loop, compared[1]):
        return
    builder = Builder.before(loop)
    counted = builder.loop(loop.operands[index], compared[1], step, loop.operands)
    counted.attributes.update(loop.attributes)
    counter, *carried = counted.body.block.args
    carried[index] = counter
    with builder.inside(counted.body.block):
        clone_ops(builder, list(after.ops), dict(zip(after.args, carried, strict=True)))
    replace(loop, *counted.results)
