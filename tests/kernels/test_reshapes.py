"""Reshapes of computed tiles, which rename registers, and changes of layout within a warp."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, wide
from support.launching import assemble, check_expressions, launch, tensor_type

QUANTIZE = """
  let top = max(rowmax(reshape(abs(acc), {rows} * {cols} / 32, 32)), 1.0)
  S[:, :] = reshape(top, {rows}, {cols} / 32)
  Q[:, :] = reshape(reshape(acc, {groups}, 32) * reshape(top, {groups}, 1), {rows}, {cols})
"""


@pytest.mark.parametrize("groups", ["{rows} * {cols} / 32", "{rows}, {cols} / 32"])
@pytest.mark.parametrize(("rows", "cols", "threads"), [(64, 96, 128), (24, 128, 256)])
@pytest.mark.parametrize("source", ["X[:, :]", "dot_t(A[:, :], B[:, :])"])
def test_groups_of_a_row_are_scaled_by_their_maximum(device, data, source, rows, cols, threads, groups):
    a, b = data.whole((rows, 32), "f16"), data.whole((cols, 32), "f16")
    x = (wide(a) @ wide(b).T).astype(np.float32)
    arrays = {"A": a, "B": b, "X": x, "S": blank((rows, cols // 32)), "Q": blank((rows, cols))}
    lines = [f"var acc: tile<f32>[{rows}, {cols}] = {source}"]
    lines.append(QUANTIZE.format(groups=groups.format(rows=rows, cols=cols), rows=rows, cols=cols))
    parameters = [f"{name}: {tensor_type(array)}" for name, array in arrays.items()]
    launch(assemble(threads, parameters, lines), device, *arrays.values(), grid=(1,))
    top = np.maximum(np.abs(x).reshape(rows, -1, 32).max(2), 1)
    assert_same(arrays["S"], top)
    assert_same(arrays["Q"], x * top.repeat(32, 1))


@pytest.mark.parametrize(
    ("shape", "new_shape", "dtype", "threads"),
    [
        ((4, 512), (2, 1024), "f32", 256),  # two separate digits of the warp's number lie along each new row
        ((4, 512), (256, 8), "i32", 256),  # or along each new column
        ((6, 40), (16, 15), "i32", 96),  # no layout passes through
        ((5, 64), (20, 16), "f64", 64),
        ((32, 16), (1, 512), "i64", 128),
    ],
)
def test_whole_tile_built_ins_after_a_reshape(device, data, shape, new_shape, dtype, threads):
    t = data.whole(shape, dtype)
    x = (t + t.max(1, keepdims=True)).reshape(new_shape)
    y = (t.T + t.T.max(1, keepdims=True)).reshape(new_shape)
    cases = {}
    for text, want in ("t + rowmax(t)", x), ("transpose(t) + rowmax(transpose(t))", y):
        tile = f"reshape({text}, {new_shape[0]}, {new_shape[1]})"
        cases[tile] = want
        cases[f"rowsum({tile})"] = want.sum(1, keepdims=True, dtype=t.dtype)
        cases[f"rowargmax({tile})"] = want.argmax(1, keepdims=True).astype(np.int32)
        if new_shape[0] > 1:
            cases[f"cumsum({tile})"] = want.cumsum(0, dtype=t.dtype)
    check_expressions(device, {"t": t}, cases, threads=threads)


@pytest.mark.parametrize("dtype", ["i8", "f16", "f32", "f64"])
@pytest.mark.parametrize("size", [8, 16])
def test_a_single_warp_transposes_a_tile(device, data, dtype, size):
    t = data.whole((size, size), dtype)
    check_expressions(device, {"t": t}, {"t + transpose(t)": t + t.T}, threads=32)
