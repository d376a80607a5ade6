"""Converts small integers to floats by their bits, two at once where the floats are halves.

The conversion instructions run at a quarter of the rate or less. But the `f16` 1024.0 counts ones in its last bit, so
a field that is put there reads as 1024 + field. Here is `f16(q - zero)`, for the two nibbles of a word's second byte:

    word                 .... .... .... .... hhhh llll .... ....
    prmt                 .... .... hhhh llll .... .... hhhh llll       that byte in both halves
    lop3                 0101 0100 hhhh 0000 0110 0100 0000 llll       64 + h and 1024 + l
    fma.f16x2            adds -64 - zero and -1024 - zero              a pair that many registers share

A `bf16` has only seven bits of fraction. Its subnormals are linear over eight, so a field that reaches the eighth is
read as one of those, and takes another `fma` to scale it up.

The result is exact if the type holds each addend, which the ranges in `provenance` must prove. Then the last `fma`
rounds the true integer once, as a conversion does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from phobos.codegen import numbers
from phobos.codegen.assembly import compute
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.provenance import Node, exact_range
from phobos.codegen.widening import permute
from phobos.codegen.words import Part, pack, unpack
from phobos.dtypes import BF16, F32, I32, DType
from phobos.frozen import frozen
from phobos.ir.tile.intervals import Interval

MOST_FIELD_BITS = 16  # of one that goes to `f32` by its bits
MOST_TERM = 2**16  # so that `f32` adds up any number of them exactly
MOST_EXCESS = 3 * 2**22  # of all terms together, likewise
SHRINKAGE = 64  # the last bit of a subnormal `bf16` counts 2^-133, and the largest factor is 2^127
MASK_THEN_XOR = 0x6A  # the truth table of `a & b ^ c`

Table = np.ndarray | int  # a number for each thread, or one for all


@frozen
class _Number:
    """`sign * field + constant`, plus the terms. The field is `width` bits of `word`, xor `flips`."""

    word: Value
    low: np.ndarray  # the field's first bit, in each thread
    width: int
    flips: int
    sign: int
    constant: Table
    terms: tuple[tuple[int, Node], ...]  # each has a sign, and is shared by many registers

    @property
    def ones(self) -> int:
        return (1 << self.width) - 1

    def inverted(self) -> _Number:
        """The same number, from the inverse of its field."""
        constant = self.constant + self.sign * self.ones
        return replace(self, flips=self.flips ^ self.ones, sign=-self.sign, constant=constant)

    def reading(self, more: Table) -> _Number:
        """The same number, from a float that reads as the field plus `more`."""
        return replace(self, constant=self.constant - self.sign * more)

    @property
    def addend_range(self) -> Interval:
        total = Interval(int(np.min(self.constant)), int(np.max(self.constant)))
        for sign, term in self.terms:
            assert term.range
            total += term.range if sign > 0 else -term.range
        return total


def convert(e: Emitter, values: Sequence[Value], source: DType, target: DType) -> list[Value] | None:
    """None unless the values are whole numbers of which enough is known, or have been widened from a few bits."""
    first = e.provenance.of(values[0], source)
    if source.is_float and not (target.is_half and first.fn):
        return None
    nodes = [e.provenance.of(value, source) for value in values]
    if all(node.fn == "convert" and node.args[0].dtype == target and source == F32 for node in nodes):
        return [node.args[0].value for node in nodes]
    if all(node.fn == "from_e2m1" for node in nodes):
        return _from_e2m1(e, [node.args[0] for node in nodes], target)
    if not all(node.range and node.range in exact_range(F32) for node in nodes):
        return None
    if target == F32:
        return [_to_f32(e, node) for node in nodes]
    if not target.is_half:
        return None
    words = []
    for pair in zip(nodes[::2], [*nodes[1::2], nodes[-1]], strict=False):
        word = _to_halves(e, pair, target) if target != BF16 or e.target.bf16 else None
        words += [word] if word is not None else _rounded(e, [_to_f32(e, node) for node in pair], target)
    return unpack(words, "i16", len(values))


def shrunk(e: Emitter, values: Sequence[Value]) -> tuple[list[Value], int] | None:
    """The `f32` values over a power of two, exactly, as pairs of `bf16`, and its exponent.

    None unless that saves each pair an instruction.
    """
    nodes = [e.provenance.of(value, F32) for value in values]
    if codes := e2m1_codes(e, values):
        small = _small_e2m1(e, codes, BF16)
        return (small, -ml_dtypes.finfo(BF16.numpy).minexp) if small else None
    if len(nodes) % 2 or not all(node.fn and node.range and node.range in exact_range(BF16) for node in nodes):
        return None
    fields = [_split(node) for node in nodes]
    if not any(_needs_eighth_bit(pair) for pair in zip(fields[::2], fields[1::2], strict=True)):
        return None
    words = [_to_halves(e, pair, BF16, shrinks=True) for pair in zip(nodes[::2], nodes[1::2], strict=True)]
    found = [word for word in words if word is not None]
    return (found, SHRINKAGE.bit_length() - 1) if len(found) == len(words) else None


def e2m1_codes(e: Emitter, values: Sequence[Value]) -> list[Node]:
    """The codes of the `f32` values if all are 4-bit floats, and else none. A half on the way holds them exactly."""
    nodes = [e.provenance.of(value, F32) for value in values]
    while all(node.fn == "convert" and (node.dtype == F32 or node.dtype.is_half) for node in nodes):
        nodes = [node.args[0] for node in nodes]
    return [node.args[0] for node in nodes] if all(node.fn == "from_e2m1" for node in nodes) else []


def _from_e2m1(e: Emitter, codes: Sequence[Node], dtype: DType) -> list[Value] | None:
    small = _small_e2m1(e, codes, dtype) if dtype != BF16 or e.target.bf16 else None
    if not small:
        return None
    constants = 2.0 ** -ml_dtypes.finfo(dtype.numpy).minexp, -0.0
    factor, zero = (_rounded(e, [e.f.constant("float", x)] * 2, dtype)[0] for x in constants)
    return unpack([compute(e.f, f"fma.rn.{dtype}x2", "i32", pair, factor, zero) for pair in small], "i16")


def _small_e2m1(e: Emitter, codes: Sequence[Node], dtype: DType) -> list[Value] | None:
    """With its sign on top and its other bits around the point, a code reads as a half that is too small."""
    if len(codes) % 2:
        return None
    up, words = ml_dtypes.finfo(dtype.numpy).nmant - 1, []
    for pair in zip(codes[::2], codes[1::2], strict=True):
        fields = [_Number(word, low, 4, flips, 1, 0, ()) for word, low, flips in (_field(code, 4) for code in pair)]
        bits = _bare_nibbles(e, fields)
        if bits is None and (bits := _placed(e, fields, [0, 0], [0, 0])) is None:
            return None
        twice = bits * ((1 << up) | (1 << 12)) if up + 4 <= 12 else (bits << up) | (bits << 12)
        words.append(twice & e.f.of((0x8000 | (7 << up)) * 0x10001))
    return words


def _bare_nibbles(e: Emitter, pair: Sequence[_Number]) -> Value | None:
    """A word with each nibble at the bottom of a half. Four nibbles share their mask, and `prmt` adds the zeros."""
    if any(number.flips or np.ptp(number.low) or number.low[0] % 4 for number in pair):
        return None
    (a_byte, a_bit), (b_byte, b_bit) = (divmod(int(number.low[0]), 8) for number in pair)
    a, b = ((_word(number) >> bit) & 0x0F0F0F0F for number, bit in zip(pair, (a_bit, b_bit), strict=True))
    return permute(a, b, 0x8480 + a_byte + (b_byte << 8))  # a digit of 8 gives eight copies of a byte's top bit


def _rounded(e: Emitter, pair: Sequence[Value], dtype: DType) -> list[Value]:
    return pack(numbers.convert(pair, F32, dtype, e.target))


def _split(node: Node) -> _Number:
    """Takes off what is added by broadcasting, and finds the bits of what is left."""
    sign, constant, terms = 1, 0, list[tuple[int, Node]]()
    while node.exact and node.fn in ("convert", "add", "sub"):
        if node.fn == "convert":
            node = node.args[0]
            continue
        shared = int(node.broadcasts[1])
        term, signs = node.args[shared], (sign, sign if node.fn == "add" else -sign)
        if not node.broadcasts[shared] or not term.range or term.range.magnitude > MOST_TERM:
            break
        node, sign = node.args[1 - shared], signs[1 - shared]
        if term.range.low == term.range.high:
            constant += signs[shared] * term.range.low
        else:
            terms.append((signs[shared], term))
    assert node.range
    if node.dtype.is_float:  # it has no bits to take, and is too wide for any way that would
        return _Number(node.value, np.array([0]), 64, 0, sign, constant, tuple(terms))
    is_signed = node.range.low < 0
    width = max(node.range.high, ~node.range.low, 1).bit_length() + is_signed
    word, low, flips = _field(node, width)
    bias = is_signed << (width - 1)  # with its top bit inverted, a signed field reads as so much more
    return _Number(word, low, width, flips ^ bias, sign, constant - sign * bias, tuple(terms))


def with_low_bits_of(e: Emitter, value: Value, width: int) -> Value:
    """An `i32` whose lowest `width` bits are the value's. A field of a word then needs only a shift, and no mask."""
    word, low, flips = _field(e.provenance.of(value, I32), width)
    return value if flips or np.ptp(low) else word.resized("i32", signed=False) >> int(low[0])


def _field(node: Node, width: int) -> tuple[Value, np.ndarray, int]:
    """The word of which the integer's low bits are a run, where that starts, and which of them are inverted."""
    sources = node.bits.sources[:, :width]
    places, inverted = sources // 2 - 1, sources % 2
    low = places[:, 0]
    is_run = low.min() >= 0 and places.max() < 32 and (places - low[:, None] == np.arange(places.shape[1])).all()
    if is_run and (inverted == inverted[0]).all():
        return node.bits.word, low, sum(int(bit) << place for place, bit in enumerate(inverted[0]))
    return node.value, np.array([0]), 0


def _in_each_thread(e: Emitter, table: np.ndarray) -> Value | None:
    """The table's entry for this thread, if it is a sum of the bits of the thread's number, each times a constant."""
    table = table[:1] if e.is_elected else table
    first, places = int(table[0]), np.arange((len(table) - 1).bit_length())
    factors = table[1 << places] - first
    if (first + ((np.arange(len(table))[:, None] >> places) & 1) @ factors != table).any():
        return None
    terms = [((e.thread >> place) & 1) * int(factor) for place, factor in enumerate(factors) if factor]
    return sum(terms, e.f.of(first))


def _word(number: _Number) -> Value:
    return number.word.resized("i32", signed=False)


def _shifted_down(e: Emitter, word: Value, distances: np.ndarray) -> Value | None:
    distance = _in_each_thread(e, distances)
    return None if distance is None else word.binary("lshr", distance) if distances.any() else word


def _float_in_each_thread(e: Emitter, table: np.ndarray | float) -> Value:
    if not np.ptp(table):
        return e.f.constant("float", float(np.min(table)))
    bits = _in_each_thread(e, _bits_of(table, F32))
    assert bits is not None
    return bits.cast("bitcast", "float")


def _masked(e: Emitter, word: Value, mask: Table, bits: Table) -> Value | None:
    own_mask, own_bits = (_in_each_thread(e, np.atleast_1d(table)) for table in (mask, bits))
    if own_mask is None or own_bits is None:
        return None
    return compute(e.f, "lop3.b32", "i32", word, own_mask, own_bits, MASK_THEN_XOR) if np.any(bits) else word & own_mask


def _addend(e: Emitter, number: _Number, factor: float = 1) -> Value:
    """All but the field, times a power of two. Each step is exact, so a term's own constant can join the first."""
    constant, terms = number.constant, list[tuple[int, Value]]()
    for sign, term in number.terms:
        large, excess = _with_excess(e, term, MOST_EXCESS // len(number.terms))
        constant, terms = constant - sign * excess, [*terms, (sign, large)]
    total = _float_in_each_thread(e, constant * factor)
    for sign, large in terms:
        total = numbers.apply("fma", large, e.f.constant("float", sign * factor), total)
    return total


def _bits_of(number: np.ndarray | float, dtype: DType) -> np.ndarray:
    return np.atleast_1d(number).astype(dtype.numpy).view(f"u{dtype.bytes}").astype(np.int64)


def _to_f32(e: Emitter, node: Node) -> Value:
    large, excess = _with_excess(e, node, 2**24)
    return large.binary("fadd", e.f.constant("float", -excess)) if excess else large


def _with_excess(e: Emitter, node: Node, most: int) -> tuple[Value, int]:
    """The integer plus a constant as an `f32`, and that constant.

    Only what has been unpacked gains. Any other integer would need as many instructions to be put in place.
    """
    if not node.dtype.is_float and node.table is None and not isinstance(node.value, Part):
        number = _split(node)
        is_unpacked = number.word is not node.value and not number.terms and number.sign > 0
        if (is_unpacked or node.dtype.bits < 32) and number.width <= MOST_FIELD_BITS and not number.terms:
            low = number.low
            place = int(low[0]) if low.min() == low.max() and low[0] + number.width <= 23 else 0
            number = number.reading(unit := 1 << (23 - place))
            word, excess = _shifted_down(e, _word(number), low - place), -int(number.constant)
            if word is not None and number.sign > 0 and abs(excess) <= most:
                large = _masked(e, word, number.ones << place, _bits_of(unit, F32) | (number.flips << place))
                assert large is not None
                return large.cast("bitcast", "float"), excess
    return numbers.convert([node.value], node.dtype, F32, e.target)[0], 0


def _shifts_as_one(pair: Sequence[_Number]) -> bool:
    """Whether the fields are half a word apart, so that one shift brings both to the bottom, as `bf16` has room for."""
    a, b = pair
    return a.word is b.word and bool((b.low - a.low == 16).all()) and max(a.width, b.width) < 8


def _needs_eighth_bit(pair: Sequence[_Number]) -> bool:
    return not _shifts_as_one(pair) and any((number.low % 8).max() + number.width >= 8 for number in pair)


def _to_halves(e: Emitter, nodes: Sequence[Node], dtype: DType, shrinks: bool = False) -> Value | None:
    """A field stays where it is within its byte if it can, even if that is not the same place in all threads."""
    pair, room = [_split(node) for node in nodes], ml_dtypes.finfo(dtype.numpy).nmant + (dtype == BF16)
    choices = [[number.low % 8 for number in pair], [np.array([0])] * 2]
    for places in choices[1:] if dtype == BF16 and _shifts_as_one(pair) else choices:
        fits = all(place.max() + number.width <= room for number, place in zip(pair, places, strict=True))
        if fits and (word := _halves_from(e, pair, places, dtype, shrinks)) is not None:
            return word
    return None


def _halves_from(
    e: Emitter, pair: Sequence[_Number], places: Sequence[np.ndarray], dtype: DType, shrinks: bool
) -> Value | None:
    fraction_bits = ml_dtypes.finfo(dtype.numpy).nmant
    is_subnormal = shrinks or any(at.max() + n.width > fraction_bits for n, at in zip(pair, places, strict=True))
    if any(len(np.unique(place)) > 2 for place in places):
        return None
    if any(_in_each_thread(e, place) is None for place in places):  # else one bit of the thread's number decides each
        return None
    units = [place * 0 if is_subnormal else 1 << (fraction_bits - place) for place in places]
    ways = [[number.reading(unit), number.inverted().reading(unit)] for number, unit in zip(pair, units, strict=True)]
    pair = [fitting[0] for way in ways if (fitting := [n for n in way if n.addend_range in exact_range(dtype)])]
    bits = _placed(e, pair, places, [_bits_of(unit, dtype) for unit in units]) if len(pair) == 2 else None
    if bits is None:
        return None

    def fma(a: Value, factors: Sequence[np.ndarray | float], addends: Sequence[Value]) -> Value:
        (b,), (c,) = _rounded(e, [_float_in_each_thread(e, x) for x in factors], dtype), _rounded(e, addends, dtype)
        return compute(e.f, f"fma.rn.{dtype}x2", "i32", a, b, c)

    signs = [number.sign for number in pair]
    if not is_subnormal:
        return fma(bits, signs, [_addend(e, number) for number in pair])
    factors = [2.0 ** (127 - place) for place in places]
    if shrinks:
        small = [_addend(e, number, 1 / SHRINKAGE) for number in pair]
        return fma(bits, [sign * factor for sign, factor in zip(signs, factors, strict=True)], small)
    enlarged = fma(bits, factors, [e.f.constant("float", -0.0)] * 2)
    return fma(enlarged, [sign * SHRINKAGE for sign in signs], [_addend(e, number) for number in pair])


def _placed(e: Emitter, pair: Sequence[_Number], places: Sequence[Table], exponents: Sequence[Table]) -> Value | None:
    """A word whose halves have the fields from bit `places` on, among the bits of `exponents`."""

    def halves(low: Table, high: Table) -> Table:
        return low | (high << 16)

    (a, b), f, are_at_bottom = pair, e.f, not any(map(np.any, places))
    distances = [number.low - place for number, place in zip(pair, places, strict=True)]
    (a_byte, a_bit), (b_byte, b_bit) = (np.divmod(distance, 8) for distance in distances)
    are_bytes = a.width == b.width == 8 and are_at_bottom and not a_bit.any() and not b_bit.any()
    # Then `prmt` can bring the exponents, and nothing is masked.
    if are_bytes and a.word is b.word and a.flips == b.flips:
        selector = _in_each_thread(e, 0x5050 + a_byte + (b_byte << 8))
        flipped = _word(a) ^ f.of(a.flips * 0x01010101) if a.flips else _word(a)
        return None if selector is None else permute(flipped, int(np.min(exponents[0])), selector)
    if (a_bit == b_bit).all() and a_bit.max() + max(a.width, b.width) <= 16:
        selector = _in_each_thread(e, 0x5410 + 0x11 * a_byte + 0x1100 * b_byte)
        if selector is None:
            return None
        is_in_place = a.word is b.word and selector.number == 0x7610
        word = _shifted_down(e, _word(a) if is_in_place else permute(_word(a), _word(b), selector), a_bit)
    elif a.word is b.word and (b.low - a.low == a.width).all() and 2 * a.width + b.width <= 16 and are_at_bottom:
        word = _shifted_down(e, _word(a), a.low)  # neighbours, which one multiplication parts
        word = None if word is None else (word & ((1 << (a.width + b.width)) - 1)) * (1 + (1 << (16 - a.width)))
    else:
        low, high = (_shifted_down(e, _word(n), distance) for n, distance in zip(pair, distances, strict=True))
        word = None if low is None or high is None else permute(low, high, 0x5410)
    mask = halves(a.ones << places[0], b.ones << places[1])
    flips = halves(a.flips << places[0], b.flips << places[1])
    return None if word is None else _masked(e, word, mask, halves(*exponents) | flips)
