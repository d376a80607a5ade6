"""Sorts a call's arguments into the few classes that variants are compiled for."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import combinations

from phobos.options import Options, TensorClass
from phobos.runtime.arguments.call import Call, fits_narrow_index
from phobos.runtime.arguments.tensor import Tensor, overlaps_itself, share_bytes
from phobos.target import MAX_NARROW_EXTENT

VECTOR_BYTES = 16


def classify(tensor: Tensor, tensor_maps: bool) -> TensorClass:
    """`tensor_maps` says whether the chip has any use for `mappable`."""
    width, axes = tensor.dtype.bytes, range(len(tensor.shape) - 1, -1, -1)
    unit = next((axis for axis in axes if tensor.strides[axis] == 1), None)
    if unit is None:
        unit = next((axis for axis in axes if tensor.shape[axis] == 1 or tensor.empty), None)
    if unit is None:
        return TensorClass(None, width, width)
    pitches = [tensor.strides[axis] * width for axis in axes if axis != unit and tensor.shape[axis] > 1]
    # An access is only as wide as the least of these allows, so telling them apart would only multiply variants.
    vector = math.gcd(VECTOR_BYTES, tensor.address, *pitches)
    mappable = (
        tensor_maps
        and vector == VECTOR_BYTES
        and len(tensor.shape) >= 2
        and all(0 < size <= MAX_NARROW_EXTENT for size in tensor.shape)
        and all(16 <= pitch < 2**40 for pitch in pitches)
    )
    return TensorClass(unit, vector, vector, math.gcd(vector // width, tensor.shape[unit]), mappable)


def overlaps_of(call: Call, written: Collection[str]) -> frozenset[tuple[str, str]]:
    tensors = call.tensors
    pairs = [(a, b) for a, b in combinations(tensors, 2) if a in written or b in written]
    own = [(name, name) for name in written if overlaps_itself(tensors[name])]
    return frozenset([(a, b) for a, b in pairs if share_bytes(tensors[a], tensors[b])] + own)


def options_for(call: Call, written: Collection[str], tensor_maps: bool, declined: Collection[str] = ()) -> Options:
    classes = {name: classify(tensor, tensor_maps) for name, tensor in call.tensors.items()}
    return Options(classes, overlaps_of(call, written), declined=frozenset(declined))


def needs_wide_index(call: Call) -> str | None:
    """Why 32 bits cannot index these arguments, if they cannot."""
    for name, tensor in call.tensors.items():
        low, high = tensor.bounds
        span = max((high - low) // tensor.dtype.bytes, *tensor.shape, 0)
        if span > MAX_NARROW_EXTENT:
            return f"`{name}` spans {span} elements"
    for name, value in call.scalars.items():
        if not fits_narrow_index(value):
            return f"`{name}` is {value}"
    return None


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
