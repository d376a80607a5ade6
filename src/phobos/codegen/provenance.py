"""Remembers how each register's integer was computed, so that a conversion can go back to the bits that were loaded.

    q = words >> 4 * iota & 15          in one register of an MMA's operand

    range       0 to 15
    shift       0, 8, 16, 24, 0, 8, ..      `iota` and constants are known for each thread
    bits        0-3, 8-11, 16-19, ..        of the thread's word

This follows registers and not tiles, so it sees through whatever only renames them: reshapes, transposes, slices and
broadcasts. Floats take part for as long as they hold whole numbers exactly, as `f32(q) - 8.0` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import ml_dtypes
import numpy as np

from phobos.codegen.llvm import Value
from phobos.codegen.words import Part
from phobos.dtypes import BOOL, DType
from phobos.frozen import frozen
from phobos.ir.tile.intervals import Interval, result_of

MOST_DEPTH = 24  # steps to look back through

_ON_TABLES: dict[str, Callable[..., np.ndarray]] = {
    "convert": np.copy,
    "select": np.where,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# These agree with the language only on small operands that are not negative.
_ON_SMALL_TABLES: dict[str, Callable[..., np.ndarray]] = {
    "div": lambda a, b: a // np.maximum(b, 1),
    "rem": lambda a, b: a % np.maximum(b, 1),
    "shl": np.left_shift,
    "shr": np.right_shift,
}


def exact_range(dtype: DType) -> Interval:
    """The integers that the type holds, with no gaps."""
    if not dtype.is_float:
        return Interval.of(dtype)
    limits = ml_dtypes.finfo(dtype.numpy)
    largest = 2 << limits.nmant
    return Interval(-largest if limits.min < 0 else 1, largest)


@frozen
class Bits:
    """Where each bit of an integer comes from, as a [threads, bits] array. One row stands for all threads.

    0 and 1 are those constants, 2 * (i + 1) is bit i of `word`, and one more than that is its inverse.
    """

    word: Value
    sources: np.ndarray


@frozen(eq=False)
class Node:
    """One register's value, as `fn` of `args`. A leaf has no `fn`."""

    value: Value
    dtype: DType
    fn: str | None = None
    args: tuple[Node, ...] = ()
    broadcasts: tuple[bool, ...] = ()  # for each operand, whether it is smaller than the result
    positions: np.ndarray | None = None  # of an `iota`, for each thread
    depth: int = 0

    @cached_property
    def table(self) -> np.ndarray | None:
        """The integer in each thread, if that is known now. One entry stands for all threads."""
        if self.dtype.is_float:
            return None
        if self.value.number is not None:
            return np.array([int(self.value.number)]).astype(self.dtype.numpy).astype(np.int64)
        tables = [arg.table for arg in self.args if arg.table is not None]
        if not self.fn or len(tables) < len(self.args):
            return self.positions
        function = _ON_TABLES.get(self.fn)
        most_right = self.dtype.bits - 1 if self.fn in ("shl", "shr") else 2**31
        if not function and min(table.min() for table in tables) >= 0 and tables[-1].max() <= most_right:
            function = _ON_SMALL_TABLES.get(self.fn)
        return function(*tables).astype(self.dtype.numpy).astype(np.int64) if function else None

    @cached_property
    def range(self) -> Interval | None:
        """None for a float that may be no whole number, or -0.0."""
        if self.table is not None:
            return Interval(int(self.table.min()), int(self.table.max()))
        if self.dtype.is_float and (number := self.value.number) is not None:
            if self.dtype.is_narrow:  # it is held as its bits
                number = float(np.array(number, f"i{self.dtype.bytes}").view(self.dtype.numpy))
            is_whole = float(number).is_integer() and repr(float(number)) != "-0.0"
            return Interval(int(number), int(number)) if is_whole else None
        return self.exact or (None if self.dtype.is_float else Interval.of(self.dtype))

    @cached_property
    def exact(self) -> Interval | None:
        """The range, if this step neither wraps nor rounds."""
        ranges = [arg.range for arg in self.args if arg.range]
        if not self.fn or len(ranges) < len(self.args) or self.dtype == BOOL:
            return None
        found = result_of(self.fn, ranges, self.dtype.bits)
        return found if found and found in exact_range(self.dtype) else None

    @cached_property
    def bits(self) -> Bits:
        """Where each bit of this integer comes from. At worst, the word that holds them is the value itself."""
        is_on_integers = self.fn and not any(arg.dtype.is_float for arg in self.args)
        if is_on_integers and (found := self._moved_bits()):
            return found
        value, count = self.value, self.dtype.bits
        word, first = (value.word, value.index * count) if isinstance(value, Part) else (value, 0)
        return Bits(word, 2 * (np.arange(first, first + count)[None] + 1))

    def _moved_bits(self) -> Bits | None:
        """The result's bits, if the step only moves, masks or inverts the bits of one word."""
        fn, count = self.fn, self.dtype.bits
        if fn == "select":
            condition, a, b = self.args[0].table, self.args[1].bits, self.args[2].bits
            if condition is not None and condition.min() == condition.max():
                return a if condition[0] else b
            if condition is None or a.word is not b.word:
                return None
            return Bits(a.word, np.where(condition[:, None], a.sources, b.sources))
        if fn in ("convert", "bitcast"):
            return self.args[0].shifted(np.array([0]), count)
        if len(self.args) != 2:
            return None
        source, other = self.args
        if fn in ("and", "or", "xor", "mul") and other.table is None:
            other, source = self.args
        if (table := other.table) is None:
            return None
        if fn in ("mul", "div", "rem"):
            is_power_of_two = table.min() > 0 and not (table & (table - 1)).any()
            if not is_power_of_two or (fn != "mul" and (not source.range or source.range.low < 0)):
                return None
            fn = {"mul": "shl", "div": "shr", "rem": "and"}[fn]
            table = table - 1 if fn == "and" else np.log2(table).astype(np.int64)
        if fn in ("shl", "shr"):
            distances = table & (count - 1)
            return source.shifted(distances if fn == "shr" else -distances, count)
        mask, sources = (table[:, None] >> np.arange(count)) & 1, source.bits.sources
        masked = {"and": sources * mask, "or": np.where(mask, 1, sources), "xor": sources ^ mask}
        return Bits(source.bits.word, masked[fn]) if fn in masked else None

    def shifted(self, down: np.ndarray, count: int) -> Bits:
        """`count` bits from position `down` on. There are zeros below the integer, and its sign above."""
        sources, places = self.bits.sources, down[:, None] + np.arange(count)
        taken = np.take_along_axis(sources, places.clip(0, self.dtype.bits - 1), axis=1)
        is_zero = (places < 0) | ((places >= self.dtype.bits) & (self.dtype.kind != "int"))
        return Bits(self.bits.word, np.where(is_zero, 0, taken))


@dataclass
class Provenance:
    _nodes: dict[tuple[Value, DType], Node] = field(default_factory=dict)

    def of(self, value: Value, dtype: DType) -> Node:
        return self._nodes.get((value, dtype)) or self._add(Node(value, dtype))

    def _add(self, node: Node) -> Node:
        return self._nodes.setdefault((node.value, node.dtype), node)

    def record_iota(self, value: Value, dtype: DType, positions: np.ndarray) -> None:
        self._add(Node(value, dtype, positions=positions))

    def record(
        self,
        fn: str,
        results: Sequence[Value],
        dtype: DType,
        operands: Sequence[tuple[Sequence[Value], DType]],
        broadcasts: tuple[bool, ...],
    ) -> None:
        """Each operand has a value for each of the results."""
        floats = [(values[0], kind) for values, kind in operands if kind.is_float]
        is_conversion = fn in ("convert", "from_e2m1")
        is_followed = is_conversion or (fn in ("add", "sub") and all(self.of(*first).range for first in floats))
        if (floats or dtype.is_float) and not is_followed:
            return
        for register, result in enumerate(results):
            args = tuple(self.of(values[register], kind) for values, kind in operands)
            if (depth := 1 + max(arg.depth for arg in args)) <= MOST_DEPTH:
                self._add(Node(result, dtype, fn, args, broadcasts, depth=depth))
