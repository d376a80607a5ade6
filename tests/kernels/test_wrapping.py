"""Integers wrap. Masks, loops and folded constants must be right when they do."""

import numpy as np
import pytest
from support.launching import launch

import phobos

f16, f32, i32, i64 = np.float16, np.float32, np.int32, np.int64
both_widths = pytest.mark.parametrize("bits", [32, 64])


def wrapped(number, bits=32):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def marked(size, starts, length):
    wanted = np.zeros(size, f32)
    for start in starts:
        wanted[max(start, 0) : max(start + length, 0)] = 1
    return wanted


def remainder(a, b):
    return abs(a) % b * (1 if a >= 0 else -1)


@pytest.mark.parametrize(("bits", "factor"), [(32, 1640531527), (64, 7046029254386353131)])
def test_a_hash_as_the_start_of_a_slice(device, data, bits, factor):
    source = f"""@index_bits({bits}) kernel test(T: tensor<f32>[N], U: tensor<f32>[N], n: i32) {{
      for i in range(n) {{ T[i * {factor} % N :+ 8] = 1.0 }}
      U[ctx.block.x * {factor} % N * 8 :+ 8] = 1.0
    }}"""
    t, u = data.whole((100,)), data.whole((100,))
    t[:] = u[:] = 0
    launch(source, device, t, u, 12, grid=(12,))
    starts = [remainder(wrapped(i * factor, bits), 100) for i in range(12)]
    np.testing.assert_array_equal(t, marked(100, starts, 8))
    np.testing.assert_array_equal(u, marked(100, [8 * start for start in starts], 8))


def test_a_start_that_wraps_is_no_multiple_of_three(device, data):
    source = "@aligned(N = 24) kernel test(T: tensor<f32>[N]) { T[ctx.block.x * 1431655752 * 3 + 24 :+ 24] = 1.0 }"
    t = data.whole((48,))
    t[:] = 0
    launch(source, device, t, grid=(2,))
    np.testing.assert_array_equal(t, marked(48, [24, -16], 24))


@both_widths
def test_slices_and_windows_at_the_ends_of_the_index(device, data, bits):
    source = f"""@index_bits({bits}) @launch(32)
    kernel test(X: tensor<f32>[N], At: tensor<i{bits}>[P, 3], Y: tensor<f32>[P, 32]) {{
      let p = ctx.block.x
      let start = At[p, 0]
      Y[p, 0 :+ 8] = X[start :+ 8]
      Y[p, 8 :+ 8] = X[min(start, N - 8) :+ 8]
      Y[p, 16 :+ 8] = X[start & -8 :+ 8]
      let W = window(X[At[p, 1] : At[p, 2]])
      Y[p, 24 :+ 8] = W[start - At[p, 1] :+ 8]
    }}"""
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    starts = [low, low + 3, -3, 5, high - 3, high]
    at = np.array([(start, *edges) for start in starts for edges in [(-9, high), (low, 9)]], f"int{bits}")
    x, y = data.whole((16,)) + 9, np.ones((len(at), 32), f32)
    launch(source, device, x, at, y, grid=(len(at),))

    def read(start, first=0, end=16):
        return [x[i] if max(first, 0) <= i < min(end, 16) else 0 for i in range(start, start + 8)]

    wanted = [read(s) + read(min(s, 8)) + read(s & -8) + read(s, first, end) for s, first, end in at.tolist()]
    np.testing.assert_array_equal(y, wanted)


@both_widths
def test_a_window_that_has_no_end(device, data, bits):
    source = f"""@index_bits({bits}) @launch(32)
    kernel test(X: tensor<f32>[N], Y: tensor<f32>[3, 8], start: i32, most: i{bits}) {{
      let by_length = window(X[start :+ most], -1.0)
      Y[0, :] = by_length[-2 :+ 8]
      let by_end = window(X[:most], -1.0)
      Y[1, :] = by_end[-start :+ 8]
      let backward = window(X[-start :+ -most], -1.0)
      Y[2, :] = backward[start :+ 8]
    }}"""
    x, y = data.whole((16,)) + 9, np.zeros((3, 8), f32)
    launch(source, device, x, y, 3, 2 ** (bits - 1) - 1, grid=(1,))
    np.testing.assert_array_equal(y, [[-1, -1, *x[3:9]], [-1, -1, -1, *x[:5]], [-1] * 8])


def test_a_quotient_by_zero_as_a_start_stays_inside(device, data):
    source = "kernel test(T: tensor<f32>[N], E: tensor<f32>[Z]) { T[(N - N / 2 * 2 + 3) / Z :+ 8] = 1.0 }"
    t = data.whole((16,))
    launch(source, device, t, np.zeros(0, f32), grid=(1,))  # which checks the bytes beside it
    assert t[7] == 1


def test_an_overflow_check_is_not_folded_away(device):
    source = """kernel test(X: tensor<i32>[2], Y: tensor<i64>[3]) {
      let a = X[0]
      let b = X[1]
      Y[0] = i64(a) + i64(b) - i64(a + b)
      Y[1] = a * 4 / 4 - a
      Y[2] = i64(a * 2) - i64(a) * 2
    }"""
    y = np.zeros(3, i64)
    launch(source, device, np.array([2**31 - 1, 5], i32), y, grid=(1,))
    assert y.tolist() == [2**32, -(2**31), -(2**32)]


POSITIONS = np.arange(16)[:, None] * 16 + np.arange(16)
MASKS = {
    "(iota(0) * 16 + iota(1) + i32(j) + 1) * 22695477 > 0": lambda j, n: wrapped((POSITIONS + j + 1) * 22695477) > 0,
    "(iota(0) * 16 + iota(1) + j + 1) * 22695477 > 0": lambda j, n: wrapped((POSITIONS + j + 1) * 22695477) > 0,
    "iota(0) * 16 + iota(1) + i32(j) + i32(n) > 0": lambda j, n: wrapped(POSITIONS + j + n) > 0,
    "iota(1) + i32((n + 200) & -16) < iota(0) - 9": lambda j, n: POSITIONS >= 0,
    "iota(0) * 16 + iota(1) + j + n > 0": lambda j, n: POSITIONS >= 0,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_after_a_product(device, mask):
    source = f"""@launch(32)
    kernel test(A: tensor<f16>[16, 16], B: tensor<f16>[N, 16], O: tensor<f32>[16, N], n: i32) {{
      for j in range(0, N, 16) {{
        let s = dot_t(A[:, :], B[j :+ 16, :])
        O[:, j :+ 16] = where({mask}, s, 0.0)
      }}
    }}"""
    out, n = np.zeros((16, 48), f32), 2**31 - 100
    launch(source, device, np.ones((16, 16), f16), np.ones((48, 16), f16), out, n, grid=(1,))
    np.testing.assert_array_equal(out, np.hstack([MASKS[mask](j, n) * 16 for j in (0, 16, 32)]))


def test_a_long_hash_as_a_mask_compiles():
    """Its corners would take 4^40 products, if each use of `h` were followed by itself."""
    steps = "h = h * h + 12345\n" * 40
    source = f"""kernel test(A: tensor<f16>[16, 16], B: tensor<f16>[N, 16], O: tensor<f32>[16, N]) {{
      for j in range(0, N, 16) {{
        var h: tile<i32>[16, 16] = iota(0) * 16 + iota(1) + i32(j)
        {steps}
        O[:, j :+ 16] = where(h > 0, dot_t(A[:, :], B[j :+ 16, :]), 0.0)
      }}
    }}"""
    assert len(phobos.parse(source).test.compile(chip="sm_80").ptx.splitlines()) < 5000


def test_a_loop_of_products_that_starts_at_a_converted_float(device):
    source = """kernel test(A: tensor<f16>[16, K], O: tensor<f32>[16, 16], part: f32) {
      var acc: tile<f32>[16, 16] = 0.0
      for j in range(i32(part * f32(K)), K, 16) { acc += dot_t(A[:, j :+ 16], A[:, j :+ 16]) }
      O[:, :] = acc
    }"""
    for part, total in (0.25, 48), (0.3, 45):
        out = np.zeros((16, 16), f32)
        launch(source, device, np.ones((16, 64), f16), out, part, grid=(1,))
        np.testing.assert_array_equal(out, total)


LOOPS = {
    "plain": "for k in range(low, high, 16) { acc += X[:, k - low :+ 16] }",
    "unrolled": "for<unroll 2> k in range(low, high, 16) { acc += X[:, k - low :+ 16] }",
    "product": "for k in range(low, high, 16) { acc += dot(Eye[:, :], X[:, k - low :+ 16]) }",
    "break": "for k in range(low, high, 16) { if k < low { break }; acc += X[:, k - low :+ 16] }",
    "guard": "for k in range(low, high, 16) { if k - low < 99 { acc += X[:, k - low :+ 16] } }",
}


@both_widths
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_whose_last_step_would_wrap(device, data, bits, loop):
    source = f"""@index_bits({bits}) @launch(32)
    kernel test(X: tensor<f16>[16, N], Eye: tensor<f16>[16, 16], O: tensor<f32>[16, 16],
                first: i{bits}, high: i{bits}) {{
      let low = first & -16
      var acc: tile<f32>[16, 16] = 0.0
      {LOOPS[loop]}
      O[:, :] = acc
    }}"""
    x, out, high = data.whole((16, 96), "f16"), np.zeros((16, 16), f32), 2 ** (bits - 1) - 1
    launch(source, device, x, np.eye(16, dtype=f16), out, high - 47, high, grid=(1,))
    np.testing.assert_array_equal(out, x[:, :48].reshape(16, 3, 16).sum(1))


@pytest.mark.parametrize(
    ("loop", "rows"),
    [
        ("for i in range(N) { if i * 1640531527 >= 0 { acc += X[i, :] } }", [0, 1, 3, 6]),
        ("for i in range(N) { if i + 2147483645 > i { acc += X[i, :] } }", [0, 1, 2]),
        ("for i in range(N) { if i * 1500000000 > 1600000000 { break }; acc += X[i, :] }", [0, 1, 2, 3]),
        ("var i = 0; var k = 0; while k < 1600000000 { acc += X[i, :]; i += 1; k += 1500000000 }", [0, 1, 2, 3]),
        ("var i = 0; for k in range(-2000000000, 2000000000, 900000000) { acc += X[i, :]; i += 1 }", [0, 1, 2, 3, 4]),
    ],
)
def test_a_test_on_a_counter_that_wraps(device, loop, rows):
    source = f"""@launch(32) kernel test(X: tensor<f32>[N, 32], O: tensor<f32>[1, 32]) {{
      var acc: tile<f32>[1, 32] = 0.0
      {loop}
      O[:, :] = acc
    }}"""
    x, out = np.repeat(2 ** np.arange(7, dtype=f32)[:, None], 32, 1), np.zeros((1, 32), f32)
    launch(source, device, x, out, grid=(1,))
    np.testing.assert_array_equal(out[0], x[rows].sum(0))


def test_an_extent_beyond_the_limit_is_refused():
    kernel = phobos.parse("kernel test(X: tensor<i8>[N], Y: tensor<i64>[1]) { Y[0] = N }").test
    with pytest.raises(phobos.LaunchError, match="the extent `N` is 70,368,744,177,664, and the limit"):
        kernel(np.broadcast_to(np.int8(1), (2**46,)), np.zeros(1, i64), device="cpu")


def test_the_absolute_value_of_the_least_integer_stays_negative(device):
    source = """kernel test(X: tensor<i32>[32], Y: tensor<i32>[32], n: i32) { Y[:] = abs(X[:]) % n }"""
    y = np.zeros(32, np.int32)
    launch(source, device, np.resize(np.array([-(2**31), -50, 50, 0], np.int32), 32), y, 45)
    assert y.tolist() == [-38, 5, 5, 0] * 8
