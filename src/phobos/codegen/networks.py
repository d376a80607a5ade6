"""Sorts the keys that a team holds, by a bitonic network.

First each thread sorts its own keys. Then sorted runs are merged in pairs until one is left. Here two runs of four,
in four threads with two keys each, become one:

    thread           0       1       2       3
    two runs       1   4   5   8 | 2   3   6   7
    mirror         1   4   3   2   8   5   6   7     each key meets its mirror image, and the smaller goes left
    halve          1   2   3   4   6   5   8   7     thread t meets t ^ 1; in longer runs first t ^ 2, and so on
    in each thread 1   2   3   4   5   6   7   8

Threads meet by shuffles, or through shared memory if they are in different warps. Smaller keys always go left, so a
team that is no power of two only has to skip the meetings with threads that it lacks.

The merges differ only in who meets whom. So they are a loop, and the code's size follows the keys of one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from phobos.codegen import ptx
from phobos.codegen.llvm import BITS, Guard, Number, Value, all_of
from phobos.codegen.sort_keys import Key, chosen, in_order, is_less, shuffled
from phobos.codegen.teams import Team
from phobos.layout.sorting import Pair, bitonic_network, sorting_network

MOST_UNROLLED = 4  # keys in a thread. With so few, a loop's own instructions would count.


def sort_lines(team: Team, lines: Sequence[Sequence[Key]], members: int, per_round: int = 0) -> list[list[Key]]:
    """Sorts each line among the team's first `members`, so that each of them ends with a run of it.

    If they are more than a warp's, the team's buffer has room for `per_round` keys of every thread.
    """
    network = _Network(team, len(lines[0]), len(lines[0][0]), members, per_round)
    keys = network.run([key for line in lines for key in line])
    return [keys[first : first + network.run_length] for first in range(0, len(keys), network.run_length)]


class _Network:
    """Its methods take all keys of the thread, line after line."""

    def __init__(self, team: Team, run_length: int, words: int, members: int, per_round: int) -> None:
        self.team, self.f = team, team.e.f
        self.run_length, self.words, self.members, self.per_round = run_length, words, members, per_round

    def run(self, keys: list[Key]) -> list[Key]:
        keys, merges = self._in_thread(keys, sorting_network(self.run_length)), (self.members - 1).bit_length()
        return self._repeat(merges, keys, self._merge)

    def _merge(self, level: Number, keys: list[Key]) -> list[Key]:
        """Merges pairs of sorted runs, each of which lies in 2^level threads."""
        size = self._power(level)
        keys = self._meet(keys, 2 * size - 1, mirrors=True)
        keys = self._repeat(level, keys, lambda step, keys: self._meet(keys, self._power(level - 1 - step)))
        return self._in_thread(keys, bitonic_network(self.run_length))

    def _power(self, exponent: Number) -> Number:
        return self.f.of(1).binary("shl", exponent) if isinstance(exponent, Value) else 1 << exponent

    def _repeat(self, count: Number, keys: list[Key], step: Callable[[Number, list[Key]], list[Key]]) -> list[Key]:
        if isinstance(count, int) and (len(keys) <= MOST_UNROLLED or count <= 1):
            for index in range(count):
                keys = step(index, keys)
            return keys
        words = self.f.count(self.f.of(0), count, 1, _words(keys), lambda i, now: _words(step(i, self._keys(now))))
        return self._keys(words)

    def _keys(self, words: Sequence[Value]) -> list[Key]:
        return [tuple(words[first : first + self.words]) for first in range(0, len(words), self.words)]

    def _in_thread(self, keys: list[Key], pairs: Sequence[Pair]) -> list[Key]:
        keys = list(keys)
        for first in range(0, len(keys), self.run_length):
            for low, high in pairs:
                keys[first + low], keys[first + high] = in_order(keys[first + low], keys[first + high])
        return keys

    def _meet(self, keys: list[Key], flipped: Number, mirrors: bool = False) -> list[Key]:
        """Compares keys with the member whose number differs in the bits `flipped`. The lower keeps the smaller."""
        team, run = self.team, self.run_length
        partner = team.member ^ flipped
        is_upper = partner < team.member
        sent = [keys[at + run - 1 - 2 * (at % run)] for at in range(len(keys))] if mirrors else keys

        def kept(own: Key, other: Key, exists: Guard = True) -> Key:
            return chosen(all_of([is_less(other, own) ^ is_upper, exists]), other, own)

        def by_shuffles() -> list[Value]:
            lane_xor = team.thread_offset(flipped)
            return _words([kept(own, shuffled(key, lane_xor)) for own, key in zip(keys, sent, strict=True)])

        def between_warps() -> list[Value]:
            exists = self.members.bit_count() == 1 or partner < self.members
            others = self._exchange(sent, self.f.select(exists, partner, team.member))
            return _words([kept(own, other, exists) for own, other in zip(keys, others, strict=True)])

        is_near = self.members <= team.lanes or flipped < team.lanes
        if isinstance(is_near, Value):
            return self._keys(self.f.branch(is_near, by_shuffles, between_warps))
        return self._keys(by_shuffles() if is_near else between_warps())

    def _exchange(self, keys: list[Key], partner: Value) -> list[Key]:
        """The partner's keys. Each word has a row of the buffer, with a place for every thread."""
        team, e, found = self.team, self.team.e, list[Value]()
        other = e.thread + team.thread_offset(partner) - team.thread_offset(team.member)
        for first in range(0, len(keys), self.per_round):
            row, places = team.buffer, []
            for word in _words(keys[first : first + self.per_round]):
                word_bytes = BITS[word.type] // 8
                ptx.store(row + e.thread * word_bytes, [word])
                places.append((row + other * word_bytes, word.type))
                row += e.entry.threads * word_bytes
            e.barrier()
            found += [ptx.load(address, type)[0] for address, type in places]
            e.barrier()
        return self._keys(found)


def _words(keys: Sequence[Key]) -> list[Value]:
    return [word for key in keys for word in key]
