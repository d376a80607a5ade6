"""The kernels of benchmarks/variations, at a small size."""

import importlib
import sys
import warnings
from pathlib import Path

import pytest
from support.ptxas import assemble

pytest.importorskip("torch")
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "variations"))
common, *families = map(
    importlib.import_module,
    [
        "case",
        "products",
        "attention",
        "bandwidth",
        "folds",
        "lookback",
        "packed",
        "precision",
        "shapes",
        "sorts",
        "splits",
    ],
)
sys.path.pop(0)

CASES = {make.__name__: (family.__name__, make) for family in families for make in family.CASES}
ON_FMA_UNITS = {"single_linear", "single_batched"}
SPILLING = {"through_activation", "single_linear"}  # with their first constants


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.sanitized) if "prefix_sum" in name else name for name in CASES]
)
@pytest.mark.sampled
def test_a_variation_is_right_and_gets_the_fast_instructions(device, name):
    if device not in ("sim:sm_90a", "cuda"):
        pytest.skip("they are written for Hopper's shared memory")
    family, make = CASES[name]
    common.torch.manual_seed(0)
    case = make(256)
    kernel = common.kernels_of(family)[case.kernel or name]
    args, wanted = common.arguments(kernel, case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan = kernel.prepare(*args, grid=case.grid, pins=case.pins, device=device)
    plan(*args)
    common.check(args, wanted)
    if family in ("products", "attention") and plan.contract["chip"] == "sm_90a":
        assert ("wgmma.mma_async" in plan.ptx) != (name in ON_FMA_UNITS)
        assert "cp.async.bulk.tensor" in plan.ptx
        assert "div.rn.f32" not in plan.ptx
        assert name in SPILLING or assemble(plan.ptx, "sm_90a") == []
