// The largest of each 2 x 2 window, in each of a batch of planes.
//
// `s :+ n : 2` is every second position from s. The even and the odd columns come
// from one wide load, which each thread deals out among its registers.

// One corner of every window in this CTA's tile.
fn corner(down, across) = X[p, 2 * y + down :+ ROWS : 2, 2 * x + across :+ COLS : 2]

@types(T in [f32, f16, bf16])
@autotune(ROWS in [16, 32], COLS in [64, 128])
kernel max_pool(X: tensor<T>[P, H, W], Y: tensor<T>[P, H / 2, W / 2]) {
  let (x, y, p) = (ctx.block.x * COLS, ctx.block.y * ROWS, ctx.block.z)
  Y[p, y :+ ROWS, x :+ COLS] = max(max(corner(0, 0), corner(0, 1)), max(corner(1, 0), corner(1, 1)))
}
