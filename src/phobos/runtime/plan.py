"""A kernel with every choice already made."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from sys import modules
from typing import TYPE_CHECKING, Any

from phobos.contract import Contract, Parameter
from phobos.diagnostics import LaunchError
from phobos.options import Launch, LaunchBounds
from phobos.runtime import driver
from phobos.runtime.arguments.call import Call, check_against
from phobos.runtime.arguments.grid import Grid, GridSpec
from phobos.runtime.compile import specialization
from phobos.runtime.compile.build import Constants, Job, explain, report
from phobos.runtime.compile.splits import kept_to, never_split
from phobos.runtime.compile.variants import Variant, Variants
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import Device
from phobos.runtime.devices.launcher import Launcher
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.launch.guards import MISS, settings_of
from phobos.runtime.launch.path import Launchable, through_dynamo
from phobos.runtime.matching import Matched
from phobos.runtime.tune.request import Trial

if TYPE_CHECKING:
    from phobos.explain import Report
    from phobos.explain.profile import Profile


class Plan(Launchable):
    """What `kernel.prepare` gives. On a GPU's tensors, a call never compiles or waits, and allocates only outputs.

    A plan owns its workspace, so two launches of one plan must not run at the same time.
    """

    def __init__(
        self,
        kernel: Launchable,
        variants: Variants,
        device: Device,
        variant: Variant,
        call: Call,
        grid: GridSpec,
        sizes: Mapping[str, int],
        trials: Sequence[Trial],
    ) -> None:
        self._use(variants)
        self._kernel, self._device, self._variant, self._grid = kernel, device, variant, grid
        self._types, self._device_name = call.types, str(device)
        self._all_pins: dict[str, int | str] = {**self.pins, **call.types, **sizes}
        self._workspace: driver.Buffer | None = None
        self.trials = list(trials)  # what the tuner tried, if it ran just now
        sized = device.grid(variant, call, grid)  # so that a wrong grid is refused now
        variant = self._variant = variant.for_grid(sized)
        self._prepared = device.split(variant, call, sized)
        self._sizes = _sizes_of(device, call, sized)
        self._variant = kept_to(variant, self._prepared)
        if not isinstance(device, Cuda):
            device.launcher(self._prepared, call, sized)
            return
        if self._prepared is not variant:
            device.direct(self._prepared, call, sized)  # loads it now
        launches = device.direct(never_split(variant), call, sized).launches
        if launches.workspace and call.ordinal is not None and not _borrows_workspace(variant):
            self._workspace = driver.Buffer(device.gpu, launches.workspace_bytes)

    @property
    def pins(self) -> dict[str, Any]:
        """The tuned and `@const` names. Passing them as `pins` gives these constants again."""
        found = self._variants.header(self._variant.job.constants)
        unbound = [name for name in self._variants.unbound_names if name in self._variant.job.constants]
        return {name: found.constants[name] for name in (*found.tuned, *found.consts, *unbound)} | found.floats

    @property
    def declined(self) -> frozenset[str]:
        """The optional steps of the compiler that are left out."""
        return self._variant.job.options.declined

    @property
    def launch_bounds(self) -> LaunchBounds:
        """The `threads` and `min_blocks` that the tuner chose where `@launch` gives none. Each may be None."""
        return self._variant.job.options.launch_bounds

    @property
    def device(self) -> str:
        return self._device_name

    @property
    def parameters(self) -> list[Parameter]:
        """As a contract lists them, on every device."""
        return self._variant.summary.parameters

    @property
    def ptx(self) -> str | None:
        return self._prepared.compiled.ptx if self._prepared.compiled else None

    @property
    def contract(self) -> Contract | None:
        return self._prepared.compiled.contract if self._prepared.compiled else None

    def explain(self, line: int | None = None, format: str = "text") -> str:
        """As `Compiled.explain`, for the very code that this plan launches."""
        if not self._variant.compiled:
            raise LaunchError("the `cpu` device compiles nothing; prepare the plan for `cuda` or `sim:CHIP`")
        return explain(self._prepared.job, line, format, self._sizes)

    def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return through_dynamo()(self, None, args, named, stream=stream)
        settings = None
        if named:
            args, settings = (*args, *named.values()), settings_of(None, None, None, tuple(named))
        results = self._cache.latest(args, settings, self._grid, stream)
        if results is MISS:
            return self._launch(args, tuple(named), settings, self._grid, self._all_pins, self._device_name, stream)
        return results

    def _snapshot(self) -> Launchable:
        return self._kernel._snapshot()

    def _bind(self, matched: Matched, call: Call, constants: Constants, device: Device, grid: GridSpec) -> BoundLaunch:
        summary = self._variant.summary
        if reason := self._misfit(call):
            raise LaunchError(
                f"this plan of `{self._variants.name}` was prepared for another specialization: {reason}\n"
                "help: prepare one for these arguments, or call the kernel itself"
            )
        check_against(call, summary.parameters, summary.aligned, summary.sizes)
        if not isinstance(device, Cuda) or call.ordinal is None:
            return BoundLaunch(device, self._variant, call, matched.outputs)
        make_launcher = functools.partial(_launcher, device, self._workspace)
        return BoundLaunch(device, self._variant, call, matched.outputs, make_launcher=make_launcher)

    def _misfit(self, call: Call) -> str | None:
        """Why the variant cannot take these arguments, if it cannot."""
        job, target = self._variant.job, self._device.target
        for name in {**self._types, **call.types}:
            if call.types.get(name) != self._types.get(name):
                return f"`{name}` must be {self._types.get(name, 'a tensor')}"
        if job.index_bits == 32 and (wide := specialization.needs_wide_index(call)):
            return wide
        found = specialization.options_for(call, self._variant.summary.written, bool(target and target.tma))
        return specialization.difference(job.options, found)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a plan cannot be pickled or copied; send its kernel and its `pins`, and prepare again")

    def __repr__(self) -> str:
        return f"<plan of {self._variants.name} on {self.device} with {self.pins}>"


def _sizes_of(device: Device, call: Call, grid: Grid) -> Launch:
    sms = device.gpu.sm_count if isinstance(device, Cuda) else device.target.sms if device.target else 1
    shapes = {name: tensor.shape for name, tensor in call.tensors.items()}
    return Launch(grid, sms, shapes, sum(tensor.bounds[1] - tensor.bounds[0] for tensor in call.tensors.values()))


def job_of(plan: Plan) -> Job:
    """For the commands."""
    return plan._variant.job


def report_on_plan(plan: Plan, with_sass: bool = False, profile: Profile | None = None) -> Report:
    """For the commands."""
    return report(plan._prepared.job, with_sass, plan._sizes, profile)


def _borrows_workspace(variant: Variant) -> bool:
    """Whether each launch takes its own. A left operand grows with the batch, which a plan is expected to take."""
    return bool(variant.compiled and "preparing" in variant.compiled.contract["optional"])


def _launcher(device: Cuda, workspace: driver.Buffer | None, variant: Variant, call: Call, grid: Grid) -> Launcher:
    """One that uses the plan's own workspace. But a split takes its own for each launch, so it adds no restriction."""
    if (split := device.split(variant, call, grid)) is not variant:
        return device.direct(split, call, grid).launch
    launcher = device.direct(variant, call, grid)
    if _borrows_workspace(variant):
        return launcher.launch
    needed, held = launcher.launches.workspace_bytes, workspace.size_bytes if workspace else 0
    if needed > held:
        raise LaunchError(
            f"these arguments need {needed} bytes of workspace, and the plan holds {held}\n"
            "help: prepare it with the largest arguments"
        )
    launcher.workspace = workspace
    return launcher.launch
