"""Ctrl-C, sent to the whole process group as a terminal sends it, in the midst of tuning on the mock GPU."""

import os
import signal
import subprocess
import sys
import time

import pytest
from runtime.sources import ROOT

from phobos.runtime.compile import cache

SOURCE = """
@autotune(T in [32, 4096], UNUSED in [1, 1024]) @launch(32)
kernel bump(X: tensor<f32>[N]) { X[ctx.block.x * T :+ T] += 1.0 }
"""
SCRIPT = """
import sys
from runtime import mock_gpu
from phobos.runtime.tune import search
from phobos.runtime.compile import workers
from phobos.tools.cli import main

def announce(self, start=workers.Workers._start):
    process = start(self)
    print("started", flush=True)
    return process

assert mock_gpu.install()
mock_gpu.activate(mock_gpu.MockGpu())
search.worker_count, workers.Workers._start = lambda: 2, announce
sys.exit(main(["run", "k.ph", "--device", "cuda", "--out", "out"]))
"""


@pytest.mark.parametrize("compiled", [0, 4], ids=["as the workers start", "as they compile"])
def test_ctrl_c_leaves_no_process_and_no_broken_file(gpu, autotune, tmp_path, compiled):
    (tmp_path / "k.ph").write_text(SOURCE)
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=settings, process_group=0, **pipes) as run:
        assert run.stdout.readline().startswith("started")
        while len(list(cache.files("compiled"))) < compiled and run.poll() is None:
            time.sleep(0.01)
        time.sleep(0.3)
        os.killpg(run.pid, signal.SIGINT)
        errors = run.communicate(timeout=60)[1]
    assert (run.returncode, errors) == (130, "error: interrupted\n")
    with pytest.raises(ProcessLookupError):
        os.killpg(run.pid, 0)
    assert all(file.path.suffix == ".json" and cache.read(file.kind, file.key) for file in cache.files())
    assert not list(cache.files("tuned")) and not (tmp_path / "out").exists()
