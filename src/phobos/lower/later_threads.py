"""Has per-thread code ask L2 for what a later CTA's threads will read, as `later_ctas.py` does for slices.

With one element for each thread, a full SM has a quarter of the bytes in flight that device memory needs. And a read
whose position comes from another must wait twice. So the first few threads of a CTA each work out the positions of one
thread of a later CTA. They take threads that are a sector apart, and so cover all of them:

    i = ctx.block.x * 256 + ctx.thread          if ctx.thread < 32:
    x = get X[i]                                    prefetch X[(ctx.block.x + dx) * 256 + 8 * ctx.thread]

It is a guess, and changes no result. Branches count as taken, a loop has its first few iterations, and whatever a
position needs from memory counts as 0. So a displaced read, `X[i + D[i]]`, is found, and a true gather is left alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import arith, scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.access import class_of
from phobos.analysis.bounds import Bounds, loop_of
from phobos.analysis.job import Job
from phobos.intmath import floor_power_of_two
from phobos.ir.builder import Builder, integers
from phobos.ir.editing import block_axes, closure, find, is_pure
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import PrefetchOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.functions import ASM
from phobos.ir.types import dtype_of, is_tile, memory_of, value_type
from phobos.layout.blocked import blocked
from phobos.lower.later_ctas import AHEAD_BYTES, later_block
from phobos.target import SECTOR_BYTES

MOST_THREAD_BYTES = 32  # a thread that reads more keeps enough in flight by itself
ITERATIONS = 4


def prefetch_for_later_threads(job: Job) -> None:
    """Marks the reads."""
    kernel, everything = job.kernel, list(job.kernel.func.walk())
    if not job.schedule.prefetch_for_later_ctas or job.options.ahead_of_time:
        return
    if kernel.co_resident or kernel.folded_axes or any(is_tile(value) for op in everything for value in op.results):
        return
    bounds, distinct = Bounds(kernel, job.options, may_wrap=False), dict[object, ops.GetOp]()
    for get in find(kernel.func, ops.GetOp):
        if _is_predictable(job, get) and _threads_in_sector(job, bounds, get) > 1:
            distinct.setdefault(_neighbourhood(job, bounds, get), get)
    gets = list(distinct.values())
    thread_bytes = sum(SECTOR_BYTES // _threads_in_sector(job, bounds, get) * _copies(get) for get in gets)
    for get in gets if thread_bytes <= MOST_THREAD_BYTES else ():
        marks.CTAS_AHEAD.set(get, AHEAD_BYTES // (thread_bytes * kernel.threads))
        job.remark(get, "cache", "each CTA also prefetches into L2 what a later CTA is likely to read here")


def _leading_to(positions: Sequence[SSAValue]) -> dict[SSAValue, None]:
    """What they are computed from, as far as what is read from memory. A counter comes from its start and its step."""

    def sources(value: SSAValue) -> Sequence[SSAValue]:
        if loop := loop_of(value):
            return [loop.lb, loop.step]
        return value.owner.operands if isinstance(value.owner, Operation) and is_pure(value.owner) else ()

    return closure(positions, sources)


def _fields(positions: Sequence[SSAValue]) -> set[str]:
    return {value.owner.field.data for value in _leading_to(positions) if isinstance(value.owner, ops.ContextOp)}


def _is_predictable(job: Job, get: ops.GetOp) -> bool:
    def is_known(value: SSAValue) -> bool:
        if isinstance(value, BlockArgument):
            loop = loop_of(value)  # in a thread's own loop, `strided_loops` does better alone
            return value.block is job.kernel.body or (loop is not None and not flags.VARYING.of(loop))
        op = value.owner
        is_arithmetic = isinstance(op, ops.ElementwiseOp) and not op.fn.data.startswith(ASM)
        return is_arithmetic or isinstance(op, ops.GetOp | ops.ContextOp | ops.ExtentOp | arith.ConstantOp)

    steps = _leading_to(get.offsets)
    return isinstance(get.memory, BlockArgument) and all(map(is_known, steps)) and bool(block_axes(steps))


def _axis_of_threads(job: Job, get: ops.GetOp) -> tuple[int, int] | None:
    """The axis on which neighbouring threads differ, and its likely stride: the last, or that before a short one."""
    unit = class_of(job, get.memory).unit_axis
    if unit is None:
        return None
    size = memory_of(get.memory).shape[unit]
    choices = [(unit, 1), (unit - 1, size)] if unit and isinstance(size, int) else [(unit, 1)]
    return next((pair for pair in choices if _fields([get.offsets[pair[0]]]) & {"thread", "lane"}), None)


def _threads_in_sector(job: Job, bounds: Bounds, get: ops.GetOp) -> int:
    """Neighbouring threads are taken to read neighbouring positions, unless the position says otherwise."""
    if not (found := _axis_of_threads(job, get)):
        return 1
    terms = bounds.modular(get.offsets[found[0]]).terms
    stride = found[1] * abs(terms.get("ctx.thread", terms.get("ctx.lane", 1)))
    return floor_power_of_two(SECTOR_BYTES // max(1, stride * dtype_of(get.result).bytes))


def _neighbourhood(job: Job, bounds: Bounds, get: ops.GetOp) -> object:
    """Equal for reads that one prefetch covers, together with those of the neighbouring CTAs, as a stencil's are."""

    def roughly(offset: SSAValue) -> object:
        if not _fields([offset]):
            return offset
        atoms = frozenset(bounds.modular(offset).terms)
        return atoms if all(isinstance(atom, str) for atom in atoms) else None

    axis, stride = _axis_of_threads(job, get) or (0, 1)
    return get.memory, *(roughly(offset) for at, offset in enumerate(get.offsets) if stride == 1 or at != axis + 1)


def _copies(get: ops.GetOp) -> int:
    return ITERATIONS if any(map(loop_of, _leading_to(get.offsets))) else 1


def expand_thread_prefetches(job: Job) -> None:
    kernel = job.kernel
    marked = {op: count for op in find(kernel.func, ops.GetOp) if (count := marks.CTAS_AHEAD.get(op))}
    if not marked:
        return
    bounds = Bounds(kernel, job.options, may_wrap=False)
    spacing = min(_threads_in_sector(job, bounds, get) for get in marked)
    builder = Builder(kernel.body, kernel.body.first_op).at(kernel.span)
    do, index, own = builder.elementwise, kernel.index, builder.context("thread", kernel.index)
    branch = builder.branch(do("lt", own, builder.constant(kernel.threads // spacing, index)))
    flags.VARYING.set(branch)
    Builder(branch.false_region.block).finish()
    with builder.inside(branch.true_region.block):
        thread, warp_size = do("mul", own, builder.constant(spacing, index)), builder.constant(32, index)
        context = later_block(job, builder, max(marked.values()))
        context |= {"thread": thread, "lane": do("rem", thread, warp_size), "warp": do("div", thread, warp_size)}
        for get in marked:
            marks.CTAS_AHEAD.set(get, None)
            builder.location, kind = get.location, value_type(dtype_of(get.result), (1, 1), blocked((1, 1), job.warps))
            for iteration in range(_copies(get)):
                offsets = _guessed(job, builder, get.offsets, context, iteration)
                flags.PER_THREAD.set(builder.make(PrefetchOp, [get.memory, *offsets], [kind], axes=integers([-1, -1])))
        builder.finish()


def _guessed(
    job: Job, builder: Builder, offsets: Sequence[SSAValue], context: dict[str, SSAValue], iteration: int
) -> list[SSAValue]:
    guesses: dict[SSAValue, SSAValue] = {}
    needed = _leading_to(offsets)
    for op in list(job.kernel.func.walk()):
        if isinstance(op, scf.ForOp) and (counter := op.body.block.args[0]) in needed:
            start, step = (guesses.get(value, value) for value in (op.lb, op.step))
            distance = builder.elementwise("mul", step, builder.constant(iteration, dtype_of(step)))
            guesses[counter] = builder.elementwise("add", start, distance)
        elif not op.results or op.results[0] not in needed:
            continue
        elif isinstance(op, ops.GetOp):
            guesses[op.result] = builder.constant(0, dtype_of(op.result))
        elif isinstance(op, ops.ContextOp) and op.field.data in context:
            guesses[op.result] = builder.convert(context[op.field.data], dtype_of(op.result))
        else:
            builder.insert(op.clone(guesses))
    return [guesses.get(offset, offset) for offset in offsets]
