"""A *bound pass*: the launches of one pass on PyTorch's GPU tensors, with all worked out that follows from a layout.

A training step makes hundreds of launches, and the GPU waits if Python takes longer over them than it does. So a pass
becomes one launch, behind one guard. Its arguments are the tensors that come in and go out, and its *values* are their
addresses and the scalars. For the backward pass of a linear layer:

    values        dY  Acc  W  X  dX  dW  | dAcc  workspace
                  the guard gives these  | these are allocated at their first use, and freed after their last

    linear_dAcc   (dY, Acc, dAcc)
    linear_dX     (W, dAcc, dX)
    linear_dW     (X, dAcc, dW, workspace)

What a pass writes is new, and so overlaps nothing and is aligned. Only what it is given needs the guard.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from sys import modules
from typing import Any, NamedTuple

from phobos.dtypes import U8, DType
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.outputs import Allocator, Output, allocator
from phobos.runtime.arguments.scalars import Number
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import choose_device
from phobos.runtime.devices.launcher import CudaLauncher, Launcher
from phobos.runtime.gradients.calls import Runner, Stage, run_now
from phobos.runtime.gradients.stages import Pass, selector
from phobos.runtime.launch import recording
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.cache import MOST_ALIKE
from phobos.runtime.launch.guards import MISS, Form, GuardedLaunch, Slot, guard_around, scalar_slot, scalar_types
from phobos.runtime.matching import match

_WORKSPACE = "the workspace"  # which no array can be called


class _BoundStage(NamedTuple):
    launcher: CudaLauncher
    order: Sequence[str]  # the arrays and scalars that the launcher takes
    cleared: Mapping[str, int]  # the bytes of each output that must start as zeros


class _Step(NamedTuple):
    """A stage, with a position among the values for each name."""

    allocations: list[tuple[int, Allocator]]
    fills: list[tuple[int, int]]
    select: Callable[[Sequence[Number]], Sequence[Number]]
    launch: Launcher
    releases: list[int]


class CachedPass(Pass):
    """Keeps a bound pass for each layout that it has met."""

    def __init__(self, stages: Sequence[Stage], wanted: Collection[str]) -> None:
        super().__init__(stages, wanted)
        self._bound: list[GuardedLaunch] = []
        self._has_run = False

    def __call__(self, values: Sequence[Any], runner: Runner) -> Sequence[Any]:
        if runner is not run_now or ("torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()):
            return self.run(values, runner)
        for bound in self._bound:
            results = bound(values, None, None, None)
            if results is not MISS:
                return results if type(results) is tuple else (results,)
        # Where sizes keep changing, most passes run only once, and would not repay the binding.
        binding = _Binding.of(dict(zip(self.takes, values, strict=True))) if self._has_run else None
        written, self._has_run = self.run(values, runner, binding.add if binding else None), True
        if binding and (found := binding.guarded(self.gives, self.temporaries)):
            self._bound = [found, *self._bound][:MOST_ALIKE]
        return written


class _Binding:
    """Watches a pass run in the ordinary way, and notes what each launch came to."""

    def __init__(self, arguments: Mapping[str, Any], first: Any) -> None:
        self._arguments, self._first, self._ordinal = arguments, first, first.get_device()
        self._call = Call({}, {}, {}, (), self._ordinal, 0)  # of the whole pass
        self._scalar_types: dict[str, DType] = {}
        self._outputs: dict[str, Output] = {}
        self._firsts: dict[str, int] = {}  # the stage that first writes each output
        self._stages: list[_BoundStage | None] = []

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> _Binding | None:
        """None unless all arrays are PyTorch's own tensors on a GPU, and launches really run."""
        tensors = [value for value in arguments.values() if getattr(value, "ndim", 0) or interop.is_torch(value)]
        if not tensors or recording.current() or interop.is_traced(tensors):
            return None
        is_plain = all(interop.is_torch(x) and interop.library_of(x.__class__).is_plain and x.is_cuda for x in tensors)
        return _Binding(arguments, tensors[0]) if is_plain else None

    def add(self, stage: Stage, arrays: Mapping[str, Any]) -> None:
        """Takes a stage that has just run, so its kernel has chosen a variant already."""
        launch, values = stage.launch, [arrays[name] for name in stage.names]
        constants, sizes = launch.kernel._variants.split_pins(launch.pins)
        matched = match(launch.kernel._variants, values, stage.names, constants, sizes)
        call = matched.call(None)
        device = choose_device(launch.device, call.ordinal)
        chosen = launch.kernel._bind(matched, call, constants, device, launch.grid)
        call.release()
        if chosen.provisional or not isinstance(device, Cuda) or call.ordinal is None:
            self._stages.append(None)
            return
        bound = BoundLaunch(device, chosen.variant, call, stage.new)
        grid = bound.grid(launch.grid)
        cleared = {name: call.tensors[name].bounds[1] - call.tensors[name].bounds[0] for name in bound.to_clear(grid)}
        self._call.tensors.update(call.tensors)
        self._call.scalars.update(call.scalars)
        self._scalar_types |= scalar_types(bound)
        self._outputs |= stage.new
        self._firsts |= dict.fromkeys(stage.new, len(self._stages))
        self._stages.append(_BoundStage(device.direct(bound.variant, call, grid), call.order, cleared))

    def guarded(self, gives: Sequence[str], temporaries: Mapping[str, int]) -> GuardedLaunch | None:
        """`temporaries` has the stage that uses each last."""
        stages = [stage for stage in self._stages if stage]
        if not gives or len(stages) < len(self._stages):
            return None
        given = [name for name, value in self._arguments.items() if value is not None]
        call = self._call._replace(order=(*given, *gives))
        names = [*call.order, *temporaries, _WORKSPACE]
        steps = [self._step(at, stage, names, temporaries) for at, stage in enumerate(stages)]
        launch = _launcher(steps, stages[0].launcher.gpu.fill, len(temporaries) + 1)
        allocators = {name: self._allocator(self._outputs[name]) for name in gives}
        return guard_around(launch, self._form(call), self._arguments, allocators, None, call, self._scalar_types)

    def _allocator(self, output: Output) -> Allocator:
        return allocator("", output, self._first, self._ordinal)

    def _step(self, at: int, stage: _BoundStage, names: Sequence[str], temporaries: Mapping[str, int]) -> _Step:
        new = {name: self._outputs[name] for name in temporaries if self._firsts[name] == at}
        done = [name for name, last_use in temporaries.items() if last_use == at]
        taken, launch = list(stage.order), stage.launcher.launch
        if stage.launcher.launches.workspace:  # PyTorch's allocator takes one call, and the driver's pool several
            new[_WORKSPACE] = Output((stage.launcher.launches.workspace_bytes,), U8)
            done.append(_WORKSPACE)
            taken.append(_WORKSPACE)
            launch = stage.launcher.run_in_workspace
        allocations = [(names.index(name), self._allocator(output)) for name, output in new.items()]
        fills = [(names.index(name), size_bytes) for name, size_bytes in stage.cleared.items()]
        return _Step(allocations, fills, selector(taken, names), launch, [*map(names.index, done)])

    def _form(self, call: Call) -> Form:
        slots, firsts = [], dict[int, int]()
        for at, name in enumerate(call.order):
            if name in call.scalars:
                slots.append(scalar_slot(self._scalar_types[name]))
            elif name in self._arguments:
                first = firsts.setdefault(id(self._arguments[name]), at)
                slots.append(Slot("torch", False, call.tensors[name].empty, None if first == at else first))
            else:
                slots.append(Slot("torch", True))
        given = tuple(None if value is None else call.order.index(name) for name, value in self._arguments.items())
        needs_no_grad = any(getattr(value, "requires_grad", False) for value in self._arguments.values())
        return Form(tuple(slots), given, "torch", True, False, needs_no_grad)


def _launcher(steps: Sequence[_Step], fill: Callable[..., None], temporary_count: int) -> Launcher:
    unset = [0] * temporary_count

    def launch_all(given: Sequence[Number], stream: int) -> None:
        values, held = [*given, *unset], {}
        for allocations, fills, select, launch, releases in steps:
            for position, allocate in allocations:
                held[position] = allocate(None)
                values[position] = held[position].data_ptr()
            for position, size_bytes in fills:
                fill(values[position], 0, size_bytes, stream)
            launch(select(values), stream)
            for position in releases:
                del held[position]

    return launch_all
