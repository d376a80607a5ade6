"""`phobos.Graph` gives what the same calls give one by one."""

import gc
import weakref

import numpy as np
import pytest
from support.graphs import K, whole_numbers
from support.splits import forced_split

import phobos
from phobos.options import Split


def test_recording_runs_nothing_and_each_replay_reads_the_arrays_anew(device):
    x, w, z = whole_numbers(1, 8), whole_numbers(8, 8, seed=1), np.full((1, 8), 7, np.float32)
    with phobos.Graph() as step:
        y = K.matvec(x, w, 2.0, device=device)
        K.matvec(y, w, z, 1.0, device=device)
    assert len(step) == 2 and not y.any() and (z == 7).all()
    for seed in 2, 3:
        x[:] = whole_numbers(1, 8, seed=seed)
        step()
        assert np.array_equal(y, 2 * x @ w.T) and np.array_equal(z, y @ w.T)


def test_a_returned_output_starts_from_zero_in_each_run_and_a_graph_may_call_another(device):
    ids = np.array([[1, 3, 1]], np.int32)
    with phobos.Graph() as inner:
        bins = K.count[3](ids, pins={"B": 4}, device=device)
    with phobos.Graph() as outer:
        inner()
        inner()
        K.count[3](ids, bins, device=device)
    for _ in range(2):
        outer()
        assert bins.tolist() == [0, 4, 0, 2]


@pytest.mark.sanitized
def test_split_launches_share_the_graphs_workspace(device):
    x, y = whole_numbers(2, 200), whole_numbers(2, 200, seed=1)
    with forced_split(Split(3)), phobos.Graph() as step:
        sums = [K.total(x, device=device), K.total(y, device=device)]
    for _ in range(2):
        step()
        assert np.array_equal(sums, [x.sum(1, keepdims=True), y.sum(1, keepdims=True)])


def test_a_graph_keeps_its_arrays_alive_and_no_longer():
    x, w = whole_numbers(1, 8), whole_numbers(8, 8)
    want, held = x @ w.T, weakref.ref(w)
    with phobos.Graph() as step:
        y = K.matvec(x, w, 1.0)
    del w
    step()
    assert np.array_equal(y, want) and held() is not None
    del step
    gc.collect()
    assert held() is None


def test_misuse_is_refused():
    x, w = whole_numbers(1, 8), whole_numbers(8, 8)
    graph = phobos.Graph()
    with pytest.raises(phobos.LaunchError, match="has not been recorded"):
        graph()
    with graph:
        y = K.matvec(x, w, 1.0)
        with pytest.raises(phobos.LaunchError, match="still being recorded"):
            graph()
        with pytest.raises(phobos.LaunchError, match="already recording"), phobos.Graph():
            pass
        with pytest.raises(phobos.LaunchError, match="give the stream to the replay"):
            K.matvec(x, w, 1.0, stream=0)
        with pytest.raises(phobos.LaunchError, match="cannot record `phobos"):
            phobos.vjp(K.matvec, x, w, 1.0)
        with pytest.raises(
            phobos.LaunchError, match="would run on `sim:sm_90a`, but this graph's `matvec` runs on `cpu`"
        ):
            K.matvec(x, w, 1.0, device="sim:sm_90a")
    with pytest.raises(phobos.LaunchError, match="only once"), graph:
        pass
    with pytest.raises(phobos.LaunchError, match="takes no arguments"):
        graph(x)
    graph()
    assert len(graph) == 1 and np.array_equal(y, x @ w.T)


def test_an_error_ends_the_recording_and_calls_run_again():
    x, w = whole_numbers(1, 8), whole_numbers(8, 8)
    with pytest.raises(phobos.LaunchError, match="`K` is 8"), phobos.Graph() as graph:
        K.matvec(x, w[:, :4], 1.0)
    with pytest.raises(phobos.LaunchError, match="ended in an error"):
        graph()
    assert np.array_equal(K.matvec(x, w, 1.0), x @ w.T)


@pytest.mark.sanitized
def test_a_persistent_kernel_runs_between_others_and_its_barrier_is_ready_again(device):
    mirror = phobos.parse("""@persistent(2) @launch(32) kernel mirror(x: tensor<f32>[1, 8], y: tensor<f32>[1, 8]) {
      x[:, ctx.block.x * 4 :+ 4] += 1.0
      grid_barrier()
      y[:, ctx.block.x * 4 :+ 4] = x[:, 4 - ctx.block.x * 4 :+ 4]
    }""").mirror
    x, w = whole_numbers(1, 8), whole_numbers(8, 8, seed=1)
    with phobos.Graph() as step:
        z = K.matvec(mirror(K.matvec(x, w, 1.0, device=device), device=device), w, 1.0, device=device)
    for _ in range(3):
        x += 1
        step()
        assert np.array_equal(z, np.roll(x @ w.T + 1, 4) @ w.T)
