@autotune(BR in [128, 64], BC in [64, 128])
@launch(2 * BR)
kernel attend(Q: tensor<bf16>[B, H, L, 128], K: tensor<bf16>[B, H, L, 128], V: tensor<bf16>[B, H, L, 128],
              Bias: tensor<bf16>[H, L, L], O: tensor<bf16>[B, H, L, 128], scale: f32, seed: i32) {
  let b = ctx.block.x
  let row = ctx.block.y * BR
  let h = ctx.block.z
  var q: tile<bf16>[BR, 128] = Q[b, h, row :+ BR, :]
  var top: tile<f32>[BR, 1] = -inf
  var total: tile<f32>[BR, 1] = 0.0
  var acc: tile<f32>[BR, 128] = 0.0
  for col in range(0, L, BC) {
    var s = dot_t(q, K[b, h, col :+ BC, :]) * scale + Bias[h, row :+ BR, col :+ BC]
    s = where(iota(-1) < L - col, s, -inf)
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    let shrink = exp(top - higher)
    total = total * shrink + rowsum(p)
    let kept = dropout(p, 0.1, seed, ((b * H + h) * L + row + iota(-2)) * L + col + iota(-1))
    acc = acc * shrink + dot(bf16(kept), V[b, h, col :+ BC, :])
    top = higher
  }
  O[b, h, row :+ BR, :] = acc / total
}
