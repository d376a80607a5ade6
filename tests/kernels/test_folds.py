"""Folds and scans along any axis, with built-in combiners and with the author's."""

import warnings

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, wide
from support.checking import assert_refused
from support.launching import assemble, check_expressions, kernel_of, launch, tensor_type
from support.python import define

# Composing `h -> a * h + x` is associative and does not commute. On wrapping integers it is also exact.
LINK = "fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)\n"


def recurrence(a, x, axis, reverse=False):
    """Both results of a scan by `link`, one step at a time."""
    a, x = (np.moveaxis(np.array(tile), axis, 0)[:: -1 if reverse else 1] for tile in np.broadcast_arrays(a, x))
    for at in range(1, len(a)):
        with np.errstate(over="ignore"):
            a[at], x[at] = a[at - 1] * a[at], a[at] * x[at - 1] + x[at]
    return [np.moveaxis(tile[:: -1 if reverse else 1], 0, axis) for tile in (a, x)]


def backward(function, x, axis):
    return np.flip(function(np.flip(x, axis), axis), axis)


def check(device, inputs, cases, before=LINK, threads=64):
    """As `check_expressions`, with functions before the kernel. Each use of an input is a slice of its own."""
    outputs = [blank(want.shape, want.dtype) for want in cases.values()]
    parameters = [f"{name}: {tensor_type(array)}" for name, array in inputs.items()]
    parameters += [f"out{i}: {tensor_type(array)}" for i, array in enumerate(outputs)]
    lines = [f"out{i}[{', '.join(':' * want.ndim)}] = {text}" for i, (text, want) in enumerate(cases.items())]
    launch(before + assemble(threads, parameters, lines), device, *inputs.values(), *outputs, grid=(1,))
    for got, (text, want) in zip(outputs, cases.items(), strict=True):
        assert_same(got, want, text)


@pytest.mark.parametrize(("axis", "dtype", "threads"), [(0, "f16", 96), (1, "i8", 64), (-1, "f64", 128)])
def test_built_in_folds_on_each_axis(device, data, axis, dtype, threads):
    t = data.whole((5, 6, 12), dtype)
    x, total, kept = wide(t), {"f16": np.float32, "i8": np.int32, "f64": np.float64}[dtype], {"keepdims": True}
    factors = np.where(x > 0, 2, -1)
    cases = {
        "sum<axis A>(t)": x.sum(axis, **kept).astype(total),
        "prod<axis A>(where(t > 0, 2, -1))": factors.prod(axis, **kept).astype(np.int32),
        "max<axis A>(t)": t.max(axis, **kept),
        "t - min<axis A>(t)": t - t.min(axis, **kept),
        "argmax<axis A>(t)": x.argmax(axis, **kept).astype(np.int32),
        "argmin<axis A>(t)": x.argmin(axis, **kept).astype(np.int32),
        "where(any<axis A>(t > 2), 1, 0) + where(all<axis A>(t > -3), 2, 0)": np.int32(
            (x > 2).any(axis, **kept) + 2 * (x > -3).all(axis, **kept)
        ),
        "cumsum<axis A, reverse>(t)": backward(np.cumsum, x, axis).astype(total),
        "cumprod<axis A>(where(t > 0, 2, -1))": factors.cumprod(axis).astype(np.int32),
        "cummax<axis A>(t)": np.maximum.accumulate(t, axis),
        "sum<axis A, axis (A + 4) % 3>(t)": x.sum((axis, (axis + 1) % 3), **kept).astype(total),
    }
    cases = {text.replace("A", str(axis)): want for text, want in cases.items()}
    check_expressions(device, {"t": t}, cases, threads=threads)


def test_sums_have_room_and_extremes_skip_nan(device):
    nan, inf = np.nan, np.inf
    t = np.array([[nan, nan, 3, nan, -inf, 3], [nan] * 6, [-inf, -0.0, inf, inf, nan, -inf]], np.float32)
    cases = {
        "max<axis 1>(t)": np.float32([[3], [nan], [inf]]),
        "min<axis 1>(t)": np.float32([[-inf], [nan], [-inf]]),
        "argmax<axis 1>(t)": np.int32([[2], [0], [2]]),
        "argmin<axis 1>(t)": np.int32([[4], [0], [0]]),
        "cummax<axis 1>(t)": np.fmax.accumulate(t, 1),
        "cummax<axis 1, reverse>(t)": backward(np.fmax.accumulate, t, 1),
        "sum<axis 0>(h)": np.float32([120000]),
        "sum<axis 0>(u)": np.int32([510]),
        "cumsum<axis 0>(n)": np.int64([2**31 - 1, 2**32 - 2]),
    }
    inputs = {"t": t, "h": np.float16([60000] * 2), "u": np.uint8([255] * 2), "n": np.int32([2**31 - 1] * 2)}
    check_expressions(device, inputs, cases)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "threads"),
    [
        ((1000,), 0, np.int32, 96),  # padded, with registers below and above the threads
        ((64, 32), 0, np.int32, 128),
        ((37, 5), 0, np.int64, 96),
        ((3, 21, 8), 1, np.int32, 64),
        ((7, 3, 9), 0, np.int8, 32),
        ((2, 256), 1, np.int64, 256),
    ],
)
def test_the_authors_function_sees_the_elements_in_order(device, shape, axis, dtype, threads):
    rng = np.random.default_rng(0)
    a, x = (rng.integers(-50, 50, shape) * 2 + 1).astype(dtype), rng.integers(-99, 99, shape).astype(dtype)
    forward, back = recurrence(a, x, axis), recurrence(a, x, axis, reverse=True)
    cases = {
        f"scan<axis {axis}>(a, x, link)[1]": forward[1],
        f"scan<axis {axis}, reverse>(a, x, link)[1]": back[1],
        f"mixed(reduce<axis {axis}>(a, x, link))": (forward[0] ^ forward[1]).take([-1], axis),
    }
    check(device, {"a": a, "x": x}, cases, LINK + "fn mixed(pair) = pair[0] ^ pair[1]\n", threads)


def test_combiners_take_any_types_broadcasts_and_scalars(device, data):
    x, starts = data.whole((6, 40), "f16"), data.whole((6, 40), "i32") > 1
    segments = wide(x)
    for at in range(1, 40):
        segments[:, at] += np.where(starts[:, at], 0, segments[:, at - 1])
    before = LINK + (
        "fn restart(s1, x1, s2, x2) = (s1 || s2, where(s2, x2, x1 + x2))\n"
        "fn last_largest(v1, i1, v2, i2) = (max(v1, v2), where(v2 >= v1, i2, i1))\n"
        "fn modular(a, b) = (a + b) % m[0]\n"
        "fn second(a, b) = b\n"
    )
    cases = {
        "scan<axis 1>(s > 0, x, restart)[1]": segments.astype(np.float16),
        "reduce<axis 1>(x, iota(1), last_largest)[1]": np.int32(39 - x[:, ::-1].argmax(1, keepdims=True)),
        "scan<axis 0>(-1.0, x, link)[1]": recurrence(np.float16(-1), x, 0)[1],
        "scan<axis -1>(s, modular)": np.int32(starts.cumsum(1) % 3),
        "reduce<axis 0, axis 1>(x, second)": x[-1:, -1:],
    }
    check(device, {"x": x, "s": np.int32(starts), "m": np.int32([3])}, cases, before)


def test_a_scan_takes_the_result_of_a_dot(device, data):
    a, b = data.whole((32, 16), "f16"), data.whole((16, 24), "f16")
    product = (wide(a) @ wide(b)).astype(np.float32)
    cases = {
        "scan<axis 0, reverse>(-1.0, f32(dot(a, b)), link)[1]": recurrence(np.float32(-1), product, 0, True)[1],
        "reduce<axis 1>(-1.0, f32(dot(a, b)), link)[1]": recurrence(np.float32(-1), product, 1)[1][:, -1:],
    }
    check(device, {"a": a, "b": b}, cases)


@pytest.mark.parametrize(("shape", "axis"), [((9001,), 0), ((300, 32), 0), ((2, 3, 1500), 0)])
def test_tiles_too_large_to_hold(device, shape, axis):
    rng = np.random.default_rng(0)
    a, x = (rng.integers(-50, 50, shape, np.int32) * 2 + 1 for _ in "ax")
    forward, back = recurrence(a, x, axis)[1], recurrence(a, x, axis, reverse=True)[1]
    tops = np.maximum.accumulate(a, axis)
    cases = {
        f"scan<axis {axis}>(a, x, link)[1]": forward,
        f"scan<axis {axis}, reverse>(a, x, link)[1]": back,
        f"reduce<axis {axis}>(a, x, link)[1]": forward.take([-1], axis),
        f"prod<axis {axis}>(cummax<axis {axis}>(a))": tops.prod(axis, np.int32, keepdims=True),
    }
    check(device, {"a": a, "x": x}, cases, threads=32)


def test_python_drops_a_folded_axis(device, data):
    module = define("""
        @ph.fn
        def link(a1, x1, a2, x2):
            x2 = a2 * x1 + x2
            return a1 * a2, x2

        @ph.kernel
        def test(X: ph.tensor[ph.f32][3, 4, 8], H: ph.tensor[ph.f32][3, 4, 8], Y: ph.tensor[ph.f32][4, 3, 8]):
            x = X[:, :, :]
            _, h = ph.scan(-1.0, x, link, axis=1, reverse=True)
            H[:, :, :] = h + ph.cumsum(x, 1) + ph.cummax(x, axis=0, reverse=True) * ph.cumprod(x * 0 - 1, axis=2)
            Y[0, :, :] = ph.reduce(x, lambda a, b: b if b != 0 else a, axis=1)
            Y[1, :, :] = ph.reduce((-1.0, x), link, axis=1)[1]
            Y[2, :, :] = x.prod(axis=1)
            Y[3, :, :] = ph.reduce(x, lambda a, b: a + b, axis=(0, 1), keepdims=True)
    """)
    x, h, y = data.whole((3, 4, 8)), blank((3, 4, 8), np.float32), blank((4, 3, 8), np.float32)
    launch(module.test, device, x, h, y, grid=(1,))
    extra = x.cumsum(1) + backward(np.maximum.accumulate, x, 0) * np.resize([-1, 1], 8)
    assert_close(h, recurrence(np.float32(-1), x, 1, reverse=True)[1] + extra, 0)
    latest = np.take_along_axis(x, 3 - (x != 0)[:, ::-1].argmax(1, keepdims=True), 1)[:, 0]
    wanted = latest, recurrence(np.float32(-1), x, 1)[1][:, -1], x.prod(1), np.broadcast_to(x.sum((0, 1)), (3, 8))
    assert_close(y, np.stack(wanted), 0)


@pytest.mark.parametrize(
    ("statement", "warning"),
    [
        ("Y[0 :+ 1] = prod<axis 0>(X[0 :+ 8])", "enters this product"),
        ("Y[0 :+ 1] = reduce<axis 0>(X[0 :+ 8], least)", "changes this result"),
        ("Y[0 :+ 8] = cumprod<axis 0, reverse>(X[0 :+ 8])", "enters this product"),
        ("Y[0 :+ 8] = cumprod<axis 0>(X[0 :+ 8])", None),
        ("Y[0 :+ 8] = scan<axis 0, reverse>(X[0 :+ 8], X[0 :+ 8], link)[1]", None),
    ],
)
def test_cpu_warns_when_fill_changes_a_fold(statement, warning):
    before = f"{LINK}fn least(a, b) = where(a < b, a, b)\n"
    source = f"{before}kernel test(X: tensor<f32>[N], Y: tensor<f32>[N]) {{ {statement} }}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel_of(source)[1](np.full(5, 2, np.float32), np.zeros(5, np.float32), device="cpu")
    assert [warning in str(found.message) for found in caught] == [True] * bool(warning)


def test_a_literal_beside_an_f64_keeps_its_digits(device):
    x, y = np.float64([0.5, 2.0, 10.0, 1e-3]), blank((4,), np.float64)
    kernel = "kernel test(X: tensor<f64>[4], Y: tensor<f64>[4]) { Y[:] = scan<axis 0>(0.1, X[:], link)[1] }"
    launch(LINK + kernel, device, x, y, grid=(1,))
    np.testing.assert_allclose(y, recurrence(0.1, x, 0)[1], rtol=1e-14)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = sum<axis 2>(t)", "`t` is [8, 16], which has no axis 2"),
        ("t = sum<axis 1, axis -1>(t)", "axis 1 twice"),
        ("t = sum<axis n>(t)", "an axis must be a constant"),
        ("t = sum<axis 0>(a)", "takes a tile, but `a` is an `f32` scalar"),
        ("t = sum<axis 0, reverse>(t)", "`sum` has no option `reverse`"),
        ("t = sum<axis 0, over ctx.lane>(t)", "`sum` has no option `over`"),
        ("t = argmin<axis 0, axis 1>(t)", "`argmin` takes one axis"),
        ("t = any(t > 0)", "`any<axis 0>(..)` on tiles"),
        ("t = prod(t)", "write `prod<axis -1>(..)`"),
        ("t = rowsum<axis 0>(t)", "`rowsum` takes no options"),
        ("t = scan<axis 0>(t, t)", "takes a `fn` as its last argument, but `t` is"),
        ("t = scan<axis 0>(t, link)", "given 1 tile, so `link` must take 2 parameters, not 4"),
        ("t = scan<axis 0>(t, t, link)", "is a tuple of 2 values"),
        ("let (p, q, r) = scan<axis 0>(t, t, link)", "3 names"),
        ("t = scan<axis 0>(t, both)", "`both` must give one value, not 2"),
        ("t = scan<axis 0>(t, H[:, :], link)[0]", "do not broadcast"),
        ("t = reduce<axis 0>(t, sees_tile)", "`sees_tile` combines single elements, but it uses a tile"),
        ("t = reduce<axis 0>(i32(t), mean)", "`mean` gives an `f32` for `i32(t)`, which holds `i32`"),
        ("t = reduce<axis 0>(a, mean)", "takes a tile with a shape"),
    ],
)
def test_mistakes(body, message):
    before = f"{LINK}fn both(p, q) = (p, q) | fn sees_tile(p, q) = p + t | fn mean(p, q) = 0.5 * (p + q)"
    assert_refused(body, message, before)


def test_a_combiner_only_computes_elementwise():
    before = "fn noisy(p, q) = p + rowsum(q) // here"
    assert_refused("t = scan<axis 0>(t, noisy)", "only computes elementwise, and `noisy` does more here", before)
