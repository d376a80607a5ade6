"""Every function of the standard library, against a formula of its own."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import assemble, check_expressions, check_scalar_expressions, kernel_of, launch, tensor_type

from phobos.check import standard_library

erf = np.vectorize(math.erf)
NEG = np.float32(-1e30)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def elementwise_cases(x, p):
    below = np.minimum(x, 0)
    return {
        "square(x)": x**2,
        "rcp(p)": 1 / p,
        "clamp(x, -1.0, p)": np.clip(x, -1, p),
        "lerp(x, p, 0.25)": 0.75 * x + 0.25 * p,
        "exp2(x)": 2**x,
        "log2(p)": np.log2(p),
        "sign(x)": np.sign(x),
        "stop_gradient(x)": x,
        "erf(x)": erf(x),
        "relu(x)": x - below,
        "squared_relu(x)": (x - below) ** 2,
        "relu6(2.0 * x)": np.clip(2 * x, 0, 6),
        "hardtanh(x)": np.clip(x, -1, 1),
        "leaky_relu(x, 0.1)": x - 0.9 * below,
        "elu(x, 0.5)": x - below + 0.5 * np.expm1(below),
        "celu(x, 0.5)": x - below + 0.5 * np.expm1(2 * below),
        "selu(x)": 1.0507009873554805 * (x - below + 1.6732632423543772 * np.expm1(below)),
        "sigmoid(x)": sigmoid(x),
        "softplus(40.0 * x)": np.logaddexp(0, 40 * x),
        "log_sigmoid(x)": np.log(sigmoid(x)),
        "hardsigmoid(x)": np.clip(x + 3, 0, 6) / 6,
        "hardswish(x)": x * np.clip(x + 3, 0, 6) / 6,
        "silu(x)": x * sigmoid(x),
        "swish(x, p)": x * sigmoid(p * x),
        "quick_gelu(x)": x * sigmoid(1.702 * x),
        "gelu(x)": gelu(x),
        "softsign(x)": np.sign(x) * (1 - 1 / (1 + abs(x))),
        "swiglu(x, p)": p * x * sigmoid(x),
        "geglu(x, p)": p * gelu(x),
        "reglu(x, p)": p * (x - below),
        "batch_norm(x, 0.5, p, 2.0, 1.0, 0.125)": 2 * (x - 0.5) / np.sqrt(p + 0.125) + 1,
    }


def tanh_cases(x, p):
    return {
        "gelu_tanh(x)": gelu_tanh(x),
        "geglu_tanh(x, p)": p * gelu_tanh(x),
        "mish(x)": x * np.tanh(np.logaddexp(0, x)),
    }


@pytest.mark.parametrize(
    ("cases", "dtype", "tolerance"),
    [(elementwise_cases, "f32", 1e-5), (elementwise_cases, "f16", 2e-3), (tanh_cases, "f32", 2e-3)],
)
def test_elementwise_functions(device, data, cases, dtype, tolerance):
    x, p = guarded(np.linspace(-4, 4, 33), dtype), guarded(data.rng.uniform(0.25, 3, 33), dtype)
    answers = {text: want.astype(x.dtype) for text, want in cases(wide(x), wide(p)).items()}
    check_expressions(device, {"x": x, "p": p}, answers, tolerance=tolerance)


def test_elementwise_functions_on_scalars(device):
    x, p, n = guarded([-2.5, 0, 0.75], "f32"), guarded([0.5, 2, 1.25], "f32"), guarded([1, 8, 9], "i32")
    cases = {text: want.astype(np.float32) for text, want in elementwise_cases(wide(x), wide(p)).items()}
    cases |= {"cdiv(n, 4)": np.int32([1, 2, 3]), "round_up(n, 4)": np.int32([4, 8, 12])}
    cases |= {"clamp(x * inf - x * inf, 1.0, 2.0)": np.float32([1, 1, 1])}
    check_scalar_expressions(device, {"x": x, "p": p, "n": n}, cases, tolerance=1e-5)


def hash32(x):
    x = np.array(x, ndmin=1).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def uniform(seed, counter):
    return (hash32(counter.astype(np.uint32) ^ hash32(seed)) % 2**23) / 2**23


@pytest.mark.parametrize("bits", [32, 64])
def test_random_numbers(device, data, bits):
    source = f"""
    @launch(64) @index_bits({bits})
    kernel test(X: tensor<i32>[200], H: tensor<i32>[2, 200], Y: tensor<f32>[3, 200], seed: i32) {{
      H[0, :] = hash32(X[:])
      for i in range(ctx.thread, 200, 64) {{ H[1, i] = hash32(X[i]) }}
      Y[0, :] = uniform(seed, X[:])
      Y[1, :] = dropout(3.0, 0.25, seed, iota(1) + 7)
      Y[2, :] = randn(seed, iota(1))
    }}"""
    x, h, y, at = data.whole(200, "i32", -(2**31), 2**31 - 1), blank((2, 200), "i32"), blank((3, 200)), np.arange(200)
    launch(source, device, x, h, y, -12345, grid=(1,))
    assert_same(h, hash32(x).view(np.int32))
    assert_same(y[:2], [uniform(-12345, x), np.where(uniform(-12345, at + 7) >= 0.25, 4, 0)])
    radius, angle = np.sqrt(-2 * np.log1p(-uniform(-12345, 2 * at))), 2 * np.pi * uniform(-12345, 2 * at + 1)
    assert_close(y[2], radius * np.cos(angle), 1e-4)


def drawn(device, seed, counters):
    """`uniform` and `randn` of each counter, from a tile. The first few are also drawn as scalars."""
    source = f"""
    @launch(64)
    kernel test(C: {tensor_type(counters)}, Y: tensor<f32>[3, {len(counters)}], seed: i64) {{
      Y[0, :] = uniform(seed, C[:])
      Y[1, :] = randn(seed, C[:])
      Y[2, ctx.thread] = uniform(seed, C[ctx.thread])
    }}"""
    launch(source, device, counters, y := blank((3, len(counters))), seed, grid=(1,))
    assert_same(y[2, :64], y[0, :64])
    return y[:2]


@pytest.mark.parametrize("seed", [7, -7, 2**32 - 1])
def test_seeds_and_counters_that_fit_32_bits_draw_the_same_in_any_type(device, data, seed):
    signed, unsigned = data.whole(256, "i32", -(2**31), 2**31 - 1), data.whole(256, "i64", 2**31, 2**32 - 1)
    assert_same(drawn(device, seed, signed.astype(np.int64)), drawn(device, seed, signed))
    for counters in signed, unsigned:
        assert_same(drawn(device, seed, counters)[0], uniform(seed, counters))


def test_random_numbers_use_all_64_bits(device):
    starts = [(7, 0), (7, 2**31), (7, 2**32), (7, 2**33), (7, 2**62), (7, -(2**32))]
    starts += [(7 + 2**32, 0), (7 + 2**32, 2**32), (7 - 2**32, 0), (7 + 2**62, 0)]
    streams = np.stack([drawn(device, seed, first + np.arange(256)) for seed, first in starts], 1)
    for numbers, mean, spread in (streams[0], 0.5, 12**-0.5), (streams[1], 0, 1):
        assert len(np.unique(numbers)) > numbers.size - 5  # no stream is another one in a new order
        assert abs(np.corrcoef(numbers) - np.eye(len(starts))).max() < 0.25
        assert abs(numbers.mean() - mean) < 0.08 * spread and abs(numbers.std() - spread) < 0.08 * spread


@pytest.mark.on("cpu")
@pytest.mark.parametrize("bits", [32, 64])
def test_arithmetic_on_i32_seeds_and_counters_wraps_at_either_index_width(device, bits):
    source = f"""@index_bits({bits}) kernel test(Y: tensor<f32>[3, 4], seed: i32) {{
      var mixed = seed
      mixed = mixed * 1000003 + 1
      Y[0, :] = uniform(mixed, iota(1))
      Y[1, :] = uniform(7, mixed + iota(1))
      for i in range(4) {{ Y[2, i] = uniform(123456 * 1000003 + 1, mixed + i) }}
    }}"""
    launch(source, device, y := blank((3, 4)), 123456, grid=(1,))
    mixed, at = (123456 * 1000003 + 1) % 2**32, np.arange(4)
    assert_same(y, [uniform(mixed, at), uniform(7, mixed + at), uniform(mixed, mixed + at)])


@pytest.mark.parametrize("first", [5, 2**31, 2**32 - 32])
def test_an_i64_offset_beside_iota_counts_in_64_bits(device, first):
    source = """@index_bits(64) @launch(64) kernel test(Y: tensor<f32>[3, 64], first: i64) {
      Y[0, :] = uniform(7, first + iota(1))
      Y[1, :] = randn(7, first + iota(1))
      var counter = ctx.thread
      counter += first
      Y[2, ctx.thread] = uniform(7, counter)
    }"""
    launch(source, device, y := blank((3, 64)), first, grid=(1,))
    assert_same(y, drawn(device, 7, first + np.arange(64))[[0, 1, 0]])


def rows(fold, t):
    return fold(t, axis=1, keepdims=True)


def test_reducing_expressions(device, data):
    t, u, target = data.whole((5, 19)), guarded(data.rng.integers(0, 3, (5, 19)) / 4, "f32"), [3, 0, 18, 19, -1]
    x, q, d = wide(t), wide(u), abs(wide(t) - u)
    cases = {
        "rowmean(t)": rows(np.mean, x),
        "rowvar(t + iota(1))": rows(np.var, x + np.arange(19)),
        "rowmin(t)": rows(np.min, x),
        "rowargmin(t)": rows(np.argmin, x),
        "colsum(t)": x.sum(0),
        "colmax(t)": x.max(0),
        "colmin(t * u)": (x * q).min(0),
        "colmean(t)": x.mean(0),
        "nll_loss(t, target)": np.array([[-x[0, 3]], [-x[1, 0]], [-x[2, 18]], [0], [0]]),
        "mse_loss(t, u)": rows(np.mean, d**2),
        "l1_loss(t, u)": rows(np.mean, d),
        "smooth_l1_loss(t, u, 2.0)": rows(np.mean, np.minimum(d, 2) ** 2 / 4 + np.maximum(d - 2, 0)),
        "kl_div(t, u)": rows(np.sum, np.log(q**q) - q * x),
        "binary_cross_entropy_with_logits(t, u)": -rows(
            np.mean, q * np.log(sigmoid(x)) + (1 - q) * np.log(sigmoid(-x))
        ),
    }
    inputs = {"t": t, "u": u, "target": guarded(np.c_[target], "i32")}
    check_expressions(device, inputs, {text: np.float32(want) for text, want in cases.items()}, tolerance=1e-5)


def after(device, statements, **tiles):
    """The tiles, as the statements leave them."""
    arrays = {name: guarded(array) for name, array in tiles.items()}
    whole = {name: f"{name.upper()}_[{', '.join(':' * array.ndim)}]" for name, array in arrays.items()}
    parameters = [f"{name.upper()}_: {tensor_type(array)}" for name, array in arrays.items()]
    lines = [
        *(f"var {name} = {whole[name]}" for name in tiles),
        statements,
        *(f"{whole[name]} = {name}" for name in tiles),
    ]
    launch(assemble(64, parameters, lines), device, *arrays.values(), grid=(1,))
    return arrays.values()


def test_softmax_and_its_relatives(device, data):
    t, target, one = data.normal((4, 37)) * 5 + 100, np.int32([[0], [36], [5], [37]]), np.zeros((4, 1), np.float32)
    statements = "softmax(p); log_softmax(logp); logsumexp(total, t); cross_entropy(loss, t, target)"
    p, logp, total, loss, *_ = after(device, statements, p=t, logp=t, total=one, loss=one, t=t, target=target)
    want = np.logaddexp.reduce(wide(t), 1, keepdims=True)
    assert_close(p, np.exp(t - want), 1e-5)
    assert_close(logp, t - want, 1e-5)
    assert_close(total, want, 1e-6)
    assert_close(loss, want - np.take_along_axis(np.pad(t, [(0, 0), (0, 1)]), target, 1), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("f16", 2e-3)])
def test_norms(device, data, dtype, tolerance):
    t, w, row = data.normal((6, 40), dtype) * 90 + 30, data.normal((1, 40)), np.zeros((1, 40), np.float32)
    statements = (
        "batch_norm_stats(m, v, f32(a)); rms_norm(a, w, 900.0); layer_norm(b, w, 2.0, 900.0); l2_normalize(c, 1e-6)"
    )
    a, b, c, m, v, _ = after(device, statements, a=t, b=t, c=t * (np.arange(6) > 0)[:, None], m=row, v=row, w=w)
    x = wide(t)
    assert_close(a, w * x / np.sqrt(rows(np.mean, x**2) + 900), tolerance)
    assert_close(b, w * (x - rows(np.mean, x)) / np.sqrt(rows(np.var, x) + 900) + 2, tolerance)
    assert_close(c, x / rows(np.linalg.norm, x) * (np.arange(6) > 0)[:, None], tolerance)
    assert_close(np.vstack([m, np.sqrt(v)]), [x.mean(0), x.std(0)], 1e-5)


def test_masks_and_top_k(device, data):
    t, (i, j) = data.whole((5, 12)), np.indices((5, 12))
    t[0, 1:] = -np.inf
    statements = "mask_cols(a, 7, -inf); causal_mask(b, 6, 4); topk(values, columns, c)"
    zeros = np.zeros((5, 3), np.int32)
    a, b, c, values, columns = after(device, statements, a=t, b=t, c=t, values=np.float32(zeros), columns=zeros)
    order = np.argsort(-t, 1, kind="stable")[:, :3]
    assert_same(a, np.where(j >= 7, -np.inf, t))
    assert_same(b, np.where(4 + j > 6 + i, NEG, t))
    assert_same(columns, order)
    assert_same(values, np.take_along_axis(t, order, 1))
    assert_same(c, np.where((j[:, :, None] == order[:, None]).any(2), NEG, t))


@pytest.mark.parametrize(("size", "width"), [(24, 40), (7, 1), (1, 3)])
def test_solve_tril_reads_only_what_is_below_the_diagonal(device, data, size, width):
    lower, x = np.tril(data.normal((size, size)), -1) / 2, data.normal((size, width))
    y, _ = after(device, "solve_tril(x, a)", x=x, a=np.where(np.tri(size, k=-1), lower, np.float32(np.nan)))
    assert_close(y, np.linalg.solve(np.eye(size) + lower, x), 1e-5)


@pytest.mark.parametrize("padding", [np.finfo(np.float32).min, NEG])
def test_causal_mask_hides_the_future_from_a_row_of_padding(device, padding):
    (t,) = after(device, "causal_mask(t, 1, 0); softmax(t)", t=np.float32([[padding, padding, 0, 0]] * 2))
    assert_close(t, [[0.5, 0.5, 0, 0], [0, 0, 1, 0]], 1e-6)


def test_quantization(device):
    x = np.float32([[254, 1, 3, 5, -254], [0, 0, 0, 0, 0], [-1, 0.25, 0.75, 0.1, 0]])
    statements = "quantize_i8(q, s, x); dequantize_i8(x, q, s)"
    q, s, back = after(device, statements, q=np.zeros((3, 5), np.int8), s=np.zeros((3, 1), np.float32), x=x)
    assert_same(q, [[127, 0, 2, 2, -127], [0] * 5, [-127, 32, 95, 13, 0]])
    assert_close(s, [[2], [0], [1 / 127]], 1e-6)
    assert_same(back, q * s)


def test_rotations(device, data):
    x, angle = data.normal((2, 3, 8)), data.normal((2, 3, 4))
    cos, sin = np.cos(angle), np.sin(angle)
    statements = "rope_pairs(a, b, cos, sin); rope(x, cos[0, :, :], sin[0, :, :])"
    a, b, rotated, *_ = after(device, statements, a=x[..., :4], b=x[..., 4:], x=x[0], cos=cos, sin=sin)
    want = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * wide(angle))
    assert_close(np.stack([a, b]), [want.real, want.imag], 1e-5)
    assert_close(rotated, np.hstack([want[0].real, want[0].imag]), 1e-5)


def test_online_softmax(device, data):
    s, v = data.normal((4, 24)) * 3, data.normal((24, 10))
    state = {"acc": np.zeros((4, 10), np.float32), "m": np.full((4, 1), NEG), "l": np.zeros((4, 1), np.float32)}
    statements = "online_softmax(acc, m, l, a, v[: 12, :]); online_softmax(acc, m, l, b, v[12 :, :])"
    acc, m, total, _, last, _ = after(device, statements, **state, a=s[:, :12], b=s[:, 12:], v=v)
    weights = np.exp(wide(s) - rows(np.max, s))
    assert_same(m, rows(np.max, s))
    assert_close(np.hstack([acc, total, last]), np.hstack([weights @ v, rows(np.sum, weights), weights[:, 12:]]), 1e-5)


PRODUCT = """
@launch(128)
kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * 64
  let n = ctx.block.y * 64
  var acc: tile<f32>[64, 64] = 1.0
  BODY
  C[m :+ 64, n :+ 64] = acc
}"""
ATTENTION = """
@launch(128)
kernel test(Q: tensor<f16>[H, R, 64], K: tensor<f16>[H, N, 64], V: tensor<f16>[H, N, 64], O: tensor<f32>[H, R, 64]) {
  let h = ctx.block.y
  let row = ctx.block.x * 64
  var q = Q[h, row :+ 64, :]
  var acc: tile<f32>[64, 64] = 0.0
  attention(acc, q, K[h, :, :], V[h, :, :], 0.125, 64, 32)
  O[h, row :+ 64, :] = acc
}"""


def test_matrix_products(device, data):
    a, b, c = data.whole((70, 40), "f16"), data.whole((40, 40), "f16"), blank((70, 40))
    launch(PRODUCT.replace("BODY", "matmul(acc, A, B, m, n, 32); matmul_t(acc, A, B, m, n, 16)"), device, a, b, c)
    assert_same(c, 1 + wide(a) @ (wide(b) + b.T))


def test_attention(device, data):
    q, k, v = (data.normal((2, length, 64), "f16") for length in (20, 45, 45))
    launch(ATTENTION, device, q, k, v, o := blank((2, 20, 64)))
    weights = np.exp(wide(q) @ wide(k).swapaxes(1, 2) / 8)
    assert_close(o, weights / weights.sum(2, keepdims=True) @ wide(v), 3e-3)


@pytest.mark.on("cpu", "cuda")
def test_attention_takes_keys_with_the_head_after_the_position(device, data):
    source = ATTENTION.replace("[H, N, 64]", "[1, N, H, 64]").replace("[h, :, :]", "[0, :, h, :]")
    q, k, v = (data.normal((2, length, 64), "f16") for length in (20, 45, 45))
    launch(source, device, q, *(x.swapaxes(0, 1)[None].copy() for x in (k, v)), o := blank((2, 20, 64)))
    weights = np.exp(wide(q) @ wide(k).swapaxes(1, 2) / 8)
    assert_close(o, weights / weights.sum(2, keepdims=True) @ wide(v), 3e-3)


def instructions(source, chip):
    return re.findall(r"^\s+(?:@!?%?\w+ )?([a-z][\w.:]+)", kernel_of(source).compile(chip=chip).ptx, re.MULTILINE)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_a_call_costs_nothing(chip):
    loop = "for k in range(0, K, 32) { acc += dot(A[m :+ 64, k :+ 32], B[k :+ 32, n :+ 64]) }"
    called = instructions(PRODUCT.replace("BODY", "matmul(acc, A, B, m, n, 32)"), chip)
    assert called == instructions(PRODUCT.replace("BODY", loop), chip)
    wanted = ("cp.async.bulk.tensor", "wgmma.mma_async") if chip == "sm_90a" else ("cp.async.c", "mma.sync")
    for found in (called, instructions(ATTENTION, chip)):
        assert all(any(name.startswith(start) for name in found) for start in wanted)


def test_every_function_is_tested_and_documented():
    here = Path(__file__)
    for text in here.read_text(), (here.parents[2] / "docs" / "library.md").read_text():
        public = [name for name in standard_library().functions if not name.startswith("_")]
        assert [name for name in public if not re.search(rf"\b{name}\(", text)] == []
