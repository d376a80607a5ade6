"""Has a launch before the kernel compute a product's right operand once, into scratch.

An operand such as `f16(W[n, k]) * S[n, k / 128]` is the same in all CTAs with one `n`. The first launch has a CTA for
each such tile, and lays the tiles side by side. The kernel then multiplies a plain slice.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.access import contiguous_axis
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.contract import Formula
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops, closure, find, is_pure, is_repeatable, operands_if
from phobos.ir.formulas import to_formula
from phobos.ir.kernel import Parameter
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, shape_of
from phobos.layout.registers import COL
from phobos.options import TensorClass
from phobos.transforms.cleanup import clean_up
from phobos.transforms.prepasses import prepass, serves_many_rows


def compute_in_prepass(job: Job) -> None:
    if not job.target.prepasses or not job.schedule.precompute_operands or job.options.ahead_of_time:
        return
    for number, dot in enumerate(find(job.kernel.func, ops.DotOp)):
        loop = dot.parent_op()
        if not isinstance(loop, scf.ForOp) or loop.parent is not job.kernel.body or not dtype_of(dot.b).is_half:
            continue
        field, turns = _only_block_field(job, loop, dot.b), _turns(job, loop)
        is_whole_lines = all(size % 8 == 0 for size in shape_of(dot.b))
        if field and turns and is_whole_lines and serves_many_rows(dot, 1):
            job.remark(dot, "restage", "a launch before the kernel computes the right operand once")
            _redirect(job, f"operand.{number}", loop, dot, field, turns)
            clean_up(job)


def _only_block_field(job: Job, loop: scf.ForOp, operand: SSAValue) -> str | None:
    """If the loop computes the operand from tensors that nothing writes, and some CTAs compute the same."""
    kernel, steps = job.kernel, backward_slice(job.kernel.func, [operand])
    if not any(isinstance(op, ops.ElementwiseOp) and is_tile(op.result) for op in backward_slice(loop, [operand])):
        return None
    known = {*kernel.body.args, loop.body.block.args[0], *(result for op in steps for result in op.results)}
    for op in steps:
        is_read = isinstance(op, ops.LoadOp) and job.effects.read_only(op.memory)
        is_computed = is_pure(op) and (is_repeatable(op) or not is_tile(op.results[0]))
        if not (is_read or is_computed) or not known.issuperset(op.operands):
            return None
    own = {op.field.data for op in steps if isinstance(op, ops.ContextOp)}
    used = {op.field.data for op in find(kernel.func, ops.ContextOp) if op.field.data.startswith("block.")}
    return min(own) if len(own) == 1 and own < used else None


def _turns(job: Job, loop: scf.ForOp) -> Formula | None:
    """At least 1, so that a tensor map can describe the scratch."""
    bounds = Bounds(job.kernel, job.options)
    sizes = {size: ["size", p.name, axis] for p in job.kernel.parameters for axis, size in enumerate(p.shape or ())}

    def extent(value: SSAValue) -> Formula | None:
        return sizes[value.owner.extent.data] if isinstance(value.owner, ops.ExtentOp) else None

    def quotient(dividend: SSAValue, left: Formula, right: Formula) -> Formula | None:
        is_alike = isinstance(right, int) and right > 0 and bounds.never_negative(dividend)  # a formula rounds down
        return ["div", left, right] if is_alike else None

    steps = closure([loop.ub], lambda value: operands_if(value, "add", "sub", "mul", "min", "max", "div"))
    if not all(bounds.cannot_overflow(value.owner) for value in steps if isinstance(value.owner, ops.ElementwiseOp)):
        return None  # a formula does not wrap
    end, step = to_formula(loop.ub, extent, quotient), constant_of(loop.step)
    return ["max", ["cdiv", end, step], 1] if end is not None and step and constant_of(loop.lb) == 0 else None


def _redirect(job: Job, name: str, loop: scf.ForOp, dot: ops.DotOp, field: str, turns: Formula) -> None:
    index, (depth, width) = job.kernel.index, shape_of(dot.b)
    blocks: Formula = ["grid", "xyz".index(field[-1])]
    # The scratch has the operand's axes, or both swapped, so that its rows are those that the loads bring.
    order = 1 if contiguous_axis(job, Bounds(job.kernel, job.options), dot.b) == COL else -1
    sizes: list[Formula] = [["mul", turns, depth], ["mul", blocks, width]]
    shape = sizes[::order]
    scratch = Parameter(name, dtype_of(dot.b), (f"{name}.depth", f"{name}.width")[::order])
    job.scratch.append({"name": name, "dtype": scratch.dtype.name, "shape": shape, "strides": [shape[1], 1]})
    tensor, kernel = job.add_tensor(scratch, TensorClass(1, 16, 16, 8, mappable=True)), job.kernel

    def times(builder: Builder, value: SSAValue, factor: int) -> SSAValue:
        return builder.elementwise("mul", value, builder.constant(factor, index))

    def offsets(builder: Builder, turn: SSAValue, block: SSAValue) -> list[SSAValue]:
        return [times(builder, turn, depth), times(builder, block, width)][::order]

    with prepass(job, "precomputing", name, kernel.parameters, [["mul", turns, blocks], 1, 1]) as (first, args):
        count = first.elementwise("div", first.extent(f"{name}.depth", index), first.constant(depth, index))
        block, turn = (first.elementwise(fn, first.context("block.x", index), count) for fn in ("div", "rem"))
        steps = backward_slice(kernel.func, [dot.b])
        mapping: dict[SSAValue, SSAValue] = dict(zip(kernel.body.args, args, strict=True))
        mapping |= {op.result: block for op in steps if isinstance(op, ops.ContextOp)}
        mapping[loop.body.block.args[0]] = times(first, turn, int(constant_of(loop.step) or 0))
        clone_ops(first, [op for op in steps if not isinstance(op, ops.ContextOp)], mapping)
        first.store(args[-1], offsets(first, turn, block), mapping[dot.b], (0, 1)[::order])

    own = Builder.before(dot)
    place = offsets(own, own.elementwise("div", loop.body.block.args[0], loop.step), own.context(field, index))
    dot.operands[1] = own.load(tensor, place, (depth, width)[::order], (0, 1)[::order])
