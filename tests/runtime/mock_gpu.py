"""A stand-in for the CUDA driver, behind the real `cuda.bindings`. The simulator runs its launches.

It is a `libcuda.so.1` whose functions call back into Python, so the bindings convert arguments as they do for a
GPU. It enforces the driver's documented rules, logs what each stream is given, and keeps a clock that tests control.
"""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
import threading
from ctypes import c_float, c_int, c_uint, c_uint64
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from phobos import KernelError, sim
from phobos.sim.memory import FIRST_REGION, REGION_BITS, Allocation, region_start

SHIM = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *status) {
    *found = lookup(name);
    if (status) *status = 0;
    return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX = 1, 2, 100, 201, 218
INVALID_HANDLE, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, UNKNOWN = 400, 700, 900, 999
COOPERATIVE_LAUNCH_TOO_LARGE, CAPTURE_ISOLATION = 720, 905
NEED_NO_CONTEXT = re.compile("cu(Init|Device|Ctx(Push|Pop|Get|Set)|GetError|GetProc|Thread|Driver|Pointer)")
ATTRIBUTES = {13: 1_980_000, 16: 4, 36: 2_619_000, 37: 5120, 75: 9, 76: 0, 97: 227 * 1024}
MAP_TYPES = {0: "u8", 1: "u16", 2: "u32", 3: "i32", 5: "i64", 6: "f16", 7: "f32", 8: "f64", 9: "bf16"}
LEGACY_STREAM = 1  # another name of the default stream
MESSAGE = ctypes.create_string_buffer(b"the driver's words")

_active = None
# Never reused, since an object of one test may be released during the next.
_regions, _handles = itertools.count(FIRST_REGION), itertools.count(1 << 20, 16)


class Refusal(Exception):
    pass


def require(condition, status):
    if not condition:
        raise Refusal(status)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def integers(address, count, kind=c_uint64):
    return list((kind * count).from_address(address)) if count else []


def merge(seen, other):
    seen.update({stream: count for stream, count in list(other.items()) if count > seen.get(stream, 0)})
    return seen


@functools.cache
def _callback(name):
    """Every parameter of the functions that we use is an integer or a pointer."""
    method = getattr(MockGpu, name, None)
    kinds = [method.__annotations__.get(p, c_uint64) for p in _parameters(method)] if method else []
    return ctypes.CFUNCTYPE(c_int, *kinds)(lambda *args: _active.answer(name, args) if _active else NO_DEVICE)


def _parameters(method):
    return method.__code__.co_varnames[1 : method.__code__.co_argcount]


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _lookup(name):
    return ctypes.cast(_callback(name.decode()), ctypes.c_void_p).value


@functools.cache
def install():
    """False if this process has a real driver, or if there is no C compiler."""
    try:
        ctypes.CDLL("libcuda.so.1")
        return False
    except OSError:
        pass
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
        try:
            subprocess.run(command, input=SHIM, text=True, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return False
        put(ctypes.addressof(c_uint64.in_dll(ctypes.CDLL(path), "lookup")), ctypes.cast(_lookup, ctypes.c_void_p).value)
    return True


def require_mock():
    """Skips the test where the mock cannot stand in."""
    import pytest  # not above, since child processes use this module too

    pytest.importorskip("cuda.bindings")
    if not install():
        pytest.skip("the mock driver needs a C compiler, and a machine without the real one")


def activate(gpu):
    """With None, the driver finds no GPU."""
    global _active
    _active = gpu


@dataclass
class Function:
    ptx: str
    entry: str
    context: int
    dynamic_limit: int = 48 * 1024

    @functools.cached_property
    def parameter_bytes(self):
        listed = re.search(rf"\.entry {self.entry}\s*\((.*?)\)", self.ptx, re.S)[1]
        found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z]+(\d+) [^,\[]*(?:\[(\d+)\])?", listed)
        return [int(bits) // 8 * int(count or 1) for bits, count in found]

    @property
    def cluster(self):
        body = self.ptx[re.search(rf"\.entry {self.entry}\b", self.ptx).end() :].partition("{")[0]
        return int(found[1]) if (found := re.search(r"\.reqnctapercluster (\d+)", body)) else 1


@dataclass
class Launch:
    function: Function
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    arguments: list = field(repr=False)
    cooperative: bool = False
    programmatic: bool = False
    seen: dict = field(default_factory=dict, repr=False)  # for each stream, how many of its launches come no later

    def follows(self, other):
        return self.seen.get(other.stream, 0) >= other.seen[other.stream]


class MockGpu:
    """Two GPUs. `seconds(launch)` is what a launch adds to the clock. Without `simulate`, it does nothing else."""

    def __init__(self):
        self.seconds, self.simulate, self.free_bytes = lambda launch: 1e-3, True, 1 << 30
        self.calls, self.launches, self.bugs = [], [], []
        self.clock, self.fault, self.version = 0.0, None, 13000
        self.allocations, self.owners, self.objects, self.captures = {}, {}, {}, {}
        self.sms = {}  # of the streams that have only a part of the GPU
        self.seen, self.seen_by_host, self.destroyed, self.capture_ids = {}, {}, set(), {}
        self.stream_ids, self.overlaps = {}, {}
        self._thread = threading.local()

    def answer(self, name, args):
        self.calls.append(name)
        try:
            if not NEED_NO_CONTEXT.match(name):
                require(not self.fault, ILLEGAL_ADDRESS)
                require(self.contexts, INVALID_CONTEXT)
            getattr(self, name)(*args)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception as error:
            self.bugs.append(f"{name}: {error!r}")
            return UNKNOWN
        return 0

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def new(self, out, thing=None):
        self.objects[handle := next(_handles)] = thing
        put(out, handle)

    def bytes_at(self, address, count):
        allocation = self.allocations.get(address >> REGION_BITS)
        require(allocation and 0 <= address - allocation.address <= len(allocation.data) - count, INVALID_VALUE)
        return allocation.data[address - allocation.address :][:count]

    def lend(self, data):
        """The address at which the first GPU sees these bytes of the host."""
        region = next(_regions)
        self.allocations[region], self.owners[region] = Allocation("memory", region_start(region), data, True), 0
        return region_start(region)

    def submit(self, stream, work):
        self.captures[stream].append(work) if stream in self.captures else work()

    def may_wait(self):
        require(not self.captures, CAPTURE_UNSUPPORTED)

    def seen_by(self, stream):
        """A vector clock: for each stream, how many of its launches precede what `stream` is given now."""
        assert stream not in self.destroyed, "the stream was destroyed"
        return merge(self.seen.setdefault(stream, {}), self.seen_by_host)

    def has_waited_for(self, launch):
        return self.seen_by_host.get(launch.stream, 0) >= launch.seen[launch.stream]

    def cuInit(self, flags: c_uint): ...
    def cuCtxSynchronize(self):
        self.may_wait()
        for seen in list(self.seen.values()):
            merge(self.seen_by_host, seen)

    def cuStreamSynchronize(self, stream):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)
        merge(self.seen_by_host, self.seen_by(stream))

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuGetProcAddress(self, name, out, version: c_int, flags, status):
        put(out, _lookup(ctypes.string_at(name)))
        if status:
            put(status, 0, c_int)

    def cuGetErrorString(self, status: c_int, out):
        put(out, ctypes.addressof(MESSAGE))

    def cuDeviceGetCount(self, out):
        put(out, 2, c_int)

    def cuDeviceGet(self, out, ordinal: c_int):
        put(out, ordinal, c_int)

    def cuDeviceGetName(self, out, length: c_int, card: c_int):
        ctypes.memmove(out, b"Mock H100\0", 10)

    def cuDeviceGetAttribute(self, out, attribute: c_int, card: c_int):
        put(out, ATTRIBUTES[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, out, card: c_int):
        put(out, 1 + card)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context]

    def cuCtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    def cuCtxGetCurrent(self, out):
        put(out, self.contexts[-1] if self.contexts else 0)

    def cuThreadExchangeStreamCaptureMode(self, mode): ...

    def cuMemGetInfo(self, free, total):
        put(free, self.free_bytes)
        put(total, 1 << 30)

    def cuMemAlloc(self, out, count):
        require(0 < count <= self.free_bytes, OUT_OF_MEMORY)
        self.free_bytes -= count
        region = next(_regions)
        self.allocations[region] = Allocation("memory", region_start(region), np.full(count, 0xFF, np.uint8), True)
        self.owners[region] = self.contexts[-1] - 1
        put(out, region_start(region))

    def cuMemFree(self, address):
        if freed := self.allocations.pop(address >> REGION_BITS, None):  # or it belongs to an earlier test
            self.free_bytes += len(freed.data)

    def cuMemPoolCreate(self, out, properties):
        self.new(out)

    def cuMemPoolSetAttribute(self, pool, attribute: c_int, value): ...

    def cuMemAllocFromPoolAsync(self, out, count, pool, stream):
        self.cuMemAlloc(out, count)

    def cuMemFreeAsync(self, address, stream):
        if stream not in self.captures:
            self.cuMemFree(address)

    def cuPointerGetAttribute(self, out, attribute: c_int, address):
        put(out, self.owners[address >> REGION_BITS], c_int)

    def cuMemcpyHtoD(self, to, source, count):
        ctypes.memmove(self.bytes_at(to, count).ctypes.data, source, count)

    def cuMemcpyDtoH(self, to, source, count):
        ctypes.memmove(to, self.bytes_at(source, count).ctypes.data, count)

    def cuMemcpyDtoDAsync(self, to, source, count, stream):
        self.submit(stream, functools.partial(np.copyto, self.bytes_at(to, count), self.bytes_at(source, count)))

    def cuMemsetD8Async(self, to, byte: ctypes.c_uint8, count, stream):
        self.submit(stream, functools.partial(self.bytes_at(to, count).fill, byte))

    def cuStreamCreate(self, out, flags: c_uint):
        self.new(out)

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.captures, c_int)

    def cuStreamGetId(self, stream, out):
        require(stream not in self.captures, CAPTURE_UNSUPPORTED)
        put(out, self.stream_ids.setdefault(stream, next(_handles)))

    def cuStreamGetCaptureInfo(self, stream, state, number, graph, nodes, count):
        put(state, stream in self.captures, c_int)
        put(number, self.capture_ids.get(stream, 0))

    def cuStreamWaitEvent(self, stream, event, flags: c_uint):
        source, _, seen, capture = self.objects[event]
        if capture and stream not in self.captures and capture in self.capture_ids.values():
            self.captures[stream], self.capture_ids[stream] = self.captures[source], capture
        require(capture == self.capture_ids.get(stream), CAPTURE_ISOLATION)
        self.calls.append(("wait", stream, source))
        merge(self.seen_by(stream), seen)

    def cuStreamBeginCapture(self, stream, mode: c_int):
        require(stream, CAPTURE_UNSUPPORTED)
        self.captures[stream], self.capture_ids[stream] = [], next(_handles)

    def cuStreamEndCapture(self, stream, out):
        self.new(out, self.captures[stream])
        ended = self.capture_ids[stream]
        for joined in [other for other, capture in self.capture_ids.items() if capture == ended]:
            del self.captures[joined], self.capture_ids[joined]

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self.new(out, self.objects[graph])

    def cuGraphUpload(self, graph, stream): ...

    def cuGraphLaunch(self, graph, stream):
        for work in self.objects[graph]:
            work()

    def cuEventCreate(self, out, flags: c_uint):
        self.new(out)

    def cuEventRecord(self, event, stream):
        self.objects[event] = stream, self.clock, dict(self.seen_by(stream)), self.capture_ids.get(stream)

    def cuEventSynchronize(self, event):
        _, _, seen, capture = self.objects.get(event, (0, 0, {}, None))  # or it belongs to an earlier test
        require(not capture, CAPTURE_UNSUPPORTED)
        merge(self.seen_by_host, seen)

    def cuEventQuery(self, event): ...

    def cuEventElapsedTime(self, out, start, end):
        put(out, 1000 * (self.objects[end][1] - self.objects[start][1]), c_float)

    def cuEventDestroy(self, handle):
        self.objects.pop(handle, None)

    def cuStreamDestroy(self, stream):
        self.destroyed.add(stream)

    cuGraphDestroy = cuGraphExecDestroy = cuEventDestroy

    def cuModuleLoadDataEx(self, out, image, count: c_uint, keys, values):
        ptx = ctypes.string_at(image).decode()
        if ".entry" not in ptx:
            log = dict(zip(integers(keys, count, c_int), integers(values, count), strict=True))[5]
            ctypes.memmove(log, b"line 1: no entry\0", 17)
            raise Refusal(INVALID_PTX)
        self.new(out, ptx)

    def cuModuleGetFunction(self, out, module, name):
        self.new(out, Function(self.objects[module], ctypes.string_at(name).decode(), self.contexts[-1]))

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        require(attribute == 8 and value <= ATTRIBUTES[97], INVALID_VALUE)
        self.objects[function].dynamic_limit = value

    def cuFuncGetAttribute(self, out, attribute: c_int, function):
        put(out, 0, c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads: c_int, shared_bytes):
        put(out, shared_bytes <= self.objects[function].dynamic_limit, c_int)

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        name, _, cluster = integers(integers(config + 40, 1)[0], 3, c_uint)
        require(name == 4 and cluster == self.objects[function].cluster, INVALID_VALUE)
        put(out, ATTRIBUTES[16] // cluster, c_int)

    def cuTensorMapEncodeTiled(
        self, out, kind: c_int, rank: c_uint, address, sizes, strides, box, steps, interleave: c_int, swizzle: c_int
    ):
        require(out % 64 == 0, INVALID_VALUE)
        layout = (
            integers(sizes, rank),
            integers(strides, rank - 1),
            integers(box, rank, c_uint),
            swizzle and 16 << swizzle,
            integers(steps, rank, c_uint),
        )
        sim.TensorMap(address, MAP_TYPES[kind], *layout)
        put(out, address)
        self.new(out + 8, (MAP_TYPES[kind], *layout))

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        require(tensor_map % 64 == 0 and address and address % 16 == 0, INVALID_VALUE)
        put(tensor_map, address)

    def cuLaunchKernelEx(self, config, handle, pointers, extra):
        function, (*grid, threads, _, _, shared_bytes) = self.objects[handle], integers(config, 7, c_uint)
        require(function.context == self.contexts[-1], INVALID_HANDLE)
        require(all(grid) and shared_bytes <= function.dynamic_limit, INVALID_VALUE)
        arguments = []
        for at, size in zip(integers(pointers, len(function.parameter_bytes)), function.parameter_bytes, strict=True):
            address, layout = integers(at, 2) if size == 128 else (0, 0)
            arguments.append(sim.TensorMap(address, *self.objects[layout]) if layout else ctypes.string_at(at, size))
        (stream,) = integers(config + 32, 1)
        launch = Launch(
            function, tuple(grid), threads, shared_bytes, 0 if stream == LEGACY_STREAM else stream, arguments
        )
        if function.entry == "phobos_pause":
            return self.pause()
        count = integers(config + 48, 1, c_uint)[0]
        attributes = [integers(integers(config + 40, 1)[0] + 72 * index, 3, c_int) for index in range(count)]
        launch.cooperative = any(name == 2 and value for name, _, value in attributes)
        launch.programmatic = any(name == 6 and value for name, _, value in attributes)
        if launch.cooperative:
            require(grid[0] <= self.sms.get(launch.stream, ATTRIBUTES[16]), COOPERATIVE_LAUNCH_TOO_LARGE)
        seen = self.seen_by(launch.stream)
        seen[launch.stream] = seen.get(launch.stream, 0) + 1
        launch.seen = dict(seen)
        self.launches.append(launch)
        self.submit(launch.stream, lambda: self.run(launch))

    def pause(self):
        """The tuner starts each burst with one, which only lets the host get ahead."""

    def run(self, launch):
        self.clock += self.seconds(launch)
        if self.simulate:
            memory, function = sim.Memory(), launch.function
            memory.allocations = dict(self.allocations)
            shape = {"grid": launch.grid, "threads": launch.threads, "dynamic_shared_bytes": launch.shared_bytes}
            order = {
                "stream": self.overlaps.setdefault(launch.stream, sim.Stream()),
                "programmatic": launch.programmatic,
            }
            try:
                sim.launch(function.ptx, function.entry, **shape, **order, arguments=launch.arguments, memory=memory)
            except KernelError as error:
                self.fault = error
