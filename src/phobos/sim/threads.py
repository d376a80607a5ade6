"""Sets of a CTA's threads.

The scheduler holds a set as an integer with a bit per thread, which is cheap to join and compare. Instructions get
the same set as `Threads`, with its NumPy forms worked out once.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

WARP = 32
WARPGROUP = 128


def to_bits(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Threads:
    def __init__(self, bits: int, size: int) -> None:
        self.bits = bits
        self.everyone = bits == (1 << size) - 1
        self.mask = np.unpackbits(np.frombuffer(bits.to_bytes(size // 8, "little"), np.uint8), bitorder="little") != 0
        self.ids = np.flatnonzero(self.mask)

    @cached_property
    def span(self) -> slice | np.ndarray:
        """`ids`, as a slice if they have no gaps."""
        low, high = int(self.ids[0]), int(self.ids[-1]) + 1
        return slice(low, high) if high - low == len(self.ids) else self.ids

    @cached_property
    def warps(self) -> list[int]:
        """The warps that have a thread here."""
        return self._units(WARP)

    @cached_property
    def warpgroups(self) -> list[int]:
        return self._units(WARPGROUP)

    @cached_property
    def in_whole_warps(self) -> int:
        return self._whole(WARP, self.warps)

    @cached_property
    def in_whole_warpgroups(self) -> int:
        return self._whole(WARPGROUP, self.warpgroups)

    def pick(self, values: np.ndarray) -> np.ndarray:
        """These threads' part of a register."""
        return values if self.everyone else values[self.span]

    def _units(self, size: int) -> list[int]:
        return sorted(set((self.ids // size).tolist()))

    def _whole(self, size: int, units: list[int]) -> int:
        return sum(bits for unit in units if (bits := unit_bits(unit, size)) & self.bits == bits)


@lru_cache(maxsize=2048)
def threads_of(bits: int, size: int) -> Threads:
    return Threads(bits, size)


def unit_bits(unit: int, size: int) -> int:
    """The threads of one warp or warpgroup."""
    return ((1 << size) - 1) << (unit * size)


def describe(ids: Iterable[int]) -> str:
    """`thread 3`, or `threads 0-31, 64`."""
    runs: list[list[int]] = []
    for thread in sorted({int(thread) for thread in ids}):
        if runs and runs[-1][1] == thread - 1:
            runs[-1][1] = thread
        else:
            runs.append([thread, thread])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:6]]
    if len(runs) > 6:
        words.append("...")
    return ("thread " if len(runs) == 1 and runs[0][0] == runs[0][1] else "threads ") + ", ".join(words)
