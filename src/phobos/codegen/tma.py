"""Loads by TMA, and the tensor maps that loads and stores go through."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import BlockArgument, SSAValue

from phobos.codegen.assembly import At, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Number, Value
from phobos.codegen.pipelines import full_barrier
from phobos.codegen.provenance import Node
from phobos.codegen.roles import one_thread
from phobos.contract import Argument
from phobos.ir.gpu.attributes import Pages
from phobos.ir.gpu.ops import TmaStoreOp
from phobos.ir.gpu.pipelines import TmaLoadOp, pipeline_of
from phobos.ir.tile.ops import PickOp
from phobos.ir.types import dtype_of, layout_of
from phobos.ir.walking import root_of
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.target import MAX_NARROW_EXTENT


def box_operand(
    e: Emitter, op: TmaLoadOp | TmaStoreOp, layout: SharedLayout, lines: int, corner: Sequence[Number]
) -> At:
    """A tensor map whose box is `lines` lines of one panel, and the coordinates of `corner` in the slice."""
    tensor, pages = root_of(op.memory), op.pages.data if isinstance(op, TmaLoadOp) and op.pages else None
    assert isinstance(tensor, BlockArgument)
    inner = op.axes[layout.axis]
    spanned = [pages.axis] if pages else op.axes
    axes = [inner, *(axis for axis in reversed(range(len(op.offsets))) if axis != inner)]
    box = [layout.panel, *(lines if axis in spanned else 1 for axis in axes[1:])]
    name = e.entry.names[tensor.index]
    described = Argument(type="tensormap", tensor=name, axes=axes, box=box, swizzle_bytes=layout.swizzle_bytes)
    if pages and pages.step > 1:
        described["steps"] = [pages.step if axis == pages.axis else 1 for axis in axes]
    if described not in e.tensor_maps:
        e.tensor_maps.append(described)
    steps = dict(zip(op.axes, corner, strict=True))
    picked = _page_start(e, op.memory, pages, corner[ROW + COL - layout.axis]) if pages else {}
    coordinates = [picked[axis] if axis in picked else _coordinate(e, op, axis) + steps.get(axis, 0) for axis in axes]
    return At(Value(e.f, "ptr", f"%map{e.tensor_maps.index(described)}"), coordinates)


def _page_start(e: Emitter, memory: SSAValue, pages: Pages, line: Number) -> dict[int, Value]:
    """The position of this line on each picked axis. The thread holds the ids of some row of its page."""
    assert isinstance(line, int)
    found = {}
    while isinstance(pick := memory.owner, PickOp):
        axis, layout, memory = pick.axis.value.data, layout_of(pick.ids), pick.memory
        assert layout.thread_reach(COL) < pages.rows
        position = e[pick.ids][layout.registers_at(2)[0, line - line % pages.rows]]
        position, more = _less_constant(e.provenance.of(position, dtype_of(pick.ids)))
        if axis == pages.axis:
            position -= e.f.of(e.origin(layout, 2)[COL] * pages.step).resized(position.type)
            more += line % pages.rows * pages.step
        found[axis] = _clamped(position) + more
    return found


def _less_constant(position: Node) -> tuple[Value, int]:
    """The position as a value plus a small constant.

    Pages at small distances from one position then share its clamp, which spares the producer's few registers.
    """
    for base, other in (position.args, position.args[::-1]) if position.fn == "add" else ():
        if other.range and other.range.low == other.range.high and 0 <= other.range.low <= MOST_ELEMENTS:
            return base.value, other.range.low
    return position.value, 0


def _clamped(start: Value) -> Value:
    return start.f.clamp(start, -MAX_NARROW_EXTENT, MAX_NARROW_EXTENT).resized("i32")


def _coordinate(e: Emitter, op: TmaLoadOp | TmaStoreOp, axis: int) -> Value:
    """The slice's start as an `i32`, clamped so that it cannot wrap inside the slice. A start outside stays outside."""
    start = e[op.offsets[axis]]
    if isinstance(op, TmaStoreOp):  # it faults on a negative coordinate, so that is taken as one past the end
        return e.f.unsigned("min", start, MAX_NARROW_EXTENT).resized("i32")
    return _clamped(start)


@emits(TmaLoadOp)
def _tma_load(e: Emitter, op: TmaLoadOp) -> None:
    f, tile, boxes = e.f, e[op.destination], op.boxes
    full, layout = At(full_barrier(e, pipeline_of(op), e[op.stage])), tile.layout
    corner = op.corner.get_values() if op.corner else (0, 0)
    assert boxes

    def box_at(line: Number, place: Number) -> At:
        row, col = (line, place) if layout.axis == COL else (place, line)
        return box_operand(e, op, layout, boxes.lines, (row + int(corner[0]), col + int(corner[1])))

    def copy(box: At, line: Number, place: Number, multicast: bool = False) -> None:
        space = "shared::cta" if e.target.tma_into_own_cta else "shared::cluster"
        name = f"cp.async.bulk.tensor.{len(box.coordinates)}d.{space}.global.mbarrier::complete_tx::bytes"
        to = At(tile.address + place // layout.panel * layout.panel_bytes + line * layout.pitch_bytes)
        if multicast:
            run(f, f"{name}.multicast::cluster", to, box, full, f.constant("i16", 0b11))
        else:
            run(f, name, to, box, full)

    def alone() -> list[Value]:
        for line, place in boxes.corners:
            copy(box_at(line, place), line, place)
        return []

    def together() -> list[Value]:
        is_first = (f.special("ctaid.x") % 2).equals(0)
        for first, second in zip(boxes.corners[::2], boxes.corners[1::2], strict=True):
            line, place = (f.select(is_first, f.of(a), b) for a, b in zip(first, second, strict=True))
            if op.pages:  # their ids are in different registers
                one, other = box_at(*first), box_at(*second)
                pairs = zip(one.coordinates, other.coordinates, strict=True)
                box = At(one.address, [f.select(is_first, a, b) for a, b in pairs])
            else:
                box = box_at(line, place)
            copy(box, line, place, multicast=True)
        return []

    with one_thread(e):
        if op.expects:
            run(f, "mbarrier.expect_tx.relaxed.cta.shared::cta.b64", full, boxes.bytes)
        if op.multicast and e.multicasts is not None:
            f.branch(e.multicasts, together, alone)
        else:
            alone()


def prefetch_maps(e: Emitter) -> None:
    """Goes back to where the pipelines were initialized, now that all the maps are known."""
    if e.map_prefetches is not None:
        with e.f.resume(e.map_prefetches):
            for index in range(len(e.tensor_maps)):
                run(e.f, "prefetch.tensormap", At(Value(e.f, "ptr", f"%map{index}")))
