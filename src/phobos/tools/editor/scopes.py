"""Where each name is declared. This reads only the syntax, so it also holds in code that does not check."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from phobos.diagnostics import Source, Span
from phobos.syntax import Program, tree
from phobos.syntax.headers import DECLARING


@dataclass(frozen=True)
class Declaration:
    name: str
    span: Span
    kind: str  # `let`, `var`, `for`, `parameter`, `extent`, `constant`, `fn` or `kernel`
    owner: str  # the kernel or the function that it is in


Scope = Mapping[str, Declaration]


@dataclass(frozen=True)
class _Stretch:
    """From the start of a statement to the start of the next."""

    line: int
    column: int
    within: Scope  # on its own line
    after: Scope  # on later lines that are indented as far as `indent`
    indent: int


class Scopes:
    def __init__(self, program: Program) -> None:
        self._source = program.source
        self._stretches: list[_Stretch] = []
        self._declarations: list[Declaration] = []
        items: list[tree.KernelDef | tree.FunctionDef] = [*program.kernels.values(), *program.functions.values()]
        kinds = {tree.KernelDef: "kernel", tree.FunctionDef: "fn"}
        self._file = self._with({}, (Declaration(item.name, item.span, kinds[type(item)], "") for item in items))
        for item in items:
            self._definition(item)
        self._stretches.sort(key=_start)

    def visible(self, line: int, column: int) -> Scope:
        before = self._stretches[: bisect.bisect(self._stretches, (line, column), key=_start)]
        if before and before[-1].line == line:
            return before[-1].within
        text = self._source.line(line)
        indent = len(text) - len(text.lstrip()) + 1 if text.strip() else column
        return next((stretch.after for stretch in reversed(before) if stretch.indent <= indent), self._file)

    def declaration(self, word: Span) -> Declaration | None:
        """That of a name, which may be the word itself."""
        itself = (found for found in self._declarations if found.span == word)
        return next(itself, None) or self.visible(word.line, word.column).get(word.text)

    def _with(self, scope: Scope, declarations: Iterable[Declaration]) -> Scope:
        """Of several with one name, such as the uses of an extent, the first counts."""
        new = {found.name: found for found in reversed(list(declarations))}
        self._declarations += new.values()
        return {**scope, **new}

    def _definition(self, item: tree.KernelDef | tree.FunctionDef) -> None:
        if isinstance(item, tree.KernelDef):
            scope = self._with(self._file, _header(item))
            first_line = min(n.span.line for n in (item, *item.attributes))
        else:
            parameters = (Declaration(name, _parameter(item, name), "parameter", item.name) for name in item.parameters)
            scope, first_line = self._with(self._file, parameters), item.span.line
        self._stretches += [_Stretch(line, 1, scope, scope, 1) for line in range(first_line, item.span.line + 1)]
        if isinstance(item.body, tuple):
            self._block(item.body, scope, item.name)

    def _block(self, block: tree.Block, scope: Scope, owner: str) -> None:
        for statement in block:
            span, within = statement.span, scope
            if isinstance(statement, tree.Declare):
                name, kind = statement.name, "var" if statement.mutable else "let"
                scope = self._with(scope, [Declaration(name.name, name.span, kind, owner)])
            self._stretches.append(_Stretch(span.line, span.column, within, scope, span.column))
            inner = scope
            if isinstance(statement, tree.For):
                inner = self._with(scope, [Declaration(statement.name.name, statement.name.span, "for", owner)])
                self._stretches.append(_Stretch(span.line, span.column + 1, within, inner, span.column + 1))
            for body in tree.blocks_of(statement):
                self._block(body, inner, owner)


def _start(stretch: _Stretch) -> tuple[int, int]:
    return stretch.line, stretch.column


def _header(kernel: tree.KernelDef) -> Iterable[Declaration]:
    for attribute in kernel.attributes:
        for name in filter(None, (argument.name for argument in attribute.args)):
            if attribute.name in DECLARING:
                yield Declaration(name.name, name.span, "constant", kernel.name)
    for parameter in kernel.parameters:
        yield Declaration(parameter.name, parameter.span, "parameter", kernel.name)
        callees = {node.callee for node in tree.walk(parameter.type) if isinstance(node, tree.Call)}
        for node in reversed(list(tree.walk(parameter.type))):
            if isinstance(node, tree.Name) and node not in (parameter.type.element, *callees):
                yield Declaration(node.name, node.span, "extent", kernel.name)


def _parameter(function: tree.FunctionDef, name: str) -> Span:
    """The tree keeps no place for it, so it is looked for on the function's line."""
    span = function.span
    words = (found for found in words_of(span.source, span.line) if found.column > span.column)
    return next((word for word in words if word.text == name), span)


def words_of(source: Source, line: int) -> list[Span]:
    """Without those in a comment."""
    code = source.line(line).partition("//")[0]
    return [Span(source, line, found.start() + 1, len(found[0])) for found in re.finditer(r"\b[A-Za-z_]\w*", code)]
