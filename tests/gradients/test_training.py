"""The example that trains a GPT, and kbench's jobs for forward plus backward."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import phobos
from phobos.tools.kbench import catalog, training
from phobos.tools.kbench.data import Tensor

torch = pytest.importorskip("torch")
GPT = Path(__file__).parents[2] / "examples" / "training" / "gpt.py"


@pytest.mark.on("cpu", "cuda")
def test_the_loss_follows_pytorch(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setenv("PHOBOS_DEVICE", "cpu")
    ours, theirs = np.array(runpy.run_path(str(GPT))["main"](["--steps", "2", "--checkpoint"])).T
    np.testing.assert_allclose(ours, theirs, rtol=1e-4 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("name", ["train_norm", "train_gate", "train_rope", "train_linear", "train_causal"])
def test_a_benchmark_and_its_peer_do_the_same_job(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    benchmark = catalog.BENCHMARKS[name].resized({"B": 1, "L": 9, "HEADS": 2, "G": 1, "D": 16, "M": 5, "N": 24, "K": 8})
    job = benchmark.job
    args = {
        role: torch.from_numpy(np.resize(x.pool, x.shape).astype(np.float32)) if isinstance(x, Tensor) else x
        for role, x in job.arguments.items()
    }
    (formula,) = training.formulas(torch, job).values()
    inputs = {role: x for role, x in args.items() if role != "cotangent"}
    kernel = phobos.load(benchmark.path)[job.kernel]
    output, pullback = phobos.vjp(kernel, **inputs, **job.constants, wrt=job.wrt, device="cpu")
    ours = output, *pullback(args["cotangent"])
    torch.testing.assert_close(ours, training.both_ways(torch, job, formula, args), rtol=1e-4, atol=1e-4)
