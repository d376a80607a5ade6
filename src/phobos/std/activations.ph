// Activations, on scalars and tiles

/// `max(x, 0)`.
fn relu(x) = max(x, 0)

/// `max(x, 0)`, squared.
fn squared_relu(x) = square(relu(x))

/// `x` held to [0, 6].
fn relu6(x) = clamp(x, 0, 6)

/// `x` held to [-1, 1].
fn hardtanh(x) = clamp(x, -1, 1)

/// The larger of `x` and `slope * x`.
fn leaky_relu(x, slope) = max(x, slope * x)

/// `x` if it is positive, else `alpha * (exp(x) - 1)`.
fn elu(x, alpha) = where(x > 0, x, alpha * _quick_expm1(x))

/// As `elu`, with the exponent `x / alpha`.
fn celu(x, alpha) = where(x > 0, x, alpha * _quick_expm1(x / alpha))

/// The self-normalizing multiple of `elu`.
fn selu(x) = 1.0507009873554805 * elu(x, 1.6732632423543772)

/// `1 / (1 + exp(-x))`.
fn sigmoid(x) = rcp(1.0 + exp(-x))

/// `log(1 + exp(x))`, without overflow.
fn softplus(x) = max(x, 0) + _soft_corner(x)

/// `log(sigmoid(x))`, without overflow.
fn log_sigmoid(x) = min(x, 0) - _soft_corner(x)
fn _soft_corner(x) = _quick_log1p(exp(-abs(x)))

/// `x / 6 + 0.5` held to [0, 1].
fn hardsigmoid(x) = clamp((x + 3.0) * (1.0 / 6.0), 0.0, 1.0)

/// `x * hardsigmoid(x)`.
fn hardswish(x) = x * hardsigmoid(x)

/// `x * sigmoid(x)`.
fn silu(x) = x / (1.0 + exp(-x))

/// `x * sigmoid(beta * x)`.
fn swish(x, beta) = x / (1.0 + exp(-beta * x))

/// `x * sigmoid(1.702 * x)`.
fn quick_gelu(x) = swish(x, 1.702)

/// `x` times the normal distribution's cumulative function at `x`.
fn gelu(x) = x * _normal_cdf(x, 0.5 * _quick_erfc(x * 0.7071067811865476))
fn _normal_cdf(x, tail) = where(x > 0, 1.0 - tail, tail)

/// `gelu` by its approximation with `tanh`.
fn gelu_tanh(x) = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))

/// `x * tanh(softplus(x))`.
fn mish(x) = where(x > 20.0, x, x * _tanh_of_log1p(exp(x)))
fn _tanh_of_log1p(e) = e * (e + 2.0) / (e * (e + 2.0) + 2.0)

/// `x / (1 + abs(x))`.
fn softsign(x) = x / (1.0 + abs(x))

/// `up * silu(gate)`.
fn swiglu(gate, up) = up * silu(gate)

/// `up * gelu(gate)`.
fn geglu(gate, up) = up * gelu(gate)

/// `up * gelu_tanh(gate)`.
fn geglu_tanh(gate, up) = up * gelu_tanh(gate)

/// `up * relu(gate)`.
fn reglu(gate, up) = up * relu(gate)
