// Kernels in the first spelling that came to hand, written from the guide and the reference alone.
// The compiler has since been tuned on them. Do not respell one to make it faster.

// The loss of each row of logits, and its gradient
@autotune(BV in [4096, 2048, 8192], THREADS in [512, 256])
@launch(THREADS)
kernel cross_entropy(X: tensor<bf16>[M, V], Labels: tensor<i32>[M], Loss: tensor<f32>[M, 1], DX: tensor<bf16>[M, V]) {
  let row = ctx.block.x
  let label = Labels[row]
  var top: tile<f32>[1, 1] = -inf
  var total: tile<f32>[1, 1] = 0.0
  for v in range(0, V, BV) {
    let x = where(v + iota(1) < V, f32(X[row, v :+ BV]), -inf)
    let higher = max(top, rowmax(x))
    total = total * exp(top - higher) + rowsum(exp(x - higher))
    top = higher
  }
  let lse = top + log(total)
  Loss[row, :] = lse - f32(X[row, label])
  for v in range(0, V, BV) {
    let p = exp(f32(X[row, v :+ BV]) - lse)
    DX[row, v :+ BV] = where(v + iota(1) == label, p - 1.0, p)
  }
}

@autotune(BN in [1024, 2048, 4096])
kernel swiglu_backward(DY: tensor<bf16>[M, N], G: tensor<bf16>[M, N], U: tensor<bf16>[M, N],
                       DG: tensor<bf16>[M, N], DU: tensor<bf16>[M, N]) {
  let row = ctx.block.x
  let n = ctx.block.y * BN
  let dy = f32(DY[row, n :+ BN])
  let g = f32(G[row, n :+ BN])
  let u = f32(U[row, n :+ BN])
  let s = 1.0 / (1.0 + exp(-g))
  DU[row, n :+ BN] = dy * g * s
  DG[row, n :+ BN] = dy * u * s * (1.0 + g * (1.0 - s))
}

// One step of decoding in Mamba-2, on its state in place
@autotune(BP in [16, 32, 64], THREADS in [128, 256])
@launch(THREADS)
kernel state_update(X: tensor<bf16>[B, H, P], Dt: tensor<f32>[B, H], A: tensor<f32>[H], Bs: tensor<bf16>[B, 128],
                    Cs: tensor<bf16>[B, 128], State: tensor<f32>[B, H, P, 128], Y: tensor<bf16>[B, H, P]) {
  let p = ctx.block.x * BP
  let h = ctx.block.y
  let b = ctx.block.z
  let dt = log1p(exp(Dt[b, h]))
  let x = reshape(f32(X[b, h, p :+ BP]), BP, 1)
  var state: tile<f32>[BP, 128] = State[b, h, p :+ BP, :]
  state = state * exp(dt * A[h]) + dt * x * f32(Bs[b, :])
  State[b, h, p :+ BP, :] = state
  Y[b, h, p :+ BP] = transpose(rowsum(state * f32(Cs[b, :])))
}

// Attention over a prefix and over a suffix become attention over both.
@autotune(BH in [8, 16, 32])
kernel merge_states(O1: tensor<bf16>[T, H, 128], L1: tensor<f32>[H, T], O2: tensor<bf16>[T, H, 128], L2: tensor<f32>[H, T],
                    O: tensor<bf16>[T, H, 128]) {
  let t = ctx.block.x
  let h = ctx.block.y * BH
  let l1 = L1[h :+ BH, t]
  let l2 = L2[h :+ BH, t]
  let top = max(l1, l2)
  let w1 = exp(l1 - top)
  let w2 = exp(l2 - top)
  O[t, h :+ BH, :] = (f32(O1[t, h :+ BH, :]) * w1 + f32(O2[t, h :+ BH, :]) * w2) / (w1 + w2)
}

// SwiGLU into fp8, with a scale for every 128 columns
@autotune(BM in [16, 8, 32, 64])
kernel silu_quantize(X: tensor<bf16>[M, 2 * N], Q: tensor<f8e4m3>[M, N], S: tensor<f32>[M, N / 128]) {
  let m = ctx.block.x * BM
  let group = ctx.block.y
  let y = silu(f32(X[m :+ BM, group * 128 :+ 128])) * f32(X[m :+ BM, N + group * 128 :+ 128])
  let scale = max(rowmax(abs(y)), 1e-10) / 448.0
  Q[m :+ BM, group * 128 :+ 128] = f8e4m3(y / scale)
  S[m :+ BM, group] = scale
}

// Bilinear, to twice the size, with channels last
@autotune(BW in [16, 32, 64])
kernel upsample(X: tensor<f16>[B, H, W, 128], Y: tensor<f16>[B, 2 * H, 2 * W, 128]) {
  let col = ctx.block.x * BW
  let row = ctx.block.y
  let b = ctx.block.z
  let y = max((f32(row) + 0.5) * 0.5 - 0.5, 0.0)
  let y0 = i32(y)
  let y1 = min(y0 + 1, H - 1)
  let wy = y - f32(y0)
  let x = max((f32(col + arange(BW)) + 0.5) * 0.5 - 0.5, 0.0)
  let x0 = i32(x)
  let x1 = min(x0 + 1, W - 1)
  let wx = reshape(x - f32(x0), BW, 1)
  let above = f32(X[b, y0, pick(x0), :]) * (1.0 - wx) + f32(X[b, y0, pick(x1), :]) * wx
  let below = f32(X[b, y1, pick(x0), :]) * (1.0 - wx) + f32(X[b, y1, pick(x1), :]) * wx
  Y[b, row, col :+ BW, :] = above * (1.0 - wy) + below * wy
}

// D2Q9: each cell pulls nine populations from its neighbours, and relaxes them.
@autotune(BY in [4, 1, 8], BX in [256, 128])
kernel lattice_boltzmann(F: tensor<f32>[9, H, W], G: tensor<f32>[9, H, W]) {
  let x = ctx.block.x * BX
  let y = ctx.block.y * BY
  var rho: tile<f32>[BY, BX] = 0.0
  var ux: tile<f32>[BY, BX] = 0.0
  var uy: tile<f32>[BY, BX] = 0.0
  for<const> q in range(9) {
    let cx = q % 3 - 1
    let cy = q / 3 - 1
    let f = F[q, y - cy :+ BY, x - cx :+ BX]
    rho += f
    ux += f * f32(cx)
    uy += f * f32(cy)
  }
  ux /= rho
  uy /= rho
  for<const> q in range(9) {
    let cx = q % 3 - 1
    let cy = q / 3 - 1
    let weight = where(cx == 0, 4.0, 1.0) * where(cy == 0, 4.0, 1.0) / 36.0
    let cu = 3.0 * (f32(cx) * ux + f32(cy) * uy)
    let equilibrium = weight * rho * (1.0 + cu + 0.5 * cu * cu - 1.5 * (ux * ux + uy * uy))
    let f = F[q, y - cy :+ BY, x - cx :+ BX]
    G[q, y :+ BY, x :+ BX] = f + 1.2 * (equilibrium - f)
  }
}

// A sparse matrix in ELLPACK form times a vector
@autotune(BR in [256, 512, 1024])
kernel ell_product(Values: tensor<f64>[K, N], Columns: tensor<i32>[K, N], X: tensor<f64>[1, N], Y: tensor<f64>[1, N]) {
  let r = ctx.block.x * BR
  var acc: tile<f64>[1, BR] = 0.0
  for k in range(K) {
    acc += Values[k, r :+ BR] * gather(X, Columns[k, r :+ BR])
  }
  Y[:, r :+ BR] = acc
}

// The Thomas algorithm on one system in each column. `Ratios` is scratch.
@autotune(BS in [256, 512, 1024])
kernel tridiagonal(Lower: tensor<f32>[N, S], Diagonal: tensor<f32>[N, S], Upper: tensor<f32>[N, S], Right: tensor<f32>[N, S],
                   Ratios: tensor<f32>[N, S], X: tensor<f32>[N, S]) {
  let s = ctx.block.x * BS
  var c: tile<f32>[1, BS] = 0.0
  var d: tile<f32>[1, BS] = 0.0
  for i in range(N) {
    let a = Lower[i, s :+ BS]
    let pivot = Diagonal[i, s :+ BS] - a * c
    c = Upper[i, s :+ BS] / pivot
    d = (Right[i, s :+ BS] - a * d) / pivot
    Ratios[i, s :+ BS] = c
    X[i, s :+ BS] = d
  }
  for i in range(N - 2, -1, -1) {
    d = X[i, s :+ BS] - Ratios[i, s :+ BS] * d
    X[i, s :+ BS] = d
  }
}

// Causal linear attention with a decay for each head, in chunks of 64
@autotune(BV in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel retention(Q: tensor<bf16>[G, T, 128], K: tensor<bf16>[G, T, 128], V: tensor<bf16>[G, T, 128], Decay: tensor<f32>[G],
                 O: tensor<bf16>[G, T, 128]) {
  let col = ctx.block.x * BV
  let g = ctx.block.y
  let decay = Decay[g]
  let i = reshape(arange(64), 64, 1)
  let j = reshape(arange(64), 1, 64)
  let within = where(i >= j, exp(-decay * f32(i - j)), 0.0)
  let since_start = exp(-decay * f32(i + 1))
  let until_end = exp(-decay * f32(63 - i))
  var state: tile<f32>[128, BV] = 0.0
  for t in range(0, T, 64) {
    let q = Q[g, t :+ 64, :]
    let k = K[g, t :+ 64, :]
    let v = V[g, t :+ 64, col :+ BV]
    let scores = dot_t(q, k) * within
    O[g, t :+ 64, col :+ BV] = dot(bf16(scores), v) + dot(q, bf16(state)) * since_start
    state = state * exp(-decay * 64.0) + dot(transpose(k), bf16(v * until_end))
  }
}

// The weighted sum of each bag's rows of a table
@autotune(BL in [16, 32], THREADS in [128, 64, 256])
@launch(THREADS)
kernel embedding_bag(Table: tensor<f32>[R, 128], Ids: tensor<i32>[L], Weights: tensor<f32>[L], Offsets: tensor<i32>[B + 1],
                     Y: tensor<f32>[B, 128]) {
  let bag = ctx.block.x
  let end = Offsets[bag + 1]
  var acc: tile<f32>[BL, 128] = 0.0
  for at in range(Offsets[bag], end, BL) {
    let ids = where(at + arange(BL) < end, Ids[at :+ BL], -1)
    acc += Table[pick(ids), :] * reshape(Weights[at :+ BL], BL, 1)
  }
  Y[bag, :] = sum<axis 0>(acc)
}

// The first product of a mixture of experts. `Slots` is sorted by expert, and slot s belongs to token s / 2.
@autotune(BN in [128, 256], BK in [64, 128])
kernel expert_rows(X: tensor<bf16>[T, K], W: tensor<bf16>[E, N, K], Slots: tensor<i32>[S], Experts: tensor<i32>[S / 128],
                   Gates: tensor<f32>[S, 1], Y: tensor<bf16>[S, N]) {
  let n = ctx.block.x * BN
  let expert = Experts[ctx.block.y]
  let slots = Slots[ctx.block.y * 128 :+ 128]
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, BK) {
    acc += dot_t(X[pick(slots / 2), k :+ BK], W[expert, n :+ BN, k :+ BK])
  }
  Y[pick(slots), n :+ BN] = acc * Gates[pick(slots), :]
}

// The polynomial in a Newton-Schulz step of the Muon optimizer, for a stack of matrices
@autotune(BM in [128], BN in [128, 256], BK in [64, 128])
kernel newton_schulz(A: tensor<bf16>[L, N, N], Y: tensor<bf16>[L, N, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  let layer = ctx.block.z
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, N, BK) {
    acc += dot(A[layer, m :+ BM, k :+ BK], A[layer, k :+ BK, n :+ BN])
  }
  Y[layer, m :+ BM, n :+ BN] = 2.0315 * acc - 4.775 * f32(A[layer, m :+ BM, n :+ BN])
}

// The stem of a vision transformer: each patch of 16 x 16 pixels becomes a token. A CTA takes four rows of patches.
@autotune(BN in [128, 64, 256])
kernel patch_embedding(X: tensor<f16>[B, 3, H, 256], W: tensor<f16>[N, 768], Bias: tensor<f16>[N], Y: tensor<f16>[B, H, N]) {
  let n = ctx.block.x * BN
  let y = ctx.block.y * 64
  let b = ctx.block.z
  var acc: tile<f32>[64, BN] = 0.0
  for c in range(3) {
    let image = reshape(X[b, c, y :+ 64, :], 4, 16, 16, 16)
    let patches = reshape(permute(image, 0, 2, 1, 3), 64, 256)
    acc += dot_t(patches, W[n :+ BN, c * 256 :+ 256])
  }
  Y[b, y :+ 64, n :+ BN] = acc + Bias[n :+ BN]
}

// SigLIP's attention: 729 tokens and heads of 72, read from the output of one projection
@autotune(BM in [128, 64], BN in [64, 128])
kernel vision_attention(QKV: tensor<bf16>[B, S, 3, H, 72], O: tensor<bf16>[B, S, H, 72]) {
  let m = ctx.block.x * BM
  let h = ctx.block.y
  let b = ctx.block.z
  let q = QKV[b, m :+ BM, 0, h, :]
  var top: tile<f32>[BM, 1] = -inf
  var total: tile<f32>[BM, 1] = 0.0
  var acc: tile<f32>[BM, 72] = 0.0
  for n in range(0, S, BN) {
    let s = where(n + iota(1) < S, dot_t(q, QKV[b, n :+ BN, 1, h, :]) * rsqrt(72.0), -inf)
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    let alpha = exp(top - higher)
    total = total * alpha + rowsum(p)
    acc = acc * alpha + dot(bf16(p), QKV[b, n :+ BN, 2, h, :])
    top = higher
  }
  O[b, m :+ BM, h, :] = acc / total
}

// A matmul as one writes it in Triton: a flat grid in groups, offsets that wrap, and masks on K
@autotune(BM in [128], BN in [256, 128], BK in [64])
kernel wrapped_offsets(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let pid = ctx.block.x
  let in_group = 8 * cdiv(N, BN)
  let first = pid / in_group * 8
  let size = min(cdiv(M, BM) - first, 8)
  let pid_m = first + pid % in_group % size
  let pid_n = pid % in_group / size
  let rows = (pid_m * BM + arange(BM)) % M
  let cols = (pid_n * BN + arange(BN)) % N
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(cdiv(K, BK)) {
    let a = where(iota(1) < K - k * BK, A[pick(rows), k * BK :+ BK], 0.0)
    let b = where(iota(0) < K - k * BK, B[k * BK :+ BK, pick(cols)], 0.0)
    acc += dot(a, b)
  }
  C[pid_m * BM :+ BM, pid_n * BN :+ BN] = f16(acc)
}

// Decoding for a few long sequences on pages of 64 tokens, with a CTA for each group of heads
@launch(128)
kernel long_decode(Q: tensor<bf16>[B, G, 8, 128], Kc: tensor<bf16>[P, G, 64, 128], Vc: tensor<bf16>[P, G, 64, 128],
                   Table: tensor<i32>[B, W], Lengths: tensor<i32>[B], O: tensor<bf16>[B, G, 8, 128]) {
  let (g, b) = (ctx.block.x, ctx.block.y)
  let length = Lengths[b]
  let q = Q[b, g, 0 :+ 16, :]
  var top: tile<f32>[16, 1] = -inf
  var total: tile<f32>[16, 1] = 0.0
  var acc: tile<f32>[16, 128] = 0.0
  for n in range(0, length, 64) {
    let page = Table[b, n / 64]
    let s = where(n + iota(1) < length, dot_t(q, Kc[page, g, :, :]) * 0.0883883, -inf)
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    let alpha = exp(top - higher)
    total = total * alpha + rowsum(p)
    acc = acc * alpha + dot(bf16(p), Vc[page, g, :, :])
    top = higher
  }
  O[b, g, 0 :+ 16, :] = acc / total
}

// Penalties and a temperature, then the draw: the largest of logit minus log of exponential noise
@autotune(BV in [8192, 4096])
@launch(512)
kernel penalized_draw(Logits: tensor<f32>[B, V], Counts: tensor<i32>[B, V], Noise: tensor<f32>[B, V], Knobs: tensor<f32>[B, 3], Token: tensor<i32>[B, 1]) {
  let b = ctx.block.x
  var best: tile<f32>[1, 1] = -inf
  var token: tile<i32>[1, 1] = 0
  for v in range(0, V, BV) {
    var x = Logits[b, v :+ BV]
    let count = Counts[b, v :+ BV]
    x = where(count > 0, where(x > 0.0, x / Knobs[b, 0], x * Knobs[b, 0]), x) - Knobs[b, 1] * f32(count)
    let score = where(v + iota(1) < V, x / Knobs[b, 2] - log(Noise[b, v :+ BV]), -inf)
    let top = rowmax(score)
    token = where(top > best, v + rowargmax(score), token)
    best = max(best, top)
  }
  Token[b, :] = token
}

// RMSNorm of queries, with a CTA for each head of each token
kernel head_norm(X: tensor<bf16>[T, H, 128], W: tensor<bf16>[128], Y: tensor<bf16>[T, H, 128]) {
  let (t, h) = (ctx.block.x, ctx.block.y)
  let x = f32(X[t, h, :])
  Y[t, h, :] = x * rsqrt(rowsum(x * x) / 128.0 + 1e-6) * f32(W[:])
}

// Quantizing to fp8, with a CTA for each group of 128
@launch(32)
kernel group_quantize(X: tensor<bf16>[N], Q: tensor<f8e4m3>[N], S: tensor<f32>[N / 128]) {
  let g = ctx.block.x
  let y = f32(X[g * 128 :+ 128])
  let scale = max(rowmax(abs(y)), 1e-10) / 448.0
  Q[g * 128 :+ 128] = f8e4m3(clamp(y / scale, -448.0, 448.0))
  S[g :+ 1] = scale
}

// How many edges lie below each value
kernel bucketize(X: tensor<f32>[N], Edges: tensor<f32>[32], Y: tensor<i32>[N]) {
  let at = ctx.block.x * 1024
  let x = reshape(X[at :+ 1024], 1024, 1)
  Y[at :+ 1024] = reshape(sum<axis 1>(where(Edges[:] < x, 1, 0)), 1024)
}

// The step of k-means that finds each point's nearest centre
kernel assign_points(P: tensor<f32>[N, 4], C: tensor<f32>[16, 4], L: tensor<i32>[N, 1]) {
  let n = ctx.block.x * 512
  let d = reshape(P[n :+ 512, :], 512, 1, 4) - reshape(C[:, :], 1, 16, 4)
  L[n :+ 512, :] = argmin<axis 1>(reshape(sum<axis 2>(d * d), 512, 16))
}

// A batch of 4 x 4 products
kernel tiny_products(A: tensor<f32>[N, 4, 4], B: tensor<f32>[N, 4, 4], C: tensor<f32>[N, 4, 4]) {
  let n = ctx.block.x * 256
  C[n :+ 256, :, :] = dot(A[n :+ 256, :, :], B[n :+ 256, :, :])
}

// Normalizes each plane of an NCHW tensor
kernel instance_norm(X: tensor<f16>[B, C, 28, 28], Y: tensor<f16>[B, C, 28, 28]) {
  let (c, b) = (ctx.block.x * 8, ctx.block.y)
  let x = f32(X[b, c :+ 8, :, :])
  let d = x - sum<axis 2, axis 3>(x) / 784.0
  Y[b, c :+ 8, :, :] = d * rsqrt(sum<axis 2, axis 3>(d * d) / 784.0 + 1.0e-5)
}

// Rotates and shifts points in space
kernel transform_points(P: tensor<f32>[N, 3], R: tensor<f32>[3, 3], T: tensor<f32>[1, 3], Q: tensor<f32>[N, 3]) {
  let n = ctx.block.x * 1024
  Q[n :+ 1024, :] = dot_t(P[n :+ 1024, :], R[:, :]) + T[:, :]
}
