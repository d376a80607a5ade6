"""PTX text to statements. Nothing here knows what an instruction means."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from phobos.diagnostics import KernelError

MOST_VARIABLE_BYTES = 16 << 20

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.S)
_ITEM = re.compile(
    r"""\s*(?:
        (?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[a-z]\w*+(?:\.[\w:]+)*+)(?!\s*:)(?P<operands>[^;]*);
      | \.loc\s+(?P<loc>\d+\s+\d+)[^\n]*
      | \.file\s+(?P<file>\d+)\s+(?P<path>(?:"(?:[^"\\\n]|\\.)*"\s*?)+)(?:,[^\n]*)?(?=\n)
      | \.(?:version|target|address_size)\b[^\n]*
      | \.section\b[^{]*\{[^}]*\}
      | (?P<header>(?:\.\w+\s+)*?\.(?:entry|func)\b[^{;]*)(?P<opens>[{;])
      | (?P<brace>[{}])
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<statement>[^;]*);
    )""",
    re.X,
)
_VARIABLE = re.compile(
    r"(?P<words>(?:\.[\w:]+\s*(?:\d+\s+)?)+)(?P<name>[\w$%]+)\s*(?P<dims>(?:\[\d*\])*)(?:\s*=(.*))?", re.S
)
_OPERAND = re.compile(r"(?:[^,\[{(]+|\[[^\]]*\]|\{[^}]*\}|\([^)]*\))+")


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    element_bytes: int
    size_bytes: int
    align_bytes: int
    extern: bool
    initial: tuple[str, ...]


@dataclass(eq=False)
class Scope:
    """The names between one pair of braces."""

    parent: Scope | None = None
    registers: dict[str, int] = field(default_factory=dict)  # to the width in bits; 1 for a predicate
    labels: dict[str, int] = field(default_factory=dict)  # to the number of the next statement
    branch_targets: dict[str, list[str]] = field(default_factory=dict)

    def chain(self) -> list[Scope]:
        return [self, *self.parent.chain()] if self.parent else [self]


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    ptx_line: int
    loc: tuple[int, int] | None  # the file's number and the line


@dataclass
class Entry:
    parameters: list[Variable]
    directives: dict[str, list[int]]
    variables: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    entries: dict[str, Entry] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


def split_operands(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    return _OPERAND.findall("".join(text.split()))


@lru_cache(maxsize=8)
def parse(ptx: str) -> Module:
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx).rstrip() + "\n"
    module = Module()
    entry, scope, label, loc = Entry([], {}), None, "", None
    position, line = 0, 1
    while position < len(text) - 1:
        item = _ITEM.match(text, position)
        if not item or (scope is None and (item["brace"] or item["label"] or item["opcode"])):
            raise KernelError(f"the PTX after line {line} cannot be read: {text[position:].strip()[:60]!r}")
        line += item[0].count("\n")
        position = item.end()
        if item["opcode"] and scope:
            operands = split_operands(item["operands"])
            entry.statements.append(Statement(item["guard"], item["opcode"], operands, scope, line, loc))
        elif item["loc"]:
            file, source_line = map(int, item["loc"].split())
            loc = (file, source_line) if source_line else loc  # line 0 marks code that was merged or moved
        elif item["file"]:
            module.files[int(item["file"])] = "/".join(map(_unescape, re.findall(r'"((?:[^"\\]|\\.)+)"', item["path"])))
        elif item["opens"] == "{":
            entry, scope, loc = _read_header(item["header"], module), Scope(), None
        elif item["brace"] and scope:
            scope = Scope(scope) if item["brace"] == "{" else scope.parent
        elif item["label"] and scope:
            label = item["label"]
            scope.labels[label] = len(entry.statements)
        elif not (statement := (item["statement"] or "").strip()) or statement.startswith(".pragma"):
            continue
        elif scope is None:
            module.variables.append(_read_variable(statement))
        elif statement.startswith(".branchtargets"):
            scope.branch_targets[label] = split_operands(statement.removeprefix(".branchtargets"))
        elif statement.startswith((".reg", ".param")):  # a call's scalar parameters behave as registers
            _declare_registers(statement, scope)
        else:
            entry.variables.append(_read_variable(statement))
    return module


def _unescape(text: str) -> str:
    raw, _ = codecs.unicode_escape_decode(text.encode())  # `decode` would import a module, which a fork may cut short
    return raw.encode("latin-1", "replace").decode(errors="replace")


def _read_header(header: str, module: Module) -> Entry:
    """The body of a `.func` goes into an entry that nothing keeps; a call of it is refused later."""
    match = re.search(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?(.*)", header, re.S)
    if not match:
        return Entry([], {})
    parameters = [_read_variable(text.strip()) for text in (match[2] or "").split(",") if text.strip()]
    directives = {
        name: [int(n) for n in re.findall(r"\d+", numbers)]
        for name, numbers in re.findall(r"\.([a-z]+)([\s\d,]*)", match[3])
    }
    module.entries[match[1]] = Entry(parameters, directives)
    return module.entries[match[1]]


def _read_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    space = re.search(r"\.(param|shared|local|global|const)\b", text)
    bits = re.search(r"\.[busf](8|16|32|64)\b", text)
    if not (match and space and bits):
        raise KernelError(f"the simulator does not know the declaration `{text[:80]}`")
    element_bytes = size_bytes = int(bits[1]) // 8
    for extent in re.findall(r"\[(\d*)\]", match["dims"]):
        size_bytes *= int(extent or 0)
    align = re.search(r"\.align\s+(\d+)", match["words"].partition(".ptr")[0])  # after `.ptr` it is the pointee's
    initial = tuple(re.findall(r"[^\s,{}]+", match[4] or ""))
    size_bytes = max(size_bytes, len(initial) * element_bytes)
    align_bytes = int(align[1]) if align else element_bytes
    if size_bytes > MOST_VARIABLE_BYTES or not 0 < align_bytes <= MOST_VARIABLE_BYTES:
        raise KernelError(f"the size or the alignment in `{text[:80]}` is out of range")
    return Variable(match["name"], space[1], element_bytes, size_bytes, align_bytes, ".extern" in text, initial)


def _declare_registers(text: str, scope: Scope) -> None:
    match = re.fullmatch(r"\.\w+\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.S)
    if not match:
        raise KernelError(f"the simulator does not know the declaration `{text[:80]}`")
    bits = int(match[1] or 1) * (2 if match[2] else 1)
    for name in split_operands(match[3]):
        if not (numbered := re.fullmatch(r"([^<]+)(?:<(\d{1,6})>)?", name)):
            raise KernelError(f"the simulator cannot declare the registers `{name[:80]}`")
        prefix, count = numbered.groups()
        scope.registers.update(dict.fromkeys((f"{prefix}{i}" for i in range(int(count))) if count else [name], bits))
