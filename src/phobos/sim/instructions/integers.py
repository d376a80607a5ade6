"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.numbers import BITS, I64, TYPES, U64

Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Truncates. Division by zero is unspecified; the hardware sets every bit."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~b, np.fmod(a, b))


_BINARY: dict[str, Binary] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": _remainder,
}


@handles(*_BINARY)
def binary(op: Decoder) -> Run:
    (name,) = op.types
    function = _BINARY[op.name]
    if name == "s32" and op.take("sat"):
        return op.elementwise(
            lambda a, b: function(a.astype(I64), b).clip(-(2**31), 2**31 - 1).astype(a.dtype), name, name, name
        )
    if op.take("relu"):
        return op.elementwise(lambda a, b: np.maximum(function(a, b), 0), name, name, name)
    if op.name in ("add", "sub"):
        name = name.replace("s", "u")  # the same bits, without a view
    return op.elementwise(function, name, name, name)


@handles("neg", "abs")
def unary(op: Decoder) -> Run:
    (name,) = op.types
    return op.elementwise(np.negative if op.name == "neg" else np.abs, name, name)


def _high_64(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a_high, a_low), (b_high, b_low) = divmod(a.view(U64), 2**32), divmod(b.view(U64), 2**32)
    middle = a_high * b_low + ((a_low * b_low) >> 32)
    high = (a_high * b_high + (middle >> 32) + ((a_low * b_high + middle % 2**32) >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


@handles("mul", "mad")
def multiply(op: Decoder) -> Run:
    (name,) = op.types
    half, bits = op.take_one(("lo", "hi", "wide")), BITS[name]
    double = f"{name[0]}{2 * bits}"

    def wide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.multiply(a, b, dtype=TYPES[double])

    def high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _high_64(a, b) if bits == 64 else (wide(a, b) >> bits).astype(a.dtype)

    products: dict[str, Binary] = {"lo": np.multiply, "hi": high, "wide": wide}
    product, result = products[half], double if half == "wide" else name
    if op.name == "mul":
        return op.elementwise(product, result, name, name)
    return op.elementwise(lambda a, b, c: product(a, b) + c, result, name, name, result)


@handles("dp4a")
def dot_of_bytes(op: Decoder) -> Run:
    a_type, b_type = (TYPES[f"{name[0]}8"] for name in op.types)

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = np.multiply(a.view(a_type), b.view(b_type), dtype=np.int32)
        return c + products[0::4] + products[1::4] + products[2::4] + products[3::4]

    return op.elementwise(dot, "s32", "b32", "b32", "s32")
