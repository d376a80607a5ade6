"""Matches the arguments of a call to a kernel's parameters, and checks them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phobos.contract import Parameter, Requirement, evaluate
from phobos.diagnostics import LaunchError
from phobos.dtypes import DType, saturated
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.tensor import Tensor, regions
from phobos.syntax import Header
from phobos.target import MAX_EXTENT

Number = int | float

_MISPLACED = {
    "grid": "index the kernel with its grid, as in `kernel[8, 4](...)`, or give `grid=` to `prepare`",
    **{name: f"a plan takes `{name}=` when it is prepared" for name in ("pins", "device")},
}


@dataclass(frozen=True)
class Call:
    """Arguments that have the right types and ranks, and lie on one device."""

    tensors: dict[str, Tensor]
    scalars: dict[str, Number]  # as `scalar_converter` gives them
    types: dict[str, str]  # the names of `@types` that the tensors bind
    order: tuple[str, ...]  # the parameters' names
    ordinal: int | None  # the GPU that holds the tensors
    stream: int

    @property
    def values(self) -> list[Number]:
        """What may change between two launches of one layout: an address or a number for each parameter."""
        return [self.tensors[name].address if name in self.tensors else self.scalars[name] for name in self.order]

    @property
    def layout(self) -> tuple[Any, ...]:
        """Calls with equal layouts differ in nothing but their `values` and streams."""
        tensors = self.tensors
        return (
            *((t.dtype.name, t.shape, t.strides, t.ordinal, t.writable, t.address & 15) for t in tensors.values()),
            *(
                tuple((name, tensors[name].address - region.low) for name in region.names)
                for region in regions(tensors)
                if len(region.names) > 1
            ),
            all(map(fits_narrow_index, self.scalars.values())),
        )

    def detached(self) -> Call:
        """The same numbers, keeping no argument alive."""
        return replace(self, tensors={name: tensor._replace(owner=None) for name, tensor in self.tensors.items()})

    def moved(self, addresses: Mapping[str, int], ordinal: int | None) -> Call:
        tensors = {
            name: tensor._replace(address=addresses.get(name, tensor.address), ordinal=ordinal)
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors, ordinal=ordinal)


def fits_narrow_index(value: Number) -> bool:
    return type(value) is float or -(2**31) <= value < 2**31


def in_order(kernel: str, names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """One argument for each of the parameters."""
    signature = f"`{kernel}({', '.join(names)})`"
    if len(args) > len(names):
        raise LaunchError(f"{signature} takes {len(names)} arguments, but got {len(args)}")
    for name in named:
        if name not in names:
            cure = _MISPLACED.get(name, "tuned names go in `pins={...}`")
            raise LaunchError(f"{signature} has no parameter `{name}`\nhelp: {cure}")
        if name in names[: len(args)]:
            raise LaunchError(f"{signature} got `{name}` twice")
    if missing := [name for name in names[len(args) :] if name not in named]:
        raise LaunchError(f"{signature} is missing {', '.join(f'`{name}`' for name in missing)}")
    return (*args, *(named[name] for name in names[len(args) :]))


def scalar_converter(name: str, dtype: DType) -> Callable[[Any], Number]:
    """Checks a scalar argument. The result is a Python number, which for a 16-bit or 8-bit float is its bits."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise LaunchError(f"`{name}` must be a number ({dtype}), but is of type {type(value).__name__}")
        return value

    if dtype.is_float:
        # Up to this size `struct` can pack a Python float as it is. It knows none of the narrow types.
        largest = {32: dtype.largest, 64: math.inf}.get(dtype.bits, -1)

        def to_float(value: Any) -> Number:
            if type(value) is float and abs(value) <= largest:
                return value
            try:
                with np.errstate(over="ignore"):
                    number = np.array(float(plain(value)))
                    rounded = saturated(number, dtype) if dtype.is_fp8 else number.astype(dtype.numpy)
            except (OverflowError, TypeError, ValueError):
                raise LaunchError(f"`{name}` is {value!r}, which is no {dtype}") from None
            return float(rounded) if dtype.bits >= 32 else int(rounded.view(f"u{dtype.bytes}"))

        return to_float

    low = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
    high = low + 2**dtype.bits - 1

    def to_integer(value: Any) -> Number:
        if type(value) is not int:
            value = plain(value)
            if not isinstance(value, numbers.Integral):
                raise LaunchError(f"`{name}` must be an integer ({dtype}), but is {value!r}")
            value = int(value)
        if not low <= value <= high:
            raise LaunchError(f"`{name}` is {value}, but {dtype} holds {low} to {high}")
        return value

    return to_integer


def scalar_format(dtype: DType) -> str:
    """The `struct` code that lays a converted scalar into a zero-extended 8-byte slot."""
    if dtype.is_float and dtype.bits >= 32:
        return "f4x" if dtype.bits == 32 else "d"
    return {8: "b7x", 16: "h6x", 32: "i4x", 64: "q"}[dtype.bits] if dtype.kind == "int" else "Q"


def scalar_value(number: Number, dtype: DType) -> Any:
    """The NumPy scalar that a converted one stands for."""
    if dtype.is_float and dtype.bits < 32:
        return np.array(number, f"u{dtype.bytes}").view(dtype.numpy)[()]
    return dtype.numpy.type(number)


def bind(header: Header, args: Sequence[Any], stream: Any = None) -> Call:
    given = {parameter.name: value for parameter, value in zip(header.parameters, args, strict=True)}
    handle = None if stream is None else interop.stream_handle(stream)
    tensors: dict[str, Tensor] = {}
    types: dict[str, DType] = {}
    # The stream is PyTorch's, or else another library's, and arrays that must be told it come last.
    for parameter in sorted(header.parameters, key=lambda parameter: _turn(given[parameter.name])):
        name, generic = parameter.name, parameter.type_name
        if parameter.shape is None:
            continue
        dtypes = [types[generic]] if generic in types else header.types[generic] if generic else [parameter.dtype]
        tensor = tensors[name] = interop.describe(name, given[name], dtypes, handle or 0)
        handle = tensor.stream if handle is None else handle
        if generic:
            types[generic] = tensor.dtype
        if len(tensor.shape) != len(parameter.shape):
            raise LaunchError(f"`{name}` must have the shape {_text(parameter.shape)}, but has {_text(tensor.shape)}")
    scalars = {
        parameter.name: scalar_converter(parameter.name, types.get(parameter.type_name or "", parameter.dtype))(value)
        for parameter, value in zip(header.parameters, args, strict=True)
        if parameter.shape is None
    }
    tensors = {name: tensors[name] for name in given if name in tensors}
    names = {name: dtype.name for name, dtype in types.items()}
    return Call(tensors, scalars, names, tuple(given), _common_device(tensors), handle or 0)


def _turn(value: Any) -> int:
    return 0 if interop.is_torch(value) else 2 if interop.needs_stream(value) else 1


def _text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _common_device(tensors: Mapping[str, Tensor]) -> int | None:
    places: dict[int | None, list[str]] = {}
    for name, tensor in tensors.items():
        places.setdefault(tensor.ordinal, []).append(f"`{name}`")
    if len(places) > 1:
        parts = [
            f"{', '.join(names)} on {'the host' if ordinal is None else f'cuda:{ordinal}'}"
            for ordinal, names in sorted(places.items(), key=lambda place: len(place[1]))
        ]
        raise LaunchError(f"the tensors are on different devices: {'; '.join(parts)}")
    return next(iter(places), None)


def extents_of(declared: Mapping[str, Sequence[int | str]], call: Call) -> dict[str, int]:
    """The value of each named extent, given the shape that each tensor is declared with."""
    extents: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, tensor in call.tensors.items():
        for axis, (wanted, size) in enumerate(zip(declared[name], tensor.shape, strict=True)):
            place = f"axis {axis} of `{name}`"
            if isinstance(wanted, int):
                if size != wanted:
                    raise LaunchError(f"{place} must have size {wanted}, but the shape is {_text(tensor.shape)}")
            elif extents.setdefault(wanted, size) != size:
                raise LaunchError(f"`{wanted}` is {extents[wanted]} in {sources[wanted]}, but {size} in {place}")
            else:
                sources.setdefault(wanted, place)
    return extents


def _check_aligned(extents: Mapping[str, int], aligned: Mapping[str, int]) -> None:
    for name, multiple in aligned.items():
        if extents.get(name, 0) % multiple:
            raise LaunchError(f"`{name}` is {extents[name]}, but `@aligned` promises a multiple of {multiple}")


def check_header(call: Call, header: Header) -> dict[str, int]:
    """Refuses sizes that the header rules out, and returns the extents."""
    extents = extents_of({parameter.name: parameter.shape or () for parameter in header.parameters}, call)
    _check_aligned(extents, header.aligned)
    return extents


def check_against(
    call: Call, parameters: Sequence[Parameter], aligned: Mapping[str, int], sizes: Sequence[Requirement]
) -> None:
    """Refuses a call that a checked kernel cannot take."""
    extents = extents_of({p["name"]: p.get("shape", ()) for p in parameters}, call)
    _check_aligned(extents, aligned)
    for name, extent in extents.items():
        if extent > MAX_EXTENT:
            raise LaunchError(f"the extent `{name}` is {extent:,}, and the limit is {MAX_EXTENT:,}")
    for requirement in sizes:
        given, wanted = (
            evaluate(formula, lambda _, name, axis: call.tensors[name].shape[axis])
            for formula in (requirement["given"], requirement["wanted"])
        )
        if given != wanted:
            raise LaunchError(requirement["message"].replace("{given}", str(given)).replace("{wanted}", str(wanted)))
    for parameter in parameters:
        name = parameter["name"]
        if parameter.get("written") and not call.tensors[name].writable:
            raise LaunchError(f"the kernel writes `{name}`, but that array is read-only")
