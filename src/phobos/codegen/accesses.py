"""Loads and stores of tensors and buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from phobos.codegen import numbers, ptx
from phobos.codegen.assembly import At, Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.memories import Slice, vectors
from phobos.codegen.staging import gather_rows
from phobos.codegen.words import pack, type_of, unpack
from phobos.dtypes import BF16, F32, DType
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, layout_of, shape_of
from phobos.layout.registers import Layout


def _widest_first(
    e: Emitter, part: Slice, layout: Layout, access: Callable[[int | None, int], list[Value]], most: int = 16
) -> list[Value]:
    """Has `access(axis, run)` use vectors, behind one test for the whole tile unless they are provably safe."""
    width = part.access.width
    if width.axis is None:
        return access(None, 1)
    axis, run = width.axis, min(layout.run(width.axis), width.lines, most)
    safe = min(run, width.start, width.edges)
    if safe == run:
        return access(axis, run)
    return e.f.branch(part.splits_no_run(axis, run), lambda: access(axis, run), lambda: access(axis, safe))


@emits(ops.LoadOp)
def _load(e: Emitter, op: ops.LoadOp) -> list[Value]:
    layout, type = layout_of(op.result), type_of(dtype_of(op.result))
    part, read_only = Slice(e, op, layout), marks.READ_ONLY.of(op)

    def load(axis: int | None, run: int) -> list[Value]:
        found: dict[int, Value] = {}
        for point, registers in vectors(layout, len(part.shape), axis, run):
            loaded = ptx.load(part.address(point), type, run, part.inside(point), read_only)
            found.update(zip(registers, loaded, strict=True))
        return pack([found[register] for register in range(layout.registers)])

    return unpack(_widest_first(e, part, layout, load), type, layout.registers)


@emits(ops.StoreOp)
def _store(e: Emitter, op: ops.StoreOp) -> None:
    layout, values, dtype = layout_of(op.value), e[op.value], dtype_of(op.value)
    if staging := marks.STAGING.get(op):
        layout, values = gather_rows(e, op, staging)
    part, is_first = Slice(e, op, layout), e.is_first_replica(layout)

    def store(axis: int | None, run: int) -> list[Value]:
        for point, registers in vectors(layout, len(part.shape), axis, run):
            address, guard = part.address(point), all_of([is_first, part.inside(point)])
            if op.atomic:
                _add_atomically(e, address, [values[register] for register in registers], dtype, guard)
            else:
                ptx.store(address, [values[register] for register in registers], guard, bool(part.memory.picks))
        return []

    has_pairs = dtype.is_half and (dtype != BF16 or e.target.bf16_atomics)
    _widest_first(e, part, layout, store, (2 if has_pairs else 1) if op.atomic else 16)


def _add_atomically(e: Emitter, address: Value, values: Sequence[Value], dtype: DType, guard: Guard) -> None:
    f, target, space = e.f, e.target, ptx.space_of(address)
    if guard is False:
        return
    if dtype != BF16 or target.bf16_atomics:
        suffix = f"noftz.{dtype}{'x2' * (len(values) == 2)}" if dtype.is_half else dtype.name.replace("i", "u")
        run(
            f, f"red.{space}.add.{suffix}", At(address), values[0] if len(values) == 1 else pack(values)[0], guard=guard
        )
        return

    def attempt(now: list[Value]) -> tuple[Value, list[Value]]:
        total = numbers.apply("add", *numbers.convert([now[0], values[0]], BF16, F32, target))
        (new,) = numbers.convert([total], F32, BF16, target)
        (found,) = run(f, f"atom.{space}.cas.b16", Out("i16"), At(address), now[0], new)
        return found.compare("ne", now[0]), [found]

    with f.when(guard):
        f.loop([f.constant("i16", 0)], attempt, lambda found: found)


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
