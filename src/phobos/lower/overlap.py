"""Keeps the tensor cores busy: starts `wgmma` products early, and waits for them late.

When a loop does arithmetic between its products, its warpgroups also take turns: one issues its
products while the others do their arithmetic.

Needs: tiles have layouts, and ops their buffers.
"""

from __future__ import annotations

from xdsl.dialects import scf

from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, pipeline_of
from phobos.ir.tile import ops
from phobos.ir.types import is_shared
from phobos.lower.in_flight import keep_mmas_in_flight, only_accumulates
from phobos.lower.intra_warpgroup import Rotation, tail_of
from phobos.lower.waits import needs_no_barrier, ping_pong, postpone_waits
from phobos.transforms.cleanup import remove_dead


def overlap(job: Job) -> None:
    for loop in find(job.kernel.func, scf.ForOp):
        _overlap_in(job, loop, find(loop, ops.DotOp))
    remove_dead(job)
    for block in {dot.parent: None for dot in find(job.kernel.func, ops.DotOp) if not marks.IN_FLIGHT.of(dot)}:
        assert block
        postpone_waits(block)


def _overlap_in(job: Job, loop: scf.ForOp, dots: list[ops.DotOp]) -> None:
    has_two_stages = job.kernel.pipeline_depth != 1
    if only_accumulates(loop):
        if has_two_stages and job.schedule.mmas_in_flight:
            job.remark(dots[0], "overlap", "each turn's product starts before the last one has finished")
            keep_mmas_in_flight(loop)
        return
    if not dots or not all(dot.parent_op() is loop and marks.TILING.of(dot).atom == "wgmma" for dot in dots):
        return
    if not job.producer_threads or not all(map(needs_no_barrier, loop.walk())):
        message = "products and arithmetic do not overlap: the loop needs barriers"
        job.remark(loop, "overlap", message, "declined", "let TMA load every operand, and store after the loop")
        return
    is_chain = len(dots) > 1 and not is_shared(dots[-1].a)
    waits_itself = any(marks.PROMOTE.of(dot) for dot in dots)
    can_take_turns = (
        job.warps >= 8 and has_two_stages and (is_chain or (not waits_itself and find(loop, ConsumerWaitOp)))
    )
    takes_turns = bool(can_take_turns) and job.schedule.ping_pong
    if takes_turns:
        # Whoever has the turn waits for the next stage, while the others may still hold the last.
        for release in find(loop, ConsumerReleaseOp):
            pipeline_of(release).needs_stages(2)
        job.remark(loop, "overlap", "warpgroups take turns at the tensor cores")
    tail = tail_of(job, loop, dots) if is_chain else None
    if tail and job.schedule.intra_warpgroup_overlap:
        job.remark(dots[-1], "overlap", "this product runs under the arithmetic of the next turn")
        Rotation(loop, dots, tail, takes_turns).apply()
    elif takes_turns and is_chain:
        _take_turns_in_chain(loop, dots)
    elif takes_turns:
        ping_pong(Builder.before(dots[0]), "wait")
        ping_pong(Builder.after(dots[-1]), "pass")


def _take_turns_in_chain(loop: scf.ForOp, dots: list[ops.DotOp]) -> None:
    """A turn runs from the first product that waits for arithmetic to the last before any in the next round."""
    chained = next(index for index, dot in enumerate(dots) if index and not is_shared(dot.a))
    ping_pong(Builder.before(loop), "wait")
    ping_pong(Builder.after(loop), "pass")
    ping_pong(Builder.before(dots[chained]), "wait")
    ping_pong(Builder.after(dots[chained - 1]), "pass")
