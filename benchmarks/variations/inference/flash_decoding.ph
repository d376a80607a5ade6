@autotune(BC in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel split(Q: tensor<bf16>[G, 4, 128], K: tensor<bf16>[L, G, 128], V: tensor<bf16>[L, G, 128],
             Parts: tensor<f32>[G, S, 4, 128], LSE: tensor<f32>[G, S, 4, 1], scale: f32) {
  let g = ctx.block.x
  let part = ctx.block.y
  let span = round_up(cdiv(L, S), BC)
  var top: tile<f32>[4, 1] = -1e30
  var total: tile<f32>[4, 1] = 0.0
  var acc: tile<f32>[4, 128] = 0.0
  for t in range(part * span, min(L, (part + 1) * span), BC) {
    var s = where(t + iota(-1) < L, dot_t(Q[g, :, :], K[t :+ BC, g, :]) * scale, -inf)
    online_softmax(acc, top, total, s, V[t :+ BC, g, :])
  }
  Parts[g, part, :, :] = acc / max(total, 1e-30)
  LSE[g, part, :, :] = top + log(total)
}

@launch(128)
kernel combine(Parts: tensor<f32>[G, S, 4, 128], LSE: tensor<f32>[G, S, 4, 1], O: tensor<bf16>[G, 4, 128]) {
  let g = ctx.block.x
  let h = ctx.block.y
  let lse = reshape(LSE[g, :, h, :], S, 1)
  let weight = exp(lse - colmax(lse))
  O[g, h, :] = colsum(weight * reshape(Parts[g, :, h, :], S, 128)) / colsum(weight)
}
