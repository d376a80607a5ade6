@autotune(BC in [128, 64])
@launch(256)
kernel sparse(Q: tensor<bf16>[L, H, 128], K: tensor<bf16>[L, H, 128], V: tensor<bf16>[L, H, 128],
              Blocks: tensor<i32>[H, ROWS, MOST], Counts: tensor<i32>[H, ROWS], O: tensor<bf16>[L, H, 128], scale: f32) {
  let r = ctx.block.x
  let h = ctx.block.y
  var q: tile<bf16>[128, 128] = Q[r * 128 :+ 128, h, :]
  var top: tile<f32>[128, 1] = -inf
  var total: tile<f32>[128, 1] = 0.0
  var acc: tile<f32>[128, 128] = 0.0
  for at in range(0, Counts[h, r] * 128, BC) {
    let col = Blocks[h, r, at / 128] * 128 + at % 128
    var s = dot_t(q, K[col :+ BC, h, :]) * scale
    online_softmax(acc, top, total, s, V[col :+ BC, h, :])
  }
  O[r * 128 :+ 128, h, :] = acc / total
}
