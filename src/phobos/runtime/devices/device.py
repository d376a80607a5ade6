"""The three places where a kernel runs, behind one interface."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from phobos import environment
from phobos.diagnostics import LaunchError
from phobos.runtime import forks
from phobos.runtime.arguments.call import Call, Number, scalar_value
from phobos.runtime.arguments.tensor import array_at, regions
from phobos.runtime.compile.variants import GridSpec, Variant, warn
from phobos.runtime.devices import marshal
from phobos.runtime.devices.cuda import Cuda
from phobos.target import Target, find_target

# Runs a variant on the `values` of any call with the layout that it was made for, on a stream.
Launcher = Callable[[Sequence[Number], int], None]

SIM_RESIDENT = 4  # the CTAs that a persistent kernel gets on `cpu` and `sim`
SIM_MOST_WAITING = 132 * 32  # the most CTAs that an H100 holds at once


class Device(Protocol):
    @property
    def target(self) -> Target | None: ...

    def launcher(self, variant: Variant, call: Call, grid: GridSpec) -> Launcher: ...


@dataclass(frozen=True)
class Cpu:
    target: None = None

    def __str__(self) -> str:
        return "cpu"

    def launcher(self, variant: Variant, call: Call, grid: GridSpec) -> Launcher:
        with forks.postponed():
            from phobos.reference import run_kernel

        job, sizes = variant.job, variant.grid(grid, call, lambda: SIM_RESIDENT, SIM_MOST_WAITING)
        kernel = job.unit.check(job.name, job.constants, job.index_bits)

        def launch(values: Sequence[Number], stream: int) -> None:
            arguments = [
                scalar_value(value, parameter.dtype)
                if parameter.shape is None
                else call.tensors[parameter.name]._replace(address=int(value)).view()
                for parameter, value in zip(kernel.parameters, values, strict=True)
            ]
            if 0 not in sizes:
                for warning in run_kernel(kernel, arguments, sizes) or ():
                    warn(str(warning))

        return launch


@dataclass(frozen=True)
class Sim:
    target: Target

    def __str__(self) -> str:
        return f"sim:{self.target.name}"

    def launcher(self, variant: Variant, call: Call, grid: GridSpec) -> Launcher:
        with forks.postponed():
            from phobos import sim

        compiled, written = variant.compiled, variant.summary.written
        assert compiled
        sizes = variant.grid(grid, call, lambda: SIM_RESIDENT, SIM_MOST_WAITING)
        schedule = marshal.schedule(compiled.contract, call, sizes, lambda _: SIM_RESIDENT)
        scratch_names = [scratch["name"] for scratch in compiled.contract["scratch"]]

        def argument(slot: marshal.Slot, inputs: list[Any]) -> bytes | sim.TensorMap:
            if isinstance(slot, marshal.Input):
                return struct.pack("<" + schedule.formats[slot.index], inputs[slot.index])
            if isinstance(slot, marshal.Map):
                layout = slot.sizes, slot.strides_bytes, slot.box, slot.swizzle_bytes
                return sim.TensorMap(inputs[slot.index], slot.dtype.name, *layout)
            return slot if isinstance(slot, bytes) else slot.value(inputs)

        def launch(values: Sequence[Number], stream: int) -> None:
            if not schedule.steps:
                return
            memory, given = sim.Memory(), dict(zip(call.order, values, strict=True))
            tensors = {name: tensor._replace(address=int(given[name])) for name, tensor in call.tensors.items()}
            for region in regions(tensors):
                writable = any(name in written for name in region.names)
                base = memory.map(array_at(region.low, [region.size_bytes]), " and ".join(region.names), writable)
                given |= {name: base + tensors[name].address - region.low for name in region.names}
            inputs = list(given.values())
            ends = [*schedule.scratch_offsets[1:], schedule.scratch_bytes]
            for name, start, end in zip(scratch_names, schedule.scratch_offsets, ends, strict=False):
                scratch = _poisoned(end - start)
                if range(start, end) in schedule.zeroed:
                    scratch[:] = 0
                inputs.append(memory.map(scratch, name))
            for step in schedule.steps:
                sim.launch(
                    compiled.ptx,
                    step.contract["entry"],
                    grid=step.grid,
                    threads=step.contract["threads"],
                    dynamic_shared_bytes=step.contract["dynamic_shared_bytes"],
                    cluster=step.contract["cluster"],
                    arguments=[argument(slot, inputs) for slot in step.slots],
                    memory=memory,
                    step_limit=environment.sim_step_limit() or sim.DEFAULT_STEP_LIMIT,
                )

        return launch


def _poisoned(size_bytes: int) -> np.ndarray:
    """Aligned scratch that reads as NaN in every float type."""
    buffer = np.full(size_bytes + marshal.SCRATCH_ALIGNMENT, 0xFF, np.uint8)
    return buffer[-buffer.ctypes.data % marshal.SCRATCH_ALIGNMENT :][:size_bytes]


@functools.cache
def parse_device(name: str) -> tuple[str, int | None, Target | None]:
    """The kind, the GPU's ordinal and the chip."""
    kind, *parts = name.strip().lower().split(":")
    ordinal = int(parts.pop(0)) if kind == "cuda" and parts and parts[0].isdecimal() and len(parts[0]) < 6 else None
    if kind not in ("cpu", "sim", "cuda") or len(parts) > (kind != "cpu"):
        raise LaunchError(f"unknown device `{name}`; the devices are cpu, sim:CHIP, cuda, cuda:N and cuda:CHIP")
    try:
        return kind, ordinal, find_target(parts[0]) if parts else None
    except ValueError as error:
        raise LaunchError(f"in the device `{name}`: {error}") from None


def default_device() -> str | None:
    """What PHOBOS_DEVICE names."""
    if name := environment.device():
        try:
            parse_device(name)
        except LaunchError as error:
            raise _UnknownDefault(f"PHOBOS_DEVICE: {error}") from None
    return name


class _UnknownDefault(LaunchError, environment.SettingError):
    pass


def choose_device(name: Any, holder: int | None) -> Device:
    """Where a call runs, given its `device=` and the GPU that holds its tensors."""
    kind, ordinal, target = parse_device(str(name if name is not None else default_device() or "cpu"))
    if holder is not None:
        if name is not None and (kind != "cuda" or ordinal not in (None, holder)):
            raise LaunchError(f"the tensors are on cuda:{holder}, so they cannot run on `{name}`")
        return Cuda.open(holder, target if kind == "cuda" else None)
    if kind == "cuda":
        return Cuda.open(ordinal or 0, target)
    return Cpu() if kind == "cpu" else Sim(target or find_target(environment.chip()))
