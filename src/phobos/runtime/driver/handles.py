"""The driver's objects: memory, streams, events and graphs. Each is released with its Python object."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress

from phobos.diagnostics import Error
from phobos.runtime import allocators
from phobos.runtime.driver.calls import OutOfMemory, api, bare, call, failure, outside_capture
from phobos.runtime.driver.gpus import Gpu


def _release_with(owner: object, gpu: Gpu, release: Callable[[], object]) -> Callable[[], object]:
    def finalize(process: int) -> None:
        if process == os.getpid():
            with suppress(Error), gpu, outside_capture():
                release()

    finalizer = weakref.finalize(owner, finalize, os.getpid())
    finalizer.atexit = False
    return finalizer


class Buffer:
    """Device memory, 256-byte aligned. It is freed with the object, or by `free()`, once `finish()` has returned."""

    def __init__(self, gpu: Gpu, size_bytes: int, finish: Callable[[], object] = lambda: None) -> None:
        self.gpu, self.size_bytes = gpu, size_bytes
        borrowed = None
        with gpu, outside_capture():
            try:
                address = int(gpu.allocate("cuMemAlloc", max(1, size_bytes)))
            except OutOfMemory:
                if (borrowed := allocators.borrow(max(1, size_bytes), gpu.ordinal, 0)) is None:
                    raise
                address = borrowed
                gpu.synchronize(0)  # PyTorch's work on the memory may still be running

        def release() -> None:
            if borrowed:
                gpu.synchronize()
                allocators.give_back(address)
            else:
                finish()
                call("cuMemFree", address)

        self.address, self.free = address, _release_with(self, gpu, release)


class Stream:
    """A stream that does not wait for the default one."""

    def __init__(self, gpu: Gpu) -> None:
        with gpu:
            self.handle = int(call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))
        _release_with(self, gpu, functools.partial(call, "cuStreamDestroy", self.handle))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Event:
    def __init__(self, gpu: Gpu, timed: bool = True) -> None:
        self.gpu = gpu
        with gpu:
            self.handle = call("cuEventCreate", 0 if timed else int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _release_with(self, gpu, functools.partial(call, "cuEventDestroy", self.handle))

    def synchronize(self) -> None:
        with self.gpu, outside_capture():
            call("cuEventSynchronize", self.handle)

    def record(self, stream: int = 0) -> Event:
        with self.gpu:
            call("cuEventRecord", self.handle, stream)
        return self

    def seconds_since(self, start: Event) -> float:
        """Waits for this event."""
        with self.gpu:
            call("cuEventSynchronize", self.handle)
            # The bindings of CUDA 13 ask for a form of this function that drivers before 570 lack.
            milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(event.handle)) for event in (start, self))
            if status := bare("cuEventElapsedTime")(ctypes.byref(milliseconds), *events):
                raise failure("cuEventElapsedTime", status)
            return milliseconds.value / 1000


class Graph:
    """What `work()` puts on the stream, which cannot be the default one, captured for replay."""

    def __init__(self, gpu: Gpu, stream: int, work: Callable[[], object]) -> None:
        self.gpu = gpu
        with gpu:
            call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                work()
            finally:
                status, graph = api().cuStreamEndCapture(stream)
            if status:
                raise failure("cuStreamEndCapture", status)
            self.handle = call("cuGraphInstantiate", graph, 0)
            call("cuGraphDestroy", graph)
            call("cuGraphUpload", self.handle, stream)
        _release_with(self, gpu, functools.partial(call, "cuGraphExecDestroy", self.handle))

    def launch(self, stream: int = 0) -> None:
        with self.gpu:
            call("cuGraphLaunch", self.handle, stream)
