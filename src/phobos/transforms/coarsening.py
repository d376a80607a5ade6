"""Has one CTA do the work of several of the author's, where each of those moves only a few hundred bytes.

A CTA for each head of each token is a natural spelling. But a GPU starts fewer than two CTAs in a nanosecond, and an SM
holds at most 32, so such CTAs leave memory idle. Here the copies of each op stand side by side, so all loads start at
once. With a factor of 2, and b for `2 * ctx.block.x`:

    x = X[ctx.block.x, :]                  x0 = X[b, :];         x1 = X[b + 1, :]
    s = rowsum(x)                          s0 = rowsum(x0);      s1 = rowsum(x1)
    Y[ctx.block.x, :] = x / s              Y[b, :] = x0 / s0;    Y[b + 1, :] = x1 / s1

Nothing orders a grid's CTAs, so any interleaving of their ops is a run of the kernel. A loop or a branch that is the
same in all copies stays one. A guard, such as `if slot >= 0`, has a form for when it holds in all of them.

The CTA also gets no more threads than its largest slice gives a vector each, which may change the order of a reduction.
`schedule/coarsening.py` has the launcher's choice.

Ensures: the launch must have `split.coarsened` times fewer CTAs along `split.axis`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.intmath import cdiv, ceil_power_of_two, floor_power_of_two
from phobos.ir.builder import Builder
from phobos.ir.editing import block_axes, closure, controls, definer_of, find, is_pure, terminator
from phobos.ir.tile import flags, ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.sorting import SortOp
from phobos.ir.types import bytes_of, dtype_of, elements_of, is_tile, memory_of
from phobos.ir.walking import access_of, accesses_in, blocks_of, ops_in
from phobos.options import Split
from phobos.target import GRID_LIMITS, VECTOR_BYTES
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.thread_count import knows_its_thread

MOST_BYTES = 3584  # that a CTA loads and stores of its own. With 4 KB, memory is as busy as it can be.
MOST_BUFFER_ELEMENTS = 64  # as `rowmax(x)[0, 0]` has one
MOST_ELEMENTS = 1024  # of a tile
MOST_OPS = 1200  # in all copies
SORT_OPS = 400  # that a sort counts as
MOST_COPIES = 8
THREAD_BYTES = 128  # that a thread loads for all copies

Values = dict[SSAValue, SSAValue]
_ALLOWED = ops.LoadOp | ops.StoreOp | ops.GetOp | ops.SetOp | ops.GatherOp | ops.WithinOp | scf.IfOp | scf.YieldOp


def coarsen(job: Job) -> None:
    """Tells the launcher what it may ask for, or does what it has asked."""
    kernel, split = job.kernel, job.schedule.split
    if job.options.ahead_of_time or not job.schedule.coarsen_ctas or (split and not split.coarsened and not split.held):
        return
    if job.prepasses or job.spread > 1 or kernel.folded_axes or kernel.co_resident:
        return
    body = ops_in(kernel.func)[1:-1]
    if kernel.min_blocks or kernel.max_registers or kernel.pipeline != "default" or not all(map(_can_be_copied, body)):
        return
    if not job.schedule.split_reduction and any(map(_rounds_by_order, body)):
        return  # declining `splitting` promises that a row's bits do not depend on the grid
    slices = [op for op in find(kernel.func, ops.SliceOp) if memory_of(op.memory).space == "global"]
    largest = max((elements_of(value) for op in body for value in op.results if is_tile(value)), default=0)
    moved = {op: block_axes(closure([op.memory, *op.offsets])) for op in slices}
    if not slices or largest > MOST_ELEMENTS or sum(bytes_of(op.tile) for op in slices if moved[op]) > MOST_BYTES:
        return
    threads = min(
        kernel.threads, 32 * ceil_power_of_two(cdiv(max(bytes_of(op.tile) for op in slices), 32 * VECTOR_BYTES))
    )
    if split and split.coarsened:
        kernel.threads = threads
        _make_copies(job, split)
    elif axes := _axes(job):
        loaded = sum(bytes_of(op.tile) for op in slices if op.results and axes[0] in moved[op])
        size = len(body) + SORT_OPS * len(find(kernel.func, SortOp))
        most = min(MOST_COPIES, MOST_OPS // size, THREAD_BYTES * threads // max(loaded, largest, 1))
        job.coarsening = {"axes": axes, "most": floor_power_of_two(most), "warps": threads // 32} if most > 1 else None


def _can_be_copied(op: Operation) -> bool:
    if knows_its_thread(op) or flags.VARYING.of(op) or isinstance(op, ops.DotOp):
        return False
    if isinstance(op, scf.ForOp):  # what a loop loads outside any branch is loaded ahead, which keeps memory busy
        return not any(isinstance(inner, ops.LoadOp) for inner in op.body.block.ops)
    if isinstance(op, ops.AllocOp):
        return math.prod(map(int, memory_of(op.result).shape)) <= MOST_BUFFER_ELEMENTS
    return is_pure(op) or isinstance(op, _ALLOWED)


def _rounds_by_order(op: Operation) -> bool:
    combines = isinstance(op, CombiningOp) or (isinstance(op, ops.ReduceOp) and op.kind.data in ("sum", "prod"))
    return combines and any(dtype_of(result).is_float for result in op.results)


def _axes(job: Job) -> list[int]:
    """Those along which CTAs have the same loops. The first is the one that moves the slices least far in memory."""
    func, bounds = job.kernel.func, Bounds(job.kernel, may_wrap=False)

    def distance(axis: int) -> float:
        field = f"ctx.block.{'xyz'[axis]}"
        places = [(len(op.offsets) - at, offset) for op in slices for at, offset in enumerate(op.offsets)]
        return min((outer for outer, offset in places if field in bounds.modular(offset).terms), default=math.inf)

    slices = find(func, ops.SliceOp)
    used = block_axes(op.result for op in find(func, ops.ContextOp))
    fit = [axis for axis in sorted(used) if all(_is_shared(job, loop, axis) for loop in find(func, scf.ForOp))]
    return sorted(fit, key=distance)


def _is_shared(job: Job, op: Operation, axis: int) -> bool:
    """Whether neighbours along the axis take one way through this loop or branch."""
    steering = closure(controls(op))
    reads = filter(None, (access_of(definer_of(value)) for value in steering))
    return axis not in block_axes(steering) and all(job.effects.read_only(read.root) for read in reads)


def _make_copies(job: Job, split: Split) -> None:
    kernel, count, name = job.kernel, split.coarsened, "xyz"[split.axis]
    builder = Builder(kernel.body, kernel.body.first_op).at(kernel.span)
    *originals, end = kernel.body.ops
    contexts = find(kernel.func, ops.ContextOp)
    do, number = builder.elementwise, partial(builder.constant, dtype=kernel.index)
    steered = [op for op in kernel.func.walk() if isinstance(op, scf.ForOp | scf.IfOp)]
    shared: set[Operation] = {op for op in steered if _is_shared(job, op, split.axis)}

    # The mask changes nothing, and tells the analyses that the author's position is no larger than it was.
    block = do("and", builder.context(f"block.{name}", kernel.index), number(GRID_LIMITS[split.axis] // count))
    blocks = do("mul", builder.context(f"blocks.{name}", kernel.index), number(count))
    first = do("mul", block, number(count))
    new = {f"block.{name}": first, f"blocks.{name}": blocks}
    for op in contexts:
        if op.field.data in new:
            op.result.replace_all_uses_with(new[op.field.data])
    copies: list[Values] = [{first: do("add", first, number(at))} for at in range(count)]
    _interleave(Builder.before(end), originals, copies, shared)
    for original in reversed(originals):
        original.detach()
        original.erase(safe_erase=False)
    canonicalize(job)
    job.remark(None, "scheduler", f"each CTA does the work of {count} along {name}, with {kernel.threads} threads")


def _interleave(builder: Builder, steps: Sequence[Operation], copies: Sequence[Values], shared: set[Operation]) -> None:
    """Inserts each op once for each copy, whose values it reads and adds to."""

    def in_all(values: Sequence[SSAValue]) -> list[SSAValue]:
        return [copy.get(value, value) for value in values for copy in copies]

    def bind(olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        for at, copy in enumerate(copies):
            copy.update(zip(olds, news[at :: len(copies)], strict=True))

    def fill(new: Block, old: Block) -> None:
        with builder.inside(new):
            _interleave(builder, list(old.ops)[:-1], copies, shared)
            builder.finish(*in_all(terminator(old).operands))

    for op in steps:
        builder.location = op.location
        whole: Operation
        if isinstance(op, scf.ForOp) and op in shared:
            low, high, step = in_all(controls(op))[:: len(copies)]
            whole = builder.loop(low, high, step, in_all(op.iter_args))
            old, new = op.body.block, whole.body.block
            bind(old.args, [*[new.args[0]] * len(copies), *new.args[1:]])
            fill(new, old)
        elif isinstance(op, scf.IfOp) and op in shared:
            whole = builder.branch(in_all([op.cond])[0], [value.type for value in op.results for _ in copies])
            for new, old in zip(blocks_of(whole), blocks_of(op), strict=True):
                fill(new, old)
        elif isinstance(op, scf.IfOp) and (side := _only_side_that_reads(op)) is not None:
            agreed = reduce(partial(builder.elementwise, "or" if side else "and"), in_all([op.cond]))
            whole = builder.branch(agreed, [value.type for value in op.results for _ in copies])
            fill(blocks_of(whole)[side], blocks_of(op)[side])
            with builder.inside(blocks_of(whole)[1 - side]):
                for copy in copies:
                    builder.insert(op.clone(copy))
                builder.finish(*in_all(op.results))
        else:
            for copy in copies:
                builder.insert(op.clone(copy))
            continue
        whole.attributes.update(op.attributes)
        bind(op.results, whole.results)


def _only_side_that_reads(branch: scf.IfOp) -> int | None:
    reads = [any(access.reads for op in block.ops for access in accesses_in(op)) for block in blocks_of(branch)]
    return reads.index(True) if reads.count(True) == 1 else None
