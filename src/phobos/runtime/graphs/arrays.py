"""The arrays that a graph holds, and what their libraries must be asked and told at each replay."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime import driver
from phobos.runtime.arguments import interop, ordering, pytorch
from phobos.runtime.launch.recording import Recorded


class Arrays:
    def __init__(self, calls: Sequence[Recorded]) -> None:
        self._ordinal = next((found.call.ordinal for found in calls if found.call.tensors), None)
        self._libraries: set[str | None] = set()
        self._uses: dict[ordering.Uses, bool] = {}  # of each `DeviceArray`, and whether it is written
        storages: dict[int, tuple[Any, str]] = {}
        written: dict[int, Any] = {}
        for recorded in calls:
            for name, array in recorded.arrays.items():
                library, writes = interop.library_of(array.__class__).name, name in recorded.variant.summary.written
                self._libraries.add(library)
                if library == "ours":
                    self._uses[array.uses] = writes or self._uses.get(array.uses, False)
                elif library == "torch":
                    storage = array.untyped_storage()
                    storages.setdefault(storage.data_ptr(), (storage, f"`{name}` of `{recorded.variant.job.name}`"))
                    if writes:
                        written[id(array)] = array
        self._addresses = list(storages)
        self._storages = [storage for storage, _ in storages.values()]  # they outlive `tensor.data = ..`
        self._names = [name for _, name in storages.values()]
        self._written = tuple(written.values())

    def run(self, replay: Callable[[int], None], stream: int | None) -> None:
        """Calls `replay(stream)` in order with the arrays' other uses."""
        self._check_storages()
        streams = self._current_streams() if stream is None else [stream]
        stream, others = streams[0], set(streams[1:]) - {streams[0]}
        gpu = None if self._ordinal is None else driver.gpu(self._ordinal)
        if gpu and others and gpu.is_capturing(stream):
            others = set()
        if gpu:
            for other in others:
                gpu.order(other, stream)
        if self._uses:
            ordering.launch_in_order(list(self._uses.items()), lambda _, handle: replay(handle), None, stream)
        else:
            replay(stream)
        if gpu:
            for other in others:
                gpu.order(stream, other)
            if "jax" in self._libraries and not gpu.is_capturing(stream):
                gpu.synchronize(stream)  # JAX may write a donated buffer at any time
        if self._written:
            pytorch.version_bumper()(self._written)

    def _current_streams(self) -> list[int]:
        """The current streams of the arrays' libraries. The replay goes on the first."""
        streams = []
        if self._ordinal is not None and "torch" in self._libraries:
            streams.append(pytorch.stream_reader()(self._ordinal))
        if self._ordinal is not None and "cupy" in self._libraries:
            streams.append(sys.modules["cupy"].cuda.get_current_stream(self._ordinal).ptr)
        return streams or [0]

    def _check_storages(self) -> None:
        """`resize_` frees the memory of a storage, though the graph holds the storage itself."""
        addresses = [storage.data_ptr() for storage in self._storages]
        if addresses != self._addresses:
            moved = next(at for at, address in enumerate(addresses) if address != self._addresses[at])
            raise LaunchError(
                f"the storage of {self._names[moved]} has been resized or freed since the graph was recorded\n"
                "help: record the graph again"
            )
