// C = A @ B when K is deep and C has too few tiles to fill the GPU
//
// The first kernel cuts K into PARTS pieces and gives each its own blocks. The
// second adds the pieces up. The caller chooses PARTS by the size of P.
// The pieces depend on TILE_K, so the tuner could not compare several values of it.

@autotune(TILE_M in [128, 64], TILE_N in [128, 256, 64], TILE_K in [64])
@launch(2 * TILE_M)
kernel partial_products(A: tensor<f16>[M, K], B: tensor<f16>[K, N], P: tensor<f32>[PARTS, M, N]) {
  let m = ctx.block.x * TILE_M
  let n = ctx.block.y * TILE_N
  let part = ctx.block.z

  var acc: tile<f32>[TILE_M, TILE_N] = 0.0
  for k in range(part * TILE_K, K, PARTS * TILE_K) {
    acc += dot(A[m :+ TILE_M, k :+ TILE_K], B[k :+ TILE_K, n :+ TILE_N])
  }

  P[part, m :+ TILE_M, n :+ TILE_N] = acc
}

@autotune(ROWS in [2, 8])
@launch(64)
kernel add_parts(P: tensor<f32>[PARTS, M, N], C: tensor<f16>[M, N]) {
  let m = ctx.block.x * ROWS
  let n = ctx.block.y * 128

  var total: tile<f32>[ROWS, 128] = 0.0
  for<unroll 4> part in range(PARTS) {
    total += P[part, m :+ ROWS, n :+ 128]
  }

  C[m :+ ROWS, n :+ 128] = total
}
