@autotune(ROWS in [1, 8], THREADS in [128, 256])
@launch(THREADS)
kernel hadamard(X: tensor<bf16>[M, 64, 64], Y: tensor<bf16>[M, 64, 64]) {
  let h: tile<bf16>[64, 64] = where(popcount(iota(0) & iota(1)) & 1 == 0, 0.125, -0.125)
  for r in range(ctx.block.x * ROWS, (ctx.block.x + 1) * ROWS) {
    Y[r, :, :] = dot(bf16(dot(h, X[r, :, :])), h)
  }
}
