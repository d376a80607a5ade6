"""Moves work on a dot's operand that many CTAs would repeat into a prepass, which does it once, into a workspace.

    for k:                                  prepass:   W = f(B)
        acc += dot(a, f(B[k, n]))           kernel:    for k: acc += dot(a, W[k, n])

The operand is then a plain slice, which TMA can bring and the tensor cores can read where it lands. `f` may be:

    a conversion or a transposition     TMA does neither, and tensor cores transpose only 16-bit operands
    `dequant`                           of whole blocks
    any arithmetic                      such as `f16(W[n, k]) * S[n, k / 128]`

An 8-bit right operand that meets another dot's result, as fp8 attention's values do, is also `interleaved` along k.

It is exact if nothing in the kernel writes what `f` reads, since the prepass runs the same ops on the same values.
It is worth its traffic only with many rows on the other side, so each kind is an optional step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.access import class_of, contiguous_axis
from phobos.analysis.bounds import Bounds, loop_of
from phobos.analysis.job import Job
from phobos.contract import Formula
from phobos.dtypes import F16
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    backward_slice,
    block_axes,
    closure,
    find,
    in_loop,
    inputs,
    is_pure,
    is_repeatable,
    operands_if,
    replace,
)
from phobos.ir.formulas import to_formula
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.types import dtype_of, is_tile, shape_of, value_type
from phobos.layout.registers import COL, ROW
from phobos.transforms.cleanup import clean_up
from phobos.transforms.flattening import merge_with_outer_loop
from phobos.transforms.prepasses import (
    GROUP,
    Mosaic,
    Workspace,
    add_workspace,
    computed,
    decoded,
    interleaved,
    packed,
    times,
)
from phobos.transforms.swap import dots_behind

LEAST_ROWS = 64  # of the other operand's tile. With fewer, reading this one is the main cost, which a prepass adds to.
DECODED_DEPTH = 64  # of a dot on decoded weights: a line of the widest swizzle


@frozen
class Hoist:
    """How one operand is had from a workspace."""

    workspace: Workspace
    load: Callable[[SSAValue], SSAValue]  # builds the operand anew, as a slice of the workspace's tensor
    origin: Operation  # what the remark is about
    work: str  # what the prepass does, in the remark's words


def hoist_to_prepass(job: Job) -> None:
    if not job.target.prepasses:
        return
    dots, on_decoded = find(job.kernel.func, ops.DotOp), dict[ops.DotOp, None]()
    operands = [(dot, position) for dot in dots for position in (0, 1)]
    for step, rule in RULES.items():
        for dot, position in operands if step in job.schedule.steps else ():
            if hoist := rule(job, dot, position):
                dot.operands[position] = hoist.load(add_workspace(job, hoist.workspace, step))
                job.remark(hoist.origin, "prepass", f"a prepass {hoist.work} once")
                if rule is _decode:
                    on_decoded[dot] = None
    clean_up(job)
    if loops := [loop for dot in on_decoded if (loop := _split_depth(job, dot))]:
        clean_up(job)
        for loop in loops:
            merge_with_outer_loop(job, loop)  # MMAs stay in flight only within one loop
        clean_up(job)


def _is_repeated(job: Job, load: ops.LoadOp, windows_overlap: bool = False) -> bool:
    """Whether it is a slice of a tensor that nothing writes, which a loop takes in other CTAs too.

    Loops that differ only in where they end, as under a causal mask, visit the same places. Those that start apart may
    be the parts of a split, so they count only if `windows_overlap`, as they do in attention.
    """

    def sources(value: SSAValue) -> Sequence[SSAValue]:
        if job.options.ahead_of_time or not (loop := loop_of(value)):  # there, a new workspace would change the ABI
            return inputs(value)
        return [] if windows_overlap else [loop.lb, loop.step]

    if not in_loop(load) or not _reads_constant_tensor(job, load):
        return False
    used = block_axes(op.result for op in find(job.kernel.func, ops.ContextOp))
    return bool(used - block_axes(closure(load.offsets, sources)))


def _has_copy(job: Job, load: ops.LoadOp) -> bool:
    """Whether a prepass copies its tensor anyway, as for a loop whose last iteration is written out."""
    name = job.effects.name(load.memory)
    return _reads_constant_tensor(job, load) and any(one["name"].startswith(f"{name}.") for one in job.workspaces)


def _reads_constant_tensor(job: Job, load: ops.LoadOp) -> bool:
    return isinstance(load.memory, BlockArgument) and job.effects.read_only(load.memory)


def _serves_many_rows(dot: ops.DotOp, position: int) -> bool:
    return shape_of(dot.result)[(COL, ROW)[position]] >= LEAST_ROWS


def _pack(job: Job, dot: ops.DotOp, position: int) -> Hoist | None:
    operand = dot.operands[position]
    load = (operands_if(operand, "convert") or [operand])[0].owner
    is_chained = position == 1 and dtype_of(operand).bytes == 1 and bool(dots_behind(dot.a))
    if not dot.wants_tensor_cores or not isinstance(load, ops.LoadOp):
        return None
    if not _is_repeated(job, load, is_chained) and not (is_chained and _has_copy(job, load)):
        return None
    assert isinstance(load.memory, BlockArgument)
    facts, dtype, tf32 = class_of(job, load.memory), dtype_of(operand), dot.tf32 is not None
    if not facts.mappable or facts.unit_axis is None:
        return None
    depth_axis = load.axes[(COL, ROW)[position]]
    unit_axis = facts.unit_axis if dtype.is_half or depth_axis < 0 else depth_axis
    transposes = unit_axis != facts.unit_axis
    rounds = tf32 or dtype_of(load.memory).bits > dtype.bits
    # A host that launches PTX by itself is asked for a workspace only to round to half precision, which always pays.
    if not (dtype.is_half and rounds):
        is_changed = tf32 or transposes or dtype != dtype_of(load.memory)
        if not is_changed or not _serves_many_rows(dot, position) or job.options.ahead_of_time:
            return None

    interleaves = False
    if transposes and is_chained:
        is_aligned = Bounds(job.kernel, job.options).divisor(load.offsets[depth_axis]) % GROUP == 0
        # A copy starts only at multiples of 16 bytes along a line. `f16` holds all of fp8, and needs no transposing.
        if dtype.is_fp8 and dtype == dtype_of(load.memory) and not (is_aligned and job.target.fp8):
            dtype, unit_axis, transposes = F16, facts.unit_axis, False
        else:
            interleaves = is_aligned and load.lengths[depth_axis] % GROUP == 0

    def load_packed(tensor: SSAValue) -> SSAValue:
        new = Builder.before(load).insert(load.clone({load.memory: tensor}))
        flags.ALREADY_TF32.set(new, tf32)
        if interleaves:
            dot.operands[0] = interleaved(Builder.before(dot), dot.a)
        elif dtype != dtype_of(operand):
            dot.operands[0] = Builder.before(dot).convert(dot.a, dtype)
        return Rewriter.replace_value_with_new_type(new.result, value_type(dtype, shape_of(operand)))

    change = "transposes" if transposes else "rounds" if rounds else "converts"
    work = f"{change} this tensor to {'tf32' if tf32 else dtype}"
    if interleaves:
        work = "transposes and interleaves this tensor"
    return Hoist(packed(job, load.memory, dtype, tf32, unit_axis, interleaves), load_packed, load, work)


def _decode(job: Job, dot: ops.DotOp, position: int) -> Hoist | None:
    value, axes, dtype = dot.operands[position], (0, 1), dtype_of(dot.a)
    while isinstance(value.owner, ops.TransposeOp) or (operands_if(value, "convert") and dtype_of(value) == dtype):
        if isinstance(value.owner, ops.TransposeOp):
            axes = axes[::-1]
        value = value.owner.operands[0]  # type: ignore[union-attr]
    dequant = value.owner
    if not isinstance(dequant, DequantOp) or not dtype.is_half or not _serves_many_rows(dot, position):
        return None
    load, format = dequant.source.owner, dequant.decoder.format
    if not isinstance(load, ops.LoadOp) or len(load.offsets) != 2 or load.axes != (0, 1) or not _is_repeated(job, load):
        return None
    assert isinstance(load.memory, BlockArgument)
    row, start = load.offsets
    if Bounds(job.kernel, job.options).divisor(start) % format.block_bytes:
        return None

    def load_decoded(tensor: SSAValue) -> SSAValue:
        builder = Builder.before(load)
        block = builder.elementwise("div", start, builder.constant(format.block_bytes, job.kernel.index))
        return builder.load(tensor, [row, times(builder, block, format.block_weights)], shape_of(value), axes)

    workspace = decoded(job, load.memory, dequant.decoder, dtype)
    return Hoist(workspace, load_decoded, dequant, f"decodes this tensor to {dtype}")


def _compute_left(job: Job, dot: ops.DotOp, position: int) -> Hoist | None:
    """A bare conversion is `_pack`'s to choose."""
    if position != 0 or not job.target.wgmma:
        return None
    steps = [op for op in backward_slice(job.kernel.func, [dot.a]) if isinstance(op, ops.ElementwiseOp)]
    has_arithmetic = any(op.fn.data != "convert" and is_tile(op.result) for op in steps)
    return _compute(job, dot, position) if has_arithmetic else None


def _compute_right(job: Job, dot: ops.DotOp, position: int) -> Hoist | None:
    return _compute(job, dot, position) if position == 1 else None


def _compute(job: Job, dot: ops.DotOp, position: int) -> Hoist | None:
    loop, operand = dot.parent_op(), dot.operands[position]
    if job.options.ahead_of_time or not dtype_of(operand).is_half:
        return None
    if not isinstance(loop, scf.ForOp) or loop.parent is not job.kernel.body:
        return None
    if any(size % 8 for size in shape_of(operand)) or not _serves_many_rows(dot, position):
        return None
    field = _only_block_field(job, loop, operand)
    if not field or not (iterations := _iterations(job, loop)):
        return None
    is_by_rows = contiguous_axis(job, Bounds(job.kernel, job.options), operand) == COL
    mosaic = Mosaic(operand, loop, iterations, field, (0, 1) if is_by_rows else (1, 0), depth_axis=1 - position)

    def load_computed(tensor: SSAValue) -> SSAValue:
        builder = Builder.before(dot)
        iteration = builder.elementwise("div", loop.body.block.args[0], loop.step)
        start = mosaic.start(builder, iteration, builder.context(field, job.kernel.index))
        return builder.load(tensor, start, [shape_of(operand)[axis] for axis in mosaic.axes], mosaic.axes)

    name = f"{('left', 'operand')[position]}.{find(job.kernel.func, ops.DotOp).index(dot)}"
    return Hoist(computed(job, name, mosaic), load_computed, dot, f"computes the {('left', 'right')[position]} operand")


# By optional step. The most special come first, since their workspaces are the smallest.
RULES = {"rounding": _pack, "decoding": _decode, "precomputing": _compute_right, "preparing": _compute_left}


def _only_block_field(job: Job, loop: scf.ForOp, operand: SSAValue) -> str | None:
    """The one field of `ctx.block` that the operand depends on, if the kernel has others, so that CTAs repeat its work.

    The loop must compute the operand from tensors that nothing writes.
    """
    if not any(isinstance(op, ops.ElementwiseOp) and is_tile(op.result) for op in backward_slice(loop, [operand])):
        return None
    kernel, steps = job.kernel, backward_slice(job.kernel.func, [operand])
    known = {*kernel.body.args, loop.body.block.args[0], *(result for op in steps for result in op.results)}
    for op in steps:
        is_read = isinstance(op, ops.LoadOp) and job.effects.read_only(op.memory)
        is_computed = is_pure(op) and (is_repeatable(op) or not is_tile(op.results[0]))
        if not (is_read or is_computed) or not known.issuperset(op.operands):
            return None
    own = {op.field.data for op in steps if isinstance(op, ops.ContextOp)}
    used = {op.field.data for op in find(kernel.func, ops.ContextOp) if op.field.data.startswith("block.")}
    return min(own) if len(own) == 1 and own < used else None


def _iterations(job: Job, loop: scf.ForOp) -> Formula | None:
    """The loop's iterations, as a formula for the host. At least 1, so that a tensor map can describe the workspace."""
    bounds = Bounds(job.kernel, job.options)
    sizes = {size: ["size", p.name, axis] for p in job.kernel.parameters for axis, size in enumerate(p.shape or ())}

    def extent(value: SSAValue) -> Formula | None:
        return sizes[value.owner.extent.data] if isinstance(value.owner, ops.ExtentOp) else None

    def quotient(dividend: SSAValue, left: Formula, right: Formula) -> Formula | None:
        is_alike = isinstance(right, int) and right > 0 and bounds.never_negative(dividend)  # a formula rounds down
        return ["div", left, right] if is_alike else None

    steps = closure([loop.ub], lambda value: operands_if(value, "add", "sub", "mul", "min", "max", "div"))
    if not all(bounds.cannot_overflow(value.owner) for value in steps if isinstance(value.owner, ops.ElementwiseOp)):
        return None  # a formula does not wrap
    end, step = to_formula(loop.ub, extent, quotient), constant_of(loop.step)
    if end is None or not step or constant_of(loop.lb) != 0:
        return None
    return ["max", ["cdiv", end, step], 1]


def _split_depth(job: Job, dot: ops.DotOp) -> scf.ForOp | None:
    """Cuts a dot on decoded weights into a loop of shorter dots, and gives that loop.

    The author had to take whole blocks, which are too large for many stages. Decoded slices can have any length.
    """
    depth, loads = shape_of(dot.a)[COL], [op for op in (dot.a.owner, dot.b.owner) if isinstance(op, ops.LoadOp)]
    if depth <= DECODED_DEPTH or depth % DECODED_DEPTH or len(loads) < 2:
        return None
    if not all(_reads_constant_tensor(job, load) for load in loads):
        return None
    builder = Builder.before(dot)
    low, high, step = (builder.constant(number, job.kernel.index) for number in (0, depth, DECODED_DEPTH))
    loop = builder.loop(low, high, step, [dot.acc])
    with builder.inside(loop.body.block):
        k, accumulator = loop.body.block.args
        parts = []
        for load, depth_axis in zip(loads, (COL, ROW), strict=True):
            offsets, lengths, axis = list(load.offsets), list(load.lengths), load.axes[depth_axis]
            offsets[axis] = builder.elementwise("add", offsets[axis], k)
            lengths[axis] = DECODED_DEPTH
            parts.append(builder.load(load.memory, offsets, lengths, load.axes))
        builder.finish(builder.dot(parts[0], parts[1], accumulator))
    replace(dot, *loop.results)
    return loop
