"""What per-thread code, atomics and debugging compile to is legal on every chip, and is real MLIR."""

import shutil
import subprocess

import pytest
from support.checking import checked
from support.launching import kernel_of
from support.ptxas import assemble

from phobos.ir.text import tile_text
from phobos.target import TARGETS

EVERYTHING = """
@persistent @launch(64)
kernel test(B: tensor<i8>[M, 16], I: tensor<i32>[N], F: tensor<f32>[N], D: tensor<f64>[N], H: tensor<bf16>[N]) {
  var T: tensor<f32>[N]
  var counts: tile<i32>[4] = 0
  var sums: tile<f32>[4] = 0.0
  let t = ctx.thread
  let run = B[t, :]
  store(B[t, 0 :+ 8], byteperm(word(run), word(run, 1), I[t]), sum(run * run))
  store(B[t, 8 :+ 2], elem(run, 3), 1)
  D[t] = shfl<up 1, width 8>(D[t]) + shfl<from t>(H[t]) + sum<over ctx.thread>(D[t])
  if any<over ctx.lane>(t == I[0]) && all<over ctx.thread>(t < N) { print("seen", t, F[t], D[t]) }
  assert(I[t] >= 0)
  assert(N > 0)
  T[t] = fetch_add(F, t, 1.0) + fetch_max(F, t, F[0]) + fetch_add(counts, t % 4, 1) + fetch_max(sums, t % 4, F[t])
  fetch_add(sums, t % 4, 1.0)
  fetch_max(counts, t % 4, t)
  fetch_max(I, t, t)
  atomic_add(F, 0, 1.0)
  store_release(I, 0, atomic_add(I, 1, 1) + atomic_cas(I, 2, 0, 1) + load_acquire(I, 3))
  grid_barrier()
  F[0 :+ 4] = T[0 :+ 4] + sums + counts + atomic_add(F, 1, 1.0)
}"""


@pytest.mark.parametrize("chip", TARGETS)
def test_ptxas_takes_it(chip):
    assert assemble(kernel_of(EVERYTHING).compile(chip=chip).ptx, chip) == []


def test_mlir_opt_reads_it():
    if not (tool := shutil.which("mlir-opt-22") or shutil.which("mlir-opt")):
        pytest.skip("mlir-opt is not installed")
    text = tile_text([checked(EVERYTHING)], "sm_80", generic=True)
    done = subprocess.run([tool, "--allow-unregistered-dialect"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tile.grid_barrier" in done.stdout
