"""Kernel objects."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from sys import modules
from typing import TYPE_CHECKING, Any, TypeVar

from phobos import environment
from phobos.diagnostics import CompileError, LaunchError
from phobos.options import OPTIONAL_STEPS, LaunchBounds
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec, checked_grid, given_grid
from phobos.runtime.compile import build, specialization
from phobos.runtime.compile.assumed import ahead_of_time
from phobos.runtime.compile.build import Compiled, Constants, Job, Unit
from phobos.runtime.compile.variants import Variant, Variants, warn
from phobos.runtime.devices import spills, streams
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import Device, choose_device
from phobos.runtime.launch import recording
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.guards import MISS, settings_of
from phobos.runtime.launch.path import Launchable, Pins, note_writes, through_dynamo
from phobos.runtime.matching import Matched, checked_sizes, match
from phobos.runtime.plan import Plan
from phobos.runtime.tune import tuner
from phobos.runtime.tune.request import Choice, GpuLock, Reference, Request
from phobos.syntax import Header, tree
from phobos.syntax.headers import size_names
from phobos.target import MAX_THREADS, find_target

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from phobos.runtime.gradients.calls import Stage
    from phobos.runtime.gradients.stages import Pass

_NOT_GIVEN: Any = object()
RuleT = TypeVar("RuleT", bound=Callable[..., Any])


class Kernel(Launchable):
    """Call it with its arguments, or index it with a grid first.

    `kernel(*args, pins=None, device=None, stream=None)` writes the outputs that it is given in place, and returns those
    that are left out. `reference` is what the tuner holds the variants to.
    """

    _reference: Reference | None = None
    _rule: Callable[..., Any] | None = None  # from `backward`

    def __init__(self, unit: Unit, name: str, reference: Reference | None = None) -> None:
        self.name = self.__name__ = name
        self._reference = reference
        self._adopt(unit)

    def _adopt(self, unit: Unit) -> None:
        self._use(Variants(unit, self.name))
        self._chosen: dict[tuple[Any, ...], list[Variant]] = {}  # by specialization, so that new shapes are quick

    def _snapshot(self) -> Kernel:
        kernel = Kernel(self.unit, self.name, self._reference)
        kernel._rule = self._rule
        return kernel

    @staticmethod
    def _another(unit: Unit, name: str) -> Kernel:
        return Kernel(unit, name)

    @staticmethod
    def _pass_of(stages: Sequence[Stage], wanted: Collection[str]) -> Pass:
        from phobos.runtime.launch.bound_passes import CachedPass

        return CachedPass(stages, wanted)

    def _kernel_for_gradients(self) -> Kernel:
        return self

    def backward(self, rule: RuleT) -> RuleT:
        """A decorator that gives the kernel `rule(inputs, outputs, cotangents)` in place of its derived gradient.

        Each of those is a tuple in the parameters' order. The rule gives a gradient, or None, for each input.
        """
        if not callable(rule):
            raise LaunchError(f"`{self.name}.backward` takes a function of (inputs, outputs, cotangents), not {rule!r}")
        self._rule = rule
        self._cache.clear()  # it may hold calls that record the earlier rule
        return rule

    @property
    def _current(self) -> Variants:
        if self._refresh:
            self._refresh()
        return self._variants

    @property
    def unit(self) -> Unit:
        return self._current.unit

    @property
    def header(self) -> Header:
        """The parameters and attributes, with every constant at its first value."""
        return self._current.header()

    def __call__(
        self, /, *args: Any, pins: Pins = None, device: str | None = None, stream: Any = None, **named: Any
    ) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return through_dynamo()(self, None, args, named, pins=pins, device=device, stream=stream)
        if self._refresh:
            self._refresh()
        if named:
            return self._call_with_keywords(args, named, None, pins, device, stream)
        settings = None if pins is None and device is None else (None, device, pins, ())
        results = self._cache.latest(args, settings, None, stream)
        if results is MISS:
            return self._launch(args, (), settings, None, pins, device, stream)
        return results

    def __getitem__(self, grid: GridSpec) -> Callable[..., Any]:
        return functools.partial(self._call_on, grid)

    __iter__ = None  # or Python would iterate by indexing, for ever

    def _call_on(
        self,
        grid: GridSpec,
        /,
        *args: Any,
        pins: Pins = None,
        device: str | None = None,
        stream: Any = None,
        **named: Any,
    ) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return through_dynamo()(self, grid, args, named, pins=pins, device=device, stream=stream)
        if self._refresh:
            self._refresh()
        if named:
            return self._call_with_keywords(args, named, grid, pins, device, stream)
        settings = (grid, device, pins, ()) if type(grid) is tuple else settings_of(grid, device, pins, ())
        results = self._cache.latest(args, settings, grid, stream)
        if results is MISS:
            return self._launch(args, (), settings, grid, pins, device, stream)
        return results

    def _call_with_keywords(
        self, args: tuple[Any, ...], named: dict[str, Any], grid: GridSpec, pins: Pins, device: str | None, stream: Any
    ) -> Any:
        pins = self._take_constants(named, pins)
        given, keywords = (*args, *named.values()), tuple(named)
        settings = settings_of(grid, device, pins, keywords)
        results = self._cache.latest(given, settings, grid, stream)
        if results is MISS:
            return self._launch(given, keywords, settings, grid, pins, device, stream)
        return results

    def _take_constants(self, named: dict[str, Any], pins: Pins) -> Pins:
        """Moves the keywords that name constants out of `named`, and returns them with the pins."""
        variants = self._variants
        for name in variants.declared_names:
            if name in named and name not in variants.parameters:
                if pins is not None and type(pins) is not dict:
                    variants.split_pins(pins)  # refuses what is no mapping
                if pins and name in pins:
                    raise LaunchError(f"`{self.name}` got `{name}` both as a keyword and in `pins`")
                pins = {**(pins or {}), name: named.pop(name)}
        return pins

    def _bind(self, matched: Matched, call: Call, constants: Constants, device: Device, grid: GridSpec) -> BoundLaunch:
        variants = self._variants
        mode = isinstance(device, Cuda) and (grid is None or callable(grid)) and environment.autotune()
        settings = device, mode, grid is None, environment.index_bits(), *constants.items()
        key = settings, specialization.key_of(call), *call.types.items(), *variants.divisors(call, constants).values()
        for variant in self._chosen.get(key, ()):
            if variant.fits(call):
                return BoundLaunch(device, variant, call, matched.outputs)
        choice = Choice(variants.fixed_by(call, constants))
        if mode and isinstance(device, Cuda):
            request = self._request(matched, call, choice.constants, device, grid)
            choice = tuner.choose(replace(request, may_search=mode != "nearest"))
        variant = self._select(call, choice, device, grid)
        if not choice.provisional:
            self._chosen.setdefault(key, []).append(variant)
        return BoundLaunch(device, variant, call, matched.outputs, choice.provisional)

    def _request(self, matched: Matched, call: Call, fixed: Constants, device: Cuda, grid: GridSpec) -> Request:
        request = Request(self._variants, device, call, fixed, grid, matched.values, matched.outputs, self._reference)
        return replace(request, declined=self._ruled_out(grid) or None)

    def _ruled_out(self, grid: GridSpec) -> frozenset[str]:
        """The step that fills an SM's shared memory might leave no room for a persistent grid of the caller's."""
        is_persistent = any(attribute.name == "persistent" for attribute in self._variants.definition.attributes)
        return frozenset(["crossing"] if is_persistent and grid is not None else [])

    def _select(self, call: Call, choice: Choice, device: Device, grid: GridSpec) -> Variant:
        declined = choice.declined | self._ruled_out(grid)
        variant = self._variants.select(call, choice.constants, device.target, declined, choice.launch_bounds)
        if isinstance(device, Cuda) and variant.compiled:
            self._variants.warn_once(spills.on_gpu(device.gpu, variant.job, variant.compiled))
        return variant

    def prepare(
        self,
        /,
        *args: Any,
        grid: GridSpec = None,
        pins: Pins = None,
        tune: bool = True,
        device: str | None = None,
        stream: Any = None,
        retune: bool = False,
        declined: Collection[str] | None = None,
        launch_bounds: LaunchBounds | None = None,
        overwrite: Collection[str] = _NOT_GIVEN,
        executor: Executor | None = None,
        gpu_lock: GpuLock = nullcontext,
        turn: GpuLock | None = None,
        **named: Any,
    ) -> Plan:
        """Compiles, tunes and allocates now. It changes no argument but those that `overwrite` names.

        Without `tune`, names that are not pinned take their first values. `retune` ignores a kept result.
        `declined` fixes which of the contract's `optional` steps are left out. `executor` compiles for the tuner,
        which enters `gpu_lock(description)` whenever it uses the GPU. `turn` is 0.1.0's name for that.
        `launch_bounds` are those of an earlier plan, and with them nothing is tuned.
        """
        variants, gpu_lock = self._current, turn or gpu_lock
        if overwrite is not _NOT_GIVEN and "overwrite" in variants.parameters[len(args) :]:
            named["overwrite"], overwrite = overwrite, _NOT_GIVEN
        constants, sizes = variants.split_pins(self._take_constants(named, pins))
        sizes, grid = checked_sizes(sizes), given_grid(grid)
        is_tunable = grid is None or callable(grid)
        if not is_tunable:
            checked_grid(grid)
        matched = match(variants, (*args, *named.values()), tuple(named), constants, sizes, stream)
        call = matched.call(stream)
        place = choose_device(device, call.ordinal)
        steps = None if declined is None else _steps(declined)
        overwritten = frozenset() if overwrite is _NOT_GIVEN else _tensor_names(overwrite, call)
        choice = Choice(variants.fixed_by(call, constants), steps or frozenset(), launch_bounds=_bounds(launch_bounds))
        if isinstance(place, Cuda) and tune and is_tunable and launch_bounds is None and environment.autotune():
            streams.wait_for_other_streams(place.gpu, call)
            request = replace(
                self._request(matched, call, choice.constants, place, grid),
                declined=self._ruled_out(grid) | steps if steps is not None else self._ruled_out(grid) or None,
                retune=retune,
                overwrite=overwritten - matched.outputs.keys(),
                executor=executor,
                gpu_lock=gpu_lock,
            )
            with recording.paused():
                choice = tuner.choose(request)
        if choice.trials:
            note_writes([matched.values[name] for name in overwritten])
            # Calls may have been making do with other values.
            self._chosen.clear()
            variants.recorded.clear()
            self._cache.clear()
        variant = self._select(call, choice, place, grid)
        return Plan(self._snapshot(), variants, place, variant, call, grid, sizes, choice.trials)

    @build.compiling()
    def compile(
        self,
        chip: str | None = None,
        pins: Mapping[str, int | str | None] | None = None,
        *,
        index_bits: int | None = None,
        any_layout: bool = False,
        declined: Collection[str] = (),
    ) -> Compiled:
        """PTX and its contract for any host, as `phobos compile` gives them. `pins` may also fix extents."""
        try:
            target = find_target(environment.chip() if chip is None else str(chip))
        except ValueError as error:
            raise CompileError(None, str(error)) from None
        if index_bits not in (None, 32, 64):
            raise CompileError(None, f"an index has 32 or 64 bits, not {index_bits!r}")
        constants = self._current.checked_pins(pins, size_names(self._current.definition))
        constants = self.unit.with_sizes(self.name, constants)
        bits = self.unit.index_bits(constants, index_bits or environment.index_bits())
        options = ahead_of_time(self._variants.header(constants).parameters, target, any_layout, _steps(declined or ()))
        job = Job(self.unit, self.name, constants, bits, target.name, options)
        compiled = build.build(job)
        warnings = [*compiled.warnings, *spills.ahead_of_time(job, compiled)]
        self._variants.warn_once(warnings)
        return Compiled(compiled.ptx, copy.deepcopy(compiled.contract), warnings, job, compiled.spills)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.unit, self.name, self._reference), {"_rule": self._rule} if self._rule else None

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self._variants.parameters)}) at {self._variants.definition.span}>"


def _tensor_names(names: Collection[str], call: Call) -> frozenset[str]:
    """One name, or several."""
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise LaunchError(f"`overwrite` must list names of tensors, but is {names!r}")
    for name in names:
        if name not in call.tensors:
            cure = tree.suggestion(name, call.tensors) or f"the tensors are: {', '.join(call.tensors)}"
            raise LaunchError(f"`overwrite` names `{name}`, which is no tensor of the kernel\nhelp: {cure}")
    return frozenset(names)


def _bounds(given: object) -> LaunchBounds:
    match given:
        case None:
            return LaunchBounds()
        case (None | int() as threads, None | int() as ctas):
            if threads in (None, *range(32, MAX_THREADS + 1, 32)) and ctas in (None, *range(1, 33)):
                return LaunchBounds(threads, ctas)
    raise LaunchError(f"`launch_bounds` takes the `launch_bounds` of a plan, not {given!r}")


def _steps(declined: Collection[str]) -> frozenset[str]:
    """One name, or several."""
    if isinstance(declined, str):
        declined = [declined]
    if not (isinstance(declined, Collection) and all(isinstance(step, str) for step in declined)):
        raise LaunchError(f"`declined` must list names of optional steps, but is {declined!r}")
    for step in sorted(set(declined) - set(OPTIONAL_STEPS)):
        cure = tree.suggestion(step, OPTIONAL_STEPS) or f"the steps are: {', '.join(OPTIONAL_STEPS)}"
        warn(f"`declined` names `{step}`, which is no optional step of the compiler; {cure}")
    return frozenset(declined)
