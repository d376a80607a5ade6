"""Runs a kernel that some transforms have rewritten, so that a wrong result can be traced to one of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.contract import Formula, Scratch, with_axes
from phobos.ir.kernel import Kernel
from phobos.reference.grid import run_kernel
from phobos.reference.memory import new_workspace, sizes_of


def run_transformed(
    kernel: Kernel,
    args: Sequence[Any],
    grid: Sequence[int],
    workspaces: Sequence[Scratch],
    prepasses: Sequence[tuple[Kernel, list[Formula]]],
) -> None:
    """`args` are the author's. The workspaces are the kernel's other parameters, and each prepass has its own grid."""
    grid = with_axes(grid, len(kernel.grid_axes))
    named = {parameter.name: arg for parameter, arg in zip(kernel.parameters, args, strict=False)}
    for workspace in workspaces:
        named[workspace["name"]] = new_workspace(workspace, grid, named)
    launches = [(prepass, sizes_of(formulas, grid, named)) for prepass, formulas in prepasses]
    for launched, sizes in [*launches, (kernel, grid)]:
        run_kernel(launched, [named[parameter.name] for parameter in launched.parameters], sizes)
