"""Times work on a GPU. The tuner, kbench, `phobos peak` and the benchmarks all measure with this.

One sample is a *burst*: as many calls as fill about 2.5 ms, between two events.

    host    rest 10 ms | queue everything | wait
    GPU                  lead-in  [start]  call call .. call  [end]

The rest keeps the power limit from lowering the clock, which would favour whoever runs first. The lead-in is one more
call. It leaves the caches as the next call would find them, and keeps the GPU busy while the burst is queued. The
calls are replayed from a CUDA graph or queued behind a pause, so that the host does not set the pace. Rivals are
sampled in rounds, in an order that rotates, and compared by their medians.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from phobos.frozen import frozen
from phobos.runtime import driver
from phobos.runtime.devices.launcher import CudaLauncher
from phobos.runtime.devices.marshal import one_launch

ROUNDS = 11
WARM_UP_SECONDS = 0.03  # an idle GPU's clock is low
BURST_SECONDS = 0.0025
REST_SECONDS = 0.01
MOST_CALLS = 100

T = TypeVar("T")
Work = Callable[[], object]  # puts kernels on the stream
Recorder = Callable[[Work], Work]  # gives something that replays the work, with less of the host's time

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


def unrecorded(work: Work) -> Work:
    """The recorder for work that is a graph already, or that takes the GPU longer than the host."""
    return work


@frozen
class Form:
    """One way to do a job. `work` gives the result, or None if it wrote the job's `out`.

    With no recorder, the calls are queued behind a pause. That is for a program whose other threads may wait for
    the GPU, which they cannot do while a graph is captured.
    """

    name: str
    work: Work
    record: Recorder | None


class Timer:
    """On one stream of a GPU."""

    def __init__(self, gpu: driver.Gpu, stream: int) -> None:
        self.gpu, self.stream = gpu, stream

    def graph(self, work: Work) -> Work:
        graph = driver.Graph(self.gpu, self.stream, work)
        return lambda: graph.launch(self.stream)

    def pause(self, seconds: float) -> None:
        """Keeps the stream busy for so long."""
        self._pause.run([int(1e9 * seconds)], self.stream)

    @functools.cached_property
    def _pause(self) -> CudaLauncher:
        return CudaLauncher(self.gpu, _PAUSE, one_launch("phobos_pause", (1, 1, 1)))

    def seconds(self, lead_in: Work, work: Work, lead_out: Work = lambda: None) -> float:
        """How long the GPU takes over `work`. The other two run just before it and just after."""
        start, end = driver.Event(self.gpu), driver.Event(self.gpu)
        with self.gpu:
            lead_in()
            start.record(self.stream)
            work()
            end.record(self.stream)
            lead_out()
        return max(end.seconds_since(start), 1e-9)


class Burst:
    """The form must have run once, since libraries set up at their first call.

    `overhead_seconds` is a part of each call that does not count.
    """

    def __init__(self, timer: Timer, form: Form, overhead_seconds: float = 0.0) -> None:
        self.timer, self.form, self.overhead_seconds = timer, form, overhead_seconds
        self._queueing_seconds = 30e-6  # the host's time for one call
        record = form.record or unrecorded
        self._single = record(form.work)
        if form.record:
            seconds = min(self._seconds(self._single, 1) for _ in range(2))
        else:
            seconds = self._seconds(self._single, 1, leads_in=False)
        self.calls = max(1, min(MOST_CALLS, round(BURST_SECONDS / max(seconds, 1e-6))))
        self._all = record(self._repeat) if self.calls > 1 else self._single

    def _repeat(self) -> None:
        for _ in range(self.calls):
            self.form.work()

    def _seconds(self, work: Work, calls: int, leads_in: bool = True) -> float:
        def lead_in() -> None:
            if not self.form.record:
                self.timer.pause(min(100e-6 + 1.5 * (calls + 1) * self._queueing_seconds, 0.015))
            if leads_in:
                self._single()

        def queue() -> None:
            began = time.perf_counter()
            work()
            self._queueing_seconds = (time.perf_counter() - began) / calls

        return self.timer.seconds(lead_in, queue)

    def _per_call(self, seconds: float) -> float:
        return max(seconds / self.calls - self.overhead_seconds, 1e-9)

    def sample(self) -> float:
        """The seconds of one call. The caller rests before it."""
        return self._per_call(self._seconds(self._all, self.calls))

    def estimate(self) -> float:
        """A sample in a third of the time, to rule out what is clearly slow. It rests only as long as it ran."""
        seconds = self._seconds(self._all, self.calls, leads_in=self.calls > 1)
        time.sleep(min(seconds, REST_SECONDS))
        return self._per_call(seconds)


def warm_up(bursts: Sequence[Burst]) -> None:
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        for burst in bursts:
            burst.sample()


def in_rounds(samplers: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """For each sampler, what it gave in each round."""
    samples: list[list[T]] = [[] for _ in samplers]
    for round_number in range(rounds):
        for place in range(len(samplers)):
            which = (round_number + place) % len(samplers)
            time.sleep(REST_SECONDS)
            samples[which].append(samplers[which]())
    return samples


def interleaved(bursts: Sequence[Burst]) -> list[list[float]]:
    """The whole protocol. For each of the bursts, the seconds of one call in each round."""
    warm_up(bursts)
    return in_rounds([burst.sample for burst in bursts], ROUNDS)


def fastest(timer: Timer, forms: Sequence[Form]) -> Burst:
    bursts = [Burst(timer, form) for form in forms]
    if len(bursts) == 1:
        return bursts[0]
    best = [min(times) for times in in_rounds([burst.sample for burst in bursts], 3)]
    return bursts[best.index(min(best))]
