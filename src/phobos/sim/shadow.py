"""Shadow memory: who last touched each cell, and whether the next access is ordered after that.

A *plane* holds one kind of stamp for every cell: the last write, the last reads, the last atomics. Cells start
16 bytes wide and split when a narrower access comes, so tiles moved in vectors stay cheap to check.

Accesses come in batches of one width. `rows` are their offsets divided by that width, and `who` their threads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.sim.clocks import AGENT_MASK, ASYNC, PENDING, TIME_MASK, TIME_SHIFT, Clocks
from phobos.sim.faults import Fault
from phobos.sim.threads import WARP

if TYPE_CHECKING:
    from phobos.sim.cta import Cta
    from phobos.sim.storage import Storage

WRITES, READS, ATOMICS = "writes", "reads", "atomics"
PAGE_BYTES = 4096
MAX_UNRECORDED = 1024


class Batch(NamedTuple):
    storage: Storage
    who: np.ndarray
    rows: np.ndarray
    width: int

    def part(self, selection: np.ndarray) -> Batch:
        return Batch(self.storage, self.who[selection], self.rows[selection], self.width)


class Shadow:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes + -size_bytes % 16
        self.cell_bytes = 16
        self.planes: dict[str, np.ndarray] = {}  # each is [slots, cells]
        self.newest: dict[str, int] = {}  # no stamp of the plane is larger

    def read(self, cta: Cta, batch: Batch, stamp: int) -> None:
        """`stamp` is that of thread 0, here and below."""
        cells = self._cells(batch)
        self._check(cta, batch, cells, "read", (WRITES, ATOMICS))
        self._record_readers(batch, cells, stamp)

    def read_async(self, cta: Cta, batch: Batch, stamp: int, plane: str) -> None:
        """One agent reads through the async proxy on behalf of all of `batch.who`, and keeps a plane to itself."""
        cells = self._cells(batch)
        self._check(cta, batch, cells, "read", (WRITES, ATOMICS))
        self._check_fenced(cta, batch, cells, "read", (WRITES, ATOMICS))
        self._mark(plane, batch, cells, stamp, stamp)

    def write(self, cta: Cta, batch: Batch, stamps: np.ndarray | int, changes: Callable[[int], np.ndarray]) -> None:
        """`changes` tells which cells of a given size get a new value: storing the same value is no race."""
        self._catch_up()
        cells = self._cells(batch)
        self._check(cta, batch, cells, "write", tuple(self.planes), changes)
        if batch.storage.owner and isinstance(stamps, int) and stamps & ASYNC:
            # Even a read needs the fence: on an H200, a bulk copy can overtake an `ld.shared` from before the release.
            self._check_fenced(cta, batch, cells, "write", (WRITES, READS, ATOMICS))
        self._mark(WRITES, batch, cells, stamps, stamps if isinstance(stamps, int) else int(stamps[0]) | AGENT_MASK)

    def atomic(self, cta: Cta, batch: Batch, stamp: int | None) -> None:
        """Atomics never race with each other. A load has no stamp, since it is meant to meet writes."""
        self._catch_up()
        cells = self._cells(batch)
        if stamp is None:
            self._check(cta, batch, cells, "atomic read", (WRITES,))
        else:
            self._check(cta, batch, cells, "atomic", tuple(name for name in self.planes if name != ATOMICS))
            self._record_two(ATOMICS, batch, cells, stamp)

    def complete(self, name: str, batch: Batch, issued: int, stamps: np.ndarray) -> None:
        """Replaces the stamps that a copy left when it was issued, where no later access has."""
        cells = self._cells(batch)
        for plane in self._plane(name, batch.width):
            old = plane.take(cells, axis=0)
            plane[cells] = np.where(old >> TIME_SHIFT == issued >> TIME_SHIFT, stamps[:, None], old)

    def _check(
        self,
        cta: Cta,
        batch: Batch,
        cells: np.ndarray,
        action: str,
        names: tuple[str, ...],
        changes: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        settled = cta.clocks.settled if batch.storage is cta.shared else 1
        for name in names:
            if self.newest.get(name, 0) < settled:
                continue
            stamps = self._plane(name, batch.width).take(cells, axis=1)  # [slots, accesses, cells]
            if stamps.item(stamps.argmax()) < settled:
                continue
            if len(stamps) > 2:
                stamps = stamps[stamps.max(axis=(1, 2)) >= settled]
            if stamps.shape[2] > 1 and not np.count_nonzero(stamps != stamps[:, :, :1]):
                stamps = stamps[:, :, :1]
            bad = cta.clocks.unordered(stamps[:, None], batch.who[..., None])
            if changes and name == WRITES and np.count_nonzero(bad):
                bad = bad & changes(self.cell_bytes)
            if np.count_nonzero(bad):
                raise _report(cta, batch, stamps[:, None], bad, action, name)

    def _check_fenced(self, cta: Cta, batch: Batch, cells: np.ndarray, action: str, names: tuple[str, ...]) -> None:
        for name in filter(self.planes.__contains__, names):
            stamps = self._plane(name, batch.width).take(cells, axis=1)[:, None]
            if not (stamps & ASYNC).all() and (bad := cta.clocks.unfenced(stamps, batch.who[..., None])).any():
                raise _report(cta, batch, stamps, bad, action, name, unfenced=True)

    def _cells(self, batch: Batch) -> np.ndarray:
        """Splits the cells if need be, and says which rows of `_plane` the batch touches."""
        if batch.width < self.cell_bytes:
            factor, self.cell_bytes = self.cell_bytes // batch.width, batch.width
            self.planes = {name: plane.repeat(factor, axis=1) for name, plane in self.planes.items()}
        return batch.rows

    def _plane(self, name: str, width: int, slots: int = 1) -> np.ndarray:
        if name not in self.planes:
            self.planes[name] = np.zeros((slots, self.size_bytes // self.cell_bytes), np.int64)
        plane = self.planes[name]
        return plane.reshape(len(plane), -1, width // self.cell_bytes)

    def _mark(self, name: str, batch: Batch, cells: np.ndarray, stamps: np.ndarray | int, newest: int) -> None:
        self._plane(name, batch.width)[0, cells] = stamps if isinstance(stamps, int) else stamps[:, None]
        self._touch(name, newest)

    def _touch(self, name: str, stamp: int) -> None:
        self.newest[name] = max(self.newest.get(name, 0), stamp | AGENT_MASK)

    def _record_two(self, name: str, batch: Batch, cells: np.ndarray, stamp: int) -> None:
        """Keeps the last access, and the last by another thread: whoever writes next is checked against a stranger."""
        last, other = self._plane(name, batch.width, slots=2)
        stamps = (stamp + batch.who)[:, None]
        old = last.take(cells, axis=0)
        last[cells] = stamps
        new = last.take(cells, axis=0)
        if np.count_nonzero(old):
            other[cells] = np.where((old ^ new) & AGENT_MASK, old, other.take(cells, axis=0))
        if (beaten := (new[:, 0] != stamps[:, 0]).nonzero()[0][::-1]).size:
            other[cells[beaten]] = stamps[beaten]
        self._touch(name, stamp)

    def _record_readers(self, batch: Batch, cells: np.ndarray, stamp: int) -> None:
        self._record_two(READS, batch, cells, stamp)

    def _catch_up(self) -> None:
        """Records the reads that have been put off."""


class SharedShadow(Shadow):
    """Shared memory is small, and released warp by warp, so it keeps each warp's last read.

    Reads are recorded only when a write comes. By then a barrier has settled most, and they can be forgotten, if only
    the threads whose `clocks` are given can write here.
    """

    def __init__(self, size_bytes: int, warps: int, clocks: Clocks | None) -> None:
        super().__init__(size_bytes)
        self.warps = warps
        self.clocks = clocks
        self.unrecorded: list[tuple[Batch, int]] = []

    def _record_readers(self, batch: Batch, cells: np.ndarray, stamp: int) -> None:
        self.unrecorded.append((batch, stamp))
        if len(self.unrecorded) > MAX_UNRECORDED:
            self._catch_up()

    def _catch_up(self) -> None:
        settled = self.clocks.settled if self.clocks else 1
        for (_, who, rows, width), stamp in self.unrecorded:
            if stamp >= settled:
                self._plane(READS, width, self.warps)[who // WARP, rows] = (stamp + who)[:, None]
                self._touch(READS, stamp)
        self.unrecorded.clear()


class PagedShadow(Shadow):
    """For an allocation so large that only the pages in use can be shadowed."""

    def __init__(self, size_bytes: int) -> None:
        super().__init__(PAGE_BYTES)
        self.frames = np.full(size_bytes // PAGE_BYTES + 1, -1)
        self.frames_used = 0

    def _cells(self, batch: Batch) -> np.ndarray:
        rows_per_page = PAGE_BYTES // batch.width
        pages, within = np.divmod(super()._cells(batch), rows_per_page)
        if (new := np.unique(pages[self.frames[pages] < 0])).size:
            self.frames[new] = self.frames_used + np.arange(len(new))
            self.frames_used += len(new)
            while self.frames_used * PAGE_BYTES > self.size_bytes:
                self.size_bytes *= 2
                self.planes = {name: np.hstack([plane, np.zeros_like(plane)]) for name, plane in self.planes.items()}
        return self.frames[pages] * rows_per_page + within


def _report(
    cta: Cta, batch: Batch, stamps: np.ndarray, bad: np.ndarray, action: str, plane: str, unfenced: bool = False
) -> Fault:
    places = np.argwhere(bad)
    first = tuple(places[places[:, -2].argmin()])
    stamp = int(np.broadcast_to(stamps, bad.shape)[first])
    who = np.broadcast_to(batch.who[..., None], bad.shape)
    where = batch.storage.describe(int(batch.rows[first[-2]]), batch.width)
    earlier = {WRITES: "write", ATOMICS: "atomic"}.get(plane, "read")
    pc, agent = cta.grid.history[(stamp >> TIME_SHIFT) & TIME_MASK], cta.grid.describe_agent(stamp & AGENT_MASK)
    if unfenced:
        message = (
            f"missing proxy fence: no fence.proxy.async orders this {action} of {where} after an earlier {earlier}"
        )
    elif stamp & (PENDING | ASYNC):
        message = f"race: this {action} of {where} does not wait for an asynchronous {earlier}"
    else:
        message = f"race: nothing orders this {action} of {where} after an earlier {earlier}"
    return Fault(message, [who[first]], [cta.program.remark(pc, "note", f"the {earlier}, by {agent}")])
