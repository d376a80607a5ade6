"""Types, `ctx` and the other names that are not called."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from phobos.contract import GRID_AXES
from phobos.syntax.python_values import ArrayType, Field, Method, Word

if TYPE_CHECKING:
    from phobos.lang.tiles import Tile

__all__ = ["DType", "bf16", "bool", "ctx", "f8e4m3", "f8e5m2", "f16", "f32", "f64", "i8", "i32", "i64", "inf", "let"]
__all__ += ["tensor", "tile", "u8", "u16", "u32", "unroll", "var"]
__all__ += ["f4e2m1", "f8e8m0", "i2", "i4", "i16", "u1", "u2", "u4"]
__all__ += ["static_range"]

F = TypeVar("F", bound=Callable[..., Any])
Scalar = TypeVar("Scalar", int, float)
Element = TypeVar("Element", int, float, builtins.bool)


def declared(function: F) -> F:
    """The word of the language with this name, signature and description."""
    return cast(F, functools.update_wrapper(Word(function.__name__), function))


def python_only(function: F) -> F:
    """The same for a function that `.ph` files lack."""
    return cast(F, functools.update_wrapper(Method(function.__name__), function))


@declared
def unroll(count: int, iterations: range) -> range:
    """In `for i in ph.unroll(4, range(..))`, puts `count` copies of the body in each iteration."""
    return iterations


@declared
def static_range(*bounds: int) -> range:
    """In `for i in ph.static_range(..)`, writes the loop out while compiling, so that `i` is a constant."""
    return range(*bounds)


class DType(Word, Generic[Element]):
    """An element type. Calling it converts a tile, or a scalar, which type checkers then take for an `Element`."""

    if TYPE_CHECKING:

        @overload
        def __call__(self, x: float, /) -> Element: ...
        @overload
        def __call__(self, x: Tile, /) -> Tile: ...
        def __call__(self, x: Any, /) -> Any: ...


f16: DType[float] = DType("f16")
bf16: DType[float] = DType("bf16")
f32: DType[float] = DType("f32")
f64: DType[float] = DType("f64")
f8e4m3: DType[float] = DType("f8e4m3")
f8e5m2: DType[float] = DType("f8e5m2")
f8e8m0: DType[float] = DType("f8e8m0")
i8: DType[int] = DType("i8")
i16: DType[int] = DType("i16")
i32: DType[int] = DType("i32")
i64: DType[int] = DType("i64")
u8: DType[int] = DType("u8")
u16: DType[int] = DType("u16")
u32: DType[int] = DType("u32")
bool: DType[builtins.bool] = DType("bool")
# The fields of `unpack` and `pack`
u1: DType[int] = DType("u1")
u2: DType[int] = DType("u2")
u4: DType[int] = DType("u4")
i2: DType[int] = DType("i2")
i4: DType[int] = DType("i4")
f4e2m1: DType[float] = DType("f4e2m1")
inf = cast(float, Word("inf"))

tensor: Any = ArrayType("tensor")
"""Device memory, as a parameter: `ph.tensor[ph.f32][M, N]`."""
tile: Any = ArrayType("tile")
"""An array that the CTA owns, of constant sizes: `ph.tile[ph.f32][R, C]`."""
let: Any = Word("let")
"""`x: ph.let = e` names a value that cannot be reassigned. Of a slice it is a view."""
var: Any = Word("var")
"""`x: ph.var = e` or `x: ph.var[TYPE] = e` declares a variable. Of a slice it is a copy."""


class Axes(Field):
    def __init__(self, group: str) -> None:
        super().__init__(group)
        self.x = cast(int, Field(f"{group}.x"))
        self.y = cast(int, Field(f"{group}.y"))
        self.z = cast(int, Field(f"{group}.z"))

    def __getitem__(self, axis: int) -> int:
        """On one of six axes, of which x, y and z are the first three."""
        return cast(int, Field(f"{self.path}.{GRID_AXES[axis]}"))


class Context:
    block = Axes("block")
    """This CTA's position in the grid."""
    blocks = Axes("blocks")
    """The grid's size."""
    threads = cast(int, Field("threads"))
    warps = cast(int, Field("warps"))
    lanes = cast(int, Field("lanes"))
    thread = cast(int, Field("thread"))
    warp = cast(int, Field("warp"))
    lane = cast(int, Field("lane"))


ctx = Context()
