"""Fits to the registers the dots whose results are scaled on their way into an accumulator, as with block scales.

    acc += dot(a(k), b(k)) * scales(k)

Such a dot needs registers of its own beside the accumulator's, and its threads must wait for it in every iteration.
With 256 threads:

    256 x 128    128 + 128 registers are too many.   acc[:128] += dot(a(k)[:128], b(k)) * scales(k)[:128]
                 So it is *halved*.                  acc[128:] += dot(a(k)[128:], b(k)) * scales(k)[128:]

    128 x 128    64 + 64 leave room for 64 more.     x, y = dot(a(k), b(k)), dot(a(k + 1), b(k + 1))
                 So iterations are *paired*, and     acc += x * scales(k)              while y is in flight
                 an odd one goes before the loop.    acc += y * scales(k + 1)

Either way each element is computed by the same steps, in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.reductions import LONGEST_STEP, only_reads
from phobos.analysis.resources import WARPGROUP, registers
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    backward_slice,
    clone_ops,
    closure,
    definer_of,
    find,
    is_zero,
    move_before,
    replace,
    terminator,
    users,
)
from phobos.ir.tile import flags, ops
from phobos.ir.types import bytes_of, dtype_of, is_tile, shape_of, value_type
from phobos.layout.registers import COL, ROW
from phobos.transforms.cleanup import clean_up
from phobos.transforms.shared_operands import is_loaded_in_parts, part_of


def fit_scaled_dots(job: Job) -> None:
    if not job.target.wgmma or job.kernel.threads % WARPGROUP:
        return
    room, changed = registers(job, producer_threads=WARPGROUP).for_loop_tiles, False
    for dot in find(job.kernel.func, ops.DotOp):
        if not (dot.wants_tensor_cores and is_zero(dot.acc) and (steps := _way_into_accumulator(dot))):
            continue
        held = bytes_of(dot.result) / (4 * job.kernel.threads)
        if 1.5 * held <= room < 2 * held and (axis := _axis_to_cut(job, dot)):
            job.remark(dot, "dot", "cut in two, since the registers cannot hold all of it beside the accumulator")
            _halve(dot, steps, axis)
            changed = True
        elif 3 * held <= room and _may_pair(job, dot):
            job.remark(dot, "overlap", "iterations are paired, so that one's MMAs run while the other's are scaled")
            _pair(dot)
            changed = True
    if changed:
        clean_up(job)


def _way_into_accumulator(dot: ops.DotOp) -> list[ops.ElementwiseOp]:
    """The elementwise steps from the dot to a tile that its loop carries, if nothing else needs any of them."""
    steps, value = list[ops.ElementwiseOp](), SSAValue.get(dot.result)
    while value.has_one_use() and (user := users(value)[0]).parent is dot.parent:
        if isinstance(user, scf.YieldOp) and isinstance(dot.parent_op(), scf.ForOp):
            return steps
        if not isinstance(user, ops.ElementwiseOp) or shape_of(user.result) != shape_of(value):
            break
        steps.append(user)
        value = user.result
    return []


def _axis_to_cut(job: Job, dot: ops.DotOp) -> int | None:
    """The rows, if each half has 64 for every warpgroup, since the MMAs then keep their width."""
    rows, cols = shape_of(dot.result)
    if rows % job.kernel.threads == 0 and is_loaded_in_parts(dot.a, ROW):
        return ROW
    has_whole_rows = 2 * rows % job.kernel.threads == 0
    return COL if has_whole_rows and cols % 32 == 0 and is_loaded_in_parts(dot.b, COL) else None


def _halve(dot: ops.DotOp, steps: list[ops.ElementwiseOp], axis: int) -> None:
    builder, shape = Builder.before(steps[-1]), list(shape_of(dot.result))
    total = builder.fill(0, dtype_of(steps[-1].result), shape)
    half = shape[axis] = shape[axis] // 2
    for start in (0, half):
        operands, cut = [dot.a, dot.b, builder.fill(0, dtype_of(dot.acc), shape)], (ROW, COL).index(axis)
        operands[cut] = part_of(operands[cut], axis, start, half)
        whole, piece = SSAValue.get(dot.result), _like(builder, dot, operands, shape)
        for step in steps:
            parts = [piece if arg is whole else _broadcast_part(arg, axis, start, half) for arg in step.args]
            whole, piece = step.result, _like(builder, step, parts, shape)
        total = builder.insert_slice(total, (start, 0) if axis == ROW else (0, start), piece)
    replace(steps[-1], total)


def _like(builder: Builder, op: Operation, operands: list[SSAValue], shape: list[int]) -> SSAValue:
    builder.location = op.location
    return builder.make(type(op), operands, [value_type(dtype_of(op.results[0]), shape)], **op.attributes).results[0]


def _broadcast_part(value: SSAValue, axis: int, start: int, length: int) -> SSAValue:
    return part_of(value, axis, start, length) if is_tile(value) and shape_of(value)[axis] > 1 else value


def _may_pair(job: Job, dot: ops.DotOp) -> bool:
    """If it is the one dot of a plain loop that only reads, and TMA may well bring its operands."""
    loop = dot.parent_op()
    assert isinstance(loop, scf.ForOp)
    if not job.schedule.mmas_in_flight or job.kernel.pipeline != "default" or flags.UNROLL.get(loop):
        return False
    start, step, (*body, _) = constant_of(loop.lb), constant_of(loop.step), loop.body.block.ops
    if start is None or step is None or not (0 <= start <= LONGEST_STEP and 0 < step <= LONGEST_STEP):
        return False
    loads = [operand.owner for operand in (dot.a, dot.b)]
    is_loaded = all(isinstance(op, ops.LoadOp) and isinstance(op.memory, BlockArgument) for op in loads)
    is_plain = all(only_reads(op) and not op.regions for op in body) and find(loop, ops.DotOp) == [dot]
    is_independent = not set(loop.body.block.args[1:]) & set(closure([dot.a, dot.b]))
    return is_loaded and is_plain and is_independent and 2 * shape_of(dot.result)[ROW] >= job.kernel.threads


def _pair(dot: ops.DotOp) -> None:
    loop = dot.parent_op()
    assert isinstance(loop, scf.ForOp)
    builder, body, dtype = Builder.before(loop), loop.body.block, dtype_of(loop.lb)
    do, one, two = builder.elementwise, builder.constant(1, dtype), builder.constant(2, dtype)

    def iteration(counter: SSAValue, carried: Sequence[SSAValue]) -> tuple[list[SSAValue], SSAValue]:
        """Gives what the iteration passes on, and its dot."""
        mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, [counter, *carried], strict=True))
        clone_ops(builder, list(body.ops)[:-1], mapping)
        return [mapping.get(value, value) for value in terminator(body).operands], mapping[dot.result]

    last = do("div", do("sub", do("sub", loop.ub, loop.lb), one), loop.step)
    is_odd = do("and", do("lt", loop.lb, loop.ub), do("ne", do("rem", last, two), one))
    branch = builder.branch(is_odd, loop.result_types)
    with builder.inside(branch.true_region.block):
        builder.finish(*iteration(loop.lb, loop.iter_args)[0])
    with builder.inside(branch.false_region.block):
        builder.finish(*loop.iter_args)
    start = do("add", loop.lb, do("mul", do("select", is_odd, one, builder.constant(0, dtype)), loop.step))
    paired = builder.loop(start, loop.ub, builder.constant(2 * int(constant_of(loop.step) or 0), dtype), branch.results)
    with builder.inside(paired.body.block):
        counter, *carried = paired.body.block.args
        halfway, first = iteration(counter, carried)
        passed_on, second = iteration(do("add", counter, loop.step), halfway)
        builder.finish(*passed_on)
    following = definer_of(first).next_op
    assert following
    for op in backward_slice(paired, [second]):
        move_before(op, following)
    scalars = [op.result for op in find(paired, ops.GetOp)]  # these are read first, so that the MMAs hide their latency
    for op in reversed(backward_slice(paired, scalars)):
        op.detach()
        paired.body.block.insert_op_before(op, next(iter(paired.body.block.ops)))
    flags.PAIRED.set(paired)
    replace(loop, *paired.results)
