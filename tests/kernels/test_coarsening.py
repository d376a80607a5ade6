"""One CTA that does the work of several gives what they would have."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded
from support.chips import on_one_chip
from support.launching import kernel_of, launch
from support.splits import forced_coarsening

from phobos.options import Split
from phobos.schedule.coarsening import choose_coarsening

CENTRE = """kernel test(X: tensor<f32>[T, H, 40], Counts: tensor<i32>[1, 2]) {
  let (t, h) = (ctx.block.x, ctx.block.y)
  let total = rowsum(X[t, h, :])[0, 0]
  X[t, h, :] -= total
  atomic_add(Counts[:, :], where(arange(2) == 0, ctx.blocks.x, ctx.blocks.y))
}"""


@on_one_chip
@pytest.mark.parametrize("last_axis", [False, True])
def test_each_copy_has_its_own_place_and_effects_and_sees_the_whole_grid(device, data, last_axis):
    """The grid reaches past the tensor on one axis, and stops short of it on the other."""
    x, counts = guarded(data.whole((3, 5, 40))), np.zeros((1, 2), np.int32)
    wanted = x.copy()
    wanted[:, :2] -= wanted[:, :2].sum(2, keepdims=True)
    with forced_coarsening(last_axis):
        assert "coarsening" in launch(CENTRE, device, x, counts, grid=(4, 2), declined=())
    assert_same(x, wanted)
    assert counts.tolist() == [[32, 16]]


@on_one_chip
def test_a_guard_may_fail_in_some_copies_and_a_shared_loop_carries_all_of_theirs(device, data):
    source = """kernel test(X: tensor<f32>[R, S, 64], Rows: tensor<i32>[T], Y: tensor<f32>[T, 64]) {
      let row = Rows[ctx.block.x]
      if row < 0 { return }
      var total: tile<f32>[1, 64] = X[row, 0, 0]
      for s in range(S) {
        if s != 1 { total = total * 2.0 + X[row, s, :] }
      }
      Y[ctx.block.x, :] = total
    }"""
    x, y = data.whole((5, 3, 64)), blank((12, 64))
    rows = np.array([4, 0, 1, 1, 2, -(2**31), 3, -1, -1, -1, -1, -1], np.int32)
    wanted, kept = y.copy(), x[rows[rows >= 0]]
    wanted[rows >= 0] = 4 * kept[:, 0, :1] + 2 * kept[:, 0] + kept[:, 2]
    with forced_coarsening():
        assert "coarsening" in launch(source, device, x, rows, y, declined=())
    assert_same(y, wanted)


@on_one_chip
def test_a_plan_runs_grids_that_its_factor_does_not_divide(device, data):
    kernel = kernel_of("kernel test(X: tensor<f32>[M, 64]) { X[ctx.block.x, :] += 1.0 }")
    with forced_coarsening():
        plan = kernel.prepare(data.whole((8, 64)), device=device, tune=False)
    assert "coarsening" in plan.contract["optional"]
    for rows in 16, 12:
        x = guarded(data.whole((rows, 64)))
        wanted = x + 1
        plan(x)
        assert_same(x, wanted)


@on_one_chip
def test_a_row_that_is_held_is_coarsened_too_while_it_fits(device, data):
    kernel = kernel_of("""kernel test(X: tensor<f32>[M, N], Sums: tensor<f32>[M, 4]) {
      let m = ctx.block.x
      var sums: tile<f32>[1, 64] = 0.0
      for n in range(0, N, 64) { sums += X[m, n :+ 64] }
      let total = rowsum(sums)
      for n in range(0, N, 64) { X[m, n :+ 64] -= total }
      Sums[m, :] = total
    }""")
    with forced_coarsening():
        plan = kernel.prepare(data.whole((4, 100)), blank((4, 4)), device=device, tune=False)
    assert {"coarsening", "holding"} <= set(plan.contract["optional"])
    for shape in (8, 100), (3, 100), (4, 132):
        x, sums = guarded(data.whole(shape)), blank((shape[0], 4))
        wanted = x - x.sum(1, keepdims=True), x.sum(1, keepdims=True).repeat(4, 1)
        plan(x, sums)
        assert_same(x, wanted[0])
        assert_same(sums, wanted[1])


def test_sums_keep_their_threads_where_splits_are_declined():
    args, options = (np.zeros((4096, 8, 40), np.float32), np.zeros((1, 2), np.int32)), {"device": "sim:sm_80"}
    threads = [
        kernel_of(CENTRE).prepare(*args, declined=steps, **options).contract["threads"] for steps in ([], ["splitting"])
    ]
    assert threads == [32, 256]


@pytest.mark.parametrize(
    ("grid", "chosen"),
    [
        ((8192, 32, 1), (1, 8)),
        ((8192, 28, 1), (0, 8)),
        ((8191, 28, 1), (1, 4)),
        ((256, 32, 1), (1, 2)),
        ((64, 32, 1), None),
        ((8191, 7, 1), None),
    ],
)
def test_the_factor_divides_the_grid_and_leaves_the_gpu_full(grid, chosen):
    split = choose_coarsening({"axes": [1, 0], "most": 8, "warps": 1}, grid, 132)
    assert split == (chosen and Split(1, chosen[0], coarsened=chosen[1]))
