@autotune(THREADS in [128, 512])
@launch(THREADS)
kernel fft(X: tensor<f32>[B, 1024, 2], Y: tensor<f32>[B, 1024, 2]) {
  let b = ctx.block.x
  var re = reshape(X[b, :, 0], 1024)
  var im = reshape(X[b, :, 1], 1024)
  var i: tile<i32>[1024] = iota(0)
  for<unroll 10> stage in range(10) {
    let half = 1 << stage
    let j = (i >> (stage + 1) << stage) + (i & (half - 1))
    let angle = f32(i & (2 * half - 1)) * (-3.14159265 / half)
    let odd_re = gather(re, j + 512)
    let odd_im = gather(im, j + 512)
    re = gather(re, j) + cos(angle) * odd_re - sin(angle) * odd_im
    im = gather(im, j) + cos(angle) * odd_im + sin(angle) * odd_re
  }
  Y[b, :, 0] = reshape(re, 1024, 1)
  Y[b, :, 1] = reshape(im, 1024, 1)
}
