"""Slices: making views, and reading and writing memory through them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeGuard

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue
from xdsl.traits import Pure

from phobos.check import steps
from phobos.check.arithmetic import apply, as_read, calculate
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Entity, Scalar, Size, Value, View, Window, counted, shape_text
from phobos.contract import Formula
from phobos.diagnostics import DoesNotFit, Span
from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.ir.builder import integer
from phobos.ir.tile import ops, threads
from phobos.ir.types import Memory, MemoryType, memory_of, value_type
from phobos.limits import MAX_EXTENT, MAX_RANK, MAX_TILE_ELEMENTS
from phobos.target import MAX_NARROW_EXTENT

_HARMLESS = (ops.GetOp, ops.WithinOp, threads.GetRunOp, threads.ShuffleOp, threads.WarpFoldOp)


@frozen
class Cut:
    """One subscript, evaluated. With neither `end` nor `length`, a range runs to the end of the axis."""

    span: Span
    start: Value
    end: Value | None = None
    length: Value | None = None
    is_point: bool = False
    ids: Computed | None = None  # of `pick`
    step: int = 1
    starts_last: bool = False  # it runs backwards and gives no start. `padded` then fills that in.


def check_tile_size(cx: Context, shape: Sequence[int]) -> None:
    if min(shape, default=1) < 1:
        raise cx.error(f"a tile's sizes must be positive, and these are {shape_text(tuple(shape))}")
    if len(shape) > MAX_RANK:
        raise cx.error(f"a tile has {len(shape)} axes, and the limit is {MAX_RANK}")
    if (count := math.prod(shape)) > MAX_TILE_ELEMENTS:
        message = (
            f"a tile of shape {shape_text(tuple(shape))} has {count:,} elements, and the limit is {MAX_TILE_ELEMENTS:,}"
        )
        raise cx.site.error(message, "work through the data in a loop over smaller tiles", DoesNotFit)


def whole(cx: Context, memory: SSAValue, name: str) -> View:
    kind = memory_of(memory)
    cx.memory_names.setdefault(memory, name)
    sizes = tuple(size if isinstance(size, int) else extent(cx, size) for size in kind.shape)
    offsets = (cx.integer(0),) * len(sizes)
    return View(kind.dtype, kind.dtype, sizes, memory, offsets, name, cx.site, masked=kind.space == "global")


def extent(cx: Context, name: str) -> Scalar:
    return cx.scalar(cx.builder.extent(name, cx.index), form=cx.forms.extent(name))


def allocate(cx: Context, dtype: DType, shape: Sequence[int], name: str, value: SSAValue | None = None) -> View:
    view = whole(cx, cx.builder.alloc(dtype, shape), name)
    if value:
        cx.builder.store(view.memory, offsets_of(cx, view), value)
    return view


def workspace(cx: Context, name: str, dtype: DType, shape: tuple[int | str, ...], sizes: list[Formula]) -> View:
    """A dense tensor that the launcher allocates. It computes the extents in `shape` from `sizes`."""
    strides: list[Formula] = [1]
    for size in sizes[:0:-1]:
        inner = strides[0]
        strides.insert(0, size * inner if isinstance(size, int) and isinstance(inner, int) else ["mul", size, inner])
    cx.workspaces[name] = {"name": name, "dtype": dtype.name, "shape": sizes, "strides": strides}
    kind = MemoryType(Memory(shape, dtype, "global"))
    return whole(cx, cx.builder.make(threads.ScratchOp, (), [kind], tensor=StringAttr(name)).result, name)


def is_tensor(view: View) -> bool:
    return memory_of(view.memory).space == "global"


def has_no_axes(entity: Entity) -> TypeGuard[View]:
    """Whether it is a tensor of rank 0. Its name stands for its element, in a flat view."""
    flat = entity.memory.owner if isinstance(entity, View) else None
    return isinstance(flat, ops.FlatOp) and not memory_of(flat.memory).shape


def is_dense(view: View) -> bool:
    return not (view.picks or view.steps)


def is_whole(cx: Context, view: View) -> bool:
    sizes = [cx.form(size) if isinstance(size, int) else cx.forms.extent(size) for size in memory_of(view.memory).shape]
    starts_at_zero = all(cx.form(offset) == cx.form(0) for offset in view.offsets)
    return starts_at_zero and not view.window and is_dense(view) and sizes == [cx.form(size) for size in view.shape]


def identity(cx: Context, view: View) -> Hashable:
    """Equal for views of the same elements."""
    sides = map(cx.form, (*view.offsets, *view.shape))
    return view.memory, *sides, view.window, *view.picks.items(), *view.steps.items()


def offsets_of(cx: Context, view: View) -> list[SSAValue]:
    """The view's offsets into `masked_memory`. An axis with a step is picked there, so its offset is 0."""
    return [cx.ssa(0 if axis in view.steps else offset) for axis, offset in enumerate(view.offsets)]


def padded(cx: Context, shape: tuple[Size, ...], cuts: Sequence[Cut], name: str) -> list[Cut]:
    """A cut for each axis: leading axes of size 1 may go without."""
    missing = len(shape) - len(cuts)
    if missing < 0 or any(size != 1 for size in shape[:missing]):
        axes = f"{len(shape)} {'axis' if len(shape) == 1 else 'axes'}"
        help = "`:` takes a whole axis" if missing > 0 else None
        raise cx.error(f"`{name}` has {axes}, {shape_text(shape)}, but {counted(len(cuts), 'subscript')}", help)
    started = [
        replace(cut, start=calculate(cx, "sub", size, 1), starts_last=False) if cut.starts_last else cut
        for cut, size in zip(cuts, shape[missing:], strict=True)
    ]
    return [Cut(cuts[0].span, cx.integer(0), is_point=True)] * missing + started


def takes_all(cx: Context, cut: Cut, size: Size) -> bool:
    return cut.step == 1 and cx.form(cut.start) == cx.form(0) and length_of(cx, cut, size) == size


def length_of(cx: Context, cut: Cut, size: Size) -> Size:
    if cut.is_point:
        return 1
    length = cut.length
    if length is None and cut.step != 1:
        length = steps.count_between(cx, cut.start, cut.end or cx.size_value(size if cut.step > 0 else -1), cut.step)
    if length is None:
        end = cut.end or cx.size_value(size)
        form = cx.form(end) - cx.form(cut.start)
        length = calculate(cx, "sub", end, cut.start) if form.terms else cx.integer(form.constant)
    if isinstance(length, Scalar):
        return length
    assert isinstance(length, Constant)
    if length.number < 0 or (length.number == 0 and cut.length):
        is_negative = isinstance(cut.end, Constant) and cut.end.number < 0
        help = "a negative bound does not count from the end" if is_negative else "`start :+ n` is `n` elements"
        if cut.step < 0 and not cut.length:
            help = "with a negative step, the start is the larger bound"
        raise cx.error(f"a slice's length must be positive, and this one is {length.number}", help, cut.span)
    return int(length.number)


def check_not_picked(cx: Context, view: View) -> None:
    if not is_dense(view):
        kind = "picked" if view.picks else "stepped"
        message = f"this {kind} slice of `{view.name}` can only be loaded, stored or added to as a tile"
        raise cx.error(message, "copy it to a `var` first")


def slice_view(cx: Context, view: View, cuts: Sequence[Cut]) -> View:
    check_not_picked(cx, replace(view, steps={}))
    if view.row_axis is not None and len(cuts) == 2:
        cuts = [cuts[0], *[Cut(cuts[0].span, cx.integer(0), is_point=True)] * (-2 - view.row_axis), cuts[1]]
    cuts = padded(cx, view.shape, cuts, view.name)
    is_element = all(cut.is_point for cut in cuts)
    lengths = [length_of(cx, cut, size) for cut, size in zip(cuts, view.shape, strict=True)]
    if not view.masked or (is_element and view.window):
        for axis, (cut, length, size) in enumerate(zip(cuts, lengths, view.shape, strict=True)):
            _keep_within(cx, cut, length, size, f"axis {axis} of `{view.name}`")
    offsets = tuple(steps.advanced(cx, view, axis, cut.start) for axis, cut in enumerate(cuts))
    paces = {axis: view.steps.get(axis, 1) * cut.step for axis, cut in enumerate(cuts) if lengths[axis] not in (0, 1)}
    part = replace(view, shape=tuple(lengths), offsets=offsets, site=cx.site, masked=False, is_element=is_element)
    points = view.points | {axis - len(cuts) for axis, cut in enumerate(cuts) if cut.is_point}
    is_long = [not isinstance(length, int) or length > MAX_TILE_ELEMENTS for length in lengths]
    long_axes = [axis for axis, cut in enumerate(cuts) if cut.length and is_long[axis]]
    long_axes += [axis for axis in view.long_axes if is_long[axis] and not cuts[axis].end]
    paces = {axis: pace for axis, pace in paces.items() if pace != 1}
    return replace(part, long_axes=frozenset(long_axes), steps=paces, points=points, row_axis=None)


def _keep_within(cx: Context, cut: Cut, length: Size, size: Size, what: str) -> None:
    if cut.step != 1 and length != 0:  # test the dense slice from its lowest position to its highest
        last = calculate(cx, "mul", calculate(cx, "sub", length, 1), abs(cut.step))
        cut = Cut(cut.span, cut.start if cut.step > 0 else calculate(cx, "sub", cut.start, last))
        length = length_of(cx, replace(cut, length=calculate(cx, "add", last, 1)), size)
    start, room = cx.form(cut.start), cx.form(size) - cx.form(cut.start) - cx.form(length)
    if start.terms or room.terms:
        cx.builder.within(cx.ssa(cut.start), cx.ssa(length), cx.ssa(size), what)
    elif start.constant < 0 or room.constant < 0:
        end = f" to {start.constant + length - 1}" if isinstance(length, int) and length > 1 else ""
        limit = f", which has size {size}" if isinstance(size, int) else ""
        help = "only slices of tensors are masked; those of tiles and views must stay inside"
        raise cx.error(f"position {start.constant}{end} is outside {what}{limit}", help, cut.span)


def constant_shape(cx: Context, view: View) -> tuple[int, ...]:
    for axis, size in enumerate(view.shape):
        if isinstance(size, Scalar):
            cx.ask_for_extents(size, view.site)
            message = f"the length of this slice of `{view.name}` on axis {axis} is known only at run time"
            help = "a tile needs a constant length, as in `start :+ 64`; `window` masks it at run-time bounds"
            raise view.site.error(message, help)
    return tuple(size for size in view.shape if isinstance(size, int))


def ends_of(cx: Context, view: View) -> tuple[Value, ...]:
    ends = [calculate(cx, "add", offset, size) for offset, size in zip(view.offsets, view.shape, strict=True)]
    for axis in view.long_axes:
        start, length = view.offsets[axis], cx.size_value(view.shape[axis])
        if cx.form(start) != cx.form(0) and is_tensor(view):
            # An end that wraps moves to a round number past the tensor, or to its negation, and so stays aligned.
            far = MAX_NARROW_EXTENT if cx.index.bits == 32 else MAX_EXTENT + 1
            is_backward = calculate(cx, "lt", length, 0)
            has_wrapped = calculate(cx, "ne", calculate(cx, "lt", ends[axis], start), is_backward)
            beyond = apply(cx, "select", [is_backward, cx.integer(-far), cx.integer(far)], cx.index)
            ends[axis] = apply(cx, "select", [has_wrapped, beyond, ends[axis]], cx.index)
    return tuple(ends)


def windowed(cx: Context, view: View, fill: Value | None = None) -> View:
    """The view of a tensor, with its slices masked at its own edges."""
    sizes = whole(cx, view.memory, view.name).shape if not is_dense(view) else ()
    ends = (cx.size_value(sizes[axis]) if axis in view.picks else end for axis, end in enumerate(ends_of(cx, view)))
    spans = (
        steps.edges(cx, view, axis, sizes[axis]) if axis in view.steps else pair
        for axis, pair in enumerate(zip(view.offsets, ends, strict=True))
    )
    lows, highs = zip(*spans, strict=True)
    if view.window:
        lows = tuple(calculate(cx, "max", *pair) for pair in zip(lows, view.window.lows, strict=True))
        highs = tuple(calculate(cx, "min", *pair) for pair in zip(highs, view.window.highs, strict=True))
    return replace(view, masked=True, window=Window(lows, highs, fill))


def open_edges(cx: Context, view: View) -> list[tuple[bool, bool]]:
    """For each axis, whether the slice may reach below its window, and whether above."""
    assert view.window
    edges: list[tuple[bool, bool]] = []
    for offset, size, low, high in zip(view.offsets, view.shape, view.window.lows, view.window.highs, strict=True):
        step = view.steps.get(len(edges), 1)
        first, last = cx.form(offset), cx.form(offset) + (cx.form(size) - cx.form(1)) * step
        lowest, highest = (first, last) if step > 0 else (last, first)
        gaps = lowest - cx.form(low), cx.form(high) - highest - cx.form(1)
        below, above = (bool(gap.terms) or gap.constant < 0 for gap in gaps)
        edges.append((True, True) if len(edges) in view.picks else (below, above))
    return edges


def masked_memory(cx: Context, view: View) -> SSAValue:
    """The memory for a slice's load or store."""
    memory = _behind_window(cx, view)
    for axis in (*view.picks, *view.steps):
        memory = cx.builder.pick(memory, axis, picked_positions(cx, view, axis))
    return memory


def picked_positions(cx: Context, view: View, axis: int) -> SSAValue:
    """The view's positions on an axis that is picked, or that has a step."""
    return view.picks[axis].ssa if axis in view.picks else steps.positions(cx, view, axis)


def _behind_window(cx: Context, view: View) -> SSAValue:
    """The view's memory, behind a window if it has an edge that the tensor's own masks do not cover."""
    if not view.window:
        return view.memory
    tensor, needed = whole(cx, view.memory, view.name), False
    lows, highs = list(tensor.offsets), [cx.size_value(size) for size in tensor.shape]
    for axis, (below, above) in enumerate(open_edges(cx, view)):
        for edges, edge, is_open in (lows, view.window.lows[axis], below), (highs, view.window.highs[axis], above):
            if is_open and cx.form(edge) != cx.form(edges[axis]):
                edges[axis], needed = edge, True
    return cx.builder.window(view.memory, [*map(cx.ssa, lows)], [*map(cx.ssa, highs)]) if needed else view.memory


def is_current(cx: Context, element: SSAValue) -> bool:
    """Whether it was read in this block, and no memory can have changed since."""
    op = None if cx.builder.anchor else cx.builder.block.last_op
    while op and op is not element.owner and (op.has_trait(Pure) or isinstance(op, _HARMLESS)) and not op.regions:
        op = op.prev_op
    return op is element.owner


def read_element(cx: Context, view: View) -> Value:
    """Two readings with no write between them are one value, which gives `X[S[b] : S[b] + 64]` its constant length."""
    place = "element", identity(cx, view)
    if place not in cx.runs or not is_current(cx, cx.runs[place][0]):
        cx.runs[place] = [cx.builder.get(view.memory, offsets_of(cx, view))]
    return as_read(cx, cx.scalar(cx.runs[place][0]))


def read_run(cx: Context, memory: SSAValue, offsets: Sequence[SSAValue], axis: int, length: int) -> list[SSAValue]:
    kinds = [value_type(memory_of(memory).dtype)] * length
    return list(cx.builder.make(threads.GetRunOp, [memory, *offsets], kinds, axis=integer(axis)).results)


def check_writable(cx: Context, view: View) -> None:
    if not view.writable:
        raise cx.error(f"`{view.name}` is a computed value, which cannot be changed", "declare it with `var`")


def flattened(cx: Context, view: View) -> View:
    """A view of a whole memory of constant shape, as one row."""
    return replace(whole(cx, cx.builder.flat(view.memory), view.name), writable=view.writable, masked=False)
