// Sorts and selections. sorts.py has the sizes and the answers.

@autotune(THREADS in [64, 32, 128])
@launch(THREADS)
kernel sorted_rows(X: tensor<f32>[M, N], Y: tensor<f32>[M, N], Columns: tensor<i32>[M, N]) {
  let row = ctx.block.x
  Y[row, :] = sort(X[row, :])
  Columns[row, :] = argsort(X[row, :])
}

@autotune(THREADS in [128, 256])
@launch(THREADS)
kernel top_of_rows(X: tensor<f32>[M, N], Values: tensor<f32>[M, K], Columns: tensor<i32>[M, K]) {
  let row = ctx.block.x
  var x = X[row, :]
  topk(Values[row, :], Columns[row, :], x)
}

// A row that no CTA can hold, so the compiler writes a loop.
@autotune(THREADS in [512, 1024])
@launch(THREADS)
kernel top_of_long_rows(X: tensor<f32>[M, N], Values: tensor<f32>[M, K], Columns: tensor<i32>[M, K]) {
  let row = ctx.block.x
  var x = X[row, :]
  topk(Values[row, :], Columns[row, :], x)
}

// That loop by hand, for any N: each chunk is merged with the best so far.
@const(K = 50, CHUNK = 16384)
@autotune(THREADS in [512, 1024])
@launch(THREADS)
kernel top_by_merging(X: tensor<f32>[M, N], Values: tensor<f32>[M, K], Columns: tensor<i32>[M, K]) {
  let row = ctx.block.x
  let line = window(X[row, :], -inf)
  var best: tile<f32>[1, K] = -inf
  var columns: tile<i32>[1, K] = 0
  for at in range(0, N, CHUNK) {
    var chunk = line[:, at :+ CHUNK]
    var top: tile<f32>[1, K]
    var places: tile<i32>[1, K]
    topk(top, places, chunk)
    let candidates = concat<axis 1>(columns, at + places)
    var both = concat<axis 1>(best, top)
    topk(best, places, both)
    columns = take(candidates, places)
  }
  Values[row, :] = best
  Columns[row, :] = columns
}

// Few rows leave most SMs idle. So here all CTAs share out the chunks, and then the rows.
@const(K = 50)
@autotune(CHUNK in [8192, 4096])
@launch(CHUNK / 32, 16384 / CHUNK)
@persistent
kernel top_in_two_stages(X: tensor<f32>[M, N], Values: tensor<f32>[M, K], Columns: tensor<i32>[M, K]) {
  var Tops: tensor<f32>[M, cdiv(N, CHUNK) * K]
  var Places: tensor<i32>[M, cdiv(N, CHUNK) * K]
  let chunks = cdiv(N, CHUNK)
  var places: tile<i32>[1, K]
  for unit in range(ctx.block.x, M * chunks, ctx.blocks.x) {
    let (row, c) = (unit / chunks, unit % chunks)
    let line = window(X[row, :], -inf)
    var chunk = line[:, c * CHUNK :+ CHUNK]
    topk(Tops[row, c * K :+ K], places, chunk)
    Places[row, c * K :+ K] = c * CHUNK + places
  }
  grid_barrier()
  for row in range(ctx.block.x, M, ctx.blocks.x) {
    var tops = Tops[row, 0 :+ chunks * K]
    topk(Values[row, :], places, tops)
    Columns[row, :] = Places[row, pick(places)]
  }
}
