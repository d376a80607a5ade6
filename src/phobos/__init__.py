"""Phobos: a tile language for NVIDIA GPU kernels.

    kernels = phobos.load("linear.ph")
    kernels.linear(x, w, bias, y)

Each name is imported when it is first used, so importing the package costs nothing and starts nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from phobos.diagnostics import CompileError, DoesNotFit, Error, KernelError, LaunchError, PerformanceWarning
from phobos.intmath import cdiv

if TYPE_CHECKING:
    from phobos.runtime.arguments.array import DeviceArray
    from phobos.runtime.compile.build import Compiled
    from phobos.runtime.graphs.graph import Graph
    from phobos.runtime.kernel import Kernel
    from phobos.runtime.module import Module, load, parse
    from phobos.runtime.plan import Plan
    from phobos.runtime.pullbacks import vjp

__version__ = "0.2.0"
__all__ = [
    "CompileError",
    "Compiled",
    "DeviceArray",
    "DoesNotFit",
    "Error",
    "Graph",
    "Kernel",
    "KernelError",
    "LaunchError",
    "Module",
    "PerformanceWarning",
    "Plan",
    "cdiv",
    "gpu_count",
    "load",
    "parse",
    "vjp",
]

_HOMES = {"DeviceArray": "arguments.array", "Compiled": "compile.build", "Kernel": "kernel", "Plan": "plan"}
_HOMES |= dict.fromkeys(("Module", "load", "parse"), "module") | {"vjp": "pullbacks", "Graph": "graphs.graph"}


def gpu_count() -> int:
    """0 if there is no driver. Starts CUDA."""
    from phobos.runtime import driver

    return driver.gpu_count()


def __getattr__(name: str) -> Any:
    if name in ("lang", "torch", "jax", "peak", "quant"):
        return importlib.import_module(f"phobos.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'phobos' has no attribute '{name}'")
    from phobos.runtime import forks
    from phobos.runtime.compile import collector

    with forks.postponed(), collector.paused():
        value = globals()[name] = getattr(importlib.import_module(f"phobos.runtime.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
