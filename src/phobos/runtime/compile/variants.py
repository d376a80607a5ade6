"""Finds the variant of a kernel that a call needs, and remembers those that it has met."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from phobos import environment
from phobos.contract import Formula
from phobos.diagnostics import CompileError, LaunchError, PerformanceWarning
from phobos.dtypes import DTYPES
from phobos.frozen import frozen
from phobos.options import LaunchBounds
from phobos.runtime import forks
from phobos.runtime.arguments.call import Call, check_against, check_header, declared_shapes, extents_of
from phobos.runtime.arguments.grid import Grid, GridSpec, axes_to_fold, checked_grid
from phobos.runtime.compile import build, specialization
from phobos.runtime.compile.build import Compiled, Constants, Job, Summary, Unit
from phobos.syntax import Header, header, tree
from phobos.syntax.headers import ABSENT, DECLARING
from phobos.target import Target

T = TypeVar("T")


class NeedsGrid(LaunchError):
    """No grid was given, and none can be inferred."""


def needs_grid(name: str) -> NeedsGrid:
    return NeedsGrid(
        f"cannot infer the grid of `{name}`: some axis of `ctx.block` walks no tensor in constant steps\n"
        f"help: give one, as in `{name}[8, 4](...)` or `{name}[lambda meta: (...)](...)`"
    )


@frozen
class Variant:
    """A kernel with every constant fixed, for one specialization. On `cpu` it is not compiled."""

    job: Job
    summary: Summary
    compiled: Compiled | None = None

    def meta(self, call: Call) -> dict[str, Any]:
        """What a grid's function sees: the extents and the constants."""
        declared = {parameter["name"]: parameter.get("shape", ()) for parameter in self.summary.parameters}
        texts = {name: value for name, value in self.job.constants.items() if isinstance(value, str)}
        floats = {name: float(text) for name, text in texts.items() if text not in DTYPES and text != ABSENT}
        return {**extents_of(declared, call.tensors), **self.job.constants, **floats}

    def fits(self, call: Call) -> bool:
        """Whether it can run a call whose `specialization.key_of` is that of the call for which it was chosen."""
        summary = self.summary
        try:
            check_against(call, summary.parameters, summary.aligned, summary.sizes)
        except LaunchError:
            return False
        return specialization.overlaps_of(call, summary.written) == self.job.options.overlaps

    def for_grid(self, grid: Grid) -> Variant:
        """This variant if its entry can take the grid, and otherwise one that is compiled to take it folded."""
        axes = axes_to_fold(grid)
        if not self.compiled or axes <= max(self.job.folded_axes, self.summary.folded_axes):
            return self
        if axes not in self._folded:
            job = replace(self.job, folded_axes=axes)
            self._folded[axes] = Variant(job, self.summary, build.build(job))
        return self._folded[axes]

    @functools.cached_property
    def _folded(self) -> dict[int, Variant]:
        return {}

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
            raise needs_grid(self.job.name)
        return checked_grid([call.evaluate(formula, resident=resident) for formula in formulas], "the inferred grid")


def warn(message: str) -> None:
    """Warns of slow code, at the nearest caller outside Phobos."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("phobos."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)


class Variants:
    """The variants of one kernel."""

    def __init__(self, unit: Unit, name: str) -> None:
        self.unit, self.name = unit, name
        self.definition = unit.program.kernels[name]
        self.parameters = tuple(parameter.name for parameter in self.definition.parameters)
        self.optional = tuple(parameter.name for parameter in self.definition.parameters if parameter.is_optional)
        self.tuned: dict[str, dict[str, Any]] = {}  # the tuner's results, by their keys
        self.tuning = forks.lock()
        self.derived: dict[Any, Any] = {}  # backward kernels, by the constants and the gradients that they are for
        self.recorded: dict[Any, Any] = {}  # the passes of recent calls under autograd, by their sizes
        self._headers: dict[Any, Header] = {}
        self._summaries: dict[Any, Summary | str] = {}
        self._compiled: dict[Any, Compiled] = {}
        self._written: dict[Any, set[str]] = {}
        self._outputs: dict[Any, list[str]] = {}
        self._warned: set[str] = set()

    def header(self, constants: Constants | None = None) -> Header:
        key = tuple(constants.items()) if constants else ()
        if key not in self._headers:
            self._headers[key] = header(self.definition, constants)
        return self._headers[key]

    def signature(self, pins: Constants) -> Header:
        """All the parameters, and the constants. The other attributes may not allow the first values."""
        key = (None, *pins.items())
        if key not in self._headers:
            given = {name: value for name, value in pins.items() if name not in self.optional}
            self._headers[key] = header(replace(self.definition, attributes=self._declaring), given)
        return self._headers[key]

    @functools.cached_property
    def prints(self) -> bool:
        """Whether it may: the kernel or some function of its file calls `print`."""
        roots = self.definition, *self.unit.program.functions.values()
        return any(isinstance(node, tree.Call) and node.callee.name == "print" for r in roots for node in tree.walk(r))

    @functools.cached_property
    def _declaring(self) -> tuple[tree.Attribute, ...]:
        return tuple(found for found in self.definition.attributes if found.name in DECLARING)

    @functools.cached_property
    def declared_names(self) -> list[str]:
        """The names that `@autotune`, `@const` and `@types` declare."""
        return [argument.name.name for attribute in self._declaring for argument in attribute.args if argument.name]

    @functools.cached_property
    def _float_names(self) -> set[str]:
        arguments = [argument for attribute in self._declaring for argument in attribute.args]
        return {found.name.name for found in arguments if isinstance(found, tree.FloatDefault) and found.name}

    @functools.cached_property
    def extent_names(self) -> list[str]:
        return self.signature({}).extents

    @functools.cached_property
    def unbound_names(self) -> list[str]:
        """The extents in formulas that a call may not give otherwise. Pinning one makes it a constant."""
        without_optional = dict.fromkeys(self.optional, ABSENT)
        return list(header(replace(self.definition, attributes=self._declaring), without_optional).unbound)

    @functools.cached_property
    def promised(self) -> list[tuple[str, str, int]]:
        """The extents that `@aligned` names, with each tensor and axis that have them."""
        attributes = [attribute for attribute in self.definition.attributes if attribute.name == "aligned"]
        names = {argument.name.name for attribute in attributes for argument in attribute.args if argument.name}
        return [
            (size, tensor, axis)
            for tensor, shape in declared_shapes(self.signature({})).items()
            for axis, size in enumerate(shape)
            if isinstance(size, str) and size in names
        ]

    def divisors(self, call: Call, fixed: Constants) -> dict[str, int]:
        """What decides which tuned values keep the promises of `@aligned`, for each extent that it names."""
        if not self.promised:
            return {}
        tiles = math.lcm(*(value for values in self.free(fixed).values() for value in values if value > 0))
        tensors = call.tensors
        return {name: math.gcd(tensors[t].shape[axis], tiles) for name, t, axis in self.promised if t in tensors}

    def free(self, fixed: Constants) -> dict[str, tuple[int, ...]]:
        """The tuned names that are still open, with their values."""
        return {name: values for name, values in self.signature(fixed).tuned.items() if name not in fixed}

    def combinations(self, fixed: Constants) -> Iterable[dict[str, int]]:
        """Each choice of values for the names that are not fixed, starting with their first values."""
        free = self.free(fixed)
        return (dict(zip(free, values, strict=True)) for values in itertools.product(*free.values()))

    def first_valid(self, fixed: Constants, attempt: Callable[[Constants], T]) -> T:
        """The attempt's result for the first combination that it takes. If it takes none, the first error."""
        errors = []
        for pins in self.combinations(fixed):
            try:
                return attempt({**fixed, **pins})
            except (CompileError, LaunchError) as error:
                errors.append(error)
        raise errors[0]

    def possibly_written(self, pins: Constants) -> set[str]:
        """The tensors that some variant with these pins writes, and perhaps more."""
        key = tuple(pins.items())
        if key not in self._written:
            free = self.free(pins)
            settled = {name: value for name, value in self.signature(pins).constants.items() if name not in free}
            self._written[key] = self.unit.possibly_written(self.name, settled)
        return self._written[key]

    def split_pins(self, pins: Mapping[str, Any] | None) -> tuple[dict[str, int | str], dict[str, Any]]:
        """A call's pins as constants and extents. The extents only size outputs, and compile nothing new."""
        if not pins or not isinstance(pins, Mapping):
            return self.checked_pins(pins), {}
        extents = [name for name in self.extent_names if name not in self.unbound_names]
        sizes = {name: value for name, value in pins.items() if name in extents}
        return self.checked_pins({name: value for name, value in pins.items() if name not in sizes}), sizes

    def checked_pins(self, pins: Mapping[str, Any] | None, also: Iterable[str] = ()) -> dict[str, int | str]:
        if pins is None:
            return {}
        if not isinstance(pins, Mapping):
            raise LaunchError(f"`pins` must map names to integers, but is {pins!r}")
        checked: dict[str, int | str] = {}
        for name, value in pins.items():
            known = list(dict.fromkeys([*self.declared_names, *self.unbound_names, *self.optional, *also]))
            if name not in known:
                cure = tree.suggestion(str(name), known) or f"its constants are: {', '.join(known) or 'none'}"
                raise LaunchError(f"`{self.name}` has no constant `{name}` to pin\nhelp: {cure}")
            if name in self.optional and value is None:
                value = ABSENT
            if name in self._float_names:
                # `torch.compile` makes a symbol of a float that changes. `float` has it trace again for each value.
                if not isinstance(value, numbers.Real | str) and type(value).__name__ not in ("SymFloat", "SymInt"):
                    raise LaunchError(f"`{name}` must be pinned to a number, not {value!r}")
                value = value if isinstance(value, str) else repr(float(value))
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
        for name in self.optional:
            if name in pins and name in call.tensors:
                raise LaunchError(f"`{name}` is pinned to {pins[name]}, but the call gives it a tensor")
        fixed, tuned = {**pins, **call.types}, self.signature(pins).tuned
        for parameter in self.definition.parameters:
            for axis, size in enumerate(parameter.type.sizes if parameter.name in call.tensors else ()):
                if isinstance(size, tree.Name) and call.tensors[parameter.name].shape[axis] in tuned.get(size.name, ()):
                    fixed.setdefault(size.name, call.tensors[parameter.name].shape[axis])
        return fixed

    def summarize(self, found: Header, extents: Mapping[str, int], wide: bool = False) -> tuple[Constants, Summary]:
        """Checks the kernel. Its constants are the header's, and those of the extents that it needs as constants."""
        constants: dict[str, int | str] = dict(found.constants)
        constants |= {name: dtype.name for name, dtype in found.bound_types.items()}
        constants |= {name: repr(number) for name, number in found.floats.items()}
        constants |= dict.fromkeys(found.absent, ABSENT)
        for name in found.unbound:
            cure = f'give it as in `pins={{"{name}": 1024}}`'
            raise LaunchError(f"no axis has the size `{name}` alone, so the arguments do not give it\nhelp: {cure}")
        requested = environment.index_bits()
        while True:
            key = (*constants.items(), requested, wide)
            if key not in self._summaries:
                self._summaries[key] = build.summarize(self.unit, self.name, constants, requested, wide)
            summary = self._summaries[key]
            if isinstance(summary, Summary):
                if not (known := {name: int(extents[name]) for name in summary.wanted_extents if name in extents}):
                    return constants, summary
                constants |= known
                continue
            if summary not in extents:
                cure = f'give it as in `pins={{"{summary}": 1024}}`, or pass the tensor that has it'
                raise LaunchError(f"cannot allocate the outputs: no input has the extent `{summary}`\nhelp: {cure}")
            constants[summary] = int(extents[summary])

    def outputs(self, fixed: Constants, extents: Mapping[str, int]) -> list[str]:
        """The outputs of the first variant that can be checked with these pins and types."""
        key = tuple(fixed.items())
        if key in self._outputs:
            return self._outputs[key]
        constants, summary = self.first_valid(fixed, lambda pins: self.summarize(self.header(pins), extents))
        if constants.keys().isdisjoint(extents):  # or another size might have other outputs
            self._outputs[key] = list(summary.outputs)
        return list(summary.outputs)

    def describe(self, call: Call, given: Constants, target: Target | None, declined: Collection[str] = ()) -> Variant:
        """Checks the call against the kernel. Names that `given` leaves out take their first values."""
        found = self.header(given)
        extents = check_header(call, found)
        wide = specialization.needs_wide_index(call)
        constants, summary = self.summarize(found, extents, bool(wide))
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

    def select(
        self,
        call: Call,
        given: Constants,
        target: Target | None,
        declined: Collection[str] = (),
        launch_bounds: LaunchBounds | None = None,
    ) -> Variant:
        variant = self.describe(call, given, target, declined)
        variant = replace(variant, job=variant.job.with_launch_bounds(launch_bounds))
        if target:
            variant = replace(variant, compiled=self.compile(variant.job))
        self.warn_once(variant.compiled.warnings if variant.compiled else variant.summary.warnings)
        return variant

    def warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warned:
                warn(message)
                self._warned.add(message)
