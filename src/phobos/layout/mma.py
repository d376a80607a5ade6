"""How a dot's result is shared among warps, for each MMA atom."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from phobos.frozen import frozen
from phobos.intmath import cdiv, divisors, round_up
from phobos.layout.registers import COL, ROW, Layout, Mode

DEPTH_BYTES = 32  # what one tensor-core step takes along k
DEPTH_RUN = 16  # two rows of four such runs fill the banks once, under the widest swizzle
PART = -3  # the axis of partial sums, where threads share out k
FRAGMENT_LANES = (Mode(4, COL, 2), Mode(8, ROW, 1))

DepthModes = tuple[tuple[Mode, ...], tuple[Mode, ...], Mode]  # those along k of registers, lanes and warps


@frozen
class Tiling:
    atom: Literal["fma", "mma", "dmma", "wgmma", "tcgen05"]  # the instruction. `dmma` is `mma.sync` on `f64`.
    layout: Layout  # of the accumulator
    warp_rows: int  # warps down the result
    warp_cols: int  # and across it
    instruction_cols: int = 8
    rows_apart: int = 8  # a lane's two rows of a block of 16: see `with_adjacent_rows`
    depth_run: int = 0  # if both operands are in registers, how many neighbours along k a lane holds
    depth_jump: int = 0  # and how far lanes 2 and 3 of four are from 0 and 1, if that is more than two runs
    depth_pair: int = 1  # and how far apart the two halves of a register of the left operand are

    def __str__(self) -> str:
        along_k = f", and {parts} along k" if (parts := self.layout.extent(PART)) > 1 else ""
        return f"{self.atom} on {self.warp_rows} x {self.warp_cols} warps{along_k}"

    @property
    def lane_strides(self) -> tuple[int, int]:
        """Where lanes hold runs of k: how far along k each of the two low bits of a lane's number moves it."""
        return self.depth_run, self.depth_jump or 2 * self.depth_run

    @property
    def left_home(self) -> str:
        """From where an MMA reads a left operand that was computed in registers."""
        return "tensor memory" if self.atom == "tcgen05" else "registers"

    @property
    def cols_per_warp(self) -> int:
        return self.layout.extent(COL) // self.warp_cols

    @property
    def block_rows(self) -> list[int]:
        """For each block of 16 rows in a warp, the offset of a lane's first row."""
        return sorted({point[ROW] for point in self.layout.offsets(2)})[::2]

    def left_operand(self, depth: int, element_bytes: int = 2) -> Layout:
        """The layout of a left operand in registers.

        For 16 bits it is the accumulator's own, so one dot's result feeds the next without moving. A lane holds a word
        of neighbours along k, so of 8-bit elements it has four where an accumulator has two.
        """
        if self.depth_run:
            (register, lane, parts), rows = self._in_runs(depth, COL), self.layout.without([COL])
            pair = self.depth_pair
            in_run = Mode(2, COL, pair), Mode(pair, COL, 1), Mode(self.depth_run // (2 * pair), COL, 2 * pair)
            warp = tuple(parts if mode.axis == PART else mode for mode in rows.warp)
            return Layout((*in_run, *register[1:], *rows.register), (*lane, *rows.lane[1:]), warp)
        assert self.warp_cols == 1
        per_word, depth = 4 // element_bytes, round_up(depth, DEPTH_BYTES // element_bytes)
        layout = fragments(self.layout.extent(ROW), depth, self.warp_rows, 1, self.rows_apart, per_word)
        if self.atom == "tcgen05":  # its warps take the blocks of rows in an order of their own
            return replace(layout, register=layout.register[:3] + self.layout.register[3:], warp=self.layout.warp)
        return layout

    def right_operand(self, depth: int, cols: int) -> Layout:
        """The layout of a 16-bit right operand in registers. Lanes repeat 1, 2 or 4 columns, in place of padding."""
        register, lane, parts = self._in_runs(depth, ROW)
        held = cols if 8 % cols == 0 else 8
        return Layout(
            (*register, Mode(self.cols_per_warp // 8, COL, 8)),
            (*lane, Mode(held, COL, 1), Mode(8 // held)),
            (Mode(self.warp_rows), parts),
        )

    def _in_runs(self, depth: int, axis: int) -> DepthModes:
        """The order of a sum is open, so the hardware's k may stand for any, as long as both operands agree.

        An MMA gives a lane k = 2t, 2t + 1, 2t + 8 and 2t + 9. Here those stand for the lane's next four, in runs:

            k          0 .. 15   16 .. 31   32 .. 47   48 .. 63   64 .. 79
            lane % 4         0          1          2          3          0

        So a lane needs whole words of packed weights, which no other lane reads.
        """
        assert self.depth_run and self.warp_cols == 1
        return in_runs(depth, axis, self.lane_strides, self.layout.extent(PART))

    def with_adjacent_rows(self) -> Tiling:
        """Rows do not meet in an MMA, so with the left operand in registers the hardware's may stand for any of them.

        Here its rows g and g + 8 stand for 2g and 2g + 1. If memory is contiguous down the rows, a lane then takes both
        in one access. If it has two blocks of rows, it takes four neighbours.
        """
        layout = fragments(self.layout.extent(ROW), self.cols_per_warp, self.warp_rows, self.warp_cols, rows_apart=1)
        parts = Mode(self.layout.extent(PART), PART, 1)
        return replace(self, layout=replace(layout, warp=(*layout.warp, parts)), rows_apart=1)


def fragments(
    rows: int, cols_per_warp: int, warp_rows: int, warp_cols: int, rows_apart: int = 8, run: int = 2
) -> Layout:
    """Tensor-core accumulators, in blocks of 16x8. Each cell is lane:registers.

             cols 0-1  2-3     4-5     6-7
    row  0    0:0,1    1:0,1   2:0,1   3:0,1
    row  1    4:0,1    5:0,1   6:0,1   7:0,1
      ...
    row  8    0:2,3    1:2,3   2:2,3   3:2,3

    A warp holds neighbouring blocks along a row, and warps alternate down the rows. With a longer `run` of columns in
    each lane, the blocks are as much wider.
    """
    block_rows = 16 * warp_rows
    blocks = cdiv(rows, block_rows)
    together = 2 if rows_apart == 1 and blocks % 2 == 0 else 1  # blocks whose rows alternate in pairs
    return Layout(
        register=(
            Mode(run, COL, 1),
            Mode(2, ROW, rows_apart),
            Mode(cols_per_warp // (4 * run), COL, 4 * run),
            Mode(together, ROW, 2),
            Mode(blocks // together, ROW, block_rows * together),
        ),
        lane=(Mode(4, COL, run), Mode(8, ROW, 1 if rows_apart == 8 else 2 * together)),
        warp=(Mode(warp_rows, ROW, 16 * together), Mode(warp_cols, COL, cols_per_warp)),
    )


def is_fragments(layout: Layout) -> bool:
    """Whether each warp holds whole blocks of 16x16, as tensor cores leave them."""
    warps_apart = all(mode.axis in (ROW, COL) and mode.stride % 16 == 0 for mode in layout.warp)
    return layout.lane == FRAGMENT_LANES and warps_apart and layout.extent(ROW) % 16 == layout.extent(COL) % 16 == 0


def mma_tiling(rows: int, cols: int, warps: int, by_rows: bool) -> Tiling:
    """The tiling for `mma.sync` that pads least.

    Among equals it gives each warp whole rows if `by_rows`, and otherwise takes the one with the fewest operand loads.
    """

    def cost(warp_rows: int) -> tuple[int, int]:
        down, across = cdiv(rows, 16 * warp_rows), cdiv(cols, 16 * (warps // warp_rows))
        return down * across, -warp_rows if by_rows else down + across

    warp_rows = min(reversed(divisors(warps)), key=cost)
    warp_cols = warps // warp_rows
    return Tiling(
        "mma", fragments(rows, round_up(cdiv(cols, warp_cols), 16), warp_rows, warp_cols), warp_rows, warp_cols
    )


def in_runs(depth: int, axis: int, lane_strides: tuple[int, int], parts: int) -> DepthModes:
    """Shares out an axis among `parts` warps, and in each among four lanes, whose two bits have these strides."""
    (run, jump), share = lane_strides, depth // parts
    assert depth % (2 * jump * parts) == 0
    register = Mode(run, axis, 1), Mode(jump // (2 * run), axis, 2 * run), Mode(share // (2 * jump), axis, 2 * jump)
    return register, (Mode(2, axis, run), Mode(2, axis, jump)), Mode(parts, axis, share)


def register_tiling(rows: int, cols: int, warp_rows: int, parts: int, lane_strides: tuple[int, int]) -> Tiling:
    """For `mma.sync` with both operands in registers. A warp takes its own rows and part of k, and all columns."""
    layout, (run, jump), rows_apart = fragments(rows, round_up(cols, 8), warp_rows, 1), lane_strides, 8
    if rows == 8 * warp_rows:  # then each lane's second row is padding, past the tile's end
        register = Mode(2, COL, 1), Mode(2, ROW, rows), Mode(cdiv(cols, 8), COL, 8)
        layout, rows_apart = Layout(register, FRAGMENT_LANES, (Mode(warp_rows, ROW, 8),)), rows
    layout = replace(layout, warp=(*layout.warp, Mode(parts, PART, 1)))
    depth_jump = 0 if jump == 2 * run else jump
    return Tiling("mma", layout, warp_rows, 1, rows_apart=rows_apart, depth_run=run, depth_jump=depth_jump)


def wgmma_tiling(rows: int, cols: int, warps: int, widest: int, narrowest: int = 16) -> Tiling:
    """Warpgroups take 64 rows each, and split the columns only when there are too few rows."""
    groups = warps // 4
    down = min(reversed(divisors(groups)), key=lambda down: cdiv(rows, 64 * down) * cdiv(cols, 16 * (groups // down)))
    unit = narrowest if cols <= narrowest else 16
    share = round_up(cdiv(cols, groups // down), unit)
    pieces = cdiv(share, widest)
    width = round_up(cdiv(share, pieces), unit)
    return Tiling("wgmma", fragments(rows, width * pieces, 4 * down, groups // down), 4 * down, groups // down, width)


def fma_tiling(rows: int, cols: int, warps: int, row_run: int, col_run: int, by_rows: bool) -> Tiling:
    """Each thread holds a block as near to square as can be, in runs that one shared load supplies.

    In every four lanes, each shares its rows with one neighbour and its columns with the other,
    which lets a 16-byte load finish in two passes over the banks.
    """

    def candidate(lane_rows: int, warp_rows: int) -> tuple[tuple[int, ...], Tiling]:
        lane_cols, warp_cols = 32 // lane_rows, warps // warp_rows
        down, across = cdiv(rows, lane_rows * warp_rows), cdiv(cols, lane_cols * warp_cols)
        # A thread's runs down and across. `n & -n` is the largest power of two that divides `n`.
        r, c = min(row_run, down & -down), min(col_run, across & -across)
        first = min(2, lane_rows)
        layout = Layout(
            register=(
                Mode(c, COL, 1),
                Mode(across // c, COL, c * lane_cols * warp_cols),
                Mode(r, ROW, 1),
                Mode(down // r, ROW, r * lane_rows * warp_rows),
            ),
            lane=(Mode(first, ROW, r), Mode(lane_cols, COL, c), Mode(lane_rows // first, ROW, r * first)),
            warp=(Mode(warp_cols, COL, c * lane_cols), Mode(warp_rows, ROW, r * lane_rows)),
        )
        cost = down * across, warp_cols if by_rows else 0, down + across, abs(lane_rows.bit_length() - 3), down
        return cost, Tiling("fma", layout, warp_rows, warp_cols)

    candidates = (candidate(lanes, warp_rows) for lanes in (1, 2, 4, 8, 16, 32) for warp_rows in divisors(warps))
    return min(candidates, key=lambda pair: pair[0])[1]
