@autotune(BM in [128, 192, 256])
@launch(2 * BM)
kernel blockwise(A: tensor<f8e4m3>[M, K], W: tensor<f8e4m3>[N, K], AS: tensor<f32>[M, KB], WS: tensor<f32>[NB, KB],
                 C: tensor<bf16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * 128
  var acc: tile<f32>[BM, 128] = 0.0
  for k in range(KB) {
    acc += dot_t(A[m :+ BM, k * 128 :+ 128], W[n :+ 128, k * 128 :+ 128]) * (AS[m :+ BM, k] * WS[ctx.block.y, k])
  }
  C[m :+ BM, n :+ 128] = acc
}
