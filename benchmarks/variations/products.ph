// Products that differ from the examples in epilogue, rank, spelling or block axes.
// products.py has the sizes, the answers and the peers.

fn gelu_of(x) = 0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

@autotune(BN in [256, 128])
kernel bias_gelu(X: tensor<bf16>[M, K], W: tensor<bf16>[N, K], bias: tensor<bf16>[N], Y: tensor<bf16>[M, N]) {
  let m = ctx.block.y * 128
  let n = ctx.block.x * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  acc += bias[n :+ BN]
  Y[m :+ 128, n :+ BN] = gelu_of(acc)
}

@autotune(BN in [256, 128])
kernel residual_first(A: tensor<f16>[M, K], B: tensor<f16>[K, N], R: tensor<f16>[M, N], C: tensor<f16>[M, N]) {
  let row = 128 * ctx.block.y
  let col = BN * ctx.block.x
  var acc: tile<f32>[128, BN] = R[row : row + 128, col : col + BN]
  for step in range((K + 63) / 64) {
    var a = A[row : row + 128, step * 64 : step * 64 + 64]
    var b = B[step * 64 :+ 64, col :+ BN]
    acc = dot(a, b) + acc
  }
  C[row :+ 128, col :+ BN] = acc
}

@autotune(BN in [128, 64])
kernel gated(X: tensor<f16>[M, K], G: tensor<f16>[N, K], U: tensor<f16>[N, K], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var gate: tile<f32>[128, BN] = 0.0
  var up: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    let x = X[m :+ 128, k :+ 64]
    gate += dot_t(x, G[n :+ BN, k :+ 64])
    up += dot_t(x, U[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = gate / (1.0 + exp(-gate)) * up
}

@autotune(BN in [256, 128])
kernel transposed_result(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[N, M]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  var k = 0
  while k < K {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
    k += 64
  }
  C[n :+ BN, m :+ 128] = transpose(acc)
}

@autotune(BN in [256, 128])
kernel rank_four(A: tensor<f16>[G, H, M, K], B: tensor<f16>[G, H, N, K], C: tensor<f16>[G, H, M, N]) {
  let g = ctx.block.x / H
  let h = ctx.block.x % H
  let m = ctx.block.z * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(A[g, h, m :+ 128, k :+ 64], B[g, h, n :+ BN, k :+ 64])
  }
  C[g, h, m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel one_block_axis(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let across = (N + BN - 1) / BN
  let m = ctx.block.x / across * 128
  let n = ctx.block.x % across * BN
  var acc: tile<f32>[128, BN] = 0.0
  for<unroll 2> k in range(0, K, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel own_tile_loop(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let down = (M + 127) / 128
  for tile in range(ctx.block.x, down * ((N + BN - 1) / BN), ctx.blocks.x) {
    let m = tile % down * 128
    let n = tile / down * BN
    var acc: tile<f32>[128, BN] = 0.0
    for k in range(0, K, 64) {
      acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
    }
    C[m :+ 128, n :+ BN] = acc
  }
}

@autotune(BN in [256, 128])
kernel scaled_input(X: tensor<f16>[M, K], S: tensor<f16>[1, K], W: tensor<f16>[N, K], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64] * S[:, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel low_rank(X: tensor<f16>[M, K], W: tensor<f16>[N, K], L: tensor<f16>[M, 32], U: tensor<f16>[N, 32],
                S: tensor<f32>[M, 1], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc = dot_t(L[m :+ 128, :], U[n :+ BN, :])
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = acc * S[m :+ 128, :]
}

@autotune(BN in [256, 128])
kernel library_loop(A: tensor<f16>[M, K], B: tensor<f16>[K, N], bias: tensor<f32>[1, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  matmul(acc, A, B, m, n, 64)
  C[m :+ 128, n :+ BN] = gelu(acc + bias[:, n :+ BN])
}

@autotune(BN in [256, 128])
kernel own_bands(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let in_group = 8 * cdiv(N, BN)
  let first = ctx.block.x / in_group * 8
  let height = min(cdiv(M, 128) - first, 8)
  let m = (first + ctx.block.x % in_group % height) * 128
  let n = ctx.block.x % in_group / height * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(cdiv(K, 64)) {
    acc += dot(A[m :+ 128, k * 64 :+ 64], B[k * 64 :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = f16(acc)
}

@autotune(BN in [128, 64])
kernel complex_parts(Ar: tensor<f16>[M, K], Ai: tensor<f16>[M, K], Br: tensor<f16>[K, N], Bi: tensor<f16>[K, N],
                     Cr: tensor<f16>[M, N], Ci: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var re: tile<f32>[128, BN] = 0.0
  var im: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    let ar = Ar[m :+ 128, k :+ 64]
    let ai = Ai[m :+ 128, k :+ 64]
    let br = Br[k :+ 64, n :+ BN]
    let bi = Bi[k :+ 64, n :+ BN]
    re += dot(ar, br) - dot(ai, bi)
    im += dot(ar, bi) + dot(ai, br)
  }
  Cr[m :+ 128, n :+ BN] = re
  Ci[m :+ 128, n :+ BN] = im
}

@autotune(BN in [256, 128])
kernel two_loops(X: tensor<f16>[M, K], W: tensor<f16>[N, K], H: tensor<f16>[M, L], U: tensor<f16>[N, L],
                 Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  for k in range(0, L, 64) {
    acc += dot_t(H[m :+ 128, k :+ 64], U[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = tanh(acc)
}

@autotune(BN in [256, 128])
kernel scaled_turns(A: tensor<f16>[M, K], B: tensor<f16>[K, N], alpha: f32, C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = C[m :+ 128, n :+ BN]
  for k in range(0, K, 64) {
    acc -= alpha * dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128, 64])
kernel atomic_parts(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  let share = round_up(cdiv(K, ctx.blocks.z), 64)
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(ctx.block.z * share, min(K, (ctx.block.z + 1) * share), 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  atomic_add(C[m :+ 128, n :+ BN], acc)
}

@autotune(BK in [256, 128])
kernel weight_gradient(dY: tensor<bf16>[M, N], X: tensor<bf16>[M, K], dW: tensor<bf16>[N, K], db: tensor<f32>[1, N]) {
  let n = ctx.block.x * 128
  let k = ctx.block.y * BK
  var acc: tile<f32>[128, BK] = 0.0
  var total: tile<f32>[1, 128] = 0.0
  for m in range(0, M, 64) {
    let dy = dY[m :+ 64, n :+ 128]
    acc += dot(transpose(dy), X[m :+ 64, k :+ BK])
    total += colsum(f32(dy))
  }
  dW[n :+ 128, k :+ BK] = acc
  if ctx.block.y == 0 { db[:, n :+ 128] = total }
}

@autotune(BN in [256, 128])
kernel normed_input(X: tensor<f16>[M, K], W: tensor<f16>[N, K], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  var squares: tile<f32>[128, 1] = 0.0
  for k in range(0, K, 64) {
    let x = X[m :+ 128, k :+ 64]
    squares += rowsum(f32(x) * f32(x))
    acc += dot_t(x, W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = acc * rsqrt(squares / K + 1e-6)
}

@autotune(BN in [256, 128], BK in [128, 64])
kernel byte_products(A: tensor<i8>[M, K], B: tensor<i8>[N, K], SA: tensor<f32>[M, 1], SB: tensor<f32>[1, N],
                     C: tensor<bf16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<i32>[128, BN] = 0
  for k in range(0, K, BK) {
    acc += dot_t(A[m :+ 128, k :+ BK], B[n :+ BN, k :+ BK])
  }
  C[m :+ 128, n :+ BN] = f32(acc) * SA[m :+ 128, :] * SB[:, n :+ BN]
}

@autotune(BN in [256, 128])
kernel byte_weights(X: tensor<f16>[M, K], W: tensor<i8>[N, K], S: tensor<f32>[1, N], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], f16(W[n :+ BN, k :+ 64]))
  }
  Y[m :+ 128, n :+ BN] = acc * S[:, n :+ BN]
}

@autotune(BN in [256, 128])
kernel log_partition(X: tensor<f16>[M, K], W: tensor<f16>[N, K], L: tensor<f32>[M, 1]) {
  let m = ctx.block.x * 128
  var top: tile<f32>[128, 1] = -inf
  var total: tile<f32>[128, 1] = 0.0
  for n in range(0, N, BN) {
    var logits: tile<f32>[128, BN] = 0.0
    for k in range(0, K, 64) {
      logits += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
    }
    logits = where(n + iota(1) < N, logits, -inf)
    let next = max(top, rowmax(logits))
    total = total * exp(top - next) + rowsum(exp(logits - next))
    top = next
  }
  L[m :+ 128, :] = top + log(total)
}

@autotune(BN in [128, 256])
kernel nearest_centre(X: tensor<f16>[M, 128], C: tensor<f16>[N, 128], norms: tensor<f32>[1, N], D: tensor<f32>[M, 1]) {
  let m = ctx.block.x * 128
  let x = X[m :+ 128, :]
  var best: tile<f32>[128, 1] = inf
  for n in range(0, N, BN) {
    let distance = norms[:, n :+ BN] - 2.0 * dot_t(x, C[n :+ BN, :])
    best = min(best, rowmin(where(n + iota(1) < N, distance, inf)))
  }
  D[m :+ 128, :] = best
}

@autotune(BN in [256, 128])
kernel skipped_blocks(A: tensor<f16>[M, K], B: tensor<f16>[K, N], used: tensor<i32>[R, S], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    if used[ctx.block.x, k / 64] == 0 { continue }
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel early_exit(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  if m >= M || n >= N { return }
  var acc: tile<f32>[128, BN] = 0.0
  var k = 0
  while true {
    if k >= K { break }
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
    k += 64
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel convolution(X: tensor<f16>[B, L, C], W: tensor<f16>[T, N, C], Y: tensor<f16>[B, L, N]) {
  let at = ctx.block.x * 128
  let n = ctx.block.y * BN
  let b = ctx.block.z
  var acc: tile<f32>[128, BN] = 0.0
  for tap in range(T) {
    for c in range(0, C, 64) {
      acc += dot_t(X[b, at + tap - T / 2 :+ 128, c :+ 64], W[tap, n :+ BN, c :+ 64])
    }
  }
  Y[b, at :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel two_results(X: tensor<bf16>[M, K], W: tensor<bf16>[N, K], bias: tensor<bf16>[1, N], Z: tensor<bf16>[M, N],
                   Y: tensor<bf16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = bias[:, n :+ BN]
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Z[m :+ 128, n :+ BN] = acc
  Y[m :+ 128, n :+ BN] = silu(acc)
}

kernel normed_result(X: tensor<f16>[M, K], W: tensor<f16>[256, K], g: tensor<f32>[1, 256], b: tensor<f32>[1, 256],
                     Y: tensor<f16>[M, 256]) {
  let m = ctx.block.x * 128
  var acc: tile<f32>[128, 256] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[:, k :+ 64])
  }
  layer_norm(acc, g[:, :], b[:, :], 1e-5)
  Y[m :+ 128, :] = acc
}

@autotune(BH in [128, 64])
kernel two_layers(X: tensor<f16>[M, 128], U: tensor<f16>[H, 128], bias: tensor<f32>[1, H], V: tensor<f16>[H, 128],
                  Y: tensor<f16>[M, 128]) {
  let m = ctx.block.x * 128
  var y: tile<f32>[128, 128] = 0.0
  for h in range(0, H, BH) {
    let hidden = relu(dot_t(X[m :+ 128, :], U[h :+ BH, :]) + bias[:, h :+ BH])
    y += dot(f16(hidden), V[h :+ BH, :])
  }
  Y[m :+ 128, :] = y
}

@autotune(BN in [64, 80])
kernel three_results(X: tensor<f16>[M, K], W: tensor<f16>[3, N, K], Q: tensor<f16>[M, N], Kx: tensor<f16>[M, N],
                     V: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var q: tile<f32>[128, BN] = 0.0
  var k: tile<f32>[128, BN] = 0.0
  var v: tile<f32>[128, BN] = 0.0
  for i in range(0, K, 64) {
    let x = X[m :+ 128, i :+ 64]
    q += dot_t(x, W[0, n :+ BN, i :+ 64])
    k += dot_t(x, W[1, n :+ BN, i :+ 64])
    v += dot_t(x, W[2, n :+ BN, i :+ 64])
  }
  Q[m :+ 128, n :+ BN] = q
  Kx[m :+ 128, n :+ BN] = k
  V[m :+ 128, n :+ BN] = v
}

@autotune(BN in [256, 128])
kernel gated_halves(X: tensor<f16>[M, K], W: tensor<f16>[N, K], Y: tensor<f16>[M, H]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  for j in range(0, BN, 128) {
    Y[m :+ 128, (n + j) / 2 :+ 64] = swiglu(acc[:, j :+ 64], acc[:, j + 64 :+ 64])
  }
}

@autotune(BM in [256, 128])
kernel rotated_result(X: tensor<f16>[M, K], W: tensor<f16>[N, K], C: tensor<f32>[M, 64], S: tensor<f32>[M, 64],
                      Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * 128
  var acc: tile<f32>[BM, 128] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ BM, k :+ 64], W[n :+ 128, k :+ 64])
  }
  rope(acc, C[m :+ BM, :], S[m :+ BM, :])
  Y[m :+ BM, n :+ 128] = acc
}

@tensorcore(tf32)
@autotune(BN in [256, 128])
kernel ten_bits(A: tensor<f32>[M, K], B: tensor<f32>[N, K], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 32) {
    acc += dot_t(A[m :+ 128, k :+ 32], B[n :+ BN, k :+ 32])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel row_statistics(X: tensor<f16>[M, K], W: tensor<f16>[N, K], R: tensor<f16>[M, N], Y: tensor<f16>[M, N],
                      squares: tensor<f32>[M, 1]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  acc += R[m :+ 128, n :+ BN]
  atomic_add(squares[m :+ 128, :], rowsum(acc * acc))
  Y[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel through_activation(dY: tensor<bf16>[M, K], W: tensor<bf16>[K, N], Z: tensor<bf16>[M, N], dZ: tensor<bf16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(dY[m :+ 128, k :+ 64], W[k :+ 64, n :+ BN])
  }
  let z = f32(Z[m :+ 128, n :+ BN])
  let s = sigmoid(z)
  dZ[m :+ 128, n :+ BN] = acc * s * (1.0 + z * (1.0 - s))
}

@autotune(BN in [256, 128])
kernel summed_operand(A: tensor<f16>[M, K], B: tensor<f16>[K, N], D: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN] + D[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

kernel plain_tiles(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 128
  var a: tile<f16>[128, 32]
  var b: tile<f16>[32, 128]
  var acc: tile<f32>[128, 128] = 0.0
  for k in range(0, K, 32) {
    a[:, :] = A[m :+ 128, k :+ 32]
    b[:, :] = B[k :+ 32, n :+ 128]
    barrier()
    acc[:, :] += dot(a, b)
    barrier()
  }
  C[m :+ 128, n :+ 128] = acc
}

@autotune(BN in [256, 128])
kernel views_of_views(A: tensor<f16>[G, M, K], B: tensor<f16>[G, K, N], C: tensor<f16>[G, M, N]) {
  let rows = A[ctx.block.z, ctx.block.x * 128 :+ 128, :]
  let cols = B[ctx.block.z, :, ctx.block.y * BN :+ BN]
  let out = C[ctx.block.z, ctx.block.x * 128 :+ 128, ctx.block.y * BN :+ BN]
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(rows[0, :, k :+ 64], cols[0, k :+ 64, :])
  }
  out[0, :, :] = acc
}

@autotune(BN in [256, 128])
kernel equal_parts(A: tensor<f16>[M, K], B: tensor<f16>[K, N], P: tensor<f32>[S, M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  let span = K / S
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(ctx.block.z * span, (ctx.block.z + 1) * span, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  P[ctx.block.z, m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel given_offsets(A: tensor<f16>[M, W], B: tensor<f16>[K, V], first_k: i32, first_n: i32, C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(A[m :+ 128, first_k + k :+ 64], B[k :+ 64, first_n + n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel backwards(A: tensor<bf16>[M, G, K], B: tensor<bf16>[K, G, N], bias: tensor<f32>[G, M], C: tensor<bf16>[M, G, N]) {
  let g = ctx.block.y
  let m = (ctx.blocks.z - 1 - ctx.block.z) * 128
  let n = ctx.block.x * BN
  var acc: tile<f32>[128, BN] = 0.0
  for i in range(cdiv(K, 64)) {
    let k = (cdiv(K, 64) - 1 - i) * 64
    var a: tile<bf16>[128, 64] = A[m :+ 128, g, k :+ 64]
    var b: tile<bf16>[64, BN] = B[k :+ 64, g, n :+ BN]
    acc = acc + dot(a, b)
  }
  C[m :+ 128, g, n :+ BN] = acc + transpose(bias[g, m :+ 128])
}

kernel stacked_sums(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 256
  let n = ctx.block.y * 128
  var upper: tile<f32>[128, 128] = 0.0
  var lower: tile<f32>[128, 128] = 0.0
  for k in range(0, K, 64) {
    let b = B[k :+ 64, n :+ 128]
    upper += dot(A[m :+ 128, k :+ 64], b)
    lower += dot(A[m + 128 :+ 128, k :+ 64], b)
  }
  C[m :+ 128, n :+ 128] = upper
  C[m + 128 :+ 128, n :+ 128] = lower
}

kernel half_steps(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 256
  var acc: tile<f32>[128, 256] = 0.0
  for k in range(0, K, 64) {
    var a = A[m :+ 128, k :+ 64]
    var b = B[k :+ 64, n :+ 256]
    for j in range(0, 64, 16) {
      acc += dot(a[:, j :+ 16], b[j :+ 16, :])
    }
  }
  C[m :+ 128, n :+ 256] = acc
}

kernel own_prefetch(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 256
  var acc: tile<f32>[128, 256] = 0.0
  var a = A[m :+ 128, 0 :+ 64]
  var b = B[0 :+ 64, n :+ 256]
  for k in range(0, K, 64) {
    acc += dot(a, b)
    a = A[m :+ 128, k + 64 :+ 64]
    b = B[k + 64 :+ 64, n :+ 256]
  }
  C[m :+ 128, n :+ 256] = acc
}

@autotune(BN in [256, 128])
kernel last_step_apart(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc = dot(A[m :+ 128, 0 :+ 64], B[0 :+ 64, n :+ BN])
  for k in range(64, K / 64 * 64, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  if K > 64 && K % 64 != 0 {
    acc += dot(A[m :+ 128, K / 64 * 64 :+ 64], B[K / 64 * 64 :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel chosen_epilogue(X: tensor<f16>[M, K], W: tensor<f16>[N, K], bias: tensor<f16>[1, N], kind: i32,
                       Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  if kind > 0 { acc += bias[:, n :+ BN] }
  if kind == 2 {
    Y[m :+ 128, n :+ BN] = relu(acc)
  } else {
    Y[m :+ 128, n :+ BN] = acc
  }
}

@autotune(BN in [256, 128])
kernel column_statistics(X: tensor<f16>[M, K], W: tensor<f16>[N, K], Y: tensor<f16>[M, N], sums: tensor<f32>[1, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = acc
  atomic_add(sums[:, n :+ BN], colsum(acc * acc))
}

@autotune(BN in [256, 128])
kernel bytes_out(X: tensor<f16>[M, K], W: tensor<f16>[N, K], Y: tensor<i8>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = i8(round(clamp(acc * 40.0, -127.0, 127.0)))
}

@autotune(BN in [256, 128])
kernel group_scales(X: tensor<f16>[M, K], W: tensor<i8>[N, K], S: tensor<f16>[N, G], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], f16(W[n :+ BN, k :+ 64]) * S[n :+ BN, k / 128])
  }
  Y[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel untransposed_bytes(A: tensor<i8>[M, K], B: tensor<i8>[K, N], C: tensor<i32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<i32>[128, BN] = 0
  for k in range(0, K, 128) {
    acc += dot(A[m :+ 128, k :+ 128], B[k :+ 128, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel image_convolution(X: tensor<f16>[B, H, W, C], F: tensor<f16>[3, 3, N, C], Y: tensor<f16>[B, H, W, N]) {
  let b = ctx.block.z
  let h = ctx.block.x / cdiv(W, 16) * 8
  let w = ctx.block.x % cdiv(W, 16) * 16
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for tap in range(9) {
    for c in range(0, C, 64) {
      let patch = reshape(X[b, h + tap / 3 - 1 :+ 8, w + tap % 3 - 1 :+ 16, c :+ 64], 128, 64)
      acc += dot_t(patch, F[tap / 3, tap % 3, n :+ BN, c :+ 64])
    }
  }
  Y[b, h :+ 8, w :+ 16, n :+ BN] = reshape(acc, 8, 16, BN)
}

@autotune(BN in [256, 128])
@launch(512)
kernel many_threads(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@launch(128)
kernel few_threads(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 128
  var acc: tile<f32>[128, 128] = 0.0
  for k in range(0, K, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ 128])
  }
  C[m :+ 128, n :+ 128] = acc
}

@autotune(BN in [256, 128])
kernel own_masks(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    let a = where(k + iota(1) < K, A[m :+ 128, k :+ 64], 0.0)
    let b = where(k + iota(0) < K, B[k :+ 64, n :+ BN], 0.0)
    acc += dot(a, b)
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128], BK in [32, 16])
kernel single_linear(X: tensor<f32>[M, K], W: tensor<f32>[N, K], bias: tensor<f32>[N], Y: tensor<f32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, BK) {
    acc += dot_t(X[m :+ 128, k :+ BK], W[n :+ BN, k :+ BK])
  }
  Y[m :+ 128, n :+ BN] = relu(acc + bias[n :+ BN])
}

@autotune(BN in [128, 64], BK in [32, 16])
kernel single_batched(A: tensor<f32>[G, K, M], B: tensor<f32>[G, K, N], C: tensor<f32>[G, M, N]) {
  let g = ctx.block.z
  let m = ctx.block.y * 128
  let n = ctx.block.x * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, BK) {
    acc += dot(transpose(A[g, k :+ BK, m :+ 128]), B[g, k :+ BK, n :+ BN])
  }
  C[g, m :+ 128, n :+ BN] = acc
}

@autotune(BM in [128, 256], BN in [128, 256])
kernel one_step(X: tensor<f16>[M, 128], W: tensor<f16>[N, 128], Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  Y[m :+ BM, n :+ BN] = dot_t(X[m :+ BM, :], W[n :+ BN, :])
}

@autotune(BM in [128, 64], BK in [64, 128])
kernel narrow_result(X: tensor<bf16>[M, K], W: tensor<bf16>[16, K], Y: tensor<f32>[M, 16]) {
  let m = ctx.block.x * BM
  var acc: tile<f32>[BM, 16] = 0.0
  for k in range(0, K, BK) {
    acc += dot_t(X[m :+ BM, k :+ BK], W[:, k :+ BK])
  }
  softmax(acc)
  Y[m :+ BM, :] = acc
}

@launch(128)
kernel small_batches(A: tensor<f16>[G, 64, 64], B: tensor<f16>[G, 64, 64], C: tensor<f16>[G, 64, 64]) {
  let g = ctx.block.x
  C[g, :, :] = dot(A[g, :, :], B[g, :, :])
}

@autotune(BN in [256, 128])
kernel lower_half(A: tensor<f16>[N, K], C: tensor<f16>[N, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  if n < m + 128 {
    for k in range(0, K, 64) {
      acc += dot_t(A[m :+ 128, k :+ 64], A[n :+ BN, k :+ 64])
    }
  }
  C[m :+ 128, n :+ BN] = where(n + iota(1) <= m + iota(0), acc, 0.0)
}

@autotune(BN in [256, 128])
kernel triangular(A: tensor<f16>[M, M], B: tensor<f16>[M, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, m + 128, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
}

@autotune(BN in [256, 128])
kernel dropped_out(X: tensor<f16>[M, K], W: tensor<f16>[N, K], R: tensor<f16>[M, N], keep: f32, Y: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] = R[m :+ 128, n :+ BN] + dropout(acc, 1.0 - keep, 7, (m + iota(0)) * N + n + iota(1))
}

@autotune(BN in [256, 128])
kernel wide_addends(X: tensor<f16>[M, K], W: tensor<f16>[N, K], G: tensor<f16>[M, N], Y: tensor<f32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[m :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  Y[m :+ 128, n :+ BN] += acc * G[m :+ 128, n :+ BN]
}

@autotune(BN in [256, 128])
kernel split_heads(X: tensor<f16>[B, T, K], W: tensor<f16>[N, K], Y: tensor<f16>[B, H, T, 64]) {
  let t = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(X[ctx.block.z, t :+ 128, k :+ 64], W[n :+ BN, k :+ 64])
  }
  for j in range(BN / 64) {
    Y[ctx.block.z, n / 64 + j, t :+ 128, :] = acc[:, 64 * j :+ 64]
  }
}

@persistent
@autotune(BN in [256, 128])
kernel counted_tiles(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
  let across = cdiv(N, BN)
  var tile = ctx.block.x
  while tile < cdiv(M, 128) * across {
    var acc: tile<f32>[128, BN] = 0.0
    matmul(acc, A, B, tile / across * 128, tile % across * BN, 64)
    C[tile / across * 128 :+ 128, tile % across * BN :+ BN] = acc
    tile += ctx.blocks.x
  }
}

@autotune(BN in [256, 128])
kernel signalled_tiles(A: tensor<f16>[M, K], B: tensor<f16>[K, N], Done: tensor<i32>[2], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * BN
  var acc: tile<f32>[128, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ BN])
  }
  C[m :+ 128, n :+ BN] = acc
  if atomic_add(Done, 0, 1) == ctx.blocks.x * ctx.blocks.y - 1 {
    Done[0] = 0
    Done[1] = Done[1] + 1
  }
}
