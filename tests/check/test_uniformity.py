"""Which values differ among threads, and the mistakes of per-thread code."""

import pytest
from support.checking import MARK, assert_refused, checked, in_kernel, ops_of

UNIFORM = [
    "n + ctx.block.x",
    "I[n]",
    "sum<over ctx.thread>(ctx.lane)",
    "argmax<over ctx.thread>(X[0, ctx.thread])",
    "where(any<over ctx.thread>(ctx.lane == n), 1, 0)",
    "sum<over ctx.lane>(n)",
    "atomic_add(I, 0, 1)",
    "load_acquire(I, 0)",
    "sum(I[n :+ 4])",
]
WARP_UNIFORM = [
    "ctx.warp",
    "I[ctx.warp]",
    "max<over ctx.lane>(ctx.thread)",
    "where(all<over ctx.lane>(ctx.lane < n), 1, 0)",
    "shfl<from 0>(ctx.thread)",
    "shfl<xor ctx.lane>(ctx.warp)",
]
VARYING = [
    "ctx.thread",
    "ctx.thread / 32",
    "I[ctx.lane]",
    "sum<over ctx.lane, width 16>(ctx.lane)",
    "shfl<from 0, width 8>(ctx.lane)",
    "shfl<down 1>(ctx.lane)",
    "fetch_add(I, 0, 1)",
    "word(B[ctx.lane, 0 :+ 4])",
]


@pytest.mark.parametrize("value", UNIFORM)
def test_a_uniform_value_may_steer_tiles(value):
    assert not ops_of(checked(in_kernel(f"if {value} > 0 {{ X[0 :+ 8, 0 :+ 16] = t }}")), "scf.if")[-1].attributes


@pytest.mark.parametrize("value", WARP_UNIFORM)
def test_a_warp_uniform_value_may_steer_shuffles_but_not_tiles(value):
    checked(in_kernel(f"if {value} > 0 {{ I[0] = shfl<xor 1>(ctx.lane) }}"))
    assert_refused(f"if {value} > 0 {{ t += 1.0 }}", "it differs among warps")


@pytest.mark.parametrize("value", VARYING)
def test_a_varying_value_may_steer_neither(value):
    assert_refused(f"if {value} > 0 {{ I[0] = shfl<xor 1>(n) }}", "`shfl<xor 1>(n)` needs all lanes of the warp")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if ctx.lane < 4 { X[0, 0 :+ 4] = 0.0 }", "a tile operation needs all threads of the CTA"),
        ("if ctx.lane < 4 { var leftover: tile<f32>[4]; leftover[ctx.lane] = a }", "a tile operation needs all"),
        ("if ctx.lane < 4 { barrier() }", "the barrier `barrier()` needs all threads"),
        ("if ctx.warp == 0 { grid_barrier(I) }", "`grid_barrier(I)` needs all threads"),
        ("if ctx.thread == 0 { atomic_add(I, 0, 1) }", "a CTA-wide atomic needs all threads"),
        ("if ctx.warp == 0 { I[0] = sum<over ctx.thread>(1) }", "`sum<over ctx.thread>(1)` needs all threads"),
        ("var u = t + 1.0 | if ctx.lane == 0 { t = u }", "assigning a tile"),
        ("for i in range(ctx.lane) { t += 1.0 }", "under control that is not uniform"),
        ("var i = 0 | while i < 4 { barrier(); i += ctx.lane }", "under control that is not uniform"),
        ("if ctx.lane == 0 { return } | barrier()", "under control that is not uniform"),
        ("for i in range(4) { if ctx.lane == i { continue } | barrier() }", "not uniform"),
        (f"for i in range(4) {{ barrier() {MARK} | if ctx.lane == i {{ break }} }}", "not uniform"),
        ("for i in range(4) { if ctx.lane == i { return } } | barrier()", "not uniform"),
        ("var k = 0 | if ctx.lane == 0 { k = 1 } | t += k", "its scalar operands to be uniform"),
        ("var k = 0 | for i in range(ctx.lane) { k += 1 } | t += k", "its scalar operands to be uniform"),
        (f"var k = 0 | for i in range(4) {{ t += k {MARK} | k = ctx.lane }}", "its scalar operands to be uniform"),
        ("t = X[ctx.warp :+ 8, 0 :+ 16]", "the slice's offsets to be uniform, but one differs among warps"),
        ("atomic_add(I[ctx.lane], 1)", "`fetch_add` and `fetch_max` act in each thread"),
        ("atomic_add(I, ctx.lane, 1)", "`fetch_add` and `fetch_max` act in each thread"),
        ("t[0, ctx.lane] = 1.0 | X[0 :+ 8, 0 :+ 16] = t", "reads `t` after the per-thread store on line 4"),
        ("if ctx.lane == 0 { I[0] = 1 } | t = I[0 :+ 16]", "with no `barrier()` between"),
        ("store(I[ctx.lane :+ 1], 1) | if n > 0 { barrier() } | t = gather(I, i32(t))", "no `barrier()`"),
        (f"for i in range(n) {{ t = I[0 :+ 16] {MARK} | I[ctx.lane] = i }}", "no `barrier()`"),
        ("I[0] = shfl(n)", "`shfl` takes one of"),
        ("I[0] = shfl<xor 1, width 3>(n)", "power of two"),
        ("I[0] = shfl<xor 1, width n>(n)", "must be a constant"),
        ("I[0] = shfl<over ctx.lane>(n)", "has no option `over`"),
        ("I[0] = any(n > 0)", "folds over `ctx.lane` or `ctx.thread`"),
        ("I[0] = sum<over ctx.warp>(n)", "folds over `ctx.lane` or `ctx.thread`"),
        ("I[0] = sum<over ctx.thread, width 4>(n)", "`width` goes with `over ctx.lane`"),
        ("I[0] = sum<over ctx.lane>(t)", "takes a scalar"),
        ("I[0] = reduce<over ctx.lane>(n, relu)", "`fn f(a, b) = e`"),
        ("I[0] = sum(n)", "`sum` adds up runs"),
        ("I[0] = sum(t)", "a run has one span"),
        ("I[0] = sum(B[0, 0 :+ 4] * B[0 :+ 8, 0])", "one length"),
        ("I[0] = sum(I[0 :+ n])", "known only at run time"),
        ("I[0] = elem(I[0 :+ 4], 4)", "no element 4"),
        ("I[0] = elem(I[0 :+ 4], n)", "must be a constant"),
        ("I[0] = word(I[0 :+ 4])", "8-bit elements"),
        ("I[0] = word(U[0 :+ 6], 1)", "no word 1"),
        ("store(U[0 :+ 8], 1, 2, 3)", "takes 8 values or 2 words, not 3"),
        ("I[0] = dp4a(a, 1, 0)", "`dp4a` takes integers, but `a` is an `f32` scalar"),
        ("atomic_add(H, 0, 1.0)", "a tensor of `i32`, `i64` or `f32`, but `H` holds `f16`"),
        ("atomic_add(B[0, :], 1)", "a float type, `i32` or `i64`"),
        ("atomic_add(t, t)", "adds to a slice of a tensor"),
        ("atomic_cas(X, 0, 0, 1)", "a tensor of `i32`"),
        ("store_release(t, 0, 1)", "takes a tensor"),
    ],
)
def test_mistakes(body, message):
    assert_refused(body, message)


def test_a_mistake_says_where_the_varying_value_came_from():
    diagnostic = assert_refused(
        "let i = ctx.thread | let x = I[i] | if x > 0 { | t += 1.0 // here | }", "`ctx.thread` on line 4"
    )
    assert [span.line for span, _ in diagnostic.notes] == [6, 4]


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(4) { if ctx.lane == i { break } } | t += 1.0",
        "for i in range(4) { t += 1.0 | if ctx.lane == i { continue } | I[i] = 0 }",
        "var k = ctx.lane | k = 1 | t += k",
        "t[0, ctx.lane] = 1.0 | barrier() | t += 1.0",
        "I[ctx.lane] = 1 | t += X[0 :+ 8, 0 :+ 16]",
        "I[0] = 1 | t += I[0 :+ 16]",
        "for i in range(n) { var u = t | X[0 :+ 8, 0 :+ 16] = u | u[0, ctx.lane] = 1.0 }",
    ],
)
def test_what_is_uniform_again_is_accepted(body):
    assert ops_of(checked(in_kernel(f"{body} | X[0 :+ 8, 0 :+ 16] = t")), "tile.store")


@pytest.mark.parametrize(
    ("function", "body", "message"),
    [
        ("fn f(r, u) = r", "t = generate(f)", "defines a name whose type is a tile"),
        ("fn f(r) = r", "let w: tile<f32>[4, 4] = generate(f)", "has 1 parameter"),
        ("fn f(r, u) = r", "let w: tile<i8>[4, 6] = generate(f)", "four columns at a time"),
        ("fn f(r, u) { let x = r }", "let w: tile<f32>[4, 4] = generate(f)", "must end with an expression"),
        (f"fn f(r, u) {{ I[r] = 1; u }} {MARK}", "let w: tile<f32>[4, 4] = generate(f)", "may not write to memory"),
        ("fn f(r, u) { k += 1; u }", "var k = 0 | let w: tile<f32>[4, 4] = generate(f)", "may not assign `k`"),
        ("fn f(r, u) = t", "let w: tile<f32>[4, 4] = generate(f)", "must give a scalar"),
    ],
)
def test_mistakes_with_generate(function, body, message):
    assert_refused(body, message, function)
