"""What the threads that hold a line do together in a sort. `layout.sorting` says what lines and teams are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.emitter import CONSUMER_BARRIER, Emitter
from phobos.codegen.llvm import BITS, Number, Value
from phobos.codegen.sort_keys import Key, shuffled
from phobos.layout.registers import places
from phobos.layout.sorting import Lines


class Team:
    """This thread's team. Its members are numbered through its lanes, and then through its warps."""

    def __init__(self, e: Emitter, lines: Lines, buffer: Value | None) -> None:
        self.e, self.lines, self._buffer = e, lines, buffer
        self.lanes, self.warps = lines.lanes, lines.warps
        self._places = [(mode.size, place) for mode, place in places(lines.layout.thread) if mode.axis == lines.axis]
        self.member, self.number = self._numbered(along=True), self._numbered(along=False)
        self.lane, self.warp = self.member % self.lanes, self.member // self.lanes

    def _numbered(self, along: bool) -> Value:
        number, count = self.e.f.of(0), 1
        for mode, digit in self.e.digits(self.lines.layout.thread, self.e.thread):
            if (mode.axis == self.lines.axis) == along:
                number, count = number + digit * count, count * mode.size
        return number

    @property
    def buffer(self) -> Value:
        assert self._buffer is not None
        return self._buffer

    def thread_offset(self, member: Number) -> Number:
        """How far a member's thread is from the team's first."""
        offset: Number = 0
        for size, place in self._places:
            offset, member = offset + member % size * place, member // size
        return offset

    def fold(self, keys: Sequence[Key], combine: Callable[[Key, Key], Key], first_bit: int = 0) -> list[Key]:
        """Each combined with those of all members. There is one for each of the thread's lines.

        Members whose numbers differ only below `first_bit` have the same, and count as one.
        """
        keys = self.fold_lanes(keys, combine, slice(first_bit, None))
        return [reduce(combine, found) for found in self._of_all_warps(keys)]

    def fold_lanes(self, keys: Sequence[Key], combine: Callable[[Key, Key], Key], bits: slice) -> Sequence[Key]:
        """Combines keys among the members of a warp whose numbers differ in these bits."""
        for bit in self.lines.layout.lane_bits(self.lines.axis)[bits]:
            keys = [combine(key, shuffled(key, bit)) for key in keys]
        return keys

    def count(self, counts: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """For each, its sum over the members before this one, and its sum over all."""
        f, befores, totals = self.e.f, [self.e.f.of(0)] * len(counts), list(counts)
        for bit in self.lines.layout.lane_bits(self.lines.axis):
            others, is_later = [ptx.shuffle(total, "bfly", bit) for total in totals], (self.e.lane & bit) > 0
            befores = [before + f.select(is_later, other, 0) for before, other in zip(befores, others, strict=True)]
            totals = [total + other for total, other in zip(totals, others, strict=True)]
        for line, found in enumerate(self._of_all_warps([(total,) for total in totals])):
            earlier = [f.select(self.warp > warp, total, 0) for warp, (total,) in enumerate(found[:-1])]
            befores[line], totals[line] = sum(earlier, befores[line]), f.of(sum(total for (total,) in found))
        return befores, totals

    def _of_all_warps(self, keys: Sequence[Key]) -> list[list[Key]]:
        """For each key, on which a warp's members agree, that of every warp. A line has 16 bytes for each warp."""
        if self.warps == 1:
            return [[key] for key in keys]
        first = self.buffer + self.number * (len(keys) * self.warps * 16)
        starts = [[first + (2 * line + word) * self.warps * 8 for word in range(2)] for line in range(len(keys))]
        for key, addresses in zip(keys, starts, strict=True):
            for word, address in zip(key, addresses, strict=False):
                ptx.store(address + self.warp * (BITS[word.type] // 8), [word], self.lane.equals(0))
        self.e.barrier()
        found = []
        for key, addresses in zip(keys, starts, strict=True):
            words = [self._read(address, word.type) for word, address in zip(key, addresses, strict=False)]
            found.append(list(zip(*words, strict=True)))
        self.e.barrier()
        return found

    def _read(self, address: Value, type: str) -> list[Value]:
        word_bytes = BITS[type] // 8
        run = min(self.warps & -self.warps, 16 // word_bytes)
        vectors = (ptx.load(address + first * word_bytes, type, run) for first in range(0, self.warps, run))
        return [word for vector in vectors for word in vector]

    def holds_anywhere(self, condition: Value) -> Value:
        """Whether it holds for this team, or for another with which this one shares shuffles or barriers."""
        if self.lines.teams == 1 or (self.warps, self.lanes) == (1, 32):
            return condition
        if self.warps == 1:
            return ptx.vote(condition, "any")
        barrier = (CONSUMER_BARRIER, self.e.entry.threads) if self.e.has_roles else (0,)
        return run(self.e.f, "bar.red.or.pred", Out("i1"), *barrier, condition)[0]
