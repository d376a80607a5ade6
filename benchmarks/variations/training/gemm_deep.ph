@autotune(BM in [64, 16], BN in [64, 32], BK in [64, 256])
@launch(128)
kernel gemm(A: tensor<bf16>[M, K], B: tensor<bf16>[N, K], C: tensor<bf16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) { acc += dot_t(A[m :+ BM, k :+ BK], B[n :+ BN, k :+ BK]) }
  C[m :+ BM, n :+ BN] = acc
}
