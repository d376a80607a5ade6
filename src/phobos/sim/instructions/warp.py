"""Exchanges among a warp's lanes. None of them orders memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.faults import Fault
from phobos.sim.instructions.bits import LOGIC
from phobos.sim.numbers import U32
from phobos.sim.storage import POISON
from phobos.sim.threads import WARP, Threads

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_LANES = np.arange(WARP, dtype=U32)


def _ballot(flags: np.ndarray) -> np.ndarray:
    """Gives each thread a bit for each lane of its warp."""
    return np.packbits(flags, bitorder="little").view(U32).repeat(WARP)


def _partners(cta: Cta, threads: Threads, members: int) -> np.ndarray:
    """For each thread, the lanes that take part with it."""
    masks = cta.registers[members]
    outside = threads.mask & ((masks.reshape(-1, WARP) >> _LANES) & 1 == 0).ravel()
    if outside.any():
        raise Fault("the member mask leaves out a lane that runs the instruction", np.flatnonzero(outside))
    return masks & _ballot(threads.mask)


@handles("shfl.sync")
def shuffle(op: Decoder) -> Run:
    """`c` holds the lanes' segment mask in bits 8-12, and the last lane that may be read in bits 0-4."""
    mode = op.take_one(("up", "down", "bfly", "idx"))
    value_text, _, flag_text = op.operands[0].partition("|")
    result, flag = op.target(value_text, "b32"), op.target(flag_text, "pred") if flag_text else None
    a, b, c = (op.source(text, "b32") for text in op.operands[1:4])
    members = op.meet_members(op.operands[4])
    fixed = {b, c, members} <= op.slots.constants.keys()
    routes: dict[tuple[int, int], tuple[np.ndarray, ...]] = {}

    def route(cta: Cta, threads: Threads) -> tuple[np.ndarray, ...]:
        ids, step, control = np.arange(cta.size), cta.registers[b] & 31, cta.registers[c]
        lane, segment = ids % WARP, (control >> 8) & 31
        limit = (lane & segment) | (control & 31 & ~segment)
        indexed = (lane & segment) | (step & ~segment)
        source = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": indexed}
        inside = source[mode] >= limit if mode == "up" else source[mode] <= limit
        chosen = np.where(inside, source[mode], lane)
        absent = threads.mask & ((_partners(cta, threads, members) >> chosen) & 1 == 0)
        return ids - lane + chosen, inside, np.flatnonzero(absent)

    def run(cta: Cta, threads: Threads) -> None:
        key = cta.size, threads.bits
        if not fixed or key not in routes:
            routes[key] = route(cta, threads)
        sources, inside, absent = routes[key]
        values = cta.registers[a].take(sources)
        values[absent] = POISON * 0x01010101  # what a lane that takes no part gives is undefined
        cta.write(result, threads, values)
        if flag is not None:
            cta.write(flag, threads, inside)

    return run


@handles("vote.sync")
def vote(op: Decoder) -> Run:
    mode = op.take_one(("all", "any", "uni", "ballot"))
    result, opinion = op.target(op.operands[0], op.types[0]), op.reader(op.operands[1], "pred")
    members = op.meet_members(op.operands[2])

    def run(cta: Cta, threads: Threads) -> None:
        voters = _partners(cta, threads, members)
        ayes = _ballot(opinion(cta)) & voters
        answers = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters, "uni": (ayes == 0) | (ayes == voters)}
        cta.write(result, threads, answers[mode])

    return run


@handles("activemask")
def active_mask(op: Decoder) -> Run:
    result = op.target(op.operands[0], "b32")
    return lambda cta, threads: cta.write(result, threads, _ballot(threads.mask))


@handles("elect.sync")
def elect(op: Decoder) -> Run:
    lane_text, flag_text = op.operands[0].split("|")
    lane, flag, members = op.target(lane_text, "b32"), op.target(flag_text, "pred"), op.meet_members(op.operands[1])

    def run(cta: Cta, threads: Threads) -> None:
        partners = _partners(cta, threads, members)
        lowest = np.bitwise_count(~partners & (partners - 1)).astype(U32)
        cta.write(lane, threads, lowest)
        cta.write(flag, threads, (lowest.reshape(-1, WARP) == _LANES).ravel())

    return run


@handles("redux.sync")
def reduce(op: Decoder) -> Run:
    (name,) = op.types
    functions: dict[str, np.ufunc] = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
    function = functions[op.take_one(functions)]
    result, source = op.target(op.operands[0], name), op.reader(op.operands[1], name)
    members = op.meet_members(op.operands[2])

    def run(cta: Cta, threads: Threads) -> None:
        values, partners = source(cta), _partners(cta, threads, members)
        totals = np.zeros_like(values)
        for warp in threads.warps:
            lanes = slice(warp * WARP, (warp + 1) * WARP)
            for mask in set(partners[lanes][threads.mask[lanes]].tolist()):
                chosen = (mask >> _LANES) & 1 != 0
                totals[lanes][chosen] = function.reduce(values[lanes][chosen], dtype=values.dtype)
        cta.write(result, threads, totals.view(U32))

    return run
