// The K largest values of each row, in falling order, and their columns

@const(N = 1024, K = 8)  // the length of a row, and how many to keep; pin them for others
@autotune(ROWS in [4, 16])
@launch(128)
kernel top_k(X: tensor<f32>[M, N], Values: tensor<f32>[M, K], Columns: tensor<i32>[M, K]) {
  let row = ctx.block.x * ROWS
  var x = X[row :+ ROWS, :]

  // A library function with a block writes to its arguments. This one selects
  // the K largest without sorting the rest, and strikes them from `x`.
  topk(Values[row :+ ROWS, :], Columns[row :+ ROWS, :], x)
}
