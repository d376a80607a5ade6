"""The two devices that run on the host: `cpu` runs the checked program, and `sim` its PTX."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from phobos import environment
from phobos.frozen import frozen
from phobos.runtime import forks
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid, GridSpec
from phobos.runtime.arguments.scalars import Number, scalar_value
from phobos.runtime.arguments.tensor import array_at, regions
from phobos.runtime.compile.splits import split_variant
from phobos.runtime.compile.variants import Variant, warn
from phobos.runtime.devices import marshal
from phobos.runtime.devices.launcher import Launcher
from phobos.schedule.splits import Machine
from phobos.target import Target

if TYPE_CHECKING:
    from phobos.sim import Stream

SIM_RESIDENT = 4  # the CTAs that a persistent kernel gets on `cpu` and `sim`
SIM_MOST_WAITING = 132 * 32  # the most CTAs that an H100 holds at once


class _Host:
    def grid(self, variant: Variant, call: Call, spec: GridSpec) -> Grid:
        return variant.grid(spec, call, lambda: SIM_RESIDENT, SIM_MOST_WAITING)


@frozen
class Cpu(_Host):
    target: None = None

    def __str__(self) -> str:
        return "cpu"

    def split(self, variant: Variant, call: Call, grid: Grid) -> Variant:
        return variant

    def launcher(self, variant: Variant, call: Call, grid: Grid) -> Launcher:
        with forks.postponed():
            from phobos.reference import run_kernel

        job = variant.job
        kernel = job.unit.check(job.name, job.constants, job.index_bits)

        def launch(values: Sequence[Number], stream: int) -> None:
            arguments = [
                scalar_value(value, parameter.dtype)
                if parameter.shape is None
                else replace(call.tensors[parameter.name], address=int(value)).view()
                for parameter, value in zip(kernel.parameters, values, strict=True)
            ]
            if 0 not in grid:
                for warning in run_kernel(kernel, arguments, grid) or ():
                    warn(str(warning))

        return launch


@frozen
class Sim(_Host):
    target: Target

    def __str__(self) -> str:
        return f"sim:{self.target.name}"

    def split(self, variant: Variant, call: Call, grid: Grid) -> Variant:
        """As on a common GPU with this chip, if registers were no limit."""
        assert variant.compiled
        target, contract = self.target, variant.compiled.contract
        shared_bytes = contract["static_shared_bytes"] + contract["dynamic_shared_bytes"]
        ctas = min(32 * target.resident_warps // contract["threads"], target.shared_bytes // max(1, shared_bytes))
        return split_variant(variant, call, grid, Machine(target.sms, lambda: target.sms * ctas))

    def launcher(
        self, variant: Variant, call: Call, grid: Grid, shared: Stream | None = None, follows: bool = False
    ) -> Launcher:
        """Calls that follow each other in a graph have a `shared` stream."""
        with forks.postponed():
            from phobos import sim
            from phobos.sim import program

        compiled, written = self.split(variant, call, grid).compiled, variant.summary.written
        assert compiled
        launches = marshal.launches(compiled, call, grid, lambda _: SIM_RESIDENT)._replace(follows=follows)
        workspace_names = [declared["name"] for declared in compiled.contract["scratch"]]

        def argument(slot: marshal.Slot | int, inputs: list[Any]) -> bytes | sim.TensorMap:
            if isinstance(slot, marshal.Input):
                return struct.pack("<" + launches.formats[slot.position], inputs[slot.position])
            if isinstance(slot, marshal.Map):
                layout = slot.sizes, slot.strides_bytes, slot.box, slot.swizzle_bytes, slot.steps
                return sim.TensorMap(inputs[slot.position], slot.dtype.name, *layout)
            return struct.pack("<Q", slot if isinstance(slot, int) else slot.value(inputs))

        def launch(values: Sequence[Number], stream: int) -> None:
            if not launches.steps:
                return
            memory, given = sim.Memory(), dict(zip(call.order, values, strict=True))
            tensors = {name: replace(tensor, address=int(given[name])) for name, tensor in call.tensors.items()}
            for region in regions(tensors):
                writable = any(name in written for name in region.names)
                base = memory.map(array_at(region.low, [region.size_bytes]), " and ".join(region.names), writable)
                given |= {name: base + tensors[name].address - region.low for name in region.names}
            inputs = list(given.values())
            for name, span in zip(workspace_names, launches.workspace, strict=True):
                workspace = _poisoned(len(span))
                if span in launches.zeroed:
                    workspace[:] = 0
                inputs.append(memory.map(workspace, name))
            ordered = shared or (sim.Stream() if len(launches.steps) > 1 else None)
            for number, step in enumerate(launches.steps):
                with forks.postponed():  # decoding pauses the collector, which a child would never start again
                    program.load(compiled.ptx, step.contract["entry"])
                sim.launch(
                    compiled.ptx,
                    step.contract["entry"],
                    grid=step.grid,
                    threads=step.contract["threads"],
                    dynamic_shared_bytes=step.contract["dynamic_shared_bytes"],
                    cluster=step.contract["cluster"],
                    arguments=[argument(step.slots.get(at, word), inputs) for at, word in enumerate(step.words)],
                    memory=memory,
                    step_limit=environment.sim_step_limit() or sim.DEFAULT_STEP_LIMIT,
                    stream=ordered,
                    programmatic=launches.starts_early(number),
                )

        return launch


def _poisoned(size_bytes: int) -> np.ndarray:
    """Aligned memory that reads as NaN in every float type."""
    buffer = np.full(size_bytes + marshal.WORKSPACE_ALIGNMENT, 0xFF, np.uint8)
    return buffer[-buffer.ctypes.data % marshal.WORKSPACE_ALIGNMENT :][:size_bytes]
