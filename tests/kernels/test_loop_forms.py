"""Loops that count down, and loops that are written out while compiling."""

from typing import Annotated

import numpy as np
import pytest
from support.launching import kernel_of, launch

import phobos
import phobos.lang as ph

f32, i32 = np.float32, np.int32
LOW, HIGH = -(2**31), 2**31 - 1


def test_a_negative_step_counts_down_at_any_bounds(device):
    source = """@launch(32)
    kernel test(B: tensor<i32>[N, 2], O: tensor<i32>[N, 4]) {
      let (hi, lo) = (B[ctx.block.x, 0], B[ctx.block.x, 1])
      var (a, b, c, d) = (0, 0, 0, 0)
      for i in range(hi, lo, -1000000007) { a = a * 31 + i }
      for i in range(hi, max(lo, max(hi, -2147483640) - 8), -3) { b = b * 31 + i }
      for i in range(hi, lo, -1) { if c == 3 { break }; c += 1; d = i }
      store(O[ctx.block.x, 0 :+ 4], a, b, c, d)
    }"""
    bounds = [(7, -1), (0, 0), (3, 9), (HIGH, LOW), (LOW + 2, LOW), (LOW, HIGH), (HIGH, HIGH - 2)]
    out = np.zeros((len(bounds), 4), i32)
    launch(source, device, np.array(bounds, i32), out, grid=len(bounds))

    def hashed(numbers):
        return (sum(i * 31**age for age, i in enumerate(reversed(numbers))) - LOW) % 2**32 + LOW

    for (hi, lo), found in zip(bounds, out.tolist(), strict=True):
        first, end = range(hi, lo, -1)[:3], max(lo, max(hi, -2147483640) - 8)
        assert found == [hashed(range(hi, lo, -1000000007)), hashed(range(hi, end, -3)), len(first), [0, *first][-1]]


BACKWARDS = """@launch(128)
kernel test(A: tensor<f16>[64, K], B: tensor<f16>[64, K], C: tensor<f32>[64, 64]) {
  var total: tile<f32>[64, 64] = 0.0
  for k in RANGE { total = total * 2.0 + dot_t(A[:, k :+ 64], B[:, k :+ 64]) }
  C[:, :] = total
}"""


def test_a_loop_that_counts_down_is_pipelined_like_one_that_counts_up(device):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 200)).astype(np.float16)
    source, c = BACKWARDS.replace("RANGE", "range((cdiv(K, 64) - 1) * 64, -1, -64)"), np.zeros((64, 64), f32)
    launch(source, device, a, b, c, grid=1)
    assert np.array_equal(
        c, sum(2.0**n * (f32(a[:, k : k + 64]) @ f32(b[:, k : k + 64]).T) for n, k in enumerate(range(0, 200, 64)))
    )
    if copy := {"sim:sm_80": "cp.async.cg", "sim:sm_90a": "cp.async.bulk.tensor"}.get(device):
        assert copy in kernel_of(source).prepare(a, b, c, grid=1, device=device).ptx


def test_a_static_loop_has_a_constant_variable_and_may_be_left(device):
    source = """@launch(32)
    kernel test(X: tensor<i32>[N, 8], O: tensor<i32>[N, 2]) {
      let row = X[ctx.block.x, 0 :+ 8]
      var total = 0
      for<const> i in range(7, -1, -1) {
        if i == 6 { continue }
        let x = elem(row, i)
        if x == 0 { continue }
        if x == -1 { break }
        if x == -2 { return }
        for<const> j in range(i) { if j == 2 { break }; total += x << j }
      }
      for<const> i in range(3, 3) { total = missing }
      O[ctx.block.x, 0] = total
    }"""
    x = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [1, 1, 1, -1, 1, 0, -2, 1], [1, 1, -2, 1, 1, 1, 1, 1]], i32)
    out = np.full((3, 2), 99, i32)
    launch(source, device, x, out, grid=3)
    assert out[:, 0].tolist() == [2 + 3 * (3 + 4 + 5 + 6 + 8), 6, 99]


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ("for<const> i in range(n) {}", "a bound of a loop that is written out must be a constant"),
        ("for<const> i in range(0, 4, 0) {}", "step cannot be 0"),
        ("for<const> i in range(2000000000) {}", "limit of 1,024"),
        ("for<const> i in range(100) { for<const> j in range(100) {} }", "10,000 copies"),
        ("for<const> i in range(4) { i = 2 }", "a loop's variable"),
    ],
)
def test_mistakes(loop, message):
    with pytest.raises(phobos.CompileError, match=message):
        phobos.parse(f"kernel test(n: i32) {{ {loop} }}").test.compile("sm_80")


def test_the_python_spelling():
    @ph.kernel
    def test(X: Annotated[ph.Tensor, ph.f32, "N"], Y: Annotated[ph.Tensor, ph.f32, "3"]) -> None:
        for i in ph.static_range(1, 4):
            width = 2 * i
            Y[i - 1 : i] = X[0:width].sum()
        for i in range(2, 0, -1):
            Y[i - 1] += Y[i]

    y = np.zeros(3, f32)
    test[1](np.ones(6, f32), y, device="cpu")
    assert y.tolist() == [12, 10, 6]
