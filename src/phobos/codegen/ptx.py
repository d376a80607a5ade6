"""The PTX instructions that several families of ops use. A shared address is an `i32`, and a global one an `i64`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.codegen.assembly import At, Out, run, run_all
from phobos.codegen.llvm import BITS, Function, Guard, Number, Value
from phobos.codegen.words import pack, unpack, word_types


def space_of(address: Value) -> str:
    return "shared" if address.type == "i32" else "global"


def _vector(operands: Sequence[Any], type: str) -> tuple[str, Any]:
    """An instruction's suffix, and its operand."""
    suffix = {"float": "f32", "double": "f64"}.get(type, f"b{BITS[type]}")
    return (suffix, operands[0]) if len(operands) == 1 else (f"v{len(operands)}.{suffix}", list(operands))


def load(
    address: Value, type: str, count: int = 1, guard: Guard = True, read_only: bool = False, evict_first: bool = False
) -> list[Value]:
    """`count` neighbours in one access, or zeros if the guard fails."""
    f = address.f
    if guard is False:
        return [f.constant(type, 0)] * count
    if type == "i1":
        return [byte.compare("ne", 0) for byte in load(address, "i8", count, guard)]
    name = f"ld.{space_of(address)}{'.cs' if evict_first else ''}{'.nc' if read_only else ''}"
    bits = BITS[type] * count
    types = ["i16"] if bits <= 16 and count == 1 else word_types(type, count)
    outs = [Out(word, None if guard is True else f.constant(word, 0)) for word in types]
    suffix, operand = (f"u{bits}", outs[0]) if bits < 32 else _vector(outs, types[0])
    words = run(f, f"{name}.{suffix}", operand, At(address), guard=guard)
    return [words[0].cast("trunc", type)] if types == ["i16"] else unpack(words, type, count)


def store(
    address: Value, values: Sequence[Value], guard: Guard = True, contested: bool = False, evict_first: bool = False
) -> None:
    """Neighbours in one access. Other threads may make a `contested` one to the same address, and one of them wins."""
    if guard is False:
        return
    if values[0].type == "i1":
        values = [value.cast("zext", "i8") for value in values]
    bits = BITS[values[0].type] * len(values)
    words = [values[0].cast("zext", "i16")] if bits <= 16 and len(values) == 1 else pack(values)
    suffix, operand = (f"u{bits}", words[0]) if bits < 32 else _vector(words, words[0].type)
    if contested:
        name = f"st.relaxed.gpu.{space_of(address)}"
    else:
        name = f"st.{space_of(address)}{'.cs' if evict_first else ''}"
    run(address.f, f"{name}.{suffix}", At(address), operand, guard=guard)


def shuffle(value: Value, mode: str, lane: Number, clamp: Number = 31) -> Value:
    """Shuffles a scalar of any type. `mode` is `bfly`, `idx`, `up` or `down`."""
    f = value.f
    if BITS[value.type] == 64:
        bits = value.cast("bitcast", "i64")
        low, high = (shuffle(half.resized("i32"), mode, lane, clamp).cast("zext", "i64") for half in (bits, bits >> 32))
        return (low | (high << 32)).cast("bitcast", value.type)
    if BITS[value.type] < 32:
        return shuffle(value.cast("zext", "i32"), mode, lane, clamp).cast("trunc", value.type)
    return run(f, f"shfl.sync.{mode}.b32", Out(value.type), value, lane, clamp, -1)[0]


def vote(condition: Value, mode: str) -> Value:
    """Whether it holds in `any` or in `all` lanes of the warp."""
    return run(condition.f, f"vote.sync.{mode}.pred", Out("i1"), condition, -1)[0]


def elect(f: Function) -> Value:
    """True in one lane of the warp, always the same. Under it ptxas issues TMA with no loop over lanes."""
    chosen = Out("i1")
    return run_all(f, [("elect.sync _|$0, -1;",)], keep=[chosen])[0]


def sync_warp(f: Function) -> None:
    run(f, "bar.warp.sync", -1)


def fence_schedule(f: Function) -> None:
    """ptxas 13.0 moves loads across a barrier, but nothing across this event for the profiler. It orders no memory."""
    run(f, "pmevent", 0)


def fence_async_proxy(f: Function) -> None:
    """Orders this thread's accesses to shared memory with those of TMA and `wgmma`."""
    run(f, "fence.proxy.async.shared::cta")


def wait_for_phase(barrier: Value, parity: Value) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64", "done", At(barrier), parity
    run_all(barrier.f, [("{",), (".reg .pred done;",), ("WAIT:",), attempt, ("@!done bra WAIT;",), ("}",)])
