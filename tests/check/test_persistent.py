"""Where a persistent kernel's scratch is held, and where grid barriers are placed."""

import pytest
from support.checking import MARK, assert_refused, checked, in_kernel, ops_of

from phobos.ir.kernel import span_of

DEALT = "for u in range(ctx.block.x, M, ctx.blocks.x)"


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (f"{DEALT} {{ X[u, 0] = 1.0 }} | {DEALT} {{ X[u, :] *= 2.0 }}", 0),
        (f"{DEALT} {{ I[8 * u + n :+ 4] = 1 }} | {DEALT} {{ I[8 * u + n + 4 :+ 4] += I[8 * u + n :+ 4] }}", 0),
        (
            f"{DEALT} {{ for j in range(0, 64, 16) {{ I[64 * u + j :+ 16] = 1 }} }} | {DEALT} {{ I[64 * u + 63] = 0 }}",
            0,
        ),
        (f"{DEALT} {{ I[256 * u + ctx.thread] = 1 }} | {DEALT} {{ I[256 * u :+ 256] = 2 }}", 0),
        ("for at in range(ctx.block.x * 8, L, ctx.blocks.x * 8) { I[at :+ 8] = 1 } | I[ctx.block.x * 8] += 1", 0),
        ("X[0, ctx.block.x] = 1.0 | t = X[1 :+ 8, 0 :+ 16] | I[ctx.block.x :+ 1] = colsum(rowsum(t))", 0),
        ("if ctx.block.x == 0 { I[n] = 1 } | if ctx.block.x == 0 { I[0] += 1 }", 0),
        ("atomic_add(I, n, 1) | atomic_add(I[0 :+ 4], 1)", 0),
        ("I[ctx.block.x] = 1 | grid_barrier() | X[ctx.block.x, 0] = I[0]", 1),
        ("I[ctx.block.x] = 1 | X[ctx.block.x, 0] = I[0]", 1),
        ("X[ctx.block.x, 0] = I[0] | I[ctx.block.x] = 1", 1),
        ("atomic_add(I, 0, 1) | X[ctx.block.x, 0] = I[0]", 1),
        ("if ctx.block.x == 0 { I[0] = 1 } | if ctx.block.x == 1 { I[0] += 1 }", 1),
        (f"{DEALT} {{ I[8 * u :+ 8] = 1 }} | {DEALT} {{ X[u, 0 :+ 8] = I[8 * u + 1 :+ 8] }}", 1),
        (f"{DEALT} {{ I[8 * u :+ 8] = 1 }} | {DEALT} {{ X[u, 0 :+ 4] = I[4 * u :+ 4] }}", 1),
        (f"{DEALT} {{ I[u] = 1 }} | {DEALT} {{ X[u, 0] = I[u + n] }}", 1),
        ("I[ctx.block.x] = 1 | for i in range(n) { X[ctx.block.x, i] = I[i] }", 1),
        ("for i in range(n) { I[ctx.block.x] = i | X[ctx.block.x, i] = I[0] }", 2),
        ("for i in range(n) { X[i + 1, ctx.block.x] = X[i, 0] }", 1),
        ("X[0, :] = 1.0 | I[ctx.block.x] = X[0, 5]", 1),
        ("var i = 0 | while I[i] > 0 { grid_barrier(); i += 1 } | I[ctx.block.x] = 0", 2),
    ],
)
def test_grid_barriers_stand_only_where_ctas_may_meet(body, count):
    assert len(ops_of(checked(in_kernel(body, "@persistent(4)")), "tile.grid_barrier")) == count


def placed(body, attributes):
    return len(ops_of(checked(in_kernel(body, attributes)), "tile.grid_barrier"))


SCRATCH = "var S: tensor<f32>[64, 8] | var D: tensor<f16>[64, 8] | var W: tensor<i8>[64, 288] | let b = ctx.block.x"
PLAIN = "t[:, 0 :+ 8] = qdot_t(B[0 :+ 8, 0 :+ 32], S[0 :+ 8, 0], W[{}], S[0 :+ 8, 0])"
GROUPED = "t[:, 0 :+ 4] = q4k_qdot_i8_t(B[0 :+ 8, 0 :+ 256], S[0 :+ 8, :], W[{}], D[0 :+ 4, 0])"


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("W[b * 8 :+ 8, :] = 1 | " + PLAIN.format("b * 8 :+ 8, 0 :+ 32"), 0),
        ("W[:, b * 32 :+ 32] = 1 | " + PLAIN.format("0 :+ 8, b * 32 :+ 32"), 0),
        ("W[7, b] = 1 | " + PLAIN.format("0 :+ 8, 0 :+ 32"), 1),
        ("W[:, b * 16 :+ 16] = 1 | " + PLAIN.format("0 :+ 8, b * 16 :+ 32"), 1),
        (PLAIN.format("0 :+ 8, 0 :+ n") + " | W[b, 20] = 1", 1),
        ("W[b * 8 :+ 8, :] = 1 | " + GROUPED.format("b * 8 :+ 4, 0 :+ 144"), 0),
        ("W[7, b] = 1 | " + GROUPED.format("0 :+ 4, 0 :+ 144"), 1),
        ("W[b, 200] = 1 | " + GROUPED.format("0 :+ 4, 0 :+ 144"), 1),
        ("W[1, b] = 1 | I[b * 8 :+ 8] = window(flat(W)[0, 0 : n])[0, b * 288 :+ 8]", 1),
        ("W[1, b] = 1 | I[b * 8 :+ 8] = flat(W)[0, b * 288 : n]", 1),
        ("W[b, :] = 1 | I[b] = elem(W[b, 284 :+ 4], 0)", 0),
        ("W[b, :] = 1 | I[b] = elem(W[b, 288 :+ 4], 0)", 1),
        ("store(W[b, n :+ 4], 1) | I[b] = W[b, 0]", 1),
        (f"{DEALT} {{ store(W[0, u * 4 :+ 4], 1) }} | {DEALT} {{ I[u] = word(W[0, u * 4 :+ 4]) }}", 0),
        (f"{DEALT} {{ I[u * 64 :+ 64] = 1 }} | {DEALT} {{ I[u * 64 :+ 64] += 1 }}", 0),
        ("I[n * n * 3 + b] = 1 | I[b] += 1", 1),
        (f"{DEALT} {{ I[u * 1640531527] = 1 }} | {DEALT} {{ I[u * 1640531527 + 1] = 2 }}", 1),
        ("I[b * 65536 * 32768] = 1 | X[b, 0] = I[b * 65536 * 32768]", 1),
    ],
)
def test_accesses_are_ordered_unless_they_are_proved_apart(body, count):
    assert placed(f"{SCRATCH} | {body}", "@persistent(3) @global(W)") == count


def test_wrapping_keeps_shares_apart_if_their_period_is_a_power_of_two():
    assert placed("I[n * n * 4 + ctx.block.x] = 1 | I[ctx.block.x] += 1", "@persistent(4)") == 0


@pytest.mark.parametrize(("attribute", "first"), [("@grid_barriers(0)", ""), ("", "if ctx.block.x > n { return }")])
def test_a_doubtful_barrier_that_cannot_be_placed_is_a_warning(attribute, first):
    body = f"{first} | store(B[ctx.block.x, n :+ 4], 1) | I[ctx.block.x] = B[ctx.block.x, 0]"
    kernel = checked(in_kernel(body, f"@persistent(3) {attribute}"))
    assert not ops_of(kernel, "tile.grid_barrier")
    assert [remark.level for remark in kernel.remarks if "past its row" in remark.message] == ["warning"]


def test_one_wait_serves_a_whole_loop():
    kernel = checked(
        in_kernel("I[ctx.block.x] = 1 | for i in range(n) { | X[ctx.block.x, i] = I[i] }", "@persistent(4)")
    )
    (meeting,) = ops_of(kernel, "tile.grid_barrier")
    assert (meeting.parent_op(), span_of(meeting).line) == (kernel.func, 6)
    assert "line 4 wrote in `I`" in kernel.remarks[0].message


def test_without_a_constant_grid_the_author_places_them():
    assert not ops_of(checked(in_kernel("I[ctx.block.x] = 1 | X[0, 0] = I[0]", "@persistent")), "tile.grid_barrier")


@pytest.mark.parametrize(
    ("attribute", "body", "is_shared"),
    [
        ("", "var T: tensor<f32>[8, 16] | T[:, :] = t", True),
        ("", "var T: tensor<f32>[256] | T[ctx.thread] = a", True),
        ("@global(T)", "var T: tensor<f32>[8, 16] | T[:, :] = t", False),
        ("", "var T: tensor<f32>[8, 16] | T[:, :] = t + ctx.block.x", False),
        ("", "var T: tensor<f32>[8, 16] | t[0, 0] = ctx.block.x | T[:, :] = t", False),
        ("", "var T: tensor<f32>[8, 16] | if ctx.block.x == 0 { T[:, :] = t }", False),
        ("", "var T: tensor<f32>[8, 16] | atomic_add(T[:, :], t)", False),
        ("", "var T: tensor<f32>[N] | T[:] = 0.0", False),
        ("", "var T: tensor<f32>[100, 100] | T[0, :] = 0.0", False),
        ("@shared(T)", "var T: tensor<f32>[100, 100] | T[0, :] = 0.0", True),
    ],
)
def test_where_scratch_is_held(attribute, body, is_shared):
    kernel = checked(in_kernel(body, f"@persistent {attribute}"))
    assert [scratch["name"] for scratch in kernel.scratch] == ([] if is_shared else ["T"])


@pytest.mark.parametrize(
    ("attributes", "body", "message"),
    [
        ("", "var T: tensor<f32>[4]", "only a `@persistent` kernel can declare a tensor"),
        ("", "grid_barrier()", "needs a `@persistent` kernel"),
        ("@persistent", "var T: tensor<f32>[4] = 0.0", "a workspace is declared without a value"),
        ("@persistent", "var T: tensor<f32>[I[0]]", "the launcher cannot compute `I[0]`"),
        (f"@persistent @shared(S) {MARK}", "var T: tensor<f32>[4]", "no workspace called `S`"),
        (
            f"@persistent @shared(T) {MARK}",
            "var T: tensor<f32>[4] | T[ctx.block.x] = 1.0",
            "line 5 writes to it depends",
        ),
        (
            f"@persistent(2) @grid_barriers(0) {MARK}",
            "I[ctx.block.x] = 1 | t = I[0]",
            "insists on 0, and the kernel has 1",
        ),
        (
            "@persistent(4)",
            "if ctx.block.x > 2 { return } | I[ctx.block.x] = 1 | t = I[0]",
            "some CTAs have jumped past",
        ),
    ],
)
def test_mistakes(attributes, body, message):
    assert_refused(body, message, attributes)
