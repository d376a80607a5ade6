"""64-bit scalars beside `i32` tiles, unsigned scalars, and what draws a warning because it may not be meant."""

import warnings

import numpy as np
import pytest
from support.checking import checked, in_kernel
from support.launching import check_expressions, launch

import phobos

f32, i8, i32, i64, u32 = np.float32, np.int8, np.int32, np.int64, np.uint32
EDGES = [-(2**63), -(2**32) - 2, -(2**31) - 1, -(2**31), -3, 2, 2**31 - 2, 2**31, 2**32 + 3, 2**62, 2**63 - 1]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def low_word(number):
    return (number + 2**31) % 2**32 - 2**31


def rows_of(device, expressions, scalars, tile):
    """Each expression of the `i32` tile `t` and the scalars `a` and `b`, for each pair of those."""
    lines = "\n".join(f"Y[p, {row}, :] = {text}" for row, text in enumerate(expressions))
    source = f"""@index_bits(64) @launch(32)
    kernel test(T: tensor<i32>[8], S: tensor<i64>[P, 2], Y: tensor<i64>[P, {len(expressions)}, 8]) {{
      let p = ctx.block.x
      let a = S[p, 0]
      let b = S[p, 1]
      let t = T[:]
      {lines}
    }}"""
    y = np.zeros((len(scalars), len(expressions), 8), i64)
    launch(source, device, np.array(tile, i32), np.array(scalars, i64), y, grid=(len(scalars),))
    return y


def test_a_tile_meets_all_bits_of_a_scalar(device):
    cases = {
        "where(t < a, 1, 0)": lambda t, a: t < a,
        "where(a <= t, 1, 0)": lambda t, a: a <= t,
        "where(t == a, 1, 0)": lambda t, a: t == a,
        "t / a": lambda t, a: low_word(quotient(t, a)),
        "t % a": lambda t, a: t - quotient(t, a) * a,
        "min(t, a)": lambda t, a: min(t, a),
        "max(a, t)": lambda t, a: max(t, a),
        "where(t < 3000000000, 1, 0)": lambda t, a: 1,
        "where(t == 0xFFFFFFFD, 1, 0)": lambda t, a: t == -3,
        "a >> (t & 63)": lambda t, a: a >> (t & 63),
        "t ^ a": lambda t, a: t ^ a,
        "i32(t + a)": lambda t, a: low_word(t + a),
    }
    tile = [-(2**31), -7, -3, -2, 0, 3, 2**31 - 2, 2**31 - 1]
    got = rows_of(device, cases, [(a, 0) for a in EDGES], tile)
    np.testing.assert_array_equal(got, [[[want(t, a) for t in tile] for want in cases.values()] for a in EDGES])


def test_positions_compare_exactly(device):
    cases = {
        "where(a + iota(-1) < b, 1, 0)": lambda i, a, b: a + i < b,
        "where(b >= iota(-1) * 2 + a, 1, 0)": lambda i, a, b: b >= 2 * i + a,
        "where(a - iota(-1) == b + iota(-1), 1, 0)": lambda i, a, b: a - i == b + i,
        "where(iota(-1) > a, 1, 0)": lambda i, a, b: i > a,
    }
    pairs = [(a, b) for a in EDGES for b in (-(2**63), 5, 2**63 - 1, min(a + 4, 2**63 - 1), max(a - 4, -(2**63)))]
    wanted = [[[want(i, a, b) for i in range(8)] for want in cases.values()] for a, b in pairs]
    np.testing.assert_array_equal(rows_of(device, cases, pairs, [0] * 8), wanted)


def test_a_wide_target_gets_the_whole_result(device):
    cases = ["iota(-1) * a", "b - t * a", "where(t > 3, b + iota(-1), -1)"]
    t, a, b = np.arange(8), 10**9, 2**40
    np.testing.assert_array_equal(
        rows_of(device, cases, [(a, b)], t)[0], [t * a, b - t * a, np.where(t > 3, b + t, -1)]
    )


def test_a_tile_keeps_all_bits_of_an_i64_through_a_quotient_or_a_conversion(device):
    cases = {
        "(a + iota(-1)) % 1000": lambda i, a: a + i - quotient(a + i, 1000) * 1000,
        "i32((a + 4 * t) / 1024)": lambda i, a: quotient(a + 4 * i, 1024),
        "a / (iota(-1) + 1)": lambda i, a: quotient(a, i + 1),
        "(t | a) >> 3": lambda i, a: (i | a) >> 3,
        "i64(a + t)": lambda i, a: a + i,
        "f64(a + t)": lambda i, a: a + i,
        "(a + t) * f64(2.0)": lambda i, a: 2 * (a + i),
        "where(a + t > 5, 1, 0)": lambda i, a: a + i > 5,
        "where(max(iota(-1), a) > 5, 1, 0)": lambda i, a: max(i, a) > 5,
    }
    starts = [2, 2**31 - 3, 2**33 + 3, -(2**35)]
    wanted = [[[want(i, a) for i in range(8)] for want in cases.values()] for a in starts]
    np.testing.assert_array_equal(rows_of(device, cases, [(a, 0) for a in starts], range(8)), wanted)


@pytest.mark.on("cpu")
def test_a_hash_with_an_i64_seed_still_wraps(device):
    got = rows_of(device, ["(t * 1103515245 + a) >> 16"], [(10**9, 0)], range(8))
    assert got[0, 0].tolist() == [low_word(t * 1103515245 + 10**9) >> 16 for t in range(8)]


@pytest.mark.on("cpu", "sim")
@pytest.mark.parametrize("size", [2**31 + 4096, 2**32 + 10])
def test_an_edge_mask_on_a_very_long_axis(device, size):
    source = """kernel test(X: tensor<i8>[N], O: tensor<i32>[2, 64]) {
      O[0, :] = where(iota(-1) < N, i32(X[0 :+ 64]), -1)
      let n = N - 10
      O[1, :] = where(n + iota(-1) < N, i32(X[n :+ 64]), -1)
    }"""
    out = np.zeros((2, 64), i32)
    phobos.parse(source).test(np.broadcast_to(i8(1), (size,)), out, device=device)
    np.testing.assert_array_equal(out, [[1] * 64, [1] * 10 + [-1] * 54])


@pytest.mark.parametrize("bits", [32, 64])
def test_unsigned_scalars_zero_extend(device, bits):
    big = 0xF000_0100
    cases = {
        "U[0]": big,
        "i64(f32(U[0]))": big,
        "U[0] >> 28": 15,
        "(U[0] & 0xF0F0F0F0) >> 4": 0x0F00_0000,
        "U[0] / 3": big // 3,
        "U[0] % 1000": big % 1000,
        "max(U[0], U[1])": big,
        "where(U[0] > U[1], 1, 0)": 1,
        "where(U[0] < 0xF8000000, 1, 0)": 1,
        "where(U[0] == 0xF0000100, 1, 0)": 1,
        "U[1] - 9": -2,
        "cdiv(U[0], 1000)": -(-big // 1000),
        "round_up(U[0], 1000)": -(-big // 1000) * 1000,
        "i32(U[0]) >> 28": -1,
        "word(B[0 :+ 4]) >> 28": 15,
        "u32(-1) >> 31": 1,
        "bitcast(U[0], i32) >> 28": -1,
        "max<over ctx.lane>(U[ctx.lane & 1])": big,
        "argmax<over ctx.lane>(U[1 - (ctx.lane & 1)])": 1,
        "shfl<from 0>(U[ctx.lane & 1]) >> 28": 15,
        "shifted": big >> 8,
        "largest": big,
        "difference": -2,
    }
    lines = "\n".join(f"Y[{row}] = {text}" for row, text in enumerate(cases))
    source = f"""@index_bits({bits}) @launch(32) kernel test(U: tensor<u32>[2], B: tensor<u8>[4], Y: tensor<i64>[R]) {{
      var shifted = U[0]
      var largest = 0
      for i in range(2) {{ shifted >>= 4; largest = max(largest, U[i]) }}
      var difference = U[1]
      difference -= 9
      {lines}
    }}"""
    y = np.zeros(len(cases), i64)
    launch(source, device, np.array([big, 7], u32), np.full(4, 0xF0, np.uint8), y, grid=(1,))
    assert dict(zip(cases, y.tolist(), strict=True)) == cases


@pytest.mark.parametrize("bits", [32, 64])
def test_a_u32_beside_iota(device, bits):
    source = f"""@index_bits({bits}) kernel test(U: tensor<u32>[1], Y: tensor<i64>[2, 4]) {{
      Y[0, :] = iota(1) + U[0]
      Y[1, :] = (U[0] + iota(1)) / 2
    }}"""
    y, counted = np.zeros((2, 4), i64), np.arange(4) + 4 * 10**9
    launch(source, device, np.array([4 * 10**9], u32), y, grid=(1,))
    np.testing.assert_array_equal(y, [counted, counted // 2])


@pytest.mark.on("cpu")
@pytest.mark.parametrize("bits", [32, 64])
def test_constants_keep_their_bits_beside_an_i64_or_a_float(device, bits):
    big = 2**40 + 5
    cases = {
        "t & ((1 << 32) - 1)": 5,
        "t + (1 << 31)": big + 2**31,
        "t / gibi / 4 + t / (4 * gibi)": 512,
        "t + 65536 * 65536": big + 2**32,
        "t & ~0xFFFFFFFF": 2**40,
        "where(t > 0, 1 << 33, t)": 2**33,
        "4294967295": 2**32 - 1,
        "f64(t) / (1 << 32)": 256,
        "f64(4294967295)": 2**32 - 1,
        "t + i32(1 << 31)": big - 2**31,
    }
    lines = "\n".join(f"Y[{row} :+ 1] = {text}" for row, text in enumerate(cases))
    source = f"@index_bits({bits}) kernel test(L: tensor<i64>[1], Y: tensor<i64>[R]) {{"
    y = np.zeros(len(cases), i64)
    launch(f"{source} let t = L[:]; let gibi = 1 << 30; {lines} }}", device, np.array([big]), y, grid=(1,))
    assert dict(zip(cases, y.tolist(), strict=True)) == cases


def test_an_i64_parameter_that_fits_32_bits_meets_a_constant_that_does_not():
    out = np.zeros(1, i32)
    phobos.parse("kernel test(O: tensor<i32>[1], a: i64) { O[0] = min(a, 1 << 32) }").test(out, 7, device="cpu")
    assert out[0] == 7


def test_a_literal_beside_an_i64_keeps_its_value(device):
    x = np.full(2, 2**40 + 5)
    launch("kernel test(X: tensor<i64>[2]) { X[:] = X[:] & 0xFFFFFFFF }", device, x, grid=(1,))
    assert x.tolist() == [5, 5]


def test_arithmetic_on_an_i64_parameter_widens_the_index(device):
    out = np.zeros(1, i64)
    with warnings.catch_warnings(action="error"):
        phobos.parse("kernel test(O: tensor<i64>[1], a: i64) { O[0] = a * a }").test(out, 10**6, device=device)
    assert out[0] == 10**12


def test_ahead_of_time_it_draws_a_warning_and_keeps_the_abi():
    kernel = phobos.parse("kernel test(O: tensor<i64>[1], a: i64) { O[0] = a * a }").test
    with pytest.warns(Warning, match="`a` is an `i64`, but arithmetic on it wraps"):
        assert kernel.compile(chip="sm_80").contract["index_bits"] == 32


def test_a_sum_of_bytes_fills_a_wider_target(device):
    source = """kernel test(X: tensor<i8>[128, 128], S: tensor<i32>[128, 1], C: tensor<i32>[128, 128]) {
      S[:, :] = rowsum(X[:, :])
      C[:, :] = cumsum(X[:, :])
    }"""
    x, sums, running = np.full((128, 128), 3, i8), np.zeros((128, 1), i32), np.zeros((128, 128), i32)
    launch(source, device, x, sums, running, grid=(1,))
    np.testing.assert_array_equal(sums, 384)
    np.testing.assert_array_equal(running, x.cumsum(0))


@pytest.mark.parametrize(("dtype", "value"), [(i8, 100), (i32, 2**30)])
def test_sums_and_means_do_not_wrap_on_the_way_to_a_wider_target(device, dtype, value):
    x = np.full((8, 8), value, dtype)
    column, row = np.full((8, 1), value, i64), np.full((1, 8), value, i64)
    cases = {"rowsum(x)": 8 * column, "colsum(x)": 8 * row, "rowmean(x)": column, "colmean(x)": row}
    check_expressions(device, {"x": x}, {**cases, "cumsum(x)": x.cumsum(0, i64)})


@pytest.mark.parametrize("bits", [32, 64])
def test_a_slice_whose_length_wraps_is_clipped_to_its_tensor(device, bits):
    source = f"""@index_bits({bits}) @launch(32)
    kernel test(X: tensor<i32>[P, N], Y: tensor<i32>[P, N], B: tensor<i{bits}>[P, 2]) {{
      let p = ctx.block.x
      Y[p, B[p, 0] : B[p, 1]] = X[p, B[p, 0] : B[p, 1]] + 1
    }}"""
    top = 2 ** (bits - 1)
    bounds = [(8 - top, top // 2), (-top, top - 1), (3, top - 8), (-300, 290), (top - 8, 8 - top), (-3, -top), (9, 2)]
    x, at = np.arange(len(bounds) * 300, dtype=i32).reshape(-1, 300), np.arange(300)
    launch(source, device, x, y := np.zeros_like(x), np.array(bounds, f"i{bits // 8}"), grid=(len(bounds),))
    np.testing.assert_array_equal(y, np.where([(low <= at) & (at < high) for low, high in bounds], x + 1, 0))


@pytest.mark.parametrize(("before", "rows"), [("", "M"), ("@autotune(R in [1, 4])", "R"), ("@const(R = 64)", "R / 64")])
def test_a_size_that_happens_to_be_1_draws_no_warning(before, rows):
    source = (
        f"{before} kernel test(Y: tensor<f32>[M, 4]) {{ var t = Y[0 :+ {rows}, :]; Y[0 :+ {rows}, :] = cumsum(t) }}"
    )
    assert not checked(source, {"M": 1} if rows == "M" else {}).remarks


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let s = rowsum(B[:, :])", "a sum of `i8` elements is an `i8`"),
        ("X[0 :+ 64, 0] = f32(rowsum(B[:, :]))", "a sum of `i8` elements is an `i8`"),
        ("X[0, 0 :+ 8] = cumsum(X[0, 0 :+ 8])", "this `cumsum` does nothing"),
        ("for i in range(88, -1, n) { X[i, 0] = 0.0 }", "this loop never runs"),
        ("let at = i64(I[0 :+ 8] * i64(n))", "wraps before it is converted"),
        ("let s = colsum(B[:, :])", "a sum of `i8` elements is an `i8`"),
        ("I[0 :+ 8] = (I[0 :+ 8] * 1103515245 + i64(n)) % 1000", "wraps here"),
        ("X[0, 0] = a * (65536 * 65536 / 3)", "this constant wraps"),
        ("X[0, 0] = 65536 * 65536", "this constant wraps"),
        ("H[:, :] = where(iota(1) < n, H[:, :], -1.0e9)", "-1e+09 is infinite as an `f16`"),
        ("H[:, :] += where(iota(1) < n, 0.0, -1.0e9)", "-1e+09 is infinite as an `f16`"),
        ("H[:, :] = exp(where(iota(1) < n, H[:, :], -1.0e9))", None),
        ("causal_mask(H[:, :], n, 0)", None),
        ("B[:, 0] = rowsum(B[:, :])", None),
        ("X[0 :+ 64, 0] = rowsum(B[:, :]) * a", None),
    ],
)
def test_what_may_not_be_meant_draws_a_warning(body, message):
    messages = [remark.message for remark in checked(in_kernel(body)).remarks if remark.level == "warning"]
    assert [message in text for text in messages] == [True] if message else not messages
