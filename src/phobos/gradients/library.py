"""The library's functions that stay calls while a kernel is differentiated, and the derivatives that it declares."""

from __future__ import annotations

import functools

from phobos.check import standard_library
from phobos.gradients import build
from phobos.gradients.nodes import Node
from phobos.syntax import tree

# These have no derivative. They stay calls for the reader's sake, and `uniform` for that of its 64-bit arguments.
PLAIN_CALLS = ("uniform", "randn", "hash32", "cdiv", "stop_gradient")


@functools.cache
def _slopes() -> dict[str, list[tree.FunctionDef]]:
    """For each function that declares them, its derivative by each parameter."""
    functions = standard_library().functions
    return {
        name: [functions[f"_{name}_by_{parameter}"] for parameter in function.parameters]
        for name, function in functions.items()
        if function.parameters and f"_{name}_by_{function.parameters[0]}" in functions
    }


@functools.cache
def _copies() -> dict[str, tree.FunctionDef]:
    return {_copy_name(name, at): slope for name, slopes in _slopes().items() for at, slope in enumerate(slopes)}


def _copy_name(name: str, position: int) -> str:
    parameter = standard_library().functions[name].parameters[position]
    return f"{name.lstrip('_')}_slope" + (f"_by_{parameter}" if position else "")


def has_slopes(name: str) -> bool:
    return name in _slopes()


def is_slope(name: str) -> bool:
    return name in _copies()


def slope(call: Node, position: int) -> Node | None:
    """The derivative by one argument. A private function's last operand is its value, which has none."""
    if position >= len(_slopes()[call.op]):
        return None
    given = dict(zip(standard_library().functions[call.op].parameters, call.args, strict=False))
    args = [given[parameter] for parameter in _slopes()[call.op][position].parameters]
    return build.apply(_copy_name(call.op, position), *args, dtype=call.dtype)


def definition_of(name: str) -> str:
    """Of a slope, as source."""
    function = _copies()[name]
    return function.span.source.line(function.span.line).replace(function.name, name, 1)
