"""Reductions for which the threads meet once, and which share their shuffles."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.chips import on_one_chip
from support.launching import kernel_of
from support.passes import after, up_to

from phobos.lower.merged_reductions import merge_reductions


@on_one_chip
@pytest.mark.parametrize(
    ("dtype", "rows", "cols", "axis"), [("f32", 1, 500, 1), ("i32", 12, 100, 1), ("f64", 3, 256, 1), ("f32", 300, 4, 0)]
)
@pytest.mark.sampled
def test_each_merged_reduction_gets_its_own_result(device, data, dtype, rows, cols, axis):
    reduce, kept = ("row", f"{rows}, 1") if axis else ("col", f"1, {cols}")
    source = f"""
    @launch(128)
    kernel test(X: tensor<{dtype}>[{rows}, {cols}], Y: tensor<{dtype}>[5, {kept}]) {{
      let x = X[:, :]
      let twice = {reduce}sum(x) * 2
      let top = {reduce}max(x)
      let squares = {reduce}sum(x * x) + twice
      let sizes = {reduce}sum(abs(x))
      let below = {reduce}sum(top - x)
      for<const> i in range(5) {{ Y[i, :, :] = (twice, top, squares, sizes, below)[i] }}
    }}"""
    x = data.whole((rows, cols), dtype)
    top = x.max(axis, keepdims=True)
    sums = [terms.sum(axis, keepdims=True) for terms in (2 * x, x * x + 2 * x, abs(x), top - x)]
    want = np.stack([sums[0], top, *sums[1:]])
    plan = kernel_of(source).prepare(x, y := blank(want.shape, dtype), device=device, grid=1, tune=False)
    plan(x, y)
    assert_same(y, want)
    assert "merging" in plan.contract["optional"]


def merged(body):
    header = "kernel test(X: tensor<f32>[M, 1024], Y: tensor<f32>[M, 1], Z: tensor<f32>[M, 1])"
    return after(up_to(merge_reductions), f"{header} {{\nlet r = ctx.block.x\nlet x = X[r, :]\n{body}\n}}")


def test_what_needs_the_first_result_waits_for_the_join():
    ir = merged("let mean = rowsum(x) * 0.5\nY[r, :] = rowsum(x * x) - mean")
    ir.has("%a = tile.reduce sum", "%b = tile.reduce sum", 'pgpu.join "sum, sum" %a, %b', "mul ..f32(0.5)")


@pytest.mark.parametrize("body", ["Y[r, :] = rowsum(x - rowmax(x))", "Y[r, :] = rowsum(x)\nZ[r, :] = rowsum(x * x)"])
def test_a_reduction_does_not_wait_for_one_that_comes_after_its_use(body):
    merged(body).lacks("pgpu.join")


@pytest.mark.parametrize("update", ["total * exp(f) + rowsum(x * x)", "total + rowsum(x * x) * exp(f)"])
@pytest.mark.sampled
def test_an_infinite_factor_makes_a_running_sum_infinite_though_most_threads_have_only_zeros(device, update):
    source = f"""
    @launch(32)
    kernel test(X: tensor<f32>[1, N], F: tensor<f32>[1, 2], Y: tensor<f32>[1, 1]) {{
      var total: tile<f32>[1, 1] = 0.0
      for n in range(0, N, 32) {{
        let (x, f) = (X[:, n :+ 32], F[:, n / 32 :+ 1])
        total = {update}
      }}
      Y[:, :] = total
    }}"""
    x, y = np.zeros((1, 64), np.float32), blank((1, 1))
    x[0, ::32] = 1
    kernel_of(source).prepare(x, f := np.float32([[0, 100]]), y, device=device, grid=1, tune=False)(x, f, y)
    assert y.item() == np.inf
