"""Scalar atomics and grid barriers.

Thread 0 acts for the CTA. The barrier before it makes its release cover the writes of all threads,
and the barrier after it hands on what it acquired.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Value
from phobos.codegen.updates import add_keeping_subnormals, float_extreme
from phobos.codegen.words import type_of
from phobos.ir.builder import constant_of
from phobos.ir.tile import flags, threads
from phobos.ir.types import dtype_of

TOP_BIT = -(2**31)


def _act(e: Emitter, op: threads.AtomicOp, address: Value, values: Sequence[Value]) -> list[Value]:
    f, kind, space, type = address.f, op.kind.data, ptx.space_of(address), type_of(dtype_of(op.memory))
    bits, scope = BITS[type], "gpu" if flags.GPU_SCOPE.of(op) else "sys"
    if kind == "load":
        return run(f, f"ld.acquire.{scope}.global.b{bits}", Out(type), At(address))
    if kind == "store":
        return run(f, f"st.release.{scope}.global.b{bits}", At(address), *values)
    is_float, is_ordered = type == "float", flags.SYNCHRONIZES.of(op)
    qualifiers = f"{'acq_rel' if is_ordered else 'relaxed'}.{'cta' if space == 'shared' else 'gpu'}.{space}"
    if kind in ("max", "min") and is_float:
        return [float_extreme(kind, address, values[0], qualifiers)]
    if kind == "add" and is_float and e.entry.precise:
        return [add_keeping_subnormals(address, values[0], qualifiers)]
    if kind == "add" and op.old and not is_float and not is_ordered and constant_of(op.values[0]) == 0:
        return run(f, f"ld.{qualifiers}.b{bits}", Out(type), At(address))  # adding 0 is a way to poll
    if is_float:
        letter = "f"
    elif kind == "cas":
        letter = "b"
    else:
        letter = "u" if (kind, bits) == ("add", 64) else "s"  # PTX has no `add.s64`
    name = f"{qualifiers}.{kind}.{letter}{bits}"
    if not op.old and not is_ordered:
        return run(f, f"red.{name}", At(address), *values)
    return run(f, f"atom.{name}", Out(type), At(address), *values)


@emits(threads.AtomicOp)
def _atomic(e: Emitter, op: threads.AtomicOp) -> Value | None:
    address, values = e[op.memory].at([e[offset] for offset in op.offsets]), [e[value] for value in op.values]
    if flags.PER_THREAD.of(op):
        old = _act(e, op, address, values)
        return old[0] if op.old else None
    if flags.BARRIER.of(op):
        e.barrier()
    with e.f.when(e.thread.equals(0)):
        old = _act(e, op, address, values)
        if op.old:
            ptx.store(e.buffer(op), old)
    if op.old or (flags.SYNCHRONIZES.of(op) and op.kind.data != "store"):
        e.barrier()
    return ptx.load(e.buffer(op), old[0].type)[0] if op.old else None


def _words(e: Emitter, op: Operation) -> tuple[At, At]:
    """The addresses of a grid barrier's two words: its count of arrivals, and its count of rounds."""
    memory, *offsets = (e[operand] for operand in op.operands)
    rank = len(offsets) // 2
    return At(memory.at(offsets[:rank])), At(memory.at(offsets[rank : 2 * rank]))


def _in_thread_0(e: Emitter, act: Callable[[], Value]) -> Value:
    return e.f.branch(e.thread.equals(0), lambda: [act()], lambda: [e.f.of(0)])[0]


@emits(threads.GridArriveOp)
def _grid_arrive(e: Emitter, op: Operation) -> Value:
    f, (arrivals, rounds) = e.f, _words(e, op)
    blocks = e.context["blocks.x"] * e.context["blocks.y"] * e.context["blocks.z"]

    def flip() -> Value:
        share = f.select(f.special("ctaid.x").equals(0), f.of(TOP_BIT + 1) - blocks, f.of(1))
        return run(f, "atom.release.gpu.global.add.s32", Out("i32"), arrivals, share)[0]

    def count() -> Value:
        (this_round,) = run(f, "ld.acquire.gpu.global.b32", Out("i32"), rounds)
        (earlier,) = run(f, "atom.acq_rel.gpu.global.add.s32", Out("i32"), arrivals, 1)
        with f.when((earlier + 1).equals(blocks)):
            run(f, "st.relaxed.gpu.global.b32", arrivals, 0)
            run(f, "red.release.gpu.global.add.s32", rounds, 1)
        return this_round

    e.barrier()
    return _in_thread_0(e, flip if "flips" in op.attributes else count)


def _wait_for_round(e: Emitter, op: Operation, this_round: Value) -> None:
    f, (arrivals, rounds), flips = e.f, _words(e, op), "flips" in op.attributes

    def goes_on(_: object) -> tuple[Value, list[Value]]:
        (now,) = run(f, "ld.acquire.gpu.global.b32", Out("i32"), arrivals if flips else rounds)
        return ((now ^ this_round) & TOP_BIT).equals(0) if flips else now.equals(this_round), []

    with f.when(e.thread.equals(0)):
        f.loop([], goes_on, lambda _: [])
    e.barrier()


@emits(threads.GridWaitOp)
def _grid_wait(e: Emitter, op: threads.GridWaitOp) -> None:
    _wait_for_round(e, op, e[op.round])


@emits(threads.GridBarrierOp)
def _grid_barrier(e: Emitter, op: threads.GridBarrierOp) -> None:
    _wait_for_round(e, op, _grid_arrive(e, op))
