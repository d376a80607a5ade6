"""Splits source text into tokens."""

from __future__ import annotations

import re
import unicodedata

from phobos.diagnostics import CompileError, Source, Span
from phobos.frozen import frozen
from phobos.syntax import habits

KEYWORDS = frozenset(
    {"kernel", "fn", "let", "var", "if", "else", "for", "in", "while", "break", "continue", "return"}
    | {"true", "false", "ctx"}
)

_TOKEN = re.compile(
    r"""
      (?P<space>   [ \t]+ | //[^\n]* )
    | (?P<newline> \n )
    | (?P<integer> 0[xX][0-9a-fA-F]+ | [0-9]+ (?! [0-9.] | [eE][-+]?[0-9] ) )
    | (?P<float>   (?: [0-9]+ \.? [0-9]* | \.[0-9]+ ) (?: [eE][-+]?[0-9]+ )? )
    | (?P<name>    [A-Za-z_][A-Za-z0-9_]* )
    | (?P<string>  "[^"\n]*" )
    | (?P<foreign> /\* | \*\* | \+\+ )
    | (?P<symbol>  <<= | >>= | << | >> | && | \|\| | :\+ | [-+*/%&|^<>=!]= | [-+*/%&|^<>=!~()\[\]{},;:.@?] )
    """,
    re.VERBOSE,
)
_NUMBER_TAIL = re.compile(r"[A-Za-z0-9_.]+")


@frozen
class Token:
    kind: str  # `name`, `integer`, `float`, `string`, `newline`, `end`, or the text of a keyword or a symbol
    text: str
    span: Span
    error: CompileError | None = None  # of text that is no token. Its kind is `error`, and only `end` follows.

    def __str__(self) -> str:
        return {"newline": "the end of the line", "end": "the end of the file"}.get(self.kind, f"`{self.text}`")


def tokenize(source: Source, first_line: int = 1, end_line: int | None = None) -> list[Token]:
    """Up to `end_line`, which is left out. Line ends inside `()` or `[]` are dropped."""
    text = source.text
    tokens: list[Token] = []
    brackets: list[str] = []
    line = first_line
    position = line_start = sum(len(source.line(number)) + 1 for number in range(1, line))
    while position < len(text) and line != end_line:
        match = _TOKEN.match(text, position)
        word = match.group() if match else text[position]
        kind = match.lastgroup if match else None
        if kind == "space":
            position += len(word)
            continue
        span = Span(source, line, position - line_start + 1, len(word))
        position += len(word)
        if kind is None or kind == "foreign":
            tokens.append(Token("error", "", span, _unexpected(word, span)))
            break
        if kind in ("integer", "float") and (tail := _NUMBER_TAIL.match(text, position)):
            tokens.append(Token("error", "", span, _bad_number(word, tail.group(), span)))
            break
        if kind == "newline":
            line, line_start = line + 1, position
            if brackets and brackets[-1] != "{":
                continue
        elif word in ("(", "[", "{"):
            brackets.append(word)
        elif word in (")", "]", "}") and brackets:
            brackets.pop()
        tokens.append(Token(word if kind == "symbol" or word in KEYWORDS else kind, word, span))
    before = Span(source, max(1, min(first_line - 1, source.line_count)), 1, 0)
    last = next((token.span for token in reversed(tokens) if token.kind != "newline"), before)
    return [*tokens, Token("end", "", Span(source, last.line, last.column + last.length))]


def _unexpected(word: str, span: Span) -> CompileError:
    if word == '"':
        return CompileError(span, "this string does not end on its line")
    if word.isascii() and word.isprintable():
        return CompileError(span, f"unexpected `{word}`", habits.SYMBOLS.get(word))
    name = f"U+{ord(word):04X} {unicodedata.name(word, '').lower()}".strip()
    hint = "names are made of ASCII letters, digits and `_`" if word.isalpha() else habits.SYMBOLS.get(word)
    return CompileError(span, f"unexpected character {name}", hint)


def _bad_number(digits: str, tail: str, span: Span) -> CompileError:
    hint = None
    if tail.lower() in ("f", "u", "l", "ul", "ll"):
        hint = f"numbers take no suffix: write `{digits}`"
    elif tail.startswith("_"):
        hint = f"write `{(digits + tail).replace('_', '')}`"
    elif tail.startswith("."):
        hint = "a loop is `for i in range(lo, hi)`, and a slice `X[lo : hi]`" if digits.endswith(".") else None
    whole = Span(span.source, span.line, span.column, len(digits + tail))
    return CompileError(whole, f"`{digits}{tail}` is not a number", hint)
