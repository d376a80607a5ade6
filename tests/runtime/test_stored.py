"""Files that an earlier release wrote, and that users keep: launch contracts and tuning results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import phobos
from phobos import DeviceArray
from phobos.runtime.compile import build, cache
from phobos.tools.cli import main

STORED = Path(__file__).with_name("stored")
TUNED_LINE = "scale Mock H100 (sm_90a) N<=256 TILE=128 2000.0 us"


def contracts(path):
    stored = json.loads(path.read_text())
    assert stored["version"] == 1
    return {contract["entry"]: contract for contract in stored["kernels"]}


def test_stored_ptx_launches_by_its_stored_contract(monkeypatch, data):
    ptx, stored = (STORED / "sm_90a.ptx").read_text(), contracts(STORED / "sm_90a.json")
    monkeypatch.setattr(build, "build", lambda job: build.Compiled(ptx, stored[job.name], []))
    kernels = phobos.load(STORED / "kernels.ph")
    x, y = data.whole(100), np.zeros(100, np.float32)
    kernels.scale(x, y, 2.0, device="sim:sm_90a")
    assert np.array_equal(y, 2 * x)
    a, b, c = data.whole((70, 40)), data.whole((40, 24)), np.zeros((70, 24), np.float32)
    kernels.product(a, b, c, device="sim:sm_90a")
    assert np.array_equal(c, a @ b)
    kernels.count[3](total := np.zeros(1, np.int32), device="sim:sm_90a")
    assert total == 3


def test_a_host_written_for_the_stored_contract_still_fits(tmp_path):
    assert main(["compile", str(STORED / "kernels.ph"), "--chip", "sm_80", "-o", str(tmp_path / "k.ptx")]) == 0
    today, may_change = contracts(tmp_path / "k.json"), {"static_shared_bytes", "optional"}
    for entry, stored in contracts(STORED / "sm_80.json").items():
        assert may_change <= set(today[entry])
        assert [field for field in set(stored) - may_change if today[entry][field] != stored[field]] == []


def listed(capsys):
    assert main(["cache", "list", "--only", "tuned"]) == 0
    return " ".join(capsys.readouterr().out.splitlines()[-1].split())


def test_a_stored_cache_is_listed(cache_dir, capsys):
    shutil.copytree(STORED / "cache", cache_dir)
    assert listed(capsys) == TUNED_LINE


def test_a_stored_export_is_imported(cache_dir, capsys):
    assert main(["cache", "import", str(STORED / "export.json")]) == 0
    assert listed(capsys) == TUNED_LINE


@pytest.mark.usefixtures("autotune")
def test_the_tuner_takes_a_stored_result(gpu):
    def prepare():
        return phobos.load(STORED / "kernels.ph").scale.prepare(DeviceArray(256), DeviceArray(256), 1.0)

    gpu.simulate, gpu.seconds = False, lambda launch: 1e-3 * launch.grid[0]
    assert prepare().pins == {"TILE": 256}
    (kept,), (stored,) = cache.files("tuned"), STORED.glob("cache/v1/tuned/*.json")
    cache.write("tuned", kept.key, json.loads(stored.read_text())["value"])  # a key follows the compiler's source
    assert (prepare().pins, prepare().trials) == ({"TILE": 128}, [])
