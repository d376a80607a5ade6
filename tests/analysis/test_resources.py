"""The model of registers and shared memory, against counts by hand."""

import pytest
from support.passes import after, job_of, up_to

from phobos.analysis import resources
from phobos.analysis.buffers import buffers_of
from phobos.analysis.resources import Registers, registers
from phobos.compiler import schedule
from phobos.diagnostics import DoesNotFit
from phobos.ir.gpu.attributes import Stages
from phobos.lower.allocation import allocate
from phobos.schedule.heuristics import smallest
from phobos.target import KB, REGISTERS_PER_SM


def empty_job(threads=128, min_blocks=None, max_registers=None, **options):
    job = job_of("func.func @test() {}", threads=threads, **options)
    job.kernel.min_blocks, job.kernel.max_registers = min_blocks, max_registers
    return job


def matmul(head="", depth=64, cols=128):
    return f"""{head} kernel test(A: tensor<f16>[M, K], B: tensor<f16>[N, K], C: tensor<f16>[M, N]) {{
      let m = ctx.block.x * 128
      let n = ctx.block.y * {cols}
      var acc: tile<f32>[128, {cols}] = 0.0
      for k in range(0, K, {depth}) {{ acc += dot_t(A[m :+ 128, k :+ {depth}], B[n :+ {cols}, k :+ {depth}]) }}
      C[m :+ 128, n :+ {cols}] = f16(acc)
    }}"""


@pytest.mark.parametrize(
    ("launch", "producers", "expected"),
    [
        ({"threads": 128}, 0, (255, 255, 255)),
        ({"threads": 1024}, 0, (64, 64, 64)),
        ({"threads": 256, "min_blocks": 2}, 0, (128, 128, 128)),
        ({"threads": 256, "max_registers": 96}, 0, (96, 96, 96)),
        ({"threads": 256}, 32, (168, 168, 168)),  # one more warp costs as much as four
        ({"threads": 256}, 128, (168, 232, 40)),
        ({"threads": 384}, 128, (128, 160, 32)),
        ({"threads": 128, "min_blocks": 2}, 128, (128, 224, 32)),
    ],
)
def test_registers_of_each_role(launch, producers, expected):
    assert registers(empty_job(**launch), producers) == Registers(*expected)


def test_a_producer_that_gathers_keeps_more_registers():
    job = empty_job(threads=256)
    job.add_pipeline(Stages("tma", KB, async_copies=1))
    assert registers(job, 128) == Registers(168, 216, 72)


@pytest.mark.parametrize("min_blocks", [1, 2])
@pytest.mark.parametrize("threads", range(128, 1024, 128))
def test_a_trade_deals_out_no_more_than_the_launch_gave(threads, min_blocks):
    budget = registers(empty_job(threads, min_blocks), 128)
    pool = budget.at_launch * (threads + 128)
    assert budget.consumer * threads + budget.producer * 128 <= pool <= REGISTERS_PER_SM // min_blocks
    assert not budget.are_traded or (budget.consumer % 8 == budget.producer % 8 == 0 and budget.producer >= 24)


def test_each_cta_of_an_sm_pays_for_what_the_driver_reserves():
    assert resources.shared_bytes_per_cta(empty_job()) == 227 * KB
    assert resources.shared_bytes_per_cta(empty_job(min_blocks=2)) == 113 * KB
    assert resources.shared_bytes_per_cta(empty_job(ahead_of_time=True)) == 48 * KB


def test_pipelines_count_with_their_fewest_stages():
    job = empty_job(ahead_of_time=True)
    job.add_pipeline(Stages("tma", 20 * KB))
    job.add_pipeline(Stages("tma", 8 * KB, in_loop=False))
    assert resources.least_pipeline_bytes(job) == 48 * KB
    assert not resources.pipelines_may_fit(job)  # no room is left for the mbarriers
    assert resources.pipelines_may_fit(job.with_schedule(smallest(job.schedule)))
    job.kernel.pipeline_depth = 3
    assert resources.least_pipeline_bytes(job, [Stages("tma", KB)]) == 71 * KB


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_buffers_that_are_live_together_do_not_overlap(chip):
    job = after(up_to(allocate), matmul(), chip).job
    first, second = buffers_of(job)  # the stages, and the rows on their way to C
    are_live_together = first.start <= second.end and second.start <= first.end
    low, high = sorted((first, second), key=lambda buffer: buffer.offset_bytes)
    assert are_live_together == (chip == "sm_90a") == (low.offset_bytes + low.bytes <= high.offset_bytes)
    assert max(buffer.offset_bytes + buffer.bytes for buffer in (low, high)) <= job.shared_bytes


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("depth", "limit", "least_stages"), [(16, 48, 2), (64, 48, 1), (128, None, 2)])
def test_the_first_schedule_that_fits_is_taken(chip, depth, limit, least_stages):
    given = job_of(matmul(depth=depth), chip, ahead_of_time=True)
    job = schedule(given.kernel, given.options, given.target)
    limit_bytes = limit * KB if limit else job.target.shared_bytes
    assert (job.schedule.shared_limit_bytes, job.schedule.least_stages) == (limit_bytes, least_stages)
    assert job.shared_bytes <= limit_bytes


def test_a_kernel_that_fits_no_schedule_is_told_the_least_that_it_needs():
    given = job_of(matmul(depth=256, cols=256), "sm_80")
    with pytest.raises(DoesNotFit, match=f"needs {(128 + 256) * 256 * 2} bytes"):
        schedule(given.kernel, given.options, given.target)
