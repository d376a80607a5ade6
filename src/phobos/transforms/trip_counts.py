"""Works out a loop's trip count in advance, where tests on its counter end it or skip its iterations.

    for k in range(0, K, 64):              while true:                   for k in range(0, min(K, end), 64):
        if k < end: work(k)                    if k >= end: break    become      work(k)
                                               work(k); k += 64

Only then can the loop be prefetched and overlapped.

Needs: no side of a test wraps while the counter steps. A loop for which that cannot be proved stays as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.dtypes import I64
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import Loop, backward_slice, clone_ops, find, is_pure, operands_if, replace, terminator
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile
from phobos.ir.walking import blocks_of, post_order
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.loops import is_invariant

FARTHEST = 2**61  # so that no difference wraps
NEAR = Interval(-FARTHEST // 2, FARTHEST // 2)  # a number in here compares alike with one that stops at FARTHEST


@frozen
class _Test:
    """`high - low >= least`, where the difference grows by `slope` when the counter does by 1."""

    counter: SSAValue
    low: SSAValue
    high: SSAValue
    least: int
    slope: int


def find_trip_counts(job: Job) -> None:
    changed = False
    for loop in reversed([op for op in job.kernel.func.walk() if isinstance(op, Loop)]):
        if find(loop, ops.LoadOp):
            changed |= _drop_guard(job, loop) if isinstance(loop, scf.ForOp) else _drop_breaks(job, loop)
    if changed:
        canonicalize(job)


def _conjuncts(condition: SSAValue) -> list[tuple[SSAValue, bool]]:
    """The values, each with its truth, that together make the condition hold."""
    parts = [part for part in post_order([(condition, True)], _split) if not _split(part)]
    return [(value, truth) for value, truth in parts if constant_of(value) != truth]


def _split(part: tuple[SSAValue, bool]) -> list[tuple[SSAValue, bool]]:
    condition, truth = part
    if args := operands_if(condition, "not"):
        return [(args[0], not truth)]
    if isinstance(branch := condition.owner, scf.IfOp) and truth:  # `a && b`, with `b` computed only if `a` holds
        then, otherwise = (terminator(block).operands[0] for block in blocks_of(branch))
        if len(branch.results) == 1 and otherwise is branch.cond:
            return [(branch.cond, True), (then, True)]
    return [(arg, truth) for arg in operands_if(condition, "and" if truth else "or")]


def _tests(job: Job, loop: Loop, counter: SSAValue, parts: Sequence[tuple[SSAValue, bool]]) -> list[_Test] | None:
    """None unless each part compares indices whose difference is linear in the counter."""
    tests, bounds = [], Bounds(job.kernel, job.options)
    for condition, truth in parts:
        args, op = operands_if(condition, "lt", "le", "gt", "ge"), condition.owner
        if not args or not isinstance(op, ops.ElementwiseOp) or dtype_of(args[0]) != dtype_of(counter):
            return None
        low, high = args if (op.fn.data[0] == "l") == truth else args[::-1]
        least, gap = int((op.fn.data[1] == "t") == truth), bounds.modular(high) - bounds.modular(low)
        atoms = [atom for side in args for atom in bounds.modular(side).terms]
        others = [atom for atom in atoms if atom is not counter and not isinstance(atom, str)]
        fixed = [*((atom, None) for atom in others), *((arg, counter) for arg in args)]
        if not all(is_invariant(job, loop, *pair) for pair in fixed):
            return None
        tests.append(_Test(counter, low, high, least, gap.terms.get(counter, 0)))
    return tests


def _moving_sides(bounds: Bounds, test: _Test) -> list[SSAValue]:
    return [side for side in (test.low, test.high) if test.counter in bounds.modular(side).terms]


def _never_wraps(bounds: Bounds, test: _Test) -> bool:
    """Whether the test's sides stay far from wrapping, for any value that the counter may have."""
    moving = _moving_sides(bounds, test)
    if not moving:
        return bounds.range(test.low) in NEAR or bounds.range(test.high) in NEAR
    return all(not bounds.may_wrap(side) and bounds.range(side) in NEAR for side in moving)


@frozen
class _Climb:
    """A falling test, as `rest + pace * counter <= limit`. For a side that sinks, both sides are negated."""

    rest: Affine
    pace: int
    limit: int  # at most
    first: Interval  # of the left side, in the first iteration


def _climb_of(bounds: Bounds, test: _Test, first: SSAValue) -> _Climb:
    (side,) = _moving_sides(bounds, test)
    sign, fixed = (1, bounds.range(test.high)) if side is test.low else (-1, -bounds.range(test.low))
    rest = bounds.modular(side) * sign + Affine.of(test.counter) * test.slope
    start, anything = bounds.range(rest - bounds.form(first) * test.slope), Interval.of(dtype_of(side))
    if start not in anything or -start not in anything:
        start = anything | -anything
    return _Climb(rest, -test.slope, fixed.high - test.least, start)


def _ends_before_wrapping(bounds: Bounds, tests: Sequence[_Test], first: SSAValue, step: int) -> bool:
    """Whether the tests end a `while` before one of their sides wraps, or its counter does.

    A side is at most one step beyond a limit that it has kept so far: its own, or that of a side not far behind it.
    """
    if not all(len(_moving_sides(bounds, test)) == 1 if test.slope else _is_fixed(bounds, test) for test in tests):
        return False
    climbs = [_climb_of(bounds, test, first) for test in tests if test.slope]
    top = min(Interval.of(dtype_of(first)).high, NEAR.high)

    def is_held(rest: Affine, pace: int) -> bool:
        leads = [(rest - other.rest, other.limit) for other in climbs if other.pace == pace]
        return any(not lead.terms and 0 <= lead.constant <= top - limit - pace * step for lead, limit in leads)

    if not all(is_held(climb.rest, climb.pace) and climb.first in NEAR for climb in climbs):
        return False
    farthest = min(max(0, climb.limit - climb.first.low) // climb.pace for climb in climbs)
    return is_held(Affine(), 1) or bounds.range(first).high + farthest + 1 + step <= top


def _is_fixed(bounds: Bounds, test: _Test) -> bool:
    return not _moving_sides(bounds, test) and _never_wraps(bounds, test)


def _guard_of(body: Block) -> scf.IfOp | None:
    """The branch that holds all of an iteration's work, and does nothing if its condition fails."""
    work = [op for op in list(body.ops)[:-1] if not is_pure(op)]
    if len(work) != 1 or not isinstance(guard := work[0], scf.IfOp):
        return None
    return guard if len(guard.false_region.block.ops) == 1 else None


def _unless_skipped(guard: scf.IfOp | None, value: SSAValue, now: SSAValue) -> SSAValue | None:
    """What an iteration that the guard admits makes of a variable, if one that it skips leaves the variable alone."""
    if not guard:
        return value
    if value not in guard.results:
        return None
    then, otherwise = (terminator(block).operands[guard.results.index(value)] for block in blocks_of(guard))
    return then if otherwise is now else None


class _Edges:
    """Computes, before the loop and in `i64`, where tests change their truth."""

    def __init__(self, loop: Loop, first: SSAValue) -> None:
        self.loop, self.builder, self.dtype = loop, Builder.before(loop), dtype_of(first)
        self.start, self.first = first, self.wide(first)

    def apply(self, fn: str, *args: SSAValue | int) -> SSAValue:
        values = [self.builder.constant(arg, I64) if isinstance(arg, int) else arg for arg in args]
        return self.builder.elementwise(fn, *values)

    def wide(self, value: SSAValue) -> SSAValue:
        return self.builder.convert(value, I64)

    def distance(self, test: _Test, unit: int = 1) -> SSAValue:
        """From the first value to the first at which a falling test fails, or a rising one holds, in whole units."""
        mapping = {test.counter: self.start}
        clone_ops(self.builder, backward_slice(self.loop, [test.low, test.high]), mapping)
        low, high = (self.wide(mapping.get(side, side)) for side in (test.low, test.high))
        if self.dtype == I64:
            low, high = (self.apply("min", self.apply("max", side, -FARTHEST), FARTHEST) for side in (low, high))
        spare, pace = self.apply("sub", self.apply("sub", high, low), test.least), abs(test.slope) * unit
        if not pace:
            return self.apply("select", self.apply("lt", spare, 0), 0, FARTHEST)
        ahead = self.apply("add", spare, pace) if test.slope < 0 else self.apply("sub", pace - 1, spare)
        return self.apply("mul", self.apply("div", self.apply("max", ahead, 0), pace), unit)

    def least(self, distances: Sequence[SSAValue]) -> SSAValue:
        end = self.apply("add", self.first, reduce(partial(self.apply, "min"), distances))
        return end if self.dtype == I64 else self.apply("min", end, 2**31 - 1)


def _admit_all(guard: scf.IfOp) -> None:
    guard.operands[0] = Builder.before(guard).constant(1, dtype_of(guard.cond))


def _drop_guard(job: Job, loop: scf.ForOp) -> bool:
    (counter, *carried), guard, step = loop.body.block.args, _guard_of(loop.body.block), constant_of(loop.step)
    tests = _tests(job, loop, counter, _conjuncts(guard.cond)) if guard else None
    pairs = zip(terminator(loop.body.block).operands, carried, strict=True)
    if not (guard and tests and step) or not all(_unless_skipped(guard, value, now) for value, now in pairs):
        return False
    bounds = Bounds(job.kernel, job.options)
    if bounds.range(loop.lb) not in NEAR or not all(_never_wraps(bounds, test) for test in tests):
        return False
    edges = _Edges(loop, loop.lb)
    low, high = edges.first, edges.wide(loop.ub)
    for test in tests:
        edge = edges.apply("add", edges.first, edges.distance(test, int(step) if test.slope > 0 else 1))
        if test.slope > 0:
            low = edges.apply("max", low, edge)
        else:
            high = edges.apply("min", high, edge)
    if low is not edges.first:  # a start beyond the end may not fit the index, and then any empty range will do
        is_empty = edges.apply("ge", low, high)
        low, high = (edges.apply("select", is_empty, 0, edge) for edge in (low, high))
    loop.operands[0], loop.operands[1] = (edges.builder.convert(edge, edges.dtype) for edge in (low, high))
    _admit_all(guard)
    return True


def _drop_breaks(job: Job, loop: scf.WhileOp) -> bool:
    """The last carried value is the flag that a `break` clears."""
    before, body = blocks_of(loop)
    condition, *passed = terminator(before).operands
    entry = _conjuncts(condition)
    if not before.args or passed != list(before.args[:-1]) or (before.args[-1], True) not in entry:
        return False
    if not all(is_pure(op) or isinstance(op, scf.IfOp | scf.YieldOp | scf.ConditionOp) for op in before.walk()):
        return False
    entry.remove((before.args[-1], True))
    *nexts, goes_on = terminator(body).operands
    guard, late = _guard_of(body), _conjuncts(goes_on)
    early = _conjuncts(guard.cond) if guard else []
    if not all(part in late for part in early):  # it skips an iteration without ending the loop
        guard, early = None, []
    steps = [_unless_skipped(guard, value, now) for value, now in zip(nexts, body.args, strict=True)]
    if any(step is None and result.uses for step, result in zip(steps, loop.results, strict=True)):
        return False
    bounds = Bounds(job.kernel, job.options)
    for index, counter in enumerate(body.args):
        if is_tile(counter) or dtype_of(counter).kind != "int":
            continue
        step = bounds.difference(steps[index] or nexts[index], counter)
        groups = [
            _tests(job, loop, before.args[index], entry),
            _tests(job, loop, counter, early),
            _tests(job, loop, counter, [part for part in late if part not in early]),
        ]
        tests = [test for group in groups for test in group or ()]
        slopes = [test.slope for test in tests]
        will_fail = bool(slopes) and min(slopes) < 0 and max(slopes) <= 0  # some test falls, and none rises
        if None in groups or step.terms or step.constant <= 0 or not will_fail:
            continue
        if _ends_before_wrapping(bounds, tests, loop.operands[index], step.constant):
            _replace_by_for(loop, guard, index, step.constant, *(group or [] for group in groups))
            return True
    return False


def _replace_by_for(loop: scf.WhileOp, guard: scf.IfOp | None, index: int, step: int, *groups: list[_Test]) -> None:
    entry, early, late = groups
    (*firsts, starts), body = loop.operands, loop.after_region.block
    edges = _Edges(loop, firsts[index])
    builder = edges.builder
    # The iteration in which a late test fails is still made.
    distances = [*map(edges.distance, entry + early), *(edges.apply("add", edges.distance(t), step) for t in late)]
    high = edges.apply("select", starts, edges.least(distances), edges.first)
    counted = builder.loop(
        firsts[index], builder.convert(high, edges.dtype), builder.constant(step, edges.dtype), firsts
    )
    counted.attributes.update(loop.attributes)
    if guard:
        _admit_all(guard)
    counter, *carried = counted.body.block.args
    carried[index] = counter
    mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, carried, strict=True))
    work: list[Operation] = list(body.ops)[:-1]
    with builder.inside(counted.body.block):
        clone_ops(builder, work, mapping)
        builder.finish(*(mapping.get(value, value) for value in terminator(body).operands[:-1]))
    replace(loop, *counted.results)
