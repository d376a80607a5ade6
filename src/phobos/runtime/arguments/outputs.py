"""Allocates the outputs that a call leaves out, in the library and on the device of its first tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from phobos.diagnostics import LaunchError
from phobos.dtypes import DType
from phobos.limits import MAX_EXTENT
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.array import DeviceArray
from phobos.syntax import Header, sizes

# Takes the call's `stream=`, and gives a dense array with undefined contents.
Allocator = Callable[[Any], Any]


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


def output_of(header: Header, name: str, extents: Mapping[str, int], types: Mapping[str, DType]) -> Output:
    """The shape and the type of an output, from the extents and the types that the inputs and the pins give."""
    parameter = next(parameter for parameter in header.parameters if parameter.name == name)
    declared, type_name = parameter.shape or (), parameter.type_name
    shape = tuple([size if isinstance(size, int) else _size_of(header, name, size, extents) for size in declared])
    if type_name and type_name not in types and len(header.types[type_name]) > 1:
        raise LaunchError(
            f"cannot allocate `{name}`: no input has its element type `{type_name}`\n"
            f'help: give it as in `pins={{"{type_name}": "f32"}}`, or pass `{name}`'
        )
    return Output(shape, types.get(type_name or "", parameter.dtype))


def _size_of(header: Header, output: str, size: str, extents: Mapping[str, int]) -> int:
    if size in extents:
        return extents[size]
    formula = header.formulas.get(size, ["extent", size])
    for extent in sizes.extents_in(formula):
        if extent not in extents:
            raise LaunchError(
                f"cannot allocate `{output}`: no input has its extent `{extent}`\n"
                f'help: give it as in `pins={{"{extent}": 1024}}`, or pass `{output}`'
            )
    found: int = sizes.value_of(formula, extents)
    if found < 0:
        raise LaunchError(f"cannot allocate `{output}`: its size `{size}` is {found}")
    if isinstance(found, int) and found > MAX_EXTENT:  # comparing one of PyTorch's symbols would add a guard
        raise LaunchError(f"cannot allocate `{output}`: its size `{size}` is {found:,}, beyond {MAX_EXTENT:,}")
    return found


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy.name)


def allocator(name: str, output: Output, first: Any, ordinal: int | None) -> Allocator:
    """`first` is the call's first tensor, if it has one, and `ordinal` is the GPU that holds it."""
    shape, dtype = output
    if interop.is_torch(first):
        return _torch_allocator(shape, torch_dtype(dtype), first.device)
    if interop.library_of(first.__class__).name == "cupy":
        return _cupy_allocator(shape, dtype.numpy, ordinal)
    if interop.is_jax(first) and sys.modules["jax"].dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
        raise LaunchError(
            f"`{name}` holds {dtype}, which JAX would cut to 32 bits\n"
            'help: allow 64 bits with `jax.config.update("jax_enable_x64", True)`'
        )
    if ordinal is None:
        return lambda stream: np.empty(shape, dtype.numpy)
    return lambda stream: DeviceArray(shape, dtype, ordinal)


# The caching allocators of PyTorch and CuPy reuse memory in the order of the stream for which they gave it out.
# So an output is allocated for the stream that writes it.


def _torch_allocator(shape: tuple[int, ...], dtype: Any, device: Any) -> Allocator:
    torch = sys.modules["torch"]
    empty = torch.empty

    def allocate(stream: Any) -> Any:
        if stream is None or device.type != "cuda":
            return empty(size=shape, dtype=dtype, device=device)
        handle = interop.stream_handle(stream)
        is_default = handle in (0, 1)
        theirs = torch.cuda.default_stream(device) if is_default else torch.cuda.ExternalStream(handle, device)
        with torch.cuda.stream(theirs):
            return empty(size=shape, dtype=dtype, device=device)

    return allocate


def _cupy_allocator(shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int | None) -> Allocator:
    cupy = sys.modules["cupy"]

    def allocate(stream: Any) -> Any:
        with cupy.cuda.Device(ordinal):
            if stream is None:
                return cupy.empty(shape, dtype)
            with cupy.cuda.ExternalStream(interop.stream_handle(stream)):
                return cupy.empty(shape, dtype)

    return allocate


def as_result(array: Any, first: Any) -> Any:
    """An output once it is written. JAX's arrays cannot be written, so theirs become JAX's only now."""
    if not interop.is_jax(first):
        return array
    jax = sys.modules["jax"]
    if isinstance(array, DeviceArray):
        return jax.numpy.from_dlpack(array)
    return jax.device_put(array, first.device)
