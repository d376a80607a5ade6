"""Kernels as PyTorch operators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime.compile.variants import GridSpec
from phobos.runtime.kernel import Kernel

try:
    from phobos.runtime.launch.operators import operator_of
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("`phobos.torch` needs PyTorch; `pip install torch` brings it", name="torch") from error


def op(kernel: Kernel, grid: GridSpec = None, *, pins: Mapping[str, int] | None = None) -> Any:
    """Registers the kernel as an operator that `torch.compile` traces. It takes the kernel's arguments.

    Like the kernel, the operator writes its outputs in place and returns nothing.
    """
    if not isinstance(kernel, Kernel):
        raise LaunchError(f"`phobos.torch.op` takes a kernel, not {kernel!r}")
    return operator_of(kernel.unit, kernel.name, grid, pins)
