"""Builds the syntax tree of a kernel spelled in Python, and of the functions that it calls."""

from __future__ import annotations

import ast
import itertools
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from phobos.diagnostics import CompileError, Span
from phobos.syntax import tree
from phobos.syntax.headers import DECLARING
from phobos.syntax.python_expressions import OPERATORS, ExpressionReader, Links
from phobos.syntax.python_values import Captured, Decoration, Definition, Helper, Word

_LISTING = ("autotune", "types", "cluster")
_REFUSALS: dict[type, tuple[str, str | None]] = {
    ast.FunctionDef: ("an inner function", "define it outside, with `@ph.fn`"),
    ast.Raise: ("`raise`", "`assert` stops a kernel"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), ("`import`", "import outside the function")),
    **dict.fromkeys((ast.Global, ast.Nonlocal), ("changing an outside name", "a kernel writes only its tensors")),
}


@dataclass(frozen=True)
class Translation:
    program: tree.Program
    captured: Captured
    sizes: dict[str, int]  # the extents that also name an integer outside the kernel


def translate(definition: Definition, attributes: Sequence[Decoration]) -> Translation:
    links = Links()
    try:
        found = _translate(definition, attributes, links)
        # Python tells `relu` from `ph.relu`, and the tree does not. So such a function is given another name.
        if not links.other_names.isdisjoint(links.helpers.values()):
            found = _translate(definition, attributes, Links(frozenset(links.other_names)))
    except RecursionError:
        raise CompileError(definition.span(definition.node), "this is nested too deeply") from None
    return found


def _translate(definition: Definition, attributes: Sequence[Decoration], links: Links) -> Translation:
    reader = _Reader(definition, links)
    kernel, functions = reader.kernel(attributes), {}
    while pending := [(helper, name) for helper, name in links.helpers.items() if name not in functions]:
        for helper, name in pending:
            functions[name] = _Reader(helper.definition, links).function(helper, name)
    return Translation(tree.Program(definition.source, {kernel.name: kernel}, functions), links.captured, reader.sizes)


class _Reader(ExpressionReader):
    def __init__(self, definition: Definition, links: Links) -> None:
        super().__init__(definition, links)
        self.node = definition.node
        self.sizes: dict[str, int] = {}
        self.blocks: list[Sequence[ast.stmt]] = []  # those around the current statement

    def declare(self, names: Iterable[str]) -> None:
        for name in names:
            self.scopes[-1].add(name)
            self.links.other_names.add(name)

    @property
    def name_span(self) -> Span:
        start = self.span(self.node)
        found = re.match(r"def\s+", start.source.line(start.line)[start.column - 1 :])
        return Span(start.source, start.line, start.column + (found.end() if found else 0), len(self.node.name))

    def parameters(self) -> list[ast.arg]:
        listed = self.node.args
        if variable := listed.vararg or listed.kwarg:
            raise self.refusal(variable, "a variable count of parameters")
        if listed.kwonlyargs:
            raise self.refusal(listed.kwonlyargs[0], "a keyword-only parameter")
        return [*listed.posonlyargs, *listed.args]

    def kernel(self, attributes: Sequence[Decoration]) -> tree.KernelDef:
        if self.node.args.defaults:
            cure = "a constant with a default is `@ph.const(NAME=value)`"
            raise self.refusal(self.node.args.defaults[0], "a parameter's default", cure)
        self.declare(name for found in attributes if found.name in DECLARING for name in found.named)
        # A type's bare names are extents, which its other sizes may use too.
        for parameter in self.parameters():
            self.type(self.annotation(parameter), self.extent)
        parameters = tuple(
            tree.ParameterDef(self.span(parameter), parameter.arg, self.type(self.annotation(parameter), self.inner))
            for parameter in self.parameters()
        )
        decorators = list(self.node.decorator_list)
        read = tuple(self.attribute(found, decorators) for found in attributes)
        self.declare(parameter.name for parameter in parameters)
        body = (*self.copies(parameters), *self.block(self.node.body))
        return tree.KernelDef(self.name_span, self.node.name, read, parameters, body)

    def copies(self, parameters: Iterable[tree.ParameterDef]) -> Iterator[tree.Declare]:
        """Python lets a scalar parameter be assigned. In the language, that takes a variable of the same name."""
        targets = [n.targets[0] for n in ast.walk(self.node) if isinstance(n, ast.Assign)]
        targets += [n.target for n in ast.walk(self.node) if isinstance(n, ast.AugAssign)]
        assigned = {target.id for target in targets if isinstance(target, ast.Name)}
        for parameter in parameters:
            if parameter.type.kind == "scalar" and parameter.name in assigned:
                name = tree.Name(parameter.span, parameter.name)
                yield tree.Declare(parameter.span, True, name, None, name)

    def annotation(self, parameter: ast.arg) -> ast.expr:
        if parameter.annotation is None:
            cure = f"write `{parameter.arg}: ph.tensor[ph.f32][N]`, or `{parameter.arg}: ph.f32` for a scalar"
            raise CompileError(self.span(parameter), f"`{parameter.arg}` needs a type", cure)
        return parameter.annotation

    def extent(self, size: ast.expr) -> tree.Expr:
        """A script's own `N = 1000` must not fix the `N` of a type. It serves only where there are no arguments."""
        if isinstance(size, ast.Name) and not self.visible(size.id):
            if isinstance(value := self.definition.reader(size.id)(), numbers.Integral):
                self.sizes[size.id] = int(value)
            self.declare([size.id])
        return tree.Constant(self.span(size), 0)

    def attribute(self, found: Decoration, decorators: list[ast.expr]) -> tree.Attribute:
        written = [node for node in decorators if re.match(rf"[\w.]*\b{found.name}_?\b", ast.unparse(node))]
        node: Any = written[0] if written else self.node
        if written:
            decorators.remove(node)
        places, keywords = getattr(node, "args", []) if written else [], getattr(node, "keywords", [])
        args = []
        for index, value in enumerate(found.args):
            place = places[index] if len(places) == len(found.args) else node
            args.append(tree.Argument(self.span(place), None, self.setting(place, value)))
        for name, value in found.named.items():
            place = next((keyword for keyword in keywords if keyword.arg == name), node)
            span = self.span(place)
            if found.name in _LISTING:
                values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                choices = tuple(self.setting(place, choice) for choice in values)
                args.append(tree.Argument(span, tree.Name(span, name), choices=choices))
            else:
                args.append(tree.Argument(span, tree.Name(span, name), self.setting(place, value)))
        return tree.Attribute(self.span(node), found.name, tuple(args))

    def setting(self, place: ast.AST, value: Any) -> tree.Expr:
        if isinstance(value, str) and value.isidentifier():
            return tree.Name(self.span(place), value)
        return self.given(place, value)

    def function(self, helper: Helper, name: str) -> tree.FunctionDef:
        parameters = tuple(parameter.arg for parameter in self.parameters())
        self.declare([*parameters, *helper.uses])
        *before, last = [statement for statement in self.node.body if not _does_nothing(statement)] or [ast.Pass()]
        body: tree.Expr | tree.Block
        if not (isinstance(last, ast.Return) and last.value):
            body = self.block(before if isinstance(last, ast.Return) else self.node.body)
        elif before:
            body = self.block([*before, ast.copy_location(ast.Expr(last.value), last)], keep_last=True)
        else:
            body = self.expression(last.value)
        return tree.FunctionDef(self.name_span, name, parameters, body)

    def block(self, body: Sequence[ast.stmt], names: Iterable[str] = (), keep_last: bool = False) -> tree.Block:
        self.scopes.append(set())
        self.blocks.append(body)
        self.declare(names)
        with self.nested(body[0] if body else self.node):
            kept = [node for node in body if not _does_nothing(node) or (keep_last and node is body[-1])]
            statements = tuple(map(self.statement, kept))
        self.blocks.pop()
        self.scopes.pop()
        return statements

    def statement(self, node: ast.stmt) -> tree.Statement:
        span = self.span(node)
        match node:
            case ast.Assign(targets=[target]):
                return self.assignment(span, target, None, node.value)
            case ast.Assign():
                raise self.refusal(node, "`a = b = c`", "assign each in a statement of its own")
            case ast.AnnAssign():
                return self.declaration(node)
            case ast.AugAssign(op=ast.Pow() | ast.MatMult()):
                raise self.refusal(node, "this operator", "write the assignment out")
            case ast.AugAssign():
                return tree.Assign(
                    span, self.target(node.target), OPERATORS[type(node.op)], self.expression(node.value)
                )
            case ast.For(orelse=[first, *_]) | ast.While(orelse=[first, *_]):
                raise self.refusal(first, "`else` after a loop")
            case ast.For():
                return self.for_loop(node)
            case ast.While():
                return tree.While(span, self.expression(node.test), self.block(node.body))
            case ast.If():
                return self.branch(node)
            case ast.Return(value=ast.expr()):
                cure = "a kernel writes its results to tensors, and a `@ph.fn` gives its value on its last line"
                raise CompileError(span, "this `return` can take no value", cure)
            case ast.Break() | ast.Continue() | ast.Return():
                return tree.Jump(span, type(node).__name__.lower())
            case ast.Assert():
                if node.msg and not isinstance(node.msg, ast.Constant):
                    raise self.refusal(node.msg, "a computed message", "`print` shows values")
                return tree.Evaluate(span, tree.Call(span, self.word(span, "assert"), (self.expression(node.test),)))
            case ast.Expr():
                return tree.Evaluate(span, self.expression(node.value))
        raise self.refusal(node, *_REFUSALS.get(type(node), (f"`{ast.unparse(node).split()[0].rstrip(':')}`", None)))

    def target(self, node: ast.expr) -> tree.Expr:
        if isinstance(node, ast.Tuple | ast.List):
            raise self.refusal(node, "assigning several names at once", "assign each in a statement of its own")
        if not isinstance(target := self.expression(node), tree.Name | tree.Subscript):
            raise CompileError(target.span, "only a name or a slice can be assigned")
        return target

    def assignment(self, span: Span, target: ast.expr, declared: tree.Type | None, value: ast.expr) -> tree.Statement:
        """The first assignment to a name declares it: as a `var`, unless it names a window for good."""
        found = self.expression(value)
        if isinstance(target, ast.Name) and not self.visible(target.id):
            self.declare([target.id])
            called = self.outside(value.func) if isinstance(value, ast.Call) else None
            is_window = isinstance(called, Word) and called.name == "window" and declared is None
            is_view = is_window and not self.is_assigned_again(target)
            return tree.Declare(span, not is_view, tree.Name(self.span(target), target.id), declared, found)
        return tree.Assign(span, self.target(target), None, found)

    def is_assigned_again(self, target: ast.Name) -> bool:
        """Whether the rest of the block that declares this name assigns the name as a whole."""
        later = itertools.dropwhile(lambda statement: target not in ast.walk(statement), self.blocks[-1])
        stores = [n for s in later for n in ast.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        return any(store.id == target.id and store is not target for store in stores)

    def declaration(self, node: ast.AnnAssign) -> tree.Statement:
        span, annotation = self.span(node), self.unquoted(node.annotation)
        if not isinstance(node.target, ast.Name):
            raise CompileError(self.span(node.target), "only a name can be given a type")
        name = node.target.id
        kind, inner = self.declarer(annotation), None
        if kind is None:
            kind = self.declarer(annotation.value) if isinstance(annotation, ast.Subscript) else None
            inner = annotation.slice if kind and isinstance(annotation, ast.Subscript) else annotation
        declared = self.type(inner, self.inner) if inner else None
        if kind is None and node.value and name not in self.scopes[-1]:
            return self.assignment(span, node.target, declared, node.value)
        if node.value is None and (kind == "let" or declared is None):
            raise CompileError(span, "a `let` needs a value" if kind == "let" else "a `var` needs a type or a value")
        value = self.expression(node.value) if node.value else None
        self.declare([name])
        return tree.Declare(span, kind != "let", tree.Name(self.span(node.target), name), declared, value)

    def declarer(self, node: ast.expr) -> str | None:
        found = self.outside(node)
        return found.name if isinstance(found, Word) and found.name in ("let", "var") else None

    def for_loop(self, node: ast.For) -> tree.For:
        form = "a loop is `for i in range(lo, hi, step):` or `for i in ph.unroll(4, range(..)):`"
        if not isinstance(node.target, ast.Name):
            raise CompileError(self.span(node.target), "a loop has one variable", form)
        walked, unroll = node.iter, None
        match walked:
            case ast.Call(args=[count, inner]) if getattr(self.outside(walked.func), "name", None) == "unroll":
                walked, unroll = inner, self.expression(count)
        if not isinstance(walked, ast.Call) or self.outside(walked.func) is not range:
            raise CompileError(self.span(walked), "a loop can walk only a `range`", form)
        if walked.keywords or not 1 <= len(walked.args) <= 3:
            raise CompileError(self.span(walked), "`range` takes 1 to 3 arguments, without names", form)
        name, bounds = tree.Name(self.span(node.target), node.target.id), tuple(map(self.inner, walked.args))
        return tree.For(self.span(node), name, bounds, self.block(node.body, [name.name]), unroll)

    def branch(self, node: ast.If) -> tree.If:
        start, arms = self.span(node), []
        while True:
            arms.append(tree.Arm(self.span(node), self.expression(node.test), self.block(node.body)))
            match node.orelse:
                case [ast.If() as node] if node.col_offset == start.column - 1:
                    continue
                case otherwise:
                    return tree.If(start, tuple(arms), self.block(otherwise))


def _does_nothing(node: ast.stmt) -> bool:
    """`pass`, `...` or a docstring."""
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(node, ast.Pass) or (isinstance(value, ast.Constant) and type(value.value) in (str, type(...)))
