@const(KEEP = 50, CHUNK = 4096)
@autotune(THREADS in [128, 256, 32])
@launch(THREADS)
kernel chunk_top(Logits: tensor<f32>[B, V], Values: tensor<f32>[B, C, KEEP], Ids: tensor<i32>[B, C, KEEP]) {
  let c = ctx.block.x
  let b = ctx.block.y
  let logits = window(Logits[b, :], -inf)
  var x = logits[:, c * CHUNK :+ CHUNK]
  var values: tile<f32>[1, KEEP]
  var ids: tile<i32>[1, KEEP]
  topk(values, ids, x)
  Values[b, c, :] = values
  Ids[b, c, :] = ids + c * CHUNK
}

@const(KEEP = 50)
@autotune(THREADS in [128, 32])
@launch(THREADS)
kernel draw(Values: tensor<f32>[B, ALL], Ids: tensor<i32>[B, ALL], Coins: tensor<f32>[B, 1], Tokens: tensor<i32>[B, 1], top_p: f32) {
  let b = ctx.block.x
  var x = Values[b, :]
  var p: tile<f32>[1, KEEP]
  var places: tile<i32>[1, KEEP]
  topk(p, places, x)
  softmax(p)
  let sums = transpose(cumsum(transpose(p)))
  let mass = rowsum(where(sums - p < top_p, p, 0.0))
  let chosen = rowsum(where(sums < Coins[b, :] * mass, 1, 0))
  Tokens[b, :] = gather(Ids[b, :], gather(places, chosen))
}
