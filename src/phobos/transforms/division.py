"""Finds the `f32` divisions whose last bits cannot show. A correctly rounded one costs about ten instructions.

The last bits are hidden in three cases:

- An operand already comes from one of the hardware's approximations, or the quotient ends up only in such values.
- The quotient is only scaled, and then rounded to a narrow float.
- The quotient is of a dot's result, whose order of summing is open. Then it may also be added to on its way to a narrow
  float, but not subtracted from.

They are never hidden before a step such as `floor`.

Quotients that a maximum may cancel must all be computed alike. They are approximated only together, if the kernel takes
that maximum itself and lets nothing but exponentials of them out.

Needs: no pass has yet made two copies of a value.
Ensures: each division is `tile.approximate` or `tile.exact`, and says what is known of the divisor.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.analysis.precision import APPROXIMATE, CHOOSING, CONTINUOUS, SCALING, Precision
from phobos.dtypes import F32
from phobos.ir.editing import find, operands_if, splat_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of


def approximate_divisions(job: Job) -> None:
    divisions = [op for op in find(job.kernel.func, ops.ElementwiseOp) if op.fn.data == "div"]
    # A prepass holds copies of the kernel's divisions, which keep what was decided there.
    divisions = [op for op in divisions if dtype_of(op.result) == F32 and not flags.is_settled(op)]
    if not divisions:
        return
    hidden = _hidden_quotients(Precision(job.kernel), {op.result for op in divisions})
    for op in divisions:
        (flags.APPROXIMATE if op.result in hidden else flags.EXACT).set(op)
        flags.DIVISOR_AT_LEAST_ONE.set(op, op.result in hidden and _least(op.args[1]) >= 1)


def _hidden_quotients(precision: Precision, quotients: set[SSAValue]) -> set[SSAValue]:
    inexact = precision.carrying_errors_of(APPROXIMATE)
    drowned = inexact | precision.ending_only_in(inexact.__contains__, CONTINUOUS)

    def is_coarse(value: SSAValue) -> bool:
        return value in drowned or precision.is_narrowed(value)

    hidden = drowned | precision.ending_only_in(is_coarse, SCALING | CHOOSING)
    subtracted_from = precision.leading_to(precision.differences(precision.steps), CONTINUOUS)
    of_dots = precision.carrying_errors_of({"dot"}) - subtracted_from
    hidden |= of_dots & precision.ending_only_in(is_coarse, CONTINUOUS)
    hidden -= precision.stepping

    cancelling = quotients & precision.cancelling
    kept_inside = precision.ending_only_in(lambda value: precision.steps[value].kind in APPROXIMATE, CONTINUOUS)
    feeds_a_maximum = cancelling & precision.leading_to(precision.extremes, CONTINUOUS)
    if not feeds_a_maximum or not cancelling <= kept_inside:
        hidden -= cancelling
    return quotients & hidden


def _least(value: SSAValue, depth: int = 4) -> float:
    """A lower bound."""
    if (number := splat_of(value)) is not None:
        return number
    if operands_if(value, "exp", "exp2", "abs"):
        return 0
    bounds = [_least(arg, depth - 1) for arg in operands_if(value, "add", "mul")] if depth else []
    if bounds and min(bounds) >= 0:
        return sum(bounds) if operands_if(value, "add") else 0
    return -float("inf")
