// Kernels with no dot, as a user of Triton or CUDA would first write them: rows in several passes, and per-thread code.

@autotune(BN in [1024, 2048], THREADS in [128, 256])
@launch(THREADS)
kernel norm_in_passes(X: tensor<f16>[M, N], W: tensor<f16>[N], B: tensor<f16>[N], Y: tensor<f16>[M, N]) {
  let row = ctx.block.x
  var sums: tile<f32>[1, BN] = 0.0
  for n in range(0, N, BN) {
    sums += f32(X[row, n :+ BN])
  }
  let mean = rowsum(sums) / f32(N)
  var squares: tile<f32>[1, BN] = 0.0
  for n in range(0, N, BN) {
    let centred = where(n + iota(1) < N, f32(X[row, n :+ BN]) - mean, 0.0)
    squares += centred * centred
  }
  let scale = rsqrt(rowsum(squares) / f32(N) + 1.0e-5)
  for n in range(0, N, BN) {
    Y[row, n :+ BN] = (f32(X[row, n :+ BN]) - mean) * scale * f32(W[n :+ BN]) + f32(B[n :+ BN])
  }
}

@autotune(BV in [4096, 8192], THREADS in [256, 512])
@launch(THREADS)
kernel log_probabilities(X: tensor<bf16>[B, V], Y: tensor<bf16>[B, V]) {
  let row = ctx.block.x
  var top: tile<f32>[1, 1] = -inf
  var total: tile<f32>[1, 1] = 0.0
  for v in range(0, V, BV) {
    let x = where(v + iota(1) < V, f32(X[row, v :+ BV]), -inf)
    let higher = max(top, rowmax(x))
    total = total * exp(top - higher) + rowsum(exp(x - higher))
    top = higher
  }
  for v in range(0, V, BV) {
    Y[row, v :+ BV] = f32(X[row, v :+ BV]) - (top + log(total))
  }
}

@autotune(THREADS in [256, 512])
@launch(THREADS)
kernel thread_scale(X: tensor<f32>[N], Y: tensor<f32>[N]) {
  let i = ctx.block.x * THREADS + ctx.thread
  if i < N { Y[i] = 2.0 * X[i] + 1.0 }
}

@autotune(THREADS in [256, 512])
@launch(THREADS)
kernel thread_stencil(U: tensor<f32>[H, W], V: tensor<f32>[H, W]) {
  let x = ctx.block.x * 32 + ctx.thread % 32
  let y = ctx.block.y * (THREADS / 32) + ctx.thread / 32
  if x >= W || y >= H { return }
  V[y, x] = 0.25 * (U[max(y - 1, 0), x] + U[min(y + 1, H - 1), x] + U[y, max(x - 1, 0)] + U[y, min(x + 1, W - 1)])
}
