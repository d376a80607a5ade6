"""The rewrites that make products fast must not show in any result, least of all in the odd cases."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, wide
from support.launching import launch

BANDED = """
@launch(256)
kernel test(Q: tensor<f16>[N, 32], K: tensor<f16>[N, 32], V: tensor<f16>[N, 32], Bias: tensor<f32>[1, N],
            O: tensor<f32>[N, 32], scale: f32) {{
  let row = ctx.block.x * 128
  var top: tile<f32>[128, 1] = {first}
  var total: tile<f32>[128, 1] = 0.0
  var acc: tile<f32>[128, 32] = 0.0
  for col in range(0, N, 32) {{
    var s = dot_t(Q[row :+ 128, :], K[col :+ 32, :]) * scale {bias}
    s = where(col + iota(1) > row + iota(0) - 140 && iota(1) < N - col, s, {filler})
    let new_top = max(top, rowmax(s))
    let p = exp(s - new_top)
    total = total * exp(top - new_top) + rowsum(p)
    acc = acc * exp(top - new_top) + dot(f16(p), V[col :+ 32, :])
    top = new_top
  }}
  O[row :+ 128, :] = acc / total
}}"""


@pytest.mark.parametrize(
    ("first", "filler", "bias"),
    [("-3.0e38", "-inf", ""), ("-1e30", "-1e30", ""), ("-1e30", "-inf", "+ Bias[:, col :+ 32]")],
)
def test_scores_with_any_scale_and_rows_that_start_masked(device, data, first, filler, bias):
    q, k, v = (data.normal((200, 32), "f16") for _ in "qkv")
    added, behind = data.normal((1, 200)), np.subtract.outer(np.arange(200), np.arange(200))
    for scale in 0.3, -0.3, 0.0:
        out = blank((200, 32))
        launch(BANDED.format(first=first, filler=filler, bias=bias), device, q, k, v, added, out, scale)
        weights = np.exp(wide(q) @ wide(k).T * scale + added * bool(bias)) * (behind < 140)
        assert_close(out, weights @ wide(v) / weights.sum(1, keepdims=True), 3e-3, f"scale {scale}")


def test_two_products_into_one_sum_for_any_number_of_iterations(device, data):
    source = """
    @launch(128)
    kernel test(A: tensor<f16>[64, 96], B: tensor<f16>[96, 32], C: tensor<f32>[64, 32], depth: i32) {
      var acc: tile<f32>[64, 32] = 0.0
      for k in range(0, depth, 16) {
        acc += dot(A[:, k :+ 16], B[k :+ 16, :]) + dot(A[:, k + 48 :+ 16], B[k + 48 :+ 16, :])
      }
      C[:, :] = acc
    }"""
    a, b = data.whole((64, 96), "f16"), data.whole((96, 32), "f16")
    for depth in 0, 16, 48:
        c, used = blank((64, 32)), np.arange(96) % 48 < depth
        launch(source, device, a, b, c, depth, grid=(1,))
        assert_same(c, wide(a)[:, used] @ wide(b)[used])


def test_tiles_before_inside_and_after_the_loop_and_two_results(device, data):
    source = """
    @launch(128)
    kernel test(A: tensor<f16>[M, K], G: tensor<f16>[1, K], B: tensor<f16>[K, N], R: tensor<f32>[M, N],
                C: tensor<f32>[M, N], D: tensor<f32>[M, N]) {
      let m = ctx.block.x * 64
      let n = ctx.block.y * 96
      var acc: tile<f32>[64, 96] = R[m :+ 64, n :+ 96]
      for k in range(0, K, 32) {
        acc += dot(f16(A[m :+ 64, k :+ 32] * G[:, k :+ 32]), B[k :+ 32, n :+ 96])
      }
      C[m :+ 64, n :+ 96] += acc
      D[m :+ 64, n :+ 96] = 2.0 * acc
    }"""
    a, g, b = data.whole((200, 72), "f16"), data.whole((1, 72), "f16"), data.whole((72, 160), "f16")
    r, c, d = data.whole((200, 160)), data.whole((200, 160), frame=True), blank((200, 160), frame=True)
    total = r + wide(a * g) @ wide(b)
    want = c + total
    launch(source, device, a, g, b, r, c, d)
    assert_same(c, want)
    assert_same(d, 2 * total)


@pytest.mark.parametrize("bounds", ["0, m + 64", "m, K"])
def test_ctas_of_uneven_length_each_run_once(device, data, bounds):
    source = f"""
    @launch(128)
    kernel test(A: tensor<f16>[H, K, K], B: tensor<f16>[H, K, 16], C: tensor<f32>[H, K, 16]) {{
      let m = ctx.block.x * 64
      var acc: tile<f32>[64, 16] = C[ctx.block.y, m :+ 64, :]
      for k in range({bounds}, 64) {{
        acc += dot(A[ctx.block.y, m :+ 64, k :+ 64], B[ctx.block.y, k :+ 64, :])
      }}
      C[ctx.block.y, m :+ 64, :] = acc
    }}"""
    a, b, c = data.whole((5, 168, 168), "f16"), data.whole((5, 168, 16), "f16"), data.whole((5, 168, 16))
    ahead = np.subtract.outer(np.arange(168) // 64, np.arange(168) // 64)
    want = c + wide(a) * (ahead >= 0 if bounds[0] == "0" else ahead <= 0) @ wide(b)
    launch(source, device, a, b, c)
    assert_same(c, want)


def test_products_on_different_units_share_a_carried_sum(device, data):
    source = """
    @launch(128)
    kernel test(A: tensor<f32>[64, 64], H: tensor<f16>[64, 64], C: tensor<f32>[64, 64], turns: i32) {
      var acc: tile<f32>[64, 64] = 0.0
      for i in range(turns) {
        acc += dot(A[:, 0 :+ 8], A[0 :+ 8, :])
        acc += dot(H[:, :], H[:, :])
      }
      C[:, :] = acc
    }"""
    a, h, c = data.whole((64, 64)), data.whole((64, 64), "f16"), blank((64, 64))
    launch(source, device, a, h, c, 2, grid=(1,))
    assert_same(c, 2 * (a[:, :8] @ a[:8] + wide(h) @ wide(h)))


@pytest.mark.parametrize("declined", [[], ["rotation"]])
def test_warpgroups_alternate_on_an_operand_that_was_computed(device, data, declined):
    source = """
    @launch(256)
    kernel test(X: tensor<f32>[128, 16], U: tensor<f16>[N, 16], V: tensor<f16>[N, 16], Y: tensor<f32>[128, 16]) {
      let x = f16(2.0 * X[:, :])
      var y: tile<f32>[128, 16] = 0.0
      for n in range(0, N, 16) {
        y += dot(f16(dot_t(x, U[n :+ 16, :])), V[n :+ 16, :])
      }
      Y[:, :] = y
    }"""
    x, u, v, y = data.whole((128, 16)), data.whole((40, 16), "f16"), data.whole((40, 16), "f16"), blank((128, 16))
    launch(source, device, x, u, v, y, grid=(1,), declined=declined)
    assert_same(y, 2 * x @ wide(u).T @ wide(v))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("second", ["U", "V"])
def test_chained_products_that_use_a_tile_or_the_weights_twice(device, data, depth, second):
    source = f"""
    @launch(256) @pipeline({depth})
    kernel test(X: tensor<f16>[128, 16], U: tensor<f16>[N, 16], V: tensor<f16>[N, 16], Y: tensor<f32>[128, 16]) {{
      var y: tile<f32>[128, 16] = 0.0
      var total: tile<f32>[128, 1] = 0.0
      for n in range(0, N, 16) {{
        let weights = f16(dot_t(X[:, :], U[n :+ 16, :]))
        y += dot(weights, {second}[n :+ 16, :])
        total += rowsum(f32(weights))
      }}
      Y[:, :] = y + total
    }}"""
    x, u, v, y = (
        data.whole((128, 16), "f16"),
        data.whole((56, 16), "f16"),
        data.whole((56, 16), "f16"),
        blank((128, 16)),
    )
    launch(source, device, x, u, v, y, grid=(1,))
    weights = wide(x) @ wide(u).T
    assert_same(y, weights @ wide(u if second == "U" else v) + weights.sum(1, keepdims=True))
