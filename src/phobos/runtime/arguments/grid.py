"""The grid as a caller gives it."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.target import GRID_LIMITS

Grid = tuple[int, int, int]
GridSpec = Any  # None or () to infer it, a function of `meta`, or one to three integers


@dataclass(frozen=True)
class GridTable:
    """What a grid's function gives for each combination of tuned values. A graph can hold this, and no closure."""

    combinations: tuple[tuple[tuple[str, int], ...], ...]
    sizes: tuple[Any, ...] = ()  # three for each combination

    def __call__(self, meta: Mapping[str, Any]) -> tuple[Any, ...]:
        wanted = tuple((name, meta[name]) for name, _ in self.combinations[0])
        start = 3 * self.combinations.index(wanted)
        return self.sizes[start : start + 3]


def padded(sizes: Any) -> tuple[Any, ...]:
    """A grid with three axes. It is not checked, since its sizes may be symbols."""
    listed = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
    if not 1 <= len(listed) <= 3:
        raise LaunchError(f"the grid must be one to three integers, but is {sizes!r}")
    return listed + (1,) * (3 - len(listed))


def given_grid(spec: GridSpec) -> GridSpec:
    """None if the grid is to be inferred."""
    return None if type(spec) is tuple and not spec else spec


def is_fixed(spec: GridSpec) -> bool:
    """Whether the grid is a plain value, which cannot change between two calls that give it."""
    return spec is None or type(spec) is tuple or type(spec) is int


def checked_grid(sizes: Any, what: str = "the grid") -> Grid:
    """One to three whole numbers within the hardware's limits, as three."""
    listed = list(sizes) if isinstance(sizes, (tuple, list)) else [sizes]
    if not 1 <= len(listed) <= 3 or bool in map(type, listed):
        raise LaunchError(f"{what} must be one to three integers, but is {sizes!r}")
    try:
        x, y, z = map(operator.index, [*listed, 1, 1][:3])
    except TypeError:
        raise LaunchError(f"{what} must be one to three integers, but is {sizes!r}") from None
    if 0 <= x <= GRID_LIMITS[0] and 0 <= y <= GRID_LIMITS[1] and 0 <= z <= GRID_LIMITS[2]:
        return x, y, z
    for axis, size, limit in zip("xyz", (x, y, z), GRID_LIMITS, strict=True):
        if size < 0:
            raise LaunchError(f"{what} has a negative size, {size}, on axis {axis}")
        if size > limit and x and y and z:
            cure = "" if axis == "x" else "\nhelp: put the longest axis on `ctx.block.x`"
            raise LaunchError(f"{what} has {size} CTAs on axis {axis}, and the limit is {limit}{cure}")
    return x, y, z
