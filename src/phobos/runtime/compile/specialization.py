"""A call's *specialization*: the few facts about its arguments for which a variant is compiled."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import combinations
from typing import Any

from phobos.intmath import ceil_power_of_two
from phobos.options import Options, TensorClass
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.scalars import fits_narrow_index
from phobos.runtime.arguments.tensor import Tensor, overlaps_itself, share_bytes
from phobos.target import MAX_NARROW_EXTENT, VECTOR_BYTES


def classify(tensor: Tensor, tensor_maps: bool) -> TensorClass:
    """`tensor_maps` says whether the chip has any use for `mappable`."""
    return TensorClass(*_classify(tensor, tensor_maps))


def _classify(tensor: Tensor, tensor_maps: bool) -> tuple[Any, ...]:
    shape, width = tensor.shape, tensor.dtype.bytes
    unit = _unit_axis(tensor)
    if unit is None:
        return None, width, width
    pitches = [stride * width for axis, stride in enumerate(tensor.strides) if axis != unit and shape[axis] > 1]
    # An access is only as wide as the least of these allows, so telling them apart would only multiply variants.
    vector = math.gcd(VECTOR_BYTES, tensor.address, *pitches)
    mappable = (
        tensor_maps
        and vector == VECTOR_BYTES
        and len(shape) >= 2
        and all(0 < size <= MAX_NARROW_EXTENT for size in shape)
        and all(16 <= pitch < 2**40 for pitch in pitches)
    )
    return unit, vector, vector, math.gcd(vector // width, shape[unit]), mappable


def _unit_axis(tensor: Tensor) -> int | None:
    """The last axis with stride 1, or else the last whose stride cannot matter."""
    last = len(tensor.shape) - 1
    if 1 in tensor.strides:
        return last - tensor.strides[::-1].index(1)
    if tensor.empty:
        return last
    return last - tensor.shape[::-1].index(1) if 1 in tensor.shape else None


def overlaps_of(call: Call, written: Collection[str]) -> frozenset[tuple[str, str]]:
    """The pairs that share bytes while one is written. A name beside itself has two positions at one address."""
    tensors = call.tensors
    found = [(name, name) for name in written if overlaps_itself(tensors[name])]
    for (a, first), (b, second) in combinations(tensors.items(), 2):
        may_meet = first.bounds[0] < second.bounds[1] and second.bounds[0] < first.bounds[1]
        if may_meet and (a in written or b in written) and share_bytes(first, second):
            found.append((a, b))
    return frozenset(found)


def options_for(call: Call, written: Collection[str], tensor_maps: bool, declined: Collection[str] = ()) -> Options:
    classes = {name: classify(tensor, tensor_maps) for name, tensor in call.tensors.items()}
    return Options(classes, overlaps_of(call, written), declined=frozenset(declined))


def _span(tensor: Tensor) -> int:
    """The largest number of elements that an index into it must count."""
    low, high = tensor.bounds
    return max((high - low) // tensor.dtype.bytes, *tensor.shape, 0)


def needs_wide_index(call: Call) -> str | None:
    """Why 32 bits cannot index these arguments, if they cannot."""
    for name, tensor in call.tensors.items():
        if (span := _span(tensor)) > MAX_NARROW_EXTENT:
            return f"`{name}` spans {span} elements"
    for name, value in call.scalars.items():
        if not fits_narrow_index(value):
            return f"`{name}` is {value}"
    return None


def key_of(call: Call) -> tuple[Any, ...]:
    """Equal for calls of one specialization whose sizes round up to the same powers of two, but for their overlaps."""
    key: list[Any] = [all(map(fits_narrow_index, call.scalars.values()))]
    seen: tuple[Any, ...] = ()
    for tensor in call.tensors.values():
        layout = tensor.shape, tensor.strides, tensor.dtype, tensor.address % VECTOR_BYTES
        if layout != seen:  # neighbours often have the same
            seen = layout
            is_wide = _span(tensor) > MAX_NARROW_EXTENT
            facts = tensor.empty, is_wide, _classify(tensor, True), *map(ceil_power_of_two, tensor.shape)
        key.append(facts)
    return tuple(key)


def difference(assumed: Options, found: Options) -> str | None:
    """How the arguments break what a variant assumes, if they do."""
    for name, wanted in assumed.tensors.items():
        has = found.tensors[name]
        if wanted.unit_axis not in (None, has.unit_axis):
            return f"axis {wanted.unit_axis} of `{name}` must be the one with stride 1"
        if has.address_multiple < wanted.address_multiple or has.stride_multiple < wanted.stride_multiple:
            return f"the address and the other strides of `{name}` must be multiples of {wanted.address_multiple} bytes"
        if has.extent_multiple < wanted.extent_multiple:
            return f"the size of axis {wanted.unit_axis} of `{name}` must be a multiple of {wanted.extent_multiple}"
        if wanted.mappable and not has.mappable:
            return f"`{name}` must not be empty, and its strides must be positive"
    for a, b in sorted(found.overlaps - assumed.overlaps):
        return f"`{a}` must not overlap {'itself' if a == b else f'`{b}`'}"
    return None
