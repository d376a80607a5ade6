"""Gives a deep pipeline to a loop whose iterations load too little to keep the memory busy.

A recurrence along time loads a few bytes a thread in each step, and waits most of a microsecond for them. A stage for
each step would cost more in waits than the step does. So the loop is strip-mined, and one copy brings the slices of a
whole *batch* of iterations:

                                        for first in range(0, T, 32):
    for t in range(T):                      s = consumer_wait
        x = load X[t, d :+ 64]              batch = pipelined_load X[first :+ 32, d :+ 64], s
        h = f(h, x)                         for t in range(first, min(first + 32, T)):
                                                x = local_load (subview batch, t - first)
                                                h = f(h, x)

It is exact if the loop does not write what it loads, and each slice starts where the last one ended (or ends where that
one started). The last batch may reach past the loop's end. That part is masked as any slice is, and nothing reads it.

A loop whose tiles take so many registers that few CTAs fit an SM is short of bytes in flight too, however much each
loads. It gets a batch of one iteration, as does a loop whose slices lie apart. That needs no second loop.

The kernel's own threads copy, by `cp.async`. That takes no further warp, and adds nothing to the launch contract.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.access import leading_loads, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import LOOP_REGISTERS, shared_bytes_per_cta
from phobos.dtypes import BOOL, I32
from phobos.frozen import frozen
from phobos.intmath import cdiv, floor_power_of_two, round_up
from phobos.ir.builder import Builder, constant_of, integer
from phobos.ir.editing import (
    Loop,
    backward_slice,
    clone_ops,
    closure,
    defined_in,
    find,
    recarry,
    replace,
    terminator,
)
from phobos.ir.gpu.attributes import Stages
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp, SubviewOp
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelinedLoadOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import bytes_of, dtype_of, elements_of, is_tile, memory_of, shape_of, shared_layout_of, value_type
from phobos.ir.walking import enclosing
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeliner.obstacles import Obstacles, picked_ids
from phobos.target import KB, REGISTERS_PER_SM, VECTOR_BYTES
from phobos.transforms.cleanup import clean_up

BYTES_IN_FLIGHT = 32 * KB  # that an SM needs to hide the latency of memory: about its share of a microsecond's traffic
PIPELINE_BYTES = 64 * KB
LEAST_STAGES, GOOD_STAGES, MOST_STAGES = 3, 4, 6
ITERATIONS = range(4, 33)  # in a batch
UNROLLED_OPS = 128  # so that one iteration's reads of the stage start under the arithmetic of those before


@frozen
class _Walk:
    """A load that moves by its own length along one axis of its tensor, in each iteration."""

    load: ops.LoadOp
    axis: int
    is_backward: bool

    @property
    def length(self) -> int:
        return self.load.lengths[self.axis]

    @property
    def axes(self) -> list[int]:
        """The axes of the tensor that a batch spans."""
        long = [axis for axis in self.load.axes if axis >= 0 and self.load.lengths[axis] > 1]
        return long if self.axis in long else [self.axis, *long]


def batch_loads(job: Job) -> None:
    func = job.kernel.func
    if not job.schedule.batch_loop_loads or job.kernel.pipeline == "off" or not job.target.cp_async:
        return
    # Dots have the shared memory for their own operands, and CTAs that wait for each other must all stay resident.
    if any(isinstance(op, LocalAllocOp | ScaledDotOp) for op in func.walk()) or job.effects.ctas_may_wait:
        return
    innermost = [loop for loop in find(func, scf.ForOp) if sum(isinstance(op, Loop) for op in loop.walk()) == 1]
    deepened = [_deepen(job, loop) for loop in innermost]
    if any(deepened):
        clean_up(job)


def _ctas_by_registers(job: Job, loop: scf.ForOp, loads: Sequence[ops.LoadOp]) -> int:
    """About how many an SM holds if the loop prefetches into registers. A reduction holds its tiles widened, too."""
    used = {operand for op in loop.walk() for operand in op.operands if not defined_in(loop, operand)}
    held_bytes = sum(map(bytes_of, filter(is_tile, used))) + 2 * sum(bytes_of(load.result) for load in loads)
    if find(loop, ops.ReduceOp):
        held_bytes += sum(4 * elements_of(load.result) for load in loads)
    return max(1, REGISTERS_PER_SM // (held_bytes // 4 + LOOP_REGISTERS * job.kernel.threads))


def _deepen(job: Job, loop: scf.ForOp) -> bool:
    loads = [load for load in find(loop, ops.LoadOp) if memory_of(load.memory).space == "global"]
    if not loads or any(map(flags.VARYING.of, (loop, *enclosing(loop)))):
        return False
    by_threads = min(job.target.resident_ctas, job.target.resident_warps // job.warps)
    by_registers = _ctas_by_registers(job, loop, loads)
    is_crowded = 3 * by_registers <= by_threads  # the count is rough, so only a clear shortage counts
    # Of so few CTAs, a good part is reducing or storing at any time, and has nothing in flight.
    ctas, needed_bytes = (by_registers, BYTES_IN_FLIGHT * 3 // 2) if is_crowded else (by_threads, BYTES_IN_FLIGHT)
    obstacles = Obstacles(job)
    loads = leading_loads(obstacles.bounds, loop, loads)
    if ctas * sum(bytes_of(load.result) for load in loads) >= needed_bytes:
        return False  # loading one iteration ahead, into registers, is enough
    room_bytes = min(PIPELINE_BYTES, shared_bytes_per_cta(job, ctas) - KB) if is_crowded else PIPELINE_BYTES
    loads = [load for load in loads if _may_run_ahead(job, obstacles, loop, load)]
    if _batch(job, obstacles.bounds, loop, loads, room_bytes):
        return True
    # A stage more than memory needs has measured slower. One is in use, and the others are in flight.
    stage_bytes = max(1, sum(bytes_of(load.result) for load in loads))
    room_bytes = min(room_bytes, (1 + cdiv(needed_bytes, ctas * stage_bytes)) * stage_bytes)
    return is_crowded and _stage_each_iteration(job, obstacles.bounds, loop, loads, room_bytes)


def _may_run_ahead(job: Job, obstacles: Obstacles, loop: scf.ForOp, load: ops.LoadOp) -> bool:
    if load.parent_op() is not loop or defined_in(loop, load.memory) or obstacles.to_running_ahead(loop, load):
        return False
    is_picked = any(isinstance(value.owner, ops.PickOp | ops.FlatOp) for value in closure([load.memory]))
    return not is_picked and load.result not in picked_ids(job) and dtype_of(load.result) != BOOL


def _trips(bounds: Bounds, loop: scf.ForOp) -> int:
    """An upper bound on the loop's iterations."""
    return (bounds.range(loop.ub).high - bounds.range(loop.lb).low) // max(1, bounds.range(loop.step).low)


def _stage_each_iteration(
    job: Job, bounds: Bounds, loop: scf.ForOp, loads: Sequence[ops.LoadOp], room_bytes: int
) -> bool:
    loads = [load for load in loads if len(shape_of(load.result)) == 2 and _can_copy(job, bounds, load)]
    stage_bytes = sum(bytes_of(load.result) for load in loads)
    if (
        not loads
        or _trips(bounds, loop) < 2 * LEAST_STAGES
        or stage_bytes * LEAST_STAGES > job.target.shared_bytes // 2
    ):
        return False
    layouts = {load: _stage_layout(job, bounds, load) for load in loads}
    for load, tile in zip(loads, _pipeline(job, layouts, room_bytes), strict=True):
        job.remark(load, "pipeline", "copied ahead by cp.async, since few CTAs fit an SM")
        replace(load, Builder.before(load).make(LocalLoadOp, [tile.result], [load.result.type]).result)
    return True


def _batch(job: Job, bounds: Bounds, loop: scf.ForOp, loads: Sequence[ops.LoadOp], room_bytes: int) -> bool:
    step = int(constant_of(loop.step) or 0)
    walks = [walk for load in loads if (walk := _walk(bounds, loop, load))] if step > 0 else []
    if not walks:
        return False
    fitting = room_bytes // GOOD_STAGES // sum(bytes_of(walk.load.result) for walk in walks)
    count = floor_power_of_two(min(fitting, _trips(bounds, loop) // 2, ITERATIONS[-1]))
    if count not in ITERATIONS or count * step > Interval.of(I32).high:
        return False

    builder = Builder.before(loop)
    outer = builder.loop(loop.lb, loop.ub, builder.constant(count * step, dtype_of(loop.step)), loop.iter_args)
    with builder.inside(outer.body.block):
        slices = {walk: _slice_of_batch(builder, loop, walk, count) for walk in walks}
        builder.finish(*outer.body.block.args[1:])
    bounds = Bounds(job.kernel, job.options)
    slices = {walk: load for walk, load in slices.items() if _can_copy(job, bounds, load)}
    if not slices:
        replace(outer, *outer.iter_args)
        return False
    layouts = {load: _stage_layout(job, bounds, load, walk.axis) for walk, load in slices.items()}
    tiles = _pipeline(job, layouts, room_bytes)
    inner = _nest(bounds, loop, outer)
    for walk, tile in zip(slices, tiles, strict=True):
        job.remark(walk.load, "pipeline", f"copied ahead by cp.async, {count} iterations to a stage")
        inner = _read_from_batch(inner, walk, tile, count)
    return True


def _walk(bounds: Bounds, loop: scf.ForOp, load: ops.LoadOp) -> _Walk | None:
    counter, moves = loop.body.block.args[0], []
    for offset in load.offsets:
        terms = bounds.modular(offset).terms
        others = [atom for atom in terms if atom is not counter and not isinstance(atom, str)]
        if counter in closure(others):
            return None
        moves.append(terms.get(counter, 0) * int(constant_of(loop.step) or 0))
    moving = [axis for axis, move in enumerate(moves) if move]
    if len(moving) != 1 or abs(moves[moving[0]]) != load.lengths[moving[0]]:
        return None
    walk = _Walk(load, moving[0], moves[moving[0]] < 0)
    return walk if len(walk.axes) <= 2 else None


def _slice_of_batch(builder: Builder, loop: scf.ForOp, walk: _Walk, count: int) -> ops.LoadOp:
    """Builds the load of a whole batch, which starts at the counter of the builder's block."""
    load, mapping = walk.load, dict[SSAValue, SSAValue]({loop.body.block.args[0]: builder.block.args[0]})
    builder.location = load.location
    clone_ops(builder, backward_slice(loop, load.offsets), mapping)
    offsets, lengths = [mapping.get(offset, offset) for offset in load.offsets], list(load.lengths)
    if walk.is_backward:
        rest = builder.constant((count - 1) * walk.length, dtype_of(offsets[walk.axis]))
        offsets[walk.axis] = builder.elementwise("sub", offsets[walk.axis], rest)
    lengths[walk.axis] *= count
    batch = builder.load(load.memory, offsets, lengths, [-1, *walk.axes][-2:]).owner
    assert isinstance(batch, ops.LoadOp)
    return batch


def _can_copy(job: Job, bounds: Bounds, load: ops.LoadOp) -> bool:
    width, is_view = width_of(job, bounds, load), isinstance(load.memory.owner, ops.ViewOp)
    is_wide = width.axis is not None and width.aligned * dtype_of(load.result).bytes >= 4
    return is_wide and not (is_view and width.edges < width.aligned)


def _stage_layout(job: Job, bounds: Bounds, load: ops.LoadOp, batched_axis: int | None = None) -> SharedLayout:
    """If an iteration takes a little of each line, the lines are padded, so that they start on different banks."""
    shape, element_bytes = list(shape_of(load.result)), dtype_of(load.result).bytes
    axis = width_of(job, bounds, load).axis
    assert axis
    if load.axes[axis] == batched_axis and shape[ROW + COL - axis] > 1:
        shape[axis] += VECTOR_BYTES // element_bytes
    return SharedLayout.plain(shape, element_bytes, axis)


def _pipeline(job: Job, layouts: dict[ops.LoadOp, SharedLayout], room_bytes: int) -> list[PipelinedLoadOp]:
    """The loads as tiles of one stage. Each stands just before its load, which the caller replaces."""
    sizes = [round_up(layout.bytes, layout.alignment_bytes) for layout in layouts.values()]
    most_stages = max(LEAST_STAGES, min(MOST_STAGES, room_bytes // sum(sizes)))
    pipeline = job.add_pipeline(Stages("cp.async", sum(sizes), most_stages=most_stages)).result
    stage, tiles = Builder.before(next(iter(layouts))).make(ConsumerWaitOp, [pipeline], [value_type(I32)]).stage, []
    for index, (load, layout) in enumerate(layouts.items()):
        kind = value_type(dtype_of(load.result), shape_of(load.result), layout)
        attributes = {"axes": load.axes_attr, "offset_bytes": integer(sum(sizes[:index]))}
        tiles.append(
            Builder.before(load).make(PipelinedLoadOp, [*load.operands, pipeline, stage], [kind], **attributes)
        )
    return tiles


def _nest(bounds: Bounds, loop: scf.ForOp, outer: scf.ForOp) -> scf.ForOp:
    """Moves the loop into the outer one, to run the iterations of one batch."""
    (first, *carried), end = outer.body.block.args, terminator(outer.body.block)
    last: SSAValue = first
    builder = Builder.before(end)
    builder.location = loop.location
    if not bounds.cannot_overstep(outer):  # then the sum stops at the largest index
        largest = Interval.of(dtype_of(first)).high - int(constant_of(outer.step) or 0)
        last = builder.elementwise("min", first, builder.constant(largest, dtype_of(first)))
    high = builder.elementwise("min", builder.elementwise("add", last, outer.step), loop.ub)
    for old, new in zip(loop.results, outer.results, strict=True):
        old.replace_all_uses_with(new)
    loop.detach()
    builder.insert(loop)
    loop.operands, end.operands = [first, high, loop.step, *carried], loop.results
    if flags.UNROLL.get(loop) is None:
        copies = min(UNROLLED_OPS // len(list(loop.walk())), 8)
        flags.UNROLL.set(loop, floor_power_of_two(copies))
    return loop


def _read_from_batch(loop: scf.ForOp, walk: _Walk, batch: PipelinedLoadOp, count: int) -> scf.ForOp:
    """The loop, which now also carries the position of this iteration's slice in the batch."""
    first = Builder.before(loop).constant((count - 1) * walk.length if walk.is_backward else 0, I32)
    loop = recarry(loop, range(len(loop.results)), [(first, first)])
    start, end, builder = loop.body.block.args[-1], terminator(loop.body.block), Builder.before(walk.load)
    move = builder.constant(-walk.length if walk.is_backward else walk.length, I32)
    end.operands[len(end.operands) - 1] = builder.elementwise("add", start, move)

    axis, dtype, shape = batch.walker(walk.axis), dtype_of(batch.result), list(shape_of(batch.result))
    assert axis
    shape[axis] = walk.length
    kind = value_type(dtype, shape, shared_layout_of(batch.result))
    part = builder.make(SubviewOp, [batch.result, start], [kind], axis=integer(axis)).result
    tile = builder.make(LocalLoadOp, [part], [value_type(dtype, shape)]).result
    is_column = shape_of(walk.load.result) == tuple(shape[::-1]) != tuple(shape)
    replace(walk.load, builder.transpose(tile) if is_column else builder.reshape(tile, shape_of(walk.load.result)))
    return loop
