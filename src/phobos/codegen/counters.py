"""Looks ahead from a loop's counter, which may be too near the end of its type to be stepped."""

from __future__ import annotations

from xdsl.dialects import scf

from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import BITS, Value


def has_iteration(e: Emitter, loop: scf.ForOp, now: Value, steps: int, is_running: bool = False) -> Value:
    """Whether the loop gets to `steps` iterations after the one at `now`. `is_running` says that it gets to `now`."""
    step, high = e[loop.step], e[loop.ub]
    # A counter that has left the loop is at most one step beyond it.
    if not steps or e.bounds.cannot_overstep(loop, steps + (0 if is_running else 1)):
        return now + step * steps < high
    room = high - now  # exact when it is read as unsigned
    if step.number is not None and 0 < step.number * steps < 2 ** (BITS[now.type] - 1):
        has_room = room.compare("ugt", step * steps)
    else:
        has_room = ((room - 1) // steps).compare("uge", step)
    return has_room if is_running else (now < high) & has_room
