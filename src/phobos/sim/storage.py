"""The bytes behind each state space, and how an address finds them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.clocks import FOREIGN
from phobos.sim.faults import Fault
from phobos.sim.memory import REGION_BITS, WINDOWS
from phobos.sim.shadow import Batch, Shadow

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

POISON = 0xFF  # a NaN in every float type
# As on Hopper: the first kilobyte of shared memory is reserved, and an address holds its CTA's rank in the cluster.
SHARED_START = 1024
RANK_SHIFT = 24

EVERY = slice(None)
_SPACES = {region: "shared::cluster" if space == "shared" else space for space, region in WINDOWS.items()}


class Storage:
    """One allocation. Memory that is read-only or private has no shadow."""

    def __init__(
        self,
        name: str,
        address: int,
        data: np.ndarray,
        writable: bool,
        shadow: Shadow | None = None,
        owner: Cta | None = None,
    ) -> None:
        self.name = name
        self.address = address
        self.data = data
        self.size_bytes = len(data)
        self.writable = writable
        self.shadow = shadow
        self.owner = owner  # of shared memory
        self._views: dict[int, np.ndarray] = {}

    def batch(self, who: np.ndarray, addresses: np.ndarray, width: int) -> Batch:
        offsets = addresses - self.address
        # Here and in the shadow: `argmax` and `count_nonzero` take a fraction of the time of `max` and `any`.
        if offsets.item(offsets.argmin()) < 0 or offsets.item(offsets.argmax()) > self.size_bytes - width:
            bad = (offsets < 0) | (offsets > self.size_bytes - width)
            problem = f"out of bounds: {width} bytes at offset {offsets[bad][0]} of {self.name}"
            raise Fault(f"{problem}, which has {self.size_bytes} bytes", _blame(who, bad))
        if np.count_nonzero(addresses & (width - 1)):
            bad = addresses % width != 0
            raise Fault(f"misaligned: {width} bytes at offset {offsets[bad][0]} of {self.name}", _blame(who, bad))
        return Batch(self, who, offsets >> (width.bit_length() - 1), width)

    def rows(self, width: int) -> np.ndarray:
        """The aligned runs of `width` bytes, as opaque items."""
        if width not in self._views:
            data = self.data[-self.address % width :]
            self._views[width] = data[: len(data) // width * width].view(f"V{width}")
        return self._views[width]

    def describe(self, row: int, width: int) -> str:
        return f"byte {row * width + -self.address % width} of {self.name}"

    def stamp(self, cta: Cta, flags: int = 0) -> int:
        """Thread 0's stamp for an access now."""
        if self.owner is None or self.owner is cta:
            return cta.stamp() | flags
        return cta.stamp() | flags | FOREIGN

    def load(self, cta: Cta, batch: Batch) -> np.ndarray:
        if cta.grid.overlap:
            cta.grid.overlap.read(cta, batch)
        if self.shadow:
            self.shadow.read(cta, batch, self.stamp(cta))
        return self.rows(batch.width).take(batch.rows)

    def store(self, cta: Cta, batch: Batch, values: np.ndarray, stamps: np.ndarray | int | None = None) -> None:
        self.begin_write(cta, batch)
        rows = self.rows(batch.width)
        if self.shadow:

            def changes(cell_bytes: int) -> np.ndarray:
                old, new = (items.view(f"V{cell_bytes}") for items in (rows.take(batch.rows), values))
                return (old != new).reshape(len(values), -1)

            self.shadow.write(cta, batch, self.stamp(cta) + batch.who if stamps is None else stamps, changes)
        rows[batch.rows] = values
        if (kept := rows.take(batch.rows)).tobytes() != values.tobytes():
            row = batch.rows[kept != values][0]
            message = f"race: one instruction stores different values to {self.describe(int(row), batch.width)}"
            raise Fault(message, _blame(batch.who, batch.rows == row))

    def begin_write(self, cta: Cta, batch: Batch) -> None:
        if not self.writable:
            raise Fault(f"a write to {self.describe(int(batch.rows[0]), batch.width)}, which is read-only")
        if cta.grid.overlap:
            cta.grid.overlap.write(cta, batch)


class LocalStorage(Storage):
    """Each thread's own bytes, end to end."""

    def __init__(self, size_bytes: int, threads: int) -> None:
        super().__init__("local memory", 0, np.full(size_bytes * threads, POISON, np.uint8), writable=True)
        self.size_bytes = size_bytes

    def batch(self, who: np.ndarray, addresses: np.ndarray, width: int) -> Batch:
        return Batch(self, who, super().batch(who, addresses, width).rows + who * (self.size_bytes // width), width)


def _blame(who: np.ndarray, bad: np.ndarray) -> np.ndarray:
    return who[bad] if who.shape == bad.shape else who.ravel()


def _by_key(keys: np.ndarray) -> list[tuple[int, slice | np.ndarray]]:
    if keys.argmin() == keys.argmax():
        return [(int(keys[0]), EVERY)]
    return [(key, np.flatnonzero(keys == key)) for key in np.unique(keys).tolist()]


def locate(
    cta: Cta, space: str | None, who: np.ndarray, addresses: np.ndarray, width: int
) -> Iterator[tuple[slice | np.ndarray, Batch]]:
    """Checks a batch of accesses, and sorts it by allocation. Each part comes with its positions in the whole."""
    if space == "shared":
        yield EVERY, cta.shared.batch(who, addresses, width)
    elif space == "shared::cluster":
        for rank, part in _by_key(addresses >> RANK_SHIFT):
            yield part, cta.visit(rank, who[part]).shared.batch(who[part], addresses[part], width)
    elif space in ("local", "param", "const"):
        storage = cta.local if space == "local" else cta.grid.param if space == "param" else cta.grid.const
        yield EVERY, storage.batch(who, addresses, width)
    else:
        for region, part in _by_key(addresses >> REGION_BITS):
            if space is None and region in _SPACES:
                within = addresses[part] - (region << REGION_BITS)
                for inner, batch in locate(cta, _SPACES[region], who[part], within, width):
                    yield np.arange(len(who))[part][inner], batch
            else:
                yield part, allocation_at(cta, int(addresses[part][0])).batch(who[part], addresses[part], width)


def allocation_at(cta: Cta, address: int) -> Storage:
    if storage := cta.grid.allocations.get(address >> REGION_BITS):
        return storage
    raise Fault(f"out of bounds: the address {address % 2**64:#x} is in no allocation")


def load(cta: Cta, space: str | None, who: np.ndarray, addresses: np.ndarray, width: int) -> np.ndarray:
    if space == "shared":
        return cta.shared.load(cta, cta.shared.batch(who, addresses, width))
    values = np.empty(len(who), f"V{width}")
    for part, batch in locate(cta, space, who, addresses, width):
        if part is EVERY:
            return batch.storage.load(cta, batch)
        values[part] = batch.storage.load(cta, batch)
    return values


def store(cta: Cta, space: str | None, who: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
    for part, batch in locate(cta, space, who, addresses, values.itemsize):
        batch.storage.store(cta, batch, values[part])
