"""The instructions that add a value into memory atomically, or raise or lower memory to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from phobos.codegen import numbers, ptx
from phobos.codegen.assembly import At, Out, run
from phobos.codegen.llvm import BITS, Guard, Value, all_of
from phobos.codegen.words import pack
from phobos.dtypes import BF16, F32, DType
from phobos.target import Target

_INFINITY_BITS = {32: 0x7F8 << 20, 64: 0x7FF << 52}


class Update(NamedTuple):
    address: Value
    values: Sequence[Value]  # for neighbouring elements
    guard: Guard


def update_all(kind: str, updates: Sequence[Update], dtype: DType, target: Target, precise: bool) -> None:
    """A thread's share of a tile. `kind` is `add`, `max` or `min`."""
    updates = [update for update in updates if update.guard is not False]
    if dtype.is_half and (kind != "add" or (dtype == BF16 and not target.bf16_atomics)):
        for update in updates:
            _by_swapping(kind, update, dtype, target)
    elif precise and (kind, dtype) == ("add", F32):
        for address, values, guard in updates:
            with address.f.when(guard):
                for position, value in enumerate(values):
                    add_keeping_subnormals(address + position * F32.bytes, value, ptx.space_of(address))
    elif dtype.is_float and kind != "add":
        _float_extremes(kind, updates)
    else:
        for update in updates:
            _reduce(kind, update, dtype)


def _reduce(kind: str, update: Update, dtype: DType) -> None:
    address, values, guard = update
    words = pack(values) if dtype.is_half and len(values) > 1 else list(values)
    vector = f".v{len(words)}" if len(words) > 1 else ""
    if dtype.is_half:
        suffix = f".noftz{vector}.{dtype}{'x2' * (len(values) > 1)}"
    else:
        suffix = f"{vector}.{dtype.name.replace('i', 'u' if kind == 'add' else 's')}"
    operand = words if vector else words[0]
    run(address.f, f"red.{ptx.space_of(address)}.{kind}{suffix}", At(address), operand, guard=guard)


def _by_swapping(kind: str, update: Update, dtype: DType, target: Target) -> None:
    """Updates one half-precision element in a loop of compare-and-swap, where the chip has no instruction for it."""
    address, (value,), guard = update
    f = address.f

    def attempt(now: list[Value]) -> tuple[Value, list[Value]]:
        result = numbers.apply(kind, *numbers.convert([now[0], value], dtype, F32, target))
        (new,) = numbers.convert([result], F32, dtype, target)
        (found,) = run(f, f"atom.{ptx.space_of(address)}.cas.b16", Out("i16"), At(address), now[0], new)
        return found.compare("ne", now[0]), [found]

    with f.when(guard):
        f.loop([f.constant("i16", 0)], attempt, lambda found: found)


def add_keeping_subnormals(address: Value, value: Value, qualifiers: str) -> Value:
    """Adds by compare-and-swap, since `atom.add.f32` would flush subnormals. Gives the old value."""
    f = address.f

    def attempt(now: list[Value]) -> tuple[Value, list[Value]]:
        new = now[0].cast("bitcast", "float").binary("fadd", value).cast("bitcast", "i32")
        (found,) = run(f, f"atom.{qualifiers}.cas.b32", Out("i32"), At(address), now[0], new)
        return found.compare("ne", now[0]), [found]

    return f.loop([f.of(0)], attempt, lambda found: found)[0].cast("bitcast", "float")


class _FloatOrder:
    """Takes a float's maximum or minimum with integer atomics.

    Floats are ordered as their bits are: as signed numbers from zero up, and backwards as unsigned ones below. So a
    maximum is `max.s` for a positive operand and `min.u` for a negative one, and a minimum is `min.s` or `max.u`.

    By that order, NaNs lie beyond both infinities. A NaN operand is made the one that loses to everything, and changes
    nothing. A NaN in memory that would win against every number is an *obstacle*, which takes a compare-and-swap.
    """

    def __init__(self, kind: str, address: Value, value: Value, qualifiers: str) -> None:
        self.kind, self.address, self.qualifiers = kind, address, qualifiers
        self.width = BITS[value.type]
        self.type, largest = f"i{self.width}", 2 ** (self.width - 1) - 1
        bits = value.cast("bitcast", self.type)
        self.is_number = bits & largest <= _INFINITY_BITS[self.width]
        self.bits = address.f.select(self.is_number, bits, -1 if kind == "max" else largest)

    def update(self, guard: Guard = True) -> Value:
        """Gives the old bits, or 0 if the guard fails."""
        f, old = self.address.f, self.address.f.constant(self.type, 0)
        opposite = "min" if self.kind == "max" else "max"
        for name, applies in (f"{self.kind}.s", self.bits >= 0), (f"{opposite}.u", self.bits < 0):
            instruction = f"atom.{self.qualifiers}.{name}{self.width}"
            (old,) = run(f, instruction, Out.tied(old), At(self.address), self.bits, guard=all_of([guard, applies]))
        return old

    def is_obstacle(self, old: Value) -> Value:
        magnitude = old if self.kind == "max" else old ^ -(2 ** (self.width - 1))
        return self.is_number & (magnitude > _INFINITY_BITS[self.width])

    def update_past_nan(self) -> Value:
        f = self.address.f

        def attempt(_: list[Value]) -> tuple[Value, list[Value]]:
            old, swap = self.update(), f"atom.{self.qualifiers}.cas.b{self.width}"
            (seen,) = run(f, swap, Out.tied(old), At(self.address), old, self.bits, guard=self.is_obstacle(old))
            return ~seen.equals(old), [old]  # again, if another thread replaced the NaN first

        return f.loop([], attempt, lambda _: [])[0]


def float_extreme(kind: str, address: Value, value: Value, qualifiers: str) -> Value:
    """Gives the old value."""
    return _FloatOrder(kind, address, value, qualifiers).update_past_nan().cast("bitcast", value.type)


def _float_extremes(kind: str, updates: Sequence[Update]) -> None:
    """All the atomics are in flight at once. Only a thread that met an obstacle goes through them again."""
    orders = [_FloatOrder(kind, address, value, ptx.space_of(address)) for address, (value,), _ in updates]
    olds = [order.update(update.guard) for order, update in zip(orders, updates, strict=True)]
    for order, old in zip(orders, olds, strict=True):
        with old.f.when(order.is_obstacle(old)):
            order.update_past_nan()
