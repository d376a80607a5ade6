"""The forward and the backward pass of one call: which kernels they launch, and with what sizes."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

from phobos.diagnostics import DoesNotFit, LaunchError
from phobos.dtypes import DTYPES
from phobos.frozen import frozen
from phobos.gradients.plan import Derivation, Step, value_of
from phobos.runtime.arguments.grid import padded
from phobos.runtime.arguments.outputs import Output
from phobos.runtime.compile import build, cache
from phobos.runtime.compile.build import Constants, Unit
from phobos.runtime.compile.variants import Variants, needs_grid
from phobos.runtime.gradients.calls import Itself, Launch, Runner, Stage, run_now
from phobos.runtime.gradients.folded_grids import takes_each_once
from phobos.runtime.gradients.own_rules import OwnRule
from phobos.runtime.gradients.stages import Pass, selector
from phobos.syntax import make_source, parse_program


class Derived:
    """A derivation, and its kernels."""

    def __init__(self, derivation: Derivation, name: str) -> None:
        self.derivation = derivation
        program = parse_program(make_source(derivation.source, f"<gradients of {name}>"))
        # Each is alone in its program, so that one kernel's dots do not widen the index of the others.
        self._units = {own: Unit(replace(program, kernels={own: kernel})) for own, kernel in program.kernels.items()}
        self._kernels: dict[str, Any] = {}

    def kernel(self, name: str, make: Callable[[Unit, str], Any]) -> Any:
        """`make` comes from the caller, since kernel objects lie above this folder."""
        return self._kernels.get(name) or self._kernels.setdefault(name, make(self._units[name], name))


@build.compiling()
def derive_now(unit: Unit, name: str, *args: Any) -> Derivation:
    from phobos.gradients.derivation import derive

    wrt, constants, bits, axes, may_assume = args
    return derive(unit.program, name, wrt, constants, bits, unit.library, axes, may_assume)


def derivation_of(unit: Unit, name: str, *args: Any) -> Derivation:
    """Behind the disk cache."""
    key = cache.digest(unit.digest, name, *args, "derived")
    if (entry := cache.read("checked", key)) is not None:
        return Derivation.from_json(entry)
    derivation = derive_now(unit, name, *args)
    cache.write("checked", key, asdict(derivation))
    return derivation


def derived(
    variants: Variants, constants: Constants, bits: int, wrt: Sequence[str] | None, axes: int | None, may_assume: bool
) -> Derived:
    key = *constants.items(), bits, None if wrt is None else tuple(wrt), axes, may_assume
    with build.compiling():
        if key not in variants.derived:
            derivation = derivation_of(variants.unit, variants.name, wrt, constants, bits, axes, may_assume)
            variants.derived[key] = Derived(derivation, variants.name)
    return cast(Derived, variants.derived[key])


@frozen
class _Grid:
    """Equal ones are one to PyTorch's operators, which two closures would not be."""

    step: Step
    scalars: tuple[tuple[str, int], ...]

    def __call__(self, meta: Mapping[str, Any]) -> tuple[Any, ...]:
        values = {**meta, **dict(self.scalars)} if self.scalars else meta
        return tuple([value_of(size, values) for size in self.step.grid])


def _smaller(variants: Variants) -> Iterator[dict[str, int]]:
    """The other combinations of tuned values, and then tiles below any of those."""
    yield from itertools.islice(variants.combinations({}), 1, None)
    least = {name: min(values) for name, values in variants.free({}).items()}
    for most in 32, 16:
        yield {name: min(value, most) if name.startswith("B") else value for name, value in least.items()}


class _Fitting(Launch):
    """Untuned, it takes the first values that fit the device."""

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        try:
            return super().__call__(*args, **named)
        except DoesNotFit:
            for tuned in _smaller(self.kernel._variants):
                pins = {**self.pins, **tuned}
                with contextlib.suppress(DoesNotFit):
                    results, self.pins = Launch(self.kernel, self.grid, pins, self.device)(*args, **named), pins
                    return results
            raise


class Passes:
    """For calls with these sizes and integer scalars. Arrays go by the names of the derivation's source."""

    def __init__(self, itself: Itself, wrt: Collection[str] | None) -> None:
        self.itself, self.scalars = itself, dict[str, Any]()
        self.sizes: dict[str, Any] = {**itself.extents, **itself.integers}
        fixed, firsts, summary = itself.first_variant()
        derive_for = functools.partial(
            derived, itself.variants, fixed, summary.index_bits, None if wrt is None else sorted(wrt)
        )
        if (grid := itself.grid) is None and summary.grid is None:
            raise needs_grid(itself.variants.name)
        self._first_meta = {**itself.extents, **firsts}
        given = None if grid is None else padded(grid(self._first_meta.copy()) if callable(grid) else grid)
        self._given_grid = given
        self.derived, axes = derive_for(None, True), None
        if given:
            self._take_grid(given)
            is_its_grid = padded(self.values_of(self.derivation.grid)) == given
            if not (is_its_grid and takes_each_once(self.derivation.coordinates, given, self.sizes)):
                axes = 1 + max((axis for axis, size in enumerate(given) if size != 1), default=0)
                self.derived = derive_for(axes, True)
                self._take_grid(given)
        if any(value < 0 for value in self.values_of(self.derivation.assumed)):
            self.derived = derive_for(axes, False)
        derivation = self.derivation
        self.sizes |= {name: value_of(size, self.sizes) for name, size in derivation.extents.items()}
        self._plan_backward()
        self._plan_forward()

    def _plan_backward(self) -> None:
        derivation, outputs = self.derivation, self.itself.outputs
        self.wanted, gradients = list(derivation.gradients), list(derivation.gradients.values())
        self._backward: Pass = self.itself.kernel._pass_of(self._stages(derivation.backward), gradients)
        known = [*(derivation.cotangents.get(name, "") for name in outputs), *self.scalars]
        self.kept = [name for name in self._backward.takes if name not in known]  # from the forward pass
        self._backward_inputs = selector(self._backward.takes, [*self.kept, *known])
        self._gradients = selector(gradients, self._backward.gives)

    def _plan_forward(self) -> None:
        step, itself = self.derivation.forward, self.itself
        stages = self._stages([step]) if step else [itself.stage(self.derivation.pins)]
        self._forward: Pass = itself.kernel._pass_of(stages, [*itself.outputs, *self.kept])
        self._forward_inputs = selector(self._forward.takes, [*itself.inputs, *self.scalars])
        names = [*itself.inputs, *self._forward.gives]
        self._outputs, self._kept = selector(list(itself.outputs), names), selector(self.kept, names)

    def on_grid(self, function: Callable[[dict[str, Any]], Any]) -> Passes | None:
        """The passes for another function as the grid, if that gives the same sizes at the first tuned values."""
        if padded(function(self._first_meta.copy())) != self._given_grid:
            return None
        if self.derivation.forward:
            return self
        other = copy.copy(self)
        other.itself = copy.copy(self.itself)
        other.itself.grid = function
        other._plan_forward()
        return other

    @property
    def derivation(self) -> Derivation:
        return self.derived.derivation

    def _take_grid(self, given: Sequence[Any]) -> None:
        self.scalars = dict(zip(self.derivation.given_grid, itertools.chain(given, itertools.repeat(1)), strict=False))
        self.sizes |= self.scalars

    def values_of(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value_of(size, self.sizes) for size in sizes)

    def _output(self, name: str) -> Output:
        dtype, shape = self.derivation.tensors[name]
        return Output(self.values_of(shape), DTYPES[dtype])

    def _launch_of(self, step: Step) -> Launch:
        grid = _Grid(step, tuple((name, int(self.sizes[name])) for name in step.grid_scalars))
        sizes = {name: self.sizes[name] for name in step.pins}
        kernel = self.derived.kernel(step.kernel, self.itself.kernel._another)
        return _Fitting(kernel, grid, sizes, self.itself.device)

    def _stages(self, steps: Sequence[Step]) -> list[Stage]:
        stages = []
        for at, step in enumerate(steps):
            existing = [name for name in step.outputs if any(name in other.outputs for other in steps[:at])]
            new = {name: self._output(name) for name in step.outputs if name not in existing}
            stages.append(Stage(self._launch_of(step), step.inputs, existing, new))
        return stages

    def forward(self, inputs: Sequence[Any], runner: Runner = run_now) -> tuple[tuple[Any, ...], list[Any]]:
        """The outputs, and what the backward pass needs: a value for each of `kept`."""
        values = *inputs, *self._forward(self._forward_inputs((*inputs, *self.scalars.values())), runner)
        return tuple(self._outputs(values)), list(self._kept(values))

    def backward(self, kept: Sequence[Any], cotangents: Sequence[Any], runner: Runner = run_now) -> dict[str, Any]:
        """Takes a cotangent for each output, which for one of integers may be anything."""
        written = self._backward(self._backward_inputs((*kept, *cotangents, *self.scalars.values())), runner)
        return dict(zip(self.wanted, self._gradients(written), strict=True))


def passes_of(itself: Itself, wrt: Collection[str] | None) -> Passes | OwnRule:
    name, (_, _, summary) = itself.variants.name, itself.first_variant()
    for output in summary.outputs:
        if output not in itself.outputs:
            raise LaunchError(f"`{name}` has no gradient if it is given its output `{output}`\nhelp: leave it out")
    return OwnRule(itself, wrt) if itself.kernel._rule else Passes(itself, wrt)
