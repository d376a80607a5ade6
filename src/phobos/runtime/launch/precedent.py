"""Binds a call with new shapes by the example of an earlier one, as a server needs for each new batch size.

The earlier call has settled which argument is which, the device, the variant and the form of the guard. If the new one
has the same kinds of arrays and the same specialization, only the bound launch is left to make. Nothing here refuses
a call: at any doubt it takes the general path, which has the messages.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.call import Call, declared_shapes, extents_of
from phobos.runtime.arguments.grid import GridSpec, is_fixed
from phobos.runtime.arguments.outputs import Allocator, allocator, output_of
from phobos.runtime.arguments.scalars import scalar_converter
from phobos.runtime.arguments.tensor import Tensor, dense_strides, significant_strides
from phobos.runtime.compile import specialization
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import Variants
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.guards import Form, GuardedLaunch, frozen, guarded_launch
from phobos.runtime.matching import Matched

_FAR_APART = 1 << 56  # stands for the addresses of outputs that are not allocated yet


def kinds_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """What a precedent must share with a call: each array's type, and the earlier argument that it is, if any."""
    kinds: list[Any] = []
    places: dict[int, int] = {}
    for value in args:
        if interop.library_of(value.__class__).is_plain:
            place = places.setdefault(id(value), len(kinds))
            kinds.append((value.__class__, value.dtype, getattr(value, "requires_grad", False), place))
        else:
            kinds.append(None)
    return tuple(kinds)


def _options(settings: tuple[Any, ...] | None, grid: GridSpec) -> tuple[Any, ...]:
    """The settings without the sizes of the grid, which may follow the shapes."""
    return grid is None, is_fixed(grid), callable(grid), settings and settings[1:]


class Precedent:
    """For calls with one `kinds_of` and the same options."""

    def __init__(
        self, variants: Variants, constants: Constants, matched: Matched, call: Call, settings: Any, grid: GridSpec
    ) -> None:
        self._options = _options(frozen(settings), grid)
        self._variants, self._constants, self._call = variants, constants, call
        self._header, self._types = matched.binder.header, matched.binder.types
        self._names, self._sizes, self._first = matched.names, matched.sizes, matched.first
        self._outputs = list(matched.outputs)
        self._given_shapes = {
            name: shape for name, shape in declared_shapes(self._header).items() if name in self._names
        }
        self._converters = {
            p.name: scalar_converter(p.name, self._types.get(p.type_name or "", p.dtype))
            for p in self._header.parameters
            if p.shape is None
        }
        self._examples: dict[tuple[Any, ...], tuple[Form, BoundLaunch]] = {}

    def serves(self, settings: Any, grid: GridSpec, call: Call) -> bool:
        return _options(settings, grid) == self._options and call.ordinal == self._call.ordinal

    def _key(self, call: Call) -> tuple[Any, ...]:
        return *specialization.key_of(call), *self._variants.divisors(call, self._constants).values()

    def add(self, form: Form, bound: BoundLaunch) -> None:
        self._examples[self._key(bound.call)] = form, bound

    def follow(self, args: Sequence[Any], settings: Any, grid: GridSpec) -> GuardedLaunch | None:
        """A launch for the layout of these arguments, which have this precedent's kinds."""
        if _options(settings, grid) != self._options or interop.is_traced(args):
            return None
        arguments = dict(zip(self._names, args, strict=True))
        allocators: dict[str, Allocator] = {}
        try:
            call = self._read(arguments, allocators)
            if call is None or (found := self._examples.get(self._key(call))) is None:
                return None
            form, example = found
            if not example.variant.fits(call):
                return None
            call.release()
            return guarded_launch(form, arguments, allocators, settings, grid, example.like(call))
        except LaunchError:
            return None

    def _read(self, arguments: dict[str, Any], allocators: dict[str, Allocator]) -> Call | None:
        known = self._call
        tensors, scalars = dict(known.tensors), {}
        for name, value in arguments.items():
            if name in self._converters:
                scalars[name] = self._converters[name](value)
                continue
            if name not in known.tensors:  # an optional tensor, which was None
                if value is not None:
                    return None
                continue
            before = known.tensors[name]
            tensors[name] = tensor = interop.describe(name, value, (before.dtype,))
            if tensor.ordinal != before.ordinal or len(tensor.shape) != len(before.shape):
                return None
        if self._outputs or self._sizes:
            extents = extents_of(self._given_shapes, tensors)
            if self._sizes and any(extents.setdefault(name, size) != size for name, size in self._sizes.items()):
                return None
            for number, name in enumerate(self._outputs, 1):
                shape, dtype = output = output_of(self._header, name, extents, self._types)
                allocators[name] = allocator(name, output, arguments[self._first or ""], known.ordinal)
                strides = significant_strides(shape, dense_strides(shape))
                tensors[name] = Tensor(number * _FAR_APART, shape, strides, dtype, known.ordinal)
        return Call(tensors, scalars, known.types, known.order, known.ordinal, 0)
