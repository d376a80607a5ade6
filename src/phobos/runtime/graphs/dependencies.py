"""Works out what each launch of a graph may read before the launches before it have ended.

A launch lets the next one start as soon as it has started itself. So any earlier launch of the graph may still be
running, and not only the last. A tensor is *early* if none of them writes any of its bytes:

    normed(x, g, W1, qkv)            early: x, g, W1
    attend(qkv[0, :E], K, V, a)      early: K, V        a view of `qkv` is not
    added(a, W2, x)                  early: W2
    gated(x, g, W3, f)               early: g, W3

Later launches need no thought: each writes only after its wait, when all before it have ended. Nor does what came
before the graph, the last replay included, since the first launch is an ordinary one and waits for all of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from phobos.frozen import frozen
from phobos.runtime.arguments.tensor import Tensor, share_bytes
from phobos.runtime.compile import build
from phobos.runtime.compile.build import Compiled
from phobos.runtime.compile.variants import Variant
from phobos.runtime.launch.recording import Recorded
from phobos.target import MUCH_SHARED_BYTES


@frozen
class Node:
    """A call, in the form in which a graph runs it."""

    recorded: Recorded
    variant: Variant
    zeros: Sequence[Tensor]  # to clear before it
    follows: bool  # the last thing before it on the stream is a launch of this graph, which it overlaps


class _Bytes:
    """A set of tensors. A model's layers use the same few again and again."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Any, ...], Tensor] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._tensors |= {(t.bounds, t.shape, t.strides): t for t in tensors}

    def meet(self, tensor: Tensor) -> bool:
        return any(share_bytes(tensor, other) for other in self._tensors.values())


def nodes_of(calls: Sequence[Recorded]) -> list[Node]:
    nodes, written, touched = list[Node](), _Bytes(), _Bytes()
    first_zeros, follows = list[Tensor](), False
    compiled: dict[Any, Compiled] = {}
    for recorded in calls:
        tensors = recorded.call.tensors
        # Nothing can overlap a memset. So they go to the start of the graph, unless their bytes are in use before.
        zeros: list[Tensor] = []
        for name in recorded.cleared:
            (zeros if touched.meet(tensors[name]) else first_zeros).append(tensors[name])
        early = frozenset(name for name in recorded.read if not written.meet(tensors[name]))
        variant = _dependent(recorded, early, compiled)
        follows = follows and not zeros and not _regains_l1([*(node.variant for node in nodes[-2:]), variant])
        nodes.append(Node(recorded, variant, zeros, follows))
        follows |= 0 not in recorded.grid
        written.add(recorded.written)
        touched.add(tensors.values())
    return [replace(nodes[0], zeros=first_zeros), *nodes[1:]] if nodes else []


def _regains_l1(last_three: Sequence[Variant]) -> bool:
    """Whether the last of these is to wait until the SMs are empty.

    An SM shares out its memory between L1 and shared memory anew only when it is empty, which it never is while
    launches overlap. So after one launch with much shared memory, all that follow would have little L1 for their loads
    in flight. The next one still overlaps with it, and the one after that starts afresh, if neither needs much.
    """
    contracts = [variant.compiled.contract for variant in last_three if variant.compiled]
    sizes = [contract["static_shared_bytes"] + contract["dynamic_shared_bytes"] for contract in contracts]
    return [size > MUCH_SHARED_BYTES for size in sizes] == [True, False, False]


def describe(node: Node) -> str:
    """For `Graph.explain`."""
    job, compiled = node.variant.job, node.variant.compiled
    if not (node.follows and compiled and compiled.contract.get("programmatic")):
        return f"{job.name}: starts when all before it has ended"
    read = node.recorded.read
    early = [name for name in read if name in (job.options.early or ())]
    late = [name for name in read if name not in early]
    waits = f"to read {', '.join(late)}" if late else "to write"
    return f"{job.name}: starts early, may load {', '.join(early) or 'nothing'} at once, and waits {waits}"


def _dependent(recorded: Recorded, early: frozenset[str], known: dict[Any, Compiled]) -> Variant:
    """The call's variant, compiled with its waits if the chip has those."""
    variant, target = recorded.variant.for_grid(recorded.grid), recorded.device.target
    if not (variant.compiled and target and target.dependent_launch):
        return variant
    options = replace(variant.job.options, early=early)
    job = replace(variant.job, options=options)
    key = job.unit, job.name, job.identity, variant.compiled.workload is None
    if key not in known:
        built = build.build(job)
        known[key] = built if variant.compiled.workload else replace(built, workload=None)  # a plan may forbid a split
    return Variant(job, variant.summary, known[key])
