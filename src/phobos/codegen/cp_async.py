"""Copies by `cp.async`, and their groups."""

from __future__ import annotations

from functools import partial

from phobos.codegen.assembly import At, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.memories import Slice, vectors
from phobos.ir.gpu.pipelines import AsyncCommitOp, AsyncCopyOp, AsyncWaitOp
from phobos.ir.kernel import span_of
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.registers import Point


@emits(AsyncCopyOp)
def _async_copy(e: Emitter, op: AsyncCopyOp) -> None:
    f, tile, layout, shape = e.f, e[op.destination], op.layout.data, shape_of(op.destination)
    part, origin, within = Slice(e, op, layout), e.origin(layout, 2), e.within(layout, shape, [-2, -1])
    width, element_bytes, axis = part.access.width, dtype_of(op.destination).bytes, tile.layout.axis
    size = width.aligned * element_bytes
    name = "cp.async.cg.shared.global" if size == 16 else "cp.async.ca.shared.global"
    guard = e[op.guard]
    is_copier = all_of([guard if guard.number is None else bool(guard.number), e.is_first_replica(layout)])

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
    if not op.interleaved:
        e.catch_up()


@emits(AsyncCommitOp)
def _async_commit(e: Emitter, op: AsyncCommitOp) -> None:
    e.postponed.append(lambda: run(e.f, "cp.async.commit_group"))
    if not op.interleaved:
        e.catch_up()


@emits(AsyncWaitOp)
def _async_wait(e: Emitter, op: AsyncWaitOp) -> None:
    if op.pending is None:
        run(e.f, "cp.async.wait_all")
    else:
        run(e.f, "cp.async.wait_group", op.pending.value.data)
