"""Every operator, built-in and conversion, on every element type, as tiles and as scalars."""

import numpy as np
import pytest
from support.arrays import FLOATS, INTEGERS, TYPES, assert_same, blank, guarded, wide
from support.launching import check_expressions, check_scalar_expressions, launch

PRECISION = {"f16": 2e-3, "bf16": 1.6e-2, "f32": 2e-5, "f64": 1e-14}


def typed(dtype, cases):
    with np.errstate(over="ignore"):
        return {text: np.asarray(want).astype(TYPES[dtype]) for text, want in cases.items()}


def exact_float_cases(a, b):
    return {
        "a + b": a + b,
        "a - b * 2.0": a - b * 2,
        "-a * b + 1": -a * b + 1,
        "a / 4.0": a / 4,
        "abs(a)": abs(a),
        "round(a)": np.rint(a),
        "floor(a)": np.floor(a),
        "ceil(a)": np.ceil(a),
        "min(a, b)": np.minimum(a, b),
        "max(a, 0.5) + tmax(b, a)": np.maximum(a, 0.5) + np.maximum(b, a),
        "where(a < b, a, 1.0)": np.where(a < b, a, 1),
        "where(a <= b && a != 0.0, b, a)": np.where((a <= b) & (a != 0), b, a),
        "where(a > 1.0 || a == b, b, -a)": np.where((a > 1) | (a == b), b, -a),
        "where(!(a >= b), a, b)": np.where(a >= b, b, a),
        "argsel(a, b, a + 1.0, b - 1.0)": np.where(a >= b, a + 1, b - 1),
    }


def truncating_division(a, b):
    return (a - np.fmod(a, b)) // b


def integer_cases(a, b, s):
    return {
        "a + b": a + b,
        "a - b": a - b,
        "a * b": a * b,
        "-a": -a,
        "a / b": truncating_division(a, b),
        "a % b": np.fmod(a, b),
        "a / 4 + a % 8": truncating_division(a, 4) + np.fmod(a, 8),
        "a / 7 - a % 3": truncating_division(a, 7) - np.fmod(a, 3),
        "a << s": a << s,
        "a >> s": a >> s,
        "a & b | ~a ^ s": (a & b) | (~a ^ s),
        "abs(a)": abs(a),
        "min(a, b)": np.minimum(a, b),
        "max(a, 3)": np.maximum(a, 3),
        "where(a < b || a & 7 == 1, a, s)": np.where((a < b) | (a & 7 == 1), a, s),
    }


def integer_inputs(data, shape, dtype, largest):
    b = data.whole(shape, dtype, -100, 100)
    b[b == 0] = 5
    return {"a": data.whole(shape, dtype, -largest, largest), "b": b, "s": data.whole(shape, dtype, 0, 6)}


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(device, data, dtype):
    a, b = wide(data.whole((3, 40), low=-7, high=7)) / 2, wide(data.whole((3, 40)))
    check_expressions(device, {"a": guarded(a, dtype), "b": guarded(b, dtype)}, typed(dtype, exact_float_cases(a, b)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators_on_scalars(device, dtype):
    a, b = np.array([-2.5, 0.0, 1.5, 3.0, -0.5]), np.array([1.0, 2.0, -3.0, 3.0, -1.0])
    inputs = {"a": guarded(a, dtype), "b": guarded(b, dtype)}
    check_scalar_expressions(device, inputs, typed(dtype, exact_float_cases(a, b)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_wrap_and_truncate(device, data, dtype):
    inputs = integer_inputs(data, (3, 40), dtype, np.iinfo(TYPES[dtype]).max - 1)
    check_expressions(device, inputs, typed(dtype, integer_cases(**inputs)))


def test_integer_operators_on_scalars(device, data):
    inputs = integer_inputs(data, 5, "i32", 10_000)
    check_scalar_expressions(device, inputs, typed("i32", integer_cases(**inputs)))


def approximate_cases(x, p):
    return {
        "exp(x)": np.exp(x),
        "log(p)": np.log(p),
        "sqrt(p)": np.sqrt(p),
        "rsqrt(p)": p**-0.5,
        "sin(x)": np.sin(x),
        "cos(x)": np.cos(x),
        "pow(p, x)": p**x,
        "x / p": x / p,
    }


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_approximate_functions(device, data, dtype):
    x, p = (guarded(data.rng.uniform(low, 3, (2, 50)), dtype) for low in (-3, 0.25))
    cases = typed(dtype, approximate_cases(wide(x), wide(p)))
    check_expressions(device, {"x": x, "p": p}, cases, tolerance=PRECISION[dtype])


def test_approximate_functions_on_scalars(device):
    x, p = guarded([-2.0, 0.3, 1.7], "f32"), guarded([0.5, 2.9, 1.1], "f32")
    cases = typed("f32", approximate_cases(wide(x), wide(p)))
    check_scalar_expressions(device, {"x": x, "p": p}, cases, tolerance=PRECISION["f32"])


def test_pow_at_its_limits(device):
    a = guarded([[0], [-0.0], [1], [2], [np.inf], [np.nan]], "f32")
    b = guarded([[0, -0.0, 2, -2, np.inf, -np.inf, np.nan]], "f32")
    with np.errstate(divide="ignore"):
        cases = {"pow(a, b)": a**b, "pow(a, 0.0)": a**0, "pow(a, 2.0)": a**2}
        cases |= {"pow(0.0, b)": 0**b, "pow(1.0, b)": 1**b, "pow(2.0, b)": 2**b}
    check_expressions(device, {"a": a, "b": b}, typed("f32", cases), tolerance=PRECISION["f32"])


def test_tanh_and_exp_at_their_limits(device):
    x = guarded([-np.inf, -200, -20, -1, -1e-3, 0, 0.4, 2, 20, 200, np.inf], "f32")
    cases = typed("f32", {"tanh(x)": np.tanh(wide(x)), "exp(-abs(x))": np.exp(-abs(wide(x)))})
    check_expressions(device, {"x": x}, cases, tolerance=1e-3)  # the hardware's tanh has 11 bits


def test_f64_is_never_quietly_f32(device, data):
    x, p = data.normal(70, "f64"), guarded(data.rng.uniform(0.1, 9, 70))
    cases = {"x / p": x / p, "sqrt(p)": np.sqrt(p), "x * 0.1": x * 0.1, "x + 1.000000000001": x + 1.000000000001}
    check_expressions(device, {"x": x, "p": p}, cases, tolerance=PRECISION["f64"])


def test_nan_does_not_leak_through_min_max_or_where(device):
    a, b = guarded([np.nan, 1, np.nan, -np.inf, 4], "f32"), guarded([2, np.nan, np.nan, 3, np.inf], "f32")
    cases = {
        "min(a, b)": np.fmin(a, b),
        "max(a, b)": np.fmax(a, b),
        "max(f16(a), f16(b))": np.fmax(a, b),
        "min(bf16(a), bf16(b))": np.fmin(a, b),
        "max(f64(a), f64(b))": np.fmax(a, b),
        "where(a == a, a, 0.0)": np.where(a == a, a, 0),
        "where(a != b, 1.0, a)": np.ones(5),
        "where(a < b, b, -inf)": np.where(a < b, b, -np.inf),
    }
    check_expressions(device, {"a": a, "b": b}, typed("f32", cases))


def test_bit_functions(device, data):
    n = data.whole(70, "i32", -(2**31), 2**31 - 1)
    finite = guarded(n & ~0x4000)
    cases = {
        "popcount(n)": np.bitwise_count(n.view(np.uint32)).astype(np.int32),
        "f16bits(finite)": finite.astype(np.uint16).view(np.float16),
        "n & 0xFFFF0000": n & np.int32(-65536),
    }
    check_expressions(device, {"n": n, "finite": finite}, cases)


@pytest.mark.parametrize("source", FLOATS)
def test_conversions_from_floats(device, source):
    ties = [0.5, 1.5, -2.5, 257, 263, 2049, 2051]
    limits = [127.9, -128.9, 300, 65504, 3e9, -3e9, 1e19, -1e19, np.inf, -np.inf, np.nan, 1e-7, -0.0]
    with np.errstate(over="ignore"):
        x = guarded([*ties, *limits, 0.1, -7.9], source)
        cases = {f"{target}(x)": wide(x).astype(TYPES[target]) for target in FLOATS}
    for target in INTEGERS:
        low, high = np.iinfo(TYPES[target]).min, np.iinfo(TYPES[target]).max
        saturated = [0 if np.isnan(value) else int(max(low, min(high, value))) for value in wide(x).tolist()]
        cases[f"{target}(x)"] = np.array(saturated, TYPES[target])
    check_expressions(device, {"x": x}, cases)


def test_rounding_on_the_way_to_an_integer(device):
    edges = [0.5, 1.5, -2.5, -0.4, 126.5, 127.5, -128.5, -128.6, 254.5, 255.5, 3e9, -1e30, np.inf, -np.inf, np.nan]
    x, cases = guarded(np.resize([*edges, 1e-40, -1e-40], 1500), "f32"), {}
    for name, function in ("round", np.rint), ("floor", np.floor), ("ceil", np.ceil):
        for target in "i8", "u8", "i32":
            limits, whole = np.iinfo(TYPES[target]), np.nan_to_num(function(np.float64(x)))
            cases[f"{target}({name}(x))"] = whole.clip(limits.min, limits.max).astype(TYPES[target])
    check_expressions(device, {"x": x}, cases)


def test_conversions_from_integers(device):
    values = np.array([0, 1, -1, 127, -128, 200, 263, 2049, 65535, 2**24 + 1, -(2**31), 2**31 + 5, 2**40 + 3])
    inputs = {f"x_{source}": guarded(values, source) for source in INTEGERS}
    with np.errstate(over="ignore"):
        cases = {f"{to}({name})": x.astype(TYPES[to]) for name, x in inputs.items() for to in (*FLOATS, *INTEGERS)}
    check_expressions(device, inputs, cases)


def test_storage_types_zero_extend_and_keep_low_bits(device, data):
    source = """
    kernel test(A: tensor<u8>[N], B: tensor<u16>[N], C: tensor<u32>[N], S: tensor<i64>[N], Y: tensor<u8>[N],
                Z: tensor<u16>[N]) {
      let at = ctx.block.x * 64
      S[at :+ 64] = i64(i32(A[at :+ 64]) + i32(B[at :+ 64])) + i64(C[at :+ 64])
      Y[at :+ 64] = i32(B[at :+ 64]) + 1
      Z[at :+ 64] = A[at :+ 64]
    }"""
    a, b, c = (data.whole(101, f"u{bits}", 0, 2**bits - 1) for bits in (8, 16, 32))
    s, y, z = blank(101, "i64"), blank(101, "u8"), blank(101, "u16")
    launch(source, device, a, b, c, s, y, z)
    assert_same(s, a.astype(np.int64) + b + c)
    assert_same(y, b.astype(np.int32) + 1)
    assert_same(z, a)


def test_mixing_takes_the_wider_type(device):
    h, b, f = guarded([2048, -3], "f16"), guarded([1, 256], "bf16"), guarded([0.25, 2**24], "f32")
    d, c, n = guarded([2**-30, 1], "f64"), guarded([100, -100], "i8"), guarded([2**30, -7], "i32")
    long = guarded([2**40, 2**31], "i64")
    cases = {
        "h + b": np.float32([2049, 253]),
        "h + f": np.float32([2048.25, 2**24 - 3]),
        "f + d": wide(f) + d,
        "c + n": c.astype(np.int32) + n,
        "n + long": n + long,
        "c * 0.5": np.float32([50, -50]),
        "c * f": np.float32([25, -100 * 2**24]),
        "i32(c + 100)": np.int32([-56, 0]),  # a scalar does not widen a tile
        "f32(h * 0.1)": (np.float32(0.1) * h.astype(np.float32)).astype(np.float16).astype(np.float32),
        "f32(f16(f + 2048.0))": np.float32([2048, np.inf]),
    }
    check_expressions(device, {"h": h, "b": b, "f": f, "d": d, "c": c, "n": n, "long": long}, cases)


def test_compound_assignments(device, data):
    source = """
    kernel test(X: tensor<i32>[50], F: tensor<f32>[50]) {
      var x = X[:]
      x += 7; x *= 5; x -= X[:]; x /= 3; x %= 50; x <<= 4; x |= 5; x ^= 9; x >>= 1; x &= 1023
      X[:] = x
      X[10 :+ 5] += 1
      F[:] *= 3.0
      F[:] /= 2.0
      F[:] -= x
    }"""
    x, f = data.whole(50, "i32", -99, 99), data.whole(50)
    want = ((np.fmod(truncating_division((x + 7) * 5 - x, 3), 50) << 4 | 5) ^ 9) >> 1 & 1023
    want_f = f * 1.5 - want
    launch(source, device, x, f, grid=(1,))
    want[10:15] += 1
    assert_same(x, want)
    assert_same(f, want_f)


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_broadcasting_and_iota(device, data, threads):
    t, row, column, cube = data.whole((7, 33)), data.whole((1, 33)), data.whole((7, 1)), data.whole((3, 1, 33))
    vector = data.whole(33)
    i, j = np.indices((7, 33))
    cases = {
        "t + row": t + row,
        "t * column": t * column,
        "row - column": row - column,
        "t + vector": t + vector,
        "cube * t + column": cube * t + column,
        "row": np.broadcast_to(row, (5, 33)),
        "2.5": np.full((4, 9), 2.5),
        "iota(0) * 100 + iota(1)": i * 100 + j,
        "where(iota(-1) <= iota(-2), t, column)": np.where(j <= i, t, column),
        "cube + iota(1)": cube + np.arange(4)[:, None],
        "t + extent(t, 1) * extent(cube, 0)": t + 99,
    }
    inputs = {"t": t, "row": row, "column": column, "cube": cube, "vector": vector}
    check_expressions(device, inputs, typed("f32", cases), threads=threads)
