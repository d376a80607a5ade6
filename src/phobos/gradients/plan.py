"""What a derivation gives: source, and how to launch it. It is plain data, which the disk cache can hold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from phobos.frozen import frozen
from phobos.intmath import truncated_div

# A number, a name, or an operator and its operands, as in ("cdiv", "M", 128)
Size = int | str | tuple[Any, ...]


@frozen
class Step:
    """One launch."""

    kernel: str
    inputs: tuple[str, ...]  # tensors and scalars, in the parameters' order
    outputs: tuple[str, ...]  # the parameters after those
    pins: tuple[str, ...]  # the extents that no input has
    grid: tuple[Size, ...]  # over its extents and constants, and the scalars below
    grid_scalars: tuple[str, ...]


@frozen
class Derivation:
    """Tensors and scalars go by their names in `source`. The forward kernel's parameters keep theirs."""

    source: str
    forward: Step | None  # None if nothing must be saved, so that the kernel itself serves
    backward: tuple[Step, ...]
    pins: dict[str, int]  # the tuned names that the forward kernel has no choice of
    cotangents: dict[str, str]  # by output
    gradients: dict[str, str]  # by input
    tensors: dict[str, tuple[str, tuple[Size, ...]]]  # the element type and the shape of each that a step writes
    extents: dict[str, Size]  # that the launcher works out from the others
    given_grid: tuple[str, ...]  # the scalars for the sizes of the caller's grid

    # It holds for a call that has this grid, at the first tuned values,
    grid: tuple[Size, ...]
    # whose CTAs take each combination of these coordinates once (each is paired with its count),
    coordinates: tuple[tuple[Size, Size], ...]
    # and in which none of these is negative.
    assumed: tuple[Size, ...]

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> Derivation:
        def step(fields: Mapping[str, Any]) -> Step:
            return Step(**_with_tuples(fields))

        forward, backward = entry["forward"] and step(entry["forward"]), tuple(map(step, entry["backward"]))
        return Derivation(**_with_tuples(entry) | {"forward": forward, "backward": backward})


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def block_name(axis: int) -> str:
    """In a coordinate."""
    return f"ctx.block[{axis}]"


def _quotient(a: Any, b: Any) -> Any:
    return truncated_div(a, b) if b else 0


OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "cdiv": lambda a, b: _quotient(a + b - 1, b),
    "min": min,
    "max": max,
}


def value_of(size: Size, values: Mapping[str, Any], operators: Mapping[str, Callable[..., Any]] = OPERATORS) -> Any:
    """The values may be a tracer's symbolic sizes."""
    if isinstance(size, tuple):
        return operators[size[0]](*[value_of(arg, values, operators) for arg in size[1:]])
    return values[size] if isinstance(size, str) else size
