"""Works out each thread's address in the memory accesses of PTX, without running it.

Loops count as in their first iteration. What only a launch knows is a guess of 0, unless the caller gives
it. An address that comes from memory, or that multiplies a thread's position by a guess, is not known.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from phobos.explain.listings import Code, access_bytes
from phobos.intmath import round_up

_REGISTER = re.compile(r"%[a-z]+\d+")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mov", "cvt", "cvta", "ld"), lambda a: a),
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": np.minimum, "max": np.maximum, "abs": np.abs},
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "bfe": lambda a, start, length: (a >> start) & ((1 << length) - 1),
    "selp": lambda a, b, test: np.where(test, a, b),
}
_SCALES = ("mul", "mad", "div", "rem", "shl", "shr")


class Access(NamedTuple):
    code: Code
    size_bytes: int  # of one thread's
    addresses: np.ndarray | None  # [warps, lanes], if they are known
    active: np.ndarray  # which of those threads take part


class _Known(NamedTuple):
    numbers: np.ndarray  # one for each thread
    is_exact: bool  # or else it rests on a guess

    @property
    def is_uniform(self) -> bool:
        return bool((self.numbers == self.numbers[0]).all())


def _split(code: Code) -> tuple[list[str], list[str]]:
    """The registers that an instruction sets, and its other operands."""
    first, *rest = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", code.operands) or [""]
    return ([], [first, *rest]) if first.startswith("[") else (_REGISTER.findall(first), rest)


def _wrapped(numbers: np.ndarray, kind: str) -> np.ndarray:
    """The numbers as a type such as `s32` holds them."""
    if kind == "pred":
        return numbers & 1
    bits = int(kind[1:])
    if bits >= 64:
        return numbers
    half = 2 ** (bits - 1) if kind[0] == "s" else 0
    return ((numbers + half) & (2**bits - 1)) - half


class _Registers:
    def __init__(self, listing: Sequence[Code], wanted: set[str], threads: int, parameters: Mapping[str, int]) -> None:
        self.parameters = parameters
        self.thread = np.arange(threads, dtype=np.int64)
        self.values: dict[str, _Known] = {}
        setters: dict[str, list[Code]] = {}
        for code in listing:
            for register in _split(code)[0]:
                setters.setdefault(register, []).append(code)
        pending, needed = list(wanted), set()
        while pending:
            if (register := pending.pop()) not in needed:
                needed.add(register)
                for code in setters.get(register, ()):
                    if not _reads_memory(code):
                        pending += _REGISTER.findall(code.operands)
        settable = {name for name in needed if not any(map(_reads_memory, setters.get(name, ())))}
        steps = [(code, outs[0], ins) for code in listing for outs, ins in [_split(code)] if set(outs[:1]) & settable]
        while steps:  # blocks are not in the order in which they run, so this may take several rounds
            for code, out, ins in steps:
                if out not in self.values and (found := self._result(code, ins)):
                    self.values[out] = _Known(found.numbers, found.is_exact and len(setters[out]) == 1)
            left = [step for step in steps if step[1] not in self.values]
            steps = left if len(left) < len(steps) else []

    def read(self, operand: str) -> _Known | None:
        if _REGISTER.fullmatch(operand):
            return self.values.get(operand)
        if operand in ("%tid.x", "%laneid"):
            return _Known(self.thread % (32 if operand == "%laneid" else len(self.thread)), True)
        if re.fullmatch(r"-?\d+|0x[0-9A-Fa-f]+U?", operand):
            return _Known(np.full_like(self.thread, (int(operand.rstrip("U"), 0) + 2**63) % 2**64 - 2**63), True)
        if (number := self.parameters.get(operand.strip("[]"))) is not None:
            return _Known(np.full_like(self.thread, number), True)
        return None if operand.startswith("{") else _Known(0 * self.thread, False)

    def _result(self, code: Code, operands: list[str]) -> _Known | None:
        args = [known for operand in operands if (known := self.read(operand))]
        if len(args) < len(operands) or code.opcode.startswith("elect"):
            return None
        found = self._computed(code, operands, args)
        return _Known(0 * self.thread, False) if not found and all(arg.is_uniform for arg in args) else found

    def _computed(self, code: Code, operands: list[str], args: list[_Known]) -> _Known | None:
        name, *parts = code.opcode.split(".")
        guessed = [arg for arg in args if not arg.is_exact]
        if name == "shfl" and "idx" in parts and operands[2] == "31":
            return _Known(args[0].numbers[self.thread // 32 * 32 + args[1].numbers % 32], not guessed)
        kinds = [part for part in parts if re.fullmatch(r"[sub]\d+|pred", part)]
        is_open_factor = name in _SCALES and any(not arg.is_exact and arg.is_uniform for arg in args[:2])
        if not kinds or code.operands.startswith("{") or (is_open_factor and not all(a.is_uniform for a in args[:2])):
            return None
        numbers = [_wrapped(arg.numbers, kinds[-1]) for arg in args]
        if name == "setp" and len(args) == 2 and hasattr(operator, parts[0]):
            return _Known(getattr(operator, parts[0])(*numbers).astype(np.int64), not guessed)
        if name not in _FUNCTIONS or any(part.startswith(("f", "bf")) for part in parts):
            return None
        with np.errstate(all="ignore"):
            result = _FUNCTIONS[name](*numbers)
        if "hi" in parts:
            bits = int(kinds[0][1:])
            if name != "mul" or bits == 64:
                return None
            result = result >> bits
        return _Known(result if "wide" in parts else _wrapped(result, kinds[0]), not guessed)


def _reads_memory(code: Code) -> bool:
    return code.opcode.startswith(("ld", "atom")) and not code.opcode.startswith("ld.param")


def _address(code: Code, space: str) -> tuple[str, int]:
    """The base and the offset. A `cp.async` names its shared address first, and its global one last."""
    base, offset = re.findall(r"\[([^\]+]+)(?:\+(-?\d+))?\]", code.operands)[-1 if space == "global" else 0]
    return base, int(offset or 0)


def accesses(listing: Sequence[Code], space: str, threads: int, parameters: Mapping[str, int]) -> Iterator[Access]:
    """The accesses to `shared` or `global` memory, without TMA and `wgmma`, which have no address for each thread."""
    sizes = [(code, access_bytes(code)) for code in listing if f".{space}" in code.opcode]
    found = [(code, size) for code, size in sizes if size]
    wanted = {name for code, _ in found for name in (_address(code, space)[0], code.guard.lstrip("!"))}
    registers = _Registers(listing, set(filter(_REGISTER.fullmatch, wanted)), round_up(threads, 32), parameters)
    for code, size in found:
        base, offset = _address(code, space)
        address, guard = registers.read(base), registers.read(code.guard.lstrip("!")) if code.guard else None
        matrices = re.search(r"matrix.*\.x(\d)", code.opcode)
        active = registers.thread % 32 < (8 * int(matrices[1]) if matrices else 32)
        if guard and guard.is_exact:
            active &= (guard.numbers != 0) != code.guard.startswith("!")
        addresses = None if address is None else (address.numbers + offset).reshape(-1, 32)
        yield Access(code, size, addresses, active.reshape(-1, 32))
