"""`print` and `assert`."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded
from support.launching import launch

import phobos


def printed(capfd):
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)  # the driver prints through C's own buffer
    return sorted(capfd.readouterr().out.splitlines())


def test_print_shows_scalars_once_and_per_thread(device, capfd):
    source = """
    @launch(64)
    kernel test(X: tensor<f16>[2], wide: f64) {
      print("100%", X[ctx.block.y], -7, wide, ctx.block.y == 1)
      if ctx.lane == 3 && ctx.block.y == 0 { print("warp", ctx.warp) }
    }"""
    launch(source, device, guarded([1.5, -np.inf], "f16"), 0.1, grid=(1, 2))
    assert printed(capfd) == [
        "block (0, 0, 0) thread 35: warp 1",
        "block (0, 0, 0) thread 3: warp 0",
        "block (0, 0, 0): 100% 1.5 -7 0.1 0",
        "block (0, 1, 0): 100% -inf -7 0.1 1",
    ]


def test_print_shows_a_tile_in_lines(device, capfd):
    source = """
    @launch(64)
    kernel test(X: tensor<i8>[2, 18]) {
      var x = X[:, :]
      print("x", x)
      print(rowmax(x) * 0.5)
    }"""
    launch(source, device, guarded(np.arange(36).reshape(2, 18), "i8"), grid=(1,))
    assert [line.removeprefix("block (0, 0, 0): ") for line in printed(capfd)] == [
        "rowmax(x) * 0.5[0, 0:] 8.5",
        "rowmax(x) * 0.5[1, 0:] 17.5",
        "x[0, 0:] " + " ".join(map(str, range(16))),
        "x[0, 16:] 16 17",
        "x[1, 0:] " + " ".join(map(str, range(18, 34))),
        "x[1, 16:] 34 35",
    ]


ASSERTING = """@launch(64)
kernel test(X: tensor<f32>[3, 64], Y: tensor<f32>[1], n: i32) {
  assert(n > 0)
  assert(X[0, ctx.thread] != 1.0, "a one")
  assert(X[:, :] < 9.0)
  Y[0] = n
}"""
FAILURES = [(0, 0, 3, "n > 0"), (1, 1, 4, "a one"), (1, 9, 5, "< 9.0")]


def test_asserts_that_hold_change_nothing(device):
    y = blank(1)
    launch(ASSERTING, device, guarded(np.zeros((3, 64)), "f32"), y, 5, grid=(1,))
    assert_same(y, 5)


@pytest.mark.on("cpu", "sim")
@pytest.mark.parametrize(("n", "element", "line", "text"), FAILURES)
def test_a_failed_assert_gives_its_line(device, n, element, line, text):
    x, y = guarded(np.zeros((3, 64)), "f32"), blank(1)
    x[0, 41] = element
    with pytest.raises(phobos.KernelError, match=f"<string>:{line}") as failure:
        launch(ASSERTING, device, x, y, n, grid=(1,))
    assert text in str(failure.value)


@pytest.mark.on("cuda")
def test_a_failed_assert_on_the_gpu_gives_its_line(device, tmp_path):
    """In a process of its own, as the failure ends the process's use of the GPU."""
    (tmp_path / "failing.ph").write_text(ASSERTING)
    command = [sys.executable, "-m", "phobos", "run", tmp_path / "failing.ph", "n=0", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "failing.ph:3" in done.stdout + done.stderr
