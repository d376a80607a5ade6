"""`unpack`, `pack` and `bitcast`, which are written out as reshapes, shifts and masks.

    t             [R, n]        words
    reshape       [R, n, 1]
    >> and &      [R, n, 8]     by 4 * iota along the new axis
    reshape       [R, 8 * n]

So the lowering sees what an author would write by hand, and keeps each word's fields in the thread that has the word.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import SSAValue

from phobos.check import axes, tiles, views
from phobos.check.arithmetic import Operand, apply, convert, readable, settle
from phobos.check.calls import Builtin, Call
from phobos.check.context import Context
from phobos.check.values import Computed, Tile, Value, describe, shape_text
from phobos.check.widths import as_word
from phobos.dtypes import BOOL, F32, F64, I8, I32, I64, U8, U16, U32, DType
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.types import dtype_of
from phobos.syntax import tree

F4E2M1 = DType("f4e2m1", "float", 4)  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with either sign
FIELDS = {
    field.name: field
    for field in (
        *(DType(f"u{bits}", "uint", bits) for bits in (1, 2, 4)),
        *(DType(f"i{bits}", "int", bits) for bits in (2, 4)),
        F4E2M1,
    )
}
_BITS = {8: U8, 16: U16, 32: I32, 64: I64}  # by width, an integer type to carry any type's bits


def _word_type(dtype: DType) -> DType:
    """What words of this type are computed in."""
    return I64 if dtype.bits == 64 else I32


def _with(build: Builder, fn: str, value: SSAValue, number: float) -> SSAValue:
    return build.elementwise(fn, value, build.constant(number, dtype_of(value)))


@frozen
class _Fields:
    """How the words of a tile divide along an axis, which counts from the first."""

    word: DType
    field: DType
    shape: tuple[int, ...]  # of the words
    axis: int

    @property
    def count(self) -> int:
        return self.word.bits // self.field.bits

    @property
    def unpacked_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.shape[self.axis] * self.count, *self.shape[self.axis + 1 :])

    @property
    def new_axis(self) -> int:
        """Counted from the last."""
        return self.axis - len(self.shape)

    def split(self, build: Builder, tile: SSAValue, size: int) -> SSAValue:
        return build.reshape(tile, (*self.shape[: self.axis + 1], size, *self.shape[self.axis + 1 :]))

    def first_bits(self, build: Builder) -> SSAValue:
        places = _with(build, "mul", build.iota(self.new_axis, self.count), self.field.bits)
        return build.convert(places, _word_type(self.word))

    def extract(self, build: Builder, words: SSAValue) -> SSAValue:
        """The fields of the words, as `i32`. A float's code is given as an unsigned number."""
        wide = _word_type(self.word)
        words, first = build.convert(self.split(build, words, 1), wide), self.first_bits(build)
        if self.field.kind == "int":  # up to the top and down again, which spreads the sign
            rest = wide.bits - self.field.bits
            raised = build.elementwise("shl", words, build.elementwise("sub", build.constant(rest, wide), first))
            fields = _with(build, "shr", raised, rest)
        else:
            fields = _with(build, "and", build.elementwise("shr", words, first), 2**self.field.bits - 1)
        return build.reshape(build.convert(fields, I32), self.unpacked_shape)

    def join(self, build: Builder, fields: SSAValue) -> SSAValue:
        """Packs the low bits of the fields into words. They land in different places, so a sum joins them."""
        fields = build.convert(self.split(build, fields, self.count), _word_type(self.word))
        placed = build.elementwise("shl", _with(build, "and", fields, 2**self.field.bits - 1), self.first_bits(build))
        return build.reshape(build.convert(build.reduce("sum", placed, self.new_axis), self.word), self.shape)


def _field(call: Call) -> DType:
    name = call.entities[1]
    if not isinstance(name, str) or name not in FIELDS:
        help = f"the fields are {', '.join(f'`{field}`' for field in FIELDS)}"
        if isinstance(name, DType):
            help = f"for whole bytes, write `bitcast(t, {name})`"
        elif isinstance(name, str):
            help = tree.suggestion(name, FIELDS) or help
        raise call.cx.error(f"{call} takes a type of field second, but {call.text(1)} is {describe(name)}", help)
    return FIELDS[name]


def _unpacked(cx: Context, tile: Computed, field: DType, axis: int) -> Computed:
    fields = _Fields(tile.held, field, tiles.own_shape(cx, tile), axis)
    views.check_tile_size(cx, fields.unpacked_shape)
    return Computed(I32, I32, fields.unpacked_shape, fields.extract(cx.builder, tile.ssa))


def _packed(call: Call, codes: Computed, field: DType, word: DType, axis: int) -> Computed:
    cx, count = call.cx, word.bits // field.bits
    shape = list(tiles.own_shape(cx, codes))
    if shape[axis] % count:
        given = f"{call.text(0)} is {shape_text(codes.shape)}"
        message = f"{call} joins {count} elements into one of {word.bits} bits, but {given}"
        raise cx.error(message, f"make axis {axis} a multiple of {count} long")
    shape[axis] //= count
    return Computed(word, word, tuple(shape), _Fields(word, field, tuple(shape), axis).join(cx.builder, codes.ssa))


def _unpack(call: Call) -> Value:
    cx, operand, field = call.cx, call.tile(0), _field(call)
    if operand.value.dtype.kind not in ("int", "uint"):
        raise cx.error(f"{call} takes integers, but {operand.described}", "`bitcast(x, i32)` gives a float's bits")
    tile = tiles.compute(cx, settle(cx, operand.value))
    codes = _unpacked(cx, tile, field, axes.one(call, tile.shape, default=-1))
    return apply(cx, "from_e2m1", [codes], F32) if field.is_float else codes


def _integer_codes(build: Builder, numbers: SSAValue, field: DType) -> SSAValue:
    dtype, low = dtype_of(numbers), -(2 ** (field.bits - 1)) if field.kind == "int" else 0
    if dtype == BOOL:
        return build.elementwise("select", numbers, build.constant(1, I32), build.constant(0, I32))
    if dtype.is_float:
        numbers = build.elementwise("round", build.convert(numbers, F64 if dtype == F64 else F32))
    whole = build.convert(numbers, I64 if dtype in (I64, U32) else I32)
    return _with(build, "min", _with(build, "max", whole, low), low + 2**field.bits - 1)


def _e2m1_codes(build: Builder, numbers: SSAValue) -> SSAValue:
    """A magnitude m has the code 2m up to 2, then m + 2 up to 4, and then m / 2 + 4: always the least of the three.

    Each is added to a number whose last place is 1, which rounds it to nearest even and leaves it in the low bits.
    """
    dtype, bits, anchor = (F64, I64, 2.0**52) if dtype_of(numbers) == F64 else (F32, I32, 2.0**23)
    numbers = _with(build, "min", build.convert(numbers, dtype), 6)  # which a NaN becomes too, whatever its sign
    size, least = build.elementwise("abs", numbers), build.constant(anchor + 7, dtype)
    for slope, start in (2, 0), (1, 2), (0.5, 4):
        least = build.elementwise("min", _with(build, "add", _with(build, "mul", size, slope), anchor + start), least)
    sign = _with(build, "and", _with(build, "shr", build.elementwise("bitcast", numbers, dtype=bits), bits.bits - 4), 8)
    return build.elementwise("or", build.elementwise("bitcast", least, dtype=bits), sign)


def _pack(call: Call) -> Value:
    cx, operand, field, word = call.cx, call.tile(0), _field(call), call.dtype(2)
    if word.kind not in ("int", "uint"):
        raise cx.error(f"{call} makes integers, but is given the type `{word}`", "name one such as `u8` or `i32`")
    tile = tiles.compute(cx, settle(cx, operand.value))
    if field.is_float and tile.dtype != BOOL:
        codes = _e2m1_codes(cx.builder, tile.ssa)
    else:
        codes = _integer_codes(cx.builder, tile.ssa, field)
        codes = _with(cx.builder, "mul", codes, 2) if field.is_float else codes
    return _packed(call, replace(tile, ssa=codes), field, word, axes.one(call, tile.shape, default=-1))


def _same_width(cx: Context, value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else apply(cx, "bitcast", [value], dtype)


def resized(call: Call, operand: Operand, dtype: DType) -> Value:
    """A tile's bytes as elements of another width."""
    cx, source = call.cx, operand.value.dtype
    value = _same_width(cx, settle(cx, operand.value), _BITS[source.bits])
    tile = tiles.compute(cx, value)
    last = len(tile.shape) - 1
    if dtype.bits < source.bits:
        bits = convert(cx, _unpacked(cx, tile, U32 if dtype.bits == 32 else _BITS[dtype.bits], last), _BITS[dtype.bits])
    else:
        bits = _packed(call, tile, tile.dtype, _BITS[dtype.bits], last)
    return _same_width(cx, bits, dtype)


def _bitcast(call: Call) -> Value:
    cx, operand, dtype = call.cx, call[0], call.entities[1]
    if not isinstance(dtype, DType):
        help = f"write `unpack(t, {dtype})`" if isinstance(dtype, str) and dtype in FIELDS else None
        raise cx.error(f"the second argument of `bitcast` is a type, but {call.text(1)} is {describe(dtype)}", help)
    value = as_word(settle(cx, operand.value), False)
    if value.dtype == cx.index and not isinstance(value, Tile):  # an index has lost its element's width
        value = convert(cx, value, {8: I8, 16: U16, 32: I32}.get(dtype.bits, value.dtype))
    if BOOL in (dtype, value.dtype):
        help = "write `x != 0` for a `bool`, and `where(c, 1, 0)` or `pack(c, u1, u8)` for a number"
        raise cx.error(f"`bitcast` takes and gives numbers, but {operand.described}, and the type is `{dtype}`", help)
    if value.dtype.bits != dtype.bits and not isinstance(value, Tile):
        message = f"{operand.described}, of {value.dtype.bits} bits, and `{dtype}` has {dtype.bits}"
        raise cx.error(message, f"`bitcast` keeps the width of a scalar; `{dtype}(x)` converts the value")
    if value.dtype.bits != dtype.bits:
        return resized(call, replace(operand, value=value), dtype)
    return readable(cx, _same_width(cx, value, dtype))


BUILTINS = (
    Builtin(
        "bitcast(x: Value, to: DType) -> Int",
        "The same bits as another type. For a tile, another width rescales the last axis.",
        _bitcast,
    ),
    Builtin(
        "unpack(t: Tile, field: DType, *, axis: int = ...) -> Tile",
        "Each integer as its fields, lowest bits first, along an axis that is the last by default.",
        _unpack,
    ),
    Builtin(
        "pack(t: Tile, field: DType, to: DType, *, axis: int = ...) -> Tile",
        "Rounds and saturates the elements to fields, and joins those into integers: the reverse of `unpack`.",
        _pack,
    ),
)
