// Random numbers from a seed and a counter, alike on every device

// The hash known as lowbias32. `i32(..)` makes a scalar wrap at either width of the index.
/// A well-mixed `i32` hash of an `i32`.
fn hash32(x) = _xorshift(i32(_xorshift(i32(_xorshift(i32(x), 16) * 0x7FEB352D), 15) * 0x846CA68B), 16)
fn _xorshift(x, n) = i32(x ^ (x >> n & (1 << 32 - n) - 1))

// The bits of x from `first` on. They count as 0 if x fits an `i32`, so that -1 is the same counter in either type.
fn _high_bits(x, first) = _high_bits_of_i64(_i64_or_zero(x), first)
fn _high_bits_of_i64(x, first) = i32(where(x == i64(i32(x)), i64(0), x >> first))

// The high bits of the seed and the counter choose a stream, which permutes the low ones. Stream 0 leaves them alone.
fn _stream(seed, high) = i32((high + hash32(_high_bits(seed, 32))) * 0x9E3779B9)
fn _permuted(x, stream) = i32(x) * i32(2 * stream + 1) + stream
fn _uniform(seed, low, high) =
  f32(hash32(_permuted(low ^ hash32(seed), _stream(seed, high))) & 0x7FFFFF) * 1.1920928955078125e-7

/// A random `f32` in [0, 1) for each counter.
fn uniform(seed, counter) = _uniform(seed, counter, _high_bits(counter, 32))

// The Box-Muller transform.
/// A normally distributed `f32` for each counter.
fn randn(seed, counter) = _randn(seed, 2 * counter, _high_bits(counter, 31))
fn _randn(seed, low, high) =
  sqrt(abs(2.0 * log(1.0 - _uniform(seed, low, high)))) * cos(6.283185307179586 * _uniform(seed, low + 1, high))

/// 0 with the probability `p`, else `x / (1 - p)`.
fn dropout(x, p, seed, counter) = where(uniform(seed, counter) >= p, x / (1.0 - p), 0.0)
