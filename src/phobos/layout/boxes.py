"""Cuts a shared tile into the boxes that TMA copies."""

from __future__ import annotations

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout

MOST_ELEMENTS = 256  # on each side of a box


@frozen
class Boxes:
    """Boxes of `lines` lines of one panel each. They may reach into the tile's padding."""

    layout: SharedLayout
    lines: int
    corners: tuple[tuple[int, int], ...]  # each box's first line, and its first place in the line

    @property
    def bytes(self) -> int:
        return len(self.corners) * self.lines * self.layout.pitch_bytes

    def halved(self) -> Boxes | None:
        """The same bytes in an even number of boxes, for two CTAs to share out."""
        if len(self.corners) % 2 == 0:
            return self
        if self.lines % 16:
            return None
        half = self.lines // 2
        return Boxes(
            self.layout, half, tuple((line + extra, place) for line, place in self.corners for extra in (0, half))
        )


def boxes_of(shape: tuple[int, ...], layout: SharedLayout, height: int | None = None) -> Boxes | None:
    """As few as can be, unless they are to have `height` lines each."""
    lines = shape[ROW + COL - layout.axis]
    count = cdiv(lines, height or MOST_ELEMENTS)
    height = height or (lines if count == 1 else round_up(cdiv(lines, count), 8))
    places = range(0, shape[layout.axis], layout.panel)
    needed_bytes = 128 if layout.skew_lines else layout.alignment_bytes
    is_aligned = layout.pitch_bytes % 16 == 0 and (len(places) == 1 or layout.panel_bytes % needed_bytes == 0)
    if layout.panel > MOST_ELEMENTS or count * height > layout.lines or not is_aligned:
        return None
    return Boxes(layout, height, tuple((line, place) for place in places for line in range(0, lines, height)))
