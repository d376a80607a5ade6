"""Loads and stores of tensors and buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from phobos.codegen import ptx
from phobos.codegen.assembly import At, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.memories import Slice, vectors, vectors_across_rows
from phobos.codegen.staging import gather_rows
from phobos.codegen.updates import Update, update_all
from phobos.codegen.words import pack, type_of, unpack
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import PrefetchOp
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import COL, ROW, Layout, Point

Vectors = Iterable[tuple[Point, list[int]]]  # the offset and the registers of each


def _widest_first(
    e: Emitter, part: Slice, layout: Layout, access: Callable[[Vectors], list[Value]], most: int = 16
) -> list[Value]:
    """Has `access` use vectors, behind one test for the whole tile unless they are provably safe."""
    width, rank = part.access.width, len(part.shape)

    def along_lines(run: int) -> list[Value]:
        return access(vectors(layout, rank, width.axis, run))

    if width.axis is None:
        return along_lines(1)
    run = min(layout.run(width.axis), width.lines, most)
    safe = min(run, width.start, width.edges)
    if width.rows > 1 and layout.thread_period(COL) == 1 and layout.extent(COL) == part.shape[COL]:
        rows, element_bytes = math.gcd(layout.run(ROW), width.rows), dtype_of(part.op.tile).bytes
        if (across := math.gcd(rows * part.shape[COL], 16 // element_bytes, most)) > run:
            packed = vectors_across_rows(layout, rank, rows, across)
            is_packed = part.has_packed_rows(rows, across * element_bytes)
            return e.f.branch(is_packed, lambda: access(packed), lambda: along_lines(safe))
    if safe == run:
        return along_lines(run)
    return e.f.branch(part.splits_no_run(width.axis, run), lambda: along_lines(run), lambda: along_lines(safe))


@emits(ops.LoadOp)
def _load(e: Emitter, op: ops.LoadOp) -> list[Value]:
    layout, type = layout_of(op.result), type_of(dtype_of(op.result))
    part, read_only = Slice(e, op, layout), marks.READ_ONLY.of(op)
    evict_first = marks.EVICT_FIRST.of(op)

    # The words that leave a branch are those of memory. Sorting their halves inside it would wait for the loads.
    points = layout.offsets(len(part.shape))
    order = sorted(range(len(points)), key=points.__getitem__ if part.access.width.rows > 1 else None)

    def load(runs: Vectors, inside: Callable[[Point], Guard] = part.inside) -> list[Value]:
        found: dict[int, Value] = {}
        for point, registers in runs:
            loaded = ptx.load(part.address(point), type, len(registers), inside(point), read_only, evict_first)
            found.update(zip(registers, loaded, strict=True))
        return [found[register] for register in order]

    # Single elements do not arrive as words, so packing them would wait for the loads too.
    if marks.ONE_BY_ONE.of(op) and (is_inside := part.is_all_inside()) is not None:
        singles = list(vectors(layout, len(part.shape), part.access.width.axis, 1))
        within = e.within(layout, part.shape, range(-len(part.shape), 0))
        loaded = e.f.branch(is_inside, lambda: load(singles, within), lambda: load(singles))
    else:
        loaded = unpack(_widest_first(e, part, layout, lambda runs: pack(load(runs))), type, layout.registers)
    values = dict(zip(order, loaded, strict=True))
    return [values[register] for register in range(layout.registers)]


@emits(ops.StoreOp)
def _store(e: Emitter, op: ops.StoreOp) -> None:
    layout, values, dtype = layout_of(op.value), e[op.value], dtype_of(op.value)
    if staging := marks.STAGING.get(op):
        layout, values = gather_rows(e, op, staging)
    part, is_first = Slice(e, op, layout), e.is_first_replica(layout)

    def store(runs: Vectors) -> list[Value]:
        updates, runs = [], list(runs)
        if not op.atomic and _splits_sectors(part, layout, runs):
            for at in range(0, len(runs), 3):
                vectors = [pack([values[register] for register in registers]) for _, registers in runs[at : at + 3]]
                _store_in_pairs(part, runs[at][0], vectors, is_first)
            return []
        for point, registers in runs:
            address, guard = part.address(point), all_of([is_first, part.inside(point)])
            if op.atomic:
                updates.append(Update(address, [values[register] for register in registers], guard))
            else:
                vector = [values[register] for register in registers]
                ptx.store(address, vector, guard, bool(part.memory.picks), marks.EVICT_FIRST.of(op))
        if op.update:
            update_all(op.update, updates, dtype, e.target, e.entry.precise)
        return []

    _widest_first(e, part, layout, store, e.target.atomic_run(op.update, dtype) if op.update else 16)


def _splits_sectors(part: Slice, layout: Layout, runs: Sequence[tuple[Point, list[int]]]) -> bool:
    """Whether these are packed rows, of which each lane has three vectors, and the next lane the next three."""
    rows, element_bytes = part.access.width.rows, dtype_of(part.op.tile).bytes
    are_triples = rows > 1 and rows * part.shape[COL] * element_bytes == 48 and len(runs[0][1]) * element_bytes == 16
    return are_triples and (layout.lane[0].axis, layout.lane[0].stride) == (ROW, rows) and layout.run(ROW) == rows


def _store_in_pairs(part: Slice, point: Point, vectors: Sequence[list[Value]], is_first: Guard) -> None:
    """Two lanes trade their middle vectors, so that each store fills whole sectors.

    L2 takes as long over half a sector as over a whole one.

        in memory    a0 a1 | a2 b0 | b1 b2        a is the even lane's, and b the odd lane's
        stored by    a  b  | a  b  | a  b
    """
    f, is_odd = part.e.f, (part.e.thread & 1).equals(1)
    first, middle, last = vectors
    ptx.sync_warp(f)  # the other lane may have read or written these places, and may do so next
    own = f.of(all_of([is_first, part.inside(point)]), "i1")
    theirs, traded = ptx.shuffle(own, "bfly", 1), [ptx.shuffle(word, "bfly", 1) for word in middle]
    start = part.address(point) - f.select(is_odd, f.of(32, "i64"), 0)
    sectors = ((first, own), (traded, theirs)), ((last, own), (first, own)), ((traded, theirs), (last, own))
    for index, ((even, even_guard), (odd, odd_guard)) in enumerate(sectors):
        words = [f.select(is_odd, b, a) for a, b in zip(even, odd, strict=True)]
        ptx.store(start + 32 * index, words, f.select(is_odd, odd_guard, even_guard), bool(part.memory.picks))
    ptx.sync_warp(f)


@emits(PrefetchOp)
def _prefetch(e: Emitter, op: PrefetchOp) -> None:
    layout = layout_of(op.result)
    part, is_first = Slice(e, op, layout), flags.PER_THREAD.of(op) or e.is_first_replica(layout)
    run_length = math.gcd(layout.run(COL), 32 // dtype_of(op.result).bytes)
    for point, _ in vectors(layout, len(part.shape), COL, run_length):
        if (guard := all_of([is_first, part.inside(point)])) is not False:
            run(e.f, "prefetch.global.L2", At(part.address(point)), guard=guard)


@emits(ops.GetOp)
def _get(e: Emitter, op: ops.GetOp) -> Value:
    address = e[op.memory].at([e[offset] for offset in op.offsets])
    return ptx.load(address, type_of(dtype_of(op.result)), read_only=marks.READ_ONLY.of(op))[0]


@emits(ops.SetOp)
def _set(e: Emitter, op: ops.SetOp) -> None:
    address = e[op.memory].at([e[offset] for offset in op.offsets])
    ptx.store(address, [e[op.value]], True if op.per_thread else e.thread.equals(0))


@emits(ops.GatherOp)
def _gather(e: Emitter, op: ops.GatherOp) -> list[Value]:
    layout, shape, memory = layout_of(op.result), shape_of(op.result), e[op.memory]
    within, read_only = e.within(layout, shape, range(-len(shape), 0)), marks.READ_ONLY.of(op)
    leading, type = [0] * (len(memory.sizes) - 1), type_of(dtype_of(op.result))
    return [
        ptx.load(memory.at([*leading, position]), type, 1, within(point), read_only)[0]
        for position, point in zip(e[op.positions], layout.offsets(len(shape)), strict=True)
    ]
