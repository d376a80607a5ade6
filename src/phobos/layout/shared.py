"""Shared-memory layouts: panels of swizzled rows, as TMA writes them and `wgmma` reads them.

One axis is contiguous, and the others are flattened into lines. The contiguous axis is cut into
panels, which lie one after another. Within a panel, the 16-byte chunks of a line are permuted:

              chunk 0  1  2  3  4  5  6  7        (a 128-byte swizzle)
    line 0          0  1  2  3  4  5  6  7
    line 1          1  0  3  2  5  4  7  6
    line 2          2  3  0  1  6  7  4  5

So eight lines of one chunk lie on different banks, as the eight chunks of one line do.

The hardware permutes by the address. So a gap of a few lines after each panel *skews* the next, whose first line is
then permuted as a later one would be. That is for lanes that read the same chunk of different panels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from phobos.frozen import frozen
from phobos.intmath import round_up
from phobos.layout.registers import COL, ROW, Layout, points

CHUNK_BYTES = 16


@frozen
class SharedLayout:
    shape: tuple[int, ...]  # with padding
    element_bytes: int
    axis: int  # the contiguous one
    panel: int  # elements of a line in one panel
    swizzle_bytes: int = 0  # a panel's width, or 0 for none
    line_shift: int = 0  # the permutation changes every 2^line_shift lines
    skew_lines: int = 0  # the gap after each panel

    @classmethod
    def swizzled(cls, shape: Sequence[int], element_bytes: int, axis: int, unit: int | None = None) -> SharedLayout:
        """With the hardware's widest swizzle whose panels divide `unit` elements, by default a whole line."""
        unit_bytes = (unit or shape[axis]) * element_bytes
        width = math.gcd(unit_bytes, 128)
        if width < 32:
            return cls.plain(shape, element_bytes, axis)
        return cls(tuple(shape), element_bytes, axis, width // element_bytes, width, (128 // width).bit_length() - 1)

    @classmethod
    def plain(cls, shape: Sequence[int], element_bytes: int, axis: int = COL) -> SharedLayout:
        return cls(tuple(shape), element_bytes, axis, shape[axis])

    def __str__(self) -> str:
        swizzle = f", {self.swizzle_bytes}-byte swizzle" if self.swizzle_bytes else ""
        return f"shared {'x'.join(map(str, self.shape))} along {self.axis}{swizzle}"

    @property
    def lines(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis]

    @property
    def pitch_bytes(self) -> int:
        return self.panel * self.element_bytes

    @property
    def panel_bytes(self) -> int:
        return (self.lines + self.skew_lines) * self.pitch_bytes

    @property
    def bytes(self) -> int:
        gaps = (self.shape[self.axis] - 1) // self.panel * self.skew_lines * self.pitch_bytes
        return math.prod(self.shape) * self.element_bytes + gaps

    @property
    def alignment_bytes(self) -> int:
        return max(128, 8 * self.swizzle_bytes)

    @property
    def line_period(self) -> int:
        """After how many lines the permutations repeat. It is 1 without a swizzle."""
        return (self.swizzle_bytes // CHUNK_BYTES) << self.line_shift or 1

    @property
    def panel_skew(self) -> int:
        """How many lines further on the permutations of each panel start."""
        return (self.lines + self.skew_lines) % self.line_period if self.skew_lines else 0

    @property
    def place_period(self) -> int:
        """After how many elements along a line the permutations repeat."""
        return self.panel * self.line_period // math.gcd(self.line_period, self.panel_skew)

    @property
    def run(self) -> int:
        """The most elements that one aligned access can take."""
        return math.gcd(self.pitch_bytes, CHUNK_BYTES) // self.element_bytes

    def transposed(self) -> SharedLayout:
        return replace(self, shape=self.shape[::-1], axis=ROW + COL - self.axis)

    def split(self, point: Sequence[Any]) -> tuple[Any, Any]:
        """An element's line, and its place in the line. Coordinates may be anything with integer arithmetic."""
        line = 0
        for axis in range(-len(self.shape), 0):
            if axis != self.axis:
                line = line * self.shape[axis] + point[axis]
        return line, point[self.axis]

    def offset_bytes(self, line: Any, place: Any) -> Any:
        panel, within = (0, place) if self.panel == self.shape[self.axis] else (place // self.panel, place % self.panel)
        within = within * self.element_bytes
        if self.swizzle_bytes:
            skewed = line + panel * self.panel_skew if self.panel_skew else line
            within = within ^ ((skewed >> self.line_shift) % (self.swizzle_bytes // CHUNK_BYTES) * CHUNK_BYTES)
        return panel * self.panel_bytes + line * self.pitch_bytes + within

    def wavefronts(self, layout: Layout) -> int:
        """How many passes over the banks one warp needs to touch all of its elements."""
        run = min(layout.run(self.axis), self.run)
        words = self.offset_bytes(*self.split(list(points(layout.lane, len(self.shape)).T))) // 4
        phases = np.split(words, max(1, run * self.element_bytes // 4))
        return layout.registers // run * sum(int(np.bincount(np.unique(phase) % 32).max()) for phase in phases)


def exchange_layout(shape: Sequence[int], element_bytes: int, source: Layout, target: Layout) -> SharedLayout:
    """The layout with the fewest bank conflicts for writing in `source` and then reading in `target`."""
    candidates = []
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] > 1 or axis == COL:
            padded = list(shape)
            padded[axis] = round_up(
                shape[axis], max(min(one.run(axis), 16 // element_bytes) for one in (source, target))
            )
            swizzled = SharedLayout.swizzled(padded, element_bytes, axis)
            candidates += [replace(swizzled, line_shift=swizzled.line_shift + extra) for extra in range(4)]
    return min(candidates, key=lambda shared: shared.wavefronts(source) + shared.wavefronts(target))
