"""The probes and their command, on a mock GPU whose launches the simulator runs."""

import json
import re

import pytest
from support.ptxas import assemble

import phobos
from phobos import peak, toolkit
from phobos.peak import Measurement, Theory, probes, stopwatch
from phobos.target import TARGETS
from phobos.tools import peak as command
from phobos.tools.cli import main

ONCE = {"nkernel": 1, "nbench": 1}


@pytest.mark.parametrize(
    ("card", "fma", "tensor"),
    [
        (("Tesla T4", (7, 5), 40, 1590), {"f32": 8.1}, {"f16": 65, "i8": 130}),
        (
            ("NVIDIA A100", (8, 0), 108, 1410),
            {"f32": 19.5, "f64": 9.7, "f16": 78, "bf16": 39},
            {"f16": 312, "tf32": 156, "i8": 624, "f64": 19.5},
        ),
        (("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695), {"f32": 35.6}, {"f16acc": 142, "f16": 71, "tf32": 35.6}),
        (("NVIDIA L40S", (8, 9), 142, 2520), {"f32": 91.6}, {"bf16": 366, "fp8": 733, "i8": 733}),
        (
            ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520),
            {"f32": 82.6, "f64": 1.29, "f16": 82.6, "bf16": 82.6},
            {"f16": 165.2, "tf32": 82.6, "fp8": 330.3, "i8": 660.6},
        ),
        (("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407), {"f32": 104.8}, {"f16acc": 419, "i8": 838}),
        (("NVIDIA GeForce RTX 5090", (12, 0), 170, 2407), {}, {"bf16": 209.5, "fp8": 838}),
        (("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 2617), {"f32": 126}, {"bf16": 503.8, "fp8": 1007.6}),
        (("NVIDIA GB10", (12, 1), 48, 2520), {"f32": 31}, {"fp8": 250}),
        (("NVIDIA B200", (10, 0), 148, 1965), {"f32": 75, "f64": 37}, {"f64": 37}),
        (("NVIDIA B200", (10, 0), 148, 1860), {}, {"bf16": 2250, "fp8": 4500, "i8": 4500}),
        (("Orin", (8, 7), 16, 1300), {"f32": 5.3, "f16": 10.6}, {"f16": 42.5, "i8": 85}),
        (("NVIDIA H100", (9, 0), 132, 1830), {}, {"f16": 989, "tf32": 495, "fp8": 1979}),
        (("NVIDIA H100", (9, 0), 132, 1980), {"f32": 66.9, "f64": 33.5, "bf16": 133.8}, {"f64": 66.9}),
    ],
)
def test_theory_matches_the_data_sheets(card, fma, tensor):
    theory = Theory.of(*card[:3], card[3] * 10**6, 1)
    assert theory.unknown is None
    for found, expected in (theory.fma, fma), (theory.tensor, tensor):
        assert {kind: found[kind] / 1e12 for kind in expected} == pytest.approx(expected, rel=0.01)


def test_the_l40_is_not_given_the_tensor_cores_of_the_l40s():
    theory = Theory.of("NVIDIA L40", (8, 9), 142, 2490 * 10**6, 1)
    assert theory.unknown and (theory.fma, theory.tensor) == ({"f32": pytest.approx(90.5e12, rel=0.01)}, {})


def test_an_unknown_gpu_says_so(card, monkeypatch, capsys):
    from runtime import mock_gpu

    monkeypatch.setitem(mock_gpu.ATTRIBUTES, 75, 15)
    assert main(["peak", "theoretical"]) == 0
    out, err = capsys.readouterr()
    assert "compute capability 15.0, whose rates are unknown" in err and "FLOP" not in out and "GB/s" in out
    found = peak.fma(size=100, **ONCE)
    assert found.rate > 0 and found.theory is found.share is None


@pytest.mark.parametrize("dtype", probes.FMA_TYPES)
def test_fma_counts_its_work_against_the_real_clock(card, dtype):
    found = peak.fma(dtype, size=3000, nkernel=2, nbench=1)
    assert (found.seconds, found.rate, found.clock_hz) == pytest.approx((1e-3, 2 * 3000 * 4 / 1e-3, 1.5e9))
    per_clock = {"f32": 256, "f64": 128}.get(dtype, 512)
    assert (found.theory, found.theory_at_clock) == pytest.approx((4 * per_clock * 1.98e9, 4 * per_clock * 1.5e9))


@pytest.mark.parametrize(
    ("dtype", "threads", "device"),
    [("f16", 256, "cuda"), ("bf16", 128, "cuda:1"), ("tf32", 32, "cuda"), ("i8", 1024, "cuda:sm_75")],
)
def test_tensor_checks_its_result_and_counts_its_work(card, dtype, threads, device):
    found = peak.tensor(dtype, threads, blocks=1, **ONCE, device=device)
    rows, cols, depth = {"f16": (128, 256, 64), "bf16": (64, 256, 64), "tf32": (16, 256, 32), "i8": (512, 64, 64)}[
        dtype
    ]
    assert found.rate == pytest.approx(2 * rows * cols * depth * 2 / 1e-3)


@pytest.mark.parametrize("dtype", probes.MATMUL_TYPES)
def test_matmul_checks_its_result_and_counts_its_work(card, dtype):
    found = peak.matmul(dtype, size=80, nmatmuls=1, nbench=1, graph=dtype == "f16")
    launches = 3 if dtype == "tf32" else 1  # each of its operands is rounded first, and that is timed too
    assert found.rate == pytest.approx(2 * 80**3 / (launches * 1e-3))
    assert ("cuGraphLaunch" in card.calls) == (dtype == "f16")


def test_f64_on_tensor_cores_is_held_to_their_peak(card):
    found = peak.tensor("f64", blocks=1, **ONCE)
    assert (found.rate, found.theory) == pytest.approx((2 * 128 * 128 * 16 * 2 / 1e-3, 4 * 256 * 1.98e9))
    assert peak.matmul("f64", size=80, nmatmuls=1, nbench=1).theory == found.theory
    with pytest.raises(phobos.LaunchError, match="sm_86 has no f64 tensor cores"):
        peak.tensor("f64", device="cuda:sm_86")


def test_a_probe_whose_kernel_does_nothing_is_refused(card):
    card.simulate = False
    for probe in (peak.fma, peak.tensor, peak.bandwidth):
        with pytest.raises(phobos.KernelError, match="wrong result"):
            probe(**{"blocks" if probe is peak.tensor else "size": 1})


def test_bandwidth_as_json(card, capsys):
    assert main(["peak", "bandwidth", "--size", "1", "--nkernel", "1", "--nbench", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (found,) = printed["measurements"]
    assert printed["version"] == 1 and printed["theoretical"]["name"] == "Mock H100"
    assert found["rate"] == pytest.approx(2 * 2**20 / 1e-3)
    assert found["share"] == pytest.approx(found["rate"] / (2 * 2.619e9 * 5120 / 8))


def measuring(probe):
    def measure(dtype=None, size=0, *_, **__):
        return Measurement(probe, dtype, {"size": size}, 1.0, 1e9 * (size or 1500), 1.5e9, 4e12, 3e12)

    return measure


def test_scaling_plots_each_size(card, monkeypatch, capsys):
    monkeypatch.setattr(probes, "matmul", measuring("matmul"))
    assert main(["peak", "scaling", "--size", "3000"]) == 0
    bars = re.findall(r"(?m)^ *(\w+) ([█#]+)", capsys.readouterr().out)
    lengths = {"256": 3, "512": 6, "1024": 12, "2048": 25, "3000": 36, "theory": 48}
    assert [(label, len(bar)) for label, bar in bars] == list(lengths.items())


def test_with_no_probe_one_table_has_theory_beside_measurement(card, monkeypatch, capsys):
    for probe in ("fma", "tensor", "matmul", "bandwidth"):
        monkeypatch.setitem(command.PROBES, probe, measuring(probe))
    assert main(["peak", "--device", "cuda:sm_75"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"tensor +i8 +4.0 TOP/s +1.5 TOP/s +1500 MHz +3.0 TOP/s +0.500", out) and "tf32" not in out
    assert main(["peak", "--quiet"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == "fma f32 1.5e+12"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fma --dtype i8", "`fma` takes f32, f64, f16, bf16, not i8"),
        ("fma --graph", "--graph goes with matmul or scaling"),
        ("--dtype f16", "--dtype goes with"),
        ("tensor --threads 100", "multiple of 32"),
        ("matmul --size 0", "whole number"),
        ("fma --device sim:sm_80", "only a GPU has peaks"),
        ("fma --device gpu", "unknown device"),
        ("flops", "invalid choice"),
    ],
)
def test_wrong_usage(words, message, capsys):
    assert main(["peak", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_faults_are_messages(card, capsys):
    assert main(["peak", "--device", "7"]) == main(["peak", "tensor", "--dtype=bf16", "--device=cuda:sm_75"]) == 1
    assert main(["peak", "matmul", "--size", "1000000"]) == 1
    err = capsys.readouterr().err
    assert "there is no `cuda:7`" in err and "sm_75 has no bf16 tensor cores" in err and "OUT_OF_MEMORY" in err
    with pytest.raises(phobos.LaunchError, match="`nbench` must be a whole number"):
        peak.fma(nbench=0)


def loop_of(probe, chip, pins):
    """The opcodes of the SASS's longest loop."""
    if not (toolkit.find("ptxas") and toolkit.find("nvdisasm")):
        pytest.skip("ptxas and nvdisasm are not both installed")
    compiled = probes.kernels()[probe].compile(chip, pins)
    assert compiled.warnings == []
    sass = toolkit.disassemble(toolkit.assemble(compiled.ptx, chip).cubin)
    loops = re.findall(r"(?s)(?=(\.L_x_\d+):(.*?)BRA[^\n]*`\(\1\))", sass)
    return [re.findall(r"\*/\s+(?:@\S+ )?([A-Z][A-Z0-9]*)", body) for _, body in loops]


@pytest.mark.parametrize(("dtype", "opcode"), [("f32", "FFMA"), ("f64", "DFMA"), ("f16", "HFMA2"), ("bf16", "HFMA2")])
def test_the_sass_of_fma_holds_all_its_work_and_little_else(dtype, opcode):
    loop = max(loop_of("fma", "sm_90a", {"T": dtype}), key=lambda body: body.count(opcode))
    assert loop.count(opcode) == 8 * 128 // (2 if opcode == "HFMA2" else 1) > 0.97 * len(loop)


@pytest.mark.parametrize(
    ("chip", "dtype", "opcode", "count"),
    [
        ("sm_90a", "f16", "HGMMA", 4),  # of 64 x 256 x 16, for each warpgroup
        ("sm_90a", "f32", "HGMMA", 4),
        ("sm_90a", "i8", "IGMMA", 4),
        ("sm_90a", "f64", "DMMA", 32),  # of 16 x 8 x 8, for each warp
        ("sm_80", "f16", "HMMA", 128),  # of 16 x 8 x 16, for each warp
    ],
)
def test_the_sass_of_tensor_holds_all_its_work(chip, dtype, opcode, count):
    pins = probes.tensor_pins(256, {"f16": 2, "f32": 4, "i8": 1, "f64": 8}[dtype])
    loops = loop_of("tensor", chip, {**pins, "T": dtype, "SUM": {"i8": "i32", "f64": "f64"}.get(dtype, "f32")})
    assert count in [body.count(opcode) for body in loops]


def test_the_stopwatch_assembles_for_every_chip():
    assert all(assemble(stopwatch.STAMP, chip) == [] for chip in TARGETS)


@pytest.mark.on("cuda")
def test_no_probe_exceeds_theory(device):
    for found in (peak.fma(device=device), peak.tensor(device=device), peak.bandwidth(device=device)):
        assert found.clock_hz and 0 < found.share <= 1.001


def test_scaling_tunes_each_size_and_a_large_one_takes_the_tiles_of_a_smaller(card, autotune, monkeypatch):
    card.simulate = False
    monkeypatch.setattr(probes, "_verify", lambda *args: None)
    monkeypatch.setattr(probes, "LARGEST_TUNED", 256)
    found = peak.scaling(size=600, nmatmuls=2, nbench=1)
    assert [(one.settings["size"], one.rate) for one in found] == [
        (size, pytest.approx(2 * size**3 / 1e-3)) for size in (256, 512, 600)
    ]
