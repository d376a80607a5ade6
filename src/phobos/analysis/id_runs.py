"""What the ids of a `pick` do within each run of neighbours, by how they are computed.

ids                       in each run of 8
16 * page + iota % 16     count up from a multiple of 8: one vector, or one box of TMA
start + 2 * iota          count up from anywhere
iota / 16                 stay the same
"""

from __future__ import annotations

import math
from enum import Enum

from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds
from phobos.ir.editing import operands_if, splat_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, elements_of
from phobos.ir.walking import post_order


class Ids(Enum):
    """What integers do within each run."""

    SAME = "stay the same"
    ALIGNED = "count up from a multiple of the run's length, and so do not wrap"
    RISING = "count up from anywhere, by any fixed step"
    UNKNOWN = "anything"


def step_of_ids(ids: SSAValue, bounds: Bounds, length: int) -> int:
    """By how much ids that count up within a run do so."""
    op = ids.owner
    if not isinstance(op, ops.ElementwiseOp | ops.TransposeOp) or kind_of_ids(bounds, ids, length) is not Ids.RISING:
        return 1
    moving = next(arg for arg in op.operands if kind_of_ids(bounds, arg, length) is not Ids.SAME)
    factors = [int(splat_of(arg) or 0) for arg in operands_if(ids, "mul") if arg is not moving]
    return math.prod(factors) * step_of_ids(moving, bounds, length)


def picks_behind(memory: SSAValue) -> list[ops.PickOp]:
    return [pick, *picks_behind(pick.memory)] if isinstance(pick := memory.owner, ops.PickOp) else []


def kind_of_ids(bounds: Bounds, ids: SSAValue, length: int) -> Ids:
    kinds: dict[SSAValue, Ids] = {}
    for value in post_order([ids], _sources):
        kinds[value] = _kind(bounds, value, [kinds[source] for source in _sources(value)], length)
    return kinds[ids]


def _sources(value: SSAValue) -> list[SSAValue]:
    op = value.owner
    if elements_of(value) == 1:
        return []
    if isinstance(op, ops.LoadOp):
        return [pick.ids for pick in picks_behind(op.memory)]
    return list(op.operands) if isinstance(op, ops.ElementwiseOp | ops.TransposeOp) else []


def _kind(bounds: Bounds, value: SSAValue, of_sources: list[Ids], length: int) -> Ids:
    op = value.owner
    if elements_of(value) == 1:
        return Ids.SAME
    if isinstance(op, ops.IotaOp):
        return Ids.ALIGNED
    if isinstance(op, ops.TransposeOp):
        return of_sources[0]
    if isinstance(op, ops.ElementwiseOp):
        return _after(bounds, op, of_sources, length)
    if isinstance(op, ops.LoadOp):  # a table that is read at the same place
        walked = op.lengths.index(max(op.lengths))
        is_picked = any(pick.axis.value.data == walked for pick in picks_behind(op.memory))
        return Ids.SAME if is_picked and all(kind is Ids.SAME for kind in of_sources) else Ids.UNKNOWN
    return Ids.UNKNOWN


def _after(bounds: Bounds, op: ops.ElementwiseOp, kinds: list[Ids], length: int) -> Ids:
    fn, args, dtype = op.fn.data, list(op.args), dtype_of(op.result)
    if all(kind is Ids.SAME for kind in kinds):
        return Ids.SAME
    if fn == "select":
        return kinds[1] if kinds[0] is Ids.SAME and kinds[1] is kinds[2] is Ids.ALIGNED else Ids.UNKNOWN
    if fn in ("lt", "ge") and kinds == [Ids.ALIGNED, Ids.SAME] and bounds.divisor(args[1]) % length == 0:
        return Ids.SAME
    if fn in ("add", "and", "mul") and kinds[0] is Ids.SAME:
        args, kinds = args[::-1], kinds[::-1]
    if dtype.kind != "int" or dtype.bits < 32 or any(kind is not Ids.SAME for kind in kinds[1:]):
        return Ids.UNKNOWN
    if fn in ("add", "sub"):
        return Ids.RISING if kinds[0] is Ids.ALIGNED and bounds.divisor(args[1]) % length else kinds[0]
    if fn == "mul" and (splat_of(args[1]) or 0) > 0:
        return Ids.UNKNOWN if kinds[0] is Ids.UNKNOWN else Ids.RISING
    if kinds[0] is not Ids.ALIGNED:
        return Ids.UNKNOWN
    if fn in ("convert", "copy"):
        return Ids.ALIGNED
    number = int(splat_of(args[-1]) or 0)
    if fn in ("div", "rem") and number > 0 and number % length == 0 and bounds.never_negative(args[0]):
        return Ids.SAME if fn == "div" else Ids.ALIGNED
    if fn == "shr" and length.bit_length() - 1 <= number < dtype.bits:
        return Ids.SAME
    return Ids.ALIGNED if fn == "and" and number % length == length - 1 else Ids.UNKNOWN
