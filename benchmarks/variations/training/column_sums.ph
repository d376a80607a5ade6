@autotune(BM in [16, 64], BN in [128, 256])
kernel sums(X: tensor<bf16>[M, N], S: tensor<f32>[N]) {
  let n = ctx.block.x * BN
  let m = ctx.block.y * 1024
  var total: tile<f32>[BM, BN] = 0.0
  for i in range(m, m + 1024, BM) { total += X[i :+ BM, n :+ BN] }
  atomic_add(S[n :+ BN], colsum(total))
}
