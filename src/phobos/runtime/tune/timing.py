"""Times variants on copies of the tensors that they write, so that tuning changes no argument."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from phobos.runtime import driver
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.tensor import regions
from phobos.runtime.compile.variants import GridSpec, Variant
from phobos.runtime.devices.cuda import Cuda, CudaLauncher, Staged
from phobos.runtime.devices.marshal import Input, Schedule, Step

# A GPU that has been at full power for tens of milliseconds lowers its clock. So bursts are short,
# with rests between, and the variants that matter take turns.
BURST_SECONDS = 0.002
LONGEST_REST_SECONDS = 0.01
MOST_LAUNCHES = 64
WARM_UP_SECONDS = 0.05  # an idle GPU's clock is low, and it has been idle while the variants compiled
# After this many rounds, a timer drops out if it is this much slower than the best.
CUTS = {2: 1.10, 5: 1.04, 11: 1.015}
ROUNDS = 25
ROUNDS_SECONDS = 2.0

Timer = Callable[[], float]  # runs one burst, and gives the seconds of one launch

_PAUSE = """
.version 8.0
.target sm_75
.address_size 64
.visible .entry phobos_pause(.param .u64 nanoseconds) {
    .reg .u64 %now, %until;
    .reg .pred %early;
    ld.param.u64 %until, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %until, %until, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %until;
    @%early bra again;
    ret;
}
"""


def _pause_launcher(gpu: driver.Gpu) -> CudaLauncher:
    """Its one value is how long it keeps its stream busy, in nanoseconds."""
    entry: Any = {"entry": "phobos_pause", "threads": 1, "dynamic_shared_bytes": 0, "cluster": 1}
    return CudaLauncher(gpu, _PAUSE, Schedule([Step(entry, (1, 1, 1), [Input(0)])], ["Q"], [], 0))


class Bench:
    """Raises `driver.OutOfMemory` if there is no room for the copies."""

    def __init__(self, device: Cuda, call: Call, read: Collection[str], written: Collection[str]) -> None:
        self.device, self.gpu = device, device.gpu
        self.gpu.synchronize(call.stream)  # the arguments may still be being computed
        for tensor in call.tensors.values():
            if isinstance(tensor.owner, DeviceArray):
                tensor.owner.uses.finish()
                self.gpu.synchronize(0)
        self._staged = Staged(self.gpu, call) if call.ordinal is None else None
        call = self._staged.call if self._staged else call
        self._stream, self._pause = driver.Stream(self.gpu), _pause_launcher(self.gpu)
        self._buffers: list[driver.Buffer] = []
        self._restores: list[tuple[int, int, int]] = []
        addresses: dict[str, int] = {}
        for region in regions(call.tensors):
            if any(name in written for name in region.names):
                self._buffers.append(driver.Buffer(self.gpu, region.size_bytes + 256))
                base = self._buffers[-1].address + region.low % 256
                addresses |= {name: base + call.tensors[name].address - region.low for name in region.names}
                # A kernel may take indices or trip counts from what it writes, so each launch starts afresh.
                if any(name in read for name in region.names):
                    self._restores.append((base, region.low, region.size_bytes))
        self.call = call.moved(addresses, self.gpu.ordinal)
        self._scratch: driver.Buffer | None = None
        self._restore_seconds = 0.0
        if self._restores:
            restore = self._timer(self._restore)
            self._restore_seconds = min(restore(), restore())

    def _restore(self) -> None:
        for to, source, size_bytes in self._restores:
            self.gpu.copy(to, source, size_bytes, self._stream.handle)

    def timer(self, variant: Variant, grid: GridSpec) -> Timer:
        launcher, values = self.device.direct(variant, self.call, grid), self.call.values
        if launcher.schedule.scratch_offsets:
            if not self._scratch or self._scratch.size_bytes < launcher.schedule.scratch_bytes:
                self._scratch = driver.Buffer(self.gpu, launcher.schedule.scratch_bytes)
            launcher.scratch = self._scratch

        def once() -> None:
            self._restore()
            launcher.launch(values, self._stream.handle)

        return self._timer(once)

    def _timer(self, once: Callable[[], object]) -> Timer:
        """The launches queue up behind a pause, so that Python's pace is not what is measured.

        A graph would do the same, but while it is captured the program's other threads could not wait for the GPU.
        """
        gpu, stream = self.gpu, self._stream.handle
        start, end = driver.Event(gpu), driver.Event(gpu)
        with gpu:
            once()
            estimate = driver.seconds_of(gpu, stream, once)
        count = max(1, min(MOST_LAUNCHES, int(BURST_SECONDS / max(estimate, 1e-6))))
        leads_in = estimate < BURST_SECONDS  # so that the first timed launch finds the caches as the rest do
        submitting_seconds = 100e-6 + count * 30e-6

        def burst() -> float:
            nonlocal submitting_seconds
            with gpu:
                began = time.perf_counter()
                self._pause.launch([int(1.5e9 * submitting_seconds)], stream)
                if leads_in:
                    once()
                start.record(stream)
                for _ in range(count):
                    once()
                end.record(stream)
                submitting_seconds = min(time.perf_counter() - began, LONGEST_REST_SECONDS)
            seconds = end.seconds_since(start)
            time.sleep(min(seconds, LONGEST_REST_SECONDS))
            return max(seconds / count - self._restore_seconds, 1e-9)

        return burst

    def close(self) -> None:
        self.gpu.synchronize(self._stream.handle)
        for buffer in self._buffers:
            buffer.free()


def compare(timers: Sequence[Timer]) -> list[float]:
    """Each timer's median over rounds in which they take turns, in an order that rotates.

    The slow ones drop out early, so most rounds go to those that are hard to tell apart.
    """
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while len(timers) > 1 and time.perf_counter() < warm_at:
        timers[0]()
    samples: list[list[float]] = [[] for _ in timers]
    running = list(range(len(timers)))
    deadline = time.perf_counter() + ROUNDS_SECONDS
    for done in range(1, ROUNDS + 1):
        running = running[1:] + running[:1]
        for index in running:
            samples[index].append(timers[index]())
        if done in CUTS:
            medians = {index: statistics.median_low(samples[index]) for index in running}
            running = [index for index in running if medians[index] <= CUTS[done] * min(medians.values())]
        if len(running) == 1 or time.perf_counter() > deadline:
            break
    return [statistics.median_low(times) for times in samples]
