// Kernels in the first spelling that came to hand, written from the guide and the reference alone.
// The compiler has since been tuned on them. Do not respell one to make it faster.

// QLoRA's linear layer: a weight is a 4-bit position in a table, and 64 weights share a scale
@autotune(BM in [128, 256], BN in [128, 64])
kernel nf4_linear(X: tensor<bf16>[M, K], W: tensor<u8>[N, K / 2], Scales: tensor<f32>[N, K / 64],
                  Table: tensor<f32>[16], Y: tensor<bf16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var table = Table[:]
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, 64) {
    let codes = unpack(W[n :+ BN, k / 2 :+ 32], u4)
    let w = bf16(gather(table, codes) * Scales[n :+ BN, k / 64])
    acc += dot_t(X[m :+ BM, k :+ 64], w)
  }
  Y[m :+ BM, n :+ BN] = acc
}

// The indexer of DeepSeek's sparse attention: a key's score is a weighted sum of rectified products over the heads
@autotune(BT in [128, 64], BS in [128, 64, 256])
kernel indexer(Q: tensor<bf16>[T, H, 128], Keys: tensor<bf16>[S, 128], Weights: tensor<f32>[T, H],
               Scores: tensor<f32>[T, S]) {
  let t = ctx.block.x * BT
  let s = ctx.block.y * BS
  let keys = Keys[s :+ BS, :]
  var scores: tile<f32>[BT, BS] = 0.0
  for h in range(H) {
    scores += relu(dot_t(Q[t :+ BT, h, :], keys)) * Weights[t :+ BT, h]
  }
  Scores[t :+ BT, s :+ BS] = scores
}

// One token of the gated delta rule, as in Qwen3-Next. A head's state has a row for each element of a key.
@autotune(BV in [32, 64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel delta_step(Q: tensor<bf16>[B, H, 128], K: tensor<bf16>[B, H, 128], V: tensor<bf16>[B, H, 128],
                  Gate: tensor<f32>[B, H], Beta: tensor<f32>[B, H], State: tensor<f32>[B, H, 128, 128],
                  O: tensor<bf16>[B, H, 128]) {
  let v = ctx.block.x * BV
  let h = ctx.block.y
  let b = ctx.block.z
  let q = reshape(f32(Q[b, h, :]), 128, 1)
  let k = reshape(f32(K[b, h, :]), 128, 1)
  var state: tile<f32>[128, BV] = State[b, h, :, v :+ BV] * exp(Gate[b, h])
  let delta = (reshape(f32(V[b, h, v :+ BV]), 1, BV) - colsum(state * k)) * Beta[b, h]
  state += k * delta
  State[b, h, :, v :+ BV] = state
  O[b, h, v :+ BV] = colsum(state * q)
}

fn penalized(logits, counts, temperature) = (logits - 0.1 * f32(counts) - where(counts > 0, 0.5, 0.0)) / temperature

// The probabilities to sample from, after the penalties for frequency and presence, the temperature and min-p
@autotune(BV in [4096, 2048, 8192], THREADS in [1024, 512])
@launch(THREADS)
kernel min_p(Logits: tensor<f32>[B, V], Counts: tensor<i32>[B, V], Temperature: tensor<f32>[B], MinP: tensor<f32>[B],
             P: tensor<f32>[B, V]) {
  let b = ctx.block.x
  let temperature = Temperature[b]
  let least = MinP[b]
  var top: tile<f32>[1, 1] = -inf
  for v in range(0, V, BV) {
    let x = penalized(Logits[b, v :+ BV], Counts[b, v :+ BV], temperature)
    top = max(top, rowmax(where(v + iota(1) < V, x, -inf)))
  }
  var total: tile<f32>[1, 1] = 0.0
  for v in range(0, V, BV) {
    let e = exp(penalized(Logits[b, v :+ BV], Counts[b, v :+ BV], temperature) - top)
    total += rowsum(where(v + iota(1) < V && e >= least, e, 0.0))
  }
  for v in range(0, V, BV) {
    let e = exp(penalized(Logits[b, v :+ BV], Counts[b, v :+ BV], temperature) - top)
    P[b, v :+ BV] = where(e >= least, e / total, 0.0)
  }
}

// The end of a mixture of experts: each token adds the rows of its experts to that of the shared one
@autotune(BD in [1024, 2048, 512], THREADS in [128, 256])
@launch(THREADS)
kernel expert_combine(Rows: tensor<bf16>[R, D], Slots: tensor<i32>[T, E], Gates: tensor<f32>[T, E],
                      Shared: tensor<bf16>[T, D], Y: tensor<bf16>[T, D]) {
  let t = ctx.block.x
  let d = ctx.block.y * BD
  var acc = f32(Shared[t, d :+ BD])
  for e in range(E) {
    acc += Gates[t, e] * f32(Rows[Slots[t, e], d :+ BD])
  }
  Y[t, d :+ BD] = acc
}

// Swin's attention within windows of 7 x 7 pixels, with a bias for each pair of positions
@autotune(THREADS in [128, 64, 256])
@launch(THREADS)
kernel window_attention(QKV: tensor<f16>[W, 49, 3, H, 32], Bias: tensor<f16>[H, 49, 49], O: tensor<f16>[W, 49, H, 32]) {
  let h = ctx.block.x
  let w = ctx.block.y
  var s: tile<f32>[64, 64] = dot_t(QKV[w, 0 :+ 64, 0, h, :], QKV[w, 0 :+ 64, 1, h, :]) * 0.17677669
  s += Bias[h, 0 :+ 64, 0 :+ 64]
  mask_cols(s, 49, -inf)
  softmax(s)
  O[w, 0 :+ 64, h, :] = dot(f16(s), QKV[w, 0 :+ 64, 2, h, :])
}

// The state that each chunk of 256 tokens leaves in Mamba-2. Decay is the running sum of dt * A within a chunk.
@autotune(BL in [64, 32, 128], THREADS in [128, 256])
@launch(THREADS)
kernel chunk_states(X: tensor<bf16>[B, L, H, 64], Keys: tensor<bf16>[B, L, 128], Dt: tensor<f32>[B, H, L],
                    Decay: tensor<f32>[B, H, L], States: tensor<f32>[B, L / 256, H, 64, 128]) {
  let h = ctx.block.x
  let chunk = ctx.block.y
  let b = ctx.block.z
  let last = Decay[b, h, chunk * 256 + 255]
  var acc: tile<f32>[64, 128] = 0.0
  for l in range(chunk * 256, chunk * 256 + 256, BL) {
    let scale = reshape(exp(last - Decay[b, h, l :+ BL]) * Dt[b, h, l :+ BL], BL, 1)
    let x = reshape(X[b, l :+ BL, h, :], BL, 64)
    acc += dot(transpose(x), bf16(Keys[b, l :+ BL, :] * scale))
  }
  States[b, chunk, h, :, :] = acc
}

// The KL divergence of a student's logits from a teacher's, at a temperature of 2, in one pass
@autotune(BV in [2048, 4096, 1024], THREADS in [256, 512])
@launch(THREADS)
kernel distillation(Student: tensor<bf16>[M, V], Teacher: tensor<bf16>[M, V], Loss: tensor<f32>[M, 1]) {
  let row = ctx.block.x
  var s_top: tile<f32>[1, 1] = -1.0e30
  var t_top: tile<f32>[1, 1] = -1.0e30
  var s_total: tile<f32>[1, 1] = 0.0
  var t_total: tile<f32>[1, 1] = 0.0
  var gap: tile<f32>[1, 1] = 0.0
  for v in range(0, V, BV) {
    let s = where(v + iota(1) < V, f32(Student[row, v :+ BV]) * 0.5, -1.0e30)
    let t = where(v + iota(1) < V, f32(Teacher[row, v :+ BV]) * 0.5, -1.0e30)
    let s_new = max(s_top, rowmax(s))
    let t_new = max(t_top, rowmax(t))
    let p = exp(t - t_new)
    let shrink = exp(t_top - t_new)
    s_total = s_total * exp(s_top - s_new) + rowsum(exp(s - s_new))
    t_total = t_total * shrink + rowsum(p)
    gap = gap * shrink + rowsum(p * (t - s))
    s_top = s_new
    t_top = t_new
  }
  Loss[row, :] = gap / t_total - (t_top + log(t_total)) + (s_top + log(s_total))
}

// Warps frames by an optical flow, with bilinear sampling. A thread has one pixel.
@autotune(THREADS in [256, 128, 512])
@launch(THREADS)
kernel flow_warp(Frames: tensor<f32>[B, C, H, W], Flow: tensor<f32>[B, 2, H, W], Warped: tensor<f32>[B, C, H, W]) {
  let x = ctx.block.x * THREADS + ctx.thread
  let y = ctx.block.y
  let b = ctx.block.z
  if x >= W { return }
  let sx = clamp(f32(x) + Flow[b, 0, y, x], 0.0, f32(W - 1))
  let sy = clamp(f32(y) + Flow[b, 1, y, x], 0.0, f32(H - 1))
  let (x0, y0) = (i32(sx), i32(sy))
  let (x1, y1) = (min(x0 + 1, W - 1), min(y0 + 1, H - 1))
  let (fx, fy) = (sx - f32(x0), sy - f32(y0))
  for c in range(C) {
    let upper = lerp(Frames[b, c, y0, x0], Frames[b, c, y0, x1], fx)
    let lower = lerp(Frames[b, c, y1, x0], Frames[b, c, y1, x1], fx)
    Warped[b, c, y, x] = lerp(upper, lower, fy)
  }
}

// From decoded RGB bytes to a network's normalized planes
@autotune(BP in [1024, 512, 2048], THREADS in [256, 128])
@launch(THREADS)
kernel normalize_images(Pixels: tensor<u8>[B, P, 3], Mean: tensor<f32>[3], Deviation: tensor<f32>[3],
                        Planes: tensor<f16>[B, 3, P]) {
  let p = ctx.block.x * BP
  let b = ctx.block.y
  let x = (f32(Pixels[b, p :+ BP, :]) / 255.0 - Mean[:]) / Deviation[:]
  Planes[b, :, p :+ BP] = permute(x, 0, 2, 1)
}

fn normal_cdf(x) = 0.5 + 0.5 * erf(x * 0.70710678)

// The prices of European options, at an interest rate of 2%
@autotune(TILE in [1024, 2048, 4096])
kernel black_scholes(Spot: tensor<f32>[N], Strike: tensor<f32>[N], Years: tensor<f32>[N], Volatility: tensor<f32>[N],
                     Call: tensor<f32>[N], Put: tensor<f32>[N]) {
  let at = ctx.block.x * TILE
  let (spot, strike) = (Spot[at :+ TILE], Strike[at :+ TILE])
  let (years, sigma) = (Years[at :+ TILE], Volatility[at :+ TILE])
  let spread = sigma * sqrt(years)
  let d1 = (log(spot / strike) + (0.02 + 0.5 * sigma * sigma) * years) / spread
  let discounted = strike * exp(-0.02 * years)
  let call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
  Call[at :+ TILE] = call
  Put[at :+ TILE] = call - spot + discounted
}

// The Cholesky factors of many small matrices, a column at a time
@autotune(THREADS in [64, 32, 128, 256])
@launch(THREADS)
kernel cholesky(A: tensor<f32>[B, 32, 32], L: tensor<f32>[B, 32, 32]) {
  let b = ctx.block.x
  var a: tile<f32>[32, 32] = A[b, :, :]
  for j in range(32) {
    let column = a[:, j] * rsqrt(a[j, j])
    a = where(iota(1) > j, a - column * transpose(column), a)
    a[:, j] = column
  }
  L[b, :, :] = tril(a)
}

// Pearson's correlation of each pair of columns, which are standardized as they are read
@autotune(BM in [128], BN in [128, 256], BK in [64, 32])
kernel correlation(X: tensor<f16>[S, F], Mean: tensor<f32>[1, F], InverseDeviation: tensor<f32>[1, F],
                   R: tensor<f32>[F, F]) {
  let i = ctx.block.x * BM
  let j = ctx.block.y * BN
  var acc: tile<f32>[BM, BN] = 0.0
  for s in range(0, S, BK) {
    let left = (X[s :+ BK, i :+ BM] - Mean[:, i :+ BM]) * InverseDeviation[:, i :+ BM]
    let right = (X[s :+ BK, j :+ BN] - Mean[:, j :+ BN]) * InverseDeviation[:, j :+ BN]
    acc += dot(transpose(f16(where(s + iota(0) < S, left, 0.0))), f16(right))
  }
  R[i :+ BM, j :+ BN] = acc / f32(S)
}

// Query 1 of TPC-H: filters rows by their date, and adds five sums for each of six groups to Totals
@autotune(TILE in [4096, 2048, 8192], THREADS in [256, 512])
@launch(THREADS)
kernel group_totals(Day: tensor<i32>[N], Flag: tensor<i8>[N], Status: tensor<i8>[N], Quantity: tensor<f32>[N],
                    Price: tensor<f32>[N], Discount: tensor<f32>[N], Tax: tensor<f32>[N], Totals: tensor<f32>[6, 5]) {
  let at = ctx.block.x * TILE
  let wanted = at + arange(TILE) < N && Day[at :+ TILE] <= 2400
  let group = i32(Flag[at :+ TILE]) * 2 + i32(Status[at :+ TILE])
  let quantity = Quantity[at :+ TILE]
  let price = Price[at :+ TILE]
  let net = price * (1.0 - Discount[at :+ TILE])
  let charge = net * (1.0 + Tax[at :+ TILE])
  for g in range(6) {
    let mine = where(wanted && group == g, 1.0, 0.0)
    let sums = concat<axis 1>(rowsum(mine * quantity), rowsum(mine * price), rowsum(mine * net), rowsum(mine * charge),
                              rowsum(mine))
    atomic_add(Totals[g, :], sums)
  }
}

// For each value, the count of sorted keys that are below it. A thread has one value.
@autotune(THREADS in [256, 128, 512, 1024])
@launch(THREADS)
kernel binary_search(Keys: tensor<f32>[K], Values: tensor<f32>[N], Places: tensor<i32>[N]) {
  let i = ctx.block.x * THREADS + ctx.thread
  if i < N {
    let value = Values[i]
    var lo = 0
    var hi = K
    while lo < hi {
      let middle = (lo + hi) / 2
      if Keys[middle] < value { lo = middle + 1 } else { hi = middle }
    }
    Places[i] = lo
  }
}
