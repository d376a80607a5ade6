"""The way of a call that the launch cache has missed. Kernels and plans differ only in how they choose the variant."""

from __future__ import annotations

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from phobos import environment
from phobos.diagnostics import LaunchError
from phobos.runtime.arguments import interop, ordering, pytorch
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec, checked_grid, given_grid
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import Variants
from phobos.runtime.devices import streams
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import Device, choose_device
from phobos.runtime.launch import recording, registry
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.cache import LaunchCache
from phobos.runtime.launch.guards import MISS, form_of, guarded_launch, has_guards
from phobos.runtime.launch.precedent import Precedent, kinds_of
from phobos.runtime.launch.recording import Recorded
from phobos.runtime.matching import Matched, checked_sizes, match

Pins = Mapping[str, int | str] | None


def through_dynamo() -> Callable[..., Any]:
    """What stands for a call while `torch.compile` traces it."""
    from phobos.runtime.launch.dynamo import trace_call

    return trace_call


class Launchable(ABC):
    _refresh: Callable[[], None] | None = None  # called before each use of a kernel whose program can change
    _token: str
    _is_in_operator = False  # and so below autograd

    def __new__(cls, *args: Any, **named: Any) -> Self:
        made = super().__new__(cls)
        made._token = registry.register(made)
        return made

    def _use(self, variants: Variants) -> None:
        self._variants = variants
        self._cache = LaunchCache()

    @abstractmethod
    def _bind(self, matched: Matched, call: Call, constants: Constants, device: Device, grid: GridSpec) -> BoundLaunch:
        """Chooses the variant."""

    @abstractmethod
    def _snapshot(self) -> Launchable:
        """A kernel whose program stays as it is now, for an operator."""

    def _kernel_for_gradients(self) -> Any:
        """The kernel whose rule counts, and that makes the forward pass if nothing is saved."""
        return vars(self).get("_kernel") or self._snapshot()

    def _launch(
        self,
        given: Sequence[Any],
        keywords: tuple[str, ...],
        settings: tuple[Any, ...] | None,
        grid: GridSpec,
        pins: Pins,
        device: str | None,
        stream: Any,
    ) -> Any:
        """Takes a call that the cache's latest launch has missed. `keywords` name the last of the `given` arguments."""
        if recording.RECORDINGS and recording.current():
            return self._record(given, keywords, grid, pins, device, stream)
        results = self._cache.search(given, settings, grid, stream)
        if results is not MISS:
            return results
        variants, grid = self._variants, given_grid(grid)
        constants, sizes = variants.split_pins(pins)
        needs_autograd = self._needs_autograd(given, stream)
        if needs_autograd and not pytorch.keeps_only_operators():
            from phobos.runtime.launch.differentiated import record

            return record(self, given, keywords, settings, grid, constants, sizes, device)
        if needs_autograd or interop.is_traced(given):
            from phobos.runtime.launch.operators import call_as_operator

            return call_as_operator(self, given, keywords, grid, constants, sizes, device, stream)
        is_tunable = grid is None or callable(grid)
        if not is_tunable:
            checked_grid(grid)
        matched = match(variants, given, keywords, constants, checked_sizes(sizes) if sizes else sizes, stream)
        call = matched.call(stream)
        place = choose_device(device, call.ordinal)
        other_streams = []
        if isinstance(place, Cuda) and stream is None:
            other_streams = streams.wait_for_other_streams(place.gpu, call)

        is_guarded = call.ordinal is not None and has_guards(matched, call)
        if is_guarded:
            bound = self._bind(matched, call, constants, place, grid)
            if not bound.provisional:
                self._remember(given, matched, constants, settings, grid, bound)
        else:
            modes = is_tunable, environment.index_bits(), environment.autotune()
            key = call.layout, place, tuple(constants.items()), tuple(matched.outputs), modes
            bound = self._cache.unguarded.get(key) or self._bind(matched, call, constants, place, grid)
            if not bound.provisional:
                self._cache.add_unguarded(key, bound)

        try:
            _run(bound, grid, matched, call, stream)
            if isinstance(place, Cuda) and call.ordinal is not None and not is_guarded:
                streams.protect_arrays(place.gpu, call, matched.values)
        finally:
            call.release()  # the cache keeps its layout
        if isinstance(place, Cuda) and call.ordinal is not None:
            for other in other_streams:
                place.gpu.order(call.stream, other)
        return matched.results()

    def _record(
        self,
        given: Sequence[Any],
        keywords: tuple[str, ...],
        grid: GridSpec,
        pins: Pins,
        device: str | None,
        stream: Any,
    ) -> Any:
        """Adds the call to the graph that this thread is recording, and gives the outputs that it will write."""
        variants, grid, graph = self._variants, given_grid(grid), recording.current()
        assert graph

        def refusal(problem: str, cure: str) -> LaunchError:
            return LaunchError(f"a graph cannot record this call of `{variants.name}`: {problem}\nhelp: {cure}")

        if stream is not None:
            raise refusal("it has a `stream=`", "give the stream to the replay, as in `graph(stream=..)`")
        if self._needs_autograd(given, stream):
            raise refusal("an input requires grad, and a replay has no backward", "record it under `torch.no_grad()`")
        if interop.is_traced(given):
            raise refusal("PyTorch is tracing it", "record the graph outside the traced code")
        constants, sizes = variants.split_pins(pins)
        if not (grid is None or callable(grid)):
            checked_grid(grid)
        matched = match(variants, given, keywords, constants, checked_sizes(sizes))
        if matched.outputs and interop.is_jax(matched.values.get(matched.first or "")):
            raise refusal("it would return JAX arrays, which a replay cannot write", "pass a `DeviceArray` for each")
        call = matched.call(None)
        place = choose_device(device, call.ordinal)
        for name in matched.outputs:  # the tuner may read them as a later call's inputs
            low, high = call.tensors[name].bounds
            if isinstance(place, Cuda) and call.ordinal is not None:
                place.gpu.fill(low, 0, high - low, call.stream)
            else:
                ctypes.memset(low, 0, high - low)
        if isinstance(place, Cuda):
            streams.wait_for_other_streams(place.gpu, call)
        with recording.paused():
            bound = self._bind(matched, call, constants, place, grid)
        sized, arrays = bound.grid(grid), {name: matched.values[name] for name in call.tensors}
        graph.add(Recorded(place, bound.variant, call, sized, arrays, bound.to_clear(sized)))
        return matched.results()

    def _remember(
        self,
        given: Sequence[Any],
        matched: Matched,
        constants: Constants,
        settings: Any,
        grid: GridSpec,
        bound: BoundLaunch,
    ) -> None:
        """Puts the bound launch in the cache, for calls with this layout and as an example for other shapes."""
        form, cache, kinds = form_of(matched, grid, bound), self._cache, kinds_of(given)
        cache.add(given, guarded_launch(form, matched.values, matched.allocators, settings, grid, bound))
        precedent = cache.precedents.get(kinds)
        if precedent is None or not precedent.serves(settings, grid, bound.call):
            precedent = cache.precedents[kinds] = Precedent(
                self._variants, constants, matched, bound.call, settings, grid
            )
        precedent.add(form, bound)

    def _needs_autograd(self, given: Sequence[Any], stream: Any) -> bool:
        """Whether the call returns outputs of inputs that require gradients, and an operator can stand for it."""
        if self._is_in_operator or stream is not None or len(given) >= len(self._variants.parameters):
            return False
        if not interop.needs_gradient(given):
            return False
        return all(interop.is_torch(value) or not getattr(value, "ndim", 0) for value in given)


def _run(bound: BoundLaunch, grid: GridSpec, matched: Matched, call: Call, stream: Any) -> None:
    """Launches, and tells the arrays' libraries."""
    summary, arguments = bound.variant.summary, matched.values
    ours = [
        (value.uses, name in summary.written) for name, value in arguments.items() if isinstance(value, DeviceArray)
    ]
    if ours and (stream is None or not summary.signals):
        ordering.launch_in_order(ours, functools.partial(bound.launch, grid), call.values, call.stream)
    else:
        bound.launch(grid, call.values, call.stream)
    note_writes([arguments[name] for name in summary.written if name not in matched.outputs])


def note_writes(arrays: Sequence[Any]) -> None:
    """Bumps the versions of PyTorch's tensors, since autograd must know of a write to one that it has saved."""
    if tensors := tuple(filter(interop.is_torch, arrays)):
        pytorch.version_bumper()(tensors)
