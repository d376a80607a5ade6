"""Gives a kernel the number of threads that the tuner asks for, if nothing in it can tell.

With half the threads, each holds twice the elements for the same addresses and masks, and the SM has smaller CTAs to
overlap. A kernel that only works on tiles computes the same with any number, but for the order of its reductions.
"""

from __future__ import annotations

from xdsl.ir import Operation

from phobos.analysis.job import Job
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.functions import ASM

_BETWEEN_THREADS = threads.ShuffleOp | threads.WarpFoldOp | threads.VoteOp | threads.GridBarrierOp


def set_thread_count(job: Job) -> None:
    count = job.options.launch_bounds.threads
    if count and not any(map(knows_its_thread, job.kernel.func.walk())):
        job.kernel.threads = count


def knows_its_thread(op: Operation) -> bool:
    if isinstance(op, ops.ContextOp):
        return not op.field.data.startswith("block")
    is_asm = isinstance(op, ops.ElementwiseOp) and op.fn.data.startswith(ASM)
    return is_asm or isinstance(op, _BETWEEN_THREADS) or flags.PER_THREAD.of(op)
