"""What a fact is, the kernel that facts are drawn from, and the words that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.chains import tiles_in_tensor_memory
from phobos.analysis.job import Job
from phobos.contract import Contract
from phobos.diagnostics import Span
from phobos.explain.listings import Code, Place
from phobos.frozen import frozen
from phobos.ir.editing import find
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_shared, is_tile, memory_of, shape_of
from phobos.ir.walking import root_of
from phobos.layout.shared import SharedLayout


@frozen
class Fact:
    place: Place
    topic: str
    message: str
    level: str = "chose"  # as in a `Remark`
    help: str | None = None
    details: dict[str, Any] = field(default_factory=dict, compare=False)  # its figures, for programs

    @property
    def label(self) -> str:
        return self.topic if self.level == "chose" else self.level


def tile_name(tile: SSAValue) -> str:
    return f"{dtype_of(tile)}{list(shape_of(tile))}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def in_registers(value: SSAValue) -> bool:
    return is_tile(value) and not is_shared(value)


def memory_name(job: Job, memory: SSAValue) -> str:
    name = job.effects.name(root_of(memory))
    return f"`{name}`" if name else "a shared tile" if memory_of(memory).space == "shared" else "a workspace"


def swizzle_name(layout: SharedLayout) -> str:
    return f"with a {layout.swizzle_bytes}-byte swizzle" if layout.swizzle_bytes else "with no swizzle"


class Scheduled:
    """A kernel after its passes, beside the PTX that came of it."""

    def __init__(self, job: Job, contract: Contract, ptx: Sequence[Code]) -> None:
        self.job, self.contract, self.ptx = job, contract, ptx
        self.bounds = Bounds(job.kernel, job.options)
        self.start = Place.of(job.kernel.span)  # stands in for a place that is not known
        self.ops = list(job.kernel.func.walk())
        self.in_tensor_memory = tiles_in_tensor_memory(job.kernel.func)
        self.slices: dict[Span | None, list[ops.SliceOp]] = {}
        for op in find(job.kernel.func, ops.SliceOp):
            self.slices.setdefault(span_of(op), []).append(op)
        self._code: dict[Place | None, list[Code]] = {}
        for code in ptx:
            self._code.setdefault(code.place, []).append(code)

    def place(self, op: Operation) -> Place:
        span = span_of(op)
        return Place.of(span) if span else self.start

    def line(self, op: Operation) -> int:
        return self.place(op).line

    def emitted(self, op: Operation, *prefixes: str) -> list[Code]:
        """The instructions at the op's place whose opcodes start with one of the prefixes."""
        return [code for code in self._code.get(self.place(op), ()) if code.opcode.startswith(prefixes)]

    def fact(self, op: Operation, topic: str, message: str, **details: Any) -> Fact:
        return Fact(self.place(op), topic, message, details=details)

    def declined(self, op: Operation, topic: str, message: str, cure: str) -> Fact:
        return Fact(self.place(op), topic, message, "declined", cure)
