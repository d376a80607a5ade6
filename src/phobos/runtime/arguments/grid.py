"""The grid as a caller gives it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from phobos.contract import GRID_AXES, with_axes
from phobos.diagnostics import LaunchError
from phobos.frozen import frozen
from phobos.target import GRID_LIMITS

Grid = tuple[int, ...]  # three sizes, or up to six if the last is not 1
GridSpec = Any  # None or () to infer it, a function of `meta`, or one to six integers


@frozen
class GridTable:
    """What a grid's function gives for each combination of tuned values. A graph can hold this, and no closure."""

    combinations: tuple[tuple[tuple[str, int], ...], ...]
    sizes: tuple[Any, ...] = ()  # six for each combination

    def __call__(self, meta: Mapping[str, Any]) -> tuple[Any, ...]:
        wanted = tuple((name, meta[name]) for name, _ in self.combinations[0])
        start = len(GRID_AXES) * self.combinations.index(wanted)
        return self.sizes[start : start + len(GRID_AXES)]


def padded(sizes: Any) -> tuple[Any, ...]:
    """A grid with six axes. It is not checked, since its sizes may be symbols."""
    listed = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
    if not 1 <= len(listed) <= len(GRID_AXES):
        raise LaunchError(f"the grid must be one to six integers, but is {sizes!r}")
    return with_axes(listed, len(GRID_AXES))


def given_grid(spec: GridSpec) -> GridSpec:
    """None if the grid is to be inferred."""
    return None if type(spec) is tuple and not spec else spec


def is_fixed(spec: GridSpec) -> bool:
    """Whether the grid is a plain value, which cannot change between two calls that give it."""
    return spec is None or type(spec) is tuple or type(spec) is int


def checked_grid(sizes: Any, what: str = "the grid") -> Grid:
    """One to six whole numbers that a launch can take."""
    listed = list(sizes) if isinstance(sizes, (tuple, list)) else [sizes]
    if len(listed) == 3:  # every new shape comes through here twice, so the usual grid leaves early
        x, y, z = listed
        most_x, most_y, most_z = GRID_LIMITS
        if type(x) is type(y) is type(z) is int and 0 <= x <= most_x and 0 <= y <= most_y and 0 <= z <= most_z:
            return x, y, z
    if not 1 <= len(listed) <= len(GRID_AXES) or bool in map(type, listed):
        raise LaunchError(f"{what} must be one to six integers, but is {sizes!r}")
    try:
        grid = tuple(map(operator.index, with_axes(listed, 3)))
    except TypeError:
        raise LaunchError(f"{what} must be one to six integers, but is {sizes!r}") from None
    while len(grid) > 3 and grid[-1] == 1:
        grid = grid[:-1]
    if min(grid) < 0:
        raise LaunchError(f"{what} has a negative size, {min(grid)}, on axis {GRID_AXES[grid.index(min(grid))]}")
    if (count := math.prod(grid)) > GRID_LIMITS[0] and axes_to_fold(grid):
        raise LaunchError(f"{what} has {count} CTAs, and the limit is {GRID_LIMITS[0]}")
    return grid


def axes_to_fold(grid: Grid) -> int:
    """How many axes go into one: all if the hardware cannot take the grid as it is, and else 0."""
    fits = len(grid) == 3 and all(map(operator.le, grid, GRID_LIMITS))
    return 0 if fits or 0 in grid else len(grid)
