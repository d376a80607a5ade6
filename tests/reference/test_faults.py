"""The bugs that `cpu` finds while a kernel runs."""

import numpy as np
import pytest
from support.checking import run

from phobos.diagnostics import KernelError


def fault(body, grid=(1,)):
    source = (
        f"kernel test(X: tensor<f32>[M, N], I: tensor<i32>[2], n: i32) {{\nvar t: tile<f32>[4, 8] = 0.0\n{body}\n}}"
    )
    with pytest.raises(KernelError) as caught:
        run(source, np.zeros((3, 5), np.float32), np.zeros(2, np.int32), 5, grid=grid)
    assert str(caught.value).startswith("test.ph:3:")
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("X[0, n] = 1.0", "position 5 is out of bounds on axis 1 of `X`, which has size 5, in block (0, 0, 0)"),
        ("I[0] = X[4 - n, 0]", "position -1 is out of bounds on axis 0 of `X`"),
        (
            "X[ctx.thread, 0] = 1.0",
            "position 3 is out of bounds on axis 0 of `X`, which has size 3, in block (0, 0, 0), thread 3",
        ),
        ("X[0, 0] = t[n, 0]", "position 5 is out of bounds on axis 0 of `t`, which has size 4"),
        ("t[:, n :+ 4] = 1.0", "position 5 to 8 is out of bounds on axis 1 of `t`, which has size 8"),
        ("let v = X[0 :+ 2, 0 :+ 2]; v[0, n - 3] = 1.0", "on axis 1 of `v`, which has size 2"),
        ("let w = window(X[0, 1 : n - 2]); I[0] = w[2]", "on axis 1 of `w`, which has size 2"),
        ("I[0] = sum(X[0, 2 :+ 4])", "position 5 is out of bounds on axis 1 of `X`"),
        ("store(I[1 :+ 2], 1, 2)", "position 2 is out of bounds on axis 0 of `I`"),
        ("X[0, 0 :+ 8] = gather(I, iota(1) + i32(t[0, :]))", "position 2 is out of bounds in `I`"),
        ("atomic_add(X, 15, 1.0)", "position 3 is out of bounds on axis 0 of `X`"),
        ("for i in range(0, 4, n - 5) { I[0] = i }", "step must be positive, and this one is 0"),
        ("for i in range(4, 0, -n) { I[0] = i }", "this one is -5 (only a constant step may count down)"),
        ("for i in range(4, 0, -n) { if I[0] > 0 { break } }", "step must be positive, and this one is -5"),
        ("assert(ctx.thread != 9)", "assertion `ctx.thread != 9` failed, in block (0, 0, 0), thread 9"),
    ],
)
def test_faults(body, message):
    assert message in fault(body)


@pytest.mark.parametrize(
    "body", ["while true {}", "while load_acquire(I, 0) == 0 {}", "if ctx.block.x > 0 { grid_barrier(I) }"]
)
def test_a_wait_that_cannot_end_is_a_deadlock(body):
    assert "deadlock" in fault(body, grid=(3,))


def test_threads_that_a_branch_leaves_out_cause_no_fault():
    x = np.arange(5, dtype=np.float32)
    run("kernel test(X: tensor<f32>[N]) { if ctx.thread < N { X[ctx.thread] += X[ctx.thread] } }", x)
    assert x.tolist() == [0, 2, 4, 6, 8]


def test_a_long_wait_that_counts_is_no_deadlock():
    flags = np.zeros(2, np.int32)
    run(
        "kernel test(F: tensor<i32>[2]) { var k = 0; while load_acquire(F, 0) == 0 && k < 500 { k += 1 }; F[1] = k }",
        flags,
    )
    assert flags[1] == 500
