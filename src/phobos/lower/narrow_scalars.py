"""Computes in 32 bits the 64-bit scalars whose ranges fit them.

A file with one dot for tensor cores has a 64-bit index in all its kernels. A GPU takes two or three instructions to
compare or step such a number, and many more to divide it. Sizes are mostly known to be below 2^31, and so are the
counters that run up to them. A kernel with dots does little of this for each MMA, and is left as it is.

Needs: no later pass asks `Bounds` about these values.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder
from phobos.ir.editing import find, replace
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import MmaOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.functions import FARTHEST
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, value_type

NARROW = Interval.of(I32)
_DEAR = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "min", "max", "div", "rem", "distance", "convert"})


def narrow_scalars(job: Job) -> None:
    func = job.kernel.func
    if job.kernel.index_bits == 32 or any(isinstance(op, ops.DotOp | MmaOp) for op in func.walk()):
        return
    bounds = Bounds(job.kernel, job.options)
    steps = [op for op in find(func, ops.ElementwiseOp) if _is_narrow(bounds, op)]
    loops = {loop: _cannot_overstep(bounds, loop) for loop in find(func, scf.ForOp) if _fit(bounds, loop.operands[:3])}
    for op in steps:
        replace(op, _narrowed(op))
    for loop, cannot_overstep in loops.items():
        has_tiles = any(is_tile(result) for op in loop.walk() for result in op.results)
        # LLVM unrolls a scalar loop only if it can count it.
        if (cannot_overstep or has_tiles) and not flags.UNROLL.get(loop) and not marks.PEELED.of(loop):
            _narrow_counter(loop)
            marks.NO_WRAP.set(loop, cannot_overstep)


def _fit(bounds: Bounds, values: Sequence[SSAValue]) -> bool:
    return all(dtype_of(value) == I64 and not is_tile(value) and bounds.range(value) in NARROW for value in values)


def _is_narrow(bounds: Bounds, op: ops.ElementwiseOp) -> bool:
    fn = op.fn.data
    if fn not in _DEAR or is_tile(op.result) or not _fit(bounds, op.args):
        return False
    if fn == "distance":
        return bounds.range(op.args[0]) - bounds.range(op.args[1]) in NARROW
    if fn in ("div", "rem"):  # the least number over -1 does not fit
        return bounds.range(op.args[0]).low > NARROW.low
    return fn != "convert" or dtype_of(op.result).is_float


def _narrowed(op: ops.ElementwiseOp) -> SSAValue:
    builder, fn = Builder.before(op), op.fn.data
    args = [builder.convert(arg, I32) for arg in op.args]
    if fn == "distance":
        least, most = builder.constant(-FARTHEST, I32), builder.constant(FARTHEST, I32)
        return builder.elementwise("min", builder.elementwise("max", builder.elementwise("sub", *args), least), most)
    return builder.convert(args[0] if fn == "convert" else builder.elementwise(fn, *args), dtype_of(op.result))


def _cannot_overstep(bounds: Bounds, loop: scf.ForOp) -> bool:
    last, step = max(bounds.range(loop.lb).high, bounds.range(loop.ub).high - 1), bounds.range(loop.step)
    return step.low >= 0 and last + step.high <= NARROW.high


def _narrow_counter(loop: scf.ForOp) -> None:
    before, body = Builder.before(loop), loop.body.block
    for position in range(3):
        loop.operands[position] = before.convert(loop.operands[position], I32)
    counter = Rewriter.replace_value_with_new_type(body.args[0], value_type(I32))
    wide = Builder(body, body.first_op).convert(counter, I64)
    counter.replace_uses_with_if(wide, lambda use: use.operation is not wide.owner)
