"""The split of a kernel into a producer and its consumers."""

from support.loops import GEMM
from support.passes import after, up_to

from phobos.lower.warp_specialization import specialize_warps


def specialized(source, chip="sm_90a"):
    return after(up_to(specialize_warps), source, chip, declined=frozenset({"lookahead", "sharing"}))


def test_the_consumers_read_the_stages_that_the_producer_fills():
    ir = specialized(GEMM)
    ir.has(
        "pgpu.init_pipelines %p",
        "pgpu.role ..warps = 8",
        "pgpu.set_registers inc",
        "%full = pgpu.consumer_wait %p",
        "%a = pgpu.stage_tile %p, %full",
        "pgpu.mma .. %a",
        "pgpu.consumer_release %p, %full",
        "pgpu.role ..warps = 4",
        "pgpu.set_registers dec",
        "pgpu.elect",
        "scf.for %k",
        "%empty = pgpu.producer_acquire %p {bytes = 16384",
        "%tile = pgpu.stage_tile %p, %empty",
        "pgpu.tma_load %A[.., %k], %tile, %p, %empty",
    )
    ir.lacks("pipelined_load")


def test_the_producer_keeps_the_branches_around_its_loads_and_none_of_the_arithmetic():
    source = GEMM.replace("{ acc +=", "{ if k % 192 != 64 { acc +=").replace(":]) }", ":]) } }")
    ir = specialized(source).has("pgpu.elect", "scf.for", "scf.if", "pgpu.producer_acquire")
    producer = ir.text.split("pgpu.elect")[1]
    assert not any(text in producer for text in ("iter_args", "pgpu.mma", "store", "f32"))


def test_a_stage_that_threads_have_read_is_fenced_before_its_release():
    specialized(GEMM.replace("C[:, :] = acc", "C[:, :] += acc")).has(
        "pgpu.local_load", "pgpu.proxy_fence", "pgpu.warp_barrier", "pgpu.consumer_release", "pgpu.role"
    )


def test_a_kernel_without_tma_has_no_roles():
    specialized(GEMM, "sm_80").has("pgpu.async_copy", "pgpu.mma").lacks("pgpu.role")
