"""The functions of `tile.elementwise`. Each executor has one entry for every row of this table.

A row with a `builtin` also declares that built-in to the checker, and its stub in `phobos.lang` is generated from it.

Arithmetic is on `f32`, `f64` and the signed integers only. Half-precision and unsigned values are
converted first, which is how a statement keeps extra precision until it ends.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from phobos.dtypes import BOOL, DTYPES, F32, F64, I8, I16, I32, I64, DType
from phobos.frozen import frozen

FLOATS = frozenset({F32, F64})
INTEGERS = frozenset({I8, I16, I32, I64})
NUMBERS = FLOATS | INTEGERS
ANY = frozenset(DTYPES.values())
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
FARTHEST = 2**29
ASM = "asm "  # a name that starts with this is no row of the table: the rest of it is the PTX that defines it


@frozen
class Function:
    arity: int
    dtypes: frozenset[DType]  # what the operands may be; all have one type, but for the condition of `select`
    result: Literal["same", "bool", "given"] = "same"
    _: KW_ONLY
    fold: Callable[..., Any] | None = None  # on float constants. Only an exact function has one.
    keeps_integers: bool = False  # it takes floats, and an integer is its own result. Others convert it to `f32`.
    builtin: str | None = None  # its name in the language, where it has one
    doc: str = ""


def _rows(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


_FAST = "which is approximate on `f32`"

# The elementwise built-ins. Only the library sees a name that starts with `_`; the IR's name is without it.
_BUILTINS = (
    Function(1, FLOATS, builtin="exp", doc=f"e to the `x`, {_FAST}."),
    Function(1, FLOATS, builtin="_exp2"),
    Function(1, FLOATS, builtin="expm1", doc="`exp(x) - 1`, which is accurate near 0 too."),
    Function(1, FLOATS, builtin="log", doc=f"The natural logarithm, {_FAST}."),
    Function(1, FLOATS, builtin="_log2"),
    Function(1, FLOATS, builtin="log1p", doc="`log(1 + x)`, which is accurate near 0 too."),
    Function(1, FLOATS, builtin="tanh", doc=f"The hyperbolic tangent, {_FAST}."),
    Function(1, FLOATS, builtin="sin", doc=f"The sine, {_FAST}."),
    Function(1, FLOATS, builtin="cos", doc=f"The cosine, {_FAST}."),
    Function(2, FLOATS, builtin="atan2", doc="The angle of the point (`b`, `a`), from -pi to pi."),
    Function(2, FLOATS, builtin="pow", doc="`a` to the `b`, for a positive `a`."),
    Function(1, FLOATS, builtin="_erf"),
    Function(1, FLOATS, builtin="_erfc"),  # 1 - erf(abs(x))
    Function(2, FLOATS, builtin="copysign", fold=np.copysign, doc="The magnitude of `a` with the sign of `b`."),
    Function(1, FLOATS, builtin="sqrt", fold=np.sqrt, doc="The square root, which is approximate on `f32`."),
    Function(1, FLOATS, builtin="rsqrt", doc="`1 / sqrt(x)`, which is approximate on `f32`."),
    Function(
        1, FLOATS, builtin="round", fold=np.rint, keeps_integers=True, doc="The nearest whole number, ties to even."
    ),
    Function(1, FLOATS, builtin="floor", fold=np.floor, keeps_integers=True, doc="The whole number at or below `x`."),
    Function(1, FLOATS, builtin="ceil", fold=np.ceil, keeps_integers=True, doc="The whole number at or above `x`."),
    Function(1, NUMBERS, builtin="abs", fold=np.abs, doc="The magnitude of a float or an integer."),
    Function(2, NUMBERS, builtin="min", fold=np.fmin, doc="The smaller of two values, ignoring a NaN."),
    Function(2, NUMBERS, builtin="max", fold=np.fmax, doc="The larger of two values, ignoring a NaN."),
    Function(2, NUMBERS, builtin="minimum", fold=np.minimum, doc="The smaller of two values, or NaN if either is."),
    Function(2, NUMBERS, builtin="maximum", fold=np.maximum, doc="The larger of two values, or NaN if either is."),
)

# `min` and `max` differ from `minimum` and `maximum` only on NaN. So for integers the checker writes the short ones.
PASSING_OVER_NAN = {"minimum": "min", "maximum": "max"}

FUNCTIONS: dict[str, Function] = {
    "copy": Function(1, ANY),  # broadcasts a scalar or a tile to the result's shape
    "select": Function(3, ANY),
    "convert": Function(1, ANY - {BOOL}, "given"),  # as the language's conversions
    "bitcast": Function(1, ANY - {BOOL}, "given"),
    "add": Function(2, NUMBERS, fold=np.add),
    "sub": Function(2, NUMBERS, fold=np.subtract),
    "mul": Function(2, NUMBERS, fold=np.multiply),
    "div": Function(2, NUMBERS, fold=np.divide),  # on integers it truncates
    "rem": Function(2, NUMBERS, fold=np.fmod),  # has the sign of its left side, on floats too
    "neg": Function(1, NUMBERS, fold=np.negative),
    "lt": Function(2, NUMBERS, "bool", fold=np.less),
    "le": Function(2, NUMBERS, "bool", fold=np.less_equal),
    "gt": Function(2, NUMBERS, "bool", fold=np.greater),
    "ge": Function(2, NUMBERS, "bool", fold=np.greater_equal),
    "eq": Function(2, NUMBERS | {BOOL}, "bool", fold=np.equal),
    "ne": Function(2, NUMBERS | {BOOL}, "bool", fold=np.not_equal),
    **_rows("and or xor", Function(2, INTEGERS | {BOOL})),
    "not": Function(1, INTEGERS | {BOOL}),
    **_rows("shl shr", Function(2, INTEGERS)),  # `shr` keeps the sign
    "popcount": Function(1, frozenset({I32})),
    **_rows("dp4a byteperm", Function(3, frozenset({I32}))),
    "from_e2m1": Function(1, frozenset({I32}), "given"),  # the `f32` of a 4-bit float's code, from 0 to 15
    # `a - b` without wrapping, as an `i32` that stops at FARTHEST on either side. Positions are compared through it.
    "distance": Function(2, frozenset({I64}), "given"),
    "fma": Function(3, FLOATS),
    **{function.builtin.removeprefix("_"): function for function in _BUILTINS if function.builtin},
}
