"""Starts the driver, calls it, and turns its errors into ours."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from phobos.diagnostics import Error, KernelError, LaunchError
from phobos.target import FIRST_DRIVERS

# These errors are sticky: the context is lost, and every later call fails alike. A kernel causes the first kind.
_FAULTS = {"ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC"}
_FAULTS |= {"HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ASSERT", "CONTAINED", "TENSOR_MEMORY_LEAK"}
_LOSSES = {"ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE"}


class NoGpu(LaunchError):
    """There is no driver, or no GPU that it can use."""


class OutOfMemory(LaunchError):
    """The GPU has too little free memory."""


_started_in: int | None = None  # the process that started CUDA


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`, started."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise NoGpu("CUDA cannot be used after a fork of a process that had started it; use the `spawn` start method")
    try:
        from cuda.bindings import driver
    except ImportError as error:
        cure = "macOS has no CUDA" if sys.platform == "darwin" else "`pip install cuda-bindings` brings them"
        raise NoGpu(f"no GPU: the driver's Python bindings are not installed; {cure}") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:  # the bindings look up every function through one that came with CUDA 12
        raise NoGpu("no GPU: the NVIDIA driver is not installed, or is older than 525 (CUDA 12.0)") from error
    if status:
        raise NoGpu(f"no GPU: the NVIDIA driver answers {status.name}")
    _started_in = os.getpid()
    return driver


def failure(name: str, status: Any) -> Error:
    try:
        status = api().CUresult(status)
    except ValueError:  # the driver is newer than the bindings
        return LaunchError(f"{name} failed with the driver's error {status}")
    code = status.name.removeprefix("CUDA_ERROR_")
    text = (api().cuGetErrorString(status)[1] or b"unknown error").decode()
    restart = "note: this process cannot use the GPU again"
    if code in _LOSSES:
        return KernelError(f"the GPU was lost: {text} ({code})\n{restart}")
    if code in _FAULTS:
        cure = "the `cpu` and `sim` devices name the line: run it in the simulator, as with the device `sim:sm_80`"
        return KernelError(f"a kernel failed on the GPU: {text} ({code})\nhelp: {cure}\n{restart}")
    return (OutOfMemory if code == "OUT_OF_MEMORY" else LaunchError)(f"{name} failed: {text} ({code})")


def call(name: str, *args: Any) -> Any:
    """Calls the driver, and raises if it fails. Gives the one result, or a list of several."""
    status, *results = getattr(api(), name)(*args)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def bare(name: str) -> Callable[..., int]:
    """A driver function that takes ctypes values and gives its status. A call costs a fraction of the binding's."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(call("cuGetProcAddress", name.encode(), 12000, 0)[0])


def check_version(ptx: str) -> None:
    """Refuses PTX that is newer than the driver."""
    found = re.search(r"^\.version (\S+)", ptx, re.MULTILINE)
    needed, release = FIRST_DRIVERS.get(found[1] if found else "", (0, 0))
    if (version := call("cuDriverGetVersion")) < needed:
        ours, theirs = (f"CUDA {number // 1000}.{number % 1000 // 10}" for number in (needed, version))
        raise LaunchError(f"this kernel needs NVIDIA driver {release} ({ours}) or later, and this one is for {theirs}")


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows calls that the driver would otherwise refuse while some stream is being captured."""
    before = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)
