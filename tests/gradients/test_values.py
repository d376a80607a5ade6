"""Gradients at kinks, at ties and at values that overflow, where differences say nothing."""

import numpy as np
import pytest
from support.gradients import only_kernel

import phobos

torch = pytest.importorskip("torch")
F = torch.nn.functional

ROW = "kernel k(X: tensor<f32>[1, N], Y: tensor<f32>[1, {size}]) {{\n let x = X[:, :] * 1.0\n Y[:, :] = {body}\n}}"
POINTS = [-100.0, -20.0, -6.0, -3.0, -1.0, -0.3, 0.0, 1e-3, 0.5, 1.0, 3.0, 6.0, 25.0, 100.0]
IN_FUNCTIONAL = ["relu", "relu6", "hardtanh", "selu", "softplus", "silu", "gelu", "mish", "softsign"]
IN_TORCH = ["sigmoid", "erf", "sign", "abs", "tanh", "sin", "cos", "floor", "square"]
FUNCTIONS = {
    **{f"{name}(x)": getattr(F, name) for name in IN_FUNCTIONAL},
    **{f"{name}(x)": getattr(torch, name) for name in IN_TORCH},
    "hardsigmoid(x)": F.hardsigmoid,
    "log_sigmoid(x)": F.logsigmoid,
    "gelu_tanh(x)": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu(x)": lambda x: x * torch.sigmoid(1.702 * x),
    "1 / (1 + exp(-x))": torch.sigmoid,
    "x / (exp(-x) + 1)": F.silu,
    "squared_relu(x)": lambda x: F.relu(x) ** 2,
    "leaky_relu(x, 0.1)": lambda x: F.leaky_relu(x, 0.1),
    "elu(x, 0.7)": lambda x: F.elu(x, 0.7),
    "celu(x, 0.7)": lambda x: F.celu(x, 0.7),
    "clamp(x, -1, 3)": lambda x: x.clamp(-1, 3),
    "max(x, 0.0)": F.relu,
    "maximum(x, -x)": lambda x: torch.maximum(x, -x),
    "where(x < 5, exp(x), x)": lambda x: torch.where(x < 5, x.clamp(max=5).exp(), x),
    "where(x > 0, sqrt(x), 0.0)": lambda x: torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0),
    "x * stop_gradient(x)": lambda x: x * x.detach(),
    "x + binary_cross_entropy_with_logits(x, 0.25)": lambda x: x + F.binary_cross_entropy_with_logits(x, 0 * x + 0.25),
}


def gradients(body, formula, values, size="N"):
    x = np.array([values], np.float32)
    y, pullback = phobos.vjp(only_kernel(ROW.format(body=body, size=size)), x, device="cpu")
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    return pullback(np.ones_like(y))[0], torch.autograd.grad(formula(leaf).sum(), leaf)[0].numpy()


@pytest.mark.parametrize("body", FUNCTIONS)
def test_a_function_has_the_slope_that_pytorch_gives_it(body):
    np.testing.assert_allclose(*gradients(body, FUNCTIONS[body], POINTS), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("body", "formula", "values"),
    [
        ("rowmax(x)", lambda x: x.amax(), [2, 5, 5, 1, 5]),
        ("rowmin(x)", lambda x: x.amin(), [1, 5, 5, 1, 5]),
        ("prod<axis 1>(x)", torch.prod, [2, 0, 3]),
        ("prod<axis 1>(x)", torch.prod, [2, 0, 0]),
        ("rowsum(cumprod<axis 1>(x))", lambda x: x.cumprod(1), [2, 0, 3, 4]),
        ("rowsum(pow(x, x))", lambda x: x**x, [0, 1, 2]),
        ("rowsum(pow(x, 0.0))", lambda x: x**0, [0, 1, 2]),
        ("rowsum(pow(x, 1.0) + pow(2.0, x) + pow(0.0, x))", lambda x: x + 2**x + 0**x, [0, 1, 2]),
    ],
)
def test_ties_and_zeros(body, formula, values):
    np.testing.assert_allclose(*gradients(body, formula, values, 1), rtol=1e-6)


def test_ties_across_iterations_share_evenly():
    source = """kernel k(X: tensor<f32>[1, N], Y: tensor<f32>[1, 1]) {
      var best: tile<f32>[1, 1] = -inf
      for n in range(0, N, 2) { best = max(best, rowmax(X[:, n :+ 2])) }
      Y[:, :] = best
    }"""
    y, pullback = phobos.vjp(only_kernel(source), np.array([[7, 7, 1, 7, 2, 7]], np.float32), device="cpu")
    np.testing.assert_array_equal(pullback(np.ones_like(y))[0], [[0.25, 0.25, 0, 0.25, 0, 0.25]])


def test_an_input_that_reaches_no_output_gets_zeros():
    source = "kernel k(X: tensor<f32>[4], Z: tensor<f16>[M, 3], Y: tensor<f32>[4]) { Y[:] = X[:] }"
    y, pullback = phobos.vjp(only_kernel(source), np.ones(4, np.float32), np.ones((5, 3), np.float16), device="cpu")
    np.testing.assert_array_equal(pullback(y)[1], np.zeros((5, 3), np.float16), strict=True)


def test_a_sum_at_a_flat_position():
    source = "kernel k(X: tensor<f32>[3], Y: tensor<f32>[3, 2]) { atomic_add(Y, 2 * ctx.block.x + 1, X[ctx.block.x]) }"
    _, pullback = phobos.vjp(only_kernel(source)[3], np.ones(3, np.float32), device="cpu")
    np.testing.assert_array_equal(pullback(np.arange(6, dtype=np.float32).reshape(3, 2))[0], [1, 3, 5])
