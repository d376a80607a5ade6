"""Emits the elementwise code that a tile value describes, now that the shape around it is known."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import field, replace

from xdsl.ir import SSAValue

from phobos.check import positions, steps, views
from phobos.check.arithmetic import Operand, assignable, calculate, convert, joint_shape, settle, shape_of
from phobos.check.context import Context
from phobos.check.values import Computed, Iota, Mapped, Scalar, Size, Tile, Value, View, shape_text
from phobos.dtypes import BOOL, I32, I64, DType
from phobos.frozen import frozen
from phobos.intmath import floor_power_of_two
from phobos.ir.types import memory_of
from phobos.limits import MAX_TILE_ELEMENTS

CHUNK_ELEMENTS_PER_THREAD = 8
CHUNK_LINE = 256


@frozen
class Frame:
    """The shape that `iota` counts in. For a slice that is written in chunks, it is one chunk."""

    shape: tuple[int, ...]
    starts: Mapping[int, Value] = field(default_factory=dict)  # of the chunk, by negative axis
    clips: bool = False  # slices of run-time length take the frame's, and read 0 past their own


def parts_of(root: Value) -> Iterator[Value]:
    """Each value under `root` once, operands first. A long sum is too deep for recursion."""
    seen, stack = set(), [(root, False)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if isinstance(value, Mapped):
                stack += [(arg, False) for arg in reversed(value.args)]


def points_of(value: Value) -> frozenset[int]:
    """The axes, from the last as -1, that have size 1 because a point took them."""
    found = {axis for part in parts_of(value) if isinstance(part, View | Computed) for axis in part.points}
    return frozenset(axis for axis in found if shape_of(value)[axis] == 1)


def emit(cx: Context, root: Value, frame: Frame) -> SSAValue:
    """The value in the type that it is held in. Its shape broadcasts to the frame's."""
    site = cx.site
    ssa = _emit(cx, root, frame, {}, {})
    cx.at(site)
    return ssa


def _emit(
    cx: Context, root: Value, frame: Frame, done: dict[Value, SSAValue], loaded: dict[Hashable, SSAValue]
) -> SSAValue:
    for value in parts_of(root):
        if value in done:
            continue
        if isinstance(value, Mapped | Iota | View):
            cx.at(value.site)
        if isinstance(value, Mapped):
            done[value] = cx.builder.elementwise(value.fn, *(done[arg] for arg in value.args), dtype=value.held)
            if value.dtype == BOOL and value.wide:
                exact = positions.compare(cx, parts_of(value.wide), frame.shape, frame.starts)
                if not exact and value.is_exact and not value.is_hashed:
                    exact = _emit(cx, value.wide, frame, done, loaded)
                done[value] = exact or done[value]
        elif isinstance(value, Iota):
            done[value] = _iota(cx, value, frame)
        elif isinstance(value, View):
            place = views.identity(cx, value)
            done[value] = loaded[place] = loaded.get(place) or _load(cx, value, frame)
        else:
            done[value] = value.ssa if isinstance(value, Computed) else cx.ssa(value)
    return done[root]


def _iota(cx: Context, iota: Iota, frame: Frame) -> SSAValue:
    rank = len(frame.shape)
    if not rank:
        help = "assign it to a tile with a type, as in `var i: tile<i32>[1, 64] = iota(1)`"
        raise cx.error("nothing here gives `iota` a shape", help)
    if not -rank <= iota.axis < rank:
        raise cx.error(f"`iota({iota.axis})` counts along an axis that the shape {shape_text(frame.shape)} lacks")
    axis = iota.axis - rank if iota.axis >= 0 else iota.axis
    counted = cx.builder.iota(axis, frame.shape[axis])
    if axis in frame.starts:
        return cx.builder.elementwise("add", counted, cx.ssa(convert(cx, frame.starts[axis], I32)))
    if frame.shape[axis] == 1 and not iota.site.prefix:
        message = f"`iota({iota.axis})` is always 0: that axis of {shape_text(frame.shape)} has size 1"
        cx.warn(iota.site, "iota", message, "axes of size 1 count too; `iota(-1)` is the last axis")
    return counted


def _chunk(cx: Context, view: View, frame: Frame) -> View:
    """The part of a view that lies in the frame."""
    offsets, shape = list(view.offsets), list(view.shape)
    for axis in range(-len(shape), 0):
        if isinstance(shape[axis], Scalar):
            offsets[axis] = steps.advanced(cx, view, axis, frame.starts.get(axis, 0))
            shape[axis] = frame.shape[axis] if -axis <= len(frame.shape) else 1
    if views.is_tensor(view):
        view = views.windowed(cx, view, view.window.fill if view.window else None)
    return replace(view, offsets=tuple(offsets), shape=tuple(shape))


def _load(cx: Context, view: View, frame: Frame) -> SSAValue:
    if frame.clips and any(isinstance(size, Scalar) for size in view.shape):
        if not views.is_tensor(view):
            return _load_clamped(cx, view, _chunk(cx, view, frame))
        view = _chunk(cx, view, frame)
    shape = views.constant_shape(cx, view)
    views.check_tile_size(cx, shape)
    loaded = cx.builder.load(views.masked_memory(cx, view), views.offsets_of(cx, view), shape)
    if not view.window or not view.window.fill:
        return loaded
    for axis, sides in enumerate(views.open_edges(cx, view)):
        for fn, edge, is_open in zip(("ge", "lt"), (view.window.lows, view.window.highs), sides, strict=True):
            if is_open:
                inside = cx.builder.elementwise(fn, *_position_and_edge(cx, view, axis, edge[axis]))
                loaded = cx.builder.elementwise("select", inside, loaded, cx.ssa(view.window.fill))
    return loaded


def _position_and_edge(cx: Context, view: View, axis: int, edge: Value) -> tuple[SSAValue, SSAValue]:
    """Both in one type, and counted from the slice's start unless the axis is picked."""
    size = views.constant_shape(cx, view)[axis]
    step = view.steps.get(axis, 1)
    if axis in view.picks or abs(step) * size > MAX_TILE_ELEMENTS:  # a `distance` stops not far beyond that
        ids = views.picked_positions(cx, view, axis)
        column = cx.builder.reshape(ids, (size,) + (1,) * (len(view.shape) - axis - 1))
        return cx.builder.convert(column, I64), cx.ssa(convert(cx, edge, I64))
    ends = [cx.ssa(convert(cx, end, I64)) for end in (edge, view.offsets[axis])]
    along = cx.builder.iota(axis - len(view.shape), size)
    along = along if step == 1 else cx.builder.elementwise("mul", along, cx.builder.constant(step, I32))
    return along, cx.builder.elementwise("distance", *ends, dtype=I32)


def _load_clamped(cx: Context, view: View, chunk: View) -> SSAValue:
    """A buffer has no masks, so a chunk that overhangs the view reads element 0 there, and drops it."""
    views.check_not_picked(cx, view)
    build, sizes, shape = cx.builder, memory_of(view.memory).shape, views.constant_shape(cx, chunk)
    position, tests = build.fill(0, I32, shape), []
    for axis, end in enumerate(views.ends_of(cx, view)):
        along, edge = _position_and_edge(cx, chunk, axis, end)
        tests.append(build.elementwise("lt", along, edge))
        along = build.elementwise("add", along, cx.ssa(convert(cx, chunk.offsets[axis], I32)))
        position = build.elementwise("mul", position, build.constant(int(sizes[axis]), I32))
        position = build.elementwise("add", position, along)
    inside = tests[0]
    for test in tests[1:]:
        inside = build.elementwise("and", inside, test)
    found = build.gather(build.flat(view.memory), build.elementwise("select", inside, position, build.constant(0, I32)))
    return build.elementwise("select", inside, found, build.constant(0, view.dtype))


def own_shape(cx: Context, value: Tile) -> tuple[int, ...]:
    """The shape of a tile that has no target."""
    if not all(isinstance(size, int) for size in value.shape):
        for part in parts_of(value):
            if isinstance(part, View):
                views.constant_shape(cx, part)
    return tuple(size for size in value.shape if isinstance(size, int))


def compute(cx: Context, value: Value, held: DType | None = None) -> Computed:
    """A tile in its own shape, held in `held` if that is given."""
    assert isinstance(value, Tile)
    shape = own_shape(cx, value)
    views.check_tile_size(cx, shape)
    source = convert(cx, value, held) if held else value
    return Computed(value.dtype, source.held, shape, cx.builder.broadcast(emit(cx, source, Frame(shape)), shape))


def settled(cx: Context, value: Value) -> Value:
    """The value evaluated here and now, in its own type."""
    return compute(cx, value, value.dtype) if isinstance(value, Tile) else settle(cx, value)


def _has_inner_point(view: View) -> bool:
    return len(view.shape) > 2 and view.shape[-2] == 1 and any(size != 1 for size in view.shape[:-2])


def check_fits(cx: Context, source: Operand, shape: tuple[Size, ...], target: str) -> None:
    given = shape_of(source.value)
    joint = joint_shape(cx, shape, given)
    padding = (1,) * (len(joint or ()) - len(shape))
    for wanted, size in zip((*padding, *shape), joint or (), strict=False):
        if wanted == 1 and isinstance(size, Scalar):
            cx.ask_for_extents(size)
    if joint != (*padding, *shape):
        help = None
        if [size for size in given if size != 1] == [size for size in shape if size != 1]:
            help = f"axes of size 1 count: write `reshape(.., {shape_text(shape)[1:-1]})`"
        elif any(isinstance(part, View) and _has_inner_point(part) for part in parts_of(source.value)):
            help = "in arithmetic, a point between two ranges keeps its axis; `reshape` that slice to 2 axes"
        raise cx.error(f"{source} is {shape_text(given)}, which does not fit {target}, {shape_text(shape)}", help)


def _aligned(cx: Context, source: Operand, shape: tuple[Size, ...]) -> Operand:
    """[R, 1, C] fits [R, C], and the other way round: a point between two ranges need not be spelled out."""
    given = shape_of(source.value)
    long = [size for size in given if size != 1]
    is_alike = len(long) > 1 and long == [size for size in shape if size != 1] and given[-1] == shape[-1]
    is_aligned = all(a == b for a, b in zip(given[::-1], shape[::-1], strict=False))
    if not is_alike or is_aligned or any(isinstance(size, Scalar) for size in long):
        return source
    tile, sizes = compute(cx, source.value), tuple(size for size in shape if isinstance(size, int))
    return replace(source, value=replace(tile, shape=sizes, ssa=cx.builder.reshape(tile.ssa, sizes)))


def filled(cx: Context, source: Operand, dtype: DType, shape: tuple[int, ...], target: str) -> SSAValue:
    """The value as a tile of exactly this type and shape."""
    source = _aligned(cx, source, shape)
    check_fits(cx, source, shape, target)
    views.check_tile_size(cx, shape)
    return cx.builder.broadcast(emit(cx, assignable(cx, source, dtype), Frame(shape)), shape)


def store(cx: Context, view: View, source: Operand, target: str, atomic: str | None = None) -> None:
    views.check_writable(cx, view)
    if not views.is_tensor(view):
        tile = filled(cx, source, view.dtype, views.constant_shape(cx, view), target)
        cx.builder.store(views.masked_memory(cx, view), views.offsets_of(cx, view), tile, atomic=atomic)
        return
    source = _aligned(cx, source, view.shape)
    check_fits(cx, source, view.shape, target)
    value = assignable(cx, source, view.dtype)
    if 0 not in view.shape:
        _store_chunks(cx, view, value, Frame(_chunk_shape(cx, view.shape), clips=True), atomic)


def _chunk_shape(cx: Context, shape: tuple[Size, ...]) -> tuple[int, ...]:
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    open_axes = [axis for axis, size in enumerate(shape) if isinstance(size, Scalar)]
    for axis in reversed(open_axes):
        room = max(1, cx.header.threads * CHUNK_ELEMENTS_PER_THREAD // math.prod(sizes))
        sizes[axis] = floor_power_of_two(room)
        if axis == open_axes[-1] and len(open_axes) > 1:
            sizes[axis] = min(sizes[axis], CHUNK_LINE)
    views.check_tile_size(cx, sizes)
    return tuple(sizes)


def _inside_part(cx: Context, view: View, axis: int, step: int) -> tuple[Value | int, Value | Size]:
    """How many positions to skip, in whole chunks, and how many to visit, so as to cover what is in the tensor.

    The slice's own length may have wrapped. So may the first of these, but not its sum with the slice's start.
    """
    start, length = view.offsets[axis], view.shape[axis]
    if (own := axis % len(view.shape)) in view.steps:
        return 0, steps.reach(cx, view, own, views.whole(cx, view.memory, view.name).shape[own])
    if cx.form(start).is_moderate and cx.form(length).is_moderate:
        return 0, length
    skipped: Value | int = 0
    if not cx.form(start).is_moderate:
        skipped = calculate(cx, "mul", calculate(cx, "div", calculate(cx, "min", start, 0), step), -step)
    size = views.whole(cx, view.memory, view.name).shape[axis]
    end = calculate(cx, "max", calculate(cx, "min", views.ends_of(cx, view)[axis], size), 0)
    return skipped, calculate(cx, "sub", end, calculate(cx, "add", start, skipped))


def _store_chunks(cx: Context, view: View, value: Value, frame: Frame, atomic: str | None) -> None:
    """A loop over each axis of run-time length, around the store of one chunk."""
    for axis in range(-len(view.shape), 0):
        if isinstance(view.shape[axis], Scalar) and axis not in frame.starts:
            skipped, count = _inside_part(cx, view, axis, frame.shape[axis])
            loop = cx.builder.loop(cx.ssa(0), cx.ssa(count), cx.ssa(frame.shape[axis]))
            with cx.builder.inside(loop.body.block):
                starts = {**frame.starts, axis: calculate(cx, "add", skipped, cx.scalar(loop.body.block.args[0]))}
                _store_chunks(cx, view, value, replace(frame, starts=starts), atomic)
                cx.builder.finish()
            return
    tile = cx.builder.broadcast(emit(cx, value, frame), frame.shape)
    chunk = _chunk(cx, view, frame) if frame.starts else view
    cx.builder.store(views.masked_memory(cx, chunk), views.offsets_of(cx, chunk), tile, atomic=atomic)
