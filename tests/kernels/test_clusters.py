"""Tiles that the CTAs of a cluster hold between them."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import kernel_of
from support.lowering import jobs_of, verified_gpu_ir
from support.passes import after, up_to
from support.ptxas import assemble

from phobos.codegen import translate
from phobos.compiler import compile_gpu_ir, schedule
from phobos.diagnostics import Source
from phobos.ir.editing import find
from phobos.ir.text import module_text
from phobos.ir.tile.ops import LoadOp
from phobos.ir.types import memory_of
from phobos.runtime.plan import job_of
from phobos.transforms.spreading import spread_over_cluster

pytestmark = [pytest.mark.on("sim", "cuda"), pytest.mark.sanitized]

SOFTMAX = """
@launch(64)
kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  var x = X[ctx.block.x, :]
  softmax(x)
  Y[ctx.block.x, :] = x
}"""


def run_spread(source, device, *args, ctas, grid=None):
    if device not in ("sim:sm_90a", "cuda"):
        pytest.skip("the chip has no clusters")
    plan = kernel_of(source).prepare(*args, grid=grid, device=device)
    plan(*args)
    if plan.contract["chip"] == "sm_90a":
        assert plan.contract["cluster"] == ctas and "spreading" in plan.contract["optional"]
    return plan


@pytest.mark.parametrize(("length", "ctas"), [(6203, 2), (66000, 16)])
def test_softmax_with_extreme_rows(device, data, length, ctas):
    x, y = data.normal((2, length)), blank((2, length), frame=True)
    x[0] -= 1e4  # so that the zeros of padding would win
    x[1, : length - 3] = -np.inf
    plan = run_spread(SOFTMAX.replace("(64)", f"({32 if ctas == 2 else 128})"), device, x, y, ctas=ctas)
    e = np.exp(wide(x) - wide(x).max(1, keepdims=True))
    assert_close(y, e / e.sum(1, keepdims=True), 1e-4)
    job = job_of(plan)
    lowered = schedule(job.checked(), job.options, job.target).kernel
    assert sum(memory_of(op.memory).space == "global" for op in find(lowered.func, LoadOp)) == 1  # the row is read once


def test_padding_stays_inside_a_slice_that_is_changed_in_place(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<i64>[M, N], Best: tensor<i32>[M, 1], Calls: tensor<i32>[1]) {
      let x = X[ctx.block.x, 3 :+ 6201]
      Best[ctx.block.x, :] = rowargmax(x)
      X[ctx.block.x, 3 :+ 6201] = x - rowmin(x) + iota(1)
      atomic_add(Calls[0 :+ 1], 1)
    }"""
    x = guarded(data.whole((2, 6300), "i64") - 2**40)
    x[0, [5000, 6000]] = x[1, [40, 6203]] = -5
    x[:, 6204] = 2**50, -(2**50)
    want, best, calls = x.copy(), blank((2, 1), "i32"), guarded([0], "i32")
    want[:, 3:6204] += np.arange(6201) - x[:, 3:6204].min(1, keepdims=True)
    run_spread(source, device, x, best, calls, ctas=2, grid=(2,))
    assert_same(x, want)
    assert_same(best, [[4997], [37]])
    assert_same(calls, [2])


def test_a_loop_carries_a_part_and_gathers_in_every_iteration(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f16>[M, 2, 8000], Y: tensor<f16>[M, 2, 8000], Total: tensor<f32>[P, 2, 8000]) {
      var total: tile<f32>[2, 8000] = 0.0
      for i in range(ctx.block.x, M, ctx.blocks.x) {
        let x = X[i, :, :]
        Y[i, :, :] = x - rowmax(x) + rowmin(x)
        total += f32(x) * colsum(rowsum(f32(x)))
      }
      Total[ctx.block.x, :, :] = total
    }"""
    x, y, total = data.whole((7, 2, 8000), "f16"), blank((7, 2, 8000), "f16"), blank((2, 2, 8000))
    run_spread(source, device, x, y, total, ctas=2, grid=(2,))
    scaled = wide(x) * wide(x).sum((1, 2), keepdims=True)
    assert_same(y, x - x.max(2, keepdims=True) + x.min(2, keepdims=True))
    assert_same(total, [scaled[0::2].sum(0), scaled[1::2].sum(0)])


def test_a_fold_keeps_its_order_through_a_reshape(device, data):
    source = """
    fn last_positive(a, b) = where(b > 0, b, a)
    @launch(32)
    kernel test(X: tensor<i32>[8, 1024], Y: tensor<i32>[8, 1024]) {
      let x = X[:, :]
      Y[:, :] = x + reduce<axis 1>(reshape(x, 1, 8192), last_positive)
    }"""
    x, y = guarded(-abs(data.whole((8, 1024), "i32"))), blank((8, 1024), "i32")
    x[0, 5], x[6, 9] = 70, 50
    run_spread(source, device, x, y, ctas=2, grid=(1,))
    assert_same(y, x + 50)


DECLINED = {
    "Y[0, :] = x - rowmax(x) + X[0, 5]; X[0, :] = x": "might write a part of `X`",
    "Y[0, 1 :+ N] = x; Y[0, :] = x - rowmax(x)": "might write a part of `Y`",
    "for i in range(M) { Y[0, i :+ N] = x - rowmax(x) }": "might write a part of `Y`",
    "Y[0, :] = cumsum<axis 1>(x - rowmax(x))": "a `scan` needs all of it",
    'Y[0, :] = x - rowmax(x); print("once")': "each CTA would repeat a `print`",
    "Y[0, 0 :+ 1] = rowmax(x)": "",  # strip-mining reads these once too
    "Y[:, :] = X[:, :] - rowmax(X[:, :])": "",
}


@pytest.mark.parametrize("body", DECLINED)
def test_what_is_not_spread(body):
    length = 8000 if "X[:, :]" in body else 65536
    header = f"@const(M = 40, N = {length}) kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N])"
    ir = after(up_to(spread_over_cluster), f"{header} {{\nlet x = X[0, :]\n{body.replace('; ', chr(10))}\n}}")
    assert ir.job.spread == 1 and DECLINED[body] in ir.remarks


@pytest.mark.parametrize("body", ["x - colmean(x)", "x - rowmean(reshape(x, 1, 65536))"])
def test_a_tall_tile_is_spread_since_strips_of_its_columns_would_be_too_narrow(body):
    source = f"kernel test(X: tensor<f32>[4096, 16]) {{\nlet x = X[:, :]\nX[:, :] = {body}\n}}"
    assert after(up_to(spread_over_cluster), source).job.spread == 8


def test_ahead_of_time_a_plain_launch_will_do_and_other_chips_have_no_cluster():
    source = "@const(N = 262144)" + SOFTMAX.replace("(64)", "(512)")
    module = verified_gpu_ir(jobs_of(source, "sm_90a", is_ahead_of_time=True), "sm_90a")
    compiled = translate(module)
    (contract,) = compiled.contracts
    assert (contract["version"], contract["cluster"], contract["launch_grid"][0]) == (1, 8, ["mul", ["grid", 0], 8])
    assert assemble(compiled.ptx, "sm_90a") == []
    assert compile_gpu_ir(Source("test.mlir", module_text(module, places=True))).ptx == compiled.ptx
    assert after(up_to(spread_over_cluster), source, "sm_90").job.spread == 1


def test_explain_says_so_and_the_step_can_be_declined():
    args = blank((1, 16400)), blank((1, 16400))
    kernel = kernel_of(SOFTMAX.replace("(64)", "(1024)"))
    spread, whole = (kernel.prepare(*args, device="sim:sm_90a", declined=x) for x in ([], ["spreading"]))
    assert "spread over a cluster of 2 CTAs" in spread.explain()
    assert whole.contract["cluster"] == 1 and "st.async" not in whole.ptx
