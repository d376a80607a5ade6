"""A warp's matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`.

All their fragments are built from one block, held by one register across the warp: 8 rows of 16 bytes, where lane
`l` has bytes `4 * (l % 4)` to `4 * (l % 4) + 3` of row `l / 4`.

    A (m x k)   blocks run down the rows first, then along k
    B (k x n)   a block's rows are B's columns; blocks run along k
    C (m x n)   a lane has columns 2 * (l % 4) and the next of row l / 4, then the same of row l / 4 + 8
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from phobos.sim import storage
from phobos.sim.decoder import Decoder, Formula, Run, elements, handles
from phobos.sim.faults import Unsupported
from phobos.sim.numbers import F32, F64, I64, TYPES, U16, U32, U64, is_float
from phobos.sim.threads import WARP, Threads

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_HALVES = np.arange(2**16, dtype=U16).view(TYPES["f16"]).astype(F32)  # a table is faster than NumPy's conversion


def widen(words: np.ndarray, name: str) -> np.ndarray:
    """Registers or memory as numbers that multiply exactly. tf32 ignores the low 13 bits."""
    if name == "tf32":
        return (words.view(U32) & 0xFFFFE000).view(F32)
    if name == "f16":
        return _HALVES.take(words.view(U16))
    return words.view(TYPES[name]).astype(F32 if is_float(name) and name != "f64" else F64)


def left_matrix(words: np.ndarray, name: str, m: int) -> np.ndarray:
    """[registers, threads] to [warps, m, k]."""
    warps = words.shape[1] // WARP
    blocks = widen(words, name).reshape(len(words) * 8 // m, m // 8, warps, 8, -1)
    return blocks.transpose(2, 1, 3, 0, 4).reshape(warps, m, -1)


def accumulator_matrix(words: np.ndarray, name: str, m: int) -> np.ndarray:
    """[registers, threads] to [warps, m, n]. Past the first 8 columns, as in `wgmma`, the pattern repeats."""
    warps, values = words.shape[1] // WARP, words.view(TYPES[name])
    if name == "f16":
        return values.reshape(-1, m // 8, warps, 8, 8).transpose(2, 1, 3, 0, 4).reshape(warps, m, -1)
    return values.reshape(-1, m // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, m, -1)


def accumulator_words(matrix: np.ndarray, name: str, saturating: bool) -> np.ndarray:
    """The inverse of `accumulator_matrix`, rounding or wrapping to the type."""
    warps, m, n = matrix.shape
    if name == "s32":
        matrix = (matrix.clip(-(2**31), 2**31 - 1) if saturating else matrix).astype(I64)
    values = matrix.astype(TYPES[name], copy=False)
    if name == "f16":
        values = values.reshape(warps, m // 8, 8, n // 8, 8).transpose(3, 1, 0, 2, 4)
    else:
        values = values.reshape(warps, m // 8, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return values.ravel().view(U32).reshape(-1, warps * WARP)


def take_shape(op: Decoder) -> tuple[int, int, int]:
    if not (shape := op.take_matching(r"m(\d+)n(\d+)k(\d+)")):
        raise Unsupported("it needs a shape")
    return int(shape[1]), int(shape[2]), int(shape[3])


def fragment(text: str, elements_in_warp: int, name: str) -> list[str]:
    count = elements_in_warp * TYPES[name].itemsize // (4 * WARP)
    if len(registers := elements(text)) != count:
        raise Unsupported(f"a fragment has {len(registers)} registers, not {count}")
    return registers


@handles("mma.sync.aligned")
def mma(op: Decoder) -> Run:
    op.meets = "warp"
    m, n, k = take_shape(op)
    d_type, a_type, b_type, c_type = op.types
    if (op.take("row", "col"), op.take("row", "col")) != ("row", "col") or n != 8:
        raise Unsupported("only .row.col with 8 columns is supported")
    if a_type == "f64":
        return _mma_f64(op, m, k)
    if (m, k * TYPES[a_type].itemsize) not in ((8, 16), (16, 16), (16, 32)):
        raise Unsupported("this shape is not supported")
    saturating, scaled = bool(op.take("satfinite")), op.take("block_scale")
    d = [op.target(text, "b32") for text in fragment(op.operands[0], m * n, d_type)]
    a, b, c = (
        [op.source(text, "b32") for text in fragment(operand, size, name)]
        for operand, size, name in zip(op.operands[1:4], (m * k, k * n, m * n), op.types[1:], strict=True)
    )

    scales = _scale_operands(op) if scaled else []
    if len(op.operands) != (8 if scaled else 4):
        raise Unsupported("it has the wrong number of operands")
    sources = a + b + scales + c

    def multiply(words: np.ndarray) -> np.ndarray:
        left, right = left_matrix(words[: len(a)], a_type, m), left_matrix(words[len(a) : len(a + b)], b_type, n)
        total = left @ right.transpose(0, 2, 1)
        if scales:
            total = total * _block_scales(words[len(a + b) : -len(c)])
        return accumulator_words(total + accumulator_matrix(words[-len(c) :], c_type, m), d_type, saturating)

    op.formula = Formula(d, sources, lambda *registers: multiply(np.array(registers)), None)
    return lambda cta, threads: cta.scatter(d, threads, multiply(cta.gather(sources, threads)))


def _scale_operands(op: Decoder) -> list[int]:
    """For A and then for B: the register of scales, which of its bytes counts, and which lanes' do."""
    op.take_one(["kind::mxf8f6f4"])
    op.take_one(["ue8m0"])
    op.ignore("scale_vec::1X")
    texts = [text for operand in op.operands[4:] for text in elements(operand)]
    return [op.source(text, name) for text, name in zip(texts, ("b32", "b16", "b16") * 2, strict=True)]


def _block_scales(words: np.ndarray) -> np.ndarray:
    """[warps, 16, 8]. A scale is 2^(byte - 127), and 255 is NaN.

    The four lanes that hold a row of a block also give its scale. For A, the chosen pair of them gives rows g and
    g + 8; for B, the chosen lane gives column g.
    """
    a, a_byte, a_pair, b, b_byte, b_lane = words.reshape(6, -1, 8, 4)

    def pick(registers: np.ndarray, byte: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        codes = np.take_along_axis((registers >> (8 * (byte & 3))) & 0xFF, lanes & 3, axis=2).astype(F64)
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).transpose(0, 2, 1).reshape(len(codes), -1)

    rows, columns = pick(a, a_byte, 2 * a_pair[..., :1] + np.arange(2)), pick(b, b_byte, b_lane[..., :1])
    return rows[:, :, None] * columns[:, None, :]


def _mma_f64(op: Decoder, m: int, k: int) -> Run:
    """A register holds one element, so a block is 8 rows of 4. The blocks are in the same order as for other types."""
    if (m, k) not in ((8, 4), (16, 4), (16, 8), (16, 16)) or set(op.types) != {"f64"}:
        raise Unsupported("this shape is not supported")
    op.take("rn")
    fragments = [elements(operand) for operand in op.operands]
    if [WARP * len(registers) for registers in fragments] != [m * 8, m * k, k * 8, m * 8]:
        raise Unsupported("a fragment has the wrong number of registers")
    d = [op.target(text, "f64") for text in fragments[0]]
    a, b, c = ([op.source(text, "f64") for text in registers] for registers in fragments[1:])

    def multiply(words: np.ndarray) -> np.ndarray:
        left, right = left_matrix(words[: len(a)], "f64", m), left_matrix(words[len(a) : -len(c)], "f64", 8)
        total = left @ right.transpose(0, 2, 1) + accumulator_matrix(words[-len(c) :], "f64", m)
        return total.reshape(-1, m // 8, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(len(d), -1).view(U64)

    op.formula = Formula(d, a + b + c, lambda *registers: multiply(np.array(registers)), None)
    return lambda cta, threads: cta.scatter(d, threads, multiply(cta.gather(a + b + c, threads)))


def _transpose_blocks(words: np.ndarray) -> np.ndarray:
    return words.view(U16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(U32).reshape(words.shape)


@cache
def _by_block(threads: int, blocks: int) -> np.ndarray:
    return np.arange(threads).reshape(-1, 4, 8)[:, :blocks].transpose(1, 0, 2).ravel()


@handles("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def move_matrices(op: Decoder) -> Run:
    """Lanes 8i to 8i + 7 give the addresses of block i's rows."""
    op.meets = "warp"
    op.take_one(["m8n8"])
    count, transposed, space = int(op.take_one(("x1", "x2", "x4"))[1]), op.take("trans"), op.take_space()
    loading = op.name.startswith("ld")
    registers, place = op.operands if loading else reversed(op.operands)
    slots = [(op.target if loading else op.source)(text, "b32") for text in fragment(registers, 64 * count, "b16")]
    address = op.address(place)

    def rows(cta: Cta, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        order = _by_block(len(threads.ids), count)
        return threads.ids.take(order), address(cta, threads).take(order)

    def load(cta: Cta, threads: Threads) -> None:
        words = storage.load(cta, space, *rows(cta, threads), 16).view(U32).reshape(count, -1)
        cta.scatter(slots, threads, _transpose_blocks(words) if transposed else words)

    def store(cta: Cta, threads: Threads) -> None:
        words = cta.gather(slots, threads)
        storage.store(
            cta, space, *rows(cta, threads), (_transpose_blocks(words) if transposed else words).ravel().view("V16")
        )

    return load if loading else store


@handles("movmatrix.sync.aligned.m8n8.trans")
def transpose(op: Decoder) -> Run:
    op.meets = "warp"
    return op.elementwise(_transpose_blocks, "b32", "b32")
