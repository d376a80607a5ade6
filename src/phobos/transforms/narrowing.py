"""Computes in 32 bits what an `i32` tile and a 64-bit scalar mean in 64.

The checker widens the tile wherever the scalar's high bits matter. Each rewrite here is exact for all values.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder
from phobos.ir.editing import operands_if
from phobos.ir.tile import ops
from phobos.ir.tile.functions import COMPARISONS
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile

NARROW = Interval.of(I32)


def narrow(op: ops.ElementwiseOp, bounds: Bounds) -> SSAValue | None:
    """The value that replaces the op, if it is such a comparison, or narrows such a result again."""
    if op.fn.data in COMPARISONS:
        return _narrowed(Builder.before(op), op, bounds)
    wide = op.args[0].owner
    if op.fn.data == "convert" and dtype_of(op.result) == I32 and isinstance(wide, ops.ElementwiseOp):
        return _narrowed(Builder.before(op), wide, bounds) if wide.fn.data in ("div", "rem", "min", "max") else None
    return None


def _narrowed(builder: Builder, wide: ops.ElementwiseOp, bounds: Bounds) -> SSAValue | None:
    if dtype_of(wide.args[0]) != I64 or sum(map(is_tile, wide.args)) != 1:
        return None
    fn, (widened, scalar) = wide.fn.data, sorted(wide.args, key=is_tile, reverse=True)
    tile = next((arg for arg in operands_if(widened, "convert") if dtype_of(arg) == I32), None)
    if tile is None:
        return None
    if bounds.range(scalar) in NARROW:
        small = builder.convert(scalar, I32)
        return builder.elementwise(fn, *(tile if is_tile(arg) else small for arg in wide.args))
    if fn in ("min", "max"):
        return _extreme(builder, fn, tile, scalar, bounds.range(scalar))
    if fn in ("div", "rem") and is_tile(wide.args[0]):
        return _divided(builder, fn, tile, scalar)
    return None


def _extreme(builder: Builder, fn: str, tile: SSAValue, scalar: SSAValue, known: Interval) -> SSAValue:
    """A scalar beyond 32 bits loses to every element, or else wins against all, and then gives its low bits."""
    apply, small = builder.elementwise, builder.convert(scalar, I32)
    is_above = apply("gt", scalar, builder.constant(NARROW.high, I64))
    is_below = apply("lt", scalar, builder.constant(NARROW.low, I64))
    if fn == "min":
        loses, wins, neutral, may_win = is_above, is_below, NARROW.high, known.low < NARROW.low
    else:
        loses, wins, neutral, may_win = is_below, is_above, NARROW.low, known.high > NARROW.high
    result = apply(fn, tile, apply("select", loses, builder.constant(neutral, I32), small))
    return apply("select", wins, small, result) if may_win else result


def _divided(builder: Builder, fn: str, tile: SSAValue, divisor: SSAValue) -> SSAValue:
    """A divisor beyond 2^31 goes into no element. 2^31 itself wraps to its negation, which only flips the quotient."""
    apply, small = builder.elementwise, builder.convert(divisor, I32)
    fits = apply("eq", builder.convert(small, I64), divisor)
    is_edge = apply("eq", divisor, builder.constant(2**31, I64))
    if fn == "rem":
        return apply("select", apply("or", fits, is_edge), apply("rem", tile, small), tile)
    one, zero, minus_one = (builder.constant(number, I32) for number in (1, 0, -1))
    factor = apply("select", fits, one, apply("select", is_edge, minus_one, zero))
    return apply("mul", apply("div", tile, small), factor)
