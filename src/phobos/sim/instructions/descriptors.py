"""How `wgmma` and `tcgen05.mma` find an operand in shared memory.

A descriptor holds a start, a leading offset and a stride offset, all in units of 16 bytes, and a swizzle of W bytes.
Memory is cut into atoms of 8 lines of W bytes (16 with no swizzle), and a line runs along the major axis. From one
atom to the next is:

                         along m or n    along k
    k-major              stride          leading (with a swizzle, one line holds all of k)
    mn-major, swizzled   leading         stride
    mn-major, plain      stride          leading
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.sim.clocks import AGENT_MASK, ASYNC
from phobos.sim.faults import Fault
from phobos.sim.instructions.mma import widen
from phobos.sim.instructions.tma import CHUNK, swizzle
from phobos.sim.numbers import TYPES

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

K_BYTES = 32  # of every shape


class Operand(NamedTuple):
    descriptor: int
    extent: int  # along m or n
    mn_major: bool
    type_name: str


@lru_cache(maxsize=1024)
def _chunk_addresses(operand: Operand) -> np.ndarray:
    """The operand's 16-byte chunks, line by line."""
    descriptor, extent, mn_major, name = operand
    start, leading, stride = (((descriptor >> shift) & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle_bytes, size = (0, 128, 64, 32)[descriptor >> 62], TYPES[name].itemsize
    if (descriptor >> 49) & 7:
        raise Fault("the simulator does not know descriptors with a base offset")
    width = swizzle_bytes or CHUNK
    lines = np.arange(K_BYTES // size if mn_major else extent)[:, None]
    along = np.arange(0, size * extent if mn_major else K_BYTES, CHUNK)
    next_lines, next_along = (leading, stride) if mn_major and not swizzle_bytes else (stride, leading)
    offsets = lines // 8 * next_lines + lines % 8 * width + along // width * next_along + along % width
    return swizzle(start + offsets, swizzle_bytes).ravel()


def read_operand(cta: Cta, operand: Operand, who: np.ndarray, stamp: int) -> np.ndarray:
    """[extent, k], as the agent of `stamp` reads it. Each of the threads `who` must be ordered after the writes."""
    batch = cta.shared.batch(who[:, None], cta.shared_window + _chunk_addresses(operand), CHUNK)
    assert cta.shared.shadow
    cta.shared.shadow.read_async(cta, batch, stamp | ASYNC, f"reads of agent {stamp & AGENT_MASK}")
    values = widen(cta.shared.rows(CHUNK).take(batch.rows), operand.type_name)
    return values.reshape(-1, operand.extent).T if operand.mn_major else values.reshape(operand.extent, -1)
