"""Turns Python's expressions and annotations into the language's."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import numbers
import operator
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from phobos.diagnostics import CompileError, Span
from phobos.limits import MAX_EXPANSION, MAX_NESTING
from phobos.syntax import tree
from phobos.syntax.python_values import MISSING, ArrayType, Captured, Definition, Field, Helper, Word

# `/.` is `/` that refuses two integers, and `//` is `/` that refuses floats.
OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/.", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "&&", ast.Or: "||", ast.USub: "-", ast.Not: "!", ast.Invert: "~"},
}
_OPTIONS = {"over": "over", "width": "width", "from_": "from", "xor": "xor", "up": "up", "down": "down"}
_SAME_IN_PYTHON = ("min", "max", "abs", "round", "pow", "sum", "any", "all", "print", "range", "bool")
_HAVE_EFFECTS = ("atomic_add", "atomic_cas", "fetch_add", "fetch_max", "load_acquire")
_REFUSALS: dict[type, tuple[str, str | None]] = {
    ast.IfExp: ("`a if c else b`", "write `ph.where(c, a, b)`, or an `if` statement"),
    ast.Lambda: ("`lambda`", "define a function with `@ph.fn`"),
    ast.NamedExpr: ("`:=`", "assign in a statement of its own"),
    ast.JoinedStr: ("an f-string", 'write `print("label", x)`'),
    ast.Starred: ("`*`", "list the arguments one by one"),
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set, ast.Dict), ("a Python container", "a tile holds several values")),
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), ("a comprehension", "write a `for` loop")
    ),
}
_CURES = {
    "program_id": "this CTA's position is `ph.ctx.block.x`, `.y` or `.z`",
    "num_programs": "the grid's size is `ph.ctx.blocks.x`, `.y` or `.z`",
    "load": "read a slice, as in `X[at:+TILE]`; it is masked for you",
    "arange": "a position within a tile is `ph.iota(axis)`, and a slice needs none",
    "zeros": "declare the tile, as in `total: ph.tile[ph.f32][R, C] = 0.0`",
    "constexpr": "declare constants with `@ph.const(NAME=value)` or `@ph.autotune(NAME=[..])`",
    "shape": "write `ph.extent(x, axis)`",
    "len": "write `ph.extent(x, 0)`",
    "T": "write `ph.transpose(x)`, or use `ph.dot_t`",
    **dict.fromkeys(("to", "astype", "float"), "the types are `ph.f32`, `ph.f16` and so on, and `ph.f32(x)` converts"),
    "int": "the types are `ph.i32`, `ph.i64` and so on, and `ph.i32(x)` converts",
}


@dataclass
class Links:
    """What the functions of one program have in common."""

    reserved: frozenset[str] = frozenset()  # names that a `@ph.fn` may not go by
    captured: Captured = field(default_factory=Captured)
    helpers: dict[Helper, str] = field(default_factory=dict)
    other_names: set[str] = field(default_factory=set)  # of variables, and of the language

    def name_of(self, helper: Helper) -> str:
        if helper not in self.helpers:
            name = helper.definition.node.name
            while name in self.reserved or name in self.helpers.values():
                name += "_"
            self.helpers[helper] = name
        return self.helpers[helper]


class ExpressionReader:
    def __init__(self, definition: Definition, links: Links) -> None:
        self.definition, self.links, self.span = definition, links, definition.span
        self.scopes: list[set[str]] = [set()]
        self.assigned = {
            node.id: node
            for node in reversed(list(ast.walk(definition.node)))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        self.depth = 0

    def refusal(self, node: Any, what: str, help: str | None = None) -> CompileError:
        return CompileError(self.span(node), f"{what} has no counterpart in a kernel", help)

    def text(self, node: Any) -> str:
        return self.span(node).text

    def visible(self, name: str) -> bool:
        return any(name in scope for scope in self.scopes)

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
            case ast.Name(id=name) if not self.visible(name) and name not in self.assigned:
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
            case ast.Call(keywords=[]) if _is_pure(function := self.outside(node.func)):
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
            if number < 0 or str(number) == "-0.0":
                return tree.Unary(span, "-", self.literal(span, -number))
            if isinstance(number, int) and number >= 2**64:
                raise CompileError(span, "this integer does not fit in 64 bits")
            return self.word(span, "inf") if number == math.inf else tree.Constant(span, number)
        name = getattr(value, "__name__", "")
        if name in _SAME_IN_PYTHON and value is getattr(builtins, name):
            return self.word(span, name)
        text = span.text
        if hasattr(value, "__dlpack__"):
            raise CompileError(span, f"`{text}` is an array from outside the kernel", "pass it as a parameter")
        if inspect.isroutine(value) or inspect.isclass(value):
            cure = "call what `ph` offers, or a function of your own under `@ph.fn`"
            raise CompileError(span, f"`{text}` is Python's, and a kernel cannot run it", _CURES.get(name, cure))
        if hasattr(value, "prepare"):
            raise CompileError(span, f"`{text}` is a kernel, and cannot be called by another", "make it a `@ph.fn`")
        kind = "None" if value is None else f"of type {type(value).__name__}"
        raise CompileError(span, f"`{text}` is {kind}, and a kernel can use only numbers from Python")

    def expression(self, node: ast.expr) -> tree.Expr:
        span = self.span(node)
        if (value := self.outside(node)) is not MISSING:
            return self.literal(span, value)
        match node:
            case ast.Constant(value=value):
                return self.literal(span, value)
            case ast.Name(id=name):
                if name in self.assigned and not self.visible(name):
                    raise self.unassigned(node)
                return tree.Name(span, name)
            case ast.Attribute(attr=name):
                if isinstance(node.value, ast.Name) and not self.visible(node.value.id):
                    raise CompileError(self.span(node.value), f"unknown name `{node.value.id}`")
                raise self.refusal(node, f"`.{name}`", _CURES.get(name, "built-ins are functions, as in `ph.exp(x)`"))
            case ast.UnaryOp(op=ast.UAdd()):
                return self.inner(node.operand)
            case ast.UnaryOp():
                return tree.Unary(span, OPERATORS[type(node.op)], self.inner(node.operand))
            case ast.BinOp(op=ast.MatMult()):
                return tree.Call(span, self.word(span, "dot"), (self.inner(node.left), self.inner(node.right)))
            case ast.BinOp(op=ast.Pow()):
                if (value := self.constant(node)) is MISSING:
                    raise self.refusal(node, "`**`", "write `x * x`, or `ph.pow(x, y)` for a positive `x`")
                return self.literal(span, value)
            case ast.BinOp():
                return self.chain(node)
            case ast.BoolOp(values=[first, *rest]):
                steps = [self.step(left, node.op, right) for left, right in zip(node.values, rest, strict=False)]
                return tree.Binary(span, self.inner(first), tuple(steps))
            case ast.Compare():
                return self.comparison(node)
            case ast.Call():
                return self.call(node)
            case ast.Subscript():
                return tree.Subscript(span, self.inner(node.value), tuple(map(self.subscript, _listed(node.slice))))
        raise self.refusal(node, *_REFUSALS.get(type(node), (f"`{self.text(node)}`", None)))

    def inner(self, node: ast.expr) -> tree.Expr:
        with self.nested(node):
            return self.expression(node)

    def unassigned(self, node: ast.Name) -> CompileError:
        first = self.assigned[node.id]
        notes = ((self.span(first), "it is assigned here"),)
        if first.lineno >= node.lineno:
            return CompileError(self.span(node), f"`{node.id}` is used before it is assigned", notes=notes)
        message = f"`{node.id}` lives only in the block that first assigns it"
        return CompileError(self.span(node), message, "give it a first value before that block", notes)

    def step(self, left: ast.expr, op: ast.AST, right: ast.expr) -> tree.Step:
        """Python keeps no position for an operator, so it is sought between the two sides."""
        span, before = self.span(right), self.span(left)
        if type(op) not in OPERATORS:
            raise self.refusal(right, "`is`" if isinstance(op, ast.Is | ast.IsNot) else "`in`", "compare with `==`")
        start = before.column - 1 + before.length if before.line == span.line else 0
        between = span.source.line(span.line)[start : span.column - 1]
        if sign := between.strip("() \t"):
            span = Span(span.source, span.line, start + between.index(sign) + 1, len(sign))
        return tree.Step(span, OPERATORS[type(op)], self.inner(right))

    def chain(self, node: ast.BinOp) -> tree.Expr:
        """`a * b + c` is one node, as it is in the other spelling. A bracket starts another."""
        links = [node]
        while (
            isinstance(left := links[-1].left, ast.BinOp)
            and type(left.op) in OPERATORS
            and (left.lineno, left.col_offset) == (node.lineno, node.col_offset)
        ):
            links.append(left)
        first = self.inner(links[-1].left)
        return tree.Binary(self.span(node), first, tuple(self.step(n.left, n.op, n.right) for n in reversed(links)))

    def comparison(self, node: ast.Compare) -> tree.Expr:
        span, sides = self.span(node), [node.left, *node.comparators]
        first, *rest = (
            tree.Binary(span, self.inner(left), (self.step(left, op, right),))
            for left, op, right in zip(sides, node.ops, sides[1:], strict=False)
        )
        repeated = [part for later in rest for part in tree.walk(later.first)]
        if len(repeated) > MAX_EXPANSION:  # each chain inside another doubles it
            message = f"the middle of this chain of comparisons expands to more than {MAX_EXPANSION:,} nodes"
            raise CompileError(span, message, "give it a name first")
        for part in repeated:
            if isinstance(part, tree.Call) and part.callee.name in _HAVE_EFFECTS:
                message = f"in the middle of a chain of comparisons, `{part.callee.name}` would happen twice"
                raise CompileError(part.span, message, "give its result a name first")
        return tree.Binary(span, first, tuple(tree.Step(span, "&&", later) for later in rest)) if rest else first

    def subscript(self, node: ast.expr) -> tree.Expr | tree.Range:
        span = self.span(node)
        if isinstance(node, ast.Constant) and node.value in (None, ...):
            raise self.refusal(node, f"`{self.text(node)}`", "give every axis a subscript; `:` is a whole axis")
        if not isinstance(node, ast.Slice):
            return self.inner(node)
        if node.step:
            raise CompileError(self.span(node.step), "a slice takes no step")
        start, end = (self.inner(bound) if bound else None for bound in (node.lower, node.upper))
        first = node.upper  # Python reads `s:+n * 2` as `s : (+n) * 2`
        while isinstance(first, ast.BinOp):
            first = first.left
        if isinstance(first, ast.UnaryOp) and isinstance(first.op, ast.UAdd):
            return tree.Range(span, start or tree.Constant(span, 0), length=end)
        return tree.Range(span, start, end)

    def call(self, node: ast.Call) -> tree.Expr:
        span, target = self.span(node), self.outside(node.func)
        if _is_pure(target) and (value := self.constant(node)) is not MISSING:
            return self.literal(span, value)
        callee = self.expression(node.func)
        if not isinstance(callee, tree.Name):
            raise CompileError(callee.span, f"`{self.text(node.func)}` cannot be called")
        args: list[Any] = [self.inner(arg) for arg in node.args]
        options, named = [], {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise self.refusal(keyword, "`**`", "list the arguments one by one")
            if keyword.arg in _OPTIONS and not isinstance(target, Helper):
                options.append(tree.Option(self.span(keyword), _OPTIONS[keyword.arg], self.inner(keyword.value)))
            else:
                named[keyword.arg] = self.inner(keyword.value)
        if named or (isinstance(target, Helper) and target.definition.function.__defaults__):
            try:
                bound = _bind(getattr(target, "__wrapped__", lambda *args: None), args, named)
            except TypeError as error:
                raise CompileError(span, f"`{self.text(node.func)}` cannot be called like this: {error}") from None
            if isinstance(target, Helper):
                bound.apply_defaults()
            args = [arg if isinstance(arg, tree.Expr) else self.literal(span, arg) for arg in bound.args]
        return tree.Call(span, callee, tuple(args), tuple(options))

    def type(self, node: ast.expr, size: Callable[[Any], tree.Expr]) -> tree.Type:
        """`size` reads a size, which is Python's tree or, in a type made outside the function, a value."""
        node = self.unquoted(node)
        span, sizes = self.span(node), []
        found = self.array_type(node)
        if found is None and isinstance(node, ast.Subscript) and (found := self.array_type(node.value)):
            sizes = _listed(node.slice)
        if found is None:
            return tree.Type(span, "scalar", self.element(node, span))
        if found.element is None or bool(sizes) == bool(found.sizes):
            example = f"write it as in `ph.{found.kind}[ph.f32][M, N]`"
            raise CompileError(span, f"a {found.kind} has an element type and then its sizes", example)
        given = [size(self.unquoted(item)) for item in sizes] or [size(_at(node, item)) for item in found.sizes]
        kind: Any = found.kind
        return tree.Type(span, kind, self.element(found.element, span), tuple(given))

    def array_type(self, node: ast.expr) -> ArrayType | None:
        if isinstance(found := self.outside(node), ArrayType):
            return found
        if isinstance(node, ast.Subscript) and isinstance(found := self.outside(node.value), ArrayType):
            return found[node.slice] if found.element is None else None
        return None

    def element(self, given: Any, span: Span) -> tree.Name:
        value = given
        if isinstance(given, ast.expr):
            span, value = self.span(given), self.expression(self.unquoted(given))
        value = tree.Name(span, value) if isinstance(value, str) else value
        value = value if isinstance(value, tree.Expr) else self.literal(span, value)
        if not isinstance(value, tree.Name):
            forms = "a type is like `ph.f32`, `ph.tensor[ph.f32][M, N]` or `ph.tile[ph.f32][R, C]`"
            raise CompileError(span, f"`{span.text}` is not a type", forms)
        return value

    def unquoted(self, node: ast.expr) -> ast.expr:
        return _at(node, node.value) if isinstance(node, ast.Constant) and isinstance(node.value, str) else node

    def given(self, node: Any, value: Any) -> tree.Expr:
        """A decorator's argument, in which a string is a name or an expression."""
        return self.expression(_at(node, value))


_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: lambda a, b: math.pow(a, b) if abs(b) > 64 else a**b,
}


def _at(place: Any, value: Any) -> ast.expr:
    """A value as Python's tree, placed where it was given. A string is read as source."""
    node: Any = ast.Constant(value)
    if isinstance(value, str):
        with suppress(SyntaxError, ValueError):  # or it stays a string, which is neither a number nor a type
            node = ast.parse(value.strip(), mode="eval").body
    for part in ast.walk(node):
        ast.copy_location(part, place)
    return node


def _bind(function: Callable[..., Any], args: list[Any], named: dict[str, Any]) -> inspect.BoundArguments:
    """To the function's parameters, or to those of the first of its overloads that fits. Options are left out."""
    errors = []
    for form in typing.get_overloads(function) or [function]:
        signature = inspect.signature(form)
        positional = [found for found in signature.parameters.values() if found.kind != found.KEYWORD_ONLY]
        try:
            return signature.replace(parameters=positional).bind(*args, **named)
        except TypeError as error:
            errors.append(error)
    raise errors[0]


def _listed(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) and node.elts else [node]


def _is_pure(function: Any) -> bool:
    return function is float or (inspect.isbuiltin(function) and function.__module__ == "math")


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return MISSING
