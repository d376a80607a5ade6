"""When one CTA starts a tile's loop and the next finishes it, the bits are those of the plain kernel."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import launch
from support.passes import after, up_to
from support.splits import forced_split

from phobos.lower.stream_k import hand_over
from phobos.options import STREAM_K

pytestmark = [pytest.mark.on("sim", "cuda"), pytest.mark.sanitized]

# Its first value and its epilogue read the tensor that it writes, and its scales are loaded an iteration ahead.
PRODUCT = """@launch(128)
kernel test(A: tensor<f16>[M, K], B: tensor<f16>[N, K], S: tensor<f32>[M, K], C: tensor<f32>[M, N]) {
  let (m, n) = (ctx.block.x * 64, ctx.block.y * 32)
  var acc: tile<f32>[64, 32] = C[m :+ 64, n :+ 32]
  for k in range(32, K, 32) {
    acc += dot_t(A[m :+ 64, k :+ 32], B[n :+ 32, k :+ 32]) * S[m :+ 64, k]
  }
  C[m :+ 64, n :+ 32] -= acc * B[0, 0 :+ 32]
}"""

ATTENTION = """@launch(256)
kernel test(Q: tensor<f16>[M, 32], K: tensor<f16>[N, 32], V: tensor<f16>[N, 32], O: tensor<f32>[M, 32]) {
  var acc: tile<f32>[128, 32] = 0.0
  attention(acc, Q[ctx.block.x * 128 :+ 128, :], K[:, :], V[:, :], 0.2, 128, 32)
  O[ctx.block.x * 128 :+ 128, :] = acc
}"""


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check(source, device, *inputs, out):
    if device not in ("sim:sm_90a", "cuda"):
        pytest.skip("its CTAs are not persistent")
    plain, streamed = out.copy(), out.copy()
    launch(source, device, *inputs, plain, declined=["splitting"])
    with forced_split(STREAM_K):
        assert "splitting" in launch(source, device, *inputs, streamed, declined=())
    assert np.isfinite(plain).all()
    assert_same(streamed, plain)


@pytest.mark.parametrize(
    ("rows", "cols", "depth"),
    [(2, 3, 200), (3, 3, 136), (2, 7, 72), (2, 1, 72), (2, 3, 32)],
    ids=["pairs", "an odd count", "whole waves first", "part of a wave", "no iterations"],
)
def test_a_product_is_handed_over(device, rows, cols, depth):
    m, n = rows * 64 * (301 if device == "cuda" and cols > 1 else 1) - 8, cols * 32  # a GPU holds many more CTAs
    check(
        PRODUCT,
        device,
        normal(m, depth),
        normal(n, depth),
        normal(m, depth, dtype=np.float32),
        out=normal(m, n, dtype=np.float32),
    )


def test_an_online_softmax_is_handed_over(device):
    m = 128 * (305 if device == "cuda" else 5)
    check(ATTENTION, device, normal(m, 32), normal(150, 32), -normal(150, 32), out=blank((m, 32), np.float32))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("range(32, K, 32)", "range(32, m, 32)"),
        ("  for k", "  C[0, 0 :+ 32] = 0.0\n  for k"),
        ("  for k", "  if m > K { return }\n  for k"),
    ],
    ids=["uneven", "a write before", "in a branch"],
)
def test_other_loops_are_not_offered_to_the_launcher(old, new):
    workload = after(up_to(hand_over), PRODUCT.replace(old, new)).job.workload
    assert not (workload and workload["hands_over"])
