"""A real GPU that is shared with other streams and other libraries. No kernel here can wait for ever."""

import numpy as np
import pytest
from runtime.sources import COPY, THROUGH_SCRATCH, fresh

import phobos
from phobos import DeviceArray, LaunchError
from phobos.runtime import driver

pytestmark = [pytest.mark.on("cuda"), pytest.mark.usefixtures("device")]
SLOW_CYCLES = 200_000_000  # a tenth of a second
TRIES = 20_000

# A grid barrier that gives up. Each CTA counts itself in Words[0], and in Words[1] if too few others came.
MEET = """
@launch(1024)
kernel meet(Words: tensor<i32>[2], tries: i32, absent: i32) {
  var seen = atomic_add(Words, 0, 1) + 1
  var left = tries
  while left > 0 && seen < ctx.blocks.x + absent {
    seen = atomic_add(Words, 0, 0)
    left -= 1
  }
  if seen < ctx.blocks.x + absent { atomic_add(Words, 1, 1) }
}"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def meet():
    """The persistent kernel, once it has run, and its grid."""
    kernel, words = phobos.parse("@persistent" + MEET).meet, DeviceArray.zeros(2, "i32")
    kernel(words, TRIES, 0)
    ctas, gave_up = words.numpy().tolist()
    assert ctas >= driver.gpu().sm_count and gave_up == 0
    return kernel, ctas


def test_persistent_kernels_on_two_streams_are_each_resident_as_a_whole(meet):
    (kernel, ctas), busy = meet, phobos.parse(MEET).meet[meet[1] // 2]
    words = [DeviceArray.zeros(2, "i32") for _ in range(3)]
    with driver.gpu():
        other, low, high = (int(driver.call("cuStreamCreateWithPriority", 1, priority)) for priority in (0, 0, -5))
    busy(DeviceArray.zeros(2, "i32"), 1, 0)
    # Half of `low` would start beside `busy`, and `high` would then take the other half of the GPU.
    busy(words[0], TRIES, 1, stream=other)
    kernel(words[1], 5 * TRIES, 0, stream=low)
    kernel(words[2], 5 * TRIES, 0, stream=high)
    assert [array.numpy().tolist() for array in words[1:]] == [[ctas, 0]] * 2


def test_a_green_context_refuses_a_grid_that_it_cannot_hold(meet):
    (kernel, ctas), card, words = meet, driver.gpu(), DeviceArray.zeros(2, "i32")
    if driver.call("cuDriverGetVersion") < 12050 or card.sm_count < 32:
        pytest.skip("needs CUDA 12.5 and 32 SMs")
    kind = driver.api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    parts = driver.call(
        "cuDevSmResourceSplitByCount", 1, driver.call("cuDeviceGetDevResource", card.handle, kind), 0, 16
    )
    green = driver.call("cuGreenCtxCreate", driver.call("cuDevResourceGenerateDesc", [parts[0][0]], 1), card.handle, 1)
    stream = int(driver.call("cuGreenCtxStreamCreate", green, 1, 0))
    with pytest.raises(LaunchError, match=f"the {ctas} CTAs of `meet` must be co-resident, and this stream cannot"):
        kernel(words, TRIES, 0, stream=stream)
    kernel[8](words, TRIES, 0, stream=stream)
    driver.call("cuStreamSynchronize", stream)
    assert words.numpy().tolist() == [8, 0]


def test_a_persistent_kernel_is_replayed_from_a_graph(meet):
    (kernel, ctas), card, words = meet, driver.gpu(), DeviceArray.zeros(2, "i32")
    stream = driver.Stream(card)
    graph = driver.Graph(card, stream.handle, lambda: kernel(words, TRIES, 0, stream=stream))
    graph.launch(stream.handle)
    assert words.numpy().tolist() == [ctas, 0]


@pytest.fixture
def copy(torch):
    """A kernel that has met every mix of arrays, so that no launch has to load code, and thereby wait."""
    kernel, ours, theirs = phobos.parse(COPY).copy, DeviceArray.zeros(256), torch.zeros(256, device="cuda")
    kernel(ours, DeviceArray(256)), kernel(ours, theirs), kernel(theirs, ours)
    torch.cuda._sleep(1), theirs.clone().fill_(1), torch.cuda.synchronize()
    return kernel


def filled(value):
    return DeviceArray.from_numpy(np.full(256, value, np.float32))


@pytest.mark.parametrize("slow", ["default", "side"])
def test_a_device_array_is_read_after_a_write_and_written_after_a_read(torch, copy, slow):
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    first, second = streams if slow == "default" else streams[::-1]
    ones, twos, x, out = filled(1), filled(2), filled(0), torch.zeros(256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(SLOW_CYCLES)
    copy(ones, x, stream=first)
    with torch.cuda.stream(second):
        copy(x, out)
        assert not first.query(), "the launch waited for the GPU"
        torch.cuda.synchronize()
        assert (out == 1).all()
    with torch.cuda.stream(first):
        torch.cuda._sleep(SLOW_CYCLES)
        copy(x, out)
    copy(twos, x, stream=second)
    torch.cuda.synchronize()
    assert (out == 1).all() and (x.numpy() == 2).all()


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_an_export_follows_a_write_on_another_stream(torch, copy, protocol):
    ones, x, side = filled(1), filled(0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    copy(ones, x, stream=side)
    with torch.cuda.stream(torch.cuda.Stream() if protocol == "dlpack" else torch.cuda.default_stream()):
        view = torch.from_dlpack(x) if protocol == "dlpack" else torch.as_tensor(x, device="cuda")
        assert view.cpu().tolist() == [1] * 256


def test_a_device_array_outlives_a_stream_and_its_memory_outlives_a_kernel(torch, copy):
    ones, x, out, stream = filled(1), filled(0), filled(0), driver.Stream(driver.gpu())
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        torch.cuda._sleep(SLOW_CYCLES)
    copy(ones, x, stream=stream)
    del stream
    copy(x, out)
    del ones
    filled(7)
    assert (out.numpy() == 1).all()


def test_a_capture_follows_a_write_to_a_device_array(torch, copy):
    ones, x, out, card = filled(1), filled(0), filled(0), driver.gpu()
    stream = driver.Stream(card)
    torch.cuda._sleep(SLOW_CYCLES)
    copy(ones, x)
    driver.Graph(card, stream.handle, lambda: copy(x, out, stream=stream)).launch(stream.handle)
    assert (out.numpy() == 1).all()
    theirs, fresh_array = torch.zeros(256, device="cuda"), filled(3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        copy(fresh_array, x, stream=torch.cuda.current_stream())
        copy(x, theirs)
    graph.replay()
    assert (theirs == 3).all()
    copy(ones, x)
    assert (x.numpy() == 1).all()


def test_a_generic_stream_of_pytorch_is_accepted(torch):
    kernel, x, stream = fresh().bump, torch.zeros(8, device="cuda"), torch.Stream(device="cuda")
    kernel(x), torch.cuda.synchronize()
    with stream:
        torch.cuda._sleep(SLOW_CYCLES)
        x.fill_(5)
    kernel(x, stream=stream)
    stream.synchronize()
    assert (x == 6).all()


@pytest.mark.parametrize("in_use", [False, True])
def test_scratch_is_found_while_pytorch_caches_all_memory(torch, in_use):
    """This fills the GPU for a moment. PyTorch cannot free a block of which one tensor still uses a part."""
    kernel, card = phobos.parse(THROUGH_SCRATCH).copy, driver.gpu()
    x, y = torch.ones(1 << 26, device="cuda"), torch.zeros(1 << 26, device="cuda")
    kernel(x[:256], y[:256]), y.zero_(), torch.cuda.synchronize(), torch.cuda.empty_cache()
    driver.call("cuMemPoolTrimTo", card.pool, 0)
    try:
        torch.empty(card.free_bytes - (64 << 20), dtype=torch.uint8, device="cuda")
        part = torch.empty(in_use << 27, dtype=torch.uint8, device="cuda")
        kernel(x, y)
        kernel.prepare(x, y)(x, y)
        assert y[:256].tolist() == [1] * 256
        del part
    finally:
        torch.cuda.empty_cache()


def test_jax_can_donate_an_array_after_a_launch(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    bump, x, y = jax.jit(lambda x: x + 1, donate_argnums=0), jax.numpy.ones(256), DeviceArray(256)
    phobos.parse(COPY).copy(x, y)
    assert bump(x).tolist() == [2] * 256 and x.is_deleted()
    assert (y.numpy() == 1).all()
