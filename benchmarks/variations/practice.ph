// Kernels in the first spelling that came to hand, written from the guide and the reference alone.
// The compiler has since been tuned on them. Do not respell one to make it faster.

// The second half of LoRA for many adapters at once. Each request adds its own adapter's product to its rows of Y.
@autotune(BM in [64], BN in [128, 256])
kernel lora_expand(X: tensor<bf16>[T, 16], W: tensor<bf16>[L, N, 16], Starts: tensor<i32>[R + 1], Adapters: tensor<i32>[R],
                   Y: tensor<bf16>[T, N]) {
  let (m, n, request) = (ctx.block.x * BM, ctx.block.y * BN, ctx.block.z)
  let (lo, hi) = (Starts[request], Starts[request + 1])
  let adapter = Adapters[request]
  if m >= hi - lo || adapter < 0 { return }
  let x = window(X[lo : hi, :])
  let y = window(Y[lo : hi, :])
  let update = dot_t(x[m :+ BM, :], W[adapter, n :+ BN, :])
  y[m :+ BM, n :+ BN] = f32(y[m :+ BM, n :+ BN]) + 0.5 * update
}

// The gated delta rule's state before each chunk of 64 tokens, and the values as that state corrects them
@autotune(BV in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel delta_states(K: tensor<bf16>[B, T, H, 128], W: tensor<bf16>[B, T, H, 128], U: tensor<bf16>[B, T, H, 128],
                    G: tensor<f32>[B, T, H], States: tensor<bf16>[B, T / 64, H, 128, 128], V: tensor<bf16>[B, T, H, 128]) {
  let (d, h, b) = (ctx.block.x * BV, ctx.block.y, ctx.block.z)
  var state: tile<f32>[128, BV] = 0.0
  for chunk in range(T / 64) {
    let t = chunk * 64
    States[b, chunk, h, :, d :+ BV] = state
    var v: tile<f32>[64, BV] = U[b, t :+ 64, h, d :+ BV]
    v -= dot(W[b, t :+ 64, h, :], bf16(state))
    V[b, t :+ 64, h, d :+ BV] = v
    let last = G[b, t + 63, h]
    let g = reshape(G[b, t :+ 64, h], 64, 1)
    let k = reshape(K[b, t :+ 64, h, :], 64, 128)
    state = state * exp(last) + dot(transpose(k), bf16(v * exp(last - g)))
  }
}

// The gradient of each expert's weights. Its tokens are the rows from Starts[e] to Starts[e + 1].
@autotune(BM in [128], BN in [256, 128], BT in [64])
kernel expert_gradient(DY: tensor<bf16>[T, N], X: tensor<bf16>[T, K], Starts: tensor<i32>[E + 1], DW: tensor<bf16>[E, N, K]) {
  let (m, n, e) = (ctx.block.x * BM, ctx.block.y * BN, ctx.block.z)
  let (lo, hi) = (Starts[e], Starts[e + 1])
  var total: tile<f32>[BM, BN] = 0.0
  for t in range(lo, hi, BT) {
    let dy = where(t + iota(0) < hi, DY[t :+ BT, m :+ BM], 0.0)
    let x = where(t + iota(0) < hi, X[t :+ BT, n :+ BN], 0.0)
    total += dot(transpose(dy), x)
  }
  DW[e, m :+ BM, n :+ BN] = total
}

// ColBERT's score: each of a query's 32 tokens takes its best match among a document's tokens.
@autotune(BD in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel max_sim(Q: tensor<f16>[B, 32, 128], Docs: tensor<f16>[B, C, L, 128], Lengths: tensor<i32>[B, C], Scores: tensor<f32>[B, C]) {
  let (c, b) = (ctx.block.x, ctx.block.y)
  let length = Lengths[b, c]
  let q = Q[b, :, :]
  var best: tile<f32>[32, 1] = -inf
  for t in range(0, length, BD) {
    let s = dot_t(q, Docs[b, c, t :+ BD, :])
    best = max(best, rowmax(where(t + iota(1) < length, s, -inf)))
  }
  Scores[b, c :+ 1] = sum<axis 0>(best)
}

// AlphaFold's attention around the starting node, with a bias that all rows share, a mask and a gate
@autotune(BM in [128, 64], BN in [64, 128])
@launch(2 * BM)
kernel triangle_attention(Q: tensor<bf16>[R, H, N, 32], K: tensor<bf16>[R, H, N, 32], V: tensor<bf16>[R, H, N, 32],
                          Bias: tensor<bf16>[H, N, N], Mask: tensor<u8>[R, N], Gate: tensor<bf16>[R, H, N, 32],
                          O: tensor<bf16>[R, H, N, 32]) {
  let (m, h, r) = (ctx.block.x * BM, ctx.block.y, ctx.block.z)
  let q = Q[r, h, m :+ BM, :]
  var top: tile<f32>[BM, 1] = -inf
  var total: tile<f32>[BM, 1] = 0.0
  var acc: tile<f32>[BM, 32] = 0.0
  for n in range(0, N, BN) {
    var s: tile<f32>[BM, BN] = dot_t(q, K[r, h, n :+ BN, :]) * 0.17677669 + Bias[h, m :+ BM, n :+ BN]
    s = where(i32(Mask[r, n :+ BN]) != 0, s, -1.0e9)
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    let alpha = exp(top - higher)
    total = total * alpha + rowsum(p)
    acc = acc * alpha + dot(bf16(p), V[r, h, n :+ BN, :])
    top = higher
  }
  O[r, h, m :+ BM, :] = acc / total * sigmoid(f32(Gate[r, h, m :+ BM, :]))
}

// The second convolution of Whisper's encoder: three taps, a stride of 2, and channels last
@autotune(BT in [128], BN in [256, 128], BC in [64])
kernel speech_convolution(X: tensor<f16>[B, 2 * T, C], W: tensor<f16>[3, C, N], Bias: tensor<f16>[N], Position: tensor<f16>[T, N],
                          Y: tensor<f16>[B, T, N]) {
  let (t, n, b) = (ctx.block.x * BT, ctx.block.y * BN, ctx.block.z)
  var total: tile<f32>[BT, BN] = 0.0
  for tap in range(3) {
    for c in range(0, C, BC) {
      total += dot(X[b, 2 * t + tap - 1 :+ BT : 2, c :+ BC], W[tap, c :+ BC, n :+ BN])
    }
  }
  Y[b, t :+ BT, n :+ BN] = gelu(total + Bias[n :+ BN]) + Position[t :+ BT, n :+ BN]
}

// The Laplacian on spectral elements of 8 x 8 x 8 points, as in Nek5000. D differentiates along one axis.
@autotune(THREADS in [64, 128, 256])
@launch(THREADS)
kernel spectral_laplacian(U: tensor<f64>[E, 8, 8, 8], G: tensor<f64>[E, 6, 8, 8, 8], D: tensor<f64>[8, 8], W: tensor<f64>[E, 8, 8, 8]) {
  let e = ctx.block.x
  let d = D[:, :]
  let u = reshape(U[e, :, :, :], 8, 8, 8)
  let ur = reshape(dot_t(reshape(u, 64, 8), d), 8, 8, 8)
  let us = dot(d, u)
  let ut = reshape(dot(d, reshape(u, 8, 64)), 8, 8, 8)
  let wr = G[e, 0, :, :, :] * ur + G[e, 1, :, :, :] * us + G[e, 2, :, :, :] * ut
  let ws = G[e, 1, :, :, :] * ur + G[e, 3, :, :, :] * us + G[e, 4, :, :, :] * ut
  let wt = G[e, 2, :, :, :] * ur + G[e, 4, :, :, :] * us + G[e, 5, :, :, :] * ut
  var w = reshape(dot(reshape(wr, 64, 8), d), 8, 8, 8)
  w += dot(transpose(d), reshape(ws, 8, 8, 8))
  w += reshape(dot(transpose(d), reshape(wt, 8, 64)), 8, 8, 8)
  W[e, :, :, :] = w
}

// DLRM's interaction: the dense features, and then the dot product of each pair of a sample's 27 embeddings
@autotune(THREADS in [32, 64, 128])
@launch(THREADS)
kernel interaction(X: tensor<f16>[B, 27, 128], Y: tensor<f16>[B, 480]) {
  let b = ctx.block.x
  let x = X[b, 0 :+ 32, :]
  let products = dot_t(x, x)
  let (i, j) = (reshape(arange(32), 32, 1), reshape(arange(32), 1, 32))
  let places = where(j < i && i < 27, 128 + i * (i - 1) / 2 + j, -1)
  Y[b, 0 :+ 128] = X[b, 0, :]
  Y[b, pick(reshape(places, 1024))] = reshape(products, 1, 1024)
  Y[b, 479] = 0.0
}

// A block of a diffusion transformer adds its gated branch, and then normalizes with its image's own scale and shift.
@autotune(THREADS in [128, 256, 64])
@const(BLOCK = 2048)
@launch(THREADS)
kernel modulate(X: tensor<bf16>[B, T, D], Branch: tensor<bf16>[B, T, D], Modulation: tensor<bf16>[B, 3, D],
                Sum: tensor<bf16>[B, T, D], Y: tensor<bf16>[B, T, D]) {
  let (t, b) = (ctx.block.x, ctx.block.y)
  let inside = arange(BLOCK) < D
  let x = f32(X[b, t, 0 :+ BLOCK]) + f32(Modulation[b, 0, 0 :+ BLOCK]) * f32(Branch[b, t, 0 :+ BLOCK])
  Sum[b, t, 0 :+ BLOCK] = x
  let mean = sum<axis -1>(x) / D
  let centred = where(inside, x - mean, 0.0)
  let inverse = 1.0 / sqrt(sum<axis -1>(centred * centred) / D + 1.0e-6)
  Y[b, t, 0 :+ BLOCK] = centred * inverse * (1.0 + f32(Modulation[b, 1, 0 :+ BLOCK])) + f32(Modulation[b, 2, 0 :+ BLOCK])
}

// Constrained decoding: a grammar allows the tokens whose bits are set.
@autotune(BV in [4096, 2048], THREADS in [128, 256])
@launch(THREADS)
kernel token_bitmask(Logits: tensor<bf16>[B, V], Bits: tensor<i32>[B, V / 32], Masked: tensor<bf16>[B, V]) {
  let (v, b) = (ctx.block.x * BV, ctx.block.y)
  let words = reshape(Bits[b, v / 32 :+ BV / 32], BV / 32, 1)
  let allowed = reshape((words >> reshape(arange(32), 1, 32)) & 1, 1, BV)
  Masked[b, v :+ BV] = where(allowed != 0, Logits[b, v :+ BV], -100.0)
}

// Training in fp8 needs each tensor both ways round, and its largest magnitude for the next step's scale.
@autotune(BM in [64, 128], BN in [64, 128])
kernel cast_transpose(X: tensor<bf16>[M, N], Scale: tensor<f32>[1], Largest: tensor<f32>[1, 1], Y: tensor<f8e4m3>[M, N],
                      YT: tensor<f8e4m3>[N, M]) {
  let (m, n) = (ctx.block.x * BM, ctx.block.y * BN)
  let x = f32(X[m :+ BM, n :+ BN])
  let y = f8e4m3(clamp(x * Scale[0], -448.0, 448.0))
  Y[m :+ BM, n :+ BN] = y
  YT[n :+ BN, m :+ BM] = transpose(y)
  atomic_max(Largest[:, :], max<axis 0, axis 1>(abs(x)))
}

// Adam with moments of 8 bits. Each block of 256 has its own scales, and the second moment is kept as its root.
@autotune(BLOCKS in [4, 8, 16])
kernel adam_8bit(G: tensor<bf16>[N], P: tensor<bf16>[N], M: tensor<i8>[N], R: tensor<i8>[N], MScale: tensor<f32>[N / 256],
                 RScale: tensor<f32>[N / 256]) {
  let block = ctx.block.x * BLOCKS
  let (at, size) = (block * 256, BLOCKS * 256)
  let g = reshape(f32(G[at :+ size]), BLOCKS, 256)
  var m = reshape(f32(M[at :+ size]), BLOCKS, 256) * reshape(MScale[block :+ BLOCKS], BLOCKS, 1)
  var r = reshape(f32(R[at :+ size]), BLOCKS, 256) * reshape(RScale[block :+ BLOCKS], BLOCKS, 1)
  m = 0.9 * m + 0.1 * g
  r = sqrt(0.99 * r * r + 0.01 * g * g)
  P[at :+ size] = f32(P[at :+ size]) - 0.1 * reshape(m / (r + 1.0e-8), size)
  let (m_scale, r_scale) = (rowmax(abs(m)) / 127.0, rowmax(r) / 127.0)
  M[at :+ size] = reshape(i8(round(m / m_scale)), size)
  R[at :+ size] = reshape(i8(round(r / r_scale)), size)
  MScale[block :+ BLOCKS] = reshape(m_scale, BLOCKS)
  RScale[block :+ BLOCKS] = reshape(r_scale, BLOCKS)
}

// The gradients of Mamba's causal convolution of four taps. The caller adds up the parts of DW.
@autotune(BT in [32, 16], BD in [128, 64])
kernel causal_conv_backward(X: tensor<bf16>[B, T, D], DY: tensor<bf16>[B, T, D], W: tensor<f32>[D, 4], DX: tensor<bf16>[B, T, D],
                            DW: tensor<f32>[B, T / 128, D, 4]) {
  let (d, part, b) = (ctx.block.x * BD, ctx.block.y, ctx.block.z)
  var dw: tile<f32>[4, BD] = 0.0
  for t in range(part * 128, part * 128 + 128, BT) {
    let x = f32(X[b, t :+ BT, d :+ BD])
    var dx: tile<f32>[BT, BD] = 0.0
    for<const> tap in range(4) {
      let dy = f32(DY[b, t + 3 - tap :+ BT, d :+ BD])
      dx += dy * transpose(W[d :+ BD, tap])
      dw[tap, :] += sum<axis 1>(dy * x)
    }
    DX[b, t :+ BT, d :+ BD] = dx
  }
  DW[b, part, d :+ BD, :] = transpose(dw)
}

// Gaussian splatting projects each Gaussian onto the screen, one in each thread.
@autotune(THREADS in [256, 128])
@launch(THREADS)
kernel project_splats(Means: tensor<f32>[N, 3], Rotations: tensor<f32>[N, 4], Sizes: tensor<f32>[N, 3], focal: f32,
                      Centres: tensor<f32>[N, 2], Conics: tensor<f32>[N, 3], Radii: tensor<f32>[N]) {
  let i = ctx.block.x * ctx.threads + ctx.thread
  if i >= N { return }
  let (px, py, pz) = (Means[i, 0], Means[i, 1], Means[i, 2])
  let (w, x, y, z) = (Rotations[i, 0], Rotations[i, 1], Rotations[i, 2], Rotations[i, 3])
  let s = 2.0 / (w * w + x * x + y * y + z * z)
  let rotation = ((1.0 - s * (y * y + z * z), s * (x * y - w * z), s * (x * z + w * y)),
                  (s * (x * y + w * z), 1.0 - s * (x * x + z * z), s * (y * z - w * x)),
                  (s * (x * z - w * y), s * (y * z + w * x), 1.0 - s * (x * x + y * y)))
  var (a, b, c) = (0.3, 0.0, 0.3)
  for<const> k in range(3) {
    let u = focal / pz * (rotation[0][k] - px / pz * rotation[2][k]) * Sizes[i, k]
    let v = focal / pz * (rotation[1][k] - py / pz * rotation[2][k]) * Sizes[i, k]
    (a, b, c) = (a + u * u, b + u * v, c + v * v)
  }
  let determinant = a * c - b * b
  let middle = 0.5 * (a + c)
  Centres[i, 0] = focal * px / pz
  Centres[i, 1] = focal * py / pz
  Conics[i, 0] = c / determinant
  Conics[i, 1] = -b / determinant
  Conics[i, 2] = a / determinant
  Radii[i] = ceil(3.0 * sqrt(middle + sqrt(max(0.1, middle * middle - determinant))))
}

// One step of the acoustic wave equation in seismic imaging, of eighth order in space. A CTA marches through 32 planes.
@autotune(BY in [8, 16], BX in [128, 64])
kernel wave_step(U: tensor<f32>[Z, Y, X], Before: tensor<f32>[Z, Y, X], Speed: tensor<f32>[Z, Y, X], After: tensor<f32>[Z, Y, X]) {
  let (x, y, first) = (ctx.block.x * BX, ctx.block.y * BY, ctx.block.z * 32)
  let weights = (-2.8472222, 1.6, -0.2, 0.025396825, -0.0017857143)
  for z in range(first, min(first + 32, Z)) {
    let u = U[z, y :+ BY, x :+ BX]
    var laplacian = 3.0 * weights[0] * u
    for<const> r in range(1, 5) {
      laplacian += weights[r] * (U[z, y :+ BY, x - r :+ BX] + U[z, y :+ BY, x + r :+ BX] +
                                 U[z, y - r :+ BY, x :+ BX] + U[z, y + r :+ BY, x :+ BX] +
                                 U[z - r, y :+ BY, x :+ BX] + U[z + r, y :+ BY, x :+ BX])
    }
    After[z, y :+ BY, x :+ BX] = 2.0 * u - Before[z, y :+ BY, x :+ BX] + Speed[z, y :+ BY, x :+ BX] * laplacian
  }
}
