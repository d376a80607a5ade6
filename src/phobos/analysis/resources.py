"""Counts what a kernel may take of an SM: its registers and its shared memory. Every pass that must fit asks here.

An SM's registers are dealt out evenly at launch. A producer warpgroup then hands most of its own to the consumers,
by `setmaxnreg`. With two consumer warpgroups and one CTA on the SM, a thread has:

                      consumer   consumer   producer
    at launch            168        168        168        65536 / 384 threads, rounded down to a multiple of 8
    after the trade      232        232         40

ptxas allocates the registers, so tiles get only a part of a thread's: the rest holds addresses, counters and masks.
`pressure.py` counts what the tiles take once they have layouts, and `buffers.py` places the buffers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from phobos.analysis.job import Job
from phobos.frozen import frozen
from phobos.intmath import round_up
from phobos.ir.editing import find
from phobos.ir.gpu.attributes import Stages
from phobos.ir.tile import ops
from phobos.ir.types import memory_of
from phobos.target import KB, REGISTERS_PER_SM

WARPGROUP = 128  # threads
MOST_REGISTERS = 255  # in a thread
MOST_CONSUMER_REGISTERS = 232
LEAST_PRODUCER_REGISTERS = 32
LEAST_GATHERING_REGISTERS = 64  # a producer that copies by `cp.async` holds an address for each of its rows
LEAST_PAGING_REGISTERS = 56  # and one that copies pages by TMA, the coordinates of each
LEAST_SPECIALIZED_REGISTERS = 40  # with fewer at launch, a kernel gets no producer
LOOP_REGISTERS = 28  # the addresses, counters and row statistics of a loop around MMAs
PROMOTED_REGISTERS = 128  # the most for a tile that could as well lie in shared memory
EPILOGUE_BYTES = 33 * KB  # a staged store's buffers in eight warps, and the mbarriers


@frozen
class Registers:
    """The most that each thread may have."""

    at_launch: int
    consumer: int  # in the kernel's own threads, after the trade
    producer: int

    @property
    def are_traded(self) -> bool:
        return self.consumer > self.at_launch

    @property
    def for_one_mma(self) -> int:
        """The most for one MMA's accumulator. ptxas refuses one that does not fit the registers at launch."""
        return self.at_launch - round_up(LOOP_REGISTERS, 8)

    @property
    def for_loop_tiles(self) -> int:
        """For the accumulators and operands that a loop holds at once."""
        return self.consumer - LOOP_REGISTERS

    @property
    def for_one_tile(self) -> int:
        """The most for one tile. A larger one is strip-mined."""
        return self.at_launch * 3 // 4

    @property
    def for_prefetching(self) -> int:
        """The most for tiles that are loaded an iteration ahead. They are held twice, beside what is computed."""
        return self.at_launch // 3


def registers(job: Job, producer_threads: int | None = None) -> Registers:
    """A thread's budget, with the producer that the job has, or with one of `producer_threads`."""
    kernel = job.kernel
    producers = job.extra_threads if producer_threads is None else producer_threads
    # Each quarter of an SM has its own register file, so warps count in fours.
    resident = round_up((kernel.threads + producers) * (kernel.min_blocks or 1), WARPGROUP)
    at_launch = min(kernel.max_registers or MOST_REGISTERS, MOST_REGISTERS, _whole(REGISTERS_PER_SM // resident))
    # `setmaxnreg` is for whole warpgroups, and deals out only what the launch gave.
    if producers == WARPGROUP and job.target.register_trading:
        pool = at_launch * (kernel.threads + producers)
        kept = LEAST_PAGING_REGISTERS if any(one.spec.paged for one in job.pipelines) else LEAST_PRODUCER_REGISTERS
        kept = LEAST_GATHERING_REGISTERS if job.has_async_producer else kept
        consumer = min(MOST_CONSUMER_REGISTERS, _whole((pool - kept * producers) // kernel.threads))
        if consumer > at_launch:
            return Registers(at_launch, consumer, _whole((pool - consumer * kernel.threads) // producers))
    return Registers(at_launch, at_launch, at_launch)


def _whole(count: int) -> int:
    """Registers are allotted in eights."""
    return count // 8 * 8


def shared_bytes_per_cta(job: Job, ctas: int = 1) -> int:
    """The most that leaves room for so many CTAs on an SM, and for as many as the author asked for."""
    reserved = job.target.reserved_shared_bytes
    share = (job.target.shared_bytes + reserved) // max(ctas, job.kernel.min_blocks or 1) - reserved
    return min(job.schedule.shared_limit_bytes, share)


def shared_bytes_for_pipelines(job: Job) -> int:
    """What all pipelines together may take. They are planned before the epilogue, so its part is set aside."""
    return job.schedule.shared_limit_bytes // (job.kernel.min_blocks or 1) - EPILOGUE_BYTES


def shared_bytes_for_staging(job: Job, ctas: int) -> int:
    """What one op may stage its operands in, beside the program's own buffers, with `ctas` on an SM."""
    buffers = [memory_of(op.result) for op in find(job.kernel.func, ops.AllocOp)]
    taken = sum(math.prod(map(int, buffer.shape)) * buffer.dtype.bytes for buffer in buffers)
    return min(job.target.shared_bytes // ctas - KB, job.schedule.shared_limit_bytes - taken)


def least_stages(job: Job, pipeline: Stages) -> int:
    if not pipeline.in_loop:
        return 1
    return job.kernel.pipeline_depth or max(pipeline.least_stages, job.schedule.least_stages)


def least_pipeline_bytes(job: Job, added: Iterable[Stages] = ()) -> int:
    """What the job's pipelines and the `added` ones take with their fewest stages, if all are live together."""
    specs = [*(pipeline.spec for pipeline in job.pipelines), *added]
    return sum(spec.stage_bytes * least_stages(job, spec) for spec in specs)


def pipelines_may_fit(job: Job) -> bool:
    """An early test, which needs no layouts. A producer runs ahead of everything, so its stages are always live."""
    specs = [pipeline.spec for pipeline in job.pipelines if pipeline.by_tma]
    return sum(spec.stage_bytes * least_stages(job, spec) for spec in specs) < job.schedule.shared_limit_bytes
