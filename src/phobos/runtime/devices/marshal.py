"""Turns a contract and a call's layout into launches. The `cuda` and `sim` devices both run what this gives.

All that follows from shapes and strides is worked out here, once. What is left for each launch is the *inputs*:
an address or a number for each parameter, and then an address for each tensor of the workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from phobos.contract import OPERATORS, Argument, Contract, Formula, Scratch, evaluate
from phobos.dtypes import BOOL, DTYPES, U8, DType
from phobos.intmath import round_up
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid, checked_grid
from phobos.runtime.arguments.scalars import Number, scalar_format
from phobos.runtime.arguments.tensor import Tensor, significant_strides
from phobos.runtime.compile.build import Compiled

WORKSPACE_ALIGNMENT = 256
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
    steps: tuple[int, ...]  # a box spans `box` positions, and takes one in so many


Slot = Input | Computed | Map  # a `.param` that depends on the inputs


class Step(NamedTuple):
    """The launch of one entry."""

    contract: Contract
    grid: Grid
    words: list[int]  # the bits of each `.param`, or 0 if it is among the slots
    slots: Mapping[int, Slot]  # by the index of the `.param`


class Launches(NamedTuple):
    """The prepasses of a kernel, and then the kernel itself."""

    steps: list[Step]
    formats: list[str]  # for each input, the `struct` code of its 8-byte slot
    workspace: Sequence[range] = ()  # the bytes of each of its tensors, in one allocation
    zeroed: Sequence[range] = ()  # those that a launch must find cleared
    follows: bool = False  # the first step may overlap the launch before it, as the others may in any case

    def starts_early(self, step: int) -> bool:
        return bool((step or self.follows) and self.steps[step].contract.get("programmatic"))

    @property
    def workspace_bytes(self) -> int:
        return self.workspace[-1].stop if self.workspace else 0


def one_launch(entry: str, grid: Grid) -> Launches:
    """The launch of PTX that is written by hand, for CTAs of one thread and one 64-bit input."""
    contract: Any = {"entry": entry, "threads": 1, "dynamic_shared_bytes": 0, "cluster": 1}
    return Launches([Step(contract, grid, [0], {0: Input(0)})], ["Q"])


def launches(compiled: Compiled, call: Call, grid: Grid, resident: Callable[[Contract], int]) -> Launches:
    """`resident` says how many CTAs of an entry the device holds at once."""
    if 0 in grid:
        return Launches([], [])
    contract, template = compiled.contract, _template(compiled)
    values = _Values(call, template, grid, resident)
    workspace, zeroed, start = [], [], 0
    for declared in contract["scratch"]:
        size_bytes = values.add_workspace(declared).bounds[1]
        end = start + round_up(size_bytes, WORKSPACE_ALIGNMENT)
        workspace.append(range(start, end))
        if declared.get("zeroed"):
            zeroed.append(range(start, end))
        start = end
    steps = []
    for entry in template.entries:
        values.entry, values.grid = entry.contract, grid
        if entry.contract is not contract:
            assert entry.contract["grid"] is not None
            values.grid = [*map(values.fold, entry.contract["grid"])]
        if 0 not in values.grid and 0 not in (step := values.step(entry)).grid:
            steps.append(step)
    return Launches(steps, template.formats, workspace, zeroed)


class _Entry(NamedTuple):
    """The part of a `Step` that no layout changes."""

    contract: Contract
    words: list[int]
    slots: dict[int, Slot]
    rest: dict[int, Argument]


class _Template:
    """What all layouts of a variant share, so that a new one evaluates only the formulas that depend on it."""

    def __init__(self, compiled: Compiled) -> None:
        contract = compiled.contract
        self.unit_axes = {name: facts["unit_axis"] for name, facts in contract["assumptions"]["tensors"].items()}
        self.inputs = [parameter["name"] for parameter in contract["parameters"]]
        self.formats = [
            "Q" if p["kind"] == "tensor" else scalar_format(DTYPES[p["dtype"]]) for p in contract["parameters"]
        ]
        for declared in contract["scratch"]:
            self.inputs.append(declared["name"])
            self.formats.append("Q")
        self.entries = [self._entry(entry) for entry in [*contract["prepare"], contract]]

    def _entry(self, contract: Contract) -> _Entry:
        entry = _Entry(contract, [0] * len(contract["arguments"]), {}, {})
        for index, argument in enumerate(contract["arguments"]):
            match argument.get("value"):
                case int(number):
                    entry.words[index] = number & _mask(argument)
                case ["address" | "scalar", name]:
                    entry.slots[index] = Input(self.inputs.index(name))
                case ["stride", name, axis] if self.unit_axes.get(name) == axis:
                    entry.words[index] = 1
                case _:
                    entry.rest[index] = argument
        return entry


_template = functools.lru_cache(maxsize=1024)(_Template)


def _mask(argument: Argument) -> int:
    return _MASKS.get(argument["type"], 2**64 - 1)


class _Values:
    """Evaluates the formulas of one entry at a time."""

    def __init__(self, call: Call, template: _Template, grid: Grid, resident: Callable[[Contract], int]) -> None:
        self.tensors, self.unit_axes, self.inputs = call.tensors, template.unit_axes, template.inputs
        self.grid: Sequence[int] = grid
        self.entry, self.resident = template.entries[-1].contract, resident

    def fold(self, formula: Formula) -> Any:
        """A number, or the formula with only addresses and scalars left open."""
        if isinstance(formula, int):
            return formula
        kind = formula[0]
        if kind == "size":
            return self.tensors[formula[1]].shape[formula[2]]
        if kind == "grid":
            return self.grid[formula[1]] if formula[1] < len(self.grid) else 1
        if kind == "stride":
            _, name, axis = formula
            return 1 if self.unit_axes.get(name) == axis else self.tensors[name].strides[axis]
        if kind == "resident":
            return self.resident(self.entry)
        if kind not in OPERATORS:
            return formula
        a, b = self.fold(formula[1]), self.fold(formula[2])
        return OPERATORS[kind](a, b) if isinstance(a, int) and isinstance(b, int) else [kind, a, b]

    def add_workspace(self, declared: Scratch) -> Tensor:
        name, shape = declared["name"], tuple(map(self.fold, declared["shape"]))
        strides = [*map(self.fold, declared["strides"])]
        tensor = Tensor(0, shape, significant_strides(shape, strides), DTYPES[declared["dtype"]], None)
        self.tensors = {**self.tensors, name: tensor}
        if strides and strides[-1] == 1:
            self.unit_axes = {**self.unit_axes, name: len(shape) - 1}
        return tensor

    def step(self, entry: _Entry) -> Step:
        words, slots = entry.words.copy(), entry.slots.copy()
        for index, argument in entry.rest.items():
            if "tensor" in argument:
                name = argument["tensor"]
                slots[index] = _tensor_map(argument, self.tensors[name], self.inputs.index(name))
            elif isinstance(folded := self.fold(argument["value"]), int):
                words[index] = folded & _mask(argument)
            else:
                slots[index] = _computed(folded, self.inputs, _mask(argument))
        return Step(entry.contract, checked_grid([*map(self.fold, entry.contract["launch_grid"])]), words, slots)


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
    steps = tuple(argument.get("steps", [1] * len(sizes)))
    box = tuple(count * step for count, step in zip(argument["box"], steps, strict=True))
    return Map(position, dtype, sizes, strides, box, argument.get("swizzle_bytes", 0), steps)
