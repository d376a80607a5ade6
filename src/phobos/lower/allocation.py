"""Places every buffer in shared memory, and makes the rings as deep as what is left allows.

Needs: ops have their `buffer_bytes`.
Ensures: they have `offset_bytes`, and buffers that are live together do not overlap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job, Ring
from phobos.diagnostics import DoesNotFit
from phobos.ir.editing import Loop, find, terminator
from phobos.ir.kernel import span_of
from phobos.ir.scheduled import (
    ConsumerWaitOp,
    LocalAllocOp,
    PipelinedLoadOp,
    StreamedLoadOp,
    decide,
    decided,
    shared_layout_of,
)
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import LinesOp
from phobos.ir.types import dtype_of, shape_of
from phobos.ir.walking import enclosing
from phobos.layout.blocked import round_up

MOST_DEPTH = {"tma": 6, "cp.async": 4}
GOOD_DEPTH = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    op: Operation
    start: int  # the first and last op, counted through the kernel, during which it is live
    end: int
    alignment_bytes: int
    ring: Ring | None = None

    @property
    def bytes(self) -> int:
        return self.ring.depth * self.ring.stage_bytes if self.ring else decided(self.op, "buffer_bytes")


def leave_tight_budget(job: Job) -> None:
    """Spares the later passes when one stage of each TMA ring already fills a budget that can still grow."""
    held_bytes = sum(ring.stage_bytes for ring in job.rings if ring.engine == "tma")
    if held_bytes >= job.shared_limit_bytes < job.target.shared_bytes:
        raise DoesNotFit(job.kernel.span, f"the rings of `{job.kernel.name}` take {held_bytes} bytes at the least")


def allocate(job: Job) -> None:
    buffers = buffers_of(job)
    fixed = job.kernel.pipeline_depth
    for ring in job.rings:
        wanted = max(ring.least_depth, 1 if job.lean else 2)
        ring.depth = (fixed or wanted) if ring.in_loop else 1
    if _place(job, buffers) > job.shared_limit_bytes:
        _set_staging(job, copies=1)
    if _place(job, buffers) > job.shared_limit_bytes:
        raise _too_large(job, buffers)

    # Deeper rings must not cost the CTAs that the author asked to fit on an SM.
    reserved = job.target.reserved_shared_bytes
    share = (job.target.shared_bytes + reserved) // (job.kernel.min_blocks or 1) - reserved
    limit = min(job.shared_limit_bytes, share)
    streams = [ring for ring in job.rings if ring.in_loop and not fixed]
    while growing := [ring for ring in streams if ring.depth < _most_depth(job, ring)]:
        if not _deepen(job, buffers, growing, limit):
            break
    if any(ring.engine == "tma" and ring.depth < GOOD_DEPTH for ring in streams):
        _set_staging(job, copies=1)
        _deepen(job, buffers, streams, limit)
        _set_staging(job, copies=2)
        if _place(job, buffers) > limit:
            _set_staging(job, copies=1)
    if job.order.persistent:  # the next tile's one-off operands can then arrive early too
        _deepen(job, buffers, [ring for ring in job.rings if ring.engine == "tma" and not ring.in_loop], limit)
    job.shared_bytes = _place(job, buffers)
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := decided(store, "staging")) and staging.by_tma:
            owner = next(buffer.op for buffer in buffers if decided(buffer.op, "staging") == staging)
            decide(store, offset_bytes=decided(owner, "offset_bytes"))
    for buffer in buffers:
        if buffer.ring:
            job.remark(buffer.op, "memory", f"a ring of {buffer.ring.depth} stages of {buffer.ring.stage_bytes} bytes")


def _set_staging(job: Job, copies: int) -> None:
    """Stores by TMA are a little faster with two buffers in each warp, but not by as much as a stage is worth."""
    for store in find(job.kernel.func, ops.StoreOp):
        if (staging := decided(store, "staging")) and staging.by_tma:
            size_bytes = job.warps * copies * staging.buffer.bytes
            decide(store, staging=replace(staging, copies=copies), buffer_bytes=size_bytes)


def _most_depth(job: Job, ring: Ring) -> int:
    """A CTA that takes all of an SM's registers may as well fill its shared memory."""
    has_the_sm = job.producer_threads == 128 and (job.kernel.min_blocks or 1) == 1
    return MOST_DEPTH[ring.engine] * (2 if has_the_sm and ring.engine == "tma" and len(job.rings) <= 3 else 1)


def _deepen(job: Job, buffers: list[Buffer], rings: list[Ring], limit_bytes: int) -> bool:
    for ring in rings:
        ring.depth += 1
    fits = _place(job, buffers) <= limit_bytes
    for ring in rings:
        ring.depth -= not fits
    return fits


def buffers_of(job: Job) -> list[Buffer]:
    sequence = list(job.kernel.func.walk())
    index = {op: number for number, op in enumerate(sequence)}

    def end_of(op: Operation) -> int:
        return max(index[inner] for inner in op.walk())

    def last_use(origin: Operation, value: SSAValue) -> int:
        last = index[origin]
        for use in value.uses:
            user = use.operation
            loops = [outer for outer in enclosing(user) if isinstance(outer, Loop) and not outer.is_ancestor(origin)]
            last = max(last, end_of(loops[-1] if loops else user))
            if isinstance(user, (ops.TransposeOp, ops.ViewOp, LinesOp)):
                last = max(last, last_use(origin, user.result))
        return last

    def alike(key: str, op: Operation) -> list[Operation]:
        return [other for other in sequence if decided(other, key) == decided(op, key)]

    def all_along(users: list[Operation]) -> tuple[int, int]:
        """The whole kernel, but for the last side of a branch that a launch takes in every CTA or in none."""
        for branch in [op for op in enclosing(users[0]) if decided(op, "is_alike_in_all_ctas")]:
            if all(branch.regions[0].is_ancestor(user) for user in users):
                return 0, index[terminator(branch.regions[0].block)]
        return 0, len(sequence)

    buffers, rings = [], set()
    for op in sequence:
        staging, ring, loop = decided(op, "staging"), decided(op, "ring"), op.parent_op()
        if isinstance(op, ConsumerWaitOp | StreamedLoadOp) and ring not in rings:
            assert loop
            rings.add(ring)
            # The producer runs ahead of everything, so its rings are always live.
            start, end = all_along(alike("ring", op)) if ring.engine == "tma" else (index[loop], end_of(loop))
            buffers.append(Buffer(op, start, end, math.gcd(ring.stage_bytes, 1024), ring))
        elif staging and staging.by_tma and any(decided(buffer.op, "staging") == staging for buffer in buffers):
            continue  # such stores use one buffer, as each warp first waits for its earlier ones
        elif staging:
            start, end = all_along(alike("staging", op)) if staging.by_tma else (index[op], index[op])
            buffers.append(Buffer(op, start, end, staging.buffer.alignment_bytes))
        elif isinstance(op, LocalAllocOp):
            buffers.append(Buffer(op, index[op], last_use(op, op.result), shared_layout_of(op.result).alignment_bytes))
        elif isinstance(op, ops.AllocOp):
            buffers.append(Buffer(op, index[op], last_use(op, op.result), 16))
        elif decided(op, "buffer_bytes"):
            buffers.append(Buffer(op, index[op], index[op], 16))
    return buffers


def _place(job: Job, buffers: list[Buffer]) -> int:
    """First fit, the largest first. Returns the bytes needed in all."""
    placed: list[tuple[int, Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.alignment_bytes, -buffer.bytes)):
        offset = 0
        for at, other in sorted(placed, key=lambda pair: pair[0]):
            if other.start <= buffer.end and buffer.start <= other.end and at < offset + buffer.bytes:
                offset = max(offset, round_up(at + other.bytes, buffer.alignment_bytes))
        placed.append((offset, buffer))
        if buffer.ring:
            buffer.ring.offset_bytes = offset
        else:
            decide(buffer.op, offset_bytes=offset)
    total = max((at + buffer.bytes for at, buffer in placed), default=0)
    for ring in job.rings:
        if ring.engine == "tma":  # a `full` and an `empty` barrier for each stage
            ring.barriers_offset_bytes = round_up(total, 16)
            total = ring.barriers_offset_bytes + 16 * ring.depth
    return total


def _too_large(job: Job, buffers: list[Buffer]) -> DoesNotFit:
    notes: list[tuple[Operation, str]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.bytes)[:6]:
        if buffer.ring:
            for fetch in find(job.kernel.func, PipelinedLoadOp):
                if decided(fetch, "ring") is buffer.ring:
                    tile = f"{dtype_of(fetch.result)}{list(shape_of(fetch.result))}"
                    size = f"{shared_layout_of(fetch.result).bytes} bytes"
                    notes.append((fetch, f"this {tile} tile takes {size} in each of {buffer.ring.depth} stages"))
        else:
            notes.append((buffer.op, f"this takes {buffer.bytes} bytes"))
    needed, limit = _place(job, buffers), job.shared_limit_bytes
    return DoesNotFit(
        job.kernel.span,
        f"`{job.kernel.name}` needs {needed} bytes of shared memory, and {job.target.name} has {limit}",
        "use smaller tiles" + (", or a smaller depth in `@pipeline`" if job.kernel.pipeline_depth else ""),
        tuple((span_of(op) or job.kernel.span, message) for op, message in notes),
    )
