"""What `torch.compile` sees of a call of a bare kernel. This is imported only while it traces one.

A call that returns its outputs becomes one node, which Dynamo does not look into. PyTorch then runs that node on fake
tensors, and so reaches the kernel's operator as any other tracer does. Any other call runs at a graph break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from phobos.runtime.launch import registry

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_grid_functions: dict[str, Callable[..., Any]] = {}


def trace_call(launchable: Any, grid: Any, args: tuple[Any, ...], named: dict[str, Any], **options: Any) -> Any:
    """`options` are `pins`, `device` and `stream`."""
    is_plain = options["stream"] is None
    for value in (*args, *named.values()):
        is_plain = is_plain and isinstance(value, (torch.Tensor, *_NUMBERS))
    named = {**named, **{name: value for name, value in options.items() if value is not None}}
    if is_plain and _leaves_out_outputs(launchable._token, len(args), tuple(named)):
        return _call_in_graph(launchable._token, _grid_token(grid) if callable(grid) else grid, args, named)
    return launch_outside_graph_or_use_phobos_torch_op(launchable, grid, args, named)


@torch.compiler.assume_constant_result
def _leaves_out_outputs(token: str, positional: int, keywords: tuple[str, ...]) -> bool:
    launchable = registry.find(token)
    if launchable._refresh:
        launchable._refresh()
    parameters = launchable._variants.parameters
    options = ("pins", "device")
    return positional + sum(name in parameters and name not in options for name in keywords) < len(parameters)


@torch.compiler.assume_constant_result
def _grid_token(function: Callable[..., Any]) -> str:
    """A graph cannot hold a function."""
    token = f"grid#{id(function)}"
    _grid_functions[token] = function
    return token


@torch.compiler.allow_in_graph
def _call_in_graph(token: str, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return _call(registry.find(token), _grid_functions[grid] if isinstance(grid, str) else grid, args, named)


@torch.compiler.disable
def launch_outside_graph_or_use_phobos_torch_op(launchable: Any, grid: Any, args: Any, named: Any) -> Any:
    """Its name is all that PyTorch's report of the graph break shows."""
    return _call(launchable, grid, args, named)


def _call(launchable: Any, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return (launchable if grid is None else launchable[grid])(*args, **named)
