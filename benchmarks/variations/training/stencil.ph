fn at(dz, dy, dx) = U[z + dz :+ TZ, y + dy :+ TY, x + dx :+ TX]

@autotune(TZ in [1, 4], TY in [4, 8], TX in [128, 256])
kernel stencil(U: tensor<f32>[Z, Y, X], V: tensor<f32>[Z, Y, X], c0: f32, c1: f32) {
  let x = ctx.block.x * TX
  let y = ctx.block.y * TY
  let z = ctx.block.z * TZ
  let around = at(-1, 0, 0) + at(1, 0, 0) + at(0, -1, 0) + at(0, 1, 0) + at(0, 0, -1) + at(0, 0, 1)
  V[z :+ TZ, y :+ TY, x :+ TX] = c0 * at(0, 0, 0) + c1 * around
}
