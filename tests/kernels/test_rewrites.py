"""Programs that a pass gives another form, at the edges of what makes that form right."""

import itertools
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import check_expressions, kernel_of, launch

BIG = 2**31 - 1
LOOPS = {
    "for k in range(low, 40, 3) { if k >= edge { break }; WORK }": lambda low, edge: range(low, min(40, edge), 3),
    "for k in range(low, 40, 3) { if k <= edge { WORK } }": lambda low, edge: range(low, min(40, edge + 1), 3),
    "for k in range(low, 40, 3) { if k - 20 < edge { WORK } }": lambda low, edge: range(low, min(40, edge + 20), 3),
    "for k in range(low, 40, 3) { if 2 * k < edge { continue }; WORK }": lambda low, edge: [
        k for k in range(low, 40, 3) if 2 * k >= edge
    ],
    "for k in range(low, 40, 3) { if 2 * k < edge { break }; WORK }": lambda low, edge: (
        [] if 2 * low < edge else range(low, 40, 3)
    ),
    "for k in range(low, 40, 3) { WORK; if k > edge { break } }": lambda low, edge: [
        k for k in range(low, 40, 3) if k == low or k - 3 <= edge
    ],
    "var k = low; while k < 40 { if edge <= k || k > 30 { break }; WORK; k += 3 }": lambda low, edge: range(
        low, min(31, edge), 3
    ),
}


@pytest.mark.parametrize("bits", [32, 64])
def test_tests_on_a_counter_admit_the_iterations_that_they_say(device, bits):
    cases = list(itertools.product([-2, 0, 7, 39, 40], [-BIG, -1, 0, 7, 8, 9, 10, 39, 40, 80, BIG]))
    work = "total += X[k :+ 1] + 1000"
    lines = [
        f"if true {{ var total: tile<i32>[1] = 0; {loop.replace('WORK', work)}; Y[row, {column} :+ 1] = total }}"
        for column, loop in enumerate(LOOPS)
    ]
    source = f"""@launch(32) @index_bits({bits})
    kernel test(X: tensor<i32>[40], cases: tensor<i32>[R, 2], Y: tensor<i32>[R, C]) {{
      let row = ctx.block.x; let low = cases[row, 0]; let edge = cases[row, 1]
      {"; ".join(lines)}
    }}"""
    y = blank((len(cases), len(LOOPS)), "i32")
    launch(source, device, guarded(np.arange(40), "i32"), guarded(cases, "i32"), y, grid=(len(cases),))
    assert_same(
        y, np.array([[sum(max(k, 0) + 1000 for k in turns(*case)) for turns in LOOPS.values()] for case in cases])
    )


@pytest.mark.parametrize("turns", [0, 3])
def test_a_tile_that_is_sliced_at_constant_places_keeps_its_meaning(device, data, turns):
    source = """@launch(64)
    kernel test(X: tensor<f32>[16, 64], Y: tensor<f32>[16, 64], Z: tensor<f32>[32, 8], turns: i32) {
      var t = X[:, :]
      let left = t[:, : 32]
      for i in range(turns) {
        var old = left
        left[:, :] = t[:, 32 :] + X[i :+ 1, : 32]
        if i != 1 { t[:, 32 :] = old } else { t[8 :, :] += t[: 8, :] }
      }
      Y[:, :] = t
      Z[:, :] = transpose(t[8 :, 32 :])
    }"""
    x, y, z = data.whole((16, 64)), blank((16, 64)), blank((32, 8))
    launch(source, device, x, y, z, turns, grid=(1,))
    t = wide(x)
    for i in range(turns):
        old, t[:, :32] = t[:, :32].copy(), t[:, 32:] + x[i, :32]
        if i != 1:
            t[:, 32:] = old
        else:
            t[8:] += t[:8]
    assert_same(y, t)
    assert_same(z, t[8:, 32:].T)


def test_an_infinite_factor_is_harmless_in_a_loop_with_no_iterations(device, data):
    source = """@launch(128)
    kernel test(A: tensor<f16>[64, K], C: tensor<f32>[64, 64], alpha: f32, end: i32) {
      var acc = C[:, :]
      for k in range(0, end, 16) { acc -= alpha * dot_t(A[:, k :+ 16], A[:, k :+ 16]) }
      C[:, :] = acc
    }"""
    a, c = data.whole((64, 48), "f16"), data.whole((64, 64))
    first = wide(c)
    launch(source, device, a, c, np.inf, 0, grid=(1,))
    assert_same(c, first)
    launch(source, device, a, c, 0.5, 48, grid=(1,))
    assert_same(c, first - 0.5 * wide(a) @ wide(a).T)


def test_every_byte_becomes_its_float(device):
    signed = guarded(np.arange(-128, 128).reshape(2, 128), "i8")
    inputs = {"s": signed, "u": guarded(signed.view(np.uint8))}
    cases = {
        f"{dtype}({name})": guarded(array.astype(np.float32), dtype)
        for name, array in inputs.items()
        for dtype in ("f16", "bf16", "f32", "f64")
    }
    check_expressions(device, inputs, cases, threads=32)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_packed_arithmetic_rounds_once(device, data, dtype):
    a, b, row = data.normal((8, 64), dtype), data.normal((8, 64), dtype), data.normal((8, 1), dtype)
    a[0, :4], b[0, :4] = [0.0, -0.0, np.inf, -0.0], [-1.0, 0.0, 2.0, -0.0]
    x, y, r = (array.astype(np.float32) for array in (a, b, row))
    answers = {"a * b": x * y, "a + b": x + y, "a - b": x - y, "a * row": x * r, "row - a": r - x}
    cases = {text: guarded(answer, dtype) for text, answer in answers.items()}
    check_expressions(device, {"a": a, "b": b, "row": row}, cases)


def test_rough_quotients_hold_at_the_ends_of_the_range(device):
    source = """@launch(32)
    kernel test(X: tensor<f32>[1, 32], Y: tensor<f32>[3, 32]) {
      var x = X[:, :]
      Y[0, :] = x / (1.0 + sqrt(1.0) * abs(x))
      Y[1, :] = (x * exp(0.0 * x)) / x
      Y[2, :] = x / (exp(0.0 * x) + abs(x))
    }"""
    x, y = guarded([np.geomspace(1e-37, 3e38, 32) * (-1) ** np.arange(32)], "f32"), blank((3, 32))
    launch(source, device, x, y, grid=(1,))
    softened = wide(x) / (1 + abs(wide(x)))
    assert_close(wide(y) / np.concatenate([softened, np.ones((1, 32)), softened]), np.ones((3, 32)), 1e-5)


def test_of_a_loops_overlapping_stores_the_last_stands(device, data):
    source = """@launch(256)
    kernel test(A: tensor<f16>[128, K], C: tensor<f32>[M, 32]) {
      for j in range(K / 16) { C[24 * j :+ 128, :] = dot_t(A[:, 16 * j :+ 16], A[: 32, 16 * j :+ 16]) }
    }"""
    a, c, want = data.whole((128, 48), "f16"), blank((176, 32)), np.zeros((176, 32))
    launch(source, device, a, c, grid=(1,))
    for j, part in enumerate(np.split(wide(a), 3, axis=1)):
        want[24 * j : 24 * j + 128] = part @ part[:32].T
    assert_same(c, want)


def test_a_product_is_subtracted_though_its_left_operand_is_padded_in_registers(device, data):
    source = """@launch(128)
    kernel test(A: tensor<f16>[64, 16], B: tensor<f16>[N, 16], C: tensor<f32>[64, 16]) {
      var acc = C[:, :]
      for n in range(0, N, 24) { acc -= dot(f16(dot_t(A[:, :], B[n :+ 24, :])), B[n :+ 24, :]) }
      C[:, :] = acc
    }"""
    a, b, c = data.whole((64, 16), "f16"), data.whole((48, 16), "f16"), data.whole((64, 16))
    want = c - wide(a) @ wide(b).T @ wide(b)
    launch(source, device, a, b, c, grid=(1,))
    assert_same(c, want)


def test_the_high_word_of_a_counters_product_is_not_linear(device):
    source = """@launch(32) @index_bits(64)
    kernel test(Y: tensor<i32>[N], big: i64, factor: i32) {
      for i in range(ctx.thread, N, 32) { Y[i] = i32(i - i32(i * big >> 32) * factor) }
    }"""
    y, big = blank(200, "i32"), 0x55555556
    launch(source, device, y, big, 3, grid=(1,))
    assert_same(y, np.arange(200) % 3)
    assert not re.search(r"mov\.b64\s+\{", kernel_of(source).compile().ptx)


@pytest.mark.parametrize(("m", "n", "k"), [(70, 80, 48), (1, 16, 1), (64, 16, 0), (3, 144, 16)])
@pytest.mark.parametrize(
    ("attribute", "left", "right", "operand"),
    [
        ("", "i8", "i8", "B[g, k :+ 32, n :+ 64]"),
        ("@tensorcore(tf32)", "f32", "f32", "B[g, k :+ 32, n :+ 64]"),
        ("", "f16", "i8", "f16(B[g, k :+ 32, n :+ 64])"),
        ("", "f16", "f16", "f16(B[1, k :+ 32, n :+ 64] * 2.0 - B[1, k :+ 32, n :+ 64])"),
    ],
    ids=["transposed", "rounded", "widened", "computed"],
)
def test_an_operand_that_an_earlier_launch_makes_is_right_at_any_size(
    device, data, attribute, left, right, operand, m, n, k
):
    source = f"""@launch(128) {attribute}
    kernel test(A: tensor<{left}>[M, K], B: tensor<{right}>[2, K, N], C: tensor<f32>[M, N], g: i32) {{
      let m = ctx.block.x * 64; let n = ctx.block.y * 64
      var acc: tile<{"i32" if left == "i8" else "f32"}>[64, 64] = 0
      for k in range(0, K, 32) {{ acc += dot(A[m :+ 64, k :+ 32], {operand}) }}
      C[m :+ 64, n :+ 64] = acc
    }}"""
    a, b, c = data.whole((m, k), left), data.whole((2, k, n), right), blank((m, n))
    steps = launch(source, device, a, b, c, 1, declined=[])
    assert_same(c, wide(a) @ wide(b[1]))
    assert device != "sim:sm_90a" or not k or {"rounding", "precomputing"} & set(steps)


def test_the_zeros_that_pad_a_left_operand_are_not_those_of_the_sum_or_of_a_mask(device, data):
    source = """@launch(128)
    kernel test(A: tensor<f16>[64, K], C: tensor<f32>[64, 64], X: tensor<f32>[M, N], Y: tensor<f32>[2, 8, 64]) {
      var acc: tile<f32>[64, 64] = 0.0
      for k in range(0, 40, 40) { acc += dot_t(A[:, k :+ 40] + A[:, k :+ 40], A[:, k :+ 40]) }
      for k in range(0, K, 40) {
        acc += dot_t(A[:, k :+ 40] + A[:, k :+ 40], A[:, k :+ 40])
        Y[k / 40, :, :] = X[k / 40 :+ 8, 0 :+ 64]
      }
      C[:, :] = acc
    }"""
    a, c, x, y = data.whole((64, 80), "f16"), blank((64, 64)), data.whole((9, 64)), blank((2, 8, 64))
    launch(source, device, a, c, x, y, grid=(1,))
    assert_same(c, 2 * (wide(a[:, :40]) @ wide(a[:, :40]).T + wide(a) @ wide(a).T))
    assert_same(y, np.stack([x[:8], x[1:]]))
