"""`phobos-kbench` from end to end, on a fake GPU whose kernels run on the simulator."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from runtime.mock_gpu import require_mock
from support.launching import example, launch

from phobos.tools.cli import kbench_main
from phobos.tools.kbench import catalog
from phobos.tools.kbench.data import Tensor
from phobos.tools.kbench.peaks import peak_flops

ROOT = Path(__file__).parents[2]
SMALL = {"M": 72, "N": 80, "K": 40, "H": 2, "BATCH": 2, "PARTS": 2}
ONE_VARIANT = ("--autotune", "TILE_M=64 TILE_N=64 TILE_K=64", "--decline", "none")


def kbench(folder, *arguments, mischief="", fake=True):
    """The finished process, and the results in its JSON by name."""
    if fake:
        require_mock()
    search_path = [*[str(Path(__file__).with_name("fake_card"))] * fake, *sys.path]
    settings = {"PYTHONPATH": os.pathsep.join(search_path), "FAKE_CARD": mischief, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "phobos", "kbench", "--json", "run.json", "--no-triton", "--hang", "200"]
    command += arguments
    settings = {**os.environ, **settings, "PHOBOS_AUTOTUNE": "1"}
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    saved = json.loads((folder / "run.json").read_text())["results"] if (folder / "run.json").exists() else []
    return done, {result["benchmark"]: result for result in saved}


@pytest.fixture(scope="module")
def good_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kbench")
    names = "saxpy_fp32,gemm_fp16,matmul_t_bf16_to_fp32,transpose_fp16,sweep_batched_512*,sweep_left_t_4096*"
    options = ("--size", "M=72 N=80 K=40 BATCH=2", *ONE_VARIANT, "--csv", "--peak-fp16tc", "0.01", "--variants")
    done, results = kbench(folder, "--bench", names, "--jobs", "2", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, done, results


def test_each_row_has_the_ratio_of_the_fake_times(good_run):
    _, done, results = good_run
    ratios = {name: (result["peer"]["name"], round(result["peer"]["ratio"], 3)) for name, result in results.items()}
    assert ratios.pop("transpose_fp16") == ("copy", 0.5)
    assert list(ratios.values()) == [("cuBLAS", 0.8)] * 5
    assert done.stdout.startswith("Mock H100")
    row = next(line for line in done.stdout.splitlines() if line.startswith("gemm_fp16"))
    assert all(cell in row for cell in ("46%", "0.800", "TILE_M=64 TILE_N=64 TILE_K=64"))


def test_the_json_holds_each_tuned_variant(good_run):
    assert json.loads((good_run[0] / "run.json").read_text())["version"] == 1
    variants = good_run[2]["saxpy_fp32"]["variants"]
    assert sorted(variant["constants"]["TILE"] for variant in variants) == [1024, 2048, 4096, 8192]
    assert [variant["seconds"] for variant in variants] == pytest.approx([100e-6] * 4)


def test_the_csv_has_a_row_for_each_implementation(good_run):
    header, *rows = csv.reader((good_run[0] / "phobos-kbench.csv").read_text().splitlines())
    assert header == ["benchmark", "impl", "precision", "gflops", "peak_gflops", "pct_of_peak"]
    assert [row[1:] for row in rows if row[0] == "gemm_fp16"] == [
        ["phobos", "fp16tc", "4.6", "10.0", "46.08"],
        ["cuBLAS", "fp16tc", "5.8", "10.0", "57.60"],
    ]


def test_publishing_replaces_only_the_figures(good_run, tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    command = [sys.executable, ROOT / "benchmarks" / "publish.py", good_run[0] / "run.json", "--page", page]
    for _ in range(2):
        subprocess.run(command, check=True)
    assert page.read_text().count("| gemm_fp16 | M=72 N=80 K=40 |") == 1
    assert page.read_text().endswith((ROOT / "docs" / "benchmarks.md").read_text().partition("end of figures")[2])
    labels = [shape.text for shape in ElementTree.parse(page.with_suffix(".svg")).getroot()]
    assert labels.count("0.80") == 5


def test_a_fault_or_a_wrong_result_costs_one_row(tmp_path):
    names = "rms_norm_fp32,softmax_fp32,saxpy_fp32"
    options = ("--size", "M=2 N=64", "--autotune", "THREADS=32 TILE=256", "--jobs", "1")
    mischief = "fault:rms_norm skip:softmax no-cublas"
    done, results = kbench(tmp_path, "--bench", names, *options, mischief=mischief)
    assert done.returncode == 1
    assert "ILLEGAL_ADDRESS" in results["rms_norm_fp32"]["failure"]
    assert results["softmax_fp32"]["failure"].startswith("wrong result from THREADS=32")
    assert results["softmax_fp32"]["ours"] is None
    assert results["saxpy_fp32"]["ours"]["seconds"] == pytest.approx(100e-6)
    assert "cuBLAS missing" in " ".join(done.stdout.split())


def test_a_hang_is_ended_and_names_its_variant(tmp_path):
    options = ("--size", "N=64", "--autotune", "TILE=256", "--decline", "none", "--hang", "1")
    done, results = kbench(tmp_path, "--bench", "saxpy_fp32", *options, mischief="hang:saxpy")
    assert done.returncode == 1
    assert results["saxpy_fp32"]["failure"] == "running TILE=256: the GPU hung"


def test_a_wrong_peer_gets_no_ratio(tmp_path):
    options = ("--size", "M=8 N=8 K=8", "--chip", "sm_80", *ONE_VARIANT)
    done, results = kbench(tmp_path, "--bench", "matmul_fp16", *options, mischief="wrong-cublas")
    assert results["matmul_fp16"]["peer"]["ratio"] is None
    assert "running sm_80 code" in done.stdout
    assert "warning: cuBLAS on matmul_fp16 failed" in done.stderr


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done, _ = kbench(tmp_path, fake=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "`phobos run" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bench", "gemm_fp61"], "gemm_fp16"),
        (["--bench", "saxpy_fp32", "--autotune", "TILE_M=64"], "nothing called `TILE_M`"),
        (["--autotune", "TILE_M"], "expected NAME=VALUE"),
        (["--size", "M=big"], "must be an integer"),
        (["--size", "M=0"], "must be positive"),
        (["--peak-fp32", "nan"], "not a positive number"),
        (["--chip", "sm_12"], "unknown chip"),
        (["--jobs", "0"], "must be positive"),
    ],
)
def test_wrong_usage(capsys, arguments, message):
    assert kbench_main(arguments) == 2
    assert message in capsys.readouterr().err


def test_the_list_needs_no_gpu(capsys):
    assert kbench_main(["--list", "--bench", "basic", "--sweep"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names[:6] == ["saxpy_fp32", "gemm_fp32", "gemm_fp16tc_fp32acc", "gemm_fp16", "flash_fp32", "flash_fp16"]
    assert len(set(names[6:])) == 22


@pytest.mark.parametrize("name", [name for name, b in catalog.BENCHMARKS.items() if "/" not in b.example])
def test_the_check_accepts_the_example_and_sees_one_wrong_element(name):
    benchmark = catalog.BENCHMARKS[name].resized(SMALL)
    job = benchmark.job
    args = {role: np.resize(v.pool, v.shape) if isinstance(v, Tensor) else v for role, v in job.arguments.items()}
    assert job.error(args["out"]) == np.inf
    for step in job.launches:
        launch(example(benchmark.example, step.kernel), "cpu", *(args[role] for role in step.roles), pins=step.pins)
    assert job.error(args["out"]) <= job.tolerance
    args["out"].flat[-1] += 0.5
    assert job.error(args["out"]) > job.tolerance


def test_peaks_match_the_data_sheets():
    assert peak_flops("NVIDIA A100", (8, 0), 108, 1_410_000_000) == pytest.approx(
        {"fp32": 19.5e12, "fp16tc": 312e12, "fp16tcf32acc": 312e12, "int8tc": 624e12}, rel=0.01
    )
    assert peak_flops("NVIDIA GeForce RTX 4090", (8, 9), 128, 2_520_000_000) == pytest.approx(
        {"fp32": 82.6e12, "fp16tc": 330e12, "fp16tcf32acc": 165e12, "fp8tc": 330e12, "int8tc": 661e12}, rel=0.01
    )
    assert list(peak_flops("NVIDIA GeForce GTX 1660", (7, 5), 22, 1_785_000_000)) == ["fp32"]
