"""Runs the kernels of `probes.ph`: first to check their result, and then against the clock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phobos.diagnostics import KernelError, LaunchError
from phobos.dtypes import DTYPES
from phobos.frozen import frozen
from phobos.peak.stopwatch import Stopwatch
from phobos.peak.theory import open_device, theoretical
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.module import Module, load
from phobos.runtime.plan import Plan
from phobos.runtime.timer import in_rounds
from phobos.target import GRID_LIMITS, MAX_THREADS, Target

FMA_TYPES = ("f32", "f64", "f16", "bf16")
NARROW_TYPES = ("f16", "bf16", "tf32", "i8")  # only tensor cores multiply these
TENSOR_TYPES = (*NARROW_TYPES, "f64")
MATMUL_TYPES = (*NARROW_TYPES, "f32", "f64")

FMA_ITERATIONS = 8192
TENSOR_ITERATIONS = 1024
LARGEST_TUNED = 4096  # a larger matmul takes the tiles that were best at this size
SEED = 64  # the side of the matrix that `repeat` copies


@frozen
class Measurement:
    """The best of several laps. Rates are operations a second, or bytes a second for `bandwidth`."""

    probe: str
    dtype: str | None
    settings: dict[str, Any]
    seconds: float  # of one launch
    rate: float
    clock_hz: float | None  # of the SMs during that lap, if it could be measured
    theory: float | None  # at the GPU's highest clock, if it is known
    theory_at_clock: float | None  # at `clock_hz`; the same as `theory` if that is unknown or does not matter

    @property
    def share(self) -> float | None:
        return self.rate / self.theory_at_clock if self.theory_at_clock else None


@functools.cache
def kernels() -> Module:
    return load(Path(__file__).with_name("probes.ph"))


def has_tensor_cores(target: Target, dtype: str) -> bool:
    """For `f64`, only if they are faster than the FMA units."""
    return {"bf16": target.bf16, "tf32": target.tf32, "f64": bool(target.f64_mma_shape), "f32": False}.get(dtype, True)


def _check_settings(dtype: str | None, dtypes: Collection[str], **counts: int | None) -> None:
    if dtypes and dtype not in dtypes:
        raise LaunchError(f"`dtype` must be one of {', '.join(dtypes)}, not {dtype!r}")
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and 0 < count <= GRID_LIMITS[0]):
            raise LaunchError(f"`{name}` must be a whole number from 1 to 2^31 - 1, not {count!r}")


def _verify(probe: str, found: np.ndarray, expected: np.ndarray, tolerance: float = 0.0) -> None:
    error = np.abs(found.astype(np.float64) - expected).max()
    if not error <= tolerance * np.abs(expected).max():
        raise KernelError(f"the `{probe}` probe computed a wrong result, so its speed would mean nothing")


class _Rig:
    """One GPU, and what every probe does on it."""

    def __init__(self, device: str | int) -> None:
        self.device = open_device(device)
        self.gpu, self.name, self.theory = self.device.gpu, str(self.device), theoretical(device)
        self.random = np.random.default_rng(0)

    def send(self, host: np.ndarray) -> DeviceArray:
        return DeviceArray.from_numpy(host, self.gpu.ordinal)

    def empty(self, shape: Sequence[int], dtype: str) -> DeviceArray:
        return DeviceArray(shape, dtype, self.gpu.ordinal)

    def repeated(self, seed: np.ndarray, rows: int, cols: int) -> DeviceArray:
        matrix = DeviceArray((rows, cols), seed.dtype, self.gpu.ordinal)
        small = self.send(seed)
        kernels()["repeat"](small, matrix, device=self.name)
        self.gpu.synchronize()
        return matrix

    def ends(self, array: DeviceArray, count: int) -> np.ndarray:
        """The first and the last `count` elements."""
        host = np.empty((2, count), array.dtype)
        self.gpu.synchronize()
        self.gpu.download(host[0], array.address)
        self.gpu.download(host[1], array.address + array.nbytes - host[1].nbytes)
        return host

    def operand_type(self, dtype: str) -> str:
        """The type of the tensors of a matmul on tensor cores."""
        if not has_tensor_cores(self.device.target, dtype):
            faster = " that are faster than its FMA units" if dtype == "f64" else ""
            raise LaunchError(f"{self.device.target.name} has no {dtype} tensor cores{faster}")
        return "f32" if dtype == "tf32" else dtype

    def measure(
        self,
        probe: str,
        dtype: str | None,
        settings: dict[str, Any],
        launch: Callable[..., None],
        work: float,
        theory: float | None,
        launches: int,
        laps: int,
    ) -> Measurement:
        """`launch(stream=..)` does `work` operations, or moves that many bytes if there is no `dtype`."""
        watch = Stopwatch(self.gpu)
        once = functools.partial(launch, stream=watch.stream.handle)

        def burst() -> None:
            for _ in range(launches):
                once()

        timed = watch.timer.graph(burst) if settings.get("graph") else burst
        (found,) = in_rounds([lambda: watch.lap(once, timed)], laps)
        best = min(found, key=lambda lap: lap.seconds)
        seconds, at_clock = best.seconds / launches, theory
        if theory and dtype and best.clock_hz:
            at_clock = theory * best.clock_hz / self.theory.clock_hz
        return Measurement(probe, dtype, settings, seconds, work / seconds, best.clock_hz, theory, at_clock)


def fma(
    dtype: str = "f32", size: int | None = None, nkernel: int = 5, nbench: int = 5, device: str | int = "cuda"
) -> Measurement:
    """The FMA units, on `size` independent chains: by default, enough to fill the GPU four times."""
    _check_settings(dtype, FMA_TYPES, size=size, nkernel=nkernel, nbench=nbench)
    rig = _Rig(device)
    size = size or rig.gpu.sm_count * 65536
    first = np.resize(rig.random.integers(0, 50, 4099).astype(DTYPES[dtype].numpy), size)
    x, y = rig.send(first), rig.empty([size], dtype)
    ones = np.ones(kernels()["fma"].header.constants["TILE"], first.dtype)
    rising, swinging = rig.send(ones), rig.send(-ones)
    plan = kernels()["fma"].prepare(x, rising, y, FMA_ITERATIONS, device=rig.name)
    plan(x, rising, y, 200)  # bf16 counts exactly up to 256
    count = min(size, 4096)
    _verify("fma", rig.ends(y, count), np.stack([first[:count], first[-count:]]).astype(np.float64) + 200)
    launch = functools.partial(plan, x, swinging, y, FMA_ITERATIONS)
    settings = {"size": size, "nkernel": nkernel, "nbench": nbench}
    work = 2.0 * size * FMA_ITERATIONS
    return rig.measure("fma", dtype, settings, launch, work, rig.theory.fma.get(dtype), nkernel, nbench)


def tensor_pins(threads: int, element_bytes: int) -> dict[str, int]:
    """Sixteen rows for each warp, and as many columns as its registers hold."""
    cols, depth_bytes = (256, 128) if threads <= 256 else (128, 128) if threads <= 512 else (64, 64)
    cols //= 2 if element_bytes == 8 else 1  # an f64 takes two registers
    return {"THREADS": threads, "ROWS": threads // 2, "COLS": cols, "DEPTH": depth_bytes // element_bytes}


def tensor(
    dtype: str = "f16",
    threads: int = 256,
    blocks: int | None = None,
    nkernel: int = 5,
    nbench: int = 5,
    device: str | int = "cuda",
) -> Measurement:
    """The tensor cores, on operands that stay in shared memory. By default there are four blocks for each SM."""
    _check_settings(dtype, TENSOR_TYPES, threads=threads, blocks=blocks, nkernel=nkernel, nbench=nbench)
    if threads % 32 or threads > MAX_THREADS:
        raise LaunchError(f"`threads` must be a multiple of 32, and at most {MAX_THREADS}, not {threads}")
    rig = _Rig(device)
    operand, blocks = DTYPES[rig.operand_type(dtype)], blocks or 4 * rig.gpu.sm_count
    pins = tensor_pins(threads, operand.bytes)
    rows, cols, depth = pins["ROWS"], pins["COLS"], pins["DEPTH"]
    a, b = (rig.random.integers(-2, 3, (count, depth)) for count in (rows, cols))  # so that every sum is exact
    sums = rig.empty([blocks * rows, cols], {"i8": "i32", "f64": "f64"}.get(dtype, "f32"))
    arguments = rig.send(a.astype(operand.numpy)), rig.send(b.astype(operand.numpy)), sums, TENSOR_ITERATIONS
    launch = functools.partial(kernels()["tensor"].prepare(*arguments, pins=pins, device=rig.name), *arguments)
    launch()
    _verify("tensor", rig.ends(sums, rows * cols), TENSOR_ITERATIONS * (a @ b.T).ravel())
    settings = {"threads": threads, "blocks": blocks, "nkernel": nkernel, "nbench": nbench}
    work = 2.0 * rows * cols * depth * TENSOR_ITERATIONS * blocks
    return rig.measure("tensor", dtype, settings, launch, work, rig.theory.tensor.get(dtype), nkernel, nbench)


def _product(rig: _Rig, dtype: str, size: int) -> tuple[Plan, list[DeviceArray]]:
    """A square matmul of random numbers, tuned, and checked on its first and last row."""
    is_narrow = dtype in NARROW_TYPES
    operand = DTYPES[rig.operand_type(dtype) if is_narrow else dtype]
    total = "i32" if dtype == "i8" else operand.name
    a, b = (rig.random.standard_normal((2, SEED, SEED)) * (20 if dtype == "i8" else 0.25)).astype(operand.numpy)
    arrays = [rig.repeated(a, size, size), rig.repeated(b, size, size), rig.empty([size, size], total)]
    pins: dict[str, Any] = {}
    if is_narrow:
        pins = {"BK": 128 // operand.bytes, "SUM": "i32" if dtype == "i8" else "f32"}
    if size > LARGEST_TUNED:
        pins |= _product(rig, dtype, LARGEST_TUNED)[0].pins
    plan = kernels()["matmul" if is_narrow else "matmul_fma"].prepare(*arrays, pins=pins, device=rig.name)
    plan(*arrays)
    places = np.arange(size) % SEED
    right = (b.T if is_narrow else b).astype(np.float64)
    expected = (a.astype(np.float64)[places[[0, -1]]] * np.bincount(places, minlength=SEED)) @ right
    _verify("matmul", rig.ends(arrays[2], size), expected[:, places], {"i8": 0.0, "f64": 1e-10}.get(dtype, 1e-2))
    return plan, arrays


def matmul(
    dtype: str = "f16",
    size: int = 16384,
    nmatmuls: int = 5,
    nbench: int = 5,
    graph: bool = False,
    device: str | int = "cuda",
) -> Measurement:
    """A whole matmul of square matrices. With `graph`, each lap is one launch of a CUDA graph."""
    _check_settings(dtype, MATMUL_TYPES, size=size, nmatmuls=nmatmuls, nbench=nbench)
    rig = _Rig(device)
    plan, arrays = _product(rig, dtype, size)
    settings = {"size": size, "nmatmuls": nmatmuls, "nbench": nbench, "graph": graph}
    theory = (rig.theory.tensor if has_tensor_cores(rig.device.target, dtype) else rig.theory.fma).get(dtype)
    launch = functools.partial(plan, *arrays)
    return rig.measure("matmul", dtype, settings, launch, 2.0 * size**3, theory, nmatmuls, nbench)


def scaling(
    dtype: str = "f16",
    size: int = 16384,
    nmatmuls: int = 5,
    nbench: int = 5,
    graph: bool = True,
    device: str | int = "cuda",
) -> list[Measurement]:
    """`matmul` at each power of two from 256, and last at `size`. A graph keeps the host out of the small ones."""
    _check_settings(dtype, MATMUL_TYPES, size=size)
    sizes = [2**power for power in range(8, (size - 1).bit_length())]
    return [matmul(dtype, side, nmatmuls, nbench, graph, device) for side in (*sizes, size)]


def bandwidth(size: int | None = None, nkernel: int = 5, nbench: int = 5, device: str | int = "cuda") -> Measurement:
    """A copy of `size` MiB in device memory, counting the bytes read and the bytes written.

    By default it is 1024 MiB, or less if the GPU has little to spare.
    """
    _check_settings(None, (), size=size, nkernel=nkernel, nbench=nbench)
    rig = _Rig(device)
    size = size or max(1, min(1024, (rig.gpu.free_bytes // 3) >> 20))
    seed = rig.random.integers(-(2**31), 2**31, (SEED, SEED), np.int32)
    shape = 256 * size, 1024
    x, y = rig.repeated(seed, *shape), rig.empty(shape, "i32")
    launch = functools.partial(kernels()["copy"].prepare(x, y, device=rig.name), x, y)
    launch()
    _verify("bandwidth", rig.ends(y, SEED), seed[[0, -1]].astype(np.float64))
    settings = {"size": size, "nkernel": nkernel, "nbench": nbench}
    return rig.measure(
        "bandwidth", None, settings, launch, 2.0 * x.nbytes, rig.theory.bytes_per_second, nkernel, nbench
    )
