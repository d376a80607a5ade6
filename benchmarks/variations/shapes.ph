// Kernels with stepped slices, rearranged tiles and batched dots. shapes.py has the sizes and the answers.

// Planes of 112 x 112, in windows of 2 x 2.
@autotune(ROWS in [14, 28, 56], THREADS in [128, 256])
@launch(THREADS)
kernel max_pool(X: tensor<f16>[P, H, W], Y: tensor<f16>[P, HO, WO]) {
  let (p, y) = (ctx.block.y, ctx.block.x * ROWS)
  let upper = max(X[p, 2 * y :+ ROWS : 2, 0 :+ WO : 2], X[p, 2 * y :+ ROWS : 2, 1 :+ WO : 2])
  let lower = max(X[p, 2 * y + 1 :+ ROWS : 2, 0 :+ WO : 2], X[p, 2 * y + 1 :+ ROWS : 2, 1 :+ WO : 2])
  Y[p, y :+ ROWS, :] = max(upper, lower)
}

// Windows of 3 x 3 that overlap, and reach one past each edge.
@autotune(ROWS in [8, 28, 56], THREADS in [128, 256])
@launch(THREADS)
kernel max_pool_padded(X: tensor<f32>[P, H, W], Y: tensor<f32>[P, HO, WO]) {
  let (p, y) = (ctx.block.y, ctx.block.x * ROWS)
  let plane = window(X[p, :, :], -inf)
  var best = full(-inf, ROWS, WO)
  for<const> down in range(-1, 2) {
    for<const> across in range(-1, 2) {
      best = max(best, plane[0, 2 * y + down :+ ROWS : 2, across :+ WO : 2])
    }
  }
  Y[p, y :+ ROWS, :] = best
}

// Rotary embedding of neighbouring pairs, in place.
@autotune(THREADS in [128, 256])
@launch(THREADS)
kernel rotate_pairs(C: tensor<f32>[T, 64], S: tensor<f32>[T, 64], X: tensor<f16>[T, 32, 128]) {
  let t = ctx.block.x
  let (even, odd) = (X[t, :, 0::2], X[t, :, 1::2])
  X[t, :, 0::2] = even * C[t, :] - odd * S[t, :]
  X[t, :, 1::2] = odd * C[t, :] + even * S[t, :]
}

@autotune(THREADS in [128, 256])
@launch(THREADS)
kernel reverse_rows(X: tensor<f16>[M, N], Y: tensor<f16>[M, N]) {
  Y[ctx.block.x, :] = flip<axis 1>(X[ctx.block.x, :])
}

// [batch, position, head, channel] as [batch, head, channel, position].
@autotune(BT in [64, 128], THREADS in [128, 256])
@launch(THREADS)
kernel heads_first(X: tensor<f16>[B, T, H, 64], Y: tensor<f16>[B, H, 64, T]) {
  let (h, t, b) = (ctx.block.x * 2, ctx.block.y * BT, ctx.block.z)
  Y[b, h :+ 2, :, t :+ BT] = permute(X[b, t :+ BT, h :+ 2, :], 0, 2, 3, 1)
}

@autotune(EACH in [2, 4], THREADS in [128, 256])
@launch(THREADS)
kernel small_products(A: tensor<f16>[B, N, N], W: tensor<f16>[B, N, N], C: tensor<f16>[B, N, N]) {
  let b = ctx.block.x * EACH
  C[b :+ EACH, :, :] = dot(A[b :+ EACH, :, :], W[b :+ EACH, :, :])
}

@autotune(BN in [128, 64])
@launch(256)
kernel paired_products(A: tensor<f16>[B, M, K], W: tensor<f16>[B, N, K], C: tensor<f16>[B, M, N]) {
  let (m, n, b) = (ctx.block.x * 128, ctx.block.y * BN, ctx.block.z * 2)
  var acc = zeros(f32, 2, 128, BN)
  for k in range(0, K, 32) {
    acc += dot_t(A[b :+ 2, m :+ 128, k :+ 32], W[b :+ 2, n :+ BN, k :+ 32])
  }
  C[b :+ 2, m :+ 128, n :+ BN] = acc
}

// Radix-2 Stockham steps, on 1024 complex numbers.
@autotune(THREADS in [128, 64, 32])
@launch(THREADS)
kernel fourier(X: tensor<f32>[B, 1024, 2], Y: tensor<f32>[B, 1024, 2]) {
  let (b, i) = (ctx.block.x, arange(1024))
  var (re, im) = (reshape(X[b, :, 0], 1024), reshape(X[b, :, 1], 1024))
  for stage in range(10) {
    let half = 1 << stage
    let j = i / (2 * half) * half + i % half
    let angle = f32(i & (2 * half - 1)) * (-3.14159265 / half)
    let (odd_re, odd_im) = (gather(re, j + 512), gather(im, j + 512))
    re = gather(re, j) + cos(angle) * odd_re - sin(angle) * odd_im
    im = gather(im, j) + cos(angle) * odd_im + sin(angle) * odd_re
  }
  Y[b, :, 0] = reshape(re, 1024, 1)
  Y[b, :, 1] = reshape(im, 1024, 1)
}

// Rows of three, which are too short for a vector.
@autotune(POINTS in [1024, 2048], THREADS in [128, 256])
@launch(THREADS)
kernel unit_vectors(P: tensor<f16>[N, 3], U: tensor<f16>[N, 3]) {
  let at = ctx.block.x * POINTS
  let p = f32(P[at :+ POINTS, :])
  U[at :+ POINTS, :] = p * rsqrt(rowsum(p * p) + 1e-6)
}
