"""The launch contract: all that a host needs, beside the PTX, to launch a kernel. It is plain JSON.

A formula is an integer or a list that starts with its operator:

    ["address", T]  ["size", T, axis]  ["stride", T, axis]   of a tensor parameter or of scratch; strides in elements
    ["scalar", P]                                            a scalar parameter
    ["grid", axis]                                           the logical grid, as the kernel's author sees it
    ["resident"]                                             how many CTAs of this entry the GPU holds at once
    [OP, a, b]                                               add, sub, mul, div (down), cdiv (up), min or max
    ["quot", a, b]                                           rounded toward zero, and 0 if b is 0; since version 2
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from phobos.intmath import cdiv, truncated_div

VERSION = 2  # the newest. A contract has the oldest version that can describe its kernel.

PORTABLE_CLUSTER_CTAS = 8  # a host must opt in to a larger cluster
GRID_AXES = "xyz345"  # of the logical grid, as the IR names the fields of `ctx.block`

Formula = int | list[Any]


class Parameter(TypedDict):
    name: str
    kind: Literal["tensor", "scalar"]
    dtype: str
    shape: NotRequired[list[int | str]]  # this and the rest: tensors only
    read: NotRequired[bool]
    written: NotRequired[bool]


class Argument(TypedDict):
    """One `.param` of the entry: a number of an element type or `u64`, or a 128-byte `tensormap`."""

    type: str
    value: NotRequired[Formula]
    tensor: NotRequired[str]  # this and the rest: tensor maps only
    axes: NotRequired[list[int]]  # the tensor's axes in the map's order, innermost first
    box: NotRequired[list[int]]  # in the same order
    swizzle_bytes: NotRequired[int]  # 0, 32, 64 or 128
    steps: NotRequired[list[int]]  # between the positions of a box, if not all are 1; since version 2


class Scratch(TypedDict):
    """A tensor that the host allocates, 256-byte aligned, for one launch. Its contents need not be kept."""

    name: str
    dtype: str
    shape: list[Formula]
    strides: list[Formula]
    zeroed: NotRequired[bool]  # it must hold zeros when a launch starts, unless it is as an earlier launch left it


class Requirement(TypedDict):
    """Two sizes that must be equal. The message has `{given}` and `{wanted}` where their values belong."""

    given: Formula
    wanted: Formula
    message: str


class Assumptions(TypedDict):
    tensors: dict[str, dict[str, Any]]  # the fields of `options.TensorClass`
    overlaps: list[list[str]]  # the only pairs that may share bytes while one is written
    aligned: dict[str, int]
    sizes: NotRequired[list[Requirement]]


class Contract(TypedDict):
    version: int
    entry: str
    chip: str
    index_bits: int
    threads: int
    static_shared_bytes: int
    dynamic_shared_bytes: int
    parameters: list[Parameter]
    absent: NotRequired[list[str]]  # optional tensors that are None, and so are no parameters; since version 2
    arguments: list[Argument]
    assumptions: Assumptions
    constants: dict[str, int]
    grid: list[Formula] | None  # the logical grid, when it can be inferred
    launch_grid: list[Formula]  # the grid to give the driver
    co_resident: NotRequired[bool]  # its CTAs wait for each other: the grid lies along x, and is at most `resident`
    programmatic: NotRequired[bool]  # it waits for the launch before it by itself, so a host may start it early
    cluster: int  # CTAs in a cluster, along x; the PTX says the same
    scratch: list[Scratch]
    # Entries of the same PTX to launch first, in order, on the same stream. Their parameters name this
    # kernel's parameters and scratch, and each has its own `grid`.
    prepare: list[Contract]
    optional: list[str]  # the steps taken that `Options.declined` can leave out


def with_axes(grid: Sequence[int], count: int) -> tuple[int, ...]:
    """The grid, with sizes of 1 after it until it has so many axes."""
    return (*grid, *[1] * (count - len(grid)))


def least_version(contract: Contract) -> int:
    shapes = [parameter["shape"] for parameter in contract["parameters"] if "shape" in parameter]
    sizes = [size for shape in shapes for size in shape]  # a workspace's extents have dots in their names
    has_formulas = any(isinstance(size, str) and not size.replace(".", "").isidentifier() for size in sizes)
    has_steps = any("steps" in argument for argument in contract["arguments"])
    return 2 if has_formulas or has_steps or [] in shapes or "absent" in contract else 1


def _toward_zero(a: int, b: int) -> int:
    return truncated_div(a, b) if b else 0


OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "cdiv": cdiv,
    "quot": _toward_zero,
    "min": min,
    "max": max,
}


def evaluate(formula: Formula, leaf: Callable[..., Any]) -> Any:
    """The formula's value. `leaf("size", "A", 0)` and so on supply the rest."""
    if not isinstance(formula, list):
        return formula
    if formula[0] in OPERATORS:
        return OPERATORS[formula[0]](evaluate(formula[1], leaf), evaluate(formula[2], leaf))
    return leaf(*formula)
