"""Operators and conversions: which type they give, which type they compute in, and how shapes broadcast."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from phobos.check import maxima, widths
from phobos.check.constants import fold
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Mapped, Scalar, Size, Tile, Value, describe, retyped, shape_text
from phobos.diagnostics import Span
from phobos.dtypes import BOOL, F16, F32, I32, I64, U32, DType
from phobos.frozen import frozen
from phobos.ir.builder import wrap
from phobos.ir.tile.functions import FUNCTIONS, PASSING_OVER_NAN

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
# The low bits of their results do not depend on the high bits of their operands.
_MODULAR = frozenset({"add", "sub", "mul", "and", "or", "xor", "select"})
_F16_OVERFLOW = 65520  # the least number that rounds to infinity


@frozen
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
        is_hashed = dtype == I32 and widths.gives_hash(fn, args)
        return Mapped(dtype, held, shape, fn, tuple(args), cx.site, is_hashed=is_hashed)
    result = _apply_to_scalars(cx, fn, args, dtype, held)
    keeps_bits = held == I64 or (held == cx.index and fn != "convert")
    return widths.as_from_i64(result, keeps_bits and widths.gives_i64(fn, args))


def _apply_to_scalars(cx: Context, fn: str, args: Sequence[Value], dtype: DType, held: DType) -> Value:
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
    if form in cx.named_sizes and dtype == held:
        return cx.named_sizes[form]
    return Scalar(dtype, held, cx.builder.elementwise(fn, *map(cx.ssa, args), dtype=held), form)


def convert(cx: Context, value: Value, dtype: DType) -> Value:
    """The value in `dtype`, and held in it. Any extra precision that it had goes into the one rounding."""
    if widths.is_word(value) and value.held == I32 and (dtype.is_float or dtype == I64):
        value = apply(cx, "convert", [value], U32)
    if isinstance(value, Computed) and dtype.is_short and value.dtype == dtype != value.held:
        message = f"a sum of `{dtype}` elements is an `{dtype}`, and here it wraps beyond {2 ** (dtype.bits - 1) - 1}"
        cx.warn(cx.site, "overflow", message, "convert the elements before they are added, as in `rowsum(i32(t))`")
    if dtype.is_half:
        maxima.note_rounding(cx, value)
    if dtype == F16 and isinstance(value, Mapped):
        _warn_of_infinite_masks(cx, value)
    if value.held != dtype:
        return apply(cx, "convert", [value], dtype)
    return retyped(value, dtype)


def _warn_of_infinite_masks(cx: Context, root: Mapped) -> None:
    """`root` is about to be rounded to `f16`."""
    seen, pending = set[Value](), [root]
    while pending:
        part = pending.pop()
        if part in seen or part.fn not in ("select", "add", "sub") or part.site.prefix:
            continue
        seen.add(part)
        pending += [arg for arg in part.args if isinstance(arg, Mapped)]
        for arg in part.args:
            if isinstance(arg, Constant) and arg.dtype.is_float and _F16_OVERFLOW <= abs(arg.number) < math.inf:
                message = f"{arg.number:g} is infinite as an `f16`, so the softmax of a row that it fills is NaN"
                help = "compute in `f32`, or stay within 65504; write `inf` if that is meant"
                cx.warn(part.site, "overflow", message, help)


def with_all_bits(cx: Context, value: Value) -> Value:
    """The 64-bit twin of an exact tile, for a step that would see its high bits."""
    if not (isinstance(value, Mapped) and value.wide and value.is_exact):
        return value
    if value.is_hashed:
        help = "for all 64 bits, convert the tile first, as in `i64(t) * n`; to let it wrap, write `i32(n)`"
        cx.warn(cx.site, "overflow", "an `i32` tile wraps here, although it is computed from an `i64`", help)
        return value
    return value.wide


def as_written(cx: Context, value: Value, is_assigned: bool = False) -> Value:
    """For an `i64` or a float: a constant with the bits that a 32-bit index has dropped.

    Arithmetic that is assigned as it stands wraps, as it would at run time.
    """
    if not isinstance(value, Constant) or value.whole in (None, value.number) or value.is_word:
        return value
    assert value.whole is not None
    if wrap(value.whole, 32) == value.number and (value.is_pattern or value.from_i64 or not is_assigned):
        return Constant(I64, I64, value.whole)
    message = f"this constant wraps at the index's 32 bits, to {value.number}; at 64 bits it is {value.whole}"
    cx.warn(cx.site, "overflow", message, "start from an `i64`, as in `i64(1) << 40`; to let it wrap, write `i32(..)`")
    return value


def _met(cx: Context, fn: str, values: Sequence[Value]) -> list[Value]:
    """The operands of one function. Each has all 64 of its bits if the function or another operand would notice."""
    has_float = I32 not in FUNCTIONS[fn].dtypes or any(value.dtype.is_float for value in values)
    if has_float:
        values = [with_all_bits(cx, value) for value in values]
    # The launcher widens the index for a sum or a product of an `i64` parameter, but for nothing else.
    is_narrowed = fn not in ("add", "sub", "mul", "shl") and not cx.header.index_bits
    if has_float or any(value.dtype == I64 or (is_narrowed and widths.is_from_i64(value)) for value in values):
        values = [as_written(cx, value) for value in values]
    return widths.patterns_as_written(values)


def settle(cx: Context, value: Value) -> Value:
    """The value rounded to its own type."""
    if isinstance(value, Mapped) and value.wide:
        value = replace(value, wide=None, from_i64=False)
    elif isinstance(value, Computed) and value.wide:
        value = replace(value, wide=None)
    return convert(cx, value, value.dtype)


def _promote(cx: Context, value: Value, dtype: DType) -> Value:
    """A conversion that the author did not write. On its way to `i64`, a tile keeps all bits of its scalars."""
    if dtype == I64 and isinstance(value, Mapped | Computed) and value.wide:
        return value.wide
    return convert(cx, value, dtype)


def assignable(cx: Context, source: Operand, dtype: DType) -> Value:
    if (source.value.dtype == BOOL) != (dtype == BOOL):
        if dtype == BOOL:
            raise cx.error(f"{source.described}, which does not convert to `bool`", "compare it, as in `x != 0`")
        raise cx.error(f"{source} is a `bool`, which converts to nothing", "choose a number with `where(c, 1, 0)`")
    value = with_all_bits(cx, source.value) if dtype.is_float else source.value
    if dtype.is_float or dtype == I64:
        value = as_written(cx, value, is_assigned=True)
    if value.dtype.is_short and value.dtype != value.held:  # to assign a sum of bytes to bytes needs no warning
        value = retyped(value, I32)
    value = widths.as_from_i64(widths.as_word(_promote(cx, value, dtype), False), dtype == I64)
    return replace(value, whole=None) if isinstance(value, Constant) else value


def as_index(cx: Context, value: Value) -> Value:
    """An integer parameter or element, once read as a scalar. Other types stay as they are."""
    if value.dtype.kind not in ("int", "uint"):
        return value
    return widths.as_word(convert(cx, value, cx.index), value.dtype == U32)


def as_read(cx: Context, value: Value) -> Value:
    """A scalar parameter or element."""
    return widths.as_from_i64(as_index(cx, value), value.dtype == I64)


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


def _fits(value: Value, dtype: DType) -> bool:
    is_small = isinstance(value, Constant) and wrap(int(value.number), dtype.bits) == value.number
    return is_small or value.held.bits <= dtype.bits


def _unify(cx: Context, fn: str, values: Sequence[Value]) -> tuple[list[Value], DType, DType]:
    """The operands in the type to compute in, with the result's type and that type."""
    dtype = common_type(values)
    held = computed_in(dtype)
    if fn == "select" and all(value.held == dtype for value in values):
        held = dtype
    # `t < 200` must not see -56.
    if dtype.is_short and fn not in _MODULAR and not all(_fits(value, dtype) for value in values):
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
    return _with_twin(result, wide, fn, values)


def _with_twin(result: Mapped, wide: Mapped, fn: str, values: Sequence[Value]) -> Mapped:
    is_exact, is_hashed = widths.gives_exact(fn, values), widths.gives_hash(fn, values)
    from_i64 = any(map(widths.is_from_i64, values))
    return replace(result, wide=wide, from_i64=from_i64, is_exact=is_exact, is_hashed=is_hashed)


def _in_64_bits(cx: Context, fn: str, values: Sequence[Value]) -> Value | None:
    """A function of `i32` tiles that sees high bits, if an operand has a twin that it should take."""
    if not widths.sees_high_bits(fn) or common_type(values) != I32:
        return None
    twins = [with_all_bits(cx, value) for value in values]
    if fn == "div" and isinstance(values[0], Computed) and values[0].wide:  # a mean
        twins[0] = values[0].wide
    if twins == list(values):
        return None
    wide = apply(cx, fn, [convert(cx, value, I64) for value in twins], I64)
    result = convert(cx, wide, I32)
    assert isinstance(result, Mapped) and isinstance(wide, Mapped)
    return _with_twin(result, wide, fn, values)


def _cancelling(cx: Context, fn: str, values: list[Value]) -> list[Value]:
    """The operands, with a half-precision tile rounded where it meets what may be its rounded maximum."""
    if fn in ("exp", "exp2") and (shifted := maxima.shifted_rows(values[0])):
        x, top = shifted
        return [apply(cx, "sub", [convert(cx, settle(cx, x), F32), top], x.dtype, F32)]
    if maxima.are_rounded(cx) and (fn == "sub" or fn in widths.COMPARISONS):
        pairs = zip(values, values[::-1], strict=True)
        return [settle(cx, value) if maxima.may_miss(value, other) else value for value, other in pairs]
    return values


def operate(cx: Context, fn: str, operands: Sequence[Operand], what: str) -> Value:
    """An elementwise function of the author's operands. `what` names it in errors."""
    if not any(operand.value.dtype.is_float for operand in operands):
        fn = PASSING_OVER_NAN.get(fn, fn)
    row = FUNCTIONS[fn]
    check_shapes(cx, operands)
    values = _cancelling(cx, fn, _met(cx, fn, [operand.value for operand in operands]))
    if BOOL in row.dtypes and all(value.dtype == BOOL for value in values):
        return apply(cx, fn, values, BOOL)
    for operand in operands:
        check_number(cx, operand, what)
        if operand.value.dtype.is_float and F32 not in row.dtypes:
            raise cx.error(f"{what} takes integers, but {operand.described}", "`bitcast(x, i32)` gives a float's bits")
    if I32 not in row.dtypes and not any(value.dtype.is_float for value in values):
        if row.keeps_integers:
            return operands[0].value
        values = [convert(cx, value, F32) for value in values]
    if exact := _in_64_bits(cx, fn, values):
        return exact
    args, dtype, held = _unify(cx, fn, values)
    if row.result == "bool":
        return _keep_bits(cx, fn, values, apply(cx, fn, args, BOOL))
    result = apply(cx, fn, args, dtype, held)
    if dtype.is_float:
        return result
    if held == I64 and dtype.is_short:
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
    values = _met(cx, "select", [a.value, b.value])
    args, dtype, held = _unify(cx, "select", values)
    return _keep_bits(cx, "select", values, apply(cx, "select", [test, *args], dtype, held), test)


def calculate(cx: Context, fn: str, *values: Value | int) -> Value:
    """For the checker's own arithmetic, on operands that are known to suit."""
    operands = [Operand(cx.integer(value) if isinstance(value, int) else value, cx.site.span) for value in values]
    return operate(cx, fn, operands, f"`{fn}`")


def integer_scalar(cx: Context, operand: Operand, what: str) -> Value:
    """The operand as an index. It is an error if it is no integer scalar."""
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
