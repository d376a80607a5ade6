"""The elementwise functions of the tile IR, on NumPy arrays and scalars."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from phobos.dtypes import DType, converted
from phobos.ir.tile.functions import ASM, FARTHEST

Array = Any  # a NumPy array or scalar
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    """A GPU goes through the logarithm, so there even the square of a negative number is NaN."""
    return np.where(a < 0, np.nan, np.power(np.abs(a), b))


def fma(a: Array, b: Array, c: Array) -> Array:
    """The product is not rounded, since the wider type holds that of two `f32` exactly."""
    a, b, c = map(np.asarray, (a, b, c))
    wide = np.longdouble if c.dtype == np.float64 else np.float64
    return (a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(c.dtype)


def _widely(function: Callable[..., Array]) -> Callable[..., Array]:
    """Computes in the next wider type. In the type itself, NumPy's and the C library's may be several ulps off."""

    def rounded(*args: Array) -> Array:
        dtype = args[0].dtype
        return function(*(x.astype(np.longdouble if dtype == np.float64 else np.float64) for x in args)).astype(dtype)

    return rounded


def _from_math(function: Callable[[float], float], x: Array) -> Array:
    return np.vectorize(function, [x.dtype])(x)


def _popcount(x: Array) -> Array:
    return np.bitwise_count(x.astype(np.uint32)).astype(np.int32)


def bytes_of(word: Array) -> list[Array]:
    return [(word >> (8 * position)).astype(np.int8) for position in range(4)]


def word_of(*parts: Array) -> Array:
    """The word that has these four bytes."""
    return sum((part.astype(np.int32) & 0xFF) << (8 * position) for position, part in enumerate(parts))


def _dp4a(x: Array, y: Array, acc: Array) -> Array:
    return sum((a.astype(np.int32) * b for a, b in zip(bytes_of(x), bytes_of(y), strict=True)), acc)


def _byteperm(x: Array, y: Array, selector: Array) -> Array:
    picks = [(selector >> (4 * position)) & 7 for position in range(4)]
    return word_of(*(np.where(pick < 4, x, y) >> (8 * (pick & 3)) for pick in picks))


def _distance(a: Array, b: Array) -> Array:
    size = np.subtract(np.maximum(a, b), np.minimum(a, b)).astype(np.uint64)
    return np.minimum(size, FARTHEST).astype(np.int32) * np.where(a < b, -1, 1).astype(np.int32)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{"copy": lambda x: x, "select": np.where},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"min": np.fmin, "max": np.fmax, "neg": np.negative, "abs": np.abs},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "popcount": _popcount},
    **{"round": np.rint, "floor": np.floor, "ceil": np.ceil, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **{name: _widely(getattr(np, name)) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: _widely(getattr(np, name)) for name in ("tanh", "sin", "cos", "atan2")},
    **{"minimum": np.minimum, "maximum": np.maximum, "copysign": np.copysign},
    "erf": lambda x: _from_math(math.erf, x),
    "erfc": lambda x: _from_math(math.erfc, np.abs(x)),
    "pow": _widely(_power),
    "fma": fma,
    "dp4a": _dp4a,
    "byteperm": _byteperm,
    "from_e2m1": _E2M1.take,
    "distance": _distance,
}


def function(fn: str, result: DType) -> Callable[..., Array]:
    if fn == "convert":
        return lambda x: converted(x, result)
    if fn == "bitcast":
        return lambda x: np.asarray(x).view(result.numpy)
    return partial(_asm, fn.removeprefix(ASM), result) if fn.startswith(ASM) else FUNCTIONS[fn]


def _asm(text: str, result: DType, *args: Array) -> Array:
    from phobos.sim.inline import snippet  # the simulator is slow to import, and few kernels need it

    args = np.broadcast_arrays(*args)
    widths = (result.bits, *(1 if arg.dtype == bool else 8 * arg.itemsize for arg in args))
    return snippet(text, widths).run([arg.ravel() for arg in args]).view(result.numpy).reshape(args[0].shape)


def round_to_tf32(x: Array) -> Array:
    """Ten bits of fraction, ties away from zero."""
    rounded = ((np.ascontiguousarray(x).view(np.int32) + 0x1000) & -0x2000).view(np.float32)
    return np.where(np.isnan(x), x, rounded)
