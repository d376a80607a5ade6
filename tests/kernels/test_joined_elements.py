"""A thread's accesses to neighbouring elements become vectors."""

import re

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import kernel_of


def run(body, dtype, device, x, y):
    source = f"""@launch(32) kernel test(X: tensor<{dtype}>[N, 8], Y: tensor<{dtype}>[N, 8]) {{
      let i = ctx.thread
      if i >= N {{ return }}
      {body}
    }}"""
    plan = kernel_of(source).prepare(x, y, device=device, tune=False)
    plan(x, y)
    return plan


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "loads"), [("f32", 2), ("bf16", 1), ("i8", 1)])
def test_a_row_is_reversed_in_vectors(device, data, dtype, loads):
    x = data.whole((30, 8), dtype)
    y = blank(x.shape, x.dtype)
    plan = run("for<const> k in range(8) { Y[i, 7 - k] = X[i, k] }", dtype, device, x, y)
    assert_same(y, x[:, ::-1])
    assert device == "cpu" or [len(re.findall(rf"{way}\.global", plan.ptx)) for way in ("ld", "st")] == [loads] * 2


@pytest.mark.sampled
def test_a_write_stays_before_a_read_and_a_later_write(device, data):
    x, y = data.whole((30, 8), "f32"), np.zeros((30, 8), np.float32)
    body = """Y[i, 0] = X[i, 1]; Y[i, 1] = Y[i, 0] + X[i, 2]
      Y[i, 2] = 1.0; Y[i, N - 28] = 2.0; Y[i, 3] = 3.0; Y[i, 4] = 4.0; Y[i, 4] = 5.0; Y[i, 5] = 6.0"""
    run(body, "f32", device, x, y)
    assert_same(y, np.c_[x[:, 1], x[:, 1] + x[:, 2], np.tile(np.float32([2, 3, 5, 6, 0, 0]), (30, 1))])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("size", "start"),
    [
        (1000, -256),
        pytest.param(1000, 2**31 - 128, marks=pytest.mark.thorough),
        pytest.param(1001, 0, marks=pytest.mark.thorough),
    ],
)
def test_ids_that_count_up_move_as_vectors(device, data, size, start):
    source = """@launch(32) kernel test(X: tensor<bf16>[N], start: i32, Y: tensor<bf16>[N]) {
      let i = start / 128 * 128 + ctx.block.x * 512 + arange(512)
      Y[pick(i)] = X[pick(i)] + X[pick(where((i & 63) < 32, i + 32, i - 32))] + X[pick(i + 1)]
    }"""
    x = data.whole(size, "bf16")
    y, padded, i = np.zeros_like(x), np.pad(x.astype(np.float32), (0, 64)), np.arange(size)
    plan = kernel_of(source).prepare(x, start, y, grid=(3,), device=device, tune=False)
    plan(x, start, y)
    assert_same(y, ((padded[i] + padded[i ^ 32] + padded[i + 1]) * (start <= 0)).astype(x.dtype))
    if device != "cpu":  # a length that no vector divides keeps single elements for its end
        assert len(re.findall(r"global(\.nc)?\.v4", plan.ptx)) == (8 if size == 1000 else 6)
        assert bool(re.search(r"global(\.nc)?\.u16", plan.ptx)) == (size == 1001)


def test_a_thread_reads_before_its_exact_divisions():
    source = """kernel test(X: tensor<f32>[N, 3], Y: tensor<f32>[N]) {
      let i = ctx.thread
      Y[i] = X[i, 0] / X[i, 1] / X[i, 2]
    }"""
    ptx = kernel_of(source).compile(chip="sm_80").ptx
    assert ptx.rindex("ld.global") < ptx.index("div.rn")
