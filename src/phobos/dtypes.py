"""The element types, under the language's names, and conversion between them."""

from __future__ import annotations

import functools
from typing import Any, Literal

import ml_dtypes
import numpy as np

from phobos.frozen import frozen

_BEYOND_NUMPY = {"bf16": ml_dtypes.bfloat16, "f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
_BEYOND_NUMPY |= {"f8e8m0": ml_dtypes.float8_e8m0fnu}


@frozen
class DType:
    name: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def bytes(self) -> int:
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        return self.is_float and self.bits == 16

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float that arithmetic widens to `f32` first."""
        return self.is_float and self.bits < 32

    @property
    def is_short(self) -> bool:
        """Whether it is `i8` or `i16`, which arithmetic widens to `i32` where the high bits would show."""
        return self.kind == "int" and self.bits < 32

    @property
    def largest(self) -> float:
        """A float type's largest finite number."""
        return float(ml_dtypes.finfo(self.numpy).max)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name in _BEYOND_NUMPY:
            return np.dtype(_BEYOND_NUMPY[self.name])
        return np.dtype(bool if self.kind == "bool" else f"{self.kind}{self.bits}")


F16 = DType("f16", "float", 16)
BF16 = DType("bf16", "float", 16)
F32 = DType("f32", "float", 32)
F64 = DType("f64", "float", 64)
F8E4M3 = DType("f8e4m3", "float", 8)  # has NaN, but no infinity
F8E5M2 = DType("f8e5m2", "float", 8)  # the upper byte of an `f16`
F8E8M0 = DType("f8e8m0", "float", 8)  # the exponent of an `f32`: a power of two or NaN, with no sign and no 0
I8 = DType("i8", "int", 8)
I16 = DType("i16", "int", 16)
I32 = DType("i32", "int", 32)
I64 = DType("i64", "int", 64)
U8 = DType("u8", "uint", 8)
U16 = DType("u16", "uint", 16)
U32 = DType("u32", "uint", 32)
BOOL = DType("bool", "bool", 1)

DTYPES = {
    dtype.name: dtype for dtype in (F16, BF16, F32, F64, F8E4M3, F8E5M2, F8E8M0, I8, I16, I32, I64, U8, U16, U32, BOOL)
}


def index_dtype(bits: int) -> DType:
    return I64 if bits == 64 else I32


def converted(x: Any, dtype: DType) -> Any:
    """A NumPy array or scalar in another type, by the language's rules. A float is rounded once."""
    if dtype.is_fp8:
        return saturated(x, dtype)
    is_float = x.dtype.kind not in "biu"
    if is_float and x.dtype.itemsize < 4:
        x = x.astype(np.float32)
    if dtype == BF16 and x.dtype.itemsize >= 4 and x.dtype != np.float32:
        x = _rounded_to_odd(x.astype(np.float64))
    if dtype.is_float or not is_float:
        return x.astype(dtype.numpy)
    limits, whole = np.iinfo(dtype.numpy), np.trunc(x.astype(np.float64))
    too_large = whole >= limits.max + 1.0
    inside = np.where(too_large | np.isnan(whole), 0, np.maximum(whole, limits.min)).astype(dtype.numpy)
    return np.where(too_large, dtype.numpy.type(limits.max), inside)


def saturated(numbers: Any, dtype: DType) -> Any:
    """NumPy numbers in an fp8 type, rounded once. What is too large, infinity too, becomes the largest there is."""
    if dtype == F8E8M0:
        return _nearest_power_of_two(np.asarray(numbers, np.float64))
    return _rounded_to_odd(np.clip(np.asarray(numbers, np.float64), -dtype.largest, dtype.largest)).astype(dtype.numpy)


def _nearest_power_of_two(x: Any) -> Any:
    """To the magnitude. Halfway between two, it is the larger."""
    fraction, exponent = np.frexp(np.clip(np.abs(x), 2.0**-127, 2.0**127))
    return np.where(np.isnan(x), 255, exponent + 126 + (fraction >= 0.75)).astype(np.uint8).view(F8E8M0.numpy)


def _rounded_to_odd(x: Any) -> Any:
    """To `f32`, which ml_dtypes goes through. An odd last bit keeps an inexact value off the second rounding's ties."""
    near = np.asarray(x, np.float32)
    toward_zero = near.view(np.uint32) - (np.abs(near) > np.abs(x)).astype(np.uint32)
    return np.asarray(toward_zero | (near != x).astype(np.uint32)).view(np.float32)
