"""Runs, the operations on the bytes of words, and `generate`."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded, wide
from support.launching import kernel_of, launch

import phobos

SUMS = {
    "sum(a * b)": lambda a, b, u, s: a * b,
    "sum(a)": lambda a, b, u, s: a,
    "sum((a & 15) * b)": lambda a, b, u, s: (a & 15) * b,
    "sum((a & -16) * (b >> 3))": lambda a, b, u, s: (a & -16) * (b >> 3),
    "sum((a >> s & 3) * b + (a >> s) * b)": lambda a, b, u, s: (a >> s & 3) * b + (a >> s) * b,
    "sum((u >> 4) * b + (15 & u) * a)": lambda a, b, u, s: (u >> 4) * b + (u & 15) * a,
    "sum((u >> s & 127) * b)": lambda a, b, u, s: (u >> s & 127) * b,
    "sum(((a & 255) >> 1) * b)": lambda a, b, u, s: ((a & 255) >> 1) * b,
}
PLAIN_SUMS = {
    "sum(u * b)": lambda a, b, u, s: u * b,
    "sum((a & 200) * b)": lambda a, b, u, s: (a & 200) * b,
    "sum(((a & 15) - 8) * b * iota(1))": lambda a, b, u, s: ((a & 15) - 8) * b * np.arange(8),
    "sum(max(a, b) * 0.5) * 2.0": lambda a, b, u, s: np.maximum(a, b),
}


def summing(texts):
    lines = "\n".join(f"Y[{i}, ctx.thread] = {text}" for i, text in enumerate(texts))
    return f"""
    @launch(32)
    kernel test(A: tensor<i8>[32, 16], B: tensor<i8>[32, 16], U: tensor<u8>[32, 16], Y: tensor<i32>[C, 32]) {{
      let a = A[ctx.thread, 8 :+ 8]
      let b = B[ctx.thread, 0 :+ 8]
      let u = U[ctx.thread, 0 :+ 8]
      let s = ctx.thread % 10
      {lines}
    }}"""


def test_sums_of_bytes_are_exact(device, data):
    cases = SUMS | PLAIN_SUMS
    a, b = (data.whole((32, 16), "i8", -128, 127) for _ in range(2))
    u, y = data.whole((32, 16), "u8", 0, 255), blank((len(cases), 32), "i32")
    launch(summing(cases), device, a, b, u, y, grid=(1,))
    runs = [run.astype(np.int64) for run in (a[:, 8:], b[:, :8], u[:, :8], np.arange(32)[:, None] % 10)]
    for got, (text, formula) in zip(y, cases.items(), strict=True):
        assert_same(got, formula(*runs).sum(1), text)


@pytest.mark.parametrize("text", SUMS)
def test_sums_of_signed_bytes_become_dp4a(text):
    assert kernel_of(summing([text])).compile(chip="sm_75").ptx.count("dp4a.s32.s32") >= 2


@pytest.mark.parametrize(("dtype", "shift"), [("f16", 0), ("bf16", 1), ("f32", 0), ("f64", 0), ("i32", 3)])
def test_runs_along_either_axis(device, data, dtype, shift):
    source = f"""
    @launch(32)
    kernel test(X: tensor<{dtype}>[M, N], Y: tensor<{dtype}>[32, 8]) {{
      let t = ctx.thread
      let row = X[t, 16 :+ 16]
      store(Y[t, 0 :+ 4], sum(row * X[0 :+ 16, t]), elem(row, 15), elem(X[t :+ 3, 1], 2), sum(X[t, t :+ 5]))
      store(Y[t, 5 :+ 3], 1, 2.0, t)
      store(Y[t, 4 :+ 1], sum(flat(Y)[0, 8 * t + 5 :+ 2]))
    }}"""
    x, y, t = data.whole((34, 40), dtype, shift=shift), blank((32, 8), dtype, shift=shift), np.arange(32)
    launch(source, device, x, y, grid=(1,))
    x = wide(x)
    products, windows = np.diag(x[:32, 16:32] @ x[:16, :32]), [x[i, i : i + 5].sum() for i in t]
    assert_same(y, np.column_stack(np.broadcast_arrays(products, x[:32, 31], x[2:, 1], windows, 3, 1, 2, t)))


def test_an_aligned_run_is_one_access():
    source = """
    @aligned(N = 8)
    kernel test(X: tensor<f16>[M, N], Y: tensor<f32>[M, 4]) {
      let x = sum(X[ctx.block.x, ctx.thread * 8 :+ 8])
      store(Y[ctx.thread, :], x, x, x, x)
    }"""
    ptx = kernel_of(source).compile(chip="sm_80").ptx
    assert (ptx.count("ld.global"), ptx.count("ld.global.nc.v4"), ptx.count("st.global.v4")) == (1, 1, 1)


@pytest.mark.parametrize("bits", [32, 64])
def test_words(device, data, bits):
    source = f"""
    @launch(32) @index_bits({bits})
    kernel test(A: tensor<i8>[32, 8], S: tensor<i32>[32], Y: tensor<i64>[32, 3], B: tensor<u8>[32, 8]) {{
      let t = ctx.thread
      let x = word(A[t, :])
      let y = word(A[t, :], 1)
      store(Y[t, :], y, dp4a(x, y, -5), byteperm(x, y, S[t]))
      store(B[t, :], y, x >> 8 & 0xFFFFFF)
    }}"""
    a, picks = data.whole((32, 8), "i8", -128, 127), data.rng.integers(0, 8, (32, 4))
    y, b, word = blank((32, 3), "i64"), blank((32, 8), "u8"), np.uint32
    launch(source, device, a, guarded(picks @ [1, 16, 256, 4096], "i32"), y, b, grid=(1,))
    assert_same(y[:, 0], a.view(word)[:, 1])
    assert_same(y[:, 1], (wide(a[:, :4]) * a[:, 4:]).sum(1) - 5)
    assert_same(y[:, 2], np.take_along_axis(a, picks, 1).view(word)[:, 0])
    assert_same(b, np.hstack([a[:, 4:], a[:, 1:4], np.zeros((32, 1), np.int8)]))


def test_a_uniform_run_is_stored_once(device):
    source = """
    kernel test(X: tensor<i32>[4]) {
      for i in range(3) { store(X[:], elem(X[:], 3) + 1, elem(X[:], 0), elem(X[:], 1), sum(X[:])) }
    }"""
    x = guarded([1, 2, 3, 4], "i32")
    launch(source, device, x, grid=(1,))
    assert_same(x, [19, 11, 5, 35])


def test_generated_tiles_feed_a_product(device, data):
    source = """
    fn nibbles(row, unit) {
      let packed = word(W[row, k / 2 + unit / 2 * 4 :+ 4])
      packed >> unit % 2 * 4 & 0x0F0F0F0F
    }
    fn ramp(row, unit) = row - 0.5 * unit
    @launch(96)
    kernel test(X: tensor<i8>[16, K], W: tensor<u8>[24, H], Y: tensor<f32>[16, 24]) {
      var acc: tile<i32>[16, 24] = 0
      for k in range(0, K, 32) {
        let w: tile<i8>[24, 32] = generate(nibbles)
        acc += dot_t(X[:, k :+ 32], w)
      }
      let bias: tile<f16>[16, 24] = generate(ramp)
      Y[:, :] = f32(acc) + bias
    }"""
    x, w, y = data.whole((16, 96), "i8"), data.whole((24, 48), "u8", 0, 255), blank((16, 24))
    launch(source, device, x, w, y, grid=(1,))
    words = w.reshape(24, 12, 1, 4)
    unpacked, (row, unit) = np.concatenate([words & 15, words >> 4], 2).reshape(24, 96), np.indices((16, 24))
    assert_same(y, wide(x) @ wide(unpacked).T + row - 0.5 * unit)


def test_a_run_may_start_past_its_row_in_a_dense_tensor(device):
    source = """
    @launch(32)
    kernel test(T: tensor<i8>[G, R, C], Y: tensor<i32>[32], Z: tensor<i32>[H, W]) {
      let t = ctx.thread
      Y[t] = sum(T[0, 0, t * 4 :+ 4]) + elem(T[0, 1, 8 :+ 4], 3)
      store(Z[0, t * 2 :+ 2], t, -t)
    }"""
    table, y, z = np.arange(128, dtype=np.int8).reshape(4, 4, 8), np.zeros(32, np.int32), np.zeros((8, 8), np.int32)
    launch(source, device, table, y, z, grid=(1,))
    assert_same(y, table.reshape(32, 4).sum(1, dtype=np.int32) + 19)
    assert z.reshape(32, 2).tolist() == [[t, -t] for t in range(32)]


@pytest.mark.parametrize(("table", "start"), [(np.zeros((2, 8), np.int8), 16), (np.zeros((2, 9), np.int8)[:, :8], 8)])
def test_a_run_cannot_leave_its_tensor_or_cross_a_gap(table, start):
    source = "kernel test(T: tensor<i8>[R, C], Y: tensor<i32>[1], at: i32) { Y[0] = sum(T[0, at :+ 4]) }"
    with pytest.raises(phobos.KernelError, match="out of bounds"):
        launch(source, "cpu", table, np.zeros(1, np.int32), start)
