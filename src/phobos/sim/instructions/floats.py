"""Floating-point arithmetic. The `approx` instructions give the rounded exact result, which the hardware's is near."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.faults import Unsupported
from phobos.sim.numbers import F32, F64, ROUNDINGS, TYPES, flush, fma_f32, fma_f64, odd_sum, raw, round_to, saturate

Function = Callable[..., np.ndarray]

_BASIC: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UNARY: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, values.dtype.type(0))


def _emit(op: Decoder, function: Function) -> Run:
    """Applies the modifiers that all share."""
    (name,) = op.types
    ftz = op.take("ftz") and name != "f64"
    clamp = saturate if op.take("sat") else _relu if op.take("relu") else None

    def modified(*values: np.ndarray) -> np.ndarray:
        result = flush(function(*map(flush, values))) if ftz else function(*values)
        return clamp(result) if clamp else result

    return op.elementwise(modified if ftz or clamp else function, *[name] * len(op.operands))


def _rounded(function: Function, dtype: np.dtype, rounding: str) -> Function:
    """Computes in f64, and rounds that to a narrower type."""
    if dtype == F64:
        raise Unsupported("f64 arithmetic can only round to nearest")

    def evaluate(*values: np.ndarray) -> np.ndarray:
        return round_to(function(*(x.astype(F64) for x in values)), dtype, rounding)

    return evaluate


@handles(*_BASIC, floats=True)
def basic(op: Decoder) -> Run:
    dtype, function = TYPES[op.types[0]], _BASIC[op.name]
    if op.name == "div" and op.take("full", "approx") == "approx":  # a huge divisor's reciprocal is flushed
        return _emit(op, lambda a, b: np.where(np.abs(b) > 2.0**126, a * (0 / np.copysign(1, b)), a / b))
    if (rounding := op.take(*ROUNDINGS) or "rn") == "rn":
        return _emit(op, function)
    sums: dict[str, Function] = {
        "add": lambda a, b: odd_sum(a, b, rounding),
        "sub": lambda a, b: odd_sum(a, -b, rounding),
    }
    return _emit(op, _rounded(sums.get(op.name, function), dtype, rounding))


@handles("fma", "mad", floats=True)
def fused_multiply_add(op: Decoder) -> Run:
    dtype, rounding = TYPES[op.types[0]], op.take_one(ROUNDINGS)
    if rounding == "rn" and dtype in (F32, F64):
        return _emit(op, fma_f32 if dtype == F32 else fma_f64)
    return _emit(op, _rounded(lambda a, b, c: odd_sum(a * b, c, rounding), dtype, rounding))


@handles(*_UNARY, floats=True)
def unary(op: Decoder) -> Run:
    dtype, rounding = TYPES[op.types[0]], op.take_one(("approx", *ROUNDINGS)).replace("approx", "rn")
    if rounding == "rn" and dtype == F64:
        return _emit(op, _UNARY[op.name])
    return _emit(op, _rounded(_UNARY[op.name], dtype, rounding))


@handles("neg", "abs", floats=True)
def sign(op: Decoder) -> Run:
    return _emit(op, np.negative if op.name == "neg" else np.abs)


@handles("copysign", floats=True)
def copysign(op: Decoder) -> Run:
    return _emit(op, lambda sign, magnitude: np.copysign(magnitude, sign))


@handles("min", "max", floats=True)
def extreme(op: Decoder) -> Run:
    """A NaN is passed over unless `.NaN` is given, and -0 is less than +0. PTX 8.8 allows a third input."""
    choose: np.ufunc
    break_tie: np.ufunc
    if op.name == "min":
        choose, break_tie = np.minimum if op.take("NaN") else np.fmin, np.bitwise_or
    else:
        choose, break_tie = np.maximum if op.take("NaN") else np.fmax, np.bitwise_and

    def evaluate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # Multiplying by one quiets a signalling NaN, which `fmin` and `fmax` would otherwise return.
        one = a.dtype.type(1)
        return np.where(a == b, break_tie(raw(a), raw(b)).view(a.dtype), choose(a * one, b * one))

    return _emit(op, lambda *values: functools.reduce(evaluate, values))
