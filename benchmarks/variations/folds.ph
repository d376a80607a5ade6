// Folds and scans along each axis of a tensor. folds.py has the sizes and the answers.

@autotune(BC in [32, 64, 256])
kernel sum_axis_0(X: tensor<f32>[A, B, C], Y: tensor<f32>[1, B, C]) {
  let (b, c) = (ctx.block.y, ctx.block.x * BC)
  Y[:, b, c :+ BC] = sum<axis 0>(X[:, b, c :+ BC])
}

@autotune(BC in [32, 64, 256])
kernel max_axis_1(X: tensor<f32>[A, B, C], Y: tensor<f32>[A, 1, C]) {
  let (a, c) = (ctx.block.y, ctx.block.x * BC)
  Y[a, :, c :+ BC] = max<axis 1>(X[a, :, c :+ BC])
}

@autotune(BB in [8, 16])
kernel argmax_axis_2(X: tensor<f32>[A, B, C], Y: tensor<i32>[A, B, 1]) {
  let (a, b) = (ctx.block.y, ctx.block.x * BB)
  Y[a, b :+ BB, :] = argmax<axis 2>(X[a, b :+ BB, :])
}

@autotune(BC in [64, 128, 1024])
kernel cumsum_axis_0(X: tensor<f32>[A, B, C], Y: tensor<f32>[A, B, C]) {
  let (b, c) = (ctx.block.y, ctx.block.x * BC)
  Y[:, b, c :+ BC] = cumsum<axis 0>(X[:, b, c :+ BC])
}

@autotune(BC in [32, 64])
kernel cumsum_axis_1(X: tensor<f32>[A, B, C], Y: tensor<f32>[A, B, C]) {
  let (a, c) = (ctx.block.y, ctx.block.x * BC)
  Y[a, :, c :+ BC] = cumsum<axis 1>(X[a, :, c :+ BC])
}

@autotune(BB in [4, 8])
kernel cumsum_axis_2(X: tensor<f32>[A, B, C], Y: tensor<f32>[A, B, C]) {
  let (a, b) = (ctx.block.y, ctx.block.x * BB)
  Y[a, b :+ BB, :] = cumsum<axis 2>(X[a, b :+ BB, :])
}

fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)

// h = a * h + x
@autotune(BT in [64, 256], BD in [32, 64])
kernel recurrence(A: tensor<f32>[B, T, D], X: tensor<f32>[B, T, D], H: tensor<f32>[B, T, D]) {
  let (b, d) = (ctx.block.y, ctx.block.x * BD)
  var last: tile<f32>[1, BD] = 0.0
  for t in range(0, T, BT) {
    let (decay, own) = scan<axis 1>(A[b, t :+ BT, d :+ BD], X[b, t :+ BT, d :+ BD], link)
    let h = decay * last + own
    H[b, t :+ BT, d :+ BD] = h
    last = h[0, BT - 1, :]
  }
}
