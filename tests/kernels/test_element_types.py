"""Every element type, in each place beside a dot where TMA or `cp.async` may carry it."""

import numpy as np
import pytest
from support.launching import launch

from phobos.dtypes import DTYPES

DOT = "dot_t(Q[:, :], K[c :+ 64, :])"
TOTAL = f"var s: tile<f32>[64, 64] = 0.0; for c in range(0, N, 64) {{ s += {DOT} }}"
# X and Z hold the type under test. `number` reads it as an `f32`, and `element` makes one.
PLACES = {
    "in the loop": f"for c in range(0, N, 64) {{ S[:, c :+ 64] = {DOT} + number(X[:, c :+ 64]) }}",
    "transposed": f"for c in range(0, N, 64) {{ S[:, c :+ 64] = {DOT} + number(transpose(X[:, c :+ 64])) }}",
    "picked": f"for c in range(0, N, 64) {{ S[:, c :+ 64] = {DOT} + number(X[pick(I[:]), c :+ 64]) }}",
    "windowed": f"for c in range(0, N, 64) {{ S[:, c :+ 64] = {DOT} + number(window(X[:, :80])[:, c :+ 64]) }}",
    "operand": "for c in range(0, N, 64) { S[:, c :+ 64] = dot_t(f16(number(X[:, c :+ 64])), K[c :+ 64, :]) }",
    "right operand": "for c in range(0, N, 64) { S[:, c :+ 64] = dot(Q[:, :], f16(number(X[:, c :+ 64]))) }",
    "after the loop": f"{TOTAL}; S[:, 0 :+ 64] = s + number(X[:, 0 :+ 64])",
    "stored in the loop": f"for c in range(0, N, 64) {{ Z[:, c :+ 64] = element({DOT}) }}",
    "stored after the loop": f"{TOTAL}; Z[:, 0 :+ 64] = element(s)",
}


def check_place(device, name, place, width=336):
    source = f"""
    fn number(x) = {"where(x, 1.0, 0.0)" if name == "bool" else "f32(x)"}
    fn element(x) = {"x > 0.0" if name == "bool" else f"{name}(x)"}
    @launch(128)
    kernel test(Q: tensor<f16>[64, 64], K: tensor<f16>[N, 64], I: tensor<i32>[64], X: tensor<{name}>[64, N],
                S: tensor<f32>[64, N], Z: tensor<{name}>[64, N]) {{
      {PLACES[place]}
    }}"""
    rng, dtype = np.random.default_rng(0), DTYPES[name].numpy
    q, k = (rng.integers(-1, 2, (rows, 64)).astype(np.float16) for rows in (64, width))
    inputs = q, k, rng.permutation(64).astype(np.int32), rng.integers(0, 3, (64, width)).astype(dtype)
    got, want = ([np.zeros((64, width), np.float32), np.zeros((64, width), dtype)] for _ in range(2))
    launch(source, device, *inputs, *got, grid=(1,))
    launch(source, "cpu", *inputs, *want, grid=(1,))
    assert any(array.astype(float).any() for array in want)
    np.testing.assert_array_equal(np.array(got, float), np.array(want, float))


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize("place", PLACES)
def test_bool_in_every_place(device, place):
    check_place(device, "bool", place)


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize("name", [name for name in DTYPES if name not in ("bool", "f16", "f32")])
def test_every_type_is_loaded_in_the_loop(device, name):
    check_place(device, name, "in the loop")
