"""Finds the picked slices whose rows come in *pages*: runs of neighbouring positions, which TMA can copy as boxes.

    K[pick(pages), :, g, :], joined         row        0  1  2 .. 15 16 17 .. 31
                                            axis 0     7  7  7 ..  7  2  2 ..  2      the same within a page
                                            axis 1     0  1  2 .. 15  0  1 .. 15      one more in each row

So does `K[pick(Table[pick((col + iota(1)) / 16)] * 16 + iota(1) % 16), :]`, where one axis has both parts. The ids must
prove it by how they are computed. TMA masks a box as `pick` masks its ids, on both sides of every axis.

A box can also skip rows evenly, so a slice with a step is one page, as in a strided convolution.
"""

from __future__ import annotations

from xdsl.ir import BlockArgument

from phobos.analysis.bounds import Bounds
from phobos.analysis.id_runs import Ids, kind_of_ids, picks_behind, step_of_ids
from phobos.ir.gpu.attributes import Pages
from phobos.ir.tile import ops
from phobos.ir.types import shape_of
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.registers import COL, ROW

PAGE_ROWS = (128, 64, 32, 16, 8)  # a swizzle repeats after eight lines
MOST_STEP = 8  # that a tensor map can take


def pages_of(bounds: Bounds, load: ops.LoadOp, contiguous_axis: int, most_step: int) -> Pages | None:
    """The longest pages, if the slice's lines are picked from a whole tensor."""
    lines_axis, picks = ROW + COL - contiguous_axis, picks_behind(load.memory)
    is_of_tensor = picks and isinstance(picks[-1].memory, BlockArgument)
    if not is_of_tensor or any(pick.leader.value.data != load.axes[lines_axis] for pick in picks):
        return None
    for rows in [rows for rows in PAGE_ROWS if shape_of(load.result)[lines_axis] % rows == 0]:
        kinds = {pick.axis.value.data: kind_of_ids(bounds, pick.ids, rows) for pick in picks}
        moving = [axis for axis, kind in kinds.items() if kind is not Ids.SAME]
        if len(kinds) == len(picks) and len(moving) == 1 and kinds[moving[0]] is not Ids.UNKNOWN:
            step = step_of_ids(next(pick.ids for pick in picks if pick.axis.value.data == moving[0]), bounds, rows)
            if step <= most_step and rows * step <= MOST_ELEMENTS:
                return Pages(rows, moving[0], step)
    return None
