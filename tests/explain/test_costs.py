"""What `explain` and `run --time` lead with, and the samples of `ncu` beside their lines."""

import json
import re

import numpy as np
import pytest

import phobos
from phobos import toolkit
from phobos.explain.listings import Place, sass_listing
from phobos.explain.profile import Profile, profile_facts
from phobos.tools.cli import main

ROWS = """@launch(128) kernel test(X: tensor<{}>[M, N], Y: tensor<f32>[M, N]) {{
  let m = ctx.block.x
  {}
}}"""
RECURRENCE = """var h: tile<f32>[1, 128] = 0.0
  for n in range(0, N, 256) { h = h * 0.5 + X[m, n :+ 128] }
  Y[m, 0 :+ 128] = h"""
STEPS = "var x = X[m, 0 :+ 1024]\n  for i in range(N) { x = x * x + 0.5 }\n  Y[m, 0 :+ 1024] = x"
OVERLAPPING = " + ".join(f"X[m * 8 :+ 8, {4 * tap} :+ 512]" for tap in range(5))
# For each kind: a body that has it, the type of its input, and the number of rows.
CASES = {
    "too few CTAs": (STEPS, "f32", 8),
    "a ragged wave": (STEPS, "f32", 133),
    "arithmetic": (STEPS, "f32", 1320),
    "little prefetch": (RECURRENCE, "f32", 264),
    "narrow accesses": ("Y[m, 0 :+ 2048] = X[m, 0 :+ 2048 : 3]", "f16", 2640),
    "padding": ("let x = X[m, 0 :+ 8192]\n  Y[m, 0 :+ 8192] = gelu(x) / rowsum(x)", "f32", 2640),
    "repeated loads": (f"Y[m * 8 :+ 8, 0 :+ 512] = {OVERLAPPING}", "f32", 2640),
    None: ("Y[m, 0 :+ 2048] = X[m, 0 :+ 2048] * 2.0", "f32", 2640),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_first_cost_is_the_one_that_the_kernel_was_written_to_have(kind):
    body, dtype, rows = CASES[kind]
    x, y = np.empty((rows, 2048), {"f16": np.float16, "f32": np.float32}[dtype]), np.empty((rows, 2048), np.float32)
    plan = phobos.parse(ROWS.format(dtype, body)).test.prepare(x, y, device="sim:sm_90a")
    (report,) = json.loads(plan.explain(format="json"))["kernels"]
    kinds = [cost["kind"] for cost in report["costs"]]
    if kind == "a ragged wave":  # which about doubles what the arithmetic takes
        assert set(kinds) == {kind, "arithmetic"}
    else:
        assert kinds[:1] == ([kind] if kind else [])
    assert all(cost["help"] for cost in report["costs"])


def test_a_thread_that_moves_single_halves_is_told_of_slices():
    body = "for i in range(ctx.thread, N, ctx.threads) { Y[m, i] = X[m, i] }"
    x, y = np.empty((2640, 2048), np.float16), np.empty((2640, 2048), np.float32)
    plan = phobos.parse(ROWS.format("f16", body)).test.prepare(x, y, grid=len(x), device="sim:sm_90a")
    (cost,) = json.loads(plan.explain(format="json"))["kernels"][0]["costs"]
    assert cost["kind"] == "narrow accesses" and "one element of `X`, 2 bytes" in cost["message"]


@pytest.mark.parametrize(
    ("body", "kinds"),
    [("Y[m, 0 :+ 128] = X[m, 0 :+ 128]", ["little prefetch"]), ("Y[m, ctx.thread] = X[m, ctx.thread]", [])],
    ids=["small tiles", "a last wave of hundreds"],
)
def test_a_grid_of_many_short_ctas(body, kinds):
    x, y = np.empty((2, 132 * 200 + 60, 128), np.float32)
    for declined, wanted in (["coarsening"], kinds), ([], []):
        kernel = phobos.parse(ROWS.format("f32", body)).test
        plan = kernel.prepare(x, y, grid=(len(x),), device="sim:sm_90a", declined=declined)
        assert [cost["kind"] for cost in json.loads(plan.explain(format="json"))["kernels"][0]["costs"]] == wanted


@pytest.fixture
def file(tmp_path):
    (tmp_path / "k.ph").write_text(ROWS.format("f32", STEPS))
    return str(tmp_path / "k.ph")


def test_the_commands_lead_with_the_costs_of_a_launch(file, capsys):
    assert main(["explain", file, "M=2", "N=1024", "--chip", "sm_80"]) == 0
    assert re.match(
        r"test for sm_80\n +cost 1 +too few CTAs: 2 CTAs for 108 SMs, and its loop", capsys.readouterr().out
    )
    assert main(["run", file, "M=2", "N=8", "--device", "sim:sm_80", "--time"]) == 0
    assert re.search(r"cost 1 +too few CTAs.*\n(.*\n)+time ", capsys.readouterr().out)


def advice(body):
    source = f"""@launch(128) kernel test(A: tensor<f16>[B, H, 64], W: tensor<f16>[64, 64], C: tensor<f16>[B, H, 64]) {{
      let b = ctx.block.x * 8
      {body}
    }}"""
    arrays = [np.empty(shape, np.float16) for shape in ((64, 64, 64), (64, 64), (64, 64, 64))]
    return " ".join(phobos.parse(source).test.prepare(*arrays, grid=(8,), device="sim:sm_90a").explain().split())


def test_advice_names_what_the_author_wrote():
    said = advice("C[b :+ 8, 0 :+ 8, :] = reshape(dot(A[b, 0 :+ 64, :], W[:, :]), 8, 8, 64)")
    assert "cannot follow a reshape" in said and "pick" not in said


def test_advice_asks_for_no_tma_that_is_used_and_names_each_stage():
    said = advice("for i in range(b, b + 8) { C[i, 0 :+ 64, :] = dot(A[i, 0 :+ 64, :], W[:, :]) * C[0, 0 :+ 64, :] }")
    assert "line 3 writes a tensor in the loop" in said and "let TMA" not in said
    loop = "for i in range(B) { acc = acc * C[i, 0 :+ 64, :] + dot(W[:, :], W[i :+ 64, :]) }"
    said = advice(f"var acc: tile<f32>[64, 64] = 0.0; {loop}; A[b, 0 :+ 64, :] = acc")
    assert "stages of `C` (line 3)" in said


SASS = """
\t.section\t.text.test,"ax",@progbits
\t//## File "/somewhere/k.ph", line 3
        /*0000*/                   LDG.E R0, desc[UR4][R2.64] ;
\t//## File "/somewhere/k.ph", line 4
        /*0010*/                   FFMA R0, R0, R0, 0.5 ;
        /*0020*/              @!P0 BAR.SYNC 0x0 ;
"""
TABLE = """"Kernel Name","test",
"Address","Source","# Samples","stall_barrier","stall_long_sb","stall_selected","stall_barrier (Not Issued)"
"0x7f00a200","      LDG.E R0, desc[UR4][R2.64]","500","0","0","500","0"
"0x7f00a210","      FFMA R0, R0, R0, 0.5","1,200","0","1,200","0","0"
"0x7f00a220","      @!P0 BAR.SYNC 0x0","300","300","0","-","9000"
"Kernel Name","of_another_library",
"Address","Source","# Samples","stall_barrier"
"0x7f00b000","      EXIT","70","70"
"""


def test_samples_go_to_the_lines_of_their_instructions():
    assert [code.offset_bytes for code in sass_listing(SASS, "test", ["k.ph"])] == [0, 16, 32]
    facts = profile_facts(Profile(TABLE, SASS), ["k.ph"], Place("k.ph", 1))
    assert [(fact.place.line, fact.message) for fact in facts] == [
        (3, "25% of the warps' time; 100% of that issuing instructions"),
        (4, "75% of the warps' time; 80% of that waiting for global memory or an mbarrier"),
    ]


def test_profiling_says_what_to_install(file, capsys, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    assert main(["explain", file, "--profile"]) == 1
    assert "Nsight Compute" in capsys.readouterr().err


@pytest.mark.on("cuda")
@pytest.mark.skipif(not all(map(toolkit.find, ("ncu", "ptxas", "nvdisasm"))), reason="NVIDIA's tools are missing")
def test_the_profile_finds_the_line_that_takes_the_time(device, file, capsys):
    assert main(["explain", file, "M=1320", "N=2048", "--profile", "--json"]) == 0, capsys.readouterr().err
    (report,) = json.loads(capsys.readouterr().out)["kernels"]
    shares = {line["line"]: fact["share"] for line in report["lines"] for fact in line["facts"] if "share" in fact}
    assert max(shares, key=shares.get) == 4
