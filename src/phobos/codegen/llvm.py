"""Writes one LLVM function as text, with structured control flow.

A kernel is tens of thousands of scalar instructions, so this does by itself the little that keeps
the text short: it folds constants, and writes a pure instruction once where it is already known.
"""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from phobos.diagnostics import Span
from phobos.ir.builder import wrap

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
ROLLED = "!0"  # the metadata of a loop that LLVM and ptxas must not unroll


class Value:
    """`name + offset`. The sum is left open until it is used, so that an address can take it as an immediate.

    The operators are for the compiler's own arithmetic on positions: `//`, `%` and `>>` are
    unsigned, and comparisons are signed.
    """

    __slots__ = ("f", "name", "number", "offset", "type")

    def __init__(self, f: Function, type: str, name: str, offset: int = 0, number: float | None = None) -> None:
        self.f, self.type, self.name, self.offset, self.number = f, type, name, offset, number

    def __str__(self) -> str:
        return self.f.pure(self.type, f"add {self.type} {self.name}, {self.offset}").name if self.offset else self.name

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time")

    @property
    def typed(self) -> str:
        return f"{self.type} {self}"

    @property
    def base(self) -> Value:
        return Value(self.f, self.type, self.name) if self.offset else self

    def _known(self, other: Number) -> Number:
        return int(other.number) if isinstance(other, Value) and other.number is not None else other

    def binary(self, op: str, other: Number) -> Value:
        return self.f.pure(self.type, f"{op} {self.typed}, {other}")

    def __add__(self, other: Number) -> Value:
        other = self._known(other)
        if isinstance(other, Value):
            if self.number is not None:
                return other + self
            return self.base.binary("add", other.base) + (self.offset + other.offset)
        if self.number is not None:
            return self.f.constant(self.type, self.number + other)
        return Value(self.f, self.type, str(self.base), wrap(self.offset + other, BITS[self.type])) if other else self

    def __sub__(self, other: Number) -> Value:
        other = self._known(other)
        if isinstance(other, Value):
            return self.base.binary("sub", other.base) + (self.offset - other.offset)
        return self + -other

    def __rsub__(self, other: int) -> Value:
        return self.f.constant(self.type, 0) - self + other

    def __mul__(self, other: Number) -> Value:
        other = self._known(other)
        if isinstance(other, Value):
            return self.binary("mul", other) if self.number is None else other * self
        if self.number is not None or other == 0:
            return self.f.constant(self.type, (self.number or 0) * other)
        return self if other == 1 else self.base.binary("mul", other) + self.offset * other

    def __floordiv__(self, other: Number) -> Value:
        return self if other == 1 else self.binary("udiv", other)

    def __mod__(self, other: Number) -> Value:
        return self.f.constant(self.type, 0) if other == 1 else self.binary("urem", other)

    def __rshift__(self, other: int) -> Value:
        return self.binary("lshr", other) if other else self

    def __lshift__(self, other: int) -> Value:
        return self.binary("shl", other) if other else self

    def __xor__(self, other: Number) -> Value:
        return self.binary("xor", other)

    def __and__(self, other: Number) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self.binary("or", other)

    def __invert__(self) -> Value:
        return self.binary("xor", -1)

    __radd__, __rmul__, __rxor__, __rand__, __ror__ = __add__, __mul__, __xor__, __and__, __or__

    def compare(self, how: str, other: Number) -> Value:
        return self.f.pure("i1", f"icmp {how} {self.typed}, {other}")

    def __lt__(self, other: Number) -> Value:
        return self.compare("slt", other)

    def __le__(self, other: Number) -> Value:
        return self.compare("sle", other)

    def __gt__(self, other: Number) -> Value:
        return self.compare("sgt", other)

    def __ge__(self, other: Number) -> Value:
        return self.compare("sge", other)

    def equals(self, other: Number) -> Value:
        return self.compare("eq", other)

    def cast(self, op: str, type: str) -> Value:
        return self if type == self.type else self.f.pure(type, f"{op} {self.typed} to {type}")

    def resized(self, type: str, signed: bool = True) -> Value:
        """An integer in another width."""
        if self.number is not None and (signed or self.number >= 0):
            return self.f.constant(type, self.number)
        return self.cast("trunc" if BITS[type] < BITS[self.type] else "sext" if signed else "zext", type)


Number = Value | int
Guard = Value | bool


def all_of(guards: Iterable[Guard]) -> Guard:
    result: Guard = True
    for guard in guards:
        if guard is False:
            return False
        if isinstance(guard, Value):
            result = result & guard if isinstance(result, Value) else guard
    return result


class Function:
    def __init__(self, locate: Callable[[Span], str], span: Span) -> None:
        self.declarations: dict[str, str] = {}
        self._locate = locate
        self._location = locate(span)
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._label = "entry"
        self._numbers = itertools.count()
        self._known: ChainMap[Any, Any] = ChainMap()

    def text(self) -> str:
        return "\n".join(["entry:", *self._slots, *self._lines, f"  ret void, !dbg {self._location}"])

    @property
    def size(self) -> int:
        return len(self._lines)

    def at(self, span: Span | None) -> None:
        if span:
            self._location = self._locate(span)

    @contextmanager
    def located(self, span: Span | None) -> Iterator[None]:
        """For code of one op that is written in the midst of another's."""
        outer = self._location
        self.at(span)
        yield
        self._location = outer

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}, !dbg {self._location}")

    def value(self, type: str, text: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {text}")
        return Value(self, type, name)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gave for this key, if every path to here has passed that; else what it gives now."""
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = make()
        return found

    def pure(self, type: str, text: str) -> Value:
        return self.once(text, lambda: self.value(type, text))

    def constant(self, type: str, number: float) -> Value:
        if type in ("float", "double"):
            return Value(self, type, f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}", number=number)
        number = int(number) & 1 if type == "i1" else wrap(int(number), BITS[type])
        return Value(self, type, str(number), number=number)

    def of(self, number: Number, type: str = "i32") -> Value:
        return number if isinstance(number, Value) else self.constant(type, number)

    def intrinsic(self, name: str, type: str, *args: Value) -> Value:
        """Calls a pure intrinsic. LLVM ends the process on any that it cannot select, so test each on every chip."""
        self.declarations[name] = f"declare {type} @llvm.{name}({', '.join(arg.type for arg in args)})"
        return self.pure(type, f"call {type} @llvm.{name}({', '.join(arg.typed for arg in args)})")

    def special(self, register: str) -> Value:
        return self.intrinsic(f"nvvm.read.ptx.sreg.{register}", "i32")

    def select(self, condition: Guard, a: Value, b: Number) -> Value:
        b = self.of(b, a.type)
        if isinstance(condition, bool):
            return a if condition else b
        return self.pure(a.type, f"select {condition.typed}, {a.typed}, {b.typed}")

    def clamp(self, value: Value, low: Number, high: Number) -> Value:
        value = self.intrinsic(f"smax.{value.type}", value.type, value, self.of(low, value.type))
        return self.intrinsic(f"smin.{value.type}", value.type, value, self.of(high, value.type))

    def unsigned(self, fn: str, a: Value, b: Number) -> Value:
        """The `min` or `max` of two numbers that are read as unsigned."""
        return self.intrinsic(f"u{fn}.{a.type}", a.type, a, self.of(b, a.type))

    def variable(self, first: Value) -> Variable:
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca {first.type}")
        variable = Variable(self, first.type, name)
        variable.set(first)
        return variable

    def reserve(self) -> int:
        """A place for instructions that are not known yet. They can use parameters only."""
        self._lines.append("")
        return len(self._lines) - 1

    @contextmanager
    def resume(self, place: int) -> Iterator[None]:
        first = len(self._lines)
        yield
        self._lines[place] = "\n".join(self._lines[first:])
        del self._lines[first:]

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    @contextmanager
    def _block(self, label: str) -> Iterator[None]:
        self._start(label)
        outer, self._known = self._known, self._known.new_child()
        yield
        self._known = outer

    @contextmanager
    def when(self, condition: Guard) -> Iterator[None]:
        n = next(self._numbers)
        self.do(f"br {self.of(condition, 'i1').typed}, label %then{n}, label %end{n}")
        with self._block(f"then{n}"):
            yield
            self.do(f"br label %end{n}")
        self._start(f"end{n}")

    def branch(self, condition: Value, *sides: Callable[[], Sequence[Value]]) -> list[Value]:
        """Runs the first side if the condition holds, and else the second. Gives what that side gave."""
        n, arrivals = next(self._numbers), []
        self.do(f"br {condition.typed}, label %side{n}.0, label %side{n}.1")
        for index, side in enumerate(sides):
            with self._block(f"side{n}.{index}"):
                values = side()
                arrivals.append([f"[{value}, %{self._label}]" for value in values])
                self.do(f"br label %end{n}")
        self._start(f"end{n}")
        return [self.value(v.type, f"phi {v.type} {a}, {b}") for v, a, b in zip(values, *arrivals, strict=True)]

    def loop(
        self,
        firsts: Sequence[Value],
        test: Callable[[list[Value]], tuple[Value, Sequence[Value]]],
        body: Callable[[list[Value]], Sequence[Value]],
        rolled: bool = True,
    ) -> list[Value]:
        """`test` says whether to go on, and what to hand to `body` or else to return. `body` gives the next values."""
        n = next(self._numbers)
        entering = [f"{value.type} [{value}, %{self._label}]" for value in firsts]
        self.do(f"br label %head{n}")
        with self._block(f"head{n}"):
            phis = len(self._lines)
            self._lines += [""] * len(firsts)
            now = [Value(self, value.type, f"%c{n}.{i}") for i, value in enumerate(firsts)]
            going, passed = test(now)
            self.do(f"br {going.typed}, label %body{n}, label %end{n}")
            self._start(f"body{n}")
            for i, following in enumerate(body(list(passed))):
                self._lines[phis + i] = f"  {now[i].name} = phi {entering[i]}, [{following}, %{self._label}]"
            self.do(f"br label %head{n}" + (f", !llvm.loop {ROLLED}" if rolled else ""))
        self._start(f"end{n}")
        return list(passed)

    def step_towards(self, now: Value, step: Number, high: Number, may_wrap: bool) -> Value:
        """`now + step`, where `now < high`. If that sum may wrap around, it stops at `high`."""
        step, high = self.of(step, now.type), self.of(high, now.type)
        return now + self.unsigned("min", step, high - now) if may_wrap else now.binary("add nsw", step)

    def count(
        self,
        low: Value,
        high: Number,
        step: Number,
        firsts: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        rolled: bool = True,
        may_wrap: bool = False,
    ) -> list[Value]:
        def advance(now: list[Value]) -> list[Value]:
            following = body(now[0], now[1:])
            return [self.step_towards(now[0], step, high, may_wrap), *following]

        return self.loop([low, *firsts], lambda now: (now[0] < high, now), advance, rolled)[1:]


class Variable:
    def __init__(self, f: Function, type: str, name: str) -> None:
        self.f, self.type, self.name = f, type, name

    def get(self) -> Value:
        return self.f.value(self.type, f"load {self.type}, ptr {self.name}")

    def set(self, value: Value) -> None:
        self.f.do(f"store {value.typed}, ptr {self.name}")
