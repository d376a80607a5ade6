// The product of a mixture of experts: Y[r] = X[Tokens[r]] @ W[e]^T for Starts[e] <= r < Starts[e + 1]
//
// The host never learns how many rows each expert has. The tiles of all experts are dealt
// out in turn to as many blocks as the GPU holds.

@types(T in [f16, bf16])
@autotune(BM in [128], BN in [128, 256], BK in [64])
@launch(2 * BM) @persistent
kernel experts(X: tensor<T>[M, K], Tokens: tensor<i32>[R], Starts: tensor<i32>[EDGES],
               W: tensor<T>[E, N, K], Y: tensor<T>[R, N]) {
  var first = ctx.block.x  // of this block's tiles in the expert at hand
  for e in range(E) {
    let tokens = window(Tokens[Starts[e] : Starts[e + 1]], -1)
    let out = window(Y[Starts[e] : Starts[e + 1], :])
    let down = cdiv(extent(out, 0), BM)
    let tiles = down * cdiv(N, BN)

    for tile in range(first, tiles, ctx.blocks.x) {
      let m = tile % down * BM
      let n = tile / down * BN

      var acc: tile<f32>[BM, BN] = 0.0
      for k in range(0, K, BK) {
        acc += dot_t(X[pick(tokens[m :+ BM]), k :+ BK], W[e, n :+ BN, k :+ BK])
      }
      out[m :+ BM, n :+ BN] = acc
    }
    first = (first + ctx.blocks.x - tiles % ctx.blocks.x) % ctx.blocks.x
  }
}
