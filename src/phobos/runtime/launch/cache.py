"""The *launch cache*: the bound launches of one kernel or plan, by the layouts of the calls that it has met."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.runtime.arguments.grid import given_grid
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.guards import MISS, GuardedLaunch
from phobos.runtime.launch.precedent import Precedent, kinds_of

MOST_LAYOUTS = 4096
MOST_ALIKE = 16  # layouts with the same shapes


class LaunchCache:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.latest: GuardedLaunch = lambda args, settings, grid, stream: MISS
        self._by_shapes: dict[tuple[Any, ...], list[GuardedLaunch]] = {}
        self.precedents: dict[tuple[Any, ...], Precedent] = {}  # by `kinds_of` the arguments
        # For arrays that no guard recognizes, such as JAX's. They are read in full, and found by `Call.layout`.
        self.unguarded: dict[tuple[Any, ...], BoundLaunch] = {}

    def search(self, args: Sequence[Any], settings: Any, grid: Any, stream: Any) -> Any:
        """For a call that `latest` has missed. It launches and gives the results, or gives `MISS`."""
        try:
            shapes = _shapes(args)
            alike = self._by_shapes.get(shapes, ())
        except (RuntimeError, TypeError):  # a shape that is ragged or symbolic
            return MISS
        for launch in alike:
            results = launch(args, settings, grid, stream)
            if results is not MISS:
                self.latest = launch
                return results
        precedent = self.precedents.get(kinds_of(args)) if self.precedents else None
        if not (precedent and (new := precedent.follow(args, settings, given_grid(grid)))):
            return MISS
        results = new(args, settings, grid, stream)
        if results is not MISS:
            self._add(shapes, new)
        return results

    def add(self, args: Sequence[Any], launch: GuardedLaunch) -> None:
        self._add(_shapes(args), launch)

    def _add(self, shapes: tuple[Any, ...], launch: GuardedLaunch) -> None:
        if len(self._by_shapes) >= MOST_LAYOUTS:
            self._by_shapes.clear()
        self._by_shapes[shapes] = [launch, *self._by_shapes.get(shapes, ())][:MOST_ALIKE]
        self.latest = launch

    def add_unguarded(self, key: tuple[Any, ...], bound: BoundLaunch) -> None:
        if len(self.unguarded) >= MOST_LAYOUTS:
            self.unguarded.clear()
        self.unguarded[key] = bound


def _shapes(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([getattr(value, "shape", ()) for value in args])
