"""How the tuner and `phobos run --check` decide that two results agree."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator

import ml_dtypes
import numpy as np

from phobos.dtypes import DTYPES
from phobos.runtime.compile.build import Unit
from phobos.syntax import Header, tree

# A result may be off by this share of its own size plus that of the tensor's typical element. The coarsest
# type that the kernel names decides, since sums may be reordered and extra precision kept anywhere.
TOLERANCES = {"f64": 1e-9, "f32": 2e-4, "tf32": 1e-2, "f16": 2e-2, "bf16": 5e-2, "f8e4m3": 0.13, "f8e5m2": 0.26}
TOLERANCES |= {"f8e8m0": 1.0}
CHUNK = 1 << 17  # elements


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def tolerance_of(unit: Unit, header: Header, held: Collection[np.dtype]) -> float:
    """`held` are the types of the tensors."""
    program = unit.program
    # Not the attributes: of the types that `@types` lists, only the arguments' count.
    nodes = tree.walk((program.kernels[header.name].body, *program.functions.values()))  # type: ignore[arg-type]
    named = {node.name for node in nodes if isinstance(node, tree.Name)} | {header.tensorcore}
    named |= {name for name, dtype in DTYPES.items() if dtype.numpy in held}
    return max((share for name, share in TOLERANCES.items() if name in named), default=TOLERANCES["f32"])


def compare(found: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[bool, str]:
    """Whether they agree, and the numbers. Integers must be equal, and NaNs and infinities in the same places."""
    if is_float(found):
        errors, wrong = _errors(found, expected, tolerance, _typical(expected))
        agreement = f"largest difference {errors.max(initial=0):.3g}, relative tolerance {tolerance:g}"
    else:
        wrong, agreement = found != expected, "exactly"
    if not wrong.any():
        return True, agreement
    at = tuple(int(index) for index in np.argwhere(np.asarray(wrong))[0])
    return (
        False,
        f"{wrong.sum()} of {wrong.size} elements; the first, at {list(at)}, is {found[at]} and not {expected[at]}",
    )


def _chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The arrays' elements side by side, in runs whose temporaries fit in the processor's cache."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, arrays[0].size, CHUNK):
        yield [array[start : start + CHUNK] for array in flat]


def _typical(array: np.ndarray) -> float:
    """The root of the mean square of the finite elements."""
    total, count = 0.0, 0
    for (chunk,) in _chunks(array):
        values = chunk.astype(np.float64)
        finite = values[np.isfinite(values)]
        with np.errstate(over="ignore"):
            total += float(np.square(finite).sum())
        count += finite.size
    return math.sqrt(total / count) if count else 0.0


def _errors(found: np.ndarray, expected: np.ndarray, tolerance: float, typical: float) -> tuple[np.ndarray, np.ndarray]:
    """Each element's error, and whether it is too large."""
    a, b = found.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
        allowed = np.where(np.isfinite(b), tolerance * (np.abs(b) + typical), 0.0)
        return errors, ~(errors <= allowed)


class Expected:
    """A large result that many others are compared with. Most elements are settled by their bits, which is quick."""

    def __init__(self, array: np.ndarray, tolerance: float) -> None:
        self.array, self.tolerance = array, tolerance

    @functools.cached_property
    def _typical(self) -> float:
        return _typical(self.array)

    def difference(self, found: np.ndarray) -> str | None:
        """What `compare` says, if they disagree."""
        if is_float(found) and found.dtype == self.array.dtype and all(map(self._agrees, _chunks(found, self.array))):
            return None
        agree, numbers = compare(found, self.array, self.tolerance)
        return None if agree else numbers

    def _agrees(self, chunks: list[np.ndarray]) -> bool:
        """Two floats that differ only in their lowest n bits are within 2^n epsilons of each other."""
        found, expected = chunks
        epsilons = self.tolerance / float(ml_dtypes.finfo(found.dtype).eps)
        harmless = 1 << max(0, math.floor(math.log2(epsilons)))
        bits = f"u{found.itemsize}"
        doubtful = np.flatnonzero((found.view(bits) ^ expected.view(bits)) >= harmless)
        if not doubtful.size:
            return True
        _, wrong = _errors(found[doubtful], expected[doubtful], self.tolerance, self._typical)
        return not wrong.any()
