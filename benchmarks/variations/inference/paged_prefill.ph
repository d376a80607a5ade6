@autotune(BR in [128, 64], BC in [128, 64])
@launch(2 * BR)
kernel paged_prefill(Q: tensor<bf16>[T, H, 128], K: tensor<bf16>[PAGES, 16, G, 128], V: tensor<bf16>[PAGES, 16, G, 128],
                     Table: tensor<i32>[P], O: tensor<bf16>[T, H, 128], past: i32, scale: f32) {
  let row = ctx.block.x * BR
  let h = ctx.block.y
  let g = h / (H / G)
  var q: tile<bf16>[BR, 128] = Q[row :+ BR, h, :]
  var top: tile<f32>[BR, 1] = -inf
  var total: tile<f32>[BR, 1] = 0.0
  var acc: tile<f32>[BR, 128] = 0.0
  for col in range(0, past + row + BR, BC) {
    let pages = Table[col / 16 :+ BC / 16]
    var s = dot_t(q, reshape(K[pick(pages), :, g, :], BC, 128)) * scale
    causal_mask(s, past + row, col)
    online_softmax(acc, top, total, s, reshape(V[pick(pages), :, g, :], BC, 128))
  }
  O[row :+ BR, h, :] = acc / total
}
