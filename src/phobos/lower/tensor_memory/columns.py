"""Gives each chain its columns of tensor memory: the stages of a pipeline whose engine is `mma`.

Chains that are never live together share one pipeline, whose mbarriers then order them. If those that are
live together do not fit, one is broken up into single dots, and its accumulator waits in registers between them.
Breaking chains up always makes them fit in the end, since `select_mma` has checked each dot by itself.

Needs: tiles have layouts.
Ensures: each `tcgen05` dot names its pipeline in `pgpu.accumulator`. One more pipeline, the last, is for handovers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation

from phobos.analysis.chains import Add, Chain, find_chains
from phobos.analysis.job import Job
from phobos.intmath import ceil_power_of_two
from phobos.ir.builder import Builder
from phobos.ir.editing import defined_in, find, in_loop
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Stages, StagesAttr
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelineOp, PipelineType
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_shared, shape_of
from phobos.layout.registers import COL
from phobos.layout.tensor_memory import COLUMNS, accumulator_layout, operand_layout
from phobos.lower.tensor_memory.selection import source_of, tcgen05_dots


@dataclass
class _Group:
    """The chains of one pipeline."""

    chains: list[Chain]
    stages: int = 1

    @property
    def stage_columns(self) -> int:
        return max(map(_columns_of, self.chains))

    @property
    def is_written_by_threads(self) -> bool:
        return any(chain.is_written_by_threads for chain in self.chains)


def _columns_of(chain: Chain) -> int:
    lefts = [dot.a for dot in chain.dots if not is_shared(dot.a)]
    layouts = [operand_layout(chain.tiling, shape_of(left)[COL], dtype_of(left).bytes) for left in lefts]
    return accumulator_layout(chain.tiling).columns + max((layout.columns for layout in layouts), default=0)


def _columns_in(groups: Sequence[_Group]) -> int:
    return sum(group.stages * group.stage_columns for group in groups)


def plan_tensor_memory(job: Job) -> None:
    if not tcgen05_dots(job.kernel.func):
        return
    groups = _fitting_groups(job)
    if job.issuer_threads:
        _double_buffer(job, groups)
    builder, column = Builder.before(job.first_work).at(job.kernel.span), 0
    for number, group in enumerate(groups):
        spec = Stages("mma", 0, group.stages, stage_columns=group.stage_columns, first_column=column)
        builder.make(PipelineOp, (), [PipelineType()], buffers=StagesAttr(spec))
        column += _columns_in([group])
        for dot in (dot for chain in group.chains for dot in chain.dots):
            marks.ACCUMULATOR.set(dot, number)
    builder.make(PipelineOp, (), [PipelineType()], buffers=StagesAttr(Stages("mma", 0)))
    if job.issuer_threads:
        for loop in find(job.kernel.func, scf.ForOp):
            _plan_issuing_ahead(job, loop, [chain for group in groups for chain in group.chains])


def _fitting_groups(job: Job) -> list[_Group]:
    while True:
        chains = find_chains(job.kernel.func)
        for mixed in (False, True):
            if _columns_in(groups := _share(job, chains, mixed)) <= COLUMNS:
                return groups
        long = [chain for chain in chains if len(chain.steps) > 1 or not isinstance(chain.steps[0], Add)]
        for dot in min(long, key=_columns_of).dots:
            marks.UNCHAINED.set(dot)
            message = "its accumulator goes back to registers after each dot: tensor memory is full"
            job.remark(dot, "dot", message, "declined", "use smaller tiles, or carry fewer accumulators at once")


def _share(job: Job, chains: Sequence[Chain], mixed: bool) -> list[_Group]:
    """First fit, the widest first. Unless `mixed`, the chains that the threads write keep to themselves."""
    index = {op: number for number, op in enumerate(job.kernel.func.walk())}

    def life(chain: Chain) -> range:
        return range(index[chain.steps[0].op], max(map(index.__getitem__, chain.steps[-1].op.walk())) + 1)

    lives = {chain.last: life(chain) for chain in chains}

    def may_join(chain: Chain, group: _Group) -> bool:
        own, others = lives[chain.last], [lives[other.last] for other in group.chains]
        is_alike = mixed or chain.is_written_by_threads == group.is_written_by_threads
        return is_alike and all(own.stop <= other.start or other.stop <= own.start for other in others)

    groups: list[_Group] = []
    for chain in sorted(chains, key=_columns_of, reverse=True):
        if group := next((group for group in groups if may_join(chain, group)), None):
            group.chains.append(chain)
        else:
            groups.append(_Group([chain]))
    return groups


def _double_buffer(job: Job, groups: Sequence[_Group]) -> None:
    """A second stage lets the issuer start on a chain while the threads have not yet loaded the one before."""
    ctas = ceil_power_of_two(job.kernel.min_blocks or 1)  # columns are allocated in powers of two
    for group in groups:
        first = group.chains[0]
        repeats = job.order.persistent or len(group.chains) > 1 or in_loop(first.steps[0].op)
        fits = _columns_in(groups) + group.stage_columns <= COLUMNS // ctas
        if repeats and fits and not group.is_written_by_threads:
            group.stages = 2
            message = "two accumulators alternate in tensor memory, so the next one's MMAs run under this one's use"
            job.remark(first.dots[0], "overlap", message)


def _plan_issuing_ahead(job: Job, loop: scf.ForOp, chains: Sequence[Chain]) -> None:
    """While a loop's later dots wait for arithmetic on its first ones, the next iteration's first ones can run.

    The issuer then passes through the pipelines in another order than the threads. That is safe if the early and the
    late dots have no accumulators in common, and a stage that the late ones hold is not the only one.
    """
    has_stages = job.schedule.least_stages > 1 and job.kernel.pipeline_depth != 1
    dots, waits = tcgen05_dots(loop), find(loop, ConsumerWaitOp)
    if not (has_stages and job.schedule.intra_warpgroup_overlap):
        return
    if any(op.parent_op() is not loop for op in [*dots, *waits]):
        return
    chain_of = {dot: chain for chain in chains for dot in chain.dots}

    def is_free(dot: ops.DotOp) -> bool:
        """Whether it needs no handover within the loop, and its chain ends there."""
        chain, sources = chain_of[dot], [source_of(operand) for operand in (dot.a, dot.b)]
        has_new_operand = any(isinstance(tile.owner, LocalAllocOp) and defined_in(loop, tile) for tile in sources)
        return defined_in(loop, chain.last) and not (chain.is_written_by_threads or has_new_operand)

    count = next((place for place, dot in enumerate(dots) if not is_free(dot)), len(dots))
    early, late = dots[:count], dots[count:]
    if early and late and not _pipelines_of(early) & _pipelines_of(late):
        marks.ISSUED_AHEAD.set(early[-1])
        job.remark(
            early[-1], "overlap", "this dot is issued an iteration ahead, and runs under the last one's arithmetic"
        )


def _pipelines_of(dots: Sequence[Operation]) -> set[int]:
    return {marks.ACCUMULATOR.of(dot) for dot in dots}
