"""Kernels as PyTorch operators."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.kernel import Kernel
from phobos.runtime.matching import checked_sizes

try:
    from phobos.runtime.launch.operators import OperatorSpec, operator_of
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("`phobos.torch` needs PyTorch; `pip install torch` brings it", name="torch") from error


def op(
    kernel: Kernel, grid: GridSpec = None, *, pins: Mapping[str, int | str] | None = None, returns: Collection[str] = ()
) -> Any:
    """Registers the kernel as an operator that `torch.compile` traces.

    It takes the kernel's arguments but for the outputs that `returns` names, which it allocates and returns.
    """
    if not isinstance(kernel, Kernel):
        raise LaunchError(f"`phobos.torch.op` takes a kernel, not {kernel!r}")
    variants = kernel._current
    constants, sizes = variants.split_pins(pins)
    names = [returns] if isinstance(returns, str) else returns
    if not isinstance(names, Collection):
        raise LaunchError(f"`returns` must list names of outputs, but is {returns!r}")
    for name in names:
        if name not in variants.possibly_written(constants):
            raise LaunchError(f"`returns` names `{name}`, which is no tensor that `{kernel.name}` writes")
    outputs = tuple(name for name in variants.parameters if name in names)
    return operator_of(kernel, OperatorSpec(grid, constants, checked_sizes(sizes), returns=outputs))
