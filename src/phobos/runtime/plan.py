"""A kernel with every choice already made."""

from __future__ import annotations

from collections.abc import Sequence
from sys import modules
from typing import TYPE_CHECKING, Any

from phobos.contract import Contract, Parameter
from phobos.diagnostics import LaunchError
from phobos.runtime import driver
from phobos.runtime.arguments.call import Call, check_against
from phobos.runtime.compile import specialization
from phobos.runtime.compile.build import Constants, explain
from phobos.runtime.compile.variants import GridSpec, Variant, Variants
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import Device, Launcher
from phobos.runtime.launch.ready import Launchable, Ready, is_traced, untraced

if TYPE_CHECKING:
    from phobos.runtime.tune.search import Trial


class Plan(Launchable):
    """What `kernel.prepare` gives. Calling it never compiles, allocates or waits, for tensors on a GPU.

    A plan owns its scratch memory, so two launches of one plan must not run at the same time.
    """

    def __init__(
        self, variants: Variants, device: Device, variant: Variant, call: Call, grid: GridSpec, trials: Sequence[Trial]
    ) -> None:
        super().__init__(variants)
        self._device, self._variant, self._grid, self._types = device, variant, grid, call.types
        self._device_name = str(device)
        self._scratch: driver.Buffer | None = None
        self.trials = list(trials)  # what the tuner tried, if it ran just now
        if not isinstance(device, Cuda):
            device.launcher(variant, call.detached(), grid)  # so that a wrong grid is refused now
        elif (schedule := device.direct(variant, call, grid).schedule).scratch_offsets and call.ordinal is not None:
            self._scratch = driver.Buffer(device.gpu, schedule.scratch_bytes)

    @property
    def pins(self) -> dict[str, int]:
        """The tuned and `@const` names. Passing them as `pins` gives these constants again."""
        found = self._variants.header(self._variant.job.constants)
        return {name: found.constants[name] for name in (*found.tuned, *found.consts)}

    @property
    def declined(self) -> frozenset[str]:
        """The optional steps of the compiler that are left out."""
        return self._variant.job.options.declined

    @property
    def device(self) -> str:
        return self._device_name

    @property
    def parameters(self) -> list[Parameter]:
        """As a contract lists them, on every device."""
        return self._variant.summary.parameters

    @property
    def ptx(self) -> str | None:
        return self._variant.compiled.ptx if self._variant.compiled else None

    @property
    def contract(self) -> Contract | None:
        return self._variant.compiled.contract if self._variant.compiled else None

    def explain(self, line: int | None = None, format: str = "text") -> str:
        """As `Compiled.explain`, for the very code that this plan launches."""
        if not self._variant.compiled:
            raise LaunchError("the `cpu` device compiles nothing; prepare the plan for `cuda` or `sim:CHIP`")
        return explain(self._variant.job, line, format)

    def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> None:
        if "torch._dynamo" in modules and is_traced():
            return untraced()(self, *args, stream=stream, **named)
        if named or not self._quick.latest(args, None, self._grid, stream):
            self._launch(self._in_order(args, named), None, self._grid, None, self._device_name, stream)

    def _traced_settings(self, pins: Constants, device: str | None) -> tuple[Constants, str | None]:
        return self.pins, device

    def _choose(self, call: Call, pins: Constants, device: Device, grid: GridSpec) -> Ready:
        job, summary = self._variant.job, self._variant.summary
        found = specialization.options_for(call, summary.written, bool(device.target and device.target.tma))
        wide = specialization.needs_wide_index(call) if job.index_bits == 32 else None
        retyped = [f"`{name}` must be {kind}" for name, kind in self._types.items() if call.types[name] != kind]
        if reason := next(iter(retyped), None) or wide or specialization.difference(job.options, found):
            raise LaunchError(
                f"this plan of `{job.name}` was prepared for another class of arguments: {reason}\n"
                "help: prepare one for these, or call the kernel itself"
            )
        check_against(call, summary.parameters, summary.aligned, summary.sizes)
        return _Prepared(device, self._variant, call, self._scratch)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a plan cannot be pickled or copied; send its kernel and its `pins`, and prepare again")

    def __repr__(self) -> str:
        return f"<plan of {self._variants.name} on {self.device} with {self.pins}>"


class _Prepared(Ready):
    def __init__(self, device: Device, variant: Variant, call: Call, scratch: driver.Buffer | None) -> None:
        super().__init__(device, variant, call)
        self.scratch = scratch

    def make_launcher(self, grid: GridSpec) -> Launcher:
        if not isinstance(self.device, Cuda) or self.call.ordinal is None:
            return super().make_launcher(grid)
        launcher = self.device.direct(self.variant, self.call, grid)
        needed, held = launcher.schedule.scratch_bytes, self.scratch.size_bytes if self.scratch else 0
        if needed > held:
            raise LaunchError(
                f"these arguments need {needed} bytes of scratch, and the plan holds {held}\n"
                "help: prepare it with the largest arguments"
            )
        launcher.scratch = self.scratch
        return launcher.launch
