// A 3 x 3 convolution with channels last and a padding of 1, as an implicit GEMM.
//
// A CTA computes 8 x 16 pixels for some of the filters. For each of the nine taps, the input's pixels are
// a slice that is shifted by the tap, and `reshape` makes them the rows of a matrix. The padding needs no code,
// since a slice reads as 0 outside its tensor.

@autotune(BF in [64, 128, 256], BC in [32, 64])
kernel convolution(X: tensor<f16>[B, H, W, C], Filters: tensor<f16>[F, 3, 3, C], Y: tensor<f16>[B, H, W, F]) {
  let (f, x, y, b) = (ctx.block[0] * BF, ctx.block[1] * 16, ctx.block[2] * 8, ctx.block[3])
  var acc: tile<f32>[128, BF] = 0.0
  for down in range(3) {
    for across in range(3) {
      for c in range(0, C, BC) {
        let pixels = reshape(X[b, y + down - 1 :+ 8, x + across - 1 :+ 16, c :+ BC], 128, BC)
        acc += dot_t(pixels, Filters[f :+ BF, down, across, c :+ BC])
      }
    }
  }
  Y[b, y :+ 8, x :+ 16, f :+ BF] = reshape(acc, 8, 16, BF)
}
