"""`phobos.vjp`: a call, and the function that takes its cotangents to its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.grid import GridSpec, given_grid
from phobos.runtime.compile.build import Constants
from phobos.runtime.gradients.calls import Itself, run_now
from phobos.runtime.gradients.passes import passes_of
from phobos.runtime.kernel import Kernel
from phobos.runtime.launch import recording
from phobos.runtime.launch.path import Pins
from phobos.runtime.matching import Matched, checked_sizes, match


def kernel_and_grid(given: Any, what: str) -> tuple[Kernel, GridSpec]:
    """Takes a kernel, or `kernel[grid]`, apart."""
    kernel, grid = given, None
    if isinstance(given, functools.partial) and len(given.args) == 1:
        kernel, grid = getattr(given.func, "__self__", None), given.args[0]
    if not isinstance(kernel, Kernel):
        raise LaunchError(f"`{what}` takes a kernel, or `kernel[grid]`, not {given!r}")
    return kernel, given_grid(grid)


def matched_call(kernel: Kernel, args: Sequence[Any], named: dict[str, Any], pins: Pins) -> tuple[Matched, Constants]:
    """Takes the keywords that name constants out of `named`."""
    variants = kernel._current
    constants, sizes = variants.split_pins(kernel._take_constants(named, pins))
    matched = match(variants, (*args, *named.values()), tuple(named), constants, checked_sizes(sizes))
    matched.read_inputs()
    return matched, constants


def vjp(
    kernel: Any,
    /,
    *args: Any,
    wrt: str | Sequence[str] | None = None,
    pins: Pins = None,
    device: str | None = None,
    **named: Any,
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Calls the kernel, and gives its outputs and a pullback.

    `pullback(*cotangents)` takes one for each output, and gives a tuple of gradients in the order of `wrt`. By default
    that is every input of floats.
    """
    _refuse_in_graph()
    own, grid = kernel_and_grid(kernel, "phobos.vjp")
    names = (wrt,) if isinstance(wrt, str) else wrt
    if names is not None and not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
        raise LaunchError(f"`wrt` must list names of tensors, but is {wrt!r}")
    named = {name: _detached(value) for name, value in named.items()}
    matched, constants = matched_call(own, [*map(_detached, args)], named, pins)
    itself, runner = Itself(own, matched, constants, grid, device), run_now
    if any(map(interop.is_jax, matched.values.values())):
        from phobos.runtime.gradients.jax_calls import run_with_jax as runner
    passes = passes_of(itself, names)
    outputs, kept = passes.forward([matched.values[name] for name in itself.inputs], runner)
    floats = [name for name, output in matched.outputs.items() if output.dtype.is_float]

    def pullback(*cotangents: Any) -> tuple[Any, ...]:
        _refuse_in_graph()
        if len(cotangents) not in (len(outputs), len(floats)):
            raise LaunchError(
                f"the pullback takes a cotangent for each of {', '.join(floats)}, but got {len(cotangents)}"
            )
        given = dict(zip(itself.outputs if len(cotangents) == len(outputs) else floats, cotangents, strict=True))
        for name in floats:
            wanted, shape = matched.outputs[name].shape, getattr(given[name], "shape", None)
            if shape is None or tuple(shape) != wanted:
                found = f"has {list(shape)}" if shape is not None else f"is {given[name]!r}"
                raise LaunchError(f"the cotangent of `{name}` must have its shape, {list(wanted)}, but {found}")
        gradients = passes.backward(kept, [_detached(given.get(name)) for name in itself.outputs], runner)
        return tuple(gradients[name] for name in (passes.wanted if names is None else names))

    return outputs[0] if len(outputs) == 1 else outputs, pullback


def _refuse_in_graph() -> None:
    """The passes also clear and convert arrays, which a replay would leave out."""
    if recording.current():
        cure = "record the kernels that `phobos grad` prints"
        raise LaunchError(f"a graph cannot record `phobos.vjp` or its pullback\nhelp: {cure}")


def _detached(value: Any) -> Any:
    return value.detach() if interop.is_torch(value) else value
