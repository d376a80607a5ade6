"""Times several implementations in turn, so that clocks and heat treat them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phobos.runtime import driver

ROUNDS = 11
WARM_UP_SECONDS = 0.03
# A burst is long enough to hide its own launch. With the pause, it is short enough that the power limit,
# which would favour whoever runs first, never lowers the clock.
BURST_SECONDS = 0.0025
PAUSE_SECONDS = 0.01
MOST_CALLS = 100

Work = Callable[[], object]  # puts kernels on the stream
Recorder = Callable[[Work], Work]  # gives something that replays the work, with less of the host's time


@dataclass(frozen=True)
class Form:
    """One way to do a job. `work` gives the result, or None if it wrote the job's `out`."""

    name: str
    work: Work
    record: Recorder


@dataclass(frozen=True)
class Lane:
    """A stream of a GPU, on which all implementations run."""

    gpu: driver.Gpu
    stream: int

    def graph(self, work: Work) -> Work:
        graph = driver.Graph(self.gpu, self.stream, work)
        return lambda: graph.launch(self.stream)

    def seconds(self, lead_in: Work, work: Work) -> float:
        """The GPU is still busy with `lead_in` when `work` is queued, so it does not wait for the host."""
        start, end = driver.Event(self.gpu), driver.Event(self.gpu)
        lead_in()
        start.record(self.stream)
        work()
        return end.record(self.stream).seconds_since(start)


class Burst:
    """As many calls of a form as fill BURST_SECONDS. It must have run once: libraries set up at their first call."""

    def __init__(self, lane: Lane, form: Form) -> None:
        self.lane, self.form = lane, form
        self.single = form.record(form.work)
        seconds = min(lane.seconds(self.single, self.single) for _ in range(2))
        self.calls = max(1, min(MOST_CALLS, round(BURST_SECONDS / max(seconds, 1e-6))))
        self.all = form.record(self._repeat) if self.calls > 1 else self.single

    def _repeat(self) -> None:
        for _ in range(self.calls):
            self.form.work()

    def seconds_per_call(self) -> float:
        return max(self.lane.seconds(self.single, self.all), 1e-9) / self.calls


def fastest(lane: Lane, forms: Sequence[Form]) -> Burst:
    bursts = [Burst(lane, form) for form in forms]
    if len(bursts) == 1:
        return bursts[0]
    times = _in_rounds(bursts, 3)
    return min(bursts, key=lambda burst: min(times[bursts.index(burst)]))


def interleaved(bursts: Sequence[Burst]) -> list[list[float]]:
    """For each of the bursts, the seconds of one call in each round."""
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        for burst in bursts:
            burst.seconds_per_call()
    return _in_rounds(bursts, ROUNDS)


def _in_rounds(bursts: Sequence[Burst], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in bursts]
    for round_number in range(rounds):
        for turn in range(len(bursts)):
            which = (round_number + turn) % len(bursts)
            time.sleep(PAUSE_SECONDS)
            times[which].append(bursts[which].seconds_per_call())
    return times
