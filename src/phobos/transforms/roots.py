"""Finds the square roots whose argument cannot be subnormal. Each is then one instruction, and not four or five.

The hardware's `rsqrt` and `sqrt` flush a subnormal argument to zero, so any other code scales it first, and the result
afterwards. That changes nothing for a sum of squares and a normal number, as in `rsqrt(dx * dx + dy * dy + 1e-6)`.

Where that number is a scalar argument, the loop is compiled in both forms, and a test before it picks one.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.analysis.magnitudes import is_never_negative
from phobos.dtypes import F32
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, find, in_loop, operands_if, replace, splat_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile
from phobos.transforms.loops import hoist

LEAST_NORMAL = 2.0**-126


def shorten_roots(job: Job) -> None:
    func, tested = job.kernel.func, defaultdict[scf.ForOp, dict[ops.ElementwiseOp, SSAValue]](dict)
    for op in find(func, ops.ElementwiseOp):
        loop = op.parent_op()
        if op.fn.data not in ("sqrt", "rsqrt") or dtype_of(op.result) != F32 or not in_loop(op) or job.kernel.precise:
            continue
        terms = [term for term in closure(op.args, _terms_of) if not _terms_of(term)]
        signed = [term for term in terms if not is_never_negative(term)]
        if not signed and any((splat_of(term) or 0) >= LEAST_NORMAL for term in terms):
            flags.NEVER_SUBNORMAL.set(op)
        elif len(signed) <= 1 and isinstance(loop, scf.ForOp) and is_tile(op.result) and not find(func, ops.DotOp):
            # One that is known not to be negative, as `eps * eps` is, may still be too small.
            scalars = [term for term in signed or terms if not is_tile(term) and splat_of(term) is None]
            if least := next((scalar for scalar in scalars if hoist(job, loop, scalar)), None):
                tested[loop][op] = least
    for loop, roots in tested.items():
        if len(find(loop, scf.ForOp)) == 1:
            _in_both_forms(loop, roots)


def _terms_of(value: SSAValue) -> list[SSAValue]:
    return list(operands_if(value, "add", "copy"))


def _in_both_forms(loop: scf.ForOp, roots: dict[ops.ElementwiseOp, SSAValue]) -> None:
    builder = Builder.before(loop)
    tests = [builder.elementwise("ge", least, builder.constant(LEAST_NORMAL, F32)) for least in roots.values()]
    branch = builder.branch(reduce(partial(builder.elementwise, "and"), tests), loop.result_types)
    for region in branch.regions:
        for op in roots:
            flags.NEVER_SUBNORMAL.set(op, region is branch.true_region)
        with builder.inside(region.block):
            builder.finish(*builder.insert(loop.clone()).results)
    replace(loop, *branch.results)
