"""The elementary functions over their whole range, in units of the last place."""

import math

import numpy as np
import pytest
from support.arrays import NAMES, blank, guarded
from support.launching import check_expressions, launch

COUNT = 4096
LONG = np.longdouble
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, limits.eps, 0.5, 1, 2, limits.max, math.inf]
    return np.array([*sizes, *(-np.array(sizes, dtype)), math.nan], dtype)


def anywhere(rng, dtype, count=COUNT):
    """Any bits at all, so that every exponent is as likely as any other."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def arguments(rng, dtype, count=COUNT):
    """The edges, any bits, and then the stretches in which some function turns, cancels or overflows."""
    limits, share = np.finfo(dtype), count // 8
    overflow, underflow = math.log(limits.max), math.log(limits.smallest_subnormal)
    nudges = 1 + limits.eps * np.arange(-2, 3)
    turns = np.pi / 2 * np.concatenate([np.arange(1, 33), np.rint(2 ** rng.uniform(5, 40, 64))])
    parts = [
        edges(dtype),
        np.outer([overflow, underflow, 0.625, 1, -1, math.sqrt(2), limits.maxexp], nudges).ravel(),
        turns,
        [6381956970095103 * 2.0**797, 16367173 * 2.0**72],  # of each type, the nearest to a multiple of pi / 2
        anywhere(rng, dtype, 2 * share),
        rng.uniform(underflow - 2, overflow + 2, share),
        rng.choice([-1, 1], share) * 2 ** rng.uniform(-60, 40, share),
        rng.uniform(-1.5, 2.5, count),
    ]
    return np.concatenate([np.asarray(part).astype(dtype) for part in parts])[:count]


def pairs(rng, dtype, count=COUNT):
    """Every two edges, and then exponents that take a base anywhere between underflow and overflow."""
    a, b = arguments(rng, dtype, count), rng.permutation(arguments(rng, dtype, count))
    half, special = count // 2, edges(dtype)
    a[half:] = np.abs(a[half:])
    b[-half // 2 :] = rng.uniform(-1.05, 1.05, half // 2) * math.log(np.finfo(dtype).max) / np.log(a[-half // 2 :])
    crossed = [side.ravel() for side in np.meshgrid(special, special)]
    return np.concatenate([crossed[0], a])[:count], np.concatenate([crossed[1], b])[:count]


UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos")},
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}
BINARY = {"atan2": np.arctan2, "pow": lambda a, b: np.where(a < 0, np.nan, np.abs(a) ** b)}


def evaluate(device, names, x, a, b, attribute=""):
    """Each function in one row. The truth is computed in the host's widest type."""
    calls = [f"{name}(X[at :+ 256])" if name in UNARY else f"{name}(A[at :+ 256], B[at :+ 256])" for name in names]
    body = "\n".join(f"Y[{row}, at :+ 256] = {call}" for row, call in enumerate(calls))
    vectors = ", ".join(f"{name}: tensor<{NAMES[x.dtype]}>[N]" for name in "XAB")
    head = f"{attribute} kernel test({vectors}, Y: tensor<{NAMES[x.dtype]}>[R, N])"
    y = blank((len(names), len(x)), x.dtype)
    launch(f"{head} {{\nlet at = ctx.block.x * 256\n{body}\n}}", device, *map(guarded, (x, a, b)), y)
    for name, got in zip(names, y, strict=True):
        inputs = (x,) if name in UNARY else (a, b)
        yield name, inputs, got, (UNARY | BINARY)[name](*(side.astype(LONG) for side in inputs)).astype(LONG)


def ulps(got, want):
    """Infinities, NaN and the sign of an exact zero must match."""
    rounded = want.astype(got.dtype)
    error = np.abs(got - want) / np.spacing(np.nextafter(np.abs(rounded), 0)).astype(LONG)
    is_same = np.where(np.isnan(want), np.isnan(got), (got == rounded) & (np.signbit(got) == np.signbit(want)))
    return np.where(np.isfinite(rounded) & (want != 0), np.nan_to_num(error, nan=np.inf), np.where(is_same, 0, np.inf))


def check_accuracy(device, dtype, names, attribute=""):
    rng = np.random.default_rng(0)
    for name, inputs, got, want in evaluate(device, names, arguments(rng, dtype), *pairs(rng, dtype), attribute):
        errors = ulps(got, want)
        worst = errors.argmax()
        assert errors[worst] <= 2, f"{name}{tuple(side[worst] for side in inputs)} is {got[worst]}, not {want[worst]}"


@pytest.mark.skipif(np.finfo(LONG).nmant < 63, reason="the host has no float wider than f64 to judge by")
def test_f64_is_within_2_ulp(device):
    check_accuracy(device, np.float64, [*UNARY, *BINARY])


def test_the_functions_that_no_hardware_has_are_within_2_ulp_on_f32(device):
    check_accuracy(device, np.float32, ["expm1", "log1p", "atan2"])


def test_sin_and_cos_of_f32_hold_up_to_a_million(device):
    rng = np.random.default_rng(0)
    x = (rng.choice([-1, 1], 1024) * 10 ** rng.uniform(-3, 6, 1024)).astype(np.float32)
    x[:4] = 1e6, -1e6, 0.0, -0.0
    for name, _, got, want in evaluate(device, ["sin", "cos"], x, x, x):
        assert np.abs(got - want).max() <= 1e-6, name
        assert np.array_equal(np.signbit(got[:4]), np.signbit(want[:4]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_exact_functions_on_every_two_edges(device, dtype):
    a, b = (guarded(side) for side in np.meshgrid(edges(dtype), edges(dtype)))
    cases = {
        "maximum(a, b)": np.maximum(a, b),
        "minimum(a, b)": np.minimum(a, b),
        "maximum(a, 1)": np.maximum(a, dtype(1)),
        "1.0 / copysign(a, b)": 1 / np.copysign(a, b),
        "where(isnan(a - b), 1, 0)": np.isnan(a - b).astype(np.int32),
        "where(isinf(a * b), 1, 0)": np.isinf(a * b).astype(np.int32),
    }
    check_expressions(device, {"a": a, "b": b}, cases)


def test_integers_have_a_maximum_and_no_nan(device, data):
    a, b = data.whole((2, 64), "i32", -(2**31), 2**31 - 1), data.whole((2, 64), "i32")
    cases = {"maximum(a, b)": np.maximum(a, b), "minimum(a, minimum(2, 3))": np.minimum(a, 2)}
    cases["where(isnan(a) || isinf(a), 1, 0)"] = np.zeros_like(a)
    check_expressions(device, {"a": a, "b": b}, cases)


def test_the_library_keeps_the_digits_of_an_f64(device, data):
    x = guarded(data.normal((1, 64), "f64") * 3)
    cases = {
        "elu(x, 1.0)": np.where(x > 0, x, np.expm1(x)),
        "softplus(x)": np.logaddexp(x, 0),
        "gelu(x)": x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    }
    check_expressions(device, {"x": x}, cases, tolerance=1e-14)
