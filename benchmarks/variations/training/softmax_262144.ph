@autotune(THREADS in [128, 512])
@launch(THREADS)
kernel parts(X: tensor<f32>[M, N], Lse: tensor<f32>[M, P]) {
  let row = ctx.block.y
  let x = window(X[row, :], -inf)
  var part = x[0, ctx.block.x * 8192 :+ 8192]
  var lse: tile<f32>[1, 1]
  logsumexp(lse, part)
  Lse[row, ctx.block.x :+ 1] = lse
}

@autotune(TILE in [2048, 8192])
kernel finish(X: tensor<f32>[M, N], Lse: tensor<f32>[M, P], Y: tensor<f32>[M, N]) {
  let row = ctx.block.y
  let at = ctx.block.x * TILE
  var lse: tile<f32>[1, 1]
  logsumexp(lse, Lse[row, :])
  Y[row, at :+ TILE] = exp(X[row, at :+ TILE] - lse)
}
