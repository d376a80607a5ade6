"""Looks ahead from a loop's counter, which may be too near the end of its type to be stepped."""

from __future__ import annotations

from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Value
from phobos.ir.gpu import ops as gpu


def has_iteration(now: Value, step: Value, end: Value, ahead: int, may_wrap: bool) -> Value:
    """Whether a loop gets to the iteration that is `ahead` after the one at `now`."""
    if not may_wrap:
        return now + step * ahead < end
    room = end - now  # exact when it is read as unsigned
    if step.number is not None and 0 < step.number * ahead < 2 ** (BITS[now.type] - 1):
        has_room = room.compare("ugt", step * ahead)
    else:
        has_room = ((room - 1) // ahead).compare("uge", step)
    return (now < end) & has_room


@emits(gpu.HasIterationOp)
def _has_iteration(e: Emitter, op: gpu.HasIterationOp) -> Value:
    ahead = op.ahead.value.data
    return has_iteration(e[op.counter], e[op.step], e[op.end], ahead, ahead > 0 and op.may_wrap is not None)


@emits(gpu.NextCounterOp)
def _next_counter(e: Emitter, op: gpu.NextCounterOp) -> Value:
    return e.f.step_towards(e[op.counter], e[op.step], e[op.end], op.may_wrap is not None)
