"""The built-ins that work on each element, of a tile or of a scalar."""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.check import arithmetic
from phobos.check.arithmetic import Operand, apply, assignable, check_shapes, convert, operate, readable, settle
from phobos.check.calls import Call
from phobos.check.constants import literal
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Iota, Mapped, Tile, Value
from phobos.check.widths import as_word, is_from_i64, is_word
from phobos.dtypes import BOOL, F16, F32, F64, I32, I64, U16, DType


def function(fn: str, call: Call) -> Value:
    return operate(call.cx, fn, [call[position] for position in range(len(call))], str(call))


def power(cx: Context, base: Operand, exponent: Operand) -> Value:
    """Python's `**`. A whole constant exponent multiplies, so it is exact on integers and takes a negative base."""
    given = exponent.value
    if not isinstance(given, Constant) or given.dtype == BOOL or not float(given.number).is_integer():
        return _real_power(cx, base, exponent)
    arithmetic.check_number(cx, base, "`**`")
    count, factor = int(given.number), base.value
    if not factor.dtype.is_float and (given.dtype.is_float or count < 0):
        factor = convert(cx, factor, F32)
    if count == 0:
        return arithmetic.select(
            cx, Constant(BOOL, BOOL, 1), Operand(cx.integer(1), base.span), Operand(factor, base.span), "`**`"
        )
    if count < 0:  # divide first, since the power of a large base would overflow where its reciprocal is subnormal
        factor = arithmetic.calculate(cx, "div", 1, factor)
    result = factor
    for digit in f"{abs(count):b}"[1:]:
        result = arithmetic.calculate(cx, "mul", result, result)
        if digit == "1":
            result = arithmetic.calculate(cx, "mul", result, factor)
    return result


def _real_power(cx: Context, base: Operand, exponent: Operand) -> Value:
    """`pow` needs a positive base. With an exponent of an integer type, the sign can be put back afterwards."""
    is_positive = isinstance(base.value, Constant) and base.value.number >= 0
    if exponent.value.dtype.kind not in ("int", "uint") or is_positive:
        if isinstance(base.value, Constant) and not is_positive:
            help = "convert a whole exponent to an integer, as in `(-1.0) ** n.int()`"
            raise cx.error(f"{base} is negative, so its power by the float {exponent} would be NaN", help)
        return operate(cx, "pow", [base, exponent], "`**`")
    size = operate(cx, "pow", [replace(base, value=operate(cx, "abs", [base], "`**`")), exponent], "`**`")
    is_odd = arithmetic.calculate(cx, "ne", arithmetic.calculate(cx, "and", exponent.value, 1), 0)
    is_negative = arithmetic.calculate(cx, "and", is_odd, arithmetic.calculate(cx, "lt", base.value, 0))
    negated = arithmetic.calculate(cx, "neg", size)
    return arithmetic.select(cx, is_negative, replace(base, value=negated), replace(base, value=size), "`**`")


def where(call: Call) -> Value:
    test, a, b = call[0], call[1], call[2]
    check_shapes(call.cx, [test, a, b])
    return arithmetic.select(call.cx, arithmetic.condition(call.cx, test, str(call)), a, b, str(call))


def is_nan(call: Call) -> Value:
    x = as_stored(call)
    return operate(call.cx, "ne", [x, x], str(call))


def is_infinite(call: Call) -> Value:
    size = operate(call.cx, "abs", [as_stored(call)], str(call))
    return arithmetic.calculate(call.cx, "eq", size, literal(call.cx, math.inf))


def as_stored(call: Call) -> Operand:
    """The argument in its own type, in which a half-precision result may have overflowed."""
    operand = call[0]
    arithmetic.check_number(call.cx, operand, str(call))
    return replace(operand, value=settle(call.cx, operand.value))


def accurate_or(call: Call) -> Value:
    """The second argument where the first needs all its digits, and else the third, which is cheaper."""
    return call[1 if call[0].value.dtype == F64 or call.cx.header.precise else 2].value


def argsel(call: Call) -> Value:
    operands = [call[position] for position in range(4)]
    check_shapes(call.cx, operands)
    test = operate(call.cx, "ge", operands[:2], str(call))
    return arithmetic.select(call.cx, test, operands[2], operands[3], str(call))


def iota(call: Call) -> Value:
    return Iota(I32, I32, (), call.constant(0, "the axis of `iota`"), call.cx.site)


def _low_bits(call: Call, dtype: DType) -> Value:
    operand = call[0]
    if operand.value.dtype.kind not in ("int", "uint"):
        raise call.cx.error(f"{call} takes integers, but {operand.described}")
    return convert(call.cx, operand.value, dtype)


def f16bits(call: Call) -> Value:
    return apply(call.cx, "bitcast", [_low_bits(call, U16)], F16)


def popcount(call: Call) -> Value:
    count = apply(call.cx, "popcount", [_low_bits(call, I32)], I32)
    return count if isinstance(count, Tile) else arithmetic.as_index(call.cx, count)


def conversion(dtype: DType, call: Call) -> Value:
    operand = call[0]
    value = operand.value
    is_multiplied = isinstance(value, Mapped) and value.wide and value.fn == "mul" and value.is_hashed
    if dtype == I64 and is_multiplied and not call.cx.in_library:
        help = "convert the tile before it is multiplied, as in `i64(t) * n`"
        call.cx.warn(call.cx.site, "overflow", f"{operand} is an `i32` tile, which wraps before it is converted", help)
    elif dtype == I64 and isinstance(value, Computed):
        value = value.wide or value
    elif dtype == I64 or dtype.is_float:
        value = arithmetic.as_written(call.cx, arithmetic.with_all_bits(call.cx, value))
    value = assignable(call.cx, replace(operand, value=settle(call.cx, value)), dtype)
    return readable(call.cx, replace(value, digits=None) if isinstance(value, Constant) else value)


def like(call: Call) -> Value:
    """The first argument, converted to the type of the second."""
    return conversion(call[1].value.dtype, call)


def widened(call: Call) -> Value:
    """The argument in the type that it is computed in, so that a name does not round it to half precision."""
    value = call[0].value
    return convert(call.cx, value, arithmetic.computed_in(value.dtype))


def i64_or_zero(call: Call) -> Value:
    """The argument if the author gave it 64 bits, and else a constant, whose high bits cost nothing."""
    value = call[0].value
    if isinstance(value, Mapped) and value.wide and value.from_i64:
        return value.wide
    return value if value.dtype == I64 and (isinstance(value, Tile) or is_from_i64(value)) else Constant(I64, I64, 0)


def unsigned_like(call: Call) -> Value:
    """The first argument, read as unsigned if the second is a `u32` in a 32-bit index."""
    value, other = call[0].value, call[1].value
    return as_word(value) if is_word(other) and value.held == I32 else value
