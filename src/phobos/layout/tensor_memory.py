"""Where a tile lies in tensor memory, and the register layouts in which warps can reach it.

Tensor memory has 128 lanes of 512 columns, and each cell has 32 bits. A tile's rows lie on lanes, and after 128 rows it
goes on in further columns. Warp w reaches only a quarter of the lanes, from 32 (w % 4) on. Which rows it finds there
depends on how many one MMA takes:

    lanes                   0-15    16-31   32-47   48-63   64-79   80-95   96-111  112-127
    warps                   0, 4, ..        1, 5, ..        2, 6, ..        3, 7, ..
    first row, of 128       0       16      32      48      64      80      96      112
    first row, of 64        0       64      16      80      32      96      48      112

A warp moves 16 lanes at a time, in the fragments that `mma.sync` has. So all that follows a dot is as on other chips.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.layout.mma import DEPTH_BYTES, Tiling, wgmma_tiling
from phobos.layout.registers import COL, ROW, Layout, Mode, points

LANES = 128
COLUMNS = 512
LEAST_COLUMNS = 32  # that can be allocated. Each tile starts at a multiple of it.
WIDEST_MMA = 256


@frozen
class TensorMemoryLayout:
    shape: tuple[int, int]  # with padding
    instruction_rows: Literal[64, 128]
    cell_elements: Literal[1, 2, 4] = 1  # an operand's are packed. Each of an accumulator's has a cell to itself.

    @property
    def columns(self) -> int:
        return round_up(cdiv(self.shape[ROW], LANES) * self.shape[COL] // self.cell_elements, LEAST_COLUMNS)

    def lane(self, row: Any) -> Any:
        """The lane on which a row lies. `row` may be a number, an array or a value of generated code."""
        if self.instruction_rows == LANES:
            return row % LANES
        return row // 16 % 4 * 32 + row // 64 % 2 * 16 + row % 16

    def address(self, row: Any, col: Any) -> Any:
        """From the tile's first cell. The lane is in the upper half of the word, and the column in the lower."""
        return (self.lane(row) << 16) + (row // LANES * self.shape[COL] + col) // self.cell_elements

    def suits(self, layout: Layout) -> bool:
        """Whether the layout deals the tile out in fragments, and each warp reaches the lanes of its own."""
        run = max(2, self.cell_elements)
        if layout.lane != (Mode(4, COL, run), Mode(8, ROW, 1)) or layout.replicated:
            return False
        if (layout.extent(ROW), layout.extent(COL)) != self.shape:
            return False
        if any(mode.stride % 16 for mode in layout.warp):
            return False
        rows = points(layout.warp, 2)[:, ROW, None] + points(layout.register, 2)[:, ROW]
        return all((lanes // 32 == warp % 4).all() for warp, lanes in enumerate(self.lane(rows)))


def tcgen05_tiling(rows: int, cols: int, warps: int) -> Tiling:
    """Warpgroups share the rows and the columns as they do under `wgmma`, but an MMA takes the columns of them all."""
    tiling = wgmma_tiling(rows, cols, warps, WIDEST_MMA)
    layout, groups_down = tiling.layout, tiling.warp_rows // 4
    height, width = layout.extent(ROW), layout.extent(COL)
    if height % LANES == 0:
        # The two halves of a quarter go to two warpgroups if there are two, and else to one warp.
        halves, apart = Mode(2, ROW, 16), groups_down // 2 if groups_down % 2 == 0 else groups_down
        in_warps, in_registers = ((halves,), ()) if groups_down % 2 == 0 else ((), (halves,))
        layout = replace(
            layout,
            register=(*layout.register[:3], *in_registers, Mode(height // (LANES * apart), ROW, LANES * apart)),
            warp=(
                Mode(4, ROW, 32),
                *in_warps,
                Mode(apart, ROW, LANES),
                Mode(tiling.warp_cols, COL, tiling.cols_per_warp),
            ),
        )
    widest = max(size for size in range(16, WIDEST_MMA + 1, 16) if width % size == 0)
    return replace(tiling, atom="tcgen05", layout=layout, instruction_cols=widest)


def accumulator_layout(tiling: Tiling) -> TensorMemoryLayout:
    rows, cols = tiling.layout.extent(ROW), tiling.layout.extent(COL)
    return TensorMemoryLayout((rows, cols), 64 if rows % LANES else 128)


def operand_layout(tiling: Tiling, depth: int, element_bytes: int) -> TensorMemoryLayout:
    """The layout of a left operand, whose rows lie on the same lanes as the accumulator's."""
    whole = accumulator_layout(tiling)
    shape = whole.shape[ROW], round_up(depth, DEPTH_BYTES // element_bytes)
    return TensorMemoryLayout(shape, whole.instruction_rows, 2 if element_bytes == 2 else 4)
