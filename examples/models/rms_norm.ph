// RMS norm for training: the forward pass, and the gradients of its input and its weight

@const(N = 4096)  // the length of a row; pin it for another
@types(T in [f16, bf16])
@autotune(THREADS in [128, 512])
@launch(THREADS)
kernel forward(X: tensor<T>[M, N], W: tensor<T>[1, N], Y: tensor<T>[M, N], Scale: tensor<f32>[M, 1], eps: f32) {
  let row = ctx.block.x
  let x = f32(X[row, :])
  let scale = rsqrt(rowmean(x * x) + eps)
  Y[row, :] = x * scale * W[:, :]
  Scale[row, :] = scale
}

// A block takes every PARTS-th row, and sums their share of the weight's gradient in registers.
// The caller chooses PARTS by the size of Parts: twice the GPU's SMs is plenty.
@const(N = 4096)
@types(T in [f16, bf16])
@autotune(THREADS in [256, 512])
@launch(THREADS, 2)
kernel backward(X: tensor<T>[M, N], W: tensor<T>[1, N], Scale: tensor<f32>[M, 1], dY: tensor<T>[M, N],
                dX: tensor<T>[M, N], Parts: tensor<f32>[PARTS, N]) {
  var w = W[:, :]
  var dw: tile<f32>[1, N] = 0.0
  for row in range(ctx.block.x, M, PARTS) {
    let normed = X[row, :] * Scale[row, :]
    let dy = f32(dY[row, :])
    dX[row, :] = (dy * w - normed * rowmean(dy * w * normed)) * Scale[row, :]
    dw += dy * normed
  }
  Parts[ctx.block.x, :] = dw
}

@types(T in [f16, bf16])
kernel weight_gradient(Parts: tensor<f32>[PARTS, N], dW: tensor<T>[1, N]) {
  let n = ctx.block.x * 32
  var total: tile<f32>[128, 32] = 0.0
  for part in range(0, PARTS, 128) {
    total += Parts[part :+ 128, n :+ 32]
  }
  dW[:, n :+ 32] = colsum(total)
}
