"""Arguments for kernel tests, each inside a buffer of poison, and the comparisons that judge results."""

import math

import ml_dtypes
import numpy as np

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e8m0": ml_dtypes.float8_e8m0fnu,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "u8": np.uint8,
    "u16": np.uint16,
    "u32": np.uint32,
}
NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}
FLOATS = ("f16", "bf16", "f32", "f64")
INTEGERS = ("i8", "i32", "i64")

MARGIN_BYTES = 256
POISON = 0xFF  # in every byte, it makes a NaN of each float type


def blank(shape, dtype="f32", *, frame=False, shift=0):
    """An array of poison with more poison before and after it, `shift` elements past an aligned address.

    With `frame`, poison also surrounds every row, and the rows stay 16-byte aligned.
    """
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    dtype = np.dtype(TYPES.get(dtype, dtype))
    outer, inside = shape, (...,)
    if frame:
        unit = 16 // dtype.itemsize
        outer = (*(size + 2 for size in shape[:-1]), (shape[-1] // unit + 3) * unit)
        inside = (*(slice(1, size + 1) for size in shape[:-1]), slice(unit, unit + shape[-1]))
    size_bytes = math.prod(outer) * dtype.itemsize
    buffer = np.full(size_bytes + 3 * MARGIN_BYTES + shift * dtype.itemsize, POISON, np.uint8)
    start = MARGIN_BYTES + -buffer.ctypes.data % MARGIN_BYTES + shift * dtype.itemsize
    return buffer[start : start + size_bytes].view(dtype).reshape(outer)[inside]


def guarded(values, dtype=None, **placement):
    """A copy of `values`, placed as `blank` places it."""
    values = np.asarray(values)
    array = blank(values.shape, dtype or values.dtype, **placement)
    array[...] = values.astype(array.dtype)
    return array


class Data:
    """Seeded arguments."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def whole(self, shape, dtype="f32", low=-3, high=3, **placement):
        """Small whole numbers. Their sums and products are exact in any order, so results can be compared exactly."""
        return guarded(self.rng.integers(low, high + 1, shape), dtype, **placement)

    def normal(self, shape, dtype="f32", **placement):
        return guarded(self.rng.standard_normal(shape), dtype, **placement)


def wide(array):
    return np.asarray(array).astype(np.float64)


def masked_slice(array, starts, shape):
    """What the language reads from a tensor slice: 0 wherever it lies outside."""
    result = np.zeros(shape, array.dtype)
    positions = [np.arange(start, start + size) for start, size in zip(starts, shape, strict=True)]
    inside = [(at >= 0) & (at < size) for at, size in zip(positions, array.shape, strict=True)]
    result[np.ix_(*inside)] = array[np.ix_(*(at[keep] for at, keep in zip(positions, inside, strict=True)))]
    return result


def assert_same(got, want, label=""):
    """`got` is exactly `want`, once that is rounded to `got`'s type. NaNs match each other."""
    with np.errstate(over="ignore", invalid="ignore"):
        want = np.broadcast_to(want, got.shape).astype(got.dtype)
        if got.dtype.kind not in "biu":
            got, want = wide(got), wide(want)
    np.testing.assert_array_equal(got, want, err_msg=label)


def assert_close(got, want, tolerance, label=""):
    """Each element is within `tolerance` of `want`, relative to itself or to a typical element."""
    want = np.broadcast_to(wide(want), got.shape)
    finite = want[np.isfinite(want)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
    np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance * typical, err_msg=label)
