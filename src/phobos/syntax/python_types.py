"""Turns Python's annotations into the language's types, in both styles."""

from __future__ import annotations

import ast
import builtins
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from phobos.diagnostics import CompileError, Span
from phobos.syntax import tree
from phobos.syntax.python_expressions import ExpressionReader, listed
from phobos.syntax.python_values import (
    MISSING,
    ArrayType,
    TypeName,
)

_FORMS = 'a type is like `float`, `int`, `ph.f16` or `Annotated[ph.Tensor, ph.f32, "M N"]`'


class TypeReader(ExpressionReader):
    def without_none(self, node: ast.expr) -> ast.expr | None:
        """The `T` of `T | None` or `Optional[T]`, or None if the type is not optional."""
        match node := self.unquoted(node):
            case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)) | ast.BinOp(ast.Constant(None), ast.BitOr(), inner):
                return inner
            case ast.Subscript() if self.outside(node.value) is typing.Optional:
                return node.slice
        return node if _optional_part(self.aliased(node)) else None

    def aliased(self, node: ast.expr) -> Any:
        found = self.outside(node)
        return found.__value__ if type(found).__name__ == "TypeAliasType" else found

    def type(self, node: ast.expr, size: Callable[[Any], tree.Expr], is_parameter: bool = False) -> tree.Type:
        found = self.any_type(node, size)
        if found.kind != "scalar" and not found.sizes and not is_parameter:
            raise CompileError(found.span, f"a {found.kind} needs at least one axis", 'give it the size `"1"`')
        return found

    def any_type(self, node: ast.expr, size: Callable[[Any], tree.Expr]) -> tree.Type:
        """`size` reads a size, which is Python's tree or, in a type made outside the function, a value."""
        node = self.unquoted(node)
        if (metadata := self.annotated(node)) is not None:
            return self.annotated_type(node, metadata, size)
        span, sizes = self.span(node), []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
            cure = 'a tensor parameter may be `| None`, and a name such as `"T"` stands for any element type'
            raise self.refusal(node, "this choice of types", cure)
        if isinstance(named := self.outside(node), type) and issubclass(named, TypeName):
            example = f'write it as in `Annotated[ph.{named.__name__}, ph.f32, "M N"]`'
            raise CompileError(span, f"a {named.kind} has an element type and then its sizes", example)
        found = self.array_type(node)
        if found is None and isinstance(node, ast.Subscript) and (found := self.array_type(node.value)):
            sizes = listed(node.slice)
        if found is None:
            return tree.Type(span, "scalar", self.element(node, span))
        if found.element is None or bool(sizes) == bool(found.sizes):
            example = f"write it as in `ph.{found.kind}[ph.f32][M, N]`"
            raise CompileError(span, f"a {found.kind} has an element type and then its sizes", example)
        if sizes and isinstance(sizes[0], ast.Tuple) and not sizes[0].elts:  # `ph.tensor[ph.f32][()]`
            sizes = []
        given = [size(self.unquoted(item)) for item in sizes] or [size(_at(node, item)) for item in found.sizes]
        kind: Any = found.kind
        return tree.Type(span, kind, self.element(found.element, span), tuple(given))

    def annotated(self, node: ast.expr) -> tuple[Any, ...] | None:
        """What stands in the brackets of `Annotated[..]`, or of an alias for one."""
        if isinstance(node, ast.Subscript) and self.outside(node.value) is Annotated:
            return tuple(map(self.evaluated, listed(node.slice)))
        found = self.aliased(node)
        found = _optional_part(found) or found
        return typing.get_args(found) if typing.get_origin(found) is Annotated else None

    def evaluated(self, node: ast.expr) -> Any:
        """A part of `Annotated[..]`, which is plain Python, such as an f-string."""
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        values = {
            name: self.links.captured.read((self.definition, name), self.definition.reader(name)) for name in names
        }
        known = {name: value for name, value in values.items() if value is not MISSING}
        try:
            return eval(compile(ast.Expression(node), self.definition.source.name, "eval"), known)
        except Exception as error:
            cure = 'a name for a type or a size goes in quotes, as in `Annotated[ph.Tensor, "T", "M N"]`'
            raise CompileError(self.span(node), f"`{self.text(node)}` has no value: {error}", cure) from None

    def annotated_type(self, node: ast.expr, parts: tuple[Any, ...], size: Callable[[Any], tree.Expr]) -> tree.Type:
        self.links.is_typed = True
        span = self.span(node)
        match parts:
            case (type() as array, element, str(shape)) if issubclass(array, TypeName):
                sizes = tuple(size(self.size_in(node, text)) for text in shape.split())
                return tree.Type(span, array.kind, self.element(element, span), sizes)
            case (builtins.int | builtins.float | builtins.bool, element):
                return tree.Type(span, "scalar", self.element(element, span))
        forms = 'write it as in `Annotated[ph.Tensor, ph.f32, "M N"]`, or `Annotated[int, ph.i32]` for a scalar'
        raise CompileError(span, f"`{span.text}` is not a type of a kernel", forms)

    def size_in(self, annotation: ast.expr, text: str) -> ast.expr:
        size = _at(annotation, text)
        if isinstance(size, ast.Tuple) or (isinstance(size, ast.Constant) and not isinstance(size.value, int)):
            cure = 'only spaces separate axes, so a formula has none, as in `"2*D N"`'
            raise CompileError(self.span(annotation), f"`{text}` is not a size", cure)
        return size

    def array_type(self, node: ast.expr) -> ArrayType | None:
        if isinstance(found := self.outside(node), ArrayType):
            return found
        if isinstance(node, ast.Subscript) and isinstance(found := self.outside(node.value), ArrayType):
            return found[node.slice] if found.element is None else None
        return None

    def element(self, given: Any, span: Span) -> tree.Name:
        value = given
        if isinstance(given, ast.expr):
            span, given = self.span(given), self.unquoted(given)
            named = self.outside(given)
            value = named if isinstance(named, type) else self.expression(given)
        if value is float or value is int:
            return self.word(span, "f32" if value is float else "i64")
        if isinstance(value, type) and value is not bool:
            raise CompileError(span, f"`{span.text}` is not a type of a kernel", _FORMS)
        value = tree.Name(span, value) if isinstance(value, str) else value
        value = value if isinstance(value, tree.Expr) else self.literal(span, value)
        if not isinstance(value, tree.Name):
            raise CompileError(span, f"`{span.text}` is not a type", _FORMS)
        return value

    def unquoted(self, node: ast.expr) -> ast.expr:
        return _at(node, node.value) if isinstance(node, ast.Constant) and isinstance(node.value, str) else node

    def given(self, node: Any, value: Any) -> tree.Expr:
        """A decorator's argument, in which a string is a name or an expression."""
        return self.expression(_at(node, value))


def _optional_part(found: Any) -> Any:
    """The `T` of a value `T | None`."""
    parts = typing.get_args(found) if typing.get_origin(found) is typing.Union else ()
    others = [part for part in parts if part is not type(None)]
    return others[0] if len(parts) == 2 and len(others) == 1 else None


def _at(place: Any, value: Any) -> ast.expr:
    """A value as Python's tree, placed where it was given. A string is read as source."""
    node: Any = ast.Constant(value)
    if isinstance(value, str):
        with suppress(SyntaxError, ValueError):  # or it stays a string, which is neither a number nor a type
            node = ast.parse(value.strip(), mode="eval").body
    for part in ast.walk(node):
        ast.copy_location(part, place)
    return node
