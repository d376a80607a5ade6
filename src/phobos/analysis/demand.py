"""Finds the stores that the elements of a tile can reach, if each stays at its own position along one axis.

    b = B[k :+ 64, pick(cols)]           column j of `b` has `cols[j]`,
    acc += dot(a, b)                     and so has column j of `acc`, and no other,
    C[m :+ 128, n :+ 256] = acc          which goes to `C[.., n + j]`.

Where all those stores are masked, it does not matter what the element was.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.ir.editing import Loop, closure, defined_in, definer_of, flows, is_pure
from phobos.ir.tile import ops
from phobos.ir.types import shape_of
from phobos.ir.walking import enclosing
from phobos.layout.registers import COL, ROW

# A tile with one of its axes, from the last as -1, or a picked memory with one of its own, from the first as 0
_Along = tuple[SSAValue, int]


def stores_reached(tile: SSAValue, axis: int) -> list[tuple[ops.StoreOp, int]] | None:
    """Each with the axis of its memory. None if an element may move along the axis, or have any other effect."""
    found: list[_Along] = [(tile, axis)]
    stores, varying = [], [value for value in closure([tile]) if not is_pure(definer_of(value))]
    own_loops = [op for op in enclosing(definer_of(tile)) if isinstance(op, Loop)]
    own_loops = [loop for loop in own_loops if any(defined_in(loop, value) for value in varying)]
    for value, along in found:
        for use in value.uses:
            op = use.operation
            if isinstance(op, ops.StoreOp) and value is op.value:
                stores.append((op, op.axes[along]))
            elif isinstance(op, scf.YieldOp) and op.parent_op() in own_loops:
                return None  # it would meet the positions of another iteration
            elif (following := _following(op, use.index, along)) is None:
                return None
            else:
                found += [pair for pair in following if pair not in found]
    return stores


def _following(op: Operation, position: int, axis: int) -> list[_Along] | None:
    if isinstance(op, ops.ElementwiseOp):
        return [(op.result, axis)]
    if isinstance(op, ops.TransposeOp):
        return [(op.result, op.order.index(axis) - len(op.order))]
    if isinstance(op, ops.ReduceOp):
        return [(op.result, axis)] if op.axis.value.data != axis else None
    if isinstance(op, ops.DotOp):
        return [(op.result, axis)] if (position, axis) not in ((0, COL), (1, ROW)) else None
    if isinstance(op, ops.PickOp):
        return [(op.result, op.leader.value.data if position else axis)]
    if isinstance(op, ops.LoadOp):  # it is masked, so any id is harmless
        walker = op.walker(axis)
        return [(op.result, walker)] if walker and shape_of(op.result)[walker] > 1 else None
    owner = op.parent_op() if isinstance(op, scf.YieldOp) else op
    if not isinstance(owner, scf.ForOp | scf.IfOp):
        return None
    return [(value, axis) for value, feeds in flows(owner) if (op, position) in feeds]
