"""Blackwell's tensor memory instructions, but for the MMA. Only `cta_group::1` is known.

A load or store moves a register for each thread of a warp and each repetition, between these cells. `t` is the thread
within its warp, and `r` the register.

    shape        lane                     column
    32x32b       t                        r
    16x32bx2     t % 16                   r, plus the instruction's offset in threads 16 to 31
    16x64b       t / 4 + 8 (t % 2)        t / 2 % 2 + 2 r
    16x128b      t / 4 + 8 (r % 2)        t % 4 + 4 (r / 2)
    16x256b      t / 4 + 8 (r / 2 % 2)    2 (t % 4) + r % 2 + 8 (r / 4)

With `pack::16b` or `unpack::16b` the halves of a register are the low halves of two neighbouring cells.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.decoder import Decoder, Run, elements, handles, literal
from phobos.sim.faults import Fault, Unsupported
from phobos.sim.instructions import mbarrier
from phobos.sim.memory import REGION_BITS
from phobos.sim.storage import RANK_SHIFT
from phobos.sim.tensor_memory import Cells, Kind, split_address
from phobos.sim.threads import WARP, Threads

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_SHAPES: dict[str, tuple[int, Callable]] = {  # the registers of one repetition, and the table above
    "32x32b": (1, lambda t, r: (t, r)),
    "16x32bx2": (1, lambda t, r: (t % 16, r)),
    "16x64b": (1, lambda t, r: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * r)),
    "16x128b": (2, lambda t, r: (t // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2))),
    "16x256b": (4, lambda t, r: (t // 4 + 8 * (r // 2 % 2), 2 * (t % 4) + r % 2 + 8 * (r // 4))),
}
_MOST_REGISTERS = 128


def _by_warp(threads: Threads, values: np.ndarray, what: str) -> list[tuple[int, int]]:
    """Each warp with the value that all its threads give."""
    if threads.in_whole_warps != threads.bits:
        raise Fault("this instruction takes all 32 threads of a warp")
    rows = values.reshape(-1, WARP)
    if np.count_nonzero(rows != rows[:, :1]):
        raise Fault(f"the threads of a warp give different {what}")
    return list(zip(threads.warps, rows[:, 0].tolist(), strict=True))


@handles("tcgen05.alloc")
def allocate(op: Decoder) -> Run:
    op.meets = "warp"
    op.ignore("cta_group::1", "sync", "aligned")
    space, target, count = op.take_space(), op.address(op.operands[0]), op.source(op.operands[1], "u32")

    def run(cta: Cta, threads: Threads) -> None:
        counts = dict(_by_warp(threads, threads.pick(cta.registers[count]), "counts"))
        for warp, address in _by_warp(threads, target(cta, threads), "addresses"):
            start = np.array([cta.tensor_memory.allocate(counts[warp])], np.uint32)
            at = np.array([address if space else address % (1 << REGION_BITS)])
            cta.shared.store(cta, cta.shared.batch(np.array([WARP * warp]), at, 4), start.view("V4"))
        cta.clocks.sync_lanes(threads, cta.grid.now)

    return run


@handles("tcgen05.dealloc")
def deallocate(op: Decoder) -> Run:
    op.meets = "warp"
    op.ignore("cta_group::1", "sync", "aligned")
    start, count = (op.source(text, "u32") for text in op.operands)

    def run(cta: Cta, threads: Threads) -> None:
        counts = dict(_by_warp(threads, threads.pick(cta.registers[count]), "counts"))
        for warp, address in _by_warp(threads, threads.pick(cta.registers[start]), "addresses"):
            cta.tensor_memory.free(warp, address, counts[warp])

    return run


@handles("tcgen05.relinquish_alloc_permit")
def relinquish(op: Decoder) -> Run:
    op.meets = "warp"
    op.ignore("cta_group::1", "sync", "aligned")

    def run(cta: Cta, threads: Threads) -> None:
        cta.tensor_memory.may_allocate = 0

    return run


@handles("tcgen05.ld.sync.aligned", "tcgen05.st.sync.aligned")
def move(op: Decoder) -> Run:
    op.meets = "warp"
    loading, shape = op.name.startswith("tcgen05.ld"), op.take_one(_SHAPES)
    repetitions = int(op.take_one([f"x{1 << n}" for n in range(8)])[1:])
    packed = op.take("pack::16b" if loading else "unpack::16b")
    registers, place, *offset = op.operands if loading else [op.operands[-1], *op.operands[:-1]]
    slots = [(op.target if loading else op.source)(text, "b32") for text in elements(registers)]
    each, layout = _SHAPES[shape]
    if len(slots) != each * repetitions or len(slots) > _MOST_REGISTERS or len(offset) != (shape == "16x32bx2"):
        raise Unsupported("it has the wrong number of operands")
    address, t = op.address(place), np.arange(WARP)

    # [cells of a register, registers, threads]
    lanes, columns = layout(t, np.arange(len(slots))[:, None])
    columns = np.stack([2 * columns, 2 * columns + 1] if packed else [columns])
    lanes, columns = np.broadcast_arrays(lanes, columns + (t // 16 * literal(offset[0]) if offset else 0))
    height, width = int(lanes.max()) + 1, int(columns.max()) + 1

    def cells_by_warp(cta: Cta, threads: Threads) -> list[tuple[int, Cells]]:
        found: list[tuple[int, Cells]] = []
        for warp, at in _by_warp(threads, address(cta, threads), "addresses"):
            (lane, column), own = split_address(at), warp % 4 * WARP
            if lane not in range(own, own + WARP, height):
                message = f"out of bounds: {height} lanes of tensor memory from lane {lane}"
                raise Fault(f"{message}, where warp {warp} reaches lanes {own} to {own + WARP - 1}", WARP * warp + t)
            cta.tensor_memory.require_allocated(column, column + width)
            found.append((warp, (lane + lanes, column + columns)))
        return found

    def load(cta: Cta, threads: Threads) -> None:
        stamp = cta.stamp()
        parts = [cta.tensor_memory.read(warp, "ld", cells, stamp) for warp, cells in cells_by_warp(cta, threads)]
        words = np.concatenate(parts, axis=2)
        cta.scatter(slots, threads, (words[0] & 0xFFFF) | (words[1] << 16) if packed else words[0])

    def store(cta: Cta, threads: Threads) -> None:
        stamp, words = cta.stamp(), cta.gather(slots, threads)
        words = np.stack([words & 0xFFFF, words >> 16] if packed else [words])
        for i, (warp, cells) in enumerate(cells_by_warp(cta, threads)):
            cta.tensor_memory.write(warp, cells, stamp, words[:, :, WARP * i : WARP * (i + 1)])

    return load if loading else store


@handles("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def wait(op: Decoder) -> Run:
    """It orders memory. A loaded register may be used before it, since the manual promises that dependency."""
    op.meets = "warp"
    kind: Kind = "ld" if "::ld" in op.name else "st"
    return lambda cta, threads: cta.tensor_memory.pass_point(threads, kind)


@handles("tcgen05.fence::before_thread_sync")
def fence_before(op: Decoder) -> Run:
    return lambda cta, threads: cta.tensor_memory.pass_point(threads, "fence")


@handles("tcgen05.fence::after_thread_sync")
def fence_after(op: Decoder) -> Run:
    return lambda cta, threads: cta.tensor_memory.fence_after(threads)


@handles("tcgen05.commit")
def commit(op: Decoder) -> Run:
    """Each thread arrives once, for the MMAs that it has issued. A multicast arrives at one offset in several CTAs."""
    op.ignore("cta_group::1", "shared::cluster")
    op.take_one(["mbarrier::arrive::one"])
    address = op.address(op.operands[0])
    multicast = op.source(op.operands[1], "b16") if op.take("multicast::cluster") else None

    def run(cta: Cta, threads: Threads) -> None:
        for thread, at in zip(threads.ids.tolist(), address(cta, threads).tolist(), strict=True):
            rank, offset = divmod(at % (1 << REGION_BITS), 1 << RANK_SHIFT)
            mask, issuer = 1 << rank if multicast is None else int(cta.registers[multicast][thread]), 1 << thread
            for owner in [cta.visit(r, np.array([thread])) for r in range(mask.bit_length()) if (mask >> r) & 1]:
                barrier = mbarrier.find(cta, cta.threads(issuer), owner.shared_window + offset)
                barrier.arrive(1, cta.tensor_memory.commit(thread))

    return run
