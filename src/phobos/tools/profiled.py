"""Runs one launch of a plan under Nsight Compute. `ncu` starts the process that it watches, which is this module."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import phobos
from phobos import toolkit
from phobos.explain.profile import Profile
from phobos.runtime import driver
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.plan import Plan, job_of
from phobos.tools.inputs import make_inputs


def profile(plan: Plan, file: str, words: Sequence[str], grid: GridSpec) -> Profile:
    """`words` are those that the plan's arguments were made from.

    The launch runs what `ptxas` makes of the PTX, and not the driver, so that each address has a known line.
    """
    assert plan.ptx and plan.contract
    cubin = toolkit.assemble(plan.ptx, plan.contract["chip"]).cubin
    settings = {"grid": grid, "pins": plan.pins, "declined": sorted(plan.declined), "device": plan.device}
    settings["launch_bounds"] = plan.launch_bounds
    request = {"file": file, "kernel": job_of(plan).name, "words": words, "ptx": plan.ptx, "settings": settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request.json").write_text(json.dumps(request), "utf-8")
        Path(folder, "kernel.cubin").write_bytes(cubin)
        table = toolkit.sample_warps([sys.executable, "-m", "phobos.tools.profiled", folder])
    return Profile(table, toolkit.disassemble(cubin))


def launch(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text("utf-8"))
    kernel, settings = phobos.load(request["file"])[request["kernel"]], request["settings"]
    inputs = make_inputs(kernel, request["words"], seed=0)
    gpu = driver.gpu(int(settings["device"].split(":")[1]))
    gpu.adopt(request["ptx"], (folder / "kernel.cubin").read_bytes())
    settings["pins"] = inputs.pins | settings["pins"]
    kernel.prepare(*inputs.arguments.values(), tune=False, **settings)(*inputs.arguments.values())


if __name__ == "__main__":
    launch(Path(sys.argv[1]))
