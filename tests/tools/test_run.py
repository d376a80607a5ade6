"""`phobos run` and `phobos cache`."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from phobos.runtime.compile import cache
from phobos.runtime.tune.comparing import compare


def test_a_run_is_summarized_and_seeded(command):
    first = command("run scale.ph --device cpu")
    assert first.status == 0 and first.out.startswith("Y: float32[1000] min ")
    assert first.err.startswith("scale on cpu with N=1000 factor=")
    assert command("run scale.ph --device cpu").out == first.out != command("run scale.ph --device cpu --seed 1").out


def test_values_are_numbers_or_files_and_outputs_are_saved(command, folder, device):
    np.save("x.npy", np.arange(70))
    finished = command(f"run scale.ph X=x.npy factor=0.5 --device {device} TILE=32 --out results/here --check")
    assert finished.status == 0 and "Y: matches cpu" in finished.out and "N=70 factor=0.5 TILE=32" in finished.err
    assert [path.name for path in (folder / "results/here").iterdir()] == ["Y.npy"]
    assert np.array_equal(np.load("results/here/Y.npy"), np.arange(70, dtype=np.float32) / 2)


def test_the_environment_can_name_the_device(command, monkeypatch):
    monkeypatch.setenv("PHOBOS_DEVICE", "sim:sm_86")
    assert "scale on sim:sm_86 with N=0 " in command("run scale.ph N=0").err


@pytest.mark.parametrize(
    ("make", "words", "message"),
    [
        (lambda: None, "", "cannot read x.npy"),
        (lambda: np.save("x.npy", np.ones(5)), "N=6", "`N` is 6, but 5 in x.npy"),
        (lambda: np.save("x.npy", np.ones((2, 2))), "", "must have the shape [N]"),
        (lambda: np.save("x.npy", np.array(["a"])), "", "do not fit"),
        (lambda: np.save("x.npy", np.array([{}])), "", "not an array that NumPy can read"),
    ],
)
def test_a_wrong_input_file_is_a_fault_of_the_run(command, make, words, message):
    make()
    finished = command(f"run scale.ph X=x.npy {words} --device cpu")
    assert finished.status == 1 and message in finished.err


def test_one_of_several_kernels_is_chosen_and_may_need_a_grid(command, folder):
    with (folder / "scale.ph").open("a") as file:
        file.write("kernel odd(X: tensor<i32>[4]) { X[ctx.block.x % 4] = 7 }")
    assert "choose with --kernel: scale, odd" in command("run scale.ph").err
    finished = command("run scale.ph --kernel odd --device cpu")
    assert finished.status == 1 and "`--grid 8,4`" in finished.err
    assert "[7, 7, 0, 0]" in command("run scale.ph --kernel odd --grid 2 --device cpu").out


@pytest.mark.on("cpu", "sim")
def test_a_fault_while_running_names_its_line(command, folder, device):
    (folder / "k.ph").write_text("kernel k(X: tensor<f32>[N]) {\n  X[N] = 1.0\n}")
    finished = command(f"run k.ph --device {device} --out results")
    assert finished.status == 1 and "k.ph:2:" in finished.err and not (folder / "results").exists()


def test_check_fails_when_the_device_disagrees(command, monkeypatch):
    monkeypatch.setattr("phobos.sim.launch", lambda *args, **named: None)
    finished = command("run scale.ph --device sim:sm_80 --check")
    assert finished.status == 1 and "Y: DIFFERS from cpu (1000 of 1000 elements" in finished.out


@pytest.mark.parametrize(
    ("found", "expected", "same"),
    [
        ([1.0, np.nan, np.inf], [1.0001, np.nan, np.inf], True),
        ([1.0], [1.01], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.inf], False),
        ([100000], [100001], False),
    ],
)
def test_check_allows_only_rounding(found, expected, same):
    assert compare(np.array(found), np.array(expected), 2e-4)[0] == same


TUNED = {"kernel": "scale", "card": "H100", "chip": "sm_90a", "buckets": {"N": 1024}, "pins": {"TILE": 128}}


@pytest.fixture
def filled(command):
    command("run scale.ph --device sim:sm_80")
    cache.write("tuned", cache.digest("a result"), {**TUNED, "declined": ["pairs"], "seconds": 2.5e-6})


def test_cache_lists_and_clears_only_its_own_files(command, folder, filled):
    lines = [" ".join(line.split()) for line in command("cache").out.splitlines()]
    assert lines[1:] == [
        "compiled: 1",
        "scale sm_80 32-bit TILE=64",
        "tuned: 1",
        "scale H100 (sm_90a) N<=1024 TILE=128 without pairs 2.5 us",
    ]
    assert command("cache dir").out.strip() == str(folder / ".cache")
    (folder / ".cache/notes.txt").touch()
    command("cache clear --only compiled")
    assert "compiled: 0\ntuned: 1" in command("cache list").out
    command("cache clear")
    assert [path.name for path in (folder / ".cache").rglob("*.*")] == ["notes.txt"]


def test_cache_exports_and_imports(command, folder, filled, monkeypatch):
    before = command("cache").out.splitlines()[1:]
    assert command("cache export all.json").status == 0
    monkeypatch.setenv("PHOBOS_CACHE_DIR", str(folder / "elsewhere"))
    command("cache import all.json --only tuned")
    assert "compiled: 0\ntuned: 1" in command("cache").out
    assert "warning" not in command("cache import all.json").err
    assert command("cache").out.splitlines()[1:] == before
    monkeypatch.setattr(cache, "compiler_digest", lambda: "of a later release")
    assert "warning: all.json comes from another version" in command("cache import all.json").err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "was not made by"),
        (lambda text: text.replace("128", "256"), "is damaged"),
        (lambda text: json.dumps({**json.loads(text), "format": 99}), "has format 99"),
    ],
)
def test_a_damaged_export_imports_nothing(command, folder, filled, change, message):
    command("cache export all.json")
    command("cache clear")
    (folder / "all.json").write_text(change((folder / "all.json").read_text()))
    finished = command("cache import all.json")
    assert finished.status == 1 and message in finished.err and not list(cache.files())


def test_the_tolerance_ignores_types_that_the_arguments_did_not_choose(command, folder):
    source = "@types(T in [f32, bf16]) kernel copy(X: tensor<T>[64], Y: tensor<T>[64]) { Y[:] = X[:] }"
    (folder / "copy.ph").write_text(source)
    assert "relative tolerance 0.0002" in command("run copy.ph --device sim:sm_80 --check").out
    assert "relative tolerance 0.05" in command("run copy.ph T=bf16 --device sim:sm_80 --check").out


@pytest.mark.parametrize(
    ("body", "tolerances"),
    [
        ("Y[:, :] = X[:, :] * S[:, :]", ["0.0002"]),
        ("Y[:, :] = dot(X[:, :], X[:, :])", ["0.01"]),
        ("Y[:, :] = exp(X[:, :]); Z[:, :] = Y[:, :]", ["0.0002", "0.26"]),
        ("Y[:, :] = T(exp(X[:, :])) * 2.0", ["0.26"]),
    ],
    ids=["read", "multiplied", "stored", "rounded"],
)
def test_fp8_excuses_only_what_was_rounded_to_it(command, folder, body, tolerances):
    tensors = "X: tensor<T>[8, 8], S: tensor<f8e8m0>[8, 1], Y: tensor<f32>[8, 8], Z: tensor<T>[8, 8]"
    (folder / "k.ph").write_text(f"@types(T in [f8e5m2]) kernel k({tensors}) {{ {body} }}")
    assert re.findall(r"tolerance ([\d.]+)", command("run k.ph --device cpu --check").out) == tolerances


@pytest.mark.parametrize(
    "meeting",
    ["grid_barrier(words)", "atomic_add(words, 0, 1); while load_acquire(words, 0) != ctx.blocks.x {}"],
)
def test_words_by_which_ctas_meet_start_at_zero(command, folder, device, meeting):
    (folder / "meet.ph").write_text(f"""
    fn meet(words) {{ {meeting} }}
    @persistent
    kernel twice(Y: tensor<f32>[8], W: tensor<i32>[2], I: tensor<i32>[8]) {{
      if ctx.block.x == 0 {{ Y[:] = 4.0 }}
      meet(W)
      if ctx.block.x == 1 {{ Y[:] += 1.0; I[:] += 0 }}
    }}""")
    assert command(f"run meet.ph --device {device} --out .").status == 0
    assert (np.load("Y.npy") == 5).all() and np.load("I.npy").any()


@pytest.mark.parametrize("dtype", [">f4", "<f4", ">f2", ml_dtypes.bfloat16])
def test_a_file_binds_its_own_type(command, folder, dtype):
    source = "@types(T in [f64, f16, f32, bf16]) kernel third(X: tensor<T>[2], Y: tensor<T>[2]) { Y[:] = X[:] / 3.0 }"
    (folder / "third.ph").write_text(source)
    np.save("x.npy", x := np.array([1.1, 1000], dtype))
    assert command("run third.ph X=x.npy --device cpu --out .").status == 0
    assert np.load("Y.npy").tolist() == (x.astype(np.float32) / 3).astype(dtype).tolist()
