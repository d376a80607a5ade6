"""Turns a contract and a call's layout into launches. The `cuda` and `sim` devices both run what this gives.

All that follows from shapes and strides is worked out here, once. What is left for each launch is the *inputs*:
an address or a number for each parameter, and then an address for each tensor of the workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phobos.contract import OPERATORS, Argument, Contract, Formula, Scratch, evaluate
from phobos.dtypes import BOOL, DTYPES, U8, DType
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid, checked_grid
from phobos.runtime.arguments.scalars import Number, scalar_format
from phobos.runtime.arguments.tensor import Tensor, significant_strides

WORKSPACE_ALIGNMENT = 256
_INPUTS = ("address", "scalar")  # the formulas that each launch supplies
_MASKS = {name: (1 << dtype.bits) - 1 for name, dtype in DTYPES.items() if dtype.kind in ("int", "uint")}


class Input(NamedTuple):
    """One of the inputs, as it is."""

    position: int


class Computed(NamedTuple):
    """An integer that depends on the inputs."""

    value: Callable[[Sequence[Number]], int]


class Map(NamedTuple):
    """A tensor map over the address that is the input at `position`. Its axes are innermost first."""

    position: int
    dtype: DType
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the first
    box: tuple[int, ...]
    swizzle_bytes: int


Slot = int | Input | Computed | Map  # how one `.param` is filled; an integer is the bits of a constant
_input = functools.cache(Input)


class Step(NamedTuple):
    """The launch of one entry."""

    contract: Contract
    grid: Grid
    slots: list[Slot]


class Launches(NamedTuple):
    """The prepasses of a kernel, and then the kernel itself."""

    steps: list[Step]
    formats: list[str]  # for each input, the `struct` code of its 8-byte slot
    workspace: Sequence[range] = ()  # the bytes of each of its tensors, in one allocation
    zeroed: Sequence[range] = ()  # those that a launch must find cleared

    @property
    def workspace_bytes(self) -> int:
        return self.workspace[-1].stop if self.workspace else 0


def launches(contract: Contract, call: Call, grid: Grid, resident: Callable[[Contract], int]) -> Launches:
    """`resident` says how many CTAs of an entry the device holds at once."""
    if 0 in grid:
        return Launches([], [])
    values = _Values(contract, call, grid, resident)
    formats = ["Q" if p["kind"] == "tensor" else scalar_format(DTYPES[p["dtype"]]) for p in contract["parameters"]]
    workspace, zeroed, start = [], [], 0
    for declared in contract["scratch"]:
        size_bytes = values.add_workspace(declared).bounds[1]
        end = start + size_bytes + -size_bytes % WORKSPACE_ALIGNMENT
        workspace.append(range(start, end))
        if declared.get("zeroed"):
            zeroed.append(range(start, end))
        formats.append("Q")
        start = end
    steps = []
    for entry in [*contract["prepare"], contract]:
        values.entry, values.grid = entry, grid
        if entry is not contract:
            assert entry["grid"] is not None
            values.grid = [*map(values.of, entry["grid"]), 1, 1][:3]
        if 0 not in values.grid:
            launch_grid = checked_grid([*map(values.of, entry["launch_grid"])])
            if 0 not in launch_grid:
                steps.append(Step(entry, launch_grid, [*map(values.slot, entry["arguments"])]))
    return Launches(steps, formats, workspace, zeroed)


class _Values:
    """Evaluates the formulas of one entry at a time."""

    def __init__(self, contract: Contract, call: Call, grid: Grid, resident: Callable[[Contract], int]) -> None:
        self.entry, self.resident = contract, resident
        self.grid: Sequence[int] = grid
        self.tensors, self.inputs = dict(call.tensors), list(call.order)
        self.unit_axes = {name: facts["unit_axis"] for name, facts in contract["assumptions"]["tensors"].items()}

    def of(self, formula: Formula) -> int:
        return formula if isinstance(formula, int) else int(evaluate(formula, self._leaf))

    def _leaf(self, kind: str, name: Any = None, axis: int = 0) -> int:
        if kind == "size":
            return self.tensors[name].shape[axis]
        if kind == "stride":
            return 1 if self.unit_axes.get(name) == axis else self.tensors[name].strides[axis]
        if kind == "grid":
            return self.grid[name]
        assert kind == "resident", f"a {kind} is not known before the launch"
        return self.resident(self.entry)

    def add_workspace(self, declared: Scratch) -> Tensor:
        name, shape = declared["name"], tuple(map(self.of, declared["shape"]))
        strides = [*map(self.of, declared["strides"])]
        self.tensors[name] = Tensor(0, shape, significant_strides(shape, strides), DTYPES[declared["dtype"]], None)
        if strides and strides[-1] == 1:
            self.unit_axes[name] = len(shape) - 1
        self.inputs.append(name)
        return self.tensors[name]

    def slot(self, argument: Argument) -> Slot:
        inputs, formula = self.inputs, argument.get("value")
        if formula is None:
            return _tensor_map(argument, self.tensors[argument["tensor"]], inputs.index(argument["tensor"]))
        if isinstance(formula, list):
            if formula[0] in _INPUTS:
                return _input(inputs.index(formula[1]))
            formula = self._fold(formula)
        mask = _MASKS.get(argument["type"], 2**64 - 1)
        if isinstance(formula, int):
            return formula & mask
        return _computed(formula, inputs, mask)

    def _fold(self, formula: Formula) -> Formula:
        """The formula with only addresses and scalars left open."""
        if isinstance(formula, int) or formula[0] in _INPUTS:
            return formula
        if formula[0] not in OPERATORS:
            return self._leaf(*formula)
        a, b = self._fold(formula[1]), self._fold(formula[2])
        return OPERATORS[formula[0]](a, b) if isinstance(a, int) and isinstance(b, int) else [formula[0], a, b]


def _computed(formula: Formula, inputs: Sequence[str], mask: int) -> Computed:
    return Computed(lambda values: evaluate(formula, lambda _, name: values[inputs.index(name)]) & mask)


def _tensor_map(argument: Argument, tensor: Tensor, position: int) -> Map:
    # An axis of -1 only pads the rank. It is never stepped along, nor is one of size 1, so any legal stride will do.
    sizes = tuple(max(1, tensor.shape[axis]) if axis >= 0 else 1 for axis in argument["axes"])
    strides = tuple(
        tensor.strides[axis] * tensor.dtype.bytes if size > 1 else 16
        for axis, size in zip(argument["axes"][1:], sizes[1:], strict=True)
    )
    dtype = U8 if tensor.dtype == BOOL else tensor.dtype  # the driver has no type for a `bool`
    return Map(position, dtype, sizes, strides, tuple(argument["box"]), argument.get("swizzle_bytes", 0))
