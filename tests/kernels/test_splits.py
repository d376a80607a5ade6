"""A launch that splits its reduction gives what the loop as written does."""

import json

import numpy as np
import pytest
from support.arrays import assert_same
from support.launching import launch
from support.splits import forced_split

import phobos
from phobos.options import Split

PRODUCT = """@launch(128) kernel test(A: tensor<f16>[M, K], B: tensor<f16>[N, K], C: tensor<f32>[M, N]) {{
  let m = ctx.block.x * 64
  let n = ctx.block.y * 32
  var acc: tile<f32>[64, 32] = {first}
  for k in range(0, K, 32) {{
    acc += dot_t(A[m :+ 64, k :+ 32], B[n :+ 32, k :+ 32])
  }}
  {after}
}}"""
TILE = "C[m :+ 64, n :+ 32]"
PLAIN = PRODUCT.format(first="0.0", after=f"{TILE} = acc")


def whole(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def operands(m=100, n=72, k=200):
    a, b = whole(m, k), whole(n, k)
    return a, b, whole(m, n, dtype=np.float32), a.astype(np.float32) @ b.astype(np.float32).T


def run_split(source, device, split, *args, grid=None):
    with forced_split(split):
        steps = launch(source, device, *args, grid=grid, declined=())
    assert device == "cpu" or "splitting" in steps


@pytest.mark.parametrize("split", [Split(3), Split(19, 1, 2), Split(2, 0, 1)], ids=str)
@pytest.mark.sanitized
def test_any_split_is_right_even_with_empty_parts(device, split):
    a, b, c, product = operands()
    run_split(PLAIN, device, split, a, b, c)
    assert_same(c, product)


@pytest.mark.sanitized
def test_strips_keep_their_rows_and_add_the_first_value_once(device):
    a, b, c, product = operands(n=32)
    after = f"{TILE} = acc - rowmax(acc) + f32(m + iota(-2)) * f32(ctx.blocks.x)"
    total = c + product
    want = total - total.max(1, keepdims=True) + 2 * np.arange(100, dtype=np.float32)[:, None]
    run_split(PRODUCT.format(first=TILE, after=after), device, Split(4), a, b, c)
    assert_same(c, want)


@pytest.mark.sanitized
def test_an_f16_accumulator_with_an_epilogue_that_mixes_rows(device):
    a, b, c, product = operands(m=64, n=40, k=72)
    source = PRODUCT.format(first="0.0", after=f"{TILE} = cumsum(f32(acc))").replace("tile<f32>", "tile<f16>")
    run_split(source, device, Split(2), a, b, c)
    assert_same(c, product.cumsum(0))


STATISTICS = """@launch(32) kernel test(
  X: tensor<f32>[B, M, N], Out: tensor<f32>[B, M, 3], Count: tensor<i32>[B, M, 1]
) {
  let m = ctx.block.x
  let b = ctx.block.z
  if m >= 1 {
    var total: tile<f32>[1, 1] = -0.0
    var top: tile<f32>[1, 1] = -inf
    var count: tile<i32>[1, 1] = 2147483647
    for n in range(1, N, 3) {
      for i in range(3) {
        let x = X[b, m, n + i :+ 1]
        if n + i < N {
          total += x
          top = max(x, top)
        }
        count -= where(x < 0.0, -1, 0)
      }
    }
    Out[b, m, 0 :+ 1] = total
    Out[b, m, 1 :+ 1] = top
    Count[b, m, :] = count
  }
}"""


@pytest.mark.sanitized
def test_sums_and_maxima_keep_their_special_values(device):
    x = whole(2, 6, 23, dtype=np.float32)
    x[0, 1], x[0, 2, 5], x[0, 3, 20], x[0, 4], x[0, 5, [2, 22]] = -0.0, np.nan, np.inf, -1e30, (np.inf, -np.inf)
    x[0, 4, 3:] = -np.inf
    results = [[np.zeros((2, 6, 3), np.float32), np.zeros((2, 6, 1), np.int32)] for _ in range(2)]
    launch(STATISTICS, "cpu", x, *results[0], grid=(6, 1, 2))
    run_split(STATISTICS, device, Split(5), x, *results[1], grid=(6, 1, 2))
    assert np.signbit(results[1][0][0, 1, 0])
    for got, want in zip(*results, strict=True):
        assert_same(got, want)


def plan_for(m, n, k, device="sim:sm_90a", **settings):
    arrays = np.empty((m, k), np.float16), np.empty((n, k), np.float16), np.empty((m, n), np.float32)
    return KERNEL.prepare(*arrays, device=device, tune=False, **settings)


KERNEL = phobos.parse(PLAIN).test


def test_the_launcher_splits_a_long_loop_that_leaves_sms_idle():
    plan = plan_for(128, 128, 65536)
    parts, fix_up = plan.contract["prepare"]
    assert (parts["entry"], fix_up["entry"]) == ("test__parts", "test__fix_up")
    assert "cp.async.bulk.tensor" in plan.ptx[plan.ptx.index("test__parts") :]
    assert '"scalar"' not in json.dumps(plan.contract)
    assert "CTAs share the reduction of each tile" in plan.explain()


@pytest.mark.parametrize("sizes", [(128, 128, 256), (64 * 24, 32 * 22, 16384), (4096, 4096, 4096)], ids=str)
def test_a_short_loop_or_a_full_grid_is_left_alone(sizes):
    contract = plan_for(*sizes).contract
    assert not contract["prepare"] and not contract["scratch"] and "splitting" not in contract["optional"]


def test_a_split_can_be_declined_and_is_never_made_ahead_of_time():
    assert not plan_for(128, 128, 65536, declined=["splitting"]).contract["prepare"]
    assert not KERNEL.compile("sm_90a").contract["scratch"]


def test_a_plan_with_a_split_takes_other_sizes(device):
    plan = plan_for(128, 128, 65536, device)
    a, b, c, product = operands(64, 32, 64)
    plan(a, b, c)
    assert_same(c, product)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("sizes", [(128, 128, 32768), (64 * 18, 32 * 8, 16384)], ids=["few tiles", "ragged wave"])
def test_the_bits_are_the_same_on_two_streams_and_in_a_graph(device, sizes):
    torch = pytest.importorskip("torch")
    m, n, k = sizes
    lefts, b = torch.randn(2, m, k, device="cuda").half(), torch.randn(n, k, device="cuda").half()
    wanted, got = torch.zeros(2, m, n, device="cuda"), torch.zeros(20, 2, m, n, device="cuda")
    plan = KERNEL.prepare(lefts[0], b, wanted[0], device=device, tune=False)
    assert "splitting" in plan.contract["optional"] or m > 128  # whether a wave is ragged depends on the GPU
    for a, c in zip(lefts, wanted, strict=True):
        plan(a, b, c)
    torch.testing.assert_close(wanted, lefts.float() @ b.float().T, rtol=1e-2, atol=0.5)

    streams, graph = [torch.cuda.Stream(), torch.cuda.Stream()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for results in got[10:]:
            plan(lefts[0], b, results[0])
            plan(lefts[1], b, results[1])
    torch.cuda.synchronize()
    graph.replay()
    for results in got[:10]:
        for stream, a, c in zip(streams, lefts, results, strict=True):
            with torch.cuda.stream(stream):
                plan(a, b, c)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(got, wanted.expand_as(got))
