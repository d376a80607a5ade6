"""Counts bank conflicts, from each thread's address in every shared access of the PTX.

Shared memory has 32 banks of 4-byte words. It serves a warp 128 bytes at a time: all lanes if each
takes up to 4 bytes, 16 lanes if 8, and 8 lanes if 16. Such a group needs one pass for each
different word that it wants from its busiest bank.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from phobos.explain.addresses import accesses
from phobos.explain.facts import Fact, Scheduled
from phobos.explain.listings import Code, Place
from phobos.frozen import frozen
from phobos.intmath import cdiv
from phobos.ir.tile import ops
from phobos.ir.walking import access_of

BANKS = 32


@frozen
class _Cost:
    code: Code
    passes: int | None  # of the worst warp; None if the addresses are not known
    least: int  # the passes that it would take with no conflict


def _count_passes(addresses: np.ndarray, active: np.ndarray, size_bytes: int) -> tuple[int, int]:
    """For one warp: the passes that it takes, and the fewest that it could."""
    lanes = min(32, 4 * BANKS // size_bytes)
    groups = [
        group[chosen] for group, chosen in zip(addresses.reshape(-1, lanes), active.reshape(-1, lanes), strict=True)
    ]
    passes = [int(np.bincount(np.unique(group // 4) % BANKS).max()) for group in groups if group.size]
    return sum(passes), len(passes)


def _costs(kernel: Scheduled) -> Iterator[_Cost]:
    counted: dict[tuple[bytes, bytes, int], tuple[int, int]] = {}
    for code, size, addresses, active in accesses(kernel.ptx, "shared", kernel.job.kernel.threads, {}):
        if addresses is None:
            yield _Cost(code, None, 1)
            continue
        addresses = addresses - addresses[0, 0] // 4 * 4  # moving all by whole words changes nothing
        if (key := (addresses.tobytes(), active.tobytes(), size)) not in counted:
            warps = (_count_passes(*warp, size) for warp in zip(addresses, active, strict=True))
            counted[key] = max(warps, key=lambda pair: pair[0] - pair[1])
        yield _Cost(code, *counted[key])


def bank_facts(kernel: Scheduled) -> Iterator[Fact]:
    lines: dict[tuple[str, int], list[_Cost]] = {}
    for access in _costs(kernel):
        lines.setdefault((access.code.place or kernel.start)[:2], []).append(access)
    for (file, line), costs in lines.items():
        known = [access for access in costs if access.passes is not None]
        passes, least = sum(access.passes or 0 for access in known), sum(access.least for access in known)
        worst = max(known, key=lambda access: (access.passes or 0) / max(1, access.least), default=None)
        ways = cdiv(worst.passes or 0, max(1, worst.least)) if worst else None
        details = {"accesses": len(costs), "unknown": len(costs) - len(known), "ways": ways}
        fact = Fact(Place(file, line), "banks", "", details=details | {"passes": passes, "least": least})
        if worst and passes > least:
            message = f"{ways}-way bank conflicts in {worst.code.opcode}: {passes} passes where {least} would do"
            yield replace(fact, message=message, level="declined", help=_conflict_cure(kernel, worst))
        elif known:
            yield replace(fact, message=f"no bank conflicts in {len(known)} shared access{'es' * (len(known) > 1)}")
        if len(known) < len(costs):
            yield replace(fact, message="bank conflicts depend on the data, since shared addresses do")


def _conflict_cure(kernel: Scheduled, access: _Cost) -> str:
    here = [op for op in kernel.ops if kernel.place(op) == access.code.place]
    if any(found and isinstance(found.root.owner, ops.AllocOp) for found in map(access_of, here)):
        return "give neighbouring lanes neighbouring elements, or pad the tile's rows by one access"
    return "the compiler lays out this buffer, so only another shape of tile or element type changes it"
