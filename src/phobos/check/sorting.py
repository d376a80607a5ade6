"""`sort`, `argsort` and `take`, on any axis of a tile."""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import SSAValue

from phobos.check import arithmetic, axes, tiles, views
from phobos.check.calls import Builtin, Call, by_name
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Entity, Scalar, Tile, Tuple, Value, View, shape_text
from phobos.dtypes import BF16, BOOL, F8E8M0, I32, I64, U32
from phobos.ir.tile import sorting
from phobos.limits import MAX_SORTED_TILES


def _settled(call: Call, position: int) -> Computed:
    """A half is rounded to its type first, so that what is equal in the result was also equal as a key."""
    value = call.tile(position).value
    return replace(tiles.compute(call.cx, value, value.dtype), wide=None)


def _sorted(cx: Context, keys: Computed, axis: int, order: str, kept: int) -> tuple[Computed, Computed]:
    """The first `kept` keys along an axis that counts from the first, and their positions."""
    shape = tuple(kept if at == axis else size for at, size in enumerate(tiles.own_shape(cx, keys)))
    if keys.shape[axis] == 1:
        return keys, Computed(I32, I32, shape, cx.builder.fill(0, I32, shape))
    signed = cx.builder.convert(keys.ssa, BF16) if keys.held == F8E8M0 else keys.ssa  # a float's key has a sign bit
    op = sorting.sort(cx.builder, signed, axis - len(shape), order, kept)
    ordered = replace(keys, shape=shape, ssa=cx.builder.convert(op.keys, keys.held))
    return ordered, Computed(I32, I32, shape, op.positions)


def _sorted_whole(call: Call) -> tuple[Computed, Computed, int]:
    keys = _settled(call, 0)
    axis = axes.one(call, keys.shape, default=-1)
    order = "descending" if axes.flag(call, "descending") else "ascending"
    return *_sorted(call.cx, keys, axis, order, tiles.own_shape(call.cx, keys)[axis]), axis - len(keys.shape)


def sort(call: Call) -> Entity:
    keys, positions, axis = _sorted_whole(call)
    found = [keys]
    for at in range(1, len(call)):
        shape, operand = tiles.own_shape(call.cx, keys), call.tile(at)
        joint = arithmetic.joint_shape(call.cx, shape, arithmetic.shape_of(operand.value)) or ()
        if joint != (1,) * (len(joint) - len(shape)) + shape:
            own = shape_text(arithmetic.shape_of(operand.value))
            message = f"{call} moves {operand} with its keys, but it is {own} and {call.text(0)} is {shape_text(shape)}"
            raise call.cx.error(message, "give the values the shape of the keys")
        dtype = operand.value.dtype
        source = tiles.filled(call.cx, operand, dtype, shape, "the keys")
        moved = sorting.take(call.cx.builder, source, positions.ssa, axis, in_range=True)
        found.append(Computed(dtype, dtype, shape, moved))
    return Tuple(tuple(found)) if found[1:] else keys


def argsort(call: Call) -> Value:
    return _sorted_whole(call)[1]


def sort_method(call: Call) -> Tuple:
    """As in PyTorch, it also gives the positions."""
    return Tuple(_sorted_whole(call)[:2])


def take(call: Call) -> Value:
    cx, source, given = call.cx, _settled(call, 0), call[1]
    if given.value.dtype.kind not in ("int", "uint"):
        raise cx.error(f"the positions of {call} must be integers, but {given.described}")
    own = tiles.own_shape(cx, source)
    axis = axes.one(call, own, default=-1) - len(own)
    lines = tuple(1 if at == axis else own[at] for at in range(-len(own), 0))
    wanted = tiles.own_shape(cx, given.value) if isinstance(given.value, Tile) else ()
    if isinstance(given.value, Tile) and not wanted:  # only `iota` makes it a tile
        wanted = own
    joint = arithmetic.joint_shape(cx, lines, wanted)
    if joint is None:
        message = f"{call.text(0)} is {shape_text(own)} and {given} is {shape_text(wanted)}, which differ"
        raise cx.error(f"{message} on another axis than {axis + len(own)}", "on those, sizes are equal or 1")
    shape = tuple(size for size in joint if isinstance(size, int))
    positions = _from_the_start(cx, tiles.filled(cx, given, given.value.dtype, shape, "the result"), own[axis], given)
    return replace(source, shape=shape, ssa=sorting.take(cx.builder, source.ssa, positions, axis))


def _from_the_start(cx: Context, positions: SSAValue, size: int, given: arithmetic.Operand) -> SSAValue:
    """As `i32`, with negative ones counted from the end. What is out of range stays so."""
    build = cx.builder
    if given.value.dtype in (I64, U32):
        positions = build.elementwise("min", build.convert(positions, I64), build.constant(size, I64))
        positions = build.elementwise("max", positions, build.constant(-size - 1, I64))
    positions = build.convert(positions, I32)
    is_negative = build.elementwise("lt", positions, build.constant(0, I32))
    wrapped = build.elementwise("add", positions, build.constant(size, I32))
    return build.elementwise("select", is_negative, wrapped, positions)


def largest(call: Call) -> Tuple:
    operand = call.tile(0)
    arithmetic.check_number(call.cx, operand, str(call))
    tile, rows, cols = call.matrix(operand, operand.value.dtype)
    kept = min(cols, call.constant(1, "the count of elements to keep"))
    return Tuple(_sorted(call.cx, replace(tile, shape=(rows, cols), wide=None), 1, "numbers_first", kept))


def store_first(call: Call) -> None:
    cx, view, source = call.cx, call.entities[0], call.tile(1)
    if not isinstance(view, View) or not views.is_tensor(view):
        raise cx.error("one output has a run-time length, so both must be slices of tensors")
    masked = views.windowed(cx, view, None)
    length = arithmetic.shape_of(source.value)[-1]
    tiles.store(cx, replace(masked, shape=(*view.shape[:-1], length)), source, call.text(0))


def is_constant(call: Call) -> Value:
    """If it would be with some extents fixed, a launch fixes them."""
    value = call[0].value
    if isinstance(value, Scalar):
        call.cx.wanted_extents.update(value.form.extents or ())
    return Constant(BOOL, BOOL, int(isinstance(value, Constant)))


_OPTIONS = "axis: int = ..., descending: bool = ..."
BUILTINS = by_name(
    Builtin(
        f"sort(*tiles: Tile, {_OPTIONS}) -> Any",
        "The first tile in stable order along an axis, NaN being the largest. Further tiles move with it, in a tuple.",
        sort,
        longest_list=MAX_SORTED_TILES,
    ),
    Builtin(f"argsort(keys: Tile, *, {_OPTIONS}) -> Tile", "The `i32` positions that `sort` takes keys from.", argsort),
    Builtin(
        "take(t: Tile, idx: Value, *, axis: int = ...) -> Tile",
        "The elements at the positions `idx` along an axis. -1 is the last, and one out of range gives 0.",
        take,
    ),
    Builtin("_largest(t: Tile, k: int) -> Any", "Up to `k` of each row, with NaN last, and their columns.", largest),
    Builtin("_store_first(y: Tile, t: Tile) -> None", "As much of `t` as `y` has room for.", store_first, writes=True),
    Builtin("_is_constant(x: Value) -> Int", "Whether `x` is known while compiling.", is_constant),
)

_METHOD_OPTIONS = "axis: int = ..., descending: bool = ..., *, dim: int = ..., stable: bool = ..."
METHODS = by_name(
    Builtin(
        f"sort(x: Tile, {_METHOD_OPTIONS}) -> tuple[Tile, Tile]", "In stable order, and the positions.", sort_method
    ),
    Builtin(f"argsort(x: Tile, {_METHOD_OPTIONS}) -> Tile", "The `i32` positions of a stable sort.", argsort),
    Builtin("take_along_dim(x: Tile, indices: Value, axis: int = ..., *, dim: int = ...) -> Tile", "`ph.take`.", take),
)
