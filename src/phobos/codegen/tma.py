"""Rings that a producer thread fills by TMA.

The producer runs the kernel's own loops, cut down to what decides where and when it copies. Each
stage has two barriers: `full`, which TMA completes, and `empty`, at which each consumer warp arrives.
TMA cannot follow a `pick` or stop at a `window`, so a whole producer warpgroup gathers those slices
by `cp.async`, and each of its threads arrives at `full` too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job, Ring
from phobos.codegen import ptx
from phobos.codegen.assembly import At, compute, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Number, Value
from phobos.contract import Argument
from phobos.ir.scheduled import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, decided
from phobos.ir.tile import ops
from phobos.ir.walking import enclosing
from phobos.layout.boxes import Boxes
from phobos.layout.registers import COL
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeline import producer_inputs
from phobos.target import MAX_NARROW_EXTENT


def producer_part(job: Job) -> set[Operation | SSAValue]:
    """The ops and values that the producer needs."""
    func, part = job.kernel.func, set[Operation | SSAValue]()
    for op in func.walk():
        if isinstance(op, ConsumerWaitOp | PipelinedLoadOp | StreamedLoadOp) and decided(op, "ring").engine == "tma":
            values = producer_inputs(op)
            part.update([op, *enclosing(op)], values, (v.owner for v in values if isinstance(v.owner, Operation)))
    return part


def _full(e: Emitter, ring: Ring, stage: Number) -> Value:
    return e.shared + ring.barriers_offset_bytes + stage * 16


def _empty(e: Emitter, ring: Ring, stage: Number) -> Value:
    return _full(e, ring, stage) + 8


def _sharers(e: Emitter, ring: Ring) -> Number:
    """How many CTAs read what is copied into a stage."""
    return e.pairing.cast("zext", "i32") + 1 if ring.multicast and e.pairing is not None else 1


def initialize_barriers(e: Emitter) -> None:
    for ring in [ring for ring in e.job.rings if ring.engine == "tma"]:
        for stage in range(ring.depth):
            run(e.f, "mbarrier.init.shared::cta.b64", At(_full(e, ring, stage)), 1 + 128 * ring.gathers)
            run(e.f, "mbarrier.init.shared::cta.b64", At(_empty(e, ring, stage)), _sharers(e, ring) * e.job.warps)
    run(e.f, "fence.mbarrier_init.release.cluster")


def await_stage(e: Emitter, ring: Ring, stage: Value, phase: Value, copied_bytes: int) -> None:
    if e.only is None:
        ptx.wait_for_phase(_full(e, ring, stage), phase)
        if ring.gathers:
            ptx.fence_async_proxy(e.f)
        return
    await_empty(e, ring, stage, phase)
    with _in_one_thread(e):
        run(e.f, "mbarrier.arrive.expect_tx.shared::cta.b64", "_", At(_full(e, ring, stage)), copied_bytes)


def await_empty(e: Emitter, ring: Ring, stage: Value, phase: Value) -> None:
    # A thread that a ring does not wait for could miss one of its phases, so it stays away.
    with nullcontext() if ring.gathers else _in_one_thread(e):
        ptx.wait_for_phase(_empty(e, ring, stage), phase ^ 1)  # on a fresh barrier, parity 1 passes at once


def arrive_after_copies(e: Emitter, ring: Ring, stage: Value) -> None:
    run(e.f, "cp.async.mbarrier.arrive.noinc.shared::cta.b64", At(_full(e, ring, stage)))


def elected(e: Emitter) -> AbstractContextManager[None]:
    """Around the whole producer. It is one thread, unless it gathers: then only its TMA is."""
    return _elect(e, not any(ring.gathers for ring in e.job.rings))


def _in_one_thread(e: Emitter) -> AbstractContextManager[None]:
    return _elect(e, any(ring.gathers for ring in e.job.rings))


@contextmanager
def _elect(e: Emitter, here: bool) -> Iterator[None]:
    if here:
        with e.f.when(e.warp.equals(e.job.warps)), e.f.when(ptx.elect(e.f)):
            yield
    else:
        yield


def box_operand(e: Emitter, op: ops.SliceOp, layout: SharedLayout, lines: int, corner: Sequence[Number]) -> At:
    """A tensor map whose box is `lines` lines of one panel, and the coordinates of `corner` in the slice."""
    assert isinstance(op.memory, BlockArgument)
    inner = op.axes[layout.axis]
    axes = [inner, *(axis for axis in reversed(range(len(op.offsets))) if axis != inner)]
    box = [layout.panel, *(lines if axis in op.axes else 1 for axis in axes[1:])]
    name = e.job.kernel.parameters[op.memory.index].name
    described = Argument(type="tensormap", tensor=name, axes=axes, box=box, swizzle_bytes=layout.swizzle_bytes)
    if described not in e.tensor_maps:
        e.tensor_maps.append(described)
    steps = dict(zip(op.axes, corner, strict=True))
    starts = [_coordinate(e, op, axis) for axis in axes]
    coordinates = [start + steps.get(axis, 0) for start, axis in zip(starts, axes, strict=True)]
    return At(Value(e.f, "ptr", f"%map{e.tensor_maps.index(described)}"), coordinates)


def _coordinate(e: Emitter, op: ops.SliceOp, axis: int) -> Value:
    """An `i32`, which must not wrap inside the slice. A start that is farther than any tensor map's end stays so."""
    start = op.offsets[axis]
    if isinstance(op, ops.StoreOp) and not e.bounds.never_negative(start):
        # A store faults on a negative coordinate. Such a slice is all outside, as it is past the end.
        return e.f.unsigned("min", e[start], MAX_NARROW_EXTENT).resized("i32")
    return e.f.clamp(e[start], -MAX_NARROW_EXTENT, MAX_NARROW_EXTENT).resized("i32")


def copy_boxes(
    e: Emitter,
    op: PipelinedLoadOp | StreamedLoadOp,
    stage: Value,
    address: Value,
    boxes: Boxes,
    corner: Sequence[int] = (0, 0),
) -> None:
    """Copies the part of the slice from `corner` on."""
    f, full, layout = e.f, At(_full(e, decided(op, "ring"), stage)), boxes.layout

    def copy(line: Number, place: Number, multicast: bool = False) -> None:
        row, col = (line, place) if layout.axis == COL else (place, line)
        box = box_operand(e, op, layout, boxes.lines, (row + corner[0], col + corner[1]))
        name = f"cp.async.bulk.tensor.{len(box.coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        to = At(address + place // layout.panel * layout.panel_bytes + line * layout.pitch_bytes)
        if multicast:
            run(f, f"{name}.multicast::cluster", to, box, full, f.constant("i16", 0b11))
        else:
            run(f, name, to, box, full)

    def alone() -> list[Value]:
        for line, place in boxes.corners:
            copy(line, place)
        return []

    def together() -> list[Value]:
        is_first = (f.special("ctaid.x") % 2).equals(0)
        for first, second in zip(boxes.corners[::2], boxes.corners[1::2], strict=True):
            line, place = (f.select(is_first, f.of(a), b) for a, b in zip(first, second, strict=True))
            copy(line, place, multicast=True)
        return []

    with _in_one_thread(e):
        if decided(op, "multicast") and e.pairing is not None:
            f.branch(e.pairing, together, alone)
        else:
            alone()


def prefetch_maps(e: Emitter) -> None:
    for index in range(len(e.tensor_maps)):
        run(e.f, "prefetch.tensormap", At(Value(e.f, "ptr", f"%map{index}")))


@emits(ConsumerReleaseOp)
def _release(e: Emitter, op: ConsumerReleaseOp) -> None:
    f, ring, stage = e.f, decided(op, "ring"), e[op.stage]
    if decided(op, "by_threads") and not decided(op.prev_op or op, "by_threads"):
        # Without the fence, TMA has overwritten a stage while loads from it were still on their way.
        ptx.fence_async_proxy(f)
        ptx.sync_warp(f)
    guard = e.lane < _sharers(e, ring)
    if ring.multicast:
        rank = (f.special("ctaid.x") ^ e.lane) % 2
        barrier = compute(f, "mapa.shared::cluster.u32", "i32", _empty(e, ring, 0), rank) + stage * 16
        run(f, "mbarrier.arrive.shared::cluster.b64", "_", At(barrier), guard=guard)
    else:
        run(f, "mbarrier.arrive.shared::cta.b64", "_", At(_empty(e, ring, stage)), guard=guard)
