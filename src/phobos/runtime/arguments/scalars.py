"""Checks scalar arguments, and converts them to the bits that a kernel receives."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from phobos.diagnostics import LaunchError
from phobos.dtypes import DType, saturated

Number = int | float


def fits_narrow_index(value: Number) -> bool:
    return type(value) is float or -(2**31) <= value < 2**31


@functools.cache
def scalar_converter(name: str, dtype: DType) -> Callable[[Any], Number]:
    """Checks a scalar argument. The result is a Python number, which for a 16-bit or 8-bit float is its bits."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise LaunchError(f"`{name}` must be a number ({dtype}), but is of type {type(value).__name__}")
        return value

    if dtype.is_float:
        # Up to this size `struct` can pack a Python float as it is. It knows none of the narrow types.
        largest = {32: dtype.largest, 64: math.inf}.get(dtype.bits, -1)

        def to_float(value: Any) -> Number:
            if type(value) is float and abs(value) <= largest:
                return value
            try:
                with np.errstate(over="ignore"):
                    number = np.array(float(plain(value)))
                    rounded = saturated(number, dtype) if dtype.is_fp8 else number.astype(dtype.numpy)
            except (OverflowError, TypeError, ValueError):
                raise LaunchError(f"`{name}` is {value!r}, which is no {dtype}") from None
            return float(rounded) if dtype.bits >= 32 else int(rounded.view(f"u{dtype.bytes}"))

        return to_float

    low = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
    high = low + 2**dtype.bits - 1

    def to_integer(value: Any) -> Number:
        if type(value) is not int:
            value = plain(value)
            if not isinstance(value, numbers.Integral):
                raise LaunchError(f"`{name}` must be an integer ({dtype}), but is {value!r}")
            value = int(value)
        if not low <= value <= high:
            raise LaunchError(f"`{name}` is {value}, but {dtype} holds {low} to {high}")
        return value

    return to_integer


def scalar_format(dtype: DType) -> str:
    """The `struct` code that lays a converted scalar into a zero-extended 8-byte slot."""
    if dtype.is_float and dtype.bits >= 32:
        return "f4x" if dtype.bits == 32 else "d"
    return {8: "b7x", 16: "h6x", 32: "i4x", 64: "q"}[dtype.bits] if dtype.kind == "int" else "Q"


def scalar_value(number: Number, dtype: DType) -> Any:
    """The NumPy scalar that a converted one stands for."""
    if dtype.is_float and dtype.bits < 32:
        return np.array(number, f"u{dtype.bytes}").view(dtype.numpy)[()]
    return dtype.numpy.type(number)
