"""Parses a file: its kernels, its functions and their statements."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from phobos.diagnostics import MAX_ERRORS, CompileError, Diagnostic, Source, Span
from phobos.limits import MAX_NESTING
from phobos.syntax import habits, tree
from phobos.syntax.expressions import ExpressionParser
from phobos.syntax.lexer import Token, tokenize
from phobos.syntax.resuming import Skipped, is_else_of, skip_definition, skip_statement
from phobos.syntax.unpacking import unpacked

_ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="})
_LONGEST_RESUMED = 100_000  # characters. After each mistake, the rest of the file is split into tokens again.
_STATEMENT_ENDS = ("newline", ";", "}", "end")
_STRAYS = {  # after what would be a whole statement
    ":": habits.DECLARATION,
    ",": "a tuple stands in brackets, as in `(a, b) = (b, a)`",
    "@": "write `dot(a, b)`",
    "if": "write `where(condition, a, b)`, or an `if` with a block",
}


class ParseError(CompileError):
    """A file's syntax errors. `program` is the rest of it, in which other mistakes may be looked for."""

    program: tree.Program


class _GivesUp(Exception):
    pass


def parse_program(source: Source) -> tree.Program:
    parser = Parser(source, tokenize(source))
    program = parser.program()
    if not parser.mistakes:
        return program
    first, *others = parser.mistakes
    error = ParseError(first.span, first.message, first.help, first.notes).with_others(others)
    error.program = program
    raise error


class Parser(ExpressionParser):
    def __init__(self, source: Source, tokens: list[Token]) -> None:
        super().__init__(tokens)
        self.source = source
        self.mistakes: list[Diagnostic] = []

    def program(self) -> tree.Program:
        found: dict[str, tree.KernelDef | tree.FunctionDef] = {}
        unparsed: list[str] = []
        with suppress(_GivesUp):
            while self.skip_separators() != "end":
                start = self.next.span
                try:
                    item = self.function() if self.next.kind == "fn" else self.kernel()
                except RecursionError:
                    self.note(CompileError(self.next.span, "this is nested too deeply"))
                    raise _GivesUp from None
                except CompileError as error:
                    self.note(error)
                    unparsed += self.resume(skip_definition(start), depth=0).defined
                    continue
                if (first := found.setdefault(item.name, item)) is not item:
                    notes = ((first.span, "it is first defined here"),)
                    self.mistakes.append(Diagnostic("error", item.span, f"`{item.name}` is defined twice", None, notes))
            kernels = {name: item for name, item in found.items() if isinstance(item, tree.KernelDef)}
            functions = {name: item for name, item in found.items() if isinstance(item, tree.FunctionDef)}
            return tree.Program(self.source, kernels, functions, tuple(unparsed))
        return tree.Program(self.source, {}, {})

    def note(self, error: CompileError) -> None:
        """Text that is no token explains whatever else went wrong on its line."""
        found, last = error.diagnostic, self.tokens[-2:][0]
        if last.error and found.span and last.span.line <= found.span.line:
            found = last.error.diagnostic
        if all(found.span != earlier.span for earlier in self.mistakes):
            self.mistakes.append(found)
        if len(self.mistakes) >= MAX_ERRORS or self.depth > MAX_NESTING or len(self.source.text) > _LONGEST_RESUMED:
            raise _GivesUp

    def resume(self, skipped: Skipped, depth: int) -> Skipped:
        self.tokens, self.position, self.depth = tokenize(self.source, skipped.next_line), 0, depth
        return skipped

    def skip_separators(self) -> str:
        while self.next.kind in ("newline", ";"):
            self.take()
        return self.next.kind

    def kernel(self) -> tree.KernelDef:
        attributes = []
        while self.next.kind == "@":
            attributes.append(self.attribute())
            self.skip_newlines()
        if not self.accept("kernel"):
            if attributes and self.next.kind == "fn":
                raise self.expected("`kernel`", "attributes belong to a kernel")
            help = {
                **dict.fromkeys(("let", "var", "const"), "constants belong to a kernel: `@const(N = 4)`"),
                "}": "this one closes no `{`",
            }.get(self.next.text, habits.DEFINITION)
            raise self.expected("`kernel`" if attributes else "`kernel` or `fn`", help)
        name = self.name("the kernel's name")
        parameters = self.listed("(", self.parameter, ")")
        _refuse_repeats([tree.Name(parameter.span, parameter.name) for parameter in parameters])
        return tree.KernelDef(name.span, name.name, tuple(attributes), parameters, self.block())

    def parameter(self) -> tree.ParameterDef:
        name = self.name("a parameter's name")
        shown = "X" if name.name in habits.STATEMENTS else name.name  # it may be the `float` of `float* X`
        self.expect(":", f"a kernel's parameter has a type, as in `{shown}: tensor<f32>[N]`")
        if self.next.kind == "*":
            raise self.expected("a type", f"there are no pointers: write `{name.name}: tensor<f32>[N]`")
        declared = self.type(is_parameter=True)
        return tree.ParameterDef(name.span, name.name, declared, is_optional=bool(self.accept("?")))

    def attribute(self) -> tree.Attribute:
        start = self.take().span
        name = self.name("an attribute's name")
        span = self.since(start)
        return tree.Attribute(span, name.name, self.listed("(", self.argument, ")") if self.next.kind == "(" else ())

    def argument(self) -> tree.Argument:
        start = self.next.span
        if self.peek(1).kind not in ("in", "="):
            value = self.expression()
            return tree.Argument(value.span, None, value)
        name = self.name()
        if self.take().kind == "in":
            choices = self.listed("[", self.expression, "]")
            return tree.Argument(self.since(start), name, choices=choices)
        if self.next.kind == "[":
            raise self.expected("a value", f"a list follows `in`: `{name.name} in [..]`")
        value = self.expression()
        return tree.Argument(self.since(start), name, value)

    def function(self) -> tree.FunctionDef:
        self.take()
        name = self.name("the function's name")
        parameters = self.listed("(", self.function_parameter, ")")
        _refuse_repeats(parameters)
        self.skip_newlines()
        body: tree.Expr | tree.Block
        if self.accept("="):
            self.skip_newlines()
            body = self.expression()
            if self.next.kind not in _STATEMENT_ENDS:
                raise self.expected("the end of the line")
        elif self.next.kind == "{":
            body = self.block()
        else:
            raise self.expected("`=` or `{`", habits.FUNCTION_VALUE)
        return tree.FunctionDef(name.span, name.name, tuple(parameter.name for parameter in parameters), body)

    def function_parameter(self) -> tree.Name:
        name = self.name("a parameter's name")
        if self.next.kind == ":":
            raise CompileError(self.next.span, "a function's parameters have no types", f"write just `{name.name}`")
        return name

    def block(self) -> tree.Block:
        self.skip_newlines()
        opening = self.expect("{", "compare with `==`" if self.next.kind == "=" else "a block is between `{` and `}`")
        return self.rest_of_block(opening)

    def rest_of_block(self, opening: Token) -> tree.Block:
        statements: list[tree.Statement] = []
        with self.nested():
            while self.skip_separators() != "}":
                if self.next.kind in ("end", "kernel", "fn", "@"):
                    if self.next.kind != "end" and self.next.span.column > 1:  # it stands inside the block
                        raise self.unclosed(opening, "`}`")
                    self.note(self.unclosed(opening, "`}`"))
                    return tuple(statements)
                if self.next.kind == "else" and is_else_of(opening.span, self.next.span):
                    self.note(self.unclosed(opening, "`}`"))
                    return tuple(statements)
                start, depth = self.next.span, self.depth
                try:
                    statements += self.statement()
                except CompileError as error:
                    self.note(error)
                    statements.append(self.unparsed(start, depth, error))
        self.take()
        return tuple(statements)

    def unparsed(self, start: Span, depth: int, error: CompileError) -> tree.Unparsed:
        """Skips a statement that is wrong. If it opens a block, that is parsed, and any `else` after it."""
        skipped = skip_statement(start)
        is_past_it = self.next.span.line >= skipped.next_line and skipped.open_braces
        if skipped.open_braces not in (0, 1) or is_past_it:
            raise error  # the end of this block is lost
        self.resume(skipped, depth)
        blocks = [self.rest_of_block(Token("{", "{", start))] if skipped.open_braces else []
        while blocks and self.skip_separators() == "else":
            while self.next.kind not in ("{", "end"):
                self.take()
            blocks.append(self.block())
        return skipped.statement(start, tuple(blocks))

    def statement(self) -> list[tree.Statement]:
        """An assignment to a tuple becomes several."""
        first = self.next
        match first.kind:
            case "for":
                return [self.for_loop()]
            case "while":
                self.take()
                return [tree.While(first.span, self.expression(), self.block())]
            case "if":
                return [self.branch()]
            case "else":
                raise CompileError(first.span, "this `else` follows no `if`")
        statements = self.simple_statement()
        if self.next.kind not in _STATEMENT_ENDS:
            if first.kind == "return":
                help = f"a kernel writes its results to tensors, and {habits.FUNCTION_VALUE}"
                raise CompileError(self.next.span, "`return` takes no value", help)
            hint = _STRAYS.get(self.next.kind) or habits.STATEMENTS.get(first.text)
            raise self.expected("the end of the statement", hint)
        return statements

    def simple_statement(self) -> list[tree.Statement]:
        first = self.next
        if first.kind in ("break", "continue", "return"):
            return [tree.Jump(self.take().span, first.kind)]
        if first.kind in ("let", "var"):
            return self.tuple_declaration() if self.peek(1).kind == "(" else [self.declaration()]
        target = self.expression()
        if self.next.kind not in _ASSIGNMENTS:
            return [tree.Evaluate(target.span, target)]
        for part in _leaves(target):
            if not isinstance(part, tree.Name | tree.Subscript):
                raise CompileError(part.span, "only a name or a slice can be assigned")
        if isinstance(target, tree.Tuple) and self.next.kind != "=":
            raise CompileError(self.next.span, f"a tuple takes no {self.next}", "assign each item on its own line")
        op = self.take().text.removesuffix("=")
        self.skip_newlines()
        value = self.expression()
        span = self.since(first.span)
        return unpacked(span, target, value, lambda part, item: tree.Assign(span, part, op or None, item))

    def tuple_declaration(self) -> list[tree.Statement]:
        keyword = self.take()
        target = self.pattern()
        _refuse_repeats([name for name in _leaves(target) if isinstance(name, tree.Name) and name.name != "_"], "items")
        self.expect("=", "a tuple's names take the types of their values")
        self.skip_newlines()
        value = self.expression()
        span = self.since(keyword.span)

        def declare(name: tree.Expr, item: tree.Expr) -> tree.Statement:
            assert isinstance(name, tree.Name)
            return tree.Declare(span, keyword.kind == "var", name, None, item)

        return unpacked(span, target, value, declare)

    def pattern(self) -> tree.Expr:
        return self.parenthesized(self.pattern) if self.next.kind == "(" else self.name()

    def declaration(self) -> tree.Declare:
        keyword = self.take()
        name = self.name()
        declared = self.type() if self.accept(":") else None
        value = None
        if self.accept("="):
            self.skip_newlines()
            value = self.expression()
        elif self.next.kind == ",":
            raise self.expected("`=`", _STRAYS[","])
        elif keyword.kind == "let":
            raise self.expected("`=`", "a name that changes is a `var`" if name.name == "mut" else None)
        elif declared is None:
            raise self.expected("`:` or `=`", "a `var` needs a type or a value")
        return tree.Declare(self.since(keyword.span), keyword.kind == "var", name, declared, value)

    def for_loop(self) -> tree.For:
        keyword = self.take()
        form = "a loop is `for i in range(lo, hi, step) { .. }`"
        unroll, is_static = None, False
        if self.accept("<"):
            if self.next.text not in ("unroll", "const"):
                raise self.expected("`unroll` or `const`", "write `for<unroll 4> ..` or `for<const> ..`")
            is_static = self.take().text == "const"
            unroll = None if is_static else self.angled()
            self.expect(">")
        if self.next.kind == "(":
            raise self.expected("the loop's variable", form)
        name = self.name("the loop's variable")
        self.expect("in", form)
        if self.next.text != "range":
            raise self.expected("`range`", form)
        start = self.take().span
        bounds = self.listed("(", self.expression, ")")
        if not 1 <= len(bounds) <= 3:
            raise CompileError(self.since(start), f"`range` takes 1 to 3 arguments, not {len(bounds)}", form)
        return tree.For(self.since(keyword.span), name, bounds, self.block(), unroll, is_static)

    def branch(self) -> tree.If:
        start = self.next.span
        arms = []
        while keyword := self.accept("if"):
            arms.append(tree.Arm(keyword.span, self.expression(), self.block()))
            self.skip_newlines()
            if not self.accept("else"):
                return tree.If(start, tuple(arms))
            self.skip_newlines()
        return tree.If(start, tuple(arms), self.block())


def _leaves(target: tree.Expr) -> list[tree.Expr]:
    return [leaf for item in target.items for leaf in _leaves(item)] if isinstance(target, tree.Tuple) else [target]


def _refuse_repeats(names: Sequence[tree.Name], what: str = "parameters") -> None:
    seen = set()
    for name in names:
        if name.name in seen:
            raise CompileError(name.span, f"there are two {what} called `{name.name}`")
        seen.add(name.name)
