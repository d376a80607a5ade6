"""The fast path for PyTorch's tensors, with its private calls and with each one gone or changed.

Tensors on the host pass for those of the mock GPU, which records launches and runs none.
"""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from runtime.sources import fresh

import phobos
from phobos import LaunchError
from phobos.runtime.arguments import pytorch
from phobos.runtime.launch import path

torch = pytest.importorskip("torch")


def changed(*args, **named):
    raise TypeError("takes other arguments now")


@pytest.fixture(params=["present", "missing", "changed"])
def stream(request, gpu, monkeypatch):
    """PyTorch's current stream."""
    stream, guards, bump = SimpleNamespace(cuda_stream=4096), torch._C._dynamo.guards, torch._C._increment_version
    gpu.simulate = False
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: stream.cuda_stream, raising=False)
    if request.param != "present":
        monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
        monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
        monkeypatch.setattr(torch.autograd.graph, "increment_version", lambda tensor: bump((tensor,)))
        for owner, name in (guards, "TensorGuards"), (torch._C, "_increment_version"):
            monkeypatch.delattr(owner, name) if request.param == "missing" else monkeypatch.setattr(
                owner, name, changed
            )
    remembered = pytorch.stream_reader, pytorch.version_bumper
    [function.cache_clear() for function in remembered]
    assert inspect.isbuiltin(pytorch.guard([torch.zeros(1)])) == (request.param == "present")
    assert (pytorch.version_bumper() is bump) == (request.param == "present")
    yield stream
    [function.cache_clear() for function in remembered]


def test_a_known_layout_is_launched_on_the_current_stream_and_autograd_is_told(gpu, stream, monkeypatch):
    kernel, (x, y) = fresh().double, (torch.zeros(8, 32) for _ in range(2))
    kernel(torch.zeros(8, 32), torch.zeros(8, 32))
    monkeypatch.setattr(path, "match", None)
    stream.cuda_stream = 8192
    kernel(x, y)
    assert [launch.stream for launch in gpu.launches] == [4096, 8192] and (x._version, y._version) == (0, 1)
    assert int.from_bytes(gpu.launches[1].arguments[0], "little") == x.data_ptr()


def test_another_layout_is_never_taken_for_the_known_one(gpu, stream):
    kernel, y, base = fresh().double, torch.zeros(8, 32), torch.zeros(32, 64)
    views = [torch.zeros(8, 32), base[:8, :32], base[:, :8].T, base[:8, 1:33], base[:8, ::2], y]
    for x in views * 2:
        kernel(x, y)
    launched = [(launch.function.ptx, launch.arguments) for launch in gpu.launches]
    assert launched[:6] == launched[6:] and len(set(map(str, launched))) == 6


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_the_general_path_refuses_is_still_refused(stream):
    kernel, x = fresh().bump, torch.zeros(8)
    kernel(x)
    nested = torch.nested.nested_tensor([x, x[:4]])
    for other in (x.int(), x.to_sparse(), torch._neg_view(x), torch.zeros(8, device="meta"), x[None], nested, None):
        with pytest.raises(LaunchError):
            kernel(other)


@pytest.mark.parametrize(("start", "size_bytes"), [(0, 0), (4, 0), (0, 28), (4, 44)])
def test_a_known_layout_with_too_little_memory_is_refused(stream, start, size_bytes):
    kernel, x = fresh().bump, torch.zeros(start + 8)[start:]
    kernel(x)
    x.untyped_storage().resize_(size_bytes)
    with pytest.raises(LaunchError, match=r"`X` (has no memory|reaches)"):
        kernel(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("stream", ["present"], indirect=True)
@pytest.mark.parametrize("watched", [False, True])
def test_a_known_layout_is_still_seen_by_a_tracer(stream, watched):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    # Operators outlive a test, and this one will remember the mock GPU.
    kernel, x = phobos.parse(f"kernel bump(X: tensor<f32>[8]) {{ X[:] += {int(watched)}.5 }}").bump, torch.zeros(8)
    with FlopCounterMode(display=False) if watched else nullcontext():
        kernel(x)

    def function(x):
        kernel(x)
        return x

    assert all("phobos.bump" in make_fx(function, pre_dispatch=early)(x).code for early in (False, True))
    any_size = phobos.parse(f"kernel grow(X: tensor<f32>[N]) {{ X[0 :+ 8] += {int(watched)}.5 }}").grow
    any_size(torch.zeros(16))
    assert "phobos.grow" in make_fx(lambda x: any_size(x))(torch.zeros(12)).code
    assert "phobos::bump" in str(torch.jit.trace(function, x, check_trace=False).graph)


def test_a_known_layout_gets_fresh_outputs_unless_they_need_a_gradient(gpu, stream, monkeypatch):
    kernel, x = fresh().double, torch.zeros(8, 32, requires_grad=True)
    with torch.no_grad():
        first = kernel(x)
        with monkeypatch.context() as patch:
            patch.setattr(path, "match", None)
            second = kernel(x)
    assert second.shape == (8, 32) and second.data_ptr() != first.data_ptr() and not second.requires_grad
    assert second.data_ptr().to_bytes(8, "little") in gpu.launches[1].arguments
    monkeypatch.setattr("phobos.runtime.launch.differentiated.record", lambda *args: "recorded")
    assert kernel(x) == kernel(x[:7]) == "recorded"


@pytest.mark.parametrize("stream", ["present"], indirect=True)
def test_an_operator_goes_around_the_dispatcher_only_when_nothing_watches(gpu, stream, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    # Operators outlive a test, and this one will remember the mock GPU.
    operator = phobos.torch.op(phobos.parse("kernel alone(X: tensor<f32>[8]) { X[:] += 1.0 }").alone)
    x, dispatched, dispatch = torch.zeros(8), [], torch._ops.OpOverload.__call__

    def counted(overload, *args, **named):
        if overload is operator._opoverload:
            dispatched.append(overload)
        return dispatch(overload, *args, **named)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", counted)
    operator(x), operator(x)
    assert (len(gpu.launches), len(dispatched), x._version) == (2, 0, 2)
    with FlopCounterMode(display=False):
        operator(x)
    assert len(gpu.launches) == 3 and dispatched
    dispatched.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        operator(x)
    assert (len(gpu.launches), len(dispatched)) == (4, 1)
    assert "phobos.alone" in make_fx(lambda x: operator(x))(x).code


def test_an_optional_tensor_is_never_taken_for_none_or_none_for_it(gpu, stream, monkeypatch):
    kernel = phobos.parse(
        """kernel test(A: tensor<f32>[N]?, Y: tensor<f32>[N], B: tensor<f32>[N]?) {
          if present(A) { Y[0 :+ 8] = A[0 :+ 8] } else if present(B) { Y[0 :+ 8] = -B[0 :+ 8] }
        }"""
    ).test
    for n in 12, 12:
        x, y = torch.zeros(n), torch.zeros(n)
        for args in (x, y, None), (None, y, x), (None, y, None):
            kernel(*args)
            addresses = [int.from_bytes(word, "little") for word in gpu.launches[-1].arguments[::5]]
            assert addresses == [tensor.data_ptr() for tensor in args if tensor is not None]
        monkeypatch.setattr(path, "match", None)  # the cache has all three now
