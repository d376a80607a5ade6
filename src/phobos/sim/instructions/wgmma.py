"""A warpgroup's asynchronous MMA. Warp w has rows 16w to 16w + 15, in the fragments of `mma.sync`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.clocks import TIME_SHIFT
from phobos.sim.decoder import Decoder, Run, handles, literal
from phobos.sim.faults import Fault, Unsupported
from phobos.sim.instructions.descriptors import K_BYTES, Operand, read_operand
from phobos.sim.instructions.mma import accumulator_matrix, accumulator_words, fragment, left_matrix, take_shape
from phobos.sim.numbers import TYPES, is_float
from phobos.sim.threads import WARP, WARPGROUP, Threads, unit_bits

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_ROWS_PER_WARP = 16


def _shared_operand(
    cta: Cta, group: Threads, slot: int, extent: int, mn_major: bool, name: str, stamp: int
) -> np.ndarray:
    """[extent, k]. Every warp of the group must be ordered after the writes."""
    descriptors = group.pick(cta.registers[slot])
    if (descriptors != descriptors[0]).any():
        raise Fault("the threads of a warpgroup give different descriptors", group.ids)
    return read_operand(cta, Operand(int(descriptors[0]), extent, mn_major, name), group.ids[::WARP], stamp)


@handles("wgmma.mma_async.sync.aligned")
def mma(op: Decoder) -> Run:
    op.meets = "warpgroup"
    m, n, k = take_shape(op)
    d_type, a_type, b_type = op.types
    if m != 64 or n not in range(8, 257, 8) or k * TYPES[a_type].itemsize != K_BYTES:
        raise Unsupported("this shape is not supported")
    saturating = bool(op.take("satfinite"))
    d_text, a_text, b_text, keep_text, *rest = op.operands
    in_registers = a_text.startswith("{")
    flags = [literal(text) for text in rest]
    scales = 2 if is_float(a_type) else 0
    in_shared = 1 if in_registers else 2
    transposes = in_shared if TYPES[a_type].itemsize == 2 else 0
    if len(flags) != scales + transposes:
        raise Unsupported("it has the wrong number of scale and transpose operands")
    sign = flags[0] * flags[1] if flags else 1
    a_transposed, b_transposed = (bool(flag) for flag in (0, 0, *flags[2:])[-2:])
    d = [op.target(text, "b32") for text in fragment(d_text, _ROWS_PER_WARP * n, d_type)]
    a = [op.source(text, "b32") for text in fragment(a_text, _ROWS_PER_WARP * k, a_type)] if in_registers else []
    a_descriptor, b_descriptor = (op.source(text, "b64") for text in ("0" if a else a_text, b_text))
    keep = op.reader(keep_text, "pred")

    def read(cta: Cta, group: Threads, slots: list[int]) -> np.ndarray:
        values = cta.gather(slots, group)
        cta.tensor_cores.require_fenced(group, slots, values)
        return values

    def multiply(cta: Cta, warpgroup: int) -> np.ndarray:
        group, stamp = cta.threads(unit_bits(warpgroup, WARPGROUP)), cta.stamp() + cta.size + warpgroup
        cta.tensor_cores.issue(cta, warpgroup, stamp >> TIME_SHIFT, d, a)
        if a:
            left = left_matrix(read(cta, group, a), a_type, _ROWS_PER_WARP).reshape(m, k)
        else:
            left = _shared_operand(cta, group, a_descriptor, m, a_transposed, a_type, stamp)
        right = _shared_operand(cta, group, b_descriptor, n, b_transposed, b_type, stamp)
        total = (sign * left @ right.T).reshape(-1, _ROWS_PER_WARP, n)
        if (kept := group.pick(keep(cta))[::WARP]).any():
            old = accumulator_matrix(read(cta, group, d), d_type, _ROWS_PER_WARP)
            total += old if kept.all() else np.where(kept[:, None, None], old, 0)
        words = accumulator_words(total, d_type, saturating)
        cta.tensor_cores.record(warpgroup, words)
        return words

    def run(cta: Cta, threads: Threads) -> None:
        cta.scatter(d, threads, np.hstack([multiply(cta, warpgroup) for warpgroup in threads.warpgroups]))

    return run


@handles("wgmma.fence.sync.aligned", "wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned")
def order_mmas(op: Decoder) -> Run:
    op.meets = "warpgroup"
    action = op.name.split(".")[1]
    allowed = literal(op.operands[0]) if action == "wait_group" else 0

    def run(cta: Cta, threads: Threads) -> None:
        for warpgroup in threads.warpgroups:
            if action == "fence":
                cta.tensor_cores.fence(cta, warpgroup)
            elif action == "commit_group":
                cta.tensor_cores.commit(warpgroup)
            else:
                cta.tensor_cores.wait(cta, warpgroup, allowed)

    return run
