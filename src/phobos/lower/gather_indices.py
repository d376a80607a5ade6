"""Gives each thread the ids of the picked positions that it will access.

Ids that come from arithmetic and loads are computed again in the layout that each access wants, so
they never pass between threads. That is also what lets a pipeline compute those of a later iteration.

Needs: tiles have layouts.
Ensures: the ids of an access's `tile.pick` lie in the access's own layout, seen along the picked axis.
"""

from __future__ import annotations

from xdsl.ir import Operation, OpResult, SSAValue

from phobos.analysis.access import copy_layout, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import after_definition, find, is_repeatable
from phobos.ir.gpu.ops import ConvertLayoutOp
from phobos.ir.gpu.pipelines import PipelinedLoadOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, layout_of, shape_of, shared_layout_of, value_type
from phobos.ir.walking import post_order
from phobos.layout.registers import COL, ROW, Layout
from phobos.lower.scratch import plan_staging
from phobos.transforms.cleanup import clean_up

Request = tuple[SSAValue, Layout, tuple[int, ...]]  # a tile in a layout, or a memory for an access with these `axes`


def lay_out_gather_indices(job: Job) -> None:
    if not find(job.kernel.func, ops.PickOp):
        return
    bounds = Bounds(job.kernel, job.options)
    accesses = [op for op in find(job.kernel.func, ops.SliceOp) if isinstance(op.memory.owner, ops.PickOp)]
    wanted: dict[ops.SliceOp, Request] = {op: (op.memory, _accessed_in(job, bounds, op), op.axes) for op in accesses}
    provided: dict[Request, SSAValue] = {}
    for request in post_order(wanted.values(), _needs):
        value, layout, _ = request
        provided[request] = _provide(value, layout, [provided[need] for need in _needs(request)])
    for op, request in wanted.items():
        op.operands[0] = provided[request]
    clean_up(job)


def _accessed_in(job: Job, bounds: Bounds, op: ops.SliceOp) -> Layout:
    if isinstance(op, PipelinedLoadOp) and op.pages:
        by_rows = shared_layout_of(op.result).axis == COL
        layout = op.pages.data.layout(shape_of(op.result)[ROW if by_rows else COL], job.producer_threads // 32)
        return layout if by_rows else layout.transposed()
    if isinstance(op, PipelinedLoadOp):
        return copy_layout(job, op, width_of(job, bounds, op))
    staging = plan_staging(job, bounds, op) if isinstance(op, ops.StoreOp) else None
    return staging.rows(layout_of(op.tile)) if staging else layout_of(op.tile)


def _needs(request: Request) -> list[Request]:
    """The operands from which the value is computed again. There are none if it is taken as it is, or converted."""
    value, layout, axes = request
    op = value.owner
    if isinstance(op, ops.PickOp):
        leader = op.leader.value.data
        walker = axes.index(leader) - len(axes) if leader in axes else None
        return [(op.memory, layout, axes), (op.ids, layout.along(walker), ())]
    if not is_tile(value):
        return []
    if isinstance(op, ConvertLayoutOp):
        return [(op.source, layout, ())]
    if isinstance(op, ops.LoadOp):
        return [(op.memory, layout, op.axes), *((offset, layout, ()) for offset in op.offsets)]
    if isinstance(op, ops.TransposeOp):
        return [(op.source, layout.transposed(), ())]
    if isinstance(op, ops.ElementwiseOp):
        return [(arg, layout.for_operand(shape_of(value), shape_of(arg)), ()) for arg in op.args]
    return []


def _provide(value: SSAValue, layout: Layout, operands: list[SSAValue]) -> SSAValue:
    op = value.owner
    if isinstance(op, ops.PickOp):
        return _beside(op, operands, None)
    if not is_tile(value):
        return value
    if isinstance(op, ConvertLayoutOp):
        return operands[0]
    if isinstance(op, Operation) and is_repeatable(op):
        return _beside(op, operands, layout)
    kind = value_type(dtype_of(value), shape_of(value), layout)
    return value if value.type == kind else after_definition(value).make(ConvertLayoutOp, [value], [kind]).result


def _beside(op: Operation, operands: list[SSAValue], layout: Layout | None) -> OpResult:
    """A copy of the op on other operands. It stands in the op's own place, so a load reads the same."""
    (result,) = op.results
    kind = value_type(dtype_of(result), shape_of(result), layout) if layout else result.type
    return Builder.before(op).make(type(op), operands, [kind], **op.attributes).results[0]
