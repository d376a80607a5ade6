"""Stream-K: evens out a ragged wave, by letting one persistent CTA start a tile's loop and the next one finish it.

The last full wave and the ragged one are laid end to end, and each CTA gets an equal length. Five tiles on four CTAs:

    tiles      |   0   |   1   |   2   |   3   |   4   |             time ->
    CTA 0      |-------|-|                                           1' 0000000
    CTA 1                |-----|---|                                 22' 11111"
    CTA 2                          |---|-----|                       333' 2222"        '  hands over
    CTA 3                                    |-|-------|             4444444 3"        "  has taken over

A CTA works from the end of its range back. So it first runs the start of a tile, and hands what the loop carries to its
neighbour, who needs that last. As each range is at least a tile long, it is there by then. And since a CTA waits only
for the first work of the one before it, which the GPU has started earlier, they need not all be resident.

    acc = first                            acc = take_over if start > 0 else first
    for k in range(0, K, 64): ..           for k in the part from start to stop: ..
    epilogue(acc)                          hand_over(acc) if stop < 1 else epilogue(acc)

The iterations keep their order, and nothing is added up afterwards. So the bits are those of the plain kernel, and the
loop may carry any tiles: an online softmax's too. Both CTAs run what stands before the loop, which only reads.

`cut_loop` runs before loads are moved ahead of the loop, and `hand_over` once tiles have their layouts.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job
from phobos.contract import Formula
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, closure, find, in_loop, terminator
from phobos.ir.gpu.pipelines import ConsumerReleaseOp
from phobos.ir.gpu.stream_k import WHOLE, WHOLE_BITS, HandOverOp, PartOp, TakeOverOp, row_words
from phobos.ir.kernel import Parameter
from phobos.ir.types import dtype_of, value_type
from phobos.ir.walking import ops_after
from phobos.lower.tensor_memory.selection import tcgen05_dots
from phobos.options import STREAM_K, TensorClass
from phobos.transforms.prepasses import add_tensor


def _main_loop(job: Job) -> scf.ForOp | None:
    """The loop that `transforms.split_reduction` found fit, if it still stands alone and in no branch."""
    if tcgen05_dots(job.kernel.func):  # the CTA before might be waiting for the tensor memory that this one holds
        return None
    loops = [op for op in job.kernel.func.walk() if isinstance(op, Loop) and not in_loop(op)]
    is_fit = job.workload and job.workload["hands_over"] and len(loops) == 1
    return loops[0] if is_fit and isinstance(loops[0], scf.ForOp) and loops[0].parent is job.kernel.body else None


def cut_loop(job: Job) -> None:
    if job.schedule.split != STREAM_K or not (loop := _main_loop(job)):
        return
    builder, dtype = Builder.before(loop), dtype_of(loop.lb)
    do, zero, one = builder.elementwise, builder.constant(0, dtype), builder.constant(1, dtype)
    part = builder.make(PartOp, (), [value_type(I32)] * 2)
    last = do("div", do("max", do("sub", do("sub", do("max", loop.ub, loop.lb), loop.lb), one), zero), loop.step)
    count = builder.convert(do("add", last, one), I64)

    def counter_at(fraction: SSAValue) -> SSAValue:
        """Short of the whole, this is an iteration that the loop has, so nothing wraps."""
        iteration = do("shr", do("mul", count, builder.convert(fraction, I64)), builder.constant(WHOLE_BITS, I64))
        return do("max", do("add", loop.lb, do("mul", builder.convert(iteration, dtype), loop.step)), zero)

    stop = do("select", _is_unfinished(builder, part), counter_at(part.stop), loop.ub)
    loop.operands[0], loop.operands[1] = counter_at(part.start), do("min", stop, loop.ub)


def _is_unfinished(builder: Builder, part: PartOp) -> SSAValue:
    return builder.elementwise("lt", part.stop, builder.constant(WHOLE, I32))


def hand_over(job: Job) -> None:
    """Has the loop take over and hand over its tiles. In a kernel that was not cut, it notes whether it could be."""
    loop, parts = _main_loop(job), find(job.kernel.func, PartOp)
    if not parts:
        if job.workload and not (loop and job.order.persistent and not job.order.uneven):
            job.workload = {**job.workload, "hands_over": False} if job.workload["reduces"] else None
        return
    assert loop and job.order.persistent
    job.order = replace(job.order, stream_k=True)
    # What was loaded ahead depends on where the part starts, and each CTA loads its own.
    places = [place for place, first in enumerate(loop.iter_args) if parts[0].start not in closure([first])]
    workspace = _add_workspace(job, row_words([loop.results[place] for place in places]))
    _resume(loop, parts[0], places, workspace)
    _finish_or_hand_over(loop, parts[0], places, workspace)
    job.remark(loop, "split", "stream-K: in the last two waves, one CTA starts this loop and the next may finish it")


def _add_workspace(job: Job, words: int) -> SSAValue:
    sizes: list[Formula] = [["resident"], job.warps, words]
    job.workspaces = list(job.workspaces)  # the schedules that are tried share it
    parameter = Parameter("stream_k.registers", I32, ("stream_k.ctas", job.warps, words))
    return add_tensor(job, parameter, sizes, [job.warps * words, words, 1], TensorClass(2, 16, 16, 4))


def _resume(loop: scf.ForOp, part: PartOp, places: list[int], workspace: SSAValue) -> None:
    builder, firsts = Builder.before(loop), [loop.iter_args[place] for place in places]
    types = [first.type for first in firsts]
    branch = builder.branch(builder.elementwise("gt", part.start, builder.constant(0, I32)), types)
    with builder.inside(branch.true_region.block):
        builder.finish(*builder.make(TakeOverOp, [workspace], types).results)
    with builder.inside(branch.false_region.block):
        builder.finish(*firsts)
    for place, first in zip(places, branch.results, strict=True):
        loop.operands[3 + place] = first


def _finish_or_hand_over(loop: scf.ForOp, part: PartOp, places: list[int], workspace: SSAValue) -> None:
    """A stage that was awaited before the loop is released on either side."""
    assert loop.parent
    *following, _ = ops_after(loop)
    made = {value for op in following for value in op.results}
    releases = [op for op in following if isinstance(op, ConsumerReleaseOp) and op.stage not in made]
    builder = Builder.before(terminator(loop.parent))
    builder.location = loop.location
    branch = builder.branch(_is_unfinished(builder, part))
    with builder.inside(branch.true_region.block):
        for release in releases:
            builder.insert(release.clone())
        builder.make(HandOverOp, [workspace, *(loop.results[place] for place in places)])
        builder.finish()
    with builder.inside(branch.false_region.block):
        builder.move(*following)
        builder.finish()
