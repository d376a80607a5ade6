"""Replaces the ops that carry a plan by the gpu ops that were planned, and adds the fences that those need.

Ensures: no mark of `marks.PLANS` is left, but those of pipelines.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.rewriter import Rewriter

from phobos.analysis.job import Job
from phobos.analysis.regions import may_run_after
from phobos.ir.builder import Builder, flag
from phobos.ir.editing import find, in_loop, replace
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.attributes import StagingAttr, TilingAttr
from phobos.ir.tile import flags, ops
from phobos.ir.types import future_type, is_future
from phobos.lower.mma import atoms_reading


def legalize(job: Job) -> None:
    everything = list(job.kernel.func.walk())
    for op in everything:
        if isinstance(op, gpu.LocalAllocOp) and "wgmma" in atoms_reading(op.result):
            Builder.after(op).make(gpu.ProxyFenceOp)
    for op in everything:
        marks.RESULT_LAYOUT.set(op, None)
        marks.MERGED.set(op, False)
        if isinstance(op, ops.DotOp):
            _mma(op)
        elif isinstance(op, ops.ReduceOp) and marks.UNJOINED.of(op):
            own = Builder.before(op).make(gpu.ThreadReduceOp, [op.source], [op.result.type], kind=op.kind, axis=op.axis)
            replace(op, own.result)
        elif isinstance(op, ops.StoreOp) and (staging := marks.STAGING.get(op)) and staging.by_tma:
            _tma_store(op)
        elif isinstance(op, scf.ForOp):
            legalize_loop(op)
    _finish_stores_before_releases(job)


def _finish_stores_before_releases(job: Job) -> None:
    """A release covers a store by TMA only once that has written its tensor. Each thread waits for its own."""
    for op in may_run_after(find(job.kernel.func, gpu.TmaStoreOp)):
        if flags.SYNCHRONIZES.of(op):
            Builder.before(op).make(gpu.TmaStoreWaitOp, until=StringAttr("written"))


def _mma(dot: ops.DotOp) -> None:
    attributes = {
        **flag("tf32", dot.tf32 is not None),
        **flag("negate", dot.negate is not None),
        **flag("promote", marks.PROMOTE.of(dot)),
    }
    kind = future_type(dot.result) if marks.IN_FLIGHT.of(dot) else dot.result.type
    mma = Builder.before(dot).make(
        gpu.MmaOp, dot.operands, [kind], tiling=TilingAttr(marks.TILING.of(dot)), **attributes
    )
    replace(dot, mma.result)


def _tma_store(store: ops.StoreOp) -> None:
    builder = Builder.before(store)
    if in_loop(store) and not store.atomic and not marks.ADVANCES.of(store):
        builder.make(gpu.TmaStoreWaitOp, until=StringAttr("written"))
        builder.make(gpu.BarrierOp, reason=StringAttr("the last iteration's store may have been to the same place"))
    attributes = {"axes": store.axes_attr, **flag("atomic", store.atomic is not None)}
    new = builder.make(gpu.TmaStoreOp, store.operands, staging=StagingAttr(marks.STAGING.of(store)), **attributes)
    marks.BUFFER.set(new, marks.BUFFER.of(store))
    replace(store)


def legalize_loop(loop: scf.ForOp) -> None:
    if marks.PEELED.of(loop):
        marks.PEELED.set(loop, False)
        operands, may_wrap = [loop.lb, loop.step, loop.ub], flag("may_wrap", not marks.NO_WRAP.of(loop))
        loop.operands[0] = Builder.before(loop).make(gpu.NextCounterOp, operands, [loop.lb.type], **may_wrap).result
    # What enters a loop as a future stays one, all through it.
    for place, first in enumerate(loop.iter_args):
        if is_future(first):
            for value in (loop.body.block.args[1 + place], loop.results[place]):
                Rewriter.replace_value_with_new_type(value, first.type)
