"""Parses expressions and types, by precedence climbing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from phobos.diagnostics import CompileError, Span
from phobos.limits import MAX_NESTING
from phobos.syntax import habits, tree
from phobos.syntax.lexer import KEYWORDS, Token

T = TypeVar("T")

_LEVELS = ("||", "&&", "== !=", "< <= > >=", "|", "^", "&", "<< >>", "+ -", "* / %")
PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
CONTEXT_FIELDS = (
    *(f"{group}.{axis}" for group in ("block", "blocks") for axis in "xyz"),
    *("threads", "warps", "lanes", "thread", "warp", "lane"),
)
_COLLECTIVES = frozenset({"sum", "max", "min", "any", "all", "argmax", "reduce", "shfl"})
_ANY_CALLS_OPTIONS = ("axis", "scope")  # the others belong to the collectives
_FLAGS = ("reverse", "descending")  # options that have no value
_OPERAND_STARTS = ("name", "integer", "ctx")
_WORD_OPERATORS = {"and": "&&", "or": "||"}


class ExpressionParser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.position = 0
        self.depth = 0

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def peek(self, ahead: int) -> Token:
        return self.tokens[min(self.position + ahead, len(self.tokens) - 1)]

    def take(self) -> Token:
        token = self.next
        if token.kind != "end":
            self.position += 1
        return token

    def accept(self, kind: str) -> Token | None:
        return self.take() if self.next.kind == kind else None

    def expect(self, kind: str, help: str | None = None) -> Token:
        if self.next.kind != kind:
            raise self.expected(f"`{kind}`", help)
        return self.take()

    def expected(self, what: str, help: str | None = None) -> CompileError:
        if self.next.kind == "?":
            return CompileError(self.next.span, "unexpected `?`", habits.SYMBOLS["?"])
        if self.next.text in _WORD_OPERATORS:
            help = f"write `{_WORD_OPERATORS[self.next.text]}`"
        elif self.peek(-1).text == "not":
            help = "write `!`"
        return CompileError(self.next.span, f"expected {what}, found {self.next}", help)

    def skip_newlines(self) -> None:
        while self.accept("newline"):
            pass

    def since(self, start: Span) -> Span:
        """The span from `start` to the last token taken, or to the end of its line."""
        last = self.tokens[self.position - 1].span
        end = last.column + last.length if last.line == start.line else len(start.source.line(start.line)) + 1
        return Span(start.source, start.line, start.column, max(1, end - start.column))

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise CompileError(self.next.span, f"more than {MAX_NESTING} levels of nesting")
        yield
        self.depth -= 1

    def name(self, what: str = "a name") -> tree.Name:
        if self.next.kind != "name":
            raise self.expected(what, f"{self.next} is a reserved word" if self.next.kind in KEYWORDS else None)
        token = self.take()
        return tree.Name(token.span, token.text)

    def listed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        start = self.expect(opening)
        items = []
        while not self.accept(closing):
            items.append(item())
            if not self.accept(",") and self.next.kind != closing:
                raise self.unclosed(start, f"`,` or `{closing}`")
        return tuple(items)

    def unclosed(self, opening: Token, what: str) -> CompileError:
        help = {
            "=": "arguments have no names, and parameters no defaults",
            "fn": "a function is defined outside any kernel",
            "@": "an attribute stands before `kernel`" if opening.kind == "{" else "write `dot(a, b)`",
        }.get(self.next.kind)
        found = self.expected(what, help).diagnostic
        far = self.next.span.line != opening.span.line
        notes = ((opening.span, f"this {opening} is still open"),) if far else ()
        return CompileError(found.span, found.message, found.help, notes)

    def type(self, is_parameter: bool = False) -> tree.Type:
        name = self.name("a type")
        if name.name not in ("tile", "tensor"):
            if self.next.kind in ("<", "["):
                raise self.expected("the end of the type", "arrays are `tensor<f32>[M, N]` or `tile<f32>[R, C]`")
            return tree.Type(name.span, "scalar", name)
        example = f"write it as in `{name.name}<f32>[M, N]`"
        self.expect("<", example)
        element = self.name("an element type")
        self.expect(">", example)
        if self.next.kind != "[":
            raise self.expected("`[`", example)
        sizes = self.listed("[", self.expression, "]")
        if not sizes and not is_parameter:
            raise CompileError(self.since(name.span), f"a {name.name} needs at least one axis", example)
        if self.next.kind == "?" and not is_parameter:
            raise CompileError(self.next.span, "only a kernel's parameter can be optional")
        return tree.Type(self.since(name.span), "tile" if name.name == "tile" else "tensor", element, sizes)

    def expression(self, lowest: int = 0) -> tree.Expr:
        start = self.next.span
        first = self.unary()
        steps: list[tree.Step] = []
        while (level := PRECEDENCE.get(self.next.kind, -1)) >= lowest:
            op = self.take()
            if steps and level == PRECEDENCE[steps[-1].op] == PRECEDENCE["<"]:
                raise _chained(first, op)
            self.skip_newlines()
            steps.append(tree.Step(op.span, op.kind, self.expression(level + 1)))
        return tree.Binary(self.since(start), first, tuple(steps)) if steps else first

    def angled(self) -> tree.Expr:
        """An expression that a `>` ends."""
        with self.nested():
            return self.expression(PRECEDENCE["|"])

    def unary(self) -> tree.Expr:
        start = self.next.span
        if self.next.kind in ("-", "!", "~"):
            op = self.take().kind
            with self.nested():
                operand = self.unary()
            return tree.Unary(self.since(start), op, operand)
        value = self.primary()
        outer = self.depth
        while self.next.kind == "[":
            with self.nested():
                subscripts = self.listed("[", self.subscript, "]")
            value = tree.Subscript(self.since(start), value, subscripts)
            self.depth += 1
        self.depth = outer
        if self.next.kind == "." and self.peek(1).kind == "name":
            owner, field = self.since(start).text, self.peek(1).text
            message = f"`{owner}.{field}` means nothing here: only `ctx` has fields"
            raise CompileError(value.span, message, habits.field_help(owner, field))
        return value

    def subscript(self) -> tree.Expr | tree.Range:
        start = self.next.span
        if self.next.kind == ":+":
            raise self.expected("the slice's start", "write `0 :+ n`")
        low = None if self.next.kind == ":" else self.expression()
        if self.accept(":+"):
            length = self.expression()
            step = self.slice_step()
            return tree.Range(self.since(start), low, length=length, step=step)
        if low and self.next.kind != ":":
            return low
        self.take()
        high = None if self.next.kind in (",", "]", ":") else self.expression()
        step = self.slice_step()
        return tree.Range(self.since(start), low, high, step=step)

    def slice_step(self) -> tree.Expr | None:
        return self.expression() if self.accept(":") else None

    def primary(self) -> tree.Expr:
        token = self.next
        match token.kind:
            case "integer" | "float":
                return tree.Constant(self.take().span, _number(token))
            case "true" | "false":
                return tree.Constant(self.take().span, token.kind == "true")
            case "string":
                return tree.String(self.take().span, token.text[1:-1])
            case "ctx":
                return self.context_field()
            case "name":
                return self.name_or_call()
            case "(":
                return self.parenthesized(self.expression)
        raise self.expected("an expression", self.missing_operand())

    def parenthesized(self, item: Callable[[], tree.Expr]) -> tree.Expr:
        """One item in brackets, or a tuple if there is a comma."""
        opening = self.take()
        with self.nested():
            items = [item()]
            is_tuple = self.next.kind == ","
            while self.accept(",") and self.next.kind != ")":
                items.append(item())
        if not self.accept(")"):
            raise self.unclosed(opening, "`)`")
        return tree.Tuple(self.since(opening.span), tuple(items)) if is_tuple else items[0]

    def missing_operand(self) -> str | None:
        before, found = self.peek(-1).kind, self.next.kind
        if before == "newline" and found in PRECEDENCE:
            return habits.CONTINUED_LINE
        if {before, found} == {":", "+"}:
            return "`:+` has no space in it"
        if before == self.peek(-2).kind == "-":
            return "write `x -= 1`"
        return "there are no lists: sizes and values are separate arguments" if found == "[" else None

    def context_field(self) -> tree.Expr:
        start = self.take().span
        parts = []
        while self.accept("."):
            parts.append(self.name("a field of `ctx`").name)
        field = ".".join(parts)
        if field not in CONTEXT_FIELDS and not (field in ("block", "blocks") and self.next.kind == "["):
            help = tree.suggestion(field, CONTEXT_FIELDS, "ctx.") or "try `ctx.block.x` or `ctx.thread`"
            if field.startswith(("block", "grid")):
                help = "this CTA's position is `ctx.block.x`, `.y` or `.z`, or `ctx.block[i]` on up to six axes"
                help += ", and the grid's size is in `ctx.blocks`"
            message = f"`ctx` has no field `{field}`" if field else "`ctx` needs a field"
            if field in ("block", "blocks"):
                message = f"`ctx.{field}` needs an axis"
            raise CompileError(self.since(start), message, help)
        return tree.ContextField(self.since(start), field)

    def name_or_call(self) -> tree.Expr:
        name = self.name()
        options = self.options(name.name) if self.next.kind == "<" and self.peek(1).kind == "name" else ()
        if not options and self.next.kind != "(":
            return name
        with self.nested():
            args = self.listed("(", self.expression, ")")
        return tree.Call(self.since(name.span), name, args, options)

    def options(self, callee: str) -> tuple[tree.Option, ...]:
        """The `<..>` of a call. Takes nothing if the `<` starts a comparison."""
        word = self.peek(1).text
        # In `max < up`, a comparison, no operand follows the second name.
        has_operand = self.peek(2).kind in _OPERAND_STARTS and self.peek(2).text not in _WORD_OPERATORS
        is_shuffle = callee == "shfl" and word in ("from", "xor", "up", "down")
        if is_shuffle or (has_operand and (callee in _COLLECTIVES or word in _ANY_CALLS_OPTIONS)):
            return self.listed("<", self.option, ">")
        if word != "axis" and word not in _FLAGS:
            return ()
        # `sum < axis - 1` is a comparison unless `> (` follows, and that would be no program: comparisons do not chain.
        start = self.position, self.depth
        with suppress(CompileError):
            options = self.listed("<", self.option, ">")
            # With a comma, as in `f(sum < axis - 1, reverse > (x))`, it is two comparisons if the names have values.
            if self.next.kind == "(" and not (options[1:] and self.is_variable(callee) and self.is_variable(word)):
                return options
        self.position, self.depth = start
        return ()

    def is_variable(self, name: str) -> bool:
        """Whether the file has it anywhere as a declaration would: before `=`, `:`, `in`, or the end of an item."""
        pairs = itertools.pairwise(self.tokens)
        return any(token.text == name and after.kind in ("=", ":", "in", ",", ")", "]") for token, after in pairs)

    def option(self) -> tree.Option:
        name = self.name("an option")
        is_flag = name.name in _FLAGS and self.next.kind in (",", ">")
        value = tree.Constant(name.span, True) if is_flag else self.angled()
        return tree.Option(self.since(name.span), name.name, value)


def _chained(first: tree.Expr, op: Token) -> CompileError:
    """`name<..>` parses as two comparisons wherever it is neither a type nor a collective."""
    name = first.name if isinstance(first, tree.Name) and op.kind == ">" else None
    if name in ("tile", "tensor"):
        return CompileError(first.span, "a type is not a value", f"declare it, as in `var t: {name}<f32>[R, C]`")
    if name in _COLLECTIVES:
        example = "shfl<xor 16>(v)" if name == "shfl" else f"{name}<over ctx.lane>(x)"
        return CompileError(first.span, f"each option of `{name}` is a word and a value", f"write it as in `{example}`")
    return CompileError(op.span, "comparisons do not chain", "write `a < b && b < c`")


def _number(token: Token) -> int | float:
    text = token.text.lower()
    if token.kind == "float":
        value = float(text)
        if math.isinf(value):
            raise CompileError(token.span, f"`{token.text}` is too large for any float type", "infinity is `inf`")
        if value == 0 and text.partition("e")[0].strip("0."):
            raise CompileError(token.span, f"`{token.text}` is too small for any float type")
        return value
    digits = text.removeprefix("0x").lstrip("0") or "0"
    # The length is tested first because Python refuses to convert thousands of digits.
    if len(digits) > 20 or (number := int(digits, 16 if text.startswith("0x") else 10)) >= 2**64:
        raise CompileError(token.span, "this integer does not fit in 64 bits")
    return number
