"""`dot` and `dot_t`: the type that their operands are brought to, and the type of their accumulator."""

from __future__ import annotations

from dataclasses import replace

from phobos.check import arithmetic, shapes, tiles, views, whole_tiles
from phobos.check.arithmetic import Operand, check_number, convert, settle, wider
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Computed, Mapped, Value, Variable, counted, shape_text
from phobos.dtypes import BF16, DTYPES, F8E8M0, F16, F32, F64, I8, I16, I32, DType
from phobos.ir.narrowing import exact_operand_type
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, tile_shape


def _operand_type(cx: Context, a: Operand, b: Operand) -> tuple[DType, bool]:
    """The type that both operands are converted to, and whether that is `f32` to be rounded to tf32."""
    left, right = a.value.dtype, b.value.dtype
    dtype, rounding = wider(left, right), cx.header.tensorcore
    if left.is_fp8 != right.is_fp8 and dtype.is_half:  # either half-precision type holds every fp8 number
        return dtype, False
    if left.is_fp8 and right.is_fp8:
        return left, False
    if not dtype.is_float or dtype == F64 or (left == right and dtype.is_half):
        return dtype, False
    if rounding == "tf32":
        return F32, True
    if rounding:
        return BF16 if BF16 in (left, right) else DTYPES[rounding], False
    return F32, False


def _multipliable(cx: Context, operand: Operand) -> Operand:
    """No unit multiplies `i16` or `f8e8m0`, so they are widened."""
    dtype = {I16: I32, F8E8M0: F32}.get(operand.value.dtype)
    return Operand(convert(cx, settle(cx, operand.value), dtype), operand.span) if dtype else operand


def _warn_if_mixed(cx: Context, a: Operand, b: Operand) -> None:
    left, right = a.value.dtype, b.value.dtype
    if left != right:
        half = next((side for side in (left, right) if side.is_half), F16)
        message = f"this dot runs on the FMA units: {a} is {left} and {b} is {right}"
        cx.warn(cx.site, "dot", message, f"for tensor cores, convert both to {half}, or add `@tensorcore`")


def _is_matrix(value: Value) -> bool:
    return sum(size != 1 for size in arithmetic.shape_of(value)[:-1]) <= 1


def _matrices(call: Call, operand: Operand, held: DType, has_batch: bool) -> tuple[Computed, list[int]]:
    """The operand, with its batch, rows and columns. Beside a batch, only points and leading axes of size 1 drop."""
    settled = Operand(settle(call.cx, operand.value), operand.span)
    if not has_batch:
        tile, rows, cols = call.matrix(settled, held)
        return tile, [rows, cols]
    tile, points = tiles.compute(call.cx, settled.value, held), tiles.points_of(operand.value)
    sizes = tiles.own_shape(call.cx, tile)
    shape = tile_shape([size for axis, size in enumerate(sizes, -len(sizes)) if axis not in points])
    return replace(tile, shape=shape, ssa=call.cx.builder.reshape(tile.ssa, shape)), list(shape)


def dot(call: Call, transposed: bool) -> Value:
    cx, a, b = call.cx, call.tile(0), call.tile(1)
    check_number(cx, a, str(call))
    check_number(cx, b, str(call))
    cx.has_dot = True
    a, b = (_multipliable(cx, side) for side in (a, b))
    dtype, tf32 = _operand_type(cx, a, b)
    if dtype.bits < 32 or tf32:
        cx.needs_wide_index()
    has_batch = not (_is_matrix(a.value) and _is_matrix(b.value))
    left, (*a_batch, rows, k) = _matrices(call, a, dtype, has_batch)
    right, (*b_batch, b_rows, b_cols) = _matrices(call, b, b.value.dtype if dtype.is_fp8 else dtype, has_batch)
    if dtype == F32 and not tf32 and not exact_operand_type(left.ssa, right.ssa):
        _warn_if_mixed(cx, a, b)
    b_k, cols = (b_cols, b_rows) if transposed else (b_rows, b_cols)
    if k != b_k:
        help = None
        if k == cols:
            help = "`dot` takes its right side as it is" if transposed else "`dot_t` transposes its right side"
            if len(right.shape) == 1:
                help += ", and a vector is one row; for a vector as the result, sum `a * b` along its rows"
        has, other = counted(k, "column"), counted(b_k, "column" if transposed else "row")
        raise cx.error(f"{a} has {has} but {b} has {other}", help)
    if (batch := arithmetic.joint_shape(cx, tuple(a_batch), tuple(b_batch))) is None:
        batches = f"{a} is a batch of {shape_text(tuple(a_batch))} and {b} one of {shape_text(tuple(b_batch))}"
        help = "the axes before the last two broadcast; a point drops its axis, and `at :+ 1` keeps it"
        raise cx.error(f"{batches}, which do not broadcast", help)
    shape = (*(size for size in batch if isinstance(size, int)), rows, cols)
    views.check_tile_size(cx, shape)
    acc = F32 if dtype.is_narrow else I32 if dtype == I8 else dtype
    second = right.ssa
    if transposed and b_batch:
        second = cx.builder.permute(second, (*range(-len(b_batch) - 2, -2), -1, -2))
    elif transposed:
        second = cx.builder.transpose(second)
    return Computed(acc, acc, shape, cx.builder.dot(left.ssa, second, cx.builder.fill(0, acc, shape), tf32))


def transpose_each(call: Call) -> Value:
    operand = call.tile(0)
    if _is_matrix(operand.value):
        return whole_tiles.transpose(call)
    tile, shape = _matrices(call, operand, operand.value.dtype, has_batch=True)
    return shapes.permuted(call.cx, tile, [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])


def accumulated(cx: Context, target: Variable, value: Value) -> Computed | None:
    """`target + dot(a, b)` with the accumulator in `f16`, if all three are `f16`."""
    if target.dtype != F16 or not isinstance(value, Mapped) or value.fn != "add":
        return None
    for old, new in value.args, value.args[::-1]:
        stored = old.args[0] if isinstance(old, Mapped) and old.fn == "convert" else None
        if not (isinstance(stored, Computed) and stored.ssa is target.ssa and isinstance(new, Computed)):
            continue
        op = new.ssa.owner
        if not isinstance(op, ops.DotOp) or op is not cx.builder.block.last_op:  # it is not this statement's
            continue
        if dtype_of(op.a) == F16 and len(target.shape) == 2 and new.shape == target.shape:
            cx.builder.location = op.location
            return Computed(F16, F16, target.shape, cx.builder.dot(op.a, op.b, target.ssa))
    return None
