"""Reverse mode: carries cotangents from the loss back to the loads.

The body of a sum is differentiated once, for any iteration, since its cotangent is the same in all of them. What
reaches a load is a *contribution* to its tensor's gradient, for each step of each range around it. What reaches a value
from before the loop is summed over the loop, and goes on from there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.gradients import build, masks, rules, saving
from phobos.gradients.build import TRUE, ZERO
from phobos.gradients.nodes import Node, Store, Symbol, Tensor, loop_parts, refusal, walk
from phobos.gradients.ranges import count_of, counter_of, new_counter
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.rules import Cotangent
from phobos.gradients.scans import scan_rule
from phobos.gradients.shapes import ONE, long_axes
from phobos.gradients.temporaries import temporary, title

EXTREMES = ("max", "min", "maximum", "minimum")
Scope = tuple[Node, ...]  # ranges, from the outermost
Pending = dict[Node, list[Cotangent]]


@frozen
class Contribution:
    """To the gradient of the place's tensor, it adds `value` there once for each step of each range."""

    place: Node
    value: Node
    scope: Scope


@frozen
class Job:
    """A store for each step of each range. No two of them touch one element, unless they add."""

    store: Store
    ranges: Scope
    tiles: tuple[tuple[Node, int], ...] = ()  # the sizes that it has no choice of


def summed_over(over: Node, value: Node) -> Node:
    """What is the same in all iterations comes after the loop: a factor, a mask, and the sum of a vector."""
    counter = counter_of(over).free
    rest, scalar = rules.scalar_factor(value)
    if scalar and not scalar.free & counter:
        return rules.scaled(summed_over(over, rest), scalar)
    if value.op == "mul" and value.args[0].op in ("dot", "fold") and value.args[0].shape == value.shape:
        term, factor = value.args
        if not factor.free & counter and masks.is_finite(factor):
            return build.mul(summed_over(over, term), factor)

    def is_masked(node: Node) -> bool:
        return node.op == "select" and build.number_of(node.args[2]) == 0 and not node.args[0].free & counter

    if is_masked(value):
        return build.select(value.args[0], summed_over(over, value.args[1]), value.args[2])
    if value.op == "reduce" and value.attr[0] == "sum" and not long_axes(value.shape) and is_masked(value.args[0]):
        return build.reduce("sum", summed_over(over, value.args[0]), value.attr[1])
    return build.fold("sum", over, value)


class Reverse:
    def __init__(
        self, wanted: Collection[Tensor], cotangents: Mapping[Tensor, Tensor], is_for_carries: bool = False
    ) -> None:
        """One that `is_for_carries` makes the body of a loop that runs backwards, and its contributions are dropped."""
        self.wanted, self.cotangents, self.is_for_carries = wanted, cotangents, is_for_carries
        self.value = saving.values()
        self.contributions: list[Contribution] = []
        self.jobs: list[Job] = []
        self.active: dict[Node, bool] = {}

    def is_active(self, root: Node) -> bool:
        """Whether its derivative by a wanted tensor may be other than zero."""
        for node in walk([root], lambda node: node not in self.active):
            if node not in self.active:
                self.active[node] = self._is_active(node)
        return self.active[root]

    def _is_active(self, node: Node) -> bool:
        if node.op in ("load", "get"):
            return node.args[0].attr in self.wanted
        if node.op == "bitcast" and self.active[node.args[0]]:
            raise refusal(node.site, "the bits of a number have no derivative", "put `stop_gradient` around it")
        if node.op == "result" and node.args[0].op == "sums":
            return self.active[node.args[0].args[1 + node.attr]]
        if node.op in ("sums", "loop"):
            return any(self.active[arg] for arg in node.args)
        if not node.dtype.is_float or node.op in ("stop_gradient", "place"):
            return False
        return node.op == "var" or any(self.active[arg] for arg in node.args[: 1 if node.op == "known" else None])

    def run(
        self, seeds: Iterable[tuple[Node, Cotangent]], scope: Scope, bound: frozenset[Symbol] | None = None
    ) -> Pending:
        """Gives the cotangents of the carries among `bound`, and of the nodes that depend on none of those."""
        pending: Pending = {}
        results: dict[Node, dict[int, Cotangent]] = {}

        def send(parts: Iterable[tuple[Node, Cotangent]]) -> None:
            for node, d in parts:
                if self.is_active(node) and build.number_of(d.value) != 0 and build.FALSE not in d.mask:
                    pending.setdefault(node, []).append(rules.summed_to(d, node.shape))

        send(seeds)
        for node in reversed(list(walk(list(pending)))):
            if node in results:
                send((self.sums if node.op == "sums" else self.recurrence)(node, results.pop(node), scope))
            if node not in pending or node.op == "var" or (bound is not None and not node.free & bound):
                continue
            d = rules.merged(pending.pop(node))
            if node.name:
                (d.value if d.value.op == "neg" else rules.scalar_factor(d.value)[0]).named(f"d_{node.name}")
            if node.op == "result":
                results.setdefault(node.args[0], {})[node.attr] = d
            else:
                send(self.step(node, d, scope))
        return pending

    def step(self, node: Node, d: Cotangent, scope: Scope) -> rules.Parts:
        if node.op == "sink":
            place, _, guard = map(self.value, node.args)
            place = build.place(self.cotangents[place.attr], place.args)
            seed = Cotangent(
                build.widened(build.load(place)), masks.joined(masks.inside(place), masks.conditions(guard))
            )
            factor = build.convert(d.value, seed.value.dtype)
            yield node.args[1], Cotangent(seed.times(factor).value, masks.joined(seed.mask, d.mask))
        elif node.op in ("load", "get"):
            place = self.value(node.args[0])
            window = [test for test in masks.inside(place) if test not in masks.inside(place, False)]
            value = masks.masked(d.value, masks.joined(d.mask, window), masks.inside(place, False))
            self.contributions.append(Contribution(place, build.broadcast(value, place.shape), scope))
        elif node.op in EXTREMES or (node.op == "reduce" and node.attr[0] in ("max", "min")):
            for part, share in rules.extreme(node, d, self.value):
                if part.op == "fold" and part.attr in ("max", "min") and self.is_active(part):
                    yield from self.running_extreme(part, share, self.value(node), scope)
                else:
                    yield part, share
        elif node.op == "known":
            if node.args[0].is_elementwise:  # its own rule takes the saved value too
                self.value.done[node.args[0]] = self.value(node)
            yield node.args[0], d
        elif node.op == "scan" and node.attr[0] != "sum":
            yield from scan_rule(node, d, self.value, self.derivatives)
        elif node.is_elementwise:
            yield from rules.elementwise(node, d, self.value, self.is_active)
        else:
            yield from rules.structural(node, d, self.value)

    def derivatives(self, result: Node, by: frozenset[Symbol]) -> Pending:
        return self.run([(result, Cotangent(build.const(1, build.computed_in(result.dtype))))], (), by)

    def leave(self, over: Node, outer: Pending) -> rules.Parts:
        """The cotangents of values from before a loop, summed over it."""
        for node, parts in outer.items():
            d = rules.merged(parts).settled(lambda test: bool(test.free & counter_of(over).free))
            yield node, Cotangent(summed_over(over, d.value), d.mask)

    def renamed(self, over: Node) -> tuple[Node, Rewriter]:
        """A counter of its own, since a backward iteration may also recompute the whole loop."""
        rename = Rewriter({counter_of(over): new_counter(counter_of(over))})
        return self.value(rename(over)), rename

    def sums(self, loop: Node, given: dict[int, Cotangent], scope: Scope) -> rules.Parts:
        over, rename = self.renamed(loop.args[0])
        seeds = [(rename(loop.args[1 + at]), Cotangent(d.settled().value, d.mask)) for at, d in sorted(given.items())]
        yield from self.leave(over, self.run(seeds, (*scope, over), counter_of(over).free))

    def running_extreme(self, fold: Node, d: Cotangent, best: Node, scope: Scope) -> rules.Parts:
        over, rename = self.renamed(fold.args[0])
        seeds: list[tuple[Node, Cotangent]] = []
        for part, share in rules.share(rename(fold.args[1]), d, best, self.value, fold.attr):
            if part.op == "fold" and part.attr == fold.attr:
                seeds += self.running_extreme(part, share, best, (*scope, over))
            else:
                seeds.append((part, share))
        yield from self.leave(over, self.run(seeds, (*scope, over), counter_of(over).free))

    def recurrence(self, loop: Node, given: dict[int, Cotangent], scope: Scope) -> rules.Parts:
        """One launch runs backwards, and stores the carries' cotangents. With those the iterations are independent."""
        forward, carries, firsts, nexts = loop_parts(loop)
        floats = [at for at, carry in enumerate(carries[:-1]) if carry.dtype.is_float]
        back, others = self.backwards(loop, floats, given, scope)
        yield from ((firsts[at], Cotangent(build.result(back, position))) for position, at in enumerate(floats))
        if self.is_for_carries:
            yield from ((node, Cotangent(build.result(back, at))) for at, node in enumerate(others, len(floats)))
            return
        number = build.var(Symbol("step", "counter", is_natural=True))
        over = build.loop_range(number, ZERO, count_of(self.value(forward)), ONE).named(None, loop.site)
        depends, held = loop.free | back.free | number.free, {}
        for at, state in zip(floats, loop_parts(back)[1], strict=False):
            dtype = _checkpoint_type(carries[at], nexts)
            if (place := temporary(title(state.attr.name), dtype, state.shape, depends, (*scope, over))) is None:
                reason = "the sizes of the tensors give no bound on this loop's iterations"
                raise refusal(loop.site, reason, "bound it by an extent, as in `range(0, min(n, L))`")
            where = substitute(place.place, {number: counter_of(back.args[0])})
            self.jobs.append(Job(Store(where, place.stored(state), TRUE, (back,), site=loop.site), place.ranges[:-1]))
            held[at] = place.loaded(state.dtype)
        outer = self.iteration(loop, over, held, given, scope)
        yield from self.leave(over, {node: parts for node, parts in outer.items() if node not in carries})

    def backwards(
        self, loop: Node, floats: Sequence[int], given: dict[int, Cotangent], scope: Scope
    ) -> tuple[Node, list[Node]]:
        """The loop that carries the cotangents of these carries, from the last iteration to the first.

        Inside another such loop it also adds up those of some values from before it, which it lists.
        """
        forward, carries, _, _ = loop_parts(loop)
        done = build.var(Symbol("step", "counter", is_natural=True, is_falling=True))
        over = build.loop_range(done, ZERO, count_of(self.value(forward)), ONE)
        states = {at: _state(carries[at], carries[at].attr.name) for at in floats}
        inner = Reverse(self.wanted, self.cotangents, is_for_carries=True)
        inner.value, inner.active = self.value, self.active
        found = inner.iteration(loop, over, states, given, scope)
        outer = {node: rules.merged(parts).settled().value for node, parts in found.items()}
        lasts = [given[at].settled().value if at in given else None for at in floats]
        earlier = [outer.pop(carries[at], None) for at in floats]
        others = [node for node in outer if self.is_for_carries and any(own.kind == "carry" for own in node.free)]
        sums = [_state(node, node.name or "value") for node in others]
        lasts += [None] * len(sums)
        earlier += [build.add(total, outer[node]) for total, node in zip(sums, others, strict=True)]
        every = [*states.values(), *sums]
        return build.loop(over, every, [*map(_fitted, lasts, every)], [*map(_fitted, earlier, every)]), others

    def iteration(
        self, loop: Node, over: Node, after: Mapping[int, Node], given: dict[int, Cotangent], scope: Scope
    ) -> Pending:
        """`over` numbers the iterations, and `after` has the cotangents of the carries' next values."""
        forward, carries, _, nexts = loop_parts(loop)
        counter, low, _, step = self.value(forward).args[:4]
        rename = Rewriter({counter: build.add(low, build.mul(counter_of(over), step)).named(counter.attr.name)})
        seeds = [(rename(nexts[-1]), given[len(carries) - 1])] if len(carries) - 1 in given else []
        seeds += [(rename(nexts[at]), Cotangent(value)) for at, value in after.items()]
        return self.run(seeds, (*scope, over), counter_of(over).free | {carry.attr for carry in carries})


def _state(like: Node, name: str) -> Node:
    return build.var(Symbol(f"d_{name}", "cotangent"), build.computed_in(like.dtype), like.shape)


def _fitted(value: Node | None, like: Node) -> Node:
    value = value or build.const(0, like.dtype)
    return build.broadcast(value, like.shape) if like.shape else build.element(value)


def _checkpoint_type(carry: Node, nexts: Iterable[Node]) -> DType:
    """The carry's cotangent is stored as the carry is, which is as its dots see it."""
    known = next((node for node in walk(nexts) if node.op == "known" and node.args[0] is carry), None)
    loads = [node for node in walk(known.args[1:]) if node.op == "load"] if known else []
    return loads[0].dtype if loads else carry.dtype
