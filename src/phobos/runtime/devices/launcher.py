"""Gives launches to the driver. Every launch on a GPU, from the launch cache or not, ends in `CudaLauncher.run`.

The driver takes a list of pointers, one for each `.param`. They are set up once:

    pointers     X     Y        N     stride      map of Y
                 |     |        |     |           |
               [ X  |  Y ]    [ N  |  stride ]    [ 128 bytes ]
                 inputs         constants

So a launch packs its inputs with one call, puts a new address into each tensor map, and calls the driver.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime import allocators, driver
from phobos.runtime.arguments.scalars import Number
from phobos.runtime.devices import marshal
from phobos.runtime.devices.function import load
from phobos.runtime.devices.tensor_map import TensorMap

# Runs a variant on the `values` of any call with the layout that it was made for, on a stream.
Launcher = Callable[[Sequence[Number], int], None]

SLOT_BYTES = 8


class _Parameters:
    """The memory that the driver reads during a launch. Other threads run meanwhile, so each launch needs its own."""

    __slots__ = ("_arrays", "pack", "steps", "updates")

    def __init__(self, gpu: driver.Gpu, ptx: str, launches: marshal.Launches) -> None:
        inputs = array("Q", [0] * len(launches.formats))
        self._arrays = [inputs]
        self.pack = functools.partial(_packer("".join(launches.formats)), inputs, 0)
        self.updates: list[Callable[[Sequence[Number]], int | None]] = []
        self.steps: list[tuple[driver.LaunchConfig, Callable[[], int]]] = []
        for number, step in enumerate(launches.steps):
            function = load(gpu, ptx, step.contract)
            config = driver.launch_config(step.grid, function.threads, function.shared_bytes)
            if step.contract.get("co_resident"):
                config.attributes, config.attribute_count = ctypes.addressof(driver.COOPERATIVE), 1
            elif launches.starts_early(number) and gpu.overlaps_launches:
                config.attributes, config.attribute_count = ctypes.addressof(driver.PROGRAMMATIC), 1
            pointers = ctypes.c_void_p.from_param(self._point_at(step, gpu)) if step.words else None
            start = functools.partial(
                driver.bare("cuLaunchKernelEx"), ctypes.byref(config), function.pointer, pointers, None
            )
            self.steps.append((config, start))

    def _point_at(self, step: marshal.Step, gpu: driver.Gpu) -> int:
        """Makes the list of pointers for one entry, and returns its address."""
        constants = array("Q", step.words)
        inputs_at, constants_at = self._arrays[0].buffer_info()[0], constants.buffer_info()[0]
        pointers = array("Q", range(constants_at, constants_at + SLOT_BYTES * len(constants), SLOT_BYTES))
        for index, slot in step.slots.items():
            if isinstance(slot, marshal.Input):
                pointers[index] = inputs_at + SLOT_BYTES * slot.position
            elif isinstance(slot, marshal.Map):
                tensor_map = TensorMap(slot, gpu)
                self.updates.append(tensor_map.update)
                pointers[index] = tensor_map.location
            else:
                self.updates.append(functools.partial(_compute, constants, index, slot))
        self._arrays += constants, pointers
        return pointers.buffer_info()[0]


def _compute(constants: array[int], index: int, slot: marshal.Computed, inputs: Sequence[Number]) -> None:
    constants[index] = slot.value(inputs)


@functools.cache
def _packer(formats: str) -> Callable[..., None]:
    return struct.Struct(f"<{formats}").pack_into


class CudaLauncher:
    def __init__(self, gpu: driver.Gpu, ptx: str, launches: marshal.Launches) -> None:
        self.gpu, self.ptx, self.launches = gpu, ptx, launches
        self.workspace: driver.Buffer | None = None  # if None, each launch takes its own from the stream's pool
        self._borrows = False  # the pool has run out, and PyTorch's allocator has had room
        self._idle = deque([_Parameters(gpu, ptx, launches)])

    @property
    def launch(self) -> Launcher:
        if not self.launches.steps:
            return lambda values, stream: None
        return self._run_with_workspace if self.launches.workspace else self.run

    def run(self, inputs: Sequence[Number], stream: int) -> None:
        try:
            parameters = self._idle.pop()
        except IndexError:
            parameters = _Parameters(self.gpu, self.ptx, self.launches)
        parameters.pack(*inputs)
        if parameters.updates:
            for update in parameters.updates:
                if status := update(inputs):
                    self._retry(status, update, inputs)
        for config, start in parameters.steps:
            config.stream = stream
            if status := start():
                self._retry(status, start)
        self._idle.append(parameters)

    def run_in_workspace(self, values: Sequence[Any], stream: int) -> None:
        """The last of the values is the workspace's address."""
        *inputs, base = values
        for span in self.launches.zeroed:
            self.gpu.fill(base + span.start, 0, len(span), stream)
        self.run(inputs + [base + span.start for span in self.launches.workspace], stream)

    def _run_with_workspace(self, values: Sequence[Number], stream: int) -> None:
        if self.workspace:
            return self.run_in_workspace([*values, self.workspace.address], stream)
        with self.gpu:
            base, free = self._allocate(max(1, self.launches.workspace_bytes), stream)
            try:
                self.run_in_workspace([*values, base], stream)
            finally:
                free(base)

    def _allocate(self, size_bytes: int, stream: int) -> tuple[int, Callable[[int], object]]:
        """Memory for one launch on the stream, and the function that frees it."""
        if self._borrows and (base := allocators.borrow(size_bytes, self.gpu.ordinal, stream)):
            return base, allocators.give_back
        try:
            base = int(self.gpu.allocate("cuMemAllocFromPoolAsync", size_bytes, self.gpu.pool, stream))
        except driver.OutOfMemory:
            if not (base := allocators.borrow(size_bytes, self.gpu.ordinal, stream)):
                name = self.launches.steps[-1].contract["entry"]
                message = (
                    f"`{name}` needs {size_bytes} bytes of workspace, and the {self.gpu.name} has no room for them"
                )
                raise driver.OutOfMemory(message) from None
            self._borrows = True
            return base, allocators.give_back
        return base, lambda address: driver.call("cuMemFreeAsync", address, stream)

    def _retry(self, status: int, function: Callable[..., int | None], *arguments: Any) -> None:
        if status != driver.COOPERATIVE_LAUNCH_TOO_LARGE:
            status = self.gpu.retry(status, function, *arguments)
        if status == driver.COOPERATIVE_LAUNCH_TOO_LARGE:
            step = self.launches.steps[-1]
            name, ctas = step.contract["entry"], step.grid[0]
            raise LaunchError(
                f"the {ctas} CTAs of `{name}` must be co-resident, and this stream cannot hold them at once: "
                "it has only a part of the GPU, as in a green context or under MPS\n"
                f"help: give a smaller grid, as in `{name}[{max(1, ctas // 8)}](...)`, or use a stream of the whole GPU"
            )
        if status:
            raise driver.failure("the launch", status)
