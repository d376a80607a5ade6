"""Places the barriers that order the memory accesses of a CTA's threads.

The language runs statements in order, but the threads that carry out a tile op do not keep in step. When one op writes
memory and the next reads it in another layout, a fast warp would read what a slow warp has not yet written. A barrier
between the two ops cures that. Each one stalls the CTA, so there should be no more than are needed.

The pass walks the kernel with the set of *pending* accesses: those made since the last barrier. An op *conflicts* with
a pending access if they may touch the same byte from different threads, and one of them writes. Then it gets a barrier
in front, which empties the set. Here `S` is a buffer in shared memory:

                               first walk                    second walk
    for k in ..:               pending: {}             +---> pending: {read S}
                                                       |     conflict: BARRIER
        S[:, :] = load(k)      pending: {write S}      |     pending: {write S}
                               conflict: BARRIER       |     (already there)
        x = S[n :+ 32, :]      pending: {read S} ------+     pending: {read S}, which is nothing new

The first walk finds the read after the write. The second finds the next iteration's write after that read. A loop is
walked until an iteration leaves nothing new, and a branch leaves what either side does. A persistent CTA's body is
walked twice, since its next tile uses the same buffers.

Shared memory is compared by ranges of bytes, because buffers that are not live together share them. Tensors are
compared by name and by `Options.overlaps`. Two accesses to one memory need no barrier in these cases:

    they miss each other     `Bounds` shows that the slices are apart, also across iterations
    they are private         the slices and the layouts are equal, so each element stays with one thread
    both are per-thread      the author orders those, with `barrier()`

Some ops bring a barrier of their own, such as a reduction across warps. They empty the set too. Pipelines that TMA
fills are ordered by their mbarriers, and do not count. Nor do the reads of `tcgen05`, which has its handovers.

Needs: every buffer has its offset.
Ensures: when two threads of a CTA may touch one byte and either writes it, every path between the two accesses crosses
a barrier.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, closure, defined_in, in_loop
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp, PingPongOp
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelinedLoadOp, PipelineOp, StreamedLoadOp, pipeline_of
from phobos.ir.gpu.stream_k import HandingOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import LinesOp, ScaledDotOp
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import dtype_of, is_shared, layout_of
from phobos.ir.walking import access_of, blocks_of, enclosing, root_of


@frozen
class _Touch:
    op: Operation
    where: SSAValue | range  # a tensor, or bytes of shared memory
    writes: bool
    per_thread: bool = False
    advanced: frozenset[Operation] = frozenset()  # the loops that have started another iteration since


Pending = frozenset[_Touch]
MOST_PENDING_STORES = 64  # each new access is compared with all of them, so a barrier then empties the set
DEEP_NEST = 5  # from this depth a loop resumes where its last visit ended, or each level would double the work


def place_barriers(job: Job) -> None:
    placer = _Placer(job)
    left = placer.block(job.kernel.body, frozenset())
    if job.order.persistent:  # the next tile uses the same buffers
        placer.block(job.kernel.body, frozenset(touch for touch in left if isinstance(touch.where, range)))


def _bytes_of(owner: Operation) -> range:
    buffer = owner.spec if isinstance(owner, PipelineOp) else marks.BUFFER.of(owner)
    return range(buffer.offset_bytes, buffer.offset_bytes + buffer.bytes)


def _touches(op: Operation) -> list[_Touch]:
    touches = []
    access = None if isinstance(op, HandingOp) else access_of(op)  # each warp has rows of its own
    if access and not (isinstance(op, PipelinedLoadOp | StreamedLoadOp) and pipeline_of(op).by_tma):
        buffer = access.root.owner
        where = _bytes_of(buffer) if isinstance(buffer, ops.AllocOp) else access.root
        touches.append(_Touch(op, where, access.writes, flags.PER_THREAD.of(op)))
    if marks.BUFFER.get(op) and not isinstance(op, ops.AllocOp):
        staging = marks.STAGING.get(op)
        if not (staging and staging.by_tma):
            touches.append(_Touch(op, _bytes_of(op), writes=True))
    if isinstance(op, ScaledDotOp):
        touches += [touch for lines in op.lines if isinstance(lines.owner, LinesOp) for touch in _touches(lines.owner)]
    is_handed_over = isinstance(op, ops.DotOp) and marks.TILING.of(op).atom == "tcgen05"
    if isinstance(op, ops.DotOp | gpu.DecodeOp | LocalLoadOp | TakeOp) and not is_handed_over:
        for operand in filter(is_shared, op.operands):
            while isinstance(source := operand.owner, ops.TransposeOp | gpu.SubviewOp):
                operand = source.source
            if isinstance(source, LocalAllocOp):
                touches.append(_Touch(op, _bytes_of(source), writes=False))
            elif isinstance(source, PipelinedLoadOp) and not pipeline_of(source).by_tma:
                touches.append(_Touch(op, _bytes_of(pipeline_of(source)), writes=False))
    if isinstance(op, gpu.MmaWaitOp):  # MMAs read until they finish, so a barrier before that does not cover them
        touches += [touch for dot in _finished_by(op) for touch in _touches(dot)]
    if isinstance(op, scf.ForOp):  # the prologue of its `cp.async` pipelines runs before it
        for inner in op.body.block.ops:
            if isinstance(inner, PipelinedLoadOp) and not pipeline_of(inner).by_tma:
                touches += [
                    _Touch(inner, _bytes_of(pipeline_of(inner)), writes=True),
                    _Touch(inner, root_of(inner.memory), writes=False),
                ]
    return touches


def _finished_by(wait: gpu.MmaWaitOp) -> list[Operation]:
    """The dots of its block that are in flight until this wait."""
    running, finished = list[Operation](), list[Operation]()
    for op in wait.parent.ops if wait.parent else ():
        if isinstance(op, ops.DotOp):
            running = [*running, op] if marks.IN_FLIGHT.of(op) else []
        elif isinstance(op, gpu.MmaWaitOp):
            count = max(0, len(running) - op.pending.value.data)
            finished, running = running[:count], running[count:]
        if op is wait:
            break
    return finished


def _recency(touch: _Touch) -> tuple[int, bool]:
    """Of several conflicts, the barrier's remark names the one on the latest line."""
    span = span_of(touch.op)
    return (span.line if span else 0), touch.writes


def _an_iteration_later(touch: _Touch, loop: Loop) -> _Touch:
    """The access, as the loop's next iteration sees it.

    Once two loops have advanced, all that are around it count as advanced. Else a deep nest would list every subset.
    """
    if loop in touch.advanced or not loop.is_ancestor(touch.op):
        return touch
    if not touch.advanced:
        return replace(touch, advanced=frozenset({loop}))
    return replace(touch, advanced=frozenset(outer for outer in enclosing(touch.op) if isinstance(outer, Loop)))


def _of_another_tile(touch: _Touch, fresh: range) -> _Touch:
    """A pending access, as it stands to a new buffer in the `fresh` bytes.

    The author orders per-thread accesses to one tile, but cannot know that a new tile reuses its bytes. So the access
    no longer counts as per-thread.
    """
    is_reused = isinstance(touch.where, range) and touch.where.start < fresh.stop and fresh.start < touch.where.stop
    return replace(touch, per_thread=False) if is_reused else touch


def _is_covered(new: _Touch, pending: Pending) -> bool:
    """Whether a pending access already has all the conflicts that this one would have.

    That is so for two of the same kind to single elements of one memory, since their positions are never compared.
    """
    return isinstance(new.op, ops.GetOp | ops.SetOp) and any(
        type(old.op) is type(new.op)
        and (old.op.operands[0], old.per_thread) == (new.op.memory, new.per_thread)
        and flags.PER_THREAD.of(old.op) == flags.PER_THREAD.of(new.op)
        for old in pending
    )


def _during_ping_pong(op: Operation) -> list[_Touch]:
    """All accesses from a ping-pong's wait to the last ping-pong op of its block. They count as the wait's own.

    That puts their barrier before the wait. One after it would deadlock: the warpgroup that has the tensor cores would
    wait at the barrier for another, which is itself waiting to be given them.
    """
    if not isinstance(op, PingPongOp) or not op.waits or not op.parent:
        return []
    following = list(itertools.dropwhile(lambda other: other is not op, op.parent.ops))
    last = max(index for index, other in enumerate(following) if isinstance(other, PingPongOp))
    return [touch for other in following[:last] for inner in other.walk() for touch in _touches(inner)]


def _waits_for_itself(op: Operation) -> bool:
    """A store by TMA in a loop has a barrier of its own, after it has waited for that of the last iteration."""
    staging = marks.STAGING.get(op)
    return bool(staging and staging.by_tma) and in_loop(op) and not flags.ATOMIC.of(op)


def _has_own_barrier(op: Operation) -> bool:
    if isinstance(op, ConsumerWaitOp):
        return not pipeline_of(op).by_tma
    exchanges = marks.BUFFER.get(op) and not isinstance(op, LocalAllocOp | ops.AllocOp | ops.StoreOp)
    return bool(exchanges) or isinstance(op, gpu.BarrierOp) or flags.BARRIER.of(op)


def _only_reads(op: Operation) -> list[_Touch]:
    """The accesses of a loop that needs no barrier inside, so that one before it will do."""
    inside = list(op.walk()) if isinstance(op, Loop) else []
    touches = [touch for inner in inside for touch in _touches(inner)]
    is_plain = not any(_has_own_barrier(inner) or flags.VARYING.of(inner) for inner in inside)
    return touches if is_plain and not any(touch.writes for touch in touches) else []


class _Placer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.effects = job.effects
        self.bounds = Bounds(job.kernel, job.options)
        self.settled: dict[Loop, Pending] = {}  # at the start of an iteration, in the loops of a deep nest

    def block(self, block: Block, pending: Pending) -> Pending:
        for op in list(block.ops):
            if isinstance(op, ops.AllocOp):
                pending = frozenset(_of_another_tile(touch, _bytes_of(op)) for touch in pending)
            # No barrier can stand under control that differs among threads, so such an op counts as one access.
            is_opaque = flags.VARYING.of(op)
            if is_opaque:
                touches = [replace(touch, per_thread=True) for inner in op.walk() for touch in _touches(inner)]
            else:
                touches = _touches(op) or _only_reads(op) or _during_ping_pong(op)
            conflict = self._latest_conflict(op, touches, pending)
            if conflict:
                self._insert(op, *conflict)
            if conflict or _has_own_barrier(op):
                pending = frozenset()
            if is_opaque or not op.regions:
                pending |= frozenset(touch for touch in touches if not _is_covered(touch, pending))
            elif isinstance(op, Loop):
                pending = self._loop(op, pending)
            else:
                pending = frozenset().union(*(self.block(inner, pending) for inner in blocks_of(op)))
        return pending

    def _latest_conflict(self, op: Operation, touches: list[_Touch], pending: Pending) -> tuple[_Touch, _Touch] | None:
        """A pending access and one of the op's own, between which a barrier must stand."""
        conflicts = [(old, new) for new in touches for old in pending if self._conflict(old, new)]
        if conflicts:
            return max(conflicts, key=lambda pair: _recency(pair[0]))
        if touches and isinstance(op, ops.StoreOp):
            stores = [touch for touch in pending if isinstance(touch.op, ops.StoreOp)]
            if len({touch.op for touch in stores}) >= MOST_PENDING_STORES:
                return max(stores, key=_recency), touches[0]
        return None

    def _loop(self, loop: Loop, entering: Pending) -> Pending:
        """Runs the body until an iteration leaves nothing new for the next."""
        *test, body = blocks_of(loop)
        pending = entering | self.settled.get(loop, frozenset())
        while True:
            leaving = self.block(test[0], pending) if test else pending
            after = frozenset(_an_iteration_later(touch, loop) for touch in self.block(body, leaving))
            if after <= pending:
                if len(list(enclosing(loop))) >= DEEP_NEST:
                    self.settled[loop] = pending
                return leaving
            pending |= after

    def _insert(self, op: Operation, old: _Touch, new: _Touch) -> None:
        span = span_of(old.op)
        place = "shared memory" if isinstance(new.where, range) else f"`{self.effects.name(new.where)}`"
        reason = f"line {span.line if span else '?'} {'wrote' if old.writes else 'read'} {place}"
        Builder.before(op).make(gpu.BarrierOp, reason=StringAttr(reason))
        self.job.remark(op, "barrier", f"a barrier, because {reason}")

    def _conflict(self, old: _Touch, new: _Touch) -> bool:
        if not (old.writes or new.writes) or (old.per_thread and new.per_thread):
            return False
        if old.op is new.op and _waits_for_itself(old.op):
            return False
        if isinstance(old.where, range) and isinstance(new.where, range):
            if old.where.stop <= new.where.start or new.where.stop <= old.where.start:
                return False
            if old.op is new.op and marks.STAGING.get(old.op):  # each warp has a buffer of its own
                return False
            return not (self._same_buffer(old, new) and self._thread_private(old, new))
        if isinstance(old.where, range) or isinstance(new.where, range):
            return False
        if self.effects.overlap(old.where, new.where):
            return True
        return old.where is new.where and not self._thread_private(old, new)

    @staticmethod
    def _same_buffer(old: _Touch, new: _Touch) -> bool:
        roots = [root_of(touch.op.operands[0]).owner for touch in (old, new) if access_of(touch.op)]
        return len(roots) == 2 and roots[0] is roots[1] and isinstance(roots[0], ops.AllocOp)

    def _thread_private(self, old: _Touch, new: _Touch) -> bool:
        """Whether two accesses to one memory miss each other, or give each element to the same single thread."""
        a, b = old.op, new.op
        if isinstance(a, ops.SetOp) and isinstance(b, ops.SetOp):
            return not (a.per_thread or b.per_thread)
        if not isinstance(a, ops.LoadOp | ops.StoreOp) or not isinstance(b, ops.LoadOp | ops.StoreOp):
            return False
        if a.memory is not b.memory and not all(isinstance(op.memory, BlockArgument) for op in (a, b)):
            return False
        if a is b and flags.ATOMIC.of(a):
            return True
        if isinstance(a.memory.owner, ops.PickOp):  # ids may repeat
            return False
        gaps = [self._gap(old, axis, b) for axis in range(len(a.offsets))]
        for (least, most), a_length, b_length in zip(gaps, a.lengths, b.lengths, strict=True):
            if (least is not None and least >= a_length) or (most is not None and most <= -b_length):
                return True
        layout = layout_of(a.tile)
        is_alike = a.axes == b.axes and a.lengths == b.lengths and layout.renames(layout_of(b.tile))
        # A staged store moves elements between the lanes of a warp, and orders only what came before it.
        is_direct = not marks.STAGING.get(a)
        return is_alike and is_direct and not layout.replicated and all(gap == (0, 0) for gap in gaps)

    def _gap(self, old: _Touch, axis: int, new: ops.SliceOp) -> tuple[int | None, int | None]:
        """The least and the most by which the new slice starts after the old one on an axis, where known."""
        assert isinstance(old.op, ops.SliceOp)
        start = self.bounds.modular(old.op.offsets[axis])
        gap = self.bounds.difference(new.offsets[axis], old.op.offsets[axis])
        atoms = [atom for atom in start.terms if not isinstance(atom, str)]
        moved = [atom for atom in atoms if any(defined_in(loop, v) for loop in old.advanced for v in closure([atom]))]
        if gap.terms:
            return None, None
        if not moved:
            return gap.constant, gap.constant
        # The only thing that has changed may be one loop's counter, which has then grown by a step at least.
        loop, *others = old.advanced
        if others or not isinstance(loop, scf.ForOp) or moved != [loop.body.block.args[0]]:
            return None, None
        step, scale = self.bounds.form(loop.step), start.terms[moved[0]]
        counters = self.bounds.range(loop.body.block.args[0])
        if abs(scale) * (counters.high - counters.low) + abs(gap.constant) > 3 * 2 ** (dtype_of(loop.lb).bits - 2):
            return None, None  # the start may wrap, and come round to the same place
        nearest = gap.constant + scale * (1 if step.terms else step.constant)
        return (nearest, None) if scale > 0 else (None, nearest)
