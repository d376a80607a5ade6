"""Finds the picked slices whose rows come in *pages*: runs of neighbouring positions, which TMA can copy as boxes.

    K[pick(pages), :, g, :], joined         row        0  1  2 .. 15 16 17 .. 31
                                            axis 0     7  7  7 ..  7  2  2 ..  2      the same within a page
                                            axis 1     0  1  2 .. 15  0  1 .. 15      one more in each row

So does `K[pick(Table[pick((col + iota(1)) / 16)] * 16 + iota(1) % 16), :]`, where one axis has both parts. The ids must
prove it by how they are computed. TMA masks a box as `pick` masks its ids, on both sides of every axis.
"""

from __future__ import annotations

from enum import Enum
from functools import cache

from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.ir.editing import splat_of
from phobos.ir.gpu.attributes import Pages
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, elements_of, shape_of
from phobos.layout.registers import COL, ROW

PAGE_ROWS = (128, 64, 32, 16, 8)  # a swizzle repeats after eight lines


class _Ids(Enum):
    """What integers do within each page."""

    SAME = "stay the same"
    ALIGNED = "count up from a multiple of the page's rows, and so do not wrap"
    RISING = "count up from anywhere"
    UNKNOWN = "anything"


def pages_of(bounds: Bounds, load: ops.LoadOp, contiguous_axis: int) -> Pages | None:
    """The longest pages, if the slice's lines are picked from a whole tensor."""
    lines_axis, picks = ROW + COL - contiguous_axis, _picks(load.memory)
    is_of_tensor = picks and isinstance(picks[-1].memory, BlockArgument)
    if not is_of_tensor or any(pick.leader.value.data != load.axes[lines_axis] for pick in picks):
        return None
    for rows in [rows for rows in PAGE_ROWS if shape_of(load.result)[lines_axis] % rows == 0]:
        kinds = {pick.axis.value.data: _kind_of(bounds, pick.ids, rows) for pick in picks}
        moving = [axis for axis, kind in kinds.items() if kind is not _Ids.SAME]
        if len(kinds) == len(picks) and len(moving) == 1 and kinds[moving[0]] is not _Ids.UNKNOWN:
            return Pages(rows, moving[0])
    return None


def _picks(memory: SSAValue) -> list[ops.PickOp]:
    return [pick, *_picks(pick.memory)] if isinstance(pick := memory.owner, ops.PickOp) else []


def _kind_of(bounds: Bounds, ids: SSAValue, rows: int) -> _Ids:
    @cache
    def kind_of(value: SSAValue) -> _Ids:
        op = value.owner
        if elements_of(value) == 1:
            return _Ids.SAME
        if isinstance(op, ops.IotaOp):
            return _Ids.ALIGNED
        if isinstance(op, ops.TransposeOp):
            return kind_of(op.source)
        if isinstance(op, ops.ElementwiseOp):
            return _after(bounds, op, [kind_of(arg) for arg in op.args], rows)
        if isinstance(op, ops.LoadOp):  # a table that is read at the same place
            picks, walked = _picks(op.memory), op.lengths.index(max(op.lengths))
            is_picked = any(pick.axis.value.data == walked for pick in picks)
            return _Ids.SAME if is_picked and all(kind_of(pick.ids) is _Ids.SAME for pick in picks) else _Ids.UNKNOWN
        return _Ids.UNKNOWN

    return kind_of(ids)


def _after(bounds: Bounds, op: ops.ElementwiseOp, kinds: list[_Ids], rows: int) -> _Ids:
    fn, args, dtype = op.fn.data, list(op.args), dtype_of(op.result)
    if all(kind is _Ids.SAME for kind in kinds):
        return _Ids.SAME
    if fn in ("add", "and") and kinds[0] is _Ids.SAME:
        args, kinds = args[::-1], kinds[::-1]
    if dtype.kind != "int" or dtype.bits < 32 or any(kind is not _Ids.SAME for kind in kinds[1:]):
        return _Ids.UNKNOWN
    if fn in ("add", "sub"):
        return _Ids.RISING if kinds[0] is _Ids.ALIGNED and bounds.divisor(args[1]) % rows else kinds[0]
    if kinds[0] is not _Ids.ALIGNED:
        return _Ids.UNKNOWN
    if fn in ("convert", "copy"):
        return _Ids.ALIGNED
    number = int(splat_of(args[-1]) or 0)
    if fn in ("div", "rem") and number > 0 and number % rows == 0 and bounds.never_negative(args[0]):
        return _Ids.SAME if fn == "div" else _Ids.ALIGNED
    if fn == "shr" and rows.bit_length() - 1 <= number < dtype.bits:
        return _Ids.SAME
    return _Ids.ALIGNED if fn == "and" and number % rows == rows - 1 else _Ids.UNKNOWN
