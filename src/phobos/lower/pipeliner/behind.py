"""Plans in which ops run one iteration behind, so that the tensor cores have work while the threads do something else.

A loop that only accumulates keeps its *MMAs in flight*. It starts this iteration's, and only then waits for the last
one's and releases their operands. A loop with arithmetic between two dots gets *intra-warpgroup overlap*: the second
dot runs under the arithmetic of the next iteration. In the order of the steady loop, and with each op's stage:

     0  s = consumer_wait               0  scores = mma(q, k)
     0  acc = mma(s, acc)              -1  acc = mma(p, v, acc)
    -1  mma_wait, 1 pending             0  mma_wait scores, 1 pending
    -1  consumer_release s              0  weights = softmax(scores)
                                       -1  mma_wait acc, 0 pending
                                        0  p = f16(weights)               not sooner: the running MMA reads the last p

Needs: tiles have layouts, and ops their buffers.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.analysis.resources import registers
from phobos.ir.builder import Builder
from phobos.ir.editing import (
    ancestor_in,
    backward_slice,
    closure,
    defined_in,
    definer_of,
    find,
    is_pure,
    is_zero,
    positions,
    replace,
    terminator,
    users,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, pipeline_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import is_shared, is_tile
from phobos.lower.pipeliner.expander import Plan, expand
from phobos.lower.pipeliner.ping_pong import hold_token, hold_token_across_iterations
from phobos.lower.pipeliner.waits import (
    count_pending,
    keep_a_dot_for_last,
    needs_no_barrier,
    pipelined_load_of,
    postpone_waits,
    wait_for_mmas,
    why_barriers,
)
from phobos.transforms.cleanup import remove_dead

RESCALE_REGISTERS = 4  # what a loop saves if its accumulator is rescaled by the `fma` that adds to it


def overlap(job: Job) -> None:
    for loop in find(job.kernel.func, scf.ForOp):
        dots = find(loop, ops.DotOp)
        if not dots or not all(dot.parent_op() is loop and marks.TILING.of(dot).atom == "wgmma" for dot in dots):
            continue
        if not _only_accumulates(loop, dots):
            _overlap_arithmetic(job, loop, dots)
        elif job.kernel.pipeline_depth != 1 and job.schedule.mmas_in_flight:
            job.remark(dots[0], "overlap", "each iteration's MMAs start before the last one's have finished")
            _keep_in_flight(loop, dots)
    remove_dead(job)
    for block in {dot.parent: None for dot in find(job.kernel.func, ops.DotOp) if not marks.IN_FLIGHT.of(dot)}:
        assert block
        keep_a_dot_for_last(block)
        postpone_waits(block)


# MMAs in flight


def _only_accumulates(loop: scf.ForOp, dots: Sequence[ops.DotOp]) -> bool:
    """Whether the dots read shared memory that needs no barrier, and only add to accumulators that the loop carries."""
    chained = {dot for place in range(len(loop.results)) for dot in _chain(loop, place)}
    if not all(dot in chained and is_shared(dot.a) and not marks.PROMOTE.of(dot) for dot in dots):
        return False
    others = [op for op in loop.body.block.ops if op not in chained]
    return all(needs_no_barrier(op) and not op.regions for op in others) and bool(find(loop, ConsumerWaitOp))


def _chain(loop: scf.ForOp, place: int) -> list[ops.DotOp]:
    """The dots that add to a carried value, if nothing else touches it."""
    body, dots = loop.body.block, list[ops.DotOp]()
    value = terminator(body).operands[place]
    while isinstance(dot := value.owner, ops.DotOp) and dot.parent is body and value.has_one_use():
        dots.append(dot)
        value = dot.acc
    return dots if value is body.args[1 + place] and value.has_one_use() else []


def _keep_in_flight(loop: scf.ForOp, dots: Sequence[ops.DotOp]) -> None:
    """The accumulators go from MMA to MMA as futures, and only the epilogue's wait finishes them."""
    accumulators = [place for place in range(len(loop.results)) if _chain(loop, place)]
    releases = [release for release in find(loop, ConsumerReleaseOp) if isinstance(release.stage.owner, ConsumerWaitOp)]
    for dot in dots:
        marks.IN_FLIGHT.set(dot)
    for release in releases:
        pipeline_of(release).needs_stages(2)
    *work, end = (op for op in loop.body.block.ops if op not in releases)
    late = [wait_for_mmas(Builder.before(end), []), *releases]

    expansion = expand(Plan(loop, [*work, *late], late, stage=-1))
    steady, last_wait = expansion.steady, expansion.epilogue[0]
    count_pending(list(steady.body.block.ops))
    wait_for_mmas(Builder.before(last_wait), [steady.results[place] for place in accumulators])
    replace(last_wait)
    branch = steady.parent_op()
    assert branch
    flags.KEEP_BRANCH.set(branch)


# Loops that also do arithmetic


def _overlap_arithmetic(job: Job, loop: scf.ForOp, dots: Sequence[ops.DotOp]) -> None:
    if obstacle := why_barriers(job, loop):
        job.remark(loop, "overlap", f"MMAs and arithmetic do not overlap: {obstacle}", "declined", obstacle.cure)
        return
    is_chain = len(dots) > 1 and not is_shared(dots[-1].a)  # the last dot takes what the arithmetic gives
    runs_unattended = not any(map(marks.PROMOTE.of, dots)) and bool(find(loop, ConsumerWaitOp))
    can_alternate = job.warps >= 8 and job.kernel.pipeline_depth != 1 and (is_chain or runs_unattended)
    ping_pong = can_alternate and job.schedule.ping_pong
    if ping_pong:
        for release in find(loop, ConsumerReleaseOp):
            pipeline_of(release).needs_stages(2)
        job.remark(loop, "overlap", "warpgroups ping-pong at the tensor cores")

    late = _late_ops(job, loop, dots) if is_chain else None
    if late and _has_registers_for_both(job, dots) and job.schedule.intra_warpgroup_overlap:
        job.remark(dots[-1], "overlap", "this dot runs under the arithmetic of the next iteration")
        _run_last_dot_late(loop, dots, _with_own_view(loop, late), ping_pong)
    elif ping_pong and is_chain:
        hold_token_across_iterations(loop, dots)
    elif ping_pong:
        for batch in _batches(dots):
            hold_token(batch[0], batch[-1])


def _batches(dots: Sequence[ops.DotOp]) -> list[list[ops.DotOp]]:
    """The dots, in runs that are issued with no wait for a result between them."""
    batches: list[list[ops.DotOp]] = []
    for dot in dots:
        assert dot.parent
        running = batches[-1] if batches else []
        takers = [ancestor_in(dot.parent, user) for one in running for user in users(one.result)]
        if not batches or any(not isinstance(op, ops.DotOp) and op.is_before_in_block(dot) for op in takers):
            batches.append([])
        batches[-1].append(dot)
    return batches


def _late_ops(job: Job, loop: scf.ForOp, dots: Sequence[ops.DotOp]) -> list[Operation] | None:
    """The last dot, with all that touches its accumulator or its right operand's stage, if they can run behind."""
    *firsts, last = dots
    body, end, load = loop.body.block, terminator(loop.body.block), pipelined_load_of(last.b)
    if any(users(dot.result) != [later] or later.acc is not dot.result for dot, later in pairwise(firsts)):
        return None  # the others must add to one accumulator
    total = _total_of(last)
    if users(total) != [end] or not load or load.parent is not body:
        return None
    if not all(_can_run_again(job, op) for op in backward_slice(loop, [load.memory])):
        return None
    if not isinstance(last.a.owner, Operation) or not firsts[-1].is_before_in_block(last.a.owner):
        return None  # the next left operand would be made while the running MMA reads the last
    lefts = closure([dot.a for dot in firsts])
    if any(defined_in(loop, value) for value in lefts if is_tile(value) and not is_shared(value)):
        return None

    accumulator = body.args[1 + list(end.operands).index(total)]
    late = _dependents(loop, [accumulator, load.stage])
    carried = [value for value in (accumulator, *(value for op in late for value in op.results)) if end in users(value)]
    if carried != [total] or any(op.regions or op in firsts for op in late):
        return None
    return [op for op in body.ops if op in late or op is load.stage.owner]


def _can_run_again(job: Job, op: Operation) -> bool:
    is_read = isinstance(op, ops.LoadOp | ops.GetOp) and job.effects.read_only(op.memory)
    return needs_no_barrier(op) and (is_read or is_pure(op)) and not any(map(_is_carried, op.operands))


def _is_carried(value: SSAValue) -> bool:
    return isinstance(value, BlockArgument) and isinstance(value.block.parent_op(), scf.ForOp) and value.index > 0


def _with_own_view(loop: scf.ForOp, late: list[Operation]) -> list[Operation]:
    """A view cannot be carried into the next iteration. So a late load makes its own, from the counter."""
    for load in [op for op in late if isinstance(op, PipelinedLoadOp)]:
        mapping: dict[SSAValue, SSAValue] = {}
        late = [*late, *(Builder.before(load).insert(op.clone(mapping)) for op in backward_slice(loop, [load.memory]))]
        load.operands[0] = mapping.get(load.memory, load.memory)
    return sorted(late, key=positions(loop.body.block).__getitem__)


def _total_of(dot: ops.DotOp) -> SSAValue:
    """The value that holds the dot's sum: its result, or if it starts from zero, the one addition that takes that."""
    sums = [user for user in users(dot.result) if isinstance(user, ops.ElementwiseOp) and user.fn.data == "add"]
    return sums[0].result if sums and is_zero(dot.acc) and dot.result.has_one_use() else dot.result


def _dependents(loop: scf.ForOp, values: Sequence[SSAValue]) -> set[Operation]:
    """The ops of the body that use the values, directly or not, within one iteration."""
    body, found, pending = loop.body.block, set[Operation](), list(values)
    while pending:
        for user in {ancestor_in(body, user) for user in users(pending.pop())} - found - {terminator(body)}:
            found.add(user)
            pending += user.results
    return found


def _has_registers_for_both(job: Job, dots: Sequence[ops.DotOp]) -> bool:
    held = {dots[0].result, dots[-1].a, dots[-1].result, _total_of(dots[-1])}
    spared = 0 if _total_of(dots[-1]) is dots[-1].result else RESCALE_REGISTERS
    if sum(map(registers_of, held)) <= registers(job).for_loop_tiles + spared:
        return True
    message = "no intra-warpgroup overlap: there are too few registers"
    job.remark(dots[-1], "overlap", message, "declined", "take fewer columns in each iteration")
    return False


def _run_last_dot_late(loop: scf.ForOp, dots: Sequence[ops.DotOp], late: list[Operation], ping_pong: bool) -> None:
    *firsts, last = dots
    *early, _ = (op for op in loop.body.block.ops if op not in late)
    first_dots, arithmetic = _split_after(early, firsts[-1])
    last_dot, after_last = _split_after(late, last)
    _, releases = _partition(_split_after(first_dots, firsts[0])[1], set(find(loop, ConsumerReleaseOp)))
    maker = definer_of(last.a)
    arithmetic, next_operand = _partition(arithmetic, {maker, *_dependents(loop, maker.results)})
    for dot in dots:
        marks.IN_FLIGHT.set(dot)
    first_wait = wait_for_mmas(Builder.after(firsts[-1]), [firsts[-1].result])
    last_wait = wait_for_mmas(Builder.after(last), [last.result])
    order = [
        *(op for op in first_dots if op not in releases),
        *last_dot,
        first_wait,
        *releases,
        *arithmetic,
        last_wait,
        *after_last,
        *next_operand,
    ]

    flags.UNROLL.set(loop, None)
    expansion = expand(Plan(loop, order, [*late, last_wait], stage=-1))
    for part in (expansion.prologue, order, expansion.epilogue):
        count_pending(part)
        if ping_pong:
            started = [op for op in part if isinstance(op, ops.DotOp)]
            hold_token(started[0], started[-1])


def _split_after(steps: list[Operation], op: Operation) -> tuple[list[Operation], list[Operation]]:
    count = steps.index(op) + 1
    return steps[:count], steps[count:]


def _partition(steps: list[Operation], chosen: Collection[Operation]) -> tuple[list[Operation], list[Operation]]:
    """Those that are not chosen, and those that are."""
    return [op for op in steps if op not in chosen], [op for op in steps if op in chosen]
