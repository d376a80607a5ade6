"""How wide the accesses to a slice can be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.id_runs import Ids, kind_of_ids, picks_behind
from phobos.analysis.job import Job
from phobos.analysis.steps import picks_of, step_of
from phobos.dtypes import I64, DType
from phobos.ir.builder import constant_of
from phobos.ir.editing import find, in_loop
from phobos.ir.gpu.attributes import Mask, SliceAccess, Width
from phobos.ir.gpu.pipelines import PipelinedLoadOp
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import memory_of, shape_of, shared_layout_of
from phobos.ir.walking import root_of
from phobos.layout.blocked import blocked, by_rows
from phobos.layout.registers import COL, ROW, Layout
from phobos.limits import MAX_EXTENT
from phobos.options import TensorClass
from phobos.target import VECTOR_BYTES

MOST_RUN_BYTES = 48  # of whole rows in one thread. With more, each of a warp's accesses would touch too many lines.

Run = threads.GetRunOp | threads.SetRunOp


def class_of(job: Job, memory: SSAValue) -> TensorClass:
    root, kind = root_of(memory), memory_of(memory)
    if not isinstance(root, BlockArgument):
        row_bytes = int(kind.shape[-1]) * kind.dtype.bytes
        return TensorClass(len(kind.shape) - 1, VECTOR_BYTES, math.gcd(row_bytes, VECTOR_BYTES))
    if kind.shape != memory_of(root).shape:  # flattened, whatever its strides are
        return TensorClass()
    return job.options.tensors.get(job.kernel.parameters[root.index].name, TensorClass())


def picked_axes(memory: SSAValue) -> set[int]:
    pick = memory.owner
    return {pick.axis.value.data, *picked_axes(pick.memory)} if isinstance(pick, ops.PickOp) else set()


def view_name(memory: SSAValue) -> str:
    """The view, in the author's words."""
    if is_picked_by_author(memory):
        return "a step" if all(step_of(pick) != 1 for pick in picks_of(memory)[1].values()) else "`pick`"
    return "a reshape that joins a slice's outer axes" if picked_axes(memory) else "`window`"


def is_picked_by_author(memory: SSAValue) -> bool:
    pick = memory.owner
    return isinstance(pick, ops.PickOp) and (not flags.JOINS_ROWS.of(pick) or is_picked_by_author(pick.memory))


def width_of(job: Job, bounds: Bounds, op: ops.SliceOp) -> Width:
    facts, kind = class_of(job, op.memory), memory_of(op.memory)
    unit, shape = facts.unit_axis, shape_of(op.tile)
    if unit is None or unit not in op.axes or op.lengths[unit] == 1:
        return Width()
    most = widest_run(job, op, unit)
    # What divides every edge at which the slice is masked: the tensor's end, and the sides of its windows.
    edge = math.lcm(bounds.divisor(Affine.of(kind.shape[unit])), facts.extent_multiple)
    memory = op.memory
    while isinstance(view := memory.owner, ops.WindowOp | ops.PickOp):
        if isinstance(view, ops.WindowOp):
            edge = math.gcd(edge, bounds.divisor(view.lows[unit]), bounds.divisor(view.highs[unit]))
        memory = view.memory
    if unit in picked_axes(op.memory):
        run = _picked_run(job, bounds, op, unit, math.gcd(most, edge))
        return Width(op.axes.index(unit) - len(shape), run, run, run) if run > 1 else Width()
    offset = bounds.modular(op.offsets[unit])
    start = math.gcd(most, bounds.divisor(offset))
    # If only a constant keeps the start from being aligned, no test at run time could find it any better.
    if bounds.divisor(offset - offset.constant) % most == 0:
        most = start
    edge = most if kind.space == "shared" and memory is op.memory else math.gcd(most, edge)
    return Width(op.axes.index(unit) - len(shape), most, start, edge, _rows_in_vectors(facts, op))


def _picked_run(job: Job, bounds: Bounds, op: ops.SliceOp, unit: int, most: int) -> int:
    """How many ids at a time are provably neighbours, and aligned. No copy engine takes such a slice to a dot."""
    pick, *others = [pick for pick in picks_behind(op.memory) if unit in (pick.axis.value.data, pick.leader.value.data)]
    dots = find(job.kernel.func, ops.DotOp)
    if dots or others or pick.axis != pick.leader or memory_of(op.memory).space != "global":
        return 1
    while most > 1 and kind_of_ids(bounds, pick.ids, most) is not Ids.ALIGNED:
        most //= 2
    return most


def widest_run(job: Job, op: ops.SliceOp, unit: int) -> int:
    """The elements of one access, if the slice were to start at a multiple of them on its contiguous axis."""
    facts, kind = class_of(job, op.memory), memory_of(op.memory)
    has_lines = any(size != 1 for axis, size in enumerate(kind.shape) if axis != unit)
    line_bytes = min(facts.address_multiple, facts.stride_multiple if has_lines else VECTOR_BYTES)
    return math.gcd(max(1, line_bytes // kind.dtype.bytes), op.lengths[unit])


def _rows_in_vectors(facts: TensorClass, op: ops.SliceOp) -> int:
    """As `rows_sharing_vectors`, or 1 if the tensor's strides rule that out."""
    may_be_packed = op.lengths[-1] * memory_of(op.memory).dtype.bytes % facts.stride_multiple == 0
    return rows_sharing_vectors(op) if may_be_packed and facts.unit_axis == len(op.offsets) - 1 else 1


def rows_sharing_vectors(op: ops.SliceOp) -> int:
    """How many neighbouring rows together fill whole vectors, if the slice takes whole rows that are too short for one.

    Four rows of three `f32` are three vectors. For any other slice the answer is 1.
    """
    kind, last = memory_of(op.memory), len(op.offsets) - 1
    memory, picked = picks_of(op.memory)
    is_plain = isinstance(memory, BlockArgument) and picked.keys().isdisjoint((last - 1, last))
    if not is_plain or op.axes[ROW:] != (last - 1, last) or kind.dtype.kind == "bool":
        return 1
    row_bytes = op.lengths[last] * kind.dtype.bytes
    is_whole = kind.shape[last] == op.lengths[last] and constant_of(op.offsets[last]) == 0
    run_bytes = math.lcm(row_bytes, VECTOR_BYTES)
    if not is_whole or run_bytes > MOST_RUN_BYTES:
        return 1
    return math.gcd(run_bytes // row_bytes, op.lengths[last - 1])


def contiguous_axis(job: Job, bounds: Bounds, value: SSAValue) -> int:
    """The axis along which an operand's elements arrive side by side."""
    flipped = False
    while True:
        op = value.owner
        if isinstance(op, ops.TransposeOp):
            flipped, value = not flipped, op.source
        elif isinstance(op, ops.ElementwiseOp) and (same := [a for a in op.args if shape_of(a) == shape_of(value)]):
            value = same[0]
        else:
            axis = (width_of(job, bounds, op).axis if isinstance(op, ops.LoadOp) else None) or COL
            return ROW + COL - axis if flipped else axis


def copy_layout(job: Job, op: PipelinedLoadOp, width: Width) -> Layout:
    """How the threads that copy a slice by `cp.async` share it out."""
    run, warps = width.aligned, 4 if op.gathered else job.warps
    return blocked(shape_of(op.result), warps, shared_layout_of(op.result).axis, run, least_run=run)


def access_to(job: Job, bounds: Bounds, op: ops.SliceOp) -> SliceAccess:
    axes = range(len(op.offsets))
    far_axes = tuple(axis for axis in axes if not distances_fit(bounds, op, axis, I64))
    return SliceAccess(tuple(_mask(bounds, op, axis) for axis in axes), width_of(job, bounds, op), far_axes)


def _mask(bounds: Bounds, op: ops.SliceOp, axis: int) -> Mask:
    before, past = open_edges(bounds, op, axis)
    if not before and not past:
        return "none"
    if is_whole(bounds, op, axis):
        return "whole"
    if before and not may_straddle_zero(bounds, op, axis):
        return "unsigned"
    if before and past:
        return "both"
    return "start" if before else "end"


def distances_fit(bounds: Bounds, op: ops.SliceOp, axis: int, dtype: DType) -> bool:
    """Whether the distance from the slice's start to any edge of its memory fits this type."""
    positions, memory = [op.offsets[axis]], op.memory
    while isinstance(view := memory.owner, ops.WindowOp | ops.PickOp):
        if isinstance(view, ops.WindowOp):
            positions += [view.lows[axis], view.highs[axis]]
        memory = view.memory
    start, *edges = map(bounds.range, positions)
    size = memory_of(op.memory).shape[axis]
    ends = Interval(0, MAX_EXTENT if dtype == I64 else bounds.range(Affine.of(size)).high)
    return all(edge - start in Interval.of(dtype) for edge in (*edges, ends))


def open_edges(bounds: Bounds, op: ops.SliceOp, axis: int) -> tuple[bool, bool]:
    """Whether the slice may reach before the start of a tensor's axis, and past its end. Each takes a mask."""
    kind, start = memory_of(op.memory), op.offsets[axis]
    if kind.space != "global":
        return False, False
    room = Affine.of(kind.shape[axis]) - bounds.form(start) - op.lengths[axis]
    return not bounds.never_negative(start), not bounds.never_negative(room)


def reaches_end(bounds: Bounds, op: ops.SliceOp, axis: int) -> bool:
    """Whether nothing of the memory lies past the slice on this axis."""
    end = bounds.form(op.offsets[axis]) + op.lengths[axis]
    return bounds.never_negative(end - Affine.of(memory_of(op.memory).shape[axis]))


def may_straddle_zero(bounds: Bounds, op: ops.SliceOp, axis: int) -> bool:
    """Whether the slice may lie partly before the start of an axis, and partly inside.

    If not, a negative start can be read as unsigned. It is then far past the end, and one mask serves both edges.
    That is how `ctx.block.x * 128` goes without a mask of its own, although at 32 bits a huge grid would wrap it.
    """
    start = op.offsets[axis]
    return not bounds.never_negative(start) and bounds.divisor(start) < op.lengths[axis]


def is_whole(bounds: Bounds, op: ops.SliceOp, axis: int) -> bool:
    """Whether the slice is all inside a tensor's axis or all outside. One test then takes the place of its masks."""
    edges = bounds.divisor(op.offsets[axis]), bounds.divisor(Affine.of(memory_of(op.memory).shape[axis]))
    return math.gcd(*edges) % op.lengths[axis] == 0


def are_apart(bounds: Bounds, a: ops.SliceOp, b: Operation) -> bool:
    """Whether they are slices of one tensor, at a constant distance that keeps them from meeting."""
    if not isinstance(b, ops.SliceOp) or a.memory is not b.memory or not isinstance(a.memory, BlockArgument):
        return False
    if in_loop(a) or in_loop(b):  # they may meet in different iterations
        return False
    gaps = [bounds.difference(theirs, own) for own, theirs in zip(a.offsets, b.offsets, strict=True)]
    sides = zip(gaps, a.lengths, b.lengths, strict=True)
    return any(not gap.terms and not -theirs < gap.constant < own for gap, own, theirs in sides)


def mostly_overlap(bounds: Bounds, a: ops.SliceOp, b: ops.SliceOp) -> bool:
    """Whether they are slices of one memory, at most half their length apart on each axis."""
    if a.memory is not b.memory:
        return False
    gaps = [bounds.difference(own, theirs) for own, theirs in zip(a.offsets, b.offsets, strict=True)]
    return all(not gap.terms and 2 * abs(gap.constant) <= length for gap, length in zip(gaps, b.lengths, strict=True))


def leading_loads(bounds: Bounds, loop: scf.ForOp, loads: Sequence[ops.LoadOp]) -> list[ops.LoadOp]:
    """Of slices that mostly overlap, only the one that is farthest along the loop's way. It waits for device memory."""

    def lead(load: ops.LoadOp) -> int:
        forms = map(bounds.modular, load.offsets)
        return sum(form.constant * form.terms.get(loop.body.block.args[0], 0) for form in forms)

    leaders: list[ops.LoadOp] = []
    for load in sorted(loads, key=lead, reverse=True):
        if not any(load.lengths == other.lengths and mostly_overlap(bounds, load, other) for other in leaders):
            leaders.append(load)
    return [load for load in loads if load in leaders]


def memory_layout(job: Job, width: Width, shape: tuple[int, ...]) -> Layout:
    """The layout in which a slice is best loaded or stored."""
    if width.rows > 1:
        return by_rows(shape, job.warps, width.rows)
    longest = next((axis for axis in range(-1, -len(shape) - 1, -1) if shape[axis] > 1), COL)
    return blocked(shape, job.warps, width.axis or longest, width.lines)


def runs_in(job: Job) -> list[Run]:
    return [op for op in job.kernel.func.walk() if isinstance(op, Run)]


def run_width(job: Job, bounds: Bounds, op: Run) -> int:
    """How many of a run's elements one access can take."""
    facts, kind, axis = class_of(job, op.memory), memory_of(op.memory), op.axis.value.data
    if facts.unit_axis != axis or kind.dtype.kind == "bool":
        return 1
    lines = [bounds.divisor(offset) * facts.stride_multiple for i, offset in enumerate(op.offsets) if i != axis]
    most = max(1, math.gcd(facts.address_multiple, *lines) // kind.dtype.bytes)
    return math.gcd(most, op.length, bounds.divisor(op.offsets[axis]))
