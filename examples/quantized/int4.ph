// Y = X @ W for a few rows, with 4-bit weights as GPTQ lays them out
//
// A word of W holds eight rows of one column. Each 128 rows of a column share a scale and a zero point.
// The words are copied ahead as they are, and each thread unpacks just the weights that it hands to the tensor cores.

@const(TILE_M = 16)
@types(T in [f16, bf16])
@autotune(TILE_N in [64, 128])
@launch(2 * TILE_N)  // a warp for each 16 columns
kernel int4(X: tensor<T>[M, K], W: tensor<i32>[WORDS, N], Scales: tensor<T>[GROUPS, N], Zeros: tensor<u8>[GROUPS, N],
            Y: tensor<T>[M, N]) {
  let n = ctx.block.x * TILE_N
  let m = ctx.block.y * TILE_M
  var acc: tile<f32>[TILE_M, TILE_N] = 0.0
  for g in range(GROUPS) {
    let q = unpack<axis 0>(W[g * 16 :+ 16, n :+ TILE_N], u4)
    let w = T(q - i32(Zeros[g, n :+ TILE_N])) * Scales[g, n :+ TILE_N]
    acc += dot(X[m :+ TILE_M, g * 128 :+ 128], w)
  }
  Y[m :+ TILE_M, n :+ TILE_N] = acc
}
