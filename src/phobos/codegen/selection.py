"""Finds the first k keys of each line without sorting it.

For a few, each pass over the keys finds the next. For more, a bisection looks for a bound that has at least k keys
below it, and no more than fit a buffer of about 2 k. A step costs a comparison for each key, and a sum over the team.
Here k is 3, and the buffer holds 6:

    keys        1  2    5  6  7  9  10  12     20     31     40     58
    bound 20    *  *    *  *  *  *  *   *                                8 are too many
    bound 10    *  *    *  *  *  *                                       6 will do

Those go to the buffer, where one warp sorts them. No two keys are equal, so the search always ends. It starts between
the smallest key and the largest of at least k groups' smallest, and most data then takes two or three steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run_all
from phobos.codegen.llvm import BITS, Value
from phobos.codegen.networks import sort_lines
from phobos.codegen.numbers import apply
from phobos.codegen.sort_keys import Key, Keys, chosen, in_order, is_less
from phobos.codegen.teams import Team
from phobos.frozen import frozen
from phobos.intmath import cdiv
from phobos.layout.sorting import SortPlan

ENOUGH_GROUPS = 128  # with fewer, normally distributed keys take no fewer steps


@frozen
class Entry:
    """An element of a line, as its thread has it."""

    rank: Value
    low: Value
    offset: int  # of its position from the thread's first


def select_by_passes(team: Team, keys: Keys, lines: Sequence[Sequence[Entry]], kept: int) -> list[list[Key]]:
    """The first `kept` keys of each line, dealt out to the lanes in turn."""
    left = [[keys.join(entry.rank, entry.low) for entry in line] for line in lines]
    found = [[keys.last] * cdiv(kept, team.lanes) for _ in lines]

    def smaller(a: Key, b: Key) -> Key:
        return in_order(a, b)[0]

    for place in range(kept):
        register, lane = divmod(place, team.lanes)
        for line, best in enumerate(team.fold([reduce(smaller, own) for own in left], smaller)):
            found[line][register] = chosen(team.lane.equals(lane), best, found[line][register])
            left[line] = [chosen(is_less(best, key), key, keys.last) for key in left[line]]
    return found


def select_by_bisection(
    team: Team, keys: Keys, lines: Sequence[Sequence[Entry]], kept: int, plan: SortPlan, origin: Value
) -> list[list[Key]]:
    """As `select_by_passes`, by a search for a bound. `origin` is the thread's first position."""
    f, lanes, key_bytes = keys.f, team.lanes, keys.key_bytes
    line_bytes = plan.candidates * key_bytes
    first = team.buffer + plan.partials_bytes + team.number * (len(lines) * line_bytes)
    buffers = [first + line * line_bytes for line in range(len(lines))]
    bounds, befores, totals = _bisect(team, keys, lines, kept, plan.candidates, origin)
    for line, bound, before, buffer in zip(lines, bounds, befores, buffers, strict=True):
        address = buffer + before * key_bytes
        words, own_bound = _shifted(keys, line, bound, origin)
        for entry, word in zip(line, words, strict=True):
            is_below = is_less((word,), (own_bound,))
            # A word at a time, since a wider store would tie up a pair of registers for each rank.
            for at, part in enumerate((entry.low, entry.rank) if key_bytes == 8 else keys.join(entry.rank, entry.low)):
                ptx.store(address + 4 * at, [part], is_below)
            address = f.select(is_below, address + key_bytes, address)
    team.e.barrier()

    def read(buffer: Value, place: Value) -> Key:
        return tuple(ptx.load(buffer + place * key_bytes, keys.type))

    with f.when(team.warp.equals(0)):
        places = [team.lane + start for start in range(0, plan.candidates, lanes)]
        candidates = [
            [chosen(place < total, read(buffer, place), keys.last) for place in places]
            for buffer, total in zip(buffers, totals, strict=True)
        ]
        ptx.sync_warp(f)
        for buffer, run in zip(buffers, sort_lines(team, candidates, lanes), strict=True):
            for index, key in enumerate(run):
                ptx.store(buffer + (team.lane * len(run) + index) * key_bytes, key)
    team.e.barrier()
    return [[read(buffer, team.lane + start) for start in range(0, kept, lanes)] for buffer in buffers]


def _shifted(keys: Keys, line: Sequence[Entry], bound: Value, origin: Value) -> tuple[list[Value], Value]:
    """The keys and the bound, less the thread's origin. Then the low fields are constants, in no register."""
    shift = (origin * keys.position_unit).resized(keys.type)
    own_bound = keys.f.intrinsic(f"ssub.sat.{keys.type}", keys.type, bound, shift)
    return [keys.join(entry.rank, entry.offset * keys.position_unit)[0] for entry in line], own_bound


def _plus_if_less(number: Value, a: Value, b: Value) -> Value:
    """Adds 1 under a predicate, where LLVM's select would take two instructions."""
    total = Out.tied(number)
    test, addition = (f"setp.lt.s{BITS[a.type]} less,", a, b), ("@less add.s32", total, total, 1)
    return run_all(number.f, [("{",), (".reg .pred less;",), test, addition, ("}",)], pure=True)[0]


def _bisect(
    team: Team, keys: Keys, lines: Sequence[Sequence[Entry]], least: int, most: int, origin: Value
) -> tuple[list[Value], list[Value], list[Value]]:
    """For each line: a bound with `least` to `most` keys below it, how many of them earlier members have, and all."""
    f, count = keys.f, len(lines)

    def step(ends: list[Value]) -> tuple[Value, list[Value]]:
        lows, highs = ends[:count], ends[count:]
        bounds = [low + ((high - low) >> 1) for low, high in zip(lows, highs, strict=True)]
        owns = [_count_below(*_shifted(keys, line, bound, origin)) for line, bound in zip(lines, bounds, strict=True)]
        befores, totals = team.count(owns)
        # At a bound that will do, both ends meet.
        for line, (bound, total) in enumerate(zip(bounds, totals, strict=True)):
            lows[line] = f.select(total > most, lows[line], bound + (total < least).cast("zext", keys.type))
            highs[line] = f.select(total < least, highs[line], bound - (total > most).cast("zext", keys.type))
        goes_on = reduce(Value.__or__, [(total < least) | (total > most) for total in totals])
        return team.holds_anywhere(goes_on), [*lows, *highs, *befores, *totals]

    # An end stands for the last bound. If ptxas knew them equal, it would keep each comparison's result in a register.
    found = f.loop(_first_ends(team, keys, lines, least), step, lambda now: now[: 2 * count])[count:]
    return found[:count], found[count : 2 * count], found[2 * count :]


def _count_below(words: Sequence[Value], bound: Value) -> Value:
    chains = [bound.f.of(0)] * 2  # side by side, so that one addition need not wait for the last
    for index, word in enumerate(words):
        chains[index % 2] = _plus_if_less(chains[index % 2], word, bound)
    return chains[0] + chains[1]


def _first_ends(team: Team, keys: Keys, lines: Sequence[Sequence[Entry]], least: int) -> list[Value]:
    """A bound for each line with no key below it, and then one for each with `least` or more.

    The fewer the groups, the closer the two are. So a group is part of a thread's keys, or those of several lanes.
    """
    smaller, larger, members = partial(apply, "min"), partial(apply, "max"), team.lanes * team.warps
    groups, joined = cdiv(least, members), min(team.lanes, members // max(least, ENOUGH_GROUPS))
    joined_bits = max(1, joined).bit_length() - 1
    ranges: list[Key] = []
    for line in lines:
        firsts: list[Key] = [(reduce(smaller, [one.rank for one in line[group::groups]]),) for group in range(groups)]
        ranks = [rank for (rank,) in team.fold_lanes(firsts, lambda a, b: (smaller(*a, *b),), slice(joined_bits))]
        ranges.append((reduce(smaller, ranks), reduce(larger, ranks)))
    found = team.fold(ranges, lambda a, b: (smaller(a[0], b[0]), larger(a[1], b[1])), joined_bits)
    past_positions = 1 << (keys.low_bits - 1)
    return [keys.join(low, 0)[0] for low, _ in found] + [keys.join(high, past_positions)[0] for _, high in found]
