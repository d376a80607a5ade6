"""Scalar atomics and grid barriers.

Thread 0 acts for the CTA. The barrier before it makes its release cover the writes of all threads,
and the barrier after it hands on what it acquired.
"""

from __future__ import annotations

from collections.abc import Sequence

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.ir.tile import threads

INFINITY_BITS = 0x7F800000


def _float_max(address: Value, value: Value, qualifiers: str) -> list[Value]:
    """Floats are ordered as their bits are: as signed numbers from zero up, and backwards as unsigned ones below.

    By that order a negative NaN is below every number, so a NaN operand is made the lowest of those and changes
    nothing. A positive NaN is above every number, so one that is found in memory is replaced by compare-and-swap.
    """
    f = address.f
    is_number = value.cast("bitcast", "i32") & 0x7FFFFFFF <= INFINITY_BITS
    bits = f.select(is_number, value.cast("bitcast", "i32"), -1)

    def update(name: str, *operands: Value) -> list[Value]:
        return run(f, f"atom.{qualifiers}.{name}", Out("i32"), At(address), *operands)

    def attempt(_: list[Value]) -> tuple[Value, list[Value]]:
        (old,) = f.branch(bits >= 0, lambda: update("max.s32", bits), lambda: update("min.u32", bits))
        (seen,) = f.branch(is_number & (old > INFINITY_BITS), lambda: update("cas.b32", old, bits), lambda: [old])
        return ~seen.equals(old), [old]  # again, if another thread replaced the NaN first

    return [f.loop([], attempt, lambda _: [])[0].cast("bitcast", "float")]


def _act(op: threads.AtomicOp, address: Value, values: Sequence[Value]) -> list[Value]:
    f, kind, space = address.f, op.kind.data, ptx.space_of(address)
    if kind == "load":
        return run(f, "ld.acquire.sys.global.b32", Out("i32"), At(address))
    if kind == "store":
        return run(f, "st.release.sys.global.b32", At(address), *values)
    is_float, is_ordered = values[0].type == "float", "synchronizes" in op.attributes
    qualifiers = f"{'acq_rel' if is_ordered else 'relaxed'}.{'cta' if space == 'shared' else 'gpu'}.{space}"
    if kind == "max" and is_float:
        return _float_max(address, values[0], qualifiers)
    name = f"{qualifiers}.{kind}.{'f32' if is_float else 'b32' if kind == 'cas' else 's32'}"
    if not op.old and not is_ordered:
        return run(f, f"red.{name}", At(address), *values)
    return run(f, f"atom.{name}", Out(values[0].type), At(address), *values)


@emits(threads.AtomicOp)
def _atomic(e: Emitter, op: threads.AtomicOp) -> Value | None:
    address, values = e[op.memory].at([e[offset] for offset in op.offsets]), [e[value] for value in op.values]
    if "per_thread" in op.attributes:
        old = _act(op, address, values)
        return old[0] if op.old else None
    if "barrier" in op.attributes:
        e.barrier()
    with e.f.when(e.thread.equals(0)):
        old = _act(op, address, values)
        if op.old:
            ptx.store(e.buffer(op), old)
    if op.old or ("synchronizes" in op.attributes and op.kind.data != "store"):
        e.barrier()
    return ptx.load(e.buffer(op), old[0].type)[0] if op.old else None


@emits(threads.GridBarrierOp)
def _grid_barrier(e: Emitter, op: threads.GridBarrierOp) -> None:
    f = e.f
    arrivals, rounds = (At(e[op.memory].at([e[offset] for offset in word])) for word in (op.arrivals, op.rounds))
    blocks = e.context["blocks.x"] * e.context["blocks.y"] * e.context["blocks.z"]

    def current_round() -> Value:
        return run(f, "ld.acquire.gpu.global.b32", Out("i32"), rounds)[0]

    def end_round() -> list[Value]:
        run(f, "st.relaxed.gpu.global.b32", arrivals, 0)
        return run(f, "red.release.gpu.global.add.s32", rounds, 1)

    def wait() -> list[Value]:
        return f.loop([], lambda _: (current_round().equals(this_round), []), lambda _: [])

    e.barrier()
    with f.when(e.thread.equals(0)):
        this_round = current_round()
        (earlier,) = run(f, "atom.acq_rel.gpu.global.add.s32", Out("i32"), arrivals, 1)
        f.branch((earlier + 1).equals(blocks), end_round, wait)
    e.barrier()
