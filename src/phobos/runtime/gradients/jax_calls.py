"""Launches a kernel on JAX's arrays, which cannot be written, and which under `jax.jit` do not exist yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from phobos.runtime.arguments.outputs import Output


class _Lent:
    """A buffer that XLA lends to a callback. Unlike JAX's arrays, an output among these may be written."""

    def __init__(self, buffer: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = buffer.__dlpack__, buffer.__dlpack_device__


def run_with_jax(
    launch: Callable[..., Any], inputs: Mapping[str, Any], given: Mapping[str, Any], new: Mapping[str, Output]
) -> dict[str, Any]:
    """A `Runner`. The kernel works in XLA's buffers, on its stream, unless a scalar must be read first."""
    outputs = {**given, **{name: jax.numpy.zeros(shape, dtype.numpy) for name, (shape, dtype) in new.items()}}
    arrays = {name: value for name, value in inputs.items() if isinstance(value, jax.Array)}
    fixed = {name: value for name, value in inputs.items() if name not in arrays}
    likes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in outputs.values()]

    def in_place(context: Any, written: list[Any], *buffers: Any) -> None:
        named = dict(zip([*arrays, *outputs], map(_Lent, [*buffers[: len(arrays)], *written]), strict=True))
        launch(**fixed, **named, stream=context.stream if jax.default_backend() == "gpu" else None)

    def on_host(*values: Any) -> list[Any]:
        named = dict(zip([*arrays, *outputs], map(np.array, values), strict=True))
        launch(**fixed, **named)
        return [named[name] for name in outputs]

    if all(value.ndim for value in arrays.values()):
        aliases = {len(arrays) + position: position for position in range(len(outputs))}
        call = buffer_callback(in_place, likes, input_output_aliases=aliases, vmap_method="sequential")
        results = call(*arrays.values(), *outputs.values())
    else:
        results = jax.pure_callback(on_host, likes, *arrays.values(), *outputs.values(), vmap_method="sequential")
    return dict(zip(outputs, results, strict=True))
