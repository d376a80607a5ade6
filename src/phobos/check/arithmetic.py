"""Operators and conversions: which type they give, which type they compute in, and how shapes broadcast."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from phobos.check import widths
from phobos.check.constants import fold
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Mapped, Scalar, Size, Tile, Value, describe, retyped, shape_text
from phobos.diagnostics import Span
from phobos.dtypes import BOOL, F32, F64, I8, I32, I64, U32, DType
from phobos.ir.tile.functions import FUNCTIONS

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
# The low bits of their results do not depend on the high bits of their operands.
_MODULAR = frozenset({"add", "sub", "mul", "and", "or", "xor", "select"})


@dataclass(frozen=True)
class Operand:
    """A value, and where the author wrote it."""

    value: Value
    span: Span

    def __str__(self) -> str:
        return f"`{self.span.text}`"

    @property
    def described(self) -> str:
        return f"{self} is {describe(self.value)}"


def shape_of(value: Value) -> tuple[Size, ...]:
    return value.shape if isinstance(value, Tile) else ()


def _joint_size(cx: Context, a: Size, b: Size) -> Size | None:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if isinstance(a, int) and isinstance(b, int):
        return a if a == b else None
    if isinstance(a, int) or isinstance(b, int):
        cx.ask_for_extents(cx.size_value(b if isinstance(a, int) else a))
    return b if isinstance(b, int) else a


def joint_shape(cx: Context, a: tuple[Size, ...], b: tuple[Size, ...]) -> tuple[Size, ...] | None:
    """The shape that both broadcast to."""
    sizes = [_joint_size(cx, x, y) for x, y in zip_longest(a[::-1], b[::-1], fillvalue=1)]
    return None if None in sizes else tuple(size for size in sizes[::-1] if size is not None)


def check_shapes(cx: Context, operands: Sequence[Operand]) -> None:
    for position, b in enumerate(operands):
        for a in operands[:position]:
            left, right = shape_of(a.value), shape_of(b.value)
            if joint_shape(cx, left, right) is None:
                help = "`transpose` swaps the axes of one of them" if left == right[::-1] else None
                message = f"{a} is {shape_text(left)} and {b} is {shape_text(right)}, which do not broadcast"
                raise cx.error(message, help or "counted from the last axis, sizes must be equal or 1")


def apply(cx: Context, fn: str, args: Sequence[Value], dtype: DType, held: DType | None = None) -> Value:
    """A function of the IR, on operands that are held in the type it takes and whose shapes broadcast."""
    held = held or dtype
    if any(isinstance(arg, Tile) for arg in args):
        shape: tuple[Size, ...] = ()
        for arg in args:
            shape = joint_shape(cx, shape, shape_of(arg)) or ()
            if isinstance(arg, Constant):
                cx.number(arg)
        return Mapped(dtype, held, shape, fn, tuple(args), cx.site)
    constants = [arg for arg in args if isinstance(arg, Constant)]
    if len(constants) == len(args) and (folded := fold(cx, fn, constants, dtype, held)):
        return folded
    if held.kind == "int" and fn in _NEUTRAL:
        if isinstance(args[1], Constant) and args[1].number == _NEUTRAL[fn]:
            return args[0]
        if fn in ("add", "mul") and isinstance(args[0], Constant) and args[0].number == _NEUTRAL[fn]:
            return args[1]
    forms = [cx.form(arg) for arg in args]
    form = cx.forms.of(fn, forms) if held == args[0].held == cx.index else cx.forms.opaque((fn, held), forms)
    return Scalar(dtype, held, cx.builder.elementwise(fn, *map(cx.ssa, args), dtype=held), form)


def convert(cx: Context, value: Value, dtype: DType) -> Value:
    """The value in `dtype`, and held in it. Any extra precision that it had goes into the one rounding."""
    if widths.is_word(value) and value.held == I32 and (dtype.is_float or dtype == I64):
        value = apply(cx, "convert", [value], U32)
    if isinstance(value, Computed) and value.dtype == dtype == I8 != value.held:
        help = "convert the bytes before they are added, as in `rowsum(i32(t))`"
        cx.warn(cx.site, "overflow", "a sum of `i8` elements is an `i8`, and here it wraps beyond 127", help)
    if value.held != dtype:
        return apply(cx, "convert", [value], dtype)
    return retyped(value, dtype)


def settle(cx: Context, value: Value) -> Value:
    """The value rounded to its own type."""
    if isinstance(value, Mapped) and value.wide:
        value = replace(value, wide=None)
    return convert(cx, value, value.dtype)


def _promote(cx: Context, value: Value, dtype: DType) -> Value:
    """A conversion that the author did not write. On its way to `i64`, a tile keeps all bits of its scalars."""
    return value.wide if dtype == I64 and isinstance(value, Mapped) and value.wide else convert(cx, value, dtype)


def assignable(cx: Context, source: Operand, dtype: DType) -> Value:
    if (source.value.dtype == BOOL) != (dtype == BOOL):
        if dtype == BOOL:
            raise cx.error(f"{source.described}, which does not convert to `bool`", "compare it, as in `x != 0`")
        raise cx.error(f"{source} is a `bool`, which converts to nothing", "choose a number with `where(c, 1, 0)`")
    is_byte_sum = source.value.dtype == I8 != source.value.held  # to assign it to bytes needs no warning
    return widths.as_word(_promote(cx, retyped(source.value, I32) if is_byte_sum else source.value, dtype), False)


def as_index(cx: Context, value: Value) -> Value:
    """An integer parameter or element, once read as a scalar. Other types stay as they are."""
    if value.dtype.kind not in ("int", "uint"):
        return value
    return widths.as_word(convert(cx, value, cx.index), value.dtype == U32)


def readable(cx: Context, value: Value) -> Value:
    """An unsigned scalar is an index as soon as it is read, since its own type is only for storage."""
    return as_index(cx, value) if value.dtype.kind == "uint" and not isinstance(value, Tile) else value


def computed_in(dtype: DType) -> DType:
    return F32 if dtype.is_half else dtype


def wider(a: DType, b: DType) -> DType:
    if a.is_float != b.is_float:
        return a if a.is_float else b
    return F32 if a != b and a.is_half and b.is_half else max(a, b, key=lambda dtype: dtype.bits)


def common_type(values: Sequence[Value]) -> DType:
    """A scalar never widens a tile of its own kind."""
    kinds = {value.dtype.is_float for value in values if isinstance(value, Tile)}
    deciding = [value.dtype for value in values if isinstance(value, Tile) or value.dtype.is_float not in kinds]
    return functools.reduce(wider, [F32 if dtype.is_fp8 else dtype for dtype in deciding])  # fp8 is only for storage


def check_number(cx: Context, operand: Operand, what: str) -> None:
    dtype = operand.value.dtype
    if dtype == BOOL:
        raise cx.error(f"{what} takes numbers, but {operand} is a `bool`", "choose a number with `where(c, 1, 0)`")
    if dtype.kind == "uint":
        help = f"convert it first: `i32({operand.span.text})`"
        raise cx.error(f"{operand.described}, and `{dtype}` is only for storage", help)


def _unify(cx: Context, fn: str, values: Sequence[Value]) -> tuple[list[Value], DType, DType]:
    """The operands in the type to compute in, with the result's type and that type."""
    dtype = common_type(values)
    held = computed_in(dtype)
    if fn == "select" and all(value.held == dtype for value in values):
        held = dtype
    # `t < 200` must not see -56.
    fits = all(value.held == I8 or (isinstance(value, Constant) and -128 <= value.number < 128) for value in values)
    if dtype == I8 and fn not in _MODULAR and not fits:
        held = I32
    if dtype.kind == "int" and dtype != I64 and widths.needs_64_bits(fn, values):
        tiles_in_i32 = [convert(cx, value, I32) if isinstance(value, Tile) else value for value in values]
        return [convert(cx, value, I64) for value in tiles_in_i32], dtype, I64
    return [_promote(cx, value, held) for value in values], dtype, held


def _keep_bits(cx: Context, fn: str, values: Sequence[Value], result: Value, *test: Value) -> Value:
    """The result, with what is known about its bits beyond 32. `test` is the condition of a `select`."""
    if not isinstance(result, Mapped):
        return widths.as_word(result, result.dtype == cx.index and widths.gives_word(fn, values))
    if common_type(values) != I32 or not widths.has_wide_twin(fn, values):
        return result
    args = [*test, *(_promote(cx, value, I64) for value in values)]
    wide = apply(cx, fn, args, BOOL if result.dtype == BOOL else I64)
    assert isinstance(wide, Mapped)
    return replace(result, wide=wide)


def operate(cx: Context, fn: str, operands: Sequence[Operand], what: str) -> Value:
    """An elementwise function of the author's operands. `what` names it in errors."""
    row = FUNCTIONS[fn]
    check_shapes(cx, operands)
    values = widths.patterns_as_written([operand.value for operand in operands])
    if BOOL in row.dtypes and all(value.dtype == BOOL for value in values):
        return apply(cx, fn, values, BOOL)
    for operand in operands:
        check_number(cx, operand, what)
        if operand.value.dtype.is_float and F32 not in row.dtypes:
            raise cx.error(f"{what} takes integers, but {operand.described}", "`bitcast(x, i32)` gives a float's bits")
    if I32 not in row.dtypes and not any(value.dtype.is_float for value in values):
        if row.keeps_integers:
            return values[0]
        values = [convert(cx, value, F32) for value in values]
    args, dtype, held = _unify(cx, fn, values)
    if held == F64 and F64 not in row.dtypes:
        raise cx.error(f"{what} has no `f64` form", "if `f32` accuracy will do, convert the argument with `f32(x)`")
    if row.result == "bool":
        return _keep_bits(cx, fn, values, apply(cx, fn, args, BOOL))
    result = apply(cx, fn, args, dtype, held)
    if dtype.is_float:
        return result
    if held == I64 and dtype == I8:
        result = convert(cx, result, I32)
    return _keep_bits(cx, fn, values, convert(cx, result, dtype))


def condition(cx: Context, operand: Operand, what: str) -> Value:
    """A `bool`. As in C, an integer scalar is true unless it is 0."""
    value = operand.value
    if value.dtype.kind == "int" and not isinstance(value, Tile):
        return apply(cx, "ne", [value, Constant(value.dtype, value.held, 0)], BOOL)
    if value.dtype != BOOL:
        raise cx.error(f"{what} takes a condition, but {operand.described}", "compare it, as in `x != 0`")
    return value


def select(cx: Context, test: Value, a: Operand, b: Operand, what: str) -> Value:
    if a.value.dtype == b.value.dtype and (a.value.dtype.kind in ("bool", "uint") or a.value.dtype.is_fp8):
        return apply(cx, "select", [test, a.value, b.value], a.value.dtype)
    check_number(cx, a, what)
    check_number(cx, b, what)
    values = widths.patterns_as_written([a.value, b.value])
    args, dtype, held = _unify(cx, "select", values)
    return _keep_bits(cx, "select", values, apply(cx, "select", [test, *args], dtype, held), test)


def calculate(cx: Context, fn: str, *values: Value | int) -> Value:
    """For the checker's own arithmetic, on operands that are known to suit."""
    operands = [Operand(cx.integer(value) if isinstance(value, int) else value, cx.site.span) for value in values]
    return operate(cx, fn, operands, f"`{fn}`")


def integer_scalar(cx: Context, operand: Operand, what: str) -> Value:
    """As an index."""
    if isinstance(operand.value, Tile) or operand.value.dtype.kind not in ("int", "uint"):
        help = "convert it with `i32(x)`" if operand.value.dtype.is_float else None
        if isinstance(operand.value, Tile):
            help = "one element of a tile is `t[i, j]`, and the subscript `pick(t)` selects by all of them"
            if operand.value.dtype == BOOL:
                help = "a mask chooses values, as in `where(mask, a, b)`"
        raise cx.error(f"{what} must be an integer scalar, but {operand.described}", help, operand.span)
    return convert(cx, operand.value, cx.index)


def constant_integer(cx: Context, operand: Operand, what: str) -> int:
    value = integer_scalar(cx, operand, what)
    if isinstance(value, Constant):
        return int(value.number)
    cx.ask_for_extents(value, cx.site_at(operand.span))
    help = "constants are literals, names from `@autotune` or `@const`, and `let`s of arithmetic on them"
    raise cx.error(f"{what} must be a constant, but {operand} is known only at run time", help, operand.span)
