"""Local rewrites that bring programs which mean the same to one form.

Ensures: what is added to a dot is that dot's accumulator; broadcasts are implicit where they can
be; and a reshape that only moves unit axes is part of the load or store beside it.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.access import rows_sharing_vectors
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.dtypes import F8E5M2, F8E8M0
from phobos.ir.builder import Builder, constant_of, integers
from phobos.ir.editing import in_loop, is_zero, move_before, operands_if, replace, splat_of, terminator
from phobos.ir.tile import ops
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.types import Shape, dtype_of, is_tile, shape_of
from phobos.ir.walking import blocks_of
from phobos.layout.registers import COL, ROW
from phobos.transforms.cleanup import clean_up
from phobos.transforms.narrowing import narrow

# A round trip through a wider float can change these: infinity saturates, and `f16` has too few exponents.
_NOT_KEPT = (F8E5M2, F8E8M0)
MANY_ROWS = 512  # so that a thread has several
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def canonicalize(job: Job) -> None:
    clean_up(job)
    changed = True
    while changed:
        changed, bounds = False, Bounds(job.kernel, job.options)
        for op in list(job.kernel.func.walk()):
            if job.kernel.func.is_ancestor(op):
                changed |= _rewrite(op, bounds)
        clean_up(job)


def _rewrite(op: Operation, bounds: Bounds) -> bool:
    if isinstance(op, scf.IfOp):
        return _inline_constant_branch(op)
    if isinstance(op, ops.StoreOp):
        return _store_before_reshape(op)
    new = None
    if isinstance(op, ops.ElementwiseOp):
        new = _fold(op, bounds) or _drop_broadcasts(op) or _accumulate(op) or narrow(op, bounds)
    elif isinstance(op, ops.TransposeOp):
        new = _transpose_inward(op)
    elif isinstance(op, FlipOp):
        inner = op.source.owner
        new = inner.source if isinstance(inner, FlipOp) and inner.axis == op.axis else None
    elif isinstance(op, ops.ReshapeOp):
        new = _reshape_inward(op)
    if new is not None:
        replace(op, new)
    return new is not None


def _inline_constant_branch(branch: scf.IfOp) -> bool:
    condition = constant_of(branch.cond)
    if condition is None:
        return False
    block = blocks_of(branch)[0 if condition else 1]
    for op in list(block.ops)[:-1]:
        move_before(op, branch)
    replace(branch, *terminator(block).operands)
    return True


def _fold(op: ops.ElementwiseOp, bounds: Bounds) -> SSAValue | None:
    builder, fn, dtype, shape = Builder.before(op), op.fn.data, dtype_of(op.result), shape_of(op.result)

    def just(value: SSAValue) -> SSAValue:
        return builder.broadcast(value, shape) if shape else value

    if fn == "copy" and shape_of(op.args[0]) == shape:
        return op.args[0]
    if fn == "neg" and dtype.is_float and not shape and (number := constant_of(op.args[0])) is not None:
        return builder.constant(-number, dtype)
    if fn == "select" and (condition := splat_of(op.args[0])) is not None:
        return just(op.args[1 if condition else 2])
    # Adding 0.0 is no identity: it turns -0.0 into 0.0.
    if fn in _IDENTITIES and not (dtype.is_float and fn in ("add", "sub")):
        if splat_of(op.args[1]) == _IDENTITIES[fn]:
            return just(op.args[0])
        if fn in ("add", "mul") and splat_of(op.args[0]) == _IDENTITIES[fn]:
            return just(op.args[1])
    if fn == "convert" and (inner := operands_if(op.args[0], "convert")):
        between = dtype_of(op.args[0])
        is_lossless = between.kind == dtype.kind and between.bits > dtype.bits and dtype not in _NOT_KEPT
        if dtype_of(inner[0]) == dtype and is_lossless:
            return just(inner[0])
    if not shape and dtype.kind == "int" and not (form := bounds.modular(op.result)).terms:
        return builder.constant(form.constant, dtype)
    return None


def _drop_broadcasts(op: ops.ElementwiseOp) -> SSAValue | None:
    """Computes on the small operands, and broadcasts last."""
    args = [(operands_if(arg, "copy") or [arg])[0] for arg in op.args]
    if args == list(op.args):
        return None
    builder = Builder.before(op)
    small = args[0] if op.fn.data == "copy" else builder.elementwise(op.fn.data, *args, dtype=dtype_of(op.result))
    return builder.broadcast(small, shape_of(op.result))


def _accumulate(op: ops.ElementwiseOp) -> SSAValue | None:
    """x + dot(a, b, c) becomes dot(a, b, x + c), if `c` is zero or a chain of dots that starts from zero."""

    def starts_from_zero(value: SSAValue) -> bool:
        dot = value.owner
        if not isinstance(dot, ops.DotOp) or dot.parent is not op.parent or not value.has_one_use():
            return False
        return is_zero(dot.acc) or starts_from_zero(dot.acc)

    if op.fn.data != "add":
        return None
    for other, term in (op.args, op.args[::-1]):
        dot = term.owner
        if isinstance(dot, ops.DotOp) and starts_from_zero(term) and shape_of(term) == shape_of(op.result):
            builder = Builder.before(op)
            acc = other if is_zero(dot.acc) else builder.elementwise("add", other, dot.acc)
            acc = builder.broadcast(acc, shape_of(term))
            new = builder.insert(dot.clone())
            new.operands[2] = acc
            return new.result
    return None


def _transpose_inward(op: ops.TransposeOp) -> SSAValue | None:
    inner = op.source.owner
    if isinstance(inner, ops.TransposeOp):
        return Builder.before(op).permute(inner.source, [inner.order[axis] for axis in op.order])
    if isinstance(inner, ops.LoadOp) and op.source.has_one_use():
        axes = [inner.axes[axis] for axis in op.order]
        return _load_with_axes(inner, axes)
    if isinstance(inner, ops.ElementwiseOp) and len(inner.args) == 1 and op.source.has_one_use():
        builder, arg = Builder.before(inner), inner.args[0]
        if is_tile(arg):
            arg = builder.transpose(arg) if len(op.order) == 2 else builder.permute(arg, op.order)
        return builder.elementwise(inner.fn.data, arg, dtype=dtype_of(op.result), shape=shape_of(op.result))
    return None


def _load_with_axes(load: ops.LoadOp, axes: list[int]) -> SSAValue | None:
    """None where that would narrow it: short rows share vectors only as the last two axes of a tile.

    In a loop it matters more that the load is the operand itself, which lets it run ahead.
    """
    keeps_rows = tuple(axes[ROW:]) == load.axes[ROW:]
    if not keeps_rows and _has_many_short_rows(load) and not in_loop(load):
        return None
    return Builder.before(load).load(load.memory, load.offsets, load.lengths, axes)


def _has_many_short_rows(load: ops.LoadOp) -> bool:
    return rows_sharing_vectors(load) > 1 and load.lengths[COL] > 1 and load.lengths[ROW] >= MANY_ROWS


def _moved_axes(axes: tuple[int, ...], old: Shape, new: Shape) -> list[int] | None:
    """A slice's `axes` after its tile has gained or lost unit axes; None if more has changed."""
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return None
    long = iter(axis for axis, size in zip(axes, old, strict=True) if size > 1)
    return [next(long) if size > 1 else -1 for size in new]


def _reshape_inward(op: ops.ReshapeOp) -> SSAValue | None:
    inner, shape = op.source.owner, shape_of(op.result)
    if isinstance(inner, ops.ReshapeOp):
        return Builder.before(op).reshape(inner.source, shape)
    if isinstance(inner, ops.LoadOp) and (axes := _moved_axes(inner.axes, shape_of(op.source), shape)):
        return _load_with_axes(inner, axes)
    moved = _moved_axes(tuple(range(-len(shape_of(op.source)), 0)), shape_of(op.source), shape)
    if isinstance(inner, ops.IotaOp) and moved:
        return Builder.before(op).iota(shape.index(max(shape)) - len(shape), max(shape))

    def reshaped(arg: SSAValue) -> SSAValue:
        sizes = (1,) * len(shape_of(op.source)) + shape_of(arg)
        own = [min(size, sizes[axis]) for axis, size in zip(moved, shape, strict=True)] if moved else shape
        return builder.reshape(arg, own) if is_tile(arg) else arg

    if isinstance(inner, ops.ElementwiseOp) and op.source.has_one_use() and (moved or _is_plain(inner)):
        builder = Builder.before(inner)
        return builder.elementwise(inner.fn.data, *map(reshaped, inner.args), dtype=dtype_of(op.result), shape=shape)
    if shape == shape_of(op.source)[::-1] and len(shape) == 2 and 1 in shape:
        return Builder.before(op).transpose(op.source)
    return None


def _is_plain(op: ops.ElementwiseOp) -> bool:
    """Whether it has at most one tile operand, and does not broadcast that."""
    return [shape_of(arg) for arg in op.args if is_tile(arg)] in ([], [shape_of(op.result)])


def reshaped_from(value: SSAValue) -> Shape | None:
    """The shape that the tile had, if it comes from a reshape by elementwise steps that nothing else uses."""
    pending = [value]
    while pending:
        op = pending.pop().owner
        if isinstance(op, ops.ReshapeOp):
            return shape_of(op.source)
        if isinstance(op, ops.ElementwiseOp) and op.result.has_one_use():
            pending += [arg for arg in op.args if shape_of(arg) == shape_of(value)]
    return None


def _store_before_reshape(store: ops.StoreOp) -> bool:
    """Reshapes the value back, which the other rewrites then carry inward until it cancels."""
    shape = reshaped_from(store.value)
    axes = _moved_axes(store.axes, shape_of(store.value), shape) if shape else None
    is_progress = shape and (len(shape) < len(store.axes) or isinstance(store.value.owner, ops.ReshapeOp))
    if not shape or axes is None or not is_progress:
        return False
    store.operands = [*store.operands[:-1], Builder.before(store).reshape(store.value, shape)]
    store.attributes["axes"] = integers(axes)
    return True
