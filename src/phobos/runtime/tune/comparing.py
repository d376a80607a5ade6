"""How the tuner and `phobos run --check` decide that two results agree."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator

import ml_dtypes
import numpy as np

from phobos.dtypes import DTYPES
from phobos.runtime.compile import build
from phobos.syntax import header, tree

# A result may be off by this share of its own size plus that of the tensor's typical element. The coarsest
# type that the kernel names decides, since sums may be reordered and extra precision kept anywhere.
TOLERANCES = {"f64": 1e-9, "f32": 2e-4, "tf32": 1e-2, "f16": 2e-2, "bf16": 5e-2}
# Nothing computes in a float of 8 bits, and all devices read the same value from one. So such a type counts only for a
# tensor that has it, and where the kernel goes on with a value that it has rounded to it.
BYTE_TOLERANCES = {"f8e4m3": 0.13, "f8e5m2": 0.26, "f8e8m0": 1.0}
FP8_DOT_TOLERANCE = 1e-2  # some tensor cores keep only about 14 bits of such a sum
CHUNK = 1 << 17  # elements


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def tolerance_of(job: build.Job, held: Collection[np.dtype]) -> float:
    """`held` are the types of the tensors."""
    program = job.unit.program
    definition = program.kernels[job.name]
    # Not the attributes: of the types that `@types` lists, only the arguments' count.
    nodes = tree.walk((definition.body, *program.functions.values()))  # type: ignore[arg-type]
    named = {node.name for node in nodes if isinstance(node, tree.Name)}
    named |= {header(definition, job.constants).tensorcore or ""}
    named |= {name for name, dtype in DTYPES.items() if dtype.numpy in held}
    tolerance = max((share for name, share in TOLERANCES.items() if name in named), default=TOLERANCES["f32"])
    return max(tolerance, _tolerance_of_bytes(job)) if named & BYTE_TOLERANCES.keys() else tolerance


@build.compiling()
def _tolerance_of_bytes(job: build.Job) -> float:
    from phobos.ir.editing import find, users
    from phobos.ir.tile import ops
    from phobos.ir.types import dtype_of

    def stores_to_tensor(user: object) -> bool:
        return isinstance(user, ops.StoreOp) and not isinstance(user.memory.owner, ops.AllocOp)

    kernel, shares = job.unit.check(job.name, job.constants, job.index_bits), [0.0]
    for op in find(kernel.func, ops.ElementwiseOp):
        if op.fn.data == "convert" and not all(map(stores_to_tensor, users(op.result))):
            shares.append(BYTE_TOLERANCES.get(dtype_of(op.result).name, 0.0))
    for dot in find(kernel.func, ops.DotOp):
        if any(dtype_of(operand).name in BYTE_TOLERANCES for operand in dot.operands):
            shares.append(FP8_DOT_TOLERANCE)
    return max(shares)


def compare(found: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[bool, str]:
    """Whether they agree, and the numbers. Integers must be equal, and NaNs and infinities in the same places."""
    own = [share for name, share in BYTE_TOLERANCES.items() if DTYPES[name].numpy == found.dtype]
    if tolerance:  # 0 asks for equality
        tolerance = max([tolerance, *own])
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
