"""What the passes decide, as their remarks and the contract tell it. tests/kernels checks the results."""

import pytest
from support.launching import EXAMPLES

from phobos.check import check_kernel
from phobos.compiler import schedule
from phobos.diagnostics import CompileError
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.tile import flags, ops
from phobos.lower.chosen import taken_schedule
from phobos.options import Options, TensorClass
from phobos.syntax import make_source, parse_program
from phobos.target import find_target


def scheduled(text, chip="sm_90a", overlaps=(), **constants):
    program, target = parse_program(make_source(text, "test.ph")), find_target(chip)
    kernel = check_kernel(program, next(iter(program.kernels)), constants, 64)
    tensors = {
        p.name: TensorClass.dense(p.dtype, len(p.shape), find_target("sm_90a")) for p in kernel.parameters if p.shape
    }
    return schedule(kernel, Options(tensors, frozenset(overlaps)), target)


def steps(job):
    return taken_schedule(job).steps


def example(stem, chip="sm_90a", **constants):
    return scheduled((EXAMPLES / f"{stem}.ph").read_text(), chip, **constants)


def test_a_product_gets_every_step():
    job = example("gemm_fp16", TILE_N=256, TILE_K=64)
    assert sorted(steps(job)) == ["lookahead", "pairs", "persistent", "tails"]
    assert [(ring.spec.engine, ring.spec.stages) for ring in job.pipelines] == [("tma", 4)]
    assert (job.order.group, job.producer_threads, find(job.kernel.func, gpu.BarrierOp)) == (16, 128, [])


def test_attention_gets_every_step():
    job = example("flash_attention_fp16", BR=128, BC=128)
    assert sorted(steps(job)) == ["pairs", "persistent", "rotation", "skips", "turns"]
    assert {"scores", "reduction"} <= {remark.topic for remark in job.kernel.remarks}
    assert find(job.kernel.func, gpu.BarrierOp) == []


@pytest.mark.parametrize(
    ("update", "is_deferred"),
    [
        ("total * exp(top - next) + rowsum(x)", True),
        ("total * exp((top - next) * 0.125) + rowsum(x)", True),
        ("total * where(f > 0.0, 0.9, -1.0) + rowsum(x)", True),
        ("total * exp(f) + rowsum(where(x > 0.0, exp(x), 0.0))", False),
        ("total * 1.5 + rowsum(where(x > 0.0, exp(x), 0.0))", True),
        ("total + rowsum(x * x) * f", False),
        ("total + rowsum(x * x) * -4.0", True),
        ("total * exp(next - top) + rowsum(x)", False),
        ("total * f + rowsum(x * x)", False),
        ("total + rowsum(x) * f", False),
    ],
)
def test_a_running_sum_stays_spread_over_threads_unless_a_factor_may_overflow_a_share(update, is_deferred):
    job = scheduled(f"""kernel test(X: tensor<f32>[8, N], Out: tensor<f32>[8, 1]) {{
      var f = Out[:, :]
      var total: tile<f32>[8, 1] = 0.0
      var top: tile<f32>[8, 1] = -inf
      for c in range(0, N, 256) {{
        var x = X[:, c :+ 256]
        let next = max(top, rowmax(x))
        total = {update}
        top = next
      }}
      Out[:, :] = total
    }}""")
    assert any(marks.UNJOINED.of(op) for op in find(job.kernel.func, ops.ReduceOp)) == is_deferred


def test_the_longest_ctas_of_causal_attention_start_first():
    order = example("flash_attention_causal", BR=128, BC=128).order
    assert (order.axes, order.backwards, order.uneven) == ((1, 0, 2), 0, True)


def test_wide_operands_are_rounded_by_launches_of_their_own():
    job = example("gemm_fp16tc_fp32acc")
    assert [scratch["dtype"] for scratch in job.workspaces] == ["f16", "f16"]
    assert len(job.prepasses) == 2


@pytest.mark.parametrize(("chip", "engines"), [("sm_75", []), ("sm_80", ["cp.async"]), ("sm_120", ["cp.async"])])
def test_other_chips_keep_the_plain_abi(chip, engines):
    job = example("gemm_fp16", chip)
    assert [ring.spec.engine for ring in job.pipelines] == engines
    assert (job.producer_threads, job.workspaces, job.order.is_linear) == (0, [], False)


@pytest.mark.parametrize(
    ("statements", "overlaps", "barriers"),
    [
        ("Y[:, :] = X[:, :]; Y[:, :] += 1.0", [], 0),
        ("Y[0 :+ 32, :] = X[0 :+ 32, :]; X[32 :+ 32, :] = Y[32 :+ 32, :]", [], 0),
        ("Y[:, :] = 1.0; X[0 :+ 63, :] = Y[1 :+ 63, :]", [], 1),
        ("Y[:, :] = X[:, :]", [("X", "Y")], 1),
    ],
)
def test_a_barrier_stands_only_between_different_threads(statements, overlaps, barriers):
    text = f"kernel test(X: tensor<f32>[64, 64], Y: tensor<f32>[64, 64]) {{ {statements} }}"
    assert len(find(scheduled(text, "sm_80", overlaps).kernel.func, gpu.BarrierOp)) == barriers


def test_a_required_pipeline_gives_each_loops_reason():
    text = """@pipeline
    kernel test(X: tensor<f32>[R, 64]) {
      for r in range(R) { X[r + 1 :+ 1, :] = X[r :+ 1, :] + 1.0 }
    }"""
    with pytest.raises(CompileError, match=r"test.ph:3:7: note: .*may write to the same memory"):
        scheduled(text, "sm_80")


def product(loop, ending="C[m :+ 128, n :+ 128] = acc", chip="sm_90a"):
    text = f"""kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, N], W: tensor<i8>[N, K],
                           C: tensor<f32>[M, N], at: i32) {{
      let m = ctx.block.x * 128
      let n = ctx.block.y * 128
      var acc: tile<f32>[128, 128] = 0.0
      {loop}
      {ending}
    }}"""
    text = text.replace("STEP", "acc += PRODUCT").replace("PRODUCT", "dot(LEFT, B[k :+ 64, n :+ 128])")
    return scheduled(text.replace("LEFT", "A[m :+ 128, k :+ 64]"), chip)


@pytest.mark.parametrize(
    "loop",
    [
        "for k in range(0, K, 64) { if k >= at { break }; STEP }",
        "for k in range(0, K, 64) { if k + 64 <= at { continue }; STEP }",
        "var k = 0; while true { STEP; k += 64; if k >= K { break } }",
        "for k in range(0, K, 64) { acc -= 0.5 * PRODUCT }",
        "for k in range(0, K, 64) { acc -= PRODUCT }",
        "for k in range(0, K, 64) { barrier(); acc[:, :] += PRODUCT }",
        "for k in range(0, K, 64) { acc += dot(where(k + iota(1) < K, LEFT, 0.0), B[k :+ 64, n :+ 128]) }",
        "for k in range(0, K, 64) { acc += dot_t(LEFT, f16(W[n :+ 128, k :+ 64])) }",
        "for k in range(0, K, 64) { acc += dot_t(LEFT, f16(W[n :+ 128, k :+ 64]) * A[0, k :+ 64]) }",
        "for k in range(0, at, 64) { STEP }; for k in range(64, K, 64) { STEP }; let k = 0; STEP",
    ],
)
def test_other_spellings_of_the_loop_get_its_one_deep_ring(loop):
    job = product(loop)
    assert "lookahead" in steps(job)
    assert [(ring.spec.engine, ring.spec.stages) for ring in job.pipelines] == [("tma", 6)]
    assert find(job.kernel.func, gpu.BarrierOp) == []


def test_offsets_that_are_known_only_at_run_time_get_an_aligned_version():
    loop = "for k in range(at, K, 64) { STEP }"
    assert {"versions", "lookahead"} <= set(steps(product(loop)))
    assert "versions" not in steps(product(loop.replace("at,", "8 * at,")))
    assert "versions" not in steps(product(loop.replace("at,", "ctx.block.z,")))


def test_a_loop_that_data_ends_keeps_its_alignment():
    job = product("var k = 0; while k < K { if A[0, k] > 0.0 { break }; STEP; k += 64 }")
    assert [ring.spec.engine for ring in job.pipelines] == ["tma"]
    assert find(job.kernel.func, ops.LoadOp) == []


@pytest.mark.parametrize(
    ("ending", "is_by_tma"),
    [
        ("C[m :+ 128, n :+ 64] = acc[:, 64 :]; C[m :+ 128, n + 64 :+ 64] = acc[:, : 64]", True),
        ("C[m :+ 128, n :+ 64] = acc[:, 64 :]; C[m :+ 128, n + 32 :+ 64] = acc[:, : 64]", False),
        ("if at > 0 { C[m :+ 128, n :+ 128] = acc } else { C[m :+ 128, n :+ 128] = -acc }", True),
        ("if at > 0 { C[m :+ 128, n :+ 128] = acc }; C[m :+ 128, n :+ 128] = -acc", False),
        ("atomic_add(C[m :+ 128, n :+ 128], acc); atomic_add(C[0 :+ 128, n :+ 128], acc)", True),
        ("for j in range(at) { C[m + j :+ 128, n :+ 128] = acc }", True),
        ("for j in range(at) { C[m + j :+ 128, n :+ 128] += acc }", False),
        ("atomic_add(C[m :+ 128, n :+ 128], acc); C[0 :+ 128, n :+ 128] = acc", False),
    ],
)
def test_stores_leave_by_tma_only_if_their_order_cannot_matter(ending, is_by_tma):
    job = product("for k in range(0, K, 64) { STEP }", ending)
    assert {bool(marks.STAGING.get(op)) for op in find(job.kernel.func, ops.StoreOp)} == {is_by_tma}
    assert find(job.kernel.func, ops.AllocOp) == []


@pytest.mark.parametrize(
    ("value", "is_rough"),
    [
        ("x / y", False),
        ("floor(x / y)", False),
        ("f32(f16(x / y - 1.0))", False),
        ("where(y > 0.0, exp(x), x) / y", False),
        ("f32(f16(2.0 * (x / y)))", True),
        ("exp(x) / y", True),
        ("f32(f16(dot(x[:, : 16], y) / 3.0 + x))", True),
        ("dot(x[:, : 16], y) / 3.0 + x", False),
        ("x / rowsum(exp(y))", True),
        ("tanh(x / y + 1.0)", True),
    ],
)
def test_a_quotient_is_rough_only_where_its_last_bits_cannot_show(value, is_rough):
    text = f"""kernel test(X: tensor<f32>[16, 64], Y: tensor<f32>[16, 64]) {{
      var x = X[:, :]; var y = Y[:, :]; Y[:, :] = {value}
    }}"""
    (quotient,) = [op for op in find(scheduled(text).kernel.func, ops.ElementwiseOp) if op.fn.data == "div"]
    assert flags.APPROXIMATE.of(quotient) == is_rough
