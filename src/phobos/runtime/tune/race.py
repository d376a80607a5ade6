"""Ranks many variants in little time: quick estimates rule out most, and the closest few get the whole protocol."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

from phobos.runtime import timer
from phobos.runtime.timer import Burst

# After this many rounds of estimates, a variant drops out if it is this much slower than the best.
CUTS = {2: 1.10, 5: 1.04, 8: 1.02}
FINALISTS = 3
MOST_SECONDS = 2.0  # long kernels get fewer rounds


def race(bursts: Sequence[Burst]) -> list[float]:
    """The seconds of one call of each."""
    if len(bursts) > 1:
        timer.warm_up(bursts[:1])
    deadline = time.perf_counter() + MOST_SECONDS
    seconds, running = _estimate(bursts, deadline)
    finalists = sorted(running, key=lambda index: seconds[index])[:FINALISTS]
    round_seconds = sum(timer.REST_SECONDS + (bursts[index].calls + 1) * seconds[index] for index in finalists)
    rounds = min(timer.ROUNDS, int((deadline - time.perf_counter()) / max(round_seconds, 1e-9)))
    if len(finalists) < 2 or rounds < 3:
        return seconds
    samples = timer.in_rounds([bursts[index].sample for index in finalists], rounds)
    medians = dict(zip(finalists, map(statistics.median, samples), strict=True))
    # Estimates are taken on a hotter GPU. The others keep the distance by which they trailed the finalists.
    scale = min(medians.values()) / seconds[finalists[0]]
    return [medians.get(index, scale * estimate) for index, estimate in enumerate(seconds)]


def _estimate(bursts: Sequence[Burst], deadline: float) -> tuple[list[float], list[int]]:
    """The median estimate of each, and which of them are still in the race."""
    samples: list[list[float]] = [[] for _ in bursts]
    running = list(range(len(bursts)))
    for done in range(1, max(CUTS) + 1):
        running = running[1:] + running[:1]
        for index in running:
            samples[index].append(bursts[index].estimate())
        medians = [statistics.median_low(times) for times in samples]
        if done in CUTS:
            bar = CUTS[done] * min(medians[index] for index in running)
            running = [index for index in running if medians[index] <= bar]
        if len(running) == 1 or time.perf_counter() > deadline:
            break
    return medians, running
