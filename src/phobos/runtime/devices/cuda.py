"""The `cuda` device."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from phobos import environment
from phobos.diagnostics import LaunchError
from phobos.frozen import frozen
from phobos.runtime import driver
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid, GridSpec
from phobos.runtime.compile import build
from phobos.runtime.compile.splits import Compile, split_variant
from phobos.runtime.compile.variants import Variant
from phobos.runtime.devices import marshal
from phobos.runtime.devices.chips import choose_chip, how_to_unlock, runnable_chips
from phobos.runtime.devices.function import load
from phobos.runtime.devices.launcher import CudaLauncher, Launcher
from phobos.runtime.devices.staging import Staged
from phobos.schedule.splits import Machine
from phobos.target import Target, runs_on


@frozen(eq=False)
class Cuda:
    """`open` gives one object for each GPU and chip."""

    gpu: driver.Gpu
    target: Target

    @staticmethod
    def open(ordinal: int = 0, target: Target | None = None) -> Cuda:
        return _open(driver.gpu(ordinal), target)

    def __str__(self) -> str:
        return f"cuda:{self.gpu.ordinal}:{self.target.name}"

    def grid(self, variant: Variant, call: Call, spec: GridSpec) -> Grid:
        compiled = variant.compiled
        assert compiled
        return variant.grid(spec, call, lambda: load(self.gpu, compiled.ptx, compiled.contract).resident)

    def split(self, variant: Variant, call: Call, grid: Grid, compile: Compile = build.build) -> Variant:
        compiled = variant.compiled
        assert compiled
        machine = Machine(self.gpu.sm_count, lambda: load(self.gpu, compiled.ptx, compiled.contract).resident)
        return split_variant(variant, call, grid, machine, compile)

    def launcher(self, variant: Variant, call: Call, grid: Grid) -> Launcher:
        launcher = self.direct(variant, call, grid)
        return _through_copies(launcher, call, variant.summary.written) if call.ordinal is None else launcher.launch

    def direct(self, variant: Variant, call: Call, grid: Grid) -> CudaLauncher:
        """The launcher for tensors that are already on the GPU."""
        compiled = self.split(variant, call, grid).compiled
        assert compiled
        launches = marshal.launches(compiled, call, grid, lambda e: load(self.gpu, compiled.ptx, e).resident)
        return CudaLauncher(self.gpu, compiled.ptx, launches)


@functools.cache
def _open(gpu: driver.Gpu, target: Target | None) -> Cuda:
    if target is None:
        target, reason, unverified = choose_chip(gpu)
        if unverified:
            note = f"note: the {gpu.name} runs {target.name} code, because {reason}"
            environment.logger().warning("%s. %s", note, how_to_unlock(unverified))
        return _open(gpu, target)
    if not runs_on(target, gpu.capability):
        own = runnable_chips(gpu)[0].name
        raise LaunchError(f"the {gpu.name} cannot run PTX for {target.name}; its own chip is {own}")
    if target.shared_bytes > gpu.shared_bytes:  # a later chip may have less, as sm_86 does
        target = replace(target, shared_bytes=gpu.shared_bytes)
    return Cuda(gpu, target)


def _through_copies(launcher: CudaLauncher, call: Call, written: Collection[str]) -> Launcher:
    def launch(values: Sequence[Any], stream: int) -> None:
        given = dict(zip(call.order, values, strict=True))
        staged = Staged(launcher.gpu, call.moved(given, None))
        given |= {name: tensor.address for name, tensor in staged.call.tensors.items()}
        launcher.launch(list(given.values()), stream)
        launcher.gpu.synchronize(stream)
        staged.copy_back(written)

    return launch
