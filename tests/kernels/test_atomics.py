"""Maxima and minima, 64-bit atomics, and acquiring and releasing in each thread."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
from support.launching import kernel_of, launch

import phobos
import phobos.lang as ph

f32, i32, i64 = np.float32, np.int32, np.int64
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": f32, "f64": np.float64, "i32": i32, "i64": i64}


def extremes(dtype):
    if dtype in (i32, i64):
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min // 2, -1, 0, 1, 5, limits.max // 2, limits.max], dtype)
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    return np.array([-np.inf, -1e4, -tiny, -0.0, 0.0, tiny, 2.5, np.inf, np.nan, -np.nan], dtype)


@pytest.mark.parametrize("name", TYPES)
def test_tile_maxima_and_minima_of_every_pair(device, name):
    source = f"""@launch(32)
    kernel test(X: tensor<{name}>[N, N], Ids: tensor<i32>[N], High: tensor<{name}>[N, N], Low: tensor<{name}>[N, N]) {{
      atomic_max(High[0 :+ 10, 0 :+ 10], X[0 :+ 10, 0 :+ 10])
      atomic_min(Low[pick(Ids[0 :+ 8]), 0 :+ 12], X[0 :+ 8, 0 :+ 12])
    }}"""
    values = extremes(TYPES[name])  # in rising order, and then NaNs
    count, ids = len(values), np.array([3, 3, 3, 0, -1, 7, 5, 5, 0, 0], i32)[: len(values)]
    order = np.array([7, 3, 4, count - 1, 0, 1, 4, 6, 2, 8])[:count]
    x, high, low = np.repeat(values[order, None], count, 1), np.tile(values, (count, 1)), np.tile(values, (count, 1))
    launch(source, device, x, ids, high, low, grid=2)

    def best(choose, old, news):
        return values[choose([rank for rank in (old, *news) if rank < 8] or [old])]

    wanted_high = [[best(max, old, [new]) for old in range(count)] for new in order]
    wanted_low = [[best(min, old, order[:8][ids[:8] == row]) for old in range(count)] for row in range(count)]
    for found, wanted in (high, np.array(wanted_high)), (low, np.array(wanted_low)):
        are_numbers = ~np.isnan(wanted.astype(np.float64))
        assert np.array_equal(np.isnan(found.astype(np.float64)), ~are_numbers)
        assert found[are_numbers].tobytes() == wanted[are_numbers].tobytes()


def test_every_atomic_takes_i64(device):
    source = """@launch(32)
    kernel test(T: tensor<i64>[8], Old: tensor<i64>[4], F: tensor<f32>[2]) {
      let big = 1 << 40
      Old[0] = atomic_add(T, 0, big)
      Old[1] = atomic_cas(T, 1, big + 1, -big)
      Old[2] = atomic_min(T, 2, -big) + atomic_max(T, 2, -big - 1)
      store_release<scope gpu>(T, 3, load_acquire<scope gpu>(T, 3) * 2)
      fetch_add(T, 4, big + ctx.thread)
      fetch_max(T, 5, big * ctx.thread)
      atomic_add(T[6 :+ 2], i64(iota(-1) + 1) << 33)
      var own: tile<i64>[1] = big
      fetch_add(own, 0, big)
      barrier()
      Old[3] = own[0]
      atomic_min(F, 0, -1.0)
      F[1] = atomic_max(F, 0, 7.0)
    }"""
    big = 1 << 40
    t, old, f = np.full(8, big + 1, i64), np.zeros(4, i64), np.array([np.nan, 0], f32)
    launch(source, device, t, old, f)
    wanted = [2 * big + 1, -big, -big, 2 * big + 2, 33 * big + 497, 31 * big, big + 1 + 2**33, big + 1 + 2**34]
    assert t.tolist() == wanted and old.tolist() == [big + 1, big + 1, 1, 33 * big] and f.tolist() == [7, -1]
    assert kernel_of(source).compile("sm_80").contract["index_bits"] == 64


RELAY = """@launch(64)
kernel test(Flags: tensor<i32>[B, 64], Data: tensor<i32>[B, 64]) {
  let (b, t) = (ctx.block.x, ctx.thread)
  var x = t
  if b > 0 {
    while WAIT == 0 {}
    x = Data[b - 1, 63 - t]
  }
  Data[b, t] = x + 100
  store_release<scope gpu>(Flags, 64 * b + t, 1)
}"""


def test_each_thread_acquires_and_releases_for_itself(device):
    source = RELAY.replace("WAIT", "load_acquire<scope gpu>(Flags, 64 * b - 1 - t)")
    flags, data = np.zeros((3, 64), i32), np.zeros((3, 64), i32)
    launch(source, device, flags, data)
    assert data[2].tolist() == list(range(300, 364)) and flags.all()
    if device.startswith("sim"):
        ptx = kernel_of(source).prepare(flags, data, device=device).ptx
        assert "ld.acquire.gpu" in ptx and "st.release.gpu" in ptx and "bar.sync" not in ptx


def test_the_simulator_sees_a_poll_that_acquires_nothing():
    with pytest.raises(phobos.KernelError, match="race"):
        source = RELAY.replace("WAIT", "fetch_add(Flags, 64 * b - 1 - t, 0)")
        launch(source, "sim:sm_80", np.zeros((2, 64), i32), np.zeros((2, 64), i32))


SCATTER = """kernel test(Ids: tensor<i32>[N], X: tensor<T>[N, D], Table: tensor<T>[V, D]) {
  atomic_add(Table[pick(Ids[ctx.block.x * 8 :+ 8]), 0 :+ 256], X[ctx.block.x * 8 :+ 8, 0 :+ 256])
}"""


@pytest.mark.parametrize(("name", "vector"), [("f32", "v4.f32"), ("bf16", "noftz.v4.bf16x2")])
def test_a_scatter_adds_whole_vectors_or_else_neighbours_in_neighbouring_lanes(device, name, vector):
    source, ids = SCATTER.replace("<T>", f"<{name}>"), np.array([2, 0, 2, 2, 9, 1, -1, 0, 1], i32)
    x = np.random.default_rng(0).integers(-8, 8, (9, 200)).astype(TYPES[name])
    table = np.ones((3, 200), TYPES[name])
    launch(source, device, ids, x, table)
    assert f32(table).tolist() == [(1 + f32(x[ids == row]).sum(0)).tolist() for row in range(3)]
    if device.startswith("sim"):
        plan = kernel_of(source).prepare(ids, x, table, device=device)
        has_vectors = plan.contract["chip"] not in ("sm_75", "sm_80", "sm_86", "sm_89")
        assert (f"red.global.add.{vector}" in plan.ptx) == ("ld.global.nc.v4" in plan.ptx) == has_vectors


def test_a_maximum_reads_its_tensor_so_that_is_no_output():
    kernel = kernel_of("kernel test(X: tensor<f32>[N], Top: tensor<f32>[N]) { atomic_max(Top[0 :+ 4], X[0 :+ 4]) }")
    with pytest.raises(phobos.LaunchError, match="is missing `Top`"):
        kernel(np.ones(4, f32), device="cpu")


def test_lanes_exchange_32_bits_only_where_that_is_exact(device):
    source = """@launch(32)
    kernel test(X: tensor<i32>[32], Low: tensor<i32>[32], Whole: tensor<i64>[4, 32]) {
      let (x, t) = (X[ctx.lane], ctx.lane)
      let big = x * 4096
      Low[t] = shfl<xor 1>(big) + sum<over ctx.lane>(big)
      Whole[0, t] = shfl<xor 1>(big)
      Whole[1, t] = sum<over ctx.lane>(x)
      Whole[2, t] = min<over ctx.lane>(x)
      Whole[3, t] = i32(max<over ctx.lane>(big)) + i32(shfl<xor 2>(big) >> 20)
    }"""
    x = np.random.default_rng(1).integers(2**29, 2**31, 32).astype(i32)
    x[5], lanes = -(2**31), np.arange(32)
    low, whole, big = np.zeros(32, i32), np.zeros((4, 32), i64), i64(x) * 4096
    launch("@index_bits(64)\n" + source, device, x, low, whole)
    assert low.tolist() == (big[lanes ^ 1] + big.sum()).astype(i32).tolist()
    last = i64(big.max(keepdims=True).astype(i32)) + (big[lanes ^ 2] >> 20).astype(i32)
    assert whole.tolist() == [big[lanes ^ 1].tolist(), [i64(x).sum()] * 32, [x.min()] * 32, last.tolist()]
    if device == "sim:sm_80":
        ptx = kernel_of("@index_bits(64)\n" + source).prepare(x, low, whole, device=device).ptx
        assert ptx.count("redux.sync") == 2 and ptx.count("shfl.sync") == 1 + 2 + 10 + 10 + 2


def test_the_scope_in_python_and_a_wrong_one():
    @ph.kernel
    def test(F: Annotated[ph.Tensor, ph.i32, "2"]) -> None:
        ph.store_release(F, 1, ph.load_acquire(F, 0, scope="gpu"), scope="sys")

    ptx = test.compile("sm_80").ptx
    assert "ld.acquire.gpu" in ptx and "st.release.sys" in ptx
    with pytest.raises(phobos.CompileError, match="the scope is `gpu`, or `sys`"):
        kernel_of("kernel test(F: tensor<i32>[2]) { store_release<scope cta>(F, 0, 1) }").compile("sm_80")
