// The norm and the attention of a layer
//
// Each of the G heads of keys and values serves GROUP heads of queries. Row p of Angles has the cosines and then the
// sines of position p. Qwen3 has the two gains, and Llama has none.

@types(T in [f16, bf16, f32])
kernel norm(X: tensor<f32>[M, E], gain: tensor<f32>[E], Y: tensor<T>[M, E], eps: f32) {
  var x = X[ctx.block.x, :]
  rms_norm(x, gain[:], eps)
  Y[ctx.block.x, :] = x
}

// For the integer products: rounds each RUN of a row to `i8`. If there is a gain the norm comes first, and BK is E.
@const(RUN = 32, BK = 256, THREADS = 256)
@types(T in [f32, f16, bf16])
@launch(THREADS)
kernel quantize(X: tensor<T>[M, E], gain: tensor<f32>[E]?, Y: tensor<i8>[M, E / RUN, RUN], Scales: tensor<f32>[M, E / RUN, 1],
                eps: f32) {
  let (first, m) = (ctx.block.x * (BK / RUN), ctx.block.y)
  var x = f32(X[m, first * RUN :+ BK])
  if present(gain) { rms_norm(x, gain[0 :+ BK], eps) }
  quantize_i8(Y[m, first :+ BK / RUN, :], Scales[m, first :+ BK / RUN, :], reshape(x, BK / RUN, RUN))
}

// Gives each head in `x` its norm and its position.
fn turn(x, gain, position) {
  if present(gain) { rms_norm(x, gain[:], eps) }
  rope(x, Angles[position, 0 :+ D / 2], Angles[position, D / 2 :+ D / 2])
}

// For the M tokens of a prompt from `start` on: turns the queries in place, and puts the keys and values in the cache.
@const(D = 128, G = 8, GROUP = 4)
@types(T in [f16, bf16, f32])
@launch(128)
kernel place(Q: tensor<T>[M, G * GROUP, D], K: tensor<T>[M, G, D], V: tensor<T>[M, G, D],
             q_gain: tensor<f32>[D]?, k_gain: tensor<f32>[D]?, Angles: tensor<f32>[L, D],
             Keys: tensor<T>[G, L, D], Values: tensor<T>[G, L, D], start: i32, eps: f32) {
  let m = ctx.block.x
  var q: tile<f32>[G * GROUP, D] = Q[m, :, :]
  var k: tile<f32>[G, D] = K[m, :, :]
  var v: tile<T>[G, D] = V[m, :, :]
  turn(q, q_gain, start + m)
  turn(k, k_gain, start + m)
  Q[m, :, :] = q
  Keys[:, start + m, :] = k
  Values[:, start + m, :] = v
}

// Causal attention of those queries, over a cache that ends with their own keys
@const(D = 128, BR = 128, BC = 128)
@types(T in [f16, bf16, f32])
@launch(2 * BR)
kernel attend_prompt(Q: tensor<T>[M, H, D], Keys: tensor<T>[G, L, D], Values: tensor<T>[G, L, D], O: tensor<T>[M, H, D]) {
  let h = ctx.block.x
  let g = h / (H / G)
  let row = (ctx.blocks.y - 1 - ctx.block.y) * BR  // later queries have more work, so they start first
  let position = L - M + row

  var q: tile<T>[BR, D] = Q[row :+ BR, h, :]
  var top: tile<f32>[BR, 1] = -inf
  var total: tile<f32>[BR, 1] = 0.0
  var acc: tile<f32>[BR, D] = 0.0
  for t in range(0, position + BR, BC) {
    var s = dot_t(q, Keys[g, t :+ BC, :]) * rsqrt(f32(D))
    s = where(t + iota(-1) <= position + iota(-2), s, -inf)
    online_softmax(acc, top, total, s, Values[g, t :+ BC, :])
  }
  O[row :+ BR, h, :] = acc / total
}

// One step of the online softmax, over the cached tokens from `t` on
fn absorb(t) {
  let first = where(t < position, t, L)  // past the cache's end, nothing is read
  var keys = Keys[b, g, first :+ BC, :]
  var values = Values[b, g, first :+ BC, :]
  var s = where(t + iota(-1) < position, dot_t(T(q), keys), -inf)
  online_softmax(acc, top, total, s, values)
}

// Attention for one new token of each sequence, which also turns it and adds it to the cache
//
// A head's cache is dealt out to PARTS CTAs, BC tokens at a time. Each gives its result and the logsumexp of its
// scores, for `merge`. The new key and value start one CTA's softmax straight from registers, and are stored last.
// So no earlier launch of the step writes the cache, and each CTA's first tokens arrive while Q is being computed.
//
// A pipeline's stages would take shared memory from L1, also for the products that overlap with this launch.
@const(D = 128, GROUP = 4, BC = 64, THREADS = 128)
@types(T in [f16, bf16, f32])
@launch(THREADS)
@pipeline(off)
kernel attend_token(Q: tensor<T>[B, G, GROUP, D], K: tensor<T>[B, G, D], V: tensor<T>[B, G, D],
                    q_gain: tensor<f32>[D]?, k_gain: tensor<f32>[D]?, Angles: tensor<f32>[L, D],
                    Positions: tensor<i32>[B], Keys: tensor<T>[B, G, L, D], Values: tensor<T>[B, G, L, D],
                    Parts: tensor<f32>[B, G, PARTS, GROUP, D], LSE: tensor<f32>[B, G, PARTS, GROUP, 1], eps: f32) {
  let (b, g, part) = (ctx.block.x, ctx.block.y, ctx.block.z)
  let position = Positions[b]
  let has_new_token = part == position / BC % PARTS

  var q: tile<f32>[GROUP, D] = Q[b, g, :, :]
  var k: tile<f32>[1, D] = K[b, g, :]
  var v: tile<f32>[1, D] = V[b, g, :]
  turn(q, q_gain, position)
  turn(k, k_gain, position)
  q *= rsqrt(f32(D))

  var top: tile<f32>[GROUP, 1] = where(has_new_token, rowsum(q * k), -1e30)
  var total: tile<f32>[GROUP, 1] = 1.0
  var acc: tile<f32>[GROUP, D] = v
  absorb(part * BC)
  for t in range((part + PARTS) * BC, position, PARTS * BC) { absorb(t) }

  Parts[b, g, part, :, :] = acc / total
  LSE[b, g, part, :, :] = top + log(total)
  if has_new_token {
    Keys[b, g, position, :] = k
    Values[b, g, position, :] = v
  }
}

// Weighs the parts of one head. With Scales it rounds them as `quantize` does, which saves that launch.
@types(T in [f16, bf16, f32, i8])
@launch(128)
kernel merge(Parts: tensor<f32>[B, G, PARTS, GROUP, D], LSE: tensor<f32>[B, G, PARTS, GROUP, 1],
             O: tensor<T>[B, G, GROUP, D], Scales: tensor<f32>[B, G, GROUP, D / 32]?) {
  let (b, g, h) = (ctx.block.x, ctx.block.y, ctx.block.z)
  let lse = reshape(LSE[b, g, :, h, :], PARTS, 1)
  let weight = exp(lse - colmax(lse))
  var mixed = colsum(weight * reshape(Parts[b, g, :, h, :], PARTS, D)) / colsum(weight)
  if present(Scales) {
    var quants: tile<i8>[D / 32, 32]
    var scales: tile<f32>[D / 32, 1]
    quantize_i8(quants, scales, reshape(mixed, D / 32, 32))
    O[b, g, h, :] = reshape(quants, 1, D)
    Scales[b, g, h, :] = transpose(scales)
  } else {
    O[b, g, h, :] = mixed
  }
}
