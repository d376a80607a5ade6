@const(BM = 16)
@autotune(BN in [64, 128, 32], THREADS in [128, 256])
@launch(THREADS)
kernel w4a16(X: tensor<bf16>[M, K], W: tensor<i32>[WORDS, N], Scales: tensor<bf16>[GROUPS, N],
             Zeros: tensor<u8>[GROUPS, N], Y: tensor<bf16>[M, N]) {
  let n = ctx.block.x * BN
  let m = ctx.block.y * BM
  var acc: tile<f32>[BM, BN] = 0.0
  for g in range(GROUPS) {
    let q: tile<i32>[16, 8, BN] = reshape(W[g * 16 :+ 16, n :+ BN], 16, 1, BN) >> 4 * iota(1) & 15
    let w = bf16(reshape(q, 128, BN) - i32(Zeros[g, n :+ BN])) * Scales[g, n :+ BN]
    acc += dot(X[m :+ BM, g * 128 :+ 128], w)
  }
  Y[m :+ BM, n :+ BN] = acc
}
