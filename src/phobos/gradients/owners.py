"""Gives each element of a gradient one CTA, its *owner*, which adds up all that the element gets.

The counters that a slice depends on become the grid, and the others become loops. Where several steps share elements,
or several reads do, the slice is turned round first, so that the owner's position gives the steps:

    X[l + tap - 3 :+ BL]        the owner of  p :+ BL  takes  l = p - tap + 3  for each tap
    K[.., h / (H / G), :]       the owner of  g  takes each h in range(g * (H / G), (g + 1) * (H / G))
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from phobos.frozen import frozen
from phobos.gradients import build, masks, nodes, rules
from phobos.gradients.build import NONE, TRUE, ZERO
from phobos.gradients.integers import Poly, at_least_zero, extreme, poly, proves
from phobos.gradients.nodes import Node, Store, Symbol, contains, is_launch_constant
from phobos.gradients.overlaps import undetermined
from phobos.gradients.ranges import bounds_of, counter_of, farthest, is_short, is_tiled, step_of, with_limits
from phobos.gradients.reverse import Contribution, Job, Scope, summed_over
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.shapes import ONE, long_axes
from phobos.gradients.temporaries import lower_name


def owned_by(part: Contribution) -> Scope:
    return tuple(over for over in part.scope if counter_of(over).attr in part.place.free)


def has_owners(part: Contribution) -> bool:
    """Whether the counters in its slice, as they are, tell its elements apart."""
    owners = owned_by(part)
    bounds = [bound for over in owners for bound in over.args[1:3]]
    is_closed = all(bound.free <= part.place.free and not contains(bound, "get", "load") for bound in bounds)
    return is_closed and all(cut.op == "span" for cut in part.place.args) and not undetermined(part.place, owners)


def summed(part: Contribution, owners: Scope) -> Node:
    """Its value, summed over the other ranges. Each loop gets the limits that can be tested there."""
    limits = [limit for over in part.scope for limit in over.args[4:]]
    others, value = [over for over in part.scope if over not in owners], part.value
    if not any(over.free & counter_of(other).free for over in map(with_limits, others) for other in others):
        others.sort(key=lambda over: step_of(over).op != "const")  # the loop that feeds the dots is innermost
    visible = frozenset(counter_of(over).attr for over in part.scope)
    for over in reversed(others):
        own = [limit for limit in limits if counter_of(over).attr in limit.free and limit.free <= visible]
        value, visible = summed_over(with_limits(over, own), value), visible - counter_of(over).free
    return value


def job_of(parts: Sequence[Contribution]) -> Job:
    """Of contributions with one slice and the same owners."""
    counters = [counter_of(over) for over in owned_by(parts[0])]
    values = [summed(part, tuple(over for over in part.scope if counter_of(over) in counters)) for part in parts]
    for rest, _ in map(rules.scalar_factor, values):
        rest.named(lower_name(parts[0].place.attr.name) if rest.op == "fold" else None)
    return Job(Store(parts[0].place, build.total(values), TRUE), tuple(map(with_limits, owned_by(parts[0]))))


def within_bounds(part: Contribution) -> Contribution:
    """With its slice cut off at the end of each tiled range, where it would only store zeros."""
    cuts = list(part.place.args)
    for over in filter(is_tiled, owned_by(part)):
        for axis, cut in enumerate(cuts):
            start, length, step, low, high = cut.args
            end = poly(start).replaced({counter_of(over): poly(over.args[2])})
            if length is step_of(over) and step is ONE and not proves(end - part.place.attr.shape[axis]):
                end_node = end.node if high is NONE else extreme("min", [high, end.node])
                cuts[axis] = build.span(start, length, step, low, end_node)
    return replace(part, place=build.place(part.place.attr, cuts))


@frozen
class _Walk:
    """How a slice moves along one axis of its tensor."""

    kind: str  # `one` or `fixed` if it stays; else `point`, `tile` of any size, or `block` of the forward kernel's
    key: Hashable = None  # what two slices must agree on to have one owner
    over: Node | None = None  # the range that the owner's position gives


def _walk(part: Contribution, axis: int, used: Sequence[Node | None]) -> _Walk | None:
    cut = part.place.args[axis]
    if cut.op != "span":
        return None
    start, length, step = cut.args[:3]
    form = poly(start)
    ranges = [over for over in part.scope if over not in used and counter_of(over).attr in start.free]
    if any(contains(over.args[1], "get", "load") for over in ranges):
        return None
    if not start.free and not contains(start, "get"):
        return _Walk("one" if length is ONE else "fixed", (form, poly(length), step))
    for over in sorted(ranges, key=is_short):
        innermost = part.scope.index(ranges[-1])
        if any(counter_of(over).attr in other.free for other in part.scope[: innermost + 1]):
            continue  # its value would depend on a counter whose bounds depend on it
        slope, rest = form.split(counter_of(over)) or (poly(0), form)
        if is_tiled(over) and length is step_of(over) and slope == step and proves(slope - 1):
            return _Walk("tile", slope, over)
        if length is ONE and slope.constant:
            return _Walk("point", None, over)
        is_block = step is ONE and slope * step_of(over) == length and not is_tiled(over)
        if is_block and _is_multiple(rest + slope * over.args[1], poly(length), part.scope):
            return _Walk("block", poly(length), over)
    return _Walk("point") if length is ONE and not (ranges and contains(start, "get")) else None


def _is_multiple(form: Poly, length: Poly, scope: Scope) -> bool:
    for over in reversed(scope):
        if (parts := form.split(counter_of(over))) and parts[0].terms:
            if is_tiled(over) or (parts[0] * step_of(over)).over(length) is None:
                return False
            form = parts[1] + parts[0] * over.args[1]
    return form.over(length) is not None


def walks_of(part: Contribution) -> list[_Walk] | None:
    """None if the slice cannot be turned round, as when the data gives its position."""
    walks: list[_Walk] = []
    for axis in range(len(part.place.args)):
        if (walk := _walk(part, axis, [walk.over for walk in walks])) is None:
            return None
        walks.append(walk)
    return walks


def _fits(walk: _Walk, owner: _Walk, length: Node) -> bool:
    """Whether an owner of that kind can take this slice. One element at a known position fits into any tile."""
    is_lone = length is ONE and walk.over is None
    takes_any_size = (walk.kind, owner.kind) == ("tile", "block") and walk.key == 1
    return (walk.kind, walk.key) == (owner.kind, owner.key) or (is_lone and owner.kind != "one") or takes_any_size


def _demands(part: Contribution) -> tuple[int, int]:
    """The part that asks most of an owner makes it, and the others try to fit in."""
    blocks = sum(walk.kind == "block" for walk in walks_of(part) or ())
    return len(long_axes(part.place.shape)) + len(owned_by(part)), blocks


class Owners:
    """Makes the ranges of owners. Gradients that are laid out alike get the same ones, and so can share a kernel."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Node] = {}

    def groups(self, parts: Sequence[Contribution]) -> list[list[Contribution]]:
        """The parts, turned round. Those of one group have one slice."""
        found: list[tuple[list[_Walk], list[Contribution]]] = []
        for part in sorted(parts, key=_demands, reverse=True):
            walks, lengths = walks_of(part) or [], [build.length_of(cut) for cut in part.place.args]
            group = next((own for first, own in found if all(map(_fits, walks, first, lengths))), None)
            if group is None:
                found.append((walks, group := []))
            group.append(part)
        return [self.turned(walks, group) for walks, group in found]

    def turned(self, walks: list[_Walk], group: list[Contribution]) -> list[Contribution]:
        owners = [self.owner(walk, axis, group) for axis, walk in enumerate(walks)]
        place = build.place(group[0].place.attr, [cut for cut, _ in owners])
        return [_turned(part, place, [ranges for _, ranges in owners]) for part in group]

    def owner(self, walk: _Walk, axis: int, group: list[Contribution]) -> tuple[Node, Scope]:
        """Its cut of one axis, and the ranges in that."""
        cut, extent = group[0].place.args[axis], group[0].place.attr.shape[axis]
        start, length, step = cut.args[:3]
        if walk.kind in ("one", "fixed"):
            return build.span(start, length, step), ()
        if (over := walk.over) and start is counter_of(over) and over.args[1] is ZERO and poly(over.args[2]) == extent:
            # The range serves as it is, unless another part has it in some other role.
            others = [part for part in group if part.place.args[axis].args[0] is not start]
            roots = [node for part in others for node in (part.value, *part.scope)]
            if not ({start, length} - {ONE}) & set(nodes.walk(roots)):
                return build.span(start, length), (with_limits(over),)
        name = start.name or (counter_of(over).attr.name if over else "at")
        key = axis, poly(extent), walk.kind, walk.key
        if key not in self.made:
            size = build.symbol(replace(length.attr)) if walk.kind == "tile" else length
            end = build.cdiv(extent, step)
            counter = build.var(Symbol(name, "counter", True, below=end if size is ONE else None))
            self.made[key] = build.loop_range(counter, ZERO, end, size)
        over = self.made[key]
        if step is ONE or length is ONE:
            return build.span(counter_of(over), step_of(over)), (over,)
        phase = self.made.setdefault(
            (*key, "phase"), build.loop_range(build.var(Symbol("phase", "counter", True, below=step)), ZERO, step, ONE)
        )
        return build.span(build.add(build.mul(counter_of(over), step), counter_of(phase)), step_of(over), step), (
            over,
            phase,
        )


def _turned(part: Contribution, place: Node, owners: list[Scope]) -> Contribution:
    walks = walks_of(part)
    assert walks is not None
    scope, starts = list(part.scope), [cut.args[0] for cut in part.place.args]
    tests, limits = list[Node](), [limit for over in scope for limit in over.args[4:]]
    value = build.with_axes_moved(part.value, _moves(part.place, place))
    for axis, (walk, ranges) in enumerate(zip(walks, owners, strict=True)):
        at, length = place.args[axis].args[:2]
        start, counters = starts[axis], [counter_of(over) for over in scope]
        if walk.over is None:
            if length is not ONE and part.place.args[axis].args[1] is ONE:
                tests.append(build.apply("eq", masks.positions(place)[axis], start))
            elif walk.kind == "point" or ranges:
                tests += [] if _narrow(scope, start, at) else [build.apply("eq", at, start)]
                value = substitute(value, {start: at}) if start.op == "div" else value
            first = next((counters.index(counter) for counter in counters if counter.attr in start.free), len(scope))
            scope[first:first] = ranges
            continue
        position = counters.index(counter_of(walk.over))
        over, counter = scope[position], counters[position]
        scope[position : position + 1] = ranges
        if start is at and counter is at:
            continue
        slope, rest = poly(start).split(counter) or (poly(1), poly(0))
        gap = poly(at) - rest
        if (whole := gap.over(slope)) is None:
            whole = poly(build.div(gap.node, slope.node))
            tests += [] if walk.kind == "block" else [build.apply("eq", build.apply("rem", gap.node, slope.node), ZERO)]
        given = {counter: whole.node.named(counter.attr.name)}
        if walk.kind == "tile":
            given[step_of(over)] = length
            along = build.iota(build.walkers_of(place)[axis], length)
            tests += [at_least_zero(bound) for bound in bounds_of(over, whole + along)]
            if any(_takes_leaps(other, whole) for other in scope):
                limits += [bound.node for bound in bounds_of(over, whole + along)]
        else:
            limits += [bound.node for bound in bounds_of(over, whole)]
            if over.args[2].free and (end := farthest(poly(over.args[2]), part.scope)):
                limits.append((poly(end) - 1 - whole).node)
            tests += [at_least_zero(bound) for bound in bounds_of(over, whole)]
            if walk.kind == "point" and step_of(over) is not ONE:
                tests.append(build.apply("eq", build.apply("rem", (whole - over.args[1]).node, step_of(over)), ZERO))
        rewriter = Rewriter(given, lambda old, new: _tidied(new) if old.op == "span" else new)
        value, starts, tests = rewriter(value), [*map(rewriter, starts)], [*map(rewriter, tests)]
        scope, limits = [own if own in ranges else rewriter(own) for own in scope], [*map(rewriter, limits)]

    tests = [test for test in tests if not _skip_steps(scope, test, place.free)]
    mask = masks.joined(*map(masks.conditions, tests))
    mask = tuple(test for test in mask if not masks.implies(masks.inside(place), test))
    guard = build.all_of(test for test in mask if not test.shape)
    reads = Rewriter(
        change=lambda old, new: build.get(new.args[0], build.all_of([guard, new.args[1]])) if new.op == "get" else new
    )
    value = masks.masked(build.broadcast(reads(value), place.shape), mask)
    scope = [with_limits(over) for over in scope]
    return Contribution(place, value, (*scope[:-1], with_limits(scope[-1], limits)) if scope else ())


def _takes_leaps(over: Node, position: Poly) -> bool:
    """Whether it is a long loop that moves the position by whole chunks, of which an owner then meets only a few."""
    parts = position.split(counter_of(over))
    return bool(parts and abs(parts[0].constant or 0) > 1 and not is_short(over) and not is_tiled(over))


def _tidied(cut: Node) -> Node:
    return build.span(poly(cut.args[0]).node, *cut.args[1:])


def _moves(old: Node, new: Node) -> dict[int, int]:
    return {along: build.walkers_of(new)[axis] for axis, along in build.walkers_of(old).items()}


def _narrow(scope: list[Node], start: Node, at: Node) -> bool:
    """Cuts a range down to the steps at which `start`, which is `counter * a / b`, is `at`."""
    if start.op != "div" or not is_launch_constant(divisor := start.args[1]) or not proves(poly(divisor)):
        return False
    for position, over in enumerate(scope):
        counter, low, high, step = over.args[:4]
        slope, rest = poly(start.args[0]).split(counter) or (poly(0), poly(1))
        if rest == 0 and low is ZERO and step is ONE and is_launch_constant(slope.node) and proves(slope):
            first, last = (build.cdiv(build.mul(edge, divisor), slope.node) for edge in (at, build.add(at, ONE)))
            scope[position] = build.loop_range(counter, first, build.apply("min", last, high), ONE)
            return True
    return False


def _skip_steps(scope: list[Node], test: Node, owned: frozenset[Symbol]) -> bool:
    """Gives a loop only the steps that pass a test such as `(at - tap) % 2 == 0`, which a strided slice leaves."""
    if test.op != "eq" or test.args[0].op != "rem" or test.args[1] is not ZERO:
        return False
    form, period = poly(test.args[0].args[0]), poly(test.args[0].args[1]).constant or 0
    for position, over in enumerate(scope):
        counter, low, high, step = over.args[:4]
        slope, rest = form.split(counter) or (poly(0), form)
        if (
            period > 1
            and step is ONE
            and slope.constant in (1, -1)
            and counter.attr not in owned
            and rest.free <= owned
        ):
            # How far the first such step is from `low`. Each factor is taken modulo the period, and so is not negative.
            gap = Poly({atoms: n % period for atoms, n in (rest * slope * -1 - low).terms.items()})
            if proves(gap):
                first = build.add(low, build.apply("rem", gap.node, build.const(period)))
                scope[position] = build.loop_range(counter, first, high, build.const(period))
                return True
    return False
