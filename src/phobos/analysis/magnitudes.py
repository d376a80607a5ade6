"""What the way a float is computed proves about its sign and its size. Each answer holds unless the value is NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import OpResult, SSAValue

from phobos.ir.editing import closure, operands_if, splat_of, terminator
from phobos.ir.gpu.ops import ConvertLayoutOp
from phobos.ir.types import dtype_of
from phobos.ir.walking import blocks_of


def is_never_negative(value: SSAValue) -> bool:
    def is_known(part: SSAValue) -> bool:
        number, factors = splat_of(part), operands_if(part, "mul")
        is_square = bool(factors) and factors[0] is factors[1]
        return is_square or bool(operands_if(part, "exp", "exp2", "abs")) or (number is not None and number >= 0)

    def parts(whole: SSAValue) -> Sequence[SSAValue]:
        if is_known(whole) or not dtype_of(whole).is_float:
            return ()
        return _choices(whole) or operands_if(whole, "add", "mul", "min", "max", "minimum", "maximum", "convert")

    return all(is_known(part) or parts(part) for part in closure([value], parts))


def is_at_most_one(value: SSAValue) -> bool:
    """In magnitude. The rescaling factor of an online softmax, `exp(old - max(old, ..))`, is."""

    def is_known(part: SSAValue) -> bool:
        if (number := splat_of(part)) is not None:
            return abs(number) <= 1
        return any(map(_is_distance_below_maximum, operands_if(part, "exp", "exp2")))

    def parts(whole: SSAValue) -> Sequence[SSAValue]:
        return _choices(whole) or operands_if(whole, "mul", "neg")

    return all(is_known(part) or parts(part) for part in closure([value], parts))


def is_finite(value: SSAValue, exponentials: bool = False) -> bool:
    """Whether it is one of some finite constants. With `exponentials`, those are taken to be finite too."""

    def is_known(part: SSAValue) -> bool:
        number = splat_of(part)
        return exponentials and bool(operands_if(part, "exp", "exp2")) if number is None else math.isfinite(number)

    return all(is_known(part) or _choices(part) for part in closure([value], _choices))


def _choices(value: SSAValue) -> Sequence[SSAValue]:
    """The values that this one only passes on."""
    if isinstance(value.owner, ConvertLayoutOp):
        return value.owner.operands
    if isinstance(value, OpResult) and isinstance(value.op, scf.IfOp):
        return [terminator(block).operands[value.index] for block in blocks_of(value.op)]
    return operands_if(value, "select")[1:] or operands_if(value, "copy")


def _in_any_layout(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ConvertLayoutOp):
        value = value.owner.operands[0]
    return value


def _is_distance_below_maximum(value: SSAValue) -> bool:
    """Whether it is `x - max(x, ..)`, or a positive constant times that."""
    factors = operands_if(value, "mul")
    for factor, other in (factors, factors[::-1]) if factors else ():
        if (splat_of(factor) or 0) > 0:
            value = other
    if not (sides := operands_if(_in_any_layout(value), "sub")):
        return False
    x, maximum = map(_in_any_layout, sides)
    return x in closure([maximum], lambda outer: [_in_any_layout(arg) for arg in operands_if(outer, "max", "maximum")])
