"""Reads the arguments of a call, and checks them against a kernel's parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from phobos.contract import Formula, Parameter, Requirement, evaluate
from phobos.diagnostics import LaunchError
from phobos.dtypes import DType
from phobos.limits import MAX_EXTENT
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.grid import Grid
from phobos.runtime.arguments.scalars import Number, fits_narrow_index, scalar_converter
from phobos.runtime.arguments.tensor import Tensor, regions
from phobos.syntax import Header
from phobos.syntax.headers import ABSENT

# Turns an array into a `Tensor`, as `interop.describe` does.
Describe = Callable[[str, Any, Sequence[DType], int], Tensor]


class Call(NamedTuple):
    """Arguments that have the right types and ranks, and lie on one device."""

    tensors: dict[str, Tensor]
    scalars: dict[str, Number]  # as `scalar_converter` gives them
    types: dict[str, str]  # the names of `@types` that the tensors bind, and `ABSENT` for each tensor that is None
    order: tuple[str, ...]  # the parameters' names, without those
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
            self.order,
        )

    def release(self) -> None:
        """From now on the call holds only numbers, and keeps no argument alive."""
        for tensor in self.tensors.values():
            tensor.owner = None

    def moved(self, addresses: Mapping[str, int], ordinal: int | None) -> Call:
        tensors = {
            name: replace(tensor, address=addresses.get(name, tensor.address), ordinal=ordinal)
            for name, tensor in self.tensors.items()
        }
        return self._replace(tensors=tensors, ordinal=ordinal)

    def evaluate(self, formula: Formula, grid: Grid | None = None, resident: Callable[[], int] | None = None) -> int:
        """A formula's value, from the tensors' sizes, and from the grid and the resident CTAs if those are given."""
        if isinstance(formula, int):
            return formula

        def leaf(kind: str, name: Any = None, axis: int = 0) -> int:
            if kind == "size":
                return self.tensors[name].shape[axis]
            if kind == "grid" and grid:
                return int(grid[name]) if name < len(grid) else 1
            assert kind == "resident" and resident, f"a {kind} is not known here"
            return resident()

        return int(evaluate(formula, leaf))


class Binder:
    """Makes a `Call`. The inputs can be read first, since their sizes give those of the outputs to allocate."""

    def __init__(self, header: Header, stream: Any = None, describe: Describe = interop.describe) -> None:
        self.header, self._describe = header, describe
        self.stream = None if stream is None else interop.stream_handle(stream)
        self.tensors: dict[str, Tensor] = {}
        self.types: dict[str, DType] = {}
        self.absent: list[str] = []  # the optional tensors that are None

    @property
    def constants(self) -> dict[str, str]:
        """What the arguments that have been read settle, as `Call.types` has it."""
        return {name: dtype.name for name, dtype in self.types.items()} | dict.fromkeys(self.absent, ABSENT)

    def read_tensors(self, arguments: Mapping[str, Any]) -> None:
        """Reads the tensors among the arguments that have not been read yet."""
        unread = []
        self.absent = [p.name for p in self.header.parameters if p.is_optional and arguments.get(p.name, p) is None]
        for position, parameter in enumerate(self.header.parameters):
            if parameter.name in self.absent:
                continue
            if parameter.shape is not None and parameter.name in arguments and parameter.name not in self.tensors:
                unread.append((interop.library_of(arguments[parameter.name].__class__).priority, position, parameter))
        # The first array that has a current stream names the launch's. Arrays that must be told it come last.
        for _, _, parameter in sorted(unread):
            name, type_name, declared = parameter.name, parameter.type_name, parameter.shape or ()
            if type_name is None:
                dtypes: Sequence[DType] = (parameter.dtype,)
            elif type_name in self.types:
                dtypes = (self.types[type_name],)
            else:
                dtypes = self.header.types[type_name]
            tensor = self._describe(name, arguments[name], dtypes, self.stream or 0)
            if len(tensor.shape) != len(declared):
                raise LaunchError(f"`{name}` must have the shape {_text(declared)}, but has {_text(tensor.shape)}")
            self.tensors[name] = tensor
            if type_name:
                self.types[type_name] = tensor.dtype
            if self.stream is None:
                self.stream = tensor.stream

    def call(self, arguments: Mapping[str, Any]) -> Call:
        """`arguments` has one for each parameter."""
        self.read_tensors(arguments)
        tensors, scalars, order = {}, {}, []
        for parameter in self.header.parameters:
            name = parameter.name
            if name in self.absent:
                continue
            order.append(name)
            if parameter.shape is None:
                dtype = self.types.get(parameter.type_name or "", parameter.dtype)
                scalars[name] = scalar_converter(name, dtype)(arguments[name])
            else:
                tensors[name] = self.tensors[name]
        return Call(tensors, scalars, self.constants, tuple(order), common_device(tensors), self.stream or 0)


def _text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def common_device(tensors: Mapping[str, Tensor]) -> int | None:
    """The GPU that holds all the tensors, or None for the host."""
    ordinals = {tensor.ordinal for tensor in tensors.values()}
    if len(ordinals) <= 1:
        return ordinals.pop() if ordinals else None
    places: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        place = "the host" if tensor.ordinal is None else f"cuda:{tensor.ordinal}"
        places.setdefault(place, []).append(f"`{name}`")
    rarest_first = sorted(places, key=lambda place: len(places[place]))
    parts = [f"{', '.join(places[place])} on {place}" for place in rarest_first]
    raise LaunchError(f"the tensors are on different devices: {'; '.join(parts)}")


def extents_of(declared: Mapping[str, Sequence[int | str]], tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The value of each named extent, given the shape that each tensor is declared with."""
    extents: dict[str, int] = {}
    for name, wanted_shape in declared.items():
        if name not in tensors:
            continue
        shape = tensors[name].shape
        for axis, wanted in enumerate(wanted_shape):
            size = shape[axis]
            if isinstance(wanted, int):
                if size != wanted:
                    raise LaunchError(
                        f"axis {axis} of `{name}` must have size {wanted}, but the shape is {_text(shape)}"
                    )
            elif wanted not in extents:
                extents[wanted] = size
            elif extents[wanted] != size:
                first = next(other for other in declared if other in tensors and wanted in declared[other])
                source = f"axis {declared[first].index(wanted)} of `{first}`"
                raise LaunchError(f"`{wanted}` is {extents[wanted]} in {source}, but {size} in axis {axis} of `{name}`")
    return extents


def declared_shapes(header: Header) -> dict[str, tuple[int | str, ...]]:
    return {parameter.name: parameter.shape for parameter in header.parameters if parameter.shape is not None}


def _check_aligned(extents: Mapping[str, int], aligned: Mapping[str, int]) -> None:
    for name, multiple in aligned.items():
        if extents.get(name, 0) % multiple:
            raise LaunchError(f"`{name}` is {extents[name]}, but `@aligned` promises a multiple of {multiple}")


def check_header(call: Call, header: Header) -> dict[str, int]:
    """Refuses sizes that the header rules out, and returns the extents."""
    extents = extents_of(declared_shapes(header), call.tensors)
    _check_aligned(extents, header.aligned)
    return extents


def check_against(
    call: Call, parameters: Sequence[Parameter], aligned: Mapping[str, int], sizes: Sequence[Requirement]
) -> None:
    """Refuses a call that a checked kernel cannot take."""
    extents = extents_of({p["name"]: p.get("shape", ()) for p in parameters}, call.tensors)
    if aligned:
        _check_aligned(extents, {name: multiple for name, multiple in aligned.items() if name.isidentifier()})
    for name, extent in extents.items():
        if extent > MAX_EXTENT:
            raise LaunchError(f"the extent `{name}` is {extent:,}, and the limit is {MAX_EXTENT:,}")
    for requirement in sizes:
        given, wanted = call.evaluate(requirement["given"]), call.evaluate(requirement["wanted"])
        if given != wanted:
            raise LaunchError(requirement["message"].replace("{given}", str(given)).replace("{wanted}", str(wanted)))
    for parameter in parameters:
        name = parameter["name"]
        if parameter.get("written") and not call.tensors[name].writable:
            raise LaunchError(f"the kernel writes `{name}`, but that array is read-only")
