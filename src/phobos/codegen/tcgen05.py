"""Tensor memory, and the MMAs of `tcgen05`. `phobos.ir.gpu.tensor_memory` explains the protocol.

A tile in tensor memory stands for the address of its first cell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from xdsl.ir import SSAValue

from phobos.codegen import numbers, ptx
from phobos.codegen.assembly import At, Instruction, Out, run, run_all
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.pipelines import empty_barrier, full_barrier
from phobos.codegen.roles import one_thread
from phobos.codegen.shared import SharedTile
from phobos.codegen.wgmma import descriptors
from phobos.codegen.words import pack, type_of, unpack, word_types
from phobos.frozen import frozen
from phobos.intmath import floor_power_of_two
from phobos.ir.editing import find
from phobos.ir.gpu import tensor_memory as tmem
from phobos.ir.gpu.pipelines import pipeline_of
from phobos.ir.types import dtype_of, is_shared, layout_of, shape_of, shared_layout_of, tensor_memory_layout_of
from phobos.layout.mma import DEPTH_BYTES
from phobos.layout.registers import COL, ROW, Layout, Point

MOST_REPEATS = 8  # of a block, in one load or store. Its registers must be neighbours, so more would constrain ptxas.

_BEFORE_SYNC: Instruction = ("tcgen05.fence::before_thread_sync",)
_AFTER_SYNC: Instruction = ("tcgen05.fence::after_thread_sync",)
_CONVERGE: Instruction = ("bar.warp.sync", -1)  # the lanes leave a wait for an mbarrier one by one
_DESCRIPTOR_VERSION = 1 << 46  # the one bit in which a matrix descriptor differs from `wgmma`'s
# The MMA's kind, and the type's number in an instruction descriptor.
_OPERANDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "f32": ("tf32", 2),
    "f8e4m3": ("f8f6f4", 0),
    "f8e5m2": ("f8f6f4", 1),
    "u8": ("i8", 0),
    "i8": ("i8", 1),
}
_ACCUMULATORS = {"f16": 0, "f32": 1, "i32": 2}


# Allocation


@emits(tmem.TmemAllocOp)
def _alloc(e: Emitter, op: tmem.TmemAllocOp) -> None:
    f, slot = e.f, At(e.buffer(op))
    with f.when(e.warp.equals(0)):
        allocate = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32", slot, op.columns.value.data
        run_all(f, [_CONVERGE, allocate, ("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned",)])
    (e.tensor_memory,) = run_all(f, [_BEFORE_SYNC, ("bar.sync", 0), _AFTER_SYNC, ("ld.shared.b32", Out("i32"), slot)])


@emits(tmem.TmemDeallocOp)
def _dealloc(e: Emitter, op: tmem.TmemDeallocOp) -> None:
    (alloc,) = find(e.function, tmem.TmemAllocOp)
    run_all(e.f, [_BEFORE_SYNC])
    e.barrier()
    with e.f.when(e.warp.equals(0)):
        free = "tcgen05.dealloc.cta_group::1.sync.aligned.b32", e.tensor_memory, alloc.columns.value.data
        run_all(e.f, [_CONVERGE, _AFTER_SYNC, free])


@emits(tmem.TmemTileOp)
def _tile(e: Emitter, op: tmem.TmemTileOp) -> Value:
    spec = pipeline_of(op).spec
    assert e.tensor_memory is not None
    return e.tensor_memory + e[op.stage] * spec.stage_columns + (spec.first_column + op.column.value.data)


# Between registers and tensor memory


@frozen
class _Access:
    """One instruction's part of a tile: neighbouring blocks of 16 rows, each of which is four runs wide."""

    address: At
    repeats: int
    points: Sequence[Point]  # of a thread's elements, in the order of the instruction's registers


def _accesses(e: Emitter, tile: SSAValue, layout: Layout) -> Iterator[_Access]:
    cells, offsets = tensor_memory_layout_of(tile), layout.offsets(2)
    run, origin = max(2, cells.cell_elements), e.coordinates(layout.warp, e.warp, 2)
    for row in sorted({row for row, _ in offsets if row % 16 == 0}):
        first = e[tile] + cells.address(origin[ROW] + row, origin[COL])
        cols = sorted({col for _, col in offsets if col % run == 0})
        while cols:
            count = min(MOST_REPEATS, floor_power_of_two(len(cols)))
            blocks, cols = cols[:count], cols[count:]
            points = [(row + down, col + across) for col in blocks for down in (0, 8) for across in range(run)]
            yield _Access(At(first + blocks[0] // cells.cell_elements), count, points)


def _opcode(direction: str, tile: SSAValue, access: _Access) -> str:
    """A lane takes 64 bits of a row, or else 32. Halves that each have a cell are packed on their way to registers."""
    is_narrow = dtype_of(tile).bytes < 4
    name = f"tcgen05.{direction}.sync.aligned.16x{128 if is_narrow else 256}b.x{access.repeats}"
    if is_narrow and tensor_memory_layout_of(tile).cell_elements == 1:
        name += ".pack::16b" if direction == "ld" else ".unpack::16b"
    return f"{name}.b32"


def _load(e: Emitter, tile: SSAValue, accesses: Sequence[_Access]) -> dict[Point, Value]:
    """The wait is in the same piece of assembly, so that nothing can use a register before it."""
    type = type_of(dtype_of(tile))
    loads = [
        (_opcode("ld", tile, one), [Out(word) for word in word_types(type, len(one.points))], one.address)
        for one in accesses
    ]
    words = run_all(e.f, [*loads, ("tcgen05.wait::ld.sync.aligned",)])
    return dict(zip((point for one in accesses for point in one.points), unpack(words, type), strict=True))


def _store(e: Emitter, tile: SSAValue, access: _Access, value_at: Callable[[Point], Value]) -> None:
    run(e.f, _opcode("st", tile, access), access.address, pack([value_at(point) for point in access.points]))


def _finish_stores(e: Emitter) -> None:
    run_all(e.f, [("tcgen05.wait::st.sync.aligned",), _BEFORE_SYNC])


@emits(tmem.TmemLoadOp)
def _tmem_load(e: Emitter, op: tmem.TmemLoadOp) -> list[Value]:
    run_all(e.f, [_CONVERGE, _AFTER_SYNC])
    found = _load(e, op.tile, list(_accesses(e, op.tile, layout_of(op.result))))
    run_all(e.f, [_BEFORE_SYNC])
    return [found[point] for point in layout_of(op.result).offsets(2)]


@emits(tmem.TmemStoreOp)
def _tmem_store(e: Emitter, op: tmem.TmemStoreOp) -> None:
    layout, is_operand = layout_of(op.value), tensor_memory_layout_of(op.tile).cell_elements > 1
    values = dict(zip(layout.offsets(2), e[op.value], strict=True))
    within = e.within(layout, shape_of(op.value), [COL] if is_operand else [])
    run_all(e.f, [_CONVERGE, _AFTER_SYNC])
    for access in _accesses(e, op.tile, layout):
        _store(e, op.tile, access, lambda point: e.f.select(within(point), values[point], 0))
    _finish_stores(e)


@emits(tmem.TmemScaleOp)
def _tmem_scale(e: Emitter, op: tmem.TmemScaleOp) -> None:
    factors = {row: factor for (row, _), factor in zip(layout_of(op.factors).offsets(2), e[op.factors], strict=True)}
    run_all(e.f, [_CONVERGE, _AFTER_SYNC])
    is_one = e.f.of(True, "i1")
    for factor in factors.values():
        is_one &= numbers.apply("eq", factor, e.f.constant("float", 1))
    with e.f.when(~ptx.vote(is_one, "all")) if op.usually_by_one else nullcontext():
        for access in _accesses(e, op.tile, op.layout.data):
            found = _load(e, op.tile, [access])
            scaled = {point: numbers.apply("mul", value, factors[point[ROW]]) for point, value in found.items()}
            _store(e, op.tile, access, scaled.__getitem__)
        _finish_stores(e)


# MMAs


@emits(tmem.PublishOp)
def _publish(e: Emitter, op: tmem.PublishOp) -> None:
    ptx.fence_async_proxy(e.f)


@emits(tmem.BufferTileOp)
def _buffer_tile(e: Emitter, op: tmem.BufferTileOp) -> SharedTile:
    return SharedTile(e.buffer(op), shared_layout_of(op.result))


def _instruction_descriptor(op: tmem.MmaIssueOp) -> int:
    def is_transposed(operand: SSAValue, outer_axis: int) -> bool:
        return is_shared(operand) and shared_layout_of(operand).axis == outer_axis

    fields = {  # by their lowest bit
        4: _ACCUMULATORS[dtype_of(op.acc).name],
        7: _OPERANDS[dtype_of(op.a).name][1],
        10: _OPERANDS[dtype_of(op.b).name][1],
        14: op.negate is not None,
        15: is_transposed(op.a, ROW),
        16: is_transposed(op.b, COL),
        17: op.tiling.data.instruction_cols // 8,
        24: tensor_memory_layout_of(op.acc).instruction_rows // 16,
    }
    return sum(value << bit for bit, value in fields.items())


@emits(tmem.MmaIssueOp)
def _mma_issue(e: Emitter, op: tmem.MmaIssueOp) -> None:
    cells, dtype = tensor_memory_layout_of(op.acc), dtype_of(op.a)
    rows = range(0, cells.shape[ROW], cells.instruction_rows)
    cols = range(0, cells.shape[COL], op.tiling.data.instruction_cols)
    name, how = f"tcgen05.mma.cta_group::1.kind::{_OPERANDS[dtype.name][0]}", e.f.of(_instruction_descriptor(op))

    def in_tensor_memory(row: int, k: int) -> At:
        return At(e[op.a] + tensor_memory_layout_of(op.a).address(row, k))

    with one_thread(e):
        left = descriptors(e, op.a, ROW, 0, _DESCRIPTOR_VERSION) if is_shared(op.a) else in_tensor_memory
        right = descriptors(e, op.b, COL, 0, _DESCRIPTOR_VERSION)
        run_all(e.f, [_AFTER_SYNC])
        for k in range(0, shape_of(op.a)[COL], DEPTH_BYTES // dtype.bytes):
            adds = e.f.of(True, "i1") if k else e[op.accumulates]
            for row in rows:
                for col in cols:
                    run(e.f, name, At(e[op.acc] + cells.address(row, col)), left(row, k), right(col, k), how, adds)


@emits(tmem.MmaCommitOp)
def _mma_commit(e: Emitter, op: tmem.MmaCommitOp) -> None:
    pipeline = pipeline_of(op)
    barrier = (full_barrier if pipeline.spec.engine == "mma" else empty_barrier)(e, pipeline, e[op.stage])
    with one_thread(e):
        run(e.f, "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64", At(barrier))
