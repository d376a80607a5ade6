"""Keeps `let v = f32(X[..])` a value when `X` is `f32` already.

Such a conversion gives the slice back, and a `let` of a slice is a view. That is cheaper than a copy, and it is the
same until the memory is written. So the name stays a view unless a tile is loaded from that memory after a write.
"""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects import scf
from xdsl.ir import Operation

from phobos.check.context import Context, site_of
from phobos.check.methods import CONVERSIONS
from phobos.check.values import Entity, View
from phobos.dtypes import DTYPES
from phobos.ir.tile import ops
from phobos.ir.walking import accesses_in, enclosing, root_of
from phobos.syntax import tree


def must_be_copied(cx: Context, key: Hashable, value: tree.Expr, entity: Entity) -> bool:
    if not (isinstance(value, tree.Call) and isinstance(entity, View)):
        return False
    name = value.callee.name
    converts = name in CONVERSIONS or name in DTYPES or name in cx.header.bound_types
    if converts and all(isinstance(size, int) for size in entity.shape):
        cx.idle_conversions.append((key, root_of(entity.memory), cx.statement))
    return ("is copied", key) in cx.learned


def find_stale_views(cx: Context) -> None:
    """Asks for another attempt, with a copy for each."""
    if not cx.idle_conversions:
        return
    accesses = [access for op in cx.body.ops for access in accesses_in(op)]
    for key, memory, declared in cx.idle_conversions:
        later = [access for access in accesses if access.root is memory and site_of(access.op).statement > declared]
        writes = [_first_statement(access.op, declared) for access in later if access.writes]
        loads = [site_of(access.op).statement for access in later if isinstance(access.op, ops.LoadOp)]
        if writes and loads and min(writes) < max(loads):
            cx.learned.add(("is copied", key))


def _first_statement(write: Operation, declared: int) -> int:
    """In a loop that starts after the declaration, a write comes before all of the next iteration."""
    loops = [op for op in enclosing(write) if not isinstance(op, scf.IfOp)]
    return min(number for op in (write, *loops) if (number := site_of(op).statement) > declared)
