"""Declares what only Python has: a tile's methods and attributes, and functions such as `ph.zeros`.

The tree has `x.f(a)` as a call of `.f` on `x` and `a`. A function of one `x`, such as `exp`, is a method as it is.
"""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import partial

from phobos.check import (
    arithmetic,
    builtins,
    composites,
    dots,
    elementwise,
    folds,
    rearranging,
    shapes,
    sorting,
    tiles,
    tuples,
    whole_tiles,
)
from phobos.check.arithmetic import Operand, operate
from phobos.check.calls import Builtin, Call, by_name
from phobos.check.context import Context
from phobos.check.values import Function, Value, Variable, describe
from phobos.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, DType
from phobos.limits import MAX_RANK
from phobos.syntax import habits, tree


def _dtype(call: Call) -> DType:
    entity = call.entities[0]
    if not isinstance(entity, Value | Variable):
        raise call.cx.error(f"{call.text(0)} is {describe(entity)}, which has no element type")
    return entity.dtype


def _to(dtype: DType | None, call: Call) -> Value:
    """As a conversion, but a `bool` converts too."""
    cx, operand, dtype = call.cx, call[0], dtype or call.dtype(1)
    if dtype == BOOL and operand.value.dtype != BOOL:
        return operate(cx, "ne", [operand, Operand(cx.integer(0), operand.span)], str(call))
    value = operand.value if dtype == BOOL else folds.as_number(cx, operand.value)
    return elementwise.conversion(dtype, replace(call, entities=(value,)))


def _clamp(call: Call) -> Value:
    result = call[0]
    for bound, fn in ("min", "max"), ("max", "min"):
        if (position := call.position(bound)) is not None:
            result = Operand(operate(call.cx, fn, [result, call[position]], str(call)), result.span)
    return result.value


def _masked_fill(call: Call) -> Value:
    kept, mask, fill = call[0], call[1], call[2]
    arithmetic.check_shapes(call.cx, [kept, mask, fill])
    return arithmetic.select(call.cx, arithmetic.condition(call.cx, mask, str(call)), fill, kept, str(call))


def _clone(call: Call) -> Value:
    return tiles.settled(call.cx, call[0].value)


def _fold(name: str, doc: str, handler: partial[Value]) -> Builtin:
    parameters = "x: Tile, axis: Axes = ..., keepdims: bool = ..., *, dim: Axes = ..., keepdim: bool = ..."
    return Builtin(f"{name}({parameters}) -> Folded", f"{doc} along `axis`, or of all elements.", handler)


def _along(name: str, doc: str, handler: partial[Value]) -> Builtin:
    return Builtin(f"{name}(x: Tile, axis: int = ..., *, dim: int = ...) -> Tile", f"{doc} along `axis`.", handler)


def _running(name: str, what: str, kind: str) -> Builtin:
    signature = f"{name}(x: Tile, axis: int = ..., *, dim: int = ..., reverse: bool = ...) -> Tile"
    return Builtin(signature, f"The inclusive running {what} along `axis`.", partial(folds.running, kind))


_TYPES = {"float": F32, "half": F16, "bfloat16": BF16, "double": F64, "int": I32, "long": I64, "bool": BOOL}
CONVERSIONS = frozenset(f".{name}" for name in ("to", "type_as", *_TYPES))

ATTRIBUTES = by_name(
    Builtin("T(x: Tile) -> Tile", "`[R, C]` as `[C, R]`.", whole_tiles.transpose),
    Builtin("mT(x: Tile) -> Tile", "`T` of each matrix in a batch.", dots.transpose_each),
    Builtin("shape(x: Tile) -> tuple[int, ...]", "The size of each axis. A point keeps its axis.", shapes.shape),
    Builtin("ndim(x: Tile) -> int", "The count of axes.", shapes.rank),
    Builtin("dtype(x: Tile) -> DType", "The type of the elements.", _dtype),
)

# Both `x.sum(axis=1)` and `ph.sum(x, axis=1)`. `Folded` is a tile if an axis is given, and else a scalar.
FOLDS = by_name(
    _fold("sum", "The sum, in at least 32 bits,", partial(folds.fold, "sum")),
    _fold("prod", "The product, in at least 32 bits,", partial(folds.fold, "prod")),
    _fold("mean", "The mean, in at least `f32`,", partial(folds.mean)),
    _fold("max", "The largest, ignoring NaN,", partial(folds.fold, "max")),
    _fold("amax", "The largest, ignoring NaN,", partial(folds.fold, "max")),
    _fold("min", "The smallest, ignoring NaN,", partial(folds.fold, "min")),
    _fold("amin", "The smallest, ignoring NaN,", partial(folds.fold, "min")),
    _fold("argmax", "The `i32` position of the first largest", partial(folds.position_of, "max")),
    _fold("argmin", "The `i32` position of the first smallest", partial(folds.position_of, "min")),
    _fold("any", "Whether any holds", partial(folds.vote, "any")),
    _fold("all", "Whether all hold", partial(folds.vote, "all")),
    _running("cumsum", "sum, in at least 32 bits,", "sum"),
    _running("cumprod", "product, in at least 32 bits,", "prod"),
    _running("cummax", "maximum, ignoring NaN,", "max"),
    _along("softmax", "The softmax, in `f32`,", partial(folds.softmax, False)),
    _along("log_softmax", "The logarithm of the softmax, in `f32`,", partial(folds.softmax, True)),
)

METHODS = by_name(
    Builtin("to(x: Tile, dtype: DType) -> Tile", "Converts the elements. A `bool` gives 0 or 1.", partial(_to, None)),
    *(Builtin(f"{name}(x: Tile) -> Tile", f"`to(ph.{to})`.", partial(_to, to)) for name, to in _TYPES.items()),
    Builtin("pow(x: Tile, exponent: Value) -> Tile", "`x ** exponent`.", lambda c: elementwise.power(c.cx, c[0], c[1])),
    Builtin("type_as(x: Tile, other: Tile) -> Tile", "`to(other.dtype)`.", lambda c: _to(_dtype(c.reordered(1)), c)),
    *(
        Builtin(f"{name}(x: Tile, min: Value = ..., max: Value = ...) -> Tile", "Held within the bounds.", _clamp)
        for name in ("clamp", "clip")
    ),
    Builtin("masked_fill(x: Tile, mask: Value, value: Value) -> Tile", "`value` where `mask` holds.", _masked_fill),
    Builtin("clone(x: Tile) -> Tile", "The same values.", _clone),
    Builtin("contiguous(x: Tile) -> Tile", "The same values.", _clone),
    Builtin("size(x: Tile, dim: int = ...) -> Any", "The size of one axis, or `shape`.", shapes.size),
    Builtin("numel(x: Tile) -> int", "The count of elements.", shapes.count),
    Builtin("t(x: Tile) -> Tile", "Another name for `T`.", whole_tiles.transpose),
    Builtin("transpose(x: Tile, dim0: int, dim1: int) -> Tile", "Swaps two axes.", shapes.swap_axes),
    *(
        Builtin(
            f"{name}(x: Tile, *shape: Axes) -> Tile",
            "In another shape; one size may be -1.",
            shapes.reshape,
            longest_list=MAX_RANK,
        )
        for name in ("reshape", "view")
    ),
    Builtin("permute(x: Tile, *dims: Axes) -> Tile", "With these axes.", rearranging.permute, longest_list=MAX_RANK),
    Builtin("flip(x: Tile, axis: Axes = ..., *, dim: Axes = ...) -> Tile", "Reversed along `axis`.", rearranging.flip),
    Builtin("flatten(x: Tile, start_dim: int = ..., end_dim: int = ...) -> Tile", "These axes as one.", shapes.flatten),
    Builtin("unsqueeze(x: Tile, dim: int) -> Tile", "With a new axis of size 1.", shapes.unsqueeze),
    Builtin("squeeze(x: Tile, dim: int = ...) -> Tile", "Without this axis of size 1, or all such.", shapes.squeeze),
    *sorting.METHODS.values(),
    *composites.METHODS.values(),
    Builtin("_unpack(x: Any, count: int) -> Any", "The right side of a tuple assignment.", tuples.unpack),
)

FUNCTIONS = by_name(
    Builtin(
        "zeros(shape: Axes, dtype: DType = ...) -> Tile",
        "A tile of zeros, `f32` by default.",
        partial(shapes.constant_tile, 0),
    ),
    Builtin(
        "ones(shape: Axes, dtype: DType = ...) -> Tile",
        "A tile of ones, `f32` by default.",
        partial(shapes.constant_tile, 1),
    ),
    Builtin("full(shape: Axes, fill_value: float, dtype: DType = ...) -> Tile", "A tile of one value.", shapes.full),
    Builtin(
        "zeros_like(x: Tile, dtype: DType = ...) -> Tile",
        "Zeros, in the shape and type of `x`.",
        partial(shapes.filled_like, 0),
    ),
    Builtin(
        "ones_like(x: Tile, dtype: DType = ...) -> Tile",
        "Ones, in the shape and type of `x`.",
        partial(shapes.filled_like, 1),
    ),
    Builtin(
        "full_like(x: Tile, fill_value: float, dtype: DType = ...) -> Tile",
        "One value, in the shape and type of `x`.",
        partial(shapes.filled_like, None),
    ),
    Builtin(
        "cat(tiles: tuple[Tile, ...] | list[Tile], axis: int = ..., *, dim: int = ...) -> Tile",
        "The tiles, one after another along `axis`, which is 0 by default.",
        rearranging.concat,
    ),
    Builtin(
        "arange(start: int, end: int = ..., step: int = ...) -> Tile",
        "The `i32` numbers of `range(start, end, step)`, or of `range(start)`.",
        shapes.arange,
    ),
)
_ALL = ATTRIBUTES | FOLDS | METHODS | FUNCTIONS


def _functions_of_x(cx: Context) -> dict[str, Builtin | Function]:
    found: dict[str, Builtin | Function] = {n: b for n, b in builtins.BUILTINS.items() if "(x: Value)" in b.signature}
    for name, definition in cx.library.functions.items() if cx.library else ():
        if definition.parameters == ("x",) and isinstance(definition.body, tree.Expr):
            found[name] = Function(definition, in_library=True)
    return {name: function for name, function in found.items() if not name.startswith("_")}


def _signature(builtin: Builtin) -> inspect.Signature:
    declared, parameter = builtin.parameters, inspect.Parameter
    required = len(declared.args) - len(declared.defaults)
    found = [
        parameter(arg.arg, parameter.POSITIONAL_OR_KEYWORD, default=parameter.empty if position < required else None)
        for position, arg in enumerate(declared.args)
    ]
    if declared.vararg:
        found.append(parameter(declared.vararg.arg, parameter.VAR_POSITIONAL))
    return inspect.Signature(
        found + [parameter(arg.arg, parameter.KEYWORD_ONLY, default=None) for arg in declared.kwonlyargs]
    )


def match(cx: Context, node: tree.Call) -> tuple[Builtin | Function, tree.Call, tuple[str, ...]]:
    """What is called, the call with its keywords among its arguments, and the parameter that each of those is for."""
    name = node.callee.name.removeprefix(".")
    callee = replace(node.callee, name=name)
    if name not in _ALL:
        others = _functions_of_x(cx)
        if name not in others:
            help = tree.suggestion(name, [*ATTRIBUTES, *FOLDS, *METHODS, *others], ".", likeness=0.8)
            if name.endswith("_") and not name.startswith("_"):
                help = "no method works in place; assign the result, as in `x = x.exp()` or `x += y`"
            elif name in builtins.BUILTINS or (cx.library and name in cx.library.functions):
                help = f"it is a function: write `ph.{name}(x, ..)`"
            raise cx.error(
                f"a tile has no method `{name}`", help or "write it with operators and what `ph` offers", callee.span
            )
        if node.args[1:] or node.options:
            raise cx.error(f"the method `{name}` takes no arguments", habits.WITHOUT_OPTIONS.get(name), node.span)
        return others[name], replace(node, callee=callee), ()
    try:
        bound = _signature(_ALL[name]).bind(*node.args, **{option.name: option.value for option in node.options})
    except TypeError as error:
        known = ", ".join(_signature(_ALL[name]).parameters)
        raise cx.error(f"`{name}` cannot be called like this: {error}", f"it is `{name}({known})`", node.span) from None
    pairs = [
        (key, arg) for key, given in bound.arguments.items() for arg in (given if isinstance(given, tuple) else [given])
    ]
    return _ALL[name], tree.Call(node.span, callee, tuple(arg for _, arg in pairs)), tuple(key for key, _ in pairs)
