"""A kernel's MLIR, PTX and SASS, each line with the place in the source that it came from."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from xdsl.ir import Operation

from phobos.diagnostics import Span
from phobos.frozen import frozen
from phobos.ir.kernel import Kernel, span_of
from phobos.ir.text import ModulePrinter

_PTX_INSTRUCTION = re.compile(r"\s*(?:@(!?%?\w+)\s+)?([a-z][\w.:]*)(?:\s+([^;]*))?;")
_SASS_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+((?:@\S+\s+)?([A-Z][\w.]*).*?)\s*;")


class Place(NamedTuple):
    file: str
    line: int
    column: int = 0  # SASS has none

    @classmethod
    def of(cls, span: Span) -> Place:
        return cls(span.source.name, span.line, span.column)


@frozen
class Code:
    """One line of a listing. Only an instruction or an op has an `opcode`, and only one of PTX has the rest."""

    text: str
    place: Place | None = None
    opcode: str = ""
    operands: str = ""
    guard: str = ""
    offset_bytes: int | None = None  # of an instruction of SASS, in its entry


class _PlacingPrinter(ModulePrinter):
    """Notes which op starts at each offset of the text."""

    def __init__(self) -> None:
        self.starts: list[tuple[int, Operation]] = []
        super().__init__()

    def print_op(self, op: Operation) -> None:
        self.starts.append((self.text.tell(), op))
        super().print_op(op)


def mlir_listing(kernel: Kernel) -> list[Code]:
    printer = _PlacingPrinter()
    printer.print_op(kernel.func)
    listing, start, starts = list(map(Code, printer.definitions)), 0, printer.starts[::-1]
    for text in printer.text.getvalue().split("\n"):
        start, op = start + len(text) + 1, None
        while starts and starts[-1][0] < start:
            op = starts.pop()[1]
        span = kernel.span if op is kernel.func else op and span_of(op)
        listing.append(Code(text, Place.of(span) if span else None, op.name if op else ""))
    return listing


def _unescaped(name: str) -> str:
    return os.fsdecode(name.encode().decode("unicode_escape").encode("latin-1"))


def _files(ptx: str) -> dict[str, str]:
    return {number: _unescaped(name) for number, name in re.findall(r'(?m)^\s*\.file\s+(\d+)\s+"(.*)"', ptx)}


def ptx_listing(ptx: str, entry: str) -> list[Code]:
    """Without the comments and the directives that only carry places."""
    found = re.search(rf"(?ms)^(?:\.visible )?\.entry {re.escape(entry)}\(.*?^}}", ptx)
    assert found
    files, listing, place = _files(ptx), [], None
    for line in found[0].split("\n"):
        text = line.partition("//")[0].rstrip()
        if location := re.match(r"\s*\.loc\s+(\d+) (\d+) (\d+)", text):
            place = Place(files[location[1]], int(location[2]), int(location[3])) if int(location[2]) else None
        elif instruction := _PTX_INSTRUCTION.match(text):
            guard, opcode, operands = instruction.groups("")
            listing.append(Code("  " + " ".join(text.split()), place, opcode, operands, guard))
        elif text and not re.match(r"\$L__(tmp|func_)", text):
            listing.append(Code("  " * text[0].isspace() + " ".join(text.split())))
    return listing


def sass_listing(sass: str, entry: str, files: list[str]) -> list[Code]:
    """The disassembler makes paths absolute, so each is matched to one of `files` by its end."""
    listing, place, inside = [], None, False
    for line in sass.split("\n"):
        if section := re.match(r"\s*\.section\s+([^,]+)", line):
            inside = section[1] == f".text.{entry}"
        elif not inside:
            continue
        elif location := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            named = [file for file in files if location[1].endswith(os.path.basename(file))] or files
            place = Place(named[0], int(location[2]))
        elif instruction := _SASS_INSTRUCTION.match(line):
            offset, text, opcode = instruction.groups()
            if opcode != "NOP":
                listing.append(Code("  " + " ".join(text.split()), place, opcode, offset_bytes=int(offset, 16)))
        elif re.fullmatch(r"\.L\w+:", line):
            listing.append(Code(line))
    return listing


def access_bytes(code: Code) -> int | None:
    """What one thread moves, if this is a load, a store, an atomic or a `cp.async`."""
    name, *parts = code.opcode.split(".")
    if name in ("ldmatrix", "stmatrix"):
        return 16  # each lane gives the address of one row
    if name == "cp" and parts[1:2] in (["ca"], ["cg"]):
        return int(code.operands.rpartition("]")[2].split(",")[1])
    if name not in ("ld", "st", "red", "atom") or not (kind := re.fullmatch(r"[a-z]+(\d+)(?:x(\d))?", parts[-1])):
        return None
    count = next((int(part[1:]) for part in parts if re.fullmatch(r"v\d", part)), 1)
    return int(kind[1]) // 8 * int(kind[2] or 1) * count
