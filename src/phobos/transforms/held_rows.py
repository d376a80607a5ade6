"""Holds a row in registers, where the author's loops pass over it several times.

Each pass would read the row again, and from device memory if the rows of all running CTAs exceed L2. The launcher
knows how many iterations there are. If they are few enough, it asks for a form in which the loops are written out, and
the same loads and arithmetic of all passes then become one. A longer row is shared by the CTAs of a cluster:

    iteration     0   1   2   3   4   5   6   (7)           an iteration past the end changes nothing
    CTA           --0--   --1--   --2--   ---3---

A CTA needs each carried tile as it stood before its first iteration. So, for one recurrence after another, it runs its
iterations from the neutral element, all CTAs exchange what came out, and each composes those in order:

    top = max(top, rowmax(x))                     before = max of the earlier CTAs' tops
    total = total * shrink + rowsum(p)            before = before * (product of a CTA's shrinks) + its total

Every term and factor is then the one that the loop would have had, and only the order of a sum's steps changes.
`analysis/row_passes.py` has the conditions, and `schedule/holding.py` the launcher's choice.

Ensures: `job.spread` CTAs run each of the author's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.reductions import count_iterations
from phobos.analysis.resources import registers
from phobos.analysis.row_passes import (
    Recurrence,
    ends_at_edge,
    find_passes,
    find_recurrences,
    loads_by_place,
    place_of,
)
from phobos.contract import Requirement
from phobos.intmath import cdiv
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops, find, in_loop, replace, terminator
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, elements_of, shape_of
from phobos.options import Split
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cluster_steps import all_gather, enter_cluster, leave_to_first, merge_gathers

MOST_OPS = 400  # in the bodies of the loops
MOST_PACKING_THREADS, MOST_PACKED_REGISTERS = 512, 48  # so that two CTAs with packed rows fit an SM
Values = dict[SSAValue, SSAValue]


def hold_rows(job: Job) -> None:
    """Tells the launcher what the passes would hold, or writes them out as it has asked."""
    kernel, split = job.kernel, job.schedule.split
    if job.options.ahead_of_time or not job.schedule.hold_rows or (split and not split.held):
        return
    loops = find(kernel.func, scf.ForOp)
    places = loads_by_place(job, [loop for loop in loops if not any(op.regions for op in loop.body.walk())])
    if job.spread > 1 or kernel.folded_axes or kernel.co_resident or kernel.pipeline != "default" or not places:
        return
    reread = [loads for loads in places if len({load.parent for load in loads}) > 1]
    if isinstance(obstacle := find_passes(job), Obstacle):
        if reread:
            job.remark(reread[0][-1], "passes", f"the row is read again: {obstacle}", "declined", obstacle.cure)
        return
    recurrences = find_recurrences(job, loops)
    iterations = count_iterations(job, loops[0])
    assert iterations is not None
    if split:
        most = split.parts * split.held
        message = "this form of the kernel holds {wanted} iterations of its loops, and they have {given}"
        fits = Requirement(given=["max", iterations, most], wanted=most, message=message)
        kernel.requirements = [*kernel.requirements, fits]
        _hold(job, split, loops, {} if isinstance(recurrences, Obstacle) else recurrences)
        return
    if not any(loop.results for loop in loops):
        return
    if sum(len(loop.body.block.ops) for loop in loops) > MOST_OPS:
        return
    if reread and job.target.clusters and isinstance(recurrences, Obstacle):
        message = f"a row that is too long for one CTA is read again: {recurrences}"
        job.remark(reread[0][-1], "passes", message, "declined", recurrences.cure)
    # What is read again is held widened, unless `rematerialize` will keep it packed. What a reduction reads once is
    # loaded early too, as it lies in memory.
    tiles = [loads[0].result for loads in reread or places]
    stays_packed = job.schedule.rematerialize and kernel.threads <= MOST_PACKING_THREADS and not kernel.min_blocks
    stays_packed &= all(dtype_of(tile).bytes <= 2 and elements_of(tile) >= 8 * kernel.threads for tile in tiles)
    has_only_the_row = sum(len(find(loop, ops.LoadOp)) for loop in loops) == sum(map(len, reread or places))
    stays_packed &= has_only_the_row and all(elements_of(x) < kernel.threads for loop in loops for x in loop.results)
    held_bytes = sum(elements_of(tile) * max(2 if stays_packed else 4, dtype_of(tile).bytes) for tile in tiles)
    once = [loads[0] for loads in places if reread and loads not in reread]
    held_bytes += sum(bytes_of(load.result) for load in once if any(_feeds_carried(loop, load) for loop in loops))
    job.passes = {
        "iterations": iterations,
        "registers": cdiv(held_bytes, 4 * kernel.threads),
        "most_registers": MOST_PACKED_REGISTERS if stays_packed else registers(job).for_one_tile * 2 // 3,
        "rereads": bool(reread),
        "follows_grid": job.schedule.split_reduction,
        "spreads": job.target.clusters and not isinstance(recurrences, Obstacle),
    }


def _feeds_carried(loop: scf.ForOp, load: ops.LoadOp) -> bool:
    return load in backward_slice(loop, terminator(loop.body.block).operands)


def _hold(job: Job, split: Split, loops: Sequence[scf.ForOp], recurrences: dict[scf.ForOp, list[Recurrence]]) -> None:
    where = f"a cluster of {split.parts} CTAs" if split.parts > 1 else "the CTA"
    for loop in loops:
        job.remark(loop, "passes", f"written out: {where} holds the row, with {split.held} iterations in each CTA")
    rank = enter_cluster(job, split.parts) if split.parts > 1 else None
    for op in list(job.kernel.func.walk()):
        if rank and isinstance(op, ops.StoreOp | ops.SetOp) and not in_loop(op):
            leave_to_first(op, rank)
    bounds = Bounds(job.kernel, job.options)
    places = {op: place_of(bounds, op) for loop in loops for op in loop.walk() if isinstance(op, ops.SliceOp)}
    masked = {store for loop in loops for store in find(loop, ops.StoreOp) if ends_at_edge(bounds, store)}
    loaded: dict[tuple[object, ...], SSAValue] = {}
    for loop in loops:
        written_out = _Pass(loop, split, rank)
        written_out.load_first(places, loaded)
        for recurrence in recurrences.get(loop, ()) if rank else ():
            written_out.compose(recurrence)
        written_out.finish(masked)
        stored = {places[store] for store in written_out.stores}
        loaded = {key: tile for key, tile in loaded.items() if key[0] not in stored}
    canonicalize(job)
    merge_gathers(job)


class _Pass:
    """Writes out one CTA's iterations of a loop, in front of it. What comes out twice is merged later."""

    def __init__(self, loop: scf.ForOp, split: Split, rank: SSAValue | None) -> None:
        self.loop, self.ctas, self.rank, self.builder = loop, split.parts, rank, Builder.before(loop)
        (counter, *self.carried), self.nexts = loop.body.block.args, list(terminator(loop.body.block).operands)
        self.stores = find(loop, ops.StoreOp)
        self.befores = list[SSAValue](loop.iter_args)  # the carried tiles, before this CTA's first iteration
        self.results: dict[int, SSAValue] = {}  # and after all CTAs' last

        do, dtype, step = self.builder.elementwise, dtype_of(counter), int(constant_of(loop.step) or 0)
        first: SSAValue = loop.lb
        if rank:
            length = self.builder.constant(split.held * step, dtype)
            first = do("add", first, do("mul", self.builder.convert(rank, dtype), length))
        counters = [do("add", first, self.builder.constant(at * step, dtype)) for at in range(split.held)]
        self.iterations: list[Values] = [{counter: value} for value in counters]  # and later their loads
        self.exist = [do("lt", value, loop.ub) for value in counters]

    def load_first(self, places: Mapping[ops.SliceOp, object], loaded: dict[tuple[object, ...], SSAValue]) -> None:
        """So that the CTA waits for memory once. A slice that an earlier pass has `loaded` is not read again."""
        needed = backward_slice(self.loop, self.nexts)
        for at, values in enumerate(self.iterations):
            for load in find(self.loop, ops.LoadOp):
                steps, key = backward_slice(self.loop, [load.result]), (places[load], at, self.loop.parent)
                is_known = not any(operand in self.carried for op in steps for operand in op.operands)
                if is_known and key not in loaded and load in needed:
                    loaded[key] = self._copy(steps, dict(values))[load.result]
                if is_known and key in loaded:
                    values[load.result] = loaded[key]

    def _copy(self, steps: Sequence[Operation], values: Values) -> Values:
        clone_ops(self.builder, [op for op in steps if not op.results or op.results[0] not in values], values)
        return values

    def _run(self, firsts: Sequence[SSAValue]) -> tuple[list[Values], list[SSAValue]]:
        """What each iteration computes on the way to its carried tiles, and those tiles after the last."""
        runs, now, steps = [], list(firsts), backward_slice(self.loop, self.nexts)
        for known, exists in zip(self.iterations, self.exist, strict=True):
            values = self._copy(steps, known | dict(zip(self.carried, now, strict=True)))
            followings = [values.get(following, following) for following in self.nexts]
            now = [self.builder.elementwise("select", exists, *pair) for pair in zip(followings, now, strict=True)]
            runs.append(values)
        return runs, now

    def compose(self, recurrence: Recurrence) -> None:
        """Finds one carried tile as it stands before this CTA's iterations, and after all."""
        assert self.rank
        builder, do, index, combiner = self.builder, self.builder.elementwise, recurrence.index, recurrence.combiner
        first = self.befores[index]
        dtype, shape = dtype_of(first), shape_of(first)
        neutral = builder.fill(ops.neutral_of("sum" if combiner == "add" else combiner, dtype), dtype, shape)
        ranks = [do("eq", self.rank, builder.constant(rank, dtype_of(self.rank))) for rank in range(self.ctas)]
        if recurrence.reduction:
            self.befores[index] = do("select", ranks[0], first, neutral)
            _combine_after(recurrence.reduction, combiner, self.ctas)
            return
        runs, ends = self._run([*self.befores[:index], neutral, *self.befores[index + 1 :]])
        own = [ends[index]]
        if recurrence.factors:
            product = builder.fill(1, dtype, shape)
            for values, exists in zip(runs, self.exist, strict=True):
                factors = [values.get(factor, factor) for factor in recurrence.factors]
                product = do("select", exists, reduce(lambda a, b: do("mul", a, b), factors, product), product)
            own.append(product)
        so_far = first
        for is_own, (term, *factor) in zip(ranks, all_gather(builder, own, self.ctas), strict=True):
            self.befores[index] = do("select", is_own, so_far, self.befores[index])
            so_far = do("fma", so_far, *factor, term) if factor else do(combiner, so_far, term)
        self.results[index] = so_far

    def finish(self, masked: set[ops.StoreOp]) -> None:
        """Runs the iterations with their stores, and takes the loop away."""
        runs, ends = self._run(self.befores)
        for values, exists in zip(runs, self.exist, strict=True):
            self._copy([op for op in self.loop.body.block.ops if op.results], values)
            for store in self.stores:
                if store in masked:
                    self._copy([store], values)
                    continue
                branch = self.builder.branch(exists)
                Builder(branch.true_region.block).insert(store.clone(values))
                for side in branch.regions:
                    Builder(side.block).finish()
        replace(self.loop, *(self.results.get(index, end) for index, end in enumerate(ends)))


def _combine_after(reduction: ops.ReduceOp, combiner: str, ctas: int) -> None:
    builder, uses = Builder.after(reduction), list(reduction.result.uses)
    parts = [part for (part,) in all_gather(builder, [reduction.result], ctas)]
    whole = reduce(lambda a, b: builder.elementwise(combiner, a, b), parts)
    for use in uses:
        use.operation.operands[use.index] = whole
