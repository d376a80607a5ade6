"""Places the waits for `wgmma`. MMAs finish in order, so a wait says only how many of the latest may still run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, takewhile

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job, Obstacle
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import Loop, is_pure, move_before, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import ConvertLayoutOp, LocalAllocOp, MmaWaitOp, PingPongOp
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import is_shared
from phobos.ir.walking import access_of, ops_after
from phobos.lower.left_operands import cure_for_trip


def needs_no_barrier(op: Operation) -> bool:
    if isinstance(op, ConsumerWaitOp):
        return pipeline_of(op).by_tma
    access = access_of(op)
    if access:
        return (not access.writes or marks.ADVANCES.of(op)) and isinstance(access.root, BlockArgument)
    is_plain = is_pure(op) or bool(op.regions) or isinstance(op, ConsumerReleaseOp | scf.YieldOp | scf.ConditionOp)
    return is_plain and not marks.BUFFER.get(op) and not flags.BARRIER.of(op)


def why_barriers(job: Job, loop: scf.ForOp) -> Obstacle | None:
    """Why the loop's warpgroups cannot each run at their own pace."""
    op = next((op for op in loop.walk() if not needs_no_barrier(op)), None)
    if op is None and job.producer_threads:
        return None
    if op is None or isinstance(op, ConsumerWaitOp):
        return Obstacle("no producer brings the operands", "let TMA load every operand")
    line, access = (span_of(op) or job.kernel.span).line, access_of(op)
    if access and isinstance(access.root, BlockArgument):
        return Obstacle(
            f"line {line} writes a tensor in the loop", "store after the loop, or give each iteration a CTA"
        )
    if isinstance(op, LocalAllocOp):
        cure = cure_for_trip(job, op)
        return Obstacle(f"line {line} puts an operand in shared memory, which takes barriers", cure)
    if isinstance(op, ops.ReduceOp | ConvertLayoutOp):
        cure = "give the tile 64 rows for every 128 threads, so that each warp holds whole rows"
        return Obstacle(f"warps exchange a tile on line {line}, which takes barriers", cure)
    return Obstacle(f"line {line} takes a barrier", "move it out of the loop")


def pipelined_load_of(operand: SSAValue) -> PipelinedLoadOp | None:
    """The load, if a dot reads this operand from a pipeline's stage."""
    source = operand.owner.source if isinstance(operand.owner, ops.TransposeOp) else operand
    return source.owner if isinstance(source.owner, PipelinedLoadOp) else None


def wait_for_mmas(builder: Builder, futures: Sequence[SSAValue], pending: int = 0) -> MmaWaitOp:
    """The wait's results take over all uses of the futures."""
    wait = builder.make(MmaWaitOp, futures, [future.type for future in futures], pending=integer(pending))
    for future, finished in zip(futures, wait.results, strict=True):
        future.replace_uses_with_if(finished, lambda use: use.operation is not wait)
    return wait


def count_pending(part: Sequence[Operation]) -> None:
    """Lets each wait in one part of an expanded loop leave running the MMAs that start after those it is for."""
    running: list[SSAValue] = []
    for op in part:
        if isinstance(op, ops.DotOp):
            running.append(op.result)
        elif isinstance(op, MmaWaitOp):
            finished = max((running.index(future) + 1 for future in op.futures), default=0)
            del running[:finished]
            op.pending = integer(len(running))


def keep_a_dot_for_last(block: Block) -> None:
    """Reorders a block's last two dots, so that one which only accumulates runs under the work on the other's result.

    dk += dot(ds, q)                           dq = dot(transpose(ds), k)
    dq = dot(transpose(ds), k)     becomes     dk += dot(ds, q)
    atomic_add(DQ[..], dq)                     atomic_add(DQ[..], dq)          waits for the first alone
    """
    steps, end = list(block.ops), block.last_op
    dots = [op for op in steps if isinstance(op, ops.DotOp)]
    if len(dots) < 2 or any(isinstance(op, PingPongOp) for op in steps) or not all(map(_may_pass, dots)):
        return
    *_, earlier, last = dots
    if users(earlier.result) != [end] or users(last.result) == [end] or not _reads_only_stages(earlier):
        return
    between = steps[steps.index(earlier) + 1 : steps.index(last)]
    if not any(isinstance(op, ConsumerWaitOp | StreamedLoadOp) or op.regions for op in between) and last.next_op:
        following = last.next_op
        for op in [earlier, *(op for op in between if isinstance(op, ConsumerReleaseOp))]:
            move_before(op, following)


def postpone_waits(block: Block) -> None:
    """Waits for each MMA as late as the block allows. The release of a stage that it reads moves down with the wait."""
    running: list[ops.DotOp] = []
    releases: list[ConsumerReleaseOp] = []

    def is_read(release: ConsumerReleaseOp) -> bool:
        loads = [pipelined_load_of(operand) for dot in running for operand in (dot.a, dot.b)]
        return any(load and load.stage is release.stage for load in loads)

    def finish(count: int, before: Operation) -> None:
        finished, builder = running[:count], Builder.before(before)
        del running[:count]
        futures = [dot.result for dot in finished if not _is_continued(dot)]
        # A release's proxy fence is to stand between the MMA and its wait.
        if (
            futures
            and finished == [before.prev_op]
            and not running
            and not any(map(marks.READ_BY_THREADS.of, releases))
        ):
            marks.IN_FLIGHT.set(finished[0], False)
        else:
            wait_for_mmas(builder, futures, len(running))
        for release in [release for release in releases if not is_read(release)]:
            releases.remove(builder.insert(release))

    for op in list(block.ops):
        if isinstance(op, ConsumerReleaseOp) and is_read(op):
            releases.append(op)
            op.detach()
            continue
        if running and (count := _count_awaited(op, running, releases)):
            # A dot that a later one continues has a wait of its own, so that its stage is free the sooner.
            ends = [place for place, dot in enumerate(running[:count], 1) if place == count or _is_continued(dot)]
            for start, end in pairwise([0, *ends]):
                finish(end - start, op)
        if isinstance(op, ops.DotOp) and _may_pass(op):
            marks.IN_FLIGHT.set(op)
            running.append(op)


def _count_awaited(op: Operation, running: Sequence[ops.DotOp], releases: Sequence[ConsumerReleaseOp]) -> int:
    """How many of the running MMAs must finish before the op."""
    # A stage that is still held could be the very one that the op waits for.
    held = {pipeline_of(release) for release in releases}
    awaited = {pipeline_of(inner) for inner in op.walk() if isinstance(inner, ConsumerWaitOp | StreamedLoadOp)}
    if held & awaited or not _may_pass(op):
        return len(running)
    used = {operand.owner for inner in op.walk() for operand in inner.operands}
    used -= {dot for dot in running if _is_continued(dot)}
    if not isinstance(op, ops.DotOp | PingPongOp) and not all(map(needs_no_barrier, op.walk())):
        used |= {dot for dot in running if not _reads_only_stages(dot)}
    return max((count for count, dot in enumerate(running, 1) if dot in used), default=0)


def _is_continued(dot: ops.DotOp) -> bool:
    """Whether its result is only the accumulator of a later MMA, which may then start while this one runs."""
    later = users(dot.result)[0] if dot.result.has_one_use() else None
    if not isinstance(later, ops.DotOp) or later.acc is not dot.result or later.parent is not dot.parent:
        return False
    between = takewhile(lambda op: op is not later, ops_after(dot))
    is_plain = all(is_shared(one.a) and not marks.PROMOTE.of(one) for one in (dot, later))
    return is_plain and marks.TILING.of(dot) == marks.TILING.of(later) and not any(op.regions for op in between)


def _reads_only_stages(dot: ops.DotOp) -> bool:
    """Whether its shared operands all lie in stages that TMA fills, which are held until their release.

    Any other buffer may be written again after the next barrier.
    """
    loads = [pipelined_load_of(operand) for operand in (dot.a, dot.b) if is_shared(operand)]
    return all(load and pipeline_of(load).by_tma for load in loads)


def _may_pass(op: Operation) -> bool:
    """Whether MMAs can stay in flight across the op, if it does not use their results."""
    if isinstance(op, PingPongOp):
        return not op.waits
    if isinstance(op, ops.DotOp):
        return marks.TILING.of(op).atom == "wgmma" and not marks.IN_FLIGHT.of(op)
    is_short = not any(isinstance(inner, ops.DotOp | Loop) for inner in op.walk())
    return is_short and op.next_op is not None and all(map(_is_light, op.walk()))


def _is_light(op: Operation) -> bool:
    """Whether the op is known to make no call. One that did, as `print` does, would make ptxas serialize the MMAs."""
    return needs_no_barrier(op) or isinstance(op, LocalAllocOp | ConvertLayoutOp | ops.ReduceOp | ops.StoreOp)
