// Plain loops whose grids leave SMs idle: they have few tiles, or a ragged last wave.

@autotune(BM in [128, 64], BN in [128, 64, 256])
@launch(2 * BM)
kernel deep(A: tensor<bf16>[M, K], B: tensor<bf16>[N, K], C: tensor<bf16>[M, N]) {
  let m = ctx.block.x * BM
  let n = ctx.block.y * BN
  var acc: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, 64) {
    acc += dot_t(A[m :+ BM, k :+ 64], B[n :+ BN, k :+ 64])
  }
  C[m :+ BM, n :+ BN] = acc
}

// The gradient of a linear layer's weights, added to what is there.
@autotune(BN in [128, 64])
@launch(256)
kernel long_batch(DY: tensor<f16>[T, M], X: tensor<f16>[T, N], Old: tensor<f32>[M, N], DW: tensor<f32>[M, N]) {
  let m = ctx.block.y * 128
  let n = ctx.block.x * BN
  var acc: tile<f32>[128, BN] = Old[m :+ 128, n :+ BN]
  for step in range(cdiv(T, 64)) {
    acc += dot(transpose(DY[step * 64 :+ 64, m :+ 128]), X[step * 64 :+ 64, n :+ BN])
  }
  DW[m :+ 128, n :+ BN] = acc
}

// A mixture of experts' router: its epilogue reduces each row.
@autotune(BK in [128, 64])
@launch(128)
kernel router(X: tensor<bf16>[M, K], W: tensor<bf16>[64, K], P: tensor<f32>[M, 64]) {
  let m = ctx.block.x * 64
  var logits: tile<f32>[64, 64] = 0.0
  for k in range(0, K, BK) {
    logits += dot_t(X[m :+ 64, k :+ BK], W[:, k :+ BK])
  }
  let weights = exp(logits - rowmax(logits))
  P[m :+ 64, :] = weights / rowsum(weights)
}

@autotune(BN in [128, 64])
@launch(128)
kernel few_rows(X: tensor<bf16>[M, K], W: tensor<bf16>[N, K], Y: tensor<bf16>[M, N]) {
  let n = ctx.block.x * BN
  var acc: tile<f32>[16, BN] = 0.0
  for k in range(0, K, 128) {
    acc += dot_t(X[0 :+ 16, k :+ 128], W[n :+ BN, k :+ 128])
  }
  Y[0 :+ 16, n :+ BN] = acc
}

// Column sums, with a CTA for few columns and all rows.
@autotune(BR in [32, 64], BN in [128, 256])
@launch(256)
kernel bias_gradient(X: tensor<bf16>[M, N], S: tensor<f32>[1, N]) {
  let n = ctx.block.x * BN
  var total: tile<f32>[1, BN] = 0.0
  for m in range(0, M, BR) {
    total += transpose(rowsum(transpose(f32(X[m :+ BR, n :+ BN]))))
  }
  S[:, n :+ BN] = total
}

// The scale that quantizes each of a few long rows, and the row's norm.
@autotune(BN in [4096, 2048])
@launch(256)
kernel row_scales(X: tensor<f32>[M, N], Top: tensor<f32>[M, 1], Norm: tensor<f32>[M, 1]) {
  let m = ctx.block.x
  var top: tile<f32>[1, 1] = 0.0
  var squares: tile<f32>[1, 1] = 0.0
  for n in range(0, N, BN) {
    let x = X[m, n :+ BN]
    top = max(top, rowmax(abs(x)))
    squares += rowsum(x * x)
  }
  Top[m, :] = top
  Norm[m, :] = sqrt(squares)
}
