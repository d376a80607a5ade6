"""Source spans, the errors that users see, and the remarks that passes leave."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field
from functools import cached_property
from typing import Any, Literal, Self

from phobos.frozen import frozen

MAX_ERRORS = 20  # that parsing a file, or checking a kernel, looks for
QUOTED_CHARACTERS = 48  # of a span, in a message
CONTEXT_CHARACTERS = 120  # shown on each side of a span's start, in a very long line
_CONTROLS = {code: "\ufffd" for code in (*range(32), 127) if chr(code) != "\t"}  # a terminal would obey them


@frozen
class Source:
    """A decoded file. Its line ends are all `\\n`."""

    name: str
    text: str = field(repr=False)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @property
    def line_count(self) -> int:
        return len(self._lines)

    def line(self, number: int) -> str:
        return self._lines[number - 1] if 0 < number <= len(self._lines) else ""


@frozen
class Span:
    """`length` characters from a line and a column, both counted from 1."""

    source: Source
    line: int
    column: int
    length: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    @property
    def text(self) -> str:
        """As the author wrote it, cut short for a message."""
        text = self.source.line(self.line)[self.column - 1 : self.column - 1 + self.length].strip()
        return text if len(text) <= QUOTED_CHARACTERS else text[: QUOTED_CHARACTERS - 3] + "..."

    def excerpt(self) -> str:
        """The line, with the span marked below it."""
        text, start = self.source.line(self.line).translate(_CONTROLS), self.column - 1
        if len(text) > 2 * CONTEXT_CHARACTERS:
            text = text[: start + CONTEXT_CHARACTERS] + ("..." if len(text) > start + CONTEXT_CHARACTERS else "")
            if start > CONTEXT_CHARACTERS:
                text, start = "..." + text[start - CONTEXT_CHARACTERS :], CONTEXT_CHARACTERS + 3
        indent = len(text[:start].expandtabs(4))
        width = max(1, min(self.length, len(text) - start))
        gutter = " " * len(str(self.line))
        return f" {self.line} | {text.expandtabs(4)}\n {gutter} | {' ' * indent}{'^' * width}"


@frozen
class Diagnostic:
    severity: Literal["error", "warning", "note"]
    span: Span | None
    message: str
    help: str | None = None
    notes: tuple[tuple[Span, str], ...] = ()  # other places that matter, such as the call of a function

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.message}"]
        if self.span:
            lines = [f"{self.span}: {lines[0]}", self.span.excerpt()]
        for span, message in self.notes:
            lines += [f"{span}: note: {message}", span.excerpt()]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        def place(span: Span | None) -> dict[str, Any]:
            if span is None:
                return {"file": None, "line": None, "column": None, "length": None}
            return {"file": span.source.name, "line": span.line, "column": span.column, "length": span.length}

        notes = [{**place(span), "message": message} for span, message in self.notes]
        return {
            "severity": self.severity,
            **place(self.span),
            "message": self.message,
            "help": self.help,
            "notes": notes,
        }


@frozen
class Remark:
    """A choice that the compiler made or declined, and why."""

    span: Span | None
    topic: str
    message: str
    help: str | None = None
    # `chose` and `declined` are for the curious. A `note` is shown by `compile`, and a `warning` everywhere.
    level: Literal["chose", "declined", "note", "warning"] = "chose"

    def diagnostic(self) -> Diagnostic:
        return Diagnostic("warning" if self.level == "warning" else "note", self.span, self.message, self.help)


class Error(Exception):
    """The base of everything that Phobos raises."""


class CompileError(Error):
    """The program is wrong, or cannot be built for the chip. `diagnostic` is the first of `diagnostics`."""

    def __init__(
        self, span: Span | None, message: str, help: str | None = None, notes: tuple[tuple[Span, str], ...] = ()
    ) -> None:
        super().__init__(span, message, help, notes)
        self.diagnostic = Diagnostic("error", span, message, help, notes)
        self.diagnostics = [self.diagnostic]

    def with_others(self, others: Iterable[Diagnostic]) -> Self:
        self.diagnostics += others
        return self

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class DoesNotFit(CompileError):
    """These constants need more of the chip than it has. The tuner skips such a variant."""


class LaunchError(Error):
    """A launch was refused, and nothing ran."""


class KernelError(Error):
    """A fault found while a kernel ran."""


class PerformanceWarning(UserWarning):
    """A kernel takes a slow path."""
