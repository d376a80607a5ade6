@autotune(ROWS in [1, 4], THREADS in [128, 256])
@launch(THREADS)
kernel top(X: tensor<f32>[M, N], Values: tensor<f32>[M, 64], Columns: tensor<i32>[M, 64]) {
  let row = ctx.block.x * ROWS
  var x = X[row :+ ROWS, :]
  var values: tile<f32>[ROWS, 64]
  var columns: tile<i32>[ROWS, 64]
  topk(values, columns, x)
  Values[row :+ ROWS, :] = values
  Columns[row :+ ROWS, :] = columns
}
