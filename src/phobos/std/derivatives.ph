// The derivatives of the library's functions
//
// `_f_by_x` is the derivative of `f` by its parameter `x`. A function with none is differentiated through its body,
// which would give NaN for `sigmoid` at -100, and 0 for `softplus` at 0. At a kink, these choose as PyTorch does.
// Each is one line of public names, since backward kernels get a copy, and it is finite wherever its arguments are.

fn _relu_by_x(x) = where(x > 0, 1.0, 0.0)
fn _relu6_by_x(x) = where(x > 0 && x < 6, 1.0, 0.0)
fn _hardtanh_by_x(x) = where(x > -1 && x < 1, 1.0, 0.0)
fn _leaky_relu_by_x(x, slope) = where(x > slope * x || x > 0 && slope <= 1, 1.0, slope)
fn _leaky_relu_by_slope(x, slope) = where(x > slope * x || x > 0 && slope <= 1, 0.0, x)
fn _clamp_by_x(x, lo, hi) = where(x >= lo && x <= hi, 1.0, 0.0)
fn _clamp_by_lo(x, lo, hi) = where(x < lo && lo <= hi, 1.0, 0.0)
fn _clamp_by_hi(x, lo, hi) = where(x > hi || lo > hi, 1.0, 0.0)
fn _elu_by_x(x, alpha) = where(x > 0, 1.0, alpha * exp(x))
fn _elu_by_alpha(x) = expm1(min(x, 0))
fn _celu_by_x(x, alpha) = exp(min(x, 0) / alpha)
fn _celu_by_alpha(x, alpha) = expm1(min(x, 0) / alpha) - min(x, 0) / alpha * exp(min(x, 0) / alpha)
fn _sigmoid_by_x(x) = sigmoid(x) * (1.0 - sigmoid(x))
fn _softplus_by_x(x) = sigmoid(x)
fn _log_sigmoid_by_x(x) = sigmoid(-x)
fn __soft_corner_by_x(x) = where(x > 0, -sigmoid(-x), sigmoid(x))
fn _hardsigmoid_by_x(x) = where(x > -3 && x < 3, x * 0.0 + 0.16666666666666666, 0.0)
fn _silu_by_x(x) = sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)))
fn _swish_by_x(x, beta) = sigmoid(beta * x) * (1.0 + beta * x * (1.0 - sigmoid(beta * x)))
fn _swish_by_beta(x, beta) = x * sigmoid(beta * x) * (x * (1.0 - sigmoid(beta * x)))
fn _gelu_by_x(x) = 0.5 * (1.0 + erf(x * 0.7071067811865476)) + x * 0.3989422804014327 * exp(-0.5 * x * x)
fn _mish_by_x(x) = tanh(softplus(x)) + x * sigmoid(x) * (1.0 - square(tanh(softplus(x))))
fn _erf_by_x(x) = 1.1283791670955126 * exp(-x * x)
fn _sign_by_x(x) = min(abs(x), 0)
