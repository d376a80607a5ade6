"""Copies tensors between the host and a GPU, with their strides, overlaps and alignment."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from phobos.runtime import driver
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.tensor import Region, Tensor, array_at, regions

ALIGNMENT = 256  # of the GPU's allocations


def room_for(gpu: driver.Gpu, region: Region, call: Call) -> tuple[driver.Buffer, int, dict[str, int]]:
    """A buffer for a copy of the region, where in it the copy starts, and the address there of each tensor.

    The buffer ends where the region does, so that compute-sanitizer sees an access just past it.
    """
    lead_bytes = region.low % ALIGNMENT
    buffer = driver.Buffer(gpu, lead_bytes + region.size_bytes)
    base = buffer.address + lead_bytes
    return buffer, base, {name: base + call.tensors[name].address - region.low for name in region.names}


def download(gpu: driver.Gpu, tensor: Tensor) -> np.ndarray:
    """A copy on the host of a tensor on the GPU. Work on other streams than the default one must have ended."""
    low, high = tensor.bounds
    raw = np.empty(high - low, np.uint8)
    gpu.download(raw, low)
    return replace(tensor, address=raw.ctypes.data + tensor.address - low, ordinal=None, owner=raw).view()


class Staged:
    """Copies on the GPU of a call's host tensors."""

    def __init__(self, gpu: driver.Gpu, host: Call) -> None:
        self.gpu, self.host = gpu, host
        self._copies: list[tuple[Region, driver.Buffer, int]] = []
        addresses: dict[str, int] = {}
        for region in regions(host.tensors):
            buffer, base, placed = room_for(gpu, region, host)
            self._copies.append((region, buffer, base))
            addresses |= placed
        self.call = host.moved(addresses, gpu.ordinal)
        self.copy_in()

    def copy_in(self) -> None:
        for region, _, base in self._copies:
            self.gpu.upload(base, array_at(region.low, [region.size_bytes]))

    def copy_back(self, names: Collection[str]) -> None:
        """Only the tensors' own elements, never the gaps between them."""
        for name in names:
            host = self.host.tensors[name]
            if not host.empty:
                bits = f"u{host.dtype.bytes}"
                np.copyto(host.view().view(bits), download(self.gpu, self.call.tensors[name]).view(bits))
