// Softmax, norms and quantization, along each row of a tile

/// Replaces each row of `t` with its softmax.
fn softmax(t) {
  t = exp(t - rowmax(t))
  t *= rcp(rowsum(t))
}

/// Replaces each row of `t` with the logarithm of its softmax.
fn log_softmax(t) {
  t -= rowmax(t)
  t -= log(rowsum(exp(t)))
}

fn _logsumexp(t, m) = m + log(rowsum(exp(t - m)))
fn _finite_or_zero(x) = where(abs(x) < inf, x, 0)

/// Writes `log(sum(exp(row)))` of each row to `out`.
fn logsumexp(out, t) {
  out = _logsumexp(t, _finite_or_zero(rowmax(t)))
}

// The logits are subtracted first: added to a large one, the logarithm would be rounded away.
/// Writes each row's cross-entropy against its target column to `out`.
fn cross_entropy(out, t, target) {
  out = (rowmax(t) - _at_column(t, target)) + log(rowsum(exp(t - rowmax(t))))
}

/// Scales each row of `x` to a root mean square of 1, and then by `w`.
fn rms_norm(x, w, eps) {
  x = w * (x * rsqrt(rowmean(x * x) + eps))
}

/// Gives each row of `x` mean 0 and variance 1, then scales by `w` and adds `b`.
fn layer_norm(x, w, b, eps) {
  x = w * _unit_variance(x - rowmean(x), eps) + b
}

fn _unit_variance(centred, eps) = centred * rsqrt(rowmean(centred * centred) + eps)

/// Divides each row of `x` by its length, or by `eps` if that is larger.
fn l2_normalize(x, eps) {
  x /= maximum(sqrt(rowsum(x * x)), eps)
}


/// `w * (x - mean) / sqrt(variance + eps) + b`.
fn batch_norm(x, mean, variance, w, b, eps) = w * (x - mean) * rsqrt(variance + eps) + b

/// Writes the mean and the variance of each column of `x`.
fn batch_norm_stats(mean, variance, x) {
  let centre = _widened(colmean(x))
  variance = colmean(square(x - centre))
  mean = centre
}

/// Writes `x` as `i8` to `q`, and each row's scale to `s`.
fn quantize_i8(q, s, x) {
  let m = f32(rowmax(abs(x)))
  q = round(x * (127.0 / max(m, 4.0e-37)))  // the least divisor that leaves this finite
  s = m / 127.0
}

/// Writes `q * s` to `x`.
fn dequantize_i8(x, q, s) {
  x = f32(q) * f32(s)
}
