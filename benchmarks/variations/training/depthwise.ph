@autotune(TH in [2, 8], TW in [8, 16])
kernel depthwise(X: tensor<bf16>[B, H, W, 128], K: tensor<bf16>[3, 3, 128], Y: tensor<bf16>[B, H, W, 128]) {
  let w = ctx.block.x * TW
  let h = ctx.block.y * TH
  let b = ctx.block.z
  var acc: tile<f32>[TH, TW, 128] = 0.0
  for<unroll 3> r in range(3) {
    for<unroll 3> s in range(3) {
      acc += f32(X[b, h + r - 1 :+ TH, w + s - 1 :+ TW, :]) * K[r, s, :]
    }
  }
  Y[b, h :+ TH, w :+ TW, :] = acc
}
