"""The order of a `DeviceArray`'s uses on different streams, on a mock of the driver that knows what follows what."""

import random

import pytest
from runtime.sources import COPY

import phobos
from phobos import DeviceArray
from phobos.runtime import driver
from phobos.runtime.launch.cache import LaunchCache
from phobos.runtime.launch.guards import MISS

SIGNALS = """
kernel wait(Flag: tensor<i32>[1]) { while load_acquire(Flag, 0) == 0 { } }
kernel post(Flag: tensor<i32>[1]) { atomic_add(Flag, 0, 1) }
"""


@pytest.fixture(params=["fast path", "general path", "plan", "function for a grid"])
def copy(request, gpu, monkeypatch):
    """`copy(x, y, stream)` gives the launch."""
    gpu.simulate = False
    kernel = phobos.parse(COPY).copy
    if request.param == "general path":
        monkeypatch.setattr(LaunchCache, "search", lambda *args: MISS)
        monkeypatch.setattr(LaunchCache, "add", lambda *args: None)
    elif request.param == "plan":
        kernel = kernel.prepare(*arrays(2))
    elif request.param == "function for a grid":
        kernel = kernel[lambda meta: 1]
    kernel(*arrays(2))

    def launch(x, y, stream=None):
        kernel(x, y, stream=stream)
        return gpu.launches[-1]

    return launch


def arrays(count):
    return [DeviceArray(256) for _ in range(count)]


def streams(count):
    return [driver.Stream(driver.gpu()) for _ in range(count)]


def test_each_launch_follows_those_that_it_conflicts_with(gpu, copy):
    chance, pool, choices, history = random.Random(0), arrays(5), [None, None, 1, *streams(3)], []
    for _ in range(300):
        x, y = chance.sample(pool, 2)
        launch = copy(x, y, chance.choice(choices))
        for read, written, earlier in history:
            if written in (x, y) or read is y:
                assert launch.follows(earlier)
        history.append((x, y, launch))
    assert not any(gpu.has_waited_for(launch) for *_, launch in history)


def test_readers_do_not_wait_for_each_other(copy):
    (source, weights, *outputs), (first, second) = arrays(5), streams(2)
    for stream, output in zip((first, second, None), outputs, strict=True):
        copy(source, output, stream)
    written = copy(source, weights)
    reads = [copy(weights, *pair) for pair in zip(outputs, (first, None, second), strict=True)]
    assert all(read.follows(written) for read in reads) and not reads[2].follows(reads[0])


def test_the_default_stream_costs_nothing_once_it_is_in_order(gpu):
    kernel, (x, y), (side,) = phobos.parse(COPY).copy, arrays(2), streams(1)
    kernel(x, y, stream=side), kernel(x, y)
    gpu.calls.clear()
    kernel(x, y)
    assert gpu.calls == ["cuLaunchKernelEx"]


def test_a_stream_may_be_destroyed_before_the_next_use(gpu, copy):
    x, y, z = arrays(3)
    written = copy(x, y, streams(1)[0])
    assert written.stream in gpu.destroyed and copy(y, z).follows(written)


def test_a_new_stream_with_an_old_handle_is_another_stream(gpu, copy):
    x, y, z = arrays(3)
    written = copy(x, y, 4096)
    del gpu.stream_ids[4096]
    gpu.calls.clear()
    copy(y, z, 4096)
    assert ("wait", 4096, written.stream) in gpu.calls


def test_memory_is_not_freed_while_a_kernel_uses_it(gpu, copy):
    (x, y), (side,) = arrays(2), streams(1)
    launch = copy(x, y, side)
    assert not gpu.has_waited_for(launch)
    del x
    assert gpu.has_waited_for(launch)


@pytest.mark.parametrize("protocol", ["interface", "dlpack", "dlpack on a stream"])
def test_an_export_follows_writers_and_readers(gpu, copy, protocol):
    (x, y, z), (first, second, theirs) = arrays(3), streams(3)
    launches, stream = [copy(x, y, first), copy(y, z, second)], 0
    if protocol == "interface":
        assert y.__cuda_array_interface__["stream"] == 1
    elif protocol == "dlpack":
        y.__dlpack__()
    else:
        y.__dlpack__(stream=(stream := theirs.handle))
    assert all(gpu.seen_by(stream).get(launch.stream, 0) >= launch.seen[launch.stream] for launch in launches)


def test_a_capture_follows_earlier_work_and_orders_its_own_streams(gpu, copy):
    (w, x, y, z), (side, captured, forked), card, inside = arrays(4), streams(3), driver.gpu(), []
    before = [copy(w, x, side), copy(w, y)]

    def work():
        card.order(captured.handle, forked.handle)
        inside.extend([copy(x, y, captured), copy(y, z, forked)])
        card.order(forked.handle, captured.handle)

    driver.Graph(card, captured.handle, work)
    assert all(map(gpu.has_waited_for, before)) and inside[1].follows(inside[0])
    copy(z, y, side), copy(y, z)  # the driver refuses a wait for an event of the capture


def test_a_kernel_that_waits_for_another_does_not_hold_that_one_back(gpu):
    gpu.simulate = False
    kernels, flag, (first, second) = phobos.parse(SIGNALS), DeviceArray.zeros(1, "i32"), streams(2)
    for _ in range(2):
        kernels.wait(flag, stream=first), kernels.post(flag, stream=second)
        assert not gpu.launches[-1].follows(gpu.launches[-2])


def test_the_tuner_waits_for_its_inputs(gpu, autotune):
    gpu.simulate = False
    (x, y, z), (side,) = arrays(3), streams(1)
    phobos.parse(COPY).copy(x, y, stream=side)
    phobos.parse("@autotune(UNUSED in [1, 2])" + COPY).copy(y, z)
    assert len(gpu.launches) > 2 and gpu.launches[1].follows(gpu.launches[0])
