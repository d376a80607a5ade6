"""Matches the arguments of a call to the kernel's parameters, and allocates the outputs that it leaves out.

Which tensors are outputs is known only of a checked kernel, and checking may need types and sizes from the arguments.
So a call with too few arguments is read in each way that leaves out only written tensors, until the kernel agrees:

    kernel step(X, State, Y, rate)       step(x, state, 0.1)
    leaving out Y:      X = x, State = state      the outputs are {Y}, so this is it
    leaving out State:  X = x, Y = state          not tried
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from phobos.diagnostics import CompileError, LaunchError
from phobos.limits import MAX_EXTENT
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.call import Binder, Call, Describe, common_device, declared_shapes, extents_of
from phobos.runtime.arguments.outputs import Allocator, Output, allocator, as_result, output_of
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import Variants
from phobos.syntax import tree

_MISPLACED = {
    "grid": "index the kernel with its grid, as in `kernel[8, 4](...)`, or give `grid=` to `prepare`",
    **{name: f"a plan takes `{name}=` when it is prepared" for name in ("pins", "device")},
}


class Matched:
    """The arguments of a call, by parameter. `names` has the parameter for each, in the order of the call."""

    def __init__(self, binder: Binder, names: Sequence[str], given: Sequence[Any], sizes: Mapping[str, Any]) -> None:
        self.binder, self.names, self.sizes = binder, names, sizes
        self.values = dict(zip(names, given, strict=True))
        self.outputs: dict[str, Output] = {}  # those that are left out, in the parameters' order
        self.allocators: dict[str, Allocator] = {}
        self.first: str | None = None  # the first tensor that is given, if outputs are left out

    def extents(self) -> dict[str, int]:
        """The extents of the tensors that have been read, and the pinned ones."""
        extents = extents_of(declared_shapes(self.binder.header), self.binder.tensors)
        for name, size in self.sizes.items():
            if extents.setdefault(name, size) != size:
                raise LaunchError(f"`{name}` is pinned to {size}, but the arguments make it {extents[name]}")
        return extents

    def read_inputs(self) -> dict[str, int]:
        """Returns the extents."""
        self.binder.read_tensors(self.values)
        return self.extents()

    def plan_outputs(self, left_out: Sequence[str], extents: Mapping[str, int], constants: Constants) -> None:
        """Works out the shape and the type of each, once the inputs are read."""
        binder, header = self.binder, self.binder.header
        pinned = {name: dtype for name, dtype in header.bound_types.items() if name in constants}
        self.outputs = {name: output_of(header, name, extents, pinned | binder.types) for name in left_out}
        self.first = next((p.name for p in header.parameters if p.name in binder.tensors), None)

    def call(self, stream: Any) -> Call:
        """Allocates the outputs, and reads all arguments."""
        if self.outputs:
            first, ordinal = self.values.get(self.first or ""), common_device(self.binder.tensors)
            for name, output in self.outputs.items():
                self.allocators[name] = allocator(name, output, first, ordinal)
                self.values[name] = self.allocators[name](stream)
        call = self.binder.call(self.values)
        if self.sizes:
            self.extents()
        return call

    def results(self) -> Any:
        """What the call returns: None, one array or a tuple."""
        if not self.outputs:
            return None
        first = self.values.get(self.first or "")
        arrays = [as_result(self.values[name], first) for name in self.outputs]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def checked_sizes(sizes: Mapping[str, Any]) -> dict[str, int]:
    """The pinned extents as integers, after checking them."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or not 0 <= operator.index(size) <= MAX_EXTENT:
            raise LaunchError(f"the extent `{name}` must be pinned to a size from 0 to {MAX_EXTENT:,}, not {size!r}")
    return {name: operator.index(size) for name, size in sizes.items()}


def match(
    variants: Variants,
    given: Sequence[Any],
    keywords: Sequence[str],
    constants: Constants,
    sizes: Mapping[str, Any],
    stream: Any = None,
    describe: Describe = interop.describe,
) -> Matched:
    """`keywords` name the last of the `given` arguments. `sizes` are the pinned extents."""
    header, positional = variants.signature(constants), len(given) - len(keywords)
    if not keywords and positional == len(variants.parameters):
        return Matched(Binder(header, stream, describe), variants.parameters, given, sizes)
    unnamed = _unnamed(variants, positional, keywords)
    if positional == len(unnamed):
        return Matched(Binder(header, stream, describe), (*unnamed, *keywords), given, sizes)

    errors, outputs = [], None
    for left_out in _ways_to_leave_out(variants, unnamed, given[:positional], constants):
        names = (*[name for name in unnamed if name not in left_out], *keywords)
        matched = Matched(Binder(header, stream, describe), names, given, sizes)
        try:
            extents = matched.read_inputs()
            outputs = variants.outputs({**constants, **matched.binder.constants}, extents)
        except (CompileError, LaunchError) as error:
            errors.append((left_out, error))
            continue
        leaves_out_all = list(left_out) == [name for name in outputs if name not in keywords]
        names_the_rest = keywords and list(left_out) == unnamed[positional:] and set(left_out) <= set(outputs)
        if leaves_out_all or names_the_rest:
            matched.plan_outputs(left_out, extents, constants)
            return matched
    for left_out, failure in errors:
        if outputs is None or set(left_out) <= set(outputs):
            raise failure
    raise _missing(variants, unnamed[positional:], keywords, outputs)


def _signature(variants: Variants) -> str:
    return f"`{variants.name}({', '.join(variants.parameters)})`"


def _unnamed(variants: Variants, positional: int, keywords: Sequence[str]) -> list[str]:
    """The parameters that no keyword names."""
    parameters = variants.parameters
    if positional > len(parameters):
        raise LaunchError(f"{_signature(variants)} takes {len(parameters)} arguments, but got {positional}")
    for name in keywords:
        if name not in parameters:
            cure = _MISPLACED.get(name) or tree.suggestion(name, [*parameters, *variants.declared_names])
            if name in variants.declared_names:
                cure = "a plan takes its constants when it is prepared"
            elif name in variants.extent_names:
                cure = f'an extent goes in `pins={{"{name}": ..}}`'
            raise LaunchError(f"{_signature(variants)} has no parameter `{name}`" + (f"\nhelp: {cure}" if cure else ""))
        if name in parameters[:positional]:
            raise LaunchError(f"{_signature(variants)} got `{name}` twice")
    return [name for name in parameters if name not in keywords]


def _ways_to_leave_out(
    variants: Variants, unnamed: Sequence[str], positional: Sequence[Any], constants: Constants
) -> Iterator[tuple[str, ...]]:
    """Sets of written tensors, the last ones first, without which no array would stand for a scalar or the reverse.

    Those that give `None` to a parameter that is not optional come at the end, so that reading it says what is wrong.
    """
    written, tensors = variants.possibly_written(constants), declared_shapes(variants.signature(constants))
    candidates = [name for name in reversed(unnamed) if name in written]
    misplacing_none = []
    for left_out in combinations(candidates, len(unnamed) - len(positional)):
        rest = [name for name in unnamed if name not in left_out]
        pairs = list(zip(rest, positional, strict=True))
        if not all(_may_be(value, tensors.get(name)) for name, value in pairs):
            continue
        if variants.optional and any(value is None and name not in variants.optional for name, value in pairs):
            misplacing_none.append(left_out[::-1])
        else:
            yield left_out[::-1]
    yield from misplacing_none


def _may_be(value: Any, shape: Sequence[int | str] | None) -> bool:
    """Anything is let through for a tensor with no axes, so that reading it says what is wrong."""
    if shape is None:
        return not getattr(value, "ndim", 0)
    return not (shape and isinstance(value, (int, float)))


def _missing(
    variants: Variants, missing: Sequence[str], named: Sequence[str], outputs: Sequence[str] | None
) -> LaunchError:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    message = f"{_signature(variants)} is missing {listed(missing)}"
    if optional := [name for name in variants.optional if name in missing or (outputs is None and name not in named)]:
        message += f"\nhelp: an optional tensor has no default, so pass `None` if there is no {listed(optional)}"
    if outputs:
        message += f"\nhelp: a call may leave out all outputs ({listed(outputs)}), or any if it names its arguments"
    elif outputs is not None:
        message += "\nhelp: only a tensor that the kernel writes and never reads may be left out, and it has none"
    return LaunchError(message)
