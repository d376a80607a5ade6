"""Decides whether a launch writes all of an output, from the stores that `phobos.analysis.outputs` has found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid

Box = list[range]  # the positions on each axis


def writes_everything(stores: Sequence[dict[str, Any]], call: Call, name: str, grid: Grid) -> bool:
    """True only if it is certain."""
    unwritten = [list(map(range, call.tensors[name].shape))]
    for store in stores:
        written = _box(store, call, call.tensors[name].shape, grid)
        if written is None:
            continue
        unwritten = [rest for box in unwritten if not _holds(written, box) for rest in _subtract(box, written)]
        if not unwritten:
            return True
    return False


def _holds(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def _box(store: dict[str, Any], call: Call, shape: Sequence[int], grid: Grid) -> Box | None:
    """What the store surely writes, over all its CTAs and iterations. None if that is nothing."""
    counts = [call.evaluate(formula, grid) for formula in store["counts"]]
    if 0 in grid or min(counts, default=1) <= 0:
        return None
    box = []
    for axis, shift in zip(store["axes"], store["shifts"], strict=True):
        first, length = axis["first"] + call.evaluate(shift), axis["length"]
        for stride, counter in axis["steps"]:
            if stride <= length:  # or it leaves gaps, and only its first position counts
                length += stride * (counts[counter] - 1)
        box.append(range(first, first + length))
    if store["edges"]:
        lows, highs = ([*map(call.evaluate, side)] for side in store["edges"])
        if not all(0 <= edge <= size for side in (lows, highs) for edge, size in zip(side, shape, strict=True)):
            return None  # it may have wrapped
        box = [range(max(own.start, low), min(own.stop, high)) for own, low, high in zip(box, lows, highs, strict=True)]
    if not all(box):
        return None
    return box


def _subtract(box: Box, hole: Box) -> list[Box]:
    """The parts of the box that lie outside the hole. Each axis cuts off a slab before it and one after it."""
    parts, rest = [], list(box)
    for axis, (span, gap) in enumerate(zip(box, hole, strict=True)):
        before = range(span.start, min(span.stop, gap.start))
        after = range(max(span.start, gap.stop), span.stop)
        parts += [[*rest[:axis], slab, *rest[axis + 1 :]] for slab in (before, after) if slab]
        rest[axis] = range(max(span.start, gap.start), min(span.stop, gap.stop))
    return [part for part in parts if all(part)]
