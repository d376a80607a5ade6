// Reductions of [R, C] tiles, and losses for each row

/// The mean of each row.
fn rowmean(t) = rowsum(t) / extent(t, -1)

/// The variance of each row, with the row's length as its divisor.
fn rowvar(t) = rowmean(square(t - rowmean(t)))

/// The smallest of each row.
fn rowmin(t) = _rowmin(t)

/// The column of each row's first smallest element.
fn rowargmin(t) = _rowmin(where(t == _rowmin(t), iota(-1), extent(t, -1))) % extent(t, -1)

/// The sum of each column.
fn colsum(t) = _colsum(t)

/// The largest of each column.
fn colmax(t) = _colmax(t)

/// The smallest of each column.
fn colmin(t) = _colmin(t)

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

// Of equal values, the lowest `rank` goes first. It is the column, plus C for a NaN, and 2 C once it is taken.
/// Moves the largest of each row of `t` to `values`, in falling order, and their columns to `indices`.
fn topk(values, indices, t) {
  let C = extent(t, -1)
  var left = where(t == t, t, _like(-inf, t))
  var rank: tile<i32>[extent(rowmax(t), 0), C] = where(t == t, iota(-1), iota(-1) + C) // a vector is one row
  for j in range(extent(values, -1)) {
    let best = rowmax(left)
    let first = _rowmin(where(left == best, rank, 2 * C))
    let is_nan = first >= C && first < 2 * C
    values = where(iota(-1) == j, where(is_nan, _like(inf - inf, values), _like(best, values)), values)
    indices = where(iota(-1) == j, where(first < C, first, min(first - C, C - 1)), indices)
    left = where(rank == first, _like(-inf, t), left)
    rank = where(rank == first, 2 * C, rank)
  }
  t = where(rank < 2 * C, t, _like(-1.0e30, t))
}
