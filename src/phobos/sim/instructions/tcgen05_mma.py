"""Blackwell's MMA, which one thread issues: D = A B + D, with D in tensor memory, and A there or in shared memory.

Row i of D lies along lane i. With M = 64 each 16 rows take the lower or the upper half of a warp's 32 lanes. An
element of D has a cell to itself, while those of A are packed. A register describes the rest:

    bit 3        the sums of integers saturate       bits 13, 14    A, B is negated
    bits 4-5     the type of D                       bits 15, 16    A, B is mn-major
    bits 7-9     the type of A                       bits 17-22     N / 8
    bits 10-12   the type of B                       bits 24-28     M / 16
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.faults import Fault
from phobos.sim.instructions.descriptors import K_BYTES, Operand, read_operand
from phobos.sim.instructions.mma import widen
from phobos.sim.numbers import F32, I64, TYPES, U16, U32
from phobos.sim.tensor_memory import Cells, split_address
from phobos.sim.threads import WARP, Threads

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_KINDS = {  # the codes of the types of A and B, and of D
    "kind::f16": ({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "kind::tf32": ({2: "tf32"}, {1: "f32"}),
    "kind::f8f6f4": ({0: "e4m3", 1: "e5m2"}, {0: "f16", 1: "f32"}),
    "kind::i8": ({0: "u8", 1: "s8"}, {2: "s32"}),
}
_MUST_BE_ZERO = 0b111 | (1 << 6) | (1 << 23) | (0b111 << 29)  # reserved, or for the sparse and weight-stationary forms


class Description(NamedTuple):
    m: int
    n: int
    d_type: str
    a_type: str
    b_type: str
    a_transposed: bool
    b_transposed: bool
    sign: int
    saturating: bool


@lru_cache(maxsize=256)
def _describe(bits: int, kind: str) -> Description:
    def refuse(problem: str) -> Fault:
        return Fault(f"the instruction descriptor {bits:#x} of .{kind} {problem}")

    (inputs, outputs), integers = _KINDS[kind], kind == "kind::i8"
    m, n = ((bits >> 24) & 31) * 16, ((bits >> 17) & 63) * 8
    d_type, a_type, b_type = outputs.get((bits >> 4) & 3), inputs.get((bits >> 7) & 7), inputs.get((bits >> 10) & 7)
    saturating, negate_a, negate_b, a_transposed, b_transposed = (bool((bits >> at) & 1) for at in (3, 13, 14, 15, 16))
    if bits & _MUST_BE_ZERO or (negate_a or negate_b if integers else saturating):
        raise refuse("sets a bit that must be zero")
    if not (d_type and a_type and b_type) or (kind == "kind::f16" and a_type != b_type):
        raise refuse("has types that the simulator does not know")
    if a_type == "bf16" and d_type == "f16":
        raise refuse("sums bf16 in f16")
    step = 16 if (integers and n > 32) or (b_transposed and TYPES[b_type].itemsize == 1) else 8
    if m not in (64, 128) or n not in range(step, 257, step):
        raise refuse(f"has the shape {m} by {n}: M must be 64 or 128, and N a multiple of {step} up to 256")
    if a_type == "tf32" and (a_transposed or b_transposed):
        raise refuse("is mn-major, which takes the swizzle of 32-byte atoms; the simulator does not know that")
    sign = -1 if negate_a != negate_b else 1
    return Description(m, n, d_type, a_type, b_type, a_transposed, b_transposed, sign, saturating)


def _matrix_cells(cta: Cta, address: int, m: int, columns: int) -> Cells:
    (lane, column), rows = split_address(address), np.arange(m)
    if lane not in ((0,) if m == 128 else (0, 16)):
        raise Fault(f"misaligned: a matrix of {m} rows starts at lane {lane} of tensor memory")
    cta.tensor_memory.require_allocated(column, column + columns)
    return rows if m == 128 else lane + rows // 16 * WARP + rows % 16, slice(column, column + columns)


def _from_shared(cta: Cta, thread: int, operand: Operand, stamp: int) -> np.ndarray:
    if (operand.descriptor >> 46) & 7 != 1 or (operand.descriptor >> 53) & 0xFF:
        raise Fault(f"bits 46 to 48 of the descriptor {operand.descriptor:#x} must be 001, and 53 to 60 zero")
    if operand.descriptor & ((1 << 61) | (1 << 52)):
        raise Fault("the simulator does not know the swizzle of 32-byte atoms, or absolute leading addresses")
    return read_operand(cta, operand, np.array([thread]), stamp + cta.tensor_memory.agent(thread // WARP, "mma"))


def _values(words: np.ndarray, name: str) -> np.ndarray:
    return words.astype(U16).view(TYPES[name]).astype(F32) if name == "f16" else words.view(TYPES[name])


def _words(total: np.ndarray, mma: Description) -> np.ndarray:
    if mma.d_type == "s32":
        return (total.clip(-(2**31), 2**31 - 1) if mma.saturating else total).astype(I64).astype(U32)
    return total.astype(TYPES["f16"]).view(U16) if mma.d_type == "f16" else total.view(U32)


@handles("tcgen05.mma")
def multiply(op: Decoder) -> Run:
    op.ignore("cta_group::1", "collector::a::discard")
    kind = op.take_one(_KINDS)
    d_text, a_text, b_text, description_text, keep_text = op.operands
    d_address, a_address = op.address(d_text), op.address(a_text) if a_text.startswith("[") else None
    a_descriptor, b_descriptor = op.source("0" if a_address else a_text, "b64"), op.source(b_text, "b64")
    description, keep = op.source(description_text, "b32"), op.reader(keep_text, "pred")

    def issue(cta: Cta, thread: int) -> None:
        issuer, memory, stamp = cta.threads(1 << thread), cta.tensor_memory, cta.stamp()
        a, b, bits = (int(cta.registers[slot][thread]) for slot in (a_descriptor, b_descriptor, description))
        mma, d = _describe(bits, kind), int(d_address(cta, issuer)[0])
        cells = _matrix_cells(cta, d, mma.m, mma.n)
        if a_address:
            a = int(a_address(cta, issuer)[0])
            if mma.a_transposed or split_address(a)[0] != split_address(d)[0]:
                raise Fault("an A in tensor memory must be k-major, and start at the same lane as D")
            words = memory.read(thread // WARP, "mma", _matrix_cells(cta, a, mma.m, K_BYTES // 4), stamp)
            left = widen(words, mma.a_type)
        else:
            left = _from_shared(cta, thread, Operand(a, mma.m, mma.a_transposed, mma.a_type), stamp)
        right = _from_shared(cta, thread, Operand(b, mma.n, mma.b_transposed, mma.b_type), stamp)
        total = mma.sign * left @ right.T
        if keep(cta)[thread]:
            total += _values(memory.data[cells], mma.d_type)
        memory.accumulate(thread, cells, stamp, _words(total, mma), (d, mma.m, mma.n, kind))

    def run(cta: Cta, threads: Threads) -> None:
        if len(threads.ids) > len(threads.warps):
            raise Fault("several threads of a warp issue this MMA, so it would run once for each")
        for thread in threads.ids.tolist():
            issue(cta, thread)

    return run
