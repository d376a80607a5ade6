"""The manual's snippets compile or run as they are printed, and its links and paths lead somewhere."""

import contextlib
import itertools
import json
import re
import runpy
import shlex
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.launching import launch
from support.quantized import random_blocks

import phobos
from phobos.target import TARGETS
from phobos.tools.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PYTHON_FILES = [str(path) for top in ("src", "tests", "examples", "benchmarks") for path in (ROOT / top).rglob("*.py")]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text("utf-8"), re.M | re.S)
    return [text for kind, text in found if kind == language]


def programs(page):
    return [text for text in blocks(page, "") if re.search(r"^(kernel|fn) \w+\(", text, re.M)]


def fragments(page):
    """Statements of a kernel."""
    return [text for text in blocks(page, "") if re.match(r"let |var |atomic_add|for \w+ in|[\w\[\] :+]+ \+?= ", text)]


def transcripts(page):
    """Commands with their output, but for those that measure a GPU or start one of NVIDIA's tools."""
    return [text for text in blocks(page, "") if re.match(r"\$ phobos (?!peak|.*--time)", text)]


def pages_with(find, *args):
    return [page for page in PAGES if find(page, *args)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """What a reader's folder would hold: the examples, each kernel of the manual in a file, and a few inputs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for text in [text for page in PAGES for text in programs(page)]:
        if name := re.search(r"^kernel (\w+)", text, re.M):
            Path(f"{name[1]}.ph").write_text(text)
    Path("linear.ph").write_text(programs("language.md")[0])
    np.save("a.npy", np.ones((300, 16), np.float32))
    return tmp_path


@pytest.mark.parametrize("chip", ["sm_75", "sm_90a"])
@pytest.mark.parametrize("page", pages_with(programs))
def test_the_kernels_compile_without_a_warning(page, chip):
    for module in map(phobos.parse, programs(page)):
        assert [module[name].compile(chip).warnings for name in module] == [[]] * len(module)


# The kernel that each page's fragments stand in.
SURROUNDINGS = {
    "library.md": "@const(TILE = 64) kernel k(X: tensor<f32>[N], Y: tensor<f32>[N], seed: i32, at: i32) {{ {} }}",
    "models.md": """@const(D = 64) kernel k(K: tensor<f16>[P, 16, G, D], Q: tensor<f16>[B, N, H, D],
        Table: tensor<i32>[B, P], Y: tensor<f32>[128, 64], b: i32, p: i32, g: i32, r: i32, h: i32)
        {{ {} Y[:, :] = dot_t(q, k) }}""",
    "quantized.md": """kernel k(X: tensor<f16>[M, K], A: tensor<i8>[M, K], W: tensor<i8>[N, B], AS: tensor<f32>[M, S],
        WS: tensor<f32>[S, N], Y: tensor<f32>[128, 64], m: i32, n: i32, k: i32)
        {{ var acc = Y[:, :]; {} Y[:, :] = acc }}""",
}


@pytest.mark.parametrize("page", SURROUNDINGS)
def test_the_fragments_compile(page):
    for text in fragments(page):
        assert ".entry k(" in phobos.parse(SURROUNDINGS[page].format(text)).k.compile("sm_90a").ptx


def test_each_page_with_fragments_has_a_kernel_for_them():
    assert set(pages_with(fragments)) == {*SURROUNDINGS, "language.md"}


@pytest.mark.parametrize("text", fragments("language.md"), ids=lambda text: text.split("\n")[0][:30])
def test_the_languages_examples_have_the_values_and_shapes_in_their_comments(text, capsys):
    """`let x = .. // 1 2 | 3 4` gives the rows of `x`, and `// [2, 2]` its shape."""
    body, expected = [], []
    for line in text.splitlines():
        body.append(line)
        if found := re.match(r"(?:let|var) (\w+).*// (?:\[([\d, ]+)\]|(-?\d[-\d |]*))", line):
            name, shape, values = found.groups()
            sizes = [f"extent({name}, {axis})" for axis in range(shape.count(",") + 1)] if shape else []
            body.append(f'print("is", {", ".join(sizes or [name])})')
            expected += [shape.replace(",", "")] if shape else values.split(" | ")
    parameters = re.findall(r"^\| `(\w+: .*?)` \|", PAGES["language.md"].read_text("utf-8"), re.M)
    kernel = phobos.parse("\n".join([f"kernel k({', '.join(parameters)}) {{", *body, "}"])).k
    v, q = np.arange(1, 7, dtype=np.float32), np.ones((1, 16, 2, 64), np.float16)
    kernel[1](v, v.reshape(2, 3).copy(), q, np.zeros(2, np.int32), 2**32 + 5, device="cpu")
    assert [re.sub(r".*: is(.*\])? ", "", line) for line in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize("page", pages_with(blocks, "sh"))
def test_the_commands_run(page, folder):
    """Of those that need a GPU, the network or minutes, only the names and the options are checked."""
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line.partition("|")[0], comments=True)
        if "phobos" in words:  # under one of NVIDIA's tools
            program, *words = words[words.index("phobos") :]
        if program.startswith("phobos"):
            words = [*program.split("-")[1:], *words]
            assert main(words + ["--list"] * (words[0] == "kbench")) == 0, line
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif words[:1] == ["-m"]:  # an example, as the wheel has it
            assert ROOT.joinpath(*words[1].removeprefix("phobos.").split("."), "__main__.py").is_file(), line
        elif program in ("python", "pytest"):
            assert (ROOT / words[0]).is_file(), line
        else:
            assert program in ("pip", "ncu") or (ROOT / program).is_file(), line


@pytest.mark.parametrize("page", pages_with(transcripts))
def test_the_commands_print_what_is_shown(page, folder, capsys):
    """`...` stands for lines that are left out. Registers depend on ptxas, and PTX's line numbers on everything."""

    def steady(text):
        return re.sub(r"(?m)^  (registers|occupancy) .*\n|PTX line \d+", "", text)

    for text in transcripts(page):
        command, _, shown = text.partition("\n")
        main(shlex.split(command)[2:])
        printed = steady("".join(capsys.readouterr()))
        assert [part for part in re.split(r"(?m)^ *\.\.\.\n", steady(shown)) if part not in printed] == [], printed


def test_the_sample_diagnostic_is_real():
    with pytest.raises(phobos.CompileError) as caught:
        phobos.parse("kernel k(X: tensor<f32>[8]) {\n  let total = 1.0\n  X[:] = totl\n}", "k.ph").k.compile()
    assert f"{caught.value}\n" in blocks("commands.md", "text")


def test_the_sample_launch_is_that_of_a_contract():
    contract = phobos.parse(programs("getting-started.md")[0]).scale.compile("sm_80").contract
    shown = re.findall(r"^ *\d+  (\w+) +(\[.*\]|0)", blocks("abi.md", "text")[0], re.M)
    assert shown == [(argument["type"], json.dumps(argument["value"])) for argument in contract["arguments"]]
    assert f"`{json.dumps(contract['grid'])}`" in PAGES["abi.md"].read_text("utf-8")


def test_the_sample_arguments_are_those_of_a_contract():
    arguments = phobos.load(ROOT / "examples" / "gemm_fp16.ph").gemm.compile("sm_90a").contract["arguments"]
    for sample in map(json.loads, blocks("abi.md", "json")):
        assert any(set(argument) == set(sample) for argument in arguments), sample


# Pictures, the grammar, a diagnostic, and the excerpts that test_architecture.py holds to what the compiler prints.
OF_THE_COMPILER = {"text", "mlir", "ptx"}


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_escapes_these_tests(page):
    assert set(re.findall(r"^ *```(\w*)", PAGES[page].read_text("utf-8"), re.M)) <= {
        "",
        "sh",
        "python",
        "json",
        *OF_THE_COMPILER,
    }
    others = set(blocks(page, "")) - {*programs(page), *fragments(page)}
    assert [text for text in others if not text.startswith("$ ")] == []  # a transcript, which may need a GPU


LINEAR = """
import numpy as np, phobos
x, w, y = (np.ones((16, 16), np.float16) for _ in range(3))
bias = np.ones((1, 16), np.float32)
"""
# What each page's Python takes for granted.
PRELUDES = {
    "python.md": LINEAR + 'kernel, args = phobos.load("linear.ph").linear, (x, w, bias, y)\n',
    "explain.md": LINEAR + 'kernel = phobos.load("examples/matmul_t.ph").matmul_t\n',
    "quantized.md": "from phobos.quant.formats import Block, Format, Stretch, Word, _nibbles, less\n",
}
FUTURE = "from __future__ import annotations\n"


def run_python(page):
    text = PRELUDES.get(page, "") + "\n".join(blocks(page, "python")).replace(FUTURE, "")
    Path("page.py").write_text(FUTURE + text)
    return runpy.run_path(str(Path("page.py").resolve()))


# tests/runtime/test_tutorial.py runs the tutorial, and peak.md measures a GPU.
@pytest.mark.parametrize("page", sorted(set(pages_with(blocks, "python")) - {"tutorial.md", "peak.md"}))
def test_the_python_runs(page, folder):
    if "import torch" in "".join(blocks(page, "python")):
        pytest.importorskip("torch")
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("up.weight", random_blocks("Q4_K", 8, 256), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    for kernel in [value for value in run_python(page).values() if isinstance(value, phobos.Kernel)]:
        assert f".entry {kernel.name}(" in kernel.compile().ptx


@pytest.mark.on("cuda")
def test_the_python_that_measures_a_gpu_runs(device, folder):
    assert run_python("peak.md")["found"].rate > 0


def test_the_guides_kernels_compute_what_it_says(device):
    guide, rng = phobos.parse("\n".join(programs("guide.md"))), np.random.default_rng(0)

    def check(name, want, *inputs, dtype=np.float32, grid=None, tolerance=1e-4):
        got = np.zeros(want.shape, dtype)
        launch(guide[name], device, *inputs, got, grid=grid)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=name)

    x, v = rng.standard_normal((19, 300), np.float32) - 9, rng.standard_normal(1100, np.float32)
    check("add_bias", x + x[:1], x, x[:1])
    check("differences", np.diff(v, append=0), v)
    check("smooth", np.convolve(v, np.ones(3) / 3, "same"), v)
    check("row_logsumexp", np.log(np.exp(x).sum(1, keepdims=True)), x)
    a, g, u = (rng.standard_normal((rows, 40)).astype(np.float16) for rows in (19, 72, 72))
    gate, up = (np.float32(a) @ np.float32(weights).T for weights in (g, u))
    check("gated", gate / (1 + np.exp(-gate)) * up, a, g, u, dtype=np.float16, tolerance=1e-2)
    w = gguf.quants.quantize(rng.standard_normal((5, 160), np.float32), kind := gguf.GGMLQuantizationType.Q8_0)
    check("decode", gguf.quants.dequantize(w, kind), w, dtype=np.float16, tolerance=2e-3)
    check("activate", v / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))), v, tolerance=2e-3)
    packed, scale = rng.integers(0, 256, (5, 70), np.uint8), x[:5, :1]
    fields = np.stack([packed.view(np.int8) << 4, packed.view(np.int8)], -1).reshape(5, 140) >> 4
    check("nibbles", fields * scale, packed, scale)
    check("column_max", x[:, :256].max(0, keepdims=True), x[:, :256])
    decay, added = rng.random((2, 32, 40), np.float32)
    steps = itertools.accumulate(range(32), lambda h, t: decay[t] * h + added[t], initial=0)
    check("recur", np.array(list(steps)[1:]), decay, added)
    scores, experts = x[:, :16], np.zeros((19, 2), np.int32)
    best = np.exp(-np.sort(-scores)[:, :2])
    check("route", best / best.sum(1, keepdims=True), scores, experts)
    assert (experts == np.argsort(-scores)[:, :2]).all()
    values = rng.integers(0, 256, 700, np.uint8)
    check("histogram", np.bincount(values, minlength=256), values, dtype=np.int32, grid=(2,))


IDIOMS = """
import math
from typing import Annotated
import phobos.lang as ph

@ph.kernel
def idioms(V: Annotated[ph.Tensor, ph.f32, "N"], X: Annotated[ph.Tensor, ph.f32, "M N"], at: int, seed: int):
    def link(a1, x1, a2, x2):
        return a1 * a2, a2 * x1 + x2
    x, y, acc = X[0:32, 0:32], X[32:64, 0:32], ph.zeros((32, 32), ph.f32)
    ids, index = ph.arange(32), x.int()
"""


def test_the_idioms_beside_tritons_are_accepted(tmp_path):
    table = PAGES["triton.md"].read_text("utf-8").partition("## In the kernel")[2].partition("\n## ")[0]
    idioms = re.findall(r"^\|.*? \| `(.*?)`", table, re.M)
    assert len(idioms) == table.count("\n| ") - 1
    lines = [
        text.replace(": ..", ": acc += x")
        if re.match(r"for|assert|print|ph.atomic|.* \+?= ", text)
        else f"r{n} = {text}"
        for n, text in enumerate(idioms)
    ]
    (path := tmp_path / "idioms.py").write_text(IDIOMS + "".join(f"    {line}\n" for line in lines))
    assert main(["emit", str(path), "--stage", "tile"]) == 0


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = re.sub(r"(?ms)^```.*?^```$", "", PAGES[page].read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", re.sub("`.*?`", "", text)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    paths = re.findall(r"`((?:src|tests|docs|benchmarks|examples)/[\w./]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    ends = re.findall(r"`(\w[\w/]*\.py)`", text)
    assert [end for end in ends if not any(file.endswith(f"/{end}") for file in PYTHON_FILES)] == []


def test_every_example_and_chip_is_listed():
    text = "".join(PAGES[page].read_text() for page in ("examples.md", "models.md", "llama.md"))
    files = [path.name for path in (ROOT / "examples").rglob("*") if path.suffix in (".ph", ".py", ".c")]
    assert [name for name in files if name not in text] == []
    assert re.findall(r"^\| `(sm_\w+)`", PAGES["getting-started.md"].read_text(), re.M) == list(TARGETS)
    for page in "README.md", "commands.md":
        assert [chip for chip in TARGETS if f"`{chip}`" not in PAGES[page].read_text()] == [], page


@pytest.mark.parametrize(
    ("command", "pages"),
    [("explain", ["explain.md", "commands.md"]), ("peak", ["peak.md"]), ("kbench", ["benchmarks.md"])],
)
def test_every_option_is_described(command, pages, capsys):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"--[a-z][\w-]+", capsys.readouterr().out.partition("\n\n")[0])) - {"--version"}
    text = "".join(PAGES[page].read_text("utf-8") for page in pages)
    assert options and [option for option in options if option not in text] == []
