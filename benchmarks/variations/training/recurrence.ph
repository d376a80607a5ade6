@autotune(BD in [64, 128], U in [8, 32])
@launch(BD)
kernel scan(A: tensor<f32>[B, T, D], X: tensor<f32>[B, T, D], H: tensor<f32>[B, T, D]) {
  let d = ctx.block.x * BD
  let b = ctx.block.y
  var h: tile<f32>[BD] = 0.0
  for<unroll U> t in range(T) {
    h = A[b, t, d :+ BD] * h + X[b, t, d :+ BD]
    H[b, t, d :+ BD] = h
  }
}
