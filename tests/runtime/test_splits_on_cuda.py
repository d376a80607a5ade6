"""A split launch on the mock driver: its tuning, and its workspace."""

import numpy as np
from support.splits import forced_split

import phobos
from phobos import DeviceArray
from phobos.options import Split

SOURCE = """@autotune(BN in [32, 64]) @launch(32) kernel test(X: tensor<f32>[M, N], S: tensor<f32>[M, 1]) {
  var total: tile<f32>[1, 1] = 0.0
  for n in range(0, N, BN) { total += rowsum(X[ctx.block.x, n :+ BN]) }
  S[ctx.block.x, :] = total
}"""


def test_the_tuner_races_both_forms_and_a_plan_takes_a_workspace_for_each_launch(gpu, cache_dir, monkeypatch):
    monkeypatch.setenv("PHOBOS_AUTOTUNE", "1")
    x = np.arange(600, dtype=np.float32).reshape(2, 300)
    kernel, arrays = phobos.parse(SOURCE).test, (DeviceArray.from_numpy(x), DeviceArray.zeros((2, 1)))
    with forced_split(Split(3)):
        trials = kernel.prepare(*arrays).trials
        plan = kernel.prepare(*arrays, tune=False)
        gpu.calls.clear()
        plan(*arrays), plan(*arrays)
    tried = {(trial.pins["BN"], *trial.declined) for trial in trials if not trial.error}
    assert tried >= {(32,), (64,), (32, "splitting"), (64, "splitting")}
    assert gpu.calls.count("cuMemAllocFromPoolAsync") == gpu.calls.count("cuMemFreeAsync") == 2
    assert gpu.calls.count("cuLaunchKernelEx") == 4
    assert np.array_equal(arrays[1].numpy(), x.sum(1, keepdims=True))
