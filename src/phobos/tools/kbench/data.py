"""Large arguments that cost almost nothing to make, and the check of a result against a sample."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from phobos.dtypes import DType
from phobos.runtime import driver
from phobos.runtime.arguments.array import DeviceArray

# A prime, so that a wrong row, column or head meets other values.
POOL_SIZE = 262_139

# Outputs start between STALE and twice that, and every right result is below half of it.
STALE = 64.0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A row-major tensor that repeats one pool of values. Any part of it is known without holding the whole."""

    shape: tuple[int, ...]
    dtype: DType
    pool: np.ndarray

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes

    def at(self, *positions: np.ndarray | None) -> np.ndarray:
        """In float64, the elements where the chosen positions of each axis cross. None chooses a whole axis."""
        chosen = [np.arange(size) if at is None else at for at, size in zip(positions, self.shape, strict=True)]
        offsets = np.ravel_multi_index(np.ix_(*chosen), self.shape)
        return self.pool.astype(np.float64)[offsets % len(self.pool)]

    def on_gpu(self, gpu: driver.Gpu) -> DeviceArray:
        array = DeviceArray(self.shape, self.dtype, gpu.ordinal)
        self.fill(gpu, array)
        return array

    def fill(self, gpu: driver.Gpu, array: DeviceArray) -> None:
        """Only the pool crosses the bus. The GPU then doubles it until the array is full."""
        pool = self.pool[: array.size]
        gpu.upload(array.address, pool)
        filled_bytes = pool.nbytes
        while filled_bytes < array.nbytes:
            gpu.copy(array.address + filled_bytes, array.address, min(filled_bytes, array.nbytes - filled_bytes))
            filled_bytes *= 2
        gpu.synchronize()


@functools.cache
def _normal_pool(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(POOL_SIZE, np.float32)


def normal(shape: tuple[int, ...], dtype: DType, seed: int, scale: float = 1.0) -> Tensor:
    return Tensor(shape, dtype, (_normal_pool(seed) * scale).astype(dtype.numpy))


def stale(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """An output. It starts finite, so that a kernel may also read it."""
    return Tensor(shape, dtype, (STALE * (1 + np.abs(_normal_pool(0)) % 1)).astype(dtype.numpy))


def spread(size: int, count: int) -> np.ndarray:
    """At most `count` positions: the first, the last, and a random one from each stretch between."""
    if size <= count:
        return np.arange(size)
    edges = np.arange(count + 1) * size // count
    positions = np.random.default_rng(size).integers(edges[:-1], edges[1:])
    positions[0], positions[-1] = 0, size - 1
    return positions


def all_written(output: np.ndarray) -> bool:
    """Whether no element is stale, infinite or NaN. Floats order as their bits do, and bits are much faster."""
    limit = np.array([STALE / 2, -STALE / 2], output.dtype)
    signed, unsigned = f"i{output.itemsize}", f"u{output.itemsize}"
    return bool(
        output.view(signed).max() < limit.view(signed)[0] and output.view(unsigned).max() < limit.view(unsigned)[1]
    )


def largest_error(got: np.ndarray, want: np.ndarray) -> float:
    """Relative to the element plus a typical one, since a sum that cancels keeps the error of its terms."""
    squares = want**2
    typical = np.sqrt(np.maximum(squares.mean(-1, keepdims=True), squares.mean()))
    return float(np.max(np.abs(got.astype(np.float64) - want) / (np.abs(want) + typical + 1e-30)))
