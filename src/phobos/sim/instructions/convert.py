"""`cvt`, with its roundings and clamps."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.faults import Unsupported
from phobos.sim.numbers import (
    BITS,
    F32,
    F64,
    ROUNDINGS,
    STORAGE,
    TYPES,
    flush,
    integer_to_f64,
    is_float,
    raw,
    round_to,
    saturate,
)

Step = Callable[[np.ndarray], np.ndarray]

_TO_WHOLE: dict[str, Step] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles("cvt")
def convert(op: Decoder) -> Run:
    """Two sources make a packed pair, the first in the upper half. Registers may be wider than the types."""
    result, source = op.types
    if is_float(result):
        steps = _to_float(op, result, source)
    else:
        steps = (_float_to_integer if is_float(source) else _between_integers)(op, TYPES[result], TYPES[source])
    if op.take("ftz"):
        if source == "f32":
            steps.insert(0, flush)
        if result == "f32":
            steps.append(flush)
    slot = op.target(op.operands[0], result, may_be_wider=True)
    sources = [op.source(text, source, may_be_wider=True) for text in reversed(op.operands[1:])]
    storage, own = STORAGE[op.slots.bits[slot]], STORAGE[BITS[result]] if is_float(result) else TYPES[result]
    narrow, dtype = STORAGE[BITS[source]], TYPES[source]

    def compute(*registers: np.ndarray) -> np.ndarray:
        values = registers[0] if len(registers) == 1 else np.array(registers).T.ravel()
        values = values.astype(narrow, copy=False).view(dtype)
        for step in steps:
            values = step(values)
        return values.view(own).astype(storage, copy=False)

    return op.assign(slot, sources, compute, variant=[op.slots.bits[register] for register in (slot, *sources)])


@handles("cvt.pack.sat")
def pack_bytes(op: Decoder) -> Run:
    """Clamps two integers to bytes, and shifts them into a word from below, the first one first."""
    if op.types[0] not in ("s8", "u8"):
        raise Unsupported("`cvt.pack` is simulated only for bytes")
    limits = np.iinfo(TYPES[op.types[0]])

    def evaluate(a: np.ndarray, b: np.ndarray, word: np.ndarray) -> np.ndarray:
        high, low = (x.clip(limits.min, limits.max).astype(np.uint8).astype(np.uint32) for x in (a, b))
        return (word << 16) | (high << 8) | low

    return op.elementwise(evaluate, "b32", "s32", "s32", "b32")


def _between_integers(op: Decoder, result: np.dtype, source: np.dtype) -> list[Step]:
    low, high = max(np.iinfo(result).min, np.iinfo(source).min), min(np.iinfo(result).max, np.iinfo(source).max)
    clamp: list[Step] = [lambda x: x.clip(low, high)] if op.take("sat") else []
    return [*clamp, lambda x: x.astype(result)]


def _float_to_integer(op: Decoder, result: np.dtype, source: np.dtype) -> list[Step]:
    op.ignore("sat")  # it always saturates
    whole, limits = _TO_WHOLE[op.take_one(_TO_WHOLE)], np.iinfo(result)
    top_bit = np.array(1 << (limits.bits - 1), STORAGE[limits.bits]).view(result)
    for_nan = top_bit if source == F64 or limits.bits == 64 else result.type(0)

    def step(x: np.ndarray) -> np.ndarray:
        x = whole(x.astype(F64))
        inside = np.where(x >= float(limits.max), result.type(limits.max), np.maximum(x, limits.min).astype(result))
        return np.where(np.isnan(x), for_nan, inside)

    return [step]


def _to_float(op: Decoder, result: str, source: str) -> list[Step]:
    dtype, rounding = TYPES[result], op.take("rna", *ROUNDINGS, *_TO_WHOLE) or "rn"
    exact = F32 if is_float(source) and source != "f64" else F64
    steps: list[Step] = [lambda x: x.astype(exact, copy=False)]
    if source in ("s64", "u64"):  # which no float type holds
        steps = [lambda x: integer_to_f64(x, rounding if dtype == F64 else "odd")]
    if rounding in _TO_WHOLE:
        steps.append(_TO_WHOLE[rounding])
        rounding = "rn"
    if op.take("sat"):
        steps.append(saturate)
    if op.take("relu"):
        steps.append(lambda x: np.where(x <= 0, 0, x))
    if op.take("satfinite"):
        largest = (2 - 2.0**-10) * 2.0**127 if result == "tf32" else float(ml_dtypes.finfo(dtype).max)
        steps.append(lambda x: x.clip(-largest, largest))
    if result == "tf32":
        return [*steps, lambda x: _to_tf32(x, rounding)]
    if rounding == "rna":
        raise Unsupported("only tf32 rounds ties away from zero")
    return [*steps, lambda x: round_to(x, dtype, rounding)]


def _to_tf32(x: np.ndarray, rounding: str) -> np.ndarray:
    """Keeps 10 of f32's 23 fraction bits."""
    bits = raw(x)
    carry = {"rna": 0x1000, "rn": 0x0FFF + ((bits >> 13) & 1), "rz": 0}[rounding]
    return np.where(np.isnan(x), 0x7FFFE000, (bits + carry) & 0xFFFFE000).view(F32)
