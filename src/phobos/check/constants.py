"""Literals, and arithmetic on constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from phobos.check.context import Context
from phobos.check.values import Constant
from phobos.dtypes import BOOL, F32, F64, DType, converted
from phobos.ir.builder import wrap
from phobos.ir.tile.functions import FUNCTIONS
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
    return Constant(cx.index, cx.index, wrap(number, bits), is_pattern=bits == 32 and number >= 2**31)


def _converted(number: int | float, dtype: DType) -> int | float:
    with np.errstate(all="ignore"):
        result = converted(np.array(number), dtype)
    return float(result) if dtype.is_float else int(result)


def fold(cx: Context, fn: str, args: Sequence[Constant], dtype: DType, held: DType) -> Constant | None:
    """The constant that an elementwise function gives, unless that is left to run time."""
    first = args[0]
    if fn == "convert" and held == F64 and first.digits is not None:
        return Constant(dtype, held, first.digits)
    if fn == "neg" and first.digits is not None:
        return Constant(dtype, held, -first.number, -first.digits, first.misfit)
    numbers = [cx.number(arg) for arg in args]
    if fn == "select":
        chosen = args[1 if first.number else 2]
        return Constant(dtype, held, chosen.number, chosen.digits)
    if fn == "convert":
        is_exact = held == F32 and not first.held.is_float
        return Constant(dtype, held, _converted(first.number, held), float(first.number) if is_exact else None)
    if first.held == BOOL:
        return Constant(dtype, held, int(not first.number if fn == "not" else FOLDS[fn](*numbers)))
    if not first.held.is_float:
        if fn not in FOLDS:
            return None
        whole = int(FOLDS[fn](*numbers))
        return Constant(dtype, held, whole if held == BOOL else wrap(whole, held.bits))
    exact = FUNCTIONS[fn].fold
    if exact is None:
        return None
    with np.errstate(all="ignore"):
        result = exact(*map(first.held.numpy.type, numbers))
        if held == BOOL:
            return Constant(dtype, held, int(result))
        digits = [arg.digits for arg in args]
        return Constant(dtype, held, float(result), None if None in digits else float(exact(*digits)))
