@autotune(THREADS in [256, 1024])
@launch(THREADS)
kernel scan(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  let row = ctx.block.x
  Y[row, :] = transpose(cumsum(transpose(X[row, :])))
}
