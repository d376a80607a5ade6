// The linear recurrence h = a * h + x along time, as in Mamba and the LRU
//
// Each step is the function h -> a * h + x, and two such steps in a row are one
// more of the same form. Composing is associative, so `scan` does it in parallel.

// The step (a1, x1), and then the step (a2, x2).
fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)

@autotune(STEPS in [128, 256], WIDTH in [32, 64])
kernel recurrence(A: tensor<f32>[B, T, D], X: tensor<f32>[B, T, D], H: tensor<f32>[B, T, D]) {
  let (b, d) = (ctx.block.y, ctx.block.x * WIDTH)
  var last: tile<f32>[1, WIDTH] = 0.0

  for t in range(0, T, STEPS) {
    // The point `b` keeps its axis, so time is axis 1.
    let (decay, added) = scan<axis 1>(A[b, t :+ STEPS, d :+ WIDTH], X[b, t :+ STEPS, d :+ WIDTH], link)
    let h = decay * last + added
    H[b, t :+ STEPS, d :+ WIDTH] = h
    last = h[0, STEPS - 1, :]
  }
}
