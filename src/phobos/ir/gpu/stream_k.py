"""The ops of stream-K, in which one CTA starts a tile's loop and the next finishes it. See `lower.stream_k`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import Pure

from phobos.dtypes import I32
from phobos.intmath import cdiv, round_up
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import require
from phobos.ir.types import MemoryType, TileType, dtype_of, is_future, is_shared, layout_of, memory_of

WHOLE_BITS = 16
WHOLE = 1 << WHOLE_BITS  # all of a tile's loop, in the units of `pgpu.part`


@irdl_op_definition
class PartOp(Op):
    """The part of the tile's loop that falls to this CTA, from `start` to `stop` in 65536ths."""

    name = "pgpu.part"
    start = result_def(i32)
    stop = result_def(i32)
    traits = traits_def(Pure())


class HandingOp(Op):
    """Moves tiles through a workspace, register by register, so both sides must give them the same layouts.

    The workspace has a row for each warp of each CTA. That holds a line for its flag, and then its registers.
    """

    def verify_(self) -> None:
        tiles, room = [*self.operands[1:], *self.results], memory_of(self.operands[0])
        require(not any(is_shared(tile) or is_future(tile) for tile in tiles), "its tiles are finished, in registers")
        require(all(8 <= dtype_of(tile).bits <= 32 for tile in tiles), "its elements have 8 to 32 bits")
        words = row_words(tiles)
        require(room.dtype == I32 and room.shape[2:] == (words,), f"its workspace is i32[CTAs, warps, {words}]")


def row_words(tiles: Sequence[SSAValue]) -> int:
    """A lane's words are filled up to whole vectors."""
    words = sum(cdiv(layout_of(tile).registers * dtype_of(tile).bytes, 4) for tile in tiles)
    return 32 * (1 + round_up(words, 4))


@irdl_op_definition
class HandOverOp(HandingOp):
    """Leaves the tiles for the next CTA, or with clusters for the CTA of the same rank in the next."""

    name = "pgpu.hand_over"
    workspace = operand_def(MemoryType)
    tiles = var_operand_def(TileType)


@irdl_op_definition
class TakeOverOp(HandingOp):
    """Waits for the tiles that a `pgpu.hand_over` leaves for this CTA. Each CTA has at most one of each in a launch."""

    name = "pgpu.take_over"
    workspace = operand_def(MemoryType)
    tiles = var_result_def(TileType)
