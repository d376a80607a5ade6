"""Builds the syntax tree of a kernel spelled in Python, and of the functions that it calls."""

from __future__ import annotations

import ast
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from phobos.diagnostics import CompileError
from phobos.dtypes import DTYPES
from phobos.frozen import frozen
from phobos.syntax import habits, tree
from phobos.syntax.headers import DECLARING
from phobos.syntax.python_names import Links
from phobos.syntax.python_statements import StatementReader, is_method
from phobos.syntax.python_values import (
    MISSING,
    Captured,
    Decoration,
    Definition,
    Tuned,
)

_LISTING = ("autotune", "types", "cluster")
_HABITS = (tree.NewAxis, tree.OtherAxes, tree.Tuple, tree.Conditional, tree.Lambda)


@frozen
class Translation:
    program: tree.Program
    captured: Captured
    sizes: dict[str, int]  # the extents that also name an integer outside the kernel


def translate(definition: Definition, attributes: Sequence[Decoration]) -> Translation:
    links = Links()
    try:
        found = _translate(definition, attributes, links)
        # In a kernel with neither the typed style nor PyTorch's habits, every plain name is a `var`.
        binds = links.is_typed or links.unpacks or _has_habits(found.program)
        # Python tells `relu` from `ph.relu`, and the tree does not. So such a function is given another name.
        if binds or not links.other_names.isdisjoint(links.helpers.values()):
            shadowed = frozenset({*links.words, *links.helpers.values()})
            found = _translate(definition, attributes, Links(frozenset(links.other_names), shadowed, binds))
    except RecursionError:
        raise CompileError(definition.span(definition.node), "this is nested too deeply") from None
    return found


def _has_habits(program: tree.Program) -> bool:
    roots = (*program.kernels.values(), *program.functions.values())
    nodes = [node for root in roots for node in tree.walk(root)]
    has_static_loop = any(isinstance(node, tree.For) and node.is_static for node in nodes)
    return has_static_loop or any(isinstance(node, _HABITS) or is_method(node) for node in nodes)


def _translate(definition: Definition, attributes: Sequence[Decoration], links: Links) -> Translation:
    reader = _KernelReader(definition, links)
    kernel, functions = reader.kernel(attributes), {}
    while pending := [(helper, name) for helper, name in links.helpers.items() if name not in functions]:
        for helper, name in pending:
            helper_reader = StatementReader(helper.definition, links)
            functions[name] = helper_reader.function(helper.definition.node, name, helper.uses)
    return Translation(tree.Program(definition.source, {kernel.name: kernel}, functions), links.captured, reader.sizes)


class _KernelReader(StatementReader):
    def __init__(self, definition: Definition, links: Links) -> None:
        super().__init__(definition, links)
        self.node = definition.node
        self.sizes: dict[str, int] = {}

    def kernel(self, attributes: Sequence[Decoration]) -> tree.KernelDef:
        if self.node.args.defaults:
            cure = "a constant with a default stands after `*`, as in `*, TILE: int = 64`, or in `@ph.const`"
            if ast.unparse(self.node.args.defaults[0]) == "None":
                cure = "a call leaves out only outputs, so it passes None for an optional tensor; drop the `= None`"
            raise self.refusal(self.node.args.defaults[0], "a parameter's default", cure)
        self.declare(name for found in attributes if found.name in DECLARING for name in found.named)
        constants = tuple(map(self.keyword_only, self.node.args.kwonlyargs))
        declared, written = set(self.scopes[0]), self.parameters(self.node)
        self.keep_type |= declared
        # A type's bare names are extents, which its other sizes may use too.
        for parameter in written:
            self.type(self.annotation(parameter), self.extent, is_parameter=True)
        parameters = tuple(map(self.parameter, written))
        typed = [
            p for p, arg in zip(parameters, written, strict=True) if self.annotated(self.unquoted(self.annotation(arg)))
        ]
        types = tuple(self.open_types(typed, declared))
        decorators = list(self.node.decorator_list)
        read = tuple(self.attribute(found, decorators) for found in attributes)
        # A name in quotes is no name of Python's, so the body may have a variable or a global that is called the same.
        self.scopes[0] -= _size_names(typed) - _size_names(p for p in parameters if p not in typed) - declared
        self.declare(parameter.name for parameter in parameters)
        self.is_typed = bool(typed or constants)
        body = (*self.copies(parameters), *self.block(self.node.body))
        return tree.KernelDef(self.name_span(self.node), self.node.name, (*constants, *types, *read), parameters, body)

    def parameter(self, parameter: ast.arg) -> tree.ParameterDef:
        declared = self.type(self.annotation(parameter), self.inner, is_parameter=True)
        is_optional = bool(parameter.annotation and self.without_none(parameter.annotation))
        return tree.ParameterDef(self.span(parameter), parameter.arg, declared, is_optional)

    def keyword_only(self, parameter: ast.arg) -> tree.Attribute:
        """`*, N: int = 4` is `@const(N = 4)`, and with `ph.tuned` it is `@autotune`."""
        self.links.is_typed = True
        span = self.span(parameter)
        name = tree.Name(span, parameter.arg)
        default = (self.definition.function.__kwdefaults__ or {}).get(parameter.arg, MISSING)
        if default is MISSING:
            cure = f"write `{name.name}: int = 64` or `{name.name}: int = ph.tuned(64, 128)`, or move it before the `*`"
            raise CompileError(span, f"the constant `{name.name}` needs a default", cure)
        self.declare([name.name])
        is_float = parameter.annotation is not None and self.outside(self.unquoted(parameter.annotation)) is float
        if isinstance(default, numbers.Real) and (is_float or not isinstance(default, numbers.Integral)):
            return tree.Attribute(span, "const", (tree.FloatDefault(span, name, tree.Constant(span, float(default))),))
        values = default.values if isinstance(default, Tuned) else (default,)
        for value in values:
            if not isinstance(value, numbers.Integral):
                cure = "a constant is a number, a tuned one is an integer, and a tensor's annotation names a type"
                raise CompileError(span, f"the constant `{name.name}` cannot be {value!r}", cure)
        choices = tuple(self.literal(span, int(value)) for value in values)
        if isinstance(default, Tuned):
            return tree.Attribute(span, "autotune", (tree.Listed(span, name, choices=choices),))
        return tree.Attribute(span, "const", (tree.Argument(span, name, choices[0]),))

    def open_types(self, parameters: list[tree.ParameterDef], declared: set[str]) -> Iterator[tree.Attribute]:
        """`@types` for each name of an element type that no decorator lists the choices of."""
        for name in {parameter.type.element.name: parameter.type.element for parameter in parameters}.values():
            if name.name in _size_names(parameters):
                raise CompileError(name.span, f"`{name.name}` names both a type and a size", "rename one of them")
            if name.name not in {*declared, *DTYPES, *habits.TYPES}:
                if not name.name.isidentifier():
                    message = f"`{name.name}` is no name for a type"
                    raise CompileError(name.span, message, "the type comes before the sizes")
                choices = tuple(tree.Name(name.span, dtype) for dtype in DTYPES)
                yield tree.Attribute(name.span, "types", (tree.Argument(name.span, name, choices=choices),))

    def copies(self, parameters: Iterable[tree.ParameterDef]) -> Iterator[tree.Declare]:
        """Python lets a scalar parameter be assigned. In the language, that takes a variable of the same name."""
        targets = [n.targets[0] for n in ast.walk(self.node) if isinstance(n, ast.Assign)]
        targets += [n.target for n in ast.walk(self.node) if isinstance(n, ast.AugAssign)]
        names = [n for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for parameter in parameters:
            if parameter.type.kind == "scalar" and parameter.name in assigned:
                name = tree.Name(parameter.span, parameter.name)
                yield tree.Declare(parameter.span, True, name, None, name)

    def annotation(self, parameter: ast.arg) -> ast.expr:
        if parameter.annotation is None:
            cure = (
                f'write `{parameter.arg}: Annotated[ph.Tensor, ph.f32, "N"]`, or `{parameter.arg}: float` for a scalar'
            )
            raise CompileError(self.span(parameter), f"`{parameter.arg}` needs a type", cure)
        return self.without_none(parameter.annotation) or parameter.annotation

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


def _size_names(parameters: Iterable[tree.ParameterDef]) -> set[str]:
    return {size.name for parameter in parameters for size in parameter.type.sizes if isinstance(size, tree.Name)}
