"""Ops that carry a plan become the gpu ops that were planned."""

from support.loops import GEMM
from support.passes import after, up_to

from phobos.lower.legalize import legalize


def test_an_mma_in_flight_is_a_future_all_through_its_loop():
    after(up_to(legalize), GEMM).has(
        "%first = pgpu.mma .., future",
        "%second = pgpu.next_counter i64(0), i64(64)",
        "%accn, %sn = scf.for %k = %second .. iter_args(%acc = %first, ..) -> (.., future, i32)",
        "pgpu.mma .., %acc .., future",
        "pgpu.mma_wait %accn",
        "pgpu.tma_store %C",
    ).lacks("tile.dot", "pgpu.in_flight", "pgpu.peeled")


def test_an_mma_that_is_not_wgmma_gives_its_result_at_once():
    after(up_to(legalize), GEMM, "sm_80").has("pgpu.mma", "tile.store %C").lacks("future", "proxy_fence")


def test_an_operand_that_threads_have_written_is_fenced_before_wgmma_reads_it():
    source = GEMM.replace("B[k :+ 64, :]", "f16(exp(B[k :+ 64, :] + A[:, k :+ 64]))")
    after(up_to(legalize), source).has("%b = pgpu.local_alloc", "pgpu.proxy_fence", "pgpu.mma .., %b")
