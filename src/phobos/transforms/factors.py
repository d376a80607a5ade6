"""Takes signs and factors off the dots that a loop adds up, so that the tensor cores can do the adding.

    acc = first                                   sum = 0
    for k: acc -= alpha * dot(..)    becomes      for k: sum = dot(.., sum)
                                                  acc = first - alpha * sum

    x - dot(a, b)                    becomes      dot(a, b, x), with `negate`

The plain sum must not overflow where the loop did not. With `f16` or fp8 operands it cannot. With wider operands, only
constant factors of magnitude 1 or more are taken out, since the loop's own sum was then at least as large.

Nor may a NaN be lost. With an infinite factor, the loop gives NaN if any two dots differ in sign, and the plain sum
cannot tell whether they did. So an infinite factor always gives NaN.
"""

from __future__ import annotations

import math
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import F8E4M3, F8E5M2, F16, F32, I32
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    backward_slice,
    clone_ops,
    definer_of,
    factors_of,
    find,
    is_zero,
    move_before,
    operands_if,
    replace,
    splat_of,
    terminator,
    users,
)
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, shape_of
from phobos.transforms.loops import is_invariant

_BOUNDED = (F16, F8E4M3, F8E5M2)  # a product of two is under 2^32


def take_out_factors(job: Job) -> None:
    for loop in find(job.kernel.func, scf.ForOp):
        for index in range(len(loop.results)):
            _take_out(job, loop, index)
    for op in find(job.kernel.func, ops.ElementwiseOp):
        if op.fn.data == "sub" and _is_open(op.args[1], op):
            replace(op, _subtracted(op, *op.args))


def _is_open(value: SSAValue, user: Operation) -> bool:
    """Whether it is a chain of half-precision dots that starts from zero, and that only `user` needs."""
    dot = value.owner
    if not isinstance(dot, ops.DotOp) or not dtype_of(dot.a).is_half or value.type != user.results[0].type:
        return False
    return dot.parent is user.parent and value.has_one_use() and (is_zero(dot.acc) or _is_open(dot.acc, user))


def _subtracted(place: Operation, first: SSAValue, chain: SSAValue) -> SSAValue:
    dot, builder = chain.owner, Builder.before(place)
    assert isinstance(dot, ops.DotOp)
    acc = builder.broadcast(first, shape_of(chain)) if is_zero(dot.acc) else _subtracted(place, first, dot.acc)
    new = builder.insert(dot.clone())
    new.operands[2] = acc
    new.negate = None if dot.negate else UnitAttr()
    return new.result


def _take_out(job: Job, loop: scf.ForOp, index: int) -> None:
    body = loop.body.block
    now, following = body.args[1 + index], terminator(body).operands[index]
    terms, update = operands_if(following, "add", "sub"), following.owner
    if dtype_of(now) != F32 or now not in terms or not (now.has_one_use() and following.has_one_use()):
        return
    assert isinstance(update, ops.ElementwiseOp)
    term = terms[1] if terms[0] is now or update.fn.data == "sub" else terms[0]
    dot = next((factor.owner for factor in factors_of(term) if isinstance(factor.owner, ops.DotOp)), None)
    if not dot or dot.parent is not body or not is_zero(dot.acc) or dot.result.type != now.type:
        return
    factors = [factor for factor in factors_of(term) if factor is not dot.result]
    if not factors or not dot.result.has_one_use() or not all(is_invariant(job, loop, factor) for factor in factors):
        return

    if dtype_of(dot.a) not in _BOUNDED and not all(abs(splat_of(factor) or 0) >= 1 for factor in factors):
        message = (
            f"its factor is applied in every iteration: a sum of {dtype_of(dot.a)} products might overflow without"
        )
        job.remark(dot, "dot", message, "declined", "if it cannot, multiply the accumulator after the loop")
        return

    first, result, builder = loop.iter_args[index], loop.results[index], Builder.after(loop)
    uses = list(result.uses)
    scaled = _scaled_sum(builder, loop, term, dot, result)
    total = builder.elementwise(update.fn.data, first, scaled)
    loop.operands[3 + index] = Builder.before(loop).fill(0, F32, shape_of(now))
    dot.operands[2], terminator(body).operands[index] = now, dot.result
    for use in uses:
        use.operation.operands[use.index] = total
    _sink(job, first, users(first)[0])
    job.remark(dot, "dot", "its factor is applied once, after the loop")


def _scaled_sum(builder: Builder, loop: scf.ForOp, term: SSAValue, dot: ops.DotOp, total: SSAValue) -> SSAValue:
    """The term of one iteration, with the sum of all dots in the place of `dot`, and multiplied in the same order.

    In `a * (b * sum)` the inner product could overflow though no `b * dot` did. So the sum is first divided by a power
    of two that is no less than the number of iterations, and multiplied by it last.
    """
    mapping: dict[SSAValue, SSAValue] = {}
    chain: list[SSAValue] = [dot.result]
    while chain[-1] is not term:
        chain.append(users(chain[-1])[0].results[0])
    factors = [next(arg for arg in operands_if(after, "mul") if arg is not before) for before, after in pairwise(chain)]
    clone_ops(builder, backward_slice(loop, factors), mapping)
    # With no iterations, an infinite factor must not meet the zeros.
    has_run, one = builder.elementwise("lt", loop.lb, loop.ub), builder.constant(1, F32)
    factors = [_nan_if_infinite(builder, mapping.get(factor, factor)) for factor in factors]
    factors = [builder.elementwise("select", has_run, factor, one) for factor in factors]
    if len(factors) > 1:
        count = _power_of_two_above_trip_count(builder, loop)
        factors = [builder.elementwise("div", one, count), *factors, count]
    for factor in factors:
        total = builder.elementwise("mul", total, factor)
    flags.CONTRACT.set(definer_of(total))  # or it could overflow before it meets the first value
    return total


def _nan_if_infinite(builder: Builder, factor: SSAValue) -> SSAValue:
    if math.isfinite(splat_of(factor) or math.inf):
        return factor
    is_infinite = builder.elementwise("eq", builder.elementwise("abs", factor), builder.constant(math.inf, F32))
    return builder.elementwise("select", is_infinite, builder.constant(math.nan, F32), factor)


def _power_of_two_above_trip_count(builder: Builder, loop: scf.ForOp) -> SSAValue:
    low, high, step = (builder.convert(bound, F32) for bound in (loop.lb, loop.ub, loop.step))
    count = builder.elementwise("div", builder.elementwise("sub", high, low), step)
    count = builder.elementwise("max", count, builder.constant(1, F32))
    exponent = builder.elementwise(
        "and", builder.elementwise("bitcast", count, dtype=I32), builder.constant(0xFF << 23, I32)
    )
    return builder.elementwise("mul", builder.elementwise("bitcast", exponent, dtype=F32), builder.constant(2, F32))


def _sink(job: Job, value: SSAValue, user: Operation) -> None:
    """Moves what computes the value down to its one user, so that no registers hold it meanwhile."""
    op = value.owner
    if not isinstance(op, ops.ElementwiseOp | ops.LoadOp) or op.parent is not user.parent or not value.has_one_use():
        return
    passed = op.next_op
    while isinstance(op, ops.LoadOp) and passed and passed is not user:
        if job.effects.written_in(passed, op.memory):
            return
        passed = passed.next_op
    move_before(op, user)
    for operand in op.operands:
        _sink(job, operand, op)
