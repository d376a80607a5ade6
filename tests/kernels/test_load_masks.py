"""A mask that the author puts on a dot's operand becomes a part of its load."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import kernel_of

pytestmark = pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")

ROWS = 200
SPANS = [(5, 150), (70, 73), (-(2**31), 3), (130, 2**31 - 1), (90, -(2**31))]


def whole(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float16)


def run(source, device, *args, declined=()):
    plan = kernel_of(source).prepare(*args, device=device, declined=declined, tune=False)
    plan(*args)
    return plan


def is_copied_ahead(plan):
    return not plan.contract or plan.contract["chip"] == "sm_75" or "ld.global.nc.v4" not in plan.ptx


@pytest.mark.parametrize(
    "mask",
    [
        "t + iota(0) >= lo && t + iota(0) < hi && iota(1) < N",
        pytest.param("reshape(rows, 64, 1) <= hi - 1 && lo - 1 < reshape(rows, 64, 1)", marks=pytest.mark.thorough),
    ],
    ids=["iota", "named rows"],
)
@pytest.mark.sampled
def test_rows_between_two_edges_are_summed(device, mask):
    source = f"""@launch(128)
    kernel test(A: tensor<f16>[T, N], B: tensor<f16>[T, N], Spans: tensor<i32>[S, 2], C: tensor<f32>[S, 64, 64]) {{
      let (lo, hi) = (Spans[ctx.block.x, 0], Spans[ctx.block.x, 1])
      var total: tile<f32>[64, 64] = 0.0
      for t in range(max(lo, -64), min(hi, T), 64) {{
        let rows = t + arange(64)
        let (a, b) = (where({mask}, A[t :+ 64, 0 :+ 64], 0.0), where({mask}, B[t :+ 64, 0 :+ 64], 0.0))
        total += dot(transpose(a), b)
      }}
      C[ctx.block.x, :, :] = total
    }}"""
    a, b, c = whole(ROWS, 64), whole(ROWS + 1, 64)[1:], blank((len(SPANS), 64, 64), np.float32)
    a[150:160], b[150:160] = np.inf, np.nan  # just past an edge, and inside one span
    plan = run(source, device, a, b, np.array(SPANS, np.int32), c)
    with np.errstate(invalid="ignore"):
        parts = [slice(max(lo, 0), max(hi, 0)) for lo, hi in SPANS]
        assert_same(c, np.stack([a[part].astype(np.float32).T @ b[part].astype(np.float32) for part in parts]))
    # Where no tensor map limits T, a named sum of 32 bits may wrap inside the tensor.
    assert is_copied_ahead(plan) or ("rows" in mask and plan.contract["chip"] != "sm_90a")
    if plan.contract and plan.contract["chip"] == "sm_90a":
        assert "cp.async.bulk.tensor.2d" in plan.ptx  # where no edge cuts the slice


@pytest.mark.sampled
def test_a_mask_on_picked_rows_and_one_on_the_depth(device):
    source = """@launch(128)
    kernel test(A: tensor<f16>[T, K], B: tensor<f16>[K, 64], Ids: tensor<i32>[64], count: i32, used: i32,
                C: tensor<f32>[64, 64]) {
      let ids = Ids[:]
      var total: tile<f32>[64, 64] = 0.0
      for k in range(0, K, 64) {
        let a = where(reshape(ids, 64, 1) < count && k + iota(1) < used * 8, A[pick(ids), k :+ 64], 0.0)
        total += dot(a, B[k :+ 64, :])
      }
      C[:, :] = total
    }"""
    a, b, c = whole(ROWS, 192), whole(192, 64), blank((64, 64), np.float32)
    ids = np.random.default_rng(0).permutation(ROWS)[:64].astype(np.int32)
    a[100:], a[:, 104:] = np.nan, np.nan
    plan = run(source, device, a, b, ids, 100, 13, c)
    assert_same(c, np.nan_to_num(a[ids]).astype(np.float32) @ b.astype(np.float32))
    assert is_copied_ahead(plan)


@pytest.mark.sampled
def test_a_mask_that_counts_from_the_start_of_a_sequence(device):
    source = """@launch(128)
    kernel test(A: tensor<f16>[64, 64], B: tensor<f16>[T, 64], start: i32, end: i32, C: tensor<f32>[64, 64]) {
      var total: tile<f32>[64, 64] = 0.0
      for n in range(0, end - start, 64) {
        let is_inside = reshape(n + arange(64), 64, 1) < end - start
        total += dot(A[:, :], where(is_inside, B[start + n :+ 64, :], 0.0))
      }
      C[:, :] = total
    }"""
    a, b, c = whole(64, 64), whole(ROWS, 64), blank((64, 64), np.float32)
    b[103:] = np.nan
    plan = run(source, device, a, b, 3, 103, c)
    assert_same(c, a.astype(np.float32) @ np.pad(b[3:103], ((0, 28), (0, 0))).reshape(2, 64, 64).sum(0, np.float32))
    assert not plan.contract or plan.contract["chip"] == "sm_75" or "cp.async" in plan.ptx


@pytest.mark.thorough
def test_a_mask_whose_sum_may_wrap_keeps_its_meaning(device):
    source = """@launch(128)
    kernel test(A: tensor<f16>[64, 64], B: tensor<f16>[64, 64], start: i32, C: tensor<f32>[64, 64]) {
      let rows = start + arange(64)
      C[:, :] = dot(where(reshape(rows, 64, 1) < 0, A[:, :], 0.0), B[:, :])
    }"""
    a, b, c = whole(64, 64), whole(65, 64)[1:], blank((64, 64), np.float32)
    run(source, device, a, b, 2**31 - 20, c)
    assert_same(c, (a * (np.arange(64) >= 20)[:, None]).astype(np.float32) @ b.astype(np.float32))


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize("step", [pytest.param("gathering", marks=pytest.mark.thorough), "paging"])
def test_an_epilogue_is_copied_ahead_beside_a_view_and_after_a_nest(device, step):
    if device not in ("sim:sm_90a", "cuda"):
        pytest.skip("it takes a producer")
    source = """@launch(128)
    kernel test(X: tensor<f16>[T, K], W: tensor<f16>[K, 64], R: tensor<f16>[M, 64], taps: i32, C: tensor<f32>[M, 64]) {
      let m = ctx.block.x * 64
      var total: tile<f32>[64, 64] = 0.0
      for tap in range(taps) {
        for k in range(0, K, 64) { total += dot(X[2 * m + tap - 1 :+ 64 : 2, k :+ 64], W[k :+ 64, :]) }
      }
      C[m :+ 64, :] = max(total, 0.0) * 2.0 + R[m :+ 64, :]
    }"""
    x, w, r, c = whole(ROWS, 128), whole(128, 64), whole(100, 64), blank((100, 64), np.float32)
    plan = run(source, device, x, w, r, 2, c, declined={"paging"} - {step})
    taps = x[::2] + np.pad(x[1:-1:2], ((1, 0), (0, 0)))
    assert_same(c, np.maximum(taps.astype(np.float32) @ w.astype(np.float32), 0) * 2 + r)
    assert plan.contract["chip"] != "sm_90a" or {step, "tails"} <= set(plan.contract["optional"])
