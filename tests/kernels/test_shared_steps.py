"""What a thread computes once for several elements, or in fewer bits, with the same results."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.chips import on_one_chip
from support.launching import kernel_of
from support.passes import after, up_to

from phobos.lower.later_threads import prefetch_for_later_threads
from phobos.lower.narrow_scalars import narrow_scalars
from phobos.lower.proofs import record_proofs
from phobos.transforms.loops import normalize_loops
from phobos.transforms.strided_loops import unroll_strided_loops


def run(source, device, *args, grid=None):
    plan = kernel_of(source).prepare(*args, device=device, grid=grid, tune=False)
    plan(*args)
    return plan


@on_one_chip
def test_quotients_by_one_divisor_are_correctly_rounded(device):
    """A row has one divisor. Each thread's dividends are all moderate, or have one that is not."""
    source = """
    @launch(32)
    kernel test(A: tensor<f32>[M, 256], B: tensor<f32>[M, 1], Q: tensor<f32>[M, 256]) {
      Q[ctx.block.x, :] = A[ctx.block.x, :] / B[ctx.block.x, :]
    }"""
    random = np.random.default_rng(0)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-38, 3e38, 2.0**-80, 2.0**80, 1e-33, 1e33]
    b = np.float32([*edges, 2 - 2**-23, 1 + 2**-23, 255, -3, 1.1 * 2.0**-40, 0.9 * 2.0**40, *random.random(6)])[:, None]
    a = np.ldexp(random.normal(size=(len(b), 256)), random.integers(-70, 70, (len(b), 256))).astype(np.float32)
    a[:, : 4 * len(edges) : 4] = edges
    run(source, device, a, b, q := blank(a.shape))
    with np.errstate(all="ignore"):
        want = a / b
    assert_same(q, want)
    assert_same(np.signbit(q[want == 0]), np.signbit(want[want == 0]))


@on_one_chip
def test_bytes_over_a_constant_need_no_test(device):
    source = "@launch(32) kernel test(X: tensor<u8>[256], Y: tensor<f32>[256]) { Y[:] = f32(X[:]) / 255.0 }"
    plan = run(source, device, x := np.arange(256, dtype=np.uint8), y := blank((256,)), grid=1)
    assert_same(y, x / np.float32(255))
    assert "div.rn" not in plan.ptx


MASKED = """
@launch(32) @aligned(N = 4) @index_bits({bits})
kernel test(X: tensor<i32>[M, N], Y: tensor<i32>[M, 128]) {{
  var total: tile<i32>[1, 128] = 0
  for n in range(0, N, 128) {{ total += where({condition}, X[ctx.block.x, n :+ 128] + n / 3, -1) }}
  Y[ctx.block.x, :] = total
}}"""
CONDITIONS = {"n + iota(1) < N": 4, "N > n + iota(1) + 2": 2, "n + iota(1) <= N": None, "n + 3 * iota(1) < N": None}


@on_one_chip
@pytest.mark.parametrize(("bits", "condition"), list(zip([64, 32, 32, 64], CONDITIONS, strict=True)))
@pytest.mark.sampled
def test_a_mask_on_positions_is_tested_once_for_a_run_that_no_edge_can_split(device, data, bits, condition):
    source, x = MASKED.format(bits=bits, condition=condition), data.whole((2, 148), "i32")
    run(source, device, x, y := blank((2, 128), "i32"))
    want, padded = 0, np.pad(x, ((0, 0), (0, 108)))
    for n in 0, 128:
        is_taken = eval(condition, {"n": n, "N": 148, "iota": lambda _: np.arange(128)})
        want += np.where(is_taken, padded[:, n : n + 128] + n // 3, -1)
    assert_same(y, want)


@pytest.mark.parametrize(("condition", "length"), CONDITIONS.items())
def test_the_length_of_those_runs(condition, length):
    ir = after(up_to(record_proofs), MASKED.format(bits=32, condition=condition))
    assert f"alike_run = {length}" in ir.text if length else "alike_run" not in ir.text


@pytest.mark.parametrize(("end", "counter"), [("N", "i32"), ("N * M", "i64")])
def test_a_counter_has_32_bits_if_its_end_fits_them(end, counter):
    source = MASKED.format(bits=64, condition="true").replace("range(0, N,", f"range(0, {end},")
    after(up_to(narrow_scalars), source).has(f"div .. : {counter}")


WARP = """
@launch(64)
kernel test(X: tensor<f32>[C, N], D: tensor<i32>[N], Y: tensor<f32>[C, N]) {
  let i = ctx.block.x * 64 + ctx.thread
  if i >= N { return }
  let place = min(i + D[i], N - 1)
  for c in range(C) { Y[c, i] = X[c, place] }
}"""


@on_one_chip
def test_prefetches_for_later_threads_stay_inside_their_tensors(device, data):
    x, d = data.normal((2, 100)), data.whole((100,), "i32", 0, 5)
    plan = run(WARP, device, x, d, y := blank(x.shape), grid=2)
    assert_same(y, x[:, np.minimum(np.arange(100) + d, 99)])
    assert plan.ptx.count("prefetch.global.L2") == 5


@pytest.mark.parametrize(("place", "reads"), [("i + D[i]", 2), ("D[i]", 1), ("16 * i + D[0]", 0)])
def test_only_reads_that_follow_the_thread_closely_are_prefetched(place, reads):
    source = WARP.replace("min(i + D[i], N - 1)", place)
    assert after(up_to(prefetch_for_later_threads), source, ahead_of_time=False).count("ctas_ahead") == reads


@pytest.mark.parametrize(("other", "is_held"), [("m + 1", True), ("g", False)])
def test_a_loop_that_reads_nothing_new_holds_its_slices(other, is_held):
    source = f"""@launch(128) kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N], G: tensor<f32>[M, 1]) {{
      let m = ctx.block.x
      let x = X[m, 0 :+ 2048]
      for g in range(M) {{ atomic_add(G[g, :], rowsum(where(x == f32(g), Y[{other}, 0 :+ 2048], 0.0))) }}
    }}"""
    ir = after(up_to(normalize_loops), source)
    assert ("loaded once before the loop" in ir.remarks) == is_held


STRIDED = """
@launch(32)
kernel test(X: tensor<i32>[N], Y: tensor<i32>[N], Z: tensor<i32>[32], first: i32, end: i32, step: i32) {{
  var total = 0
  for i in range(first + ctx.thread, end, step) {{
    let at = i - first
    total = 3 * total + X[{place}]
    Y[at] = Y[{place}] + total
  }}
  Z[ctx.thread] = total
}}"""


@on_one_chip
def test_a_strided_loop_runs_each_iteration_once_and_in_order(device, data):
    kernel, x = kernel_of(STRIDED.format(place="at")), data.whole((300,), "i32")
    for first, count, step in (0, 300, 32), (2**31 - 251, 250, 32), (-9, 200, 32), (0, 100, 2**30), (5, 0, 32):
        y, z, totals = x.copy(), blank((32,), "i32"), np.zeros(32, np.int32)
        want = y.copy()
        for at in (at for at in range(count) if at % step < 32):
            totals[at % step] = 3 * totals[at % step] + x[at]
            want[at] += totals[at % step]
        kernel.prepare(*(args := (x, y, z, first, first + count, step)), device=device, grid=1, tune=False)(*args)
        assert_same(y, want)
        assert_same(z, totals)


@pytest.mark.parametrize(("place", "reads"), [("at", 8), ("at - 32", 5), ("total", 2)])
def test_a_read_goes_first_only_if_no_earlier_iteration_can_change_it(place, reads):
    ir = after(up_to(unroll_strided_loops), STRIDED.format(place=place))
    before_first_write = ir.text.partition("tile.set")[0]
    assert before_first_write.count("tile.get") == reads
