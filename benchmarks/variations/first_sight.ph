// Kernels in the first spelling that came to hand, written from the guide and the reference alone.
// They measure what a new user gets, so do not respell one to make it faster.

// Speculative decoding checks a tree of 64 draft tokens. Each sees the whole prefix, and its ancestors among the last 64 keys.
@autotune(BC in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel tree_attention(Q: tensor<bf16>[B, H, 64, 128], K: tensor<bf16>[B, H, L, 128], V: tensor<bf16>[B, H, L, 128],
                      Tree: tensor<i8>[64, 64], O: tensor<bf16>[B, H, 64, 128]) {
  let (h, b) = (ctx.block.x, ctx.block.y)
  let prefix = L - 64
  let q = Q[b, h, :, :]
  var acc: tile<f32>[64, 128] = 0.0
  var top: tile<f32>[64, 1] = -inf
  var total: tile<f32>[64, 1] = 0.0
  for n in range(0, prefix, BC) {
    var s = where(n + iota(-1) < prefix, dot_t(q, K[b, h, n :+ BC, :]) * 0.08838835, -inf)
    online_softmax(acc, top, total, s, V[b, h, n :+ BC, :])
  }
  var s = where(Tree[:, :] != 0, dot_t(q, K[b, h, prefix :+ 64, :]) * 0.08838835, -inf)
  online_softmax(acc, top, total, s, V[b, h, prefix :+ 64, :])
  O[b, h, :, :] = acc / total
}

// Before MLA decodes, each head's query is multiplied into the latent space of the cache.
@autotune(BT in [128, 64], BN in [128, 256, 64])
kernel absorb_queries(Q: tensor<bf16>[T, H, 128], W: tensor<bf16>[H, 128, N], Y: tensor<bf16>[T, H, N]) {
  let (t, n, h) = (ctx.block.x * BT, ctx.block.y * BN, ctx.block.z)
  Y[t :+ BT, h, n :+ BN] = dot(Q[t :+ BT, h, :], W[h, :, n :+ BN])
}

// BitNet's linear layer: weights of -1, 0 or 1 in two bits, and activations of 8 bits with a scale for each token
@autotune(BM in [128, 256], BN in [128, 256, 64])
kernel ternary_linear(X: tensor<i8>[M, K], W: tensor<u8>[N, K / 4], Scales: tensor<f32>[M, 1], Y: tensor<bf16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<i32>[BM, BN] = 0
  for k in range(0, K, 128) {
    let w = i8(unpack(W[n :+ BN, k / 4 :+ 32], u2) - 1)
    acc += dot_t(X[m :+ BM, k :+ 128], w)
  }
  Y[m :+ BM, n :+ BN] = f32(acc) * Scales[m :+ BM, :]
}

// Quest's bound on a query's score with any key of a page, from the page's least and greatest value in each channel
@autotune(BP in [32, 128])
kernel page_bounds(Q: tensor<f16>[B, H, 128], Least: tensor<f16>[B, H, P, 128], Greatest: tensor<f16>[B, H, P, 128],
                   Bounds: tensor<f32>[B, H, P]) {
  let (p, h, b) = (ctx.block.x * BP, ctx.block.y, ctx.block.z)
  let q = f32(Q[b, h, :])
  let best = max(q * Least[b, h, p :+ BP, :], q * Greatest[b, h, p :+ BP, :])
  Bounds[b, h, p :+ BP] = transpose(rowsum(best))
}

// The head of an embedding model: the mean of a text's tokens that are not padding, scaled to length 1
@autotune(BT in [8, 32], THREADS in [256, 512])
@launch(THREADS)
kernel mean_pool(Hidden: tensor<bf16>[B, T, D], Mask: tensor<i32>[B, T], Y: tensor<f32>[B, D]) {
  let b = ctx.block.x
  var total: tile<f32>[1, D] = 0.0
  var count: tile<f32>[1, 1] = 0.0
  for t in range(0, T, BT) {
    let mask = f32(Mask[b, t :+ BT])
    total += colsum(f32(Hidden[b, t :+ BT, :]) * transpose(mask))
    count += rowsum(mask)
  }
  var mean = total / max(count, 1.0)
  l2_normalize(mean, 1e-12)
  Y[b, :] = mean
}

// The gradient of the weights of a 3 x 3 convolution, with channels last. A CTA has one tap, and takes 8 x 8 pixels at a time.
@autotune(BF in [128, 64], BC in [128, 256, 64])
kernel filter_gradient(X: tensor<bf16>[B, H, W, C], DY: tensor<bf16>[B, H, W, F], DK: tensor<bf16>[F, 3, 3, C]) {
  let (f, c) = (ctx.block.x * BF, ctx.block.y * BC)
  let (r, s) = (ctx.block.z / 3, ctx.block.z % 3)
  var acc: tile<f32>[BF, BC] = 0.0
  for b in range(B) {
    for h in range(0, H, 8) {
      for w in range(0, W, 8) {
        let dy = reshape(DY[b, h :+ 8, w :+ 8, f :+ BF], 64, BF)
        let x = reshape(X[b, h + r - 1 :+ 8, w + s - 1 :+ 8, c :+ BC], 64, BC)
        acc += dot(transpose(dy), x)
      }
    }
  }
  DK[f :+ BF, r, s, c :+ BC] = acc
}

// SigLIP's loss, added to Loss for each image. Image i matches text i and no other.
@autotune(BM in [128, 64], BN in [128, 256, 64])
kernel pairwise_sigmoid_loss(Images: tensor<bf16>[N, D], Texts: tensor<bf16>[N, D], scale: f32, bias: f32,
                             Loss: tensor<f32>[N, 1]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, D, 64) {
    acc += dot_t(Images[m :+ BM, k :+ 64], Texts[n :+ BN, k :+ 64])
  }
  let logits = acc * scale + bias
  let losses = -log_sigmoid(where(m + iota(0) == n + iota(1), logits, -logits))
  atomic_add(Loss[m :+ BM, :], rowsum(where(n + iota(1) < N, losses, 0.0)))
}

// The gradient of attention's scores, from its probabilities and their gradient, as in Megatron
@autotune(ROWS in [1, 4], THREADS in [128, 256])
@launch(THREADS)
kernel softmax_backward(P: tensor<bf16>[M, N], DP: tensor<bf16>[M, N], scale: f32, DS: tensor<bf16>[M, N]) {
  let m = ctx.block.x * ROWS
  let p = f32(P[m :+ ROWS, :])
  let dp = f32(DP[m :+ ROWS, :])
  DS[m :+ ROWS, :] = scale * p * (dp - rowsum(p * dp))
}

// Adafactor's second moments: the mean square of a gradient along each row and each column, added to what has been decayed
@autotune(BM in [32, 128], BN in [128, 256])
kernel factored_moments(G: tensor<f32>[M, N], weight: f32, Rows: tensor<f32>[M, 1], Columns: tensor<f32>[1, N]) {
  let m = ctx.block.y * BM
  let n = ctx.block.x * BN
  let squares = square(G[m :+ BM, n :+ BN])
  atomic_add(Rows[m :+ BM, :], rowsum(squares) * (weight / f32(N)))
  atomic_add(Columns[:, n :+ BN], colsum(squares) * (weight / f32(M)))
}

// A step of the Lion optimizer with no master weights: the new weight is rounded to bf16 at random.
@autotune(TILE in [1024, 4096])
kernel lion(G: tensor<bf16>[N], rate: f32, decay: f32, seed: i32, P: tensor<bf16>[N], Momentum: tensor<f32>[N]) {
  let at = ctx.block.x * TILE
  let g = f32(G[at :+ TILE])
  var momentum = Momentum[at :+ TILE]
  let p = f32(P[at :+ TILE]) * (1.0 - rate * decay) - rate * sign(0.9 * momentum + 0.1 * g)
  let noise = hash32((at + arange(TILE)) ^ seed) & 0xFFFF
  P[at :+ TILE] = bitcast((bitcast(p, i32) + noise) & ~0xFFFF, f32)
  Momentum[at :+ TILE] = 0.99 * momentum + 0.01 * g
}

// U-Net's transposed convolution of 2 x 2 with a stride of 2, with channels last. A CTA has one tap, and TH x 16 pixels.
@autotune(TH in [8, 16], BF in [128, 256, 64])
kernel up_convolution(X: tensor<f16>[B, H, W, C], K: tensor<f16>[C, 2, 2, F], Bias: tensor<f16>[F],
                      Y: tensor<f16>[B, 2 * H, 2 * W, F]) {
  let (r, s, f) = (ctx.block.x % 2, ctx.block.x / 2 % 2, ctx.block.x / 4 * BF)
  let (h, w) = (ctx.block.y / cdiv(W, 16) * TH, ctx.block.y % cdiv(W, 16) * 16)
  let b = ctx.block.z
  var acc: tile<f32>[TH * 16, BF] = 0.0
  for c in range(0, C, 64) {
    acc += dot(reshape(X[b, h :+ TH, w :+ 16, c :+ 64], TH * 16, 64), K[c :+ 64, r, s, f :+ BF])
  }
  Y[b, 2 * h + r :+ TH : 2, 2 * w + s :+ 16 : 2, f :+ BF] = reshape(acc + Bias[f :+ BF], TH, 16, BF)
}

// The Euclidean distance of each pair of descriptors, in true f32
@autotune(BM in [128, 64], BN in [128, 64])
kernel distances(X: tensor<f32>[M, D], Y: tensor<f32>[N, D], Out: tensor<f32>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var products: tile<f32>[BM, BN] = 0.0
  var xx: tile<f32>[BM, 1] = 0.0
  var yy: tile<f32>[BN, 1] = 0.0
  for k in range(0, D, 32) {
    let x = X[m :+ BM, k :+ 32]
    let y = Y[n :+ BN, k :+ 32]
    products += dot_t(x, y)
    xx += rowsum(x * x)
    yy += rowsum(y * y)
  }
  Out[m :+ BM, n :+ BN] = sqrt(max(xx + transpose(yy) - 2.0 * products, 0.0))
}

// A separable Gaussian blur of seven taps, with zeros around the image
@autotune(TH in [16, 64], TW in [64, 128])
kernel gaussian_blur(X: tensor<f32>[B, H, W], Taps: tensor<f32>[7], Y: tensor<f32>[B, H, W]) {
  let (w, h, b) = (ctx.block.x * TW, ctx.block.y * TH, ctx.block.z)
  var across: tile<f32>[TH + 6, TW] = 0.0
  for<const> i in range(7) {
    across += Taps[i] * X[b, h - 3 :+ TH + 6, w + i - 3 :+ TW]
  }
  var down: tile<f32>[TH, TW] = 0.0
  for<const> i in range(7) {
    down += Taps[i] * across[i :+ TH, :]
  }
  Y[b, h :+ TH, w :+ TW] = down
}

// The intersection over the union of each pair of boxes, which are (left, top, right, bottom)
@autotune(BM in [16, 64], BN in [128, 256])
kernel box_iou(A: tensor<f32>[M, 4], B: tensor<f32>[N, 4], Out: tensor<f32>[M, N]) {
  let m = ctx.block.y * BM
  let n = ctx.block.x * BN
  let a = A[m :+ BM, :]
  let b = transpose(B[n :+ BN, :])
  let width = max(min(a[:, 2], b[2, :]) - max(a[:, 0], b[0, :]), 0.0)
  let height = max(min(a[:, 3], b[3, :]) - max(a[:, 1], b[1, :]), 0.0)
  let area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
  let area_b = (b[2, :] - b[0, :]) * (b[3, :] - b[1, :])
  let shared = width * height
  Out[m :+ BM, n :+ BN] = shared / (area_a + area_b - shared)
}

// JPEG's cosine transform of each block of 8 x 8 pixels, and its quantization
@autotune(BLOCKS in [16, 64])
kernel jpeg_blocks(Pixels: tensor<u8>[H, W], Basis: tensor<f32>[8, 8], Steps: tensor<f32>[8, 8],
                   Out: tensor<i16>[H / 8, W / 8, 8, 8]) {
  let (column, row) = (ctx.block.x * BLOCKS, ctx.block.y)
  let strip = f32(Pixels[row * 8 :+ 8, column * 8 :+ BLOCKS * 8]) - 128.0
  let blocks = permute(reshape(strip, 8, BLOCKS, 8), 1, 0, 2)
  let coefficients = dot_t(dot(Basis[:, :], blocks), Basis[:, :])
  Out[row, column :+ BLOCKS, :, :] = i16(round(coefficients / Steps[:, :]))
}
