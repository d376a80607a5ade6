@autotune(STEP in [1024, 4096], THREADS in [256, 512])
@launch(THREADS)
kernel by_expert(Ids: tensor<i32>[R, 1], Order: tensor<i32>[R, 1], Starts: tensor<i32>[E, 1]) {
  let e = ctx.block.x
  let ids = window(Ids[:, :], 0x7fffffff)
  var at: tile<i32>[1, 1] = 0
  for i in range(0, R, STEP) {
    at += colsum(where(ids[i :+ STEP, :] < e, 1, 0))
  }
  Starts[e, :] = at
  for i in range(0, R, STEP) {
    let mine = where(ids[i :+ STEP, :] == e, 1, 0)
    let places = where(mine == 1, at + cumsum(mine) - 1, -1)
    Order[pick(places), :] = i + iota(0)
    at += colsum(mine)
  }
}
