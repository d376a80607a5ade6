"""Takes the widening off a dot's operands, where tensor cores give the same products without it."""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import BF16, DType
from phobos.ir.editing import after_definition, find
from phobos.ir.narrowing import exact_operand_type, widening_steps
from phobos.ir.tile import ops
from phobos.ir.types import shape_of
from phobos.transforms.canonicalize import canonicalize


def narrow_operands(job: Job) -> None:
    changed = False
    for dot in find(job.kernel.func, ops.DotOp):
        dtype = exact_operand_type(dot.a, dot.b)
        if dtype is None:
            continue
        if dtype == BF16 and not job.target.bf16:
            job.remark(dot, "dot", f"its operands stay f32: {job.target.name} has no bf16 tensor cores", "declined")
            continue
        dot.operands = [_narrowed(dot, dot.a, dtype), _narrowed(dot, dot.b, dtype), dot.acc]
        dot.tf32 = None
        job.remark(dot, "dot", f"its operands are multiplied as {dtype}, which holds all their values")
        changed = True
    if changed:
        canonicalize(job)


def _narrowed(dot: ops.DotOp, operand: SSAValue, dtype: DType) -> SSAValue:
    source, moves = widening_steps(operand)
    builder = after_definition(operand)
    builder.location = dot.location
    value = builder.convert(source, dtype)
    for move in moves:
        if isinstance(move, ops.TransposeOp):
            value = builder.permute(value, move.order)
        else:
            value = builder.reshape(value, shape_of(move.result))
    return builder.broadcast(value, shape_of(operand))
