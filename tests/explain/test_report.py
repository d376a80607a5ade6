"""What `explain` says of a kernel, held against the PTX and against hand counts."""

import functools
import html
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import phobos
from phobos import toolkit
from phobos.explain.occupancy import occupancy
from phobos.target import TARGETS

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN_PRODUCT = """\
kernel product(A: tensor<f16>[4096, 4096], B: tensor<f16>[4096, 4096], C: tensor<f32>[4096, 4096]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 128
  var total: tile<f32>[128, 128] = 0.0
  for k in range(0, 4096, 32) {
    total += dot_t(A[m :+ 128, k :+ 32], B[n :+ 128, k :+ 32])
  }
  C[m :+ 128, n :+ 128] = total
}
"""
needs_ptxas = pytest.mark.skipif(not toolkit.find("ptxas"), reason="ptxas is not installed")


@functools.cache
def compiled(source, chip="sm_80", any_layout=False):
    module = phobos.parse(source, "k.ph")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", phobos.PerformanceWarning)
        return module[next(iter(module))].compile(chip, any_layout=any_layout)


@functools.cache
def explained(source, chip="sm_80", line=None, any_layout=False):
    return json.loads(compiled(source, chip, any_layout).explain(line, "json"))["kernels"][0]


def facts(report, **wanted):
    found = [{**fact, "line": line["line"]} for line in report["lines"] for fact in line["facts"]]
    return [fact for fact in found if wanted.items() <= fact.items()]


def kernel(body, head="", dtype="f32", shape="M, N"):
    return f"{head} kernel k(X: tensor<{dtype}>[{shape}], Y: tensor<{dtype}>[{shape}]) {{\n{body}\n}}"


@pytest.mark.parametrize("chip", TARGETS)
def test_a_plain_half_precision_product_is_on_tensor_cores_for_every_chip(chip):
    code, report = compiled(PLAIN_PRODUCT, chip), explained(PLAIN_PRODUCT, chip)
    (product,) = facts(report, topic="product", level="chose")
    assert product["line"] == 6 and product["tensor_cores"] and product["instruction"] in code.ptx
    own = {"sm_90a": "wgmma.mma_async", "sm_100a": "tcgen05.mma", "sm_103a": "tcgen05.mma"}
    assert product["instruction"].startswith(own.get(chip, "mma.sync"))
    assert "fma.rn" not in code.ptx and code.warnings == []
    assert list(np.multiply(product["warps"], product["warp_tile"])) == [128, 128]
    assert all(fact["ways"] == 1 and not fact["unknown"] for fact in facts(report, topic="banks"))


@pytest.mark.parametrize("chip", ["sm_75", "sm_80", "sm_90a"])
def test_loads_and_pipelines_are_as_the_chip_allows(chip):
    report = explained(PLAIN_PRODUCT, chip)
    loads = facts(report, topic="load", line=6)
    assert [(load["memory"], load["tma"], load["widths_bytes"]) for load in loads] == [
        (name, chip == "sm_90a", [] if chip == "sm_90a" else [16]) for name in "AB"
    ]
    # The grid is not known, but the loop ends with axis 1. A load into registers runs an iteration ahead of that.
    masks = ["axis 0 (whole tiles)", *["axis 1 (whole tiles)"] * (chip == "sm_75")]
    assert all(load["masks"] == masks for load in loads)
    rings = facts(report, topic="ring")
    assert [ring["engine"] for ring in rings] == {"sm_75": [], "sm_80": ["cp.async"], "sm_90a": ["tma"]}[chip]
    for ring in rings:
        assert ring["depth"] * ring["stage_bytes"] in [region["size_bytes"] for region in report["shared_map"]]
    contract = compiled(PLAIN_PRODUCT, chip).contract
    end = max(region["offset_bytes"] + region["size_bytes"] for region in report["shared_map"])
    assert end == contract["static_shared_bytes"] + contract["dynamic_shared_bytes"]
    assert facts(report, topic="tile", line=4)[0]["registers"] == 64


COPY = "Y[0 :+ 32, 0 :+ 128] = X[0 :+ 32, 0 :+ 128]"


@pytest.mark.parametrize(
    ("source", "widths", "reason", "cured"),
    [
        (kernel(COPY, dtype="f16"), [8], "its rows are aligned to 8 bytes", kernel(COPY, "@aligned(N = 8)", "f16")),
        (kernel("Y[0 :+ 32, 0 :+ 128] = X[0 :+ 32, 1 :+ 128]"), [4], "not known to start at a multiple", kernel(COPY)),
        (kernel(COPY.replace("128", "126")), [8], "length is 126", kernel(COPY)),
        (kernel("Y[0 :+ 4096, 0] = X[0 :+ 4096, 0]"), [4], "length 1 on axis 1", kernel(COPY)),
    ],
)
def test_a_narrow_access_has_a_reason_and_a_cure_that_works(source, widths, reason, cured):
    load, declined = facts(explained(source), topic="load")
    assert load["widths_bytes"] == widths and reason in declined["message"] and declined["help"]
    assert [load["widths_bytes"] for load in facts(explained(cured), topic="load")] == [[16]]


def test_unknown_strides_and_ragged_ends_are_told():
    (declined,) = facts(explained(kernel(COPY), any_layout=True), topic="load", level="declined")
    assert "--any-layout" in declined["help"]
    (load,) = facts(explained(kernel("Y[0 :+ 1024] = X[0 :+ 1024]", shape="N")), topic="load")
    assert load["widths_bytes"] == [16, 4] and load["masks"] == ["N"]


def test_slices_that_share_a_place_keep_their_own_widths():
    source = kernel("Y[0 :+ 32, 0 :+ 128] = clamp(X[0 :+ 32, 0 :+ 128], Y[0 :+ 32, 1 :+ 128], 9.0)")
    loads = facts(explained(source), topic="load", level="chose")
    assert {load["memory"]: load["widths_bytes"] for load in loads} == {"X": [16], "Y": [4]}


def test_masks_are_those_in_the_ptx():
    inside, outside = (kernel(COPY, shape=shape) for shape in ("32, 128", "31, 128"))
    assert facts(explained(inside), topic="load")[0]["masks"] == [] and not re.search(
        r"@%p\d+ ld", compiled(inside).ptx
    )
    assert facts(explained(outside), topic="load")[0]["masks"] == ["axis 0"] and re.search(
        r"@%p\d+ ld", compiled(outside).ptx
    )
    shifted = kernel("Y[0 :+ 8, 0 :+ 8] = X[ctx.block.x - 1 :+ 8, 0 :+ 8]")
    assert facts(explained(shifted), topic="load")[0]["masks"] == ["both ends of M", "N"]


def reading_shared(position, dtype="f32"):
    lines = [f"var t: tile<{dtype}>[1, 4096] = X[0, 0 :+ 4096]", f"Y[0, ctx.thread] = t[0, {position}]"]
    return kernel("\n".join(lines), "@launch(64)", dtype)


@pytest.mark.parametrize(
    ("position", "dtype", "ways"),
    [
        ("ctx.thread", "f32", 1),
        ("ctx.warp", "f32", 1),
        ("ctx.thread * 2", "f32", 2),
        ("ctx.lane * 32 + ctx.block.x", "f32", 32),
        ("ctx.lane * 33", "f32", 1),
        ("ctx.lane % 4 * 64", "f32", 4),
        ("ctx.thread / 3 * 32", "f32", 12),
        ("ctx.thread * 2", "f16", 1),
        ("ctx.thread", "f64", 1),
        ("ctx.thread * 4", "f64", 4),
        ("i32(X[1, ctx.thread])", "f32", None),
        ("ctx.thread * M", "f32", None),
    ],
)
def test_bank_conflicts(position, dtype, ways):
    (fact,) = facts(explained(reading_shared(position, dtype)), topic="banks", line=3)
    assert fact["ways"] == ways and (fact["level"] == "declined") == ((ways or 1) > 1) == bool(fact["help"])


@pytest.mark.parametrize(
    ("body", "shape", "wasted"),
    [
        ("Y[0, ctx.thread] = X[ctx.block.x, ctx.thread]", "M, N", {}),
        ("Y[0, ctx.thread] = X[0, 2 * ctx.thread]", "M, N", {"X": (8, 128)}),
        ("let even = X[0, 2 * ctx.thread]\nY[0, ctx.thread] = even + X[0, 2 * ctx.thread + 1]", "M, N", {}),
        ("Y[ctx.thread, 0] = X[0, ctx.thread]", "M, N", {"Y": (32, 128)}),
        ("Y[ctx.thread, 0] = X[ctx.thread, 0]", "M, 1", {}),
        ("for j in range(N) { Y[j, ctx.thread] = X[ctx.block.x * 256 + ctx.thread, j] }", "M, N", {"X": (32, 128)}),
        ("Y[0, ctx.thread] = X[ctx.warp, 0]", "M, N", {}),
        ("Y[0, ctx.thread] = X[0, 8 * i32(X[1, ctx.thread])]", "M, N", {}),
        ("Y[0 :+ 256, 0 :+ 4] = X[0 :+ 256, 0 :+ 4]", "M, N", {"X": (32, 512), "Y": (32, 512)}),
        ("Y[0 :+ 256, :] = X[0 :+ 256, :]", "M, 4", {}),
        ("Y[0 :+ 64, 0 :+ 64] = transpose(X[0 :+ 64, 1 :+ 64])", "M, N", {}),
    ],
)
def test_accesses_that_are_not_coalesced(body, shape, wasted):
    found = facts(explained(kernel(body, shape=shape)), topic="sectors")
    assert {fact["memory"]: (fact["sectors"], fact["used_bytes"]) for fact in found} == wasted


def test_coalescing_follows_the_strides_of_a_plan():
    copy, x = phobos.parse(kernel("Y[ctx.thread, 0] = X[ctx.thread, 0]")).k, np.zeros((256, 256), np.float32)
    text = copy.prepare(x.T, x.copy(), grid=1, device="sim:sm_80").explain()
    assert "`Y`: not coalesced" in text and "`X`: not coalesced" not in text


def test_conversions_and_barriers_have_their_reasons():
    report = explained(kernel("var t = X[0 :+ 64, 0 :+ 64]\nY[0 :+ 64, 0 :+ 64] = transpose(t)\nX[0, 0] = Y[5, 5]"))
    (conversion,) = facts(report, topic="conversion")
    assert conversion["through_shared"]
    assert "the load from `X` on line 2 and the store to `Y` on line 3" in conversion["message"]
    assert [fact["message"] for fact in facts(report, topic="barrier")] == ["a barrier, because line 3 wrote `Y`"]
    (reduction,) = facts(explained(kernel("Y[0, 0 :+ 1] = rowsum(X[0, 0 :+ 4096])")), topic="reduction")
    assert (reduction["lanes"], reduction["warps"]) == (32, 8)


def test_a_loop_that_only_reads_has_its_barrier_before_it():
    loop = "var t: tile<f32>[32, 32] = 0.0\nfor i in range(N) {\nt += dot(X[0 :+ 32, 0 :+ 32], X[0 :+ 32, 0 :+ 32])\n}"
    (barrier,) = facts(explained(kernel(loop + "\nY[0 :+ 32, 0 :+ 32] = t")), topic="barrier")
    assert barrier["line"] == 3


def product(head="", dtype="f16", rows=64, depth=32, loop="for k in range(0, K, DEPTH) {", end="}"):
    return f"""{head} kernel k(A: tensor<{dtype}>[M, K], B: tensor<{dtype}>[N, K], C: tensor<f32>[M, N]) {{
      var total: tile<f32>[{rows}, 64] = 0.0
      {loop}
        total += dot_t(A[0 :+ {rows}, k :+ DEPTH], B[0 :+ 64, k :+ DEPTH])
      {end}
      C[0 :+ {rows}, 0 :+ 64] = total
    }}""".replace("DEPTH", str(depth))


@pytest.mark.parametrize(
    ("source", "chip", "declined", "cured"),
    [
        (product(dtype="f32"), "sm_80", "no tensor cores", product("@tensorcore", "f32")),
        (product("@tensorcore", "f32"), "sm_80", "converted on its way", product()),
        (product(depth=24), "sm_80", "depth has to be padded", product()),
        (product("@pipeline(off)"), "sm_80", "no loop prefetches", product()),
        (product(loop="var k = 1; while k < K {", end="k *= 2 }"), "sm_80", "cannot be counted", product()),
        (product(rows=16), "sm_90a", "no wgmma: it takes 64 rows", product()),
        (product("@launch(96)"), "sm_90a", "no wgmma: it needs whole warpgroups", product()),
        (product(rows=72), "sm_90a", "no store by TMA", product()),
        (product(), "sm_90", "no wgmma: sm_90 leaves it out", None),
    ],
)
def test_a_declined_fast_path_has_a_reason_and_a_cure(source, chip, declined, cured):
    found = facts(explained(source, chip), level="declined")
    assert any(declined in fact["message"] for fact in found) and all(fact["help"] for fact in found)
    if cured:
        assert not any(declined in fact["message"] for fact in facts(explained(cured, chip)))


def test_a_line_is_followed_through_the_code():
    (line,) = explained(PLAIN_PRODUCT, "sm_80", 6)["lines"]
    code, ptx = line["code"], compiled(PLAIN_PRODUCT, "sm_80").ptx
    assert all(any("= tile.dot " in text for text in code[form]) for form in ("checked", "scheduled"))
    for opcode in ("mma.sync", "ldmatrix", "cp.async.cg"):
        assert sum(opcode in text for text in code["ptx"]) == ptx.count(opcode) > 0
    assert not any("st.global" in text for text in code["ptx"])
    if toolkit.find("ptxas") and toolkit.find("nvdisasm"):
        assert sum("HMMA" in text for text in code["sass"]) == ptx.count("mma.sync")


def test_the_picture_of_an_accumulator_is_that_of_the_ptx_manual():
    text = compiled(PLAIN_PRODUCT, "sm_80").explain(line=6)
    header, *rows = text.partition("the thread that holds each element:\n")[2].splitlines()[:17]
    assert header.split()[:5] == ["0-1", "2-3", "4-5", "6-7", "8-9"]
    for row, cells in enumerate(map(str.split, rows)):
        assert list(map(int, cells[:6])) == [row, *(4 * (row % 8) + col for col in (0, 1, 2, 3, 0))]


@needs_ptxas
def test_registers_are_those_of_ptxas():
    report = explained(PLAIN_PRODUCT, "sm_80")
    assert 64 < report["resources"]["registers"] <= 255 and report["resources"]["spill_store_bytes"] == 0
    assert re.search(r"occupancy +\d CTAs? on an SM", compiled(PLAIN_PRODUCT, "sm_80").explain())


def test_without_ptxas_it_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    text = compiled(PLAIN_PRODUCT, "sm_80").explain()
    assert "pip install nvidia-cuda-nvcc" in text and "mma.sync" in text
    assert "SASS: not shown" in compiled(PLAIN_PRODUCT, "sm_80").explain(line=6)


@pytest.mark.parametrize(
    ("chip", "threads", "registers", "shared_bytes", "ctas", "limit"),
    [
        ("sm_80", 256, 32, 0, 8, "threads"),
        ("sm_80", 256, 33, 0, 6, "registers"),
        ("sm_80", 96, 168, 0, 4, "registers"),
        ("sm_86", 128, 32, 49152, 2, "shared memory"),
        ("sm_75", 256, 32, 32768, 2, "shared memory"),
        ("sm_90a", 32, 16, 0, 32, "the count of CTAs"),
    ],
)
def test_occupancy(chip, threads, registers, shared_bytes, ctas, limit):
    found = occupancy(TARGETS[chip], threads, registers, shared_bytes)
    assert found.ctas == ctas and limit in found.limited_by


def test_a_plan_explains_the_variant_that_it_launches():
    copy, x = phobos.parse(kernel(COPY)).k, np.zeros((32, 257), np.float32)
    text = copy.prepare(x[:, :128], x.copy()[:, :128], grid=1, device="sim:sm_80").explain()
    assert "4 bytes at a time" in text and "pad its rows" in text
    with pytest.raises(phobos.LaunchError, match="compiles nothing"):
        copy.prepare(x, x, grid=1, device="cpu").explain()


@pytest.mark.parametrize(("name", "instruction"), [("few_rows", "mma.sync"), ("one_row", "dp4a")])
def test_a_quantized_product_names_its_instruction(name, instruction):
    report = explained((EXAMPLES / "quantized" / f"{name}.ph").read_text())
    assert any(fact.get("instruction", "").startswith(instruction) for fact in facts(report, topic="product"))


@pytest.mark.parametrize("name", ["flash_attention_causal", "gemm_fp32", "layer_norm", "transpose"])
def test_examples_on_hopper(name):
    report = explained((EXAMPLES / f"{name}.ph").read_text(), "sm_90a")
    assert facts(report, topic="load") and facts(report, topic="store")
    assert all(fact["help"] for fact in facts(report, level="declined"))
    assert not any(fact["unknown"] for fact in facts(report, topic="banks")) and not facts(report, topic="sectors")


def test_a_notebook_shows_the_page():
    kernel = compiled(PLAIN_PRODUCT, "sm_80")
    explanation = kernel.explain()
    framed = re.fullmatch(
        r'<iframe sandbox="allow-scripts" [^<>]* srcdoc="([^"<>]*)"></iframe>', explanation._repr_html_()
    )
    assert html.unescape(framed[1]) == kernel.explain(format="html")
    assert isinstance(explanation, str) and "occupancy" in explanation
