"""A library whose functions are parsed as they are asked for. A kernel calls few, and parsing all takes long."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from phobos.diagnostics import Source
from phobos.syntax.lexer import tokenize
from phobos.syntax.parser import Parser
from phobos.syntax.tree import FunctionDef

_HEAD = re.compile(r"fn (\w+)")


class Functions(Mapping[str, FunctionDef]):
    """By name. The source must have no syntax error, and each `fn` must start its line."""

    def __init__(self, source: Source) -> None:
        numbers = range(1, source.line_count + 1)
        starts = {head[1]: number for number in numbers if (head := _HEAD.match(source.line(number)))}
        ends = [*starts.values(), numbers.stop][1:]
        self._source, self._lines = source, dict(zip(starts, zip(starts.values(), ends, strict=True), strict=True))
        self._parsed: dict[str, FunctionDef] = {}

    def __getitem__(self, name: str) -> FunctionDef:
        if name not in self._parsed:
            tokens = tokenize(self._source, *self._lines[name])
            self._parsed.setdefault(name, Parser(self._source, tokens).function())  # of two threads, the first wins
        return self._parsed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)
