"""Runs the CTAs of a launch: one after another, unless one waits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from phobos.contract import with_axes
from phobos.diagnostics import Diagnostic
from phobos.ir.kernel import Kernel
from phobos.reference import clusters, quantized, sorting, synchronization, threads, tiles  # noqa: F401  (each registers its actions)
from phobos.reference.control import Running, Wait, prepare
from phobos.reference.cta import Cta, Launch
from phobos.reference.fill import Watch
from phobos.reference.memory import Memory


def run_kernel(kernel: Kernel, args: Sequence[Any], grid: Sequence[int], spread: int = 1) -> list[Diagnostic]:
    """`args` has a NumPy array for each tensor, which is written in place, and a number for each scalar.

    A cluster of `spread` CTAs runs each CTA of the grid. Gives the warnings that the run drew.
    """
    launch = Launch(kernel, with_axes(grid, len(kernel.grid_axes)), {}, Watch())
    values: list[Any] = []
    for parameter, arg in zip(kernel.parameters, args, strict=True):
        if parameter.shape is None:
            values.append(parameter.dtype.numpy.type(arg))
        else:
            values.append(Memory(np.atleast_1d(arg), f"`{parameter.name}`"))
            launch.tensors[parameter.name] = arg
            launch.extents |= {
                name: size for name, size in zip(parameter.shape, arg.shape, strict=True) if isinstance(name, str)
            }
    body = prepare(kernel.body)
    waiting: list[tuple[Cta, Running, Wait]] = []

    def advance(cta: Cta, running: Running) -> None:
        if wait := next(running, None):
            waiting.append((cta, running, wait))

    with np.errstate(all="ignore"):
        for block in itertools.product(*map(range, launch.grid[::-1])):
            sent: list[list[Any]] = [[] for _ in range(spread)]
            for rank in range(spread):
                cta = Cta(launch, block[::-1], rank, sent)
                advance(cta, body(cta, values))
        idle_rounds = 0
        while waiting:
            changes, resumed = launch.changes, list(waiting)
            waiting.clear()
            for cta, running, _ in resumed:
                advance(cta, running)
            is_idle = changes == launch.changes and len(waiting) == len(resumed)
            idle_rounds = idle_rounds + 1 if is_idle and all(wait.is_stuck for _, _, wait in waiting) else 0
            if idle_rounds > 1:
                cta, _, wait = waiting[0]
                raise cta.fault(wait.op, "deadlock: nothing that still runs can end this wait")
    return launch.watch.warnings
