@const(BM = 8)
@autotune(BN in [32, 16, 64], BK in [128, 256])
@launch(128)
kernel skinny(X: tensor<bf16>[M, K], W: tensor<bf16>[N, K], Y: tensor<bf16>[M, N]) {
  let n = ctx.block.x * BN
  let m = ctx.block.y * BM
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) {
    acc += dot_t(X[m :+ BM, k :+ BK], W[n :+ BN, k :+ BK])
  }
  Y[m :+ BM, n :+ BN] = acc
}
