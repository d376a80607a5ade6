"""What a kernel spelled in Python can name outside itself, and how such a name is looked up."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Annotated, Any, ClassVar, Literal, NoReturn

from phobos.diagnostics import CompileError, Error, Span
from phobos.frozen import frozen
from phobos.syntax.source import make_source

MISSING: Any = object()


class Word:
    """A name of the language: a built-in, a function of the library or an element type."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **named: Any) -> Any:
        raise Error(f"`{self!r}` means something only inside a `@ph.kernel` or a `@ph.fn`")

    def __repr__(self) -> str:
        return f"ph.{self.name}"


class Method(Word):
    """A function that only Python has, such as `ph.zeros`. The checker knows it among the methods."""


class TypeName:
    """The base of `ph.Tile` and `ph.Tensor`, which stand first in an `Annotated` type."""

    kind: ClassVar[Literal["tile", "tensor"]]


@frozen
class Field:
    """A field of `ctx`, such as `block.x`."""

    path: str


@frozen
class ArrayType:
    """`ph.tensor` or `ph.tile`, which takes its element type and then its sizes."""

    kind: str
    element: Any = None
    sizes: tuple[Any, ...] = ()

    def __getitem__(self, item: Any) -> ArrayType:
        if self.element is None:
            return replace(self, element=item)
        return replace(self, sizes=item if isinstance(item, tuple) else (item,))

    def __or__(self, other: Any) -> Any:
        """So that Python can evaluate the annotation `.. | None`."""
        return Annotated[Any, self] | other

    __ror__ = __or__


@frozen
class Tuned:
    """What `ph.tuned` gives."""

    values: tuple[Any, ...]


@frozen
class Decoration:
    """An attribute, with the values that its decorator was given."""

    name: str
    args: tuple[Any, ...]
    named: Mapping[str, Any]


@frozen
class Decorated:
    function: Any
    attributes: tuple[Decoration, ...]


class Definition:
    """A Python function's text, taken when it is defined, since its file may change before its first use."""

    def __init__(self, function: Any, decorator: str) -> None:
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            raise CompileError(None, f"`@ph.{decorator}` goes on a function made by `def`, not on {function!r}")
        self.function, code = function, function.__code__
        try:
            lines, self._start = inspect.findsource(code)
        except OSError:
            raise CompileError(
                None,
                f"Python has not kept the source of `{code.co_name}`",
                "define it in a file or a notebook's cell, outside `%%time`, or use `phobos.parse`",
            ) from None
        self.source = make_source("".join(lines), code.co_filename)
        self._text = "".join(inspect.getblock(lines[self._start :]))
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # A closure leaves out the names that only annotations use.
        wanted = set(re.findall(r"\w+", self._text)) - {*code.co_varnames, *code.co_freevars}
        frame: Any = sys._getframe()
        while frame and not any(constant is code for constant in frame.f_code.co_consts):
            frame = frame.f_back
        enclosing = frame.f_locals if frame and frame.f_locals is not function.__globals__ else {}
        self._enclosing = {name: enclosing[name] for name in wanted if name in enclosing}

    @functools.cached_property
    def node(self) -> ast.FunctionDef:
        indented = self._text[:1].isspace()
        # The text keeps its line numbers, and an indented one needs a block to stand in.
        before = "\n" * (self._start - 1) + "if 1:\n" if indented else "\n" * self._start
        stale = CompileError(None, f"{self.source.name} has changed since it was imported", "import it again")
        try:
            node: Any = ast.parse(before + self._text).body[0]
        except SyntaxError:
            raise stale from None
        node = node.body[0] if indented else node
        if isinstance(node, ast.AsyncFunctionDef):
            raise CompileError(self.span(node), "`async` has no counterpart in a kernel")
        if not isinstance(node, ast.FunctionDef) or node.name != self.function.__code__.co_name:
            raise stale
        return node

    @functools.cached_property
    def _lines(self) -> list[str]:
        return ["", *[""] * self._start, *self._text.split("\n")]

    def span(self, node: Any) -> Span:
        """Python counts columns in bytes."""
        line = self._lines[node.lineno].encode()
        start = len(line[: node.col_offset].decode(errors="ignore"))
        end = len(line[: node.end_col_offset if node.end_lineno == node.lineno else None].decode(errors="ignore"))
        return Span(self.source, node.lineno, start + 1, max(1, end - start))

    def reader(self, name: str) -> Callable[[], Any]:
        """Gives the value that the name has outside the function, or MISSING."""
        if name in self._cells:
            return functools.partial(_contents, self._cells[name])
        if name in self._enclosing:
            return functools.partial(self._enclosing.get, name)
        return functools.partial(self.function.__globals__.get, name, getattr(builtins, name, MISSING))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Helper:
    """A function under `@ph.fn`."""

    def __init__(self, function: Any, uses: tuple[str, ...]) -> None:
        self.definition, self.uses = Definition(function, "fn"), uses
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise Error(f"`{self.definition.function.__name__}` is a `@ph.fn`, so only a kernel can call it")


class Captured:
    """The outside values that a program was built from. It is stale once one of them has changed."""

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[Callable[[], Any], Any]] = {}

    def read(self, key: Any, reader: Callable[[], Any], watch: bool = True) -> Any:
        value = reader()
        if watch and not inspect.ismodule(value):
            self._seen[key] = reader, value
        return value

    def stale(self) -> bool:
        for reader, value in self._seen.values():
            now = reader()
            if now is value:
                continue
            if not (type(now) is type(value) and isinstance(now, numbers.Number) and now == value):
                return True
        return False
