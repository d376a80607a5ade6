"""Chooses whether one CTA does the work of several of the author's. See `transforms/coarsening.py`.

It pays only for a grid that still fills the GPU afterwards. As with a split, the choice depends on the grid and the GPU
alone. The factor divides the grid, so that no CTA has to ask whether its last parts exist.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from phobos.options import Split

LEAST_WARPS = 16  # that each SM must be left with


class Coarsening(TypedDict):
    """What the launcher knows of a kernel whose CTAs are small."""

    axes: list[int]  # of the grid, the best first
    most: int  # the largest factor, which is a power of two
    warps: int  # of a coarsened CTA
    only: NotRequired[Split]  # in a plan, which compiles no other form


def choose_coarsening(offer: Coarsening, grid: Sequence[int], sms: int, held: int = 0) -> Split | None:
    """For the form of the kernel that holds so many iterations of its loops."""
    if only := offer.get("only"):
        return only if only.held == held and grid[only.axis] % only.coarsened == 0 else None
    most = offer["most"]
    while most > 1 and math.prod(grid) * offer["warps"] < most * LEAST_WARPS * sms:
        most //= 2
    splits = [Split(1, axis, held=held, coarsened=math.gcd(most, grid[axis])) for axis in offer["axes"]]
    best = max(splits, key=lambda split: split.coarsened)
    return best if best.coarsened > 1 else None
