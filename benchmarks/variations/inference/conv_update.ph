@autotune(BD in [256, 1024], THREADS in [128, 256])
@launch(THREADS)
kernel conv_update(X: tensor<bf16>[B, D], W: tensor<bf16>[D, 4], Bias: tensor<bf16>[D, 1], From: tensor<i32>[B], To: tensor<i32>[B],
                   State: tensor<bf16>[SLOTS, D, 3], Y: tensor<bf16>[B, D]) {
  let d = ctx.block.x * BD
  let b = ctx.block.y
  var taps: tile<f32>[BD, 4]
  taps[:, 0 :+ 3] = State[From[b], d :+ BD, :]
  taps[:, 3 :+ 1] = transpose(X[b, d :+ BD])
  State[To[b], d :+ BD, :] = taps[:, 1 :+ 3]
  Y[b, d :+ BD] = transpose(silu(rowsum(taps * W[d :+ BD, :]) + Bias[d :+ BD, :]))
}
