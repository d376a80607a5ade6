"""Writes what the analyses have proved onto the ops, so that code generation asks no analysis.

Ensures: a slice has its `pgpu.access`, a read of memory that nothing writes is `pgpu.read_only`, and arithmetic that
code generation does by itself is `pgpu.no_wrap` where it cannot wrap.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.access import access_to, distances_fit
from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.dtypes import F32, I32, I64
from phobos.ir.editing import find, in_loop, operands_if, splat_of
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import SliceAccess
from phobos.ir.tile import flags, ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, layout_of
from phobos.ir.walking import enclosing, root_of
from phobos.layout.registers import COL

MANY_MASKS = 8  # in a thread, which cost more than one test for the whole slice
LEAST_SHARERS = 4  # of one divisor, for its reciprocal to pay


def record_proofs(job: Job) -> None:
    bounds, read_only = Bounds(job.kernel, job.options), job.effects.read_only_tensors()
    has_dots = bool(find(job.kernel.func, ops.DotOp))
    for op in job.kernel.func.walk():
        if isinstance(op, ops.SliceOp):
            access = access_to(job, bounds, op)
            marks.ACCESS.set(op, access if has_dots else replace(access, near_axes=_near_axes(bounds, op, access)))
            if isinstance(op, ops.LoadOp) and not has_dots:  # among MMAs, a branch might serialize them
                marks.ONE_BY_ONE.set(op, _loads_one_by_one(op, access))
        if isinstance(op, marks.READ_ONLY.on):
            # ptxas 13.0 moves an `ld.nc` down to its first use, which would undo the head start of a pair's scalars.
            is_early = isinstance(op, ops.GetOp) and any(map(flags.PAIRED.of, enclosing(op)))
            marks.READ_ONLY.set(op, root_of(op.operands[0]) in read_only and not is_early)
        if isinstance(op, scf.ForOp):
            marks.NO_WRAP.set(op, bounds.cannot_overstep(op))
            copies = flags.UNROLL.get(op) or 1
            marks.UNROLLED_NO_WRAP.set(op, copies > 1 and bounds.cannot_overstep(op, copies))
        if isinstance(op, ops.ElementwiseOp) and op.fn.data == "distance":
            marks.NO_WRAP.set(op, bounds.range(op.args[0]) - bounds.range(op.args[1]) in Interval.of(I64))
        # Else each element's position keeps a register. Beside a dot's accumulators, ptxas 13 spills with this form.
        if not has_dots and _compares_iota_with_scalar(op) and in_loop(op):
            flags.ON_POSITIONS.set(op)
        if not (has_dots and in_loop(op)) and _shares_divisor(op):  # a loop of dots has no room for a batch
            marks.SHARED_DIVISOR.set(op)
            marks.WHOLE_DIVIDEND.set(op, any(not dtype_of(x).is_float for x in operands_if(op.operands[0], "convert")))
        if not has_dots and isinstance(op, ops.ElementwiseOp):
            marks.ALIKE_RUN.set(op, _alike_run(bounds, op))
        if flags.ON_POSITIONS.of(op):
            marks.NO_WRAP.set(op, bounds.range(op.operands[1]) - bounds.range(op.operands[0]) in Interval.of(I32))


def _near_axes(bounds: Bounds, op: ops.SliceOp, access: SliceAccess) -> tuple[int, ...]:
    """Those that may be clipped in 32 bits."""
    is_window = isinstance(op.memory.owner, ops.ViewOp)
    clipped = [axis for axis, mask in enumerate(access.masks) if is_window or mask in ("start", "end", "both")]
    return tuple(axis for axis in clipped if distances_fit(bounds, op, axis, I32))


def _loads_one_by_one(op: ops.LoadOp, access: SliceAccess) -> bool:
    """Whether a thread takes many single elements along lines of memory, as it must from rows of an odd length."""
    width = access.width
    return width.axis is not None and width.lines == width.rows == 1 and layout_of(op.result).registers >= MANY_MASKS


def _alike_run(bounds: Bounds, op: ops.ElementwiseOp) -> int | None:
    """How many neighbours along a row this comparison treats alike.

    In `start + iota < size`, where 8 divides both scalars, it changes only at multiples of 8, even if the sum wraps.
    """
    if op.fn.data not in ("lt", "le", "gt", "ge") or not is_tile(op.result) or dtype_of(op.args[0]) not in (I32, I64):
        return None
    position, limit = op.args if op.fn.data in ("lt", "ge") else op.args[::-1]
    form = bounds.modular(position)
    tiles = [atom for atom in form.terms if isinstance(atom, SSAValue) and is_tile(atom)]
    if is_tile(limit) or len(tiles) != 1 or form.terms[tiles[0]] != 1:
        return None
    if not isinstance(iota := tiles[0].owner, ops.IotaOp) or iota.axis.value.data != COL:
        return None
    ends = operands_if(limit, "distance") or [limit]
    multiples = [*map(bounds.divisor, ends), bounds.divisor(form - Affine.of(tiles[0]))]
    run = math.gcd(layout_of(op.result).run(COL), *multiples)
    return run if run > 1 else None


def _shares_divisor(op: Operation) -> bool:
    """Whether it is an exact division, of which each thread does several by one number."""
    if not isinstance(op, ops.ElementwiseOp) or not is_tile(op.result) or flags.APPROXIMATE.of(op):
        return False
    if (op.fn.data, dtype_of(op.result)) not in (("div", F32), ("div", I32), ("rem", I32)):
        return False
    if dtype_of(op.result) == I32 and splat_of(op.args[1]) is not None:  # LLVM knows the reciprocal
        return False
    divisors = layout_of(op.args[1]).registers if is_tile(op.args[1]) else 1
    is_power_of_two = math.frexp(splat_of(op.args[1]) or 0)[0] in (0.5, -0.5)  # by which LLVM multiplies
    return layout_of(op.result).registers >= LEAST_SHARERS * divisors and not is_power_of_two


def _compares_iota_with_scalar(op: Operation) -> bool:
    if not isinstance(op, ops.ElementwiseOp) or op.fn.data not in ("lt", "le", "gt", "ge"):
        return False
    tiles = [arg for arg in op.args if is_tile(arg)]
    return len(tiles) == 1 and isinstance(tiles[0].owner, ops.IotaOp)
