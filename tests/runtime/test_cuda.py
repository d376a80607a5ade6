"""The `cuda` device, on a mock of the driver."""

import ctypes
import gc
import pickle
import sys
import threading
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from runtime import mock_gpu
from runtime.sources import COPY, THROUGH_SCRATCH, fresh

import phobos
from phobos import DeviceArray, KernelError, LaunchError
from phobos.runtime import driver
from phobos.runtime.arguments import dlpack
from phobos.runtime.arguments.tensor import array_at
from phobos.runtime.launch import path

ALLOCATING_OR_WAITING = ("cuMemAlloc", "cuModuleLoad", "cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize")


def on_gpu(*arrays, device=0):
    return [DeviceArray.from_numpy(array, device) for array in arrays]


class Foreign:
    """An array of some other library, which is at work on a stream."""

    def __init__(self, array, stream=None, read_only=False):
        self.array = array
        interface = array.__cuda_array_interface__
        self.__cuda_array_interface__ = {**interface, "stream": stream, "data": (array.address, read_only)}


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_device_arrays_convert_both_ways(gpu):
    values = np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4)
    array = DeviceArray.from_numpy(values.T)
    assert (array.shape, array.dtype, array.nbytes) == ((4, 3), values.dtype, 24)
    assert np.array_equal(np.asarray(array), values.T)
    assert np.array_equal(DeviceArray.from_bytes(array.to_bytes(), "bf16", (4, 3)).numpy(), values.T)
    assert np.array_equal(DeviceArray.from_bytes(array.to_bytes(), (4, 3), "bf16").numpy(), values.T)
    assert np.array_equal(pickle.loads(pickle.dumps(array)).numpy(), values.T)
    assert DeviceArray.zeros((0, 3)).numpy().shape == (0, 3)
    assert DeviceArray.zeros(2, "i32").to_bytes() == bytes(8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DeviceArray.from_bytes(bytes(7), "f32", 2), "takes 8 bytes, but there are 7"),
        (lambda: DeviceArray.from_bytes("text"), "cannot read bytes from this str"),
        (lambda: DeviceArray.from_numpy([[1], [2, 3]]), "cannot make a DeviceArray of this list"),
        (lambda: DeviceArray(1).copy_from([1.0]), "takes a NumPy array, not a list"),
        (lambda: DeviceArray(2, device="cuda:0"), "the number of a GPU"),
        (lambda: DeviceArray((2, -1)), "negative size"),
        (lambda: DeviceArray(2, "complex64"), "cannot hold complex64"),
        (lambda: DeviceArray(2**40), "OUT_OF_MEMORY"),
        (lambda: DeviceArray(2, device=5), "this machine has 2 GPUs"),
    ],
)
def test_wrong_device_arrays_are_refused(gpu, make, message):
    with pytest.raises(phobos.Error, match=message):
        make()


def test_memory_is_freed_with_its_array(gpu):
    before, array = gpu.free_bytes, DeviceArray(1000)
    assert gpu.free_bytes == before - 4000
    del array
    assert gpu.free_bytes == before


def test_host_arrays_are_copied_with_their_strides_and_gaps(gpu, data):
    x, buffer = data.whole((10, 40))[::-1], np.full((40, 23), -7, np.float32)
    fresh().double(x, buffer[:, 1:21:2].T, device="cuda")
    assert np.array_equal(buffer[:, 1:21:2].T, 2 * x)
    assert (buffer[:, ::2] == -7).all() and (buffer[:, 21:] == -7).all()


def test_a_layout_seen_before_takes_the_fast_path(gpu, data, monkeypatch):
    kernel, (x, y) = fresh().saxpy, (data.whole(100) for _ in range(2))
    kernel(*on_gpu(x, x, x), 1.0)
    monkeypatch.setattr(path, "match", None)
    arguments = on_gpu(x, y, x)
    gpu.calls.clear()
    kernel(*arguments, 3)
    assert gpu.calls == ["cuLaunchKernelEx"]
    assert np.array_equal(arguments[2].numpy(), 3 * x + y)
    with pytest.raises(LaunchError, match="`alpha` must be a number"):
        kernel(*arguments, "3")


def test_a_new_size_of_a_known_specialization_follows_the_earlier_call(gpu, data, monkeypatch):
    kernel = fresh().product

    def check(rows, columns):
        a, b = data.whole((rows, 64)), data.whole((64, columns))
        c = kernel[phobos.cdiv(rows, 64), 2](*on_gpu(a, b))
        assert np.array_equal(c.numpy(), a @ b)

    check(200, 72), check(100, 72)
    monkeypatch.setattr(path, "match", None)
    check(130, 80), check(70, 128), check(130, 80)


def test_a_new_size_gets_every_check_that_the_earlier_call_got(gpu, compiles, cache_dir):
    kernels, (x, y, z) = fresh(), on_gpu(*np.ones((3, 64), np.float32))
    kernels.saxpy(x, y, z, 1.0)
    a, b, c = (DeviceArray.from_numpy(np.ones(60, np.float32)) for _ in range(3))
    refused = {
        "`N` is 60 in axis 0 of `x`, but 64": (a, y, c, 1.0),
        "must have the shape": (DeviceArray((60, 1)), b, c, 1.0),
        "different devices": (a, DeviceArray(60, device=1), c, 1.0),
        "`alpha` must be a number": (a, b, c, "1"),
        "`y` must be a tensor": (a, 1.0, c, 1.0),
    }
    for message, arguments in refused.items():
        with pytest.raises(LaunchError, match=message):
            kernels.saxpy(*arguments)
    kernels.saxpy(a, b, c, 2.0), kernels.saxpy(a, b, a, 2.0), kernels.saxpy(*on_gpu(*np.ones((3, 61), "f4")), 1.0)
    assert (c.numpy() == 3).all() and (a.numpy() == 3).all() and len(compiles) == 3
    kernels.saxpy[1](x, y, z, 1.0)
    for grid in ((1.5,), -1, (1,) * 7):
        with pytest.raises(LaunchError, match="the grid"):
            kernels.saxpy[grid](a, b, c, 1.0)


def test_no_cache_keeps_an_argument_alive(gpu):
    kernel, before = fresh().saxpy, gpu.free_bytes
    for size in (64, 60, 60):
        kernel(DeviceArray(size), DeviceArray(size), 1.0)
        assert gpu.free_bytes == before


def test_the_fast_path_notices_grids_pins_and_shapes(gpu):
    gpu.simulate = False
    kernel, x, pins, listed = fresh().bump, DeviceArray(256), {"TILE": 64}, [5]
    for _ in range(2):
        gpu.launches.clear()
        kernel(x), kernel(X=x), kernel(DeviceArray(64)), kernel[2](x), kernel[3, 1](x), kernel[None](x)
        for listed[0], pins["TILE"] in [(5, 64), (6, 128)]:
            kernel[listed](x), kernel(x, pins=pins), kernel[lambda meta: listed[0] + 10](x)
        assert [launch.grid[0] for launch in gpu.launches] == [8, 8, 2, 2, 3, 8, 5, 4, 15, 6, 2, 16]
    for arguments in [(), (x, x), (DeviceArray(256, "i32"),), (DeviceArray((256, 1)),)]:
        with pytest.raises(LaunchError):
            kernel(*arguments)


def test_the_fast_path_notices_overlaps_and_wide_scalars(gpu, compiles, cache_dir):
    kernels, (x, y, out) = fresh(), on_gpu(*np.ones((3, 64), np.float32))
    for arguments in [(x, y, out), (x, x, out), (x, y, x), (x, y, out)]:
        kernels.saxpy(*arguments, 1.0)
    assert [job.options.overlaps for job in compiles] == [frozenset(), {("x", "out")}]
    (cell,) = on_gpu(np.zeros(1, np.int64))
    for n in (-5, 2**40, 6):
        kernels.keep(cell, n)
        assert cell.numpy()[0] == n


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_tensor_maps_clusters_and_workspaces_follow_each_call(gpu, data, dtype):
    kernel = fresh().product
    for _ in range(2):
        a, b = data.whole((130, 64), dtype), data.whole((64, 72), dtype)
        arguments = on_gpu(a, b, np.zeros((130, 72), np.float32))
        free_bytes = gpu.free_bytes
        kernel(*arguments)
        assert np.array_equal(arguments[2].numpy(), a.astype(np.float32) @ b)
        assert gpu.free_bytes == free_bytes
    assert "cuTensorMapEncodeTiled" in gpu.calls


def test_a_plan_neither_compiles_allocates_nor_waits(gpu, data, compiles):
    def operands(rows):
        return on_gpu(data.whole((rows, 64)), data.whole((64, 64)), np.zeros((rows, 64), np.float32))

    first, smaller, larger = operands(128), operands(70), operands(512)
    plan = fresh().product.prepare(*first)
    assert plan.contract["scratch"] and not first[2].numpy().any()
    gpu.calls.clear(), compiles.clear()
    plan(*first), plan(*smaller)
    assert not compiles and not [name for name in gpu.calls if name.startswith(ALLOCATING_OR_WAITING)]
    assert np.array_equal(smaller[2].numpy(), smaller[0].numpy() @ smaller[1].numpy())
    with pytest.raises(LaunchError, match="bytes of workspace"):
        plan(*larger)


def test_arrays_run_on_their_own_gpu_whichever_is_current(gpu):
    kernel, arrays = fresh().bump, [DeviceArray.zeros(40, device=ordinal) for ordinal in (0, 1)]
    with driver.gpu(0):
        for array in [*arrays, *arrays, Foreign(arrays[1])]:
            kernel(array)
    assert [launch.function.context - 1 for launch in gpu.launches] == [0, 1, 0, 1, 1]
    assert [array.numpy()[39] for array in arrays] == [2, 3]


def test_mixed_devices_are_refused_by_name(gpu):
    kernel, host = fresh().saxpy, np.zeros(8, np.float32)
    x, y = on_gpu(host, host)
    with pytest.raises(LaunchError, match="`y` on the host; `x`, `out` on cuda:0"):
        kernel(x, host, y, 1.0)
    with pytest.raises(LaunchError, match="`out` on cuda:1"):
        kernel(x, y, *on_gpu(host, device=1), 1.0)
    for device in ("cpu", "sim:sm_80", "cuda:1"):
        with pytest.raises(LaunchError, match=f"cannot run on `{device}`"):
            kernel(x, x, y, 1.0, device=device)
    with pytest.raises(LaunchError, match="cannot run PTX for sm_120"):
        kernel(x, x, y, 1.0, device="cuda:sm_120")
    assert not gpu.launches


def test_the_best_chip_is_chosen_unless_one_is_named(gpu):
    kernel, x = fresh().bump, DeviceArray.zeros(8)
    kernel(x), kernel(x, device="cuda:sm_80"), kernel(x)
    chips = [launch.function.ptx.split(".target ")[1].split()[0].rstrip(",") for launch in gpu.launches]
    assert chips == ["sm_90a", "sm_80", "sm_90a"]


def test_a_launch_goes_on_the_arrays_stream_after_the_others(gpu):
    kernel, (x, y, out) = fresh().saxpy, on_gpu(*np.ones((3, 8), np.float32))
    kernel(Foreign(x, 4096), Foreign(y, 8192), Foreign(out), 1.0)
    assert [call for call in gpu.calls if call[0] == "wait"] == [("wait", 4096, 8192), ("wait", 8192, 4096)]
    stream = driver.Stream(driver.gpu())
    for given in (stream, stream.handle, None):
        kernel(x, y, out, 1.0, stream=given)
    assert [launch.stream for launch in gpu.launches] == [4096, stream.handle, stream.handle, 0]


class NumbaStream:
    def __init__(self, handle):
        self.handle = handle


def test_a_stream_may_be_of_any_library(gpu):
    gpu.simulate = False
    kernel, x, binding = fresh().bump, DeviceArray(8), driver.api().CUstream(4096)
    ways = [
        SimpleNamespace(cuda_stream=4096),
        SimpleNamespace(ptr=4096),
        SimpleNamespace(__cuda_stream__=lambda: (0, 4096)),
        SimpleNamespace(__cuda_stream__=(0, 4096)),
        *map(NumbaStream, (ctypes.c_void_p(4096), binding, 4096)),
        *(binding, ctypes.c_void_p(4096), np.uint64(4096)),
    ]
    for stream in [*ways, NumbaStream(ctypes.c_void_p(None))]:
        kernel(x, stream=stream)
    assert [launch.stream for launch in gpu.launches] == [4096] * len(ways) + [0]
    for wrong in (-1, True, 1.0, "0", driver.Event(driver.gpu()), SimpleNamespace(__cuda_stream__=lambda: (1, 4096))):
        with pytest.raises(LaunchError, match="`stream` must"):
            kernel(x, stream=wrong)


class JaxArray:
    """It counts the capsules that are alive. JAX refuses to donate an array that has one."""

    __module__ = "jaxlib._jax"

    def __init__(self, array):
        self.array, self.exports = array, weakref.WeakSet()
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, max_version=None, stream=None):
        self.exports.add(token := OnlyDlpack(self.array))
        bits = array_at(self.array.address, self.array.shape, None, 4, owner=token)
        return dlpack.export(bits, "float32", 0, max_version)


def test_a_jax_array_can_be_donated_as_soon_as_a_launch_returns(gpu):
    x, y = JaxArray(DeviceArray.from_numpy(np.ones(8, np.float32))), DeviceArray(8)
    phobos.parse(COPY).copy(x, y)
    assert not x.exports and gpu.has_waited_for(gpu.launches[0])
    assert (y.numpy() == 1).all()


class CachingAllocator:
    """PyTorch's, holding all the GPU's free memory. It can give that up only if no tensor uses a part of it."""

    OutOfMemoryError = MemoryError

    def __init__(self, gpu, in_use):
        self.gpu, self.in_use, self.block, self.lent = gpu, in_use, DeviceArray(1 << 16), []
        gpu.free_bytes = 0

    def is_initialized(self):
        return True

    def empty_cache(self):
        self.gpu.free_bytes += 0 if self.in_use else 1 << 20

    def caching_allocator_alloc(self, size_bytes, ordinal, stream):
        if size_bytes > self.block.nbytes:
            raise MemoryError
        self.lent.append(self.block.address)
        return self.block.address

    def caching_allocator_delete(self, address):
        self.lent.remove(address)


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize("planned", [False, True])
def test_workspace_is_found_in_pytorchs_cache(gpu, monkeypatch, in_use, planned):
    kernel, (x, y), large = (
        phobos.parse(THROUGH_SCRATCH).copy,
        on_gpu(*np.eye(2, 256, dtype="f4")),
        DeviceArray(1 << 20),
    )
    allocator = CachingAllocator(gpu, in_use)
    monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)  # the real one's, from an earlier test
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=allocator, Tensor=CachingAllocator))
    for _ in range(2):
        (kernel.prepare(x, y) if planned else kernel)(x, y)
    gc.collect()
    assert np.array_equal(y.numpy(), x.numpy()) and not allocator.lent
    with pytest.raises(LaunchError, match="`copy` needs 4194304 bytes of workspace, and the Mock H100 has no room"):
        kernel(large, large)


def test_a_chip_with_more_shared_memory_is_compiled_for_the_gpus_limit(gpu, monkeypatch):
    monkeypatch.setattr(mock_gpu, "ATTRIBUTES", mock_gpu.ATTRIBUTES | {75: 8, 76: 6, 97: 99 * 1024})
    gpu.simulate = False
    source = "kernel k(X: tensor<f32>[N], i: i32) { var t = X[0 :+ SIZE]; X[0] = t[i] }"
    with pytest.raises(phobos.DoesNotFit, match=r"101376|99 KB"):
        phobos.parse(source.replace("SIZE", "30000")).k[1](DeviceArray(8), 0, device="cuda:sm_80")
    source = """
    @launch(256) kernel k(A: tensor<f16>[128, K], B: tensor<f16>[K, 256], C: tensor<f32>[128, 256]) {
      var total: tile<f32>[128, 256] = 0.0
      for k in range(0, K, 64) { total += dot(A[:, k :+ 64], B[k :+ 64, :]) }
      C[:, :] = total
    }"""
    kernel, host = (
        phobos.parse(source).k,
        [np.zeros((128, 256), "f2"), np.zeros((256, 256), "f2"), np.zeros((128, 256), "f4")],
    )
    assert kernel.prepare(*host, device="sim:sm_80").contract["dynamic_shared_bytes"] > 99 * 1024
    kernel(*on_gpu(*host), device="cuda:sm_80")
    assert 48 * 1024 < gpu.launches[0].shared_bytes <= 99 * 1024


@pytest.mark.parametrize("status", [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911])
def test_a_sticky_error_says_that_the_gpu_is_lost(gpu, status):
    error = driver.failure("the launch", status)
    assert isinstance(error, KernelError) and "cannot use the GPU again" in str(error)


def test_an_error_that_the_bindings_do_not_know_keeps_its_number(gpu):
    assert "error 998" in str(driver.failure("the launch", 998))


def test_foreign_arrays_are_read_through_either_protocol(gpu):
    kernel, x = fresh().bump, DeviceArray.zeros(8)
    kernel(Foreign(x)), kernel(OnlyDlpack(x))
    assert (x.numpy() == 2).all()
    with pytest.raises(LaunchError, match="writes `X`, but that array is read-only"):
        kernel(Foreign(x, read_only=True))


def test_a_graph_replays_on_new_inputs(gpu):
    kernel, x, card = fresh().bump, DeviceArray.zeros(8), driver.gpu()
    stream = driver.Stream(card)
    graph = driver.Graph(card, stream.handle, lambda: kernel(x, stream=stream))
    assert not x.numpy().any()
    x.copy_from(np.full(8, 5, np.float32))
    graph.launch(stream.handle)
    assert (x.numpy() == 6).all()


def test_threads_share_a_launcher_without_mixing_their_arguments(gpu):
    gpu.simulate = False
    kernel, arrays = fresh().bump, [DeviceArray.zeros(8) for _ in range(4)]
    threads = [threading.Thread(target=lambda x=x: [kernel(x) for _ in range(50)]) for x in arrays]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    addresses = [int.from_bytes(launch.arguments[0], "little") for launch in gpu.launches]
    assert [addresses.count(x.address) for x in arrays] == [50] * 4


def test_a_fault_on_the_gpu_points_to_the_other_devices(gpu):
    kernel = phobos.parse("kernel wild(X: tensor<f32>[N], i: i32) { X[i] = 1.0 }").wild
    with pytest.raises(KernelError, match=r"ILLEGAL_ADDRESS.*\n.*`cpu` and `sim`"):
        kernel(np.zeros(4, np.float32), 1 << 20, device="cuda")
    gc.collect()


def test_the_drivers_reason_for_refusing_ptx_is_shown(gpu):
    with pytest.raises(phobos.CompileError, match="line 1: no entry"):
        driver.gpu().module("nonsense")


def test_an_old_driver_is_told_which_version_is_needed(gpu):
    gpu.version = 12020
    source = "kernel narrow(X: tensor<f32>[64], Y: tensor<f8e4m3>[64]) { Y[:] = X[:] }"
    fresh().bump(DeviceArray.zeros(8))
    with pytest.raises(LaunchError, match=r"needs NVIDIA driver 550 \(CUDA 12.4\) or later, .* for CUDA 12.2$"):
        phobos.parse(source).narrow[1](DeviceArray.zeros(64), DeviceArray.zeros(64, "f8e4m3"))


class Tampered(OnlyDlpack):
    """Its capsules have this word of the versioned header changed."""

    def __init__(self, array, **fields):
        super().__init__(array)

        def export(**options):
            capsule = array.__dlpack__(**options)
            managed = dlpack._Versioned.from_address(dlpack._pointer_of(capsule, b"dltensor_versioned"))
            for name, value in fields.items():
                setattr(managed, name, value)
            return capsule

        self.__dlpack__ = export


@pytest.mark.parametrize(("fields", "message"), [({"version": (2, 0)}, "DLPack 2"), ({"flags": 2}, "read-only")])
def test_a_newer_dlpack_and_a_write_to_a_copy_are_refused(gpu, fields, message):
    with pytest.raises(LaunchError, match=message):
        fresh().bump(Tampered(DeviceArray.zeros(8), **fields))


@pytest.mark.parametrize("options", [{"copy": True}, {"dl_device": (dlpack.CPU, 0)}])
def test_an_export_that_needs_a_copy_is_refused(gpu, options):
    with pytest.raises(BufferError, match="only in place"):
        DeviceArray.zeros(8).__dlpack__(**options)


def test_without_a_gpu_cuda_says_so():
    if phobos.gpu_count():
        pytest.skip("this machine has a GPU")
    with pytest.raises(LaunchError, match=r"^no GPU"):
        fresh().bump(np.zeros(8, np.float32), device="cuda")
