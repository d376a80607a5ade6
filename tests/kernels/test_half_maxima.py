"""`x - max(x)` is exactly 0 at the maximum, also where `x` is half-precision arithmetic that is done in `f32`."""

import numpy as np
import pytest
from support.arrays import TYPES
from support.launching import launch

WAYS = {
    "named": "let m = rowmax(x * s); Y[:, :] = exp(x * s - m)",
    "named, with no exp": "let m = max(rowmax(x * s), -inf); Y[:, :] = x * s - m + 1.0",
    "variable": "var m = rowmax(x * s); Y[:, :] = 1.0 + (x * s - m)",
    "running": """var m: tile<T>[2, 1] = -inf
      for i in range(2) { let top = max(m, rowmax(x * s)); Y[:, :] = exp(x * s - top); m = top }""",
    "stored": "M[:, :] = rowmax(x * s); Y[:, :] = exp(x * s - M[:, :])",
    "given": "Y[:, :] = exp(x * s - M[:, :])",
    "scaled afterwards": "let m = rowmax(x) * s; Y[:, :] = exp(x * s - m)",
    "compared": "let m = rowmax(x * s); Y[:, :] = where(x * s == m, 1.0, 0.0)",
}


def run(device, dtype, body, x):
    source = f"""@launch(32) @types(T in [{dtype}])
    kernel test(X: tensor<T>[2, 32], M: tensor<T>[2, 1], Y: tensor<f32>[2, 32], s: f32) {{ let x = X[:, :]; {body} }}"""
    top = (x.astype(np.float32) * np.float32(0.37)).max(1, keepdims=True).astype(x.dtype)
    launch(source, device, x, top, y := np.zeros((2, 32), np.float32), 0.37, grid=(1,))
    return y


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "values"), [("bf16", [[-1e30], [300]]), ("f16", [[-60000], [3001]])])
def test_the_maximum_cancels(device, way, dtype, values):
    np.testing.assert_array_equal(run(device, dtype, WAYS[way], np.tile(values, 32).astype(TYPES[dtype])), 1)


def test_a_named_maximum_costs_no_precision(device):
    x = np.linspace(-20, 20, 64).reshape(2, 32).astype(TYPES["bf16"])
    scaled = x.astype(np.float64) * 0.37
    want = np.exp(scaled - scaled.max(1, keepdims=True))
    np.testing.assert_allclose(run(device, "bf16", WAYS["named"], x), want, rtol=1e-5)
