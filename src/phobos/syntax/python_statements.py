"""Turns Python's statements and functions into the language's."""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from phobos.diagnostics import CompileError, Span
from phobos.syntax import tree
from phobos.syntax.python_expressions import OPERATORS, values_and_positions
from phobos.syntax.python_names import Links, first_stores, stores
from phobos.syntax.python_types import TypeReader
from phobos.syntax.python_values import (
    Definition,
    TypeName,
    Word,
)
from phobos.syntax.unpacking import held_items

_REFUSALS: dict[type, tuple[str, str | None]] = {
    ast.Raise: ("`raise`", "`assert` stops a kernel"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), ("`import`", "import outside the function")),
    **dict.fromkeys((ast.Global, ast.Nonlocal), ("changing an outside name", "a kernel writes only its tensors")),
}


class StatementReader(TypeReader):
    def __init__(self, definition: Definition, links: Links) -> None:
        super().__init__(definition, links)
        self.is_typed = False  # it is a kernel in the typed style, or an inner function of one
        self.start(definition.node)

    def start(self, function: ast.FunctionDef | ast.Lambda) -> None:
        self.scopes, self.assigned = [set()], first_stores(function)
        self.store_counts = Counter(name for name, _ in stores(function))
        self.blocks: list[Sequence[ast.stmt]] = []  # those around the current statement
        self.keep_type: set[str] = set()  # the names that are declared with a type, or that stand for another's

    def name_span(self, node: ast.FunctionDef | ast.Lambda) -> Span:
        start = self.span(node)
        if isinstance(node, ast.Lambda):
            return start
        found = re.match(r"def\s+", start.source.line(start.line)[start.column - 1 :])
        return Span(start.source, start.line, start.column + (found.end() if found else 0), len(node.name))

    def parameters(self, node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
        """The parameters that are not keyword-only."""
        if variable := node.args.vararg or node.args.kwarg:
            raise self.refusal(variable, "a variable count of parameters", "list them one by one")
        return [*node.args.posonlyargs, *node.args.args]

    def function(self, node: ast.FunctionDef | ast.Lambda, name: str, uses: Iterable[str] = ()) -> tree.FunctionDef:
        """`uses` are the outside names that it may assign."""
        if node.args.kwonlyargs:
            raise self.refusal(node.args.kwonlyargs[0], "a function's keyword-only parameter", "leave out the `*`")
        span, parameters = self.name_span(node), tuple(parameter.arg for parameter in self.parameters(node))
        self.declare([*parameters, *uses])
        self.keep_type.update(uses)
        if isinstance(node, ast.Lambda):
            return tree.FunctionDef(span, name, parameters, self.inner(node.body))
        *before, last = [statement for statement in node.body if not _does_nothing(statement)] or [ast.Pass()]
        if not (isinstance(last, ast.Return) and last.value):
            if not self.enclosing:  # a `@ph.fn` that gives nothing takes its parameters by reference
                self.keep_type.update(parameters)
            statements = before if isinstance(last, ast.Return) else node.body
            return tree.FunctionDef(span, name, parameters, self.block(statements))
        if not before:
            return tree.FunctionDef(span, name, parameters, self.expression(last.value))
        body = self.block([*before, ast.copy_location(ast.Expr(last.value), last)], keep_last=True)
        return tree.ValueFunction(span, name, parameters, body)

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> tree.Lambda:
        reader = copy.copy(self)
        reader.enclosing = self.enclosing.union(self.assigned, *self.scopes)
        reader.start(node)
        own = {*reader.assigned, *(parameter.arg for parameter in self.parameters(node))}
        reader.signatures = {name: signature for name, signature in self.signatures.items() if name not in own}
        body = node.body if isinstance(node, ast.FunctionDef) else []
        shared = [name for statement in body if isinstance(statement, ast.Nonlocal) for name in statement.names]
        with reader.nested(node):
            return tree.Lambda(self.span(node), reader.function(node, getattr(node, "name", "lambda"), shared))

    def inner_function(self, node: ast.FunctionDef | ast.Lambda, name: str) -> tree.Statement:
        for decorator in getattr(node, "decorator_list", ()):
            if getattr(self.outside(decorator), "__module__", None) != "phobos.lang.decorators":
                raise self.refusal(decorator, "this decorator", "an inner function needs none")
        defaults = [self.inner(default) for default in node.args.defaults]
        for default in node.args.defaults:
            if any(isinstance(part, ast.Name) and self.is_local(part.id) for part in ast.walk(default)):
                raise self.refusal(default, "a computed default", "the function's body can use that name directly")
        names = [parameter.arg for parameter in self.parameters(node)]
        padded = [inspect.Parameter.empty] * (len(names) - len(defaults)) + defaults
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(own, kind, default=given) for own, given in zip(names, padded, strict=True)]
        self.signatures[name] = inspect.Signature(parameters)
        self.declare([name])
        spelled = tree.Name(self.name_span(node), self.spelled(name))
        return tree.Bind(self.span(node), True, spelled, None, self.closure(node))

    def block(self, body: Sequence[ast.stmt], names: Iterable[str] = (), keep_last: bool = False) -> tree.Block:
        self.scopes.append(set())
        self.blocks.append(body)
        self.declare(names)
        with self.nested(body[0] if body else self.definition.node):
            kept = [node for node in body if not _does_nothing(node) or (keep_last and node is body[-1])]
            statements = tuple(statement for node in kept for statement in self.statements(node))
        self.blocks.pop()
        self.scopes.pop()
        return statements

    def statements(self, node: ast.stmt) -> list[tree.Statement]:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda() as function) if not self.visible(name):
                return [self.inner_function(function, name)]
            case ast.Assign(targets=[target]):
                return self.unpacking(self.span(node), target, node.value)
            case ast.Nonlocal() if all(name in self.scopes[0] and name in self.enclosing for name in node.names):
                return []
        return [self.statement(node)]

    def statement(self, node: ast.stmt) -> tree.Statement:
        span = self.span(node)
        match node:
            case ast.FunctionDef():
                return self.inner_function(node, node.name)
            case ast.Assign():
                raise self.refusal(node, "`a = b = c`", "assign each in a statement of its own")
            case ast.AnnAssign():
                return self.declaration(node)
            case ast.AugAssign(op=ast.MatMult()):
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
                cure = "a kernel writes its results to tensors, and a function gives its value on its last line"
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
        if isinstance(node, ast.Starred):
            raise self.refusal(node, "`*`", "give each value a name")
        if not isinstance(target := self.expression(node), tree.Name | tree.Subscript):
            raise CompileError(target.span, "only a name or a slice can be assigned")
        if isinstance(target, tree.Subscript) and any(isinstance(item, tree.NewAxis) for item in target.subscripts):
            cure = "leave out `None`, and give the value the slice's shape"
            raise CompileError(target.span, "a slice with a new axis cannot be assigned", cure)
        return target

    def unpacking(self, span: Span, target: ast.expr, value: ast.expr) -> list[tree.Statement]:
        if not isinstance(target, ast.Tuple | ast.List):
            return [self.assignment(span, target, self.expression(value))]
        self.links.unpacks = True
        found = self.expression(value)
        match found:
            case tree.Call(callee=tree.Name(name=".max" | ".min")) if pair := values_and_positions(found):
                # Each of the two evaluates the tile, and only a function can have an effect.
                if all(is_method(node) for node in tree.walk(found) if isinstance(node, tree.Call)):
                    found = tree.Tuple(found.span, pair)
        are_new = all(isinstance(name, ast.Name) and not self.visible(name.id) for name in target.elts)
        if are_new and isinstance(found, tree.Tuple) and len(found.items) == len(target.elts):
            return [self.assignment(span, name, item) for name, item in zip(target.elts, found.items, strict=True)]
        return self.unpacked(span, target, found, _reshapes(found))

    def unpacked(self, span: Span, target: ast.expr, value: tree.Expr, reshapes: bool) -> list[tree.Statement]:
        if not isinstance(target, ast.Tuple | ast.List):
            return [self.assignment(span, target, value, reshapes=reshapes)]
        if starred := next((item for item in target.elts if isinstance(item, ast.Starred)), None):
            raise self.refusal(starred, "`*`", "give each value a name")
        holding, parts = held_items(span, ast.unparse(target), len(target.elts), value)
        found = [holding]
        for item, part in zip(target.elts, parts, strict=True):
            found += self.unpacked(span, item, part, reshapes)
        return found

    def assignment(
        self, span: Span, target: ast.expr, value: tree.Expr, declared: tree.Type | None = None, reshapes: bool = False
    ) -> tree.Statement:
        """The first assignment to a name declares it: as a `var`, unless it names a window for good."""
        if not isinstance(target, ast.Name):
            return tree.Assign(span, self.target(target), None, value)
        is_new_value = reshapes or _reshapes(value) or (self.is_typed and not _is_literal(value))
        if self.visible(target.id) and not (is_new_value and self.may_declare_again(target.id)):
            return tree.Assign(span, self.target(target), None, value)
        self.signatures.pop(target.id, None)
        self.declare([target.id])
        name = tree.Name(self.span(target), target.id)
        is_window = isinstance(value, tree.Call) and value.callee.name == "window"
        is_window = is_window and "window" not in self.links.helpers.values()
        if declared is None and (is_window or self.links.binds) and not self.is_assigned_again(target):
            if is_window:
                return tree.Declare(span, False, name, None, value)
            return tree.Bind(span, True, name, None, value)
        return tree.Declare(span, True, name, declared, value)

    def may_declare_again(self, name: str) -> bool:
        """Whether nothing after this block can miss the old variable: `x = x.float()` then gives `x` a new type."""
        is_parameter = len(self.scopes) == 2 and name in self.scopes[0]
        return (name in self.scopes[-1] or is_parameter) and name not in self.keep_type

    def is_assigned_again(self, target: ast.Name) -> bool:
        """Whether the rest of the block that declares this name assigns the name as a whole."""
        if self.store_counts[target.id] == 1:
            return False
        later = itertools.dropwhile(lambda statement: target not in ast.walk(statement), self.blocks[-1])
        names = [n for s in later for n in ast.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        return any(store.id == target.id and store is not target for store in names)

    def declaration(self, node: ast.AnnAssign) -> tree.Statement:
        span, annotation = self.span(node), self.unquoted(node.annotation)
        if not isinstance(node.target, ast.Name):
            raise CompileError(self.span(node.target), "only a name can be given a type")
        name = node.target.id
        kind, inner = self.declarer(annotation), None
        if kind is None:
            kind = self.declarer(annotation.value) if isinstance(annotation, ast.Subscript) else None
            inner = annotation.slice if kind and isinstance(annotation, ast.Subscript) else annotation
        declared = self.type(inner, self.inner) if inner and not self.is_vague(inner) else None
        if kind is None and declared is None and node.value:
            return self.assignment(span, node.target, self.expression(node.value))
        if kind is None and node.value and name not in self.scopes[-1]:
            if declared:
                self.keep_type.add(name)
            return self.assignment(span, node.target, self.expression(node.value), declared)
        if node.value is None and (kind == "let" or declared is None):
            raise CompileError(span, "a `let` needs a value" if kind == "let" else "a `var` needs a type or a value")
        value = self.expression(node.value) if node.value else None
        self.declare([name])
        self.keep_type.add(name)
        return tree.Declare(span, kind != "let", tree.Name(self.span(node.target), name), declared, value)

    def is_vague(self, annotation: ast.expr) -> bool:
        """Whether it is only for Python's checkers, as `ph.Tile` is. A variable's `int` is an index."""
        found = self.outside(annotation)
        return found is int or (isinstance(found, type) and issubclass(found, TypeName))

    def declarer(self, node: ast.expr) -> str | None:
        found = self.outside(node)
        return found.name if isinstance(found, Word) and found.name in ("let", "var") else None

    def for_loop(self, node: ast.For) -> tree.For:
        form = "a loop walks `range(lo, hi, step)`, `ph.unroll(4, range(..))` or `ph.static_range(..)`"
        if not isinstance(node.target, ast.Name):
            raise CompileError(self.span(node.target), "a loop has one variable", form)
        walked, unroll = node.iter, None
        match walked:
            case ast.Call(args=[count, inner]) if getattr(self.outside(walked.func), "name", None) == "unroll":
                walked, unroll = inner, self.expression(count)
        walker = self.outside(walked.func) if isinstance(walked, ast.Call) else None
        is_static = isinstance(walker, Word) and walker.name == "static_range" and not unroll
        if not isinstance(walked, ast.Call) or not (walker is range or is_static):
            raise CompileError(self.span(walked), "a loop can walk only a `range`", form)
        if walked.keywords or not 1 <= len(walked.args) <= 3:
            raise CompileError(self.span(walked), "`range` takes 1 to 3 arguments, without names", form)
        name, bounds = tree.Name(self.span(node.target), node.target.id), tuple(map(self.inner, walked.args))
        return tree.For(self.span(node), name, bounds, self.block(node.body, [name.name]), unroll, is_static)

    def branch(self, node: ast.If) -> tree.If:
        start, arms = self.span(node), []
        while True:
            arms.append(tree.Arm(self.span(node), self.expression(node.test), self.block(node.body)))
            match node.orelse:
                case [ast.If() as node] if node.col_offset == start.column - 1:
                    continue
                case otherwise:
                    return tree.If(start, tuple(arms), self.block(otherwise))


def _reshapes(value: tree.Expr) -> bool:
    """Whether it has a method, an attribute or a new axis, which PyTorch's users expect to change a type or a shape."""
    return any(isinstance(node, tree.NewAxis) or is_method(node) for node in tree.walk(value))


def _is_literal(value: tree.Expr) -> bool:
    """Assigning one resets a variable, as in `acc = 0`."""
    number = value.operand if isinstance(value, tree.Unary) else value
    return isinstance(number, tree.Constant) or (isinstance(number, tree.Name) and number.name == "inf")


def is_method(node: tree.Node) -> bool:
    return isinstance(node, tree.Call) and node.callee.name.startswith(".")


def _does_nothing(node: ast.stmt) -> bool:
    """`pass`, `...` or a docstring."""
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(node, ast.Pass) or (isinstance(value, ast.Constant) and type(value.value) in (str, type(...)))
