"""Happens-before, as vector clocks.

A launch has one counter, which ticks at each memory instruction. An access leaves a *stamp*: the time, and the
*agent* that made it. Threads are agents, and so are each warpgroup's tensor core and each mbarrier, which stands for
the bulk copies that complete on it. An access is ordered before a thread when the thread made it, or when its warp
knows the agent up to that time. Synchronizing is handing such knowledge on.

Knowledge is kept for each warp, not each thread, which keeps a barrier cheap. So what one lane acquires, the others
have too; but lanes know of each other's accesses only after a barrier.

A vector has two halves: how far each agent of a cluster is known, and how far its accesses are known to have passed a
proxy fence.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from phobos.sim.threads import WARP, Threads

# A stamp is one int64: flags, time, agent. Zero means never. Any flag makes a stamp larger than all plain ones.
PENDING = 1 << 62  # an asynchronous copy that has not been waited for; ordered before nothing
ASYNC = 1 << 61  # made through the async proxy
FOREIGN = 1 << 60  # made in shared memory by an agent that is not one of its CTA's threads
TIME_SHIFT = 32
TIME_MASK = (1 << 28) - 1
AGENT_MASK = (1 << 32) - 1

MAX_WARPGROUPS = 8
MAX_MBARRIERS = 120
TCGEN05_AGENTS = 4  # of each warp; `tensor_memory.py` says what they are

Clusters = dict[int, np.ndarray]  # a vector for each cluster, by its number; never changed in place


class Knowledge(NamedTuple):
    near: np.ndarray  # of this cluster's agents
    far: Clusters  # of other clusters'


def first_tcgen05_agent(size: int) -> int:
    return size + MAX_WARPGROUPS + MAX_MBARRIERS


def agents_per_cta(size: int) -> int:
    return first_tcgen05_agent(size) + TCGEN05_AGENTS * size // WARP


def merge(a: Clusters, b: Clusters) -> Clusters:
    if a is b or not (a and b):
        return a or b
    return a | {n: vector if a.get(n, vector) is vector else np.maximum(a[n], vector) for n, vector in b.items()}


def join(a: Knowledge | None, b: Knowledge) -> Knowledge:
    return b if a is None else Knowledge(np.maximum(a.near, b.near), merge(a.far, b.far))


class Clocks:
    """What each warp of one CTA knows."""

    def __init__(self, size: int, cluster_number: int, cluster_size: int, rank: int) -> None:
        self.cluster_number = cluster_number
        self.agents = cluster_size * agents_per_cta(size)
        self.cluster_start = cluster_number * self.agents
        self.start = rank * agents_per_cta(size)  # of this CTA's agents, in a vector
        self.first_agent = self.cluster_start + self.start
        self.near = np.zeros((size // WARP, 2 * self.agents), np.int32)
        self.far: list[Clusters] = [{}] * (size // WARP)
        # Plain stamps below this, in the CTA's own shared memory, are known to all: a barrier of all has passed since.
        self.settled = 1
        # Relaxed atomics synchronize through fences. By warp: what the last fence released, and the next acquires.
        self.fenced: dict[int, Knowledge] = {}
        self.observed: dict[int, Knowledge] = {}

    def release(self, threads: Threads, now: int) -> Knowledge:
        near = self.near[threads.warps].max(axis=0)
        near[self.start + threads.ids] = now
        far: Clusters = {}
        for warp in threads.warps:
            far = merge(far, self.far[warp])
        return Knowledge(near, far)

    def acquire(self, warps: list[int], knowledge: Knowledge) -> None:
        self.near[warps] = np.maximum(self.near[warps], knowledge.near)
        if knowledge.far:
            merged: dict[int, Clusters] = {}  # warps mostly share one dictionary, and should go on sharing one
            for warp, old in [(warp, self.far[warp]) for warp in warps]:
                if id(old) not in merged:
                    merged[id(old)] = merge(old, knowledge.far)
                self.far[warp] = merged[id(old)]

    def sync_lanes(self, threads: Threads, now: int) -> None:
        self.near[threads.ids // WARP, self.start + threads.ids] = now

    def learn(self, warps: slice, agent: int, time: int) -> None:
        self.near[warps, self.start + agent] = time

    def fence_proxy(self, threads: Threads, now: int) -> None:
        """Covers these threads' accesses, and all that they know of."""
        n = self.agents
        self.near[threads.warps, n:] = np.maximum(self.near[threads.warps, n:], self.near[threads.warps, :n])
        self.near[threads.ids // WARP, n + self.start + threads.ids] = now
        for warp in threads.warps:
            if self.far[warp]:
                fenced = {number: np.tile(vector[:n], 2) for number, vector in self.far[warp].items()}
                self.far[warp] = merge(self.far[warp], fenced)

    def export(self, knowledge: Knowledge) -> Clusters:
        """The form that any cluster can take in."""
        return merge(knowledge.far, {self.cluster_number: knowledge.near})

    def adopt(self, clusters: Clusters) -> Knowledge:
        near = clusters.get(self.cluster_number)
        return Knowledge(np.zeros_like(self.near[0]) if near is None else near, clusters)

    def unordered(self, stamps: np.ndarray, who: np.ndarray) -> np.ndarray:
        """Which stamps do not happen before the threads `who`, which broadcast against them."""
        others = (stamps & AGENT_MASK) != who + self.first_agent
        return (self._beyond(stamps, who, 0) & others) | (stamps >= PENDING)

    def unfenced(self, stamps: np.ndarray, who: np.ndarray) -> np.ndarray:
        """Which accesses the async proxy may overtake."""
        return self._beyond(stamps, who, self.agents) & (stamps & ASYNC == 0)

    def _beyond(self, stamps: np.ndarray, who: np.ndarray, half: int) -> np.ndarray:
        times, agents, warps = (stamps >> TIME_SHIFT) & TIME_MASK, stamps & AGENT_MASK, who // WARP
        if not self.cluster_start and agents.item(agents.argmax()) < self.agents:
            return times > self.near.take(warps * (2 * self.agents) + half + agents)
        clusters = agents // self.agents
        places = agents - clusters * self.agents + half
        elsewhere = clusters != self.cluster_number
        known = np.where(elsewhere, 0, self.near.take(warps * (2 * self.agents) + places))
        if any(self.far) and (elsewhere := elsewhere & (times > 0)).any():
            for far in {id(far): far for far in self.far}.values():
                sharing = np.array([other is far for other in self.far])[warps]
                for number in far.keys() & np.unique(clusters[elsewhere]).tolist():
                    known = np.where(sharing & (clusters == number), far[number][places], known)
        return times > known
