@autotune(STEP in [512, 1024], THREADS in [512, 1024])
@launch(THREADS)
kernel norm(X: tensor<bf16>[B, C, S], w: tensor<f32>[C, 1], bias: tensor<f32>[C, 1], Y: tensor<bf16>[B, C, S]) {
  let c = ctx.block.x * 16
  let b = ctx.block.y
  var s1: tile<f32>[16, STEP] = 0.0
  var s2: tile<f32>[16, STEP] = 0.0
  for s in range(0, S, STEP) {
    let x = f32(X[b, c :+ 16, s :+ STEP])
    s1 += x
    s2 += x * x
  }
  let mean = colsum(rowsum(s1)) / (16 * S)
  let rstd = rsqrt(colsum(rowsum(s2)) / (16 * S) - mean * mean + 1e-5)
  for s in range(0, S, STEP) {
    Y[b, c :+ 16, s :+ STEP] = silu((X[b, c :+ 16, s :+ STEP] - mean) * rstd * w[c :+ 16, :] + bias[c :+ 16, :])
  }
}
