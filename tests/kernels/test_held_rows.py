"""Loops that pass over one row, written out so that a CTA or a cluster holds it."""

import json

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.chips import on_one_chip
from support.launching import kernel_of
from support.passes import after, up_to
from support.splits import forced_holding

from phobos.options import Split
from phobos.schedule.holding import choose_holding
from phobos.transforms.held_rows import hold_rows


@pytest.fixture
def held(device):
    """Runs a kernel in the form that is asked for, on one CTA of the author's for each row."""

    def run(source, ctas, *args):
        with forced_holding(ctas, spare=1):
            plan = kernel_of(source).prepare(*args, device=device, grid=len(args[0]), tune=False)
            plan(*args)
        assert (plan.contract["cluster"], "holding" in plan.contract["optional"]) == (ctas, True)

    return run


SOFTMAX = """
@launch(32)
kernel test(X: tensor<f32>[M, N], Tops: tensor<f32>[M, 1]) {
  let row = ctx.block.x
  var top: tile<f32>[1, 1] = -inf
  var total: tile<f32>[1, 1] = 0.0
  for n in range(0, N, 64) {
    let x = where(n + iota(1) < N, X[row, n :+ 64], -inf)
    let higher = max(top, rowmax(x))
    total = total * exp(top - higher) + rowsum(exp(x - higher))
    top = higher
  }
  Tops[row, :] = top
  for n in range(0, N, 64) { X[row, n :+ 64] = exp(X[row, n :+ 64] - top) / total }
}"""


@on_one_chip
@pytest.mark.parametrize("ctas", [1, 4])
def test_an_online_softmax_in_place_is_right_where_a_part_of_the_row_is_masked(device, held, data, ctas):
    """Five iterations leave the last CTA none. The second has only -inf, which would be NaN if it started afresh."""
    x, tops = guarded(data.normal((3, 300), "f32")), blank((3, 1), "f32")
    x[0, 128:256], x[1, :200], x[2, 290] = -np.inf, -1e30, 200
    top = x.max(1, keepdims=True)
    weights = np.exp(wide(x) - top)
    held(SOFTMAX, ctas, x, tops)
    assert_same(tops, top)
    assert_close(x, weights / weights.sum(1, keepdims=True), 1e-5)


@on_one_chip
def test_each_cta_goes_on_from_what_the_earlier_ones_carried(device, held, data):
    """The loops end before the rows do, so their last iteration's store must not happen."""
    source = """
    @launch(32)
    kernel test(X: tensor<i32>[M, N], Y: tensor<i32>[M, N]) {
      let row = ctx.block.x
      var sums: tile<i32>[1, 64] = 1
      for n in range(0, N - 64, 64) { sums += X[row, n :+ 64] }
      var left = rowsum(sums)
      for n in range(0, N - 64, 64) {
        Y[row, n :+ 64] = X[row, n :+ 64] + left
        left -= rowsum(X[row, n :+ 64])
      }
    }"""
    x, y = data.whole((2, 256), "i32"), np.zeros((2, 256), np.int32)
    held(source, 2, x, y)
    lefts = 64 + x[:, :192].reshape(2, 3, 64).sum(2)[:, ::-1].cumsum(1)[:, ::-1]
    assert_same(y, np.pad(x[:, :192] + lefts.repeat(64, 1), ((0, 0), (0, 64))))


@on_one_chip
def test_a_plan_that_holds_its_rows_also_takes_longer_ones(device, data):
    plan = None
    for cols in 100, 200:
        x, tops = data.normal((2, cols), "f32"), blank((2, 1), "f32")
        weights = np.exp(wide(x))
        plan = plan or kernel_of(SOFTMAX).prepare(x, tops, device=device, tune=False)
        plan(x, tops)
        assert_close(x, weights / weights.sum(1, keepdims=True), 1e-5)
    assert "holding" in plan.contract["optional"]


def test_a_held_row_is_loaded_once():
    ir = after(up_to(hold_rows), SOFTMAX, split=Split(1, held=3))
    assert (ir.count("tile.load"), ir.count("tile.store"), ir.count("scf.for")) == (3, 4, 0)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("{ X[row, n :+ 64] =", "{ X[row, n + 1 :+ 64] =", "is written in a loop, and used elsewhere"),
        ("Tops[row, :] = top", "X[row, 0 :+ 1] = top", "is written in a loop, and used elsewhere"),
        ("range(0, N, 64) { X", "range(64, N, 64) { X", "do not all count alike"),
        ("rowmax(x))", "rowmax(x) + Tops[row, n])", "single elements"),
        ("exp(top - higher) +", "exp(higher) +", "something other than a small running sum"),
        ("rowmax(x))", "rowmax(x) + total)", "something other than a small running sum"),
    ],
)
@pytest.mark.sampled
def test_iterations_that_could_meet_stay_in_one_cta(old, new, why):
    ir = after(up_to(hold_rows), SOFTMAX.replace(old, new))
    assert why in ir.remarks and not (ir.job.passes and ir.job.passes["spreads"])


@pytest.mark.parametrize(
    ("iterations", "tiles", "rereads", "chosen"),
    [
        (3, 4096, True, Split(1, held=3)),
        (13, 4096, True, Split(4, held=4)),
        (13, 4, True, Split(8, held=2)),
        (100, 4096, True, Split(16, held=8)),
        (200, 4096, True, None),
        (13, 4096, False, None),
        (13, 4, False, Split(8, held=2)),
    ],
)
def test_a_row_takes_the_fewest_ctas_that_hold_it_and_fill_the_gpu(iterations, tiles, rereads, chosen):
    passes = {"iterations": iterations, "registers": 8, "most_registers": 64, "rereads": rereads, "spreads": True}
    assert choose_holding(passes | {"follows_grid": True}, tiles, 132, int) == chosen
    assert len({choose_holding(passes | {"follows_grid": False}, rows, 132, int) for rows in (1, tiles, 9999)}) == 1


def test_explain_says_why_a_row_that_a_function_reads_twice_is_not_held():
    source = """fn twice(x) = 2.0 * x
    @launch(128) kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
      let m = ctx.block.x
      var total: tile<f32>[1, 1] = 0.0
      for n in range(0, N, 1024) { total += rowsum(twice(X[m, n :+ 1024])) }
      for n in range(0, N, 2048) { Y[m, n :+ 1024] = twice(X[m, n :+ 1024]) + total }
    }"""
    plan = kernel_of(source).prepare(*np.empty((2, 2640, 8192), np.float32), device="sim:sm_90a", declined=["batching"])
    (cost, *_) = json.loads(plan.explain(format="json"))["kernels"][0]["costs"]
    assert cost["kind"] == "repeated loads" and "do not all count alike" in cost["message"]
