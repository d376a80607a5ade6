"""Differentiated calls with a known layout. The mock GPU simulates its launches in the memory of host tensors."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import phobos
from phobos import LaunchError
from phobos.runtime.arguments import pytorch
from phobos.runtime.gradients import stages

torch = pytest.importorskip("torch")

# The gradient of `W` needs partial sums, which are a temporary, and that of `Table` starts as zeros.
SOURCE = """
kernel scaled(X: tensor<f32>[M, 8], W: tensor<f32>[8], Table: tensor<f32>[V, 8]?, Y: tensor<f32>[M, 8],
              a: f32, n: i32) {
  let row = ctx.block.x
  var y = X[row, :] * W[:] * a
  if present(Table) { y += Table[n, :] }
  Y[row, :] = y
}
kernel product(X: tensor<f32>[N], W: tensor<f32>[N], Y: tensor<f32>[N]) {
  let at = ctx.block.x * 32
  Y[at :+ 32] = X[at :+ 32] * W[at :+ 32]
}
kernel total(X: tensor<f32>[N], Y: tensor<f32>[1]) {
  var sum: tile<f32>[1, 1] = 0.0
  for at in range(0, N, 4096) { sum += rowsum(X[at :+ 4096] * X[at :+ 4096]) }
  Y[0 :+ 1] = sum
}
"""


@pytest.fixture
def kernels(gpu, monkeypatch):
    real, storages = torch.Tensor.data_ptr, {}

    def data_ptr(tensor):
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return 0
        if storage.data_ptr() not in storages:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))
            storages[storage.data_ptr()] = gpu.lend(data), storage  # so that no other gets its address
        return storages[storage.data_ptr()][0] + real(tensor) - storage.data_ptr()

    empty = torch.empty
    monkeypatch.setenv("PHOBOS_AUTOTUNE", "0")
    monkeypatch.setattr(torch, "empty", lambda *args, **named: empty(*args, **named).fill_(77))
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(pytorch, "stream_reader", lambda: lambda ordinal: 4096)
    return phobos.parse(SOURCE)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same(y, expected, inputs):
    cotangent = torch.randn_like(y)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs, cotangent) for own in (y, expected)))


def forbid_planning(monkeypatch):
    monkeypatch.setattr(stages.Pass, "run", None)
    monkeypatch.setattr("phobos.runtime.launch.differentiated.record", None)


def test_the_third_call_plans_nothing_and_launches_the_same(gpu, kernels, monkeypatch):
    launched = []
    for call in range(4):
        if call == 2:
            forbid_planning(monkeypatch)
        x, w, table = inputs = leaves((3, 8), 8, (4, 8))
        assert_same(kernels.scaled(x, w, table, 0.5 + call, 2), x * w * (0.5 + call) + table[2], inputs)
        launched.append([(launch.function.entry, launch.grid, launch.stream) for launch in gpu.launches])
        gpu.launches.clear()
    assert launched[0] == launched[3] and len(launched[0]) > 2


def test_a_workspace_comes_from_pytorch(gpu, kernels):
    (x,), pooled = leaves(1 << 18), []
    for _ in range(3):
        gpu.calls.clear()
        torch.testing.assert_close(kernels.total[1](x), x.square().sum()[None], rtol=1e-4, atol=0)
        pooled.append("cuMemAllocFromPoolAsync" in gpu.calls)
    assert pooled == [True, True, False]


def test_other_integers_and_absent_tensors_are_not_taken_for_the_known_ones(kernels):
    x, w, table = inputs = leaves((3, 8), 8, (4, 8))
    for n in 2, 2, 2, 1:
        assert_same(kernels.scaled(x, w, table, 2.0, n), x * w * 2 + table[n], inputs)
    for _ in range(3):
        assert_same(kernels.scaled(x, w, None, 2.0, 2), x * w * 2, [x, w])


def test_other_layouts_are_not_taken_for_the_known_one(kernels):
    x, w, wide = leaves(8, 8, 16)
    for _ in range(3):
        for other, source in (lambda: w, w), (lambda: x, x), (lambda: wide[::2], wide), (lambda: wide[1:9], wide):
            assert_same(kernels.product(x, other()), x * other(), [x, source])
    assert_same(kernels.product(x, w.detach()), x * w.detach(), [x])
    with torch.no_grad():
        assert not kernels.product(x, w).requires_grad


def test_a_saved_tensor_may_come_back_with_another_layout_but_not_without_memory(kernels):
    x, w = leaves(8, 8)
    for _ in range(3):
        assert_same(kernels.product(x, w), x * w, [x, w])
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.repeat_interleave(2), lambda held: held[::2]):
        y = kernels.product(x, w)
    assert_same(y, x * w, [x, w])
    y = kernels.product(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(LaunchError, match="has no memory"):
        y.backward(torch.ones(8))


def test_a_function_as_the_grid_is_asked_again_each_time(gpu, kernels, monkeypatch):
    x, w = leaves(64, 64)
    for call, count in enumerate([2, 2, 1]):
        with monkeypatch.context() as patch:
            if call == 1:
                patch.setattr("phobos.runtime.launch.differentiated.record", None)
            y = kernels.product[lambda meta, count=count: (count,)](x, w)
        assert_same(y, x * w * (torch.arange(64) < 32 * count), [x, w])


def test_a_new_rule_counts_at_once_and_no_tensor_is_kept(kernels):
    x, w = leaves(8, 8)
    for _ in range(3):
        assert_same(kernels.product(x, w), x * w, [x, w])
    held, x = weakref.ref(x), torch.zeros(8, requires_grad=True)
    gc.collect(1)
    assert held() is None
    kernels.product.backward(lambda inputs, outputs, cotangents: (cotangents.Y * 3, cotangents.Y))
    assert torch.autograd.grad(kernels.product(x, w).sum(), x)[0].tolist() == [3] * 8
