"""Lets several CTAs of a kernel with small `wgmma` tiles share an SM.

A loop that only accumulates keeps the tensor cores busy by itself. Any other kernel has phases in which its warps wait:
for an MMA before they work on its result, for a scalar at the start of a tile, for a barrier. With the SM to itself,
such a CTA of one or two warpgroups leaves most issue slots empty, however many stages it has. Another CTA fills them.

    one CTA       MMA..  arithmetic  MMA..  store  load..  MMA..  arithmetic
    a second          load..  MMA..  arithmetic  MMA..  store  load..  MMA..

Needs: tiles have layouts, and loops their overlap.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import scf

from phobos.analysis.job import Job
from phobos.analysis.pressure import fullest, registers_of
from phobos.analysis.resources import LOOP_REGISTERS, registers
from phobos.ir.editing import find, users
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import is_shared

BUSY_WARPS = 16  # on an SM
ARITHMETIC_REGISTERS = 16  # for the elements that are under way in a chain of elementwise ops


def ctas_to_hide_waits(job: Job) -> int:
    """The most that registers allow, each with a producer of one warp. 1 if that is not ours to choose, or no gain."""
    kernel, dots = job.kernel, find(job.kernel.func, ops.DotOp)
    if kernel.min_blocks or kernel.max_registers or kernel.co_resident or not job.schedule.share_the_sm:
        return 1
    if not job.producer_threads or job.has_async_producer or any(one.spec.paged for one in job.pipelines):
        return 1
    if any(marks.TILING.of(dot).atom != "wgmma" for dot in dots) or all(map(_keeps_running, dots)):
        return 1
    operands = [registers_of(dot.a) for dot in dots if not is_shared(dot.a)]
    needed = fullest(job)[0] + max(operands, default=0) + LOOP_REGISTERS + ARITHMETIC_REGISTERS

    def fit(ctas: int) -> bool:
        return needed <= registers(replace(job, kernel=replace(kernel, min_blocks=ctas)), producer_threads=32).at_launch

    return max(filter(fit, range(2, BUSY_WARPS // job.warps + 1)), default=1)


def _keeps_running(dot: ops.DotOp) -> bool:
    """Whether it adds to an accumulator that goes from MMA to MMA, with no wait between."""
    takers = users(dot.result)
    return bool(marks.IN_FLIGHT.of(dot)) and all(isinstance(op, scf.YieldOp | scf.ForOp | ops.DotOp) for op in takers)
