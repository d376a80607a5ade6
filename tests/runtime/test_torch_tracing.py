"""Kernels under PyTorch's tracers and transforms, and tensors whose memory is gone."""

import numpy as np
import pytest
from runtime.sources import COPY, fresh

import phobos
from phobos import LaunchError

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = [pytest.mark.on("cpu", "cuda"), pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")]


@pytest.fixture
def place(device):
    return device.partition(":")[0]


def exported(function, *args, **options):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), args, **options).module()


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "symbolic": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    "jit": lambda function, x: torch.jit.trace(function, x),
    "export": lambda function, x: exported(function, x, strict=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_bare_kernel_is_part_of_a_trace(place, tracer):
    kernel, x = fresh().saxpy, torch.ones(40, device=place)
    plan = kernel.prepare(x, x, x.clone(), 1.0)

    def function(x):
        a, b, c = (torch.zeros_like(x) for _ in range(3))
        kernel(x, x, a, 2.0)
        kernel[1](a, a, b, np.float32(3), pins={"TILE": 256})
        plan(b, b, out=c, alpha=1)
        return c + 1

    function(x)  # so that the fast path knows these layouts
    y = torch.arange(40.0, device=place)
    assert torch.equal(TRACERS[tracer](function, x)(y), 24 * y + 1)


@pytest.mark.parametrize("part", ["grid", "scalar", "quotient"])
def test_a_size_in_a_grid_or_a_scalar_is_not_frozen(place, part):
    source = "kernel k(Y: tensor<f32>[N], s: f32) { Y[ctx.block.x * 4 :+ 4] = s }"
    kernel = phobos.parse(source).k

    def function(x):
        y, n = torch.zeros_like(x), x.shape[0]
        kernel[phobos.cdiv(n, 4) if part == "grid" else 2](y, {"grid": 2.0, "scalar": n, "quotient": n / 4}[part])
        return y

    short, long = torch.ones(2, device=place), torch.ones(6, device=place)
    assert torch.equal(TRACERS["symbolic"](function, short)(long), function(long))
    with pytest.raises(LaunchError, match="comes from a tensor or its size"):
        TRACERS["jit"](function, short)


def test_what_a_graph_cannot_hold_is_refused(place):
    kernel, x = phobos.parse(COPY).copy, torch.zeros(8, device=place)
    with pytest.raises(LaunchError, match="cannot hold `stream=`"):
        make_fx(lambda y: kernel(x, y, stream=0))(x.clone())
    with pytest.raises(LaunchError, match="cannot hold `X`, which is of type ndarray"):
        make_fx(lambda y: kernel(np.zeros(8, np.float32), y))(x)


def test_a_mode_that_only_watches_leaves_a_launch_as_it_is(place):
    from torch.utils.flop_counter import FlopCounterMode

    kernel, x = fresh().bump, torch.zeros(8, device=place)
    with FlopCounterMode(display=False):
        kernel(x), kernel(x)
    assert (x == 2).all()
    make_fx(lambda x: kernel(x))(x.clone())(x)
    assert (x == 3).all()


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_a_tensor_of_a_transform_is_refused(place, transform):
    def function(x):
        fresh().bump(x)
        return x.sum()

    with pytest.raises(LaunchError, match=r"`X` belongs to a `torch.func` transform"):
        getattr(torch.func, transform)(function)(torch.zeros((2, 8) if transform == "vmap" else 8, device=place))


@pytest.mark.parametrize(("start", "size_bytes"), [(0, 0), (4, 0), (0, 28), (4, 44)])
def test_a_tensor_with_too_little_memory_is_refused(place, start, size_bytes):
    kernel, x = fresh().bump, torch.zeros(start + 8, device=place)[start:]
    kernel(x)
    x.untyped_storage().resize_(size_bytes)
    with pytest.raises(LaunchError, match=r"`X` (has no memory|reaches \d+ bytes into its storage)"):
        kernel(x)


@pytest.mark.parametrize(
    ("head", "write"),
    [
        ("", "if D > 64 { Sums[ctx.block.x, :] = rowsum(x) }"),
        ("", "if D <= 64 { } else { let row = Sums[ctx.block.x, :]; row[:, :] = rowsum(x) }"),
        ("fn put(to, t) { if extent(t, 1) == 128 { atomic_add(to, rowsum(t)) } }\n", "put(Sums[ctx.block.x, :], x)"),
    ],
)
def test_a_compiled_graph_keeps_a_write_that_depends_on_an_extent(place, head, write):
    source = f"""{head}
    kernel k(X: tensor<f32>[M, D], Sums: tensor<f32>[M, 1]) {{
      var x = X[ctx.block.x, :]
      {write}
    }}"""
    operator = phobos.torch.op(phobos.parse(source).k, lambda meta: meta["M"])

    def function(x):
        sums = x.new_zeros(2, 1)
        operator(x, sums)
        return sums + 1

    x = torch.ones(2, 128, device=place)
    assert torch.compile(function, fullgraph=True, backend="aot_eager")(x).tolist() == [[129], [129]]
    assert x._version == 0


def test_an_operator_declares_the_writes_of_every_variant_that_its_pins_leave_open(place):
    source = """
    @autotune(SPLIT in [1, 4]) @const(SAVE = 0)
    kernel k(X: tensor<f32>[8], Partial: tensor<f32>[8], Saved: tensor<f32>[8]) {
      if SPLIT > 1 { Partial[:] = X[:] }
      if SAVE { Saved[:] = X[:] }
    }"""

    def declared(**pins):
        schema = phobos.torch.op(phobos.parse(source).k, pins=pins)._opoverload._schema
        return [argument.name for argument in schema.arguments if argument.is_write]

    assert declared() == ["Partial"]
    assert declared(SAVE=1) == ["Partial", "Saved"]
    assert declared(SPLIT=1, SAVE=1) == ["Saved"]
