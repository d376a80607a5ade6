"""The mbarrier instructions, the stores that they count, and addresses in a cluster's shared memory.

The barrier's state is a Python object. Its eight bytes hold a marker, so that overwriting them is noticed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from phobos.sim.barriers import Mbarrier
from phobos.sim.clocks import AGENT_MASK, MAX_MBARRIERS, MAX_WARPGROUPS, TIME_MASK, TIME_SHIFT
from phobos.sim.decoder import Decoder, Run, handles
from phobos.sim.faults import Fault
from phobos.sim.instructions.atomics import take_ordering
from phobos.sim.instructions.moves import packer
from phobos.sim.instructions.sync import handed_on
from phobos.sim.memory import REGION_BITS
from phobos.sim.numbers import U64
from phobos.sim.storage import RANK_SHIFT
from phobos.sim.threads import Threads, to_bits

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

_MARKER = b"mbarrier"
_RANK_FIELD = 0xFF << RANK_SHIFT

Parties = Callable[["Cta", Threads], Iterator[tuple[Mbarrier, Threads]]]


def find(cta: Cta, threads: Threads, address: int) -> Mbarrier:
    """The barrier at an address in the cluster, whose `init` these threads must be ordered after."""
    owner = cta.neighbour(address >> RANK_SHIFT)
    offset = address - owner.shared.address
    barrier = owner.mbarriers.get(offset)
    if not barrier:
        raise Fault(f"no mbarrier has been initialized at byte {offset} of the shared memory of {owner}")
    if owner.shared.data[offset : offset + 8].tobytes() != _MARKER:
        raise Fault(f"{barrier.name} has been overwritten")
    if (cta.rank, threads.bits) not in barrier.initialized_for:
        if (early := cta.clocks.unordered(np.array([barrier.initialized]), threads.ids)).any():
            pc = cta.grid.history[(barrier.initialized >> TIME_SHIFT) & TIME_MASK]
            note = cta.program.remark(pc, "note", f"the initialization, in {owner}")
            raise Fault(f"race: nothing orders this use of {barrier.name} after its init", threads.ids[early], [note])
        barrier.initialized_for.add((cta.rank, threads.bits))
    return barrier


def _split(cta: Cta, threads: Threads, values: np.ndarray) -> Iterator[tuple[int, Threads]]:
    """Sorts threads by a value of each."""
    distinct = set(values.tolist())
    for value in sorted(distinct):
        if len(distinct) == 1:
            yield value, threads
        else:
            yield value, cta.threads(sum(1 << thread for thread in threads.ids[values == value].tolist()))


def parties(op: Decoder, text: str) -> Parties:
    """Decodes a barrier operand: which threads name which barrier."""
    space, address = op.take_space(), op.address(text)

    def resolve(cta: Cta, threads: Threads) -> Iterator[tuple[Mbarrier, Threads]]:
        for value, party in _split(cta, threads, address(cta, threads)):
            barrier = find(cta, party, value if space else value % (1 << REGION_BITS))
            if barrier.owner is not cta:
                if space == "shared":
                    raise Fault(f"{barrier.name} is in {barrier.owner}, which takes .shared::cluster")
                cta.visit(barrier.owner.rank, party.ids)
            yield barrier, party

    return resolve


@handles("mbarrier.init")
def initialize(op: Decoder) -> Run:
    space, address, count = op.take_space(), op.address(op.operands[0]), op.source(op.operands[1], "u32")

    def run(cta: Cta, threads: Threads) -> None:
        addresses = address(cta, threads) if space else address(cta, threads) % (1 << REGION_BITS)
        batch = cta.shared.batch(threads.ids, addresses, 8)
        stamps = cta.stamp() + threads.ids
        cta.shared.store(cta, batch, np.frombuffer(_MARKER * len(stamps), "V8"), stamps)
        counts = threads.pick(cta.registers[count]).tolist()
        for offset, arrivals, stamp in zip((8 * batch.rows).tolist(), counts, stamps.tolist(), strict=True):
            if not 1 <= arrivals < 2**20:
                raise Fault(f"an mbarrier counts 1 to 2^20 - 1 arrivals, not {arrivals}")
            old = cta.mbarriers.get(offset)
            if not old and len(cta.mbarriers) == MAX_MBARRIERS:
                raise Fault(f"the simulator tracks at most {MAX_MBARRIERS} mbarriers in a CTA")
            if old and old.waiting.parked:
                raise Fault(f"{old.name} is initialized again while threads wait at it")
            agent = old.agent if old else cta.size + MAX_WARPGROUPS + len(cta.mbarriers)
            cta.mbarriers[offset] = Mbarrier(cta, offset, agent, arrivals, stamp)

    return run


@handles("mbarrier.inval")
def invalidate(op: Decoder) -> Run:
    resolve = parties(op, op.operands[0])

    def run(cta: Cta, threads: Threads) -> None:
        for barrier, _ in resolve(cta, threads):
            barrier.owner.shared.data[barrier.offset] = 0

    return run


@handles("mbarrier.arrive")
def arrive(op: Decoder) -> Run:
    """The token that it returns is the number of the phase."""
    relaxed, expects = take_ordering(op) == "relaxed", op.take("expect_tx")
    token = None if op.operands[0] == "_" else op.target(op.operands[0], "b64")
    resolve, amount = parties(op, op.operands[1]), op.source((*op.operands, "1")[2], "u32")

    def run(cta: Cta, threads: Threads) -> None:
        for barrier, party in resolve(cta, threads):
            if token is not None:
                cta.write(token, party, np.full(cta.size, barrier.phase, U64))
            total = sum(party.pick(cta.registers[amount]).tolist())
            if expects:
                barrier.expect(total)
            barrier.arrive(len(party.ids) if expects else total, handed_on(cta, party, relaxed))

    return run


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(op: Decoder) -> Run:
    take_ordering(op)
    resolve, amount = parties(op, op.operands[0]), op.source(op.operands[1], "u32")
    sign = 1 if op.name.endswith("expect_tx") else -1

    def run(cta: Cta, threads: Threads) -> None:
        for barrier, party in resolve(cta, threads):
            barrier.expect(sign * sum(party.pick(cta.registers[amount]).tolist()))

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def wait(op: Decoder) -> Run:
    """`try_wait` parks until the phase has ended, so it never answers no."""
    take_ordering(op)
    op.steers = True
    phase = op.source(op.operands[2], "u32" if op.take("parity") else "b64")
    answer, resolve = op.target(op.operands[0], "pred"), parties(op, op.operands[1])
    parks = op.name.endswith("try_wait")

    def run(cta: Cta, threads: Threads) -> None:
        for barrier, party in resolve(cta, threads):
            ended = cta.registers[phase] & 1 != barrier.phase & 1
            cta.write(answer, party, ended)
            if passing := party.bits & to_bits(ended):
                if barrier.released:
                    cta.clocks.acquire(cta.threads(passing).warps, barrier.released)
                cta.resume(cta.pc + 1, passing)
            if parks:
                barrier.waiting.park(cta, party.bits ^ passing)
            elif party.bits != passing:
                cta.give_way(cta.pc + 1, party.bits ^ passing)

    return run


@handles("st.async")
def store_async(op: Decoder) -> Run:
    """The stamps name the mbarrier, as a bulk copy's do. Its phase also releases what the thread knew before."""
    (name,) = op.types
    op.ignore("weak", "shared::cluster")
    op.take_one(["mbarrier::complete_tx::bytes"])
    target, signal = op.address(op.operands[0]), op.address(op.operands[2])
    values = packer(op, op.operands[1], name)

    def run(cta: Cta, threads: Threads) -> None:
        for signal_at, party in _split(cta, threads, signal(cta, threads)):
            barrier, addresses, sent = find(cta, party, signal_at), target(cta, party), values(cta, party)
            owner = barrier.owner
            if (addresses >> RANK_SHIFT != owner.rank).any():
                raise Fault("the mbarrier of an `st.async` must be in the CTA that it writes to")
            landed = (cta.stamp() & ~AGENT_MASK) | (owner.clocks.first_agent + barrier.agent)
            owner.shared.store(cta, owner.shared.batch(party.ids, addresses, sent.itemsize), sent, landed)
            owner.landings[barrier.agent] = landed
            barrier.arrive(0, cta.clocks.release(party, cta.grid.now))
            barrier.expect(-sent.nbytes)

    return run


@handles("mapa")
def map_address(op: Decoder) -> Run:
    (name,) = op.types
    op.take_space()

    def evaluate(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return (address & ~address.dtype.type(_RANK_FIELD)) | (rank << RANK_SHIFT)

    return op.elementwise(evaluate, name, name, "u32")
