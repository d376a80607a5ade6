"""Files as editors save them, options as people type them, and habits from other languages."""

import codecs
import re

import pytest

CLEAN = "// caf\u00e9\nkernel k(X: tensor<f32>[N]) {\n  X[ctx.block.x * 64 :+ 64] += 1.0\n}\n"
SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    'it\'s "d\u00e9j\u00e0 vu"': CLEAN.encode(),
}


@pytest.mark.parametrize("name", SAVED, ids=ascii)
def test_a_file_compiles_as_the_clean_one_does(command, folder, name):
    (folder / "clean.ph").write_bytes(CLEAN.encode())
    (folder / f"{name}.ph").write_bytes(SAVED[name])
    clean, saved = (re.sub(r".*\.file.*|//.*", "", command("compile", f"{stem}.ph").out) for stem in ("clean", name))
    assert ".entry k(" in saved and saved == clean


def test_a_python_files_suffix_may_be_in_capitals(command, folder):
    (folder / "K.PY").write_text(f"import phobos\nk = phobos.parse({CLEAN!r}).k\n", "utf-8")
    assert ".entry k(" in command("compile K.PY").out


@pytest.mark.parametrize("chip", ["SM_80", "sm80", "80"])
def test_a_chip_has_several_spellings(command, chip):
    assert ".target sm_80" in command(f"compile scale.ph --chip {chip}").out


def test_commas_may_part_tuned_names(command):
    assert command("kbench --list --bench gemm_fp16 --autotune", "TILE_M=128,TILE_N=64, TILE_K=32").status == 0


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("compile scale.ph --chip sm_70", "sm_75, sm_80, sm_86"),
        ("kbench --bench gemm_fp61", "saxpy_fp32, gemm_fp32"),
        ("kbench --bench gemm_fp16 --autotune TILE_Z=4", "TILE_K, TILE_M, TILE_N"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(command, line, names):
    finished = command(line)
    assert finished.status == 2 and names in finished.err


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("let i = program_id(0)", "ctx.block.x"),
        ("let i = tl.program_id(0)", "ctx.block.x"),
        ("let i = blockIdx.y", "ctx.block.y"),
        ("let i = threadIdx.x", "ctx.thread"),
        ("__syncthreads()", "barrier()"),
        ("# a comment", "`//`"),
        ("print(\u201chello\u201d)", "plain double quotes"),
        ("let i = N \u2013 1", "plain minus"),
    ],
    ids=ascii,
)
def test_a_habit_gets_a_hint(command, folder, line, hint):
    (folder / "k.ph").write_text(f"kernel k(X: tensor<f32>[N]) {{\n  {line}\n}}\n", "utf-8")
    finished = command("compile k.ph")
    assert finished.err.startswith("k.ph:2:") and hint in finished.err.partition("help: ")[2]
