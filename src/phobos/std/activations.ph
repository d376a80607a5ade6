// Activations, on scalars and tiles

fn relu(x) = max(x, 0)
fn squared_relu(x) = square(relu(x))
fn relu6(x) = clamp(x, 0, 6)
fn hardtanh(x) = clamp(x, -1, 1)
fn leaky_relu(x, slope) = max(x, slope * x)

fn elu(x, alpha) = where(x > 0, x, alpha * _expm1(x))
fn celu(x, alpha) = where(x > 0, x, alpha * _expm1(x / alpha))
fn selu(x) = 1.050700987 * elu(x, 1.673263242)

fn sigmoid(x) = rcp(1.0 + exp(-x))
fn softplus(x) = max(x, 0) + _soft_corner(x)
fn log_sigmoid(x) = min(x, 0) - _soft_corner(x)
fn _soft_corner(x) = _log1p(exp(-abs(x)))
fn hardsigmoid(x) = clamp((x + 3.0) * (1.0 / 6.0), 0.0, 1.0)
fn hardswish(x) = x * hardsigmoid(x)

fn silu(x) = x / (1.0 + exp(-x))
fn swish(x, beta) = x / (1.0 + exp(-beta * x))
fn quick_gelu(x) = swish(x, 1.702)
fn gelu(x) = x * _normal_cdf(x, 0.5 * _erfc(x * 0.7071067811865476))
fn _normal_cdf(x, tail) = where(x > 0, 1.0 - tail, tail)
fn gelu_tanh(x) = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
fn mish(x) = where(x > 20.0, x, x * _tanh_of_log1p(exp(x)))
fn _tanh_of_log1p(e) = e * (e + 2.0) / (e * (e + 2.0) + 2.0)
fn softsign(x) = x / (1.0 + abs(x))

fn swiglu(gate, up) = up * silu(gate)
fn geglu(gate, up) = up * gelu(gate)
fn geglu_tanh(gate, up) = up * gelu_tanh(gate)
fn reglu(gate, up) = up * relu(gate)
