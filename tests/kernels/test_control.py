"""Loops and branches, with scalars and tiles carried through them."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded, masked_slice
from support.launching import launch


@pytest.mark.parametrize("loop", ["for", "for<unroll 3>"])
def test_loops_take_their_bounds_once(device, loop):
    source = f"""
    @launch(32)
    kernel test(Y: tensor<i32>[40], lo: i32, hi: i32, step: i32) {{
      var end = hi
      var t: tile<i32>[40] = 0
      {loop} i in range(lo, end, step) {{
        end -= 1
        t = t * 3 + i + iota(0)
      }}
      Y[:] = t
    }}"""
    for bounds in [(0, 7, 1), (0, 0, 1), (5, 2, 1), (-4, 9, 3), (2, 3, 100), (0, 12, 2), (2**31 - 9, 2**31 - 1, 5)]:
        y, want = blank(40, "i32"), np.zeros(40, np.int64)
        launch(source, device, y, *bounds, grid=(1,))
        for i in range(*bounds):
            want = want * 3 + i + np.arange(40)
        assert_same(y, want, f"range{bounds}")


def test_branches_merge_tiles_and_scalars(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[B, 10, 10], Y: tensor<f32>[B, 10, 10]) {
      let b = ctx.block.x
      var t: tile<f32>[10, 10] = X[b, :, :]
      var bonus = 0.0
      if b % 4 == 0 {
        t = transpose(t)
      } else if b == 1 || b > 5 {
        t += rowsum(t)
        bonus = 2.0
      } else if !(b < 3) && X[b, 0, 0] < 100.0 {
        t = 7.0
      }
      Y[b, :, :] = t + bonus
    }"""
    x, y = data.whole((7, 10, 10)), blank((7, 10, 10))
    launch(source, device, x, y)
    summed, sevens = x + x.sum(2, keepdims=True) + 2, np.full((10, 10), 7)
    assert_same(y, [x[0].T, summed[1], x[2], sevens, x[4].T, sevens, summed[6]])


def test_while_with_break_continue_and_return(device):
    source = """
    @launch(32)
    kernel test(Start: tensor<i32>[N], Steps: tensor<i32>[N]) {
      var n = Start[ctx.block.x]
      if n <= 0 { return }
      var halvings = 0
      while true {
        if n == 1 { break }
        if n & 1 == 1 {
          n = 3 * n + 1
          continue
        }
        n /= 2
        halvings += 1
        if halvings > 20 {
          Steps[ctx.block.x] = -2
          return
        }
      }
      Steps[ctx.block.x] = halvings
    }"""
    steps = guarded([99] * 5, "i32")
    launch(source, device, guarded([1, 6, 0, 27, 7], "i32"), steps)
    assert_same(steps, [0, 6, 99, -2, 11])


def test_nested_loops_leave_only_the_inner_one(device, data):
    source = """
    @launch(96)
    kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[4, 32]) {
      var total: tile<f32>[4, 32] = 0.0
      for r in range(0, M, 4) {
        if r == 4 { continue }
        for c in range(0, N, 32) {
          if c > r * 8 { break }
          total += X[r :+ 4, c :+ 32]
        }
        total *= 2.0
      }
      Y[:, :] = total
    }"""
    x, y, want = data.whole((19, 120)), blank((4, 32)), 0
    launch(source, device, x, y, grid=(1,))
    for r in (0, 8, 12, 16):
        want = 2 * (want + sum(masked_slice(x, (r, c), (4, 32)) for c in range(0, r * 8 + 1, 32)))
    assert_same(y, want)


def test_tiles_swap_through_a_loop(device):
    source = """
    kernel test(Y: tensor<i64>[3, 50], turns: i32) {
      var a: tile<i64>[3, 50] = iota(0)
      var b: tile<i64>[3, 50] = iota(1)
      var left = turns
      while left > 0 {
        var old = a
        a = b
        b += old
        left -= 1
      }
      Y[:, :] = a
    }"""
    for turns in (0, 1, 60):
        y, (a, b) = blank((3, 50), "i64"), np.indices((3, 50))
        launch(source, device, y, turns, grid=(1,))
        for _ in range(turns):
            a, b = b, a + b
        assert_same(y, a)


def test_blocks_scope_their_names(device):
    source = """
    @launch(32)
    kernel test(Y: tensor<i32>[3], n: i32) {
      let x = n
      if n > 0 {
        let x = x * 10
        Y[0] = x
      }
      for x in range(2, 3) { Y[1] = x }
      let x = x + 1
      Y[2] = x
    }"""
    y = blank(3, "i32")
    launch(source, device, y, 4, grid=(1,))
    assert_same(y, [40, 2, 5])


@pytest.mark.parametrize("bits", [32, 64])
def test_the_grid_is_visible_on_three_axes(device, bits):
    source = f"""
    @index_bits({bits})
    @launch(96)
    kernel test(Y: tensor<i64>[3, 2, 4]) {{
      let size = ctx.blocks.x * 100 + ctx.blocks.y * 10 + ctx.blocks.z
      Y[ctx.block.x, ctx.block.y, ctx.block.z] = size * 65536 * 65536 + ctx.threads * ctx.block.z + ctx.warps
    }}"""
    y = blank((3, 2, 4), "i64")
    launch(source, device, y, grid=(3, 2, 4))
    assert_same(y, (324 << 32 if bits == 64 else 0) + 96 * np.arange(4) + 3)


def test_a_scalar_update_happens_once_for_the_cta(device):
    source = """
    kernel test(X: tensor<i32>[N], Y: tensor<i32>[N]) {
      for i in range(5) {
        X[0] += 1
        Y[0 :+ 300] += X[0]
        X[1] = Y[299]
      }
    }"""
    x, y = guarded([0] * 300, "i32"), guarded([0] * 300, "i32")
    launch(source, device, x, y, grid=(1,))
    assert_same(x, [5, 15] + [0] * 298)
    assert_same(y, 15)


def test_a_grid_stride_loop(device, data):
    source = """
    kernel test(X: tensor<f32>[N], Y: tensor<f32>[N]) {
      for at in range(ctx.block.x * 512, N, ctx.blocks.x * 512) {
        Y[at :+ 512] = X[at :+ 512] + at
      }
    }"""
    x, y = data.whole(4100), blank(4100)
    launch(source, device, x, y, grid=(3,))
    assert_same(y, x + np.arange(4100) // 512 * 512)


def test_nested_loops_may_carry_a_tile_that_nothing_reads(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[8], Y: tensor<f32>[8], turns: i32) {
      var unread = X[:]
      for i in range(turns) {
        for j in range(turns) {
          unread = X[:] + 1.0
          Y[:] = X[:] + j
        }
      }
    }"""
    x, y = data.whole(8), blank(8)
    launch(source, device, x, y, 3, grid=(1,))
    assert_same(y, x + 2)


def test_a_counting_while_inside_another(device):
    source = """
    kernel test(Y: tensor<i32>[4, 32], n: i32) {
      var i = 0
      while i < n {
        var j = 0
        while j < i {
          Y[j, :] += 1
          j += 1
        }
        i += 1
      }
    }"""
    launch(source, device, y := guarded(np.zeros((4, 32)), "i32"), 4, grid=(1,))
    assert_same(y, [[3], [2], [1], [0]])
