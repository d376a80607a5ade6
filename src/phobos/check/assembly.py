"""`asm`: the author's own PTX, as an elementwise function."""

from __future__ import annotations

from phobos.check.arithmetic import Operand, apply, check_shapes, convert, readable, settle
from phobos.check.calls import Builtin, Call
from phobos.check.values import Tile, Value, describe
from phobos.check.widths import as_from_i64, is_from_i64
from phobos.dtypes import I32, I64
from phobos.ir.tile.functions import ASM
from phobos.limits import MAX_ASM_ARGUMENTS, MAX_ASM_TEXT

_NO_BYTES = "PTX has no arithmetic on registers of 8 bits"


def _register(call: Call, operand: Operand) -> Value:
    """An index has 32 bits here, whatever its width in this launch, unless the author made it an `i64`."""
    value = settle(call.cx, operand.value)
    if value.dtype.bits == 8:
        help = "convert it with `i32(x)`, or join four into a word with `bitcast(x, i32)`"
        raise call.cx.error(f"{operand.described}, and {_NO_BYTES}", help)
    if value.dtype.kind == "int" and not isinstance(value, Tile):
        return convert(call.cx, value, I64 if is_from_i64(value) else I32)
    return value


def _asm(call: Call) -> Value:
    from phobos.sim.inline import BadText, snippet  # the simulator is slow to import, and few kernels need it

    cx, dtype, text = call.cx, call.dtype(0), call.entities[1]
    if not isinstance(text, str):
        raise cx.error(f"{call} takes its PTX second, as a string, but {call.text(1)} is {describe(text)}")
    if len(text) > MAX_ASM_TEXT:
        raise cx.error(f"the text of this `asm` has {len(text):,} characters, and the limit is {MAX_ASM_TEXT:,}")
    if dtype.bits == 8:
        raise cx.error(f"{call} cannot give `{dtype}`: {_NO_BYTES}", "give an `i32`, and convert or `bitcast` that")
    operands = [call[position] for position in range(2, len(call))]
    check_shapes(cx, operands)
    args = [_register(call, operand) for operand in operands]
    try:
        snippet(text, (dtype.bits, *(arg.dtype.bits for arg in args)))
    except BadText as error:
        message, help = error.args
        raise cx.error(f"in this `asm`, {message}", help) from None
    result = apply(cx, ASM + text, args, dtype)
    return readable(cx, as_from_i64(result, dtype == I64))


BUILTIN = Builtin(
    "asm(type: DType, text: str, *args: Value) -> Any",
    "Runs PTX on each element. `$0` is the result, of this type, and `$1` the first of `args`.",
    _asm,
    longest_list=MAX_ASM_ARGUMENTS,
)
