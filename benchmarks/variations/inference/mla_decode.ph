@const(BH = 64)
@autotune(BC in [64, 32], THREADS in [256, 128])
@launch(THREADS)
kernel mla_decode(Q: tensor<bf16>[B, H, 576], Cache: tensor<bf16>[PAGES, 64, 576], Table: tensor<i32>[B, P],
                  Lengths: tensor<i32>[B], O: tensor<bf16>[B, H, 512], scale: f32) {
  let h = ctx.block.x * BH
  let b = ctx.block.y
  var q: tile<bf16>[BH, 512] = Q[b, h :+ BH, 0 :+ 512]
  var qr: tile<bf16>[BH, 64] = Q[b, h :+ BH, 512 :+ 64]
  var top: tile<f32>[BH, 1] = -inf
  var total: tile<f32>[BH, 1] = 0.0
  var acc: tile<f32>[BH, 512] = 0.0
  for t in range(0, Lengths[b], BC) {
    let page = Table[b, t / 64]
    let latent = Cache[page, t % 64 :+ BC, 0 :+ 512]
    var s = (dot_t(q, latent) + dot_t(qr, Cache[page, t % 64 :+ BC, 512 :+ 64])) * scale
    s = where(t + iota(-1) < Lengths[b], s, -inf)
    online_softmax(acc, top, total, s, latent)
  }
  O[b, h :+ BH, :] = acc / total
}
