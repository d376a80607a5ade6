"""The examples that each teach one idea, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import example, launch


@pytest.mark.parametrize("name", ["relu_tiles", "relu_threads"])
def test_relu(device, data, name):
    for size in (1300, 1):
        x, y = data.normal(size), blank(size)
        launch(example("relu", name), device, x, y)
        assert_same(y, np.maximum(x, 0))


def test_matvec(device, data):
    for rows, cols in [(9, 1304), (1, 8), (5, 301)]:
        a, x, y = data.whole((rows, cols), "f16"), data.whole((1, cols), "f16"), blank((rows, 1), "f16")
        launch(example("matvec", "matvec"), device, a, x, y)
        assert_same(y, wide(a) @ wide(x).T)


def test_recurrence(device, data):
    a, x, h = data.normal((2, 300, 40)) / 2, data.normal((2, 300, 40)), blank((2, 300, 40))
    launch(example("recurrence", "recurrence"), device, a, x, h)
    want = wide(x)
    for t in range(1, 300):
        want[:, t] += a[:, t] * want[:, t - 1]
    assert_close(h, want, 1e-5)


def test_block_scan(device, data):
    for shape in [(2, 601), (1, 1)]:
        x, y = data.whole(shape, "i32", -999, 999), blank(shape, "i32")
        launch(example("block_scan", "block_scan"), device, x, y)
        assert_same(y, x.cumsum(1))


def test_top_k(device, data):
    x, values, columns = data.whole((6, 100), low=-40, high=-1), blank((6, 5)), blank((6, 5), "i32")
    launch(example("top_k", "top_k"), device, x, values, columns, pins={"N": 100, "K": 5})
    assert_same(columns, np.argsort(-x, 1, kind="stable")[:, :5])
    assert_same(values, -np.sort(-x, 1)[:, :5])


def test_persistent_sum(device, data):
    for size in (11_001, 1):
        x, total = data.whole(size), blank(1)
        launch(example("persistent_sum", "persistent_sum"), device, x, total)
        assert_same(total, x.sum())


def test_gated_linear_attention(device, data):
    shape = (2, 75, 16)
    q, k, v = (data.normal(shape) for _ in range(3))
    g, o = guarded(-data.rng.uniform(0, 0.3, shape), "f32"), blank(shape)
    launch(example("gated_linear_attention", "gated_linear_attention"), device, q, k, v, g, o, pins={"D": 16})
    state, want = np.zeros((2, 16, 16)), []
    for t in range(75):
        state = state * np.exp(g[:, t, :, None]) + k[:, t, :, None] * v[:, t, None, :]
        want.append(np.einsum("hd,hde->he", q[:, t], state))
    assert_close(o, np.stack(want, 1), 4e-2)


def test_convolution(device, data):
    x, filters = data.whole((1, 9, 18, 24), "f16"), data.whole((24, 3, 3, 24), "f16")
    y = blank((1, 9, 18, 24), "f16")
    launch(example("convolution", "convolution"), device, x, filters, y)
    patches = sliding_window_view(np.pad(wide(x), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), axis=(1, 2))
    assert_same(y, np.einsum("byxcij,fijc->byxf", patches, wide(filters)))


def test_stencil(device, data):
    for shape in [(11, 132), (1, 4)]:
        u, after = data.whole(shape), blank(shape)
        launch(example("stencil", "stencil"), device, u, after, 0.125)
        framed = np.pad(wide(u), 1)
        around = framed[:-2, 1:-1] + framed[2:, 1:-1] + framed[1:-1, :-2] + framed[1:-1, 2:]
        assert_same(after, u + 0.125 * (around - 4 * u))


def test_mla_decode(device, data):
    q, cache, out = data.normal((2, 9, 288), "f16"), data.normal((2, 40, 288), "f16"), blank((2, 9, 256), "f16")
    lengths = guarded([37, 0], "i32")
    cache[0, 37:] = cache[1] = np.nan
    launch(example("mla_decode", "mla_decode"), device, q, cache, lengths, out, 0.05)
    keys = wide(cache[0, :37])
    weights = np.exp(0.05 * wide(q[0]) @ keys.T)
    assert_close(out[0], weights @ keys[:, :256] / weights.sum(1, keepdims=True), 5e-3)
    assert_same(out[1], 0)
