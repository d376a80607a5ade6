"""Unrolls loops on tiles, so that the loads of several iterations can start together.

A very short loop is written out in full, which also fixes its slices. A light one that waits for scalars from memory,
as a sparse row's loop waits for its columns, gets several copies of its body. LLVM unrolls only loops with no tiles.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.access import class_of, widest_run
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.intmath import cdiv
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import clone_ops, find, is_pure, replace, terminator
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, elements_of, is_tile, memory_of
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.loops import hoist

MOST_ITERATIONS = 4
MOST_TAPS = 16  # iterations of a filter's loop along the contiguous axis
MOST_OPS = 64  # in an iteration
COPIES = 4
MOST_LIGHT_STEPS = 160  # of each thread, in an iteration that is worth copying


def unroll_short_loops(job: Job) -> None:
    if job.kernel.pipeline != "default":  # the author has asked for something of the loops themselves
        return
    short = {loop: counters for loop in find(job.kernel.func, scf.ForOp) if (counters := _counter_values(job, loop))}
    for loop, counters in short.items():
        message = (
            f"its {len(counters)} iterations are unrolled" if len(counters) > 1 else "its one iteration is no loop"
        )
        job.remark(loop, "pipeline", message)
        unroll(loop, counters)
    if short:
        canonicalize(job)
        if not find(job.kernel.func, ops.DotOp):  # the taps of a filter are a nest
            unroll_short_loops(job)


def unroll(loop: scf.ForOp, counters: range) -> None:
    builder, body, values = Builder.before(loop), loop.body.block, list[SSAValue](loop.iter_args)
    for number in counters:
        counter = builder.constant(number, dtype_of(loop.lb))
        mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, [counter, *values], strict=True))
        clone_ops(builder, list(body.ops)[:-1], mapping)
        values = [mapping.get(value, value) for value in terminator(body).operands]
    replace(loop, *values)


def _counter_values(job: Job, loop: scf.ForOp) -> range | None:
    """None unless the loop is to be unrolled. A dot of tensors is better off with a pipeline."""
    low, high, step = (constant_of(bound) for bound in loop.operands[:3])
    body = list(loop.body.block.ops)
    if low is None or high is None or not step:
        return None
    if not 0 < high - low <= MOST_TAPS * step or len(body) > MOST_OPS:
        return None
    loads = find(loop, ops.LoadOp)
    if high - low > MOST_ITERATIONS * step and not any(_is_tap(job, loop, load) for load in loads):
        return None
    wants_pipeline = find(loop, ops.DotOp) and any(memory_of(load.memory).space == "global" for load in loads)
    is_plain = loads and not wants_pipeline and not any(op.regions for op in body)
    return range(int(low), int(high), int(step)) if is_plain else None


def _is_tap(job: Job, loop: scf.ForOp, load: ops.LoadOp) -> bool:
    """Whether each iteration shifts the slice by a part of a vector. Only constant shifts can share aligned vectors."""
    unit = class_of(job, load.memory).unit_axis
    if unit is None or memory_of(load.memory).space != "global" or not job.effects.read_only(load.memory):
        return False
    pace = Bounds(job.kernel).modular(load.offsets[unit]).terms.get(loop.body.block.args[0], 0)
    return 0 < abs(pace * (constant_of(loop.step) or 0)) < widest_run(job, load, unit)


def unroll_scalar_loads(job: Job) -> None:
    if job.kernel.pipeline != "default" or not job.schedule.unroll_scalar_loads:
        return
    for loop in find(job.kernel.func, scf.ForOp):
        if flags.UNROLL.get(loop) is None and _waits_for_scalars(job, loop):
            for load in find(loop, ops.LoadOp):  # a slice that never moves would be held once for each copy
                hoist(job, loop, load.result)
            flags.UNROLL.set(loop, COPIES)
            flags.UNROLLED_FOR_LOADS.set(loop)
            job.remark(loop, "pipeline", f"unrolled {COPIES} times, so that its scalars are loaded together")


def _waits_for_scalars(job: Job, loop: scf.ForOp) -> bool:
    """And does nothing that would keep a later iteration's loads behind it."""
    *body, _ = loop.body.block.ops
    reads = [op for op in body if isinstance(op, ops.GetOp | ops.LoadOp)]
    if not all(op in reads or (is_pure(op) and not isinstance(op, ops.DotOp | ops.ReduceOp)) for op in body):
        return False
    if not any(isinstance(op, ops.GetOp) and memory_of(op.memory).space == "global" for op in reads):
        return False
    tiles = [value for op in body for value in op.results if is_tile(value)]
    return 0 < sum(cdiv(elements_of(tile), job.kernel.threads) for tile in tiles) <= MOST_LIGHT_STEPS
