"""Calls that return PyTorch tensors: eagerly, compiled, exported, on fake tensors and in a CUDA graph."""

from typing import Annotated

import pytest
from runtime.sources import OUTPUTS, fresh

import phobos
import phobos.lang as ph
from phobos import LaunchError

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.on("cpu", "cuda")

KERNELS = phobos.parse(OUTPUTS, "outputs.ph")
saxpy, split, step, histogram, total = fresh().saxpy, KERNELS.split, KERNELS.step, KERNELS.histogram, KERNELS.total


@pytest.fixture
def place(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    return device.partition(":")[0]


def compiled(function, place, **options):
    return torch.compile(function, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager", **options)


def whole(place, *shape):
    return torch.randint(0, 9, shape, device=place).float()


@ph.kernel
def scaled(X: Annotated[ph.Tensor, ph.f32, "8"], Y: Annotated[ph.Tensor, ph.f32, "8"], *, by: float = 1.0) -> None:
    Y[:] = X[:] * by


def test_a_float_constant_may_change_between_compiled_calls(place):
    function, x = compiled(lambda x, by: scaled(x, by=by), place), whole(place, 8)
    for by in 2.0, 3.0, 0.5, 3.0:
        assert torch.equal(function(x, by), x * by)


def test_outputs_are_tensors_beside_the_input(place):
    for _ in range(2):
        x = whole(place, 200)[::2]
        low, high = split(x, 4.0)
        assert (type(low), low.device, high.dtype) == (torch.Tensor, x.device, torch.int32)
        assert torch.equal(low, x.clamp(max=4)) and torch.equal(high.bool(), x > 4) and low._version == 0


def test_one_compiled_graph_serves_every_size(place):
    def model(x, state):
        low, high = split(saxpy(x.abs(), x, 2.0, TILE=128), bound=9.0)
        return step(low, state) + high

    function = compiled(model, place, dynamic=True)
    for size in (100, 37, 300):
        x, state = whole(place, size), torch.ones(size, device=place)
        with torch.compiler.set_stance("default" if size == 100 else "fail_on_recompile"):
            found = function(x, state)
        assert torch.equal(state, (3 * x).clamp(max=9) + 1) and torch.equal(found, 2 * state + (3 * x > 9))


def test_grids_and_pinned_extents_may_follow_a_dynamic_size(place):
    def model(x):
        counts = histogram[x.shape[0] - 1,](x, pins={"BINS": x.shape[0] + 9})
        return counts + 1, saxpy[lambda meta: phobos.cdiv(meta["N"], meta["TILE"])](x.float(), x.float(), 1.0)

    function = compiled(model, place, dynamic=True)
    for size in (20, 33):
        x = whole(place, size).int()
        with torch.compiler.set_stance("default" if size == 20 else "fail_on_recompile"):
            counts, doubled = function(x)
        assert torch.equal(counts.long(), torch.bincount(x[:-1], minlength=size + 9) + 1)
        assert torch.equal(doubled, 2.0 * x)


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_a_grids_function_may_hold_a_dynamic_size(place, tracer):
    class Model(torch.nn.Module):
        def forward(self, x):
            half = x.shape[0] // 2

            def grid(meta):
                return (phobos.cdiv(meta["N"] - half, meta["TILE"]),)

            return saxpy[grid](x, x, 1.0) + saxpy[grid](x, x, 1.0, TILE=32)

    if tracer == "compile":
        function = compiled(Model(), place, dynamic=True)
    else:
        shapes = ({0: torch.export.Dim("size")},)
        function = torch.export.export(Model(), (whole(place, 100),), dynamic_shapes=shapes).module()
    for size in (128, 384):
        x = whole(place, size)
        assert torch.equal(function(x), torch.cat([4 * x[: size // 2], 0 * x[size // 2 :]]))


def test_an_extent_that_must_be_a_constant_and_a_plan_are_compiled(place):
    x = whole(place, 5, 16)
    plan = saxpy.prepare(x[0], x[0], 1.0)

    def model(x):
        same, other = total(x, pins={"U": "i32"})
        return same + other, plan(x[0], x[1], 2.0), phobos_op(x[0], x[1], 3.0)

    phobos_op = phobos.torch.op(saxpy)
    function = compiled(model, place)
    for x in (whole(place, 5, 16), whole(place, 7, 32)):
        sums, planned, operated = function(x)
        assert torch.equal(sums, 2 * x.sum(1, keepdim=True))
        assert torch.equal(planned, 2 * x[0] + x[1]) and torch.equal(operated, 3 * x[0] + x[1])


class Layer(torch.nn.Module):
    def __init__(self, place):
        super().__init__()
        self.kernel, self.weight = fresh().double, torch.nn.Parameter(torch.ones(32, device=place))

    def forward(self, x):
        return self.kernel(x * self.weight) + 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_is_exported_with_a_dynamic_batch(place, strict):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Layer(place), (whole(place, 4, 32),), dynamic_shapes=shapes, strict=strict)
    x = whole(place, 9, 32)
    assert "phobos.double" in program.graph_module.code and torch.equal(program.module()(x), 2 * x + 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_result_that_needs_a_gradient_has_one(place, is_compiled):
    layer, x = Layer(place), whole(place, 4, 32)
    function = compiled(layer, place) if is_compiled else layer
    for _ in range(2):
        with torch.no_grad():
            assert not function(x).requires_grad
        y = function(x)
        assert y.requires_grad and torch.equal(y, 2 * x + 1)
    y.sum().backward()
    assert torch.equal(layer.weight.grad, 2 * x.sum(0))


def test_fake_tensors_give_shapes_and_types(place):
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, 8, dtype=torch.float16, device=place)
        same, other = total(x, pins={"U": "i32"})
        with pytest.raises(LaunchError, match="`N` is 3 in axis 0 of `x`, but 4"):
            saxpy(torch.empty(3, device=place), torch.empty(4, device=place), 1.0)
    assert (same.shape, same.dtype, other.dtype, other.device) == ((3, 1), torch.float16, torch.int32, x.device)


def test_the_operator_of_a_call_passes_opcheck(place):
    x = whole(place, 100)
    traced = make_fx(lambda x: saxpy(x, x, 2.0))(x)
    (node,) = [node for node in traced.graph.nodes if node.op == "call_function"]
    operator = phobos.torch.op(saxpy, returns="out")
    assert node.target is operator._opoverload and torch.equal(operator(x, x, 2.0), 3 * x)
    torch.library.opcheck(operator, (x, x + 1, 2.0))
    torch.library.opcheck(phobos.torch.op(split, returns=("High", "Low")), (x, 4.0))
    torch.library.opcheck(phobos.torch.op(step, returns="Y"), (x, x + 1))
    torch.library.opcheck(phobos.torch.op(histogram, pins={"BINS": 9}, returns="Counts"), (x[:9].int(),))
    with pytest.raises(LaunchError, match="`returns` names `x`, which is no tensor that `saxpy` writes"):
        phobos.torch.op(saxpy, returns="x")


@pytest.mark.on("cuda")
@pytest.mark.parametrize("warm", [False, True])
def test_a_cuda_graph_replays_into_its_outputs(place, warm):
    kernels, x = phobos.parse(OUTPUTS), whole(place, 100)

    def model():
        return kernels.histogram(kernels.split(x, 4.0)[1], pins={"BINS": 3})

    if warm:
        model()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counts = model()
    for _ in range(2):
        x.copy_(whole(place, 100))
        graph.replay()
        assert counts.tolist() == [int((x <= 4).sum()), int((x > 4).sum()), 0]


@pytest.mark.on("cuda")
def test_an_output_belongs_to_the_stream_that_is_given(place):
    x, stream = whole(place, 1000), torch.cuda.Stream()
    torch.cuda.synchronize()
    for given in (stream, stream.cuda_stream, 0):
        out = saxpy(x, x, 2.0, stream=given)
        torch.cuda.synchronize()
        assert torch.equal(out, 3 * x)
