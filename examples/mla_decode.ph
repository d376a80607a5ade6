// One step of decoding with multi-head latent attention (MLA).
//
// All heads share one cache. A token's row in it is its key, and the first LATENT numbers of the row are also its value.
// The other ROPE carry its position. So the heads are the rows of both products, and one tile of the cache feeds the two.
// A sequence with no tokens gives 0. For DeepSeek-V3, pin LATENT to 512 and ROPE to 64.

@const(LATENT = 256, ROPE = 32)
@autotune(HEADS in [16, 64], TOKENS in [32, 64], THREADS in [128, 256])
@launch(THREADS)
kernel mla_decode(Q: tensor<f16>[B, H, LATENT + ROPE], Cache: tensor<f16>[B, L, LATENT + ROPE], Lengths: tensor<i32>[B],
                  O: tensor<f16>[B, H, LATENT], scale: f32) {
  let (h, b) = (ctx.block.x * HEADS, ctx.block.y)
  let tokens = window(Cache[b, 0 : Lengths[b], :])
  var q: tile<f16>[HEADS, LATENT + ROPE] = Q[b, h :+ HEADS, :]
  var top: tile<f32>[HEADS, 1] = -inf
  var total: tile<f32>[HEADS, 1] = 0.0
  var acc: tile<f32>[HEADS, LATENT] = 0.0
  for t in range(0, Lengths[b], TOKENS) {
    let keys = tokens[0, t :+ TOKENS, :]
    var scores = where(t + iota(-1) < Lengths[b], dot_t(q, keys) * scale, -inf)
    online_softmax(acc, top, total, scores, keys[:, 0 :+ LATENT])
  }
  O[b, h :+ HEADS, :] = acc / max(total, 1e-30)
}
