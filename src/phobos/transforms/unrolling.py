"""Fully unrolls a very short loop on tiles. Its loads can then start together, and its slices are fixed."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import clone_ops, find, replace, terminator
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, memory_of
from phobos.transforms.canonicalize import canonicalize

MOST_ITERATIONS = 4
MOST_OPS = 64  # in an iteration


def unroll_short_loops(job: Job) -> None:
    if job.kernel.pipeline != "default":  # the author has asked for something of the loops themselves
        return
    short = {loop: counters for loop in find(job.kernel.func, scf.ForOp) if (counters := _counter_values(loop))}
    for loop, counters in short.items():
        builder, body, values = Builder.before(loop), loop.body.block, list[SSAValue](loop.iter_args)
        for number in counters:
            counter = builder.constant(number, dtype_of(loop.lb))
            mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, [counter, *values], strict=True))
            clone_ops(builder, list(body.ops)[:-1], mapping)
            values = [mapping.get(value, value) for value in terminator(body).operands]
        message = (
            f"its {len(counters)} iterations are unrolled" if len(counters) > 1 else "its one iteration is no loop"
        )
        job.remark(loop, "pipeline", message)
        replace(loop, *values)
    if short:
        canonicalize(job)


def _counter_values(loop: scf.ForOp) -> range | None:
    """None unless the loop is to be unrolled. A dot of tensors is better off with a pipeline."""
    low, high, step = (constant_of(bound) for bound in loop.operands[:3])
    body = list(loop.body.block.ops)
    if low is None or high is None or not step:
        return None
    if not 0 < high - low <= MOST_ITERATIONS * step or len(body) > MOST_OPS:
        return None
    loads = find(loop, ops.LoadOp)
    wants_pipeline = find(loop, ops.DotOp) and any(memory_of(load.memory).space == "global" for load in loads)
    is_plain = loads and not wants_pipeline and not any(op.regions for op in body)
    return range(int(low), int(high), int(step)) if is_plain else None
