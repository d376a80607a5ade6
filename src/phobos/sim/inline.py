"""The text of an `asm`: reads it, proves it pure, and runs it on arrays.

The author's text never goes into a kernel as it was written. It is taken apart into declarations and instructions, and
`Snippet.lines` is put together again from those, with its registers renamed. So it cannot close a brace that it did
not open, nor name a register, a label or any memory of the kernel around it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from phobos.sim.decoder import FLOAT_HANDLERS, HANDLERS, Instruction, Slots, decode
from phobos.sim.faults import Unsupported
from phobos.sim.instructions import bits, compare, convert, floats, integers
from phobos.sim.numbers import BITS, STORAGE
from phobos.sim.parser import Scope, Statement, split_operands

MOST_REGISTERS = 1024

_PURE_FAMILIES = {family.__name__ for family in (bits, compare, convert, floats, integers)}
PURE = {"mov"} | {name for name, run in (HANDLERS | FLOAT_HANDLERS).items() if run.__module__ in _PURE_FAMILIES}

_NAME = r"[%A-Za-z_]\w*"
_NUMBER = r"-?(?:0[xX][0-9a-fA-F]+U?|0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}|\d+U?|\d+\.\d*(?:[eE][-+]?\d+)?)"
_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<statement>[^;]+);)")
_DECLARATION = re.compile(r"\.reg\s*\.(?P<type>pred|[bsuf](?:16|32|64)|[bsu]8|f16x2)\s+(?P<names>.+)", re.S)
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>[a-z]\w*(?:\.\w+)*)(?P<operands>[\s${].*)?", re.S | re.A)
_LIST = re.compile(r"[^,{}]+(?:,[^,{}]+)*")


class BadText(Exception):
    """Its arguments are a message and a cure."""


class _Lanes:
    """As much of a CTA, and of a set of its threads, as an instruction on registers needs."""

    def __init__(self, registers: list[np.ndarray]) -> None:
        self.registers = registers
        self.everyone, self.mask = True, np.array(True)

    def write(self, slot: int, threads: _Lanes, values: np.ndarray) -> None:
        self.registers[slot] = np.where(self.mask, values, self.registers[slot])


class Snippet:
    """`widths` has the bits of `$0`, `$1` and so on, with 1 for a predicate."""

    def __init__(self, text: str, widths: Sequence[int]) -> None:
        self.lines: list[str] = []
        self._code: list[Instruction] = []
        self._scope, self._slots = Scope(registers={f"${n}": width for n, width in enumerate(widths)}), Slots({})
        self._result, *self._inputs = (self._slot(name) for name in self._scope.registers)
        self._written = set[int]()
        for statement in _statements(text):
            if statement.startswith("."):
                self._declare(statement)
            else:
                self._add(statement)
        if self._result not in self._written:
            raise BadText("nothing writes the result, `$0`", "the arguments are `$1`, `$2` and so on")
        try:
            self.run([np.zeros(2, STORAGE[width]) for width in widths[1:]])
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise BadText("its instructions do not take these operands and types", None) from None

    def _slot(self, name: str) -> int:
        slot = self._slots.register(name, self._scope)
        assert slot is not None
        return slot

    def _declare(self, statement: str) -> None:
        cure = "registers are all that it can declare, as in `.reg .b32 a, t<4>;`"
        if not (declaration := _DECLARATION.fullmatch(statement)):
            raise BadText(f"`{statement}` is not a declaration of registers", cure)
        for item in declaration["names"].split(","):
            if not (found := re.fullmatch(rf"({_NAME})(?:<(\d{{1,4}})>)?", item.strip(), re.A)) or found[0] == "_":
                raise BadText(f"`{item.strip()}` is not a name for a register", cure)
            for name in [f"{found[1]}{n}" for n in range(int(found[2]))] if found[2] else [found[1]]:
                if name in self._scope.registers:
                    raise BadText(f"`{name}` is declared twice", "give each register a name of its own")
                if len(self._scope.registers) == MOST_REGISTERS:
                    raise BadText(f"it has more than the limit of {MOST_REGISTERS:,} registers", None)
                self._scope.registers[name] = BITS[declaration["type"]]
                self.lines.append(f".reg .{declaration['type']} {self._atom(name)};")

    def _atom(self, text: str) -> str:
        """A register or a number, as the kernel's PTX will have it."""
        name = text.removeprefix("!")
        if name in self._scope.registers:
            return text if name[0] == "$" else f"{text.removesuffix(name)}asm_r{self._slot(name)}"
        if text == "_" or re.fullmatch(_NUMBER, text, re.A):
            return text
        if re.fullmatch(r"\$\d+", name):
            cure = f"`$0` is the result, and the last argument is `${len(self._inputs)}`"
            raise BadText(f"there is no `{name}`", cure)
        cure = "write `$0` for the result and `$1` for the first argument, and declare other registers with `.reg`"
        raise BadText(f"`{text}` is neither a register of its own nor a number", cure)

    def _operand(self, text: str) -> str:
        if text[0] == "{" and text[-1] == "}" and _LIST.fullmatch(text[1:-1]):
            return "{" + ", ".join(map(self._atom, text[1:-1].split(","))) + "}"
        return "|".join(map(self._atom, text.split("|")))

    def _add(self, statement: str) -> None:
        if not (found := _INSTRUCTION.fullmatch(statement)):
            raise BadText(f"`{statement}` is not an instruction", "one looks like `tanh.approx.f32 $0, $1;`")
        guard, opcode, written = found["guard"], found["opcode"], found["operands"] or ""
        if opcode.partition(".")[0] not in PURE:
            cure = f"these are known to compute on registers alone: {', '.join(sorted(PURE))}"
            raise BadText(f"`{opcode}` is not an instruction that `asm` takes", cure)
        operands = split_operands(written)
        if ",".join(operands) != "".join(written.split()) or re.search(r"[\w$]\s+[\w$%]", written):
            raise BadText(f"the operands of `{statement}` are not a list", "separate them by single commas")
        line = f"{opcode} {', '.join(map(self._operand, operands))};"
        self.lines.append(f"@{self._atom(guard)} {line}" if guard else line)
        try:
            instruction = decode(Statement(guard, opcode, operands, self._scope, 0, None), self._slots)
        except Unsupported as reason:
            raise BadText(f"cannot run `{statement}`: {str(reason) or 'no such form is known'}", None) from None
        for slot in sorted(instruction.reads - self._written - set(self._inputs)):
            raise BadText(f"`{statement}` reads `{self._slots.names[slot]}` before anything writes it", None)
        for slot in sorted(instruction.writes & set(self._inputs)):
            raise BadText(f"`{statement}` writes the argument `{self._slots.names[slot]}`", "the result is `$0`")
        self._written |= instruction.writes
        self._code.append(instruction)

    def run(self, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """The result's bits, for vectors of one length."""
        size, slots = len(arguments[0]), self._slots
        lanes = _Lanes([np.full(size, slots.constants.get(slot, 0), STORAGE[n]) for slot, n in enumerate(slots.bits)])
        for slot, argument in zip(self._inputs, arguments, strict=True):
            lanes.registers[slot] = argument.view(STORAGE[slots.bits[slot]])
        with np.errstate(all="ignore"):
            for instruction in self._code:
                for slot in instruction.reads:  # NumPy would take an operand too many for its `out`
                    lanes.registers[slot].flags.writeable = False
                lanes.everyone, lanes.mask = instruction.guard is None, np.array(True)
                if instruction.guard is not None:
                    lanes.mask = lanes.registers[instruction.guard] ^ instruction.guard_negated
                instruction.run(cast(Any, lanes), cast(Any, lanes))
        return lanes.registers[self._result].view(STORAGE[slots.bits[self._result]]).reshape(size)


def _statements(text: str) -> list[str]:
    """Without comments, and without the braces of blocks, which must pair up."""
    text, found, position, depth = re.sub(r"//.*", "", text).rstrip(), [], 0, 0
    while position < len(text) and depth >= 0:
        if not (item := _ITEM.match(text, position)):
            raise BadText(f"`{text[position:].strip()}` is not a statement", "end each one with a `;`")
        depth += {"{": 1, "}": -1}.get(item["brace"], 0)
        if item["statement"]:
            found.append(" ".join(item["statement"].split()))
        position = item.end()
    if depth:
        raise BadText("its braces do not pair up", "it needs none: the compiler puts it in a block of its own")
    return found


@lru_cache(maxsize=256)
def snippet(text: str, widths: tuple[int, ...]) -> Snippet:
    return Snippet(text, widths)
