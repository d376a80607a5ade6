"""Turns a stretch's quants into weights, `scale * quant + offset`, by the quants' bits.

The counts are instructions for a weight, once its word is there:

    quants that are never negative    a mask leaves two as subnormal `f16`, which widen exactly; then an `fma`       2.5
    other quants                      `prmt` puts one under the exponent of 2^23, which is taken off; then an `fma`    3
    an `f16` scale, and `f16` wanted  the same for two at once, under the exponent of 2^10                           1.5
"""

from __future__ import annotations

from collections.abc import Iterator

from phobos.codegen.assembly import compute
from phobos.codegen.decoding import ONES, Unit
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import apply, convert
from phobos.codegen.widening import permute
from phobos.codegen.words import pack, unpack
from phobos.dtypes import F16, F32
from phobos.frozen import frozen
from phobos.quant.decoder import Stretch
from phobos.quant.terms import Word, constant_of, possible_bits

SUBNORMAL_BITS = 24  # the last bit of a subnormal `f16` counts 2^-24


@frozen
class _Quants:
    """Four of them. Each is `(byte & mask) >> place`, less `bias`, for a byte of the word."""

    word: Word
    mask: int
    place: int
    bias: int


def _quants_of(word: Word) -> _Quants:
    """Takes off the last steps of the description, which the conversion can do for nothing."""
    bias = 0
    if word.op == "less":
        word, bias = word.args
    elif possible_bits(word) & (0x80 * ONES):
        word, bias = word ^ (0x80 * ONES), 0x80
    mask = constant_of(word.args[1]) if word.op == "and_" else None
    if mask is None or mask != mask % 256 * ONES:
        return _Quants(word, 0xFF, 0, bias)
    word, mask = word.args[0], mask % 256
    place = constant_of(word.args[1]) if word.op == "rshift" else None
    if place is None or mask << place > 0xFF:
        return _Quants(word, mask, 0, bias)
    return _Quants(word.args[0], mask << place, place, bias)


def weights_of(e: Emitter, unit: Unit, is_rounded: bool = False) -> Iterator[list[Value]]:
    """Four at a time, as `f32`. If all their users round them to `f16`, they may be rounded already."""
    for stretch in unit.decoder.stretches:
        in_halves = is_rounded and _has_half_factors(stretch, e.entry.precise)
        # Those of a format in halves are rounded as they are packed.
        terms = stretch.scale, stretch.offset
        scale, offset = (unit.value(x.args[0] if in_halves and x and x.op == "rounded" else x) for x in terms)
        for quants in map(_quants_of, stretch.quants):
            word = unit.value(quants.word)
            if in_halves:
                yield _in_halves(e, word, quants, scale, offset)
            elif stretch.offset is None:
                yield [number.binary("fmul", scale) for number in _as_floats(word, quants)]
            elif quants.bias:
                yield [apply("fma", number, scale, offset) for number in _as_floats(word, quants)]
            else:  # beside an offset, a scale is an `f16` times a few bits, so it has room to grow
                large = scale.binary("fmul", e.f.constant("float", 2.0 ** (SUBNORMAL_BITS - quants.place)))
                yield [apply("fma", number, large, offset) for number in _as_subnormals(word, quants)]


def _has_half_factors(stretch: Stretch, is_precise: bool) -> bool:
    """Whether the weights can be computed in `f16`, with the same bits as rounding the `f32` ones.

    A product of two `f16` is exact in `f32`, so it is rounded once either way. A sum with an offset may not be.
    """
    may_fuse = stretch.offset is None or (stretch.offset.op == "rounded" and not is_precise)
    return stretch.scale.op in ("half", "rounded") and may_fuse


def _masked(word: Value, quants: _Quants) -> Value:
    return word if quants.mask == 0xFF else word & word.f.of(quants.mask * ONES)


def _as_subnormals(word: Value, quants: _Quants) -> list[Value]:
    """Each is 2^(24 - place) times too small."""
    even, odd = (compute(word.f, "and.b32", "i32", part, quants.mask * 0x10001) for part in (word, word >> 8))
    (first, third), (second, fourth) = unpack([even], "i16"), unpack([odd], "i16")
    return [compute(word.f, "cvt.f32.f16", "float", part) for part in (first, second, third, fourth)]


def _as_floats(word: Value, quants: _Quants) -> list[Value]:
    f, power = word.f, 23 - quants.place
    large = [permute(_masked(word, quants), (127 + power) << 23, 0x7640 + index) for index in range(4)]
    return [x.cast("bitcast", "float").binary("fsub", f.constant("float", 2**power + quants.bias)) for x in large]


def _in_halves(e: Emitter, word: Value, quants: _Quants, scale: Value, offset: Value | None) -> list[Value]:
    def twice(number: Value | float) -> Value:
        wide = number if isinstance(number, Value) else e.f.constant("float", number)
        return pack(convert([wide] * 2, F32, F16, e.target))[0]

    def fma(a: Value, b: Value | float, c: Value | float) -> Value:
        return compute(e.f, "fma.rn.f16x2", "i32", a, twice(b), twice(c))

    power = 10 - quants.place
    large = [permute(_masked(word, quants), (15 + power) << 10, 0x5150 + 0x202 * pair) for pair in range(2)]
    numbers = [fma(pair, 1.0, -(2**power) - quants.bias) for pair in large]
    halves = unpack([fma(pair, scale, -0.0 if offset is None else offset) for pair in numbers], "i16")
    weights = convert(halves, F16, F32, e.target)
    e.provenance.record("convert", weights, F32, [(halves, F16)], (False,))  # so rounding them again costs nothing
    return weights
