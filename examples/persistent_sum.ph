// The sum of a vector, in two stages and one launch
//
// `@persistent` starts exactly as many blocks as the GPU holds at once, so they
// can wait for each other. The order of the sum is fixed, as atomics would not have it.

@persistent
@autotune(TILE in [2048, 8192])
kernel persistent_sum(X: tensor<f32>[N], total: tensor<f32>[1]) {
  // Scratch in device memory, which the launcher allocates and all blocks share.
  var Parts: tensor<f32>[ctx.blocks.x]

  var mine: tile<f32>[TILE] = 0.0
  for at in range(ctx.block.x * TILE, N, ctx.blocks.x * TILE) {
    mine += X[at :+ TILE]
  }
  Parts[ctx.block.x :+ 1] = rowsum(mine)

  // With a constant grid, as in `@persistent(132)`, the compiler would place this itself.
  grid_barrier()

  if ctx.block.x == 0 {
    var part = 0.0
    for block in range(ctx.thread, ctx.blocks.x, ctx.threads) { part += Parts[block] }
    total[0] = sum<over ctx.thread>(part)
  }
}
