// Kernels on the widest and on the narrowest numbers. precision.py has their cases.

@autotune(BM in [128, 64], BN in [128, 64], BK in [16, 32])
kernel double_product(A: tensor<f64>[M, K], B: tensor<f64>[K, N], C: tensor<f64>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<f64>[BM, BN] = 0.0
  for k in range(0, K, BK) { acc += dot(A[m :+ BM, k :+ BK], B[k :+ BK, n :+ BN]) }
  C[m :+ BM, n :+ BN] = acc
}

// The trailing update of a Cholesky factorization
@autotune(BK in [16, 32])
kernel double_update(A: tensor<f64>[M, K], B: tensor<f64>[N, K], C: tensor<f64>[M, N], D: tensor<f64>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 128
  var acc: tile<f64>[128, 128] = 0.0
  for k in range(0, K, BK) { acc += dot_t(A[m :+ 128, k :+ BK], B[n :+ 128, k :+ BK]) }
  D[m :+ 128, n :+ 128] = C[m :+ 128, n :+ 128] - acc
}

kernel double_exp(X: tensor<f64>[N], Y: tensor<f64>[N]) {
  let at = ctx.block.x * 1024
  Y[at :+ 1024] = exp(X[at :+ 1024])
}

kernel double_sine(X: tensor<f64>[N], Y: tensor<f64>[N]) {
  let at = ctx.block.x * 1024
  Y[at :+ 1024] = sin(X[at :+ 1024])
}

// MXFP4 weights as checkpoints store them, with the scales apart
@autotune(BN in [64, 128], BK in [512, 256])
@launch(2 * BN)
kernel mx_weights(X: tensor<bf16>[M, K], W: tensor<u8>[N, K / 2], S: tensor<f8e8m0>[N, K / 32], Y: tensor<bf16>[M, N]) {
  let n = ctx.block.x * BN
  let m = ctx.block.y * 16
  var acc: tile<f32>[16, BN] = 0.0
  for k in range(0, K, BK) {
    let q = reshape(unpack(W[n :+ BN, k / 2 :+ BK / 2], f4e2m1), BN, BK / 32, 32)
    let w = q * reshape(S[n :+ BN, k / 32 :+ BK / 32], BN, BK / 32, 1)
    acc += dot_t(X[m :+ 16, k :+ BK], bf16(reshape(w, BN, BK)))
  }
  Y[m :+ 16, n :+ BN] = acc
}

kernel mx_quantize(X: tensor<bf16>[M, K], S: tensor<f8e8m0>[M, K / 32], Q: tensor<u8>[M, K / 2]) {
  let m = ctx.block.y * 8
  let k = ctx.block.x * 1024
  let x = reshape(f32(X[m :+ 8, k :+ 1024]), 256, 32)
  let scale = f8e8m0(rowmax(abs(x)) * 0.25)
  S[m :+ 8, k / 32 :+ 32] = reshape(scale, 8, 32)
  Q[m :+ 8, k / 2 :+ 512] = pack(reshape(x * rcp(scale), 8, 1024), f4e2m1, u8)
}

@autotune(BN in [64, 128])
@launch(2 * BN)
kernel unpacked_rows(X: tensor<f16>[M, K], W: tensor<i32>[K / 8, N], S: tensor<f16>[K / 128, N], Y: tensor<f16>[M, N]) {
  let n = ctx.block.x * BN
  let m = ctx.block.y * 16
  var acc: tile<f32>[16, BN] = 0.0
  for k in range(0, K, 128) {
    acc += dot(X[m :+ 16, k :+ 128], f16(unpack<axis 0>(W[k / 8 :+ 16, n :+ BN], i4)) * S[k / 128, n :+ BN])
  }
  Y[m :+ 16, n :+ BN] = acc
}
