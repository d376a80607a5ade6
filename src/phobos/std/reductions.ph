// Reductions of [R, C] tiles, and losses for each row

/// The mean of each row.
fn rowmean(t) = rowsum(t) / extent(t, -1)

/// The variance of each row, with the row's length as its divisor.
fn rowvar(t) = rowmean(square(t - rowmean(t)))

/// The smallest of each row.
fn rowmin(t) = min<axis 1>(_matrix(t))

/// The column of each row's first smallest element.
fn rowargmin(t) = argmin<axis 1>(_matrix(t))

/// The sum of each column.
fn colsum(t) = _colsum(t)

/// The largest of each column.
fn colmax(t) = max<axis 0>(_matrix(t))

/// The smallest of each column.
fn colmin(t) = min<axis 0>(_matrix(t))

/// The mean of each column.
fn colmean(t) = colsum(t) / extent(t, -2)

fn _at_column(t, column) = rowsum(where(iota(-1) == column, t, 0))

/// For each row, `-logp` at its target column.
fn nll_loss(logp, target) = -_at_column(logp, target)

/// For each row, the mean squared difference.
fn mse_loss(a, b) = rowmean(square(a - b))

/// For each row, the mean absolute difference.
fn l1_loss(a, b) = rowmean(abs(a - b))

/// For each row, the mean of a loss that is quadratic below `beta` and linear above.
fn smooth_l1_loss(a, b, beta) = rowmean(_huber(abs(a - b), beta))
fn _huber(d, beta) = where(d < beta, d * d / (2.0 * beta), d - 0.5 * beta)

/// For each row, the sum of `q * (log(q) - logp)`.
fn kl_div(logp, q) = rowsum(where(q <= 0, 0, q * (log(q) - logp)))

/// For each row, the mean of `softplus(x) - x * y`.
fn binary_cross_entropy_with_logits(x, y) = rowmean(where(x > 0, x * (1 - y), -x * y) + _soft_corner(x))

/// Moves the largest of each row of `t` to `values`, in falling order, and their columns to `indices`.
fn topk(values, indices, t) {
  let (C, k) = (extent(t, -1), extent(values, -1))
  if _is_constant(k) {
    let (best, columns) = _largest(t, k)
    if k <= C {
      values = _like(best, values)
      indices = columns
    } else {
      var place: tile<i32>[1, k] = iota(-1)
      values = _like(where(place < C, take(best, place), _like(-inf, t)), values)
      indices = where(place < C, take(columns, place), C - 1)
    }
    _strike(t, take(best, -1), take(columns, -1))
  } else if k > 64 {
    _topk_of_at_most(values, indices, t, C)
  } else if k > 0 {
    _topk_of_at_most(values, indices, t, 64)
  }
}

// For slices of tensors, whose length is known only at run time.
fn _topk_of_at_most(values, indices, t, most) {
  let (C, k) = (extent(t, -1), extent(values, -1))
  let (best, columns) = _largest(t, most)
  if k > C {
    values = _like(_like(-inf, t), values)
    indices = C - 1
  }
  _store_first(values, _like(best, values))
  _store_first(indices, columns)
  _strike(t, take(best, min(k, C) - 1), take(columns, min(k, C) - 1))
}

// Sets to NEG what `topk` took, the last of which was `last`, in `column`.
fn _strike(t, last, column) {
  let is_tie = t == last || (t != t && last != last)
  let is_ahead = t > last || (t == t && last != last)
  t = where(is_ahead || (is_tie && iota(-1) <= column), _like(-1.0e30, t), t)
}

/// Replaces `x` by the `y` with `(I + L) y = x`, where `L` is what lies below the diagonal of `a`.
fn solve_tril(x, a) {
  let lower = _widened(a)
  var y = _widened(x)
  for j in range(extent(a, -1) - 1) {
    y = where(iota(-2) > j, y - take<axis -1>(lower, j) * take<axis -2>(y, j), y)
  }
  x = _like(y, x)
}
