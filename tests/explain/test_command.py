"""`phobos explain`, its web page, and the warnings that must reach every user."""

import html
import json
import re
import shutil
import subprocess
import warnings

import numpy as np
import pytest
from runtime import mock_gpu
from runtime.conftest import gpu  # noqa: F401

import phobos
from phobos import toolkit
from phobos.tools.cli import main

HOSTILE = "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> &amp; \x1b[2J"
SOURCE = f"""\
fn twice(x) = x * 2.0  // {HOSTILE}

@autotune(T in [32, 64])
kernel first(A: tensor<f16>[M, K], C: tensor<f32>[M, M]) {{
  let s = dot_t(A[0 :+ T, 0 :+ 32], A[0 :+ T, 0 :+ 32])
  C[0 :+ T, 0 :+ T] = twice(s)
}}

kernel second(X: tensor<f32>[N]) {{
  X[0 :+ 64] += 1.0
}}
"""
MIXED = """kernel k(A: tensor<f16>[16, 16], B: tensor<f32>[16, 16]) {
  B[:, :] = dot(A[:, :], B[:, :])
}"""
BF16 = MIXED.replace("f16", "bf16").replace("f32", "bf16")
IOTA = "kernel k(A: tensor<f16>[1, 16], B: tensor<f32>[1, 16]) {\n  B[:, :] = f32(iota(0))\n}"
TOO_LARGE = """@launch(32, 1, 40) kernel k(A: tensor<f32>[16, 128], B: tensor<f32>[16, 128]) {
  var t = A[:, :]; for i in range(ctx.blocks.x) { t = t * t + 1.0 }
  B[:, :] = t
}"""
TIGHT = TOO_LARGE.replace("128", "96").replace("40", "48")  # the tile alone just fits
needs_ptxas = pytest.mark.skipif(not toolkit.find("ptxas"), reason="ptxas is not installed")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text=SOURCE, name="k.ph"):
        (tmp_path / name).write_text(text, "utf-8")
        return name

    return write


def test_text_shows_each_kernel_with_its_lines(file, capsys):
    assert main(["explain", file(name="größe & co.ph"), "--chip", "sm_80", "--set", "T=64"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("first for sm_80 with T=64") and "\nsecond for sm_80" in out and err == ""
    assert re.search(r"   5 \|   let s = dot_t.*\n(         .*\n)* +dot +mma.sync.aligned.m16n8k16", out)
    assert "   1 | fn twice" in out and "\x1b" not in out


def test_json_and_one_kernel(file, capsys):
    assert main(["explain", file(), "--json", "--kernel", "second", "--launched"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["version"] == 1 and [line["line"] for line in printed["kernels"][0]["lines"]] == [9, 10, 11]


def test_one_kernel_needs_no_constants_of_the_others(tmp_path, capsys):
    path = tmp_path / "two.ph"
    path.write_text(
        "kernel rows(X: tensor<f32>[M, N]) {\n  var total: tile<f32>[1, N] = 0.0\n  X[0, :] = total\n}\n"
        "kernel ones(X: tensor<f32>[N]) {\n  X[0 :+ 32] = 1.0\n}\n"
    )
    assert main(["explain", str(path), "--kernel", "ones"]) == 0
    assert capsys.readouterr().out.startswith("ones")
    assert main(["explain", str(path)]) == 1
    assert "`N` is needed as a constant" in capsys.readouterr().err


def test_a_line_picks_its_kernel(file, capsys):
    assert main(["explain", file(), "--line", "10", "--full"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("second") and "tile.load" in out and "st.global" in out and "the thread that holds" in out


def test_a_kernel_spelled_in_python(file, capsys):
    lines = ["from __future__ import annotations", "import phobos.lang as ph", "@ph.kernel"]
    lines += ["def double(X: ph.tensor[ph.f32][N]):", "    X[0:+1024] = X[0:+1024] * 2.0", "other = 1"]
    assert main(["explain", file("\n".join(lines), "k.py")]) == 0
    out = capsys.readouterr().out
    assert re.search(r"   5 \|     X.*\n +load +f32\[1024\] from `X`: 16 bytes", out) and "other" not in out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("k.ph --line 99", 2, "line 99 is not part of a kernel: `first` starts on line 4"),
        ("k.ph --full", 2, "--full goes with --line"),
        ("k.ph --kernel frist", 2, "did you mean `first`"),
        ("k.ph --html k.ph", 2, "would overwrite the source"),
        ("k.ph --kernel second --html missing/out.html", 1, "cannot write"),
        ("k.ph --set T=0", 1, "k.ph:5:"),
        ("absent.ph", 1, "absent.ph"),
    ],
)
def test_bad_input(file, capsys, words, status, message):
    file()
    assert main(["explain", *words.split()]) == status
    out, err = capsys.readouterr()
    assert message in err and out == ""


def test_the_page_works_in_a_browser_and_keeps_source_as_text(file, tmp_path):
    assert main(["explain", file(), "--chip", "sm_80", "--html", "out.html"]) == 0
    page = (tmp_path / "out.html").read_text()
    assert page.count("<script") == 2 and "<img" not in page and not re.search(r"https?:|\bhref=|url\(", page)
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("there is no Chromium")
    command = [browser, "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "out.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>first, second: phobos explain</title>" in shown and "<img" not in shown
    assert html.escape(HOSTILE, quote=False) in shown
    marked = re.findall(r'<div class="chosen" data-line="\d+">([^<]+)', shown)
    assert any("tile.dot" in text for text in marked) and any("mma.sync" in text for text in marked)
    assert not any("st.global" in text for text in marked) and "<canvas" in shown


WARNED = [
    (MIXED, "runs on the FMA units"),
    (BF16, "sm_75 has no bf16 tensor cores"),
    (IOTA, "size 1"),
    (TOO_LARGE, "`k` spills registers: its tiles take 64 of a thread's 40"),
    pytest.param(TIGHT, "`k` spills registers: each thread stores", marks=needs_ptxas),
]


@pytest.mark.parametrize(("source", "message"), WARNED)
def test_a_warning_reaches_python_and_the_commands_and_can_be_fatal(file, capsys, tmp_path, source, message):
    for _ in range(2):  # the second time from the cache
        with pytest.warns(phobos.PerformanceWarning, match=f"k.ph:2:.*{message}") as caught:
            phobos.load(file(source)).k.compile("sm_75")
        assert len(caught) == 1
    for command in ("compile", "explain"):
        assert main([command, "k.ph"]) == 0
        err = capsys.readouterr().err
        assert len(re.findall(f"k.ph:2:\\d+: warning: .*{message}", err)) == 1 and "help: " in err
    assert main(["explain", "k.ph", "-Werror"]) == main(["compile", "k.ph", "-Werror", "-o", "k.ptx"]) == 1
    assert re.search(f"error: .*{message}", capsys.readouterr().err) and not (tmp_path / "k.ptx").exists()


def test_run_shows_warnings_and_can_make_them_fatal(file, capsys):
    words = ["run", file("kernel k(X: tensor<f32>[N]) {\n  X[0 :+ 1] = rowsum(X[0 :+ 8] + 1.0)\n}"), "N=3", "--grid=1"]
    assert main([*words, "--device", "cpu"]) == 0
    assert "k.ph:2:15: warning: the out-of-bounds fill" in capsys.readouterr().err
    assert main([*words, "--device", "cpu", "-Werror"]) == 1
    assert "k.ph:2:15: error: the out-of-bounds fill" in capsys.readouterr().err


@pytest.mark.parametrize("local_bytes", [0, 24])
def test_the_driver_s_spills_are_reported_at_the_first_launch(gpu, monkeypatch, local_bytes):  # noqa: F811
    def attribute(self, out, attribute, function):
        mock_gpu.put(out, local_bytes, mock_gpu.c_int)

    monkeypatch.setattr(mock_gpu.MockGpu, "cuFuncGetAttribute", attribute)
    kernel, a = phobos.parse(TIGHT, "k.ph").k, np.zeros((16, 96), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            kernel[1](a, a.copy(), device="cuda")
    expected = "k.ph:2:20: warning: `k` spills registers: each thread keeps 24 bytes of them in local memory"
    assert [str(found.message).partition("\n")[0] for found in caught] == [expected] * bool(local_bytes)
