"""Strip-mines the work on tiles that are too large for the CTA: it becomes loops over pieces of them.

The tiles themselves are never held. Each store, reduction or dot that consumes one gets a loop,
which computes its pieces again from the loads. So the code's size does not follow the tile's.
A scan that is cut along its own axis carries its last element from piece to piece, and a selection the best so far.
A tile that cannot be computed again, such as one that a loop carries, is left to spill.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.analysis.steps import picks_of, step_of
from phobos.dtypes import I32
from phobos.intmath import floor_power_of_two
from phobos.ir.builder import Builder
from phobos.ir.editing import in_loop, replace
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp, FoldOp, ScanOp, choosing
from phobos.ir.tile.sorting import SortOp, TakeOp, sort, take
from phobos.ir.types import dtype_of, elements_of, is_tile, shape_of, tile_shape, value_type
from phobos.ir.walking import root_of
from phobos.layout.registers import COL, ROW
from phobos.target import VECTOR_BYTES
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cleanup import remove_dead
from phobos.transforms.selections import merged
from phobos.transforms.steps import widen_steps

PIECE_ELEMENTS = 16  # for each thread
PIECE_DEPTH_BYTES = 128
SELECTED_ELEMENTS = 32  # for each thread in a selection, which has more to do for each piece
LINE_BYTES = 128  # a store's piece has shorter rows only if no other cut makes its tiles fit

Part = tuple[SSAValue, int]  # a tile, and the axis along which it is cut


def strip_mine(job: Job) -> None:
    func, changed = job.kernel.func, False
    largest = max((elements_of(value) for op in func.walk() for value in op.operands if is_tile(value)), default=0)
    all_fit = largest <= registers(job).for_one_tile * job.kernel.threads
    kinds = ops.DotOp | SortOp if all_fit else Operation  # tracing each tile back is quadratic in a chain

    def sinks() -> list[Operation]:
        """From the end, so that a loop over rows takes in the row reductions that lead up to its store."""
        return [op for op in func.walk() if isinstance(op, kinds)][::-1]

    while any(_strip_mine_one(job, op, least) for least in (LINE_BYTES, 0) for op in sinks()):
        remove_dead(job)
        changed = True
    if changed:
        canonicalize(job)
        widen_steps(job)


def _strip_mine_one(job: Job, op: Operation, least_row_bytes: int) -> bool:
    if isinstance(op, ops.DotOp):
        operands, element_bytes = [(op.a, COL), (op.b, ROW)], dtype_of(op.a).bytes
        if in_loop(op) or sum(map(elements_of, (op.a, op.b))) * element_bytes <= job.target.shared_bytes:
            return False
        return _try(job, op, operands, PIECE_DEPTH_BYTES // element_bytes)
    if isinstance(op, SortOp):
        return _strip_mine_selection(job, op)
    if not isinstance(op, ops.StoreOp | ops.ReduceOp | FoldOp) or (isinstance(op, ops.StoreOp) and _is_picked(op)):
        return False
    tiles, threads = op.sources if isinstance(op, FoldOp) else op.operands[-1:], job.kernel.threads
    shape, cuts = shape_of(tiles[0]), []
    for axis in range(-len(shape), 0) if isinstance(op, ops.StoreOp) else [op.axis.value.data]:
        roots = [(tile, axis) for tile in tiles]
        parts = _parts(roots) or []
        largest = max((elements_of(value) for value, _ in parts), default=0)
        if largest > registers(job).for_one_tile * threads:
            wanted = PIECE_ELEMENTS * threads * shape[axis] // largest
            length = floor_power_of_two(wanted)
            if axis == COL and isinstance(op, ops.StoreOp):
                length = max(length, least_row_bytes // min(dtype_of(value).bytes for value, _ in parts))
            is_too_large = largest * length > registers(job).for_one_tile * threads * shape[axis]
            # A carry is as large as a piece that is too large. It costs barriers, unless each thread has its own
            # columns. Then it is the better cut, since long rows suit DRAM.
            has_carry = bool(_scans_along(parts))
            has_own_columns = axis != COL and shape[COL] * dtype_of(tiles[0]).bytes >= threads * VECTOR_BYTES
            cost = is_too_large and (has_carry or axis == COL), has_carry and not has_own_columns
            cuts.append((cost, roots, length))
    return any(_try(job, op, roots, length) for _, roots, length in sorted(cuts, key=lambda cut: cut[0]))


def _strip_mine_selection(job: Job, op: SortOp) -> bool:
    """An element and its key take three registers. A piece must be long enough to leave most of itself behind."""
    most, threads = registers(job).for_one_tile // 3, job.kernel.threads
    wanted = min(most, SELECTED_ELEMENTS) * threads * op.length // elements_of(op.source)
    length = floor_power_of_two(wanted)
    is_worth_it = elements_of(op.source) > most * threads and length >= 4 * op.kept
    keeps_its_axis = op.axis.value.data >= ROW or op.length % length != 1  # the last piece does
    return is_worth_it and keeps_its_axis and _try(job, op, [(op.source, op.axis.value.data)], length)


def _scans_along(parts: Sequence[Part]) -> list[ScanOp]:
    """The scans among the parts that are cut along their own axis."""
    owners = [(value.owner, axis) for value, axis in parts]
    return list({op: None for op, axis in owners if isinstance(op, ScanOp) and op.axis.value.data == axis})


def _is_picked(op: Operation) -> bool:
    """Whether the access has gather indices. A step's do not count, as they are cheap to compute and never repeat."""
    return any(step_of(pick) == 1 for pick in picks_of(op.operands[0])[1].values())


def _positions(op: ops.SliceOp, axis: int) -> list[Part]:
    """The ids of the step on this axis of the slice's tile, if it has one."""
    pick = picks_of(op.memory)[1].get(op.axes[axis])
    return [(pick.ids, COL)] if pick else []


def _is_cut(value: SSAValue, axis: int) -> bool:
    return -axis <= len(shape_of(value)) and shape_of(value)[axis] > 1


def _sources(value: SSAValue, axis: int) -> list[Part] | None:
    """What a piece of the tile is computed from, or None if it needs more than pieces."""
    op = value.owner
    if isinstance(op, ops.TransposeOp):
        return [(op.source, op.order[axis])]
    if isinstance(op, SortOp | TakeOp) and axis == op.axis.value.data:
        return [(op.positions, axis)] if isinstance(op, TakeOp) else None
    if isinstance(op, SortOp | TakeOp):
        return [(operand, axis) for operand in op.operands]
    if isinstance(op, ops.ElementwiseOp | ops.IotaOp | ops.ReduceOp | CombiningOp | ops.GatherOp):
        return [(operand, axis) for operand in op.operands if is_tile(operand)]
    return _positions(op, axis) if isinstance(op, ops.LoadOp) and not _is_picked(op) else None


def _parts(roots: Sequence[Part]) -> list[Part] | None:
    """All that has to be cut for these tiles, each after what it is computed from."""
    found: dict[Part, None] = {}
    pending = [(part, False) for part in roots]
    while pending:
        part, is_ready = pending.pop()
        if is_ready:
            found[part] = None
        elif part not in found and _is_cut(*part):
            if (sources := _sources(*part)) is None:
                return None
            pending += [(part, True), *((source, False) for source in sources)]
    return list(found)


def _can_read_again(job: Job, read: Operation, axis: int, sink: Operation, sink_axis: int) -> bool:
    """Whether each piece would find the memory as the read did."""
    effects, memory = job.effects, read.operands[0]
    if effects.read_only(memory):
        return True
    op = read.next_op
    while op and op is not sink and not effects.written_in(op, memory):
        op = op.next_op
    if op is not sink or not effects.written_in(sink, memory):
        return op is sink
    if not isinstance(read, ops.LoadOp) or not isinstance(sink, ops.StoreOp) or read.memory is not sink.memory:
        return False
    bounds, walked = Bounds(job.kernel), read.axes[axis]
    in_step = walked == sink.axes[sink_axis] and bounds.form(read.offsets[walked]) == bounds.form(sink.offsets[walked])
    return in_step and not effects.overlap(root_of(memory), root_of(memory))


def _try(job: Job, sink: Operation, roots: list[Part], length: int) -> bool:
    """Replaces the sink by a loop over pieces of `length` of the roots, if that is exact. Returns whether it was."""
    tile, axis = roots[0]
    parts = _parts(roots + (_positions(sink, axis) if isinstance(sink, ops.StoreOp) else []))
    size = shape_of(tile)[axis]
    if not parts or length >= size:
        return False
    reads = [(value.owner, cut) for value, cut in parts if isinstance(value.owner, ops.LoadOp | ops.GatherOp)]
    if not all(_can_read_again(job, read, cut, sink, axis) for read, cut in reads):
        return False

    scans = _scans_along(parts)
    is_backward = any(scan.is_reverse for scan in scans)
    wants_first_of_equals = isinstance(sink, SortOp) or (isinstance(sink, ops.ReduceOp) and sink.kind.data == "argmax")
    if is_backward and (wants_first_of_equals or not all(scan.is_reverse for scan in scans)):
        return False

    builder, index = Builder.before(sink), job.kernel.index
    carried = [out for scan in scans for out in scan.outs]

    def step(start: SSAValue, length: int, state: Sequence[SSAValue]) -> list[SSAValue]:
        """The state is what the scans carry, and then the sink's own."""
        first = (size - 1) // full * full if is_backward else 0
        pieces = _Pieces(builder, start, length, first, dict(zip(carried, state, strict=False)))
        for part in parts:
            pieces.make(*part)
        builder.location = sink.location
        own = _consume(sink, [pieces[root] for root in roots], pieces, axis, state[len(carried) :])
        return [*pieces.carries.values(), *own]

    full, whole = length, size // length * length
    low, high, stride = (builder.constant(number, index) for number in (0, whole, length))
    state = [*(_first_carry(builder, out) for out in carried), *_first_state(builder, sink)]
    if is_backward and whole < size:
        state = step(high, size - whole, state)
    loop = builder.loop(low, high, stride, state)
    with builder.inside(loop.body.block):
        start: SSAValue = loop.body.block.args[0]
        if is_backward:
            start = builder.elementwise("sub", builder.constant(whole - length, index), start)
        builder.finish(*step(start, length, loop.body.block.args[1:]))
    state = step(high, size - whole, loop.results) if whole < size and not is_backward else list(loop.results)
    message = f"a {list(shape_of(tile))} tile is too large to hold, and is strip-mined {length} at a time"
    job.remark(sink, "sweep", message)
    replace(sink, *state[len(state) - len(sink.results) :])
    return True


class _Pieces:
    """`first` is where the piece starts that is made first. `carries` has the last element so far of each scan."""

    def __init__(
        self, builder: Builder, start: SSAValue, length: int, first: int, carries: dict[SSAValue, SSAValue]
    ) -> None:
        self.builder, self.start, self.length, self.first, self.carries = builder, start, length, first, carries
        self._made: dict[Part, SSAValue] = {}

    def __getitem__(self, part: Part) -> SSAValue:
        return self._made.get(part, part[0])

    def slice(self, op: ops.SliceOp, axis: int) -> tuple[SSAValue, list[SSAValue], list[int]]:
        """The piece's memory, offsets and lengths."""
        offsets, lengths, walked = list(op.offsets), list(op.lengths), op.axes[axis]
        (memory, picks), lengths[walked] = picks_of(op.memory), self.length
        for picked, pick in picks.items():
            memory = self.builder.pick(memory, picked, self[pick.ids, COL] if picked == walked else pick.ids)
        if walked not in picks:
            start = self.builder.convert(self.start, dtype_of(offsets[walked]))
            offsets[walked] = self.builder.elementwise("add", offsets[walked], start)
        return memory, offsets, lengths

    def make(self, value: SSAValue, axis: int) -> None:
        builder, op, shape = self.builder, value.owner, list(shape_of(value))
        assert isinstance(op, Operation)
        builder.location, shape[axis] = op.location, self.length
        kind = value_type(dtype_of(value), shape)
        if isinstance(op, CombiningOp):
            if (value, axis) not in self._made:
                self._made.update(zip([(out, axis) for out in op.outs], self._combined(op, axis), strict=True))
            return
        if isinstance(op, SortOp):
            if (value, axis) not in self._made:
                own = sort(builder, self[op.source, axis], op.axis.value.data, op.order.data, op.kept)
                self._made.update(zip([(result, axis) for result in op.results], own.results, strict=True))
            return
        if isinstance(op, TakeOp):
            source = op.source if axis == op.axis.value.data else self[op.source, axis]
            piece = take(builder, source, self[op.positions, axis], op.axis.value.data, op.in_range is not None)
        elif isinstance(op, ops.LoadOp):
            piece = builder.load(*self.slice(op, axis), op.axes[-len(tile_shape(shape)) :])
        elif isinstance(op, ops.IotaOp):
            piece = builder.elementwise("add", builder.iota(axis, self.length), builder.convert(self.start, I32))
        elif isinstance(op, ops.TransposeOp):
            piece = builder.permute(self[op.source, op.order[axis]], op.order)
        else:
            piece = builder.make(type(op), [self[arg, axis] for arg in op.operands], [kind], **op.attributes).results[0]
        self._made[value, axis] = piece

    def _combined(self, op: CombiningOp, axis: int) -> list[SSAValue]:
        builder, own_axis, sources = self.builder, op.axis.value.data, [self[tile, axis] for tile in op.sources]
        if isinstance(op, FoldOp):
            return builder.fold(op.combiner.data, sources, own_axis, op.captures)
        pieces = builder.scan(op.combiner.data, sources, own_axis, op.captures, op.is_reverse)
        if axis == own_axis:
            carries = [self.carries[out] for out in op.outs]
            pieces = self.unless_first(pieces, op.combiner.data.apply(builder, carries, pieces, op.captures))
            last = choosing("left" if op.is_reverse else "right", list(map(dtype_of, pieces)))
            self.carries.update(zip(op.outs, builder.fold(last, pieces, axis), strict=True))
        return pieces

    def unless_first(self, alone: Sequence[SSAValue], joined: Sequence[SSAValue]) -> list[SSAValue]:
        """A combiner has no neutral element for the first piece to be joined with."""
        is_first = self.builder.elementwise("eq", self.start, self.builder.constant(self.first, dtype_of(self.start)))
        return [self.builder.elementwise("select", is_first, a, b) for a, b in zip(alone, joined, strict=True)]


def _first_carry(builder: Builder, out: SSAValue) -> SSAValue:
    assert isinstance(out.owner, ScanOp)
    shape = list(shape_of(out))
    shape[out.owner.axis.value.data] = 1
    return builder.fill(0, dtype_of(out), shape)


def _first_state(builder: Builder, sink: Operation) -> list[SSAValue]:
    if isinstance(sink, ops.DotOp):
        return [sink.acc]
    if not isinstance(sink, ops.ReduceOp):
        return [builder.fill(0, dtype_of(result), shape_of(result)) for result in sink.results]
    kind, dtype, shape = sink.kind.data, dtype_of(sink.source), shape_of(sink.result)
    first = builder.fill(ops.neutral_of(kind, dtype), dtype, shape)
    return [first, builder.fill(0, I32, shape)] if kind == "argmax" else [first]


def _consume(
    sink: Operation, tiles: list[SSAValue], pieces: _Pieces, axis: int, state: Sequence[SSAValue]
) -> list[SSAValue]:
    builder = pieces.builder
    if isinstance(sink, ops.DotOp):
        return [builder.dot(tiles[0], tiles[1], state[0], sink.tf32 is not None)]
    if isinstance(sink, ops.StoreOp):
        axes = sink.axes[-len(shape_of(tiles[0])) :]
        builder.store(*pieces.slice(sink, axis)[:2], tiles[0], axes, sink.update)
        return []
    if isinstance(sink, SortOp):
        own = sort(builder, tiles[0], axis, sink.order.data, min(sink.kept, pieces.length))
        best = [own.keys, builder.elementwise("add", own.positions, builder.convert(pieces.start, I32))]
        joined = merged(builder, sink, state, best)
        return pieces.unless_first(best, joined) if own.kept == sink.kept else joined
    if isinstance(sink, FoldOp):
        folded = builder.fold(sink.combiner.data, tiles, axis, sink.captures)
        left, right = (folded, state) if pieces.first else (state, folded)
        return pieces.unless_first(folded, sink.combiner.data.apply(builder, left, right, sink.captures))
    assert isinstance(sink, ops.ReduceOp)
    kind = sink.kind.data
    if kind != "argmax":
        return [builder.elementwise(ops.FOLDED_BY[kind], state[0], builder.reduce(kind, tiles[0], axis))]
    top = builder.elementwise("max", state[0], builder.reduce("max", tiles[0], axis))
    has_risen = builder.elementwise(
        "and", builder.elementwise("ne", top, state[0]), builder.elementwise("eq", top, top)
    )
    found = builder.elementwise("add", builder.reduce("argmax", tiles[0], axis), builder.convert(pieces.start, I32))
    return [top, builder.elementwise("select", has_risen, found, state[1])]
