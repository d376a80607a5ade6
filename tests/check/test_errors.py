"""What is said about each mistake in tile code, and at which line."""

import pytest
from support.checking import MARK, assert_refused, checked, in_kernel, refusal

from phobos.check import NeedsExtent
from phobos.diagnostics import DoesNotFit

NAMES = [
    ("let count = 1 | t = cuont", "unknown name `cuont` help: did you mean `count`?"),
    ("total = 1", "declare it with `var total = ..`"),
    ("if n > 0 { let x = 1 } | t = x", "unknown name `x`"),
    ("t = row_sum(t)", "unknown function `row_sum` help: did you mean `rowsum`?"),
    ("t = float(n)", "write `f32(x)`"),
    ("if True {}", "write `true`"),
    ("t = sum(t, 1)", "`rowsum(t)` reduces each row"),
    ("t = argmax(t)", "`rowargmax(t)` reduces each row"),
    ("t = sum(rowsum(t))", "is a tile of the CTA"),
    ("t = _exp2(t)", "unknown function `_exp2`"),
    ("t = n(1)", "`n` is an `i32` scalar, not a function"),
    ("t = exp", "`exp` is a built-in, not a value"),
    ("t = f32", "`f32` is a type, not a value"),
    ("test()", "is a kernel"),
    ("let x = 1 | x = 2", "`x` is a `let`, which cannot be assigned help: declare it with `var`"),
    ("let v = X[0 :+ 8, 0 :+ 16] | v = t", "`v[:, :]` is its elements"),
    ("let p = t * 2.0 | p[0, 0] = 1.0", "`p` is a computed value"),
    ("let p = t * 2.0 | p[:, :] = 1.0", "is a computed value"),
    ("n += 1", "`n` is a parameter, which cannot be assigned help: make a copy: `var n = n`"),
    ("N = 1", "`N` is an extent"),
    ("X = 0.0", "`X[:, :]` is its elements"),
    ("for i in range(4) { i = 0 }", "a loop's variable"),
    ("var x: half = 1.0", "unknown type `half` help: write `f16`"),
    ("let x = barrier()", "`barrier` gives no value"),
]
TYPES = [
    ("a + 1e39", "`1e39` is too large for an `f32`"),
    ("let x = 1e-50", "`1e-50` is too small for an `f32`"),
    ("t = -1e39", "too large for an `f32`"),
    ("I[0] = 4294967296", "does not fit in the 32-bit index help: put `@index_bits(64)`"),
    ("I[0] = -2147483649", "does not fit in the 32-bit index"),
    ("t = t > 0.0", "`t > 0.0` is a `bool`, which converts to nothing"),
    ("I[0] = i32(n > 0)", "converts to nothing"),
    ("t = t * (t > 0.0)", "`*` takes numbers, but `t > 0.0` is a `bool`"),
    ("var b: bool = n", "does not convert to `bool`"),
    ("t = t & 1", "`&` takes integers, but `t` is an `f32` tile of shape [8, 16]"),
    ("t = ~a", "`~` takes integers"),
    ("t = popcount(t)", "`popcount` takes integers"),
    ("U[:] = U[:] + 1", "`u8` is only for storage help: convert it first: `i32(U[:])`"),
    ("t = where(isnan(t > 0), 1, 0)", "`isnan` takes numbers"),
    ("t = where(t, 1.0, 0.0)", "`where` takes a condition"),
    ("t = bitcast(a, f16)", "of 32 bits, and `f16` has 16"),
    ("t = bitcast(t, 3)", "is a type, but `3`"),
    ("var x = 0.0 | x = rowsum(t)", "`x` is a scalar, but `rowsum(t)` is an `f32` tile of shape [8, 1]"),
    ("t = max(t)", "`max` takes 2 arguments, not 1"),
    ("t = rowsum(a)", "`rowsum` takes a tile, but `a` is an `f32` scalar"),
]
SHAPES = [
    ("t = t + transpose(t)", "`t` is [8, 16] and `transpose(t)` is [16, 8], which do not broadcast"),
    ("t = X[0 :+ 4, 0 :+ 16]", "is [4, 16], which does not fit `t`, [8, 16]"),
    ("X[0, 0 :+ 8] = rowsum(t)", "write `reshape(.., 1, 8)`"),
    ("var c: tile<f32>[8, 3, 16] | t = c[:, 1, :] + t", "a point between two ranges keeps its axis"),
    ("t = dot(t, t)", "`t` has 16 columns but `t` has 8 rows help: `dot_t` transposes its right side"),
    ("t = dot_t(t, transpose(t))", "has 8 columns help: `dot` takes its right side as it is"),
    ("var c: tile<f32>[2, 3, 4] | t = rowsum(c)", "takes a tile with 2 axes, but `c` is [2, 3, 4]"),
    ("t = reshape(t, 5, 5)", "with 128 elements, but [5, 5] has 25"),
    ("var u: tile<f32>[n, 4]", "a tile's size must be a constant, but `n` is known only at run time"),
    ("var k = 4 | var u: tile<f32>[k]", "must be a constant"),
    ("var u: tile<f32>[0, 4]", "must be positive"),
    ("var i = iota(0)", "nothing here gives `iota` a shape"),
    ("t = iota(2)", "an axis that the shape [8, 16] lacks"),
    ("t = extent(t, 2)", "has no axis 2"),
    ("t = X[0]", "`X` has 2 axes, [M, N], but 1 subscript"),
    ("t = I[0, 0]", "`I` has 1 axis, [L], but 2 subscripts"),
    ("t = n[0]", "not a tile or a tensor"),
    ("t = X[a, 0]", "a subscript must be an integer scalar, but `a` is an `f32` scalar"),
    ("t = I[i32(t)]", "one element of a tile is `t[i, j]`"),
    ("t = X[0 :+ 0, 0]", "length must be positive"),
    ("t = H[0, 0 : -1]", "does not count from the end"),
    ("t = H[0, 8 : 4]", "is -4 help: `start :+ n`"),
    ("t = t[8, 0]", "position 8 is outside axis 0 of `t`, which has size 8"),
    ("let v = X[0 :+ 4, 0 :+ 4] | v[:, 2 :+ 4] = 0.0", "position 2 to 5 is outside axis 1 of `v`"),
    ("var u = I[0 : n]", "on axis 0 is known only at run time"),
    ("X[0, 0] = rowsum(I[0 :+ n])", "known only at run time"),
    ("t[0, 0 : n] = 0.0", "known only at run time"),
    ("let f = flat(t[0 :+ 2, :])", "`flat` takes a whole tile or tensor"),
    ("t = gather(t, i32(t))", "the table of `gather` is [n] or [1, n]"),
    ("t = gather(I, t)", "must be integers"),
    ("let w = window(t)", "`window` takes a slice of a tensor"),
]
CONTROL = [
    ("if t > 0.0 {}", "`if` takes a scalar condition"),
    ("while a {}", "`while` takes a condition, but `a` is an `f32` scalar"),
    ("for i in range(0, a) {}", "a bound of `range` must be an integer scalar"),
    ("for i in range(4, 0, 0) {}", "step cannot be 0"),
    ("for<unroll n> i in range(4) {}", "must be a constant"),
    ("for<unroll 0> i in range(4) {}", "from 1 to 1024"),
    ("if n > 0 { break }", "`break` is outside any loop"),
    ("continue", "`continue` is outside any loop"),
    ("assert(n > 0, n)", "the message of `assert` is a string"),
]


@pytest.mark.parametrize(("body", "message"), NAMES + TYPES + SHAPES + CONTROL)
def test_mistakes(body, message):
    assert_refused(body, message)


def test_a_diagnostic_marks_its_span():
    assert str(refusal(f"kernel test() {{\n  let x = 1 + cuont {MARK}\n}}")) == (
        f"test.ph:2:15: error: unknown name `cuont`\n 2 |   let x = 1 + cuont {MARK}\n   |               ^^^^^"
    )


@pytest.mark.parametrize(
    ("body", "extent"),
    [
        ("var row = X[0 :+ 1, :]", "N"),
        ("let half = M / 2 | var u: tile<f32>[half]", "M"),
        ("X[0, :] -= rowmax(X[0, :])", "N"),
        ("t += X[0, :]", "N"),
        ("for<unroll L> i in range(4) {}", "L"),
    ],
)
def test_an_extent_that_is_needed_as_a_constant_is_asked_for(body, extent):
    with pytest.raises(NeedsExtent, match=f"--set {extent}=") as caught:
        checked(in_kernel(body))
    assert caught.value.extent == extent
    assert checked(in_kernel(body), {extent: 16}).constants == {extent: 16}


def test_a_huge_tile_is_a_variant_to_skip():
    with pytest.raises(DoesNotFit, match="1,000,000,000,000 elements"):
        checked(in_kernel("var u: tile<f32>[1000000, 1000000]"))


def test_kernels_may_not_disagree_on_the_index():
    diagnostic = refusal(f"@index_bits(32) kernel a() {{}}\n@index_bits(64) kernel test() {{}} {MARK}")
    assert "64-bit index, and another kernel for 32 bits" in diagnostic.message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("X[0, 0 :+ 8] = iota(0)", "`iota(0)` is always 0"),
        ("t += dot(t, H[0 :+ 16, 0 :+ 16])", "runs on the FMA units: `t` is f32 and `H[0 :+ 16, 0 :+ 16]` is f16"),
        ("var total = 0; total += a", "`total` is an integer, so this drops the fraction"),
        ("var best = 0; best = max(best, a)", "`best` is an integer"),
        ("n == 1", "this value is not used"),
        ("relu(t)", "this value is not used"),
    ],
)
def test_warnings(body, message):
    (remark,) = checked(in_kernel(body)).remarks
    assert (remark.level, remark.span.line) == ("warning", 4)
    assert message in remark.message


@pytest.mark.parametrize("body", ["var k: i32 = 0 | k += a", "var k = 0 | k = a", "var k = 0 | k = floor(k * a)"])
def test_a_truncation_that_looks_meant_draws_no_warning(body):
    assert checked(in_kernel(body)).remarks == []
