"""A tensor argument as the launcher sees it, whichever library it came from."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from phobos.dtypes import DType


@dataclass(slots=True)
class Tensor:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 where it cannot matter, on an axis of size 1 or in an empty tensor
    dtype: DType
    ordinal: int | None  # the GPU that holds it, or None for the host
    writable: bool = True
    stream: int | None = None  # its library's current stream
    owner: Any = None  # keeps the memory alive
    empty: bool = field(init=False)
    bounds: tuple[int, int] = field(init=False)  # the lowest address, and one past the highest

    def __post_init__(self) -> None:
        below = above = 0
        self.empty = bool(self.strides) and 0 in self.shape
        if not self.empty:
            above = 1
            for axis, stride in enumerate(self.strides):
                if stride < 0:
                    below += (self.shape[axis] - 1) * stride
                else:
                    above += (self.shape[axis] - 1) * stride
        width = self.dtype.bytes
        self.bounds = self.address + below * width, self.address + above * width

    def view(self) -> np.ndarray:
        """The elements in place. The view of a GPU's tensor is good only for its addresses."""
        if self.empty:
            return np.empty(self.shape, self.dtype.numpy)
        width = self.dtype.bytes
        strides = tuple(stride * width for stride in self.strides)
        return array_at(self.address, self.shape, strides, width, self.writable, self.owner).view(self.dtype.numpy)


def array_at(
    address: int,
    shape: Sequence[int],
    strides_bytes: Sequence[int] | None = None,
    width: int = 1,
    writable: bool = True,
    owner: Any = None,
) -> np.ndarray:
    """An array of unsigned integers over memory that `owner` holds."""
    interface = {
        "version": 3,
        "data": (address, not writable),
        "shape": tuple(shape),
        "strides": strides_bytes and tuple(strides_bytes),
        "typestr": f"<u{width}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def significant_strides(shape: Sequence[int], strides: Iterable[int]) -> tuple[int, ...]:
    if 0 in shape:
        return (0,) * len(shape)
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def share_bytes(a: Tensor, b: Tensor) -> bool:
    """Exact for interleaved slices of one buffer, unless that is hard to decide; then true."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if a_high <= b_low or b_high <= a_low or a.empty or b.empty:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(np.shares_memory(a.view(), b.view(), max_work=1000))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    """False only if each stride clears all that the smaller ones reach."""
    if tensor.empty:
        return False
    reach = 0
    for stride, size in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


class Region(NamedTuple):
    """A run of bytes that holds these tensors whole, and no part of any other."""

    low: int
    high: int
    names: tuple[str, ...]

    @property
    def size_bytes(self) -> int:
        return self.high - self.low


def regions(tensors: Mapping[str, Tensor]) -> list[Region]:
    """Moving each region as one keeps every stride and overlap. Empty tensors are in none."""
    found: list[Region] = []
    for (low, high), name in sorted((tensor.bounds, name) for name, tensor in tensors.items() if not tensor.empty):
        if found and low < found[-1].high:
            found[-1] = Region(found[-1].low, max(high, found[-1].high), (*found[-1].names, name))
        else:
            found.append(Region(low, high, (name,)))
    return found
