"""`phobos compile` and `phobos emit`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from phobos.target import TARGETS

EXAMPLES = Path(__file__).parents[2] / "examples"
SLOW_PRODUCT = "kernel k(A: tensor<bf16>[16, 16], C: tensor<f32>[16, 16]) {\n  C[:, :] = dot(A[:, :], A[:, :])\n}\n"


def contract_of(command, line):
    assert command(f"compile {line} -o out.ptx").status == 0
    return json.loads(Path("out.json").read_text())["kernels"][0]


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("chip", TARGETS)
def test_ptx_goes_to_standard_output(command, chip):
    finished = command(f"compile scale.ph --chip {chip}")
    assert (finished.status, finished.err) == (0, "")
    assert re.search(rf"^\.target {chip}\b", finished.out, re.M) and ".entry scale(" in finished.out


def test_o_writes_every_kernel_and_its_contract(command, folder):
    with (folder / "scale.ph").open("a") as file:
        file.write("kernel other() {}")
    assert command("compile scale.ph -o out.ptx").out == ""
    assert (folder / "out.ptx").read_text() == command("compile scale.ph").out
    contracts = json.loads((folder / "out.json").read_text())
    assert contracts["version"] == 1 and [kernel["entry"] for kernel in contracts["kernels"]] == ["scale", "other"]


def test_options_come_before_the_environment(command, monkeypatch):
    def facts(line):
        contract = contract_of(command, f"scale.ph {line}")
        return contract["chip"], contract["index_bits"], contract["constants"]["TILE"]

    assert facts("") == ("sm_75", 32, 64)
    monkeypatch.setenv("PHOBOS_CHIP", "sm_89")
    monkeypatch.setenv("PHOBOS_INDEX_BITS", "64")
    assert facts("") == ("sm_89", 64, 64)
    assert facts("--chip sm_80 --index-bits 32 --set TILE=96") == ("sm_80", 32, 96)


def test_set_allows_spaces_around_its_sign(command):
    assert command("compile scale.ph --set", "TILE = 96").out == command("compile scale.ph --set TILE=96").out != ""


def test_any_layout_assumes_nothing(command):
    assumed = contract_of(command, "scale.ph --any-layout")["assumptions"]
    assert assumed["tensors"]["X"]["unit_axis"] is None and ["X", "Y"] in assumed["overlaps"]


def test_set_gives_extents_and_types(command, folder):
    (folder / "k.ph").write_text(
        "@types(T in [f16, bf16]) kernel k(X: tensor<T>[M, N]) { var row = X[0, :]; X[1, :] = row }"
    )
    finished = command("compile k.ph")
    assert finished.status == 1 and "--set N=" in finished.err
    (parameter,) = contract_of(command, "k.ph --set N=8 --set T=bf16")["parameters"]
    assert (parameter["dtype"], parameter["shape"]) == ("bf16", ["M", 8])


def test_a_diagnostic_shows_the_line_the_span_and_the_cure(command, folder):
    (folder / "k.ph").write_text("kernel k(X: tensor<f32>[4]) {\n  let total = 1.0\n  X[:] = totl\n}\n")
    assert command("compile k.ph").err.splitlines() == [
        "k.ph:3:10: error: unknown name `totl`",
        " 3 |   X[:] = totl",
        "   |          ^^^^",
        "help: did you mean `total`?",
    ]


def test_each_kernels_error_is_one_line_of_json(command, folder):
    (folder / "k.ph").write_text("fn f(x) = x + y\nkernel a() { let z = f(1) }\nkernel b() { z = 1 }\n")
    first, second = map(json.loads, command("compile k.ph --error-format json").err.splitlines())
    assert (first["severity"], first["file"], first["line"], first["column"]) == ("error", "k.ph", 1, 15)
    assert (first["notes"][0]["line"], second["line"]) == (2, 3)
    assert json.loads(command("compile missing.ph --error-format json").err)["line"] is None


def test_werror_makes_a_warning_a_failure(command, folder):
    (folder / "k.ph").write_text(SLOW_PRODUCT)
    finished = command("compile k.ph")
    assert finished.status == 0 and finished.err.startswith("k.ph:2:13: warning: ")
    finished = command("compile k.ph -Werror -o out.ptx")
    assert finished.status == 1 and finished.err.startswith("k.ph:2:13: error: ") and not (folder / "out.ptx").exists()


def test_the_library_can_be_left_out_or_replaced(command, folder):
    (folder / "k.ph").write_text("kernel k(X: tensor<f32>[4]) { X[:] = relu(X[:]) }")
    (folder / "mine.ph").write_text("fn relu(x) = x * 1234.0")
    assert command("compile k.ph").status == 0
    assert "`relu`" in command("compile k.ph --no-std").err
    assert "0f449A4000" in command("compile k.ph --stdlib mine.ph").out
    assert command("compile k.ph --stdlib scale.ph").err.startswith("scale.ph:2:")


def test_a_failure_leaves_the_old_output_as_it_was(command, folder):
    command("compile scale.ph -o out.ptx")
    (folder / "wrong.ph").write_text("kernel k() { x = 1 }")
    (folder / "blocked.ptx").write_text("old")
    (folder / "blocked.json").mkdir()
    before = listing(folder)
    for line in ("wrong.ph -o out.ptx", "scale.ph -o blocked.ptx", "scale.ph -o nowhere/out.ptx"):
        assert command(f"compile {line}").status == 1
    assert listing(folder) == before


def test_a_full_disk_leaves_the_old_output_as_it_was(command, folder, monkeypatch):
    command("compile scale.ph -o out.ptx")
    before, write_bytes = listing(folder), Path.write_bytes

    def fill_up(path, data):
        write_bytes(path, data[:10])
        if data.startswith(b"{"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    finished = command("compile scale.ph --chip sm_80 -o out.ptx")
    assert (finished.status, finished.err) == (1, "error: cannot write out.json: No space left on device\n")
    assert listing(folder) == before


def test_o_keeps_links_modes_and_pipes(command, folder):
    (folder / "real.ptx").touch(0o600)
    (folder / "link.ptx").symlink_to("real.ptx")
    command("compile scale.ph -o link.ptx")
    assert (folder / "link.ptx").is_symlink() and (folder / "real.ptx").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert command("compile scale.ph -o pipe").status == 0
    assert os.read(reader, 1 << 16) == (folder / "real.ptx").read_bytes() and (folder / "pipe").is_fifo()
    os.close(reader)


def test_o_adds_to_a_file_that_the_shell_has_opened(command, folder):
    with (folder / "log").open("a") as log:
        print("before", file=log, flush=True)
        assert command(f"compile scale.ph -o /dev/fd/{log.fileno()}").status == 0
    assert (folder / "log").read_text() == "before\n" + command("compile scale.ph").out


def test_print_phases_shows_the_ir_on_standard_error(command, monkeypatch):
    ptx = command("compile scale.ph").out
    command("run scale.ph --device sim:sm_80")
    monkeypatch.setenv("PHOBOS_PRINT_PHASES", "1")
    finished = command("compile scale.ph")
    phases = re.findall(r"^// ---- after (\S+) ----$", finished.err, re.M)
    assert finished.out == ptx and phases[0] == "check" and "codegen" in phases and "func.func" in finished.err
    assert "after codegen" in command("run scale.ph --device sim:sm_80").err  # even with the kernel in the cache


def test_a_python_file_is_compiled_without_running_its_main(command):
    finished = command("compile", str(EXAMPLES / "python/linear.py"))
    assert finished.status == 0 and finished.out.startswith("//") and ".entry linear(" in finished.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(:\n", "k.py:1:7: error: "),
        ("x = 1\nimport no_such_module\n", "k.py:2:1: error: ModuleNotFoundError"),
        ("raise SystemExit(3)", "k.py:1:1: error: SystemExit"),
        ("print('hello')", "hello\nerror: k.py has no kernel"),
        ("import phobos.lang as ph\n@ph.kernel\ndef k(X: ph.tensor[ph.f32][N]): ...", "import annotations`"),
        ("import phobos.lang as ph\n@ph.kernel\ndef k():\n    a = [1]", "k.py:4:9: error: a Python container"),
    ],
)
def test_a_fault_in_a_python_file_is_a_diagnostic(command, folder, text, message):
    (folder / "k.py").write_text(text)
    finished = command("compile k.py")
    assert (finished.status, finished.out) == (1, "") and message in finished.err


def test_emit_prints_a_built_in_matmul_for_the_chosen_target(command, monkeypatch):
    assert all(word in command("emit").out for word in ("@matmul", "tile.dot", "sm_75"))
    monkeypatch.setenv("PHOBOS_CHIP", "sm_86")
    monkeypatch.setenv("PHOBOS_INDEX_BITS", "64")
    wide = command("emit scale.ph").out
    narrow = command("emit scale.ph --chip sm_80 --index-bits 32").out
    assert "sm_86" in wide and "sm_80" in narrow and wide.count("i64") > narrow.count("i64")


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")
@pytest.mark.parametrize("name", [None, "saxpy_fp32.ph", "flash_attention_causal.ph", "python/linear.py"])
def test_the_real_mlir_opt_reads_the_generic_form(command, name):
    text = command("emit --generic", *[str(EXAMPLES / name)] if name else []).out
    read = subprocess.run(["mlir-opt-22", "--allow-unregistered-dialect"], input=text, capture_output=True, text=True)
    assert (read.returncode, read.stderr) == (0, "") and "func.func @" in read.stdout


def test_emit_prints_the_gpu_stage_once_a_chip_is_named(command):
    matmul = str(EXAMPLES / "matmul.ph")
    assert "pgpu." not in command("emit", matmul).out + command("emit --chip sm_80 --stage tile", matmul).out
    old, new = command("emit --stage gpu", matmul).out, command("emit --chip sm_80", matmul).out
    assert "pgpu.mma" in old and "pgpu.async_copy" not in old and "pgpu.async_copy" in new


@pytest.mark.parametrize("options", ["--chip sm_90a", "--chip sm_80 --any-layout --index-bits 64"])
def test_the_gpu_stage_compiles_to_the_files_that_its_source_does(command, options):
    source = str(EXAMPLES / "gemm_fp16tc_fp32acc.ph")
    assert command(f"emit {options} -o k.mlir", source).out == ""
    assert (
        command(f"compile {options} -o direct.ptx", source).status == command("compile k.mlir -o again.ptx").status == 0
    )
    for suffix in ".ptx", ".json":
        assert Path(f"again{suffix}").read_bytes() == Path(f"direct{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("tile.mlir", 1, "tile.mlir:1:1: error: `builtin.module` is not valid: it names no `pgpu.chip`"),
        ("empty.mlir", 1, "empty.mlir:1:1: error:"),
        ("missing.mlir", 1, "cannot read missing.mlir"),
        ("gpu.mlir --chip sm_86", 2, "gpu.mlir is for sm_80, and not for sm_86"),
        ("gpu.mlir --set TILE=64", 2, "--set is for source files"),
        ("gpu.mlir --decline pairs", 2, "--decline is for source files"),
    ],
)
def test_compile_says_what_is_wrong_with_an_mlir_file(command, line, status, words):
    Path("empty.mlir").touch()
    for stage in "tile", "gpu":
        Path(f"{stage}.mlir").write_text(command(f"emit scale.ph --chip sm_80 --stage {stage}").out)
    finished = command(f"compile {line}")
    assert finished.status == status and words in finished.err


@pytest.mark.parametrize("name", ["emit", "explain", "run", "grad"])
def test_other_commands_say_which_one_takes_an_mlir_file(command, name):
    Path("k.mlir").write_text("builtin.module {}")
    finished = command(f"{name} k.mlir")
    assert finished.status == 1 and "`phobos compile` takes gpu IR" in finished.err


@pytest.mark.parametrize(("name", "sign"), [("emit", "tma_load"), ("compile", "bulk.tensor"), ("explain", "by TMA")])
def test_a_step_can_be_declined(command, name, sign):
    Path("k.ph").write_text("""@launch(128)
    kernel k(A: tensor<f16>[64, K], B: tensor<f16>[K, 16], C: tensor<f32>[64, 16]) {
      var acc: tile<f32>[64, 16] = 0.0
      for k in range(0, K, 16) { acc += dot(A[:, k :+ 16], B[k :+ 16, :]) }
      C[:, :] = acc
    }""")
    declined = command(f"{name} k.ph --chip sm_90a --decline producer,pairs")
    assert declined.status == 0 and sign not in declined.out
    assert sign in command(f"{name} k.ph --chip sm_90a").out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile scale.ph --decline cluster_multicast", "no optional step; did you mean `pairs`?"),
        ("emit scale.ph --decline pairs", "--decline is for the gpu stage"),
        ("explain scale.ph N=4 --decline pairs", "try `--launched`"),
    ],
)
def test_a_decline_that_would_do_nothing_is_refused(command, line, words):
    finished = command(line)
    assert finished.status == 2 and words in finished.err


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")
@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_the_gpu_stage_goes_through_the_real_mlir_opt_and_back(command, chip):
    text = command(f"emit --generic --chip {chip}", str(EXAMPLES / "flash_attention_causal.ph")).out
    words = ["mlir-opt-22", "--allow-unregistered-dialect", "--mlir-print-op-generic", "-o", "k.mlir"]
    read = subprocess.run(words, input=text, capture_output=True, text=True)
    assert (read.returncode, read.stderr) == (0, "")
    assert ".entry causal_attention" in command("compile k.mlir").out


def test_emit_does_not_write_over_its_source(command):
    before = Path("scale.ph").read_text()
    assert command("emit scale.ph -o scale.ph").status == 2 and Path("scale.ph").read_text() == before
    assert command("emit -o built_in.mlir").status == 0 and "@matmul" in Path("built_in.mlir").read_text()
