"""Runs variants on copies of the tensors that they write, so that tuning changes no argument."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from phobos.runtime import driver
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.arguments.tensor import regions
from phobos.runtime.compile.variants import Variant
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.staging import Staged, room_for
from phobos.runtime.timer import Burst, Form, Timer, Work


class _Copy(NamedTuple):
    buffer: driver.Buffer
    address: int
    original: int | None  # None for an output that the call has just allocated, and that starts as zeros
    size_bytes: int
    is_read: bool


class Sandbox:
    """Raises `driver.OutOfMemory` if there is no room for the copies."""

    def __init__(
        self, device: Cuda, call: Call, read: Collection[str], copied: Collection[str], allocated: Collection[str] = ()
    ) -> None:
        self.device, self.gpu = device, device.gpu
        self.gpu.synchronize(call.stream)  # the arguments may still be being computed
        for tensor in call.tensors.values():
            if isinstance(tensor.owner, DeviceArray):
                tensor.owner.uses.finish()
                self.gpu.synchronize(0)
        self._staged = Staged(self.gpu, call) if call.ordinal is None else None
        call = self._staged.call if self._staged else call
        self._stream = driver.Stream(self.gpu)
        self._timer = Timer(self.gpu, self._stream.handle)
        self._workspace: driver.Buffer | None = None
        self._copies: list[_Copy] = []
        addresses: dict[str, int] = {}
        for region in regions(call.tensors):
            if any(name in copied for name in region.names):
                buffer, base, placed = room_for(self.gpu, region, call)
                original = None if region.names[0] in allocated else region.low
                is_read = any(name in read for name in region.names)
                self._copies.append(_Copy(buffer, base, original, region.size_bytes, is_read))
                addresses |= placed
        self.call = call.moved(addresses, self.gpu.ordinal)
        self._restore_seconds = 0.0
        if any(copy.is_read for copy in self._copies):
            self._restore_read()
            restoring = Burst(self._timer, Form("restoring", self._restore_read, None))
            self._restore_seconds = min(restoring.estimate(), restoring.estimate())

    def _restore(self, copies: Iterable[_Copy]) -> None:
        for copy in copies:
            if copy.original is None:
                self.gpu.fill(copy.address, 0, copy.size_bytes, self._stream.handle)
            else:
                self.gpu.copy(copy.address, copy.original, copy.size_bytes, self._stream.handle)

    def _restore_read(self) -> None:
        """A kernel may take indices or trip counts from what it writes, so each launch starts afresh."""
        self._restore([copy for copy in self._copies if copy.is_read])

    def launcher(self, variant: Variant, grid: GridSpec) -> Work:
        """Something that launches the variant on the copies."""
        launcher = self.device.direct(variant, self.call, self.device.grid(variant, self.call, grid))
        if launcher.launches.workspace:
            if not self._workspace or self._workspace.size_bytes < launcher.launches.workspace_bytes:
                self._workspace = driver.Buffer(self.gpu, launcher.launches.workspace_bytes)
            launcher.workspace = self._workspace
        launch, values, stream = launcher.launch, self.call.values, self._stream.handle
        return lambda: launch(values, stream)

    def run_once(self, launch: Work) -> None:
        """Afterwards the tensors of `call` are as one launch would leave the arguments."""
        with self.gpu:
            self._restore(self._copies)
            launch()
        self.gpu.synchronize(self._stream.handle)

    def burst(self, launch: Work) -> Burst:
        def restore_and_launch() -> None:
            self._restore_read()
            launch()

        work = restore_and_launch if self._restore_seconds else launch
        return Burst(self._timer, Form("", work, None), self._restore_seconds)

    def close(self) -> None:
        self.gpu.synchronize(self._stream.handle)
        for copy in self._copies:
            copy.buffer.free()
