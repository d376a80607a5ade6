"""Gives a launch the variant that splits its reduction, where `schedule/splits.py` finds that worth it.

Or it gets the one that holds its rows, where `schedule/holding.py` does, or the one whose CTAs each do the work of
several, where `schedule/coarsening.py` does.

A variant has one more compiled form for all its splits, among which only the contract differs, one for stream-K,
and one for each way to hold a row or to coarsen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from phobos.diagnostics import DoesNotFit
from phobos.options import Split
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid
from phobos.runtime.compile import build
from phobos.runtime.compile.build import Compiled, Job
from phobos.runtime.compile.variants import Variant
from phobos.schedule import splits
from phobos.schedule.coarsening import Coarsening, choose_coarsening
from phobos.schedule.holding import choose_holding
from phobos.schedule.splits import FIRST_TILES, PARTS, Machine, Workloads

Compile = Callable[[Job], Compiled]


def split_variant(
    variant: Variant, call: Call, grid: Grid, machine: Machine, compile: Compile = build.build
) -> Variant:
    """The variant that splits this launch's reduction, or the given one if no split pays. A folded grid has none."""
    variant = variant.for_grid(grid)
    compiled = variant.compiled
    if not compiled or not (workload := compiled.workload):
        return variant
    split = _choose(workload, call, grid, machine)
    chosen = _in_form(variant, split, compile) if split else variant
    held = split.held if split and chosen is not variant else 0
    offer = workload["coarsening"]
    if split and held and workload["passes"] and "only" not in workload["passes"]:
        # A kernel whose loops are written out may turn out to be one of small CTAs.
        form = compiled.split_forms[split.form]
        offer = form.workload["coarsening"] if form and form.workload else None
    if offer and (held or chosen is variant) and (coarse := choose_coarsening(offer, grid, machine.sms, held)):
        coarsened = _in_form(variant, coarse, compile)
        return chosen if coarsened is variant else coarsened
    return chosen


def _in_form(variant: Variant, split: Split, compile: Compile) -> Variant:
    """Or as it is, if that form does not fit."""
    assert variant.compiled
    forms, job = variant.compiled.split_forms, replace(variant.job, options=replace(variant.job.options, split=split))
    if split.form not in forms:
        try:
            forms[split.form] = compile(job)
        except DoesNotFit:
            forms[split.form] = None
    if not (form := forms[split.form]) or (split.held and form.spills):
        return variant
    return replace(variant, job=job, compiled=form if split.streams else _with_numbers(form, split))


def _choose(workloads: Workloads, call: Call, grid: Grid, machine: Machine) -> Split | None:
    """Reading a row once comes first. A single pass of plain sums is better split, as that fills all SMs."""
    reduction, passes = workloads["reduction"], workloads["passes"]
    holding = choose_holding(passes, math.prod(grid), machine.sms, call.evaluate) if passes else None
    if not reduction or (holding and passes and (passes["rereads"] or reduction["needs_few_tiles"])):
        return holding
    tensors = [tensor for name, tensor in call.tensors.items() if name in reduction["tensors"]]
    tensor_bytes = sum(tensor.bounds[1] - tensor.bounds[0] for tensor in tensors)
    return splits.choose_split(reduction, grid, machine, call.evaluate, tensor_bytes) or holding


def kept_to(variant: Variant, prepared: Variant) -> Variant:
    """The variant with no other kind of form than `prepared` has, so that a call with other sizes need not compile."""
    compiled, split = variant.compiled, prepared.job.options.split
    if not compiled or not compiled.workload or not split:
        return never_split(variant)
    workloads: Workloads = {**compiled.workload, "passes": None, "coarsening": None}
    if split.held and (passes := compiled.workload["passes"]):
        workloads = {
            "reduction": None,
            "passes": {**passes, "only": Split(split.parts, held=split.held)},
            "coarsening": None,
        }
    if split.coarsened:
        offer: Coarsening = {"axes": [split.axis], "most": split.coarsened, "warps": 1, "only": split}
        workloads = {**workloads, "reduction": None, "coarsening": offer}
    return replace(variant, compiled=replace(compiled, workload=workloads))


def never_split(variant: Variant) -> Variant:
    compiled = variant.compiled
    return replace(variant, compiled=replace(compiled, workload=None)) if compiled and compiled.workload else variant


@functools.lru_cache(maxsize=1024)
def _with_numbers(compiled: Compiled, split: Split) -> Compiled:
    """The compiled form with this split's numbers put into its contract, which is then right for any sizes."""
    along = ["grid", split.axis]
    if split.coarsened:
        launch_grid = _substituted(compiled.contract["launch_grid"], along, ["div", along, split.coarsened])
        return replace(compiled, contract={**compiled.contract, "launch_grid": launch_grid})
    if split.held:
        return replace(compiled, workload=None)
    numbers = {PARTS: split.parts, **dict.fromkeys(FIRST_TILES, 0), FIRST_TILES[split.axis]: split.whole}
    contract: Any = compiled.contract
    for name, number in numbers.items():
        contract = _substituted(contract, ["scalar", name], number)
    for field in "arguments", "launch_grid":
        contract[field] = _substituted(contract[field], along, ["min", along, split.whole])
    for prepass in contract["prepare"]:
        prepass["parameters"] = [parameter for parameter in prepass["parameters"] if parameter["name"] not in numbers]
    return replace(compiled, contract=contract)


def _substituted(data: Any, old: Any, new: Any) -> Any:
    if data == old:
        return new
    if isinstance(data, dict):
        return {key: _substituted(value, old, new) for key, value in data.items()}
    return [_substituted(item, old, new) for item in data] if isinstance(data, list) else data
