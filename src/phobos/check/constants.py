"""Literals, and arithmetic on constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from phobos.check.context import Context
from phobos.check.values import Constant
from phobos.dtypes import BOOL, F32, F64, I32, I64, DType, converted
from phobos.ir.builder import wrap
from phobos.ir.tile.functions import ASM, FUNCTIONS
from phobos.syntax.integers import FOLDS


def literal(cx: Context, number: bool | int | float) -> Constant:
    if isinstance(number, bool):
        return Constant(BOOL, BOOL, int(number))
    if isinstance(number, float):
        rounded = _converted(number, F32)
        fits = math.isinf(rounded) == math.isinf(number) and (rounded == 0) == (number == 0)
        return Constant(F32, F32, rounded, number, None if fits else cx.site)
    bits = cx.index.bits
    if not -(2 ** (bits - 1)) <= number < 2**bits:
        help = "put `@index_bits(64)` before the kernel" if bits == 32 else None
        raise cx.error(f"{number} does not fit in the {bits}-bit index", help)
    if bits == 32:
        return Constant(I32, I32, wrap(number, bits), is_pattern=number >= 2**31, whole=number)
    return Constant(I64, I64, wrap(number, bits), from_i64=not -(2**31) <= number < 2**32)


def _converted(number: int | float, dtype: DType) -> int | float:
    with np.errstate(all="ignore"):
        result = converted(np.array(number), dtype)
    return float(result) if dtype.is_float else int(result)


def _whole(fn: str, args: Sequence[Constant]) -> int | None:
    """What a 64-bit index would give."""
    if all(arg.whole is None for arg in args) or any(arg.is_word for arg in args):
        return None
    return wrap(int(FOLDS[fn](*(arg.number if arg.whole is None else arg.whole for arg in args))), 64)


def fold(cx: Context, fn: str, args: Sequence[Constant], dtype: DType, held: DType) -> Constant | None:
    """The constant that an elementwise function gives, unless that is left to run time."""
    first = args[0]
    if fn == "convert" and held == F64 and first.digits is not None:
        return Constant(dtype, held, first.digits)
    if fn == "neg" and first.digits is not None:
        return Constant(dtype, held, -first.number, -first.digits, first.misfit)
    numbers = [cx.number(arg) for arg in args]
    if fn.startswith(ASM):
        return None
    if fn == "select":
        chosen = args[1 if first.number else 2]
        return Constant(dtype, held, chosen.number, chosen.digits, whole=chosen.whole)
    if fn == "convert":
        is_exact = held == F32 and not first.held.is_float
        return Constant(dtype, held, _converted(first.number, held), float(first.number) if is_exact else None)
    if first.held == BOOL:
        return Constant(dtype, held, int(not first.number if fn == "not" else FOLDS[fn](*numbers)))
    if not first.held.is_float:
        if fn not in FOLDS:
            return None
        number = int(FOLDS[fn](*numbers))
        if held == BOOL:
            return Constant(dtype, held, number)
        cx.ones_may_vary |= number == 1 and bool(cx.header.constants)
        return Constant(dtype, held, wrap(number, held.bits), whole=_whole(fn, args) if held == I32 else None)
    exact = FUNCTIONS[fn].fold
    if exact is None:
        return None
    with np.errstate(all="ignore"):
        result = exact(*map(first.held.numpy.type, numbers))
        if held == BOOL:
            return Constant(dtype, held, int(result))
        digits = [arg.digits for arg in args]
        return Constant(dtype, held, float(result), None if None in digits else float(exact(*digits)))
