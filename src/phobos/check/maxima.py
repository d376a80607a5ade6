"""Keeps `x - max(x)` at exactly 0 in half precision, where `x` is computed in `f32` and a name would round its maximum.

A `let` holds such a maximum unrounded. Once the kernel must round one, for a `var` or a tensor, the next attempt
rounds them all, and with them the values that they are subtracted from.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from xdsl.ir import Operation, SSAValue

from phobos.check.context import Context
from phobos.check.values import Computed, Mapped, Tile, Value, retyped
from phobos.dtypes import F32, DType, converted
from phobos.ir.builder import constant_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of

_ROUNDS = "rounds a maximum"
_CHOICES = ("max", "min", "maximum", "minimum", "select")


def _candidates(ssa: SSAValue, through: tuple[str, ...]) -> Iterator[SSAValue]:
    """The values whose elements this one takes its own from."""
    seen, pending = set[SSAValue](), [ssa]
    while pending:
        if (value := pending.pop()) in seen or dtype_of(value) != F32:
            continue
        seen.add(value)
        op = value.owner
        is_choice = isinstance(op, ops.ElementwiseOp) and op.fn.data in through
        if isinstance(op, Operation) and (is_choice or isinstance(op, ops.ReshapeOp | ops.TransposeOp)):
            pending += op.operands
        else:
            yield value


def _extreme_of(ssa: SSAValue) -> SSAValue | None:
    op = ssa.owner
    return op.source if isinstance(op, ops.ReduceOp) and op.kind.data in _CHOICES else None


def _fits(ssa: SSAValue, dtype: DType) -> bool:
    if source := _extreme_of(ssa):
        return all(_fits(part, dtype) for part in _candidates(source, (*_CHOICES, "abs", "neg", "copy")))
    if (number := constant_of(ssa)) is not None:
        with np.errstate(all="ignore"):
            return float(converted(np.array(number), dtype)) == number
    op = ssa.owner
    return isinstance(op, ops.ElementwiseOp) and op.fn.data == "convert" and dtype_of(op.operands[0]) == dtype


def is_unrounded(value: Value) -> bool:
    """Whether it is a half-precision maximum or minimum that its type may not hold."""
    seen, pending = set[Value](), [value] if value.dtype.is_half else []
    while pending:
        part = pending.pop()
        if part in seen or part.held != F32:
            continue
        seen.add(part)
        if isinstance(part, Mapped) and part.fn in _CHOICES:
            pending += part.args
        candidates = _candidates(part.ssa, _CHOICES) if isinstance(part, Computed) else ()
        if any(_extreme_of(ssa) and not _fits(ssa, value.dtype) for ssa in candidates):
            return True
    return False


def are_rounded(cx: Context) -> bool:
    return _ROUNDS in cx.learned


def note_rounding(cx: Context, value: Value) -> None:
    if is_unrounded(value):
        cx.learned.add(_ROUNDS)


def may_miss(x: Value, top: Value) -> bool:
    """Whether `top` could be the rounded maximum of the tile `x`, which is not rounded yet."""
    if not (isinstance(x, Tile) and x.dtype.is_half and x.held == F32 and top.dtype == x.dtype):
        return False
    if isinstance(top, Mapped):  # as in `max(m, rowmax(x))`
        return top.fn in _CHOICES and top.shape != x.shape and not is_unrounded(top)
    return top.held == x.dtype and not (isinstance(top, Tile) and top.shape == x.shape)


def shifted_rows(difference: Value) -> tuple[Value, Value] | None:
    """`x` and `top`, if it is `x - top` with one rounded `top` for each row. Under `exp`, that is a maximum."""
    if not (isinstance(difference, Mapped) and difference.fn == "sub" and difference.dtype.is_half):
        return None
    x, top = retyped(difference.args[0], difference.dtype), difference.args[1]
    if not (isinstance(top, Mapped) and top.fn == "convert" and top.shape[-1:] == (1,)):
        return None
    return (x, top) if may_miss(x, top.args[0]) else None
