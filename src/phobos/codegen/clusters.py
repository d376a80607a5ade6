"""What the CTAs of a cluster send each other. `ir/gpu/clusters.py` has the protocol."""

from __future__ import annotations

import math

from phobos.codegen import ptx
from phobos.codegen.assembly import At, compute, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import BITS, Number, Value
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu.clusters import MBARRIERS_BYTES, AllGatherOp, ClusterRankOp, MailboxOp
from phobos.ir.types import layout_of


@emits(ClusterRankOp)
def _rank(e: Emitter, op: ClusterRankOp | AllGatherOp) -> Value:
    return e.f.special("ctaid.x") % e.entry.spread


@emits(MailboxOp)
def _mailbox(e: Emitter, op: MailboxOp) -> None:
    for index in range(2):
        run(e.f, "mbarrier.init.shared::cta.b64", At(e.buffer(op) + 8 * index), 1, guard=e.thread.equals(0))
    run(e.f, "fence.mbarrier_init.release.cluster")
    run(e.f, "barrier.cluster.arrive.relaxed")
    e.cursors[op] = e.f.variable(e.f.of(0)), e.f.variable(e.f.constant("i1", 1))


def _next_box(e: Emitter) -> tuple[Value, Value, Value]:
    """The address of the next gather's box, its mbarrier, and the parity of the phase that will fill it."""
    (mailbox,) = find(e.function, MailboxOp)
    gathers, is_first = e.cursors[mailbox]
    with e.f.when(is_first.get()):
        run(e.f, "barrier.cluster.wait")
    number = gathers.get()
    gathers.set(number + 1)
    is_first.set(e.f.constant("i1", 0))
    start, box_bytes = e.buffer(mailbox), (marks.BUFFER.of(mailbox).bytes - MBARRIERS_BYTES) // 2
    return start + MBARRIERS_BYTES + number % 2 * box_bytes, start + number % 2 * 8, number // 2 % 2


def _holder_and_replica(e: Emitter, op: AllGatherOp) -> tuple[Number, Number]:
    """The thread's number among those that hold different elements, and among those that hold the same."""
    holder: Number = 0
    replica: Number = 0
    holders = replicas = 1
    for mode, digit in e.digits(layout_of(op.sources[0]).thread, e.thread):
        if mode.axis is None:
            replica += digit * replicas
            replicas *= mode.size
        else:
            holder += digit * holders
            holders *= mode.size
    return holder, replica


@emits(AllGatherOp)
def _all_gather(e: Emitter, op: AllGatherOp) -> tuple[list[Value], ...]:
    f, word = e.f, f"i{8 * op.cell_bytes}"
    values = [value for source in op.sources for value in e[source]]
    (box, barrier, parity), (holder, replica) = _next_box(e), _holder_and_replica(e, op)
    row_bytes = op.ctas * op.cell_bytes  # one element's cells
    rows = [box + (holder + index * op.holders) * row_bytes for index in range(len(values))]

    e.barrier()
    run(f, "mbarrier.arrive.expect_tx.shared::cta.b64", "_", At(barrier), op.box_bytes, guard=e.thread.equals(0))
    for first in range(0, op.ctas, e.entry.threads // op.holders):  # each replica sends to another CTA
        peer = f.of(replica + first)
        shift = compute(f, "mapa.shared::cluster.u32", "i32", barrier, peer % op.ctas) - barrier
        for row, value in zip(rows, values, strict=True):
            bits = value.cast("bitcast", f"i{BITS[value.type]}").cast("zext", word)
            cell, name = row + _rank(e, op) * op.cell_bytes, "st.async.shared::cluster.mbarrier::complete_tx::bytes"
            run(f, f"{name}.b{BITS[word]}", At(cell + shift), bits, At(barrier + shift), guard=peer < op.ctas)
    ptx.wait_for_phase(barrier, parity)

    def received(row: Value, type: str) -> list[Value]:
        count = math.gcd(op.ctas, 16 // op.cell_bytes)
        words = [x for at in range(0, row_bytes, count * op.cell_bytes) for x in ptx.load(row + at, word, count)]
        return [bits.cast("trunc", f"i{BITS[type]}").cast("bitcast", type) for bits in words]

    by_rank = zip(*(received(row, value.type) for row, value in zip(rows, values, strict=True)), strict=True)
    registers = len(values) // len(op.sources)
    return tuple(list(own[at : at + registers]) for own in by_rank for at in range(0, len(values), registers))
