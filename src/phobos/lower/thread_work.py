"""Estimates the instructions that a thread runs under a choice of layouts, so that layout inference can compare two.

Take `rowsum(W * x)` on four warps, where W is [4, 1024] and `x` is one row. W costs the same however it is dealt out:

    a warp for each row                      each warp a quarter of every row
    W   0 0 0 0   x  all four warps          W   0 1 2 3   x  0 1 2 3
        1 1 1 1      load and compute            0 1 2 3
        2 2 2 2      all of it                   0 1 2 3
        3 3 3 3                                  0 1 2 3

On the left the sums stay within a warp. On the right they cross warps, but no work on `x` is repeated, which wins if
there is much of it, as when `x` is normed first.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from xdsl.ir import Operation, SSAValue

from phobos.ir.editing import Loop
from phobos.ir.gpu.ops import LocalLoadOp
from phobos.ir.gpu.pipelines import StreamedLoadOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of
from phobos.ir.walking import enclosing
from phobos.layout.registers import Layout

WORD_BYTES = 4
WORD = 4  # instructions that an SM can issue while L1, shared memory or a shuffle gives each lane of one warp a word
BARRIER = 16  # instructions that could have run in its time
ACCESS = 2  # instructions of a global access, with its mask
TRIPS = 64  # what any loop counts as


def thread_work(layouts: Mapping[SSAValue, Layout]) -> float:
    """The instructions of the loads, the arithmetic and the reductions that give these tiles."""
    from_shared = LocalLoadOp | StreamedLoadOp
    return sum(_work_for(tile, layouts) for tile in layouts if not isinstance(tile.owner, from_shared))


def work_in_loops(layouts: Mapping[SSAValue, Layout], running_sums: Collection[Operation]) -> float:
    """As `thread_work`, with reads of shared memory, and each op as often as it runs. A running sum joins once."""
    work = 0.0
    for tile in layouts:
        if isinstance(op := tile.owner, Operation):
            work += _work_for(tile, layouts) * repeats(op) / (TRIPS if op in running_sums else 1)
    return work


def repeats(op: Operation) -> int:
    return math.prod(TRIPS for outer in enclosing(op) if isinstance(outer, Loop))


def conversion_work(layout: Layout) -> float:
    """The instructions of a trip through shared memory, at best."""
    return 2 * WORD * layout.registers + BARRIER


def _work_for(tile: SSAValue, layouts: Mapping[SSAValue, Layout]) -> float:
    op = tile.owner
    if isinstance(op, ops.LoadOp | StreamedLoadOp | LocalLoadOp):
        return layouts[tile].registers * dtype_of(tile).bytes / WORD_BYTES * WORD
    if isinstance(op, ops.ElementwiseOp):
        return layouts[tile].registers
    if isinstance(op, ops.ReduceOp) and op.source in layouts:
        return _reduction(layouts[op.source], op.axis.value.data)
    return 0


def _reduction(source: Layout, axis: int) -> float:
    """Each result takes a shuffle and a sum for each bit of the lanes, and then reads and adds each warp's share."""
    warps = math.prod(mode.size for mode in source.warp if mode.axis == axis)
    each = (WORD + 1) * len(source.lane_bits(axis)) + (2 * WORD + warps if warps > 1 else 0)
    return source.registers + source.without([axis]).registers * each + (BARRIER if warps > 1 else 0)
