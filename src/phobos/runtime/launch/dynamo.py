"""What `torch.compile` sees of a call of a bare kernel. This is imported only while it traces one.

A call that returns its outputs becomes one node, which Dynamo does not look into. PyTorch then runs that node on fake
tensors, and so reaches the kernel's operator as any other tracer does. Any other call runs at a graph break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from phobos.runtime.arguments import interop
from phobos.runtime.arguments.grid import GridTable, padded
from phobos.runtime.launch import registry
from phobos.runtime.matching import match

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_grid_functions: dict[str, Callable[..., Any]] = {}


def trace_call(launchable: Any, grid: Any, args: tuple[Any, ...], named: dict[str, Any], **options: Any) -> Any:
    """`options` are `pins`, `device` and `stream`."""
    is_plain = options["stream"] is None
    for value in (*args, *named.values()):
        is_plain = is_plain and (value is None or isinstance(value, (torch.Tensor, *_NUMBERS)))
    named = {**named, **{name: value for name, value in options.items() if value is not None}}
    token = launchable._token
    if not (is_plain and _leaves_out_outputs(token, len(args), tuple(named))):
        return launch_outside_graph_or_use_phobos_torch_op(launchable, grid, args, named)
    if hasattr(grid, "__code__") and grid.__code__.co_freevars:
        grid = _tabulate(token, grid, args, named)
    elif callable(grid):
        grid = _grid_token(grid)
    return _call_in_graph(token, grid, args, named)


def _tabulate(token: str, function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `GridTable`. A closure may hold sizes of this trace, so it is evaluated now."""
    declared, extents = _names(token)
    given = {**named.get("pins", {}), **named}
    constants, combinations = _constants(token, tuple((name, given[name]) for name in declared if name in given))
    meta = dict(constants)
    for name, probe in zip(extents, _extents_in_graph(token, args, named), strict=True):
        meta[name] = probe.shape[0]
    sizes = [size for pins in combinations for size in padded(function({**meta, **dict(pins)}))]
    return {"combinations": combinations, "sizes": sizes}


@torch.compiler.assume_constant_result
def _names(token: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    variants = registry.find(token)._variants
    return tuple(variants.declared_names), tuple(variants.extent_names)


@torch.compiler.assume_constant_result
def _constants(token: str, pins: tuple[tuple[str, Any], ...]) -> tuple[Any, ...]:
    """The items of the first values, and those of each combination of tuned values."""
    variants, fixed = registry.find(token)._variants, dict(pins)
    combinations = tuple(tuple(values.items()) for values in variants.combinations(fixed))
    return tuple(variants.signature(fixed).constants.items()), combinations


@torch.compiler.allow_in_graph
def _extents_in_graph(token: str, args: tuple[Any, ...], named: dict[str, Any]) -> list[torch.Tensor]:
    """Each extent as the size of a tensor with no memory, since a node must give tensors."""
    kernel, named = registry.find(token), {name: value for name, value in named.items() if name != "device"}
    variants = kernel._variants
    constants, sizes = variants.split_pins(kernel._take_constants(named, named.pop("pins", None)))
    matched = match(variants, (*args, *named.values()), tuple(named), constants, sizes, None, interop.describe_traced)
    extents = matched.read_inputs()
    return [torch.empty(extents.get(name, 0), device="meta") for name in variants.extent_names]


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
    if isinstance(grid, dict):
        combinations = tuple(tuple(map(tuple, pins)) for pins in grid["combinations"])
        grid = GridTable(combinations, tuple(grid["sizes"]))
    elif isinstance(grid, str):
        grid = _grid_functions[grid]
    return _call(registry.find(token), grid, args, named)


@torch.compiler.disable
def launch_outside_graph_or_use_phobos_torch_op(launchable: Any, grid: Any, args: Any, named: Any) -> Any:
    """Its name is all that PyTorch's report of the graph break shows."""
    return _call(launchable, grid, args, named)


def _call(launchable: Any, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return (launchable if grid is None else launchable[grid])(*args, **named)
