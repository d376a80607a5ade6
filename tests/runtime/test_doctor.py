"""`phobos doctor`, and the rule that a chip which no GPU of ours has run must be verified to become a default."""

import json
from importlib import metadata

import numpy as np
import pytest
from runtime import mock_gpu

import phobos
from phobos.runtime import driver
from phobos.runtime.compile import cache
from phobos.runtime.devices.cuda import Cuda
from phobos.tools.cli import main
from phobos.tools.doctor import cases, verify
from phobos.tools.inputs import make_inputs
from phobos.tools.kbench.worker import Worker
from phobos.tools.run import pick_kernel


@pytest.fixture
def card(gpu, monkeypatch, cache_dir, tmp_path):
    """Gives the mock another capability. There are two cases, and they run in this process, which has the mock."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Worker, "_start", lambda self: None)
    monkeypatch.setattr(Worker, "call", lambda self, function, *args: function(*args))
    monkeypatch.setattr(cases, "_EXAMPLES", ["saxpy_fp32 N=100", "matmul M=8 N=64 K=64 TILE_M=64 TILE_N=64"])
    monkeypatch.setattr(verify, "PROGRAMS", 0)

    def become(major, minor, shared_kb=99):
        for attribute, value in (75, major), (76, minor), (97, 1024 * shared_kb):
            monkeypatch.setitem(mock_gpu.ATTRIBUTES, attribute, value)
        return gpu

    return become


def default_chip():
    """As a new process would find it."""
    driver.forget()
    return Cuda.open().target.name


@pytest.mark.parametrize(
    ("capability", "chip", "newer"),
    [
        ((8, 7, 163), "sm_86", None),
        ((9, 0, 227), "sm_90a", None),
        ((10, 0, 227), "sm_90", "sm_100a"),
        ((10, 3, 227), "sm_90", "sm_103a"),
        ((11, 0, 227), "sm_90", None),
        ((12, 0), "sm_120", "sm_120a"),
        ((12, 1), "sm_120", "sm_121a"),
    ],
)
def test_an_unverified_chip_is_only_offered_and_in_one_note(card, caplog, capsys, capability, chip, newer):
    card(*capability)
    assert default_chip() == Cuda.open().target.name == chip
    assert [f"`cuda:{newer}` forces it" in message for message in caplog.messages] == [True] * bool(newer)
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"{chip}, because " in out and ("--verify" in out) == bool(newer) and "for CUDA 13.0" in out


def test_a_chip_that_is_named_needs_no_verifying_and_gets_no_note(card, caplog, monkeypatch, capsys):
    card(12, 0)
    x = np.ones(8, np.float32)
    plan = phobos.load(cases.EXAMPLES / "saxpy_fp32.ph").saxpy.prepare(x, x, x.copy(), 1.0, device="cuda:sm_120a")
    assert ".target sm_120a" in plan.ptx and not caplog.messages
    monkeypatch.setenv("PHOBOS_DEVICE", "cuda:sm_120a")
    assert main(["doctor"]) == 0 and "sm_120a, because PHOBOS_DEVICE names it" in capsys.readouterr().out


def test_a_whole_run_that_passes_makes_the_default_until_something_changes(card, caplog, monkeypatch, tmp_path):
    gpu = card(12, 0)
    assert main(["doctor", "--verify", "--only", "saxpy*"]) == 0
    assert default_chip() == "sm_120"
    assert main(["doctor", "--verify", "--jobs", "1"]) == 0
    assert all(".target sm_120a" in launch.function.ptx for launch in gpu.launches)
    report = json.loads((tmp_path / "phobos-verify.json").read_text())
    assert (report["version"], report["device"], report["passed"], report["whole"]) == (1, "cuda:0:sm_120a", True, True)
    caplog.clear()
    assert main(["cache", "clear"]) == 0 and default_chip() == "sm_120a" and not caplog.messages

    gpu.version += 10
    assert default_chip() == "sm_120" and "the driver has changed" in caplog.text
    gpu.version -= 10
    with monkeypatch.context() as patch:
        patch.setattr(cache, "compiler_digest", lambda: "another")
        assert default_chip() == "sm_120"

    gpu.simulate = False
    assert main(["doctor", "--verify", "--only", "saxpy*"]) == 1
    assert default_chip() == "sm_120" and "has failed" in caplog.text
    assert "`out` differs from cpu" in json.loads((tmp_path / "phobos-verify.json").read_text())["cases"][0]["detail"]


def test_faults_of_the_setup_come_with_their_cures(card, monkeypatch, capsys, tmp_path):
    def says(*words):
        status, out = main(["doctor"]), capsys.readouterr().out
        return status, [word for word in words if word not in out]

    card(12, 0).version = 12040
    assert says("too old for sm_120", "driver 570") == (1, [])
    card(7, 0), driver.forget()
    assert says("Phobos needs 7.5") == (1, [])
    mock_gpu.activate(None), driver.forget()
    assert says("no GPU", "`cpu` and `sim` need none") == (0, [])
    (tmp_path / "file").touch()
    monkeypatch.setenv("PHOBOS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("PHOBOS_INDEX_BITS", "16")
    assert says("cannot be written", "must be 32 or 64") == (1, [])
    monkeypatch.setattr(metadata, "version", lambda name, real=metadata.version: real(name.replace("xdsl", "no-xdsl")))
    assert says("`pip install xdsl`") == (1, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--programs 3", "--programs goes with --verify"),
        ("--verify --device cpu", "name a GPU, or `sim:CHIP`"),
        ("--verify --device sim:sm_1", "unknown chip"),
        ("--verify --device sim --only nothing", "no case matches"),
        ("--verify --timeout 0", "at least 1"),
        ("--verify --jobs -1", "whole number"),
    ],
)
def test_wrong_usage(words, message, capsys):
    assert main(["doctor", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_each_example_has_the_names_that_its_case_gives():
    for case in cases.all_cases(on_gpu=False, programs=0):
        place, *words = case.name.split()
        stem, _, entry = place.partition(":")
        assert make_inputs(pick_kernel(phobos.load(cases.EXAMPLES / f"{stem}.ph"), entry or None, stem), words, 0)


@pytest.mark.parametrize(
    ("name", "factor", "is_wrong"),
    [("scaled_matmul M=8 N=8 K=128 F8=f8e5m2", 1.2, True), ("quantize_rows M=1", 0.92, False)],
)
def test_fp8_excuses_an_error_only_in_an_output_of_that_type(monkeypatch, name, factor, is_wrong):
    def spoiled(found, expected, tolerance, real=cases.compare):
        is_result = found.itemsize == (2 if is_wrong else 1)
        return real(
            (found.astype(np.float32) * factor).astype(found.dtype) if is_result else found, expected, tolerance
        )

    monkeypatch.setattr(cases, "compare", spoiled)
    assert bool(cases.Example(f"models/scaled_matmul:{name}").run("cpu")) == is_wrong


def test_a_generated_program_runs_in_a_child_on_the_simulator(tmp_path, capsys):
    report = tmp_path / "report.json"
    assert main(["doctor", "--verify", "--device=sim:sm_120a", "--only=program 2", f"--report={report}"]) == 0
    assert "passed   program 2" in capsys.readouterr().out and not json.loads(report.read_text())["whole"]


def test_a_child_that_dies_or_hangs_costs_one_case(monkeypatch):
    # A child can run only what it can import. So each case is an expression, and the device its globals.
    monkeypatch.setattr(verify, "run_case", eval)

    class Text(str):
        name = property(str)

        def __reduce__(self):
            return str, (str(self),)

    def run(seconds, *texts):
        return [result[1:3] for result in verify._run([*map(Text, texts)], {}, jobs=1, timeout_seconds=seconds)]

    died = "failed", "the process died with status 3"
    assert run(100, "__import__('os')._exit(3)", "'passed', ''") == [died, ("passed", "")]
    assert run(1, "__import__('time').sleep(99)") == [("failed", "no result after 1 s")]


@pytest.mark.parametrize(("major", "rows", "is_cleared"), [(12, 64, True), (12, 1032, False), (9, 64, False)])
def test_blackwell_is_spared_a_fault_of_its_driver_with_small_tensor_maps(card, monkeypatch, major, rows, is_cleared):
    from phobos.dtypes import F16
    from phobos.runtime.devices import marshal
    from phobos.runtime.devices.tensor_map import TensorMap

    gpu = card(major, 0)
    monkeypatch.setattr(gpu, "cuTensorMapEncodeTiled", lambda out, *_: mock_gpu.put(out + 8, 2**64 - 1))
    made = TensorMap(marshal.Map(0, F16, (64, rows), (128,), (64, 8), 128, (1, 1)), driver.gpu())
    assert mock_gpu.integers(made.location + 8, 1) == [2**64 - 1 - (is_cleared << 21)]
