"""Chooses a kernel's tuned constants for a call: from a kept result, or by a search whose result it keeps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from phobos.diagnostics import CompileError, LaunchError
from phobos.runtime import driver
from phobos.runtime.arguments.call import Call
from phobos.runtime.compile import build, cache
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import GridSpec, Variant, Variants, warn
from phobos.runtime.devices import cuda

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from phobos.runtime.tune.search import Trial

# Entered around each use of the GPU, with a description of it. Tuners that share a GPU take turns with it.
Turn = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True)
class Choice:
    constants: Constants  # names that are left out take their first values
    declined: frozenset[str] = frozenset()
    provisional: bool = False  # tuning could not be done now, and should be at a later call
    trials: Sequence[Trial] = ()


def bucket(extent: int) -> int:
    """The power of two at or above it."""
    return 1 << max(0, extent - 1).bit_length()


def choose(
    variants: Variants,
    device: cuda.Cuda,
    call: Call,
    fixed: Constants,
    grid: GridSpec,
    declined: frozenset[str] | None = None,
    retune: bool = False,
    executor: Executor | None = None,
    turn: Turn = nullcontext,
) -> Choice:
    """A kept result, or a new one. The optional steps are searched only if `declined` is None."""
    untuned = Choice(fixed, declined or frozenset())
    free = {name: values for name, values in variants.signature(fixed).tuned.items() if name not in fixed}
    combinations = [dict(zip(free, values, strict=True)) for values in itertools.product(*free.values())]
    if any(tensor.empty for tensor in call.tensors.values()):
        return untuned
    base = _first_valid(variants, device, call, fixed, combinations)
    if len(combinations) == 1 and (declined is not None or not variants.compile(base.job).contract["optional"]):
        return untuned
    if variants.prints and "vprintf" in variants.compile(base.job).ptx:
        return untuned  # or its output would be lost among that of thousands of trials

    situation = _situation(variants, device, call, fixed, base, free, declined)
    result = None if retune else _kept(variants, situation, free)
    if result is None and call.ordinal is not None and device.gpu.is_capturing(call.stream):
        return replace(untuned, provisional=True)
    trials: list[Trial] = []
    if result is None:
        from phobos.runtime.tune.search import Search

        with variants.tuning:  # a thread that had to wait here may find the work done
            if retune or (result := _kept(variants, situation, free)) is None:
                try:
                    with Search(variants, device, call, base, grid, executor, turn) as search:
                        best, trials = search.run(combinations, declined), search.trials
                except driver.OutOfMemory:
                    names = ", ".join(f"`{name}`" for name in base.summary.written)
                    reason = f"the GPU has no room for a copy of {names}"
                    warn(f"`{variants.name}` is not tuned, and takes its first values: {reason}")
                    return untuned
                result = _keep(variants, situation, free, best, retune)
    assert result
    return Choice({**fixed, **result["pins"]}, frozenset(result["declined"]), trials=trials)


def _kept(variants: Variants, situation: dict[str, Any], free: dict[str, tuple[int, ...]]) -> dict[str, Any] | None:
    key = repr(situation)
    if key not in variants.tuned:
        result = cache.read("tuned", cache.digest(variants.unit.meaning, situation))
        if result is None or not _is_result(result, free):
            return None
        variants.tuned[key] = result
    return variants.tuned[key]


def _keep(
    variants: Variants, situation: dict[str, Any], free: dict[str, tuple[int, ...]], best: Trial, retuned: bool
) -> dict[str, Any]:
    """If another process got there first, its result stands, so that all who share the cache agree."""
    result = {**situation, "pins": best.pins, "declined": sorted(best.declined), "seconds": best.seconds}
    key = cache.digest(variants.unit.meaning, situation)
    if cache.write("tuned", key, result, replace=retuned) and (first := cache.read("tuned", key)):
        result = first if _is_result(first, free) else result
    variants.tuned[repr(situation)] = result
    return result


def _is_result(result: dict[str, Any], free: dict[str, tuple[int, ...]]) -> bool:
    pins = result["pins"]
    return set(pins) == set(free) and all(pins[name] in values for name, values in free.items())


def _first_valid(
    variants: Variants, device: cuda.Cuda, call: Call, fixed: Constants, combinations: list[dict[str, int]]
) -> Variant:
    errors = []
    for pins in combinations:
        try:
            return variants.describe(call, {**fixed, **pins}, device.target)
        except (CompileError, LaunchError) as error:
            errors.append(error)
    raise errors[0]


def _situation(
    variants: Variants,
    device: cuda.Cuda,
    call: Call,
    fixed: Constants,
    base: Variant,
    free: dict[str, tuple[int, ...]],
    declined: frozenset[str] | None,
) -> dict[str, Any]:
    """What a result is kept for. Calls that share it can all run the same variants."""
    extents = variants.extents(call, {name: base.job.constants[name] for name in (*fixed, *free)})
    promises = [
        arg for attribute in variants.definition.attributes if attribute.name == "aligned" for arg in attribute.args
    ]
    promised = [arg.name.name for arg in promises if arg.name and arg.name.name in extents]
    tiles = math.lcm(*(value for values in free.values() for value in values if value > 0))
    return {
        "kernel": variants.name,
        "card": device.gpu.name,
        "chip": device.target.name,
        "fixed": {name: value for name, value in sorted(base.job.constants.items()) if name not in free},
        "buckets": {name: bucket(size) for name, size in extents.items()},
        "divisors": {name: math.gcd(extents[name], tiles) for name in promised},
        "class": [
            base.job.index_bits,
            build.options_identity(base.job.options),
            declined is None,
            sorted(declined or ()),
        ],
    }
