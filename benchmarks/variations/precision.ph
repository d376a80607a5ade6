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
