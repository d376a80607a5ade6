"""Finds the variant of a kernel that a call needs, and remembers those that it has met."""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from phobos import environment
from phobos.contract import Formula
from phobos.diagnostics import LaunchError, PerformanceWarning
from phobos.runtime import forks
from phobos.runtime.arguments.call import Call, check_against, check_header, extents_of
from phobos.runtime.compile import build, specialization
from phobos.runtime.compile.build import Compiled, Constants, Job, Summary, Unit
from phobos.runtime.devices.marshal import Grid, checked_grid, inferred_grid
from phobos.syntax import Header, header, tree
from phobos.target import Target

# None or () to infer it, a function of `meta`, or one to three integers.
GridSpec = Any


def given_grid(spec: GridSpec) -> GridSpec:
    """None if the grid is to be inferred."""
    return None if type(spec) is tuple and not spec else spec


class NeedsGrid(LaunchError):
    """None was given, and none can be inferred."""


@dataclass(frozen=True)
class Variant:
    """A kernel with every constant fixed, for one class of arguments. On `cpu` it is not compiled."""

    job: Job
    summary: Summary
    compiled: Compiled | None = None

    def meta(self, call: Call) -> dict[str, Any]:
        """What a grid's function sees: the extents and the constants."""
        declared = {parameter["name"]: parameter.get("shape", ()) for parameter in self.summary.parameters}
        return {**extents_of(declared, call), **self.job.constants}

    def grid(self, spec: GridSpec, call: Call, resident: Callable[[], int], most: int | None = None) -> Grid:
        """`most` is how many CTAs can wait for each other, if that is more than `resident()`."""
        grid, name, blocks = self._grid(spec, call, resident), self.job.name, self.summary.blocks
        if blocks and grid != (blocks, 1, 1):
            raise LaunchError(f"`{name}` is `@persistent({blocks})`, so its grid cannot be {grid}")
        if self.summary.co_resident and 0 not in grid:
            if grid[1:] != (1, 1):
                raise LaunchError(f"the CTAs of `{name}` are co-resident, so its grid must have one axis, not {grid}")
            if grid[0] > (limit := most or resident()):
                raise LaunchError(
                    f"the {grid[0]} CTAs of `{name}` must be co-resident, and the device holds {limit} at once\n"
                    "help: under a plain `@persistent`, the launcher chooses a grid that fits"
                )
        return grid

    def _grid(self, spec: GridSpec, call: Call, resident: Callable[[], int]) -> Grid:
        if spec is not None:
            return checked_grid(spec(self.meta(call)) if callable(spec) else spec)
        formulas: list[Formula] | None = self.compiled.contract["grid"] if self.compiled else self.summary.grid
        if formulas is None:
            name = self.job.name
            raise NeedsGrid(
                f"cannot infer the grid of `{name}`: some axis of `ctx.block` walks no tensor in constant steps\n"
                f"help: give one, as in `{name}[8, 4](...)` or `{name}[lambda meta: (...)](...)`"
            )
        return inferred_grid(formulas, call, resident)


def warn(message: str) -> None:
    """Blames the nearest caller outside Phobos."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("phobos."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)


class Variants:
    """Of one kernel."""

    def __init__(self, unit: Unit, name: str) -> None:
        self.unit, self.name = unit, name
        self.definition = unit.program.kernels[name]
        self.tuned: dict[Any, dict[str, Any]] = {}  # the tuner's results
        self.tuning = forks.lock()
        self._headers: dict[Any, Header] = {}
        self._summaries: dict[Any, Summary | str] = {}
        self._compiled: dict[Any, Compiled] = {}
        self._warned: set[str] = set()

    def header(self, constants: Constants | None = None) -> Header:
        key = tuple(constants.items()) if constants else ()
        if key not in self._headers:
            self._headers[key] = header(self.definition, constants)
        return self._headers[key]

    def signature(self, pins: Constants) -> Header:
        """The parameters and the constants alone. The other attributes may not allow the first values."""
        key = (None, *pins.items())
        if key not in self._headers:
            self._headers[key] = header(replace(self.definition, attributes=self._declaring), pins)
        return self._headers[key]

    @functools.cached_property
    def prints(self) -> bool:
        """Whether it may: the kernel or some function of its file calls `print`."""
        roots = self.definition, *self.unit.program.functions.values()
        return any(isinstance(node, tree.Call) and node.callee.name == "print" for r in roots for node in tree.walk(r))

    @functools.cached_property
    def _declaring(self) -> tuple[tree.Attribute, ...]:
        return tuple(found for found in self.definition.attributes if found.name in ("autotune", "const", "types"))

    @functools.cached_property
    def _declared_names(self) -> list[str]:
        return [argument.name.name for attribute in self._declaring for argument in attribute.args if argument.name]

    def checked_pins(self, pins: Mapping[str, Any] | None, also: Iterable[str] = ()) -> dict[str, int | str]:
        if pins is not None and not isinstance(pins, Mapping):
            raise LaunchError(f"`pins` must map names to integers, but is {pins!r}")
        checked: dict[str, int | str] = {}
        for name, value in (pins or {}).items():
            known = list(dict.fromkeys([*self._declared_names, *also]))
            if name not in known:
                cure = tree.suggestion(str(name), known) or f"its constants are: {', '.join(known) or 'none'}"
                raise LaunchError(f"`{self.name}` has no constant `{name}` to pin\nhelp: {cure}")
            try:
                checked[name] = value if isinstance(value, str) else operator.index(value)
            except TypeError:
                raise LaunchError(f"`{name}` must be pinned to an integer or a type's name, not {value!r}") from None
        return checked

    def fixed_by(self, call: Call, pins: Constants) -> dict[str, int | str]:
        """The pins, and what the arguments settle: the types, and tuned names that are the size of an axis."""
        for name, found in call.types.items():
            if pins.get(name, found) != found:
                raise LaunchError(f"`{name}` is pinned to {pins[name]}, but the arguments hold {found}")
        fixed, tuned = {**pins, **call.types}, self.signature(pins).tuned
        for parameter in self.definition.parameters:
            for axis, size in enumerate(parameter.type.sizes):
                if isinstance(size, tree.Name) and call.tensors[parameter.name].shape[axis] in tuned.get(size.name, ()):
                    fixed.setdefault(size.name, call.tensors[parameter.name].shape[axis])
        return fixed

    def extents(self, call: Call, given: Constants) -> dict[str, int]:
        return extents_of({p.name: p.shape or () for p in self.header(given).parameters}, call)

    def describe(self, call: Call, given: Constants, target: Target | None, declined: Collection[str] = ()) -> Variant:
        """Checks the call against the kernel. Names that `given` leaves out take their first values."""
        found = self.header(given)
        extents = check_header(call, found)
        constants: dict[str, int | str] = {**found.constants, **{k: v.name for k, v in found.bound_types.items()}}
        wide, requested = specialization.needs_wide_index(call), environment.index_bits()
        while True:
            key = (*constants.items(), requested, bool(wide))
            if key not in self._summaries:
                self._summaries[key] = build.summarize(self.unit, self.name, constants, requested, bool(wide))
            summary = self._summaries[key]
            if isinstance(summary, Summary):
                break
            constants[summary] = extents[summary]
        if wide and summary.index_bits == 32:
            raise LaunchError(f"{wide}, which needs a 64-bit index, but the source asks for `@index_bits(32)`")
        check_against(call, summary.parameters, summary.aligned, summary.sizes)
        options = specialization.options_for(call, summary.written, bool(target and target.tma), declined)
        chip, shared_bytes = (target.name, target.shared_bytes) if target else ("", None)
        job = Job(self.unit, self.name, constants, summary.index_bits, chip, options, shared_bytes)
        return Variant(job, summary)

    def compile(self, job: Job) -> Compiled:
        if job.identity not in self._compiled:
            self._compiled[job.identity] = build.build(job)
        return self._compiled[job.identity]

    def remember(self, job: Job, compiled: Compiled) -> None:
        self._compiled[job.identity] = compiled

    def select(self, call: Call, given: Constants, target: Target | None, declined: Collection[str] = ()) -> Variant:
        variant = self.describe(call, given, target, declined)
        if target:
            variant = replace(variant, compiled=self.compile(variant.job))
        self.warn_once(variant.compiled.warnings if variant.compiled else variant.summary.warnings)
        return variant

    def warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                warn(message)
                self._warned.add(message)
