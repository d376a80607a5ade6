@autotune(BR in [128, 64], BC in [64, 32, 80])
@launch(2 * BR)
kernel windowed(Q: tensor<bf16>[L, H, 256], K: tensor<bf16>[L, G, 256], V: tensor<bf16>[L, G, 256],
                O: tensor<bf16>[L, H, 256], span: i32, scale: f32) {
  let row = ctx.block.x * BR
  let h = ctx.block.y
  let g = h / (H / G)
  var q: tile<bf16>[BR, 256] = Q[row :+ BR, h, :]
  var top: tile<f32>[BR, 1] = -1e30
  var total: tile<f32>[BR, 1] = 0.0
  var acc: tile<f32>[BR, 256] = 0.0
  for col in range(max(row - span + 1, 0), row + BR, BC) {
    var s = dot_t(q, K[col :+ BC, g, :]) * scale
    s = where(col + iota(-1) <= row + iota(-2) && col + iota(-1) > row + iota(-2) - span, s, -inf)
    online_softmax(acc, top, total, s, V[col :+ BC, g, :])
  }
  O[row :+ BR, h, :] = acc / total
}
