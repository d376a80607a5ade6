// Softmax, norms and quantization, along each row of a tile

fn softmax(t) {
  t = exp(t - rowmax(t))
  t *= rcp(rowsum(t))
}

fn log_softmax(t) {
  t -= rowmax(t)
  t -= log(rowsum(exp(t)))
}

fn _logsumexp(t, m) = m + log(rowsum(exp(t - m)))
fn _finite_or_zero(x) = where(abs(x) < inf, x, 0)

fn logsumexp(out, t) {
  out = _logsumexp(t, _finite_or_zero(rowmax(t)))
}

// The logits are subtracted first: added to a large one, the logarithm would be rounded away.
fn cross_entropy(out, t, target) {
  out = (rowmax(t) - _at_column(t, target)) + log(rowsum(exp(t - rowmax(t))))
}

fn rms_norm(x, w, eps) {
  x = w * (x * rsqrt(rowmean(x * x) + eps))
}

fn layer_norm(x, w, b, eps) {
  x = w * _unit_variance(x - rowmean(x), eps) + b
}

fn _unit_variance(centred, eps) = centred * rsqrt(rowmean(centred * centred) + eps)

fn l2_normalize(x, eps) {
  x /= _at_least(sqrt(rowsum(x * x)), eps)
}

fn _at_least(x, least) = where(x < least, least, x)  // `max` would drop a NaN

fn batch_norm(x, mean, variance, w, b, eps) = w * (x - mean) * rsqrt(variance + eps) + b

fn batch_norm_stats(mean, variance, x) {
  let centre = _widened(colmean(x))
  variance = colmean(square(x - centre))
  mean = centre
}

fn quantize_i8(q, s, x) {
  let m = f32(rowmax(abs(x)))
  q = round(x * (127.0 / max(m, 4.0e-37)))  // the least divisor that leaves this finite
  s = m / 127.0
}

fn dequantize_i8(x, q, s) {
  x = f32(q) * f32(s)
}
