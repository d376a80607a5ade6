"""The built-ins that act on a whole tile: reductions, running sums, triangles and transposes."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import check_expressions, launch


def rowsum(t):
    return t.sum(1, keepdims=True)


def rowmax(t):
    return t.max(1, keepdims=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "threads"),
    [
        ((1, 1), "f32", 32),
        ((1, 1000), "f32", 256),
        ((16, 64), "f32", 128),
        ((130, 3), "f32", 96),
        ((5, 77), "f16", 1024),
        ((9, 24), "bf16", 32),
        ((7, 45), "f64", 96),
        ((33, 17), "i32", 256),
        ((4, 130), "i64", 64),
        ((6, 32), "i8", 64),
    ],
)
def test_whole_tile_built_ins(device, data, shape, dtype, threads):
    t = data.whole(shape, dtype)
    x = wide(t)
    cases = {
        "rowsum(t)": rowsum(x),
        "rowmax(t - 9)": rowmax(x - 9),
        "cumsum(t)": x.cumsum(0),
        "tril(t)": np.tril(x),
        "transpose(t)": x.T,
        "t - rowmax(t)": x - rowmax(x),
        "transpose(rowsum(transpose(t)))": x.sum(0, keepdims=True),
    }
    cases = {text: want.astype(t.dtype) for text, want in cases.items()}
    cases["rowargmax(t)"] = x.argmax(1, keepdims=True).astype(np.int32)  # with many ties
    check_expressions(device, {"t": t}, cases, threads=threads)


def test_whole_tile_built_ins_nest(device, data):
    t, u = data.whole((12, 20)), data.whole((20, 12))
    i, j = np.indices(t.shape)
    cases = {
        "rowsum(t * iota(1) + iota(0))": rowsum(t * j + i),
        "rowsum(where(t == rowmax(t), 1.0, 0.0))": rowsum(t == rowmax(t)),
        "rowmax(transpose(rowsum(t)))": rowmax(rowsum(t).T),
        "transpose(cumsum(transpose(t)))": t.cumsum(1),
        "tril(transpose(u) + t) - cumsum(rowmax(t))": np.tril(u.T + t) - rowmax(t).cumsum(0),
        "transpose(t + iota(1)) + iota(1)": (t + j).T + i.T,
        "rowsum(t) * transpose(rowmax(u))": rowsum(t) * rowmax(u).T,
        "rowsum(rowsum(t))": rowsum(t),
        "where(iota(1) == rowargmax(t), 9.0, t)": np.where(j == t.argmax(1, keepdims=True), 9, t),
    }
    cases = {text: want.astype(np.float32) for text, want in cases.items()}
    check_expressions(device, {"t": t, "u": u}, cases, threads=96)


def test_half_precision_sums_accumulate_in_f32(device):
    h, b = guarded([[2048] + [1] * 1000], "f16"), guarded([[256] + [1] * 256], "bf16")
    check_expressions(device, {"h": h, "b": b}, {"rowsum(h)": np.float16([[3048]]), "rowsum(b)": np.float32([[512]])})


def test_reductions_of_extreme_values(device):
    f = guarded([[-np.inf] * 5, [-3e38, -np.inf, -2e38, -2e38, -3e38]], "f32")
    n = guarded([[-(2**31)] * 5, [-(2**31), 2**31 - 1, 2**31 - 1, 0, 2**31 - 2]], "i32")
    cases = {
        "rowmax(f)": rowmax(f),
        "rowargmax(f)": np.int32([[0], [2]]),
        "rowmax(n)": rowmax(n),
        "rowargmax(n)": np.int32([[0], [1]]),
        "rowsum(n)": rowsum(n).astype(np.int32),
    }
    check_expressions(device, {"f": f, "n": n}, cases)


def test_a_reduction_carried_through_a_loop(device, data):
    source = """
    kernel test(X: tensor<f16>[M, N], L: tensor<f32>[M, 1]) {
      let r = ctx.block.x * 6
      var top: tile<f32>[6, 1] = -inf
      var total: tile<f32>[6, 1] = 0.0
      for c in range(0, N, 96) {
        var x: tile<f32>[6, 96] = where(iota(1) < N - c, f32(X[r :+ 6, c :+ 96]), -inf)
        let new_top = max(top, rowmax(x))
        total = total * exp(top - new_top) + rowsum(exp(x - new_top))
        top = new_top
      }
      L[r :+ 6, :] = top + log(total)
    }"""
    x, logsumexp = data.normal((10, 344), "f16"), blank((10, 1))
    launch(source, device, x, logsumexp)
    assert_close(logsumexp, np.log(rowsum(np.exp(wide(x)))), 1e-5)


def test_a_reduced_value_steers_control(device, data):
    source = """
    @launch(96)
    kernel test(X: tensor<i32>[1, 200], Y: tensor<i32>[4]) {
      var x = X[:, :]
      for i in range(4) {
        var best = rowargmax(x)
        let at = best[0, 0]
        Y[i] = at
        x[0, at] = -1
      }
    }"""
    x, y = guarded(data.rng.permutation(200)[None], "i32"), blank(4, "i32")
    launch(source, device, x, y, grid=(1,))
    assert_same(y, np.argsort(-x[0])[:4])


def test_a_running_sum_across_tiles(device, data):
    source = """
    @launch(128)
    kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
      let c = ctx.block.x * 8
      var carry: tile<f32>[1, 8] = 0.0
      for r in range(0, M, 100) {
        var sums = cumsum(X[r :+ 100, c :+ 8]) + carry
        Y[r :+ 100, c :+ 8] = sums
        carry = sums[99 :+ 1, :]
      }
    }"""
    x, y = data.whole((250, 12)), blank((250, 12))
    launch(source, device, x, y)
    assert_same(y, x.cumsum(0))


def test_a_carried_sum_that_its_own_loop_reads(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[T, D], Y: tensor<f32>[T, D]) {
      var l: tile<f32>[1, 4] = 0.0
      for s in range(T / 4) {
        Y[s, 0 :+ 4] = l
        l = colsum(X[s * 4 :+ 4, 0 :+ 4] + l)
      }
    }"""
    x, y = guarded(np.arange(48).reshape(12, 4), "f32"), blank((12, 4))
    launch(source, device, x, y, grid=(1,))
    assert_same(y[:3], np.array([[0, 0, 0, 0], [24, 28, 32, 36], [184, 204, 224, 244]]))
