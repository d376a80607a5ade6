"""Finds dots whose operands were only widened, so that tensor cores can multiply the narrow values exactly.

The product of two `f16`, or of two `bf16`, has at most 22 significant bits, so it is the same as in `f32`. Both types
hold every fp8 number and every 8-bit integer. A dot of `i8` into `i32` wraps just as one of `i32` does.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.dtypes import BF16, F8E8M0, F16, F32, I8, I32, DType
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile

Move = ops.TransposeOp | ops.ReshapeOp


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether converting changes no value. The answer is only needed for sources of up to 16 bits."""
    if wide == narrow:
        return True
    if F8E8M0 in (wide, narrow):
        return wide in (BF16, F32)
    if wide == F32:
        return narrow.bits <= 16
    return narrow.bits == 8 and (wide.is_half or (wide == I32 and not narrow.is_float))


def widening_steps(value: SSAValue) -> tuple[SSAValue, list[Move]]:
    """The earliest tile that `value` is an exact copy of, and the ops that rearrange it on the way, in order."""
    moves, dtypes = list[Move](), set[DType]()
    found = value, list(moves)
    while True:
        op = value.owner
        if isinstance(op, Move):
            moves.insert(0, op)
        elif isinstance(op, ops.ElementwiseOp) and op.fn.data == "convert" and is_tile(op.args[0]):
            dtypes.add(dtype_of(value))
        else:
            return found
        value = op.operands[0]
        if all(_holds(dtype, dtype_of(value)) for dtype in dtypes):
            found = value, list(moves)


def exact_operand_type(a: SSAValue, b: SSAValue) -> DType | None:
    """The tensor cores' type that holds all values of these `f32` or `i32` operands, if there is one."""
    sources = [dtype_of(widening_steps(operand)[0]) for operand in (a, b)]
    if dtype_of(a) == I32:
        return I8 if sources == [I8, I8] else None
    if dtype_of(a) != F32:
        return None
    # Never fp8: those tensor cores keep fewer bits of the accumulator.
    return next((half for half in (F16, BF16) if all(_holds(half, dtype) for dtype in sources)), None)
