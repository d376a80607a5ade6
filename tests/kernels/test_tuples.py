"""Tuples in `.ph` source, which exist only while compiling."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.checking import assert_refused
from support.launching import launch

SOURCE = """
fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)
fn nested(x) = (link(x, x, x, 1.0), x + 1.0)

@launch(32)
kernel test(X: tensor<f32>[2, 8], Y: tensor<f32>[7, 8], I: tensor<i32>[2], n: i32) {
  var (a, b) = (X[0, :], X[1, :])
  var (low, high) = (0, 1)
  for i in range(n) {
    (a, b) = (b, a + b)
    (low, high) = (high, low + high)
  }
  (Y[0, :], Y[1, :]) = (a, b)
  (Y[0, :], Y[1, :]) = (Y[1, :], Y[0, :])
  (I[0], I[1]) = (low, high)
  let (decay, h) = link(a, b, X[0, :], X[1, :])
  (Y[2, :], Y[3, :]) = (decay, h)
  let ((_, inner), _) = nested(a)
  let (rows, cols) = (1, 8,)
  var t: tile<f32>[rows, cols] = inner
  let pair = (t, a)
  t = 0.0
  (Y[4, :], Y[5, :]) = pair
  Y[6, :] = pair[-1] + nested(b)[1]
}
"""


def test_all_items_are_computed_before_any_is_assigned(device, data):
    x, y, numbers = data.whole((2, 8), "f32"), blank((7, 8)), blank(2, np.int32)
    launch(SOURCE, device, x, y, numbers, 3, grid=(1,))
    a, b = x[0] + 2 * x[1], 2 * x[0] + 3 * x[1]
    assert_same(y, np.stack([b, a, a * x[0], x[0] * b + x[1], a * a + 1, a, a + b + 1]))
    assert numbers.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let (p, q) = (1, 2, 3)", "this assigns 2 names, but `(1, 2, 3)` is a tuple of 3 values"),
        ("let (p, q) = t", "this assigns 2 names, but `t` is an `f32` tile of shape [8, 16]"),
        ("let (p, p) = (1, 2)", "there are two items called `p`"),
        ("let p, q = (1, 2)", "a tuple stands in brackets"),
        ("let (p, q): i32 = (1, 2)", "take the types of their values"),
        ("let (p, q) = (1, 2) | (p, q) = (q, p)", "`p` is a `let`, which cannot be assigned"),
        ("var (p, q) = (1, 2) | (p, q) += (q, p)", "a tuple takes no `+=`"),
        ("var (p, q) = (1, 2) | (p, 1) = (q, p)", "only a name or a slice can be assigned"),
        ("var p = (1, 2)", "`(1, 2)` is a tuple of 2 values, not a value"),
        ("t = (t, t) + 1.0", "unpack it"),
    ],
)
def test_a_wrong_tuple_is_refused(body, message):
    assert_refused(body, message)
