"""Where parsing goes on after a mistake. Brackets cannot be trusted there, so this goes by lines and their indents."""

from __future__ import annotations

import re

from phobos.diagnostics import Source, Span
from phobos.frozen import frozen
from phobos.syntax import tree

_DEFINITION = re.compile(r"\s*(@|(kernel|fn)\b)")
_BRANCH = re.compile(r"\s*(\}\s*)?(else\s+)?if\b")
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_DECLARED = re.compile(r"\b(?:let|var|for)\b(?:<[^>]*>)?([^=:]*?)(?:[=:]|\bin\b|$)")


@frozen
class Skipped:
    """The text from the start of something wrong, without comments."""

    text: str
    next_line: int

    @property
    def open_braces(self) -> int:
        return self.text.count("{") - self.text.count("}")

    @property
    def defined(self) -> list[str]:
        return re.findall(r"\bfn\s+(\w+)", self.text)

    def statement(self, span: Span, blocks: tuple[tree.Block, ...]) -> tree.Unparsed:
        declared = _NAME.findall(" ".join(_DECLARED.findall(self.text)))
        return tree.Unparsed(span, tuple(declared), tuple(_NAME.findall(self.text)), blocks)


def _code(source: Source, number: int) -> str:
    return source.line(number).partition("//")[0].rstrip()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def is_else_of(opening: Span, keyword: Span) -> bool:
    """Whether an `else` stands right under the `if` whose block opens there, so that only the `}` is missing."""
    head = opening.source.line(opening.line)
    return bool(_BRANCH.match(head)) and keyword.column - 1 == _indent(head)


def skip_statement(start: Span) -> Skipped:
    """Up to a line that is indented no deeper, or to the end of one that opens a block."""
    source, number = start.source, start.line
    lines, indent = [_code(source, number)[start.column - 1 :]], _indent(source.line(number))
    has_block = False  # without its `{`
    while not lines[-1].endswith("{") and (number := number + 1) <= source.line_count:
        line = _code(source, number)
        if has_block and _indent(line) == indent and line.strip() == "}":
            return Skipped("\n".join(lines), number + 1)
        if line and _indent(line) <= indent and not line.lstrip().startswith((")", "]", "{")):
            return Skipped("\n".join(lines), number)
        has_block = has_block or bool(line and re.match(r"(for|if|while|else)\b", lines[0]))
        lines.append(line)
    return Skipped("\n".join(lines), number + 1)


def skip_definition(start: Span) -> Skipped:
    """Up to the next `kernel`, `fn` or attribute. A kernel goes with its attributes."""
    source, number = start.source, start.line
    lines = [_code(source, number)[start.column - 1 :]]
    in_attributes = lines[0].startswith("@") and not re.search(r"\bkernel\b", lines[0])
    while (number := number + 1) <= source.line_count:
        line = _code(source, number)
        if _DEFINITION.match(line) and _indent(line) <= _indent(source.line(start.line)) and not in_attributes:
            break
        in_attributes = in_attributes and not re.search(r"\b(kernel|fn|def)\b", line)
        lines.append(line)
    return Skipped("\n".join(lines), number)
