"""Finds the clock at which a GPU ran the work that the timer measures.

Under load a GPU lowers its clock within milliseconds, which is faster than the driver reports it. So
each SM's cycle counter is read beside the wall clock, just before the work and just after.
"""

from __future__ import annotations

import statistics

import numpy as np

from phobos.frozen import frozen
from phobos.runtime import driver
from phobos.runtime.devices.launcher import CudaLauncher
from phobos.runtime.devices.marshal import one_launch
from phobos.runtime.timer import Timer, Work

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


@frozen
class Lap:
    seconds: float
    clock_hz: float | None  # None if the counters made no sense, as when another process had the GPU meanwhile


class Stopwatch:
    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu, self.stream = gpu, driver.Stream(gpu)
        self.timer = Timer(gpu, self.stream.handle)
        self._stamps = driver.Buffer(gpu, 2 * SLOTS * 16)
        grid = 4 * gpu.sm_count, 1, 1  # so that all or nearly all SMs get a CTA
        self._stamper = CudaLauncher(gpu, STAMP, one_launch("stamp", grid))

    def _stamp(self, which: int) -> None:
        self._stamper.run([self._stamps.address + which * SLOTS * 16], self.stream.handle)

    def lap(self, lead_in: Work, work: Work) -> Lap:
        """Both put kernels on `stream`. The GPU is busy with the first while the second is queued."""
        gpu, stream = self.gpu, self.stream.handle
        stamps = np.empty((2, SLOTS, 2), np.int64)

        def lead_in_and_stamp() -> None:
            gpu.fill(self._stamps.address, 0, stamps.nbytes, stream)
            lead_in()
            self._stamp(0)

        seconds = self.timer.seconds(lead_in_and_stamp, work, lambda: self._stamp(1))
        gpu.synchronize(stream)
        gpu.download(stamps, self._stamps.address)
        passed = (stamps[1] - stamps[0])[stamps.all(axis=(0, 2))]
        clocks = [1e9 * cycles / nanoseconds for cycles, nanoseconds in passed.tolist() if nanoseconds > 0]
        # A GeForce GPU boosts well past the clock that it names.
        is_sound = clocks and all(0.05 < clock / gpu.clock_hz < 1.5 for clock in clocks)
        return Lap(seconds, statistics.fmean(clocks) if is_sound else None)
