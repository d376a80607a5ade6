"""Finds sums of scaled int8 dots, and makes each one op, the same that the quantized built-ins are.

    for k in range(0, K, 32):
        acc += f32(dot_t(A[m :+ M, k :+ 32], W[n :+ N, k :+ 32])) * S[m :+ M, k / 32] * T[k / 32, n :+ N]

An iteration of such a loop is too short to load or multiply well, and the op takes many runs in a step.
Whatever else the loop does stays in it.
"""

from __future__ import annotations

from functools import cache

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Atom, Bounds
from phobos.analysis.job import Job
from phobos.dtypes import F16, F32, I8
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    backward_slice,
    clone_ops,
    closure,
    defined_in,
    factors_of,
    find,
    is_pure,
    is_zero,
    operands_if,
    terminator,
)
from phobos.ir.tile import ops, quantized
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, shape_of
from phobos.layout.registers import COL, ROW
from phobos.quant.decoder import RUN
from phobos.transforms.cleanup import clean_up


@frozen
class _Walk:
    """A load that moves on by its own length in each iteration, along `axes[1]` of its tensor."""

    load: ops.LoadOp
    axes: tuple[int, int]
    count: int
    length: int


def join_scaled_loops(job: Job) -> None:
    if job.kernel.pipeline != "default":  # the author has asked for something of the loop itself
        return
    joined = False
    for loop in find(job.kernel.func, scf.ForOp):
        body = loop.body.block
        for index, (now, following) in enumerate(zip(body.args[1:], terminator(body).operands, strict=True)):
            terms = operands_if(following, "add")
            if now in terms and now.has_one_use() and following.has_one_use() and dtype_of(now) == F32:
                joined |= _join(job, loop, index, factors_of(terms[1] if terms[0] is now else terms[0]))
    if joined:
        clean_up(job)


def _join(job: Job, loop: scf.ForOp, index: int, factors: list[SSAValue]) -> bool:
    sources = [(operands_if(factor, "convert") or [factor])[0] for factor in factors]
    dot = next((source.owner for source in sources if isinstance(source.owner, ops.DotOp)), None)
    if not dot or dtype_of(dot.a) != I8 or not is_zero(dot.acc) or shape_of(dot.a)[COL] != RUN:
        return False
    rows, cols = shape_of(dot.result)
    scales = [source for source in sources if source is not dot.result]
    scales.sort(key=lambda scale: shape_of(scale) != (rows, 1))
    walks = []
    if [shape_of(scale) for scale in scales] == [(rows, 1), (1, cols)] and {*map(dtype_of, scales)} <= {F16, F32}:
        wanted = (dot.a, ROW), (scales[0], ROW), (dot.b, COL), (scales[1], COL)
        walks = [walk for value, lines_axis in wanted if (walk := _walk(job, loop, value, lines_axis))]
    if len(walks) < 4 or len(factors) != 3 or shape_of(loop.results[index]) != (rows, cols):
        reason = "its operands, and one scale for each side, are not all slices that the loop walks through"
        cure = "slice all four straight from tensors, at positions that step with the loop's counter"
        job.remark(dot, "dot", f"this dot takes one run of 32 in each iteration: {reason}", "declined", cure)
        return False

    bounds = Bounds(job.kernel, job.options)
    if bounds.range(loop.ub) - bounds.range(loop.lb) + bounds.range(loop.step) not in Interval.of(dtype_of(loop.lb)):
        return False  # the count of its iterations might wrap

    builder = Builder.before(loop)
    builder.location = dot.location

    def calculate(fn: str, a: SSAValue, b: SSAValue | int) -> SSAValue:
        return builder.elementwise(fn, a, builder.constant(b, dtype_of(a)) if isinstance(b, int) else b)

    rounded_up = calculate("add", calculate("sub", loop.ub, loop.lb), calculate("sub", loop.step, 1))
    trips = calculate("max", calculate("div", rounded_up, loop.step), 0)
    operands = []
    for walk in walks:
        first: dict[SSAValue, SSAValue] = {loop.body.block.args[0]: loop.lb}
        clone_ops(builder, backward_slice(loop, walk.load.offsets), first)
        offsets, length = [first.get(at, at) for at in walk.load.offsets], calculate("mul", trips, walk.length)
        operands.append(quantized.lines(builder, walk.load.memory, offsets, walk.axes, walk.count, length, walk.length))
    total = builder.elementwise("add", loop.iter_args[index], quantized.scaled_dot(builder, "Q8_0", trips, operands))
    loop.results[index].replace_all_uses_with(total)
    job.remark(dot, "dot", "the loop's scaled dots are one quantized dot")
    return True


def _walk(job: Job, loop: scf.ForOp, value: SSAValue, lines_axis: int) -> _Walk | None:
    load, shape = value.owner, shape_of(value)
    if not isinstance(load, ops.LoadOp) or not isinstance(load.memory, BlockArgument) or len(load.offsets) < 2:
        return None
    carried = set(loop.body.block.args[1:]) & set(closure(load.offsets))
    if (
        carried
        or not all(map(is_pure, backward_slice(loop, load.offsets)))
        or job.effects.written_in(loop, load.memory)
    ):
        return None
    bounds, count, length = Bounds(job.kernel, job.options), shape[lines_axis], shape[ROW + COL - lines_axis]
    moves = [_advance(bounds, loop, offset) for offset in load.offsets]
    if moves.count(0) != len(moves) - 1 or length not in moves:
        return None
    along = moves.index(length)
    across = load.axes[lines_axis] if count > 1 else moves.index(0)
    return _Walk(load, (across, along), count, length) if across != along and load.lengths[along] == length else None


def _advance(bounds: Bounds, loop: scf.ForOp, value: SSAValue) -> int | None:
    """What each iteration adds to an integer, if that is a constant."""
    counter = loop.body.block.args[0]

    @cache
    def of_atom(atom: Atom) -> int | None:
        if isinstance(atom, str) or not defined_in(loop, atom) or counter not in closure([atom]):
            return 0
        if atom is counter:
            return None if (step := bounds.form(loop.step)).terms else step.constant
        args = operands_if(atom, "div", "shr")
        if not args or (by := constant_of(args[1])) is None or not bounds.never_negative(args[0]):
            return None
        divisor, inner = int(by) if operands_if(atom, "div") else 1 << (int(by) % 64), of_sum(args[0])
        return inner // divisor if inner is not None and divisor > 0 and inner % divisor == 0 else None

    def of_sum(total: SSAValue) -> int | None:
        parts = [(of_atom(atom), scale) for atom, scale in bounds.form(total).terms.items()]
        return None if any(part is None for part, _ in parts) else sum((part or 0) * scale for part, scale in parts)

    return of_sum(value)
