"""Short axes stay within a thread: those that are reduced, those of tiny dots, and short rows in memory."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.chips import on_one_chip
from support.launching import kernel_of


def run(source, device, inputs, want, dtype="f32"):
    """Checks the last argument, and gives the PTX, which is empty on `cpu`."""
    args = [*inputs, blank(want.shape, dtype)]
    plan = kernel_of(f"@launch(64)\n{source}").prepare(*args, device=device, tune=False)
    plan(*args)
    assert_same(args[-1], want)
    return "" if device == "cpu" else plan.ptx


@on_one_chip
def test_a_thread_reduces_whole_rows_of_a_broadcast(device, data):
    source = """kernel test(X: tensor<f32>[N, 1], Edges: tensor<f32>[12], Y: tensor<i32>[N, 1]) {
      let at = ctx.block.x * 256
      Y[at :+ 256, :] = sum<axis 1>(where(Edges[:] < X[at :+ 256, :], 1, 0))
    }"""
    x, edges = data.whole((300, 1), "f32"), data.whole((12,), "f32")
    ptx = run(source, device, [x, edges], (edges < x).sum(1, keepdims=True), "i32")
    assert "shfl" not in ptx and ".shared" not in ptx


@pytest.mark.parametrize(
    ("shape", "fold", "axes"),
    [((2, 14, 12), "sum", (1, 2)), ((9, 5, 70), "max", (0, 1, 2)), ((11, 3, 200), "min", (0, 2))],
)
@on_one_chip
def test_a_fold_over_several_padded_axes_counts_each_element_once(device, data, shape, fold, axes):
    x = data.whole(shape, "f32") + (50 if fold == "min" else -50)  # so that a padding of 0 would win
    want = getattr(x, fold)(axes, keepdims=True) - (x * x).sum(axes, keepdims=True)
    over = ", ".join(f"axis {axis}" for axis in axes)
    source = f"""kernel test(X: tensor<f32>{list(shape)}, Y: tensor<f32>{list(want.shape)}) {{
      let x = X[ctx.block.x * {shape[0]} :+ {shape[0]}, :, :]
      Y[:, :, :] = {fold}<{over}>(x) - f32(sum<{over}>(f64(x * x)))
    }}"""
    run(source, device, [x], want)


@on_one_chip
def test_a_dot_with_a_tiny_side_needs_no_shared_memory(device, data):
    source = """kernel test(P: tensor<f32>[N, 3], R: tensor<f32>[3, 3], Q: tensor<f32>[N, 3]) {
      let n = ctx.block.x * 512
      Q[n :+ 512, :] = 1.0 - dot_t(P[n :+ 512, :], R[:, :])
    }"""
    points, rotation = data.whole((601, 3), "f32"), data.whole((3, 3), "f32")
    assert ".shared" not in run(source, device, [points, rotation], 1 - points @ rotation.T)


@pytest.mark.parametrize(
    "value", ["transpose(X[n :+ 512, :])", "transpose(X[n :+ 512, 0] + X[n :+ 512, 1] * X[n :+ 512, 2])"]
)
@on_one_chip
def test_short_rows_share_vectors_when_they_are_transposed_or_taken_by_columns(device, data, value):
    x = data.whole((601, 3), "f32")
    want = x.T if ":]" in value else (x[:, 0] + x[:, 1] * x[:, 2])[None]
    source = f"""kernel test(X: tensor<f32>[N, 3], Y: tensor<f32>[{len(want)}, N]) {{
      let n = ctx.block.x * 512
      Y[:, n :+ 512] = {value}
    }}"""
    ptx = run(source, device, [x], np.ascontiguousarray(want))
    assert device == "cpu" or "ld.global.nc.v4" in ptx


@on_one_chip
def test_quotients_and_remainders_by_a_shared_divisor_are_exact(device):
    source = """kernel test(X: tensor<i32>[M, 8], D: tensor<i32>[M, 1], Y: tensor<i32>[2, M, 8]) {
      let m = ctx.block.x * 64
      let (x, d) = (X[m :+ 64, :], D[m :+ 64, :])
      Y[0, m :+ 64, :] = x / d
      Y[1, m :+ 64, :] = x % d
    }"""
    random, most = np.random.default_rng(0), 2**31 - 1
    sizes = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)] + [most, most - 1]
    sizes += [int(2**bits) for bits in random.uniform(1, 31, 160)]
    d = np.array([*sizes, *(-size for size in sizes), -most - 1])[:, None]
    last = most // abs(d) * abs(d)  # the errors are largest beside the last multiple
    columns = [last, last - 1, -last, 1 - last, most, -most - 1, -1, random.integers(-most, most, d.shape)]
    x = np.hstack(np.broadcast_arrays(*columns))
    x[(d == -1) & (x == -most - 1)] = 0
    rest = np.fmod(x, d)
    ptx = run(source, device, [x.astype(np.int32), d.astype(np.int32)], np.stack([(x - rest) // d, rest]), "i32")
    assert "div.s32" not in ptx and "rem.s32" not in ptx


@on_one_chip
def test_odd_rows_are_masked_in_the_tiles_at_their_edges(device, data):
    source = """kernel test(X: tensor<f16>[M, N], Y: tensor<f16>[4, N + 7]) {
      let (n, m) = (ctx.block.x * 301, ctx.block.y * 2)
      Y[m :+ 2, n :+ 301] = X[m :+ 2, n - 3 :+ 301]
    }"""
    x = data.whole((3, 1001), "f16")
    run(source, device, [x], np.pad(x, ((0, 1), (3, 4))), "f16")
