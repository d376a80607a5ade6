"""Proves that no two iterations of the loops around a slice touch the same element.

    for l in range(0, L, 64):
        O[l :+ 64, :] = ..              moves 64 along axis 0 in each iteration, and is 64 long
        States[l / 64, :, :] = ..       moves 1, and is 1 long

It is enough that each loop has such an axis. Take the outermost loop in which two runs of the op differ. On its axis
the start is a function of that loop's counter and of values that are the same for both.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import OpResult, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.ir.builder import constant_of
from phobos.ir.editing import Loop, closure, defined_in, is_pure, operands_if
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of
from phobos.ir.walking import enclosing


def never_returns(bounds: Bounds, op: ops.SliceOp) -> bool:
    def moves_on(loop: scf.ForOp) -> bool:
        return any(_least_move(bounds, loop, at) >= length for at, length in zip(op.offsets, op.lengths, strict=True))

    loops = [outer for outer in enclosing(op) if isinstance(outer, Loop)]
    return all(isinstance(loop, scf.ForOp) and moves_on(loop) for loop in loops)


def _least_move(bounds: Bounds, loop: scf.ForOp, position: SSAValue) -> int:
    """How far apart its values in any two iterations are. 0 if that is not known."""
    if position is loop.body.block.args[0]:
        return max(0, bounds.range(loop.step).low)
    terms = bounds.modular(position).terms
    moving = [atom for atom in terms if not isinstance(atom, str) and not _is_fixed(loop, atom)]
    if len(moving) != 1:
        return 0
    (atom,), bits = moving, dtype_of(position).bits
    scale, values = abs(terms[atom]), bounds.range(atom)
    if scale * (values.high - values.low) > 3 << (bits - 2):  # it may wrap, and come round to the same place
        return 0
    if atom is loop.body.block.args[0]:
        return min(scale * _least_move(bounds, loop, atom), 1 << (bits - 2))
    dividend, divisor = operands_if(atom, "div") or (None, None)
    if not dividend or not divisor or (by := constant_of(divisor) or 0) <= 0 or not bounds.never_negative(dividend):
        return 0
    return min(scale * (_least_move(bounds, loop, dividend) // int(by)), 1 << (bits - 2))


def _is_fixed(loop: scf.ForOp, value: SSAValue) -> bool:
    inside = [source for source in closure([value]) if defined_in(loop, source)]
    return all(isinstance(source, OpResult) and is_pure(source.op) for source in inside)
