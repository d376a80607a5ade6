"""Kernel objects, and the modules that hold them."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from sys import modules
from typing import TYPE_CHECKING, Any

from phobos import environment
from phobos.diagnostics import CompileError, LaunchError, Source
from phobos.options import OPTIONAL_STEPS
from phobos.runtime.arguments.call import Call, bind
from phobos.runtime.compile import build
from phobos.runtime.compile.assumed import ahead_of_time
from phobos.runtime.compile.build import Compiled, Constants, Job, Unit
from phobos.runtime.compile.variants import GridSpec, Variant, Variants, given_grid, warn
from phobos.runtime.devices import spills
from phobos.runtime.devices.cuda import Cuda, wait_for_other_streams
from phobos.runtime.devices.device import Device, choose_device
from phobos.runtime.devices.marshal import checked_grid
from phobos.runtime.launch.quick import is_fixed
from phobos.runtime.launch.ready import Launchable, Ready, is_traced, untraced
from phobos.runtime.plan import Plan
from phobos.runtime.tune import tuner
from phobos.syntax import Header, make_source, parse_program, read_source, tree
from phobos.target import find_target

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Kernel(Launchable):
    """Call it with its arguments, or index it with a grid first.

    `kernel(*args, pins=None, device=None, stream=None)` writes its outputs in place and returns nothing.
    """

    _refresh: Callable[[], None] | None = None  # called before each use of a kernel whose program can change

    def __init__(self, unit: Unit, name: str) -> None:
        self.name = self.__name__ = name
        self._adopt(unit)

    def _adopt(self, unit: Unit) -> None:
        Launchable.__init__(self, Variants(unit, self.name))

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
        self,
        /,
        *args: Any,
        pins: Mapping[str, int] | None = None,
        device: str | None = None,
        stream: Any = None,
        **named: Any,
    ) -> None:
        if "torch._dynamo" in modules and is_traced():
            return untraced()(self, *args, pins=pins, device=device, stream=stream, **named)
        if self._refresh:
            self._refresh()
        settings = None if pins is None and device is None else (None, device, pins)
        if named or not self._quick.latest(args, settings, None, stream):
            self._launch(self._in_order(args, named), settings, None, pins, device, stream)

    def __getitem__(self, grid: GridSpec) -> Callable[..., None]:
        return functools.partial(self._launch_on, grid)

    __iter__ = None  # or Python would iterate by indexing, for ever

    def _launch_on(
        self,
        grid: GridSpec,
        /,
        *args: Any,
        pins: Mapping[str, int] | None = None,
        device: str | None = None,
        stream: Any = None,
        **named: Any,
    ) -> None:
        if "torch._dynamo" in modules and is_traced():
            return untraced()(self._launch_on, grid, *args, pins=pins, device=device, stream=stream, **named)
        if self._refresh:
            self._refresh()
        settings = (grid if is_fixed(grid) else str(callable(grid)), device, pins)
        if named or not self._quick.latest(args, settings, grid, stream):
            self._launch(self._in_order(args, named), settings, grid, pins, device, stream)

    def _choose(self, call: Call, pins: Constants, device: Device, grid: GridSpec) -> Ready:
        choice = tuner.Choice(self._variants.fixed_by(call, pins))
        if isinstance(device, Cuda) and (grid is None or callable(grid)) and environment.autotune():
            choice = tuner.choose(self._variants, device, call, choice.constants, grid)
        variant = self._variants.select(call, choice.constants, device.target, choice.declined)
        self._warn_of_spills(device, variant)
        return Ready(device, variant, call, choice.provisional)

    def _warn_of_spills(self, device: Device, variant: Variant) -> None:
        if isinstance(device, Cuda) and variant.compiled:
            self._variants.warn_once(spills.on_gpu(device.gpu, variant.job, variant.compiled))

    def prepare(
        self,
        /,
        *args: Any,
        grid: GridSpec = None,
        pins: Mapping[str, int] | None = None,
        tune: bool = True,
        device: str | None = None,
        stream: Any = None,
        retune: bool = False,
        declined: Collection[str] | None = None,
        executor: Executor | None = None,
        turn: tuner.Turn = nullcontext,
        **named: Any,
    ) -> Plan:
        """Compiles, tunes and allocates now, and leaves the arguments as they are.

        Without `tune`, names that are not pinned take their first values. `retune` ignores a kept result.
        `declined` fixes which of the contract's `optional` steps are left out. `executor` compiles for the tuner,
        which enters `turn(description)` whenever it times.
        """
        variants = self._current
        checked, grid = variants.checked_pins(pins), given_grid(grid)
        tunable = grid is None or callable(grid)
        if not tunable:
            checked_grid(grid)
        call = bind(variants.signature(checked), self._in_order(args, named), stream)
        place = choose_device(device, call.ordinal)
        steps = None if declined is None else _steps(declined)
        choice = tuner.Choice(variants.fixed_by(call, checked), steps or frozenset())
        if isinstance(place, Cuda) and tune and tunable and environment.autotune():
            wait_for_other_streams(place.gpu, call)
            choice = tuner.choose(variants, place, call, choice.constants, grid, steps, retune, executor, turn)
        variant = variants.select(call, choice.constants, place.target, choice.declined)
        self._warn_of_spills(place, variant)
        return Plan(variants, place, variant, call, grid, choice.trials)

    @build.compiling()
    def compile(
        self,
        chip: str | None = None,
        pins: Mapping[str, int | str] | None = None,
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
        sizes = [size for parameter in self._current.definition.parameters for size in parameter.type.sizes]
        constants = self._variants.checked_pins(pins, [size.name for size in sizes if isinstance(size, tree.Name)])
        constants = self.unit.with_sizes(self.name, constants)
        bits = self.unit.index_bits(constants, index_bits or environment.index_bits())
        options = ahead_of_time(self._variants.header(constants).parameters, target, any_layout, _steps(declined or ()))
        compiled = build.build(job := Job(self.unit, self.name, constants, bits, target.name, options))
        self._variants.warn_once(warnings := [*compiled.warnings, *spills.ahead_of_time(job, compiled)])
        return Compiled(compiled.ptx, copy.deepcopy(compiled.contract), warnings, job, compiled.spills)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.unit, self.name)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self._names)}) at {self._variants.definition.span}>"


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


class Module:
    """The kernels of one source, as attributes and by name. Iterating gives the names."""

    def __init__(self, source_name: str, kernels: Mapping[str, Kernel]) -> None:
        self._source_name, self._kernels = source_name, dict(kernels)
        vars(self).update({name: kernel for name, kernel in self._kernels.items() if name not in vars(self)})

    def _missing(self, name: str) -> str:
        cure = tree.suggestion(name, self._kernels) or f"its kernels are: {', '.join(self._kernels) or 'none'}"
        return f"{self._source_name} has no kernel `{name}`; {cure}"

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name) if name.startswith("_") else NoSuchKernel(self._missing(name))

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str) or name not in self._kernels:
            raise NoSuchKernel(self._missing(str(name)))
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._source_name, self._kernels)

    def __repr__(self) -> str:
        return f"<kernels of {self._source_name}: {', '.join(self._kernels)}>"


class NoSuchKernel(LaunchError, AttributeError, LookupError):
    pass


def load(path: str | os.PathLike[str]) -> Module:
    """The kernels of a `.ph` file, or of a `.py` file, which is run. Each is checked and compiled at its first use."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (file := os.fsdecode(path)):
        raise CompileError(None, f"`load` takes the path of a file, not {path!r}")
    if file.endswith(".py"):
        from phobos.runtime.scripts import names_defined_by

        return Module(
            file, {name: value for name, value in names_defined_by(file).items() if isinstance(value, Kernel)}
        )
    return _module_of(read_source(file))


def parse(text: str, name: str = "<string>") -> Module:
    """The kernels of a text, which diagnostics will call `name`."""
    if not isinstance(text, str | bytes):
        raise CompileError(None, f"`parse` takes the text of a program, not {text!r}", "`load` reads a file")
    return _module_of(make_source(text, str(name)))


def _module_of(source: Source) -> Module:
    unit = Unit(parse_program(source))
    return Module(source.name, {name: Kernel(unit, name) for name in unit.program.kernels})
