"""Per-thread code: shuffles, votes, runs, the operations on bytes, and the program's own barrier."""

from __future__ import annotations

from phobos.codegen import numbers, ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.words import pack, type_of, unpack
from phobos.ir.gpu import marks
from phobos.ir.tile import flags, threads
from phobos.ir.types import dtype_of

_MODES = {"from": "idx", "xor": "bfly", "up": "up", "down": "down"}


@emits(threads.ShuffleOp)
def _shuffle(e: Emitter, op: threads.ShuffleOp) -> Value:
    # The last operand holds the bits of a lane's number that name its run, and the run's far end.
    edge = ((32 - op.width.value.data) << 8) | (0 if op.mode.data == "up" else 31)
    return ptx.shuffle(e[op.value], _MODES[op.mode.data], e[op.lane], edge)


@emits(threads.WarpFoldOp)
def _warp_fold(e: Emitter, op: threads.WarpFoldOp) -> Value:
    value, fn = e[op.value], op.fn.data
    if value.type == "i32" and e.target.redux:
        return run(e.f, f"redux.sync.{fn}.s32", Out("i32"), value, -1)[0]
    for distance in 16, 8, 4, 2, 1:
        value = numbers.apply(fn, value, ptx.shuffle(value, "bfly", distance))
    return value


@emits(threads.VoteOp)
def _vote(e: Emitter, op: threads.VoteOp) -> Value:
    return ptx.vote(e[op.condition], op.mode.data)


@emits(threads.WordOp)
def _word(e: Emitter, op: threads.WordOp) -> Value:
    return pack([e[arg] for arg in op.args])[0]


def _addresses(e: Emitter, op: threads.GetRunOp | threads.SetRunOp) -> list[Value]:
    """The address of each access that the run takes."""
    memory, offsets, axis = e[op.memory], [e[offset] for offset in op.offsets], op.axis.value.data
    starts = range(0, op.length, (marks.RUN_WIDTH.get(op) or 1))
    if memory.flattened:
        return [memory.at([offsets[-1] + start]) for start in starts]
    first = memory.at(offsets)
    return [first + start * memory.strides_bytes[axis] for start in starts]


@emits(threads.GetRunOp)
def _get_run(e: Emitter, op: threads.GetRunOp) -> tuple[Value, ...]:
    type, width, read_only = type_of(dtype_of(op.memory)), (marks.RUN_WIDTH.get(op) or 1), marks.READ_ONLY.of(op)
    return tuple(value for address in _addresses(e, op) for value in ptx.load(address, type, width, True, read_only))


@emits(threads.SetRunOp)
def _set_run(e: Emitter, op: threads.SetRunOp) -> None:
    values, width = [e[value] for value in op.values], (marks.RUN_WIDTH.get(op) or 1)
    elements = unpack(values, "i8") if op.words else values
    guard = True if flags.PER_THREAD.of(op) else e.thread.equals(0)
    for position, address in enumerate(_addresses(e, op)):
        ptx.store(address, elements[position * width :][:width], guard)


@emits(threads.BarrierOp)
def _barrier(e: Emitter, op: threads.BarrierOp) -> None:
    e.barrier()
