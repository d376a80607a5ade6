"""Fast math may change roundings and nothing else.

A named value has one value for all its users, `x - max(x)` is exactly 0 at the maximum, and no rewrite makes a finite
result infinite or drops a NaN.
"""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import kernel_of, launch

MOST_NEGATIVE = float(np.finfo(np.float32).min)

# SCORES makes `s` from the product `raw`.
ATTENTION = """@launch(128)
kernel test(Q: tensor<f16>[64, 64], K: tensor<f16>[N, 64], V: tensor<f16>[N, 64], Bias: tensor<f32>[64, N],
            O: tensor<f32>[64, 64], scale: f32, filler: f32) {
  var top: tile<f32>[64, 1] = -inf
  var total: tile<f32>[64, 1] = 0.0
  var acc: tile<f32>[64, 64] = 0.0
  for c in range(0, N, 64) {
    let raw = dot_t(Q[:, :], K[c :+ 64, :])
    let kept: tile<bool>[64, 64] = c + iota(1) > iota(0) + 44
    SCORES
    let new_top = max(top, rowmax(s))
    let p = exp(s - new_top)
    let shrink = exp(top - new_top)
    total = total * shrink + rowsum(p)
    acc = acc * shrink + dot(f16(p), V[c :+ 64, :])
    top = new_top
  }
  O[:, :] = acc / total
}"""

# BODY runs once for each 64 keys, with their product in `raw`.
AFTER_PRODUCT = """@launch(128)
kernel test(Q: tensor<f16>[64, 64], K: tensor<f16>[N, 64], Row: tensor<f32>[64, 1], P: tensor<{dtype}>[64, N],
            s: f32) {{
  for c in range(0, N, 64) {{
    let raw = dot_t(Q[:, :], K[c :+ 64, :])
    {body}
  }}
}}"""

SCORES = {
    "let s = where(kept, raw, filler) * scale": lambda raw, kept, bias, scale, filler: (
        np.where(kept, raw, filler) * scale
    ),
    "let s = where(kept, raw * scale, filler)": lambda raw, kept, bias, scale, filler: np.where(
        kept, raw * scale, filler
    ),
    "let s = (raw + Bias[:, c :+ 64]) * scale": lambda raw, kept, bias, scale, filler: (raw + bias) * scale,
    "let s = raw * scale + Bias[:, c :+ 64]": lambda raw, kept, bias, scale, filler: raw * scale + bias,
    "var s = raw / (1.0 / scale); if c < N { s = where(kept, s, filler) }": lambda raw, kept, bias, scale, filler: (
        np.where(kept, raw / (1 / scale), filler)
    ),
}


def attention_of(scores, v):
    weights = np.exp(wide(scores) - scores.max(1, keepdims=True))
    return weights @ wide(v) / weights.sum(1, keepdims=True)


def after_product(device, body, product, row, s, dtype="f32"):
    """Runs the body on a product whose elements are all the same. Gives `P` and `Row`."""
    q, k = np.zeros((64, 64)), np.zeros((64, 64))
    q[:, 0], k[:, 0] = 1, product
    row, p = guarded(np.broadcast_to(row, (64, 1)), "f32"), blank((64, 64), dtype)
    launch(AFTER_PRODUCT.format(body=body, dtype=dtype), device, guarded(q, "f16"), guarded(k, "f16"), row, p, s)
    return p, row


@pytest.mark.parametrize("spelling", SCORES)
def test_attention_under_finite_masks_and_with_large_scores(device, data, spelling):
    """The first 64 keys are all masked for most rows, and then a row's maximum is the fill itself."""
    q, k, v = data.whole((64, 64), "f16"), data.whole((128, 64), "f16"), data.normal((128, 64), "f16")
    raw, kept = (wide(q) @ wide(k).T).astype(np.float32), np.arange(128) > np.arange(64)[:, None] + 44
    for scale, filler in (0.18034, -1e9), (0.7, -1e30), (0.11, MOST_NEGATIVE), (3e7, -1e30), (1e-20, -1e30):
        scale, filler = np.float32(scale), np.float32(filler)
        bias, out = guarded(np.where(kept, 0, filler), "f32"), blank((64, 64))
        launch(ATTENTION.replace("SCORES", spelling), device, q, k, v, bias, out, scale, filler)
        want = attention_of(SCORES[spelling](raw, kept, bias, scale, filler), v)
        assert_close(out, want, 3e-3, f"scale {scale}, filler {filler}")


@pytest.mark.parametrize("scale", [0.125, 1e20, -1e20])
def test_attention_whose_scores_are_all_equal_and_huge(device, scale):
    q, v = guarded(np.full((64, 64), 20000), "f16"), guarded(np.ones((64, 64)), "f16")
    bias, out = blank((64, 64)), blank((64, 64))
    launch(ATTENTION.replace("SCORES", "let s = raw * scale"), device, q, q, v, bias, out, scale, 0.0)
    assert_close(out, 1, 1e-6)


def test_a_row_of_attention_does_not_depend_on_the_rows_beside_it(device, data):
    q, k, v = (data.normal((64, 64), "f16") for _ in "qkv")
    source, outs = ATTENTION.replace("SCORES", "let s = raw * scale"), [blank((64, 64)), blank((64, 64))]
    launch(source, device, q, k, v, blank((64, 64)), outs[0], 0.3, 0.0)
    q[1::2] *= 1000
    launch(source, device, q, k, v, blank((64, 64)), outs[1], 0.3, 0.0)
    assert_same(outs[1][::2], outs[0][::2])


@pytest.mark.parametrize("length", [32, 100_000], ids=["held", "strip-mined"])
@pytest.mark.parametrize("scaled", ["X[:, :] * s", "X[:, :] / s", "X[:, :] * s + s", "X[:, :] / sqrt(s)"])
def test_softmax_of_a_scaled_row(device, scaled, length):
    source = f"""kernel test(X: tensor<f32>[1, {length}], Y: tensor<f32>[1, {length}], s: f32) {{
      let t = {scaled}
      let e = exp(t - rowmax(t))
      Y[:, :] = e / rowsum(e)
    }}"""
    y = blank((1, length))
    launch(source, device, guarded(np.full((1, length), -1e30), "f32"), y, 0.7)
    assert_close(y, 1 / length, 1e-5)


@pytest.mark.parametrize("scaled", ["X[:, c :+ 32] * s", "X[:, c :+ 32] / s", "X[:, c :+ 32] * s - B[0]"])
def test_a_maximum_from_an_earlier_loop_or_launch_cancels(device, data, scaled):
    source = f"""kernel test(X: tensor<f32>[8, N], B: tensor<f32>[1], M: tensor<f32>[8, 1], Y: tensor<f32>[8, N],
                             s: f32, finds: i32) {{
      if finds {{
        var top: tile<f32>[8, 1] = -inf
        for c in range(0, N, 32) {{ top = max(top, rowmax({scaled})) }}
        M[:, :] = top
      }}
      for c in range(0, N, 32) {{ Y[:, c :+ 32] = exp({scaled} - M[:, :]) }}
    }}"""
    x, top = guarded(data.normal((8, 64)) * 1e30, "f32"), blank((8, 1))
    for finds in 1, 0:
        y = blank((8, 64))
        launch(source, device, x, guarded([3e29], "f32"), top, y, 0.7, finds)
        assert_same(y, x == x.max(1, keepdims=True))


def test_a_maximum_over_lanes_cancels(device, data):
    source = """@launch(32)
    kernel test(X: tensor<f32>[32], Y: tensor<f32>[32], s: f32) {
      Y[ctx.lane] = X[ctx.lane] * s - max<over ctx.lane>(X[ctx.lane] * s)
    }"""
    x, y = guarded(data.normal(32) * 1e30, "f32"), blank(32)
    launch(source, device, x, y, 0.7)
    assert_same(y, x * np.float32(0.7) - (x * np.float32(0.7)).max())


@pytest.mark.parametrize("value", ["x * s", "log(abs(x))", "x / 3.0 * exp(0.0 * s)"])
def test_a_named_value_is_the_same_for_all_its_users(device, data, value):
    source = f"""kernel test(X: tensor<f32>[64], Y: tensor<f32>[2, 64], s: f32) {{
      let x = X[:]
      let named = {value}
      Y[0, :] = named
      Y[1, :] = named - x
    }}"""
    x, y = data.normal(64), blank((2, 64))
    launch(source, device, x, y, 1.0001)
    assert_same(y[1], y[0] - x)


def test_an_unnamed_product_is_still_contracted():
    source = "kernel test(X: tensor<f32>[256], Y: tensor<f32>[256], s: f32) { Y[:] = Y[:] - s * X[:] }"
    ptx = kernel_of(source).compile(chip="sm_80").ptx
    assert "fma.rn.f32" in ptx and "mul.rn.f32" not in ptx


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_exponential_of_no_difference_is_1_under_any_factor(device, dtype):
    for s in 1e6, -1e6, 1e38, 0.0:
        p, _ = after_product(device, "P[:, c :+ 64] = exp((raw - Row[:, :]) * s)", 101, 101, s, dtype)
        assert_same(p, 1, f"s = {s}")


def test_stored_weights_are_exactly_1_at_the_maximum(device):
    p, _ = after_product(device, "let t = raw * s; P[:, c :+ 64] = exp(t - rowmax(t))", 101, 0, 0.7)
    assert_same(p, 1)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_offsets_that_are_not_finite_come_through_an_exponential(device, dtype):
    row = np.resize([np.nan, np.inf, -np.inf, MOST_NEGATIVE, 3e38, 0.125, 1.125, 0.125], (64, 1))
    p, _ = after_product(device, "P[:, c :+ 64] = exp(raw * s - Row[:, :])", 1, row, 0.125, dtype)
    assert_close(p, np.resize([np.nan, 0, np.inf, np.inf, 0, 1, np.exp(-1), 1], (64, 1)), 4e-3)


def test_the_factors_of_a_cap_are_not_joined_if_they_overflow(device):
    p, _ = after_product(device, "P[:, c :+ 64] = tanh(raw * s * s)", 0, 0, 1e30)
    assert_same(p, 0)


@pytest.mark.parametrize("quotient", ["raw / s", "raw * exp(0.0 * s) / s", "raw / sqrt(1.0) / s"])
def test_an_exact_quotient_stays_exact_for_floor_and_for_rowmax(device, quotient):
    body = f"let t = {quotient}; Row[:, :] = rowmax(t); P[:, c :+ 64] = floor(t)"
    p, row = after_product(device, body, 41, 0, 41.0)
    assert_same(p, 1)
    assert_same(row, 1)


@pytest.mark.parametrize("step", ["floor(q)", "f32(i32(q))", "where(q >= 1.0, 1.0, 0.0)", "1.0 + q % 1.0"])
def test_a_quotient_of_approximations_is_exact_before_a_step(device, step):
    source = f"""kernel test(X: tensor<f32>[256], Y: tensor<f32>[256]) {{
      let q = exp(X[:]) / exp(X[:])
      Y[:] = {step}
    }}"""
    y = blank(256)
    launch(source, device, guarded(np.linspace(-20, 20, 256), "f32"), y)
    assert_same(y, 1)


@pytest.mark.parametrize("term", ["(a * b) * DOT", "a * (b * DOT)", "DOT * b * a"])
def test_factors_that_leave_a_loop_do_not_overflow(device, term):
    source = f"""@launch(32)
    kernel test(A: tensor<f16>[16, K], O: tensor<f32>[16, 16], a: f32, b: f32) {{
      var acc: tile<f32>[16, 16] = 0.0
      for j in range(0, K, 16) {{ acc += {term.replace("DOT", "dot_t(A[:, j :+ 16], A[:, j :+ 16])")} }}
      O[:, :] = acc
    }}"""
    out = blank((16, 16))
    launch(source, device, guarded(np.ones((16, 80)), "f16"), out, 2.0**-123, 2.0**123)
    assert_same(out, 80)


def test_an_infinite_factor_that_leaves_a_loop_loses_no_nan(device):
    source = """@launch(32)
    kernel test(A: tensor<f16>[16, K], B: tensor<f16>[16, K], O: tensor<f32>[16, 16], a: f32) {
      var acc: tile<f32>[16, 16] = 0.0
      for j in range(0, K, 16) { acc += a * dot_t(A[:, j :+ 16], B[:, j :+ 16]) }
      O[:, :] = acc
    }"""
    signs, out = np.tile(np.repeat([1, 1, -1], 16), (16, 1)), np.zeros((16, 16), np.float32)
    launch(source, device, guarded(np.ones((16, 48)), "f16"), guarded(signs, "f16"), out, np.inf)
    assert np.isnan(out).all()


def test_a_factor_that_keeps_a_sum_of_wide_products_finite_stays_in_the_loop(device):
    source = """@launch(32)
    kernel test(A: tensor<bf16>[16, K], O: tensor<f32>[16, 16], a: f32) {
      var acc: tile<f32>[16, 16] = 0.0
      for j in range(0, K, 16) { acc += a * dot_t(A[:, j :+ 16], A[:, j :+ 16]) }
      O[:, :] = acc
    }"""
    out = blank((16, 16))
    launch(source, device, guarded(np.full((16, 128), 2.0**61), "bf16"), out, 2.0**-122)
    assert_same(out, 128)


def test_a_scaled_sum_may_exceed_the_range_if_the_first_value_brings_it_back(device):
    source = """@launch(32)
    kernel test(A: tensor<f16>[16, K], O: tensor<f32>[16, 16], a: f32) {
      var acc = O[:, :]
      for j in range(0, K, 16) { acc += a * dot_t(A[:, j :+ 16], A[:, j :+ 16]) }
      O[:, :] = acc
    }"""
    out = guarded(np.full((16, 16), -(2.0**127)), "f32")
    launch(source, device, guarded(np.ones((16, 64)), "f16"), out, 2.0**122)
    assert_same(out, 2.0**127)


@pytest.mark.parametrize("update", ["total * f + rowsum(x)", "total + rowsum(x) * f", "total * abs(f) + rowsum(x)"])
def test_a_factor_on_a_running_sum_does_not_overflow_terms_that_cancel(device, update):
    source = f"""@launch(32)
    kernel test(X: tensor<f32>[1, N], F: tensor<f32>[1, 1], Out: tensor<f32>[1, 1]) {{
      var total: tile<f32>[1, 1] = 0.0
      var f = F[:, :]
      for c in range(0, N, 32) {{
        let x = X[:, c :+ 32]
        total = {update}
      }}
      Out[:, :] = total
    }}"""
    out = blank((1, 1))
    launch(source, device, guarded([np.tile(np.repeat([3, -3], 16), 2)], "f32"), guarded([[2e38]], "f32"), out)
    assert_same(out, 0)


@pytest.mark.parametrize("scaled", ["X[:, :] * s", "X[:, :] * s + X[:, :]", "X[:, :] / sqrt(s)"])
def test_a_maximum_from_another_kernel_cancels_with_no_exponential_in_sight(device, data, scaled):
    signature = "kernel test(X: tensor<f32>[8, 32], M: tensor<f32>[8, 1], Y: tensor<f32>[8, 32], s: f32)"
    x, top, y = guarded(data.normal((8, 32)) * 1e30, "f32"), blank((8, 1)), blank((8, 32))
    launch(f"{signature} {{ M[:, :] = rowmax({scaled}) }}", device, x, top, y, 0.7)
    launch(f"{signature} {{ Y[:, :] = {scaled} - M[:, :] }}", device, x, top, y, 0.7)
    assert_same(y.max(1), 0)


@pytest.mark.parametrize(
    "body",
    [
        "Y[:] = floor(log2(4.0 * X[:] / X[:])) - 2.0",
        "Y[:] = sqrt(1.0 - X[:] / X[:]) + sqrt(X[:] / X[:] + -1.0)",
        "Y[:] = where(log(X[:] / X[:]) < 0.0, 1.0, 0.0)",
        "let e = exp(X[:] / 100.0); Y[:] = e / max(e, 0.0); Y[:] = floor(Y[:]) - 1.0",
    ],
)
def test_an_exact_quotient_stays_exact_through_functions_and_memory(device, body):
    y = blank(256)
    launch(
        f"kernel test(X: tensor<f32>[256], Y: tensor<f32>[256]) {{ {body} }}",
        device,
        guarded(np.arange(1, 257), "f32"),
        y,
    )
    assert_same(y, 0)


def test_a_products_quotient_less_1_is_0_however_it_is_scaled(device):
    p, _ = after_product(device, "P[:, c :+ 64] = (raw / s - 1.0) * 1.0e13", 41, 0, 41.0, "f16")
    assert_same(p, 0)


@pytest.mark.parametrize("column", [0, 37, 63])
def test_one_huge_maximum_in_a_streamed_row_is_noticed_by_every_warp(device, column):
    source = """@launch(128)
    kernel test(K: tensor<f16>[64, 64], Q: tensor<f16>[N, 64], Top: tensor<f32>[1, N], O: tensor<f32>[64, 1], c: f32) {
      var total: tile<f32>[64, 1] = 0.0
      for j in range(0, N, 64) { total += rowsum(exp(dot_t(K[:, :], Q[j :+ 64, :]) * c - Top[:, j :+ 64])) }
      O[:, :] = total
    }"""
    keys, queries, out = np.full((64, 64), 1001, np.float16), np.zeros((128, 64), np.float16), blank((64, 1))
    queries[64 + column, 0], scale = 2047, np.float32(1234.567)
    tops = (queries[:, :1].T.astype(np.float32) * np.float32(1001)) * scale
    launch(source, device, keys, queries, np.ascontiguousarray(tops), out, float(scale))
    np.testing.assert_allclose(out, 128, rtol=1e-4)


@pytest.mark.parametrize("test", ["tanh(x) < 2.0", "exp2(x) > -1.0", "abs(x) > -1.0"])
def test_a_nan_fails_a_comparison_that_all_numbers_pass(device, test):
    source = f"kernel test(X: tensor<f32>[32], Y: tensor<i32>[32]) {{ let x = X[:]\n Y[:] = where({test}, 1, 0) }}"
    y = np.zeros(32, np.int32)
    launch(source, device, np.resize(np.float32([np.nan, 1]), 32), y)
    assert y.tolist() == [0, 1] * 16
