// One step of the heat equation on a plate whose surroundings stay at 0: a stencil of five points.
//
// Each neighbour is the CTA's tile, shifted by one. A slice reads as 0 outside its tensor, which is the boundary condition.

fn shifted(down, across) = U[y + down :+ ROWS, x + across :+ COLS]

@types(T in [f32, f64])
@autotune(ROWS in [8, 16], COLS in [128, 256])
kernel stencil(U: tensor<T>[H, W], Next: tensor<T>[H, W], rate: T) {
  let (x, y) = (ctx.block.x * COLS, ctx.block.y * ROWS)
  let around = shifted(-1, 0) + shifted(1, 0) + shifted(0, -1) + shifted(0, 1)
  Next[y :+ ROWS, x :+ COLS] = shifted(0, 0) + rate * (around - 4.0 * shifted(0, 0))
}
