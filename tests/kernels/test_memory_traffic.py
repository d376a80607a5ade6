"""When loads start, how stores fill sectors, and what the caches are told."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import kernel_of
from support.passes import after, up_to

from phobos.lower.early_loads import load_early
from phobos.lower.eviction import hint_eviction
from phobos.options import LaunchBounds
from phobos.transforms.thread_count import set_thread_count


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(("dtype", "cols", "rows"), [("f16", 3, 520), ("f32", 3, 260), ("i8", 6, 515)])
def test_short_rows_change_in_place_through_traded_vectors(device, data, dtype, cols, rows):
    """The first two end after an even lane's rows, and the last inside a lane's."""
    source = f"""
    @launch(32)
    kernel test(X: tensor<{dtype}>[N, {cols}]) {{
      let at = ctx.block.x * 512
      X[at :+ 512, :] += {dtype}(iota(1) + iota(0) % 8)
    }}"""
    x = guarded(data.whole((rows, cols), dtype))
    want = x + np.arange(cols) + np.arange(rows)[:, None] % 8
    plan = kernel_of(source).prepare(x, device=device)
    plan(x)
    assert_same(x, want)
    assert "shfl.sync.bfly" in plan.ptx


def kernel_with(body):
    header = "kernel test(X: tensor<f32>[M, 1024], K: tensor<f32>[M, 1024], Y: tensor<f32>[M, 1024])"
    return f"{header} {{\nlet r = ctx.block.x\n{body}\n}}"


def test_what_is_needed_after_a_reduction_is_loaded_before_it():
    ir = after(up_to(load_early), kernel_with("Y[r, :] = rowmax(X[r, :] * 2.0) + K[r, :]"))
    ir.has("tile.load %X", "tile.load %K", "pgpu.schedule_fence", "tile.reduce")


@pytest.mark.parametrize(
    "body",
    [
        "Y[r, :] = rowmax(X[r, :]) + K[0, :]",  # in a cache
        "Y[r, :] = rowmax(X[r, :] + K[r, :])",
        "Y[r, :] = rowmax(X[r, :])\nK[r, :] = Y[r + 1, :]",
        "let top = rowmax(X[r, :])\nassert(r < 4)\nY[r, :] = top + K[r, :]",
    ],
)
def test_other_loads_stay_where_they_are(body):
    after(up_to(load_early), kernel_with(body)).lacks("schedule_fence")


TWO_PASSES = """
@launch(128)
kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  var total: tile<f32>[1, 1] = 0.0
  for n in range(0, N, 2048) { total += rowsum(X[ctx.block.x, n :+ 2048]) }
  for n in range(0, N, 2048) { Y[ctx.block.x, n :+ 2048] = X[ctx.block.x, n :+ 2048] - total }
}"""


@pytest.mark.on("sim", "cuda")
def test_a_second_pass_and_its_stores_are_evicted_first(device, data):
    x, y = data.whole((2, 3000)), blank((2, 3000))
    plan = kernel_of(TWO_PASSES).prepare(x, y, device=device, declined=["splitting", "holding"])
    plan(x, y)
    assert_close(y, wide(x) - wide(x).sum(1, keepdims=True), 1e-6)
    assert plan.ptx.index("ld.global.nc") < plan.ptx.index("ld.global.cs.nc") < plan.ptx.index("st.global.cs")


def test_what_other_ctas_read_too_stays_in_the_cache():
    after(up_to(hint_eviction), TWO_PASSES.replace("X[ctx.block.x,", "X[0,")).lacks("evict_first")


@pytest.mark.on("sim", "cuda")
def test_a_sum_is_joined_once_after_a_deep_nest(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[A, B, N], Y: tensor<f32>[1, 1]) {
      var total: tile<f32>[1, 1] = 0.0
      for a in range(A) { for b in range(B) { for n in range(0, N, 256) { total += rowsum(X[a, b, n :+ 256]) } } }
      Y[:, :] = total
    }"""
    x, y = data.whole((2, 3, 300)), blank((1, 1))
    plan = kernel_of(source).prepare(x, y, grid=(1,), device=device, declined=["splitting", "batching"])
    plan(x, y)
    assert_same(y, [[x.sum()]])
    assert plan.ptx.index("shfl.sync") > plan.ptx.rindex("ld.global") and plan.ptx.count("bar.sync") == 1


FILTER = """
kernel test(X: tensor<f16>[B, H, W, 128], K: tensor<f16>[3, 3, 128], Y: tensor<f32>[B, H, W, 128]) {
  let (w, h, b) = (ctx.block.x * 8, ctx.block.y * 8, ctx.block.z)
  var acc: tile<f32>[8, 8, 128] = 0.0
  for r in range(3) { for s in range(3) { acc += f32(X[b, h + r - 1 :+ 8, w + s - 1 :+ 8, :]) * K[r, s, :] } }
  Y[b, h :+ 8, w :+ 8, :] = acc
}"""


@pytest.mark.on("sim", "cuda")
def test_a_filter_prefetches_one_slice_for_a_later_cta(device, data):
    x, k, y = data.whole((1, 9, 5, 128), "f16"), data.whole((3, 3, 128), "f16"), blank((1, 9, 5, 128))
    plan = kernel_of(FILTER).prepare(x, k, y, device=device)
    plan(x, k, y)
    framed = np.pad(wide(x), ((0, 0), (1, 1), (1, 1), (0, 0)))
    assert_same(y, sum(framed[:, r : r + 9, s : s + 5] * k[r, s] for r in range(3) for s in range(3)))
    assert plan.ptx.count("prefetch.global.L2") == 4  # 640 sectors among 256 threads, with padding


@pytest.mark.parametrize(("added", "threads"), [("ctx.block.x", 64), ("ctx.thread", 128)])
def test_the_tuner_changes_the_threads_only_if_the_kernel_cannot_tell(added, threads):
    source = f"@launch(128) kernel test(X: tensor<i32>[N]) {{ X[{added}] = 1 }}"
    assert after(set_thread_count, source, launch_bounds=LaunchBounds(64)).job.kernel.threads == threads


@pytest.mark.on("sim", "cuda")
def test_two_reductions_in_a_loop_take_one_barrier_each(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[M, 256], Y: tensor<f32>[M, 256]) {
      for i in range(M) { Y[i, :] = rowsum(X[i, :] - rowmax(X[i, :])) + X[i, :] }
    }"""
    x, y = data.whole((3, 256)), blank((3, 256))
    plan = kernel_of(source).prepare(x, y, grid=(1,), device=device, declined=["batching"])
    plan(x, y)
    assert_same(y, (x - x.max(1, keepdims=True)).sum(1, keepdims=True) + x)
    assert plan.ptx.count("bar.sync") == 2
