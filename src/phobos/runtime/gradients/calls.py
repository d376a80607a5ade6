"""A call whose gradients may be asked for, and how the kernels of its passes are run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.arguments.outputs import Output
from phobos.runtime.compile.build import Constants, Summary
from phobos.runtime.matching import Matched


@dataclass
class Launch:
    """A kernel with all but its arguments."""

    kernel: Any
    grid: GridSpec
    pins: Mapping[str, Any]
    device: str | None
    names: Sequence[str] = ()  # of the arguments that come by position, if outputs may stand between those

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self.names:
            args, named = (), dict(zip(self.names, args, strict=False)) | named
        return self.kernel._call_on(self.grid, *args, **named, pins=self.pins or None, device=self.device)


class Stage(NamedTuple):
    """One launch of a pass. Arrays go by the names of the kernel's parameters."""

    launch: Launch
    inputs: Sequence[str]
    existing: Sequence[str]  # the outputs that an earlier stage has written to
    new: Mapping[str, Output]

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.existing, *self.new]


# Takes a kernel's launch, its inputs, the outputs that exist already and those that do not. Gives all the outputs.
Runner = Callable[[Launch, Mapping[str, Any], Mapping[str, Any], Mapping[str, Output]], dict[str, Any]]


def run_now(
    launch: Callable[..., Any], inputs: Mapping[str, Any], given: Mapping[str, Any], new: Mapping[str, Output]
) -> dict[str, Any]:
    results = launch(**inputs, **given) if given else launch(*inputs.values())
    return {**given, **dict(zip(new, [results] if len(new) == 1 else results or (), strict=True))}


class Itself:
    """A call of the kernel as the caller would have made it, without its arrays."""

    def __init__(self, launchable: Any, matched: Matched, pins: Constants, grid: GridSpec, device: str | None) -> None:
        self.kernel, self.variants = launchable._kernel_for_gradients(), launchable._variants
        self.pins, self.grid, self.device = pins, grid, device
        self.inputs = [name for name in self.variants.parameters if name in matched.names]
        self.outputs, self.sizes, self.extents = matched.outputs, matched.sizes, matched.extents()
        self.dtypes = {name: tensor.dtype for name, tensor in matched.binder.tensors.items()}
        scalars = [p.name for p in matched.binder.header.parameters if p.shape is None and not p.dtype.is_float]
        self.integers = {name: matched.values[name] for name in scalars}
        call = SimpleNamespace(types=matched.binder.constants, tensors=matched.binder.tensors)
        self.fixed = self.variants.fixed_by(cast(Call, call), pins)

    def first_variant(self) -> tuple[Constants, Constants, Summary]:
        """The constants that the call fixes, all those of the first variant that it can take, and that variant."""
        variants, free = self.variants, self.variants.free(self.fixed)
        firsts, summary = variants.first_valid(
            self.fixed, lambda own: variants.summarize(variants.header(own), self.extents)
        )
        is_first = all(firsts[name] == values[0] for name, values in free.items())
        return {name: value for name, value in firsts.items() if name not in free or not is_first}, firsts, summary

    def stage(self, pins: Constants) -> Stage:
        launch = Launch(self.kernel, self.grid, {**self.pins, **self.sizes, **pins}, self.device, self.inputs)
        return Stage(launch, self.inputs, (), self.outputs)

    def run(self, inputs: Sequence[Any], pins: Constants, runner: Runner = run_now) -> tuple[Any, ...]:
        launch = self.stage(pins).launch
        return tuple(runner(launch, dict(zip(self.inputs, inputs, strict=True)), {}, self.outputs).values())
