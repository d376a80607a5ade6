"""Times work on a GPU, and finds the clock that the GPU ran it at.

Under load a GPU lowers its clock within milliseconds, which is faster than the driver reports it. So
each SM's cycle counter is read beside the wall clock, just before the work and just after.
"""

from __future__ import annotations

import ctypes
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from phobos.runtime import driver
from phobos.runtime.devices.cuda import Function

SLOTS = 1024  # more than any GPU has SMs

# The language cannot read these registers. Nothing that is timed runs here.
STAMP = f"""
.version 8.0
.target sm_75
.address_size 64
.visible .entry stamp(.param .u64 slots)
{{
    .reg .b32 %sm;
    .reg .b64 %slots, %slot, %cycles, %nanoseconds;
    ld.param.u64 %slots, [slots];
    mov.u32 %sm, %smid;
    rem.u32 %sm, %sm, {SLOTS};
    mad.wide.u32 %slot, %sm, 16, %slots;
    mov.u64 %cycles, %clock64;
    mov.u64 %nanoseconds, %globaltimer;
    st.global.v2.u64 [%slot], {{%cycles, %nanoseconds}};
    ret;
}}
"""


@dataclass(frozen=True)
class Lap:
    seconds: float
    clock_hz: float | None  # None if the counters made no sense, as when another process had the GPU meanwhile


class Stopwatch:
    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu, self.stream = gpu, driver.Stream(gpu)
        self._function = Function(gpu, STAMP, "stamp", threads=1, shared_bytes=0, cluster=1)
        self._stamps = driver.Buffer(gpu, 2 * SLOTS * 16)

    def _stamp(self, which: int) -> None:
        """With several CTAs for each SM, so that all or nearly all of them get one."""
        config = driver.LaunchConfig((4 * self.gpu.sm_count, 1, 1), (1, 1, 1), 0, self.stream.handle)
        address = ctypes.c_uint64(self._stamps.address + which * SLOTS * 16)
        arguments = (ctypes.c_uint64 * 1)(ctypes.addressof(address))
        handle = ctypes.c_void_p(int(self._function.handle))
        if status := driver.bare("cuLaunchKernelEx")(ctypes.byref(config), handle, arguments, None):
            raise driver.failure("the launch", status)

    def lap(self, lead_in: Callable[[], object], work: Callable[[], object]) -> Lap:
        """Both put kernels on `stream`. The GPU is busy with the first while the second is queued."""
        gpu, stream = self.gpu, self.stream.handle
        start, end = driver.Event(gpu), driver.Event(gpu)
        stamps = np.empty((2, SLOTS, 2), np.int64)
        with gpu:
            gpu.fill(self._stamps.address, 0, stamps.nbytes, stream)
            lead_in()
            self._stamp(0)
            start.record(stream)
            work()
            end.record(stream)
            self._stamp(1)
        gpu.synchronize(stream)
        gpu.download(stamps, self._stamps.address)
        passed = (stamps[1] - stamps[0])[stamps.all(axis=(0, 2))]
        clocks = [1e9 * cycles / nanoseconds for cycles, nanoseconds in passed.tolist() if nanoseconds > 0]
        # A GeForce GPU boosts well past the clock that it names.
        is_sound = clocks and all(0.05 < clock / gpu.clock_hz < 1.5 for clock in clocks)
        return Lap(max(end.seconds_since(start), 1e-9), statistics.fmean(clocks) if is_sound else None)
