"""What an expression or a name stands for while a kernel is checked.

Scalars are computed where they stand. Elementwise code on tiles is only described, and `tiles` emits it
once the shape around it is known: that is what `iota`, slices of run-time length and runs depend on.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from xdsl.ir import SSAValue

from phobos.check.forms import Form
from phobos.diagnostics import CompileError, Span
from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.syntax import tree


@frozen
class Site:
    """A place in the author's own code, with the calls that led there."""

    span: Span
    notes: tuple[tuple[Span, str], ...] = ()
    prefix: str = ""  # names the library function, when `span` is a call of one
    statement: int = 0  # numbers the statements as they are checked

    def error(self, message: str, help: str | None = None, kind: type[CompileError] = CompileError) -> CompileError:
        return kind(self.span, self.prefix + message, help, self.notes)


@frozen(eq=False)
class Value:
    dtype: DType  # as the language has it
    held: DType  # as the IR has it: a half-precision result stays in `f32` until it is assigned or converted


@frozen(eq=False)
class Constant(Value):
    number: int | float
    digits: float | None = None  # of a float literal, or of arithmetic on literals: the value in `f64`
    misfit: Site | None = None  # a literal that only an `f64` can hold
    is_word: bool = False  # `widths` explains these
    is_pattern: bool = False
    from_i64: bool = False
    whole: int | None = None  # of an integer literal, or of arithmetic on literals: the value at 64 bits


@frozen(eq=False)
class Scalar(Value):
    ssa: SSAValue
    form: Form
    is_word: bool = False  # `widths` explains these two
    from_i64: bool = False


Size = int | Scalar


@frozen(eq=False)
class Tile(Value):
    shape: tuple[Size, ...]  # with the language's rank; empty if only `iota` makes it a tile


@frozen(eq=False)
class Computed(Tile):
    ssa: SSAValue
    wide: Computed | None = None  # the same in 64 bits, if it is a sum of `i32` elements
    points: frozenset[int] = frozenset()  # as a view's, if it is read from a variable


@frozen(eq=False)
class Mapped(Tile):
    """An elementwise function, not emitted yet."""

    fn: str
    args: tuple[Value, ...]
    site: Site
    wide: Mapped | None = None  # the same in 64 bits, if it is on `i32` tiles and has 64-bit scalars
    from_i64: bool = False  # `widths` explains these three
    is_exact: bool = False
    is_hashed: bool = False


@frozen(eq=False)
class Iota(Tile):
    axis: int
    site: Site


@frozen
class Window:
    """The edges at which a view's slices are masked, as positions in its memory."""

    lows: tuple[Value, ...]
    highs: tuple[Value, ...]
    fill: Value | None


@frozen(eq=False)
class View(Tile):
    """A slice of a tensor or of a buffer, not read yet. It has an offset and a size for each axis of the memory."""

    memory: SSAValue
    offsets: tuple[Value, ...]
    name: str
    site: Site
    writable: bool = True
    masked: bool = False  # its own slices may reach outside it
    window: Window | None = None
    is_element: bool = False  # every subscript was a point, so it reads as a scalar
    long_axes: frozenset[int] = frozenset()  # given as `start :+ length`, with a length so long that the sum may wrap
    picks: Mapping[int, Computed] = field(default_factory=dict)  # for each picked axis, its positions in the memory
    steps: Mapping[int, int] = field(default_factory=dict)  # for each axis whose step is not 1
    points: frozenset[int] = frozenset()  # the axes, from the last as -1, that a point has left with size 1
    row_axis: int | None = None  # if it stands for a matrix, whose rows are this axis and whose columns the last


@dataclass(eq=False)
class Variable:
    """A scalar or a tile whose value the IR carries from assignment to assignment."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    ssa: SSAValue
    key: Hashable  # the same in every attempt at the kernel
    mutable: bool = True
    typed: bool = False  # its declaration gives the type
    is_word: bool = False  # a scalar that is only ever given words
    from_i64: bool = False  # see `widths`
    known: Value | None = None  # of a scalar that nothing assigns: its value, which may be a constant
    buffer: View | None = None  # a copy of a tile that never changes, for subscripts to read
    points: frozenset[int] = frozenset()  # of the slices that its first value came from


@frozen(eq=False)
class Function:
    definition: tree.FunctionDef
    in_library: bool
    scope: ChainMap[str, Binding] | None = None  # where an inner function was defined. Others see their caller's names.


@frozen
class Tuple:
    """It exists only while compiling, and its items are already computed."""

    items: tuple[Entity, ...]


@frozen
class Absent:
    """An optional tensor that is None in this variant, or an extent that only it has."""

    tensor: str
    is_extent: bool = False


Entity = Value | Variable | Function | Tuple | Absent | DType | str


@frozen
class Binding:
    entity: Entity
    span: Span  # of the declaration, or of the argument that a function's parameter stands for
    fixed: str | None = None  # why the name cannot be assigned, as in "a `let`"
    is_argument: bool = False
    by_value: bool = False  # an argument that is neither a name nor a slice
    is_unknown: bool = False  # its declaration is wrong, so `entity` means nothing


def has_axes(entity: Entity) -> TypeGuard[Tile | Variable]:
    """Whether it is a tile, a tensor or a slice with a shape of its own, and not one element."""
    is_element = isinstance(entity, View) and entity.is_element
    return isinstance(entity, Tile | Variable) and bool(entity.shape) and not is_element


def is_place(entity: Entity) -> TypeGuard[View | Variable]:
    """Whether it has axes, and stands for where they are stored."""
    return has_axes(entity) and isinstance(entity, View | Variable)


def retyped(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else replace(value, dtype=dtype)


def shape_text(shape: tuple[Size, ...]) -> str:
    def size_text(size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        names = [atom.name if scale == 1 else "?" for atom, scale in size.form.terms]
        return names[0] if len(names) == 1 and not size.form.constant else "?"

    return f"[{', '.join(map(size_text, shape))}]"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def describe(entity: Entity) -> str:
    """As in "`x` is ..."."""
    if isinstance(entity, Absent):
        return f"an extent of only `{entity.tensor}`, which is None here" if entity.is_extent else "None here"
    if isinstance(entity, Tuple):
        return f"a tuple of {counted(len(entity.items), 'value')}"
    if isinstance(entity, Function | DType | str):
        return "a function" if isinstance(entity, Function) else "a type" if isinstance(entity, DType) else "a string"
    article = "a" if entity.dtype.name[0] in "bu" else "an"
    if has_axes(entity):
        return f"{article} `{entity.dtype}` tile of shape {shape_text(entity.shape)}"
    return f"{article} `{entity.dtype}` {'tile' if isinstance(entity, Iota | Mapped) else 'scalar'}"
