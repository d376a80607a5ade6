// Arithmetic on scalars and tiles

/// `a / b` rounded up, for positive integers.
fn cdiv(a, b) = _unsigned_like(a + b - 1, a) / b

/// The multiple of `b` at or above `a`.
fn round_up(a, b) = _unsigned_like(b * cdiv(a, b), a)

/// `x * x`.
fn square(x) = x * x

/// `1 / x`.
fn rcp(x) = 1.0 / x

/// `x` raised to `lo`, then capped at `hi`.
fn clamp(x, lo, hi) = min(max(x, lo), hi)

/// `a + w * (b - a)`.
fn lerp(a, b, w) = where(w < 0.5, a + w * (b - a), b - (1 - w) * (b - a))  // exact at both ends

/// `x`, with no gradient.
fn stop_gradient(x) = _like(x, x)

/// 2 to the `x`.
fn exp2(x) = _exp2(x)

/// The logarithm to base 2.
fn log2(x) = _log2(x)

/// -1, 0 or 1, as a float.
fn sign(x) = where(x > 0, 1.0, where(x < 0, -1.0, x))

/// The error function.
fn erf(x) = _accurate_or(x, _erf(x), _quick_erf(x))

// What follows is good enough for an activation in `f32`, at a third of the built-ins' cost.

// Near 0, the subtractions in these two would leave only rounding errors. Taylor's series takes over there.
fn _quick_expm1(x) =
  _accurate_or(x, expm1(x), where(abs(x) < 0.03, x * (1.0 + x * (0.5 + x * 0.16666667)), exp(x) - 1.0))
fn _quick_erf(x) = where(abs(x) < 0.25, x * _erf_near_zero(x * x), copysign(1.0 - _quick_erfc(x), x))
fn _erf_near_zero(s) = 1.128379167 + s * (-0.376126389 + s * (0.112837917 - s * 0.026866171))

// ln(1 + e) for e in [0, 1]: a minimax polynomial with a relative error of 2.2e-7.
fn _quick_log1p(e) =
  _accurate_or(e, log1p(e), e * (1.0 + e * (-0.4999818 + e * (0.33284064 + e * (-0.24536864 + e * _log1p_rest(e))))))
fn _log1p_rest(e) = 0.17847202 + e * (-0.10902281 + e * (0.044986568 - e * 0.0087789335))

// 1 - erf(abs(x)). Abramowitz and Stegun, formula 7.1.26: within 1.5e-7 of the true value.
fn _quick_erfc(x) = _accurate_or(x, _erfc(x), _erf_series(rcp(1.0 + 0.3275911 * abs(x))) * exp(-x * x))
fn _erf_series(t) =
  t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
