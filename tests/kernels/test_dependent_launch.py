"""In a graph, each launch loads early what no launch before it writes. The simulator holds it to that."""

import re

import numpy as np
import pytest
from support.graphs import K, whole_numbers
from support.splits import forced_split

import phobos
from phobos.options import Split
from phobos.sim.streams import Overlap

STREAMED = """@launch(64) kernel test(x: tensor<f32>[1, K], W: tensor<f32>[N, K], y: tensor<f32>[1, N]) {
  var acc: tile<f32>[16, 1] = 0.0
  for k in range(0, K, STEP) { acc += rowsum(W[ctx.block.x * 16 :+ 16, k :+ STEP] * x[:, k :+ STEP]) }
  y[:, ctx.block.x * 16 :+ 16] = transpose(acc)
}"""
MATMUL = """@launch(128) kernel test(X: tensor<f16>[M, K], W: tensor<f16>[N, K], Y: tensor<f16>[M, N]) {
  let (m, n) = (ctx.block.x * 64, ctx.block.y * 64)
  var acc: tile<f32>[64, 64] = 0.0
  for k in range(0, K, 32) { acc += dot_t(X[m :+ 64, k :+ 32], W[n :+ 64, k :+ 32]) }
  Y[m :+ 64, n :+ 64] = acc
}"""


def overlaps(device):
    return device.startswith("sim:sm_") and not re.fullmatch(r"sim:sm_[78]\d", device)


@pytest.fixture
def early_reads(monkeypatch):
    """What the simulator sees read before a wait: each tensor's name, and the instruction."""
    seen, read = set(), Overlap.read

    def noted(self, cta, batch, is_constant=False):
        if self.is_programmatic and batch.storage in self.writers and self._is_early(cta, batch).any():
            seen.add((batch.storage.name.strip("`"), cta.program.code[cta.pc].statement.opcode))
        read(self, cta, batch, is_constant)

    monkeypatch.setattr(Overlap, "read", noted)
    return seen


def sparse(*shape, seed, dtype):
    """Products of these stay small whole numbers."""
    values = whole_numbers(*shape, seed=seed)
    return (values * (np.random.default_rng(seed + 9).random(shape) < 0.05)).astype(dtype)


@pytest.mark.parametrize(
    ("source", "chip", "rows", "dtype", "instruction"),
    [
        (STREAMED.replace("STEP", "64"), "sm_90a", 1, np.float32, "ld.global"),
        (STREAMED.replace("STEP", "4"), "sm_90a", 1, np.float32, "cp.async.cg"),
        (MATMUL, "sm_120", 64, np.float16, "cp.async.cg"),
        (MATMUL, "sm_90a", 128, np.float16, "cp.async.bulk"),
    ],
    ids=["registers", "batches", "cp.async", "tma"],
)
@pytest.mark.on("cuda", "cpu")
@pytest.mark.sanitized
def test_a_loops_first_weights_are_loaded_before_the_wait(device, early_reads, source, chip, rows, dtype, instruction):
    """There are more iterations than stages, and more tiles than persistent CTAs."""
    device, size = f"sim:{chip}" if device == "cpu" else device, 80 if rows == 1 else 200
    kernel = phobos.parse(source).test
    x, w = whole_numbers(rows, size).astype(dtype), sparse(size, size, seed=1, dtype=dtype)
    y, z = np.zeros_like(x), np.zeros_like(x)
    with phobos.Graph() as graph:
        kernel(x, w, y, device=device)
        kernel(y, w, z, device=device)
    graph()
    assert np.array_equal(z, x.astype("f4") @ w.T.astype("f4") @ w.T.astype("f4"))
    if device.startswith("sim"):
        assert {(name, opcode[: len(instruction)]) for name, opcode in early_reads} == {("W", instruction)}


@pytest.mark.sanitized
def test_what_is_early_follows_from_addresses_and_from_all_earlier_launches(device):
    x, w, spare = whole_numbers(1, 8), whole_numbers(8, 8, seed=1), np.zeros((1, 8), np.float32)
    both = whole_numbers(8, 16, seed=2)
    left, right, outs = both[:, :8], both[:, 8:], np.zeros((2, 8), np.float32)
    with phobos.Graph() as graph:
        K.matvec(x, w, left[3:4], 1.0, device=device)
        K.matvec(x, w, spare, 1.0, device=device)
        K.matvec(x, left, outs[:1], 1.0, device=device)  # a row of it was written two launches ago
        K.matvec(x, right, outs[1:], 1.0, device=device)  # its rows lie between those of `left`
        K.matvec(outs[1:], w, x, 1.0, device=device)  # the next replay reads this
    for _ in range(2):
        first = x.copy()
        graph()
        assert np.array_equal(left[3:4], first @ w.T)
        assert np.array_equal(outs, np.concatenate([first @ left.T, first @ right.T]))
        assert np.array_equal(x, outs[1:] @ w.T)
    lines = graph.explain().splitlines()
    assert lines[0].endswith("matvec: starts when all before it has ended")
    if overlaps(device):
        assert lines[2].endswith("starts early, may load x at once, and waits to read W")
        assert lines[3].endswith("starts early, may load x, W at once, and waits to write")
        assert "`W` starts to load before the wait" in graph.explain(4)
        assert "an earlier launch may write `x`" in graph.explain(4)


@pytest.mark.sanitized
def test_a_position_that_an_earlier_launch_writes_holds_its_load_back(device):
    kernels = phobos.parse("""
    @launch(32) kernel advance(at: tensor<i32>[1]) { at[0] = at[0] + 1 }
    @launch(32) kernel row(at: tensor<i32>[1], W: tensor<f32>[N, 32], y: tensor<f32>[1, 32]) {
      if at[0] < N { y[:, :] = W[at[0], :] + W[0, :] }
    }""")
    at, w, y = np.zeros(1, np.int32), whole_numbers(3, 32), np.zeros((1, 32), np.float32)
    with phobos.Graph() as graph:
        kernels.advance(at, device=device)
        kernels.row(at, w, y, device=device)
    for row in 1, 2, 2:
        graph()
        assert np.array_equal(y[0], w[row] + w[0])


@pytest.mark.on("sim")
def test_the_simulator_catches_a_tensor_that_is_wrongly_taken_to_be_early(device, monkeypatch):
    if not overlaps(device):
        pytest.skip("launches do not overlap on this chip")
    monkeypatch.setattr("phobos.runtime.graphs.dependencies.share_bytes", lambda a, b: False)
    x, w = whole_numbers(1, 8), whole_numbers(8, 8)
    with phobos.Graph() as graph:
        K.matvec(K.matvec(x, w, 1.0, device=device), w, 1.0, device=device)
    with pytest.raises(phobos.KernelError, match="too early: an earlier launch of `matvec` writes byte 0 of `x`"):
        graph()


def test_only_a_launch_that_follows_another_has_other_code():
    x = whole_numbers(2, 200)
    assert "griddepcontrol" not in K.total.prepare(x, device="sim:sm_90a").ptx
    with forced_split(Split(3)):
        kernel = phobos.Kernel(K.total.unit, "total")
        plan, without = (kernel.prepare(x, device="sim:sm_90a", declined=steps) for steps in ((), ["chaining"]))
        assert np.array_equal(plan(x), x.sum(1, keepdims=True))
    assert all(entry["programmatic"] for entry in [plan.contract, *plan.contract["prepare"]])
    assert without.contract["prepare"] and "griddepcontrol" not in without.ptx


@pytest.mark.parametrize(("rows", "product"), [(1, "qdot_t(X, XS, W, WS)"), (16, "qmma_t(X, XS, W, WS)")])
@pytest.mark.on("cuda", "cpu")
@pytest.mark.sanitized
def test_a_quantized_dot_waits_between_its_weights_and_its_activations(device, early_reads, rows, product):
    device = "sim:sm_90a" if device == "cpu" else device
    kernels = phobos.parse(f"""
    @launch(32) kernel double(X: tensor<i8>[M, 64], XS: tensor<f32>[M, 2]) {{ X[0, :] *= 2; XS[0, :] *= 2.0 }}
    @launch(32) kernel test(X: tensor<i8>[{rows}, 64], XS: tensor<f32>[{rows}, 2], W: tensor<i8>[16, 64],
                            WS: tensor<f32>[S, T], Y: tensor<f32>[{rows}, 16]) {{
      Y[:, :] = {product}
    }}""")
    x, w = whole_numbers(rows, 64).astype(np.int8), whole_numbers(16, 64, seed=1).astype(np.int8)
    xs, ws = np.ones((rows, 2), np.float32), np.ones((16, 2) if rows == 1 else (2, 16), np.float32)
    with phobos.Graph() as graph:
        kernels.double(x, xs, device=device)
        y = kernels.test(x, xs, w, ws, device=device)
    graph()
    assert np.array_equal(y, (x * xs[:, :1]) @ w.T)
    assert not device.startswith("sim") or "WS" in {name for name, _ in early_reads}


@pytest.mark.on("sim", "cuda")
def test_the_second_launch_after_one_with_much_shared_memory_starts_afresh(device):
    if not overlaps(device):
        pytest.skip("launches do not overlap on this chip")
    roomy = phobos.parse("""kernel roomy(x: tensor<f32>[1, 8], y: tensor<f32>[1, 8], at: i32) {
      var rows: tile<f32>[2560, 8] = 0.0
      rows[at, :] = x[:, :]
      y[:, :] = rows[2 * at - 3, :]
    }""").roomy
    x, w, y = whole_numbers(1, 8), whole_numbers(8, 8, seed=1), np.zeros((1, 8), np.float32)
    with phobos.Graph() as graph:
        roomy[1](x, y, 3, device=device)
        for _ in range(3):
            y = K.matvec(y, w, 1.0, device=device)
    graph()
    assert np.array_equal(y, x @ w.T @ w.T @ w.T)
    assert ["starts early" in line for line in graph.explain().splitlines()] == [False, True, False, True]
