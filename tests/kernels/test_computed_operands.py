"""Operands that are normalized, scaled or looked up as they are read, and tiles beside a dot that has no loop."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import kernel_of
from support.passes import after, up_to

from phobos.analysis.bounds import Bounds
from phobos.analysis.iterations import never_returns
from phobos.ir.editing import find
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.tile import ops
from phobos.lower.left_operands import cure_for_trip
from phobos.lower.pipeliner.operands import pipeline
from phobos.transforms.swap import swap_operands

pytestmark = [pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning"), pytest.mark.on("sim", "cuda")]


def run(source, device, *args, grid=None):
    plan = kernel_of(source).prepare(*args, device=device, declined=["splitting"], tune=False, grid=grid)
    plan(*args)
    return plan


def whole(shape, dtype=np.float16, most=2):
    return np.random.default_rng(sum(shape)).integers(-most, most + 1, shape).astype(dtype)


def assert_stays_in_registers(plan):
    if "wgmma" in plan.ptx:
        assert re.search(r"wgmma.mma_async\S* {[^}]*}, {", plan.ptx), "no MMA has its left operand in registers"


@pytest.mark.parametrize(("dtype", "samples"), [("f16", 80), ("f32", 0)])
def test_a_transposed_operand_is_normalized_in_registers(device, dtype, samples):
    source = f"""@launch(128)
    kernel test(X: tensor<{dtype}>[S, F], Mean: tensor<f32>[1, F], W: tensor<f32>[S], Y: tensor<f16>[S, 32],
                R: tensor<f32>[F, 32]) {{
      let i = ctx.block.x * 64
      var acc: tile<f32>[64, 32] = 1.0
      for s in range(0, min(S, {samples or "F - 72"}), 32) {{
        let x = (X[s :+ 32, i :+ 64] - Mean[:, i :+ 64]) * transpose(W[s :+ 32])
        acc += dot(transpose(f16(x)), Y[s :+ 32, :])
      }}
      R[i :+ 64, :] = acc
    }}"""
    x, y = whole((80, 72), np.float16 if dtype == "f16" else np.float32), whole((80, 32))
    mean, w, r = whole((1, 72), np.float32), whole((80,), np.float32), blank((72, 32))
    assert_stays_in_registers(run(source, device, x, mean, w, y, r))
    assert_same(r, 1 + ((x - mean) * w[:, None])[:samples].T @ y[:samples])


def test_weights_are_looked_up_in_registers(device):
    source = """@launch(128)
    kernel test(X: tensor<f16>[40, K], W: tensor<u8>[N, K / 2], Table: tensor<f32>[16], Y: tensor<f32>[40, N]) {
      let n = ctx.block.x * 64
      var acc: tile<f32>[40, 64] = 0.0
      for k in range(0, K, 64) {
        var table = Table[:]
        acc += dot_t(X[:, k :+ 64], f16(gather(table, unpack(W[n :+ 64, k / 2 :+ 32], u4))))
      }
      Y[:, n :+ 64] = acc
    }"""
    codes, table = whole((70, 160), np.int64, 8) % 16, whole((16,), np.float32, 9)
    x, y = whole((40, 160)), blank((40, 70))
    assert_stays_in_registers(run(source, device, x, (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8), table, y))
    assert_same(y, x @ table[codes].T)


@pytest.mark.parametrize(("dtype", "stored"), [("f8e4m3", ml_dtypes.float8_e4m3fn), ("i8", np.int8)])
def test_activations_are_quantized_in_registers(device, dtype, stored):
    source = f"""@launch(128)
    kernel test(X: tensor<f16>[M, K], Scale: tensor<f32>[M, 1], W: tensor<{dtype}>[32, K], Y: tensor<f32>[M, 32]) {{
      let m = ctx.block.x * 64
      var acc: tile<{"i32" if dtype == "i8" else "f32"}>[64, 32] = 0
      for k in range(0, K, 64) {{
        acc += dot_t({dtype}(X[m :+ 64, k :+ 64] * Scale[m :+ 64, :]), W[:, k :+ 64])
      }}
      Y[m :+ 64, :] = acc
    }}"""
    x, scale, w, y = whole((70, 144)), whole((70, 1), np.float32), whole((32, 144), stored), blank((70, 32))
    assert_stays_in_registers(run(source, device, x, scale, w, y))
    assert_same(y, x * scale @ w.astype(float).T)


def test_with_no_loop_the_producer_brings_every_tile_once(device):
    source = """@launch(128)
    kernel test(X: tensor<f16>[M, 32], R: tensor<f16>[32, 32], Y: tensor<f16>[M, 32]) {
      let m = ctx.block.x * 64
      let x = X[m :+ 64, :]
      Y[m :+ 64, :] += dot(f16(x - rowmax(x)), R[:, :]) + dot(x, R[:, :])
    }"""
    x, r, y = whole((600, 32)), whole((32, 32)), whole((600, 32), most=9)
    wanted = y + (2 * x - x.max(1, keepdims=True)).astype(float) @ r
    plan = run(source, device, x, r, y)
    assert_same(y, wanted)
    assert_stays_in_registers(plan)
    assert "wgmma" not in plan.ptx or "ld.global" not in plan.ptx


@pytest.mark.parametrize(("update", "swaps"), [("transpose(k), v", 0), ("transpose(k), f16(v * 2.0)", 2)])
def test_a_dot_with_a_state_is_swapped_only_with_the_dot_that_makes_it(update, swaps):
    source = f"""@launch(128)
    kernel test(Q: tensor<f16>[L, 64], K: tensor<f16>[L, 64], V: tensor<f16>[L, 64], O: tensor<f32>[L, 64]) {{
      var state: tile<f32>[64, 64] = 0.0
      for l in range(0, L, 64) {{
        let (k, v) = (K[l :+ 64, :], V[l :+ 64, :])
        O[l :+ 64, :] = dot(Q[l :+ 64, :], f16(state))
        state += dot({update})
      }}
    }}"""
    assert after(up_to(swap_operands), source).text.count("tile.swapped") == swaps


def test_a_branch_takes_the_slice_that_a_dot_beside_it_has(device):
    source = """@launch(128)
    kernel test(X: tensor<f16>[S, 64], Y: tensor<f16>[S, N], Sums: tensor<f32>[64, 64], R: tensor<f32>[64, N]) {
      let n = ctx.block.x * 32
      var acc: tile<f32>[64, 32] = 0.0
      var sums: tile<f32>[64, 64] = 0.0
      for s in range(0, S, 64) {
        let x = X[s :+ 64, :]
        if n == 0 { sums += colsum(f32(x)) }
        acc += dot(transpose(x), Y[s :+ 64, n :+ 32])
        if s > 0 { acc += dot(transpose(x), Y[s - 64 :+ 64, n :+ 32]) }
      }
      R[:, n :+ 32] = acc
      if n == 0 { Sums[:, :] = sums }
    }"""
    x, y, sums, r = whole((150, 64)), whole((150, 40)), blank((64, 64)), blank((64, 40))
    run(source, device, x, y, sums, r)
    assert_same(r, x.T.astype(float) @ y + x[64:].T.astype(float) @ y[:-64])
    assert_same(sums, np.tile(x.astype(float).sum(0), (64, 1)))
    if device == "sim:sm_90a":
        assert after(up_to(pipeline), source).text.count("load %X") == 1


@pytest.mark.parametrize(
    ("rows", "left", "right", "cure"),
    [
        (64, "abs({})", "{}", "16 rows for each of the 8 warps"),
        (128, "abs({})", "abs({})", "only one of a dot's operands can stay in registers"),
        (128, "{}", "abs({})", "16 columns for each of the 8 warps"),
    ],
)
def test_a_trip_through_shared_memory_has_a_cure_that_applies(rows, left, right, cure):
    source = f"""kernel test(A: tensor<f16>[{rows}, K], B: tensor<f16>[K, 64], C: tensor<f32>[{rows}, 64]) {{
      var acc: tile<f32>[{rows}, 64] = 0.0
      for k in range(0, K, 64) {{ acc += dot({left.format("A[:, k :+ 64]")}, {right.format("B[k :+ 64, :]")}) }}
      C[:, :] = acc
    }}"""
    job = after(up_to(pipeline), source).job
    (alloc,) = find(job.kernel.func, LocalAllocOp)
    assert cure in cure_for_trip(job, alloc)


def test_a_state_that_is_a_right_operand_stays_in_registers_and_leaves_transposed(device):
    source = """kernel test(K: tensor<f16>[L, 32], U: tensor<f16>[L, N], States: tensor<f16>[C, 32, N],
                            V: tensor<f32>[L, N]) {
      var state: tile<f32>[32, 128] = 1.0
      for l in range(0, L, 48) {
        States[l / 48, :, 0 :+ 128] = state
        let v = U[l :+ 48, 0 :+ 128] - dot(K[l :+ 48, :], f16(state))
        V[l :+ 48, 0 :+ 128] = v
        state = state * 2.0 + dot(transpose(K[l :+ 48, :]), f16(clamp(v, -2.0, 2.0)))
      }
    }"""
    k, u, states, v = whole((130, 32), most=1), whole((130, 104)), blank((3, 32, 104), "f16"), blank((130, 104))
    plan, state = run(source, device, k, u, states, v, grid=(1,)), np.ones((32, 104))
    for chunk, rows in enumerate(slice(first, first + 48) for first in (0, 48, 96)):
        assert_same(states[chunk], state)
        assert_same(v[rows], new := u[rows] - k[rows] @ state)
        state = state * 2 + k[rows].T @ new.clip(-2, 2)
    if "wgmma" in plan.ptx:
        assert "trans.shared" in plan.ptx and not re.search(r"wait_group 0|bar.sync 1,", plan.ptx)


@pytest.mark.parametrize(
    ("place", "advances"),
    [
        ("j, i :+ 64", True),
        ("j, 4096 - 2 * i :+ 64", True),
        ("i / 64, 64 * j :+ 64", True),
        ("i / 65, 64 * j :+ 64", False),
        ("(i - 70) / 64, 64 * j :+ 64", False),  # rounds to 0 from both sides
        ("j, i / 2 :+ 64", False),
        ("0, i :+ 64", False),
        ("j, i * 8388608 :+ 64", False),  # wraps
        ("j, i + Shift[i] :+ 64", False),
    ],
)
def test_a_store_advances_only_if_no_two_iterations_meet(place, advances):
    source = f"""@index_bits(32) kernel test(Shift: tensor<i32>[N], Y: tensor<f32>[B, L, 8]) {{
      for i in range(0, 1024, 64) {{ for j in range(9) {{ Y[{place}, :] = 1.0 }} }}
    }}"""
    job = after([], source).job
    assert never_returns(Bounds(job.kernel, job.options), *find(job.kernel.func, ops.StoreOp)) == advances


COVARIANCE = """@launch(128)
kernel test(X: tensor<f16>[S, F], Mean: tensor<f32>[1, F], R: tensor<f32>[F, F]) {
  let (i, j) = (ctx.block.x * 128, ctx.block.y * 64)
  var acc: tile<f32>[128, 64] = 0.0
  for s in range(0, S, 32) {
    let left = where(s + iota(0) < S, X[s :+ 32, i :+ 128] - Mean[:, i :+ 128], 0.0)
    acc += dot(transpose(f16(left)), f16(X[s :+ 32, j :+ 64] - Mean[:, j :+ 64]))
  }
  R[i :+ 128, j :+ 64] = acc / f32(S)
}"""


def test_prepasses_compute_both_operands_once(device):
    x, mean, r = whole((40, 136)), whole((1, 136), np.float32), blank((136, 136))
    plan = run(COVARIANCE, device, x, mean, r)
    assert_same(r, (x - mean).T @ (x - mean) / np.float32(40))
    assert "wgmma" not in plan.ptx or len(plan.contract["prepare"]) == 2


@pytest.mark.on("cuda")
def test_a_plan_takes_a_larger_left_operand_than_it_was_prepared_for(device):
    torch = pytest.importorskip("torch")
    small, large = ([whole((n, n)), whole((1, n), np.float32), np.zeros((n, n), np.float32)] for n in (136, 264))
    plan = run(COVARIANCE, device, *(torch.from_numpy(one).cuda() for one in small))
    if "preparing" not in plan.contract["optional"]:
        pytest.skip("only `wgmma` has its left operand prepared")
    plan(*(on_gpu := [torch.from_numpy(one).cuda() for one in large]))
    assert_same(on_gpu[2].cpu().numpy(), (large[0] - large[1]).T @ (large[0] - large[1]) / np.float32(264))
