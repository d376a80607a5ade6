"""The schedule that `explain` prints, held against the PTX and the contract."""

import json
import re
from pathlib import Path

import pytest
from support.lowering import jobs_of

from phobos.compiler import schedule
from phobos.explain import render, report_on
from phobos.lower.chosen import taken_schedule
from phobos.options import OPTIONAL_STEPS, Options, Split
from phobos.schedule import Schedule
from phobos.target import find_target

ROOT = Path(__file__).parents[2]
GEMM = (ROOT / "examples/gemm_fp16.ph").read_text(), {"TILE_N": 256, "TILE_K": 64}
ATTENTION = (ROOT / "examples/flash_attention_fp16.ph").read_text(), {"BR": 128, "BC": 128}


def loop(right, b="f16", start="k", end="K", more=""):
    source = f"""@launch(256)
    kernel test(A: tensor<f16>[M, K], B: tensor<{b}>[N, K], S: tensor<f32>[M, K], I: tensor<i32>[N],
                C: tensor<f32>[M, N], at: i32) {{
      let m = ctx.block.x * 128
      let n = ctx.block.y * 128
      var acc: tile<f32>[128, 128] = 0.0
      for k in range(0, {end}, 64) {{
        acc += dot_t(A[m :+ 128, {start} :+ 64], {right})
        {more}
      }}
      C[m :+ 128, n :+ 128] = acc
    }}"""
    return source, {}


def stencil(value, first=""):
    header = "@launch(32) kernel test(X: tensor<f32>[M, 128], Y: tensor<f32>[M, 128])"
    return f"{header} {{ let m = ctx.block.x * 8; {first}\n Y[m :+ 8, :] = {value} }}", {}


RECURRENCE = """kernel test(X: tensor<f32>[T, 256], Y: tensor<f32>[T, 256]) {
  var h: tile<f32>[256] = 0.0
  for t in range(T) {
    h = h * 0.5 + X[t, :]
    Y[t, :] = h
  }
}"""
PAGED = """kernel test(Q: tensor<f16>[128, 64], K: tensor<f16>[PAGES, 16, 64], Table: tensor<i32>[P],
                       S: tensor<f32>[128, 64]) {
  S[:, :] = dot_t(Q[:, :], reshape(K[pick(Table[0 :+ 4]), :, :], 64, 64))
}"""
NEST = (
    """@launch(32) kernel test(A: tensor<f16>[16, K], C: tensor<f32>[16, 16]) {
      var acc: tile<f32>[16, 16] = 0.0
      for r in range(3) { for k in range(0, K, 16) { acc += dot(abs(A[:, k :+ 16]), A[:, k + r :+ 16]) } }
      C[:, :] = acc
    }""",
    {},
)
PERSISTENT = """@persistent @launch(64) kernel test(W: tensor<f32>[N, 256], y: tensor<f32>[N, 1]) {
  grid_barrier()
  for n in range(ctx.block.x * 4, N, ctx.blocks.x * 4) { y[n :+ 4, :] = rowsum(W[n :+ 4, :]) }
}"""
BOXED = """kernel test(U: tensor<f32>[Z, Y, X], V: tensor<f32>[Z, Y, X]) {
  for z in range(Z) { for<const> y in range(8) { V[z, 0 :+ 16, 0 :+ 64] += U[z, y :+ 16, 0 :+ 64] } }
}"""
PLAIN = "B[n :+ 128, k :+ 64]"
# For each optional step, a kernel that takes it, and what else to decline so that it does.
TAKERS = {
    "persistent": (GEMM, ()),
    "pairs": (GEMM, ()),
    "splitting": (GEMM, ()),
    "tails": (GEMM, ()),
    "lookahead": (GEMM, ()),
    "rotation": (ATTENTION, ()),
    "turns": (ATTENTION, ()),
    "skips": (ATTENTION, ()),
    "sorting": (loop(PLAIN, end="m"), ()),
    "rounding": (loop(f"f16({PLAIN})", b="f32"), ()),
    "chaining": (loop(f"f16({PLAIN})", b="f32"), ()),
    "crossing": ((PERSISTENT, {}), ()),
    "decoding": (loop("f16(dequant(Q8_0, B[n :+ 128, k / 32 * 34 :+ 68]))", b="i8"), ()),
    "precomputing": (loop(f"{PLAIN} * {PLAIN}"), ()),
    "preparing": (loop(PLAIN, more=f"acc += dot_t(abs(A[m :+ 128, k :+ 64]), {PLAIN})"), ()),
    "sharing": ((PAGED.replace("reshape(K[pick(Table[0 :+ 4]), :, :], 64, 64)", "Q[0 :+ 64, :]"), {}), ()),
    "swapping": (loop(f"{PLAIN} * {PLAIN}"), ("precomputing",)),
    "versions": (loop(PLAIN, start="at + k"), ()),
    "flattening": (NEST, ()),
    "halos": (stencil("X[m :+ 8, :] + X[m + 1 :+ 8, :]"), ()),
    "boxes": ((BOXED, {}), ()),
    "splicing": (stencil("X[m :+ 8, :] + X[m :+ 8, 1 :+ extent(X, 1)]"), ()),
    "unrolling": (stencil("total", "var total = X[m :+ 8, :]; for j in range(M) { total += X[j, 0] }"), ()),
    "producer": (loop(PLAIN), ()),
    "gathering": (loop("B[pick(I[n :+ 128]), k :+ 64]"), ()),
    "paging": ((PAGED, {}), ()),
    "unpacking": (loop(f"f16({PLAIN})", b="i8"), ("rounding", "precomputing")),
    "batching": ((RECURRENCE, {}), ()),
    "recomputing": (((ROOT / "examples/softmax.ph").read_text(), {"N": 32768, "THREADS": 512, "T": "bf16"}), ()),
    "spreading": (((ROOT / "examples/softmax.ph").read_text(), {"N": 65536, "THREADS": 512, "T": "f32"}), ()),
    "hoisting": (stencil("X[m + 8 :+ 8, :] * rowmax(X[m :+ 8, :])"), ()),
    "evicting": (
        stencil("total", "var total = X[m :+ 8, :]" + "; for j in range(M) { total += X[m + j, :] }" * 2),
        ["batching"],
    ),
    "merging": (stencil("X[m :+ 8, :] * rowsum(X[m, :]) + rowsum(X[m + 1, :])"), ()),
    "holding": (
        stencil("total", "var total = X[m :+ 8, :]" + "; for j in range(M) { total += X[m + j, :] }" * 2),
        (),
    ),
    "coarsening": (("kernel test(X: tensor<f32>[M, 64]) { X[ctx.block.x, :] *= 2.0 }", {}), ()),
    "warming": (stencil("gelu(X[m :+ 8, :])"), ()),
    "permuting": (((ROOT / "examples/quantized/int4.ph").read_text(), {}), ()),
    "streams": (loop(PLAIN, more="acc = acc * S[m :+ 1, k :+ 128]"), ()),
}


def steps_taken(kernel, declined, split=None, chip="sm_90a"):
    source, constants = kernel
    ((checked, options),) = jobs_of(source, chip, **constants)
    options = Options(options.tensors, declined=frozenset(declined), split=split)
    return taken_schedule(schedule(checked, options, find_target(chip))).steps


@pytest.mark.parametrize("step", OPTIONAL_STEPS)
def test_each_step_is_read_off_the_kernel_and_can_be_declined(step):
    kernel, others = TAKERS[step]
    split = {"splitting": Split(2), "holding": Split(1, held=2), "coarsening": Split(1, coarsened=2)}.get(step)
    chip = "sm_120a" if step == "producer" else "sm_90a"  # beside `wgmma` it is no choice
    assert step in steps_taken(kernel, others, split, chip)
    assert step not in steps_taken(kernel, [*others, step], split, chip)


def test_a_schedule_is_a_value():
    whole = Schedule(shared_limit_bytes=1024)
    assert whole.steps == tuple(OPTIONAL_STEPS)
    assert {whole.without(["pairs", "no such step"])} == {Schedule(1024, cluster_multicast=False)}


def test_the_manual_lists_each_step_with_its_field():
    listed = re.findall(r"^\| `(\w+)` \| `(\w+)` \|", (ROOT / "docs/explain.md").read_text(), re.MULTILINE)
    assert dict(listed) == OPTIONAL_STEPS


def test_the_schedule_of_a_hopper_gemm_agrees_with_its_code():
    ((kernel, options),) = jobs_of(GEMM[0], "sm_90a", **GEMM[1])
    report = report_on(kernel, options, find_target("sm_90a"))
    chosen = json.loads(render([report], format="json"))["kernels"][0]["schedule"]
    ptx = "\n".join(code.text for code in report.listings["ptx"])
    assert [(mma["atom"], mma["shape"]) for mma in chosen["mmas"]] == [("wgmma", [128, 256])]
    assert chosen["pipelines"] == [{"engine": "tma", "stages": 4, "stage_bytes": 49152, "multicast": True}]
    assert 32 * sum(role["warps"] for role in chosen["roles"]) == report.contract["threads"]
    traded = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", ptx))
    assert [role["registers"] for role in chosen["roles"]] == [int(traded["inc"]), int(traded["dec"])]
    assert (chosen["cluster"], chosen["neighbours"]) == (report.contract["cluster"], report.contract["optional"])
    assert chosen["mmas_in_flight"] and not chosen["ping_pong"]
    for format in ("text", "html"):
        shown = render([report], format=format)
        assert "persistent CTAs, in raster groups of 16" in shown and "`pairs` (cluster multicast)" in shown


def test_a_kernel_that_is_short_of_shared_memory_says_so():
    ((kernel, options),) = jobs_of(loop(PLAIN)[0], "sm_80", is_ahead_of_time=True)
    assert "to fit 48 KB" in render([report_on(kernel, options, find_target("sm_80"))])
