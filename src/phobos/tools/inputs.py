"""Makes a kernel's arguments from `NAME=VALUE` words, with seeded random values for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import BlockArgument

from phobos.check import NeedsExtent
from phobos.diagnostics import CompileError, Error
from phobos.dtypes import I32, DType, saturated
from phobos.intmath import round_up
from phobos.ir.walking import accesses_in
from phobos.runtime.kernel import Kernel
from phobos.syntax import Header, Parameter, header, sizes
from phobos.syntax.headers import ABSENT
from phobos.tools.common import UsageError, assignments, integer


@dataclass(frozen=True)
class Inputs:
    arguments: dict[str, Any]
    pins: dict[str, Any]
    extents: dict[str, int]
    given: frozenset[str]  # the tensors that came from files


def make_inputs(kernel: Kernel, words: Sequence[str], seed: int) -> Inputs:
    first = kernel.header
    names = [parameter.name for parameter in first.parameters]
    constants = [*first.tuned, *first.consts, *first.floats, *first.types, *first.unbound]
    texts = assignments(words, [*names, *first.extents, *constants], f"`{kernel.name}`")
    pins: dict[str, Any] = {
        name: text if name in first.types or name in first.floats else integer(name, text)
        for name, text in texts.items()
        if name in constants and name not in names
    }
    absent = {p.name: ABSENT for p in first.parameters if p.is_optional and texts.get(p.name) == ABSENT}
    tensors = [p.name for p in first.parameters if p.shape is not None and p.name not in absent]
    files = {name: _read(name, texts[name]) for name in tensors if name in texts}
    for parameter in first.parameters:
        if parameter.type_name and parameter.name in files:
            for dtype in first.types[parameter.type_name]:
                if _is_saved_as(dtype, files[parameter.name].dtype):
                    pins.setdefault(parameter.type_name, dtype.name)
    definition = kernel.unit.program.kernels[kernel.name]
    for name in header(definition, pins | absent).unbound:
        if name not in texts:
            raise UsageError(f"no axis has the size `{name}` alone, so give it a value, as in `{name}=1024`")
        pins[name] = integer(name, texts[name])
    found = header(definition, pins | absent)

    extents = {name: integer(name, texts[name]) for name in found.extents if name in texts and name not in names}
    for name, size in extents.items():
        if size < 0:
            raise UsageError(f"`{name}` is an extent, so it cannot be {size}")
    for parameter in found.parameters:
        if parameter.name in files:
            for extent, size in zip(parameter.shape or (), files[parameter.name].shape, strict=False):
                if isinstance(extent, str) and extents.setdefault(extent, size) != size:
                    raise Error(f"`{extent}` is {extents[extent]}, but {size} in {texts[parameter.name]}")
    extents = {name: extents[name] if name in extents else _small_extent(name, found) for name in found.extents}

    known = extents | {text: sizes.value_of(formula, extents) for text, formula in found.formulas.items()}
    for text, size in known.items():
        if size < 0:
            raise UsageError(f"the size `{text}` would be {size}")

    lengths = [known.get(str(size), size) for parameter in found.parameters for size in parameter.shape or ()]
    index_limit = min((int(size) for size in lengths if size != 1), default=1)
    arguments: dict[str, Any] = dict.fromkeys(names)
    for position, parameter in enumerate(found.parameters):
        random = np.random.default_rng([seed, position])
        if parameter.shape is None:
            arguments[parameter.name] = _scalar(parameter, texts.get(parameter.name), random)
        elif parameter.name in files:
            arguments[parameter.name] = _converted(parameter, files[parameter.name], texts[parameter.name])
        else:
            shape = [size if isinstance(size, int) else known[size] for size in parameter.shape]
            arguments[parameter.name] = _random(parameter, shape, index_limit, random)
    if made_up := {p.name for p in found.parameters if p.shape and p.dtype == I32 and p.name not in files}:
        for name in made_up & _signals(kernel, pins | absent, extents):
            arguments[name][...] = 0
    return Inputs(arguments, pins, extents, frozenset(files))


def _signals(kernel: Kernel, constants: dict[str, Any], extents: dict[str, int]) -> set[str]:
    """The tensors by which CTAs wait for each other: the words of grid barriers, locks, flags and counters."""
    try:
        checked = kernel.unit.check(kernel.name, constants, 64)
    except NeedsExtent as needed:
        return _signals(kernel, {**constants, needed.extent: extents[needed.extent]}, extents)
    except CompileError:  # the launch reports it, unless it finds other constants that fit
        return set()
    return {
        checked.parameters[access.root.index].name
        for access in accesses_in(checked.func)
        if access.writes and "synchronizes" in access.op.attributes and isinstance(access.root, BlockArgument)
    }


def _small_extent(name: str, found: Header) -> int:
    """Long for a vector, a tile or two for a matrix, and short for a batch."""
    shapes = [parameter.shape for parameter in found.parameters if parameter.shape and name in parameter.shape]
    size = 1000 if all(len(shape) == 1 for shape in shapes) else 2 if any(name in s[:-2] for s in shapes) else 128
    multiple = found.aligned.get(name, 1)
    return round_up(size, multiple)


def _read(name: str, path: str) -> np.ndarray:
    if not path.endswith(".npy"):
        raise UsageError(f"`{name}` is a tensor, so its value is the path of a .npy file, not `{path}`")
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, SyntaxError) as error:
        raise Error(f"{path} is not an array that NumPy can read: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_saved_as(dtype: DType, saved: np.dtype[Any]) -> bool:
    """NumPy saves the types that it does not know, such as `bf16`, as raw bytes."""
    is_raw = saved.kind == dtype.numpy.kind == "V" and not saved.names
    return saved == dtype.numpy or (is_raw and saved.itemsize == dtype.bytes)


def _converted(parameter: Parameter, array: np.ndarray, path: str) -> np.ndarray:
    """Floats are rounded to the parameter's type. Integers must keep their values."""
    wanted = parameter.dtype.numpy
    if _is_saved_as(parameter.dtype, array.dtype):
        return array.view(wanted)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = saturated(array, parameter.dtype) if parameter.dtype.is_fp8 else array.astype(wanted)
        if parameter.dtype.is_float or np.array_equal(converted, array):
            return converted
    raise Error(f"`{parameter.name}` holds {parameter.dtype}, and the {array.dtype} values of {path} do not fit that")


def _scalar(parameter: Parameter, text: str | None, random: np.random.Generator) -> int | float:
    if parameter.dtype.kind == "bool" and text in (None, "true", "false"):
        return int(text != "false")
    if not parameter.dtype.is_float:
        return int(random.integers(1, 3)) if text is None else integer(parameter.name, text)
    try:
        return round(random.uniform(0.25, 1.0), 2) if text is None else float(text)
    except ValueError:
        raise UsageError(f"`{parameter.name}` must be a number, not `{text}`") from None


def _random(parameter: Parameter, shape: list[int], index_limit: int, random: np.random.Generator) -> np.ndarray:
    dtype: DType = parameter.dtype
    try:
        if dtype.is_float:
            return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype.numpy)
        if dtype.bits >= 32:  # often positions, so they are in range for every axis
            return np.asarray(random.integers(0, max(1, index_limit), shape, dtype.numpy))
        low = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
        return np.asarray(random.integers(low, low + 2**dtype.bits, shape, dtype.numpy))
    except (MemoryError, ValueError):
        raise Error(f"there is not enough memory for `{parameter.name}`, of shape {shape}") from None
