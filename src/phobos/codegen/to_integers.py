"""Converts `f32` tiles to integers, as quantizing does.

`cvt` saturates and turns NaN into 0, as the language does. It can also round first, so `i32(round(x))` is one
instruction. `cvt.pack` clamps two integers to bytes and shifts them into a word. On `sm_90`, ptxas makes one `F2IP` of
it and its two conversions, so `i8(round(x))` takes half an instruction for each element. A clamp to whole
numbers may stand between, since it commutes with rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from phobos.codegen.assembly import compute
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import apply
from phobos.codegen.words import unpack
from phobos.dtypes import F32, I8, I32, U8
from phobos.ir.editing import operands_if, splat_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile

ROUNDINGS = {"round": "rni", "floor": "rmi", "ceil": "rpi"}
MOST_CLAMPS = 2


def to_integers(
    e: Emitter, op: ops.ElementwiseOp, spread: Callable[[Emitter, SSAValue, SSAValue], Sequence[Value]]
) -> list[Value] | None:
    """None for a conversion that has no such short way."""
    (source,), target = op.args, dtype_of(op.result)
    if dtype_of(source) != F32 or target not in (I8, U8, I32) or not is_tile(source):
        return None
    clamps, mode, source = _rounding_behind(source)
    if target == I32 and mode == "rzi":
        return None
    values = spread(e, source, op.result)
    for fn, bound in clamps:
        values = [apply(fn, value, e.f.constant("float", bound)) for value in values]
    whole = [compute(e.f, f"cvt.{mode}.s32.f32", "i32", value) for value in values]
    if target == I32:
        return whole
    name, zero = f"cvt.pack.sat.{'s8' if target == I8 else 'u8'}.s32.b32", e.f.constant("i32", 0)
    padded, words = whole + [zero] * (-len(whole) % 4), []
    for first, second, third, fourth in zip(*(padded[at::4] for at in range(4)), strict=True):
        words.append(compute(e.f, name, "i32", second, first, compute(e.f, name, "i32", fourth, third, zero)))
    return unpack(words, "i8", len(whole))


def _rounding_behind(tile: SSAValue) -> tuple[list[tuple[str, float]], str, SSAValue]:
    """Each `min` or `max` after a rounding, the rounding, and its operand. With none, the tile itself is truncated."""
    clamps, inner = list[tuple[str, float]](), tile
    while isinstance(op := inner.owner, ops.ElementwiseOp) and len(clamps) <= MOST_CLAMPS:
        if op.fn.data in ROUNDINGS:
            return clamps, ROUNDINGS[op.fn.data], op.args[0]
        sides = sorted(operands_if(inner, "min", "max"), key=is_tile)
        if not sides or (bound := splat_of(sides[0])) is None or not float(bound).is_integer():
            break
        clamps, inner = [(op.fn.data, bound), *clamps], sides[1]
    return [], "rzi", tile
