"""The `cuda` device."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phobos.contract import Contract
from phobos.diagnostics import LaunchError
from phobos.runtime import allocators, driver, forks
from phobos.runtime.arguments.call import Call, Number
from phobos.runtime.arguments.tensor import array_at, regions
from phobos.runtime.compile.variants import GridSpec, Variant
from phobos.runtime.devices import marshal
from phobos.target import Target, runs_on

_MAP_TYPES = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "f64": "FLOAT64", "i32": "INT32", "i64": "INT64"}
_MAP_BYTES = 128


@dataclass(frozen=True)
class Cuda:
    gpu: driver.Gpu
    target: Target

    @classmethod
    def open(cls, ordinal: int = 0, target: Target | None = None) -> Cuda:
        gpu = driver.gpu(ordinal)
        if target and not runs_on(target, gpu.capability):
            raise LaunchError(f"the {gpu.name} cannot run PTX for {target.name}; its own chip is {gpu.target.name}")
        if target and target.shared_bytes > gpu.shared_bytes:  # a later chip may have less, as sm_86 does
            target = replace(target, shared_bytes=gpu.shared_bytes)
        return cls(gpu, target or gpu.target)

    def __str__(self) -> str:
        return f"cuda:{self.gpu.ordinal}:{self.target.name}"

    def launcher(self, variant: Variant, call: Call, grid: GridSpec) -> Callable[[Sequence[Number], int], None]:
        launcher = self.direct(variant, call, grid)
        return _through_copies(launcher, call, variant.summary.written) if call.ordinal is None else launcher.launch

    def direct(self, variant: Variant, call: Call, grid: GridSpec) -> CudaLauncher:
        """For tensors that are on the GPU."""
        compiled = variant.compiled
        assert compiled

        def resident(entry: Contract = compiled.contract) -> int:
            return load(self.gpu, compiled.ptx, entry).resident

        schedule = marshal.schedule(compiled.contract, call, variant.grid(grid, call, resident), resident)
        return CudaLauncher(self.gpu, compiled.ptx, schedule)


class Function:
    """An entry of loaded PTX."""

    def __init__(self, gpu: driver.Gpu, ptx: str, entry: str, threads: int, shared_bytes: int, cluster: int) -> None:
        self.gpu, self.threads, self.shared_bytes, self.cluster = gpu, threads, shared_bytes, cluster
        module, attributes = gpu.module(ptx), driver.api().CUfunction_attribute
        with gpu, driver.outside_capture():
            self.handle = gpu.allocate("cuModuleGetFunction", module, entry.encode())
            if shared_bytes:
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", self.handle, limit, shared_bytes)

    def attribute(self, name: str) -> int:
        """`name` is what follows `CU_FUNC_ATTRIBUTE_`, such as `NUM_REGS` or `LOCAL_SIZE_BYTES`."""
        key = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        with self.gpu:
            return int(driver.call("cuFuncGetAttribute", key, self.handle))

    @functools.cached_property
    def resident(self) -> int:
        """How many CTAs the GPU holds at once."""
        with self.gpu:
            if self.cluster == 1:
                query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                count = driver.call(query, self.handle, self.threads, self.shared_bytes) * self.gpu.sm_count
            else:
                count = driver.call("cuOccupancyMaxActiveClusters", self.handle, self._clustered()) * self.cluster
        if not count:
            raise LaunchError(f"the {self.gpu.name} has no room for even one CTA of this kernel")
        return int(count)

    def _clustered(self) -> Any:
        api = driver.api()
        size, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
        size.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = self.cluster, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = self.cluster * self.gpu.sm_count, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = self.shared_bytes, [size], 1
        return config


_function = functools.cache(Function)


def load(gpu: driver.Gpu, ptx: str, entry: Contract) -> Function:
    return _function(gpu, ptx, entry["entry"], entry["threads"], entry["dynamic_shared_bytes"], entry["cluster"])


class _TensorMap:
    """Encoded once. After that only its address changes."""

    def __init__(self, slot: marshal.Map, gpu: driver.Gpu) -> None:
        api = driver.api()
        kind = _MAP_TYPES.get(slot.dtype.name, f"UINT{slot.dtype.bits}")
        swizzle = f"{slot.swizzle_bytes}B" if slot.swizzle_bytes else "NONE"
        self.index, self.address = slot.index, 256  # any aligned address, until the first launch
        # The driver wants the map aligned, which the object of cuda-bindings 12.8 is not.
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.location = ctypes.addressof(self._storage) + -ctypes.addressof(self._storage) % _MAP_BYTES
        rank = len(slot.sizes)
        with gpu:
            gpu.call_bare(
                "cuTensorMapEncodeTiled",
                ctypes.c_void_p(self.location),
                int(getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
                rank,
                ctypes.c_void_p(self.address),
                (ctypes.c_uint64 * rank)(*slot.sizes),
                (ctypes.c_uint64 * rank)(*slot.strides_bytes or (16,)),
                (ctypes.c_uint32 * rank)(*slot.box),
                (ctypes.c_uint32 * rank)(*[1] * rank),
                int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
                int(getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
                int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            )
        self._pointer, self._replace = ctypes.c_void_p(self.location), driver.bare("cuTensorMapReplaceAddress")

    def update(self, inputs: Sequence[Any]) -> int:
        if (address := inputs[self.index]) != self.address:
            if status := self._replace(self._pointer, ctypes.c_void_p(address)):
                return status
            self.address = address
        return 0


class CudaLauncher:
    """Launches with as little work as can be: the driver's parameter lists point into one buffer of inputs."""

    def __init__(self, gpu: driver.Gpu, ptx: str, schedule: marshal.Schedule) -> None:
        self.gpu, self.schedule = gpu, schedule
        self.scratch: driver.Buffer | None = None  # if None, each launch takes its own from the stream's pool
        self._launch = driver.bare("cuLaunchKernelEx")
        self._lock = forks.lock()  # the driver reads the buffers while other threads run
        self._inputs = ctypes.create_string_buffer(8 * len(schedule.formats))
        self._pack = struct.Struct("<" + "".join(schedule.formats)).pack_into
        self._updates: list[Callable[[Sequence[Number]], int | None]] = []
        self._buffers: list[Any] = []
        self._borrows = False  # the pool has run out, and PyTorch's allocator has had room
        self._steps = []
        for step in schedule.steps:
            function = load(gpu, ptx, step.contract)
            config = driver.LaunchConfig(step.grid, (function.threads, 1, 1), function.shared_bytes)
            if step.contract.get("co_resident"):
                config.attributes, config.attribute_count = ctypes.addressof(driver.COOPERATIVE), 1
            pointers = (ctypes.c_uint64 * len(step.slots))(*map(self._place, step.slots))
            handle = ctypes.c_void_p.from_param(int(function.handle))
            self._steps.append(
                (config, (ctypes.byref(config), handle, ctypes.byref(pointers) if pointers else None, None))
            )

    def _place(self, slot: marshal.Slot) -> int:
        """The address that the driver will read this parameter from."""
        if isinstance(slot, marshal.Input):
            return ctypes.addressof(self._inputs) + 8 * slot.index
        if isinstance(slot, marshal.Map):
            tensor_map = _TensorMap(slot, self.gpu)
            self._updates.append(tensor_map.update)
            return tensor_map.location
        buffer = ctypes.create_string_buffer(slot if isinstance(slot, bytes) else b"", 8)
        self._buffers.append(buffer)
        if isinstance(slot, marshal.Computed):
            self._updates.append(lambda inputs: setattr(buffer, "raw", slot.value(inputs)))
        return ctypes.addressof(buffer)

    def launch(self, values: Sequence[Number], stream: int) -> None:
        if self.schedule.scratch_offsets and self._steps:
            self._run_with_scratch(values, stream)
        elif self._steps:
            self._run(values, stream)

    def inlined(self, name: Callable[[Any], str], values: str) -> list[str] | None:
        """`launch` as lines of a shortcut, if it is one plain launch. `name` gives a value's name there."""
        if self.schedule.scratch_offsets or self._updates or len(self._steps) != 1:
            return None
        ((config, arguments),) = self._steps
        launch = name(functools.partial(self._launch, *arguments))
        return [
            f"{name(self._lock.acquire)}()",
            "try:",
            f" {name(self._pack)}({name(self._inputs)}, 0, {values})",
            f" {name(config)}.stream = stream",
            f" if status := {launch}(): {name(self._retry)}(status, {launch})",
            f"finally: {name(self._lock.release)}()",
        ]

    def _run_with_scratch(self, values: Sequence[Number], stream: int) -> None:
        def run_at(base: int) -> None:
            for span in self.schedule.zeroed:
                self.gpu.fill(base + span.start, 0, len(span), stream)
            self._run([*values, *(base + offset for offset in self.schedule.scratch_offsets)], stream)

        if self.scratch:
            return run_at(self.scratch.address)
        with self.gpu:
            base, free = self._workspace(max(1, self.schedule.scratch_bytes), stream)
            try:
                run_at(base)
            finally:
                free(base)

    def _workspace(self, size_bytes: int, stream: int) -> tuple[int, Callable[[int], object]]:
        """Memory for one launch on the stream, and the function that frees it."""
        if self._borrows and (base := allocators.borrow(size_bytes, self.gpu.ordinal, stream)):
            return base, allocators.give_back
        try:
            base = int(self.gpu.allocate("cuMemAllocFromPoolAsync", size_bytes, self.gpu.pool, stream))
        except driver.OutOfMemory:
            if not (base := allocators.borrow(size_bytes, self.gpu.ordinal, stream)):
                name = self.schedule.steps[-1].contract["entry"]
                message = f"`{name}` needs {size_bytes} bytes of scratch, and the {self.gpu.name} has no room for them"
                raise driver.OutOfMemory(message) from None
            self._borrows = True
            return base, allocators.give_back
        return base, lambda address: driver.call("cuMemFreeAsync", address, stream)

    def _run(self, inputs: Sequence[Number], stream: int) -> None:
        with self._lock:
            self._pack(self._inputs, 0, *inputs)
            for update in self._updates:
                if status := update(inputs):
                    self._retry(status, update, inputs)
            for config, arguments in self._steps:
                config.stream = stream
                if status := self._launch(*arguments):
                    self._retry(status, self._launch, *arguments)

    def _retry(self, status: int, function: Callable[..., int | None], *arguments: Any) -> None:
        if status != driver.COOPERATIVE_LAUNCH_TOO_LARGE:
            status = self.gpu.retry(status, function, *arguments)
        if status == driver.COOPERATIVE_LAUNCH_TOO_LARGE:
            step = self.schedule.steps[-1]
            name, ctas = step.contract["entry"], step.grid[0]
            raise LaunchError(
                f"the {ctas} CTAs of `{name}` must be co-resident, and this stream cannot hold them at once: "
                "it has only a part of the GPU, as in a green context or under MPS\n"
                f"help: give a smaller grid, as in `{name}[{max(1, ctas // 8)}](...)`, or use a stream of the whole GPU"
            )
        if status:
            raise driver.failure("the launch", status)


class Staged:
    """Copies of a call's host tensors on the GPU, with the same strides, overlaps and alignment."""

    def __init__(self, gpu: driver.Gpu, host: Call) -> None:
        self.gpu, self.host = gpu, host
        self._buffers: list[driver.Buffer] = []
        addresses: dict[str, int] = {}
        for region in regions(host.tensors):
            self._buffers.append(driver.Buffer(gpu, region.size_bytes + 256))
            base = self._buffers[-1].address + region.low % 256
            gpu.upload(base, array_at(region.low, [region.size_bytes]))
            addresses |= {name: base + host.tensors[name].address - region.low for name in region.names}
        self.call = host.moved(addresses, gpu.ordinal)

    def copy_back(self, names: Collection[str]) -> None:
        """Only the tensors' own elements, never the gaps between them."""
        for name in names:
            host, (low, high) = self.host.tensors[name], self.call.tensors[name].bounds
            if not host.empty:
                raw = np.empty(high - low, np.uint8)
                self.gpu.download(raw, low)
                copy = host._replace(address=raw.ctypes.data + host.address - host.bounds[0])
                bits = f"u{host.dtype.bytes}"
                np.copyto(host.view().view(bits), copy.view().view(bits))


def _through_copies(
    launcher: CudaLauncher, call: Call, written: Collection[str]
) -> Callable[[Sequence[Number], int], None]:
    def launch(values: Sequence[Any], stream: int) -> None:
        given = dict(zip(call.order, values, strict=True))
        staged = Staged(launcher.gpu, call.moved(given, None))
        given |= {name: tensor.address for name, tensor in staged.call.tensors.items()}
        launcher.launch(list(given.values()), stream)
        launcher.gpu.synchronize(stream)
        staged.copy_back(written)

    return launch


def wait_for_other_streams(gpu: driver.Gpu, call: Call) -> list[int]:
    """Orders the launch's stream after those of the other libraries among the arguments, and returns them."""
    others = {tensor.stream for tensor in call.tensors.values()} - {None, call.stream}
    streams = [] if not others or gpu.is_capturing(call.stream) else [int(stream or 0) for stream in others]
    for stream in streams:
        gpu.order(stream, call.stream)
    return streams


_in_use: deque[tuple[driver.Event, list[Any]]] = deque()
_in_use_lock = forks.lock()


def hold_until_done(gpu: driver.Gpu, stream: int, owners: list[Any]) -> None:
    """For arrays whose library knows nothing of our stream, and would reuse their memory at once."""
    if not gpu.is_capturing(stream):
        with _in_use_lock, gpu, driver.outside_capture():
            while _in_use and not driver.api().cuEventQuery(_in_use[0][0].handle)[0]:
                _in_use.popleft()
            _in_use.append((driver.Event(gpu).record(stream), owners))
