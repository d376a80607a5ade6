"""Persistent kernels on the mock of the driver: their grid, their scratch and their barrier words."""

import numpy as np
import pytest
from runtime.sources import fresh

import phobos
from phobos import DeviceArray, LaunchError
from phobos.runtime import driver

SOURCE = """
@persistent @launch(32)
kernel count(Y: tensor<i32>[2]) {
  var Seen: tensor<i32>[ctx.blocks.x]
  Seen[ctx.block.x] = 1
  grid_barrier()
  if ctx.block.x == 0 {
    for block in range(ctx.blocks.x) { Y[0] += Seen[block] }
    Y[1] = ctx.blocks.x
  }
}"""


def test_each_launch_finds_its_barrier_words_cleared(gpu):
    kernel, y = phobos.parse(SOURCE).count, DeviceArray.from_numpy(np.zeros(2, np.int32))
    plan = kernel.prepare(y)
    for launch in (kernel, kernel, plan, plan):
        launch(y)
    total, blocks = y.numpy()
    assert blocks > 1 and total == 4 * blocks


def test_one_cta_more_than_the_gpu_holds_is_refused(gpu):
    kernel, y = phobos.parse(SOURCE).count, DeviceArray.from_numpy(np.zeros(2, np.int32))
    kernel(y)
    blocks = int(y.numpy()[1])
    with pytest.raises(LaunchError, match=f"the device holds {blocks} at once"):
        kernel[blocks + 1](y)


OWN_WORDS = """
@autotune(UNUSED in [1, 2]) @launch(32)
kernel meet(Words: tensor<i32>[2]) { grid_barrier(Words) }"""


def test_ctas_that_wait_for_each_other_are_launched_cooperatively_on_every_path(gpu, autotune):
    gpu.simulate = False
    y, stream = DeviceArray.zeros(2, "i32"), driver.Stream(driver.gpu())
    for kernel, grid in (phobos.parse(SOURCE).count, None), (phobos.parse(OWN_WORDS).meet, lambda meta: 2):
        for launch in (kernel[grid], kernel[2], kernel.prepare(y, grid=grid)):
            launch(y), launch(y)
            driver.Graph(driver.gpu(), stream.handle, lambda launch=launch: launch(y, stream=stream))
        kernel[grid](np.zeros(2, np.int32), device="cuda")
    assert len(gpu.launches) > 20 and all(launch.cooperative for launch in gpu.launches)
    fresh().bump[1](DeviceArray(8))
    assert not gpu.launches[-1].cooperative


def test_a_stream_with_a_part_of_the_gpu_refuses_a_grid_that_it_cannot_hold(gpu):
    kernel, y, green = phobos.parse(SOURCE).count, DeviceArray.zeros(2, "i32"), driver.Stream(driver.gpu())
    gpu.sms[green.handle] = 2
    for _ in range(2):  # the second time on the fast path
        with pytest.raises(LaunchError, match="4 CTAs of `count` must be co-resident, and this stream cannot hold"):
            kernel(y, stream=green)
        kernel(y)
    kernel[2](y, stream=green)
    assert y.numpy().tolist() == [10, 2]


def test_an_empty_grid_is_left_to_the_launcher(device):
    kernel, y = phobos.parse(SOURCE).count, np.zeros(2, np.int32)
    kernel[()](y, device=device)
    kernel.prepare(y, grid=(), device=device)(y)
    assert y[0] == 2 * y[1] > 0
