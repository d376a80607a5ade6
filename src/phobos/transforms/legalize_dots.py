"""Gives each dot operands that the chip's tensor cores take, or else leaves it to the FMA units."""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import BF16, F16, F32, I32
from phobos.ir.builder import Builder
from phobos.ir.editing import after_definition, find
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of


def legalize_dots(job: Job) -> None:
    """Rounds `tf32` operands, and widens those that the chip's tensor cores do not take."""
    for dot in find(job.kernel.func, ops.DotOp):
        builder, name = Builder.before(dot), "tf32" if dot.tf32 else dtype_of(dot.a).name
        if dot.tf32:
            dot.operands = [_rounded(dot, dot.a), _rounded(dot, dot.b), dot.acc]
        if dtype_of(dot.a).is_fp8 and not job.target.fp8:
            dot.operands = [builder.convert(dot.a, F16), builder.convert(dot.b, F16), dot.acc]
            job.remark(dot, "dot", f"its operands are widened to f16: {job.target.name} has no fp8 tensor cores")
        if (dot.tf32 and not job.target.tf32) or (dtype_of(dot.a) == BF16 and not job.target.bf16):
            dot.operands = [builder.convert(dot.a, F32), builder.convert(dot.b, F32), dot.acc]
            dot.tf32 = None
            message = f"this dot runs on the FMA units: {job.target.name} has no {name} tensor cores"
            job.remark(dot, "dot", message, "warning", "use f16 operands, or compile for sm_80 or later")


def _rounded(dot: ops.DotOp, value: SSAValue) -> SSAValue:
    if isinstance(value.owner, ops.LoadOp) and flags.ALREADY_TF32.of(value.owner):
        return value
    builder = after_definition(value)
    builder.location = dot.location
    return round_to_tf32(builder, value)


def round_to_tf32(builder: Builder, value: SSAValue) -> SSAValue:
    """To ten bits of fraction, with ties away from zero: adds half of the last bit that stays, and clears the rest."""
    apply = builder.elementwise
    bits = apply("add", apply("bitcast", value, dtype=I32), builder.constant(0x1000, I32))
    rounded = apply("bitcast", apply("and", bits, builder.constant(-0x2000, I32)), dtype=F32)
    is_number = apply("eq", value, value)
    return apply("select", is_number, rounded, builder.constant(float("nan"), F32))
