"""What the transforms record on ops of the tile IR. None changes what an op computes, beyond its rounding."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from phobos.ir.marks import Flag, Mark
from phobos.ir.syntax import Op
from phobos.ir.tile import ops

# Fast math. A multiplication or a division that has been looked at has one of the first three.
CONTRACT = Flag("tile.contract", on=ops.ElementwiseOp)  # this `mul` and its `add` round once, as an `fma`
APPROXIMATE = Flag("tile.approximate", on=ops.ElementwiseOp)  # this `div` may be two ulps off
EXACT = Flag("tile.exact", on=ops.ElementwiseOp)  # it is correctly rounded, and so is every copy of it

# Facts that let the op be computed more cheaply.
DIVISOR_AT_LEAST_ONE = Flag("tile.divisor_at_least_one", on=ops.ElementwiseOp)
ON_POSITIONS = Flag("tile.on_positions", on=ops.ElementwiseOp)  # it compares `iota`s plus scalars, which do not wrap
NEVER_SUBNORMAL = Flag("tile.never_subnormal", on=ops.ElementwiseOp)  # of the argument of a `sqrt` or an `rsqrt`
ALREADY_TF32 = Flag("tile.already_tf32", on=ops.LoadOp)  # a prepass has rounded what it loads
SAME_IN_ALL_CTAS = Flag("tile.same_in_all_ctas", on=scf.IfOp)  # a launch takes one side in every CTA

# The optional rewrites that made an op.
SWAPPED = Flag("tile.swapped", on=ops.DotOp)  # it computes the transpose of the author's dot
JOINS_ROWS = Flag("tile.joins_rows", on=ops.PickOp)  # it stands for a reshape, on an axis that the author did not pick
WITH_HALO = Flag("tile.with_halo", on=ops.LoadOp)  # it stands for several of the author's, which overlap
SHARED_HALO = Flag("tile.shared_halo", on=ops.AllocOp)  # it holds a box, for slices of a tensor that overlap
UNROLLED_FOR_LOADS = Flag("tile.unrolled_for_loads", on=scf.ForOp)  # its `unroll` is not the author's
PAIRED = Flag("tile.paired", on=scf.ForOp)  # each of its iterations is two of the author's
FLATTENED = Flag("tile.flattened", on=scf.ForOp)  # it stands for a nest of the author's loops
VERSIONED = Flag("tile.versioned", on=scf.IfOp)  # its sides are one code, for aligned slices and for any

# What is usually so. Each makes a branch on a warp's vote worth its cost.
USUALLY_BY_ONE = Flag("tile.usually_by_one", on=ops.ElementwiseOp)  # this `mul` is a conditional rescale
USUALLY_TRUE = Flag("tile.usually_true", on=ops.ElementwiseOp)  # of a comparison `sizes <= scalar`
SHORTCUT = Flag("tile.shortcut", on=ops.ElementwiseOp)  # this `select`'s last operand is right everywhere, but slower

# What the checker has found out about per-thread code and about synchronization.
VARYING = Flag("varying", on=scf.IfOp | scf.ForOp | scf.WhileOp)  # threads may take different ways through it
PER_THREAD = Flag("per_thread", on=Op)  # each thread does it, and not one for the CTA
ATOMIC = Flag("atomic", on=Op)  # it both reads and writes its memory
GPU_SCOPE = Flag("gpu_scope", on=Op)  # it orders only within this GPU
BARRIER = Flag("barrier", on=Op)  # the CTA's threads meet in it
SYNCHRONIZES = Flag("synchronizes", on=Op)  # it makes the writes of other CTAs visible, or this one's to them

KEEP_BRANCH = Flag("tile.keep_branch", on=scf.IfOp)  # LLVM must not turn it into selects
UNROLL = Mark("unroll", int, on=scf.ForOp)  # the author's count of copies


def is_settled(op: Operation) -> bool:
    """Whether it has been decided how this multiplication or division rounds."""
    return CONTRACT.of(op) or APPROXIMATE.of(op) or EXACT.of(op)
