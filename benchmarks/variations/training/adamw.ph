@autotune(TILE in [1024, 4096])
kernel adamw(P: tensor<f32>[N], G: tensor<bf16>[N], M: tensor<f32>[N], V: tensor<f32>[N],
             lr: f32, b1: f32, b2: f32, decay: f32, step: i32) {
  let at = ctx.block.x * TILE
  let g = f32(G[at :+ TILE])
  let m = b1 * M[at :+ TILE] + (1 - b1) * g
  let v = b2 * V[at :+ TILE] + (1 - b2) * g * g
  M[at :+ TILE] = m
  V[at :+ TILE] = v
  let update = m / (1 - pow(b1, step)) / (sqrt(v / (1 - pow(b2, step))) + 1e-8)
  P[at :+ TILE] = P[at :+ TILE] * (1 - lr * decay) - lr * update
}
