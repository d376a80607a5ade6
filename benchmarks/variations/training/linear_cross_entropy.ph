@autotune(BM in [128, 64], BN in [256, 128])
@launch(2 * BM)
kernel loss(X: tensor<bf16>[M, K], W: tensor<bf16>[V, K], Labels: tensor<i32>[M, 1], Loss: tensor<f32>[M, 1]) {
  let m = ctx.block.x * BM
  var label = Labels[m :+ BM, :]
  var top: tile<f32>[BM, 1] = -inf
  var total: tile<f32>[BM, 1] = 0.0
  var hit: tile<f32>[BM, 1] = 0.0
  for v in range(0, V, BN) {
    var z: tile<f32>[BM, BN] = 0.0
    for k in range(0, K, 64) { z += dot_t(X[m :+ BM, k :+ 64], W[v :+ BN, k :+ 64]) }
    z = where(v + iota(-1) < V, z, -inf)
    hit += rowsum(where(v + iota(-1) == label, z, 0.0))
    let higher = max(top, rowmax(z))
    total = total * exp(top - higher) + rowsum(exp(z - higher))
    top = higher
  }
  Loss[m :+ BM, :] = top + log(total) - hit
}
