"""Compiles the rest of a kernel twice, where only a run-time number keeps a dot's operand from being aligned.

    span = K / parts                                  if span % 8 == 0: the same, with `span & -8` for `span`
    for k in range(part * span, ..): ..    becomes    else:             the same

Such numbers nearly always are multiples of 16 bytes, and then the copy engines can be used.
"""

from __future__ import annotations

import itertools
import math
from functools import cache, partial, reduce

from xdsl.dialects import scf
from xdsl.ir import OpResult, SSAValue

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds, loop_of
from phobos.analysis.job import Job
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    block_axes,
    clone_ops,
    closure,
    defined_in,
    find,
    in_loop,
    is_pure,
    is_repeatable,
    operands_if,
    terminator,
)
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile
from phobos.target import VECTOR_BYTES
from phobos.transforms.cleanup import clean_up

Wishes = dict[SSAValue, int]  # what each number would have to be a multiple of


def version_on_alignment(job: Job) -> None:
    func, bounds = job.kernel.func, Bounds(job.kernel, job.options)
    if not job.target.cp_async or job.kernel.pipeline == "off" or job.effects.ctas_may_wait:
        return
    operands = [operand for dot in find(func, ops.DotOp) for operand in (dot.a, dot.b)]
    feeding = closure(operands, lambda v: v.op.operands if isinstance(v, OpResult) and is_repeatable(v.op) else ())
    for loop in [op for op in func.walk() if isinstance(op, scf.ForOp) and not in_loop(op)]:
        loads = [load for load in find(loop, ops.LoadOp) if load.result in feeding]
        wishes = _merged([found for load in loads if (found := _wishes_of(job, bounds, loop, load))])
        if wishes and job.schedule.version_on_alignment:
            job.remark(loop, "pipeline", "compiled twice: a fast form is taken if its slices start on 16 bytes")
            _split(job, loop, wishes)
            clean_up(job)
            return


def _merged(parts: list[Wishes]) -> Wishes:
    return {value: math.lcm(*(other.get(value, 1) for other in parts)) for part in parts for value in part}


def _wishes_of(job: Job, bounds: Bounds, loop: scf.ForOp, load: ops.LoadOp) -> Wishes | None:
    def varies(value: SSAValue) -> bool:
        return defined_in(loop, value) or bool(block_axes(closure([value])))

    @cache
    def wishes(value: SSAValue, multiple: int, depth: int = 16) -> Wishes | None:
        if bounds.divisor(value) % multiple == 0:
            return {}
        if counted := loop_of(value):
            parts = [counted.lb, counted.step]
        elif factors := operands_if(value, "mul"):
            parts = [factor for factor in factors if constant_of(factor) is None]
            multiple //= math.gcd(multiple, math.prod(int(constant_of(factor) or 1) for factor in factors))
            parts = [min(parts or factors, key=varies)]  # one factor is enough
        elif not (parts := _terms(value)):
            is_hopeless = constant_of(value) is not None or isinstance(value.owner, ops.ContextOp)
            return None if is_hopeless or defined_in(loop, value) else {value: multiple}
        found = [wishes(part, multiple, depth - 1) if depth else None for part in parts]
        return None if None in found else _merged([part or {} for part in found])

    width = width_of(job, bounds, load)
    if width.axis is None or width.lines * dtype_of(load.result).bytes < VECTOR_BYTES:
        return None
    return wishes(load.offsets[load.axes[width.axis]], width.lines)


def _terms(value: SSAValue) -> list[SSAValue]:
    """Integers of which the value keeps every common divisor that is a power of two."""
    args = operands_if(value, "add", "sub", "min", "max", "convert", "select")[-2:]
    return [arg for arg in args if dtype_of(arg) in (I32, I64)]


def _split(job: Job, loop: scf.ForOp, wishes: Wishes) -> None:
    block = loop.parent
    assert block
    *body, end = block.ops
    first = 1 + max((index for index, op in enumerate(body) if any(r in wishes for r in op.results)), default=-1)
    rest, builder = body[first:], Builder.before(end)
    builder.location = loop.location

    def number(value: SSAValue, n: int) -> SSAValue:
        return builder.constant(n, dtype_of(value))

    rounded = {value: builder.elementwise("and", value, number(value, -n)) for value, n in wishes.items()}
    tests = [builder.elementwise("eq", *pair) for pair in rounded.items()]
    branch = builder.branch(reduce(partial(builder.elementwise, "and"), tests), end.operand_types)
    is_alike = block is job.kernel.body and not block_axes(closure(list(wishes)))
    flags.VERSIONED.set(branch)
    flags.SAME_IN_ALL_CTAS.set(branch, is_alike)
    with builder.inside(branch.true_region.block):
        for op in itertools.takewhile(lambda op: op is not rest[0], job.kernel.func.walk()):
            is_visible = op.parent is not None and op.parent.is_ancestor(branch)
            is_index = is_pure(op) and not is_tile(op.results[0]) and op.results[0] not in rounded
            if is_visible and is_index and any(operand in rounded for operand in op.operands):
                clone_ops(builder, [op], rounded)
        clone_ops(builder, rest, rounded)
        builder.finish(*(rounded.get(value, value) for value in end.operands))
    with builder.inside(branch.false_region.block):
        builder.move(*rest)
        builder.finish(*end.operands)
    terminator(block).operands = branch.results
