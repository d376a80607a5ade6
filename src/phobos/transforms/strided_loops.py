"""Runs a thread's strided loop four iterations at a time, with all their reads first.

    for i in range(first, N, threads):          for i in range(first, N - 3 * threads, 4 * threads):
        Y[i] = f(X[i], Y[i])                        x0, y0, .., x3, y3 = X[i], Y[i], .., Y[i + 3 * threads]
                                                    Y[i] = f(x0, y0) ..
                                                the loop as written, for what is left

One element for each thread is a quarter of what memory needs in flight. LLVM unrolls only a loop that it can count,
which this is not, as its counter might wrap. And ptxas moves no read above a write to a tensor that might be the same.

A read may go first if nothing writes its tensor. It also may if each iteration has an element of its own there, which
it reads before it writes it. Other threads' writes are not ordered with it in any case.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops, defined_in, find, is_pure, terminator
from phobos.ir.tile import flags, ops, threads
from phobos.ir.types import dtype_of, is_tile, memory_of
from phobos.ir.walking import accesses_in

COPIES = 4
MOST_OPS = 96  # in an iteration
MOST_READS = 6  # likewise. With more, one iteration has enough in flight.
LONGEST_STEP = 2**28  # so that no multiple of it wraps


def unroll_strided_loops(job: Job) -> None:
    if job.kernel.pipeline != "default" or not job.schedule.unroll_scalar_loads:
        return
    for loop in find(job.kernel.func, scf.ForOp):
        if _is_light(loop) and 0 < len(reads := _early_reads(job, loop)) <= MOST_READS:
            job.remark(loop, "pipeline", f"runs {COPIES} iterations at a time, whose reads start together")
            _unroll(loop, reads)


def _is_light(loop: scf.ForOp) -> bool:
    """Whether it is a short loop of each thread's own, in which nothing can stop the kernel or wait for others."""
    body = list(loop.body.walk())
    plain = ops.GetOp | ops.SetOp | threads.AtomicOp | scf.IfOp | scf.YieldOp
    if not flags.VARYING.of(loop) or flags.UNROLL.get(loop) is not None or constant_of(loop.step) == 1:
        return False
    has_tiles = any(is_tile(value) for op in body for value in op.results)
    return len(body) <= MOST_OPS and not has_tiles and all(is_pure(op) or isinstance(op, plain) for op in body)


def _early_reads(job: Job, loop: scf.ForOp) -> list[ops.GetOp]:
    """Those that can be made before the earlier iterations have run."""
    bounds, (counter, *carried) = Bounds(job.kernel, job.options), loop.body.block.args
    early: list[ops.GetOp] = []
    for get in loop.body.block.ops:
        if not isinstance(get, ops.GetOp) or memory_of(get.memory).space != "global":
            continue
        steps = backward_slice(loop, get.operands)
        used = {operand for op in (*steps, get) for operand in op.operands}
        is_known = used.isdisjoint(carried) and all(is_pure(op) or op in early for op in steps)
        if is_known and counter in used and (job.effects.read_only(get.memory) or _is_own(job, bounds, loop, get)):
            early.append(get)
    return early


def _is_own(job: Job, bounds: Bounds, loop: scf.ForOp, get: ops.GetOp) -> bool:
    counter, effects = loop.body.block.args[0], job.effects

    def follows_counter(offset: SSAValue) -> bool:
        terms = bounds.modular(offset).terms
        is_fixed = all(atom is counter or isinstance(atom, str) or not defined_in(loop, atom) for atom in terms)
        return is_fixed and terms.get(counter) == 1

    def is_later_write_of_it(op: Operation) -> bool:
        is_same = isinstance(op, ops.SetOp) and op.memory is get.memory and op.offsets == get.offsets
        return is_same and op.parent is get.parent and get.is_before_in_block(op)

    if not isinstance(get.memory, BlockArgument) or effects.overlap(get.memory, get.memory):
        return False
    if find(loop, threads.AtomicOp) or not any(map(follows_counter, get.offsets)):
        return False
    writes = [access for access in accesses_in(loop) if access.writes and effects.may_alias(access.root, get.memory)]
    return all(is_later_write_of_it(access.op) for access in writes)


def _unroll(loop: scf.ForOp, reads: list[ops.GetOp]) -> None:
    builder, body, dtype = Builder.before(loop), loop.body.block, dtype_of(loop.lb)
    do, zero, longest = builder.elementwise, builder.constant(0, dtype), builder.constant(LONGEST_STEP, dtype)
    step = do("min", do("max", loop.step, builder.constant(1, dtype)), longest)
    is_tame = do("and", do("eq", step, loop.step), do("ge", do("min", loop.lb, loop.ub), zero))
    distances = [do("mul", step, builder.constant(copy, dtype)) for copy in range(COPIES + 1)]
    end = do("select", is_tame, do("sub", loop.ub, distances[-2]), loop.lb)
    batches = builder.loop(loop.lb, end, distances[-1], [loop.lb, *loop.iter_args])
    for flag in flags.VARYING, flags.UNROLLED_FOR_LOADS:
        flag.set(batches)
    flags.UNROLL.set(batches, 1)

    with builder.inside(batches.body.block):
        first, _, *values = list[SSAValue](batches.body.block.args)
        copies: list[dict[SSAValue, SSAValue]] = [{body.args[0]: do("add", first, far)} for far in distances[:-1]]
        ahead = backward_slice(loop, [get.result for get in reads])
        for copy in copies:
            clone_ops(builder, ahead, copy)
        for copy in copies:
            copy.update(zip(body.args[1:], values, strict=True))
            clone_ops(builder, [op for op in list(body.ops)[:-1] if op not in ahead], copy)
            values = [copy.get(value, value) for value in terminator(body).operands]
        last = copies[-1][body.args[0]]
        builder.finish(do("add", last, do("min", step, do("sub", loop.ub, last))), *values)
    loop.operands = [batches.results[0], loop.ub, loop.step, *batches.results[1:]]
    flags.UNROLL.set(loop, 1)
