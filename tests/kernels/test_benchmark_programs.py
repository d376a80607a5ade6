"""The families of benchmarks/variations that hold kernels as users first wrote them, at a small size."""

import importlib
import sys
import warnings
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "variations"))
common, programs = importlib.import_module("case"), importlib.import_module("program")
FAMILIES = "assorted", "inference", "science", "training"
SAMPLED = "first_sight", "practice", "second_sight"
CASES = [(family, name) for family in FAMILIES for name in programs.cases_of(family)]
CASES += [
    pytest.param(family, name, marks=pytest.mark.sampled) for family in SAMPLED for name in programs.cases_of(family)
]
sys.path.pop(0)


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_program_is_right(device, family, name):
    torch.manual_seed(0)
    program = programs.program_of(family, name, small=True)
    wanted = programs.answer_of(program)
    program.reset()
    for kernel, args, grid, pins in program.launches:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kernel.prepare(*args, grid=grid, pins=pins, device=device, tune=False)(*args)
    common.check(program.results, wanted, program.tolerance)
