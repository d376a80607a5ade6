"""Decides which multiplications are contracted with their addition into one `fma`, which rounds once.

Neither LLVM nor ptxas is allowed to: both contract a product that has several users, and then `x * s - max(x * s)`
compares the exact product with the rounded one. Here a product is contracted only if the sum is its one user, and if
nothing downstream relies on exact cancellation. A product that never rounds, such as `0.5 * x`, cancels either way.

Needs: no pass has yet made two copies of a value, so that all copies will inherit one decision.
Ensures: each float multiplication that is added to something is `tile.contract` or `tile.exact`.
"""

from __future__ import annotations

import math

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.precision import Precision, kind_of
from phobos.dtypes import F8E4M3, F8E5M2, F16
from phobos.ir.editing import contracted_factors, find, is_zero, operands_if, splat_of, users
from phobos.ir.tile import flags, ops
from phobos.ir.tile.folds import Combiner, CombinerAttr, CombiningOp
from phobos.ir.types import dtype_of, shape_of

_BOUNDED = (F16, F8E4M3, F8E5M2)  # below 2^16


def contract_multiplies(job: Job) -> None:
    precision = Precision(job.kernel)
    for op in find(job.kernel.func, ops.ElementwiseOp):
        # A prepass holds copies of the kernel's multiplications, which keep what was decided there.
        if op.fn.data != "mul" or not dtype_of(op.result).is_float or flags.is_settled(op):
            continue
        sums = [user for user in users(op.result) if kind_of(user) in ("add", "sub", "sum")]
        if sums:
            is_only_user = op.result.has_one_use() and sums[0].parent is op.parent
            cancels = not isinstance(sums[0], ops.ReduceOp) and sums[0].results[0] in precision.cancelling
            is_hidden = is_only_user and (not cancels or _never_rounds(op))
            (flags.CONTRACT if is_hidden and _has_room(sums[0], op.result) else flags.EXACT).set(op)
    for combining in find(job.kernel.func, CombiningOp):
        combining.combiner = CombinerAttr(_contracted(combining.combiner.data))


def _contracted(combiner: Combiner) -> Combiner:
    """A product in a combiner is contracted only with an addition, and only if no equal product could cancel it."""
    block = combiner.region.clone().block
    products = [op for op in block.ops if kind_of(op) == "mul" and dtype_of(op.results[0]).is_float]
    for product in products:
        result, takers = product.results[0], users(product.results[0])
        has_twin = sum(set(other.operands) == set(product.operands) for other in products) > 1
        if len(takers) == 1 and kind_of(takers[0]) == "add" and not has_twin and _has_room(takers[0], result):
            flags.CONTRACT.set(product)
    return Combiner.of(block)


def _never_rounds(product: ops.ElementwiseOp) -> bool:
    """Whether the product is exact: all its digits fit, and it cannot overflow.

    If it could overflow, a copy of it might be infinite where the `fma` is not.
    """

    def is_widened(factor: SSAValue) -> bool:
        return any(dtype_of(source) in _BOUNDED for source in operands_if(factor, "convert"))

    def is_bounded(factor: SSAValue) -> bool:
        """Below 2^32 times the depth of a dot."""
        dot = factor.owner
        return is_widened(factor) or (isinstance(dot, ops.DotOp) and dtype_of(dot.a) in _BOUNDED and is_zero(dot.acc))

    def shifts_safely(factor: SSAValue, other: SSAValue) -> bool:
        fraction, exponent = math.frexp(splat_of(factor) or 0)
        return abs(fraction) == 0.5 and exponent <= (32 if is_bounded(other) else 1)

    a, b = product.args
    is_exact = shifts_safely(a, b) or shifts_safely(b, a) or (is_widened(a) and is_widened(b))
    return is_exact and not dtype_of(product.result).is_narrow


def _has_room(total: Operation, product: SSAValue) -> bool:
    """Whether the sum can take the product as an `fma`. It takes only one, and none that broadcasts."""
    if isinstance(total, ops.ReduceOp):
        return True
    return shape_of(product) == shape_of(total.results[0]) and not any(map(contracted_factors, total.operands))
