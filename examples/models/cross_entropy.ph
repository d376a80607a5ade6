// The cross-entropy of each row of logits, and in the same launch its gradient
//
// A row of 128k classes is too long for registers, so it is read twice. The second
// pass starts at the far end, which L2 is the likeliest to hold still.

@types(T in [f16, bf16])
@autotune(THREADS in [512, 1024], EACH in [16, 32])
@launch(THREADS)
kernel cross_entropy(Logits: tensor<T>[M, C], Labels: tensor<i64>[M], Loss: tensor<f32>[M, 1],
                     dLogits: tensor<T>[M, C], scale: f32) {
  let STEP = THREADS * EACH
  let row = ctx.block.x
  let label = Labels[row]
  if label < 0 {  // this leaves the row out, whatever it holds
    Loss[row, :] = 0.0
    dLogits[row, :] = 0.0
    return
  }
  let logits = window(Logits[row, :], -inf)

  var top: tile<f32>[1, 1] = -3.4e38  // finite, so that a step of -inf makes no NaN
  var total: tile<f32>[1, 1] = 0.0
  for c in range(0, C, STEP) {
    let x = f32(logits[0, c :+ STEP])
    let new_top = max(top, rowmax(x))
    total = total * exp(top - new_top) + rowsum(exp(x - new_top))
    top = new_top
  }
  // `top + log(total)` would round the logarithm away when the logits are large.
  Loss[row, :] = (top - Logits[row, label :+ 1]) + log(total)

  let weight = scale / total
  let last = round_up(C, STEP) - STEP
  for done in range(0, C, STEP) {
    let c = last - done
    let share = exp(Logits[row, c :+ STEP] - top) * weight
    dLogits[row, c :+ STEP] = where(iota(-1) == label - c, share - scale, share)
  }
}
