"""Decides how tiles move between threads, and how much shared memory each op needs meanwhile.

Needs: every tile has a layout.
Ensures: an op that needs a buffer has a `pgpu.buffer`, and says how it uses it.
"""

from __future__ import annotations

import math
from collections import Counter

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.access import are_apart, class_of, may_straddle_zero, reaches_end, view_name, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.iterations import never_returns
from phobos.analysis.job import Job, Obstacle
from phobos.intmath import round_up
from phobos.ir.editing import find, in_loop
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Buffer, Exchange, Staging
from phobos.ir.gpu.clusters import MBARRIERS_BYTES, AllGatherOp, MailboxOp
from phobos.ir.gpu.layout_rules import flips_within_warps, is_renaming, shuffles_of, sort_plan_of
from phobos.ir.gpu.ops import ConvertLayoutOp, JoinOp, LocalAllocOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.tile.sorting import SortOp
from phobos.ir.types import bytes_of, dtype_of, layout_of, memory_of, shape_of, shared_layout_of
from phobos.ir.walking import accesses_in, enclosing, root_of
from phobos.layout.butterflies import values_left
from phobos.layout.mma import is_fragments
from phobos.layout.registers import COL, ROW, Layout
from phobos.layout.shared import SharedLayout, exchange_layout
from phobos.target import VECTOR_BYTES

STAGING_BYTES = 2048  # in one of a warp's buffers for a store
ROUND_BYTES = 32 * 1024  # a larger tile changes its layout in several rounds
# What a conversion costs a warp, in the SM's cycles. A shuffle takes one, as does a pass over the banks.
SELECT_CYCLES = 1  # twice its true cost, since swaps also hold two copies of the tile in registers
BARRIER_CYCLES = 16  # for the two that stand around an exchange


def plan_scratch(job: Job) -> None:
    bounds = Bounds(job.kernel, job.options)
    for op in job.kernel.func.walk():
        if isinstance(op, LocalAllocOp):
            marks.BUFFER.set(op, Buffer(shared_layout_of(op.result).bytes))
        elif isinstance(op, ops.AllocOp):
            kind = memory_of(op.result)
            marks.BUFFER.set(op, Buffer(math.prod(map(int, kind.shape)) * kind.dtype.bytes))
        elif isinstance(op, MailboxOp):
            box_bytes = max((gather.box_bytes for gather in find(job.kernel.func, AllGatherOp)), default=0)
            marks.BUFFER.set(op, Buffer(MBARRIERS_BYTES + 2 * round_up(box_bytes, VECTOR_BYTES)))
        elif isinstance(op, ops.ReshapeOp | FlipOp) and not _stays_in_registers(op):
            marks.BUFFER.set(op, Buffer(bytes_of(op.source)))
        elif isinstance(op, ConvertLayoutOp) and not is_renaming(op):
            _plan_conversion(job, op)
        elif isinstance(op, ops.ReduceOp | JoinOp) and not marks.UNJOINED.of(op):
            _plan_partials(job, op)
        elif isinstance(op, SortOp) and (size := sort_plan_of(op).buffer_bytes):
            marks.BUFFER.set(op, Buffer(size))
        elif isinstance(op, CombiningOp):
            _plan_totals(job, op)
        elif isinstance(op, ops.StoreOp) and (staging := plan_staging(job, bounds, op)):
            set_staging(job, op, staging)
            marks.ADVANCES.set(op, staging.by_tma and not op.atomic and in_loop(op) and never_returns(bounds, op))
            job.remark(op, "store", f"leaves as {staging}")


def _stays_in_registers(op: ops.ReshapeOp | FlipOp) -> bool:
    return flips_within_warps(op) if isinstance(op, FlipOp) else is_renaming(op)


def set_staging(job: Job, store: ops.StoreOp, staging: Staging) -> None:
    marks.STAGING.set(store, staging)
    marks.BUFFER.set(store, Buffer(job.warps * staging.copies * staging.buffer.bytes))


def _plan_conversion(job: Job, op: ConvertLayoutOp) -> None:
    """By shuffles if they can do it and cost no more, and else through shared memory."""
    exchange = _plan_exchange(job, op)
    if plan := shuffles_of(op):
        words = 2 if dtype_of(op.source).bits == 64 else 1
        passes = sum(exchange.buffer.wavefronts(layout_of(tile)) for tile in (op.source, op.result))
        if words * (plan.shuffles + SELECT_CYCLES * plan.selects) <= passes + BARRIER_CYCLES:
            job.remark(op, "layout", "a tile changes its layout within each warp")
            return
    marks.EXCHANGE.set(op, exchange)
    marks.BUFFER.set(op, Buffer(exchange.buffer.bytes))
    job.remark(op, "layout", f"a tile changes its layout through {exchange.buffer.bytes} bytes of shared memory")


def _plan_exchange(job: Job, op: ConvertLayoutOp) -> Exchange:
    source, target = layout_of(op.source), layout_of(op.result)
    shape, element_bytes = list(shape_of(op.source)), dtype_of(op.source).bytes
    total, most = math.prod(shape) * element_bytes, ROUND_BYTES if job.schedule.wide_conversions else 0

    def length(axis: int) -> int:
        periods = (max(one.thread_period(axis), one.run(axis)) for one in (source, target))
        step = math.lcm(*periods)
        return min(shape[axis], step * max(1, most * shape[axis] // total // step))

    axis = min(range(-len(shape), 0), key=lambda axis: max(most, total * length(axis) // shape[axis]))
    shape[axis] = length(axis)
    return Exchange(exchange_layout(shape, element_bytes, source, target), axis, shape[axis])


def partials_shape(layout: Layout, axis: int) -> tuple[int, int]:
    """When warps combine along an axis: how many partial results each thread has, and how many lanes differ."""
    inner = min((mode.stride for mode in layout.warp if mode.axis == axis), default=0)
    registers = math.prod(mode.size for mode in layout.register if mode.axis != axis or mode.stride > inner)
    return registers, math.prod(mode.size for mode in layout.lane if mode.axis != axis or mode.stride > inner)


def _plan_partials(job: Job, op: ops.ReduceOp | JoinOp) -> None:
    layout, axis = op.reduced.data if isinstance(op, JoinOp) else layout_of(op.source), op.axis.value.data
    if not any(mode.axis == axis for mode in layout.warp):
        return
    registers, (_, lanes) = layout.without([axis]).registers, partials_shape(layout, axis)
    if isinstance(op, ops.ReduceOp):
        cells = registers * lanes * (2 if op.kind.data == "argmax" else 1)
    elif op.transposing:
        counts = Counter(op.kinds).values()
        cells = 32 * sum(values_left(count * registers, layout.lane_bits(axis)) for count in counts)
    else:
        cells = registers * lanes * len(op.sources)
    marks.BUFFER.set(op, Buffer(cells * job.warps * max(4, dtype_of(op.operands[0]).bytes)))


def _plan_totals(job: Job, op: CombiningOp) -> None:
    layout, axis = layout_of(op.sources[0]), op.axis.value.data
    if any(mode.axis == axis for mode in layout.warp):
        cells = math.prod(partials_shape(layout, axis)) * (len(op.sources) + op.must_skip_padding(layout))
        marks.BUFFER.set(op, Buffer(cells * job.warps * op.cell_bytes))


def plan_staging(job: Job, bounds: Bounds, store: ops.StoreOp) -> Staging | None:
    layout, width, shape = layout_of(store.value), width_of(job, bounds, store), shape_of(store.value)
    element_bytes = dtype_of(store.value).bytes
    if not job.schedule.staged_stores or len(shape) != 2:
        return None
    is_transposed = is_fragments(layout.transposed())
    if not is_fragments(layout) and not (is_transposed and element_bytes in (2, 4)):
        return None
    if width.axis != COL or memory_of(store.memory).space != "global":
        return None
    # TMA adds in the type of its tensor map, which the contract leaves to a host that launches PTX by itself.
    if store.atomic and (job.options.ahead_of_time or not dtype_of(store.value).is_float or store.update != "add"):
        return None
    if store.atomic and job.kernel.precise:  # nothing promises that TMA keeps subnormals
        return None
    rows, cols = (
        min((mode.stride for mode in layout.warp if mode.axis == axis), default=layout.extent(axis))
        for axis in (ROW, COL)
    )
    # Of a transposed accumulator a warp holds short rows, so it takes more of them at a time.
    row_bytes = math.gcd((16 if is_transposed else cols) * element_bytes, 128)
    rows = max(16, math.gcd(rows, shape[ROW], STAGING_BYTES // row_bytes)) if is_transposed else 16
    if element_bytes == 8 or row_bytes < 32 or width.aligned * element_bytes < VECTOR_BYTES:
        return None
    buffer = SharedLayout.swizzled((rows, row_bytes // element_bytes), element_bytes, COL)
    obstacle = _why_not_stored_by_tma(job, bounds, store, buffer) if job.producer_threads else None
    if obstacle:
        job.remark(store, "store", f"no store by TMA: {obstacle}", "declined", obstacle.cure)
    if job.producer_threads and not obstacle:
        return Staging(buffer, 2, by_tma=True)
    # Four lanes of 4-byte elements already fill a sector.
    return Staging(buffer, 1, by_tma=False) if element_bytes == 2 and not (store.atomic or is_transposed) else None


def _why_not_stored_by_tma(job: Job, bounds: Bounds, store: ops.StoreOp, buffer: SharedLayout) -> Obstacle | None:
    rows, cols = shape_of(store.value)
    if not isinstance(store.memory, BlockArgument):
        return Obstacle(f"it cannot follow {view_name(store.memory)}", "store to a plain slice")
    if not class_of(job, store.memory).mappable or len(store.offsets) > 5:
        return Obstacle("no tensor map can describe the tensor", "use 2 to 5 axes, with positive strides")
    if rows % 16 or (cols % buffer.panel and not reaches_end(bounds, store, store.axes[COL])):  # TMA clips a box there
        return Obstacle("the tile does not divide into boxes", f"make it a multiple of 16 x {buffer.panel}")
    if width_of(job, bounds, store).edges * buffer.element_bytes != VECTOR_BYTES:
        return Obstacle("a row may end inside a vector", "make the rows' length a multiple of 16 bytes")
    # TMA faults on a store before the tensor's start.
    if any(may_straddle_zero(bounds, store, axis) for axis in range(len(store.offsets))):
        return Obstacle("the slice may start before the tensor", "start it at `max(.., 0)`")
    if not _is_last_access(job, bounds, store):
        return Obstacle("the kernel touches this memory again", "store it in one statement, after all reads")
    return None


def _is_last_access(job: Job, bounds: Bounds, store: ops.StoreOp) -> bool:
    """Whether no other op writes this memory, or reads it later. Then only a release need wait for the store."""
    root, effects, passed = root_of(store.memory), job.effects, in_loop(store)
    follows_other_ctas = effects.may_follow_acquire(store)  # whose slices and branches are not this one's
    for access in accesses_in(job.kernel.func):
        other = access.op
        passed = passed or other is store
        commutes = store.atomic and isinstance(other, ops.StoreOp) and other.atomic == store.atomic
        misses = are_apart(bounds, store, other) or _exclude_each_other(store, other)
        if other is store or commutes or (misses and not follows_other_ctas):
            continue
        if effects.may_alias(access.root, root) and (passed or access.writes):
            return False
    return not effects.ctas_may_wait and not effects.threads_release and not effects.overlap(root, root)


def _exclude_each_other(a: Operation, b: Operation) -> bool:
    """Whether they are on the two sides of a branch that runs once."""
    common = next((outer for outer in enclosing(a) if outer.is_ancestor(b)), None)
    if not isinstance(common, scf.IfOp) or in_loop(common):
        return False
    return common.true_region.is_ancestor(a) != common.true_region.is_ancestor(b)
