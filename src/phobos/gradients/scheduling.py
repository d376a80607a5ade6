"""Turns contributions into jobs that store the gradients, and gathers the jobs into kernels.

What many owners would each compute again is stored by an earlier launch: the cotangent that a matmul's epilogue gives
its dots, or the sum for each row that attention's keys need.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from phobos.contract import GRID_AXES
from phobos.gradients import build, owners
from phobos.gradients.build import TRUE, ZERO
from phobos.gradients.nodes import Node, Store, Symbol, Tensor, contains, walk
from phobos.gradients.overlaps import are_apart
from phobos.gradients.partial_sums import PartialSums
from phobos.gradients.ranges import counter_of, fits_a_grid, with_limits
from phobos.gradients.retiling import retiled
from phobos.gradients.reverse import Contribution, Job, Scope
from phobos.gradients.rewriting import substitute
from phobos.gradients.shapes import ONE
from phobos.gradients.temporaries import temporary, title

_MOVES = ("permute", "reshape", "broadcast")


@dataclass
class Launch:
    grid: Scope
    stores: list[Store] = field(default_factory=list)
    tiles: dict[Node, int] = field(default_factory=dict)  # the sizes that it has no choice of


def reads_of(nodes: Sequence[Node]) -> list[Tensor]:
    return list(dict.fromkeys(node.args[0].attr for node in walk(nodes) if node.op in ("load", "get")))


class Scheduler:
    def __init__(self, jobs: Sequence[Job], firsts: dict[str, int]) -> None:
        self.jobs = list(jobs)
        self.owners, self.partial_sums = owners.Owners(), PartialSums(firsts)
        self.stored: dict[Node, Node] = {}  # the load for each value that has a tensor
        self.made: dict[object, Node] = {}

    def add_gradients(self, parts: Sequence[Contribution], gradients: Mapping[Tensor, Tensor]) -> None:
        alike: dict[tuple[Node, Scope], list[Node]] = {}
        for part in parts:
            alike.setdefault((build.place(gradients[part.place.attr], part.place.args), part.scope), []).append(
                part.value
            )
        parts = [Contribution(place, build.total(values), scope) for (place, scope), values in alike.items()]
        parts = [copy for part in parts for copy in self.partial_sums.unrolled(part)]
        looping = {part.scope for part in parts if _has_loop_of_dots(part.value)}
        for gradient in gradients.values():
            own = [self.prepared(part, part.scope in looping) for part in parts if part.place.attr is gradient]
            self.add_gradient(gradient, own)

    def prepared(self, part: Contribution, scope_has_loops: bool) -> Contribution:
        if self.partial_sums.is_needed(part):
            whole = replace(part, value=self.with_stored(part.value, part.scope, part.scope))
            if split := self.partial_sums.split(whole, f"{part.place.attr.name}Parts", scope_has_loops):
                self.jobs.append(split[0])
                return split[1]
        parallel = owners.owned_by(part) if owners.walks_of(part) else part.scope
        value = self.with_stored(part.value, part.scope, parallel)
        return part if value is part.value else retiled(replace(part, value=value), self.made)

    def add_gradient(self, gradient: Tensor, parts: list[Contribution]) -> None:
        if not parts:
            self.jobs.append(_filled(gradient, None))
        if all(map(owners.has_owners, parts)):
            bounded = [owners.within_bounds(part) for part in parts] if len(parts) > 1 else parts
            jobs = [owners.job_of([part]) for part in bounded]
            pairs = itertools.combinations(jobs, 2)
            if all(are_apart(a.store, a.ranges, b.store, b.ranges) for a, b in pairs):
                self.jobs += [_into(job, gradient) for job in jobs]
                return
        scattered = [part for part in parts if owners.walks_of(part) is None]
        jobs = [owners.job_of(group) for group in self.owners.groups([p for p in parts if p not in scattered])]
        if len(jobs) == 1 and not scattered:
            self.jobs.append(_into(jobs[0], gradient))
            return
        for part in scattered:
            lone = tuple(over for over in part.scope if counter_of(over).attr in part.place.free or fits_a_grid(over))
            depends = frozenset().union(*(over.free for over in lone))
            ranges = tuple(over for over in part.scope if over in lone or counter_of(over).attr in depends)
            jobs.append(Job(Store(part.place, owners.summed(part, ranges), TRUE), tuple(map(with_limits, ranges))))
        wide = build.computed_in(gradient.dtype)
        total = gradient if wide == gradient.dtype else Tensor(f"{gradient.name}Sum", wide, gradient.shape)
        self.jobs += [_into(job, total, adds=True) for job in jobs]
        if total is not gradient:
            self.jobs.append(_filled(gradient, total))

    def with_stored(self, value: Node, scope: Scope, parallel: Scope) -> Node:
        """With loads for its dear parts that are the same for all steps of one of the `parallel` ranges."""
        visible = {counter_of(over).attr for over in scope}
        grid = {counter_of(over).attr for over in parallel}
        operands = {_unmoved(arg) for node in walk([value]) if node.op == "dot" for arg in node.args}
        given: dict[Node, Node] = {}

        def enters(node: Node) -> bool:
            if node.free >= grid or not node.free <= visible or node.op in (*_MOVES, "sums", "loop"):
                return True
            dear = [arg for arg in node.args if _is_dear(arg)]
            is_operand = node in operands and node.op != "load" and contains(node, "load")
            is_product = is_operand and any(node.free < user.free for user in users(node))
            is_spread = node.is_elementwise and not is_product and all(arg.shape != node.shape for arg in dear)
            if node.dtype.is_float and (is_product or _is_dear(node)) and not is_spread:
                given[node] = self.store(node, scope)
            return node not in given

        def users(operand: Node) -> Iterator[Node]:
            return (node for node in walk([value]) if node.op == "dot" and operand in map(_unmoved, node.args))

        for _ in walk([value], enters):
            pass
        return substitute(value, given)

    def store(self, node: Node, scope: Scope) -> Node:
        if node not in self.stored:
            names = [own.name for own in walk([node]) if own.name and own.name.startswith("d_")]
            name = node.name or (node.op == "convert" and node.args[0].name) or ["d_value", *names][-1]
            if (held := temporary(title(name), node.dtype, node.shape, node.free, scope)) is None:
                return node
            ranges = tuple(map(with_limits, held.ranges))
            own = tuple(over for over in held.ranges if counter_of(over).attr in node.free)
            value = self.with_stored(node, held.ranges, own)
            self.jobs.append(Job(Store(held.place, held.stored(value), TRUE), ranges))
            self.stored[node] = held.loaded(node.dtype)
        return self.stored[node]

    def launches(self, gradients: Sequence[Tensor]) -> list[Launch]:
        """Jobs with the same ranges share a kernel, unless one needs what the other stores."""
        writers: dict[Tensor, list[Job]] = {}
        for job in self.jobs:
            writers.setdefault(job.store.tensor, []).append(self.partial_sums.strided(job))

        @functools.cache
        def before(job: Job) -> list[Job]:
            reads = reads_of([*job.ranges, *job.store.nodes])
            adders = writers[job.store.tensor] if job.store.adds else [job]
            return [*(other for tensor in reads for other in writers.get(tensor, ())), *adders[: adders.index(job)]]

        @functools.cache
        def depth(job: Job) -> int:
            return 1 + max(map(depth, before(job)), default=0)

        needed = [job for gradient in gradients for job in writers.get(gradient, ())]
        for job in needed:  # it grows meanwhile
            needed += [other for other in before(job) if other not in needed]
        launches, positions = list[Launch](), dict[Job, int]()
        is_read = {other for job in needed for other in before(job)}
        for job in sorted(needed, key=lambda job: (job not in is_read, depth(job) * (1 if job in is_read else -1))):
            grid = tuple(over for over in job.ranges if fits_a_grid(over))[: len(GRID_AXES)]
            earliest = 1 + max((positions[other] for other in before(job)), default=-1)
            fitting = (at for at in range(earliest, len(launches)) if set(launches[at].grid) == set(grid))
            positions[job] = at = (min if job in is_read else max)(fitting, default=len(launches))
            launches += [Launch(grid)] if at == len(launches) else []
            loops = (*(over for over in job.ranges if over not in grid), *job.store.loops)
            launches[at].stores.append(replace(job.store, loops=loops))
            launches[at].tiles.update(job.tiles)
        return [self.unstrided(launch) for launch in launches]

    def unstrided(self, launch: Launch) -> Launch:
        """One that has ended up with no partial sums gets its whole grid back."""
        sizes = [size for store in launch.stores for size in store.tensor.shape]
        for stride in filter(None, self.partial_sums.strides.values()):
            if stride.parts in launch.grid and stride.parts.args[2] not in sizes:
                grid = tuple(stride.over if over is stride.parts else over for over in launch.grid)
                return Launch(grid, [replace(store, loops=store.loops[1:]) for store in launch.stores], launch.tiles)
        return launch


def _unmoved(node: Node) -> Node:
    return _unmoved(node.args[0]) if node.op in _MOVES else node


def _is_dear(node: Node) -> bool:
    return any(part.op in ("fold", "loop", "dot", "reduce") for part in walk([node], lambda part: part.op != "load"))


def _has_loop_of_dots(value: Node) -> bool:
    return any(node.op in ("fold", "loop") and contains(node, "dot") for node in walk([value]))


def _into(job: Job, tensor: Tensor, adds: bool = False) -> Job:
    place = build.place(tensor, job.store.place.args)
    return replace(job, store=Store(place, build.convert(job.store.value, tensor.dtype), TRUE, adds=adds))


def _filled(target: Tensor, source: Tensor | None) -> Job:
    """With the source's elements or with zeros, in tiles of the last two axes."""
    ranges = []
    for axis, extent in enumerate(target.shape, -len(target.shape)):
        size = build.symbol(Symbol("", "size", True, size=build.const(256 if axis == -1 else 8)))
        step = size if axis >= -2 and extent is not ONE else ONE
        name = {-1: "n", -2: "m"}.get(axis, "i")
        ranges.append(build.loop_range(build.var(Symbol(name, "counter", True)), ZERO, extent, step))
    cuts = [build.span(over.args[0], over.args[3]) for over in ranges]
    place = build.place(target, cuts)
    value = build.load(build.place(source, cuts)) if source else build.full(0, target.dtype, place.shape)
    return Job(
        Store(place, build.convert(value, target.dtype), TRUE),
        tuple(sorted(ranges, key=lambda over: over.args[3] is ONE)),
    )
