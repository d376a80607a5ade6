"""Kernels and helpers that several tests of the runtime use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import phobos

ROOT = Path(__file__).parents[2]

TEXT = """
@autotune(TILE in [64, 256]) @launch(32)
kernel saxpy(x: tensor<f32>[N], y: tensor<f32>[N], out: tensor<f32>[N], alpha: f32) {
  let at = ctx.block.x * TILE
  out[at :+ TILE] = alpha * x[at :+ TILE] + y[at :+ TILE]
}

@autotune(TILE in [32, 256]) @launch(32)
kernel bump(X: tensor<f32>[N]) {
  X[ctx.block.x * TILE :+ TILE] += 1.0
}

@autotune(R in [8, 16]) @launch(32)
kernel double(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  let m = ctx.block.x * R
  let n = ctx.block.y * 32
  Y[m :+ R, n :+ 32] = 2.0 * X[m :+ R, n :+ 32]
}

@launch(32)
kernel count(X: tensor<i32>[3]) {
  if ctx.block.x + ctx.block.y + ctx.block.z == 0 {
    X[0] = ctx.blocks.x; X[1] = ctx.blocks.y; X[2] = ctx.blocks.z
  }
}

@launch(32)
kernel keep(X: tensor<i64>[1], n: i64) {
  X[0] = n
}

@types(T in [f16, f32]) @tensorcore @autotune(BN in [64, 128]) @launch(128)
kernel product(A: tensor<T>[M, K], B: tensor<T>[K, N], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * 64
  let n = ctx.block.y * BN
  var total: tile<f32>[64, BN] = 0.0
  for k in range(0, K, 32) {
    total += dot(A[m :+ 64, k :+ 32], B[k :+ 32, n :+ BN])
  }
  C[m :+ 64, n :+ BN] = total
}
"""

COPY = """
kernel copy(X: tensor<f32>[N], Y: tensor<f32>[N]) {
  let at = ctx.block.x * 256
  Y[at :+ 256] = X[at :+ 256]
}"""

# Its workspace is as large as its arguments, and it has no grid barrier.
THROUGH_SCRATCH = """
@persistent(1) @global(S)
kernel copy(X: tensor<f32>[N], Y: tensor<f32>[N]) {
  var S: tensor<f32>[N]
  S[0 :+ 256] = X[0 :+ 256]
  Y[0 :+ 256] = S[0 :+ 256]
}"""

OUTPUTS = """
@launch(32)
kernel split(Low: tensor<f32>[N], X: tensor<f32>[N], bound: f32, High: tensor<i32>[N]) {
  let at = ctx.block.x * 64
  Low[at :+ 64] = min(X[at :+ 64], bound)
  High[at :+ 64] = where(X[at :+ 64] > bound, 1, 0)
}

@launch(32)
kernel step(X: tensor<f32>[N], Y: tensor<f32>[N], State: tensor<f32>[N]) {
  let at = ctx.block.x * 64
  State[at :+ 64] += X[at :+ 64]
  Y[at :+ 64] = 2.0 * State[at :+ 64]
}

@launch(32)
kernel histogram(X: tensor<i32>[N], Counts: tensor<i32>[BINS]) { atomic_add(Counts, X[ctx.block.x], 1) }

@launch(32)
kernel ticket(X: tensor<i32>[N], Next: tensor<i32>[1], Y: tensor<i32>[N]) {
  Y[ctx.block.x] = X[ctx.block.x] * 0 + min(atomic_add(Next, 0, 1), 0)
}

@types(T in [f16, f32], U in [f32, i32]) @launch(32)
kernel total(X: tensor<T>[M, D], Same: tensor<T>[M, 1], Other: tensor<U>[M, 1]) {
  Same[ctx.block.x, :] = rowsum(X[ctx.block.x, :])
  Other[ctx.block.x, :] = U(rowsum(X[ctx.block.x, :]))
}

@launch(32)
kernel ramp(Y: tensor<i32>[N], first: i32) { Y[ctx.block.x] = first + i32(ctx.block.x) }
"""


def fresh():
    """New kernel objects, which remember nothing that is not on disk."""
    return phobos.parse(TEXT, "kernels.ph")


def start_python(script, *args, **environment):
    """Another process, in which `runtime.sources` can be imported."""
    path = os.pathsep.join([str(ROOT / "tests"), *map(os.path.abspath, sys.path)])
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    settings = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen(command, env=settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
