"""The block formats, each described once. Everything that reads quantized weights derives from `FORMATS`.

A description takes a block and the number `u` of a unit in it, and gives that unit's stretches.
It works on four quants at a time, one in each byte of a word.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phobos.dtypes import BF16, F16, F32
from phobos.quant.decoder import Block, Format, Stretch
from phobos.quant.grids import grid
from phobos.quant.terms import Real, Word, half, less, lookup, permute, popcount, real, rounded, two_to

ONES = 0x01010101
TWICE_E2M1 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]  # the 4-bit floats, made whole


def _bits(word: Word, low: Word | int, count: int) -> Word:
    return (word >> low) & (2**count - 1)


def _each(word: Word, low: Word | int, count: int, to: int = 0) -> Word:
    """The same bits of each byte, moved to start at bit `to`."""
    return ((word >> low) << to if to else word >> low) & (((2**count - 1) << to) * ONES)


def _spread(word: Word, low: int) -> Word:
    """Four bits, each as bit 0 of a byte."""
    return (_bits(word, low, 4) * 0x00204081) & ONES


def _nibbles(words: Sequence[Word]) -> list[Word]:
    """The low nibbles, and then the high ones."""
    return [_each(word, low, 4) for low in (0, 4) for word in words]


def _halves(quants: Sequence[Word], scales: Sequence[Real]) -> list[Stretch]:
    """A run as two stretches of 16."""
    return [Stretch(quants[4 * i : 4 * i + 4], scale) for i, scale in enumerate(scales)]


def _five_bits(b: Block, at: int) -> list[Word]:
    high = b.number(at, 4)
    return [low | (_spread(high, 4 * i) << 4) for i, low in enumerate(_nibbles(b.words(at + 4, 4)))]


def _q4_0(b: Block, u: Word) -> list[Stretch]:
    return [Stretch([less(word, 8) for word in _nibbles(b.words(0, 4))], b.scale)]


def _q4_1(b: Block, u: Word) -> list[Stretch]:
    return [Stretch(_nibbles(b.words(2, 4)), b.scale, half(b.number(0, 2)))]


def _q5_0(b: Block, u: Word) -> list[Stretch]:
    return [Stretch([less(word, 16) for word in _five_bits(b, 0)], b.scale)]


def _q5_1(b: Block, u: Word) -> list[Stretch]:
    return [Stretch(_five_bits(b, 2), b.scale, half(b.number(0, 2)))]


def _q8_0(b: Block, u: Word) -> list[Stretch]:
    return [Stretch(b.words(0, 8), b.scale)]


def _q8_0_by_eights(b: Block, u: Word) -> list[Stretch]:
    return [Stretch(b.words(16 + 32 * u, 8), half(b.number(2 * u, 2)))]


def _two_bits(b: Block, at: int, u: Word) -> list[Word]:
    return [_each(word, 2 * (u & 3), 2) for word in b.words(at + 32 * (u >> 2), 8)]


def _q2_k(b: Block, u: Word) -> list[Stretch]:
    quants, pairs, head = _two_bits(b, 16, u), b.number(2 * u, 2), b.number(80, 4)
    scales = [half(head) * real(_bits(pairs, low, 4)) for low in (0, 8)]
    offsets = [half(head >> 16) * real(0 - _bits(pairs, low, 4)) for low in (4, 12)]
    return [Stretch(quants[4 * i : 4 * i + 4], scales[i], offsets[i]) for i in range(2)]


def _q3_k(b: Block, u: Word) -> list[Stretch]:
    quants = [less(q | _each(h, u, 1, 2), 4) for q, h in zip(_two_bits(b, 32, u), b.words(0, 8), strict=True)]
    low, high = b.number(96 + 2 * (u & 3), 2), b.number(104 + 2 * (u & 1), 2)
    pair = _each(low, u & 4, 4) | _each(high, u & 6, 2, 4)
    return _halves(quants, [b.scale * real(_bits(pair, at, 8) - 32) for at in (0, 8)])


def _with_minimums(b: Block, u: Word, quants: Sequence[Word]) -> list[Stretch]:
    """Two runs. The block starts with two `f16`, and then eight scales and eight minimums of six bits each."""
    head, scales, minimums, rest = b.words(0, 4)

    def six_bits(word: Word, low: int) -> list[Real]:
        pair = permute(_each(word, 0, 6), _each(rest, low, 4) | ((word >> 2) & (0x30 * ONES)), u * 0x22 + 0x10)
        return [real(_bits(pair, at, 8)) for at in (0, 8)]

    scale, minimum = half(head), half(head >> 16) * -1.0
    pairs = zip(six_bits(scales, 0), six_bits(minimums, 4), strict=True)
    return [Stretch(quants[8 * i : 8 * i + 8], scale * s, minimum * m) for i, (s, m) in enumerate(pairs)]


def _q4_k(b: Block, u: Word) -> list[Stretch]:
    return _with_minimums(b, u, _nibbles(b.words(16 + 32 * u, 8)))


def _q5_k(b: Block, u: Word) -> list[Stretch]:
    low, high = _nibbles(b.words(48 + 32 * u, 8)), [word >> (2 * u) for word in b.words(16, 8)]
    return _with_minimums(b, u, [word | _each(high[i % 8], i // 8, 1, 4) for i, word in enumerate(low)])


def _q6_k(b: Block, u: Word) -> list[Stretch]:
    low, high = b.words(64 * (u >> 2) + 32 * (u & 1), 8), b.words(128 + 32 * (u >> 2), 8)
    # At the top of a byte, the six bits with the first one flipped are 4 * (q - 32).
    up, further, pair = 4 - 2 * (u & 2), 6 - 2 * (u & 3), b.number(192 + 2 * u, 2)
    quants = [
        ((((q << up) >> 2) & (0x3C * ONES)) | ((h << further) & (0xC0 * ONES))) ^ (0x80 * ONES)
        for q, h in zip(low, high, strict=True)
    ]
    return _halves(quants, [b.scale * 0.25 * real((_bits(pair, at, 8) ^ 0x80) - 0x80) for at in (0, 8)])


def _as_words(table: Sequence[int]) -> list[int]:
    return np.array(table).astype(np.uint8).view("<u4").tolist()


def _nonlinear(words: Sequence[Word], table: Sequence[int] = ()) -> list[Word]:
    """Each nibble picks one of sixteen values, by default those of IQ4_NL. Four constant words hold them."""
    values, quants = _as_words(table or grid("IQ4_NL")[0].tolist()), []
    for word in _nibbles(words):
        picks = permute(word | (word >> 4), 0, 0x4420)
        low, high = (permute(values[i], values[i + 1], picks & 0x7777) for i in (0, 2))
        quants.append(permute(low, high, ((picks >> 1) & 0x4444) | 0x3210))
    return quants


def _iq4_nl(b: Block, u: Word) -> list[Stretch]:
    return [Stretch(_nonlinear(b.words(0, 4)), b.scale)]


def _iq4_xs(b: Block, u: Word) -> list[Stretch]:
    scale = _bits(b.number(2, 4), 4 * u, 4) | (_bits(b.number(0, 2), 2 * u, 2) << 4)
    return [Stretch(_nonlinear(b.words(6 + 16 * u, 4)), b.scale * real(scale - 32))]


def _mxfp4(b: Block, u: Word) -> list[Stretch]:
    exponent = b.number(0)  # the scale is 2^(exponent - 128), which may be subnormal, so it is made from two halves
    scale = two_to((exponent >> 1) - 64) * two_to(((exponent + 1) >> 1) - 64)
    return [Stretch(_nonlinear(b.words(1, 4), TWICE_E2M1), scale)]


def _nvfp4(b: Block, u: Word) -> list[Stretch]:
    words, stretches = b.words(4 + 16 * u, 4), []
    for i, byte in enumerate(_bytes(b.number(2 * u, 2))[:2]):
        is_number = ((byte ^ 0x7F) + 0xFF) >> 8  # the code of NaN counts as 0
        # An unsigned e4m3, in the place of an `f16`'s exponent and fraction, reads as 256 times too small.
        scale = half(((byte & 0x7F) * is_number) << 7) * 128.0
        stretches.append(Stretch(_nonlinear(words[2 * i : 2 * i + 2], TWICE_E2M1), scale))
    return stretches


def _bytes(*words: Word) -> list[Word]:
    return [_bits(word, low, 8) for word in words for low in (0, 8, 16, 24)]


def _odd(scale: Real, word: Word, low: Word | int, count: int = 4) -> Real:
    """The scale times 2n + 1, for the number n in those bits."""
    return scale * real(2 * _bits(word, low, count) + 1)


def _signed(name: str, entries: Sequence[Word], signs: Sequence[Word]) -> list[Word]:
    """A grid's magnitudes, none of them 0, with a byte of signs for each eight."""
    magnitudes = [word for entry in entries for word in lookup(name, entry)]
    negative = [_spread(byte, low) for byte in signs for low in (0, 4)]
    return [(word ^ (ones * 0xFF)) + ones for word, ones in zip(magnitudes, negative, strict=True)]


def _with_parity(codes: Sequence[Word]) -> list[Word]:
    return [code | (popcount(code) << 7) for code in codes]


def _iq_xxs(name: str, entries: Sequence[Word], rest: Word, scale: Real) -> list[Stretch]:
    signs = _with_parity([_bits(rest, 7 * i, 7) for i in range(4)])
    return [Stretch(_signed(name, entries, signs), _odd(scale, rest, 28))]


def _iq2_xxs(b: Block, u: Word) -> list[Stretch]:
    entries, rest = b.words(8 * u, 2)
    return _iq_xxs("IQ2_XXS", _bytes(entries), rest, b.scale * 0.125)


def _iq3_xxs(b: Block, u: Word) -> list[Stretch]:
    return _iq_xxs("IQ3_XXS", _bytes(*b.words(8 * u, 2)), b.number(64 + 4 * u, 4), b.scale * 0.25)


def _iq2_xs(b: Block, u: Word) -> list[Stretch]:
    codes, pair = [_bits(word, low, 16) for word in b.words(8 * u, 2) for low in (0, 16)], b.number(64 + u)
    quants = _signed("IQ2_XS", [code & 511 for code in codes], _with_parity([code >> 9 for code in codes]))
    return _halves(quants, [_odd(b.scale * 0.125, pair, low) for low in (0, 4)])


def _iq2_s(b: Block, u: Word) -> list[Stretch]:
    high, pair = b.number(64 + u), b.number(72 + u)
    entries = [low | (_bits(high, 2 * i, 2) << 8) for i, low in enumerate(_bytes(b.number(4 * u, 4)))]
    quants = _signed("IQ2_S", entries, _bytes(b.number(32 + 4 * u, 4)))
    return _halves(quants, [_odd(b.scale * 0.125, pair, low) for low in (0, 4)])


def _iq3_s(b: Block, u: Word) -> list[Stretch]:
    high = b.number(64 + u)
    entries = [low | (_bits(high, i, 1) << 8) for i, low in enumerate(_bytes(*b.words(8 * u, 2)))]
    quants = _signed("IQ3_S", entries, _bytes(b.number(72 + 4 * u, 4)))
    return [Stretch(quants, _odd(b.scale, b.number(104, 4), 4 * u))]


def _eighths(low: Word, high: Word, lowered: Word) -> list[Word]:
    """8g + 1 for each value g of an entry of the IQ1 grid, or 8g - 1 if the bit `lowered` is set."""
    # Each byte holds 8g + 128 meanwhile, so that nothing carries.
    biased = [((word << 3) & (0xF8 * ONES)) ^ (0x80 * ONES) for word in lookup("IQ1_S", low | (high << 8))]
    return [(word + (ONES - lowered * (2 * ONES))) ^ (0x80 * ONES) for word in biased]


def _iq1_s(b: Block, u: Word) -> list[Stretch]:
    rest, entries = b.number(32 + 2 * u, 2), _bytes(b.number(4 * u, 4))
    quants = [word for i, low in enumerate(entries) for word in _eighths(low, _bits(rest, 3 * i, 3), rest >> 15)]
    return [Stretch(quants, _odd(b.scale * 0.125, rest, 12, 3))]


def _iq1_m(b: Block, u: Word) -> list[Stretch]:
    rest, entries, (first, second) = b.number(32 + 2 * u, 2), _bytes(b.number(4 * u, 4)), b.words(48, 2)
    quants = [
        word
        for i, low in enumerate(entries)
        for word in _eighths(low, _bits(rest, 4 * i, 3), _bits(rest, 4 * i + 3, 1))
    ]
    scale_bits = ((first >> 12) & 0xF) | ((first >> 24) & 0xF0) | ((second >> 4) & 0xF00) | ((second >> 16) & 0xF000)
    scale = half(scale_bits) * 0.125
    scales = permute(first, second, (u >> 1) * 0x22 + 0x10)
    return _halves(quants, [_odd(scale, scales, 6 * (u & 1) + low, 3) for low in (0, 3)])


def _trits(even: Word, odd: Word, count: int) -> list[Word]:
    """The first digits, less 1, of four base-3 fractions. Each has 16 bits to itself, two in each word."""
    digits = []
    for _ in range(count):
        even, odd = (even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3
        digits.append(less(permute(even, odd, 0x7351), 1))
    return digits


def _ptq1(b: Block, u: Word) -> list[Stretch]:
    quants, last = [trits for word in b.words(12 * u, 3) for trits in _trits(word, word >> 8, 5)], b.number(48 + u)
    quants += _trits(last * (1 | (9 << 16)), last * (3 | (27 << 16)), 1)
    scale = half(b.number(52 + (u & 2), 2))
    return [Stretch(quants[:8], scale), Stretch(quants[8:], scale)]


def _tq1_0(b: Block, u: Word) -> list[Stretch]:
    """The first digits of 32 bytes come first, and then their others in turn. So do those of 16 bytes, and of 4."""

    def of_unit(table: Sequence[int]) -> Word:
        low, high = _as_words(table)
        return permute(low, high, u) & 0xFF

    parts = (0, 32, 5), (32, 48, 5), (48, 52, 4)
    places = [(at, 3**n) for start, end, digits in parts for n in range(digits) for at in range(start, end, 4)]
    quants = []
    for i in range(8):
        starts, powers = zip(*places[i::8], strict=True)
        word, power = b.number(of_unit(starts), 4), of_unit(powers)
        quants += _trits((word & 0x00FF00FF) * power, ((word >> 8) & 0x00FF00FF) * power, 1)
    return [Stretch(quants, b.scale)]


def _tq2_0(b: Block, u: Word) -> list[Stretch]:
    return [Stretch([less(word, 1) for word in _two_bits(b, 0, u)], b.scale)]


def _in_halves(format: Format) -> Format:
    def describe(b: Block, u: Word) -> list[Stretch]:
        found = format.describe(b, u)
        return [Stretch(one.quants, rounded(one.scale), one.offset and rounded(one.offset)) for one in found]

    return replace(format, name=f"{format.name}_halves", describe=describe)


# The GGUF types whose block is one float.
PLAIN_TYPES = {"F32": F32, "F16": F16, "BF16": BF16}
# As a GGUF file stores them.
FILE_FORMATS = {
    format.name: format
    for format in (
        Format("Q4_0", 18, 32, _q4_0),
        Format("Q4_1", 20, 32, _q4_1),
        Format("Q5_0", 22, 32, _q5_0),
        Format("Q5_1", 24, 32, _q5_1),
        Format("Q8_0", 34, 32, _q8_0),
        Format("Q2_K", 84, 256, _q2_k, scale_at=None),
        Format("Q3_K", 110, 256, _q3_k, scale_at=108),
        Format("Q4_K", 144, 256, _q4_k, scale_at=None),
        Format("Q5_K", 176, 256, _q5_k, scale_at=None),
        Format("Q6_K", 210, 256, _q6_k, scale_at=208),
        Format("IQ4_NL", 18, 32, _iq4_nl),
        Format("IQ4_XS", 136, 256, _iq4_xs),
        Format("IQ1_S", 50, 256, _iq1_s),
        Format("IQ1_M", 56, 256, _iq1_m, scale_at=None),
        Format("IQ2_XXS", 66, 256, _iq2_xxs),
        Format("IQ2_XS", 74, 256, _iq2_xs),
        Format("IQ2_S", 82, 256, _iq2_s),
        Format("IQ3_XXS", 98, 256, _iq3_xxs),
        Format("IQ3_S", 110, 256, _iq3_s),
        Format("TQ1_0", 54, 256, _tq1_0, scale_at=52),
        Format("TQ2_0", 66, 256, _tq2_0, scale_at=64),
        Format("MXFP4", 17, 32, _mxfp4, scale_at=None),
        Format("NVFP4", 36, 64, _nvfp4, scale_at=None),
    )
}
GGUF_TYPES = [*FILE_FORMATS, *PLAIN_TYPES]
# The same with scales and offsets that are rounded to `f16`, for a `dequant` that computes in that type.
HALF_FORMATS = {name: _in_halves(format) for name, format in FILE_FORMATS.items()}
# With the two that only `repack` makes, by joining blocks into one of 256 weights.
FORMATS = {
    **FILE_FORMATS,
    **{format.name: format for format in HALF_FORMATS.values()},
    "Q8_0x8": Format("Q8_0x8", 272, 256, _q8_0_by_eights, scale_at=None),
    "PTQ1_0x2": Format("PTQ1_0x2", 56, 256, _ptq1, scale_at=None),
}
