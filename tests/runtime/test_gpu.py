"""What only a real GPU can show, with real PyTorch, CuPy and JAX."""

import re
import shutil
import subprocess
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from runtime.sources import ROOT, fresh, output_of, start_python

import phobos
from phobos import DeviceArray, LaunchError
from phobos.runtime import driver
from phobos.runtime.compile import cache
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.launch import path
from phobos.tools.cli import main

pytestmark = [pytest.mark.on("cuda"), pytest.mark.usefixtures("device")]
SLOW_CYCLES = 200_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def whole(torch, *shape, dtype="float16"):
    return torch.randint(-3, 4, shape, device="cuda").to(getattr(torch, dtype))


def test_device_arrays_convert_and_launch(torch, cupy):
    x = DeviceArray.from_bytes(np.arange(100, dtype=np.float32).tobytes(), "f32")
    kernel = fresh().bump
    kernel(x), kernel(x)
    assert x.to_bytes() == (np.arange(100, dtype=np.float32) + 2).tobytes()
    assert torch.from_dlpack(x).data_ptr() == cupy.asarray(x).data.ptr == x.address
    assert torch.from_dlpack(DeviceArray.zeros(4, "bf16")).dtype == torch.bfloat16


def test_cupy_arrays_with_any_strides(cupy, monkeypatch):
    kernel, base = fresh().double, cupy.random.rand(70, 130).astype("float32")
    for _ in range(2):
        for x in (base[:64, :64], base[64:0:-1, 1:65], base[:64, :128:2].T):
            y = cupy.zeros((64, 64), "float32")
            kernel(x, y)
            assert cupy.array_equal(y, 2 * x)
        monkeypatch.setattr(path, "match", None)  # the second time, each takes the fast path


def test_jax_arrays_are_inputs_only(torch, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    numpy = pytest.importorskip("jax.numpy")
    kernel, out, stream = fresh().saxpy, torch.empty(1000, device="cuda"), torch.cuda.Stream()
    x = numpy.arange(1000, dtype="float32")
    kernel(x, x * 2, out, 3.0)
    assert np.array_equal(out.cpu(), 5 * np.arange(1000))
    with torch.cuda.stream(stream):
        kernel(x + 1, x, out, 1.0)
        assert np.array_equal(out.cpu(), 2 * np.arange(1000) + 1)
    with pytest.raises(LaunchError, match="writes `out`, but that array is read-only"):
        kernel(x, x, x, 1.0)


def test_a_numba_array():
    cuda = pytest.importorskip("numba.cuda")
    fresh().bump(x := cuda.to_device(np.zeros(100, np.float32)))
    assert (x.copy_to_host() == 1).all()


def test_one_host_array_among_gpu_arrays_is_named(torch):
    x = torch.zeros(8, device="cuda")
    for host in (np.zeros(8, np.float32), torch.zeros(8)):
        with pytest.raises(LaunchError, match="`y` on the host; `x`, `out` on cuda:0"):
            fresh().saxpy(x, host, x, 1.0)


def test_a_launch_waits_behind_slow_work_on_a_side_stream(torch):
    kernel, x, stream = fresh().bump, torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    kernel.prepare(x)
    torch.cuda.synchronize()
    for value in (5, 7):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_CYCLES)
            kernel(x.fill_(value))
        kernel(x, stream=stream)
        assert not stream.query(), "the launch waited for the GPU"
        stream.synchronize()
        assert (x == value + 2).all()


def test_the_streams_of_two_libraries_are_ordered(torch, cupy):
    kernel, ours = fresh().saxpy, torch.cuda.Stream()
    x, y, out = torch.zeros(1000, device="cuda"), cupy.zeros(1000, "float32"), cupy.zeros(1000, "float32")
    kernel(x, y, out, 1.0), kernel(y, y, out, 1.0), y.fill(1), out.sum()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as theirs, torch.cuda.stream(ours):
        torch.cuda._sleep(SLOW_CYCLES)
        kernel(x.fill_(2), y, out, 3.0)
        assert out.sum() == 7000
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
            torch.cuda._sleep(SLOW_CYCLES)
        y.fill(4)
        kernel(y, y, out, 1.0)
        assert out.sum() == 8000


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("form", ["first call", "warm", "plan"])
def test_a_graph_replays_on_new_inputs(torch, autotune, dtype, form):
    a, b, c = whole(torch, 512, 256, dtype=dtype), whole(torch, 256, 384, dtype=dtype), whole(torch, 512, 384).float()
    launch = fresh().product
    if form == "warm":
        launch[8, 6](a, b, c)
    launch = launch.prepare(a, b, c, tune=False) if form == "plan" else launch[8, 6] if form == "warm" else launch
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch(a, b, c)
    launch(a.clone(), b.clone(), c.clone()) if form != "first call" else None  # must not change what the graph holds
    for _ in range(2):
        a.copy_(whole(torch, 512, 256))
        graph.replay()
        assert torch.equal(c.double(), a.double() @ b.double())
    assert not list(cache.entries("tuned"))


def test_a_slice_with_a_unit_last_stride_keeps_tma(torch):
    kernel = fresh().product
    for _ in range(2):
        a, b, c = whole(torch, 300, 512)[8:, 64:320], whole(torch, 256, 1024)[:, :200], torch.zeros(292, 200).cuda()
        kernel(a, b, c)
        assert torch.equal(c.double(), a.double() @ b.double())
    assert ("cp.async.bulk.tensor" in kernel.prepare(a, b, c).ptx) == Cuda.open().target.tma


def test_the_index_follows_the_span_of_addresses(torch):
    source = "kernel mark(X: tensor<i8>[M, N]) { X[ctx.block.x, ctx.block.y * 4096 :+ 4096] = i8(ctx.block.x % 100) }"
    kernel = phobos.parse(source).mark
    if driver.gpu().free_bytes < 6 << 30:
        pytest.skip("needs 6 GB on the GPU")
    large = torch.full((40000, 65536), -1, dtype=torch.int8, device="cuda")
    for x in (large[:3, :16], large.as_strided((3, 16), (2**30, 1)), large):
        kernel(x)
        rows = (torch.arange(len(x), device="cuda") % 100).to(torch.int8)
        assert torch.equal(x.amin(1), rows) and torch.equal(x.amax(1), rows)


def test_tuning_leaves_the_arguments_alone_and_its_result_is_kept(torch, autotune):
    x = torch.zeros(1 << 22, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        fresh().bump(x)
        assert (x == 1).all()
    ((_, result),) = cache.entries("tuned")
    assert result["pins"]["TILE"] in fresh().bump.header.tuned["TILE"] and result["seconds"] > 0
    plan = fresh().bump.prepare(x)
    assert (plan.pins, plan.trials) == (result["pins"], [])


def test_an_atomic_sum_is_tuned_and_counted_once(torch, autotune):
    source = """
    @autotune(T in [0, 256, 1024, 4096])
    kernel total(X: tensor<f32>[1, N], S: tensor<f32>[1, 1]) { atomic_add(S[:, :], rowsum(X[:, ctx.block.x * T :+ T])) }
    """
    phobos.parse(source).total(torch.ones(1, 1 << 20, device="cuda"), total := torch.zeros(1, 1, device="cuda"))
    assert total == 1 << 20 and len(list(cache.entries("tuned"))) == 1


def test_eight_threads_tune_on_an_empty_cache_while_others_wait_for_the_gpu(torch, autotune):
    shared = fresh().bump

    def work(index):
        (shared if index % 2 else fresh().bump)(x := torch.zeros(1 << (16 + index // 4), device="cuda"))
        return x.min().item(), x.max().item()

    with ThreadPoolExecutor(8) as threads:
        results = [threads.submit(work, index) for index in range(8)]
        while wait(results, timeout=0.001).not_done:
            torch.cuda.synchronize()
    assert [result.result() for result in results] == [(1, 1)] * 8


def test_a_product_is_tuned_by_a_pool_of_processes(torch, autotune):
    a, b, c = (
        whole(torch, 2048, 1024, dtype="float32"),
        whole(torch, 1024, 2048, dtype="float32"),
        torch.ones(2048, 2048).cuda(),
    )
    with ProcessPoolExecutor(4, get_context("spawn")) as executor:
        plan = fresh().product.prepare(a, b, c, executor=executor)
    assert (c == 1).all() and len(plan.trials) >= 2 and not any(trial.error for trial in plan.trials)
    plan(a, b, c)
    assert torch.equal(c.double(), a.double() @ b.double())


def test_launches_from_a_new_thread_and_under_another_context(torch):
    kernel, operands = fresh().product, [(whole(torch, 128, 64), whole(torch, 64, 64)) for _ in range(3)]
    outputs = [torch.zeros(128, 64, device="cuda") for _ in operands]
    kernel(*operands[0], outputs[0])
    thread = threading.Thread(target=kernel, args=(*operands[1], outputs[1]))
    thread.start(), thread.join()
    api = driver.api()
    other = driver.call("cuCtxCreate", *[None] * (api.CUDA_VERSION >= 13000), 0, driver.gpu().handle)
    try:
        kernel(*operands[2], outputs[2], stream=0)
        assert int(driver.call("cuCtxGetCurrent")) == int(other)
    finally:
        driver.call("cuCtxDestroy", other)
    for (a, b), c in zip(operands, outputs, strict=True):
        assert torch.equal(c.double(), a.double() @ b.double())


def test_a_forked_child_can_start_cuda_unless_its_parent_has():
    script = """
    import os, numpy, phobos
    from runtime.sources import fresh

    kernel = fresh().bump
    def in_child():
        if not os.fork():
            try:
                kernel(x := numpy.zeros(8, "f4"), device="cuda")
                print(x.sum(), flush=True)
            except phobos.LaunchError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    in_child(), phobos.gpu_count(), in_child()
    """
    worked, refused = output_of(start_python(script)).splitlines()
    assert worked == "8.0" and "use the `spawn` start method" in refused


def test_the_c_example_runs_on_the_driver_alone(tmp_path):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("needs the CUDA toolkit's cuda.h")
    toolkit = Path(nvcc).resolve().parents[1]
    assert main(["compile", str(ROOT / "examples/saxpy_fp32.ph"), "-o", str(tmp_path / "saxpy.ptx")]) == 0
    driver.gpu()
    library = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    flags = [f"-I{toolkit}/include", library, "-o", tmp_path / "saxpy"]
    subprocess.run(["cc", ROOT / "examples/c/saxpy.c", *flags], check=True)
    output = subprocess.check_output([tmp_path / "saxpy", tmp_path / "saxpy.ptx"], text=True)
    assert output == "1000000 of 1000000 results are right\n"


def test_run_uses_the_gpu_and_agrees_with_cpu(capsys):
    assert main(["run", str(ROOT / "examples/gemm_fp16tc_fp32acc.ph"), "M=300", "--check"]) == 0
    assert " on cuda:0" in capsys.readouterr().err
