@autotune(TB in [2, 4], BN in [256, 128])
kernel conv(X: tensor<bf16>[B, H, W, C], K: tensor<bf16>[F, 3, 3, C], Y: tensor<bf16>[B, H, W, F]) {
  let f = ctx.block.x * BN
  let w = ctx.block.y % cdiv(W, 8) * 8
  let h = ctx.block.y / cdiv(W, 8) * 8
  let b = ctx.block.z * TB
  var acc: tile<f32>[TB * 64, BN] = 0.0
  for r in range(3) {
    for s in range(3) {
      for c in range(0, C, 64) {
        let x = reshape(X[b :+ TB, h + r - 1 :+ 8, w + s - 1 :+ 8, c :+ 64], TB * 64, 64)
        acc += dot_t(x, K[f :+ BN, r, s, c :+ 64])
      }
    }
  }
  Y[b :+ TB, h :+ 8, w :+ 8, f :+ BN] = reshape(acc, TB, 8, 8, BN)
}
