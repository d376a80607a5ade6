"""Turns Python's expressions into the language's."""

from __future__ import annotations

import ast
import inspect
import typing
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from phobos.diagnostics import CompileError, Span
from phobos.limits import MAX_EXPANSION
from phobos.syntax import habits, tree
from phobos.syntax.python_names import Links, NameReader, from_pytorch, is_method_name, is_pure
from phobos.syntax.python_values import (
    MISSING,
    Definition,
    Helper,
    Method,
    Word,
)

# `/.` is `/` that refuses two integers, and `//` is `/` that refuses floats.
OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/.", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "&&", ast.Or: "||", ast.USub: "-", ast.Not: "!", ast.Invert: "~", ast.Pow: "**"},
}
_OPTIONS = {"over": "over", "width": "width", "from_": "from", "xor": "xor", "up": "up", "down": "down"}
_PYTORCH_OPTIONS = {"dim": "axis", "keepdim": "keepdims"}
_HAVE_EFFECTS = ("atomic_add", "atomic_max", "atomic_min", "atomic_cas", "fetch_add", "fetch_max", "load_acquire")
_REFUSALS: dict[type, tuple[str, str | None]] = {
    ast.NamedExpr: ("`:=`", "assign in a statement of its own"),
    ast.JoinedStr: ("an f-string", 'write `print("label", x)`'),
    ast.Starred: ("`*`", "list the arguments one by one"),
    **dict.fromkeys((ast.List, ast.Set, ast.Dict), ("a Python container", "a tile or a tuple holds several values")),
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), ("a comprehension", "write a `for` loop")
    ),
}


class ExpressionReader(NameReader, ABC):
    def __init__(self, definition: Definition, links: Links) -> None:
        super().__init__(definition, links)
        self.signatures: dict[str, inspect.Signature] = {}  # of the inner functions, with trees for their defaults

    @abstractmethod
    def closure(self, node: ast.FunctionDef | ast.Lambda) -> tree.Lambda: ...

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
                return tree.Name(span, self.spelled(name))
            case ast.Attribute(attr="values" | "indices" as name) if pair := values_and_positions(self.owner(node)):
                return pair[name == "indices"]
            case ast.Attribute(attr=name):
                if name not in habits.ATTRIBUTES:
                    self.owner(node)
                    cure = habits.METHODS.get(name, f"a method is called, as in `{self.text(node)}()`")
                    raise self.refusal(node, f"`.{name}`", cure)
                return tree.Call(span, tree.Name(span, f".{name}"), (self.owner(node),))
            case ast.Tuple():
                return tree.Tuple(span, tuple(map(self.inner, node.elts)))
            case ast.IfExp():
                return tree.Conditional(span, self.inner(node.test), self.inner(node.body), self.inner(node.orelse))
            case ast.Lambda():
                return self.closure(node)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.inner(node.operand)
            case ast.UnaryOp():
                return tree.Unary(span, OPERATORS[type(node.op)], self.inner(node.operand))
            case ast.BinOp(op=ast.MatMult()):
                left, right = self.inner(node.left), self.inner(node.right)
                if isinstance(right, tree.Call) and right.callee.name in (".T", ".mT"):
                    return tree.Call(span, self.word(span, "dot_t"), (left, right.args[0]))
                return tree.Call(span, self.word(span, "dot"), (left, right))
            case ast.BinOp(op=ast.Pow()):
                if (value := self.constant(node)) is MISSING:
                    return tree.Binary(span, self.inner(node.left), (self.step(node.left, node.op, node.right),))
                return self.literal(span, value)
            case ast.BinOp():
                return self.chain(node)
            case ast.BoolOp(values=[first, *rest]):
                steps = [self.step(left, node.op, right) for left, right in zip(node.values, rest, strict=False)]
                return tree.Binary(span, self.inner(first), tuple(steps))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
                return self.none_test(span, node.left, is_none=isinstance(op, ast.Is))
            case ast.Compare():
                return self.comparison(node)
            case ast.Call():
                return self.call(node)
            case ast.Subscript():
                return self.subscripted(node)
        raise self.refusal(node, *_REFUSALS.get(type(node), (f"`{self.text(node)}`", None)))

    def inner(self, node: ast.expr) -> tree.Expr:
        with self.nested(node):
            return self.expression(node)

    def spelled(self, name: str) -> str:
        """Python tells an inner function called `relu` from `ph.relu`, and the tree does not."""
        return f"{name}'" if name in self.signatures and name in self.links.shadowed else name

    def owner(self, node: ast.Attribute) -> tree.Expr:
        """The `x` of `x.f`."""
        if isinstance(node.value, ast.Name) and not self.is_local(node.value.id):
            raise CompileError(self.span(node.value), f"unknown name `{node.value.id}`")
        return self.inner(node.value)

    def unassigned(self, node: ast.Name) -> CompileError:
        first = self.assigned[node.id]
        notes = ((self.span(first), "it is assigned here"),)
        if first.lineno >= node.lineno:
            if node.id in self.enclosing:
                message = f"this function assigns `{node.id}`, so it is not the `{node.id}` outside"
                return CompileError(self.span(node), message, f"begin the function with `nonlocal {node.id}`", notes)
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
            and not isinstance(left.op, ast.Pow | ast.MatMult)
            and (left.lineno, left.col_offset) == (node.lineno, node.col_offset)
        ):
            links.append(left)
        first = self.inner(links[-1].left)
        return tree.Binary(self.span(node), first, tuple(self.step(n.left, n.op, n.right) for n in reversed(links)))

    def none_test(self, span: Span, operand: ast.expr, is_none: bool) -> tree.Expr:
        if (value := self.outside(operand)) is not MISSING:
            return tree.Constant(span, (value is None) == is_none)
        present = tree.Call(span, self.word(span, "present"), (self.inner(operand),))
        return tree.Unary(span, "!", present) if is_none else present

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

    def subscripted(self, node: ast.Subscript) -> tree.Expr:
        span, base = self.span(node), self.inner(node.value)
        if isinstance(node.slice, ast.Tuple) and not node.slice.elts:
            return tree.Subscript(span, base, ())
        subscripts = tuple(map(self.subscript, listed(node.slice)))
        match base, subscripts:
            case tree.Call(callee=tree.Name(name=".T")), (tree.Range(), tree.Range()):
                # Only the slice is transposed, since the whole may be a tensor.
                return tree.Call(span, base.callee, (tree.Subscript(span, base.args[0], subscripts[::-1]),))
            case tree.Call(callee=tree.Name(name=".max" | ".min" | ".cummax")), (tree.Constant(),):
                raise CompileError(span, "this is one element, where PyTorch has a pair", habits.METHODS["values"])
        return tree.Subscript(span, base, subscripts)

    def subscript(self, node: ast.expr) -> tree.Expr | tree.Range | tree.NewAxis | tree.OtherAxes:
        span = self.span(node)
        if isinstance(node, ast.Constant) and node.value in (None, ...):
            return tree.NewAxis(span) if node.value is None else tree.OtherAxes(span)
        if not isinstance(node, ast.Slice):
            return self.inner(node)
        start, end, step = (self.inner(part) if part else None for part in (node.lower, node.upper, node.step))
        first = node.upper  # Python reads `s:+n * 2` as `s : (+n) * 2`
        while isinstance(first, ast.BinOp):
            first = first.left
        if isinstance(first, ast.UnaryOp) and isinstance(first.op, ast.UAdd):
            return tree.Range(span, start or tree.Constant(span, 0), length=end, step=step)
        return tree.Range(span, start, end, step=step)

    def call(self, node: ast.Call) -> tree.Expr:
        span, target = self.span(node), from_pytorch(self.outside(node.func))
        if is_pure(target) and (value := self.constant(node)) is not MISSING:
            return self.literal(span, value)
        if starred := next((keyword for keyword in node.keywords if keyword.arg is None), None):
            raise self.refusal(starred, "`**`", "list the arguments one by one")
        if isinstance(node.func, ast.Attribute) and target is MISSING:
            return self.method(node, node.func.attr, self.owner(node.func))
        if target is len and len(node.args) == 1:
            return tree.Call(span, tree.Name(span, ".size"), (self.inner(node.args[0]), tree.Constant(span, 0)))
        has_axis = any(keyword.arg in ("axis", "dim", "keepdims", "keepdim") for keyword in node.keywords)
        if isinstance(target, Word) and target.name not in ("max", "min") and node.args[1:]:
            has_axis = True  # as in `ph.sum(x, 1)`
        if isinstance(target, Method) or (isinstance(target, Word) and has_axis and target.name in habits.ALONG_AXIS):
            return self.method(node, target.name)
        callee = self.expression(node.func) if target is MISSING else self.literal(self.span(node.func), target)
        if not isinstance(callee, tree.Name):
            raise CompileError(callee.span, f"`{self.text(node.func)}` cannot be called")
        own = self.signatures.get(node.func.id) if isinstance(node.func, ast.Name) else None
        args: list[Any] = [self.inner(arg) for arg in node.args]
        options, named = [], {}
        known = {} if own or isinstance(target, Helper) else _OPTIONS | _declared_options(target)
        for keyword in node.keywords:
            if keyword.arg in known:
                options.append(tree.Option(self.span(keyword), known[keyword.arg], self.inner(keyword.value)))
            else:
                named[str(keyword.arg)] = self.inner(keyword.value)
        given = {option.name for option in options}
        if "axis" in given and "keepdims" in known.keys() - given:  # as in NumPy, a fold drops its axis
            options.append(tree.Option(span, "keepdims", tree.Constant(span, False)))
        if named or own or (isinstance(target, Helper) and target.definition.function.__defaults__):
            try:
                bound = own.bind(*args, **named) if own else _bind(target, args, named)
            except TypeError as error:
                has_method = isinstance(target, Word) and is_method_name(target.name)
                cure = f"PyTorch's keywords are the method's: write `x.{target.name}(..)`" if has_method else None
                raise CompileError(
                    span, f"`{self.text(node.func)}` cannot be called like this: {error}", cure
                ) from None
            if not isinstance(target, Word):
                bound.apply_defaults()
            args = [arg if isinstance(arg, tree.Expr) else self.literal(span, arg) for arg in bound.args]
        return tree.Call(span, callee, tuple(args), tuple(options))

    def method(self, node: ast.Call, name: str, *owner: tree.Expr) -> tree.Expr:
        """The checker matches the keywords to its parameters. A shape may also be a list."""

        def argument(given: ast.expr) -> tree.Expr:
            if isinstance(given, ast.List):
                return tree.Tuple(self.span(given), tuple(map(self.inner, given.elts)))
            return self.inner(given)

        if name in habits.METHODS:
            raise self.refusal(node.func, f"`.{name}`", habits.METHODS[name])
        given = [keyword for keyword in node.keywords if ast.unparse(keyword.value) != "None"]
        if device := next((keyword for keyword in given if keyword.arg == "device"), None):
            raise self.refusal(device, "`device`", "leave it out: a tile belongs to the CTA")
        options = [tree.Option(self.span(keyword), str(keyword.arg), argument(keyword.value)) for keyword in given]
        callee = tree.Name(self.span(node.func), f".{name}")
        return tree.Call(self.span(node), callee, (*owner, *map(argument, node.args)), tuple(options))


def values_and_positions(fold: tree.Expr) -> tuple[tree.Expr, tree.Expr] | None:
    """The pair that PyTorch's `x.max(dim)`, `x.min(dim)` and `x.sort()` give, or None for anything else."""
    if not isinstance(fold, tree.Call):
        return None
    if fold.callee.name == ".sort":
        keys, positions = (tree.Subscript(fold.span, fold, (tree.Constant(fold.span, item),)) for item in (0, 1))
        return keys, positions
    if fold.callee.name in (".max", ".min") and (fold.args[1:] or fold.options):
        return fold, replace(fold, callee=replace(fold.callee, name=f".arg{fold.callee.name[1:]}"))
    return None


def _signatures(target: Any) -> list[inspect.Signature]:
    """The signature of a `@ph.fn`, or those of a stub's overloads."""
    function = getattr(target, "__wrapped__", lambda *args: None)
    forms = (isinstance(target, Word) and typing.get_overloads(function)) or [function]
    return [inspect.signature(form) for form in forms]


def _declared_options(target: Any) -> dict[str, str]:
    """For each keyword that stands for an option of a built-in, the option's name."""
    parameters = [found for signature in _signatures(target) for found in signature.parameters.values()]
    names = {found.name for found in parameters if found.kind == found.KEYWORD_ONLY and found.name not in _OPTIONS}
    return {name: name for name in names} | {theirs: ours for theirs, ours in _PYTORCH_OPTIONS.items() if ours in names}


def _bind(target: Any, args: list[Any], named: dict[str, Any]) -> inspect.BoundArguments:
    """Binds the arguments to the first of the target's signatures that fits. Options are left out."""
    errors = []
    for signature in _signatures(target):
        positional = [found for found in signature.parameters.values() if found.kind != found.KEYWORD_ONLY]
        try:
            return signature.replace(parameters=positional).bind(*args, **named)
        except TypeError as error:
            errors.append(error)
    raise errors[0]


def listed(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) and node.elts else [node]
