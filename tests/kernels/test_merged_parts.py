"""Split loops that carry an online softmax or an argmax."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.chips import on_one_chip
from support.launching import launch
from support.splits import forced_split

from phobos.options import Split

DECODE = """@launch(32)
kernel test(Q: tensor<f16>[B, 16, 16], K: tensor<f16>[L, 16], V: tensor<f16>[L, 16], Bias: tensor<f32>[B, L],
            Lengths: tensor<i32>[B], O: tensor<f32>[B, 16, 16], Tops: tensor<f32>[B, 16, 1]) {
  let b = ctx.block.x
  var top: tile<f32>[16, 1] = Tops[b, :, :]
  var total: tile<f32>[16, 1] = where(top == -inf, 0.0, 1.0)
  var acc: tile<f32>[16, 16] = 0.0
  for n in range(0, Lengths[b], 16) {
    let s = where(n + iota(1) < Lengths[b], dot_t(Q[b, :, :], K[n :+ 16, :]) + Bias[b, n :+ 16], -inf)
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    total = total * exp(top - higher) + rowsum(p)
    acc = acc * exp(top - higher) + dot(f16(p), V[n :+ 16, :])
    top = higher
  }
  O[b, :, :] = where(top == -inf, 7.0, acc / total)
  Tops[b, :, :] = top
}"""


@on_one_chip
def test_attention_is_merged_from_parts_that_are_empty_masked_or_far_apart(device, data):
    q, k, v = data.whole((6, 16, 16), "f16", -1, 1), data.whole((100, 16), "f16"), data.normal((100, 16), "f16")
    bias, lengths = data.whole((6, 100)), np.array([100, 100, 100, 20, 0, 77], np.int32)
    out, tops = blank((6, 16, 16)), guarded(np.full((6, 16, 1), -np.inf, np.float32))
    bias[0, 32:64], bias[1, :64], bias[2, 97], tops[5] = -np.inf, -1e30, 500, 9  # the last has a sink
    s = np.where(np.arange(100) < lengths[:, None, None], wide(q) @ wide(k).T + bias[:, None], -np.inf)
    top = np.maximum(s.max(2, keepdims=True), tops)
    with np.errstate(invalid="ignore"):
        p = np.exp(s - top)
        wanted = np.where(top == -np.inf, 7, p @ wide(v) / (p.sum(2, keepdims=True) + np.exp(tops - top)))
    with forced_split(Split(4)):
        assert "splitting" in launch(DECODE, device, q, k, v, bias, lengths, out, tops, declined=())
    assert_same(tops, top)
    assert_close(out, wanted, 2e-3)


@on_one_chip
def test_a_loaded_start_and_a_scale_of_either_sign_are_split_too(device):
    """Under the negative scale, a part that began at -200 would overflow at the 0 beside it."""
    source = """@index_bits(64) @launch(32)
    kernel test(X: tensor<f32>[N], Ends: tensor<i32>[2], Y: tensor<f32>[1], scale: f32) {
      var top: tile<f32>[1, 1] = -inf
      var total: tile<f32>[1, 1] = 0.0
      for n in range(Ends[0], Ends[1], 32) {
        let x = X[n :+ 32]
        let higher = max(top, rowmax(x) * (scale * 2.0))
        total = total * exp2(top - higher) + rowsum(exp2(x * (scale * 2.0) - higher))
        top = higher
      }
      Y[:] = top + log2(total)
    }"""
    x, y, ends = guarded(np.zeros(100, np.float32)), blank(1), np.array([-40, 120], np.int32)
    x[70] = 100
    for scale, wanted in (1.0, 200), (-1.0, np.log2(159)):
        with forced_split(Split(5)):
            assert "splitting" in launch(source, device, x, ends, y, scale, grid=1, declined=())
        assert_close(y, np.array([wanted]), 1e-5)


@pytest.mark.parametrize(("first", "better", "sign"), [("-inf", "x > best", 1), ("inf", "x < best", -1)])
@on_one_chip
def test_the_first_best_position_wins_among_parts_too(device, data, first, better, sign):
    source = f"""@launch(32) kernel test(X: tensor<f32>[K, 64], At: tensor<i32>[1, 64]) {{
      var best: tile<f32>[1, 64] = {first}
      var at: tile<i32>[1, 64] = -1
      for k in range(K) {{
        let x = X[k, :]
        at = where({better}, k, at)
        best = where({better}, x, best)
      }}
      At[:, :] = at
    }}"""
    x, at = data.whole((10, 64)), blank((1, 64), "i32")
    x[:, 0], x[:, 1], x[3:7, 2], x[5:, 3] = -np.inf, np.nan, np.nan, np.inf
    wanted = np.where(np.isnan(x), -np.inf, x).argmax(0)[None]
    wanted[0, :2] = -1
    with forced_split(Split(6)):
        assert "splitting" in launch(source, device, x * sign, at, grid=1, declined=())
    assert_same(at, wanted)
