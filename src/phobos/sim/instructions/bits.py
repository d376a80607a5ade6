"""Logic, shifts and bit fields."""

from __future__ import annotations

import numpy as np

from phobos.sim.decoder import Decoder, Run, handles, literal
from phobos.sim.numbers import BITS, U8, U32, U64, raw

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@handles(*LOGIC)
def logic(op: Decoder) -> Run:
    (name,) = op.types
    return op.elementwise(LOGIC[op.name], name, name, name)


@handles("not")
def invert(op: Decoder) -> Run:
    (name,) = op.types
    return op.elementwise(np.invert, name, name)


@handles("lop3")
def truth_table(op: Decoder) -> Run:
    table = literal(op.operands[4])

    def evaluate(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if (table >> row) & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.elementwise(evaluate, "b32", "b32", "b32", "b32", "b32", variant=table)


@handles("shl", "shr")
def shift(op: Decoder) -> Run:
    """NumPy, like PTX, shifts everything out when the amount reaches the width."""
    (name,) = op.types
    function = np.left_shift if op.name == "shl" else np.right_shift
    if op.operands[2].isdigit():
        op.operands = [*op.operands[:2], str(min(literal(op.operands[2]), 64))]
        return op.elementwise(function, name, name, name, variant="constant")
    return op.elementwise(lambda a, b: function(a, np.minimum(b, 64).astype(a.dtype)), name, name, "u32")


@handles("shf")
def funnel_shift(op: Decoder) -> Run:
    left, clamp = op.take_one("lr") == "l", op.take_one(("clamp", "wrap")) == "clamp"

    def evaluate(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        pair, amount = (high.astype(U64) << 32) | low, np.minimum(amount, 32) if clamp else amount & 31
        return ((pair << amount) >> 32 if left else pair >> amount).astype(U32)

    return op.elementwise(evaluate, "b32", "b32", "b32", "u32")


@handles("bfe")
def extract(op: Decoder) -> Run:
    (name,) = op.types

    def evaluate(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 0xFF).astype(a.dtype), np.minimum(length & 0xFF, BITS[name]).astype(a.dtype)
        spare = BITS[name] - length
        return ((a >> start) << spare) >> spare

    return op.elementwise(evaluate, name, name, "u32", "u32")


@handles("bfi")
def insert(op: Decoder) -> Run:
    (name,) = op.types

    def evaluate(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        field = ((np.ones_like(a) << (length & 0xFF)) - 1) << (start & 0xFF)
        return (b & ~field) | ((a << (start & 0xFF)) & field)

    return op.elementwise(evaluate, name, name, name, "u32", "u32")


@handles("szext")
def extend(op: Decoder) -> Run:
    (name,) = op.types
    clamp = op.take_one(("clamp", "wrap")) == "clamp"

    def evaluate(a: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (32 - (np.minimum(length, 32) if clamp else length & 31)).astype(a.dtype)
        return (a << spare) >> spare

    return op.elementwise(evaluate, name, name, "u32")


@handles("bmsk")
def make_mask(op: Decoder) -> Run:
    kept = 0xFFFFFFFF if op.take_one(("clamp", "wrap")) == "clamp" else 31
    return op.elementwise(lambda start, length: ((1 << (length & kept)) - 1) << (start & kept), "b32", "u32", "u32")


@handles("prmt")
def permute(op: Decoder) -> Run:
    """Each nibble of the selector picks one of eight bytes; its top bit asks for that byte's sign instead."""
    nibbles, in_a_row = np.arange(0, 16, 4, dtype=U32), op.take("f4e")

    def evaluate(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        if in_a_row:
            selector = 0x3210 + 0x1111 * (selector & 3)
        choices = selector[:, None] >> nibbles
        picked = (((b.astype(U64) << 32) | a)[:, None] >> ((choices & 7) * 8)).astype(U8)
        return np.where(choices & 8, (picked >> 7) * 255, picked).ravel()

    return op.elementwise(evaluate, "b32", "b32", "b32", "b32")


def _bit_length(a: np.ndarray) -> np.ndarray:
    for amount in (1, 2, 4, 8, 16, 32):
        a = a | (a >> amount)
    return np.bitwise_count(a).astype(U32)


@handles("popc")
def count_ones(op: Decoder) -> Run:
    return op.elementwise(lambda a: np.bitwise_count(a).astype(U32), "u32", *op.types)


@handles("clz")
def count_leading_zeros(op: Decoder) -> Run:
    return op.elementwise(lambda a: 8 * a.itemsize - _bit_length(a), "u32", *op.types)


@handles("bfind")
def find_highest(op: Decoder) -> Run:
    as_shift = op.take("shiftamt")

    def evaluate(a: np.ndarray) -> np.ndarray:
        length = _bit_length(raw(np.where(a < 0, ~a, a)))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return op.elementwise(evaluate, "u32", *op.types)


@handles("brev")
def reverse(op: Decoder) -> Run:
    (name,) = op.types
    return op.elementwise(lambda a: np.packbits(np.unpackbits(a.byteswap().view(U8)), bitorder="little"), name, name)
