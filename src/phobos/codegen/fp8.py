"""Conversions to and from the 8-bit floats: by `cvt` where the chip has it, and else on their bits."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from phobos.codegen.assembly import compute
from phobos.codegen.llvm import Value
from phobos.codegen.words import Part, pack, unpack
from phobos.dtypes import F8E5M2, DType, saturated
from phobos.target import Target


def to_f16(values: Sequence[Value], source: DType, chip: Target) -> list[Value]:
    """Widens fp8 values, which is exact."""
    parts = [value for value in values if isinstance(value, Part)]
    if len(parts) == len(values) and len(parts) % 2 == 0:
        pairs = [_side_by_side(low, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    else:
        pairs = [(word, half) for word in pack(values) for half in range(2)][: (len(values) + 1) // 2]
    return unpack([_widen_pair(word, half, source, chip) for word, half in pairs], "i16", len(values))


def _side_by_side(low: Part, high: Part) -> tuple[Value, int]:
    """A word, and the half of it that has the two. Its other half has their neighbours, which may be wanted too."""
    if low.word is high.word and low.index % 2 == 0 and high.index == low.index + 1:
        return low.word, low.index // 2
    half, own = low.index % 2, low.index | ((4 + high.index) << 4)
    selector = (own << (8 * half)) | ((own ^ 0x11) << (8 - 8 * half))
    return compute(low.f, "prmt.b32", "i32", low.word, high.word, selector), half


def _widen_pair(word: Value, half: int, source: DType, chip: Target) -> Value:
    f = word.f
    if chip.fp8 and source != F8E5M2:
        return compute(f, "cvt.rn.f16x2.e4m3x2", "i32", unpack([word], "i16")[half])
    upper_bytes = compute(f, "prmt.b32", "i32", word, 0, 0x3424 if half else 0x1404)
    if source == F8E5M2:
        return upper_bytes
    # With its exponent one bit lower, an e4m3 reads as an f16 that is 256 times too small, subnormals too.
    size = (upper_bytes >> 1) & 0x3F803F80
    nan = (size + 0x00800080) & 0x40004000  # only NaN's all ones carry this far
    small = (upper_bytes & f.of(0x80008000)) | size | nan
    return compute(f, "mul.rn.f16x2", "i32", small, f.of(0x5C005C00))


def from_f32(values: Sequence[Value], target: DType, chip: Target) -> list[Value]:
    """Rounds to fp8: to the nearest, with ties to even, and saturating."""
    f = values[0].f
    if all(value.number is not None for value in values):
        bits = saturated([value.number for value in values], target).view(np.int8)
        return [f.constant("i8", number) for number in bits.tolist()]
    if not chip.fp8:
        return [_round(value, target) for value in values]
    name, padded = f"cvt.rn.satfinite.{target.name.removeprefix('f8')}x2.f32", [*values, values[-1]]
    pairs = [compute(f, name, "i16", padded[i + 1], padded[i]) for i in range(0, len(values), 2)]
    return unpack(pack(pairs), "i8", len(values))


def from_exponent(value: Value) -> Value:
    """An `f8e8m0` as an `f32`. The code 0 is the subnormal 2^-127, and adding zero times infinity makes NaN of 255."""
    power = value.f.unsigned("max", value.cast("zext", "i32") << 23, 1 << 22).cast("bitcast", "float")
    return compute(value.f, "fma.rn.f32", "float", power, value.f.constant("float", 0), power)


def to_exponent(value: Value) -> Value:
    """The power of two that is nearest to an `f32`'s magnitude, as an `f8e8m0`."""
    f, size = value.f, value.cast("bitcast", "i32") & 0x7FFFFFFF
    is_tiny = size < (3 << 21)  # the bits of 1.5 * 2^-127
    code = f.select(is_tiny, f.of(0), f.unsigned("min", (size + (1 << 22)) >> 23, 254))
    return f.select(size > 0x7F800000, f.of(255), code).cast("trunc", "i8")


def _round(value: Value, target: DType) -> Value:
    f, limits = value.f, ml_dtypes.finfo(target.numpy)
    bits, dropped = value.cast("bitcast", "i32"), 23 - limits.nmant

    def bits_of(number: float) -> int:
        return int(np.float32(number).view(np.int32))

    size = f.clamp(bits & 0x7FFFFFFF, 0, bits_of(target.largest))
    least_normal = bits_of(2.0**limits.minexp)
    normal = (size + ((size >> dropped) & 1) + ((1 << (dropped - 1)) - 1 - least_normal + (1 << 23))) >> dropped
    # The last bit of this sum is worth one subnormal, so the addition does the rounding.
    anchor = 2.0 ** (limits.minexp + dropped)
    subnormal = size.cast("bitcast", "float").binary("fadd", f.constant("float", anchor)).cast("bitcast", "i32")
    rounded = f.select(size < least_normal, subnormal, normal) | ((bits >> 24) & 0x80)
    return f.select(bits & 0x7FFFFFFF <= 0x7F800000, rounded, 0x7F).cast("trunc", "i8")
