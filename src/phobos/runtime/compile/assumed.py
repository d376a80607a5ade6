"""What a compilation assumes of the tensors when no arguments are at hand."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from phobos.dtypes import DType
from phobos.options import Options, TensorClass
from phobos.target import Target


def ahead_of_time(
    parameters: Iterable[Any], target: Target, any_layout: bool, declined: Collection[str] = ()
) -> Options:
    """For another host: dense rows and no overlap, or nothing at all."""
    tensors = [parameter for parameter in parameters if parameter.shape is not None]
    if any_layout:
        classes = {p.name: TensorClass(None, p.dtype.bytes, p.dtype.bytes) for p in tensors}
        overlaps = frozenset((a.name, b.name) for at, a in enumerate(tensors) for b in tensors[at:])
        return Options(classes, overlaps, ahead_of_time=True, declined=frozenset(declined))
    classes = {p.name: _dense(p.dtype, p.shape, target) for p in tensors}
    return Options(classes, ahead_of_time=True, declined=frozenset(declined))


def _dense(dtype: DType, shape: tuple[int | str, ...], target: Target) -> TensorClass:
    """The default class, less what a constant last size rules out."""
    facts = TensorClass.dense(dtype, len(shape), target)
    if shape and isinstance(shape[-1], int) and shape[-1] % facts.extent_multiple:
        multiple = shape[-1] & -shape[-1]
        return TensorClass(facts.unit_axis, facts.address_multiple, multiple * dtype.bytes, multiple)
    return facts


def as_launched(parameters: Iterable[Any], target: Target) -> Options:
    """For fresh arrays whose rows are whole multiples of 16 bytes, unless a constant size rules that out."""
    classes = {}
    for parameter in parameters:
        if parameter.shape:
            last, width, rank = parameter.shape[-1], parameter.dtype.bytes, len(parameter.shape)
            row_bytes = min(16, (last & -last) * width) if isinstance(last, int) and last else 16
            mappable = target.tma and rank > 1 and row_bytes == 16
            pitch_bytes = row_bytes if rank > 1 else 16
            classes[parameter.name] = TensorClass(rank - 1, 16, pitch_bytes, row_bytes // width, mappable)
    return Options(classes)
