"""Strip-mines the work on tiles that are too large for the CTA: it becomes loops over pieces of them.

The tiles themselves are never held. Each store, reduction or dot that consumes one gets a loop,
which computes its pieces again from the loads. So the code's size does not follow the tile's.
A tile that cannot be computed again, such as one that a loop carries, is left to spill.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import find, in_loop, replace
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, shape_of, tile_shape, value_type
from phobos.ir.walking import root_of
from phobos.layout.registers import COL, ROW
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cleanup import remove_dead

PIECE_ELEMENTS = 16  # for each thread
PIECE_DEPTH_BYTES = 128

Part = tuple[SSAValue, int]  # a tile, and the axis along which it is cut


def strip_mine(job: Job) -> None:
    func, changed = job.kernel.func, False
    largest = max((_elements(value) for op in func.walk() for value in op.operands if is_tile(value)), default=0)
    all_fit = largest <= registers(job).for_one_tile * job.kernel.threads
    kinds = ops.DotOp if all_fit else Operation  # tracing each tile back is quadratic in a chain
    # From the end, so that a loop over rows takes in the row reductions that lead up to its store.
    while any(_strip_mine_one(job, op) for op in reversed(find(func, kinds))):
        remove_dead(job)
        changed = True
    if changed:
        canonicalize(job)


def _strip_mine_one(job: Job, op: Operation) -> bool:
    if isinstance(op, ops.DotOp):
        operands, element_bytes = [(op.a, COL), (op.b, ROW)], dtype_of(op.a).bytes
        if in_loop(op) or sum(map(_elements, (op.a, op.b))) * element_bytes <= job.target.shared_bytes:
            return False
        return _try(job, op, operands, PIECE_DEPTH_BYTES // element_bytes)
    if not isinstance(op, ops.StoreOp | ops.ReduceOp) or (isinstance(op, ops.StoreOp) and _is_picked(op)):
        return False
    tile, threads = op.operands[-1], job.kernel.threads
    for axis in [op.axis.value.data] if isinstance(op, ops.ReduceOp) else range(-len(shape_of(tile)), 0):
        largest = max((_elements(value) for value, _ in _parts([(tile, axis)]) or ()), default=0)
        if largest > registers(job).for_one_tile * threads:
            wanted = PIECE_ELEMENTS * threads * shape_of(tile)[axis] // largest
            length = 1 << (max(1, wanted).bit_length() - 1)  # rounded down to a power of two
            if _try(job, op, [(tile, axis)], length):
                return True
    return False


def _elements(value: SSAValue) -> int:
    return math.prod(shape_of(value))


def _is_picked(op: Operation) -> bool:
    memory = op.operands[0]
    while isinstance(view := memory.owner, ops.ViewOp) and not isinstance(view, ops.PickOp):
        memory = view.operands[0]
    return memory is not root_of(memory)


def _is_cut(value: SSAValue, axis: int) -> bool:
    return -axis <= len(shape_of(value)) and shape_of(value)[axis] > 1


def _sources(value: SSAValue, axis: int) -> list[Part] | None:
    """What a piece of the tile is computed from, or None if it needs more than pieces."""
    op = value.owner
    if isinstance(op, ops.TransposeOp):
        return [(op.source, op.order[axis])]
    if isinstance(op, ops.ElementwiseOp | ops.IotaOp | ops.ReduceOp | ops.GatherOp):
        return [(operand, axis) for operand in op.operands if is_tile(operand)]
    return [] if isinstance(op, ops.LoadOp) and not _is_picked(op) else None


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


def _try(job: Job, sink: ops.StoreOp | ops.ReduceOp | ops.DotOp, roots: list[Part], length: int) -> bool:
    parts, (tile, axis) = _parts(roots), roots[0]
    size = shape_of(tile)[axis]
    if not parts or length >= size:
        return False
    reads = [(value.owner, cut) for value, cut in parts if isinstance(value.owner, ops.LoadOp | ops.GatherOp)]
    if not all(_can_read_again(job, read, cut, sink, axis) for read, cut in reads):
        return False

    builder, index = Builder.before(sink), job.kernel.index

    def step(start: SSAValue, length: int, state: Sequence[SSAValue]) -> list[SSAValue]:
        pieces = _Pieces(builder, start, length)
        for part in parts:
            pieces.make(*part)
        builder.location = sink.location
        return _consume(sink, [pieces[root] for root in roots], pieces, axis, state)

    whole = size // length * length
    low, high, stride = (builder.constant(number, index) for number in (0, whole, length))
    loop = builder.loop(low, high, stride, _first_state(builder, sink))
    with builder.inside(loop.body.block):
        builder.finish(*step(loop.body.block.args[0], length, loop.body.block.args[1:]))
    state = step(high, size - whole, loop.results) if whole < size else loop.results
    message = f"a {list(shape_of(tile))} tile is too large to hold, and is strip-mined {length} at a time"
    job.remark(sink, "sweep", message)
    replace(sink, *state[-1:])
    return True


class _Pieces:
    def __init__(self, builder: Builder, start: SSAValue, length: int) -> None:
        self.builder, self.start, self.length = builder, start, length
        self._made: dict[Part, SSAValue] = {}

    def __getitem__(self, part: Part) -> SSAValue:
        return self._made.get(part, part[0])

    def slice(self, op: ops.SliceOp, axis: int) -> tuple[list[SSAValue], list[int]]:
        offsets, lengths, walked = list(op.offsets), list(op.lengths), op.axes[axis]
        start = self.builder.convert(self.start, dtype_of(offsets[walked]))
        offsets[walked], lengths[walked] = self.builder.elementwise("add", offsets[walked], start), self.length
        return offsets, lengths

    def make(self, value: SSAValue, axis: int) -> None:
        builder, op, shape = self.builder, value.owner, list(shape_of(value))
        assert isinstance(op, Operation)
        builder.location, shape[axis] = op.location, self.length
        kind = value_type(dtype_of(value), shape)
        if isinstance(op, ops.LoadOp):
            offsets, lengths = self.slice(op, axis)
            piece = builder.load(op.memory, offsets, lengths, op.axes[-len(tile_shape(shape)) :])
        elif isinstance(op, ops.IotaOp):
            piece = builder.elementwise("add", builder.iota(axis, self.length), builder.convert(self.start, I32))
        elif isinstance(op, ops.TransposeOp):
            piece = builder.permute(self[op.source, op.order[axis]], op.order)
        else:
            piece = builder.make(type(op), [self[arg, axis] for arg in op.operands], [kind], **op.attributes).results[0]
        self._made[value, axis] = piece


def _first_state(builder: Builder, sink: Operation) -> list[SSAValue]:
    if isinstance(sink, ops.DotOp):
        return [sink.acc]
    if not isinstance(sink, ops.ReduceOp):
        return []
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
        builder.store(sink.memory, pieces.slice(sink, axis)[0], tiles[0], axes, sink.update)
        return []
    assert isinstance(sink, ops.ReduceOp)
    kind = sink.kind.data
    if kind != "argmax":
        return [builder.elementwise("add" if kind == "sum" else kind, state[0], builder.reduce(kind, tiles[0], axis))]
    top = builder.elementwise("max", state[0], builder.reduce("max", tiles[0], axis))
    has_risen = builder.elementwise(
        "and", builder.elementwise("ne", top, state[0]), builder.elementwise("eq", top, top)
    )
    found = builder.elementwise("add", builder.reduce("argmax", tiles[0], axis), builder.convert(pieces.start, I32))
    return [top, builder.elementwise("select", has_risen, found, state[1])]
