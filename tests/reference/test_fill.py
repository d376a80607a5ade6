"""The `cpu` device warns when the fill of a masked load changes a result, and only then."""

import warnings

import numpy as np
import pytest

import phobos

HEAD = "kernel k(X: tensor<f32>[M, N], W: tensor<f32>[16, 8], Y: tensor<f32>[M, 8]) {\n  let x = X[0 :+ 8, 0 :+ 16]\n"
REAL = "iota(-1) < N"


def warnings_of(body, rows=5, cols=11, sign=-1):
    x = sign * np.random.default_rng(0).uniform(0.5, 2, (rows, cols)).astype(np.float32)
    kernel = phobos.parse(f"{HEAD}  {body}\n}}", "k.ph").k
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel[1](x, np.ones((16, 8), np.float32), np.zeros((rows, 8), np.float32), device="cpu")
    assert all(found.category is phobos.PerformanceWarning and found.filename == __file__ for found in caught)
    return [str(found.message) for found in caught]


SPOILED = {
    "Y[0 :+ 8, :] = rowmax(x)": "wins this maximum",
    "Y[0 :+ 8, :] = f32(rowargmax(x))": "wins this maximum",
    "Y[0 :+ 8, :] = rowmax(f16(x) * 2.0) + 1.0": "wins this maximum",
    "Y[0 :+ 8, :] = rowsum(exp(x))": "enters this sum",
    "let d = x - rowsum(x) / f32(N); Y[0 :+ 8, :] = rowsum(d * d)": "enters this sum",
    "Y[0 :+ 8, :] = rowsum(where(x > -1.0, 1.0, 0.0))": "enters this sum",
    "Y[0 :+ 8, :] = dot(x + 1.0, W[:, :])": "enters this dot",
    "Y[0 :+ 8, :] = transpose(dot(transpose(W[:, :]), transpose(exp(x))))": "enters this dot",
    "Y[0 :+ 8, :] = dot_t(1.0 / x, X[0 :+ 8, 0 :+ 16])": "enters this dot",
    "var t: tile<f32>[8, 4] = 0.0; for k in range(0, N, 4) { t += exp(X[0 :+ 8, k :+ 4]) }; Y[0 :+ 8, :] = rowsum(t)": (
        "enters this sum"
    ),
    "var t: tile<f32>[8, 32] = -9.0; t[:, N :+ 16] = x; Y[0 :+ 8, :] = rowmax(t)": "wins this maximum",
    "var top = rowmax(x); Y[0, 0] = top[0, 0]": "wins this maximum",
    "Y[0 :+ 8, :] = cumsum(X[-1 :+ 8, 0 :+ 8] + 1.0)": "enters this sum",
}


@pytest.mark.parametrize("body", SPOILED)
def test_fill_that_changes_a_result_draws_one_warning(body):
    (message,) = warnings_of(body)
    assert message.startswith("k.ph:3:") and ": warning: the out-of-bounds fill of `X` " in message
    assert SPOILED[body] in message and "help: mask it first" in message


def test_the_warning_shows_the_load_too():
    (message,) = warnings_of("var y = X[0 :+ 8, 0 :+ 16]\n  Y[0 :+ 8, :] = rowmax(y)")
    assert message.startswith("k.ph:4:18: warning") and "k.ph:3:3: note: this slice reaches past the edge" in message


@pytest.mark.parametrize(
    "body",
    [
        "Y[0 :+ 8, :] = rowsum(x * x)",
        "Y[0 :+ 8, :] = rowmax(abs(x))",
        f"Y[0 :+ 8, :] = rowmax(where({REAL}, x, -inf))",
        f"let s = where({REAL}, x, -inf); Y[0 :+ 8, :] = rowsum(exp(s - rowmax(s)))",
        f"var bias: tile<f32>[8, 16] = where({REAL}, 0.0, -1e30); Y[0 :+ 8, :] = rowmax(x + bias)",
        f"Y[0 :+ 8, :] = rowsum(exp(x) * where({REAL}, 1.0, 0.0))",
        "Y[0 :+ 8, :] = dot(x, W[:, :])",
        "Y[0 :+ 8, :] = dot_t(exp(x), X[0 :+ 8, 0 :+ 16])",
        "var t: tile<f32>[8, 4] = 0.0; for k in range(0, N, 4) { t += X[0 :+ 8, k :+ 4] }; Y[0 :+ 8, :] = rowsum(t)",
        "Y[0 :+ 8, :] = cumsum(X[0 :+ 8, 0 :+ 8] + 1.0)",
        "Y[0 :+ 8, :] = where(N > 100, rowmax(x), 1.0)",
    ],
)
def test_fill_that_is_masked_or_stays_zero_draws_none(body):
    assert warnings_of(body) == []


def test_fill_that_loses_draws_none():
    assert warnings_of("Y[0 :+ 8, :] = rowmax(x)", sign=1) == []


@pytest.mark.parametrize("body", ["Y[0 :+ 8, :] = rowmax(x)", "Y[0 :+ 8, :] = rowsum(exp(x))"])
def test_rows_that_only_pad_the_tile_draw_none(body):
    assert warnings_of(body, rows=5, cols=16) == []
