@autotune(BM in [128, 64], BN in [128, 64], BK in [16, 32])
kernel gemm(A: tensor<f64>[M, K], B: tensor<f64>[K, N], C: tensor<f64>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<f64>[BM, BN] = 0.0
  for k in range(0, K, BK) { acc += dot(A[m :+ BM, k :+ BK], B[k :+ BK, n :+ BN]) }
  C[m :+ BM, n :+ BN] = acc
}
