"""Small kernels with the loops that the pipeliner knows."""

GEMM = """kernel test(A: tensor<f16>[64, K], B: tensor<f16>[K, 64], C: tensor<f32>[64, 64]) {
  var acc: tile<f32>[64, 64] = 0.0
  for k in range(0, K, 64) { acc += dot(A[:, k :+ 64], B[k :+ 64, :]) }
  C[:, :] = acc
}"""

# Arithmetic between two dots, as in attention.
CHAIN = """kernel test(Q: tensor<f16>[128, 64], K: tensor<f16>[N, 64], V: tensor<f16>[N, 64], O: tensor<f32>[128, 64]) {
  var acc: tile<f32>[128, 64] = 0.0
  let q = Q[:, :]
  for n in range(0, N, 64) { acc += dot(f16(exp(dot_t(q, K[n :+ 64, :]))), V[n :+ 64, :]) }
  O[:, :] = acc
}"""
