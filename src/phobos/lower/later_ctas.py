"""Has each CTA ask L2 for the slices that a later CTA will load.

A CTA that loads much and then computes for long has few neighbours on its SM, and none may be loading meanwhile. The
CTA that follows it there would start with a wait for device memory. With this pass it finds its slices in L2, because a
CTA that started a few megabytes earlier has prefetched them.

    x = load X[ctx.block.y, ctx.block.x * 4096 :+ 4096]
    prefetch X[ctx.block.y + dy, (ctx.block.x + dx) * 4096 :+ 4096]

CTAs start in the order of their numbers, x first. One of dx, dy and dz is not 0: that of the first axis which, with
those before it, has at least twice the CTAs to look ahead. A prefetch is masked as a load is, and changes no result.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.access import mostly_overlap, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.dtypes import F32
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, backward_slice, block_axes, closure, definer_of, find, is_pure
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import PrefetchOp, ScheduleFenceOp
from phobos.ir.tile import flags, ops
from phobos.ir.types import bytes_of, dtype_of, is_tile, layout_of, shape_of, value_type
from phobos.layout.blocked import blocked
from phobos.layout.registers import COL
from phobos.target import SECTOR_BYTES

AHEAD_BYTES = 4 << 20  # much more would be evicted before its use
LEAST_REGISTERS = 32  # that a thread loads. With fewer, enough CTAs share an SM to keep memory busy.
LEAST_STEPS = 6  # of arithmetic for each of those


def prefetch_for_later_ctas(job: Job) -> None:
    """Marks the loads. Needs: tiles have layouts."""
    kernel, func = job.kernel, job.kernel.func
    if not job.schedule.prefetch_for_later_ctas or kernel.co_resident or kernel.folded_axes:
        return
    if job.spread > 1:  # in a cluster it has measured slower
        return
    if any(isinstance(op, Loop | ops.DotOp | ScheduleFenceOp) for op in func.walk()):
        return
    bounds = Bounds(kernel, job.options)
    loads = [op for op in kernel.body.ops if isinstance(op, ops.LoadOp) and _is_predictable(job, bounds, op)]
    held = sum(registers_of(load.result) for load in loads)
    arithmetic = [op for op in find(func, ops.ElementwiseOp) if is_tile(op.result)]
    steps = sum(layout_of(op.result).registers for op in arithmetic)
    if held < LEAST_REGISTERS or steps < LEAST_STEPS * held:
        return
    # Slices that mostly overlap are covered by one of them, together with the neighbouring CTAs'.
    distinct = [load for at, load in enumerate(loads) if not any(mostly_overlap(bounds, load, x) for x in loads[:at])]
    cta_bytes = sum(bytes_of(load.result) for load in distinct)
    for load in distinct:
        marks.CTAS_AHEAD.set(load, max(1, AHEAD_BYTES // cta_bytes))
        job.remark(load, "cache", "each CTA also prefetches this slice of a later CTA into L2")


def _is_predictable(job: Job, bounds: Bounds, load: ops.LoadOp) -> bool:
    """Whether it is made of whole sectors of a constant tensor, at a place that follows from `ctx.block`."""
    if not isinstance(load.memory, BlockArgument) or not job.effects.read_only(load.memory):
        return False
    row_bytes = shape_of(load.result)[COL] * dtype_of(load.result).bytes
    has_sectors = width_of(job, bounds, load).axis == COL and row_bytes % SECTOR_BYTES == 0
    steps = backward_slice(job.kernel.func, load.offsets)
    is_arithmetic = all(is_pure(op) and not any(map(is_tile, op.operands)) for op in steps)
    return has_sectors and is_arithmetic and bool(block_axes(closure(load.offsets)))


def expand_prefetches(job: Job) -> None:
    marked = {op: count for op in find(job.kernel.func, ops.LoadOp) if (count := marks.CTAS_AHEAD.get(op))}
    if not marked:
        return
    builder = Builder.after(list(marked)[-1])
    later = later_block(job, builder, max(marked.values()))
    for load in marked:
        del load.attributes[marks.CTAS_AHEAD.name]
        builder.location, shape, dtype = load.location, shape_of(load.result), dtype_of(load.result)
        offsets = _moved(builder, backward_slice(job.kernel.func, load.offsets), load.offsets, later)
        run = SECTOR_BYTES // dtype.bytes
        kind = value_type(dtype, shape, blocked(shape, job.warps, COL, run, least_run=run))
        builder.make(PrefetchOp, [load.memory, *offsets], [kind], axes=load.axes_attr)


def later_block(job: Job, builder: Builder, ctas: int) -> dict[str, SSAValue]:
    """The fields of `ctx.block`, about so many CTAs on. Floats divide in a few instructions, and roughly will do."""
    index, apply, later = job.kernel.index, builder.elementwise, {}
    zero, ahead, enough = builder.constant(0, index), builder.constant(ctas, F32), builder.constant(2 * ctas, F32)
    before = builder.constant(1, F32)  # the CTAs of one step along the axis
    for axis in "xyz":
        through = apply("mul", before, builder.convert(builder.context(f"blocks.{axis}", index), F32))
        is_chosen = apply("and", apply("lt", before, enough), apply("ge", through, enough))
        quotient = apply("div", ahead, before)
        flags.APPROXIMATE.set(definer_of(quotient))
        steps = builder.convert(apply("ceil", quotient), index)
        own = builder.context(f"block.{axis}", index)
        later[f"block.{axis}"] = apply("add", own, apply("select", is_chosen, steps, zero))
        before = through
    return later


def _moved(
    builder: Builder, steps: Sequence[Operation], offsets: Sequence[SSAValue], block: dict[str, SSAValue]
) -> list[SSAValue]:
    mapping: dict[SSAValue, SSAValue] = {}
    for op in steps:
        if isinstance(op, ops.ContextOp) and op.field.data in block:
            mapping[op.result] = block[op.field.data]
        else:
            builder.insert(op.clone(mapping))
    return [mapping.get(offset, offset) for offset in offsets]
