"""Registers kernels as PyTorch operators, for `phobos.torch.op` and for a kernel that is called under a tracer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from phobos.diagnostics import LaunchError
from phobos.runtime import forks
from phobos.runtime.compile import build
from phobos.runtime.compile.variants import GridSpec, Variants
from phobos.runtime.kernel import Kernel

_SCALAR_TYPES = {"float": "float", "int": "SymInt", "uint": "SymInt", "bool": "bool"}

_operators: dict[str, list[tuple[Any, Any]]] = {}  # by their names' stem, each with its grid, pins and device
_registering = forks.lock()


def operator_of(
    unit: build.Unit, name: str, grid: GridSpec, pins: Mapping[str, Any] | None, device: str | None = None
) -> Any:
    fixed = Variants(unit, name).checked_pins(pins)
    # The name follows the program, so that PyTorch's caches never mistake one kernel for another.
    stem = f"{name}_{unit.meaning[:8]}"
    with _registering:
        known = _operators.setdefault(stem, [])
        for settings, operator in known:
            if settings == (grid, fixed, device):
                return operator
        # A kernel of its own, since which arguments are written must not change under PyTorch.
        operator = _register(f"{stem}_{len(known)}" if known else stem, Kernel(unit, name), grid, fixed, device)
        known.append(((grid, fixed, device), operator))
    return operator


def launch_traced(
    variants: Variants, args: Sequence[Any], grid: GridSpec, pins: Mapping[str, Any], device: str | None, stream: Any
) -> None:
    """A tracer sees only operators, so a launch of any other kind would be missing from its graph."""
    if stream is not None:
        raise LaunchError(
            f"PyTorch is tracing this call of `{variants.name}`, and its graph cannot hold `stream=`\n"
            "help: leave it out, and the kernel runs on the stream that is current when the graph does"
        )
    for parameter, value in zip(variants.definition.parameters, args, strict=True):
        if parameter.type.kind == "tensor" and not isinstance(value, torch.Tensor):
            raise LaunchError(
                f"PyTorch is tracing this call of `{variants.name}`, "
                f"and its graph cannot hold `{parameter.name}`, which is of type {type(value).__name__}\n"
                "help: make it a tensor first, with `torch.from_dlpack`"
            )
    plain = [value.item() if isinstance(value, np.generic | np.ndarray) else value for value in args]
    operator_of(variants.unit, variants.name, grid, pins, device)(*plain)


def _register(name: str, kernel: Kernel, grid: GridSpec, pins: dict[str, Any], device: str | None) -> Any:
    written, launch = _written(kernel.unit, kernel.name, pins), kernel[grid]
    declarations, mutated = [], []
    for position, parameter in enumerate(kernel.header.parameters):
        word = parameter.name if _is_legal(parameter.name) else f"argument{position}"
        kind = _SCALAR_TYPES[parameter.dtype.kind] if parameter.shape is None else "Tensor"
        if parameter.name in written:
            kind = f"Tensor(a{position}!)"
            mutated.append(word)
        declarations.append(f"{kind} {word}")

    def run(*args: Any) -> None:
        launch(*args, pins=pins, device=device)

    schema = f"({', '.join(declarations)}) -> ()"
    operator = torch.library.custom_op(f"phobos::{name}", run, mutates_args=mutated, schema=schema)
    operator.register_fake(lambda *args: None)
    return operator


def _written(unit: build.Unit, name: str, pins: dict[str, Any]) -> set[str]:
    """What any variant may write. Which one runs depends on the arguments, and none are at hand."""
    header = Variants(unit, name).signature(pins)
    open_names = (header.tuned.keys() | header.types.keys()) - pins.keys()
    if not open_names and isinstance(summary := build.summarize(unit, name, pins, None, False), build.Summary):
        return set(summary.written)
    return unit.possibly_written(name, {key: value for key, value in header.constants.items() if key not in open_names})


def _is_legal(name: str) -> bool:
    """A schema reserves the words of TorchScript, and PyTorch treats some other names specially."""
    try:
        torch._C.parse_schema(f"phobos::test(Tensor {name}) -> ()")
    except (RuntimeError, UnicodeError):
        return False
    return name.isascii() and not name.startswith(("_", "argument")) and name != "self"
