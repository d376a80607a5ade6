@tensorcore(tf32)
@autotune(BF in [128, 64], TW in [128, 64])
kernel conv(X: tensor<f32>[B, C, H, W], K: tensor<f32>[3, 3, F, C], Y: tensor<f32>[B, F, H, W]) {
  let w = ctx.block.x % cdiv(W, TW) * TW
  let f = ctx.block.x / cdiv(W, TW) * BF
  let h = ctx.block.y
  let b = ctx.block.z
  var acc: tile<f32>[BF, TW] = 0.0
  for r in range(3) {
    for s in range(3) {
      for c in range(0, C, 32) {
        acc += dot(K[r, s, f :+ BF, c :+ 32], X[b, c :+ 32, h + r - 1, w + s - 1 :+ TW])
      }
    }
  }
  Y[b, f :+ BF, h, w :+ TW] = acc
}
