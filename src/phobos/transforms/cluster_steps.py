"""The steps of a kernel whose CTAs are each a cluster: knowing one's rank, storing once, and exchanging small tiles."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.dtypes import I32
from phobos.ir.builder import Builder
from phobos.ir.editing import find, is_pure, move_before, replace
from phobos.ir.gpu.clusters import AllGatherOp, ClusterRankOp, MailboxOp
from phobos.ir.tile import ops
from phobos.ir.types import elements_of, shape_of, value_type

MOST_CELLS = 1024  # that one gather brings


def enter_cluster(job: Job, ctas: int) -> SSAValue:
    """Has so many CTAs run each of the author's, and gives this one's rank."""
    job.spread = ctas
    builder = Builder(job.kernel.body, job.kernel.body.first_op).at(job.kernel.span)
    builder.make(MailboxOp)
    rank = builder.make(ClusterRankOp, (), [value_type(I32)]).result
    return builder.elementwise("and", rank, builder.constant(ctas - 1, I32))  # which tells `Bounds` its range


def leave_to_first(store: Operation, rank: SSAValue) -> None:
    builder = Builder.before(store)
    branch = builder.branch(builder.elementwise("eq", rank, builder.constant(0, I32)))
    store.detach()
    branch.true_region.block.add_op(store)
    for side in branch.regions:
        Builder(side.block).insert(scf.YieldOp())


def all_gather(builder: Builder, own: Sequence[SSAValue], ctas: int) -> list[list[SSAValue]]:
    """These tiles as each CTA has them, in the order of the ranks."""
    gathered = builder.make(AllGatherOp, own, [tile.type for tile in own] * ctas).gathered
    return [list(gathered[at : at + len(own)]) for at in range(0, len(gathered), len(own))]


def merge_gathers(job: Job) -> None:
    """Has a gather wait for the next, and go with it, if that needs nothing of it. So two sums take one trip."""
    for first in find(job.kernel.func, AllGatherOp):
        waiting, known, op = list[Operation](), set[SSAValue](first.gathered), first.next_op
        while op and (is_pure(op) or isinstance(op, ops.LoadOp | ops.GetOp)):
            if not known.isdisjoint(op.operands):
                waiting.append(op)
                known.update(op.results)
            op = op.next_op
        if not isinstance(op, AllGatherOp) or not known.isdisjoint(op.sources):
            continue
        sources = [*first.sources, *op.sources]
        if len(set(map(shape_of, sources))) > 1 or sum(map(elements_of, sources)) * op.ctas > MOST_CELLS:
            continue
        both = Builder.before(op).make(AllGatherOp, sources, [tile.type for tile in sources] * op.ctas).gathered
        for step in waiting:
            move_before(step, op)
        is_firsts = [at % len(sources) < len(first.sources) for at in range(len(both))]
        replace(first, *compress(both, is_firsts))
        replace(op, *compress(both, [not is_first for is_first in is_firsts]))
