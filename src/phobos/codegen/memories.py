"""Tensors and buffers at run time: where their elements lie, and which part of a slice is inside."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Number, Value, all_of
from phobos.frozen import frozen
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import SliceAccess
from phobos.ir.tile import ops
from phobos.ir.types import layout_of, memory_of, shape_of
from phobos.layout.registers import COL, ROW, Layout, Point


@frozen
class Memory:
    address: Value
    sizes: Sequence[Number]
    strides_bytes: Sequence[Number]  # as wide as the address
    windows: tuple[tuple[Sequence[Value], Sequence[Value]], ...] = ()  # lows and highs
    flattened: Memory | None = None  # a tensor that this is the [1, n] view of
    # For each picked axis, its leader, and this thread's id at each offset along that.
    picks: Mapping[int, tuple[int, Mapping[int, Value]]] = field(default_factory=dict)

    def at(self, positions: Sequence[Number]) -> Value:
        """The address of an element."""
        if self.flattened:
            sizes = [size for size in self.flattened.sizes if isinstance(size, int)]
            flat = self.address.f.of(positions[-1])
            return self.flattened.at([flat // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)])
        return self.address + self.distance(positions)

    def distance(self, steps: Sequence[Number]) -> Number:
        """How many bytes these steps along the axes move."""
        wide = [step.resized(self.address.type) if isinstance(step, Value) else step for step in steps]
        return sum(step * stride for step, stride in zip(wide, self.strides_bytes, strict=True))


def row_major(address: Value, sizes: Sequence[int], element_bytes: int) -> Memory:
    return Memory(address, sizes, [math.prod(sizes[i + 1 :]) * element_bytes for i in range(len(sizes))])


@emits(ops.AllocOp)
def _alloc(e: Emitter, op: ops.AllocOp) -> Memory:
    kind = memory_of(op.result)
    return row_major(e.buffer(op), [int(size) for size in kind.shape], kind.dtype.bytes)


@emits(ops.FlatOp)
def _flat(e: Emitter, op: ops.FlatOp) -> Memory:
    kind, memory = memory_of(op.result), e[op.memory]
    flat = row_major(memory.address, [int(size) for size in kind.shape], kind.dtype.bytes)
    return flat if kind.space == "shared" else replace(flat, flattened=memory)


@emits(ops.WindowOp)
def _window(e: Emitter, op: ops.WindowOp) -> Memory:
    memory = e[op.memory]
    return replace(memory, windows=(*memory.windows, ([e[low] for low in op.lows], [e[high] for high in op.highs])))


@emits(ops.PickOp)
def _pick(e: Emitter, op: ops.PickOp) -> Memory:
    memory, offsets = e[op.memory], layout_of(op.ids).offsets(2)
    ids = {col: value for (_, col), value in zip(offsets, e[op.ids], strict=True)}
    return replace(memory, picks={**memory.picks, op.axis.value.data: (op.leader.value.data, ids)})


def vectors(layout: Layout, rank: int, axis: int | None, run: int) -> Iterator[tuple[Point, list[int]]]:
    """A thread's registers in runs along an axis, each with the offset of its first."""
    registers, axis = layout.registers_at(rank), axis or -1
    for point in sorted(registers):
        if point[axis] % run == 0:
            before, after = point[:axis], point[rank + axis + 1 :]
            yield point, [registers[(*before, point[axis] + i, *after)] for i in range(run)]


def vectors_across_rows(layout: Layout, rank: int, rows: int, run: int) -> Iterator[tuple[Point, list[int]]]:
    """As `vectors`, where a thread holds whole rows, and each `rows` of them lie end to end in memory."""
    registers = layout.registers_at(rank)
    points = sorted(registers)
    assert layout.run(ROW) % rows == 0 and rows * layout.extent(COL) % run == 0
    for first in range(0, len(points), run):
        yield points[first], [registers[point] for point in points[first : first + run]]


class Slice:
    """One thread's share of a slice, in a layout. A `point` is the offset of one of its registers."""

    def __init__(self, e: Emitter, op: ops.SliceOp, layout: Layout) -> None:
        self.e, self.op, self.memory, self.shape = e, op, e[op.memory], shape_of(op.tile)
        self.access = marks.ACCESS.get(op) or SliceAccess.unknown(
            len(op.offsets), memory_of(op.memory).space == "global"
        )
        self.offsets: list[Value] = [e[offset] for offset in op.offsets]
        self.origin = self._along_memory(e.origin(layout, len(self.shape)))
        # The part of the slice that is inside, on each axis of the memory, where that is not provably all of it.
        self.lows: dict[int, Value] = {}
        self.highs: dict[int, Value] = {}
        self._exists: Guard = True
        for axis in range(len(op.offsets)):
            if axis in self.memory.picks:
                self.origin[axis] = 0
            else:
                self._clip(axis)
        self._two_sided = [axis for axis in self.lows if self._takes_one_test(axis)]
        clipped = self.highs.keys() - self._two_sided
        masked = {axis - len(self.shape) for axis, walked in enumerate(op.axes) if walked in clipped}
        self._within = e.within(layout, self.shape, set(range(-len(self.shape), 0)) - masked)
        self._first = self.memory.at(self.offsets) + self.memory.distance(self.origin)

    def _along_memory(self, point: Sequence[Number]) -> list[Number]:
        walked = dict(zip(self.op.axes, point, strict=True))
        return [walked.get(axis, 0) for axis in range(len(self.offsets))]

    def _clip(self, axis: int) -> None:
        f, length = self.e.f, self.op.lengths[axis]
        lows, highs = ([window[side][axis] for window in self.memory.windows] for side in (0, 1))
        mask = self.access.masks[axis]
        if mask == "whole":
            start, size = self.offsets[axis].resized("i64"), f.of(self.memory.sizes[axis], "i64").resized("i64")
            self._exists = all_of([self._exists, start.compare("ult", size)])
        elif mask == "unsigned":
            start = self.offsets[axis]
            room = f.unsigned("max", start, self.memory.sizes[axis]) - start
            self.highs[axis] = f.unsigned("min", room, length).resized("i32")
        if mask in ("start", "both"):
            lows.append(0)
        if mask in ("end", "both"):
            highs.append(self.memory.sizes[axis])

        def relative(edge: Number, low: Number, high: Number) -> Value:
            if axis in self.access.near_axes:
                distance = f.of(edge, "i64").resized("i32").binary("sub", self.offsets[axis].resized("i32"))
                return f.clamp(distance, low, high)
            edge, start = f.of(edge, "i64").resized("i64"), self.offsets[axis].resized("i64")
            if axis not in self.access.far_axes:
                distance = f.clamp(edge - start, 0, length)
            else:
                distance = f.unsigned("min", f.intrinsic("smax.i64", "i64", edge, start) - start, length)
            return f.clamp(distance.resized("i32"), low, high)

        for edge in lows:
            self.lows[axis] = relative(edge, self.lows.get(axis, 0), length)
        for edge in highs:
            self.highs[axis] = relative(edge, 0, self.highs.get(axis, length))

    def _takes_one_test(self, axis: int) -> bool:
        """Whether comparing a position with the size, as unsigned, tests both edges. That needs no clipping.

        A size of 32 bits is below 2^31. A position that is negative, or has wrapped, is then larger.
        """
        size = self.memory.sizes[axis]
        is_narrow = size.type == "i32" if isinstance(size, Value) else size < 2**31
        return is_narrow and self.offsets[axis].type == "i32" and not self.memory.windows

    def _ids(self, point: Point) -> dict[int, Value]:
        steps = dict(zip(self.op.axes, point, strict=True))
        return {axis: ids[steps.get(leader, 0)] for axis, (leader, ids) in self.memory.picks.items()}

    def _is_picked(self, axis: int, position: Value) -> Guard:
        f, wide, windows = self.e.f, position.resized("i64"), self.memory.windows
        size = f.of(self.memory.sizes[axis], "i64")
        if position.type == "i32":  # read as unsigned, a negative one is at least 2^31
            limit = size if size.type == "i32" else f.unsigned("min", size, 2**31).resized("i32")
            in_memory = position.compare("ult", limit)
        else:
            in_memory = wide.compare("ult", size.resized("i64"))
        edges = [(lows[axis].resized("i64"), highs[axis].resized("i64")) for lows, highs in windows]
        return all_of([in_memory, *((wide >= low) & (wide < high) for low, high in edges)])

    def address(self, point: Point) -> Value:
        steps = self._along_memory(point)
        for axis, position in self._ids(point).items():
            # A negative id is masked, so its sign need not be extended.
            steps[axis] = position.resized("i32" if self.memory.flattened else self._first.type, signed=False)
        if self.memory.flattened:
            return self.memory.at([self.offsets[-1].resized("i32") + self.origin[-1] + steps[-1]])
        return self._first + self.memory.distance(steps)

    def room(self, axis: int, point: Point) -> Value:
        """How many elements from here on are inside, along a masked axis of the memory."""
        return self.highs[axis] - self.origin[axis] - self._along_memory(point)[axis]

    def inside(self, point: Point) -> Guard:
        steps = self._along_memory(point)
        tests = []
        for axis in range(len(steps)):
            if axis in self._two_sided:
                position = self.offsets[axis] + self.origin[axis] + steps[axis]
                tests.append(position.compare("ult", self.memory.sizes[axis]))
                continue
            if axis in self.highs:
                tests.append(self.highs[axis] - self.origin[axis] > steps[axis])
            if axis in self.lows:
                tests.append(self.lows[axis] - self.origin[axis] <= steps[axis])
        picked = (self._is_picked(axis, position) for axis, position in self._ids(point).items())
        return all_of([self._exists, self._within(point), *tests, *picked])

    def is_all_inside(self) -> Value | None:
        """Whether no element is masked. None if the elements have no masks of their own, or if ids decide that."""
        if self.memory.picks or not (self.highs or self.lows):
            return None
        tests = [high.equals(self.op.lengths[axis]) for axis, high in self.highs.items()]
        tests += [low.equals(0) for low in self.lows.values()]
        return self.e.f.of(all_of([self._exists, *tests]), "i1")

    def has_packed_rows(self, rows: int, vector_bytes: int) -> Value:
        """Whether each run of so many rows is contiguous, starts a vector, and is all inside or all outside."""
        *outer, pitch, element_bytes = (self.e.f.of(stride, "i64") for stride in self.memory.strides_bytes)
        misfit = pitch ^ (element_bytes * self.shape[COL])
        for distance in self.memory.address, *outer:
            misfit |= distance & (vector_bytes - 1)
        return self.splits_no_run(ROW, rows) & misfit.equals(0)

    def splits_no_run(self, axis: int, run: int) -> Value:
        """Whether the slice's start and edges are multiples of `run` on this axis of the tile."""
        walked = self.op.axes[axis]
        bits = self.offsets[walked].resized("i32") | self.lows.get(walked, 0) | self.highs.get(walked, 0)
        return (bits & (run - 1)).equals(0)
