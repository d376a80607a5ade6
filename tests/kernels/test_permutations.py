"""Takes and gathers whose positions are known while compiling, and slices of rows that are too short for vectors."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank
from support.launching import check_expressions, launch


def test_known_positions_give_what_others_would(device, data):
    x, i = data.whole((2, 128), "f32") + np.arange(128, dtype=np.float32), np.arange(128)
    spellings = [
        "I ^ 16",
        "I ^ 5",
        "127 - I",
        "I / 2",
        "I / 2 + I % 2 * 64",
        "(I & 12) * 4 + I / 16 % 4 * 4 + (I & 67)",
    ]
    spellings += ["I / 8 * 4 + I % 4 + 64", "I | 3", "I * 0 + 7", "I / 4 + I % 4", "(I + 1) % 128", "I / 3", "I - 1"]
    cases = {}
    for text in spellings:
        positions = eval(text.replace("/", "//"), {"I": i})

        cases[f"take<axis 1>(x, {text.replace('I', '(arange(128) + zeros(i32, 2, 1))')})"] = x[:, positions]
    check_expressions(device, {"x": x}, cases, threads=32)


FFT = """
@launch(32)
kernel test(X: tensor<f32>[128, 2], Y: tensor<f32>[128, 2]) {
  var (re, im) = (reshape(X[:, 0], 128), reshape(X[:, 1], 128))
  let i = arange(128)
  for stage in range(7) {
    let half = 1 << stage
    let j = (i >> (stage + 1) << stage) + (i & (half - 1))
    let angle = f32(i & (2 * half - 1)) * (-3.14159265 / half)
    let (a, b) = (gather(re, j + 64), gather(im, j + 64))
    re = gather(re, j) + cos(angle) * a - sin(angle) * b
    im = gather(im, j) + cos(angle) * b + sin(angle) * a
  }
  Y[:, 0] = reshape(re, 128, 1)
  Y[:, 1] = reshape(im, 128, 1)
}
"""


def test_the_stages_of_an_fft_are_changes_of_layout(device, data):
    x, y = data.whole((128, 2), "f32"), blank((128, 2))
    launch(FFT, device, x, y, grid=(1,))
    want = np.fft.fft(x[:, 0] + 1j * x[:, 1])
    assert_close(y, np.stack([want.real, want.imag], 1), 1e-4)


SHORT_ROWS = """
@launch(32)
kernel test(X: tensor<{T}>[B, N, {C}], Y: tensor<{T}>[B, N, {C}], Z: tensor<{T}>[B, N, {C}], at: i32) {{
  Y[0 :+ 2, at :+ 256, :] = -X[0 :+ 2, at :+ 256, :]
  for<const> c in range({C}) {{
    Z[1, at :+ 256, c] = X[0, at :+ 256, {C} - 1 - c]
  }}
}}
"""


@pytest.mark.parametrize(("dtype", "columns"), [("f16", 3), ("f32", 2), ("i8", 3)])
def test_short_rows_are_read_and_written_together_where_they_are_packed(device, data, dtype, columns):
    """The rows are whole, ragged, off a vector's start, and apart."""
    for rows, at, gap in (256, 0, 0), (208, -16, 0), (203, 0, 0), (256, 3, 0), (256, 0, 3):
        x, y, z = (data.whole((2, rows, columns + gap), dtype).copy()[..., :columns] for _ in range(3))
        want_y, want_z, part = y.copy(), z.copy(), slice(max(at, 0), at + 256)
        launch(SHORT_ROWS.format(T=dtype, C=columns), device, x, y, z, at, grid=(1,))
        want_y[:, part], want_z[1, part] = -x[:, part], x[0, part, ::-1]
        assert_same(y, want_y)
        assert_same(z, want_z)
