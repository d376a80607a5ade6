"""The path of a call, from its arguments to a launch. Kernels and plans differ only in how they pick the variant."""

from __future__ import annotations

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from phobos import environment
from phobos.runtime.arguments import interop, ordering
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.call import Call, Number, bind, in_order
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import GridSpec, Variant, Variants, given_grid
from phobos.runtime.devices import cuda
from phobos.runtime.devices.device import Device, Launcher, choose_device
from phobos.runtime.devices.marshal import checked_grid
from phobos.runtime.launch.quick import MOST_LAYOUTS, Quick


class Ready:
    """A variant on a device, for calls of one layout. A `provisional` one stands in for a result not yet tuned."""

    def __init__(self, device: Device, variant: Variant, call: Call, provisional: bool = False) -> None:
        self.device, self.variant, self.call, self.provisional = device, variant, call.detached(), provisional
        self.meta = variant.meta(call)
        self.written = [call.order.index(name) for name in variant.summary.written]
        self.launchers: dict[Any, Launcher] = {}

    def launcher(self, grid: GridSpec) -> Launcher:
        """For a grid that is not a function."""
        sizes = None if grid is None else checked_grid(grid)
        if sizes not in self.launchers:
            if len(self.launchers) >= MOST_LAYOUTS:
                self.launchers.clear()
            self.launchers[sizes] = self.make_launcher(sizes)
        launcher = self.launchers[sizes]
        if type(grid) is int or (type(grid) is tuple and all(type(size) is int for size in grid)):
            self.launchers[grid] = launcher
        return launcher

    def make_launcher(self, grid: GridSpec) -> Launcher:
        return self.device.launcher(self.variant, self.call, grid)

    def launch(self, grid: GridSpec, values: Sequence[Number], stream: int) -> None:
        if callable(grid) and (grid := grid(self.meta.copy())) is None:
            checked_grid(grid, "the result of the grid's function")
        try:
            launcher = self.launchers.get(grid)
        except TypeError:
            launcher = None
        (launcher or self.launcher(grid))(values, stream)


def _frozen(settings: tuple[Any, ...] | None, pins: Constants) -> tuple[Any, ...] | None:
    """Equal settings, with nothing in them that the caller can still change."""
    if settings is None:
        return None
    grid, device, given = settings
    return tuple(map(operator.index, grid)) if type(grid) is tuple else grid, device, None if given is None else pins


def is_traced() -> bool:
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def untraced() -> Callable[..., None]:
    from phobos.runtime.launch.untraced import launch_outside_graph_or_use_phobos_torch_op

    return launch_outside_graph_or_use_phobos_torch_op


class Launchable(ABC):
    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._names = [parameter.name for parameter in variants.definition.parameters]
        self._readies: dict[tuple[Any, ...], Ready] = {}
        parameters = enumerate(variants.definition.parameters)
        self._quick = Quick([position for position, parameter in parameters if parameter.type.kind == "tensor"])

    @abstractmethod
    def _choose(self, call: Call, pins: Constants, device: Device, grid: GridSpec) -> Ready: ...

    def _traced_settings(self, pins: Constants, device: str | None) -> tuple[Constants, str | None]:
        """The pins and the device of the operator that stands for a call in a tracer's graph."""
        return pins, device

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if not named and len(args) == len(self._names):
            return args
        return in_order(self._variants.name, self._names, args, named)

    def _launch(
        self,
        args: Sequence[Any],
        settings: tuple[Any, ...] | None,
        grid: GridSpec,
        pins: Mapping[str, int] | None,
        device: str | None,
        stream: Any,
    ) -> None:
        """Takes a call that the latest shortcut has declined. `settings` is its kind of grid, device and pins."""
        if self._quick.search(args, settings, grid, stream):
            return
        checked, grid = self._variants.checked_pins(pins), given_grid(grid)
        tunable = grid is None or callable(grid)
        sizes = grid if tunable else checked_grid(grid)
        if interop.needs_operator(args):
            from phobos.runtime.launch.operators import launch_traced

            return launch_traced(self._variants, args, sizes, *self._traced_settings(checked, device), stream)
        call = bind(self._variants.signature(checked), args, stream)
        place = choose_device(device, call.ordinal)
        key = (call.layout, tunable, place, *checked.items(), environment.index_bits(), environment.autotune())
        ready = self._readies.get(key)
        others = []
        if isinstance(place, cuda.Cuda) and stream is None:
            others = cuda.wait_for_other_streams(place.gpu, call)
        if ready is None:
            ready = self._choose(call, checked, place, grid)
            if not ready.provisional:
                if len(self._readies) >= MOST_LAYOUTS:
                    self._readies.clear()
                self._readies[key] = ready
        launch = functools.partial(ready.launch, grid)
        ours = [(value.uses, at in ready.written) for at, value in enumerate(args) if isinstance(value, DeviceArray)]
        if ours and (stream is None or not ready.variant.summary.signals):
            launch = functools.partial(ordering.launch_in_order, ours, launch)
        with place.gpu if isinstance(place, cuda.Cuda) else nullcontext():
            launch(call.values, call.stream)

        if isinstance(place, cuda.Cuda) and call.ordinal is not None:
            for other in others:
                place.gpu.order(call.stream, other)
            given = dict(zip(call.order, args, strict=True))
            unaware = [tensor.owner for name, tensor in call.tensors.items() if interop.needs_stream(given[name])]
            if any(map(interop.is_jax, unaware)) and not place.gpu.is_capturing(call.stream):
                # JAX may write a donated buffer at any time, and there is no way to make it wait for our stream.
                place.gpu.synchronize(call.stream)
            elif unaware:
                cuda.hold_until_done(place.gpu, call.stream, unaware)
            if not ready.provisional:
                self._quick.remember(args, _frozen(settings, checked), grid, call, ready)
        for index in ready.written:
            if interop.is_torch(args[index]):
                sys.modules["torch"].autograd.graph.increment_version(args[index])
