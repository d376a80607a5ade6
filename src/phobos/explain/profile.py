"""Puts the samples of Nsight Compute beside the lines that they came from.

`ncu` stops each SM's warps at intervals, and notes for one the instruction that it is at and why it cannot issue it.
Its source page has a row for each instruction, and the disassembler says which line each is of.
"""

from __future__ import annotations

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from phobos.explain.facts import Fact
from phobos.explain.listings import Place, sass_listing
from phobos.frozen import frozen

LEAST_SHARE = 0.005
_STALLS = {
    "long_sb": "waiting for global memory or an mbarrier",
    "short_sb": "waiting for shared memory, a shuffle or a special function",
    "barrier": "waiting at a barrier",
    "membar": "waiting at a fence",
    "gmma": "waiting for wgmma",
    "math": "waiting for a busy arithmetic unit",
    "mio": "queueing for shared memory",
    "lg": "queueing for global memory",
    "wait": "waiting for the last instruction's result",
    "no_inst": "waiting for instructions",
    "branch_resolving": "waiting for a branch",
    "drain": "waiting for its stores, to exit",
    "sleep": "asleep",
    "not_selected": "ready, behind other warps",
    "selected": "issuing instructions",
}


@frozen
class Profile:
    table: str  # the source page, as CSV
    sass: str  # of the very cubin that ran, with its lines


def profile_facts(profile: Profile, files: Sequence[str], start: Place) -> Iterator[Fact]:
    """Each line's share of the time, over all entries, prepasses included. `start` takes what has no line."""
    lines: dict[Place, Counter[str]] = defaultdict(Counter)
    for entry, rows in _instructions(profile.table):
        places = {code.offset_bytes: code.place for code in sass_listing(profile.sass, entry, list(files))}
        for row in rows if places else ():
            place = places.get(int(row["Address"], 16) - int(rows[0]["Address"], 16)) or start
            lines[Place(*place[:2])].update(_stalls(row))
    total = sum(stalls.total() for stalls in lines.values())
    for place, stalls in lines.items():
        if total and (share := stalls.total() / total) >= LEAST_SHARE:
            ((stall, samples),) = stalls.most_common(1)
            message = f"{share:.0%} of the warps' time; {samples / stalls.total():.0%} of that "
            message += _STALLS.get(stall, f"stalled on `{stall}`")
            yield Fact(place, "time", message, details={"share": share, "stall": stall})


def _instructions(table: str) -> list[tuple[str, list[dict[str, str]]]]:
    """For each launch, its entry and its rows."""
    launches, columns = list[tuple[str, list[dict[str, str]]]](), list[str]()
    for row in filter(None, csv.reader(table.splitlines())):
        if row[0] == "Kernel Name":
            launches.append((row[1], []))
        elif row[0] == "Address":
            columns = row
        elif launches and row[0].startswith("0x"):
            launches[-1][1].append(dict(zip(columns, row, strict=False)))
    return launches


def _stalls(row: Mapping[str, str]) -> dict[str, int]:
    """A second set of columns counts only the samples in which no other warp issued either."""
    counts = {
        name: text.replace(",", "") for name, text in row.items() if name.startswith("stall_") and " " not in name
    }
    return {name.removeprefix("stall_"): int(text) for name, text in counts.items() if text.isdecimal()}
