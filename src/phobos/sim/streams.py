"""Launches that overlap: a *programmatic* launch may start while those before it on its stream are still running.

The simulator still runs them one after another. But it notes which bytes each has really written, and holds the next to
what would be safe if they had not ended yet. Until a thread has passed its own `griddepcontrol.wait`, it must not read
such a byte, and must not write any tensor. An ordinary launch starts only when all before it have ended.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.diagnostics import KernelError
from phobos.sim.faults import Fault

if TYPE_CHECKING:
    from phobos.sim.cta import Cta
    from phobos.sim.shadow import Batch
    from phobos.sim.storage import Storage
    from phobos.sim.threads import Threads


class _Written(NamedTuple):
    entry: str
    data: np.ndarray  # launches know the same bytes by their address on the host
    mask: np.ndarray


class Stream:
    """Give the same one to launches that follow each other."""

    def __init__(self) -> None:
        self.unfinished: list[_Written] = []


class Overlap:
    """Checks one launch against those before it."""

    def __init__(self, stream: Stream, entry: str, is_programmatic: bool, storages: Iterable[Storage]) -> None:
        self.stream, self.entry, self.is_programmatic = stream, entry, is_programmatic
        self.earlier = stream.unfinished if is_programmatic else []
        self.waited: dict[tuple[int, int, int], np.ndarray] = {}  # by CTA, a mask of its threads
        self.writers = {storage: self._writers_of(storage.data) for storage in storages}
        self.written: dict[Storage, np.ndarray] = {}

    def _writers_of(self, data: np.ndarray) -> np.ndarray | None:
        """For each byte, the number from 1 of the last of `earlier` that wrote it, or 0."""
        found = None
        for number, (_, other, mask) in enumerate(self.earlier, 1):
            shift = other.ctypes.data - data.ctypes.data
            low, high = max(0, shift), min(len(data), shift + len(other))
            if low < high:
                found = np.zeros(len(data), np.int32) if found is None else found
                found[low:high][mask[low - shift : high - shift]] = number
        return found

    def wait(self, cta: Cta, threads: Threads) -> None:
        self.waited[cta.index] = threads.mask | self.waited.get(cta.index, False)

    def _is_early(self, cta: Cta, batch: Batch) -> np.ndarray:
        waited = self.waited.get(cta.index)
        return np.ones(len(batch.who), bool) if waited is None else ~waited[batch.who]

    def read(self, cta: Cta, batch: Batch, is_constant: bool = False) -> None:
        """A read that takes the memory to be constant is early wherever it stands: ptxas may move it up."""
        if (writers := self.writers.get(batch.storage)) is None:
            return
        numbers = writers[_bytes_of(batch)].max(axis=1)
        if (bad := (numbers > 0) & (self._is_early(cta, batch) | is_constant)).any():
            place = batch.storage.describe(int(batch.rows[bad][0]), batch.width)
            entry = self.earlier[numbers[bad][0] - 1].entry
            how = "takes it to be constant" if is_constant else "comes before `griddepcontrol.wait`"
            raise Fault(
                f"too early: an earlier launch of `{entry}` writes {place}, and this read {how}", batch.who[bad]
            )

    def write(self, cta: Cta, batch: Batch) -> None:
        storage = batch.storage
        if storage not in self.writers:
            return
        if self.is_programmatic and (bad := self._is_early(cta, batch)).any():
            place = storage.describe(int(batch.rows[bad][0]), batch.width)
            raise Fault(f"too early: this write to {place} comes before `griddepcontrol.wait`", batch.who[bad])
        if storage not in self.written:
            self.written[storage] = np.zeros(storage.size_bytes, bool)
        self.written[storage][_bytes_of(batch)] = True

    def finish(self) -> None:
        if self.is_programmatic and not self.waited:
            raise KernelError(
                f"`{self.entry}` ends without a `griddepcontrol.wait`, so the next launch's wait would not cover "
                "the launches before it"
            )
        own = [_Written(self.entry, storage.data, mask) for storage, mask in self.written.items()]
        self.stream.unfinished = [*self.earlier, *own]


def _bytes_of(batch: Batch) -> np.ndarray:
    """[accesses, bytes]: their offsets in the allocation."""
    starts = batch.rows * batch.width + -batch.storage.address % batch.width
    return starts[:, None] + np.arange(batch.width)
