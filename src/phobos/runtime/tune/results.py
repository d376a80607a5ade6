"""Keeps tuning results, and finds them again.

A result is kept for a *situation*: the kernel, the GPU, the constants that are not tuned, the call's specialization
and the power of two at or above each extent. The compiler is no part of that, so results outlast an upgrade.
"""

from __future__ import annotations

import json
from typing import Any

from phobos.intmath import ceil_power_of_two
from phobos.runtime.arguments.call import declared_shapes, extents_of
from phobos.runtime.compile import build, cache
from phobos.runtime.compile.variants import Variant
from phobos.runtime.tune.request import Request, Trial

Result = dict[str, Any]  # a situation, with `pins`, `declined`, `seconds`, `program`, `compiler`, `launch_bounds`


class Results:
    """The kept results that bear on one request. `base` is the first variant that takes its call."""

    def __init__(self, request: Request, base: Variant) -> None:
        self._variants = request.variants
        self._free = request.variants.free(request.fixed)
        self._program = request.variants.unit.meaning
        self.situation = json.loads(json.dumps(_situation(request, base)))  # as it is read back
        self._key = cache.digest(self._program, self.situation)

    def exact(self) -> Result | None:
        if self._key not in self._variants.tuned:
            result = cache.read("tuned", self._key)
            if result is None or not self._has_listed_values(result):
                return None
            self._variants.tuned[self._key] = result
        return self._variants.tuned[self._key]

    def inherited(self) -> Result | None:
        """A result of Phobos 0.1.0, which does not say for which program it is. The first that fits it gets it."""
        alike = [result for result in self._all() if self.situation.items() <= result.items()]
        if not alike or any("program" in result for result in alike):
            return None
        return alike[0] | {"program": self._program}

    def nearest_first(self) -> list[Result]:
        """The results for other sizes and specializations, by how many doublings their extents are away."""
        ours = self.situation
        constants = self._constants(ours)

        def is_related(result: Result) -> bool:
            same = all(result[field] == ours[field] for field in ("kernel", "card", "chip"))
            same = same and result.get("program", self._program) == self._program
            return same and result["buckets"].keys() == ours["buckets"].keys() and self._constants(result) == constants

        def distance(result: Result) -> tuple[Any, ...]:
            theirs = result["buckets"]
            doublings = [abs(theirs[name].bit_length() - size.bit_length()) for name, size in ours["buckets"].items()]
            return sum(doublings), result["class"] != ours["class"], "program" not in result, sorted(theirs.items())

        return sorted(filter(is_related, self._all()), key=distance)

    def of(self, best: Trial) -> Result:
        origin = {"program": self._program, "compiler": cache.compiler_digest()}
        return {
            **self.situation,
            **origin,
            "pins": best.pins,
            "declined": sorted(best.declined),
            "seconds": best.seconds,
            **({"launch_bounds": list(best.launch_bounds)} if any(best.launch_bounds) else {}),
        }

    def keep(self, result: Result, replace: bool) -> Result:
        """If another process got there first, its result stands, so that all who share the cache agree."""
        if cache.write("tuned", self._key, result, replace=replace):
            first = cache.read("tuned", self._key)
            if first and self._has_listed_values(first):
                result = first
        self._variants.tuned[self._key] = result
        return result

    def _all(self) -> list[Result]:
        found = [result for _, result in cache.entries("tuned") if result["kernel"] == self._variants.name]
        return list(filter(self._has_listed_values, found))

    def _has_listed_values(self, result: Result) -> bool:
        pins = result["pins"]
        return pins.keys() == self._free.keys() and all(pins[name] in self._free[name] for name in pins)

    def _constants(self, situation: dict[str, Any]) -> dict[str, Any]:
        """The fixed ones that are not sizes of the arguments."""
        return {name: value for name, value in situation["fixed"].items() if name not in self._variants.extent_names}


def _situation(request: Request, base: Variant) -> dict[str, Any]:
    """What a tuning result is for. The field names are part of the cache's format."""
    variants, job = request.variants, base.job
    free = variants.free(request.fixed)
    header = variants.header({name: job.constants[name] for name in (*request.fixed, *free)})
    extents = extents_of(declared_shapes(header), request.call.tensors)
    specialization: list[Any] = [job.index_bits, build.options_identity(job.options)]
    ignored: set[str] = set()
    if header.tune_by is not None:
        # The specialization follows from the sizes too, as when an odd size leaves rows unaligned.
        ignored, specialization = extents.keys() - set(header.tune_by), [None, None]
    divisors = variants.divisors(request.call, request.fixed)
    situation: dict[str, Any] = {
        "kernel": variants.name,
        "card": request.device.gpu.name,
        "chip": request.device.target.name,
        "fixed": {name: job.constants[name] for name in sorted(job.constants.keys() - free.keys() - ignored)},
        "buckets": {name: ceil_power_of_two(size) for name, size in extents.items() if name not in ignored},
        "divisors": {name: divisor for name, divisor in divisors.items() if name not in ignored},
        "class": [*specialization, request.declined is None, sorted(request.declined or ())],
    }
    if request.reference:
        situation["reference"] = True  # a result that it never judged will not do
    return situation
