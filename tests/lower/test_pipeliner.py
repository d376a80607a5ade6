"""Each kind of plan, and the choice of who loads what."""

import pytest
from support.loops import CHAIN, GEMM
from support.passes import after, up_to

from phobos.lower.pipeliner.ahead import expand_async_copies, prefetch
from phobos.lower.pipeliner.behind import overlap
from phobos.lower.pipeliner.operands import pipeline
from phobos.lower.pipeliner.streams import stream_epilogue_loads, stream_loads


def test_operands_of_one_dot_share_a_stage():
    after(up_to(pipeline), GEMM).has(
        '%p = pgpu.pipeline ..engine = "tma", stage_bytes = 16384',
        "%s = pgpu.consumer_wait %p",
        "%a = pgpu.pipelined_load %A[..], %p, %s ..offset_bytes = 0",
        "%b = pgpu.pipelined_load %B[..], %p, %s ..offset_bytes = 8192",
        "tile.dot %a, %b",
        "pgpu.consumer_release %p, %s",
    ).lacks("tile.load")


def test_a_load_into_registers_starts_at_the_dot_that_hides_it():
    after(up_to(prefetch), GEMM, "sm_75").has(
        "scf.for .. iter_args(.., %a = .., %b = ..)",
        "pgpu.local_alloc %a",
        "pgpu.local_alloc %b",
        "%at = tile.elementwise select",
        "%a1 = tile.load %A[.., %at]",
        "%b1 = tile.load %B[%at, ..]",
        "%acc = tile.dot",
        "scf.yield %acc, %a1, %b1",
    )


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        ("sum += X[at :+ 1, :]; at = I[at]", "depends on the iteration before"),
        ("sum += X[I[r] :+ 1, :]; I[r + 1] = r", "depends on what the loop computes"),
        ("sum += X[r :+ 1, :]; X[r + 1 :+ 1, :] = sum", "may write to the same memory"),
    ],
)
def test_a_load_that_cannot_run_ahead_stays_and_says_why(statements, reason):
    source = f"""kernel test(X: tensor<f32>[R, 64], I: tensor<i32>[R], Y: tensor<f32>[1, 64]) {{
      var sum: tile<f32>[1, 64] = 0.0
      var at = I[0]
      for r in range(R) {{ {statements} }}
      Y[:, :] = sum
    }}"""
    ir = after(up_to(prefetch), source)
    assert reason in ir.remarks
    assert ir.count("tile.load") == 1


def test_async_copies_run_ahead_by_all_buffers_but_one():
    ir = after(up_to(expand_async_copies), "@pipeline(3) " + GEMM, "sm_80")
    for index in (0, 1):
        ir.has(
            f"%exists = pgpu.has_iteration ..ahead = {index} ",
            "scf.if %exists",
            f"%tile = pgpu.stage_tile .., i32({index})",
            "pgpu.async_copy %A[..], %tile",
            "} else {",
            "pgpu.async_commit",
            "scf.for",
        )
    ir.has(
        "scf.for %k = .. iter_args(.., %buffer = i32(0))",
        "pgpu.async_wait {pending = 1",
        "pgpu.barrier",
        "%exists = pgpu.has_iteration %k, ..ahead = 2 ",
        "%unwrapped = tile.elementwise select .., i32(3), %buffer",
        "%free = tile.elementwise sub %unwrapped, i32(1)",
        "%at = tile.elementwise select %exists, .., %k",
        "%tile = pgpu.stage_tile .., %free",
        "pgpu.async_copy %A[.., %at], %tile, %exists ..interleaved",
        "pgpu.async_commit {interleaved}",
        "%a = pgpu.stage_tile .., %buffer",
        "tile.dot %a",
    )
    assert ir.count("pgpu.async_commit") == 3


def test_one_buffer_is_filled_between_two_barriers():
    ir = after(up_to(expand_async_copies), "@pipeline(1) " + GEMM, "sm_80")
    ir.has("scf.for %k", "pgpu.barrier", "async_copy %A[.., %k]", "async_wait {pending = 0", "pgpu.barrier", "tile.dot")
    ir.lacks("has_iteration")


def test_a_stage_is_released_once_the_next_iterations_mma_is_in_flight():
    after(up_to(overlap), GEMM).has(
        "%s0 = pgpu.consumer_wait",
        "%acc0 = tile.dot ..pgpu.in_flight",
        "%accn, %sn = scf.for .. iter_args(%acc = %acc0, %before = %s0)",
        "%s = pgpu.consumer_wait",
        "%next = tile.dot .., %acc ..pgpu.in_flight",
        "pgpu.mma_wait {pending = 1",
        "pgpu.consumer_release .., %before",
        "scf.yield %next, %s",
        "%sum = pgpu.mma_wait %accn {pending = 0",
        "pgpu.consumer_release .., %sn",
        "scf.yield %sum",
    )


def test_the_last_dot_of_a_chain_runs_under_the_next_iterations_arithmetic():
    ir = after(up_to(overlap), CHAIN)
    ir.has(
        "%s0 = tile.dot",
        "pgpu.mma_wait %s0 {pending = 0",
        "%accn, %nn, %pn = scf.for %n = .. iter_args(%acc = .., %before = .., %p = ..)",
        "pgpu.ping_pong wait",
        "%s = tile.dot",
        "%v = pgpu.pipelined_load %V[%before, ..]",
        "%running = tile.dot %p, %v, %acc",
        "pgpu.ping_pong pass",
        "%scores = pgpu.mma_wait %s {pending = 1",
        "%e = tile.elementwise exp %scores",
        "%next = pgpu.mma_wait %running {pending = 0",
        "%p1 = tile.elementwise convert %e",
        "scf.yield %next, %n, %p1",
        "%vn = pgpu.pipelined_load %V[%nn, ..]",
        "tile.dot %pn, %vn, %accn",
    )
    assert ir.count("ping_pong wait") == ir.count("ping_pong pass") == 3


def test_without_that_the_token_is_held_from_one_iteration_into_the_next():
    after(up_to(overlap), CHAIN, declined=frozenset({"rotation"})).has(
        "ping_pong wait",
        "scf.for",
        "tile.dot",
        "ping_pong pass",
        "exp",
        "ping_pong wait",
        "tile.dot",
        "scf.yield",
        "ping_pong pass",
    ).lacks("pgpu.peeled")


def test_another_load_of_the_loop_gets_a_pipeline_of_its_own():
    source = GEMM.replace("B[k :+ 64, :]) }", "B[k :+ 64, :]) * f32(A[:, k + 64 :+ 64]) }")
    ir = after(up_to(stream_loads), source)
    ir.has("pgpu.pipeline", "%p = pgpu.pipeline", "%x, %s = pgpu.streamed_load %A[..], %p", "consumer_release %p, %s")


def test_a_load_after_the_loop_goes_through_the_loops_pipeline():
    ir = after(up_to(stream_epilogue_loads), GEMM.replace("C[:, :] = acc", "C[:, :] += acc"))
    ir.has("%p = pgpu.pipeline", "scf.yield", "%c, %s = pgpu.streamed_load %C[..], %p", "consumer_release %p, %s")
    assert len(ir.job.pipelines) == 1


def test_an_mma_that_adds_to_a_running_one_starts_at_once():
    source = """kernel test(A: tensor<i8>[64, K], B: tensor<i8>[64, K], S: tensor<f32>[K], C: tensor<f32>[64, 64]) {
      var acc: tile<f32>[64, 64] = 0.0
      for k in range(0, K, 128) {
        let half = dot_t(A[:, k :+ 64], B[:, k :+ 64])
        acc += f32(half + dot_t(A[:, k + 64 :+ 64], B[:, k + 64 :+ 64])) * S[k]
      }
      C[:, :] = acc
    }"""
    after(up_to(overlap), source).has(
        "%half = tile.dot ..pgpu.in_flight",
        "%sum = tile.dot .., %half ..pgpu.in_flight",
        "pgpu.mma_wait {pending = 1",
        "pgpu.consumer_release",
        "pgpu.mma_wait %sum {pending = 0",
        "pgpu.consumer_release",
    )
