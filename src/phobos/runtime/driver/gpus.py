"""A GPU with its primary context: its attributes, its loaded modules, and copies to and from it."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from phobos.diagnostics import CompileError
from phobos.runtime import allocators
from phobos.runtime.driver.calls import NoGpu, OutOfMemory, api, bare, call, check_version, failure, outside_capture


def gpu_count() -> int:
    try:
        return int(call("cuDeviceGetCount"))
    except NoGpu:
        return 0


@functools.cache
def gpu(ordinal: int = 0) -> Gpu:
    count = call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise NoGpu(f"there is no `cuda:{ordinal}`: this machine has {count} GPU{'s' * (count != 1)}")
    return Gpu(ordinal)


def ordinal_of(address: int) -> int:
    """The GPU that holds this address."""
    return int(call("cuPointerGetAttribute", api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


def forget() -> None:
    """The next use starts CUDA afresh."""
    api.cache_clear()
    bare.cache_clear()
    gpu.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        self.name: str = call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode().strip()
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self._modules: dict[str, Any] = {}
        self.claim_thread()

    def claim_thread(self) -> bool:
        """Whether this GPU's context was current.

        A thread with no context gets the first GPU's for good, as it would from the CUDA runtime.
        """
        current = int(call("cuCtxGetCurrent"))
        if not current and self.ordinal == 0:
            call("cuCtxSetCurrent", self.context)
        return current == int(self.context)

    def __enter__(self) -> Gpu:
        call("cuCtxPushCurrent", self.context)
        return self

    def __exit__(self, *_: object) -> None:
        api().cuCtxPopCurrent()

    def retry(self, status: int, function: Callable[..., int | None], *arguments: Any) -> int:
        """The status of a bare call that has failed, after another try if this GPU's context was not current.

        That is too rare to ask about beforehand.
        """
        if self.claim_thread():
            return status
        with self:
            return function(*arguments) or 0

    def call_bare(self, name: str, *arguments: Any) -> None:
        if (status := bare(name)(*arguments)) and (status := self.retry(status, bare(name), *arguments)):
            raise failure(name, status)

    def allocate(self, name: str, *args: Any) -> Any:
        """A driver call that takes memory. If there is none, other libraries first give up what they only cache."""
        with self:
            try:
                return call(name, *args)
            except OutOfMemory:
                allocators.empty_caches()
                return call(name, *args)

    def attribute(self, name: str) -> int:
        """`name` is what follows `CU_DEVICE_ATTRIBUTE_`."""
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, self.handle))

    @property
    def clock_hz(self) -> int:
        """The SMs' highest clock."""
        return self.attribute("CLOCK_RATE") * 1000

    @property
    def memory_bytes_per_second(self) -> int:
        """The bandwidth in theory: two transfers a clock over the whole bus."""
        return 2 * self.attribute("MEMORY_CLOCK_RATE") * 1000 * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8

    @property
    def free_bytes(self) -> int:
        with self:
            return int(call("cuMemGetInfo")[0])

    @functools.cached_property
    def overlaps_launches(self) -> bool:
        """Drivers before CUDA 12.3 cannot capture a `PROGRAMMATIC` launch, and any stream may be in a capture."""
        return bool(call("cuDriverGetVersion") >= 12030)

    @functools.cached_property
    def shared_bytes(self) -> int:
        """The most that one CTA may ask for."""
        return self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for one stream, or for all."""
        with self:
            if stream is None:
                call("cuCtxSynchronize")
            else:
                call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        with self:
            status, state = api().cuStreamIsCapturing(stream)
        return bool(status or state)  # asking about the default stream fails while another is being captured

    def capture_id(self, stream: int) -> int:
        """A number that is unique to the graph capture that the stream is in, or 0."""
        state, number = ctypes.c_int(), ctypes.c_uint64()
        results = ctypes.byref(state), ctypes.byref(number), None, None, None
        self.call_bare("cuStreamGetCaptureInfo", ctypes.c_void_p(stream), *results)
        return number.value + 1 if state.value else 0

    def order(self, first: int, then: int) -> None:
        """Makes the stream `then` wait for what `first` holds now."""
        with self:
            event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            call("cuEventRecord", event, first)
            call("cuStreamWaitEvent", then, event, 0)
            call("cuEventDestroy", event)

    def adopt(self, ptx: str, cubin: bytes) -> None:
        """From now on this PTX runs as the cubin, and the driver does not assemble it."""
        self._modules[ptx] = self.allocate("cuModuleLoadData", cubin)

    def module(self, ptx: str) -> Any:
        """Assembles the PTX, once; other threads run meanwhile. It stays loaded, since a graph may refer to it."""
        if ptx not in self._modules:
            check_version(ptx)
            options, log = api().CUjit_option, bytearray(4096)
            keys = [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
            keys.append(options.CU_JIT_GENERATE_LINE_INFO)  # for debuggers and profilers; the code stays the same
            load = functools.partial(api().cuModuleLoadDataEx, ptx.encode() + b"\0", 3, keys, [log, len(log), 1])
            with self, outside_capture():
                status, module = load()
                if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                    allocators.empty_caches()
                    status, module = load()
            if "PTX" in status.name:
                reason = log.split(b"\0")[0].decode(errors="replace").strip() or status.name
                raise CompileError(None, f"the driver refuses the PTX: {reason}")
            if status:
                raise failure("cuModuleLoadDataEx", status)
            self._modules[ptx] = module
        return self._modules[ptx]

    @functools.cached_property
    def pool(self) -> Any:
        """Stream-ordered memory. What is freed stays in the pool, so the next allocation is cheap."""
        driver = api()
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        with self, outside_capture():
            pool = self.allocate("cuMemPoolCreate", properties)
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))
        return pool

    def upload(self, address: int, host: np.ndarray) -> None:
        """Copies a contiguous array, after the default stream's work, and waits."""
        if host.nbytes:
            with self:
                call("cuMemcpyHtoD", address, host.ctypes.data, host.nbytes)
                call("cuStreamSynchronize", 0)  # a copy from pageable memory returns before it has landed

    def download(self, host: np.ndarray, address: int) -> None:
        if host.nbytes:
            with self:
                call("cuMemcpyDtoH", host.ctypes.data, address, host.nbytes)

    def copy(self, to: int, source: int, size_bytes: int, stream: int = 0) -> None:
        if size_bytes:
            with self:
                call("cuMemcpyDtoDAsync", to, source, size_bytes, stream)

    def fill(self, address: int, byte: int, size_bytes: int, stream: int = 0) -> None:
        if size_bytes:
            with self:
                call("cuMemsetD8Async", address, byte, size_bytes, stream)
