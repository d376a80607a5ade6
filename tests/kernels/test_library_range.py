"""The library against PyTorch in float64, over the whole range of each type.

The tolerances cover the errors that the PTX manual allows the GPU: 2 ulp for `ex2`, 1 ulp for `rcp`, 2^-22 for `lg2`
(absolute near 1) and 2^-11 for `tanh`. docs/library.md lists where the library differs on purpose.
"""

import math

import ml_dtypes
import numpy as np
import pytest
from support.arrays import TYPES, assert_same, blank, guarded, wide
from support.launching import assemble, launch, tensor_type

torch = pytest.importorskip("torch")
F = torch.nn.functional

INF, NAN = math.inf, math.nan
FLOAT_TYPES = ["f32", "f16", "bf16"]
RELATIVE = 2e-5  # `exp` rounds x log2(e), which costs up to 88 ulp
UNDERFLOW = 1e-35  # `exp` gives 0 for a subnormal, and some results are a hundred times that
LG2 = 2.0**-21  # an absolute error: that of `lg2` near 1, and the rounding of its argument


def exact(array):
    return torch.from_numpy(wide(array))


def rounded(numbers, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return guarded(np.asarray(numbers, np.float64), dtype)


def assert_near(got, want, label, absolute=0.0, roundings=1):
    """Within the error of `f32`'s functions and of rounding to `got`'s type. Infinities and NaNs must match."""
    info, want = ml_dtypes.finfo(got.dtype), np.broadcast_to(want.numpy(), got.shape)
    allowed = (RELATIVE + roundings * float(info.eps) / 2) * abs(want) + np.asarray(absolute)
    allowed += max(UNDERFLOW, roundings * float(info.smallest_subnormal))
    with np.errstate(invalid="ignore"):
        is_near = np.isfinite(want) & (abs(wide(got) - want) <= allowed)
    is_same = (wide(got) == wide(rounded(want, got.dtype))) | (np.isnan(wide(got)) & np.isnan(want))
    wrong = [(tuple(at), float(got[tuple(at)]), want[tuple(at)]) for at in np.argwhere(~(is_near | is_same))]
    assert not wrong, f"{label}: (position, got, wanted) {wrong[:5]}"


def run(device, statements, **arrays):
    """Runs statements in which each name is a tile. Gives the tiles as they end up."""
    arrays = {name: guarded(array) for name, array in arrays.items()}
    whole = {name: f"{name}_[{', '.join(':' * array.ndim)}]" for name, array in arrays.items()}
    lines = [*(f"var {name} = {whole[name]}" for name in arrays), *statements]
    lines += [f"{whole[name]} = {name}" for name in arrays]
    parameters = [f"{name}_: {tensor_type(array)}" for name, array in arrays.items()]
    launch(assemble(256, parameters, lines), device, *arrays.values(), grid=(1,))
    return arrays


def evaluate(device, cases, dtype, **inputs):
    """The value of each expression, in the shape of its answer."""
    outputs = {f"y{i}": blank(want.shape, dtype) for i, want in enumerate(cases.values())}
    after = run(device, [f"y{i} = {text}" for i, text in enumerate(cases)], **inputs, **outputs)
    return {text: after[f"y{i}"] for i, text in enumerate(cases)}


def whole_range(dtype):
    """512 numbers: every magnitude, densely where the functions bend, change formula or overflow."""
    info = ml_dtypes.finfo(TYPES[dtype])
    least, most = float(info.smallest_subnormal), float(info.max)
    edges = [0, INF, NAN, least, most, float(info.tiny), 0.0299, 0.0301, 0.2499, 0.2501, 2.999, 3, 6, 20, 44.5, 88.5]
    sizes = np.r_[edges, np.geomspace(least, most / 2, 80), np.geomspace(1e-3, 110, 160)]
    return rounded(np.r_[sizes, -sizes], dtype)


def gelu(x):
    return x * torch.special.erfc(-x / math.sqrt(2)) / 2  # `F.gelu` has NaN for inf on some CPUs


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_elementwise_functions(device, dtype):
    numbers = whole_range(dtype)
    x, large = exact(numbers), torch.tensor(1024.0, dtype=torch.float64)
    nan_as_low = torch.where(x.isnan(), -INF, x)  # `max` and `min` pass over a NaN
    cases = {
        "square(x)": x * x,
        "rcp(x)": 1 / x,
        "clamp(x, -2.0, 5.0)": nan_as_low.clamp(-2, 5),
        "lerp(x, 1024.0, 0.25)": torch.lerp(x, large, 0.25),
        "lerp(x, 1024.0, 1.0)": torch.lerp(x, large, 1.0),
        "exp2(x)": torch.exp2(x),
        "log2(x)": torch.log2(x),
        "sign(x)": torch.where(x.isnan(), x, x.sign()),
        "erf(x)": torch.erf(x),
        "relu(x)": F.relu(nan_as_low),
        "squared_relu(x)": F.relu(nan_as_low) ** 2,
        "relu6(x)": F.relu6(nan_as_low),
        "hardtanh(x)": F.hardtanh(nan_as_low),
        "leaky_relu(x, 0.01)": F.leaky_relu(x, 0.01),
        "elu(x, 0.5)": F.elu(x, 0.5),
        "celu(x, 2.0)": F.celu(x, 2.0),
        "selu(x)": F.selu(x),
        "sigmoid(x)": torch.sigmoid(x),
        "softplus(x)": F.softplus(x),
        "log_sigmoid(x)": F.logsigmoid(x),
        "hardsigmoid(x)": F.hardsigmoid(nan_as_low),
        "hardswish(x)": F.hardswish(x),
        "silu(x)": F.silu(x),
        "swish(x, 0.5)": x * torch.sigmoid(x / 2),
        "quick_gelu(x)": x * torch.sigmoid(1.702 * x),
        "gelu(x)": gelu(x),
        "gelu_tanh(x)": F.gelu(x, approximate="tanh"),
        "mish(x)": F.mish(x),
        "softsign(x)": F.softsign(x),
        "swiglu(x, 0.5)": F.silu(x) / 2,
        "geglu(x, 0.5)": gelu(x) / 2,
        "geglu_tanh(x, 0.5)": F.gelu(x, approximate="tanh") / 2,
        "reglu(x, 0.5)": F.relu(nan_as_low) / 2,
        "batch_norm(x, 1.0, 3.0, 0.5, 0.0, 1.0)": (x - 1) / 4,
    }
    bending = torch.where(x.abs() < 14, x.abs(), 0).numpy()  # beyond this, the tails underflow
    absolute = {"log2(x)": LG2, "gelu(x)": 2e-7 * bending, "geglu(x, 0.5)": 2e-7 * bending}
    absolute |= dict.fromkeys(["gelu_tanh(x)", "geglu_tanh(x, 0.5)"], 2.0**-12 * bending)
    for text, got in evaluate(device, cases, dtype, x=numbers).items():
        assert_near(got, cases[text], text, absolute.get(text, 0))


def test_odd_functions_keep_the_sign_of_zero(device):
    x = np.float32([0.0, -0.0])
    cases = dict.fromkeys([f"{name}(x)" for name in ("sign", "erf", "silu", "gelu", "mish", "softsign", "selu")], x)
    for text, got in evaluate(device, cases, "f32", x=x).items():
        assert got.tobytes() == x.tobytes(), text


def hard_rows(data, dtype):
    """Rows of 24 logits."""
    info, noise = ml_dtypes.finfo(TYPES[dtype]), data.rng.standard_normal(24)
    most, column = float(info.max), np.arange(24)
    rows = [noise, 30 * noise, noise * float(info.tiny), noise + 1000, noise - 1000, 0 * noise, np.round(noise)]
    rows += [np.full(24, value) for value in (min(1e8, most), most, -most, -INF, INF, NAN)]
    rows += [np.where(column == at, value, noise) for at in (2, 5) for value in (INF, -INF, NAN, most, -most, 40)]
    rows += [np.where(column == 2, noise, value) for value in (-INF, -most)]
    return rounded(rows, dtype)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_softmax_and_its_relatives(device, data, dtype):
    t = hard_rows(data, dtype)
    x, target, column = exact(t), np.full((len(t), 1), 2, np.int32), blank((len(t), 1))
    statements = ["softmax(p)", "log_softmax(logp)", "logsumexp(total, t)", "cross_entropy(loss, t, target)"]
    got = run(device, statements, p=t, logp=t, total=column, loss=column, t=t, target=target)
    assert_near(got["p"], F.softmax(x, 1), "softmax", roundings=3)
    assert_near(got["logp"], F.log_softmax(x, 1), "log_softmax", LG2, roundings=3)
    assert_near(got["total"], torch.logsumexp(x, 1, keepdim=True), "logsumexp", LG2)
    loss = F.cross_entropy(x, torch.full((len(t),), 2), reduction="none")
    assert_near(got["loss"], loss[:, None], "cross_entropy", LG2)


def scaled_rows(data, dtype):
    """Rows of 32 numbers, from the least to the greatest whose squares an `f32` can add up."""
    scales = [1e-6, 1e-3, 1, 2e4] if dtype == "f16" else [1e-15, 1e-6, 1, 1e6, 1e17]
    noise, column = data.rng.uniform(-1, 2, 32), np.arange(32)
    rows = [scale * noise for scale in scales] + [0 * noise, np.full(32, 1000), noise + 30]
    return rounded(rows + [np.where(column == 5, value, noise) for value in (INF, -INF, NAN)], dtype)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_norms(device, data, dtype):
    t = scaled_rows(data, dtype)
    x, row = exact(t), blank((1, len(t)))
    statements = ["rms_norm(a, 1.0, 1e-20)", "layer_norm(b, 1.0, 0.0, 1e-20)", "l2_normalize(c, 1e-12)"]
    got = run(device, [*statements, "batch_norm_stats(m, v, d)"], a=t, b=t, c=t, d=t.T, m=row, v=row)
    assert_near(got["a"], F.rms_norm(x, [32], eps=1e-20), "rms_norm")
    assert_near(got["b"], F.layer_norm(x, [32], eps=1e-20), "layer_norm", 2e-5)  # the mean is rounded to `f32`
    assert_near(got["c"], F.normalize(x), "l2_normalize")
    assert_near(got["m"], x.mean(1), "the mean")
    assert_near(got["v"], x.var(1, correction=0), "the variance")


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_reductions_and_losses(device, data, dtype):
    t = scaled_rows(data, dtype)
    u = rounded(np.broadcast_to(data.rng.integers(0, 5, 32) / 4, t.shape), dtype)
    x, y, unreduced = exact(t), exact(u), {"reduction": "none"}
    lows, highs = torch.where(x.isnan(), -INF, x), torch.where(x.isnan(), INF, x)  # extremes pass over a NaN
    by_row = {
        "rowmean(t)": x.mean(1),
        "rowvar(t)": x.var(1, correction=0),
        "rowmin(t)": highs.amin(1),
        "rowargmin(t)": highs.argmin(1).double(),
        "rowargmin(t * inf - t * inf)": torch.zeros(len(t), dtype=torch.float64),
        "nll_loss(t, 4)": -x[:, 4],
        "mse_loss(t, u)": F.mse_loss(x, y, **unreduced).mean(1),
        "l1_loss(t, u)": F.l1_loss(x, y, **unreduced).mean(1),
        "smooth_l1_loss(t, u, 0.5)": F.smooth_l1_loss(x, y, beta=0.5, **unreduced).mean(1),
        "smooth_l1_loss(t, u, 0.0)": F.smooth_l1_loss(x, y, beta=0.0, **unreduced).mean(1),
        "kl_div(-50.0, abs(t))": F.kl_div(torch.full_like(x, -50), x.abs(), **unreduced).sum(1),
    }
    by_column = {"colsum(s)": x.sum(1), "colmean(s)": x.mean(1), "colmax(s)": lows.amax(1), "colmin(s)": highs.amin(1)}
    cases = {text: want[:, None] for text, want in by_row.items()} | {text: w[None] for text, w in by_column.items()}
    for text, got in evaluate(device, cases, "f32", t=t, u=u, s=t.T).items():
        assert_near(got, cases[text], text)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_binary_cross_entropy_of_confident_logits(device, dtype):
    numbers = whole_range(dtype)
    logits = numbers[np.isfinite(wide(numbers))][:, None]
    x = exact(logits)
    # PyTorch's own function rounds the loss of a right answer away.
    cases = {
        f"binary_cross_entropy_with_logits(x, {y})": -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)
        for y in (0.0, 0.25, 1.0)
    }
    for text, got in evaluate(device, cases, "f32", x=logits).items():
        assert_near(got, cases[text], text)


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, "i32"])
def test_top_k_with_ties_infinities_and_nans(device, data, dtype):
    choices = [-(2**31), 2**31 - 1, 0, 1] if dtype == "i32" else [-INF, INF, NAN, NAN, 0.0, -0.0, 1]
    t = rounded([*(np.full(8, value) for value in choices), *data.rng.choice(choices, (16, 8))], dtype)
    got = run(device, ["topk(values, at, t)"], t=t, values=blank((len(t), 6), dtype), at=blank((len(t), 6), "i32"))
    order = torch.argsort(-exact(t), dim=1, stable=True).numpy()[:, :6]  # NaNs last
    assert_same(got["at"], order)
    assert_same(got["values"], np.take_along_axis(t, order, 1))


def test_quantization_at_every_scale(device, data):
    x = np.float32(data.rng.uniform(-1, 1, (16, 32)) * np.geomspace(1e-35, 3e38, 16)[:, None])
    got = run(device, ["quantize_i8(q, s, x)", "dequantize_i8(x, q, s)"], q=blank(x.shape, "i8"), s=blank((16, 1)), x=x)
    assert_same(abs(got["q"]).max(1), 127)
    assert (abs(wide(got["x"]) - x) <= 0.501 * got["s"]).all()


ATTENTION = """
@launch(128)
kernel test(Q: tensor<bf16>[64, 64], K: tensor<bf16>[N, 64], V: tensor<bf16>[N, 64], O: tensor<f32>[64, 64], n: i32) {
  var q = Q[:, :]
  var acc: tile<f32>[64, 64] = 0.0
  attention(acc, q, K[: n, :], V[: n, :], 0.125, 64, 32)
  O[:, :] = acc
}"""


@pytest.mark.parametrize("keys", [0, 1, 45])
def test_attention_over_few_keys_and_masked_rows(device, data, keys):
    q, k, v = data.normal((64, 64), "bf16"), data.normal((45, 64), "bf16"), data.normal((45, 64), "bf16")
    k[:, 0], q[1:3] = 1, 0
    q[:3, 0] = -INF, -1e35, NAN  # every score of these rows
    launch(ATTENTION, device, q, k, v, out := blank((64, 64)), keys, grid=(1,))
    want = F.scaled_dot_product_attention(exact(q)[None], exact(k[:keys])[None], exact(v[:keys])[None])[0]
    assert_near(out, want if keys else torch.zeros(1), "attention", 2e-2)  # the weights are rounded to `bf16`
    assert_same(out[0], 0)


@pytest.mark.parametrize("start", [-1e30, -INF])
def test_online_softmax_after_a_masked_block(device, data, start):
    s, v = data.normal((4, 16)), data.normal((16, 8))
    state = {"acc": np.zeros((4, 8), np.float32), "m": np.full((4, 1), start, np.float32), "l": np.float32([[0]] * 4)}
    statements = ["online_softmax(acc, m, l, masked, v)", "online_softmax(acc, m, l, s, v)", "acc /= l"]
    got = run(device, statements, **state, masked=np.full_like(s, -INF), s=s, v=v)
    assert_near(got["acc"], F.softmax(exact(s), 1) @ exact(v), "online_softmax", 1e-5)
