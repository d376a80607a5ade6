"""Checks that the variants of a search compute the same, so that a tuned value can change only speed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from phobos.diagnostics import LaunchError
from phobos.dtypes import DTYPES
from phobos.runtime import driver
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.tensor import Tensor
from phobos.runtime.devices.staging import download
from phobos.runtime.tune.comparing import Expected

END_BYTES = 128 << 20  # of a tensor that is larger than twice this, only so much at each end is compared


class Piece(NamedTuple):
    """A tensor, or one end of a large one."""

    name: str
    tensor: Tensor
    place: tuple[slice, ...] = ()


def _pieces(name: str, tensor: Tensor) -> dict[str, Piece]:
    """The pieces of the tensor that are compared, by the names that a message gives them."""
    low, high = tensor.bounds
    if high - low <= 2 * END_BYTES:
        return {name: Piece(name, tensor)}
    axis = max(range(len(tensor.shape)), key=lambda axis: abs(tensor.strides[axis]))
    size, pitch_bytes = tensor.shape[axis], tensor.strides[axis] * tensor.dtype.bytes
    count = max(1, END_BYTES // abs(pitch_bytes))
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    pieces = {}
    for start in (0, size - count):
        end = replace(tensor, address=tensor.address + start * pitch_bytes, shape=shape)
        place = (*[slice(None)] * axis, slice(start, start + count))
        pieces[f"{name}[{':, ' * axis}{start}:{start + count}]"] = Piece(name, end, place)
    return pieces


class Judge:
    """Holds each written tensor to the author's reference if that gives it, and else to the first variant's."""

    def __init__(self, gpu: driver.Gpu, written: Mapping[str, Tensor], tolerance: float) -> None:
        self.gpu, self.written, self.tolerance = gpu, written, tolerance
        self._pieces = {label: p for name, tensor in written.items() for label, p in _pieces(name, tensor).items()}
        self._by_reference: dict[str, Expected] = {}
        self._by_first: dict[str, Expected] = {}
        self._first: tuple[str, Callable[[], object]] | None = None
        self._has_rerun_first = False

    def adopt_reference(self, results: Any, tensors: Collection[str]) -> None:
        """`results` is what the reference has returned, and `tensors` are the kernel's."""
        if not isinstance(results, Mapping):
            raise LaunchError(f"`reference` must return {{name: array}}, but returns a {type(results).__name__}")
        for name, result in results.items():
            if name not in tensors:
                names = ", ".join(f"`{tensor}`" for tensor in tensors)
                raise LaunchError(f"`reference` returns `{name}`, but the kernel's tensors are {names}")
            if name in self.written:
                array, shape = self._on_host(name, result), self.written[name].shape
                if array.shape != shape:
                    raise LaunchError(f"`reference` gives `{name}` the shape {array.shape}, but it has {shape}")
                for label, piece in self._pieces.items():
                    if piece.name == name:
                        self._by_reference[label] = Expected(np.array(array[piece.place]), self.tolerance)

    def _on_host(self, name: str, array: Any) -> np.ndarray:
        if isinstance(array, np.ndarray | np.generic | list | int | float):
            return np.asarray(array)
        tensor = interop.describe(name, array, list(DTYPES.values()))
        if tensor.ordinal is None:
            return tensor.view()
        holder = driver.gpu(tensor.ordinal)
        holder.synchronize(tensor.stream or 0)
        return download(holder, tensor)

    def objection(self, variant: str, run: Callable[[], object]) -> str | None:
        """Runs the variant, and says how it disagrees, if it does."""
        run()
        found = {label: download(self.gpu, piece.tensor) for label, piece in self._pieces.items()}
        for label, expected in self._by_reference.items():
            if difference := expected.difference(found[label]):
                return f"its `{label}` disagrees with the reference in {difference}"
        if self._first is None:
            self._first = variant, run
            unjudged = found.keys() - self._by_reference.keys()
            self._by_first = {label: Expected(found[label], self.tolerance) for label in found if label in unjudged}
            return None
        for label, expected in list(self._by_first.items()):
            if (difference := expected.difference(found[label])) and self._is_repeatable(label):
                return f"its `{label}` disagrees with that of {self._first[0]} in {difference}"
        return None

    def _is_repeatable(self, label: str) -> bool:
        """What differs between two runs of one variant, such as slots that atomics hand out, proves nothing."""
        assert self._first
        if not self._has_rerun_first:
            self._has_rerun_first = True
            self._first[1]()
            self._by_first = {
                other: expected
                for other, expected in self._by_first.items()
                if not expected.difference(download(self.gpu, self._pieces[other].tensor))
            }
        return label in self._by_first
