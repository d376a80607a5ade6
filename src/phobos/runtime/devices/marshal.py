"""Turns a contract and a call's layout into launches. The `cuda` and `sim` devices both run what this gives.

All that follows from shapes and strides is worked out here, once. What is left for each launch is
the *inputs*: an address or a number for each parameter, and then an address for each scratch tensor.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from phobos.contract import Argument, Contract, Formula, evaluate
from phobos.diagnostics import LaunchError
from phobos.dtypes import BOOL, DTYPES, U8, DType
from phobos.runtime.arguments.call import Call, Number, scalar_format
from phobos.runtime.arguments.tensor import Tensor, significant_strides
from phobos.target import GRID_LIMITS

Grid = tuple[int, int, int]
SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Input:
    """One of the inputs, as it is."""

    index: int


@dataclass(frozen=True)
class Computed:
    """An integer that depends on the inputs."""

    value: Callable[[Sequence[Number]], bytes]


@dataclass(frozen=True)
class Map:
    """A tensor map over the address that is input `index`. Its axes are innermost first."""

    index: int
    dtype: DType
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the first
    box: tuple[int, ...]
    swizzle_bytes: int


Slot = bytes | Input | Computed | Map  # how one `.param` is filled; bytes are a constant


@dataclass(frozen=True)
class Step:
    """The launch of one entry."""

    contract: Contract
    grid: Grid
    slots: list[Slot]


@dataclass(frozen=True)
class Schedule:
    steps: list[Step]
    formats: list[str]  # for each input, the `struct` code of its 8-byte slot
    scratch_offsets: list[int]  # into one allocation
    scratch_bytes: int
    zeroed: tuple[range, ...] = ()  # the bytes of that allocation that a launch must find cleared


def checked_grid(sizes: Any, what: str = "the grid") -> Grid:
    """One to three whole numbers within the hardware's limits, as three."""
    listed = list(sizes) if isinstance(sizes, tuple | list) else [sizes]
    if not 1 <= len(listed) <= 3 or any(isinstance(size, bool) or not hasattr(size, "__index__") for size in listed):
        raise LaunchError(f"{what} must be one to three integers, but is {sizes!r}")
    try:
        x, y, z = (size.__index__() for size in [*listed, 1, 1][:3])
    except TypeError:
        raise LaunchError(f"{what} must be one to three integers, but is {sizes!r}") from None
    for axis, size, limit in zip("xyz", (x, y, z), GRID_LIMITS, strict=True):
        if size < 0:
            raise LaunchError(f"{what} has a negative size, {size}, on axis {axis}")
        if size > limit and x and y and z:
            cure = "" if axis == "x" else "\nhelp: put the longest axis on `ctx.block.x`"
            raise LaunchError(f"{what} has {size} CTAs on axis {axis}, and the limit is {limit}{cure}")
    return x, y, z


class _Values:
    """Evaluates formulas."""

    def __init__(self, call: Call, grid: Sequence[int] = (), resident: Callable[[], int] | None = None) -> None:
        self.tensors, self.scalars, self.grid, self.resident = dict(call.tensors), call.scalars, grid, resident
        self.unit_axes: dict[str, int | None] = {}

    def leaf(self, kind: str, name: Any = None, axis: int = 0) -> int:
        if kind == "size":
            return self.tensors[name].shape[axis]
        if kind == "stride":
            return 1 if self.unit_axes.get(name) == axis else self.tensors[name].strides[axis]
        if kind == "grid":
            return self.grid[name]
        assert kind == "resident" and self.resident, f"a {kind} is not known before the launch"
        return self.resident()

    def __call__(self, formula: Formula) -> int:
        return int(evaluate(formula, self.leaf))


def inferred_grid(formulas: Sequence[Formula], call: Call, resident: Callable[[], int]) -> Grid:
    return checked_grid([*map(_Values(call, (), resident), formulas)], "the inferred grid")


def schedule(contract: Contract, call: Call, grid: Grid, resident: Callable[[Contract], int]) -> Schedule:
    """`resident` says how many CTAs of an entry the device holds at once."""
    if 0 in grid:
        return Schedule([], [], [], 0)
    values = _Values(call, grid, lambda: resident(contract))
    values.unit_axes = {name: facts["unit_axis"] for name, facts in contract["assumptions"]["tensors"].items()}
    formats = ["Q" if p["kind"] == "tensor" else scalar_format(DTYPES[p["dtype"]]) for p in contract["parameters"]]
    names, offsets, total = list(call.order), [], 0
    for scratch in contract["scratch"]:
        shape = tuple(map(values, scratch["shape"]))
        strides = significant_strides(shape, map(values, scratch["strides"]))
        tensor = values.tensors[scratch["name"]] = Tensor(0, shape, strides, DTYPES[scratch["dtype"]], None)
        if scratch["strides"] and values(scratch["strides"][-1]) == 1:
            values.unit_axes[scratch["name"]] = len(shape) - 1
        names.append(scratch["name"])
        offsets.append(total)
        total += -(-tensor.bounds[1] // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT

    def step(entry: Contract) -> Step:
        values.resident = lambda: resident(entry)
        values.grid = grid
        if entry is not contract:
            assert entry["grid"] is not None
            values.grid = [*map(values, entry["grid"]), 1, 1][:3]
        launch_grid = (0, 0, 0) if 0 in values.grid else checked_grid([*map(values, entry["launch_grid"])])
        return Step(entry, launch_grid, [_slot(argument, values, names) for argument in entry["arguments"]])

    steps = [found for found in map(step, [*contract["prepare"], contract]) if 0 not in found.grid]
    spans = zip(contract["scratch"], offsets, [*offsets[1:], total], strict=False)
    zeroed = tuple(range(start, end) for scratch, start, end in spans if scratch.get("zeroed"))
    return Schedule(steps, formats + ["Q"] * len(offsets), offsets, total, zeroed)


def _slot(argument: Argument, values: _Values, names: list[str]) -> Slot:
    if argument["type"] == "tensormap":
        return _tensor_map(argument, values.tensors[argument["tensor"]], names.index(argument["tensor"]))
    formula = argument["value"]
    if isinstance(formula, list) and formula[0] in ("address", "scalar"):
        return Input(names.index(formula[1]))
    mask = 2 ** (int(argument["type"][1:]) if argument["type"][0] in "iu" else 64) - 1
    if not _depends_on_inputs(formula):
        return struct.pack("<Q", values(formula) & mask)
    frozen = _freeze(formula, values)
    return Computed(
        lambda inputs: struct.pack("<Q", evaluate(frozen, lambda _, name: inputs[names.index(name)]) & mask)
    )


def _depends_on_inputs(formula: Any) -> bool:
    return isinstance(formula, list) and (formula[0] in ("address", "scalar") or any(map(_depends_on_inputs, formula)))


def _freeze(formula: Formula, values: _Values) -> Formula:
    """The formula with only addresses and scalars left open."""
    if not _depends_on_inputs(formula):
        return values(formula)
    assert isinstance(formula, list)
    if formula[0] in ("address", "scalar"):
        return formula
    return [formula[0], *(_freeze(part, values) for part in formula[1:])]


def _tensor_map(argument: Argument, tensor: Tensor, index: int) -> Map:
    # An axis of -1 only pads the rank. It is never stepped along, nor is one of size 1, so any legal stride will do.
    sizes = tuple(max(1, tensor.shape[axis]) if axis >= 0 else 1 for axis in argument["axes"])
    strides = tuple(
        tensor.strides[axis] * tensor.dtype.bytes if size > 1 else 16
        for axis, size in zip(argument["axes"][1:], sizes[1:], strict=True)
    )
    dtype = U8 if tensor.dtype == BOOL else tensor.dtype  # the driver has no type for a `bool`
    return Map(index, dtype, sizes, strides, tuple(argument["box"]), argument.get("swizzle_bytes", 0))
