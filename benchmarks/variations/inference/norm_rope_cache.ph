fn norm_rope(x, weight, angles) {
  rms_norm(x, weight, 1e-6)
  rope(x, angles[:, 0 :+ 64], angles[:, 64 :+ 64])
}

@const(H = 64, G = 8)
@autotune(THREADS in [128, 256])
@launch(THREADS)
kernel prepare(QKV: tensor<bf16>[T, ALL, 128], QW: tensor<bf16>[1, 128], KW: tensor<bf16>[1, 128], CosSin: tensor<f32>[P, 128],
               Positions: tensor<i64>[T], Slots: tensor<i64>[T], Q: tensor<bf16>[T, H, 128],
               KC: tensor<bf16>[SLOTS, G, 128], VC: tensor<bf16>[SLOTS, G, 128]) {
  let t = ctx.block.x
  let angles = CosSin[Positions[t], :]
  var q: tile<f32>[H, 128] = QKV[t, 0 :+ H, :]
  var k: tile<f32>[G, 128] = QKV[t, H :+ G, :]
  norm_rope(q, QW[:, :], angles)
  norm_rope(k, KW[:, :], angles)
  Q[t, :, :] = q
  KC[Slots[t], :, :] = k
  VC[Slots[t], :, :] = QKV[t, H + G :+ G, :]
}
