"""What a producer costs a kernel whose dots hold up their warps: `mma.sync` and FMA, on a chip without `wgmma`.

Registers are dealt out evenly, and warps count in fours. So without `setmaxnreg` a ninth warp takes each thread from
255 registers down to 168, and the dots must fit those. And a warp that waits for its own `ldmatrix` leaves the tensor
cores idle, unless others are there to use them. So a second CTA on the SM is worth more than a deeper pipeline.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import registers
from phobos.ir.editing import find, in_loop, is_zero
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, is_tile

# Beside the tiles, for operands, addresses and counters. FMA units read longer runs of their operands, and on Hopper
# ptxas widens the fp8 operands of `mma.sync`.
FRAGMENT_REGISTERS = 28
WIDE_OPERAND_REGISTERS = 64


def has_synchronous_dots(job: Job) -> bool:
    atoms = {marks.TILING.of(dot).atom for dot in find(job.kernel.func, ops.DotOp)}
    return not job.target.wgmma and atoms <= {"mma", "dmma", "fma"}


def _registers_needed(job: Job) -> int:
    """An estimate from shapes alone: what a loop carries, and the results that its dots start afresh."""
    func, most = job.kernel.func, 0
    dots = find(func, ops.DotOp)
    groups: list[list[SSAValue]] = [[dot.result] for dot in dots if not in_loop(dot)]
    for loop in find(func, scf.ForOp):
        fresh = [dot.result for dot in dots if loop.is_ancestor(dot) and is_zero(dot.acc)]
        groups.append([*filter(is_tile, loop.results), *fresh])
    for tiles in groups:
        most = max(most, sum(bytes_of(tile) for tile in tiles))
    is_wide = any(marks.TILING.of(dot).atom != "mma" or dtype_of(dot.a).is_fp8 for dot in dots)
    return most // (4 * job.kernel.threads) + (WIDE_OPERAND_REGISTERS if is_wide else FRAGMENT_REGISTERS)


def registers_against_producer(job: Job) -> Obstacle | None:
    if job.target.register_trading:
        return None
    alone, beside = (registers(job, producer_threads=threads).at_launch for threads in (0, 32))
    if beside < min(alone, _registers_needed(job)):
        return Obstacle(f"a producer warp would leave each thread only {beside} registers", "use smaller tiles")
    return None


def ctas_for_synchronous_dots(job: Job) -> int:
    """2 if the kernel has a producer, leaves the choice to us, and has few enough registers. Otherwise 1."""
    kernel = job.kernel
    is_ours = not (kernel.min_blocks or kernel.max_registers or kernel.co_resident)
    if not (job.producer_threads and is_ours and has_synchronous_dots(job)):
        return 1
    doubled = replace(job, kernel=replace(kernel, min_blocks=2))
    return 2 if _registers_needed(job) <= registers(doubled).at_launch else 1
