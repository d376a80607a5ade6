"""Bulk copies: boxes of a tensor map, and plain runs of bytes.

In shared memory a box is dense, innermost axis first, and then swizzled. A load completes on an mbarrier, whose agent
its stamps name; a store completes in its thread's bulk groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from phobos.sim.clocks import AGENT_MASK, ASYNC, PENDING
from phobos.sim.decoder import Decoder, Run, elements, handles, literal
from phobos.sim.faults import Fault, Unsupported
from phobos.sim.instructions import atomics, mbarrier
from phobos.sim.instructions.moves import ignore_cache_hints
from phobos.sim.memory import REGION_BITS, WINDOWS
from phobos.sim.numbers import TYPES
from phobos.sim.shadow import ATOMICS, WRITES, Batch
from phobos.sim.storage import RANK_SHIFT, allocation_at
from phobos.sim.tensor_map import TensorMap
from phobos.sim.threads import Threads

if TYPE_CHECKING:
    from phobos.sim.cta import Cta

CHUNK = 16
_BULK_READS = "bulk reads"


def swizzle(addresses: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """Within each `swizzle_bytes`, the number of a 16-byte chunk is XORed with that of its 128-byte line."""
    return addresses ^ ((addresses >> 3) & (swizzle_bytes - CHUNK)) if swizzle_bytes else addresses


class Transfer(NamedTuple):
    """The global side of a copy, in the order of the shared side."""

    inside: np.ndarray  # for each unit, whether the tensor has it
    addresses: np.ndarray  # of the units inside
    unit_bytes: int
    offsets: np.ndarray  # of the chunks in shared memory, before the swizzle
    swizzle_bytes: int
    align_bytes: int
    dtype: str

    def shared_batch(self, owner: Cta, thread: int, start: int) -> Batch:
        if start % self.align_bytes:
            offset = start - owner.shared.address
            raise Fault(f"misaligned: byte {offset} of shared memory, where this copy needs {self.align_bytes} bytes")
        addresses = swizzle(start + self.offsets, self.swizzle_bytes)
        return owner.shared.batch(np.full(len(addresses), thread), addresses, CHUNK)

    def global_batch(self, cta: Cta, thread: int) -> Batch | None:
        if not len(self.addresses):
            return None
        storage = allocation_at(cta, int(self.addresses[0]))
        return storage.batch(np.full(len(self.addresses), thread), self.addresses, self.unit_bytes)


Plan = Callable[["Cta", Threads], Transfer]


def _box(tensor: TensorMap, corner: list[int], storing: bool) -> Transfer:
    size = tensor.element_bytes
    if corner[0] * size % CHUNK:
        raise Fault(f"misaligned: a box starts at byte {corner[0] * size} of its row, not at a multiple of 16")
    if storing and min(corner) < 0:
        raise Fault(f"out of bounds: a box is stored at {tuple(corner)}, and no coordinate of a store may be negative")
    # A store writes whole chunks, even past the end of a row: so an H200 does, though the manual does not say it.
    ragged = tensor.sizes[0] * size % CHUNK and corner[0] + tensor.box[0] > tensor.sizes[0]
    unit = size if ragged and not storing else CHUNK
    offsets = corner[0] * size + np.arange(0, tensor.row_bytes, unit)
    inside = (offsets >= 0) & (offsets < tensor.sizes[0] * size)
    outer_axes = zip(corner[1:], tensor.box[1:], tensor.steps[1:], tensor.sizes[1:], tensor.strides_bytes, strict=True)
    for start, count, step, extent, stride in outer_axes:
        at = start + np.arange(0, count, step)[:, None]
        offsets, inside = (at * stride + offsets).ravel(), ((at >= 0) & (at < extent) & inside).ravel()
    # A row narrower than the swizzle still takes the swizzle's width.
    rows, pitch = len(offsets) * unit // tensor.row_bytes, max(tensor.row_bytes, tensor.swizzle_bytes)
    chunks = (np.arange(rows)[:, None] * pitch + np.arange(0, tensor.row_bytes, CHUNK)).ravel()
    return Transfer(inside, tensor.address + offsets[inside], unit, chunks, tensor.swizzle_bytes, 128, tensor.dtype)


def _plan_box(op: Decoder, text: str, storing: bool) -> Plan:
    op.ignore("tile")
    rank = int(op.take_one(("1d", "2d", "3d", "4d", "5d"))[0])
    map_text, corner_text = elements(text)
    address, corner = op.address(map_text), [op.reader(part, "s32") for part in elements(corner_text)]
    if len(corner) != rank:
        raise Unsupported(f"it takes {rank} coordinates")

    def plan(cta: Cta, thread: Threads) -> Transfer:
        tensor = cta.grid.tensor_maps.get(int(address(cta, thread)[0]) - (WINDOWS["param"] << REGION_BITS))
        if not tensor:
            raise Fault("the operand is not the generic address of a tensor map among the parameters")
        if len(tensor.sizes) != rank:
            raise Fault(f"{rank} coordinates for a tensor map of rank {len(tensor.sizes)}")
        return _box(tensor, [int(read(cta)[thread.ids[0]]) for read in corner], storing)

    return plan


def _plan_run(op: Decoder, text: str, size_text: str) -> Plan:
    address, size = op.address(text), op.source(size_text, "u32")

    def plan(cta: Cta, thread: Threads) -> Transfer:
        size_bytes = int(cta.registers[size][thread.ids[0]])
        if size_bytes % CHUNK or not 0 < size_bytes < 2**20:
            raise Fault(f"a bulk copy of {size_bytes} bytes, which must be a multiple of 16 that fits shared memory")
        offsets = np.arange(0, size_bytes, CHUNK)
        dtype = op.types[0] if op.types else "u8"
        return Transfer(np.ones(len(offsets), bool), address(cta, thread) + offsets, CHUNK, offsets, 0, CHUNK, dtype)

    return plan


@handles("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(op: Decoder) -> Run:
    ignore_cache_hints(op)
    direction = op.take_space(), op.take_space()
    if direction not in (("shared", "global"), ("shared::cluster", "global"), ("global", "shared")):
        raise Unsupported("only copies between global and shared memory are supported")
    storing = direction[0] == "global"
    target, source, *rest = op.operands
    far, near = (target, source) if storing else (source, target)
    plan = _plan_box(op, far, storing) if op.take("tensor") else _plan_run(op, far, rest.pop(0))
    copy = _store(op, plan, near) if storing else _load(op, plan, near, rest)

    def run(cta: Cta, threads: Threads) -> None:
        for thread in threads.ids.tolist():
            copy(cta, cta.threads(1 << thread))

    return run


def _load(op: Decoder, plan: Plan, target_text: str, rest: list[str]) -> Run:
    op.take_one(["mbarrier::complete_tx::bytes"])
    target, signal = op.address(target_text), op.address(rest[0])
    multicast = op.source(rest[1], "b16") if op.take("multicast::cluster") else None

    def run(cta: Cta, issuer: Threads) -> None:
        thread, transfer, stamp = int(issuer.ids[0]), plan(cta, issuer), cta.stamp()
        values = np.zeros(len(transfer.inside), f"V{transfer.unit_bytes}")
        if source := transfer.global_batch(cta, thread):
            if cta.grid.overlap:
                cta.grid.overlap.read(cta, source)
            values[transfer.inside] = source.storage.rows(source.width).take(source.rows)
        rank, start = divmod(int(target(cta, issuer)[0]), 1 << RANK_SHIFT)
        signal_rank, signal_at = divmod(int(signal(cta, issuer)[0]), 1 << RANK_SHIFT)
        if signal_rank != rank:
            raise Fault("a bulk copy's mbarrier must be in the CTA that it writes to")
        mask = 1 << rank if multicast is None else int(cta.registers[multicast][thread])
        for owner in [cta.neighbour(r) for r in range(mask.bit_length()) if (mask >> r) & 1]:
            barrier = mbarrier.find(cta, issuer, owner.shared_window + signal_at)
            landed = (stamp & ~AGENT_MASK) | ASYNC | (owner.clocks.first_agent + barrier.agent)
            if source and source.storage.shadow:
                source.storage.shadow.read_async(cta, source, landed, _BULK_READS)
            batch = transfer.shared_batch(owner, thread, owner.shared_window + start)
            owner.shared.store(cta, batch, values.view(f"V{CHUNK}"), landed)
            owner.landings[barrier.agent] = landed
            barrier.expect(-values.nbytes)

    return run


def _store(op: Decoder, plan: Plan, source_text: str) -> Run:
    op.take_one(["bulk_group"])
    op.ignore("noftz")
    update = atomics.UPDATES[op.take_one(atomics.UPDATES)] if op.name.startswith("cp.reduce") else None
    start = op.address(source_text)

    def run(cta: Cta, issuer: Threads) -> None:
        thread, transfer, stamp = int(issuer.ids[0]), plan(cta, issuer), cta.stamp() | PENDING | ASYNC
        source = transfer.shared_batch(cta, thread, int(start(cta, issuer)[0]))
        assert cta.shared.shadow
        cta.shared.shadow.read_async(cta, source, stamp + thread, _BULK_READS)
        cta.bulk_copies.issue(source, _BULK_READS, stamp, is_source=True)
        if not (target := transfer.global_batch(cta, thread)):
            return
        values = cta.shared.rows(CHUNK).take(source.rows).view(f"V{target.width}")[transfer.inside]
        if update:
            target.storage.begin_write(cta, target)
            assert target.storage.shadow
            target.storage.shadow.atomic(cta, target, stamp)
            elements = values.view(TYPES[transfer.dtype.replace("i", "s")]).reshape(len(values), -1)
            atomics.apply(target, update, [elements])
        else:
            target.storage.store(cta, target, values, stamp + thread)
        cta.bulk_copies.issue(target, ATOMICS if update else WRITES, stamp)

    return run


@handles("cp.async.bulk.commit_group")
def commit(op: Decoder) -> Run:
    return lambda cta, threads: cta.bulk_copies.commit(threads)


@handles("cp.async.bulk.wait_group")
def wait(op: Decoder) -> Run:
    allowed, sources_only = literal(op.operands[0]), bool(op.take("read"))
    return lambda cta, threads: cta.bulk_copies.wait(cta, threads, allowed, sources_only)
