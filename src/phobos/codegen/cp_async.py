"""Rings that the kernel's own threads fill by `cp.async`, one group of copies for each turn of their loop."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from xdsl.dialects import scf

from phobos.analysis.access import copy_layout, width_of
from phobos.analysis.job import Ring
from phobos.codegen import ptx
from phobos.codegen.assembly import At, run
from phobos.codegen.counters import has_iteration
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Guard, Number, Value, all_of
from phobos.codegen.memories import Slice, vectors
from phobos.codegen.shared import SharedTile
from phobos.ir.editing import backward_slice
from phobos.ir.kernel import span_of
from phobos.ir.scheduled import PipelinedLoadOp, decided, shared_layout_of
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.registers import Point
from phobos.lower.mma import atoms_reading


def stage_tile(e: Emitter, op: PipelinedLoadOp, stage: Number) -> SharedTile:
    ring = decided(op, "ring")
    address = e.shared + stage * ring.stage_bytes + (ring.offset_bytes + decided(op, "offset_bytes"))
    return SharedTile(address, shared_layout_of(op.result))


def _fetches(loop: scf.ForOp) -> list[PipelinedLoadOp]:
    return [
        op for op in loop.body.block.ops if isinstance(op, PipelinedLoadOp) and decided(op, "ring").engine == "cp.async"
    ]


def fill_rings(e: Emitter, loop: scf.ForOp) -> None:
    """Starts the copies of the loop's first turns."""
    fetches = _fetches(loop)
    if not fetches or e.only is not None:
        return
    ring = decided(fetches[0], "ring")
    e.cursors[ring][0].set(e.f.of(0))
    for stage in range(ring.depth - 1):
        turn = e[loop.lb] + e[loop.step] * stage
        with e.f.when(has_iteration(e, loop, e[loop.lb], stage)):
            _copy_turn(e, loop, turn, stage)
            e.catch_up()
        run(e.f, "cp.async.commit_group")


def await_stage(e: Emitter, loop: scf.ForOp, ring: Ring, stage: Value) -> None:
    """One barrier says both that this turn's stage is full and that the last turn's is free."""
    f, now = e.f, e[loop.body.block.args[0]]
    if ring.depth == 1:
        e.barrier()
        _copy_turn(e, loop, now, 0)
        e.catch_up()
        run(f, "cp.async.commit_group")
    run(f, "cp.async.wait_group", max(0, ring.depth - 2))
    if any("wgmma" in atoms_reading(fetch.result) for fetch in _fetches(loop)):
        ptx.fence_async_proxy(f)
    e.barrier()
    if ring.depth > 1:
        # Guards and not a branch, so that the copies can be spread among the products.
        later = now + e[loop.step] * (ring.depth - 1)
        exists = has_iteration(e, loop, now, ring.depth - 1, is_running=True)
        _copy_turn(e, loop, f.select(exists, later, now), f.select(stage > 0, stage, ring.depth) - 1, exists)
        e.postponed.append(lambda: run(f, "cp.async.commit_group"))


def _copy_turn(e: Emitter, loop: scf.ForOp, turn: Value, stage: Number, guard: Guard = True) -> None:
    fetches = _fetches(loop)
    ahead = replace(e, values={**e.values, loop.body.block.args[0]: turn})
    for op in backward_slice(loop, [value for fetch in fetches for value in (fetch.memory, *fetch.offsets)]):
        ahead.emit(op)
    for fetch in fetches:
        copy_slice(ahead, fetch, stage_tile(e, fetch, stage), guard)


def copy_slice(e: Emitter, op: PipelinedLoadOp, tile: SharedTile, guard: Guard = True) -> None:
    f, width, shape = e.f, width_of(e.job, e.bounds, op), shape_of(op.result)
    element_bytes, axis = dtype_of(op.result).bytes, tile.layout.axis
    layout = copy_layout(e.job, e.bounds, op)
    part, origin, within = Slice(e, op, layout), e.origin(layout, 2), e.within(layout, shape, [-2, -1])
    size = width.aligned * element_bytes
    name = "cp.async.cg.shared.global" if size == 16 else "cp.async.ca.shared.global"
    is_copier = all_of([guard, e.is_first_replica(layout)])

    @f.located(span_of(op))
    def copy(point: Point, is_wanted: Guard) -> None:
        inside, rest = part.inside(point), []
        if width.edges < width.aligned and op.axes[axis] in part.highs:
            rest = [f.select(inside, f.clamp(part.room(op.axes[axis], point), 0, width.aligned) * element_bytes, 0)]
        elif isinstance(inside, Value):
            rest = [~inside]  # which fills in zeros
        run(f, name, At(tile.at(origin, point)), At(part.address(point)), size, *rest, guard=is_wanted)

    for point, _ in vectors(layout, 2, axis, width.aligned):
        if (is_wanted := all_of([is_copier, within(point)])) is not False:
            e.postponed.append(partial(copy, point, is_wanted))
