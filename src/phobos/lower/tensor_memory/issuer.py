"""The issuer: the one thread that starts a kernel's `tcgen05` MMAs.

It has a warp of its own if it can follow the kernel's loops and branches by itself, as the producer does. It then runs
ahead of the kernel's threads, as far as there are accumulators free. Otherwise it is one of those threads.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation

from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import WARPGROUP
from phobos.dtypes import I32
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import closure, controls, definer_of, find, inputs, move_before, replace, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu import tensor_memory as tmem
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.gpu.pipelines import ConsumerWaitOp, InitPipelinesOp, PipelinedLoadOp, ProducerAcquireOp, pipeline_of
from phobos.ir.gpu.roles import ElectOp, ForEachTileOp, RoleOp, SetRegistersOp
from phobos.ir.types import is_tile
from phobos.ir.walking import enclosing
from phobos.lower.legalize import legalize_loop
from phobos.lower.mma import atoms_reading
from phobos.lower.pipeliner.expander import Plan, expand
from phobos.lower.pipeliner.obstacles import Obstacles
from phobos.lower.role_slices import RoleSlice
from phobos.lower.tensor_memory.protocol import acquire, pass_to_threads
from phobos.lower.tensor_memory.selection import source_of, tcgen05_dots
from phobos.lower.tile_scheduler import for_each_tile


def plan_issuer(job: Job) -> None:
    """Needs: operands have their pipelines. Ensures: each of those knows its `readers`."""
    dots = tcgen05_dots(job.kernel.func)
    if not dots:
        return
    loads = find(job.kernel.func, PipelinedLoadOp)
    for pipeline in job.pipelines:
        atoms = {atom for load in loads if pipeline_of(load) is pipeline for atom in atoms_reading(load.result)}
        if pipeline.by_tma and "tcgen05" in atoms:
            pipeline.update(readers="mma" if len(atoms) == 1 else "both")
    for dot in dots:
        if obstacle := _why_no_role(job, dot):
            job.remark(dot, "overlap", f"no warp of its own issues the MMAs: {obstacle}", "declined", obstacle.cure)
            return
    job.issuer_threads = 32
    if job.producer_threads == WARPGROUP:  # all but one of its warps only give up their registers
        job.producer_threads -= job.issuer_threads
    job.remark(None, "overlap", "a warp of its own issues the MMAs, ahead of the threads that use their results")


def _why_no_role(job: Job, dot: Operation) -> Obstacle | None:
    sources = [source_of(operand).owner for operand in dot.operands[:2]]
    is_copied = any(isinstance(load, PipelinedLoadOp) and not pipeline_of(load).by_tma for load in sources)
    if is_copied or not job.producer_threads:
        return Obstacle("no producer brings the operands", "let TMA load every operand")
    if job.has_async_producer:
        return Obstacle("all of the producer's warps copy by cp.async", "let TMA load every operand")
    return Obstacles(job).to_following(dot)


def place_issuer(job: Job) -> None:
    """Allocates the columns before all roles, frees them at the end of the first, and adds the issuer's own.

    Needs: the warps are specialized.
    """
    if not job.accumulators:
        return
    func, handover = job.kernel.func, job.accumulators[-1]
    roles = find(func, RoleOp)
    block = roles[0].body.block if roles else job.kernel.body
    first, last = (block.first_op if roles else job.first_work), terminator(block)
    assert first
    _allocate(job)
    acquire(Builder.before(first).at(job.kernel.span), handover)
    # A CTA must outlive its MMAs and their arrivals, which this last handover waits for.
    builder = Builder.before(last).at(job.kernel.span)
    pass_to_threads(builder, handover, builder.constant(0, I32))
    builder.make(tmem.TmemDeallocOp)
    if job.issuer_threads:
        _add_role(job, block, roles[-1])


def _allocate(job: Job) -> None:
    builder, spec = Builder.before(job.first_work).at(job.kernel.span), job.accumulators[-1].spec
    alloc = builder.make(tmem.TmemAllocOp, columns=integer(job.tensor_memory_columns))
    marks.BUFFER.set(alloc, Buffer(4, spec.barriers_offset_bytes + 16 * spec.stages))
    inits = find(job.kernel.func, InitPipelinesOp) or [builder.make(InitPipelinesOp)]
    inits[0].operands = [*inits[0].operands, *(pipeline.result for pipeline in job.accumulators)]


def _is_only_issuers(op: Operation) -> bool:
    is_wait = isinstance(op, ConsumerWaitOp) and pipeline_of(op).spec.readers == "mma"
    return is_wait or isinstance(op, tmem.MmaIssueOp | tmem.MmaCommitOp | ProducerAcquireOp)


def _add_role(job: Job, first_role: Block, producer: RoleOp) -> None:
    own = [op for op in first_role.walk() if _is_only_issuers(op)]
    for trade in find(producer, SetRegistersOp):  # the whole warpgroup must run the same one
        move_before(trade, producer)
    builder = Builder.after(producer).at(job.kernel.span)
    with builder.region_op(RoleOp, warps=integer(job.issuer_threads // 32)), builder.region_op(ElectOp):
        _Issuer(job, own).clone(builder, list(first_role.ops))
    for op in own:
        replace(op, *(Builder.before(op).constant(0, I32) for _ in op.results))
    for commit in find(job.kernel.func, tmem.MmaCommitOp):
        if marks.ISSUED_AHEAD.of(commit):
            _issue_ahead(commit)


class _Issuer(RoleSlice):
    def __init__(self, job: Job, own: Sequence[Operation]) -> None:
        wanted = [value for op in own for value in op.operands]
        wanted += [value for op in own for outer in enclosing(op) for value in controls(outer)]
        values = closure(wanted, lambda value: [] if isinstance(value.owner, gpu.LocalAllocOp) else inputs(value))
        super().__init__([*own, *find(job.kernel.func, ForEachTileOp)], values)
        self.job = job

    def clone_op(self, builder: Builder, op: Operation) -> None:
        if isinstance(op, ForEachTileOp):
            with for_each_tile(self.job, builder):
                self.clone(builder, list(op.body.ops))
        elif isinstance(op, gpu.LocalAllocOp):
            tile = builder.make(tmem.BufferTileOp, (), op.result_types)
            marks.BUFFER.set(tile, marks.BUFFER.of(op))
            self.mapping[op.result] = tile.result
        else:
            super().clone_op(builder, op)


def _issue_ahead(commit: tmem.MmaCommitOp) -> None:
    """What follows this commit in the issuer's loop runs an iteration behind, but for the release of its operands.

    as written      scores 0   wait for p 0   values 0   scores 1     wait for p 1   values 1
    ahead           scores 0   scores 1   wait for p 0   values 0   scores 2   wait for p 1   values 1
    """
    marks.ISSUED_AHEAD.set(commit, False)
    loop, last = commit.parent_op(), commit
    assert isinstance(loop, scf.ForOp)
    while isinstance(following := last.next_op, tmem.MmaCommitOp) and pipeline_of(following).by_tma:
        last = following
    for op in list(loop.body.block.ops):
        _own_views(op)
    *order, _ = loop.body.block.ops
    legalize_loop(expand(Plan(loop, order, order[order.index(last) + 1 :], stage=-1)).steady)


def _own_views(user: Operation) -> None:
    """Clones the ops that say where its tiles lie. A loop can carry a stage's number, but not a tile in it."""
    for index, operand in enumerate(user.operands):
        if is_tile(operand):
            view = Builder.before(user).insert(definer_of(operand).clone())
            user.operands[index] = view.results[0]
            _own_views(view)
