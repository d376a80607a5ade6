"""Split-K: shares the iterations of a reduction among CTAs, where the grid alone would leave SMs idle.

    kernel        acc = first;  for k in range(0, K, 64): acc += dot(..);  C[m, n] = f(acc)

    __parts       acc = 0;      for k in this part of the range: acc += dot(..);  W[part, tile] = acc
    __fix_up      acc = first;  for part in range(parts): acc += W[part, tile];  C[m, n] = f(acc)

The two new kernels are prepasses, and each is a copy of the author's with one half left out. They take the tiles at
the far end of the grid, and the kernel itself, unchanged, runs on what is left. That is nothing if the grid is
small, and its full waves if only the last is ragged:

                 x: 0 .. whole - 1       whole ..
                +-----------------------+--------+
             y  |        kernel         | split  |
                +-----------------------+--------+

No CTA waits for another, and no counter has to be reset. The fix-up adds the parts in their order, so the result does
not depend on which CTA ran first. Where it can, it cuts each tile into strips, to have CTAs enough for all SMs.

The PTX holds none of a split's numbers. The contract has scalars in their place, which the launcher fills in.

Needs: `analysis/reductions.py` has the conditions. The CTAs of a grid may run in any order, and so in other launches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle, Prepass
from phobos.analysis.reductions import Reduction, find_reductions, find_resumable, only_reads, worth_splitting
from phobos.analysis.workload import NOTHING, cost_of
from phobos.contract import Formula
from phobos.dtypes import F32, DType
from phobos.intmath import cdiv
from phobos.ir import editing
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import closure, controls, definer_of, find, inputs, splat_of
from phobos.ir.kernel import Parameter
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, shape_of, value_type
from phobos.ir.walking import accesses_in, enclosing
from phobos.options import Options, TensorClass
from phobos.schedule.splits import FIRST_TILES, MOST_PARTS, MOST_TILES, PARTS, Workload
from phobos.target import VECTOR_BYTES
from phobos.transforms.cleanup import remove_dead
from phobos.transforms.hoist_to_prepass import RULES
from phobos.transforms.merges import keep_differences_finite, merge, usable_parts
from phobos.transforms.prepasses import add_tensor, times
from phobos.transforms.row_strips import count_strips, cut_into_strips

STEP = "splitting"
LOADED_REGISTERS = 128  # for the partial sums that a thread of the fix-up loads at once
MOST_AT_ONCE = 16

_TAIL: list[Formula] = [["max", ["sub", ["grid", axis], ["scalar", name]], 0] for axis, name in enumerate(FIRST_TILES)]


def split_reduction(job: Job) -> None:
    """Tells the launcher what a split would share out, or makes the split that the launcher has asked for."""
    if job.options.ahead_of_time or not job.schedule.split_reduction or job.kernel.folded_axes:
        return
    if job.schedule.split and (job.schedule.split.held or job.schedule.split.coarsened):  # later passes do those
        return
    outcomes = find_reductions(job).values()
    reductions = worth_splitting(outcomes)
    resumable = find_resumable(job) if job.target.persistent_grid else None
    if not reductions:
        job.split_obstacle = next((found for found in outcomes if isinstance(found, Obstacle)), None)
        job.workload = _workload(job, [resumable], True) if resumable else None
        return
    workload, split = _workload(job, reductions, bool(resumable)), job.schedule.split
    if not split or split.streams:  # `lower.stream_k` does that
        job.workload = workload
        return
    sums = [value for reduction in reductions for value in reduction.loop.results]
    for number, value in enumerate(sums):
        _add_workspace(job, f"split.sums{number}", value)
    job.prepasses += [_parts(job, len(sums)), _fix_up(job, len(sums), workload)]
    for reduction in reductions:
        job.remark(reduction.loop, "split", f"split into {split.parts} parts, which a fix-up combines in their order")


def _workload(job: Job, reductions: Sequence[Reduction], hands_over: bool) -> Workload:
    kernel, loops = job.kernel, [reduction.loop for reduction in reductions]
    cost, iterations = NOTHING, reductions[0].iterations
    for reduction in reductions:
        cost = cost.plus(cost_of(job, reduction.loop, reduction.iterations))
    for reduction in reductions[1:]:
        iterations = ["max", iterations, reduction.iterations]
    sums = [value for loop in loops for value in loop.results]
    sum_bytes = sum(bytes_of(value) for value in sums)
    reduces = bool(reductions[0].combiners)
    strips = count_strips(_epilogue(job, loops), sums, job.effects, kernel.threads) if reduces else 1
    registers = cdiv(sum_bytes, 4 * strips * kernel.threads)
    read = {job.effects.name(access.root) for loop in loops for access in accesses_in(loop)}
    fields = {op.field.data for op in find(kernel.func, ops.ContextOp)}
    return {
        "reduces": reduces,
        "needs_few_tiles": not reductions[0].is_plain,
        "follows": any(reduction.followers for reduction in reductions),
        "hands_over": hands_over,
        "iterations": iterations,
        "busy_cycles": cost.busy_cycles,
        "waiting_cycles": cost.waiting_cycles,
        "loaded_bytes": cost.loaded_bytes,
        "tensors": sorted(filter(None, read)),
        "sum_bytes": sum_bytes,
        "strips": strips,
        "parts_at_once": max(1, min(LOADED_REGISTERS // registers, MOST_AT_ONCE)),
        "reads_grid": [axis for axis in range(3) if f"blocks.{'xyz'[axis]}" in fields],
    }


def _epilogue(job: Job, loops: Sequence[scf.ForOp]) -> list[Operation]:
    """The ops that the fix-up keeps: those with effects, and all that they need but the loops' bodies."""

    def sources(value: SSAValue) -> Sequence[SSAValue]:
        op = value.owner
        return [op.iter_args[op.results.index(value)]] if isinstance(op, scf.ForOp) and op in loops else inputs(value)

    everything = list(job.kernel.body.walk())
    effects = [op for op in everything if not only_reads(op)]
    around = [outer for op in effects for outer in enclosing(op)]
    needed = [*(value for op in effects for value in op.operands), *(value for op in around for value in controls(op))]
    kept = {*effects, *around, *map(definer_of, closure(needed, sources))}
    return [op for op in everything if op in kept and op not in loops]


def _add_workspace(job: Job, name: str, tile: SSAValue) -> None:
    """It holds one such tile for each part of each split tile."""
    shape, dtype = shape_of(tile), dtype_of(tile)
    sizes: list[Formula] = [["scalar", PARTS], ["mul", ["mul", _TAIL[0], _TAIL[1]], _TAIL[2]], *shape]
    strides: list[Formula] = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    row_bytes = math.gcd(shape[-1] * dtype.bytes, VECTOR_BYTES)
    mappable = job.target.tma and row_bytes == VECTOR_BYTES
    facts = TensorClass(len(sizes) - 1, VECTOR_BYTES, row_bytes, row_bytes // dtype.bytes, mappable)
    parameter = Parameter(name, dtype, (PARTS, "split.tiles", *shape))
    add_tensor(job, parameter, sizes, [["mul", sizes[1], strides[0]], *strides], facts)


class _Copy:
    """A copy of the kernel for the split tiles. Each has `ways` CTAs, which are neighbours along z."""

    def __init__(self, job: Job, suffix: str, sums: int, ways: int | None) -> None:
        """Without `ways`, there is one CTA for each part."""
        kernel = replace(job.kernel.copy(), name=f"{job.kernel.name}__{suffix}", remarks=[])
        kernel.func.sym_name, options = StringAttr(kernel.name), job.options
        self.options = Options(options.tensors, options.overlaps, declined=options.declined | {STEP, *RULES})
        self.job = Job(kernel, self.options, job.target, job.schedule, workspaces=list(job.workspaces))
        self.reductions = worth_splitting(find_reductions(self.job).values())
        self.workspaces = list[SSAValue](kernel.body.args[-sums:])
        self.grid: list[Formula] = [*_TAIL[:2], ["mul", _TAIL[2], ways or ["scalar", PARTS]]]

        index, contexts = kernel.index, find(kernel.func, ops.ContextOp)
        firsts = [kernel.body.insert_arg(value_type(index), len(kernel.body.args)) for _ in FIRST_TILES]
        kernel.parameters += tuple(Parameter(name, index, None) for name in FIRST_TILES)
        kernel.func.update_function_type()

        builder = Builder(kernel.body, kernel.body.first_op).at(kernel.span)
        do = builder.elementwise
        parts = do("min", builder.extent(PARTS, index), builder.constant(MOST_PARTS, index))
        self.parts = do("max", parts, builder.constant(1, index))  # known to be small, it is cheap to divide by
        divisor = builder.constant(ways, index) if ways else self.parts
        block, blocks = ([builder.context(f"{field}.{axis}", index) for axis in "xyz"] for field in ("block", "blocks"))
        self.part = do("rem", block[2], self.parts)
        block[2], blocks[2] = do("div", block[2], divisor), do("div", blocks[2], divisor)
        self.tile = do("add", do("mul", do("add", do("mul", block[2], blocks[1]), block[1]), blocks[0]), block[0])
        for op in contexts:
            field, _, name = op.field.data.partition(".")
            if name:  # the mask changes nothing, and tells the analyses that the number is small
                axis = "xyz".index(name)
                logical = do("add", firsts[axis], (block if field == "block" else blocks)[axis])
                op.result.replace_all_uses_with(do("and", logical, builder.constant(MOST_TILES, index)))

    def place(self, builder: Builder, part: SSAValue, value: SSAValue) -> list[SSAValue]:
        """Where a partial sum like `value` starts in its workspace."""
        return [part, self.tile, *(builder.constant(0, dtype_of(part)) for _ in shape_of(value))]

    def prepass(self) -> Prepass:
        return Prepass(self.job.kernel, self.options, self.grid, STEP)


def _parts(job: Job, sums: int) -> Prepass:
    copy = _Copy(job, "parts", sums, None)
    body, workspaces = copy.job.kernel.body, iter(copy.workspaces)
    for op in [op for op in body.walk() if not only_reads(op) and op is not body.last_op]:
        op.detach()
        op.erase(safe_erase=False)
    bounds = Bounds(copy.job.kernel, copy.options)
    for reduction in copy.reductions:
        loop, before, after = reduction.loop, Builder.before(reduction.loop), Builder.after(reduction.loop)
        parts = usable_parts(before, reduction, copy.parts)
        loop.operands[0], loop.operands[1] = _range_of_part(before, loop, copy.part, parts, bounds)
        for position, (result, combiner) in enumerate(zip(loop.results, reduction.combiners, strict=True)):
            neutral = _neutral(combiner, dtype_of(result), loop.iter_args[position])
            if reduction.followers and position == reduction.followers.leader and math.isnan(neutral):
                neutral = -math.inf if combiner == "max" else math.inf
            loop.operands[3 + position] = before.fill(neutral, dtype_of(result), shape_of(result))
            after.store(next(workspaces), copy.place(after, copy.part, result), result)
        if reduction.followers:
            keep_differences_finite(reduction.followers)
    remove_dead(copy.job)
    return copy.prepass()


def _neutral(combiner: str, dtype: DType, first: SSAValue) -> int | float:
    """The value from which a part starts.

    For a sum, only -0.0 changes nothing. But if the author's sum starts at 0.0, then 0.0 gives the same result, and an
    MMA starts from that at no cost.
    """
    if combiner == "add" and repr(splat_of(first)) == "0.0":
        return 0.0
    return ops.neutral_of("sum" if combiner == "add" else combiner, dtype)


def _range_of_part(
    builder: Builder, loop: scf.ForOp, part: SSAValue, parts: SSAValue, bounds: Bounds
) -> tuple[SSAValue, SSAValue]:
    """Each part has `share` iterations in a row, until none are left. Nothing wraps, as the loop's length cannot."""
    do, dtype, step = builder.elementwise, dtype_of(loop.lb), int(constant_of(loop.step) or 0)
    zero, one = builder.constant(0, dtype), builder.constant(1, dtype)
    part, parts, end = builder.convert(part, dtype), builder.convert(parts, dtype), do("max", loop.ub, loop.lb)
    last = do("div", do("max", do("sub", do("sub", end, loop.lb), one), zero), loop.step)
    share = do("add", do("div", last, parts), one)
    first = do("mul", part, share)
    low = do("add", loop.lb, times(builder, do("min", first, last), step))
    low = do("max", low, zero) if bounds.never_negative(loop.lb) else low  # which tells the analyses so
    length = do("select", do("le", first, last), do("min", times(builder, share, step), do("sub", end, low)), zero)
    return low, do("min", do("add", low, length), loop.ub)


def _fix_up(job: Job, sums: int, workload: Workload) -> Prepass:
    strips = workload["strips"]
    copy = _Copy(job, "fix_up", sums, strips)
    kernel, workspaces = copy.job.kernel, iter(copy.workspaces)
    kernel.pipeline, kernel.pipeline_depth = "off", None
    for reduction in copy.reductions:
        tensors = [next(workspaces) for _ in reduction.combiners]
        editing.replace(reduction.loop, *_combine(copy, reduction, tensors, workload["parts_at_once"]))
    remove_dead(copy.job)
    if strips > 1:
        steps, builder = list(kernel.body.walk()), Builder(kernel.body, kernel.body.first_op).at(kernel.span)
        block = builder.context("block.z", kernel.index)
        cut_into_strips(steps, builder.elementwise("rem", block, builder.constant(strips, kernel.index)), strips)
    return copy.prepass()


def _combine(copy: _Copy, reduction: Reduction, tensors: Sequence[SSAValue], at_once: int) -> Sequence[SSAValue]:
    """The loop's results, from its first values and the partial sums. Loading several at once hides their latency."""
    builder, index = Builder.before(reduction.loop), copy.job.kernel.index
    firsts = [builder.convert(first, F32) if dtype_of(first).is_half else first for first in reduction.loop.iter_args]
    loop = builder.loop(builder.constant(0, index), copy.parts, builder.constant(at_once, index), firsts)
    with builder.inside(loop.body.block):
        start, *totals = list[SSAValue](loop.body.block.args)
        parts = [builder.elementwise("add", start, builder.constant(offset, index)) for offset in range(at_once)]
        loaded = [
            [builder.load(tensor, copy.place(builder, part, total), (1, 1, *shape_of(total))) for part in parts]
            for tensor, total in zip(tensors, totals, strict=True)
        ]
        for part, *partials in zip(parts, *loaded, strict=True):
            partials = [builder.convert(own, dtype_of(total)) for own, total in zip(partials, totals, strict=True)]
            exists, merged = builder.elementwise("lt", part, copy.parts), merge(builder, reduction, totals, partials)
            totals = [builder.elementwise("select", exists, *pair) for pair in zip(merged, totals, strict=True)]
        builder.finish(*totals)
    return [builder.convert(total, dtype_of(tensor)) for total, tensor in zip(loop.results, tensors, strict=True)]
