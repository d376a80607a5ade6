// Matmuls and attention
//
// A window makes the part of a tensor that was passed, such as `K[head, :, :]`, mask its
// slices as a whole tensor does. It costs nothing where the tensor's own edges do that.

/// Adds the tile of `A @ B` at `[m0, n0]` to `acc`, `BK` columns of `A` at a time.
fn matmul(acc, A, B, m0, n0, BK) {
  let left = _matrix_window(A)
  let right = _matrix_window(B)
  for k in range(0, extent(A, -1), BK) {
    acc += dot(left[m0 :+ extent(acc, -2), k :+ BK], right[k :+ BK, n0 :+ extent(acc, -1)])
  }
}

/// As `matmul`, with `B` transposed.
fn matmul_t(acc, A, B, m0, n0, BK) {
  let left = _matrix_window(A)
  let right = _matrix_window(B)
  for k in range(0, extent(A, -1), BK) {
    acc += dot_t(left[m0 :+ extent(acc, -2), k :+ BK], right[n0 :+ extent(acc, -1), k :+ BK])
  }
}

/// Fills the columns of `t` from `n` on.
fn mask_cols(t, n, fill) {
  t = where(iota(-1) < n, t, _like(fill, t))
}

/// Makes `t[i, j]` hugely negative where `k0 + j > q0 + i`.
fn causal_mask(t, q0, k0) {
  if _has_whole_rows(t) {
    let top = rowmax(_hide_future(t, q0, k0, -inf))
    let low = _like(-1.0e30, t)
    t = _hide_future(t, q0, k0, where(top <= low && top > -inf, -inf, low))
  } else {
    t = _hide_future(t, q0, k0, -1.0e30)
  }
}

fn _hide_future(t, q0, k0, fill) = where(k0 + iota(-1) <= q0 + iota(-2), t, _like(fill, t))

/// One step of attention: folds the scores `s` and the values `v` into `acc`, `m` and `total`.
fn online_softmax(acc, m, total, s, v) {
  _absorb(acc, m, total, s, v, max(max(f32(m), _lowest()), rowmax(s)))
}

// A maximum of -inf would make NaNs of scores that are all masked.
fn _lowest() = -3.4028234e38

fn _absorb(acc, m, l, s, v, top) {
  s = exp(s - top)
  let shrink = exp(m - top)
  l = l * shrink + rowsum(s)
  acc = acc * shrink + dot(_like(s, v), v)
  m = top
}

/// Sets `acc`, zero on entry, to `softmax(scale * q @ K.T) @ V`, `BC` keys at a time.
fn attention(acc, q, K, V, scale, BR, BC) {
  let keys = _matrix_window(K)
  let values = _matrix_window(V)
  let count = extent(keys, -2)
  var m: tile<f32>[BR, 1] = _lowest()
  var l: tile<f32>[BR, 1] = 0.0
  for col in range(0, count, BC) {
    var s: tile<f32>[BR, BC] = dot_t(q, keys[col :+ BC, 0 :+ extent(q, -1)]) * scale
    s = where(iota(-1) < count - col, s, -inf)
    // Any `m` near the largest score gives the same quotient, and while it stays put, `acc` needs no rescaling.
    let best = rowmax(s)
    _absorb(acc, m, l, s, values[col :+ BC, 0 :+ extent(acc, -1)], where(best - m > 4.0, best, m))
  }
  acc /= where(l == 0, 1.0, l)  // a query that sees no key gives zeros
}

/// Rotates each pair of `x0` and `x1`.
fn rope_pairs(x0, x1, cos, sin) {
  let first = x0 * cos - x1 * sin
  x1 = x1 * cos + x0 * sin
  x0 = first
}

/// Rotates the left half of each row of `x` with its right half.
fn rope(x, cos, sin) {
  let half = extent(x, -1) / 2
  rope_pairs(x[:, : half], x[:, half :], cos, sin)
}
