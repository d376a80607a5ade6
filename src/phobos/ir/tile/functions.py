"""The functions of `tile.elementwise`. Each executor has one entry for every row of this table.

Arithmetic is on `f32`, `f64`, `i8`, `i32` and `i64` only. Half-precision and unsigned values are
converted first, which is how a statement keeps extra precision until it ends.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from phobos.dtypes import BOOL, DTYPES, F32, F64, I8, I32, I64, DType

FLOATS = frozenset({F32, F64})
INTEGERS = frozenset({I8, I32, I64})
NUMBERS = FLOATS | INTEGERS
ANY = frozenset(DTYPES.values())
FARTHEST = 2**29


@dataclass(frozen=True)
class Function:
    arity: int
    dtypes: frozenset[DType]  # what the operands may be; all have one type, but for the condition of `select`
    result: Literal["same", "bool", "given"] = "same"


def _rows(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS: dict[str, Function] = {
    "copy": Function(1, ANY),  # broadcasts a scalar or a tile to the result's shape
    "select": Function(3, ANY),
    "convert": Function(1, ANY - {BOOL}, "given"),  # as the language's conversions
    "bitcast": Function(1, ANY - {BOOL}, "given"),
    # Integer `div` truncates. `rem` has the sign of its left side, on floats too. `min` and `max` ignore one NaN.
    **_rows("add sub mul div rem min max", Function(2, NUMBERS)),
    **_rows("neg abs", Function(1, NUMBERS)),
    **_rows("lt le gt ge", Function(2, NUMBERS, "bool")),
    **_rows("eq ne", Function(2, NUMBERS | {BOOL}, "bool")),
    **_rows("and or xor", Function(2, INTEGERS | {BOOL})),
    "not": Function(1, INTEGERS | {BOOL}),
    **_rows("shl shr", Function(2, INTEGERS)),  # `shr` keeps the sign
    "popcount": Function(1, frozenset({I32})),
    # `a - b` without wrapping, as an `i32` that stops at FARTHEST on either side. Positions are compared through it.
    "distance": Function(2, frozenset({I64}), "given"),
    **_rows("round floor ceil sqrt rsqrt", Function(1, FLOATS)),
    **_rows("exp exp2 log log2 tanh sin cos", Function(1, frozenset({F32}))),
    "pow": Function(2, frozenset({F32})),
    "fma": Function(3, FLOATS),
}
