@autotune(THREADS in [256, 1024], U in [4, 8])
@launch(THREADS)
kernel histogram(X: tensor<f32>[N], Counts: tensor<i32>[1024]) {
  var counts: tile<i32>[1024] = 0
  for<unroll U> i in range(ctx.block.x * ctx.threads + ctx.thread, N, ctx.blocks.x * ctx.threads) {
    fetch_add(counts, clamp(i32((X[i] + 8.0) * 64.0), 0, 1023), 1)
  }
  barrier()
  atomic_add(Counts[:], counts)
}
