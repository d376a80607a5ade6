"""Calls that leave out their outputs, and get them back."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.sources import OUTPUTS, fresh, output_of, start_python

import phobos
from phobos import DeviceArray, LaunchError
from phobos.runtime import driver
from phobos.runtime.launch import path

KERNELS = phobos.parse(OUTPUTS, "outputs.ph")
X = np.arange(100, dtype=np.float32)


@pytest.fixture
def dirty(monkeypatch):
    """New memory holds no zeros. This lists the sizes of the outputs that are cleared."""
    cleared, empty, memset = [], np.empty, ctypes.memset

    def filled(shape, dtype=float, *args, **named):
        array = empty(shape, dtype, *args, **named)
        if array.dtype != object:
            array.reshape(-1).view(np.uint8)[:] = 0x55
        return array

    monkeypatch.setattr(np, "empty", filled)
    monkeypatch.setattr(ctypes, "memset", lambda *args: (cleared.append(args[2]), memset(*args)))
    return cleared


def test_one_output_is_returned_and_a_given_one_is_written_in_place(device, dirty):
    kernel, out = fresh().saxpy, np.zeros(100, np.float32)
    for _ in range(2):
        found = kernel(X, X, 2.0, device=device)
        assert type(found) is np.ndarray and found.dtype == np.float32 and np.array_equal(found, 3 * X)
    assert kernel(X, X, out, 2.0, device=device) is None and np.array_equal(out, 3 * X)
    assert np.array_equal(kernel(y=X, alpha=1.0, x=X, TILE=32, device=device), 2 * X)
    assert kernel(X[:0], X[:0], 1.0, device=device).shape == (0,)
    assert dirty == []


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize("phases", [4, 3])
def test_the_grid_covers_stores_with_steps_and_only_gaps_need_clearing(device, dirty, phases):
    stores = [f"Y[2 * row + {i // 2} :+ 2 : 2, 2 * col + {i % 2} :+ 16 : 2] = x" for i in range(phases)]
    kernel = phobos.parse(f"""
    kernel upsample(X: tensor<f32>[H, W], Y: tensor<f32>[2 * H, 2 * W]) {{
      let (row, col) = (ctx.block.y * 2, ctx.block.x * 16)
      let x = X[row :+ 2, col :+ 16]
      {"; ".join(stores)}
    }}""").upsample
    want = X.reshape(5, 20).repeat(2, 0).repeat(2, 1)
    want[1::2, 1::2] *= phases == 4
    assert np.array_equal(kernel(X.reshape(5, 20), device=device), want)
    assert device == "cuda" or bool(dirty) == (phases < 4)


def test_outputs_come_in_the_order_of_the_parameters(device):
    low, high = KERNELS.split(X, 9.0, device=device)
    assert np.array_equal(low, np.minimum(X, 9)) and high.dtype == np.int32 and np.array_equal(high, X > 9)
    mine = np.zeros(100, np.int32)
    for call in (lambda **k: KERNELS.split(X, 9.0, **k), lambda **k: KERNELS.split(X=X, bound=9.0, **k)):
        assert np.array_equal(call(High=mine, device=device), low) and np.array_equal(mine, high)
    assert np.array_equal(KERNELS.split(low, X, bound=4.0, device=device), X > 4) and low.max() == 4


def test_a_tensor_that_is_also_read_is_no_output(device):
    state = np.ones(100, np.float32)
    assert np.array_equal(KERNELS.step(X, state, device=device), 2 * (X + 1)) and np.array_equal(state, X + 1)
    counter = np.zeros(1, np.int32)
    assert not KERNELS.ticket(np.ones(5, np.int32), counter, device=device).any() and counter == 5


def test_an_atomic_sum_starts_from_zero_and_a_pin_sizes_it(device, dirty, compiles):
    x = np.array([0, 2, 2, 3], np.int32)
    for bins in (4, 8, 12):
        counts = KERNELS.histogram(x, pins={"BINS": bins}, device=device)
        assert np.array_equal(counts, np.bincount(x, minlength=bins))
    assert len(compiles) <= 1


def test_types_come_from_the_inputs_or_the_pins(device):
    for dtype, width in [(np.float16, 8), (np.float32, 16)]:
        same, other = KERNELS.total(np.ones((3, width), dtype), pins={"U": "i32"}, device=device)
        assert (same.dtype, other.dtype, same.shape) == (dtype, np.int32, (3, 1))
        assert (same == width).all() and (other == width).all()


def test_a_kernel_with_no_input_returns_a_numpy_array(device):
    assert KERNELS.ramp(5, pins={"N": 3}, device=device).tolist() == [5, 6, 7]


def test_a_plan_returns_its_outputs(device):
    plan = fresh().saxpy.prepare(X, X, 2.0, device=device)
    assert np.array_equal(plan(X[:40], X[:40], 1.0), 2 * X[:40])
    plan = KERNELS.histogram.prepare(np.zeros(4, np.int32), pins={"BINS": 4}, device=device)
    assert plan(X=np.ones(4, np.int32)).tolist() == [0, 4, 0, 0]


REFUSED = {
    r"no input has its extent `BINS`\nhelp: give it as in `pins": lambda: KERNELS.histogram(np.zeros(4, "i4")),
    "`BINS` must be pinned to a size": lambda: KERNELS.histogram(np.zeros(4, "i4"), pins={"BINS": -1}),
    "`N` must be pinned to a size": lambda: KERNELS.ramp(1, pins={"N": 2.0}),
    "`N` is pinned to 7, but the arguments make it 100": lambda: KERNELS.split(X, 1.0, pins={"N": 7}),
    "no input has its element type `U`": lambda: KERNELS.total(np.ones((3, 8), "f4")),
    "`X` must hold f32, but holds f64": lambda: KERNELS.split(np.ones(4), 1.0),
    "`N` is 100 in axis 0 of `X`, but 3": lambda: KERNELS.step(X, X[:3].copy()),
    r"is missing `Y`, `State`\nhelp: a call may leave out all outputs \(`Y`\)": lambda: KERNELS.step(X),
    r"is missing `State`\nhelp": lambda: KERNELS.step(X, Y=X.copy()),
    r"is missing `High`\nhelp: .* or any if it names": lambda: KERNELS.split(X.copy(), X, 1.0),
    "writes and never reads may be left out, and it has none": lambda: fresh().bump(),
    "is missing `X`$": lambda: KERNELS.histogram(Counts=np.zeros(4, "i4")),
    "no input has the extent `N`": lambda: phobos.parse(
        "kernel k(Y: tensor<f32>[N]) { var t: tile<f32>[1, N] = 1.0; Y[:] = t }"
    ).k(),
    "an extent goes in `pins": lambda: KERNELS.ramp(1, N=4),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_allocated_is_refused_by_name(message):
    with pytest.raises(LaunchError, match=message):
        REFUSED[message]()


ROWS, COLUMNS = "ctx.block.x * 4 :+ 4", "ctx.block.y * 8 :+ 8"
# The body, the grid, and whether it provably writes all of a Y of 10 x 20.
COVERAGE = [
    (f"Y[{ROWS}, {COLUMNS}] = 1.0", None, True),
    (f"Y[{ROWS}, {COLUMNS}] = 1.0", (3, 3), True),
    (f"Y[{ROWS}, {COLUMNS}] = 1.0", (3, 2), False),
    (f"Y[{ROWS}, {COLUMNS}] = 1.0", lambda meta: (2, 3), False),
    (f"Y[{ROWS}, {COLUMNS}] = 1.0", 0, False),
    (f"Y[{ROWS}, ctx.block.y * 8 :+ 4] = 1.0", (3, 3), False),
    (f"Y[{ROWS}, ctx.block.y * 8 + 1 :+ 8] = 1.0", (3, 3), False),
    (f"Y[{ROWS}, ctx.block.y * 8 - 1 :+ 8] = 1.0", (3, 3), True),
    (f"Y[{ROWS}, ctx.block.x * 8 :+ 8] = 1.0", 3, False),
    (f"Y[{ROWS}, 0 :+ 8] = 1.0; Y[{ROWS}, 8 :+ 16] = 1.0", 3, True),
    (f"Y[{ROWS}, 0 :+ 8] = 1.0; Y[{ROWS}, 9 :+ 16] = 1.0", 3, False),
    ("Y[(ctx.blocks.x - 1 - ctx.block.x) * 4 :+ 4, 0 :+ 32] = 1.0", 3, True),
    ("Y[(ctx.blocks.x - ctx.block.x) * 4 :+ 4, 0 :+ 32] = 1.0", 3, False),
    ("let n = cdiv(N, 8); Y[ctx.block.x / n * 4 :+ 4, ctx.block.x % n * 8 :+ 8] = 1.0", 9, True),
    ("let n = cdiv(N, 8); Y[ctx.block.x / n * 4 :+ 4, ctx.block.x % n * 8 :+ 8] = 1.0", 8, False),
    ("let n = N / 8; Y[ctx.block.x / n * 4 :+ 4, ctx.block.x % n * 8 :+ 8] = 1.0", 9, False),
    ("Y[ctx.block.x / 2 * 4 :+ 4, ctx.block.x % 3 * 8 :+ 8] = 1.0", 9, False),
    (f"for j in range(0, cdiv(N, 8)) {{ Y[{ROWS}, j * 8 :+ 8] = 1.0 }}", 3, True),
    (f"for j in range(0, N / 8) {{ Y[{ROWS}, j * 8 :+ 8] = 1.0 }}", 3, False),
    ("Y[ctx.block.x, ctx.block.y] = 1.0", (10, 20), True),
    (f"for n in range(0, N, 8) {{ Y[{ROWS}, n :+ 8] = 1.0 }}", 3, True),
    (f"for n in range(0, N - 4, 8) {{ Y[{ROWS}, n :+ 8] = 1.0 }}", 3, False),
    (f"for n in range(8, N, 8) {{ Y[{ROWS}, n :+ 8] = 1.0 }}", 3, False),
    (f"for n in range(0, N, 16) {{ Y[{ROWS}, n :+ 8] = 1.0 }}", 3, False),
    (f"for n in range(0, N, 8) {{ if n == 8 {{ break }}; Y[{ROWS}, n :+ 8] = 1.0 }}", 3, False),
    (f"for n in range(0, N, 8) {{ if n == 8 {{ continue }}; Y[{ROWS}, n :+ 8] = 1.0 }}", 3, False),
    (f"for i in range(N, M) {{ Y[{ROWS}, 0 :+ 32] = 1.0 }}", 3, False),
    (f"for i in range(0, M - N) {{ Y[{ROWS}, 0 :+ 32] = 1.0 }}", 3, False),
    ("for i in range(0, 2) { Y[ctx.block.x * 4 + i * 2 :+ 2, 0 :+ 32] = 1.0 }", 3, True),
    ("for m in range(ctx.block.x * 2, M, ctx.blocks.x * 2) { Y[m :+ 2, 0 :+ 32] = 1.0 }", 2, True),
    ("for m in range(ctx.block.x * 2, M, ctx.blocks.x * 4) { Y[m :+ 2, 0 :+ 32] = 1.0 }", 2, False),
    (f"if ctx.block.x != 1 {{ Y[{ROWS}, 0 :+ 32] = 1.0 }}", 3, False),
    (f"if ctx.block.x == 1 {{ return }}; Y[{ROWS}, 0 :+ 32] = 1.0", 3, False),
    (f"let w = window(Y[0 : 5, 0 : N]); w[{ROWS}, 0 :+ 32] = 1.0", 3, False),
    (f"let w = window(Y[:, : M]); w[{ROWS}, 0 :+ 16] = 1.0; Y[{ROWS}, M :+ 16] = 2.0", 3, True),
    (f"let w = window(Y[:, : M]); w[{ROWS}, 0 :+ 16] = 1.0; Y[{ROWS}, M + 1 :+ 16] = 2.0", 3, False),
    (f"let w = window(Y[:, N - M :]); w[{ROWS}, 0 :+ 32] = 1.0; Y[{ROWS}, 0 :+ 8] = 2.0", 3, False),
    (f"let w = window(Y[:, ctx.block.x :]); w[{ROWS}, 0 :+ 32] = 1.0", 3, False),
    (f"let w = window(Y[:, : 2 * M]); w[{ROWS}, 0 :+ 32] = 1.0", 3, True),
    (f"let w = window(Y[:, : 300000000 * M]); w[{ROWS}, 0 :+ 32] = 1.0", 3, False),
    (f"Y[{ROWS}, 0 :+ 8] = 1.0; Y[{ROWS}, M + 8 :+ 16] = 2.0", 3, False),
    ("for i in range(0, N, 2) { Y[i / 2, 0 :+ 32] = 1.0 }", 1, True),
    ("for i in range(0, N - 2, 2) { Y[i / 2, 0 :+ 32] = 1.0 }", 1, False),
    ("for i in range(0, N, 4) { Y[i / 2, 0 :+ 32] = 1.0 }", 1, False),
    ("for i in range(0, N, 2) { Y[i / 2, i :+ 2] = 1.0 }", 1, False),
    ("for m in range(M - 1, -1, -1) { Y[m, 0 :+ 32] = 1.0 }", 1, True),
    ("for m in range(M - 1, 0, -1) { Y[m, 0 :+ 32] = 1.0 }", 1, False),
    ("for m in range(M - 2, -1, -1) { Y[m, 0 :+ 32] = 1.0 }", 1, False),
    ("for m in range((cdiv(M, 4) - 1) * 4, -1, -4) { Y[m :+ 4, 0 :+ 32] = 1.0 }", 1, True),
    ("for m in range(M - 1, -1, -4) { Y[m :+ 4, 0 :+ 32] = 1.0 }", 1, False),
    ("for m in range(9, -1, -4) { Y[m :+ 4, 0 :+ 32] = 1.0 }", 1, False),
    (f"var t: tile<f32>[4, 32] = 1.0; atomic_add(Y[{ROWS}, 0 :+ 32], t)", 3, False),
]


@pytest.mark.parametrize(("body", "grid", "is_whole"), COVERAGE)
def test_what_is_not_written_is_zero_and_nothing_is_cleared_in_vain(body, grid, is_whole, dirty):
    launch = phobos.parse(f"@launch(32) kernel k(Y: tensor<f32>[M, N]) {{ {body} }}").k[grid]
    launch(expected := np.zeros((10, 20), np.float32))
    assert np.array_equal(launch(pins={"M": 10, "N": 20}), expected)
    assert dirty == ([] if is_whole else [800])


def test_on_a_gpu_a_known_layout_only_allocates_and_launches(gpu, monkeypatch):
    kernel, x = fresh().saxpy, DeviceArray.from_numpy(X)
    first = kernel(x, x, 2.0)
    monkeypatch.setattr(path, "match", None)
    gpu.calls.clear()
    second = kernel(x, x, 3.0)
    assert gpu.calls.count("cuLaunchKernelEx") == 1 and "cuMemsetD8Async" not in gpu.calls
    assert np.array_equal(first.numpy(), 3 * X) and np.array_equal(second.numpy(), 4 * X)


def test_on_a_gpu_outputs_lie_beside_the_input_and_are_cleared_on_the_launchs_stream(gpu):
    kernel, x = phobos.parse(OUTPUTS).histogram, DeviceArray.from_numpy(np.array([1, 1, 3], np.int32), 1)
    stream = driver.Stream(driver.gpu(1))
    for bins in (4, 4, 5, 4):
        counts = kernel(x, pins={"BINS": bins})
        assert counts.ordinal == 1 and counts.numpy().tolist() == [0, 2, 0, 1, 0][:bins]
    made = []
    graph = driver.Graph(driver.gpu(1), stream.handle, lambda: made.append(kernel(x, pins={"BINS": 4}, stream=stream)))
    for _ in range(2):
        graph.launch(stream.handle)
        assert made[0].numpy().tolist() == [0, 2, 0, 1]


def test_calls_that_spell_their_arguments_differently_are_not_confused(gpu):
    kernel, (a, b) = phobos.parse(OUTPUTS).step, (DeviceArray.from_numpy(np.full(8, v, np.float32)) for v in (1, 0))
    results = [call() for call in [lambda: kernel(X=a, State=b), lambda: kernel(State=a, X=b)] * 2]
    assert [result.numpy()[0] for result in results] == [2, 4, 6, 10]


def test_a_launch_from_the_cache_returns_outputs_without_the_compiler(cache_dir):
    script = """
    import sys, numpy
    from runtime.sources import fresh
    x = numpy.ones(8, "f4")
    print(fresh().saxpy(x, x, 2.0, device="sim:sm_80").sum(), "xdsl" in sys.modules, "llvmlite" in sys.modules)
    """
    assert [output_of(start_python(script)) for _ in range(2)] == ["24.0 True True\n", "24.0 False False\n"]


@pytest.mark.on("cpu", "cuda")
def test_jax_gets_arrays_of_its_own(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    place = jax.devices("cpu" if device == "cpu" else "gpu")[0]
    x = jax.device_put(X, place)
    for _ in range(2):
        low, high = KERNELS.split(x, 9.0)
        assert isinstance(low, jax.Array) and high.devices() == {place} and high.dtype == np.int32
        assert np.array_equal(low + 1, np.minimum(X, 9) + 1) and np.array_equal(high, X > 9)
    assert KERNELS.histogram(high, pins={"BINS": 3}).tolist() == [10, 90, 0]
    with pytest.raises(LaunchError, match=r"phobos\.jax\.op"):
        jax.jit(lambda x: KERNELS.split(x, 9.0))(x)
    wide = phobos.parse("kernel k(X: tensor<f32>[N], Y: tensor<i64>[1]) { Y[0] = N }").k
    with pytest.raises(LaunchError, match="jax_enable_x64"):
        wide(x)


def test_an_optional_tensor_that_is_left_out_is_named():
    kernel = phobos.parse("kernel k(X: tensor<f32>[N], B: tensor<f32>[N]?, Y: tensor<f32>[N], a: f32) { Y[0] = a }").k
    for call in lambda: kernel(X, 1.0), lambda: kernel(X, a=1.0):
        with pytest.raises(LaunchError, match="pass `None` if there is no `B`"):
            call()


class CupyArray:
    """As much of CuPy's array as a launch uses."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.strides = array, array.shape, array.dtype, (array.dtype.itemsize,)
        self.data = SimpleNamespace(ptr=array.address, device_id=array.ordinal)

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__cuda_array_interface__, "stream": 4096}


def test_a_known_layout_of_cupy_is_launched_on_its_stream(gpu, monkeypatch):
    cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda ordinal: SimpleNamespace(ptr=4096))
    cupy = SimpleNamespace(ndarray=CupyArray, empty=lambda *layout: CupyArray(DeviceArray(*layout)), cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    kernel = fresh().saxpy
    for size, factor in [(100, 1), (40, 1), (100, 2), (40, 3)]:
        if factor > 1:
            monkeypatch.setattr(path, "match", None)
        out = kernel(CupyArray(DeviceArray.from_numpy(X[:size])), DeviceArray.zeros(size), factor)
        assert type(out) is CupyArray and np.array_equal(out.array.numpy(), factor * X[:size])
    assert [launch.stream for launch in gpu.launches] == [4096] * 4


@pytest.mark.on("cuda")
def test_cupy_gets_arrays_of_its_own(device):
    cupy = pytest.importorskip("cupy")
    x, stream = cupy.asarray(X), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    for given in (None, None, stream):
        low, high = KERNELS.split(x, 9.0, stream=given)
        counts = KERNELS.histogram(high, pins={"BINS": 3}, stream=given)
        stream.synchronize()
        assert type(low) is cupy.ndarray and np.array_equal(low.get(), np.minimum(X, 9))
        assert counts.tolist() == [10, 90, 0]
