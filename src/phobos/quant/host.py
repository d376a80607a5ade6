"""Prepares the arguments of the quantized built-ins, in NumPy."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from phobos.quant.decoder import RUN, SCALE_BYTES, decoder_of
from phobos.quant.formats import FILE_FORMATS, PLAIN_TYPES
from phobos.quant.products import GROUP, PRODUCTS, group

T = TypeVar("T")
PTQ1_BYTES = 28  # of a file block, which holds 128 weights


def quantize(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Gives `a` and `a_scales` for activations of shape [..., K]. The largest value of each run of 32 becomes 127."""
    x = np.asarray(x, np.float32)
    if not x.ndim or x.shape[-1] % RUN:
        raise ValueError(f"the last axis of `x` must be a multiple of {RUN} long, but the shape is {x.shape}")
    if not np.isfinite(x).all():
        raise ValueError("`x` holds an infinity or a NaN, which no `i8` can stand for")
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // RUN, RUN)
    scales = np.abs(runs).max(-1) / np.float32(127)
    quants = np.rint(runs / np.where(scales > 0, scales, 1)[..., None])
    return quants.clip(-127, 127).astype(np.int8).reshape(x.shape), scales


def dequantize(type: str, blocks: Any) -> np.ndarray:
    """The `f32` weights of rows of a GGUF type's blocks: what `dequant` gives in a kernel."""
    if dtype := PLAIN_TYPES.get(type):
        return np.ascontiguousarray(_rows(blocks, type, dtype.bytes)).view(dtype.numpy).astype(np.float32)
    format = _find(FILE_FORMATS, type, "GGUF type")
    return decoder_of(format).weights(_rows(blocks, type, format.block_bytes))


def repack(builtin: str, blocks: Any) -> tuple[np.ndarray, np.ndarray]:
    """Gives a built-in's weights and their scales, for the rows of a tensor as a GGUF file stores them.

    These are `w` and `w_scales`, or else `qb` and `d` with their rows padded to a multiple of 8.
    """
    product = _find(PRODUCTS, builtin, "quantized built-in")
    format = product.format
    rows = _rows(blocks, builtin, format.block_bytes)
    if product.grouped:
        rows = np.pad(rows, ((0, -len(rows) % GROUP), (0, 0)))
    count = rows.shape[1] // format.block_bytes
    stored = rows.reshape(len(rows), count, format.block_bytes)
    scales = np.zeros((len(rows), count), np.float16)
    if format.scale_at is not None:
        place = slice(format.scale_at, format.scale_at + SCALE_BYTES)
        scales, stored = stored[..., place].copy().view("<f2")[..., 0], np.delete(stored, place, -1)
    elif format.name in _REENCODERS:
        stored = _REENCODERS[format.name](stored.reshape(-1, format.block_bytes))
    weights = stored.reshape(len(rows), count * product.decoder.block_bytes)
    if product.grouped:
        weights, scales = group(weights, product.decoder.block_bytes), group(scales, 1)
    else:
        scales = (scales.T if product.scales_transposed else scales).astype(np.float32)
    return np.ascontiguousarray(weights).view(np.int8), np.ascontiguousarray(scales)


def tables(builtin: str) -> tuple[np.ndarray, ...]:
    """The tables that a built-in takes after its scales: none, `grid`, or `grid` and `signs`."""
    product = _find(PRODUCTS, builtin, "quantized built-in")
    return tuple(map(product.table, product.table_names))


def _find(known: Mapping[str, T], name: str, what: str) -> T:
    if name not in known:
        near = difflib.get_close_matches(str(name), known, 1)
        cure = f"did you mean `{near[0]}`?" if near else f"these are known: {', '.join(known)}"
        raise ValueError(f"there is no {what} `{name}`; {cure}")
    return known[name]


def _rows(blocks: Any, name: str, block_bytes: int) -> np.ndarray:
    rows = np.asarray(blocks)
    if rows.ndim != 2 or rows.dtype not in (np.uint8, np.int8):
        raise ValueError(f"`blocks` must be rows of `uint8` or `int8`, but is {rows.dtype} of shape {rows.shape}")
    if rows.shape[1] % block_bytes:
        raise ValueError(f"a row for `{name}` is a multiple of {block_bytes} bytes, but these have {rows.shape[1]}")
    return rows.view(np.uint8)


def _scales_first(eights: np.ndarray) -> np.ndarray:
    blocks = eights.reshape(-1, 8, SCALE_BYTES + RUN)
    return np.hstack([blocks[..., :SCALE_BYTES].reshape(-1, 16), blocks[..., SCALE_BYTES:].reshape(-1, 256)])


def _digits(fractions: np.ndarray, count: int) -> np.ndarray:
    """Digit n of byte c, at n * bytes + c."""
    return np.hstack([(fractions.astype(np.uint16) * 3**n % 256 * 3) >> 8 for n in range(count)])


def _fraction(digits: np.ndarray) -> np.ndarray:
    """The byte for the digits along axis 1, the highest first."""
    number = sum(digits[:, n].astype(np.int32) * 3 ** (4 - n) for n in range(digits.shape[1]))
    return np.asarray(-(-256 * number // 243), np.uint8)


def _by_quarters(pairs: np.ndarray) -> np.ndarray:
    blocks = pairs.reshape(-1, PTQ1_BYTES)
    trits = np.hstack([_digits(blocks[:, :16], 5), _digits(blocks[:, 16:24], 5), _digits(blocks[:, 24:26], 4)])
    quarters = trits.reshape(-1, 64)
    most, last = _fraction(quarters[:, :60].reshape(-1, 5, 4)), _fraction(quarters[:, 60:])
    return np.hstack([most.reshape(-1, 48), last.reshape(-1, 4), blocks[:, 26:].reshape(-1, 4)])


_REENCODERS = {"Q8_0x8": _scales_first, "PTQ1_0x2": _by_quarters}
