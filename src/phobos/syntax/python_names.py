"""What a name in a kernel spelled in Python stands for: a variable, or a value from outside the function."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import numbers
import operator
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from phobos.diagnostics import CompileError, Span
from phobos.limits import MAX_ITEMS, MAX_NESTING
from phobos.syntax import habits, tree
from phobos.syntax.python_values import (
    MISSING,
    Captured,
    Definition,
    Field,
    Helper,
    Method,
    Word,
)

_SAME_IN_PYTHON = ("min", "max", "abs", "round", "pow", "sum", "any", "all", "print", "range", "bool")
_SAME_IN_MATH = ("sqrt", "exp", "log", "log2", "log1p", "expm1", "sin", "cos", "tanh", "erf", "isnan", "isinf")
_CURES = {
    "program_id": "this CTA's position is `ph.ctx.block.x`, `.y` or `.z`",
    "num_programs": "the grid's size is `ph.ctx.blocks.x`, `.y` or `.z`",
    "load": "read a slice, as in `X[at : at + TILE]`; it is masked for you",
    "constexpr": "a constant is a keyword-only parameter, as in `*, TILE: int = 64`",
    "stack": "give each part a new axis, as in `ph.concat(x[None], y[None], axis=0)`",
    **dict.fromkeys(("empty", "empty_like"), "write `ph.zeros(shape, dtype)`"),
    "einsum": "write it with `@`, `.T` and `.sum(axis=..)`",
    **{theirs: f"write `ph.{ours}`" for theirs, ours in habits.TYPES.items()},
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: lambda a, b: math.pow(a, b) if abs(b) > 64 else a**b,
}


@dataclass
class Links:
    """What the functions of one program have in common."""

    reserved: frozenset[str] = frozenset()  # names that a `@ph.fn` may not go by
    shadowed: frozenset[str] = frozenset()  # names that an inner function may not go by
    binds: bool = False  # a name that is assigned once is a `tree.Bind`
    captured: Captured = field(default_factory=Captured)
    helpers: dict[Helper, str] = field(default_factory=dict)
    other_names: set[str] = field(default_factory=set)  # of variables, and of the language
    words: set[str] = field(default_factory=set)  # of the language alone
    is_typed: bool = False  # the kernel has an `Annotated` type or a keyword-only parameter
    unpacks: bool = False  # it has a tuple assignment

    def name_of(self, helper: Helper) -> str:
        if helper not in self.helpers:
            name = helper.definition.node.name
            while name in self.reserved or name in self.helpers.values():
                name += "_"
            self.helpers[helper] = name
        return self.helpers[helper]


class NameReader:
    def __init__(self, definition: Definition, links: Links) -> None:
        self.definition, self.links, self.span = definition, links, definition.span
        self.scopes: list[set[str]] = [set()]
        self.assigned = first_stores(definition.node)
        self.enclosing: frozenset[str] = frozenset()  # in an inner function, the names of the functions around it
        self.depth = 0

    def refusal(self, node: Any, what: str, help: str | None = None) -> CompileError:
        return CompileError(self.span(node), f"{what} has no counterpart in a kernel", help)

    def text(self, node: Any) -> str:
        return self.span(node).text

    def visible(self, name: str) -> bool:
        return any(name in scope for scope in self.scopes)

    def is_local(self, name: str) -> bool:
        return self.visible(name) or name in self.assigned or name in self.enclosing

    def declare(self, names: Iterable[str]) -> None:
        for name in names:
            self.scopes[-1].add(name)
            self.links.other_names.add(name)

    @contextmanager
    def nested(self, node: Any) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise CompileError(self.span(node), f"more than {MAX_NESTING} levels of nesting")
        yield
        self.depth -= 1

    def outside(self, node: ast.expr) -> Any:
        """The value of a name from outside the function, or of an attribute or an item of one. Else MISSING."""
        read = self.links.captured.read
        match node:
            case ast.Name(id=name) if not self.is_local(name):
                return read((self.definition, name), self.definition.reader(name))
            case ast.Attribute(attr=name) if (owner := self.outside(node.value)) is not MISSING:
                ours = getattr(owner, "__name__", None) == "phobos.lang"
                fixed = ours or type(owner).__module__.startswith("phobos.")
                value = read((id(owner), name), lambda: getattr(owner, name, MISSING), watch=not fixed)
                if value is not MISSING:
                    return value
                if ours and name not in _CURES:
                    return Word(name)  # the library may be another one, and the checker knows its names
                cure = _CURES[name] if ours else tree.suggestion(name, dir(owner))
                raise CompileError(self.span(node), f"`{self.text(node.value)}` has no `{name}`", cure)
            case ast.Subscript() if isinstance(owner := self.outside(node.value), dict | list | tuple):
                key = self.constant(node.slice)
                if (value := read((id(owner), key), lambda: _item(owner, key))) is MISSING:
                    what = "needs a constant subscript" if key is MISSING else f"has no item {key!r}"
                    raise CompileError(self.span(node), f"`{self.text(node.value)}` {what}")
                return value
        return MISSING

    def constant(self, node: ast.expr) -> Any:
        """What Python itself can work out before the kernel is compiled, or MISSING."""
        function: Callable[..., Any]
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub()):
                function, parts = operator.neg, [node.operand]
            case ast.BinOp(op=ast.Pow() | ast.Mult() | ast.Add() | ast.Sub() | ast.Div()):
                function, parts = _ARITHMETIC[type(node.op)], [node.left, node.right]
            case ast.Call(keywords=[]) if is_pure(function := self.outside(node.func)):
                parts = node.args
            case _:
                value = self.outside(node)
                return value if isinstance(value, numbers.Real | str) else MISSING
        values = [self.constant(part) for part in parts]
        if any(value is MISSING for value in values):
            return MISSING
        try:
            return function(*values)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise CompileError(self.span(node), f"`{self.text(node)}` has no value: {error}") from None

    def word(self, span: Span, name: str) -> tree.Name:
        self.links.other_names.add(name)
        self.links.words.add(name)
        return tree.Name(span, name)

    def literal(self, span: Span, value: Any) -> tree.Expr:
        """A Python value, as the language would spell it."""
        if isinstance(value, Word):
            return self.word(span, value.name)
        if isinstance(value, Field):
            return tree.ContextField(span, value.path)
        if isinstance(value, Helper):
            return tree.Name(span, self.links.name_of(value))
        if isinstance(value, str):
            return tree.String(span, value)
        if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):
            return tree.Constant(span, bool(value))
        if isinstance(value, numbers.Real):
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
            if number != number:
                raise CompileError(span, "a NaN cannot be a constant", "pass it as an argument")
            if isinstance(number, int) and abs(number) >= 2**64:
                raise CompileError(span, "this integer does not fit in 64 bits")
            if number < 0 or str(number) == "-0.0":
                return tree.Unary(span, "-", self.literal(span, -number))
            return self.word(span, "inf") if number == math.inf else tree.Constant(span, number)
        if type(value) is tuple:
            _check_tuple_size(span, value)
            return tree.Tuple(span, tuple(self.literal(span, item) for item in value))
        name = getattr(value, "__name__", "")
        if name in _SAME_IN_PYTHON and value is getattr(builtins, name):
            return self.word(span, name)
        if name in _SAME_IN_MATH and value is getattr(math, name):
            return self.word(span, name)
        if type(value).__module__ == "torch" and (ours := habits.TYPES.get(str(value).removeprefix("torch."))):
            return self.word(span, ours)
        text = span.text
        if hasattr(value, "__dlpack__"):
            raise CompileError(span, f"`{text}` is an array from outside the kernel", "pass it as a parameter")
        if inspect.isroutine(value) or inspect.isclass(value):
            raise CompileError(span, f"`{text}` is Python's, and a kernel cannot run it", _in_place_of(name))
        if hasattr(value, "prepare"):
            raise CompileError(span, f"`{text}` is a kernel, and cannot be called by another", "make it a `@ph.fn`")
        if type(value).__name__ == "dtype":
            cure = "the types are `ph.f32`, `ph.f16` and so on"
            raise CompileError(span, f"`{text}` is another library's type", cure)
        kind = "None" if value is None else f"of type {type(value).__name__}"
        raise CompileError(span, f"`{text}` is {kind}, and a kernel can use only numbers from Python")


def _check_tuple_size(span: Span, value: tuple[Any, ...]) -> None:
    """Level by level, since a few lines of Python make a tuple with more items than could ever be counted."""
    level, count = [value], 0
    for _ in range(MAX_NESTING):
        count += sum(map(len, level))
        if count > MAX_ITEMS:
            message = f"`{span.text}` has more than the limit of {MAX_ITEMS:,} items"
            raise CompileError(span, message, "pass them as a tensor")
        level = [item for outer in level for item in outer if type(item) is tuple]
    if level:
        raise CompileError(span, f"`{span.text}` has more than {MAX_NESTING} levels of nesting")


def is_method_name(name: str) -> bool:
    return not name.startswith("_") and callable(getattr(sys.modules["phobos.lang"].Tile, name, None))


def from_pytorch(function: Any) -> Any:
    """What a function of PyTorch is here, if it has the same meaning. `torch.f(x, ..)` is `x.f(..)`, as it is there."""
    if not inspect.isroutine(function) or str(function.__module__).partition(".")[0] != "torch":
        return function
    name = function.__name__
    ours = getattr(sys.modules["phobos.lang"], name, None)
    if name in ("where", "maximum", "minimum", "lerp", "atan2", "copysign") or isinstance(ours, Method):
        return ours
    return Method(name) if is_method_name(name) else function


def _in_place_of(name: str) -> str:
    """The cure for another library's function. Ours of the same name may mean something else, so it is described."""
    if cure := _CURES.get(name) or habits.METHODS.get(name) or habits.FUNCTIONS.get(name):
        return cure
    if is_method_name(name) and not hasattr(sys.modules["phobos.lang"], name):
        return f"write `x.{name}(..)`"
    ours = getattr(sys.modules["phobos.lang"], name, None)
    if not isinstance(ours, Word):
        return "call what `ph` offers, or a function of your own under `@ph.fn`"
    if not hasattr(ours, "__wrapped__"):
        return f"write `ph.{name}`"
    first, *_ = typing.get_overloads(ours.__wrapped__) or [ours.__wrapped__]
    parameters = ", ".join(inspect.signature(first).parameters)
    return f"write `ph.{name}({parameters})`. {str(ours.__doc__).splitlines()[0]}"


def stores(function: ast.FunctionDef | ast.Lambda) -> Iterator[tuple[str, Any]]:
    """Each place where the function assigns a name or defines a function, outside its inner functions."""
    pending = list(ast.iter_child_nodes(function))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif not isinstance(node, ast.Lambda):
            pending += ast.iter_child_nodes(node)


def first_stores(function: ast.FunctionDef | ast.Lambda) -> dict[str, Any]:
    return dict(sorted(stores(function), key=lambda store: store[1].lineno, reverse=True))


def is_pure(function: Any) -> bool:
    return function is float or (inspect.isbuiltin(function) and function.__module__ == "math")


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return MISSING
