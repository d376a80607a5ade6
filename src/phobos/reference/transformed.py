"""Runs a kernel that some transforms have rewritten, so that a wrong result can be traced to one of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.analysis.job import Job
from phobos.contract import Formula, with_axes
from phobos.reference.grid import run_kernel
from phobos.reference.memory import new_workspace, sizes_of


def run_transformed(
    job: Job, args: Sequence[Any], grid: Sequence[int], prepasses: Sequence[tuple[Job, list[Formula]]]
) -> None:
    """`args` are the author's. The job's workspaces are the kernel's other parameters; a prepass has its own grid."""
    grid = with_axes(grid, len(job.kernel.grid_axes))
    named = {parameter.name: arg for parameter, arg in zip(job.kernel.parameters, args, strict=False)}
    for workspace in job.workspaces:
        named[workspace["name"]] = new_workspace(workspace, grid, named)
    launches = [(prepass, sizes_of(formulas, grid, named)) for prepass, formulas in prepasses]
    for launched, sizes in [*launches, (job, grid)]:
        kernel = launched.kernel
        run_kernel(kernel, [named[parameter.name] for parameter in kernel.parameters], sizes, launched.spread)
