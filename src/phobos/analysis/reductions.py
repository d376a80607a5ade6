"""Finds the loops that only reduce, so that other CTAs could take over some of their iterations.

    var acc = first                    Such a loop has no effect but on what it carries, and nothing
    for k in range(0, K, 64):          that it carries is read in it, except to be added to. So its
        if k != skipped:               iterations may run in any CTAs, each of which starts from zero.
            acc += dot(a(k), b(k))
        top = max(top, f(k))           A running `max` or `min` is a reduction too.

So are a sum that such a maximum rescales, and a position that is chosen with it: see `followers.py`.
The order of a sum is open in the language. A conversion between two steps, as in `f16(f32(acc) + x)`, makes it no sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from functools import reduce

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.followers import Followers, find_followers
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.regions import may_run_before
from phobos.analysis.steps import picks_of
from phobos.contract import Formula
from phobos.frozen import frozen
from phobos.ir.builder import constant_of
from phobos.ir.editing import (
    Loop,
    closure,
    feeds_of,
    find,
    flows,
    in_loop,
    is_pure,
    operands_if,
    terminator,
)
from phobos.ir.formulas import to_formula
from phobos.ir.tile import flags, ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, memory_of
from phobos.ir.walking import access_of, enclosing, root_of

LONGEST_STEP = 2**29  # so that the length of a part cannot wrap
MOST_ROOMS = 8  # the reads that bound a loop whose length is not known


@frozen
class Reduction:
    loop: scf.ForOp
    combiners: tuple[str, ...]  # for each tile that it carries: `add`, `max` or `min`. A follower has `add`.
    iterations: Formula
    followers: Followers | None = None
    is_counted: bool = True  # or else `iterations` are the first CTA's, or as many as its tensors have room for

    @property
    def is_plain(self) -> bool:
        return self.is_counted and not self.followers


def worth_splitting(outcomes: Iterable[Reduction | Obstacle]) -> list[Reduction]:
    """The plain reductions, whose split pays on more grids. Without any, the others."""
    reductions = [found for found in outcomes if isinstance(found, Reduction)]
    return [found for found in reductions if found.is_plain] or reductions


def find_reductions(job: Job) -> dict[scf.ForOp, Reduction | Obstacle]:
    """Each outermost loop, with its reduction or with the reason why it is none."""
    return {loop: _reduction(job, loop) for loop in find(job.kernel.func, scf.ForOp) if not in_loop(loop)}


def _reduction(job: Job, loop: scf.ForOp) -> Reduction | Obstacle:
    if job.kernel.precise:
        return Obstacle("`@precise` keeps the order of its iterations", "remove `@precise`")
    if job.kernel.co_resident or job.effects.ctas_may_wait:
        return Obstacle("the kernel's CTAs may wait for each other", "split the loop over a grid axis yourself")
    if not all(map(is_tile, loop.results)) and not flags.VARYING.of(loop):
        return Obstacle(
            "it carries scalars, and only tiles are merged", "carry `[1, 1]` tiles, and choose with `where`"
        )
    if not all(map(only_reads, [*loop.walk(), *may_run_before([loop])])) or find(job.kernel.func, scf.WhileOp):
        reason = "the kernel has a `while`, or writes or synchronizes before this loop has ended"
        return Obstacle(reason, "use `for` loops alone, and write only after this one")
    combiners = [combiner_of(loop, index) for index in range(len(loop.results))]
    if followers := find_followers(loop, [index for index, combiner in enumerate(combiners) if not combiner]):
        combiners = [combiner or "add" for combiner in combiners]
        combiners[followers.leader] = followers.combiner
    if not combiners or None in combiners or any(map(flags.VARYING.of, (loop, *enclosing(loop)))):
        reason = "it carries something that is not a plain sum, maximum, minimum, online softmax or argmax of tiles"
        return Obstacle(
            reason, "give each range of the loop its own CTAs, and combine their results in a second kernel"
        )
    if _needs_earlier_loop(loop):
        return Obstacle("it needs the result of an earlier loop", "compute that in a kernel of its own")
    bounds = Bounds(job.kernel, job.options)
    length = bounds.range(loop.ub) - bounds.range(loop.lb) + bounds.range(loop.step)
    may_be_whole = followers and followers.signs  # one part may then take all of it, rounded up to a step
    fits = length in Interval.of(dtype_of(loop.lb)) or (bounds.never_negative(loop.lb) and not may_be_whole)
    counted = count_iterations(job, loop)
    iterations = counted or count_iterations(job, loop, of_first_cta=True) or _room_for_iterations(job, loop)
    if iterations is None or not fits:
        reason = "the launcher cannot count its iterations"
        return Obstacle(reason, "run it from 0 to a size of a tensor, in constant steps")
    return Reduction(loop, tuple(filter(None, combiners)), iterations, followers, counted is not None)


def find_resumable(job: Job) -> Reduction | None:
    """The kernel's one loop, if it has dots and another CTA could go on with it, given the tiles that it carries.

    It need not reduce, so it has no combiners.
    """
    loops = [op for op in job.kernel.func.walk() if isinstance(op, Loop) and not in_loop(op)]
    if len(loops) != 1 or not isinstance(loop := loops[0], scf.ForOp) or not find(loop, ops.DotOp):
        return None
    if not loop.results or not all(is_tile(value) and 8 <= dtype_of(value).bits <= 32 for value in loop.results):
        return None
    if job.kernel.co_resident or not all(map(only_reads, [*loop.walk(), *may_run_before([loop])])):
        return None
    iterations = count_iterations(job, loop)
    if iterations is None or not Bounds(job.kernel, job.options).never_negative(loop.lb):
        return None
    return Reduction(loop, (), iterations)


def count_iterations(job: Job, loop: scf.ForOp, of_first_cta: bool = False) -> Formula | None:
    """An estimate, if the bounds follow from the sizes of tensors. Unlike the kernel's arithmetic, it does not wrap."""
    sizes = {
        size: ["size", p.name, axis] for p in job.kernel.parameters[::-1] for axis, size in enumerate(p.shape or ())
    }
    workspaces = {workspace["name"] for workspace in job.workspaces}

    def extent(value: SSAValue) -> Formula | None:
        if of_first_cta and isinstance(value.owner, ops.ContextOp):
            return int(value.owner.field.data.startswith("blocks"))
        size = sizes.get(value.owner.extent.data) if isinstance(value.owner, ops.ExtentOp) else None
        return size if size and size[1] not in workspaces else None

    def quotient(dividend: SSAValue, left: Formula, right: Formula) -> Formula:
        return ["div", left, ["max", right, 1]]

    start, end = (to_formula(bound, extent, quotient) for bound in (loop.lb, loop.ub))
    step = constant_of(loop.step)
    if start is None or end is None or not isinstance(step, int) or not 0 < step <= LONGEST_STEP:
        return None
    return ["max", ["cdiv", ["sub", end, start], step], 0]


def _room_for_iterations(job: Job, loop: scf.ForOp) -> Formula | None:
    """How many steps the loop can take before one of its reads leaves a tensor, such as a row of a page table."""
    bounds, counter, step = Bounds(job.kernel, may_wrap=False), loop.body.block.args[0], constant_of(loop.step)
    if not isinstance(step, int) or not 0 < step <= LONGEST_STEP:
        return None

    def pace(position: SSAValue) -> Fraction:
        terms = bounds.form(position).terms
        total = Fraction(terms.get(counter, 0))
        for atom, scale in terms.items():
            if not isinstance(atom, str) and (args := operands_if(atom, "div")) and (by := constant_of(args[1])):
                total += Fraction(scale * bounds.form(args[0]).terms.get(counter, 0), int(by))
        return total * step

    rooms: list[Formula] = []
    for op in loop.walk():
        if isinstance(op, ops.LoadOp | ops.GetOp) and isinstance(root := root_of(op.memory), BlockArgument):
            name, picks = job.kernel.parameters[root.index].name, picks_of(op.memory)[1]
            if memory_of(op.memory) != memory_of(root) or any(name == other["name"] for other in job.workspaces):
                continue
            for axis, offset in enumerate(op.offsets):
                if (moved := pace(picks[axis].ids if axis in picks else offset)) > 0:
                    rooms.append(["cdiv", ["mul", ["size", name, axis], moved.denominator], moved.numerator])
    return reduce(lambda a, b: ["min", a, b], rooms[:MOST_ROOMS]) if rooms else None


def only_reads(op: Operation) -> bool:
    if access := access_of(op):
        return not access.writes and not flags.SYNCHRONIZES.of(op)
    return is_pure(op) or isinstance(op, scf.ForOp | scf.IfOp | scf.YieldOp | ops.WithinOp)


def _needs_earlier_loop(loop: scf.ForOp) -> bool:
    """Whether its iterations use an earlier loop's result. Its first values may, since only the fix-up needs those."""
    read = [operand for op in loop.body.walk() for operand in op.operands]
    read += [outer.operands[0] for outer in enclosing(loop)]

    def sources(value: SSAValue) -> list[SSAValue]:
        op = value.owner
        if not isinstance(op, Operation) or loop.is_ancestor(op):
            return []
        return [*op.operands, *feeds_of(value)]

    owners = [value.owner for value in closure(read, sources)]
    return any(isinstance(op, scf.ForOp) and not loop.is_ancestor(op) for op in owners)


def combiner_of(loop: scf.ForOp, index: int) -> str | None:
    """The one function by which an iteration changes this tile, if it does nothing else with it."""
    carried = loop.body.block.args[1 + index]
    if not is_tile(carried):
        return None
    end = terminator(loop.body.block)
    chain, combiners = list[SSAValue]([carried]), set[str]()  # the values that the tile takes during an iteration
    for value in chain:
        for use in value.uses:
            if (use.operation, use.index) == (end, index):
                continue
            following = _passed_on(use.operation, use.index) if use.operation is not end else []
            if not following or any(other.type != carried.type for other in following):
                return None
            chain += [other for other in following if other not in chain]
    for value in chain[1:]:
        if choices := feeds_of(value) or operands_if(value, "select")[1:]:
            if not all(choice in chain for choice in choices):
                return None
            continue
        op = value.owner
        assert isinstance(op, ops.ElementwiseOp | ops.DotOp)
        if sum(operand in chain for operand in op.operands) != 1:
            return None
        combiners.add("add" if isinstance(op, ops.DotOp) or op.fn.data == "sub" else op.fn.data)
    return combiners.pop() if len(combiners) == 1 and end.operands[index] in chain else None


def _passed_on(op: Operation, position: int) -> list[SSAValue]:
    """What this operand becomes, if the op only combines it with something else or hands it on."""
    if isinstance(op, ops.DotOp):
        return [op.result] if position == 2 else []
    if isinstance(op, ops.ElementwiseOp):
        positions = {"add": (0, 1), "sub": (0,), "max": (0, 1), "min": (0, 1), "select": (1, 2)}
        return [op.result] if position in positions.get(op.fn.data, ()) else []
    owner = op.parent_op() if isinstance(op, scf.YieldOp) else op
    assert owner
    return [value for value, feeds in flows(owner) if (op, position) in feeds]
